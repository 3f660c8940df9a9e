"""A user's command as a template, and their own ladder of sizes. docs/own-trainer.md has the contract."""

import difflib
import math
import re
import shlex
import tomllib
from bisect import bisect_left
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import InputError
from ...core.files import decode
from ...core.models.architecture import Architecture, Size
from ..data.names import NONE
from ..options import count, positive

SHAPE = ("d_model", "n_layer", "n_head")
# Those that are also columns of the run table, and blank there unless the command takes them.
SETTINGS = (*SHAPE, "block_size", "batch_size", "vocab_size", "lr", "warmup")
_ALWAYS_OURS = ("steps", "tokens", "seed", "out", "size", "run")
_PLACEHOLDER = re.compile(r"\{(\{\w+\})\}|\{([A-Za-z_]\w*)(?::([-+.\d]*[defg]))?\}")
_SHELL = re.compile(r"\|\|?|&&?|;|<|\d?>>?|\d?>&\d|&>")

Fields = tuple[tuple[str, Any], ...]
Ladder = tuple[tuple[str, Fields], ...]


def parse_command(value: Any) -> str:
    """From a line or a list of arguments."""
    line = shlex.join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    try:
        words = shlex.split(line.replace("\\\n", " "))
    except ValueError as error:
        raise InputError(f"it cannot be split into arguments: {str(error).lower()}.") from None
    if not words or "\0" in line:
        raise InputError("it names no program.")
    if re.match(r"\w+=", words[0]):
        raise InputError(f"it runs with no shell, so write env before {words[0]}.")
    if operator := next(filter(_SHELL.fullmatch, words), None):
        raise InputError(f"it runs with no shell, so {operator} would be an argument. Put that in a script.")
    return shlex.join(words) if "\n" in line else line.strip()


def parse_ladder(value: Any) -> Ladder:
    """From a table of sizes by name, a list of sizes that each have a `name`, or a TOML file of either."""
    try:
        if isinstance(value, str | Path):
            value = tomllib.loads(decode(Path(value).expanduser().read_bytes()))
            value = value.get("ladder", value)
        if not isinstance(value, Mapping):
            value = [(size["name"], size) if isinstance(size, Mapping) else size for size in value]
        sizes = {str(name): dict(fields) for name, fields in dict(value).items()}
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{value} cannot be read: {error}.") from None
    except (TypeError, ValueError, KeyError):
        raise InputError("give each size a name, and a table of its fields.") from None
    if len(sizes) != len(value) or not 0 < len(sizes) <= 1000:
        raise InputError("give from 1 to 1,000 sizes, each with a name of its own.")
    for name, fields in sizes.items():
        fields.pop("name", None)
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,39}", name, re.ASCII):
            raise InputError(f"{name!r} names folders, so keep it to 40 letters, digits, dots and dashes.")
        if "params" not in fields and not fields.keys() >= {"d_model", "n_layer"}:
            raise InputError(f"{name} needs its rough params, or its d_model and n_layer.")
        for field, item in fields.items():
            if field in _ALWAYS_OURS:
                raise InputError(f"{name} cannot set {field}, which the study chooses.")
            if not isinstance(item, str | int | float) or item in (math.inf, -math.inf) or item != item:
                raise InputError(f"{name}'s {field} must be text, a number, or true or false.")
            if field in (*SETTINGS, "params") and field != "warmup":
                fields[field] = positive(item) if field == "lr" else round(positive(item))
    return tuple((name, tuple(fields.items())) for name, fields in sizes.items())


@dataclass(frozen=True, order=True)
class NamedSize(Size):
    """One of a user's sizes. The design goes by the shape of ours that is as large."""

    name: str
    fields: Fields

    def __str__(self) -> str:
        return self.name


def _named_size(name: str, fields: Fields, vocab_size: int) -> NamedSize:
    def params(size: Size) -> int:
        return Architecture(size, vocab_size).params

    given, widths = dict(fields), range(2, 2**16, 2)
    wanted = given.get("params") or params(Size(count(given["d_model"] + 1) // 2 * 2, given["n_layer"], 1))
    place = bisect_left(widths, wanted, hi=len(widths) - 1, key=lambda width: params(Size.usual(width)))
    return NamedSize(**vars(Size.usual(widths[place])), name=name, fields=fields)


class Command:
    """A command of `none` is for those who launch their own jobs, and takes every value."""

    def __init__(self, line: str, ladder: Ladder | None, vocab_size: int | None) -> None:
        self.words = [] if line == NONE else shlex.split(line)
        self.ladder = tuple(sorted(_named_size(*size, vocab_size or 256) for size in ladder or ()))
        fields = [set(dict(size.fields)) for size in self.ladder]
        self._theirs = set.intersection(*fields) if fields else set[str]()
        known = {*SETTINGS, *_ALWAYS_OURS} - set(SHAPE if ladder else ()) | self._theirs
        known -= set() if vocab_size or "vocab_size" in self._theirs else {"vocab_size"}
        found = {match[2] for word in self.words for match in _PLACEHOLDER.finditer(word) if match[2]}
        self.placeholders = found if self.words else known
        self._check(known)

    def _check(self, known: Collection[str]) -> None:
        for name in sorted(self.placeholders.difference(known)):
            lacking = [size for size in self.ladder if name not in dict(size.fields)]
            if lacking and (name in SHAPE or len(lacking) < len(self.ladder)):
                raise InputError(f"--command has {{{name}}}, which the ladder's {lacking[0]} lacks.")
            similar = difflib.get_close_matches(name, known, 1)
            advice = f"Did you mean {{{similar[0]}}}?" if similar else f"Use: {', '.join(sorted(known))}."
            advice = "Give --vocab-size." if name == "vocab_size" else advice
            raise InputError(f"--command has {{{name}}}, which has no value. {advice}")
        shape = sorted({"size", *self._theirs}) if self.ladder else SHAPE[:2]
        needs = {("steps", "tokens"): "how long to train", tuple(shape): "which size to train"}
        for names, purpose in needs.items():
            if self.placeholders.isdisjoint(names) and not (
                names == SHAPE[:2] and "size" in self.placeholders
            ):
                wanted = " or ".join(f"{{{name}}}" for name in names)
                raise InputError(f"--command needs {wanted}, to tell your script {purpose}.")

    def varies(self, name: str) -> bool:
        """Whether the study can choose this value."""
        return name in self.placeholders and name not in self._theirs

    def distinct(self, sizes: Collection[Size]) -> tuple[Size, ...]:
        """The first of each set of sizes that the command cannot tell apart."""
        seen = [name for name in SHAPE if not self.placeholders.isdisjoint((name, "size"))]
        firsts: dict[tuple[int, ...], Size] = {}
        for size in sizes:
            firsts.setdefault(tuple(getattr(size, name) for name in seen), size)
        return tuple(firsts.values())

    def fill(self, values: Mapping[str, Any]) -> list[str]:
        """Each value stays inside its argument, whatever it holds."""

        def spell(match: re.Match[str]) -> str:
            if match[1]:
                return match[1]
            value = values[match[2]]
            try:
                return str(value).lower() if isinstance(value, bool) else format(value, match[3] or "")
            except ValueError:
                raise InputError(f"--command has {match[0]}, which cannot show {value!r}.") from None

        return [_PLACEHOLDER.sub(spell, word) for word in self.words]
