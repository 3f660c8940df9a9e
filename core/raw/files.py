"""From a file or a DataFrame to a raw table, with CSV and its kin read here."""

import csv
import gzip
import hashlib
import io
import re
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from ..errors import InputError, option
from ..files import decode
from .headers import STEP, header_score, is_data, says
from .table import (
    HEADER_CELLS,
    HEADER_WITHIN,
    MAX_BYTES,
    MLFLOW_PREFIX,
    RawTable,
    check_size,
    find_header,
    listed,
    with_units,
)

FORMATS = "CSV, TSV, JSON, JSON Lines, Parquet or xlsx"
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, *_PARQUET, *_WORKBOOKS)
_DAMAGED = OSError, EOFError, zlib.error, zipfile.BadZipFile, pa.ArrowException, RecursionError, UnicodeError

_SNIFFED_CHARACTERS = 50_000
_LINE_START = 500  # characters that a pattern is tried on, since a line may be very long
_LONGEST_PAGE = 100_000  # characters of prose above a table
_ROWS_A_BATCH = 20_000  # held as Python lists at one time

PRINTED_LOSS = re.compile(r"(?i)loss['\"]?[:= ]+['\"]?\d+\.\d{2}")
_LAST_NUMBER = re.compile(r"\d+(?:\.(\d*))?$")
_PAIR = re.compile(r"(?<![^\s,;|])([A-Za-z_][\w/.]{0,80}) ?[:=] ?([^\s,;|]+)")
_RULE = re.compile(r"```.*|[-=:|+ \t]*--[-=:|+ \t]*")  # Markdown's fences, and the line under a header
_WIDE_GAP = re.compile(r"\s{2,}")

PATTERN_EXAMPLE = option("log_pattern", "step {step}: loss {val_loss}")
_SPACES_REMEDY = (
    "If it is a table, fill every cell and put two spaces or more between its columns. If it is a log, show "
    f"where its numbers stand, as in {PATTERN_EXAMPLE}."
)


class Opened(NamedTuple):
    """A file or a DataFrame, in memory."""

    content: RawTable | str  # text, until it is known to be a table
    path: Path | None = None
    sha256: str | None = None

    @property
    def name(self) -> str:
        return self.path.name if self.path else "DataFrame"


@dataclass(frozen=True, kw_only=True)
class SourceTable:
    """The rows that one file, DataFrame, study or run's folder gives."""

    name: str
    raw: RawTable
    kind: Literal["file", "study folder", "run folder"] = "file"
    path: Path | None = None
    sha256: str | None = None
    constants: Mapping[str, float | str] = field(default_factory=dict)  # further columns, of one value each


def open_file(path: Path, named: Collection[str]) -> Opened:
    """A file's cells, where its format settles them, or else its text.

    `named` are the columns that the user expects, in lower case.
    """
    with naming_the_file(path):
        check_size(size=path.stat().st_size)
        with path.open("rb") as file:
            stored = file.read(MAX_BYTES + 1)  # a pipe has no size
        data = stored
        if path.name.lower().endswith(".gz"):
            data = gzip.GzipFile(fileobj=io.BytesIO(stored)).read(MAX_BYTES + 1)
        check_size(size=len(data))
        content = _unpack(data, suffix_of(path.name), named)
        if isinstance(content, RawTable):
            content = tidied(content)
    return Opened(content, path, hashlib.sha256(stored).hexdigest())


def open_table(path: Path, named: Collection[str]) -> Opened:
    """As `open_file`, with text split into cells if it is plainly a whole table."""
    opened = open_file(path, named)
    text = opened.content
    if isinstance(text, RawTable) or is_json(text, path):
        return opened
    if not has_header(text, named) or without_half_a_line(text) is not text:
        return opened
    with naming_the_file(path):
        return opened._replace(content=text_table(text, named))


def load_file(path: Path, named: Collection[str]) -> tuple[RawTable, str | None]:
    """The cells of a file that is known to be a table, such as a study's runs.csv, and its SHA-256."""
    content, _, sha256 = open_file(path, named)
    if isinstance(content, str):
        with naming_the_file(path):
            content = tidied(_read_pairs(content) or _read_delimited(content, named))
    return content, sha256


