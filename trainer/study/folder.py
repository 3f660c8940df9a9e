"""A study folder: finished cells, checkpoints and frozen choices. docs/formats.md describes it."""

import errno
import json
import logging
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, cast, get_origin

import msgspec
from filelock import FileLock, Timeout

from ...core.errors import InputError
from ...core.files import PARTIAL_SUFFIX, write_file
from ...core.study_format import SETTINGS_FILE
from ...core.tables.confirmations import FOLDER as CONFIRMATIONS
from ...core.tables.confirmations import Confirmation
from ..cell import Cell, Record

log = logging.getLogger(__name__)

FORMAT = 1
_RESERVE_BYTES = 2**18  # given up when the disk fills, to make room for the cells that were finishing


class Cost(NamedTuple):
    """Of one size of a user's script."""

    params: int
    flops_per_token: float
    step_tokens: float
    embedding_params: int = 0  # this and the next are zero where they are unknown
    batch_size: int = 0
    log_steps: float = 0  # of its log for each one that it is given, where it counts in a way of its own
    validates_at_end: bool = True
    log_counts: str = "same"  # as in a job's request
    counting_steps: int = 20
    script: str = ""  # the fingerprint of the source that was counted


class Rhythm(NamedTuple):
    """A script ends on a validation if its steps are a multiple of `every`, and `plus` more."""

    every: int
    plus: int = 0


@dataclass(frozen=True, kw_only=True)
class KnownScript:
    """A user's script, as it was when it ran cells here."""

    directory: str
    mark: str = ""  # in its cells' names, if another had run the same command here before
    files: dict[str, str] = field(default_factory=dict)  # the hash of each
    fingerprints: list[str] = field(default_factory=list)  # of each state that the user has pooled, in order
    rhythm: Rhythm | None = None  # if it does not always validate at its end


def _write(path: Path, content: dict[str, Any]) -> None:
    write_file(path, json.dumps({"format": FORMAT} | content, indent=1, allow_nan=False))


def _read(path: Path, parse: Callable[[dict[str, Any]], Any] = dict) -> Any:
    """None if there is no such file, or if it is damaged; it is then set aside."""
    try:
        content = json.loads(path.read_bytes())
        version = content.pop("format")
        if version <= FORMAT:
            return parse(content)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, AttributeError):
        log.warning("%s is damaged. It is set aside, and will be made again.", path)
        path.replace(path.with_suffix(".damaged"))
        return None
    raise newer_format(path, version)


def newer_format(path: Path, version: float) -> InputError:
    return InputError(f"{path} has format {version}, from a newer isoflop. Upgrade to open it.")


def _numbers(*values: Any) -> bool:
    return all(type(value) in (int, float) and 0 <= value < 1e300 for value in values)


def _parse_record(cell: Cell, stored: dict[str, Any]) -> Record:
    record = Record.from_dict(cell, stored)
    for entry in fields(Record):
        value, kind = getattr(record, entry.name), get_origin(entry.type) or entry.type
        if entry.type in (int, float) or (entry.type == float | None and value is not None):
            sound = _numbers(value)
        else:
            sound = kind not in (str, dict) or isinstance(value, cast(type, kind))
        if not sound:
            raise ValueError(entry.name)
    ended = record.status == ("diverged" if record.loss is None else "done")
    if record.reported and not _numbers(*(record.reported[name] for name in ("params", "tokens", "flops"))):
        raise ValueError("reported")
    if not (ended and record.sharing and all(_numbers(x, y) for x, y in record.curve + record.evaluations)):
        raise ValueError("status or curve")
    return record


def _parse_cost(stored: dict[str, Any]) -> Cost:
    cost = msgspec.convert(list(Cost(**stored)), Cost)
    if not (_numbers(*cost[:6]) and all(cost[:3])):
        raise ValueError("numbers")
    return cost


def _parse_scripts(stored: dict[str, Any]) -> list[KnownScript]:
    return msgspec.convert(stored["scripts"], list[KnownScript])


def _parse_design(stored: dict[str, Any]) -> dict[str, Any]:
    numbers = [stored["seconds"]]
    for name, value in stored["decided"].items():
        if name == "survey":
            numbers += [
                value["scale"],
                value["workers"],
                value.get("speedup", 1),
                value.get("start", 0),
                *chain(*value["speeds"]),
            ]
        elif name == "first budgets":
            numbers += value
        elif name.startswith(("after", "confirm")) and value is not None:
            numbers.append(value)
    if not _numbers(*numbers):
        raise ValueError("numbers")
    return stored


def _is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _load_checkpoint(path: Path) -> bytes | None:
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return None


def _save_checkpoint(path: Path, checkpoint: bytes) -> bool:
    try:
        write_file(path, checkpoint)
    except OSError as error:
        if not _is_full(error):
            raise
        log.warning("The disk is too full for a checkpoint of %s. Training goes on without it.", path.stem)
        return False
    return True


