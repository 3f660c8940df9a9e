"""Parquet, whose files can decode to thousands of times their size."""

import pyarrow as pa
import pyarrow.compute as pc

from .limits import check_size
from .table import RawTable


def read_parquet(data: bytes) -> RawTable:
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(pa.BufferReader(data))
    about = file.metadata
    check_size(rows=about.num_rows, columns=about.num_columns)
    groups = [about.row_group(place) for place in range(about.num_row_groups)]
    chunks = [(place, group.column(place)) for group in groups for place in range(about.num_columns)]
    check_size(size=sum(group.total_byte_size for group in groups))
    check_size(size=sum(x.num_values * max(8, file.schema.column(place).length) for place, x in chunks))

    # Text is stored once however often it repeats, so it is measured while still a dictionary.
    # Text stored as differences cannot be, and is decoded a little at a time.
    text = [(x.path_in_schema, x.encodings) for _, x in chunks if x.physical_type == "BYTE_ARRAY"]
    deltas = {path for path, encodings in text if any(name.startswith("DELTA") for name in encodings)}
    file = ParquetFile(pa.BufferReader(data), read_dictionary=list({path for path, _ in text} - deltas))
    batches, size = [], 0
    for batch in file.iter_batches(256 if deltas else 2**18):
        size += sum(map(_decoded_size, batch.columns))
        check_size(size=size)
        batches.append(batch)
    return RawTable.from_arrow(pa.Table.from_batches(batches, file.schema_arrow))


def _decoded_size(column: pa.Array) -> int:
    if pa.types.is_dictionary(column.type):
        return int(pc.sum(pc.binary_length(column.dictionary).take(column.indices), min_count=0).as_py())
    if pa.types.is_struct(column.type):
        return sum(map(_decoded_size, column.flatten()))
    return _decoded_size(column.values) if pa.types.is_nested(column.type) else int(column.nbytes)
