"""JSON, JSON Lines, and logs of key=value pairs."""

import json
import re
from collections.abc import Collection
from typing import Any, TypeGuard

import pandas as pd
import pyarrow as pa

from ..errors import InputError
from .header_row import HEADER_WITHIN, from_rows, header_score
from .headers import read_header
from .limits import check_size
from .table import RawTable, column_from

ARROW_JSON_FROM = 100_000  # bytes
_PAIR = re.compile(r"(?<![^\s,;|])([A-Za-z_][\w/.]{0,80}) ?[:=] ?([^\s,;|]+)")


def read_pairs(text: str) -> RawTable | None:
    """A log such as `step:2000 val_loss:3.5`, if most of its first lines are like that."""
    top = [line[:500] for line in text[:50_000].splitlines()[:HEADER_WITHIN] if line.strip()]
    logged = sum(len(_PAIR.findall(line)) >= 2 for line in top)
    # A table's run names may hold pairs too, but it has a header.
    headed = any(header_score(re.split(r"[,;\t|]", line), ()) >= 2 for line in top if not _PAIR.search(line))
    if logged <= len(top) / 2 or headed:
        return None
    return records_table([dict(found) for line in text.splitlines() if (found := _PAIR.findall(line))])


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


def parse_json(text: str) -> Any:
    """One JSON value, or one after another as in JSON Lines."""
    if "```" in text or "//" in text:  # a fence or a comment, on a line of its own
        text = re.sub(r"(?m)^[ \t]*(?:```|//).*", "", text)
    decoder, values, text = json.JSONDecoder(strict=False), [], text.rstrip()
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


def json_table(value: Any, named: Collection[str]) -> RawTable:
    found = find_records(value, named)
    return found if isinstance(found, RawTable) else records_table(found)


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
        if are_records(items) and any(read_header(x).role == "loss" for item in items[:999] for x in item):
            return records_table(_evaluations(records, key))
    if lists := [key for key in first if isinstance(first[key], list) and read_header(key).role == "loss"]:
        records = [point for place, run in enumerate(records, 1) for point in _points(run, lists[0], place)]
    columns = _flatten(records, "")
    return RawTable(list(columns), columns.values())


def _evaluations(records: list[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    """A row for each item that the records list under `key`, with the fields around it."""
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
