"""Writing a table as CSV."""

import csv
import io
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..files import atomic
from ..machine import cores
from .table import column_from, protect

ROWS_A_PIECE = 50_000


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write `frame`, without its index, whole or not at all.

    Floats keep every digit, and a missing value or NaN is blank. Text that a spreadsheet would run as a
    formula gets an apostrophe in front, which `read_runs` takes off again.
    """
    names = [str(name) for name in frame.columns]
    columns = [column_from(values) for _, values in frame.items()]
    text = {place: protect(column) for place, column in enumerate(columns) if column.type == pa.string()}
    table = pa.table([text.get(place, column) for place, column in enumerate(columns)], names=names)
    # Arrow quotes all text or none of it, and most tables need none.
    quoted = any(pc.any(pc.match_substring_regex(column, '[",;\t\r\n]')).as_py() for column in text.values())
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="needed" if quoted else "none")
    header = io.StringIO()
    csv.writer(header).writerow(protect(pa.array(names, pa.string())).to_pylist())

    def render(start: int) -> pa.Buffer:
        sink = pa.BufferOutputStream()
        pyarrow.csv.write_csv(table.slice(start, ROWS_A_PIECE), sink, options)
        return sink.getvalue()

    # Printing floats is nearly all of the work, and Arrow does it without the GIL.
    with (
        atomic(Path(path)) as scratch,
        scratch.open("wb") as file,
        ThreadPoolExecutor(cores()) as pool,
    ):
        file.write(header.getvalue().removesuffix("\r\n").encode() + b"\n")
        file.writelines(pool.map(render, range(0, len(table), ROWS_A_PIECE)))
