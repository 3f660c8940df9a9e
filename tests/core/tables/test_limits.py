"""Small files that would unpack to huge tables."""

import io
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
