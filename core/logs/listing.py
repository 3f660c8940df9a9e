"""A folder's entries, by what their names and first bytes say that they may hold."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..raw.files import JSON_SUFFIXES, SUFFIXES, suffix_of
from .log import Hints
from .settings import is_settings_file
from .tensorboard import is_events, is_part_of_run

DEPTH = 6  # of folders that are searched
# Hidden files, Excel's locks, our own result, and what is saved with a model.
_NO_RUNS = re.compile(r"\.|~\$|(?:fit|.*config|tokenizer.*|vocab|.*_tokens.*|.*\.index)\.json$|merges\.txt$")
_PRINTED = re.compile(
    r"(?i)(?:.*\.(?:log|txt|out|err|o\d+)|(?:.*\.)?std(?:out|err)|log|output)(?:\.\d+|\.gz)?"
)
_LOSS_SIGNS = ("loss", "ppl", "perplexity", "bpb", "nll", "entropy", "wall time", "trl")
_PLAIN_TABLES = (".csv", ".tsv", *JSON_SUFFIXES)
_SNIFFED_BYTES = 65_536


@dataclass(frozen=True)
class Listing:
    folder: Path
    names: list[str]
    tables: list[Path]
    printed: list[Path]
    settings: list[Path]
    events: list[Path]  # with those of folders that are part of the same run
    folders: list[Path]


def list_folder(folder: Path) -> Listing:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: _natural_order(entry.name))
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None
    files = [entry.name for entry in entries if entry.is_file() and not entry.name.startswith(".")]
    others = [name for name in files if not _NO_RUNS.match(name) and not is_settings_file(name)]
    names = [entry.name for entry in entries]
    settings = [folder / name for name in files if is_settings_file(name)]
    if ".hydra" in names and (folder / ".hydra" / "config.yaml").is_file():
        settings.append(folder / ".hydra" / "config.yaml")
    events = [folder / name for name in others if is_events(name)]
    has_events, folders = bool(events), []
    inner = [entry for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
    for entry in sorted(inner, key=lambda entry: entry.is_symlink()):
        may_belong = is_part_of_run(entry.name, has_events)
        if own := [path for path in Path(entry).iterdir() if is_events(path.name)] if may_belong else []:
            events += own
        else:
            folders.append(Path(entry))
    tables = [folder / name for name in others if suffix_of(name) in SUFFIXES]
    printed = [folder / name for name in others if _PRINTED.fullmatch(name)]
    return Listing(folder, names, tables, printed, settings, events, folders)


def _natural_order(name: str) -> list[tuple[int, str]]:
    """So that version_10 comes after version_9, and run-resumed.log after run.log."""
    return [
        (int(digits[:30] or 0), text) for digits, text in re.findall(r"(\d*)(\D*)", name.replace(".", "\0"))
    ]


def count_run_folders(listing: Listing, depth: int) -> int:
    """How many runs its folders could hold, by their files' names alone."""
    count = 0
    for folder in listing.folders if depth < DEPTH else ():
        if os.access(folder, os.R_OK) and not folder.is_symlink():
            inner = list_folder(folder)
            count += max(
                bool(inner.tables or inner.events or inner.printed), count_run_folders(inner, depth + 1)
            )
    return count


def mentions_loss(path: Path, hints: Hints) -> bool:
    """Whether a file is worth reading whole: a run's folder may also hold its data."""
    is_table = suffix_of(path.name) in SUFFIXES
    if path.suffix.lower() == ".gz" or (is_table and path.suffix.lower() not in _PLAIN_TABLES):
        return True
    with path.open("rb") as file:
        start = file.read(_SNIFFED_BYTES)
        file.seek(max(len(start), file.seek(0, os.SEEK_END) - _SNIFFED_BYTES))
        text = (start + file.read()).replace(b"\0", b"").lower()
    signs = [sign.encode() for sign in (*_LOSS_SIGNS, *(hints.named if is_table else hints.losses))]
    if is_table:
        return any(sign in text for sign in signs)
    before_a_number = rb"(?:%b)[\W\w]{0,60}?(?:\d|nan)" % b"|".join(map(re.escape, signs))
    return bool(hints.pattern or re.search(before_a_number, text))
