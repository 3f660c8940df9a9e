"""Small files that would unpack to huge tables."""

import gzip
import io
import json
import struct
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from isoflop.core import InputError
from isoflop.core.raw import table as limits

RUNS = {"params": [1e7] * 2000, "tokens": [1e9] * 2000, "loss": [3.0] * 2000}
NOTES = ["x" * 1000] * 2000


def workbook(stray):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.active.append(list(RUNS))
    book.active.append([1e7, 1e9, 3])
    book.active["XFD1048576"].number_format = "0.0"  # a format alone takes no room
    book.active[stray] = "x"
    book.save(file)
    return file.getvalue()


def test_a_stray_cell_is_read_past_or_refused(read):
    assert read(workbook("ZZ90"), "a.xlsx").frame.loss.tolist() == [3]
    with pytest.raises(InputError, match="row 900,000 and column 702"):
        read(workbook("ZZ900000"), "a.xlsx")


def test_a_stray_cell_in_other_workbooks(read):
    far = (
        b'<table:table-row table:number-rows-repeated="900000"><table:table-cell/></table:table-row>'
        b'<table:table-row><table:table-cell table:number-columns-repeated="700"/>'
        b'<table:table-cell office:value-type="float" office:value="1"/></table:table-row></table:table>'
    )
    file = io.BytesIO()
    with zipfile.ZipFile(Path(__file__).with_name("runs.ods")) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"</table:table>", far))
    with pytest.raises(InputError, match="column 701"):
        read(file.getvalue(), "a.ods")
    start, record, rest = Path(__file__).with_name("runs.xls").read_bytes().partition(b"\x00\x02\x0e\x00")
    with pytest.raises(InputError, match="row 65,536 and column 256"):
        read(start + record + struct.pack("<IIHHH", 0, 65536, 0, 256, 0) + rest[14:], "a.xls")


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (NOTES, {}),
        ([[note] for note in NOTES], {}),
        ([{"text": note} for note in NOTES], {}),
        (NOTES, {"use_dictionary": False, "column_encoding": {"more": "DELTA_BYTE_ARRAY"}}),
        (pa.array(NOTES, pa.binary(1000)), {}),
        ([[0] * 125] * 2000, {}),
    ],
    ids=["text", "lists", "structs", "deltas", "fixed", "numbers"],
)
def test_parquet_is_limited_by_its_decoded_size(read, monkeypatch, column, options):
    file = io.BytesIO()
    pq.write_table(pa.table(RUNS | {"more": column}), file, **options)
    assert read(file.getvalue(), "a.parquet").frame.loss.tolist() == [3]
    monkeypatch.setattr(limits, "MAX_BYTES", 2**20)
    with pytest.raises(InputError, match="1 MiB, unpacked"):
        read(file.getvalue(), "a.parquet")


def test_columns_are_limited_and_short_rows_count_in_full(read):
    def header(width):
        return "params,tokens,loss," + ",".join(f"c{place}" for place in range(width)) + "\n"

    with pytest.raises(InputError, match="5,000 columns"):
        read(header(5000))
    with pytest.raises(InputError, match="MiB, unpacked"):
        read(header(1000) + "1,2,3\n" * 100_000)


def rewritten(data, change):
    """A zip archive, with `change` made to each of its parts."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)))
    return file.getvalue()


def with_shared_strings(uses):
    """A sheet of 2,000 runs, of which some show one long note and the rest a short one."""
    words = ["params", "tokens", "loss", "note", "ok", NOTES[0]]
    header = "".join(f'<c t="s"><v>{place}</v></c>' for place in range(4))
    run = '<row><c><v>1e7</v></c><c><v>1e9</v></c><c><v>3</v></c><c t="s"><v>{}</v></c></row>'
    rows = f"<row>{header}</row>" + run.format(5) * uses + run.format(4) * (2000 - uses)
    empty = io.BytesIO()
    openpyxl.Workbook().save(empty)
    strings = "<sst>" + "".join(f"<si><t>{word}</t></si>" for word in words) + "</sst>"
    sheet = f"<worksheet><sheetData>{rows}</sheetData></worksheet>".encode()
    file = io.BytesIO(rewritten(empty.getvalue(), lambda xml: sheet if b"<sheetData" in xml else xml))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("xl/sharedStrings.xml", strings)
    return file.getvalue()


def test_a_shared_string_counts_for_each_cell_that_shows_it(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 2**20)
    assert set(read(with_shared_strings(1), "a.xlsx").frame.table_note) == {"ok", NOTES[0]}
    with pytest.raises(InputError, match="1 MiB, unpacked"):
        read(with_shared_strings(2000), "a.xlsx")


@pytest.mark.parametrize("text", [NOTES[0], '<text:s text:c="1000"/>'], ids=["letters", "spaces"])
def test_repeated_cells_count_in_full(read, monkeypatch, text):
    rows = (
        '<table:table-row table:number-rows-repeated="2000"><table:table-cell office:value-type="string">'
        f"<text:p>{text}</text:p></table:table-cell></table:table-row></table:table>"
    )
    book = Path(__file__).with_name("runs.ods").read_bytes()
    monkeypatch.setattr(limits, "MAX_BYTES", 2**20)
    with pytest.raises(InputError, match="1 MiB, unpacked"):
        read(rewritten(book, lambda xml: xml.replace(b"</table:table>", rows.encode())), "a.ods")


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-le"])
def test_an_old_workbook_shares_its_strings_too(read, monkeypatch, encoding):
    cells = b"".join(struct.pack("<5HI", 0xFD, 10, row, 0, 0, 7) for row in range(2000))
    book = Path(__file__).with_name("runs.xls").read_bytes()
    monkeypatch.setattr(limits, "MAX_BYTES", 2**20)
    with pytest.raises(InputError, match="1 MiB, unpacked"):
        read(book + NOTES[0].encode(encoding) + cells, "a.xls")


def test_a_records_text_counts_for_each_of_its_losses(read, monkeypatch):
    record = {"params": 1e7, "config": {"note": NOTES[0]}, "evals": [{"tokens": 1e9, "loss": 3.0}] * 2000}
    monkeypatch.setattr(limits, "MAX_BYTES", 2**20)
    with pytest.raises(InputError, match="1 MiB, unpacked"):
        read(json.dumps([record]), "a.json")


def test_json_is_counted_before_it_is_parsed(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 1000)
    with pytest.raises(InputError, match="1,000 rows"):
        read(gzip.compress(b"[" + b"{}," * 10_000), "a.json.gz")
