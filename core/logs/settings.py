"""A run's settings: the files that hold them, and the few whose meaning is known."""

import json
import math
import re
import tomllib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

from ..errors import InputError
from ..files import decode
from ..raw.headers import read_header, words

Settings: TypeAlias = dict[str, float | str]

MOST_SETTINGS = 1000  # of one run
_MOST_BYTES, _MOST_LEVELS, _LONGEST_TEXT = 2**20, 8, 500
_FILE = re.compile(
    r"(?!generation|tokenizer|preprocessor|adapter)(?:.*[-_.])?"
    r"(?:hparams|hyperparam(?:eter)?s|args|arguments|config|cfg|settings|options|flags)\.(?:json|ya?ml|toml)"
    r"|params\.(?:ya?ml|toml)",
    re.IGNORECASE,
)
_MEANINGS = {
    "steps": r"(?:(?:max|num|n|total|train|training) )+(?:steps|iters|iterations)|steps",
    "tokens_per_step": r"(?:tokens|toks) per (?:step|iter|iteration|update)",
}
# Sections of a file in which `steps` is the run's length, and not that of an evaluation or a warm-up.
_RUN_SECTIONS = r"(?:(?:args|config|cfg|hparams|train|trainer|training|run|model)\.)*"
# A name that is a count and nothing more, as `max_tokens` and `rope_parameters.theta` are not.
_COUNT_WORDS = re.compile(
    r"(?:(?:n|num|number|of|total|model|train|training|trained|trainable|active|activated|seen|input|count|"
    r"size|non|no|(?:non)?emb(?:ed|eddings?)?|in|[kmb]|[mb]illions?|param(?:eter)?s?|tokens?|flops|flos|"
    r"compute|budget|unique|(?:n|num|total)(?:params|tokens))\b ?)+"
)


def is_settings_file(name: str) -> bool:
    return _FILE.fullmatch(name) is not None


def read_settings(path: Path) -> Settings:
    import yaml

    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError("settings take under 1 MiB")
        text, suffix = decode(path.read_bytes()), path.suffix.lower()
        if suffix in (".yaml", ".yml"):
            # This loader builds only text, lists and mappings, and ignores tags that name Python classes.
            return flatten(yaml.load(text, yaml.BaseLoader))
        return flatten(tomllib.loads(text) if suffix == ".toml" else json.loads(text))
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path}: {' '.join(str(error).split())}.") from None


def flatten(value: Any) -> Settings:
    """The numbers and text in nested mappings, named like model.width."""
    settings: Settings = {}
    waiting = [("", value, 0)] if isinstance(value, dict) else []
    for name, item, level in waiting:
        if isinstance(item, dict) and "value" in item and item.keys() <= {"value", "desc"}:  # W&B's
            item = item["value"]
        if isinstance(item, dict):
            inner = [key for key in item if level < _MOST_LEVELS and not str(key).startswith("_")]
            inner = inner[: max(0, 5 * MOST_SETTINGS - len(waiting))]
            waiting += [(f"{name}.{key}".removeprefix(".").strip(), item[key], level + 1) for key in inner]
        elif len(settings) < MOST_SETTINGS and (setting := as_setting(item)) is not None:
            settings[name] = setting
    return settings


def as_setting(value: Any) -> float | str | None:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, int | float | str) or value in ("", "null", "None", "~"):
        return None
    try:
        return str(value) if re.match(r"0\d", str(value)) else float(value)  # 007 is a name
    except (ValueError, OverflowError):
        return str(value)[:_LONGEST_TEXT].encode(errors="replace").decode()


def find_setting(settings: Mapping[str, float | str], wanted: str) -> float | None:
    """The run's "steps" or "tokens_per_step", if its settings agree on that."""
    values = {value for name, value in settings.items() if meaning(name) == wanted}
    numbers = [value for value in values if not isinstance(value, str) and 1 <= value < math.inf]
    return numbers[0] if len(numbers) == 1 else None


@lru_cache(maxsize=16_384)
def meaning(name: str) -> str | None:
    own = words(re.sub(f"^{_RUN_SECTIONS}", "", name))
    return next((found for found, pattern in _MEANINGS.items() if re.fullmatch(pattern, own)), None)


@lru_cache(maxsize=16_384)
def count_role(name: str) -> str | None:
    """Which count a setting is, if its name says that and no more."""
    header, own = read_header(name), re.split(r"[./]", name)[-1]
    plain = header.certainty == "named" and _COUNT_WORDS.fullmatch(words(own))
    return header.role if plain and header.role != "loss" else None


def stated_counts(values: Mapping[str, float | str]) -> dict[str, float]:
    """The `params` (all that a token uses, where that is known), `embedding_params`, `tokens` and `flops`."""

    def merit(name: str) -> tuple[bool, ...]:
        said = words(name).split()
        whole = read_header(name).count != "non-embedding"
        return name == count_role(name), "active" in said or "activated" in said, whole, "total" in said

    counts: dict[str, float] = {}
    partial = False
    for name in sorted((name for name in values if count_role(name)), key=merit):  # so that the best is last
        role, value = count_role(name), values[name]
        if isinstance(value, str) or not value or not math.isfinite(value):
            continue
        if role in ("params", "embedding_params", "tokens", "flops"):
            counts[role] = value * read_header(name).scale
            partial = read_header(name).count == "non-embedding" if role == "params" else partial
    if partial and "embedding_params" in counts:
        counts["params"] += counts["embedding_params"]
    return counts
