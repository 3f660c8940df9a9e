"""Finding the folder that a study continues, and reading its corpus as that folder did."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from ...core.errors import InputError, option
from ...core.models.specs import ADDITION
from ...core.study_format import recorded_fingerprints
from ..cache import digest
from ..data.names import BYTES, NONE, STDLIB, TEXT_COLUMN
from ..data.sources import find_parts
from .data import DataSummary
from .ownership import Stored, model_name, read_stored
from .script import is_elsewhere
from .settings import BUILT_IN, Study, default_study, load_study
from .training import PATHS, Training

log = logging.getLogger(__name__)

Run = TypeVar("Run", bound=Training)
UNNAMED = "study"
_AS_WRITTEN: dict[str, Any] = {"text_column": NONE, "validation": NONE}  # how 0.2.0 read every corpus
# A fingerprint stands for those of the corpus.
_NOT_COMPARED = (*PATHS, "text_column", "confirm", "directory", "log_pattern", "same_script")
_CAN_GROW = ("budgets", "sizes", "seeds", "experts")


def study_name(source: str | Path | None, study: Study) -> str:
    return Path(source or ("command" if study.command else default_study(study.data))).stem


def stored_study(folder: Path, **changes: Any) -> Study:
    """The study last run in a folder, with its files where they were then."""
    if not (stored := read_stored(folder)) or not stored.settings.keys() & {"budgets", "time"}:
        raise InputError(f"{folder} is not a study folder: it has no study.json of a study's.")
    known = {f.name for f in fields(Study) if f.metadata}
    settings = {name: value for name, value in stored.settings.items() if name in known}
    settings |= {
        name: stored.paths.get(str(settings[name]), settings[name]) for name in PATHS.keys() & settings
    }
    study = Study(**settings | {name: value for name, value in changes.items() if value is not None})
    if stored.model and not study.model:
        raise InputError(f"{folder} trained a model of your own. Pass it again in Python, as `model`.")
    return study


def check_corpus(folder: Path, study: Study, data_of: Callable[[Study], DataSummary]) -> None:
    stored = read_stored(folder)
    if not stored or _has_corpus(folder, stored, study, data_of):
        return
    held_out = data_of(study).validation
    training = f"{study.data} is not the corpus that {folder} was trained on"
    validation = f"{study.validation or f'The validation split of {study.data}'} is not what it was scored on"
    if stored.validation is None and held_out:  # it did not record the two apart
        raise InputError(
            f"Either {training}, or {validation}. Give {option('data')} or {option('validation')}."
        )
    if (stored.validation or "") != held_out:
        raise InputError(
            f"In {folder}: {validation}. Give the first validation data with {option('validation')}."
        )
    raise InputError(f"{training}. Give that with {option('data')}.")


def _has_corpus(folder: Path, stored: Stored, run: Run, data_of: Callable[[Run], DataSummary]) -> bool:
    known = {stored.fingerprint} if stored.fingerprint is not None else set(recorded_fingerprints(folder))
    if not known:  # it was stopped before any cell had ended
        return all(stored.settings.get(name) == getattr(run, name) for name in ("data", "tokenizer"))
    return data_of(run).fingerprint in known or _under_another_library(folder, stored, run, data_of(run))


def _under_another_library(folder: Path, stored: Stored, run: Training, data: DataSummary) -> bool:
    """Whether only the version of `tokenizers` differs. Each gives one tokenizer another hash."""
    if not data.tokenizers or data.tokenizers == stored.tokenizers:
        return False
    if stored.settings.get("tokenizer") != run.tokenizer:
        return False
    from .tabulate import read_text

    return data.content in {stored.content, *read_text(folder / "runs.csv").get("corpus", ())}


def _reads_differently(data: str) -> bool:
    try:
        return find_parts(data, TEXT_COLUMN, None) != find_parts(data, NONE, NONE)
    except InputError:
        return True


def _as_begun(run: Run, folder: Path, data_of: Callable[[Run], DataSummary]) -> Run:
    stored = read_stored(folder)
    if not stored or run.text_column or run.validation or run.data in (None, STDLIB, ADDITION):
        return run
    if stored.fingerprint is None or _AS_WRITTEN.items() <= stored.settings.items():
        begun = replace(run, **_AS_WRITTEN)
        with suppress(InputError):
            if _reads_differently(str(run.data)) and _has_corpus(folder, stored, begun, data_of):
                return begun
    return run


def _with_its_recipe(run: Run, folder: Path) -> Run:
    return run.continuing(stored.settings) if (stored := read_stored(folder)) else run


def as_begun(run: Run, folder: Path, data_of: Callable[[Run], DataSummary]) -> Run:
    """These settings, with what they leave open filled in as the folder began."""
    kept = _with_its_recipe(run, folder)
    if kept is not run:
        log.info("%s began with the %s recipe and %s, and keeps them.", folder, kept.recipe, kept.optimizer)
    begun = _as_begun(kept, folder, data_of)
    if begun.text_column != run.text_column:
        log.warning(
            "%s began by training on all of %s as it is written, with no validation split and any JSON as "
            "plain text, and goes on so. A new %s folder starts afresh, by the usual rules.",
            *(folder, run.data, option("out")),
        )
    stored = read_stored(folder)
    if stored and begun.tokenizer != BYTES and _under_another_library(folder, stored, begun, data_of(begun)):
        known = stored.fingerprint or next(recorded_fingerprints(folder), None)
        return replace(begun, corpus_known_as=(known, stored.tokenizers)) if known else begun
    return begun


def _comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """With the defaults of those that an earlier version lacked."""
    whole = {f.name: settings.get(f.name, f.default) for f in fields(Study) if f.metadata}
    return {name: json.loads(json.dumps(value)) for name, value in whole.items() if name not in _NOT_COMPARED}


def _extends(new: dict[str, Any], old: dict[str, Any]) -> bool:
    """Whether `new` is `old`, or that with more budgets, sizes, seeds, expert counts or time."""

    def covers(name: str, ours: Any, theirs: Any) -> bool:
        if name == "seeds":
            ours, theirs = ours or [0], theirs or [0]
        if name == "experts":
            ours, theirs = ([x] if isinstance(x, int) else x for x in (ours, theirs))
        with suppress(TypeError):
            if name in _CAN_GROW:
                return set(ours) >= set(theirs)
            if name == "time":
                return bool(ours >= theirs)
        return bool(ours == theirs)

    new, old = _comparable(new), _comparable(old)
    return all(covers(name, new[name], old[name]) for name in new)


def default_folder(study: Study, name: str, shard: str, data_of: Callable[[Study], DataSummary]) -> Path:
    """The folder under studies/ that this study continues or extends, or else a new one.

    A new one has the plain name if that is free, unless it belongs to a built-in study that runs as it is.
    """
    root, plain = Path("studies"), Path("studies", name + shard)
    built_in = load_study(name) if name in BUILT_IN else None
    is_built_in = bool(built_in and built_in == replace(study, confirm=built_in.confirm))

    def holds(folder: Path, or_more: bool = False) -> bool:
        stored = read_stored(folder)
        if not stored or (stored.fingerprint is not None and stored.model != model_name(study)):
            return False
        if is_elsewhere(stored.settings.get("directory"), study):
            return False
        # A folder that was named for its settings is for those alone, its recipe among them.
        begun = _as_begun(study if folder in hashed else _with_its_recipe(study, folder), folder, data_of)
        pair = begun.settings(), stored.settings
        related = _extends(*pair) or (or_more and _extends(*pair[::-1]))
        return related and _has_corpus(folder, stored, begun, data_of)

    hashed = sorted(path for path in root.glob("*-" + "[0-9a-f]" * 6) if path.name[:-7] == plain.name)
    for folder in plain, *hashed, *([] if shard else [root / UNNAMED]):
        if holds(folder, or_more=folder == plain and is_built_in):
            return folder
    if not plain.exists() and (is_built_in or not built_in or not built_in.data):
        return plain
    if is_built_in and not any(plain.glob("[!.]*")):
        return plain
    set_here = {key: value for key, value in study.settings().items() if key not in _NOT_COMPARED}
    set_here |= {"directory": study.directory} if study.script and study.script.words else {}
    own = root / f"{plain.name}-{digest([set_here, data_of(study).fingerprint, model_name(study)])[:6]}"
    log.info("%s is for another study, so this one is in %s.", plain, own)
    return own
