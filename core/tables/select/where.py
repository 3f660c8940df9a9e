"""The user's conditions on rows: `dataset=c4`, `name!=*-test`."""

import fnmatch
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from ...arrays import Mask
from ...errors import InputError, option
from ...raw.numbers import read_numbers
from ...raw.table import RawTable, listed
from ..reading import Reading

Where: TypeAlias = Mapping[str, object] | str | Sequence[str]


def parse_where(where: Where | None) -> dict[str, list[str]]:
    """The values wanted in each column. COLUMN!=VALUE leaves its "!" on the column."""
    conditions: dict[str, list[str]] = {}
    if isinstance(where, Mapping):
        for key, wanted in where.items():
            choices = wanted if isinstance(wanted, list | tuple | set | frozenset) else [wanted]
            conditions[key] = sorted(map(str, choices))
        return conditions
    for text in [where] if isinstance(where, str) else where or []:
        key, equals, value = str(text).partition("=")
        if not (key and equals):
            raise InputError(f"{option('where')} takes COLUMN=VALUE, such as dataset=c4; not {text!r}.")
        conditions[key] = sorted([*conditions.get(key, []), value])
    return conditions


def apply_where(reading: Reading, conditions: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Keep the rows that meet every condition, and give the values asked for in each column."""
    raw, columns = reading.raw, {}
    for key, choices in conditions.items():
        negated = key.endswith("!") and raw.find(key) is None
        column = raw.require(key[:-1] if negated else key, option("where"))
        labels, condition = raw.labels(column), option("where", f"{key}={','.join(choices)}")
        matching = _any_of(labels, choices)
        if labels and not matching.any():
            raise InputError(f"{condition}: no row has that value. {column!r} holds {listed(labels, 20)}.")
        reading.drop(matching[raw.codes(column)] == negated, f"left out by {condition}")
        if labels and not reading.used.any():
            raise InputError(f"No row is left after {condition}. Loosen the conditions.")
        columns[column] = choices
    return columns


def _matching(labels: list[str], wanted: str) -> Mask:
    """The labels that are `wanted`: exactly; failing that as a number, as a pattern, or as a list."""
    if wanted in labels and not wanted[:1].isdigit():
        return np.array([label == wanted for label in labels])
    numbers = read_numbers(RawTable(["value"], [pa.array([*labels, wanted])]), "value").values
    equal: Mask = np.isclose(numbers[:-1], numbers[-1], rtol=1e-12, atol=0)
    if equal.any():
        return equal
    pattern = re.compile(fnmatch.translate(_folded(wanted).replace("[", "[[]")))
    alike = np.array([pattern.match(_folded(label)) is not None for label in labels], bool)
    return alike if alike.any() or "," not in wanted else _any_of(labels, wanted.split(","))


def _any_of(labels: list[str], choices: list[str]) -> Mask:
    """Nothing if one choice matches nothing: a misspelt value in a list must not pass unnoticed."""
    matches = np.array([_matching(labels, choice.strip()) for choice in choices], bool)
    matches = matches.reshape(len(choices), len(labels))
    return np.logical_and(matches.any(axis=0), matches.any(axis=1).all())


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()
