"""The back-test, of any law: refit it without some runs, and hold it against them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from ..arrays import Floats, Interval, Ints, Mask
from ..errors import InputError, option
from ..findings import (
    COUNT_NAMES,
    Table,
    capitalised,
    counted,
    format_amount,
    format_loss,
    format_times,
    interval_name,
    rounded,
    span,
)
from ..solver.forms import LawForm

MOST_HELD_OUT = 200  # that are scored and listed


class HoldOutError(InputError):
    """The user's own choice of runs is at fault, and not the table."""

    @classmethod
    def too_little(cls, error: InputError) -> "HoldOutError":
        return cls(f"{option('hold_out')} leaves too little to fit. {error}")


@dataclass(frozen=True, kw_only=True)
class HeldOutRun:
    run: str
    row: int
    x: float  # its FLOPs, or the variable of a one-variable law
    predicted: float
    interval: Interval | None
    actual: float

    @property
    def inside(self) -> bool | None:
        return self.interval[0] <= self.actual <= self.interval[1] if self.interval else None


@dataclass(frozen=True, kw_only=True)
class Backtest:
    fitted: int  # runs
    reach: float  # the largest run held out, over the largest fitted
    runs: tuple[HeldOutRun, ...]  # the largest first

    @property
    def errors(self) -> list[float]:
        return [abs(run.predicted / run.actual - 1) for run in self.runs]

    @property
    def error(self) -> float:
        return float(np.mean(self.errors))

    @property
    def inside(self) -> int:
        return sum(bool(run.inside) for run in self.runs)

    def table(self, variable: str, calibrated: bool, most: int = 5, longest_name: int = 1000) -> Table:
        rows = []
        for run in self.runs[:most]:
            name = run.run if len(run.run) <= longest_name else f"row {run.row}"
            predicted = format_loss(run.predicted), span(run.interval, format_loss)
            rows.append(
                (name, format_amount(run.x, variable), *predicted, measured_text(run.actual, run.inside))
            )
        header = (
            "Run",
            capitalised(COUNT_NAMES.get(variable, variable)),
            "Predicted",
            interval_name(calibrated),
            "Actual",
        )
        verdict = f"{self.error:.1%} off on {counted(len(self.runs), 'held-out run')}"
        if self.runs[0].interval:
            verdict += f", with {self.inside:,} inside the interval"
        basis = f"It was fitted to {counted(self.fitted, 'other run')}"
        if self.reach > 1.1:
            basis += f", and asked to reach {format_times(rounded(self.reach, 2))} beyond them"
        return Table("Back-test", header, rows, [f"The law was {verdict}.", f"{basis}."])


def measured_text(loss: float, inside: bool | None) -> str:
    """A measured loss, marked if it missed the interval that was predicted for it."""
    return f"{format_loss(loss)} (outside)" if inside is False else format_loss(loss)


def back_test(
    frame: Any,
    x: Floats,
    inputs: Sequence[Floats],
    kept: Mask,
    held: Ints,
    law: LawForm,
    interval: Callable[..., tuple[Floats, Floats]] | None = None,
    most: int | None = MOST_HELD_OUT,
) -> Backtest:
    """Score a law that was fitted to the `kept` rows on the `most` first of the `held` ones.

    `x` is each row's scale, and `inputs` are what the law and its `interval` take.
    """
    rows = held[:most]
    held_inputs = [values[rows] for values in inputs]
    predicted = np.broadcast_to(law.loss(*held_inputs), rows.shape).tolist()
    intervals: list[Interval | None] = [None] * rows.size
    if interval:
        low, high = interval(*held_inputs)
        intervals = list(zip(low.tolist(), high.tolist(), strict=True))
    names, numbers, actual = (frame[name].iloc[rows].tolist() for name in ("run", "row", "loss"))
    runs = tuple(
        HeldOutRun(
            run=names[i],
            row=numbers[i],
            x=at,
            predicted=predicted[i],
            interval=intervals[i],
            actual=actual[i],
        )
        for i, at in enumerate(x[rows].tolist())
    )
    return Backtest(fitted=int(kept.sum()), reach=float(x[held].max() / (x[kept].max() or 1)), runs=runs)


def named_runs(frame: Any, names: Sequence[str]) -> Mask:
    """The rows of runs named outright, by a pattern, or as COLUMN=VALUE."""
    found = np.zeros(len(frame), dtype=bool)
    for name in names:
        column, _, pattern = name.partition("=")
        if column not in frame or name in set(frame["run"]):
            column, pattern = "run", name
        matches = _matching(frame[column], pattern)
        if not matches.any():
            example = repr(str(frame["run"].iloc[-1])) if len(frame) else "its name"
            raise HoldOutError(
                f"{option('hold_out')}: no run in use matches {name!r}. Give a run's name, like {example}, "
                "a pattern with *, or COLUMN=VALUE."
            )
        found |= matches
    rows: Mask = frame["run"].isin(frame["run"][found]).to_numpy()
    return rows


def _matching(column: Any, pattern: str) -> Mask:
    if column.dtype.kind in "fi":
        with suppress(ValueError):  # so that 3e11 matches 300000000000
            pattern = f"{float(pattern):.15g}"
    texts = [f"{x:.15g}" if isinstance(x, float) else str(x) for x in column.tolist()]
    return np.array([text == pattern or fnmatchcase(text, pattern) for text in texts], dtype=bool)
