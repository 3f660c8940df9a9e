"""CSV, TSV and their kin."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ..errors import InputError, option
from .header_row import HEADER_CELLS, HEADER_WITHIN, find_header, header_score, is_data
from .limits import check_size
from .table import RawTable, listed

_RULE = r"```.*|[-=:|+ \t]*--[-=:|+ \t]*"  # Markdown's fences, and the line under a header
_WIDE_GAP = re.compile(r"\s{2,}")
_LONGEST_PAGE = 100_000  # characters of prose above a table
_SPACES_REMEDY = (
    "If it is a table, fill every cell and put two spaces or more between its columns. If it is a log, show "
    f"where its numbers stand, as in {option('log_pattern', 'step {step}: loss {val_loss}')}."
)


def read_delimited(text: str, named: Collection[str]) -> RawTable:
    """Every cell as text, so that a run named 007 or NA keeps its name."""
    text = _markdown_tables(text, named) or text
    top = _top_lines(text)
    starts: list[tuple[str, int]] = []
    rows: list[list[str]] = []
    score = 0
    for place, (line, offset) in enumerate(top):
        if sum(map(len, rows)) > HEADER_CELLS or (score >= 3 and is_data(re.split(r'[,;\t| "]', line))):
            break
        separator = _separator(top[place : place + 8])
        # A spreadsheet's header can have line breaks inside its quotes.
        window = io.StringIO(text[offset : offset + len(line) + 2000], newline="")
        try:
            row = next(csv.reader(window, delimiter=separator, skipinitialspace=True))
        except csv.Error:
            row = []
        check_size(columns=sum(map(bool, row)))
        if score >= 2 and is_data(row):
            break
        score = max(score, header_score(row, named))
        rows.append(row)
        starts.append((separator, offset + window.tell()))
    place = find_header(rows, named)
    header, (separator, start) = rows[place], starts[place]
    if not header:
        raise InputError("it has no row of column names.")
    if separator == " " and (aligned := _aligned(text[top[place][1] :], named)):
        return aligned
    if separator == " ":
        header = [name for name in header if name not in ("", "#")]
    header[0] = header[0].removeprefix("#")  # as numpy.savetxt writes it
    lines = text.count("\n", start) or text.count("\r", start)
    check_size(rows=lines - HEADER_WITHIN, columns=len(header))  # some lines may be empty
    body = text[start:], separator, len(header)
    try:
        return RawTable(header, _regular(*body) or _irregular(*body))
    except csv.Error as error:
        raise InputError(f"it cannot be split into cells ({error}). Look for an unclosed quote.") from None


def _markdown_tables(text: str, named: Collection[str]) -> str | None:
    """The tables of runs in a page, without the prose around them. They must have one header."""
    if "--" not in text[:_LONGEST_PAGE] or "|" not in text[:_LONGEST_PAGE]:
        return None
    tables: list[list[str]] = []
    for has_bars, run in groupby(text.splitlines(), key=lambda line: "|" in line):
        lines = list(run)
        if has_bars and len(lines) > 2 and re.fullmatch(_RULE, lines[1][:500]):
            tables.append(lines)
    headers = [tuple(name.strip() for name in lines[0].split("|")) for lines in tables]
    scores = [header_score(header, named) for header in headers]
    highest = max(scores, default=0)
    best = [place for place, score in enumerate(scores) if score == highest]
    if len({headers[place] for place in best}) > 1:
        shown = listed([tables[place][0].strip()[:80] for place in best])
        raise InputError(f"it has tables with different columns: {shown}. Save the one to fit by itself.")
    if not best:
        return None
    return "\n".join([tables[best[0]][0], *(line for place in best for line in tables[place][2:])])


def _aligned(text: str, named: Collection[str]) -> RawTable | None:
    """Columns that two spaces or more keep apart, where one space is part of a name or a cell."""
    lines = [line.strip() for line in text.removeprefix("#").splitlines()]
    lines = [line for line in lines if line and line[0] != "#" and not re.fullmatch(_RULE, line[:500])]
    header = _WIDE_GAP.split(lines[0]) if lines else []
    rows = [_WIDE_GAP.split(line) for line in lines[1:]] if len(header) > 1 else []
    if not rows or any(len(row) != len(header) for row in rows):
        return None
    if header_score(header, named) < header_score(lines[0].split(), named) and all(
        len(line.split()) == len(lines[0].split()) for line in lines
    ):
        return None  # a long name has left only one space before the next
    return RawTable(header, (pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)))


def _top_lines(text: str) -> list[tuple[str, int]]:
    """The first lines that hold anything, each with its offset."""
    lines = []
    for match in re.finditer(r"[^\r\n]+", text):
        if match[0].strip(" \t,;") and not re.fullmatch(_RULE, match[0][:500]):
            lines.append((match[0][:1_000_000], match.start()))
        if len(lines) == HEADER_WITHIN:
            break
    if not lines:
        raise InputError("it is empty.")
    return lines


def _separator(lines: Sequence[tuple[str, int]]) -> str:
    # What is inside quotes says nothing about the separator, and misleads the sniffer.
    bare = [re.sub(r'"[^"]*"', "x", line[:2000]).replace("'", "") for line, _ in lines]
    present = [mark for mark in ",;\t|" if any(mark in line for line in bare)]
    if len(present) == 1 and present[0] in bare[0]:
        return present[0]
    sniffer = csv.Sniffer()
    sniffer.preferred = ["\t", ";", "|", ","]  # commas also turn up in names and numbers
    for sample in ("\n".join(bare), bare[0]):
        try:
            return sniffer.sniff(sample, delimiters=",;\t|").delimiter
        except csv.Error:
            continue
    return " "


def _regular(body: str, separator: str, width: int) -> list[pa.Array] | None:
    """The columns, at Arrow's speed, if every row is as wide as the header and its quotes are tidy."""
    quoted = '"' in body
    if separator in " |" or (quoted and (f'{separator} "' in body or body.count('"') % 2)):
        return None
    names = [str(place) for place in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body.encode()),
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=quoted),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    return [column.combine_chunks() for column in table.columns]


def _irregular(body: str, separator: str, width: int) -> list[pa.Array]:
    """The columns of a table typed by hand: rows cut short, comments, spaces before quotes."""
    pieces: list[list[pa.Array]] = []
    rows: list[list[str]] = []
    count = 0

    def flush() -> None:
        cells = np.array(rows, object).reshape(len(rows), width)
        pieces.append([pa.array(cells[:, place], pa.string()) for place in range(width)])
        rows.clear()

    lines = (line[0] for line in re.finditer(r"[^\r\n]+[\r\n]*", body))
    for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
        joined = "".join(row).strip()
        if not joined or re.fullmatch(_RULE, joined[:500]) or (joined[0] == "#" and len(row) != width):
            continue
        count += 1
        if "\n" in row[-1] and row[-1].count(separator) >= width - 1:
            raise InputError(f"row {count} opens a quote that is never closed: {row[-1][:80]!r}.")
        # Between spaces, a missing cell would shift the rest unseen.
        if "".join(row[width:]).strip() or (separator == " " and len(row) < width):
            remedy = f"Put quotes around values that hold {separator!r}."
            raise InputError(
                f"row {count} has {len(row)} cells and the header has {width}: "
                f"{separator.join(row)[:200]!r}. {_SPACES_REMEDY if separator == ' ' else remedy}"
            )
        rows.append(row[:width] + [""] * (width - len(row)))
        if len(rows) == 20_000:
            flush()
    flush()
    return [pa.concat_arrays(parts) for parts in zip(*pieces, strict=True)]
