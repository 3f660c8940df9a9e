"""CSV, TSV and their kin, and finding the header among the lines above a table."""

import csv
import io
import re
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ..errors import InputError
from .cells import Cells
from .headers import read_header

HEADER_WITHIN = 100  # lines from the top


def header_score(row: Sequence[str], named: Collection[str]) -> int:
    """How many kinds of column, recognised or `named` by the user, a row holds the names of."""
    names = [" ".join(cell.split()) for cell in row if len(cell) < 200]
    return len(
        {name.casefold() if name.casefold() in named else read_header(name).role for name in names} - {None}
    )


def is_data(row: Sequence[str]) -> bool:
    return (
        sum(re.fullmatch(r"\s*[+-]?[\d.,]*\d[\d.,eE+\- ]*[A-Za-z]?\s*", cell) is not None for cell in row)
        >= 2
    )


def find_header(rows: Sequence[Sequence[str]], named: Collection[str]) -> int:
    """The row above the data that names the most columns; with no names to go by, the fullest."""
    best, best_rank = 0, (0, 0)
    for place, row in enumerate(rows):
        if best_rank[0] >= 2 and is_data(row):
            break
        score = header_score(row, named)
        rank = (score if score >= 2 else 0, sum(bool(cell.strip()) for cell in row))
        # Of two rows that name as much, the upper is a title.
        if rank > best_rank or (rank == best_rank and score >= 2):
            best, best_rank = place, rank
    return best


def read_delimited(text: str, named: Collection[str]) -> Cells:
    """Every cell as text, so that a run named 007 or NA keeps its name."""
    lines = _top_lines(text)
    separators, rows = [], []
    for place, line in enumerate(lines):
        separators.append(_separator(lines[place : place + 8]))
        rows.append(next(csv.reader([line[0]], delimiter=separators[-1], skipinitialspace=True), []))
        if is_data(rows[-1]) and any(header_score(row, named) >= 2 for row in rows[:-1]):
            break
    place = find_header(rows, named)
    separator, body = separators[place], io.StringIO(text[lines[place][1] :], newline="")
    try:
        reader = csv.reader(body, delimiter=separator, skipinitialspace=True)
        header = next(reader)
        start = body.tell()
        columns = None if separator == " " else _regular(body.read(), separator, len(header))
        if columns is None:
            body.seek(start)
            columns = _irregular(body, separator, len(header))
    except csv.Error as error:
        raise InputError(
            f"the table cannot be split into cells ({error}). Look for an unclosed quote."
        ) from None
    header[0] = header[0].removeprefix("#")  # as numpy.savetxt writes it
    return Cells(header, columns)


def _top_lines(text: str) -> list[tuple[str, int]]:
    """The first lines that hold anything, each with its offset."""
    lines = []
    for match in re.finditer(r"[^\r\n]+", text):
        if match[0].strip(" \t,;"):
            lines.append((match[0][:100_000], match.start()))
        if len(lines) == HEADER_WITHIN:
            break
    if not lines:
        raise InputError("it is empty.")
    return lines


def _separator(lines: Sequence[tuple[str, int]]) -> str:
    # What is inside quotes says nothing about the separator, and misleads the sniffer.
    bare = [re.sub(r'"[^"]*"', "x", line[:2000]).replace("'", "") for line, _ in lines]
    for sample in ("\n".join(bare), bare[0]):
        try:
            return csv.Sniffer().sniff(sample, delimiters=",;\t|").delimiter
        except csv.Error:
            continue
    return " "


def _regular(body: str, separator: str, width: int) -> list[pa.Array] | None:
    """The columns, at Arrow's speed, if every row is as wide as the header and its quotes are tidy."""
    if '"' in body and (f'{separator} "' in body or body.count('"') % 2):
        return None
    names = [str(place) for place in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body.encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 30),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    return [
        column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns
    ]


def _irregular(body: io.StringIO, separator: str, width: int) -> list[pa.Array]:
    """The columns of a table typed by hand: rows cut short, comments, spaces before quotes."""
    pieces: list[list[pa.Array]] = []
    rows: list[list[str]] = []
    count = 0

    def flush() -> None:
        cells = np.array(rows, object).reshape(len(rows), width)
        pieces.append([pa.array(cells[:, place], pa.string()) for place in range(width)])
        rows.clear()

    for row in csv.reader(body, delimiter=separator, skipinitialspace=True):
        if not any(cell.strip() for cell in row) or (row[0].startswith("#") and len(row) != width):
            continue
        count += 1
        if any(cell.strip() for cell in row[width:]):
            raise InputError(
                f"row {count} has {len(row)} cells and the header has {width}: {separator.join(row)[:200]!r}. "
                f"Put quotes around values that hold {separator!r}."
            )
        if "\n" in row[-1] and row[-1].count(separator) >= width - 1:
            raise InputError(f"row {count} opens a quote that is never closed: {row[-1][:80]!r}.")
        rows.append(row[:width] + [""] * (width - len(row)))
        if len(rows) == 20_000:
            flush()
    flush()
    return [pa.concat_arrays(parts) for parts in zip(*pieces, strict=True)]
