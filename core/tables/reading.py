"""`Reading`: a table on its way to a `RunTable`, and the tools that every step uses on it.

Those are a column's or a formula's values in plain units, the user's conditions, and grouping rows.
"""

import fnmatch
import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..arrays import Floats, Ints, Mask
from ..errors import InputError, option
from ..findings import Notice, format_flops, parse_number
from ..laws import LAW_COLUMNS
from ..laws.kind import LawColumn
from ..raw.headers import NATS, SCORE, Header, read_header, says
from ..raw.table import Numbers, RawTable, listed, read_numbers
from .table import COUNTS, Exclusion

_SIGN = r"((?<!\d[eE])\+|\s-\s)"  # a hyphen without spaces is part of a name
_PLACE = "{}"
_IN_A_NAME = r"(?P<number>\d+(?:\.\d+)?(?:[eE]\+?\d+)?[kKmMbBgGtT]?)"
_BY_NAME = re.compile(r"(?P<column>[^:]+):(?P<pairs>[^{}]+=[^=,{}]+)")
Where: TypeAlias = Mapping[str, object] | str | Sequence[str]
_SHORT_KEY = 300  # rows, below which Python numbers a key faster than pandas does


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


class Reading:
    """What every step reads and adds to. A role is `params`, `tokens`, `flops`, `loss`, `budget`…."""

    def __init__(self, raw: RawTable, asked: Mapping[str, str | None]) -> None:
        self.raw = raw
        self.asked = asked  # the columns or formulas that the user gave, by role
        self.found: dict[str, Quantity] = {}  # by role, as the table gives them
        self.values: dict[str, Floats] = {}  # by role, with what was derived
        self.recounted: dict[str, Floats] = {}  # parameters and FLOPs, where `count` asks for others
        self.real_counts = True  # False where the sizes cannot be counts: logarithms, say
        self.steps: Floats | None = None  # of a log with no count of tokens, for a law that needs none
        self.notices: list[Notice] = []
        self.used = np.ones(len(raw), bool)
        self._reasons = np.empty(len(raw), object)

    @property
    def counts(self) -> list[str]:
        """The roles of the counts that the table gives."""
        return [role for role in COUNTS if role in self.found]

    @property
    def progress(self) -> Floats:
        """How far each row's run had trained: its tokens, or else its FLOPs or `steps`."""
        if self.steps is not None:
            return self.steps
        return self.values["flops" if self.counts == ["flops"] else "tokens"]

    def law_columns(self, describing: str | None = None) -> list[LawColumn]:
        """Those that the table has: all of them, or those of the "model" or of the "data"."""
        return [x for x in LAW_COLUMNS if x.name in self.values and describing in (None, x.describes)]

    def law_values(self, describing: str | None = None) -> list[Floats]:
        return [self.values[column.name] for column in self.law_columns(describing)]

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
        """`names` are those of every row's run."""
        rows = np.flatnonzero(~self.used)
        numbers, reasons = (rows + 1).tolist(), self._reasons[rows].tolist()
        if names is None or not rows.size:
            return tuple(map(Exclusion, numbers, reasons))
        runs = names.take(rows).to_numpy(zero_copy_only=False).tolist()
        return tuple(map(Exclusion, numbers, reasons, runs))


def typical(values: Floats) -> float:
    finite = values[np.isfinite(values)]
    return float(np.quantile(finite, 0.5, method="lower")) if len(finite) else math.nan


def read_column(reading: Reading, role: str, name: str) -> Quantity:
    # Losses are never whole, so they show which decimal mark the table uses.
    mark = reading.found["loss"].numbers.mark if "loss" in reading.found else None
    header, numbers = read_header(name), read_numbers(reading.raw, name, mark, small=role == "loss")
    values, steps = numbers.values, []
    with np.errstate(all="ignore"):
        if header.log_base and not typical(values) > 100:
            values = header.log_base**values
            steps.append(f"holds logarithms to base {header.log_base:.4g}, which were undone")
        if role == "loss" and header.perplexity:
            values = np.log(values)
            steps.append("is perplexity, so the loss is its natural logarithm")
        if role != "loss" and header.scale != 1:
            values = np.where(numbers.has_unit, values, values * header.scale)
            steps.append(f"was multiplied by {format_flops(header.scale)}, the unit in its name")
    return Quantity(name, values, name, numbers, " and ".join(steps))


def asked_quantity(reading: Reading, role: str, wanted: str) -> Quantity | None:
    column = reading.raw.find(wanted)
    if column is None and wanted.lower() == "none" and role != "loss":
        return None
    if column is None and (listing := _BY_NAME.fullmatch(wanted)):
        return _by_name(reading.raw, role, listing["column"], listing["pairs"])
    quantity = read_column(reading, role, column) if column else _formula(reading, role, wanted)
    if quantity.numbers.unreadable.any() and not np.isfinite(quantity.values).any():
        example = reading.raw.cell(quantity.column, int(quantity.numbers.unreadable.argmax()))
        pattern = size_pattern(reading.raw, quantity.column)
        remedy = f" To take the number from it, give {option(role, pattern)}." if pattern else ""
        raise InputError(f"{option(role)}: column {quantity.column!r} holds text, like {example!r}.{remedy}")
    return quantity


