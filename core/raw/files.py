"""From a file or a DataFrame to a raw table."""

import gzip
import hashlib
import io
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from ..errors import InputError
from ..files import decode
from . import limits, records
from .delimited import read_delimited
from .header_row import HEADER_WITHIN, with_units
from .limits import check_size
from .parquet import read_parquet
from .table import MLFLOW_PREFIX, RawTable
from .workbook import read_workbook

FORMATS = "CSV, TSV, JSON, JSON Lines, Parquet or xlsx"
JSON_SUFFIXES, _PARQUET = (".json", ".jsonl", ".ndjson"), (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, *_PARQUET, *_WORKBOOKS)
_DAMAGED = OSError, EOFError, zlib.error, zipfile.BadZipFile, pa.ArrowException, RecursionError, UnicodeError


def suffix_of(name: str) -> str:
    """In lower case, and under any .gz."""
    return Path(name.lower().removesuffix(".gz")).suffix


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


def open_file(path: Path, named: Collection[str]) -> tuple[RawTable | str, str]:
    """A file's cells, where its format settles them, or else its text; and its SHA-256."""
    check_size(size=path.stat().st_size)
    with path.open("rb") as file:
        stored = data = file.read(limits.MAX_BYTES + 1)  # a pipe has no size
    if path.name.lower().endswith(".gz"):
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limits.MAX_BYTES + 1)
    check_size(size=len(data))
    return _unpack(data, suffix_of(path.name), named), hashlib.sha256(stored).hexdigest()


def load_file(path: Path, named: Collection[str]) -> tuple[RawTable, str]:
    """A file's cells and its SHA-256. `named` are the columns that the user expects, in lower case."""
    with naming_the_file(path):
        content, sha256 = open_file(path, named)
        if isinstance(content, RawTable):
            return tidied(content), sha256
        if is_json(content, path):
            return tidied(records.json_table(records.parse_json(content), named)), sha256
        return tidied(records.read_pairs(content) or read_delimited(content, named)), sha256


def load_frame(frame: pd.DataFrame) -> RawTable:
    check_size(rows=len(frame), columns=frame.shape[1])
    return _without_mlflow_prefixes(RawTable.from_pandas(frame).without_empty_rows())


def is_json(text: str, path: Path) -> bool:
    return suffix_of(path.name) in JSON_SUFFIXES or re.match(r"\s*(\{|\[\s*[{\[])", text) is not None


def tidied(raw: RawTable) -> RawTable:
    """Without empty rows, and with its names and units in one header."""
    raw = with_units(raw)
    check_size(rows=len(raw), columns=len(raw.columns))
    return _without_mlflow_prefixes(raw)


def _unpack(data: bytes, suffix: str, named: Collection[str]) -> RawTable | str:
    if suffix in _PARQUET:
        return read_parquet(data)
    if suffix in _WORKBOOKS:
        return read_workbook(data, suffix, named)
    if suffix != ".json":
        check_size(rows=int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))) - HEADER_WITHIN)
    if suffix in JSON_SUFFIXES[1:] and (raw := records.read_regular_lines(data)):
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
