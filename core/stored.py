"""Stored JSON: results in its types, and files read back with every field checked."""

import math
import os
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from .errors import InputError

T = TypeVar("T")


def plain(value: Any) -> Any:
    """JSON's own types for a result. A number that is not finite becomes null."""
    if is_dataclass(value):
        found = {field.name: plain(getattr(value, field.name)) for field in fields(value)}
        # A fitted law's constants stand beside their intervals, not a level below.
        return found.pop("law") | found if {"law", "intervals", "samples"} <= found.keys() else found
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if np.isfinite(value).all() else plain(value.tolist())
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def columns_of(frame: Any) -> dict[str, list[Any]]:
    def cells(column: Any) -> list[Any]:
        absent = column.isna() | column.isin([math.inf, -math.inf])
        values: list[Any] = (column.astype(object).mask(absent, None) if absent.any() else column).tolist()
        return values

    return {str(name): cells(column) for name, column in frame.items()}


def read_saved(
    path: str | os.PathLike[str], name: str, what: str, newest: int, parse: Callable[[Any], T]
) -> T:
    """A versioned JSON file, given it or the folder that holds it under this `name`."""
    import msgspec

    path = Path(path).expanduser()
    path = path / name if path.is_dir() else path
    remedy = "Fit the table again to write a new one."
    try:
        saved = msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=dict)
        if typed(saved, "format", int) <= newest:
            return parse(upgrade(what, saved))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except KeyError as error:
        raise InputError(f"{path} is not a saved {what}: it lacks {error}. {remedy}") from error
    except (TypeError, ValueError, AttributeError, RecursionError, msgspec.MsgspecError) as error:
        raise InputError(f"{path} is not a saved {what}: {error}. {remedy}") from error
    raise InputError(
        f"{path} has format {saved['format']}, and this isoflop reads up to {newest}. Upgrade it."
    )


def typed(saved: dict[str, Any], key: str, kind: Any) -> Any:
    import msgspec

    try:
        return msgspec.convert(
            saved[key], kind, dec_hook=lambda _, x: np.array(msgspec.convert(x, list[float]))
        )
    except msgspec.ValidationError as error:
        raise ValueError(f"in {key!r}, {error}") from error


def upgrade(what: str, stored: dict[str, Any]) -> dict[str, Any]:
    """What an earlier version stored, as today's would have. All that opens old files is here."""
    if what == "fit":
        return {"hyperparameters": None, "experts": None} | stored
    return stored