def names_in(formula: str) -> set[str]:
    """What may be columns, in lower case."""
    if listing := _BY_NAME.fullmatch(formula):
        return {listing["column"].strip().casefold()}
    parts = [formula, *re.split(rf"{_SIGN}|\*", formula)]
    return {(x.partition(":")[0] if _PLACE in x else x).strip().casefold() for x in parts if x}


def times(quantity: Quantity, factor: str) -> str:
    """The formula for a multiple of the quantity."""
    terms = [quantity.name] if quantity.name == quantity.column else re.split(_SIGN, quantity.name)
    return "".join(term if place % 2 else f"{term}*{factor}" for place, term in enumerate(terms))


def _by_name(raw: RawTable, role: str, name: str, pairs: str) -> Quantity:
    """A number for each value of a column, from `small=20M,large=125M` or `*1-3B*=1.3B`.

    A folder's name stands for the paths in it. Of several patterns that match, the longest wins.
    """
    column = raw.require(name, option(role))
    given = {x.strip(): parse_number(number) for x, number in re.findall(r"(.+?)=([^=,]+)(?:,|$)", pairs)}
    patterns = sorted((name for name in given if "*" in name), key=len, reverse=True)

    def number(label: str) -> float | None:
        matching = (x for x in patterns if fnmatchcase(label, x.replace("[", "[[]")))
        return given.get(label) or given.get(label.partition("/")[0]) or given.get(next(matching, label))

    numbers = {label: number(label) for label in raw.labels(column)}
    lacking = [label for label, value in numbers.items() if value is None]
    if lacking:
        raise InputError(
            f"{option(role)} gives no number for {listed(lacking)}. "
            "Add each as NAME=NUMBER, where * in a name stands for any text."
        )
    values = np.array(list(numbers.values()), float)[raw.codes(column)]
    never = np.zeros(len(raw), bool)
    return Quantity(f"{column}:{pairs}", values, column, Numbers(values, never, never, never))


def _formula(reading: Reading, role: str, wanted: str) -> Quantity:
    """A sum of products. Units in headers do not apply, so that `compute*1e9` can supply one."""
    raw = reading.raw
    pieces = ["+", *re.split(_SIGN, wanted)]
    total = np.zeros(len(raw))
    columns: list[tuple[str, Numbers]] = []
    for sign, term in zip(pieces[::2], pieces[1::2], strict=True):
        product = np.full(len(raw), 1.0 if sign == "+" else -1.0)
        for factor in map(str.strip, term.split("*")):
            if _PLACE not in factor and re.match(r"-?[\d.]", factor) and not raw.find(factor):
                values = np.full(len(raw), parse_number(factor))
            else:
                column, numbers = _factor(reading, role, factor)
                columns.append((column, numbers))
                values = numbers.values
            with np.errstate(all="ignore"):
                product *= values
        with np.errstate(all="ignore"):
            total += product
    if columns:
        return Quantity(wanted, total, *columns[0])
    if role == "loss":  # which is never a constant
        raw.require(wanted, option(role))
    never = np.zeros(len(raw), bool)
    return Quantity(wanted, total, wanted, Numbers(total, never, never, never))


def _factor(reading: Reading, role: str, factor: str) -> tuple[str, Numbers]:
    name, _, pattern = factor.partition(":") if _PLACE in factor else (factor, "", "")
    column = reading.raw.require(name, option(role))
    if not pattern:
        return column, read_column(reading, role, column).numbers
    found = _extract(reading.raw, column, pattern)
    if found.null_count == len(found) > 0:
        example = reading.raw.cell(column, 0)
        raise InputError(f"{option(role)}: {pattern!r} matches no {column!r}, such as {example!r}.")
    numbers = read_numbers(RawTable([column], [found]), column)
    unmatched = numbers.missing & ~reading.raw.blank(column)
    if (unmatched & reading.used).any():
        names = reading.raw.text(column).filter(unmatched & reading.used).unique().to_pylist()
        message = (
            f"{pattern!r} finds no number in {listed(names, 4)}, so those runs are left out. To keep them, "
            f"give {option(role)} a number for each {column!r}, "
            f"written like {column}:*small*=20M,*large*=1.3B."
        )
        reading.note("unmatched-names", message)
    return column, numbers._replace(missing=numbers.missing & ~unmatched, unreadable=unmatched)


def _extract(raw: RawTable, column: str, pattern: str) -> pa.Array:
    """The number that stands where the pattern has {}."""
    before, _, after = pattern.partition(_PLACE)
    text = pa.array(raw.labels(column), pa.string())
    found = pc.extract_regex(text, re.escape(before) + _IN_A_NAME + re.escape(after)).flatten()[0]
    # 1-3B, 1_3B and 1p3B stand for 1.3B as often as not, and neither of their numbers is the size.
    in_halves = rf"(?:^|\D){re.escape(before)}\d[-_p,]\d{{1,2}}[mMbB]{re.escape(after)}"
    return pc.if_else(pc.match_substring_regex(text, in_halves), None, found).take(raw.codes(column))


