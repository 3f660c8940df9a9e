"""Settings defined once, as dataclass fields that serve Python, TOML files and flags alike."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import Any, TypeVar

from ..core.errors import InputError, flag
from ..core.findings import parse_number
from ..core.models.architecture import Size

Value = TypeVar("Value")
_MOST_SEEDS = 1000
_MOST_TOKENS = 10**15
_LONGEST_SIZE = 100  # characters
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(
    r"\s*(\d*\.?\d+)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)\s*"
)


def setting(default: Any, parse: Callable[[Any], Any], metavar: str, help: str, compare: bool = True) -> Any:
    """A field of `Settings` that is also a flag, and a key of a TOML file."""
    return field(
        default=default, compare=compare, metadata={"parse": parse, "metavar": metavar, "help": help}
    )


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Parses and checks its options on construction. Each can be given as text; None is its default."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            if not setting.metadata:
                continue
            value = getattr(self, setting.name)
            try:
                parsed = setting.default if value is None else setting.metadata["parse"](value)
            except InputError as error:
                raise InputError(f"{flag(setting.name)}: {error}") from None
            object.__setattr__(self, setting.name, parsed)


def text(value: Any) -> str:
    if not isinstance(value, str | PathLike) or not str(value):
        raise InputError(f"{value!r} is not a name or a path.")
    return str(value)


def boolean(value: Any) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise InputError(f"{value!r} is not true or false.")
    return str(value).lower() == "true"


def positive(value: Any) -> float:
    number = parse_number(str(value))
    if number <= 0:
        raise InputError(f"{value} must be above zero.")
    return number


def whole(value: Any, least: int = 0, most: float = 2**31 - 1) -> int:
    number = parse_number(str(value))
    if abs(number - round(number)) > 1e-6 or not least <= number <= most:
        raise InputError(f"{value} must be a whole number from {least} to {most:,}.")
    return round(number)


def count(value: Any) -> int:
    return whole(value, 1)


def choice(*names: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        name = str(value).strip().lower()
        if name not in names:
            raise InputError(f"{value!r} is not one of: {', '.join(names)}.")
        return name

    return parse


def cap(value: Any) -> float:
    """A count of tokens, or `all` for no limit."""
    if value == math.inf or str(value).strip().lower() == "all":
        return math.inf
    return whole(value, 1, _MOST_TOKENS)


def size(value: Any) -> Size:
    if len(str(value)) > _LONGEST_SIZE:
        raise InputError("that is too long for a size. Write width/layers/heads, like 64/3/2.")
    return Size.parse(str(value))


def several(parse: Callable[[Any], Value]) -> Callable[[Any], tuple[Value, ...]]:
    """A list, or text with commas, in rising order and without repeats."""

    def parse_all(value: Any) -> tuple[Value, ...]:
        items = value if hasattr(value, "__iter__") and not isinstance(value, str) else str(value).split(",")
        parsed = {parse(item) for item in items if str(item).strip()}
        if not parsed:
            raise InputError("the list is empty.")
        return tuple(sorted(parsed))  # type: ignore[type-var]

    return parse_all


def seeds(value: Any) -> tuple[int, ...]:
    """A count of seeds, or the seeds themselves as a list."""
    if isinstance(value, int) or (isinstance(value, str) and "," not in value):
        return tuple(range(whole(value, most=_MOST_SEEDS) or 1))
    return several(whole)(value)


def duration(value: Any) -> float:
    """Seconds, from a number of them or from text such as 90s, 20m or 1h30m."""
    if not isinstance(value, str):
        return positive(value)
    parts = _DURATION.findall(value.lower())
    if not parts or _DURATION.sub("", value.lower()):
        raise InputError(f"{value!r} is not a time. Give it with its unit, like 90s, 20m or 8h.")
    return positive(sum(float(amount) * _SECONDS[unit[0]] for amount, unit in parts))
