"""Spreadsheets: xlsx, xls and ods.

The library fills the whole rectangle up to a sheet's last cell, and gives each cell its own copy of text
that the file holds once. So a workbook is measured before it is opened.
"""

import io
import re
import struct
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from .headers import header_score
from .table import RawTable, check_size, from_rows, with_units

_MOST_EMPTY_CELLS = 2_000_000
_XLSX_CELL = re.compile(rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Z]+)(\d+)[^>]*(?<!/)>""")
_ODS_TAG = re.compile(rb"<table:(?:covered-)?table-(row|cell)\b([^>]*)>")
_XLS_DIMENSIONS = re.compile(rb"\x00\x02\x0e\x00(..\0\0..[\0\1]\0.\0.[\0\1])\0\0", re.DOTALL)
_XLSX_STRING = re.compile(rb"<(?:\w+:)?si[\s/>]")
_XLSX_STRING_USE = re.compile(rb"""t\s*=\s*["']s["'][^<>]*>(?:\s*<(?:\w+:)?v>(\d{1,9})<)?""")
_ODS_SPACES = re.compile(rb"""text:c=["'](\d{1,12})""")
_XLS_STRING_USE = re.compile(rb"\xfd\x00\x0a\x00.{6}(.{4})", re.DOTALL)
# Text of one byte a character, or of two. A longer string is cut into records of 8,224 bytes.
_XLS_LONG_TEXT = re.compile(rb"[\t\n\r\x20-\xfe]{256,}|(?:[\t\n\r\x20-\xfe].){256,}", re.DOTALL)
_XLS_HALF_A_RECORD, _XLS_LONGEST_STRING = 4000, 32_767


def read_workbook(data: bytes, suffix: str, named: Collection[str]) -> RawTable:
    """The sheet that holds runs. Several such sheets are stacked, with a column `sheet` to choose by."""
    from python_calamine import CalamineError, CalamineWorkbook

    _check_extent(data)
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names]
    except CalamineError as error:
        raise InputError(f"it is not a workbook that can be opened as {suffix[1:]} ({error}).") from None
    tables = {}
    for sheet in sheets:
        rows = sheet.to_python()
        if rows:
            tables[sheet.name] = from_rows(rows, named)
    if not tables:
        raise InputError("it is empty.")
    scores = {name: min(header_score(raw.names, named), 3) for name, raw in tables.items()}
    tables = {name: raw for name, raw in tables.items() if scores[name] == max(scores.values())}
    if len(tables) == 1:
        return tables.popitem()[1]
    return RawTable.stack([with_units(raw).labelled("sheet", name) for name, raw in tables.items()])


def _check_extent(data: bytes) -> None:
    if data.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        size = sum(part.file_size for part in archive.infolist())
        check_size(size=size)
        if "xl/workbook.bin" in archive.namelist():
            raise InputError("it is a binary workbook (xlsb). Save it as xlsx or CSV.")
        parts = [archive.read(part) for part in archive.infolist()]
        corners, text = list(map(_xlsx_corner, parts)), _xlsx_text(parts)
        if "content.xml" in archive.namelist():
            for rows, columns, repeated_text in _ods_sheets(archive.read("content.xml")):
                corners.append((rows, columns))
                text += repeated_text
    else:
        size, text = len(data), _xls_text(data)
        corners = [struct.unpack("<4xI2xH", x) for x in _XLS_DIMENSIONS.findall(data)]
    check_size(size=text)
    if sum(rows * columns for rows, columns in corners) > _MOST_EMPTY_CELLS + size / 4:
        rows, columns = max(corners, key=lambda corner: corner[0] * corner[1])
        raise InputError(
            f"a sheet reaches row {rows:,} and column {columns:,}, and is nearly all empty. "
            "Delete the stray cells (Ctrl+End finds the last), or save the table as CSV."
        )


def _reaches_far(xml: NDArray[np.uint8]) -> bool:
    """Whether a reference like r="B7" may reach column AA or row 100,000. A pattern takes far longer."""
    starts = np.flatnonzero(xml[1:-8] == ord("="))
    starts = starts[xml[starts] == ord("r")]
    after = xml[starts + np.arange(4, 10)[:, None]]
    letter = (after[0] >= ord("A")) & (after[0] <= ord("Z"))
    digits = (after >= ord("0")) & (after <= ord("9"))
    return bool(letter.any() or digits.all(axis=0).any())


def _xlsx_corner(xml: bytes) -> tuple[int, int]:
    if not _reaches_far(np.frombuffer(xml, np.uint8)):
        return 0, 0
    letters, rows = set(), set()
    for cell in _XLSX_CELL.finditer(xml):
        letters.add(cell[1])
        rows.add(cell[2])
    last = max(letters, key=lambda name: (len(name), name), default=b"")[:9]
    columns = sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(last)))
    return max((int(row[:12]) for row in rows), default=0), columns


def _xlsx_text(parts: list[bytes]) -> int:
    """The bytes of shared strings, once for each cell that shows them."""
    lengths: list[int] = []
    for xml in parts:
        if b"sst" in xml:
            starts = [found.start() for found in _XLSX_STRING.finditer(xml)]
            lengths += (end - start for start, end in pairwise([*starts, len(xml)]))
    if not lengths:
        return 0
    uses = Counter(place for xml in parts for place in _XLSX_STRING_USE.findall(xml))
    longest = max(lengths)  # for a cell whose string cannot be told
    return sum(
        count * (lengths[int(place)] if place and int(place) < len(lengths) else longest)
        for place, count in uses.items()
    )


def _xls_text(data: bytes) -> int:
    """Roughly the same, taking the string that is used most to be the longest."""
    most_uses = max(Counter(_XLS_STRING_USE.findall(data)).values(), default=0)
    longest = max(map(len, _XLS_LONG_TEXT.findall(data)), default=0) if most_uses > 1 else 0
    return most_uses * (_XLS_LONGEST_STRING if longest > _XLS_HALF_A_RECORD else longest)


def _ods_sheets(xml: bytes) -> Iterator[tuple[int, int, int]]:
    """Each sheet's last row and column, and its bytes of text once cells and spaces are repeated."""
    for sheet in xml.split(b"</table:table>")[:-1]:
        row = column = bottom = right = 0
        height, text = 1, sum(map(int, _ODS_SPACES.findall(sheet)))
        for tag in _ODS_TAG.finditer(sheet):
            repeated = re.search(rb'-repeated="(\d{1,12})', tag[2])
            count = int(repeated[1]) if repeated else 1
            if tag[1] == b"row":
                row, column, height = row + count, 0, count
                continue
            column += count
            if b"value-type" in tag[2]:
                bottom, right = row, max(right, column)
                if height * count > 1:
                    following = _ODS_TAG.search(sheet, tag.end())
                    cell = sheet[tag.start() : following.start() if following else None]
                    text += height * count * (len(cell) + sum(map(int, _ODS_SPACES.findall(cell))))
        yield bottom, right, text