def size_pattern(raw: RawTable, column: str) -> str | None:
    """A formula for the first thing like 125M in a column of names, if it differs between them."""
    found = len(raw) and re.search(r"([^\d.]?)[\d.]{1,9}[KMBkmb](?![A-Za-z])", raw.cell(column, 0))
    if not found:
        return None
    pattern = found[1].strip(" +*") + _PLACE
    sizes = _extract(raw, column, pattern)
    alike = pc.all(pc.match_substring_regex(sizes.fill_null(""), "[KMBkmb]$")).as_py()
    return f"{column}:{pattern}" if alike and len(sizes.unique()) > 1 else None


def parse_where(where: Where | None) -> dict[str, list[str]]:
    """The values wanted in each column. COLUMN!=VALUE leaves its "!" on the column."""
    conditions: dict[str, list[str]] = {}
    if isinstance(where, Mapping):
        for key, wanted in where.items():
            choices = wanted if isinstance(wanted, list | tuple | set | frozenset) else [wanted]
            conditions[key] = sorted(map(str, choices))
        return conditions
    for text in [where] if isinstance(where, str) else where or []:
        key, equals, value = str(text).partition("=")
        if not (key and equals):
            raise InputError(f"{option('where')} takes COLUMN=VALUE, such as dataset=c4; not {text!r}.")
        conditions[key] = sorted([*conditions.get(key, []), value])
    return conditions


def apply_where(reading: Reading, conditions: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Keep the rows that meet every condition, and give the values asked for in each column."""
    raw, columns = reading.raw, {}
    for key, choices in conditions.items():
        negated = key.endswith("!") and raw.find(key) is None
        column = raw.require(key[:-1] if negated else key, option("where"))
        labels, condition = raw.labels(column), option("where", f"{key}={','.join(choices)}")
        matching = _any_of(labels, choices)
        if labels and not matching.any():
            raise InputError(f"{condition}: no row has that value. {column!r} holds {listed(labels, 20)}.")
        reading.drop(matching[raw.codes(column)] == negated, f"left out by {condition}")
        if labels and not reading.used.any():
            raise InputError(f"No row is left after {condition}. Loosen the conditions.")
        columns[column] = choices
    return columns


def _matching(labels: list[str], wanted: str) -> Mask:
    """The labels that are `wanted`: exactly; failing that as a number, as a pattern, or as a list."""
    if wanted in labels and not wanted[:1].isdigit():
        return np.array([label == wanted for label in labels])
    numbers = read_numbers(RawTable(["value"], [pa.array([*labels, wanted])]), "value").values
    equal: Mask = np.isclose(numbers[:-1], numbers[-1], rtol=1e-12, atol=0)
    if equal.any():
        return equal
    pattern = re.compile(fnmatch.translate(_folded(wanted).replace("[", "[[]")))
    alike = np.array([pattern.match(_folded(label)) is not None for label in labels], bool)
    return alike if alike.any() or "," not in wanted else _any_of(labels, wanted.split(","))


def _any_of(labels: list[str], choices: list[str]) -> Mask:
    """Nothing if one choice matches nothing: a misspelt value in a list must not pass unnoticed."""
    matches = np.array([_matching(labels, choice.strip()) for choice in choices], bool)
    matches = matches.reshape(len(choices), len(labels))
    return np.logical_and(matches.any(axis=0), matches.any(axis=1).all())


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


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
    if key.dtype == np.intp and len(key) < _SHORT_KEY:  # a wide table asks this of thousands of short columns
        seen: dict[int, int] = {}
        return np.array([seen.setdefault(value, len(seen)) for value in key.tolist()], np.int64)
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


def varies_within(groups: Ints, key: NDArray[Any]) -> bool:
    return count_groups(group(groups, key)) > count_groups(groups)


def last_rows(groups: Ints, values: Floats) -> Ints:
    """For each row, the row of its group that has the greatest value."""
    if count_groups(groups) == len(groups):
        return np.arange(len(groups))
    rows = np.flatnonzero(~(values < ranges(groups, values)[1][groups]))
    last = np.zeros(count_groups(groups), np.int64)
    np.maximum.at(last, groups[rows], rows)
    return last[groups]


def chains(groups: Ints, values: Floats, factor: float) -> Ints:
    """Divide `groups` wherever one of their values is over `factor` times the one below it."""
    order = np.lexsort((values, groups))
    breaks = (np.diff(groups[order]) != 0) | (values[order][1:] > factor * values[order][:-1])
    chained = np.zeros(len(order), np.int64)
    chained[order[1:]] = np.cumsum(breaks)
    return chained


def alike(groups: Ints, values: Floats, factor: float) -> Ints:
    """Divide `groups` by value, where values within `factor` of each other are one."""
    if count_groups(groups) == len(groups):
        return groups
    near = chains(groups, values, factor)
    # A dense ladder chains from each value to the next, and is no single point.
    low, high = ranges(near, values)
    return group(near, np.where((high > factor * low)[near], values, 0))
