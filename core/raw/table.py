"""`RawTable`: a table's cells, whatever format they came from, and the numbers that they spell.

Numbers are read a column at a time, as people write them: 12M, 110,678,115, 3,05, 1.2 × 10^18.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..arrays import Floats, Ints, Mask
from ..errors import InputError
from .headers import (
    FLOP_POWERS,
    PERCENTAGES,
    PF_DAY,
    PF_DAYS,
    POWERS,
    STEP,
    header_score,
    is_data,
    is_unit,
    read_header,
    says,
)

MAX_BYTES = 256 * 2**20  # after unpacking
MAX_ROWS = 2_000_000
MAX_COLUMNS = 5_000
_BYTES_A_CELL = 4  # what even an empty one takes

FILE = "file"  # the column that says which file a row came from
MLFLOW_PREFIX = r"^(?:metrics|params|tags)\."  # taken off on loading, and still understood
# Apostrophes already in front count too, so that taking one off always gives the text back.
_FORMULA = r"'*\s*[=+\-@\t\r]"
HEADER_WITHIN = 100  # lines from the top
HEADER_CELLS = 3 * MAX_COLUMNS  # and cells, since a line may be very long

# How numbers are spelled.
MISSING = ("", "-", "--", "–", "—", "?", "na", "n/a", "#n/a", "<na>", "null", "none", "tbd")
_SAMPLE_ROWS = 50  # that show whether a column holds numbers
_SUFFIXES = POWERS | FLOP_POWERS | dict.fromkeys(("", "pfdays", "flop", "flops"), 0) | {"%": -2}
_SUPERSCRIPTS = dict(zip("⁰¹²³⁴⁵⁶⁷⁸⁹", "0123456789", strict=True))
_NUMBER = (
    r"^['~≈]?(?P<digits>[+-]?[\d.,]*\d[.,]?)(?:(?:e|[x×*·]10(?:\^|\*\*))(?P<exponent>[+-]?\d{1,3}))?"
    r"(?P<suffix>%|[a-z]*?)(?:param(?:eter)?s?|tok(?:en)?s?|nats?|bpb)?$"
)
_GROUPED = r"[1-9]\d{{0,2}}(?:{0}\d{{2,3}})*{0}\d{{3}}"  # groups of two are Indian
_WITH_POINT = rf"^[+-]?(?:{_GROUPED.format(',')}|\d*)(?:\.\d*)?$"
_WITH_COMMA = rf"^[+-]?(?:{_GROUPED.format('[.]')}|\d*)(?:,\d*)?$"
_EITHER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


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
        check_size(size=len(label) * len(self))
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
        short = re.sub(MLFLOW_PREFIX, "", name)
        if not alike and short in self.columns:
            return short
        alike = alike or [column for column in self.columns if column.endswith(f".{name}")]
        if not alike and says(name, STEP):
            alike = [column for column in self.columns if says(column, STEP)]
        return alike[0] if len(alike) == 1 else None

    def require(self, name: str, asker: str) -> str:
        column = self.find(name)
        if column is None:
            raise InputError(f"{asker}: there is no column {name!r}. {self.listing()}")
        return column

    def listing(self) -> str:
        return f"The columns are {listed(self.names, 40)}."


def check_size(*, size: int = 0, rows: int = 0, columns: int = 0) -> None:
    """Refuse a table that is too large. A small file can unpack to a huge one, so call this beforehand."""
    if rows > MAX_ROWS:
        limit = f"{MAX_ROWS:,} rows"
    elif columns > MAX_COLUMNS:
        limit = f"{MAX_COLUMNS:,} columns"
    elif max(size, rows * columns * _BYTES_A_CELL) > MAX_BYTES:
        limit = f"{MAX_BYTES >> 20} MiB, unpacked"
    else:
        return
    raise InputError(
        f"The table is over the limit of {limit}. Keep fewer checkpoints or columns, and no long text."
    )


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


def filled_forward(values: Floats, known: Mask, *, fill_start: bool = True) -> Floats:
    """Each unknown value as the last known one before it.

    Those before any known value become the first known one or, without `fill_start`, the first of all.
    """
    start = known.argmax() if fill_start else 0
    return values[np.maximum.accumulate(np.where(known, np.arange(len(values)), start))]


def find_header(rows: Sequence[Sequence[str]], named: Collection[str]) -> int:
    """The row above the data that names the most columns; with no names to go by, the fullest."""
    best, best_rank = 0, (0, 0)
    seen = 0  # cells
    for place, row in enumerate(rows):
        if seen > HEADER_CELLS or (best_rank[0] >= 2 and is_data(row)):
            break
        seen += len(row)
        score = header_score(row, named)
        rank = (score if score >= 2 else 0, sum(bool(cell.strip()) for cell in row))
        # Of two rows that name as much, the upper is a title.
        if rank > best_rank or (rank == best_rank and score >= 2):
            best, best_rank = place, rank
    return best


def with_units(raw: RawTable) -> RawTable:
    """The table without empty rows, and with any row of units (M, GFLOPs, nats) moved into its header."""
    raw = raw.without_empty_rows()
    measured = [name for name in raw.names if read_header(name).role]
    if len(raw) < 2 or len(measured) < 2:
        return raw
    units = {name: raw.columns[name][0].cast(pa.string()).as_py() or "" for name in measured}
    if not any(units.values()) or not all(map(is_unit, units.values())):
        return raw
    changed = {name: f"{name} ({unit.strip('()[] ')})" for name, unit in units.items()}
    # A name keeps its plain form, which wins over rivals, unless the unit changes its meaning.
    changed = {name: new for name, new in changed.items() if read_header(new) != read_header(name)}
    return RawTable([changed.get(name, name) for name in raw.names], (c[1:] for c in raw.columns.values()))


def from_rows(rows: list[list[Any]], named: Collection[str]) -> RawTable:
    """The table in a sheet's rows, without the columns that hold nothing."""
    place = find_header([[str(cell) for cell in row] for row in rows[:HEADER_WITHIN]], named)
    check_size(rows=len(rows) - place - 1, columns=sum(cell != "" for cell in rows[place]))
    width = len(rows[place])
    columns = islice(zip_longest(*rows[place:], fillvalue=""), width)
    filled = [column for column in columns if any(cell != "" for cell in column)]
    bodies = (
        [None if x == "" else x for x in column[1:]] if "" in column else column[1:] for column in filled
    )
    return RawTable([column[0] for column in filled], map(column_from, bodies))


