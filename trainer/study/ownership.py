"""Whose the files in a study folder are, and keeping those that another study left."""

import json
import logging
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from ...core.errors import InputError, option
from ...core.files import claim, is_kind
from ...core.models.specs import ADDITION
from ...core.study_format import BEFORE_RECIPES, SETTINGS_FILE, is_study, recorded_fingerprints
from ..data.names import STDLIB
from ..data.sources import find_parts
from .data import DataSummary, reading
from .folder import FORMAT, newer_format
from .training import Training

log = logging.getLogger(__name__)

_TABLES = ("curves.csv", "probes.csv", "runs.csv")
_RESULTS = {"report.html": "report", "fit.json": "saved fit"}


@dataclass(frozen=True)
class Stored:
    """What a study.json says. Those of 0.2.0 have only the settings."""

    settings: dict[str, Any]
    paths: dict[str, str]
    fingerprint: str | None
    model: str | None
    content: str | None = None
    validation: str | None = None  # blank if there is no validation data apart, and None if that is unknown
    tokenizers: str = "1"


def describe(settings: Training, data: DataSummary) -> dict[str, Any]:
    about = {"settings": settings.settings(), "paths": settings.paths(), "fingerprint": data.fingerprint}
    about |= {"content": data.content, "validation": data.validation}
    about |= {"tokenizers": data.tokenizers} if data.tokenizers else {}
    return about | ({"model": model_name(settings)} if settings.model else {})


def model_name(settings: Training) -> str | None:
    return getattr(settings.model, "__name__", "custom") if settings.model else None


def read_stored(folder: Path) -> Stored | None:
    """None unless the folder has a study.json of ours."""
    with suppress(OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError):
        stored = json.loads((folder / SETTINGS_FILE).read_bytes())
        if type(stored["format"]) is int and stored["format"] > FORMAT:
            raise newer_format(folder / SETTINGS_FILE, stored["format"])
        if stored["format"] == FORMAT and stored["settings"].keys() >= {"tokenizer", "eval_iters"}:
            paths = {name: str(path) for name, path in (stored.get("paths") or {}).items()}
            data = {
                name: str(stored[name]) for name in ("content", "validation", "tokenizers") if name in stored
            }
            settings = BEFORE_RECIPES | stored["settings"]
            return Stored(settings, paths, stored.get("fingerprint"), stored.get("model"), **data)
    return None


def _is_damaged(folder: Path) -> bool:
    """Whether its study.json is no longer JSON, and lies beside our records."""
    try:
        json.loads((folder / SETTINGS_FILE).read_bytes())
    except (OSError, ValueError) as error:
        return isinstance(error, ValueError) and any(recorded_fingerprints(folder))
    return False


def _was_ours(folder: Path) -> bool:
    return bool(read_stored(folder)) or _is_damaged(folder)


def _check_outside_corpus(folder: Path, settings: Training) -> None:
    """A study folder is not read as data, so any text in it would leave the corpus at the next start."""
    inside = folder.resolve()
    roots = [Path(path).resolve() for path in settings.paths().values()]
    if settings.data != ADDITION and inside.is_dir() and any(root in inside.parents for root in roots):
        training, held_out = find_parts(settings.data or STDLIB, *reading(settings).values())
        for part in training + held_out:
            if inside in part.path.resolve().parents:
                raise InputError(
                    f"{folder} holds {part.path.name}, which is part of the corpus, and a study folder is "
                    f"never read as data. Give {option('out')} a new folder."
                )


def claim_folder(folder: Path, settings: Training, force: bool, tables: bool) -> None:
    """Refuse a folder where training, with or without writing `tables`, would replace another's file."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give {option('out')} a folder.")
    _check_outside_corpus(folder, settings)
    ours = _was_ours(folder)
    if tables or not ours:
        claim(folder / SETTINGS_FILE, "record of a study", force, lambda _: ours)
    # A start that was killed before it wrote study.json leaves these two.
    locked = (lock := folder / ".lock").is_file() and not lock.stat().st_size
    for name in ".lock", ".reserve":
        claim(folder / name, "working file", force, lambda path: ours or locked or not path.stat().st_size)

    def our_table(path: Path) -> bool:
        from .tabulate import read_text

        with path.open("rb") as file:
            as_written = file.read(24).startswith(b"run,params,tokens,flops,")
        return ours and (as_written or is_study([*read_text(path), "budget", "seed", "status"]))

    for name in _TABLES if tables else ():
        claim(folder / name, "table of a study", force, our_table)


def claim_results(folder: Path, force: bool) -> None:
    """Before training, for a caller that will end by saving a fit and a report."""
    ours = _was_ours(folder)
    for name, kind in _RESULTS.items():
        claim(folder / name, f"{kind} of a study there", force, lambda path: ours and _is_result(path))


def _is_result(path: Path) -> bool:
    return path.is_file() and is_kind(path, _RESULTS[path.name])


def _set_aside(folder: Path, names: Collection[str]) -> Path:
    place = next(path for n in count(1) if not (path := folder / "earlier" / str(n)).exists())
    place.mkdir(parents=True)
    for name in names:
        # The folder is never without its study.json, so that a kill here leaves it ours.
        (shutil.copy2 if name == SETTINGS_FILE else shutil.move)(folder / name, place / name)
    return place


def make_way(folder: Path, previous: Stored | None, study: Training, cells: Collection[str]) -> None:
    """Move the last study's files into earlier/, unless this one lists all its runs again."""
    from .tabulate import read_text

    if not previous and not _is_damaged(folder):
        return
    settings = json.loads(json.dumps(study.settings()))
    same = previous and all(settings.get(name) == value for name, value in previous.settings.items())
    tables = [read_text(folder / name) for name in _TABLES[1:] if (folder / name).exists()]
    runs = {
        run
        for table in tables
        if {"run", "status"} <= set(table)
        for run, status in zip(table["run"], table["status"], strict=True)
        if not (same and status in ("pending", "failed"))
    }
    if runs <= set(cells) and (runs or same or not any(folder.glob("c*s/[!.]*"))):
        return
    names = [name for name in _RESULTS if _is_result(folder / name)]
    place = _set_aside(folder, [SETTINGS_FILE, *names, *(n for n in _TABLES if (folder / n).exists())])
    log.warning("%s held other runs. Their tables, settings and report are now in %s.", folder, place)


def keep_other_results(folder: Path, source: dict[str, Any], options: dict[str, Any]) -> None:
    """Move a fit and report into earlier/ if they are not of this table, read and fitted in this way."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        if not (folder / "fit.json").exists() and not (folder / "report.html").exists():
            return
        saved = json.loads((folder / "fit.json").read_bytes())
        old, options = saved["source"], json.loads(json.dumps(options))
        same_table = "study" in old or old["name"] == source["name"]
        same_rows = not any(old["filters"].values()) and not old.get("recounted")
        chosen = [name for name, value in saved["options"].items() if value != options.get(name, value)]
        page = not (folder / "report.html").exists() or _is_result(folder / "report.html")
        same_loss = old["columns"]["loss"] == source["columns"]["loss"]
        if same_table and same_rows and same_loss and page and not chosen:
            return
    place = _set_aside(folder, [name for name in _RESULTS if (folder / name).exists()])
    log.warning("%s held a fit that this study did not make. It is now in %s.", folder, place)
