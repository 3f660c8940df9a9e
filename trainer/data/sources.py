"""The files that a corpus is made of: those to train on, and those to hold out."""

import codecs
import logging
import os
import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

from ...core.errors import InputError, option
from ...core.models.specs import ADDITION
from ...core.study_format import read_settings
from ..cache import cache_folder
from .formats import NotTextError, Part, identify, read_head
from .names import NONE, STDLIB
from .splits import Role, roles

log = logging.getLogger(__name__)

_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
_STUDY_FILES = re.compile(
    r"(runs|curves|probes)\.csv|study\.(json|damaged)|cells|designs|checkpoints|trunks|earlier|confirmations|outputs"
)
# How a report, a saved fit or comparison, and a table of sizes begin.
_OUR_OUTPUT = {
    ".html": re.compile("(?s)<!doctype html>.{,600}· isoflop</title>".encode()),
    ".json": re.compile(rb'\{\s*"format": \d+,\s*"(source|verdict)"'),
    ".csv": re.compile(rb"[\w,]*,tokens_per_param,loss,train_flops,inference_flops,"),
}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|\w*sums)\b", re.IGNORECASE)


def total_length(parts: Iterable[Part]) -> int:
    return sum(part.length for part in parts)


def _standard_library() -> list[Part]:
    root = Path(sysconfig.get_path("stdlib"))
    folders = [p for p in root.iterdir() if p.is_dir() and p.name not in _NOT_STDLIB]
    files = [*root.glob("*.py"), *(path for folder in folders for path in folder.rglob("*.py"))]
    files = sorted(path for path in files if _NOT_STDLIB.isdisjoint(path.relative_to(root).parts))
    return [Part(path, "|u1", 0, path.stat().st_size, "text") for path in files]


def _users_files(folder: Path) -> list[Path]:
    """In order of name, without hidden files and what isoflop wrote."""
    files, cache, is_study = [], cache_folder().resolve(), bool(read_settings(folder))
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or (is_study and _STUDY_FILES.fullmatch(path.name)):
            continue
        if path.is_file():
            if not ((ours := _OUR_OUTPUT.get(path.suffix.lower())) and ours.match(read_head(path))):
                files.append(path)
        elif path.is_dir() and not path.is_symlink() and path.resolve() not in (cache, cache / "corpora"):
            if read_settings(path):
                log.info("%s is a study folder, so it is not read as data.", path)
            elif os.access(path, os.R_OK):
                files += _users_files(path)
    return files


def _is_one_object(part: Part) -> bool:
    """As settings and metadata are."""
    head = read_head(part.path).removeprefix(codecs.BOM_UTF8).lstrip()
    return head.startswith(b"{") and b"\n{" not in head and part.path.suffix not in (".jsonl", ".ndjson")


def _text_and_documents(parts: list[Part], column: str, skipped: list[InputError]) -> list[Part]:
    """Adds to `skipped` the JSON and Parquet files that merely lie beside the corpus."""
    documents, tables, text = [], {}, [part for part in parts if not part.reader]
    for part in parts:
        try:
            if part.reader:
                part.reader.check(column)
                documents.append(part)
        except InputError as error:
            skipped.append(error)
            if not _is_one_object(part):
                tables[part] = error
    prose = [part for part in text if not _ABOUT_THE_DATA.match(part.path.name)]
    suffixes = {part.path.suffix for part in documents}
    is_the_corpus = total_length(tables) > total_length(documents + prose)
    for part, fault in tables.items():
        if is_the_corpus or part.path.suffix in suffixes:  # never train on some of the shards, or on none
            raise fault
    if not documents:
        if skipped and not prose:
            raise skipped[0]
        return text
    if total_length(documents) > total_length(prose):
        prose = [part for part in prose if part.path.suffix == ".txt"]
    if unread := sorted({part.path for part in text} - {part.path for part in prose}):
        log.info("Beside the documents, %d other files are not read, such as %s.", len(unread), unread[0])
    return documents + prose


def _folder(folder: Path, column: str, has_splits: bool) -> dict[Role, list[Part]]:
    """Its token files if it has any, and otherwise its documents and text."""
    found, skipped = {}, list[InputError]()
    for path in _users_files(folder):
        try:
            found[path.relative_to(folder)] = identify(path, column != NONE)
        except NotTextError as error:
            skipped.append(error)
    shards = {name for name, part in found.items() if part.kind != "text"}
    named = roles(found, shards) if has_splits else {}
    role = {part: named.get(name, "training") for name, part in found.items() if part.length}
    if tests := [part for part in role if role[part] == "test"]:
        log.info("Left out the test split: %d files, such as %s.", len(tests), tests[0].path)
    parts = [part for part in role if role[part] != "test"]
    if tokens := [part for part in parts if part.kind == "tokens"]:
        if len(tokens) < len(parts):
            log.info(
                "%s holds token files, such as %s, so its text is not read.", folder, tokens[0].path.name
            )
        parts = tokens
    else:
        parts = _text_and_documents(parts, column, skipped)
        if skipped:
            log.warning("Left out %d files of %s. The first: %s", len(skipped), folder, skipped[0])
    return {name: [part for part in parts + tests if role[part] == name] for name in get_args(Role)}


def _open(name: str, column: str, has_splits: bool, remedy: str) -> dict[Role, list[Part]]:
    path = Path(name).expanduser()
    if not path.is_file() and not path.is_dir():
        raise InputError(f"There is no file or folder {name}. {remedy}")
    splits: dict[Role, list[Part]] = {"validation": [], "test": []}
    splits |= (
        _folder(path, column, has_splits) if path.is_dir() else {"training": [identify(path, column != NONE)]}
    )
    if not any(map(total_length, splits.values())):
        raise InputError(f"{name} is empty: it holds no text and no tokens.")
    return splits


def find_parts(data: str, column: str, validation: str | None) -> tuple[list[Part], list[Part]]:
    """The files to train on, and those of the validation set if there is one."""
    if data == STDLIB:
        training, held_out = _standard_library(), list[Part]()
    else:
        splits = _open(
            data, column, validation != NONE, f"Give {option('data')} a path, {STDLIB} or {ADDITION}."
        )
        training, held_out = splits["training"], splits["validation"]
    if not validation and (path := Path(data).expanduser()).name == "train.bin" and path.is_file():
        validation = str(beside) if (beside := path.with_name("val.bin")).is_file() else None
    if validation and validation != NONE:
        splits = _open(validation, column, True, f"Give {option('validation')} a path, or leave it out.")
        held_out = splits["validation"] or splits["training"] or splits["test"]
    if held_out:
        files = {part.path.resolve() for part in held_out}
        training = [part for part in training if part.path.resolve() not in files]
    if not training:
        raise InputError(
            f"All of {data} is validation or test data. Add data to train on, "
            f"or give {option('validation', NONE)}."
        )
    if held_out and (held_out[0].kind == "tokens") != (training[0].kind == "tokens"):
        raise InputError(
            f"{training[0].path} holds {training[0].kind}, but {held_out[0].path} holds {held_out[0].kind}. "
            "Give tokens for both training and validation, or text for both."
        )
    return training, held_out
