"""Spreadsheets: xlsx, xls and ods."""

import io
import re
import struct
import zipfile
from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from .header_row import from_rows, header_score, with_units
from .limits import check_size
from .table import RawTable

_MOST_EMPTY_CELLS = 2_000_000
_XLSX_CELL = re.compile(rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Z]+)(\d+)[^>]*(?<!/)>""")
_ODS_TAG = re.compile(rb"<table:(?:covered-)?table-(row|cell)\b([^>]*)>")
_XLS_DIMENSIONS = re.compile(rb"\x00\x02\x0e\x00(..\0\0..[\0\1]\0.\0.[\0\1])\0\0", re.DOTALL)


def read_workbook(data: bytes, suffix: str, named: Collection[str]) -> RawTable:
    """The sheet that holds runs. Several such sheets are stacked, with a column `sheet` to choose by."""
    from python_calamine import CalamineError, CalamineWorkbook

    _check_extent(data)
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names]
    except CalamineError as error:
        raise InputError(f"it is not a workbook that can be opened as {suffix[1:]} ({error}).") from None
    tables = {sheet.name: from_rows(rows, named) for sheet in sheets if (rows := sheet.to_python())}
    if not tables:
        raise InputError("it is empty.")
    scores = {name: min(header_score(raw.names, named), 3) for name, raw in tables.items()}
    tables = {name: raw for name, raw in tables.items() if scores[name] == max(scores.values())}
    if len(tables) == 1:
        return tables.popitem()[1]
    return RawTable.stack([with_units(raw).labelled("sheet", name) for name, raw in tables.items()])


def _check_extent(data: bytes) -> None:
    """The library fills the whole rectangle up to a sheet's last cell, however little is in it."""
    if data.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        size = sum(part.file_size for part in archive.infolist())
        check_size(size=size)
        names = archive.namelist()
        corners = [_xlsx_corner(archive.read(name)) for name in names if name.endswith(".xml")]
        corners += _ods_corners(archive.read("content.xml")) if "content.xml" in names else []
    else:
        size, corners = len(data), [struct.unpack("<4xI2xH", x) for x in _XLS_DIMENSIONS.findall(data)]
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
    letter, digits = (
        (after[0] >= ord("A")) & (after[0] <= ord("Z")),
        (after >= ord("0")) & (after <= ord("9")),
    )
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


def _ods_corners(xml: bytes) -> Iterator[tuple[int, int]]:
    for sheet in xml.split(b"</table:table>")[:-1]:
        row = column = bottom = right = 0
        for tag in _ODS_TAG.finditer(sheet):
            repeated = re.search(rb'-repeated="(\d{1,12})', tag[2])
            count = int(repeated[1]) if repeated else 1
            row, column = (row + count, 0) if tag[1] == b"row" else (row, column + count)
            if b"value-type" in tag[2]:
                bottom, right = row, max(right, column)
        yield bottom, right
