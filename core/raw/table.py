"""A table's cells before anything is known of their meaning, whatever format they came from."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..arrays import Ints, Mask
from ..errors import InputError
from .headers import STEP, says

FILE = "file"  # the column that says which file a row came from
MLFLOW_PREFIX = r"^(?:metrics|params|tags)\."  # taken off on loading, and still understood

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


class RawTable:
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

    @staticmethod
    def from_pandas(frame: pd.DataFrame) -> "RawTable":
        if any(name is not None and name not in frame.columns for name in frame.index.names):
            frame = frame.reset_index(allow_duplicates=True)
        names = [" ".join(map(str, name)) if isinstance(name, tuple) else name for name in frame.columns]
        return RawTable(names, (column_from(values) for _, values in frame.items()))

    @staticmethod
    def from_arrow(table: pa.Table) -> "RawTable":
        while any(pa.types.is_struct(field.type) for field in table.schema):
            table = table.flatten()
        return RawTable(table.column_names, map(column_from, table.columns))

    @staticmethod
    def stack(tables: Sequence["RawTable"]) -> "RawTable":
        """The rows of all, under the columns of any."""
        names = list(dict.fromkeys(name for table in tables for name in table.columns))
        columns = []
        for name in names:
            kinds = {table.columns[name].type for table in tables if name in table.columns}
            kind = kinds.pop() if len(kinds) == 1 else pa.string()
            parts = [
                x.columns[name].cast(kind) if name in x.columns else pa.nulls(len(x), kind) for x in tables
            ]
            columns.append(pa.concat_arrays(parts))
        return RawTable(names, columns)

    def labelled(self, name: str, label: str) -> "RawTable":
        """With one more column, unless there is one of that name, that says `label` in every row."""
        columns = self.columns | {name: self.columns.get(name, pa.repeat(label, len(self)))}
        return RawTable(list(columns), columns.values())

    def without_empty_rows(self) -> "RawTable":
        empty = np.ones(len(self), bool)
        for name in self.columns:
            empty &= self.blank(name)
            if not empty.any():
                return self
        return RawTable(self.names, (column.filter(~empty) for column in self.columns.values()))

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

    def codes(self, name: str) -> Ints:
        """Equal numbers for equal cells."""
        return np.array(self._encode(name).indices, np.int64)

    def labels(self, name: str) -> list[str]:
        """The column's distinct values, as text, in the order that `codes` numbers them."""
        return list(self._encode(name).dictionary.cast(pa.string()).fill_null("").to_pylist())

    def rows_where(self, name: str, test: Callable[[str], bool]) -> Mask:
        return np.array([test(label) for label in self.labels(name)], bool)[self.codes(name)]

    def _encode(self, name: str) -> pa.DictionaryArray:
        if name not in self._encoded:
            column = self.text(name) if self.columns[name].type == pa.string() else self.columns[name]
            self._encoded[name] = column.dictionary_encode("encode")
        return self._encoded[name]

    def find(self, name: str) -> str | None:
        """The column that a user means by `name`: in any letter case, or without its section, as in
        `model.width`. Each name for the step finds the others.
        """
        if name in self.columns:
            return name
        alike = [column for column in self.columns if column.casefold() == name.strip().casefold()]
        if not alike and (short := re.sub(MLFLOW_PREFIX, "", name)) in self.columns:
            return short
        alike = alike or [column for column in self.columns if column.endswith(f".{name}")]
        if not alike and says(name, STEP):
            alike = [column for column in self.columns if says(column, STEP)]
        return alike[0] if len(alike) == 1 else None

    def require(self, name: str, asker: str) -> str:
        if (column := self.find(name)) is None:
            raise InputError(f"{asker}: there is no column {name!r}. {self.listing()}")
        return column

    def listing(self) -> str:
        return f"The columns are {listed(self.names, 40)}."


def _distinct(names: Sequence[object]) -> list[str]:
    """Number every column of a repeated name, so that none of them passes for the only one."""
    spaced = pa.array([" ".join(str(name).split()) for name in names], pa.string())
    plain = [name or f"#{place}" for place, name in enumerate(unprotect(spaced).to_pylist(), 1)]
    counts = Counter(plain)
    return [name if counts[name] == 1 else f"{name} #{place}" for place, name in enumerate(plain, 1)]


def to_mask(truths: pa.Array) -> Mask:
    return np.asarray(truths.fill_null(False), bool)


def listed(values: Sequence[object], most: int = 8) -> str:
    shown = ", ".join(repr(value) for value in values[:most])
    return shown if len(values) <= most else f"{shown} and {len(values) - most:,} more"
