"""Stored JSON: the one reader of versioned files, the upgrade of older ones, and results in JSON's types.

NumPy and msgspec are imported late, since every command loads this at start-up.
"""

import json
import math
import os
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

from .errors import InputError

T = TypeVar("T")

# What a study that names neither was trained with.
BEFORE_RECIPES = {"recipe": "classic", "optimizer": "adamw"}
NOT_YET_FITTED = "not yet fitted"  # the forecast of a fit that was saved before there was one
_REFUSALS = {
    *("no-envelope", "no-isoflop", "no-surface", "unidentified"),
    *("no-forecast", "no-repeated-law", "no-experts-law"),
}
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class DamagedFile(Exception):
    """A file does not hold what its kind should. The message says what is wrong."""


class NewerFormat(InputError):
    def __init__(self, path: Path, version: int) -> None:
        super().__init__(f"{path} has format {version}, from a newer isoflop. Upgrade to open it.")
        self.version = version


def read_versioned(
    path: Path,
    what: str,
    newest: int,
    parse: Callable[[dict[str, Any]], T],
    decode: Callable[[bytes], Any] = json.loads,
) -> T:
    """Read a JSON file of a `format` up to `newest`, upgrade it as a `what`, and `parse` it.

    Raises `OSError`, `DamagedFile` or `NewerFormat`. The usual decoder is Python's own, since msgspec's
    refuses the escapes that stand for a path that is not UTF-8.
    """
    import msgspec

    data = path.read_bytes()
    try:
        stored = decode(data)
        version = typed(stored, "format", int)
        if version <= newest:
            return parse(upgrade(what, stored))
    except KeyError as error:
        raise DamagedFile(f"it lacks {error}") from error
    except (TypeError, ValueError, AttributeError, RecursionError, msgspec.MsgspecError) as error:
        raise DamagedFile(str(error)) from error
    raise NewerFormat(path, version)


def read_saved(
    path: str | os.PathLike[str], name: str, what: str, newest: int, parse: Callable[[Any], T]
) -> T:
    """A saved result, given its file or the folder that holds it under this `name`."""
    import msgspec

    def decode(data: bytes) -> Any:
        return msgspec.json.decode(data.removeprefix(_BYTE_ORDER_MARK), type=dict)

    path = Path(path).expanduser()
    if path.is_dir():
        path = path / name
    try:
        return read_versioned(path, what, newest, parse, decode)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except DamagedFile as error:
        raise InputError(
            f"{path} is not a saved {what}: {error}. Fit the table again to write a new one."
        ) from error
    except NewerFormat as error:
        raise InputError(
            f"{path} has format {error.version}, and this isoflop reads up to {newest}. Upgrade it."
        ) from None


def typed(saved: dict[str, Any], key: str, kind: Any) -> Any:
    """One field as the type `kind`, which may hold arrays. Raises `ValueError` if it is not of that type."""
    import msgspec

    try:
        return msgspec.convert(saved[key], kind, dec_hook=_as_array)
    except msgspec.ValidationError as error:
        raise ValueError(f"in {key!r}, {error}") from error


def _as_array(kind: type, value: Any) -> Any:
    import msgspec
    import numpy as np

    return np.array(msgspec.convert(value, list[float]))


def as_record(stored: Any, kind: type[T]) -> T:
    """JSON's values as the record `kind`, with each field's type and bounds checked. Else `ValueError`."""
    import msgspec

    try:
        return msgspec.convert(stored, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error


def upgrade(what: str, stored: dict[str, Any]) -> dict[str, Any]:
    """What an earlier version stored, as today's would have. Every change to a file's fields is here."""
    if what == "fit":
        return _upgraded_fit(stored)
    if what == "study":
        # Until the major version of `tokenizers` was recorded, it was 1.
        return {"tokenizers": "1"} | stored | {"settings": BEFORE_RECIPES | stored["settings"]}
    if what == "decisions" and stored["format"] < 2:
        return _decisions_in_fields(stored)
    return stored


def _upgraded_fit(stored: dict[str, Any]) -> dict[str, Any]:
    """Older fits lack a forecast or some of its fields, and have their refusals only among the warnings."""
    fit: dict[str, Any] = {"forecast": NOT_YET_FITTED} | stored
    if "refusals" not in fit:
        fit["refusals"] = {x["code"]: x["message"] for x in fit.get("warnings", ()) if x["code"] in _REFUSALS}
    fit["rows"] = {"contradicted": []} | fit.get("rows", {})
    if isinstance(fit["forecast"], dict):
        earlier: dict[str, Any] = {"calibrated": fit["options"]["E"] is None}
        if "steepness" in fit["forecast"]:  # these give the intervals that it had
            earlier |= {
                "fall_error": 0.05 * fit["forecast"]["steepness"],
                "further_fall": 0,
                "steepening": False,
            }
        fit["forecast"] = earlier | fit["forecast"]
    return fit


def _decisions_in_fields(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept a timed study's decisions in one table, under names such as "seeds after 20"."""
    tables = {"after": "next_budgets", "add": "edges", "seeds after": "seeds", "confirm": "confirmations"}
    upgraded: dict[str, Any] = {"format": 2, "seconds": stored["seconds"]}
    for name, value in stored["decided"].items():
        question, _, subject = name.rpartition(" ")
        if name == "survey":
            survey = {"speedup": 1.0, "start": 0.0} | value
            survey["start_seconds"] = survey.pop("start")
            upgraded["survey"] = survey
        elif name == "first budgets":
            upgraded["first_budgets"] = value
        elif name == "seeds before":
            upgraded["earlier_seeds"] = value
        elif question in tables:
            upgraded.setdefault(tables[question], {})[subject] = value
    return upgraded


def plain(value: Any) -> Any:
    """JSON's own types for a result. A number that is not finite becomes null."""
    if is_dataclass(value):
        found = {field.name: plain(getattr(value, field.name)) for field in fields(value)}
        if {"law", "intervals", "samples"} <= found.keys():
            # A fitted law's constants stand beside their intervals, not a level below.
            constants = found.pop("law")
            return constants | found
        return found
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if hasattr(value, "dtype"):  # an array or a scalar of NumPy's
        import numpy as np

        return value.tolist() if np.isfinite(value).all() else plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def columns_of(frame: Any) -> dict[str, list[Any]]:
    """A pandas table in JSON's own types, by column."""
    columns = {}
    for name, column in frame.items():
        absent = column.isna() | column.isin([math.inf, -math.inf])
        if absent.any():
            column = column.astype(object).mask(absent, None)
        columns[str(name)] = column.tolist()
    return columns