class Folder:
    """Only the process that holds `Folder.open` writes here."""

    def __init__(self, path: Path) -> None:
        self.path, self.full = path, False
        self._trunks: dict[str | None, int] = {}  # the steps of each one's checkpoint
        for file in path.glob("trunks/[0-9]*.safetensors"):
            name, _, steps = file.stem.rpartition("-")
            self._trunks[name] = max(self._trunks.get(name, 0), int(steps) if steps.isdecimal() else 0)

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator["Folder"]:
        """The caller has claimed it, as `ownership` does."""
        folder, lock = cls(path), FileLock(path / ".lock", blocking=False)
        try:
            path.mkdir(parents=True, exist_ok=True)
            with lock:
                for place in ".", "cells", "checkpoints", "trunks", "designs", CONFIRMATIONS:
                    for scratch in (path / place).glob(f".*.{'[0-9a-f]' * 8}{PARTIAL_SUFFIX}"):
                        scratch.unlink()
                try:
                    (path / ".reserve").write_bytes(os.urandom(_RESERVE_BYTES))
                    yield folder
                finally:
                    (path / ".reserve").unlink(missing_ok=True)
        except Timeout:
            raise InputError(
                f"Another isoflop is using {path}. Wait for it, or give another --out."
            ) from None
        except OSError as error:
            if not _is_full(error):
                raise
            raise InputError(
                f"The disk is full at {path}. Finished cells are kept: free some space, and run again."
            ) from None

    def save_settings(self, about: dict[str, Any]) -> None:
        _write(self.path / SETTINGS_FILE, about)

    def _checkpoint(self, cell: Cell) -> Path:
        return self.path / "checkpoints" / f"{cell.id}.safetensors"

    def _record(self, cell: Cell) -> Path:
        return self.path / "cells" / f"{cell.id}.json"

    def weights(self, cell: Cell) -> Path:
        return self.path / f"{cell.id}.safetensors"

    def load(self, cell: Cell) -> Record | None:
        record: Record | None = _read(self._record(cell), partial(_parse_record, cell))
        return record

    def save(self, record: Record) -> None:
        """Sets `full` if the record only fitted by giving up the reserve."""
        path = self._record(record.cell)
        try:
            _write(path, record.to_dict())
        except OSError as error:
            if not _is_full(error):
                raise
            self.full = True
            (self.path / ".reserve").unlink(missing_ok=True)
            _write(path, record.to_dict())
        self._checkpoint(record.cell).unlink(missing_ok=True)

    def load_checkpoint(self, cell: Cell) -> bytes | None:
        return _load_checkpoint(self._checkpoint(cell))

    def save_checkpoint(self, cell: Cell, checkpoint: bytes) -> None:
        _save_checkpoint(self._checkpoint(cell), checkpoint)

    def _trunk(self, cell: Cell, steps: int) -> Path:
        return self.path / "trunks" / f"{cell.trunk}-{steps}.safetensors"

    def trunk_steps(self, cell: Cell) -> int:
        return self._trunks.get(cell.trunk, 0)

    def load_trunk(self, cell: Cell) -> bytes | None:
        """The checkpoint of a cell's trunk, unless that has grown past the cell's fork."""
        steps = self.trunk_steps(cell)
        return _load_checkpoint(self._trunk(cell, steps)) if 0 < steps <= cell.fork else None

    def save_trunk(self, cell: Cell, checkpoint: bytes) -> None:
        """Keep the trunk at this cell's fork, if that is the furthest yet, for longer branches."""
        steps = self.trunk_steps(cell)
        if cell.fork > steps and _save_checkpoint(self._trunk(cell, cell.fork), checkpoint):
            self._trunk(cell, steps).unlink(missing_ok=True)
            self._trunks[cell.trunk] = cell.fork

    def has_trained(self, models: Collection[str | None]) -> bool:
        """Whether any cell of these models has ended well here."""
        records = (
            _read(path, lambda x: (x["status"], x["cell"]["model"]))
            for path in self.path.glob("cells/*.json")
        )
        return any(record and record[0] == "done" and record[1] in models for record in records)

    def load_cost(self, key: str) -> Cost | None:
        cost: Cost | None = _read(self.path / "designs" / f"{key}.json", _parse_cost)
        return cost

    def save_cost(self, key: str, cost: Cost) -> None:
        _write(self.path / "designs" / f"{key}.json", cost._asdict())

    def load_scripts(self, key: str) -> list[KnownScript]:
        return _read(self.path / "designs" / f"script-{key}.json", _parse_scripts) or []

    def save_scripts(self, key: str, scripts: list[KnownScript]) -> None:
        _write(self.path / "designs" / f"script-{key}.json", {"scripts": list(map(vars, scripts))})

    def load_confirmation(self, key: str) -> Confirmation | None:
        return Confirmation.from_dict(_read(self.path / CONFIRMATIONS / f"{key}.json"))

    def save_confirmation(self, key: str, content: dict[str, Any]) -> None:
        _write(self.path / CONFIRMATIONS / f"{key}.json", content)

    def load_design(self, key: str) -> dict[str, Any]:
        """What a timed study has `decided`, and the `seconds` that it has used over all its starts."""
        return _read(self.path / "designs" / f"{key}.json", _parse_design) or {"seconds": 0.0, "decided": {}}

    def save_design(self, key: str, seconds: float, decided: dict[str, Any]) -> None:
        _write(self.path / "designs" / f"{key}.json", {"seconds": seconds, "decided": decided})