class Numbers(NamedTuple):
    values: Floats  # NaN where a cell holds no number
    missing: Mask  # blank, or a word for blank
    unreadable: Mask
    has_unit: Mask  # the cell names its own multiple, so the header's does not apply
    mark: str | None = None  # the decimal mark, where the cells show it


def read_numbers(raw: RawTable, name: str, mark: str | None = ".", small: bool = False) -> Numbers:
    """A column's numbers.

    1,234 and 1.234 are read as the other cells of the column are, and failing that with the table's
    decimal `mark`. In a column of `small` numbers, such as losses, both are a little over one.
    """
    column = raw.columns[name]
    never = np.zeros(len(column), bool)
    if column.type == pa.bool_():
        return Numbers(np.full(len(column), np.nan), never, ~never, never)
    if column.type != pa.string():
        return Numbers(_floats(column), raw.blank(name), never, never)
    if (mark != "," or small) and not column.null_count:
        with suppress(pa.ArrowInvalid):  # most columns need no trimming, and have no blank
            _floats(column[:100])  # Arrow is slow to fail on a long column
            return Numbers(_floats(column), never, never, never, "." if small else None)
    text, blank = raw.text(name), raw.blank(name)
    if mark != "," or small:
        with suppress(pa.ArrowInvalid):
            _floats(_without(text[:100], blank[:100]))
            return Numbers(_floats(_without(text, blank)), blank, never, never, "." if small else None)
    if (mark == "," or small) and not pc.any(pc.match_substring(text, ".")).as_py():
        with suppress(pa.ArrowInvalid):  # quick, where the decimal comma is the only oddity
            plain = pc.replace_substring(text, ",", ".")
            return Numbers(_floats(_without(plain, blank)), blank, never, never, ",")
    # Sizes and budgets repeat, so each distinct spelling is read once.
    encoded = text.dictionary_encode()
    values, missing, unreadable, has_unit, shown = _read_spellings(encoded.dictionary, name, mark, small)
    rows = encoded.indices.to_numpy()
    return Numbers(values[rows], missing[rows], unreadable[rows], has_unit[rows], shown)


