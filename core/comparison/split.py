"""One table as several candidates, told apart by a column."""

from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from ..errors import InputError, option
from ..raw.table import RawTable
from ..tables.read import Sources, hints_from, read_runs
from ..tables.reading import Reading, Where, apply_where, first_rows, group, parse_where
from ..tables.table import RunTable

MOST_CANDIDATES = 64
_MOST_VALUES = 12  # of a column that may tell variants of one candidate apart
_COLUMNS = ("params", "tokens", "flops", "loss", "run")
Conditions = dict[str, list[str]]


@dataclass(frozen=True)
class Candidates:
    tables: dict[str, RunTable]  # by name, in the order asked for or else the table's
    set_aside: list[str]  # variants with few runs, and values with none that can be used


def split_table(source: Any, by: str, where: Where | None = None, **options: Any) -> Candidates:
    """`by` is COLUMN, or COLUMN=A,B for some of its values. `options` are those of `read_runs`.

    A value whose runs mix several experiments gives a candidate for each that has many runs.
    """
    key, _, wanted = by.partition("=")
    columns = {role: options.get(role) for role in _COLUMNS}
    conditions = parse_where(where)
    raw = Sources(source, hints_from(columns, options.get("log_pattern"), [key, *conditions])).raw
    column = raw.require(key, option("by"))
    values = [x.strip() for x in wanted.split(",")] if wanted else None
    values = values or [x for (x,) in _combinations(raw, conditions, [column]) if x]
    if not 2 <= len(set(values)) <= MOST_CANDIDATES:
        raise InputError(
            f"{option('by', by)} gives {len(set(values)):,} of the 2 to {MOST_CANDIDATES} candidates "
            "that can be ranked. Name a column that labels the experiments, or its values as COLUMN=A,B."
        )
    found = Candidates({}, [])
    for value in values:
        name, own = _label(column, value), conditions | {column: [value]}
        try:
            variants = _variants(source, raw, own, options)
        except InputError as error:
            raise InputError(f"In {name}: {error}") from error
        runs = {variant: table.frame["run"].nunique() for variant, table in variants.items()}
        kept = [variant for variant in variants if 2 * runs[variant] > max(runs.values())]
        for variant, table in variants.items():
            if variant in kept:
                length = next(n for n in count() if sum(x[:n] == variant[:n] for x in kept) == 1)
                found.tables[", ".join([name, *variant[:length]])] = table
            else:
                found.set_aside.append(", ".join([name, *variant]))
    if len(found.tables) < 2:
        raise InputError(f"Under {option('by', by)}, fewer than two candidates have runs that can be used.")
    return found


def _label(column: str, value: str) -> str:
    return value if value[:1].isalpha() and value.lower() not in ("true", "false") else f"{column}={value}"


def _combinations(raw: RawTable, conditions: Conditions, columns: list[str]) -> list[tuple[str, ...]]:
    """The values that these columns take together, in the rows that meet the conditions."""
    reading = Reading(raw, {})
    apply_where(reading, conditions)
    rows = np.flatnonzero(reading.used)
    rows = np.sort(rows[first_rows(group(*(raw.codes(name)[rows] for name in columns)))])
    return list(zip(*(raw.text(name).take(rows).to_pylist() for name in columns), strict=True))


def _variants(
    source: Any, raw: RawTable, conditions: Conditions, options: dict[str, Any]
) -> dict[tuple[str, ...], RunTable]:
    def read(more: Conditions) -> RunTable:
        return read_runs(source, where=conditions | more, **options)

    def readable(pooled: list[str]) -> bool:
        try:
            read({name: ["*"] for name in pooled})
        except InputError:
            return False
        return True

    try:
        return {(): read({})}
    except InputError:
        counts = {name: len(_combinations(raw, conditions, [name])) for name in raw.names}
        columns = sorted((x for x in counts if 1 < counts[x] <= _MOST_VALUES), key=lambda x: -counts[x])
        if not readable(columns):  # the trouble is not a mixture
            raise
    # The fewest columns that must be pooled for the runs to be read are those that tell them apart.
    for name in tuple(columns):
        rest = [x for x in columns if x != name]
        if readable(rest):
            columns = rest
    columns.reverse()
    found = {}
    for values in _combinations(raw, conditions, columns):
        own = conditions | {name: [value] for name, value in zip(columns, values, strict=True)}
        for more, table in _variants(source, raw, own, options).items():
            found[(*map(_label, columns, values), *more)] = table
    return found
