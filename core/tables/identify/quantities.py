"""A column's values in plain units, or those of a formula: `step*524288`, `embed+body`, `file:lm-{}`."""

import re
from fnmatch import fnmatchcase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError, option
from ...quantities import format_flops, parse_number
from ...raw.headers import read_header
from ...raw.numbers import Numbers, read_numbers
from ...raw.table import RawTable, listed
from ..reading import Quantity, Reading, typical

_SIGN = r"((?<!\d[eE])\+|\s-\s)"  # a hyphen without spaces is part of a name
_PLACE = "{}"
_IN_A_NAME = r"(?P<number>\d+(?:\.\d+)?(?:[eE]\+?\d+)?[kKmMbBgGtT]?)"
_BY_NAME = re.compile(r"(?P<column>[^:]+):(?P<pairs>[^{}]+=[^=,{}]+)")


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
    if lacking := [label for label, value in numbers.items() if value is None]:
        raise InputError(
            f"{option(role)} gives no number for {listed(lacking)}. "
            "Add each as NAME=NUMBER, where * in a name stands for any text."
        )
    values = np.array(list(numbers.values()), float)[raw.codes(column)]
    never = np.zeros(len(raw), bool)
    return Quantity(f"{column}:{pairs}", values, column, Numbers(values, never, never, never))


def _formula(reading: Reading, role: str, wanted: str) -> Quantity:
    """A sum of products. Units in headers do not apply, so that `compute*1e9` can supply one."""
    raw, pieces = reading.raw, ["+", *re.split(_SIGN, wanted)]
    total, read = np.zeros(len(raw)), []
    for sign, term in zip(pieces[::2], pieces[1::2], strict=True):
        product = np.full(len(raw), 1.0 if sign == "+" else -1.0)
        for factor in map(str.strip, term.split("*")):
            if _PLACE not in factor and re.match(r"-?[\d.]", factor) and not raw.find(factor):
                values = np.full(len(raw), parse_number(factor))
            else:
                read.append(_factor(reading, role, factor))
                values = read[-1][1].values
            with np.errstate(all="ignore"):
                product *= values
        with np.errstate(all="ignore"):
            total += product
    if not read and role == "loss":
        raw.require(wanted, option(role))
    never = np.zeros(len(raw), bool)
    return Quantity(wanted, total, *(read[0] if read else (wanted, Numbers(total, never, never, never))))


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
