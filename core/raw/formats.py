"""Tables that are not delimited text: JSON and JSON Lines, and Parquet."""

import json
import re
from collections.abc import Collection
from typing import Any, TypeGuard

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import InputError
from .headers import header_score, read_header
from .table import RawTable, check_size, column_from, from_rows

ARROW_JSON_FROM = 100_000  # bytes
_CONTAINERS_A_ROW = 4  # of lists and objects, which take 20 times as much memory as their brackets
_JSON_SAMPLE = 999  # records of a list, among which one must have a loss


def parse_json(text: str) -> Any:
    """One JSON value, or one after another as in JSON Lines."""
    if "```" in text or "//" in text:  # a fence or a comment, on a line of its own
        text = re.sub(r"(?m)^[ \t]*(?:```|//).*", "", text)
    text = text.rstrip()
    check_size(rows=(text.count("{") + text.count("[")) // _CONTAINERS_A_ROW)
    decoder = json.JSONDecoder(strict=False)
    values = []
    place = 0
    try:
        while place < len(text):
            while text[place].isspace():
                place += 1
            value, place = decoder.raw_decode(text, place)
            values.append(value)
    except ValueError as error:
        raise InputError(f"it is not valid JSON ({error}).") from None
    return values[0] if len(values) == 1 else values


def find_records(value: Any, named: Collection[str]) -> list[dict[str, Any]] | RawTable:
    """Records; or a table of columns or of rows under a header. In any of the shapes that pandas writes."""
    if isinstance(value, list) and value:
        check_size(rows=len(value))
        if are_records(value):
            return value
        if all(isinstance(item, list) for item in value):
            return from_rows(value, named)
    if isinstance(value, dict) and value:
        lists = {key: item for key, item in value.items() if isinstance(item, list)}
        if {"columns", "data"} <= lists.keys():
            return find_records([value["columns"], *value["data"]], named)
        flat = {key: item for key, item in lists.items() if item and not isinstance(item[0], list | dict)}
        if header_score(list(flat), named) >= 2 and len({len(item) for item in flat.values()}) == 1:
            if header_score(list(value), named) > header_score(list(flat), named):
                return [value]  # one run, with a count beside its curve
            return RawTable(list(flat), map(column_from, flat.values()))
        tables = {key: item for key, item in lists.items() if are_records(item)}
        scores = {key: header_score(records_table(rows[:9]).names, named) for key, rows in tables.items()}
        tables = {key: rows for key, rows in tables.items() if scores[key] >= 2}
        if len(tables) == 1:
            key, rows = tables.popitem()
            # Runs that give all their counts need nothing from around them; a run's evaluations do.
            outer = header_score(records_table([{x: value[x] for x in value.keys() - {key}}]).names, named)
            return [value] if outer and scores[key] < 3 else rows
        if tables:
            check_size(size=sum(len(key) * len(rows) for key, rows in tables.items()))
            return [{"experiment": key} | row for key, rows in tables.items() for row in rows]
        if all(isinstance(item, dict) for item in value.values()):
            if len(value) == 1 and header_score(list(next(iter(value.values()))), named) < 2:
                return find_records(next(iter(value.values())), named)
            if header_score(list(value), named) >= 2:
                return RawTable.from_pandas(pd.DataFrame(value))
            return [{"run": key} | row for key, row in value.items()]
        return [value]
    raise InputError(
        'it holds no table. Give a list of runs, like [{"params": …, "tokens": …, "loss": …}, …].'
    )


def are_records(value: Any) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def records_table(records: list[dict[str, Any]]) -> RawTable:
    """A row for each record, or for each loss that a record lists."""
    first = records[0]
    for key, items in first.items():
        if are_records(items) and any(
            read_header(x).role == "loss" for item in items[:_JSON_SAMPLE] for x in item
        ):
            return records_table(_evaluations(records, key))
    lists = [key for key in first if isinstance(first[key], list) and read_header(key).role == "loss"]
    if lists:
        _check_repeats(records, lists[0])
        records = [point for place, run in enumerate(records, 1) for point in _points(run, lists[0], place)]
    columns = _flatten(records, "")
    return RawTable(list(columns), columns.values())


def read_regular_lines(data: bytes) -> RawTable | None:
    """A long log at Arrow's speed, if each key keeps to one kind of value."""
    if len(data) < ARROW_JSON_FROM:
        return None
    import pyarrow.json

    try:
        table = pyarrow.json.read_json(pa.BufferReader(data))
        # Arrow takes text like 2024-03-01 for a time, and would spell it another way.
        dates = {field.name: pa.string() for field in table.schema if pa.types.is_timestamp(field.type)}
        if dates:
            options = pyarrow.json.ParseOptions(explicit_schema=pa.schema(dates))
            again = pyarrow.json.read_json(pa.BufferReader(data), parse_options=options)
            table = again.select(table.column_names)
        table.validate(full=True)
    except pa.ArrowException:
        return None
    lists = [field for field in table.schema if pa.types.is_list(field.type)]
    nested = any(pa.types.is_nested(x.type.value_type) or read_header(x.name).role == "loss" for x in lists)
    return RawTable.from_arrow(table) if len(table) > 1 and not nested else None


def _check_repeats(records: list[dict[str, Any]], key: str) -> None:
    """A record's other fields are copied to a row for each item that it lists under `key`."""
    size = 0
    for record in records:
        if isinstance(record.get(key), list):
            rows = len(record[key])
            copied = [x for x in record.values() if not (isinstance(x, list) and len(x) == rows)]
            size += rows * len(str(copied))
    check_size(size=size)


def _evaluations(records: list[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    """A row for each item that the records list under `key`, with the fields around it."""
    _check_repeats(records, key)
    around = {name.rpartition(".")[2] for name in _flatten(records[:1], "")}
    rows: list[dict[str, Any]] = []
    for place, record in enumerate(records, 1):
        outer = {"id": f"record {place}"} | {name: x for name, x in record.items() if name != key}
        items = record[key] if are_records(record.get(key)) else [{}]
        check_size(rows=len(rows) + len(items), columns=len(outer))
        for item in items:
            rows.append(outer | {f"{key}.{name}" if name in around else name: x for name, x in item.items()})
    return rows


def _points(record: dict[str, Any], loss: str, place: int) -> list[dict[str, Any]]:
    """A row for each place in a record's lists of equal length."""
    if not isinstance(record.get(loss), list):
        return [record]
    lists = {key: x for key, x in record.items() if isinstance(x, list) and len(x) == len(record[loss])}
    # The name of last resort, for runs that have no other.
    record = {"id": f"record {place}"} | record
    points = [record | dict(zip(lists, point, strict=True)) for point in zip(*lists.values(), strict=True)]
    return points or [record | dict.fromkeys(lists)]


def _flatten(records: list[dict[str, Any]], prefix: str) -> dict[str, pa.Array]:
    """Columns by name; a nested object's are named like config.lr."""
    keys = dict.fromkeys(key for shape in dict.fromkeys(map(tuple, records)) for key in shape)
    check_size(rows=len(records), columns=len(keys))
    columns: dict[str, pa.Array] = {}
    for key in keys:
        values = [record.get(key) for record in records]
        if isinstance(next((value for value in values if value is not None), None), dict):
            columns |= _flatten([v if isinstance(v, dict) else {} for v in values], f"{prefix}{key}.")
        elif read_header(key).role == "loss" and set(map(type, values)) - {int, type(None)} == {float}:
            columns[prefix + key] = pa.array(values, pa.float64())  # NaN is a divergence, and no blank
        else:
            columns[prefix + key] = column_from(values)
    return columns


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
