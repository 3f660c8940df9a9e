"""A table on its way to a `RunTable`: what has been found in it so far."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..arrays import Floats, Mask
from ..findings import Notice
from ..raw.headers import NATS, SCORE, Header, read_header, says
from ..raw.numbers import Numbers
from ..raw.table import RawTable
from .table import COUNTS, Exclusion


@dataclass(frozen=True)
class Quantity:
    """A column, or a formula of columns and numbers, in parameters, tokens, FLOPs or units of loss."""

    name: str
    values: Floats
    column: str  # the one whose cells `numbers` describes
    numbers: Numbers
    conversion: str = ""

    @property
    def header(self) -> Header:
        return read_header(self.column)

    @property
    def numeric(self) -> bool:
        return bool(np.isfinite(self.values).sum() > self.numbers.unreadable.sum() / 2)

    @property
    def loss_unit(self) -> str:
        if says(self.column, SCORE):
            return "error rate"
        return self.header.loss_unit if self.name == self.column else NATS

    def equals(self, other: "Quantity") -> bool:
        """But for rounding."""
        return self is other or np.allclose(self.values, other.values, rtol=5e-4, atol=0, equal_nan=True)


def typical(values: Floats) -> float:
    finite = values[np.isfinite(values)]
    return float(np.quantile(finite, 0.5, method="lower")) if len(finite) else math.nan


class Reading:
    """What every step reads and adds to. A role is `params`, `tokens`, `flops`, `loss`, `budget`…."""

    def __init__(self, raw: RawTable, asked: Mapping[str, str | None]) -> None:
        self.raw, self.asked = raw, asked  # the columns that the user named, by role
        self.found: dict[str, Quantity] = {}  # by role, as the table gives them
        self.values: dict[str, Floats] = {}  # by role, with what was derived
        self.notices: list[Notice] = []
        self.used = np.ones(len(raw), bool)
        self._reasons = np.empty(len(raw), object)

    @property
    def counts(self) -> list[str]:
        """The roles of the counts that the table gives."""
        return [role for role in COUNTS if role in self.found]

    @property
    def progress(self) -> Floats:
        """How far each row's run had trained: its tokens, or FLOPs where it has nothing else."""
        return self.values["flops" if self.counts == ["flops"] else "tokens"]

    def other_columns(self) -> list[str]:
        taken = {quantity.name for quantity in self.found.values()}
        return [name for name in self.raw.names if name not in taken]

    def note(self, code: str, message: str) -> None:
        self.notices.append(Notice(code, message))

    def drop(self, rows: Mask, reason: str | Callable[[int], str]) -> None:
        """Leave rows out. A row keeps the first reason that it is given."""
        if rows.any():
            places = np.flatnonzero(rows & self.used)
            self._reasons[places] = reason if isinstance(reason, str) else list(map(reason, places.tolist()))
            self.used = self.used & ~rows

    def exclusions(self, names: pa.Array | None = None) -> tuple[Exclusion, ...]:
        rows = np.flatnonzero(~self.used)
        named = []
        if names is not None and rows.size:
            named = [names.take(rows).to_numpy(zero_copy_only=False).tolist()]
        return tuple(map(Exclusion, (rows + 1).tolist(), self._reasons[rows].tolist(), *named))
