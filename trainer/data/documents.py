"""The text of the documents in Parquet and JSON Lines files, read in bounded memory."""

import codecs
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet

from ...core.errors import InputError, option
from . import END_OF_DOCUMENT

_BLOCK = 2**20  # bytes parsed at a time
_LONGEST_LINE = 2**25
_MOST_NAMES = 20  # of columns, in a message
_MOST_ROWS = 512  # in a batch: dictionary encoding can hide how long they are


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read ({error}). If it is damaged, copy it again.") from None


def _no_column(where: object, column: str, columns: Iterable[str]) -> InputError:
    names = [repr(name)[:40] for name in columns]
    listed = ", ".join(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        listed += ", ..."
    return InputError(
        f"{where} has no column {column!r}, only {listed or 'an empty record'}. "
        f"Name the one that holds the text with {option('text_column')}."
    )


def _no_text(where: object, column: str, found: str) -> InputError:
    return InputError(
        f"{where} has {found} in {column!r}, not text. Remove such records, "
        f"or name another column with {option('text_column')}."
    )


def _values(texts: Any) -> list[bytes]:
    return list(texts.cast(pa.large_binary()).to_numpy(zero_copy_only=False))


class Parquet:
    def __init__(self, path: Path) -> None:
        self.path = path

    def check(self, column: str) -> None:
        with _reading(self.path):
            schema = pyarrow.parquet.read_schema(self.path)
        if schema.names.count(column) != 1:
            raise _no_column(self.path, column, schema.names)
        kind = schema.field(column).type
        if pa.types.is_dictionary(kind):
            kind = kind.value_type
        if str(kind).removeprefix("large_").removesuffix("_view") not in ("string", "binary"):
            raise _no_text(self.path, column, str(kind))

    def texts(self, column: str) -> Iterator[list[bytes]]:
        self.check(column)
        # Without these options, Arrow holds a whole row group, which may be the whole file.
        with (
            _reading(self.path),
            pyarrow.parquet.ParquetFile(self.path, buffer_size=_BLOCK, pre_buffer=False) as file,
        ):
            before = 0
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                rows = min(_MOST_ROWS, 1 + _BLOCK * group.num_rows // (1 + group.total_byte_size))
                for batch in file.iter_batches(rows, [index], [column], use_threads=False):
                    texts: list[Any] = _values(batch[column])
                    if None in texts:
                        raise _no_text(
                            f"Row {before + texts.index(None) + 1:,} of {self.path}", column, "null"
                        )
                    before += len(texts)
                    yield texts


class JsonLines:
    def __init__(self, path: Path, compression: str | None = None) -> None:
        self.path, self.compression = path, compression

    def head(self, size: int) -> bytes:
        with _reading(self.path), pa.input_stream(self.path, self.compression) as stream:
            return bytes(stream.read(size))

    def check(self, column: str) -> None:
        """By the first record alone."""
        before, block = next(self._blocks())
        try:
            # The record may span lines.
            first, _ = json.JSONDecoder().raw_decode(block.decode(errors="replace").lstrip())
        except (ValueError, RecursionError):
            first = None
        if isinstance(first, dict) and column not in first:
            raise _no_column(self.path, column, first)
        if not (isinstance(first, dict) and isinstance(first[column], str)):
            next(self._by_line(block, before, column), None)

    def texts(self, column: str) -> Iterator[list[bytes]]:
        only = pyarrow.json.ParseOptions(pa.schema({column: pa.string()}), unexpected_field_behavior="ignore")
        for before, block in self._blocks():
            whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
            try:
                texts = pyarrow.json.read_json(pa.BufferReader(block), whole, only)[column]
            except pa.ArrowException:
                texts = None
            if texts is None or texts.null_count:
                yield list(self._by_line(block, before, column))
            else:
                yield _values(texts)

    def _blocks(self) -> Iterator[tuple[int, bytes]]:
        """Whole lines, and how many came before them."""
        with _reading(self.path), pa.input_stream(self.path, self.compression) as stream:
            before = 0
            rest = stream.read(_BLOCK).removeprefix(codecs.BOM_UTF8)
            if rest.lstrip().startswith(b"["):
                raise InputError(
                    f"{self.path} is one JSON array, not JSON Lines. Put each record on a line of its own, "
                    "as `jq -c '.[]'` does."
                )
            while more := stream.read(_BLOCK):
                end = rest.rfind(b"\n") + 1
                if end:
                    yield before, rest[:end]
                    before += rest.count(b"\n")
                elif len(rest) > _LONGEST_LINE:
                    raise InputError(
                        f"Line {before + 1:,} of {self.path} is over {_LONGEST_LINE >> 20} MiB. "
                        "Put each document on a line of its own, and split longer ones."
                    )
                rest = rest[end:] + more
            yield before, rest

    def _by_line(self, block: bytes, before: int, column: str) -> Iterator[bytes]:
        """Slower than Arrow, but it names a bad line, and takes crawled data's NaNs and lone surrogates."""
        for number, line in enumerate(block.decode(errors="replace").split("\n"), before + 1):
            line = line.removeprefix("\ufeff").strip()
            if not line:
                continue
            where = f"Line {number:,} of {self.path}"
            try:
                record = json.loads(line, strict=False)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise InputError(
                    f"{where} is not a whole JSON object: {line[:60]!r}. JSON Lines has one on each line. "
                    "Mend or remove it."
                )
            if column not in record:
                raise _no_column(where, column, record)
            text = record[column]
            if not isinstance(text, str):
                raise _no_text(where, column, json.dumps(text)[:60])
            yield text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def joined(files: list[Parquet | JsonLines], column: str) -> Iterator[bytes]:
    """Every document that is not empty, each followed by the boundary."""
    size = 0
    for file in files:
        for texts in file.texts(column):
            text = END_OF_DOCUMENT.encode().join([*filter(None, texts), b""])
            yield text
            size += len(text)
    if not size:
        raise InputError(
            f"Every {column!r} of {files[0].path} is empty. Name another column with {option('text_column')}."
        )