def load_frame(frame: pd.DataFrame) -> RawTable:
    check_size(rows=len(frame), columns=frame.shape[1])
    return _without_mlflow_prefixes(RawTable.from_pandas(frame).without_empty_rows())


def text_table(text: str, named: Collection[str]) -> RawTable:
    """The cells of delimited text, or of key=value lines. Raises if it turns out to be a printed log."""
    raw = _read_pairs(text) or _read_delimited(text, named)
    for name in raw.names:
        if PRINTED_LOSS.search(name):
            example = option("log_pattern", "epoch {step} * loss {val_loss}")
            raise InputError(
                f"its lines give a loss, as in {name[:60]!r}, and no step. Show where the numbers stand, "
                f"as in {example}."
            )
    return tidied(raw)


def suffix_of(name: str) -> str:
    """In lower case, and under any .gz."""
    return Path(name.lower().removesuffix(".gz")).suffix


def is_json(text: str, path: Path) -> bool:
    return suffix_of(path.name) in JSON_SUFFIXES or re.match(r"\s*(\{|\[\s*[{\[])", text) is not None


def is_events(name: str) -> bool:
    """Whether a file is one of TensorBoard's."""
    return ".tfevents." in name and not name.endswith(".profile-empty")


def has_header(text: str, named: Collection[str]) -> bool:
    """Whether a line near the top names columns, and the next has as many cells."""
    top = text[:_SNIFFED_CHARACTERS].splitlines()[:HEADER_WITHIN]
    lines = [line[:2000] for line in top if re.search(r"\w", line)]
    for line, below in pairwise(lines):
        names = re.split(r"[,;\t|]", line)
        steps = [name.strip().casefold() for name in names if says(name, STEP)]
        is_header = header_score(names, [*named, *steps]) >= 2 and not re.search(r"[:= ]\d", line)
        if is_header and len(re.split(r"[,;\t|]", below)) == len(names):
            return True
    return False


def joint_digest(digests: Iterable[str | None]) -> str:
    return hashlib.sha256("".join(filter(None, digests)).encode()).hexdigest()