def numeric_columns(raw: RawTable) -> set[str]:
    """The columns that hold more numbers than words, judged by a sample of each."""
    text = [name for name, column in raw.columns.items() if column.type == pa.string()]
    numeric = {name for name, column in raw.columns.items() if column.type not in (pa.string(), pa.bool_())}
    if not text or not len(raw):
        return numeric | set(text)
    # All at once, since a reading takes as long for fifty cells as for thousands.
    rows = pa.array(np.arange(0, len(raw), len(raw) // _SAMPLE_ROWS + 1))
    samples = pa.concat_arrays([raw.columns[name].take(rows) for name in text])
    cells = pc.ascii_lower(samples)
    number = _matches(cells, r"^-?\d+(?:\.\d+)?(?:e[+-]?\d\d?)?$")
    word = _matches(cells, "^[a-hj-mo-su-z]")  # i, n and t may begin inf, nan and tbd
    if not (number | word | to_mask(pc.equal(cells, ""))).all():
        read = read_numbers(RawTable(["all"], [samples]), "all", small=True)
        number, word = np.isfinite(read.values), read.unreadable
    surplus = (number.astype(int) - word).reshape(len(text), -1).sum(axis=1)
    return numeric | {name for name, more in zip(text, surplus, strict=True) if more >= 0}


def _read_spellings(cells: pa.Array, name: str, mark: str | None, small: bool) -> Numbers:
    text = _plain_spelling(cells)
    missing = to_mask(pc.is_in(text, pa.array(MISSING)))
    nan, infinite = _matches(text, r"^[+-]?nan$"), _matches(text, r"^[+-]?(inf|infinity|∞)$")
    digits, exponent, suffix = (part.fill_null("") for part in pc.extract_regex(text, _NUMBER).flatten())
    place = pc.index_in(suffix, pa.array(list(_SUFFIXES)))
    known = to_mask(place.is_valid()) & to_mask(pc.not_equal(digits, ""))
    if not says(name, PERCENTAGES):
        known &= to_mask(pc.not_equal(suffix, "%"))
    has_unit = to_mask(pc.not_equal(suffix, ""))
    has_exponent = to_mask(pc.not_equal(exponent, ""))

    comma, shown = _decimal_commas(digits, known, has_exponent | small, mark, name)
    known &= np.where(comma, _matches(digits, _WITH_COMMA), _matches(digits, _WITH_POINT))
    as_comma = pc.replace_substring(pc.replace_substring(digits, ".", ""), ",", ".")
    plain = pc.if_else(comma, as_comma, pc.replace_substring(digits, ",", ""))
    # The multiple goes into the exponent, as multiplying would round: 802.8K is exactly 802800.
    power = np.array(list(_SUFFIXES.values()))[place.fill_null(0).to_numpy()]
    power += np.nan_to_num(_floats(_without(exponent, ~has_exponent))).astype(int)
    spelled = pc.binary_join_element_wise(plain, pa.array(power).cast("string"), "e")
    values = _floats(_without(spelled, ~known))
    values[to_mask(pc.equal(suffix, "pfdays"))] *= PF_DAY
    values[infinite] = np.inf
    return Numbers(values, missing, ~(known | missing | nan | infinite), has_unit, shown)


def _plain_spelling(text: pa.Array) -> pa.Array:
    """Lower case, with spaces and apostrophes between digits gone and typeset exponents made plain."""
    text = pc.utf8_lower(text)
    if not pc.any(pc.match_substring_regex(text, r"[^\w.,+-]|day|_")).as_py():
        return text
    text = pc.replace_substring_regex(text, "10([⁰¹²³⁴⁵⁶⁷⁸⁹])", r"10^\1")
    for raised, digit in (_SUPERSCRIPTS | {"−": "-"}).items():
        text = pc.replace_substring(text, raised, digit)
    text = pc.utf8_lower(pc.utf8_normalize(text, "NFKC"))
    for pattern, replacement in (
        # Emphasis in Markdown, HTML or LaTeX, footnote marks, and the spread after a mean.
        (r"^(?:[*_`$]|<(?:b|strong)>|\\\w+\{)+|(?:[*_`$†‡}]|</\w+>)+$", ""),
        (r"(\d)[*_`$}\s]*(?:±|\+/-|\\pm)\s*[\d.,]+$", r"\1"),
        (PF_DAYS, "pfdays"),
        (r"[\s\pZ_'’](\d{3})", r"\1"),
        (r"[\s\pZ]+(\D)|([^\d.,])[\s\pZ]+", r"\1\2"),  # "3 4" keeps its space, and stays unreadable
        (r"[\s\pZ]+10(\^|\*\*)", r"10\1"),
        (r"^10(\^|\*\*)", "1e"),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def _decimal_commas(
    digits: pa.Array, known: Mask, fractional: Mask, mark: str | None, name: str
) -> tuple[Mask, str | None]:
    """Which cells have a comma for their decimal mark, and the column's mark if it shows one."""
    point, comma = _matches(digits, _WITH_POINT) & known, _matches(digits, _WITH_COMMA) & known
    either = _matches(digits, _EITHER) & known
    has_comma = to_mask(pc.match_substring(digits, ","))
    point &= ~(either & fractional & has_comma)
    comma &= ~(either & fractional & ~has_comma)
    either &= ~fractional
    shows_point, shows_comma = (point & ~comma).any(), (comma & ~point).any()
    if shows_point and shows_comma and either.any():
        value = digits[int(either.argmax())].as_py()
        raise InputError(
            f"Column {name!r} mixes decimal points and decimal commas, so {value!r} could be read two ways. "
            "Write the column one way."
        )
    shown = None
    if shows_point != shows_comma:
        shown = "," if shows_comma else "."
    return np.where(either, (shown or mark) == ",", comma & ~point), shown


def _matches(text: pa.Array, pattern: str) -> Mask:
    return to_mask(pc.match_substring_regex(text, pattern))


def _without(text: pa.Array, unwanted: Mask) -> pa.Array:
    return pc.if_else(unwanted, None, text) if unwanted.any() else text


def _floats(column: pa.Array) -> Floats:
    return np.array(column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
