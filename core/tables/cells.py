"""A table's cells before anything is known of their meaning, whatever format they came from."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import InputError

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]

# Apostrophes already in front count too, so that taking one off always gives the text back.
_FORMULA = r"'*\s*[=+\-@\t\r]"


def protect(text: pa.Array) -> pa.Array:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    return pc.replace_substring_regex(text, f"^({_FORMULA})", r"'\1", max_replacements=1)


def unprotect(text: pa.Array) -> pa.Array:
    if not pc.any(pc.starts_with(text, "'")).as_py():
        return text
    return pc.replace_substring_regex(text, f"^'({_FORMULA})", r"\1", max_replacements=1)


def column_from(values: Any) -> pa.Array:
    """A Series, list or Arrow column as one array: numbers or truth values if all are, or else text."""
    try:
        column = values if isinstance(values, pa.ChunkedArray) else pa.array(values, from_pandas=True)
        if isinstance(column, pa.ChunkedArray):
            column = column.combine_chunks()
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or column.type == pa.bool_():
            return column
        return column.cast(pa.string())
    except (pa.ArrowException, OverflowError):
        # Mixed kinds, lists, or whole numbers past 64 bits (FLOPs often are).
        cells = values.to_pylist() if isinstance(values, pa.ChunkedArray) else values
        return pa.array([None if pd.isna(cell) is True else str(cell) for cell in cells], pa.string())


class Cells:
    """Named columns of equal length. Text is trimmed when it is first asked for."""

    def __init__(self, names: Sequence[object], columns: Iterable[pa.Array]) -> None:
        self.columns: dict[str, pa.Array] = dict(zip(_distinct(names), columns, strict=True))
        self._text: dict[str, pa.Array] = {}
        self._encoded: dict[str, pa.DictionaryArray] = {}

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    @property
    def names(self) -> list[str]:
        return list(self.columns)

    def take(self, rows: Ints) -> "Cells":
        if len(rows) == len(self):
            return self
        return Cells(self.names, (column.take(rows) for column in self.columns.values()))

    @staticmethod
    def stack(tables: Sequence["Cells"]) -> "Cells":
        """The rows of all, under the columns of any."""
        names = list(dict.fromkeys(name for table in tables for name in table.columns))
        columns = []
        for name in names:
            parts = [table.columns.get(name, pa.nulls(len(table), pa.string())) for table in tables]
            if len({part.type for part in parts}) > 1:
                parts = [part.cast(pa.string()) for part in parts]
            columns.append(pa.concat_arrays(parts))
        return Cells(names, columns)

    def labelled(self, name: str, label: str) -> "Cells":
        """With one more column, unless there is one of that name, that says `label` in every row."""
        columns = self.columns | {name: self.columns.get(name, pa.repeat(label, len(self)))}
        return Cells(list(columns), columns.values())

    def without_empty_rows(self) -> "Cells":
        empty = np.ones(len(self), bool)
        for name in self.columns:
            empty &= self.blank(name)
            if not empty.any():
                return self
        return self.take(np.flatnonzero(~empty))

    def text(self, name: str) -> pa.Array:
        if name not in self._text:
            text = self.columns[name].cast(pa.string()).fill_null("")
            self._text[name] = unprotect(pc.utf8_trim_whitespace(text))
        return self._text[name]

    def cell(self, name: str, row: int) -> str:
        return str(self.text(name)[row].as_py())

    def blank(self, name: str) -> Mask:
        column = self.columns[name]
        return to_mask(pc.equal(self.text(name), "") if column.type == pa.string() else column.is_null())

    def distinct(self, name: str) -> pa.Array:
        """The column's distinct values, as text, in the order that `codes` numbers them."""
        return self._encode(name).dictionary.cast(pa.string()).fill_null("")

    def codes(self, name: str) -> Ints:
        """Equal numbers for equal cells."""
        codes: Ints = self._encode(name).indices.to_numpy().astype(np.intp)
        return codes

    def labels(self, name: str) -> tuple[Ints, list[str]]:
        return self.codes(name), self.distinct(name).to_pylist()

    def _encode(self, name: str) -> pa.DictionaryArray:
        if name not in self._encoded:
            column = self.text(name) if self.columns[name].type == pa.string() else self.columns[name]
            self._encoded[name] = column.dictionary_encode("encode")
        return self._encoded[name]

    def find(self, name: str) -> str | None:
        """The column that a user means by `name`, in whatever letter case it was typed."""
        if name in self.columns:
            return name
        alike = [column for column in self.columns if column.casefold() == name.strip().casefold()]
        return alike[0] if len(alike) == 1 else None

    def require(self, name: str, flag: str) -> str:
        column = self.find(name)
        if column is None:
            raise InputError(
                f"{flag}: there is no column {name!r}. The columns are {listed(self.names, 40)}."
            )
        return column


def _distinct(names: Sequence[object]) -> list[str]:
    """Number every column of a repeated name, so that none of them passes for the only one."""
    spaced = pa.array([" ".join(str(name).split()) for name in names], pa.string())
    plain = [name or f"#{place}" for place, name in enumerate(unprotect(spaced).to_pylist(), 1)]
    counts = Counter(plain)
    return [name if counts[name] == 1 else f"{name} #{place}" for place, name in enumerate(plain, 1)]


def to_mask(truths: pa.Array) -> Mask:
    mask: Mask = truths.fill_null(False).to_numpy(zero_copy_only=False)
    return mask


def group(*keys: NDArray[Any]) -> Ints:
    """Number the distinct combinations of `keys` from 0, in order of appearance and in linear time."""
    groups = np.zeros(len(keys[0]), np.intp)
    for place, key in enumerate(keys):
        if place and count_groups(groups) == len(groups):
            break
        if place and (key == key[0]).all():
            continue
        codes = _numbered(key)
        groups = _numbered(groups * count_groups(codes) + codes) if place else codes
    return groups


def _numbered(key: NDArray[Any]) -> Ints:
    # Many keys are groups already, and a large hash table outgrows the cache.
    if key.dtype == np.intp and key.min(initial=0) == 0:
        highest = np.maximum.accumulate(key)
        if np.diff(highest, prepend=-1).max(initial=0) <= 1:
            return key
    return pd.factorize(key, use_na_sentinel=False)[0]


def count_groups(groups: Ints) -> int:
    return int(groups.max(initial=-1)) + 1


def first_rows(groups: Ints) -> Ints:
    """The first row of each group, as `group` numbers them."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(groups), prepend=-1))


def ranges(groups: Ints, values: Floats) -> tuple[Floats, Floats]:
    """The least and the greatest value in each group, NaN aside."""
    low, high = np.full(count_groups(groups), np.inf), np.full(count_groups(groups), -np.inf)
    known = ~np.isnan(values)
    np.minimum.at(low, groups[known], values[known])
    np.maximum.at(high, groups[known], values[known])
    return low, high


def listed(values: Sequence[object], most: int = 8) -> str:
    shown = ", ".join(repr(value) for value in values[:most])
    return shown if len(values) <= most else f"{shown} and {len(values) - most:,} more"