def without_half_a_line(text: str) -> str:
    """A killed run may leave its last line cut short, in a number that is longer in the lines above."""
    if not text[-1:].isdecimal() and not text.endswith("."):
        return text
    *above, last = text[-20_000:].splitlines()
    shape = re.sub(r"[\d.]+", "", last)
    alike = [line for line in above if re.sub(r"[\d.]+", "", line) == shape]
    decimals = [len(found[1] or "") for line in (*alike, last) if (found := _LAST_NUMBER.search(line))]
    if len(decimals) < 3:
        return text
    usual = min(decimals[:-1]) if decimals[-1] else sorted(decimals)[len(decimals) // 2]
    is_cut = decimals[-1] <= 1 and usual >= 3
    return text.removesuffix(last) if is_cut else text


@contextmanager
def naming_the_file(path: Path) -> Iterator[None]:
    """Whatever goes wrong while it is read becomes an InputError that names it."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"There is no file or folder {str(path)!r}.") from None
    except InputError as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    except _DAMAGED as error:
        raise InputError(f"Cannot read {path}: {error}. It should be {FORMATS}, as its name says.") from None


def tidied(raw: RawTable) -> RawTable:
    """Without empty rows, and with its names and units in one header."""
    raw = with_units(raw)
    check_size(rows=len(raw), columns=len(raw.columns))
    return _without_mlflow_prefixes(raw)


def _unpack(data: bytes, suffix: str, named: Collection[str]) -> RawTable | str:
    if suffix in _PARQUET:
        from .formats import read_parquet

        return read_parquet(data)
    if suffix in _WORKBOOKS:
        from .workbooks import read_workbook

        return read_workbook(data, suffix, named)
    if suffix != ".json":
        lines = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
        check_size(rows=lines - HEADER_WITHIN)
    if suffix in (".jsonl", ".ndjson"):
        from .formats import read_regular_lines

        raw = read_regular_lines(data)
        if raw:
            return raw
    text = decode(data)
    if "\0" in text[:1000].partition("\n")[0]:
        raise InputError(f"it is not text. Save it as {FORMATS} (in Excel, choose CSV UTF-8).")
    return text.replace("\0", "")  # the padding of fixed-width exports


def _without_mlflow_prefixes(raw: RawTable) -> RawTable:
    """MLflow calls every setting a parameter, so that `params.lr` would pass for the model's size."""
    if "run_id" not in raw.columns or not any(name.startswith("metrics.") for name in raw.names):
        return raw
    columns = {}
    for name, column in raw.columns.items():
        short = re.sub(MLFLOW_PREFIX, "", name)
        taken = short != name and (short in columns or short in raw.columns)
        columns[f"config.{short}" if taken else short] = column
    return RawTable(list(columns), columns.values())


def _read_pairs(text: str) -> RawTable | None:
    """A log such as `step:2000 val_loss:3.5`, if most of its first lines are like that."""
    top = [
        line[:_LINE_START] for line in text[:_SNIFFED_CHARACTERS].splitlines()[:HEADER_WITHIN] if line.strip()
    ]
    logged = sum(len(_PAIR.findall(line)) >= 2 for line in top)
    if logged <= len(top) / 2:
        return None
    # A table's run names may hold pairs too, but it has a header.
    if any(header_score(re.split(r"[,;\t|]", line), ()) >= 2 for line in top if not _PAIR.search(line)):
        return None
    from .formats import records_table

    records = (dict(_PAIR.findall(line)) for line in text.splitlines())
    return records_table([record for record in records if record])


def _read_delimited(text: str, named: Collection[str]) -> RawTable:
    """Every cell as text, so that a run named 007 or NA keeps its name."""
    text = _markdown_tables(text, named) or text
    header, separator, header_start, start = _header_line(text, named)
    if not header:
        raise InputError("it has no row of column names.")
    if separator == " ":
        aligned = _aligned(text[header_start:], named)
        if aligned:
            return aligned
        header = [name for name in header if name not in ("", "#")]
    header[0] = header[0].removeprefix("#")  # as numpy.savetxt writes it
    lines = text.count("\n", start) or text.count("\r", start)
    check_size(rows=lines - HEADER_WITHIN, columns=len(header))  # some lines may be empty
    body, width = text[start:], len(header)
    try:
        return RawTable(header, _regular(body, separator, width) or _irregular(body, separator, width))
    except csv.Error as error:
        raise InputError(f"it cannot be split into cells ({error}). Look for an unclosed quote.") from None


def _header_line(text: str, named: Collection[str]) -> tuple[list[str], str, int, int]:
    """The header's cells, its separator, and where in the text it starts and ends."""
    top = _top_lines(text)
    rows: list[list[str]] = []
    found = []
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
        found.append((row, separator, offset, offset + window.tell()))
    return found[find_header(rows, named)]


def _markdown_tables(text: str, named: Collection[str]) -> str | None:
    """The tables of runs in a page, without the prose around them. They must have one header."""
    if "--" not in text[:_LONGEST_PAGE] or "|" not in text[:_LONGEST_PAGE]:
        return None
    tables: list[list[str]] = []
    for has_bars, run in groupby(text.splitlines(), key=lambda line: "|" in line):
        lines = list(run)
        if has_bars and len(lines) > 2 and _RULE.fullmatch(lines[1][:_LINE_START]):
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
    lines = [line for line in lines if line and line[0] != "#" and not _RULE.fullmatch(line[:_LINE_START])]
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
        if match[0].strip(" \t,;") and not _RULE.fullmatch(match[0][:_LINE_START]):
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
        if not joined or _RULE.fullmatch(joined[:_LINE_START]) or (joined[0] == "#" and len(row) != width):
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
        if len(rows) == _ROWS_A_BATCH:
            flush()
    flush()
    return [pa.concat_arrays(parts) for parts in zip(*pieces, strict=True)]
