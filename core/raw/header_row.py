"""Finding the header among the rows above a table, and any row of units under it."""

import re
from collections.abc import Collection, Sequence
from itertools import islice, zip_longest
from typing import Any

import pyarrow as pa

from .headers import is_unit, read_header
from .limits import MAX_COLUMNS, check_size
from .table import RawTable, column_from

HEADER_WITHIN = 100  # lines from the top
HEADER_CELLS = 3 * MAX_COLUMNS  # and cells, since a line may be very long
_NUMBER = re.compile(r"[+-]?[\d.,]*\d[\d.,eE+\- ]*[A-Za-z]?")


def header_score(row: Sequence[str], named: Collection[str]) -> int:
    """How many kinds of column, recognised or `named` by the user, a row holds the names of."""
    names = [" ".join(cell.split()) for cell in row if len(cell) < 200 and not _NUMBER.fullmatch(cell)]
    roles = {name.casefold() if name.casefold() in named else read_header(name).role for name in names}
    return len(roles - {None})


def is_data(row: Sequence[str]) -> bool:
    return sum(_NUMBER.fullmatch(cell.strip()) is not None for cell in row) >= 2


def find_header(rows: Sequence[Sequence[str]], named: Collection[str]) -> int:
    """The row above the data that names the most columns; with no names to go by, the fullest."""
    best, best_rank, seen = 0, (0, 0), 0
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
