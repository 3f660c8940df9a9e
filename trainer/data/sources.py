"""The files that a corpus is made of: which they are, what each holds, and which of them are held out.

docs/data.md gives the rules.
"""

import codecs
import logging
import os
import re
import sysconfig
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from ...core.errors import InputError, option
from ...core.files import written_by_isoflop
from ...core.models import ADDITION
from ...core.study_format import is_study_file, read_settings
from ..machine import cache_folder
from . import NONE, STDLIB

if TYPE_CHECKING:
    from .documents import JsonLines, Parquet

log = logging.getLogger(__name__)

Role = Literal["training", "validation", "test"]

_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|\w*sums)\b", re.IGNORECASE)

_PIECE = 2**22  # values read at a time
_HEAD = 2**16  # bytes that a file is known by
_MOST_CONTROL = 0.02  # the share of a text's bytes that may be control characters
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the number that its header starts with
_LLMC_HEADER = 1024  # bytes
_STREAMED = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_PACKED = _STREAMED | {b"PK\x03\x04": "zip", b"\xfd7zXZ": "xz", b"BZh91AY": "bzip2", b"%PDF-": "PDF"}
_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.(gz|zstd?))?$", re.IGNORECASE)
# Opens as an object or an array of them, and has only JSON's tokens, of which the last may be cut short.
_JSON_TEXT = re.compile(
    rb'(\xef\xbb\xbf)?(?=\s*(\[\s*)?\{\s*")'
    rb'(?:[][{}:,\s\d.eE+-]++|"(?:[^"\\\n]++|\\.?)*+(?:"|\Z)|true|false|null|NaN|Infinity)*+\w*\Z'
)

# Words in the names of files and folders.
_TRAINING = {"train", "training"}
_VALIDATION = {"val", "valid", "validation", "heldout", "holdout"}
# Ordinary names too, as in any folder of source code.
_AMBIGUOUS: dict[str, Role] = {"dev": "validation", "eval": "validation", "test": "test", "testing": "test"}
_SPLIT_WORDS = {*_TRAINING, *_VALIDATION, *_AMBIGUOUS}
_FILLER = {  # words that say how data is stored
    *("txt", "raw", "tokens", "bin", "npy", "json", "jsonl", "ndjson", "parquet", "gz", "zst", "zstd"),
    *("of", "shard", "part", "chunk", "split", "set", "data"),
}
_SOURCE_CODE = {".py", ".sh", ".lua", ".r", ".jl", ".js", ".ts", ".c", ".cpp", ".rs", ".go", ".yaml", ".yml"}


@dataclass(frozen=True)
class Part:
    """One file, as a row of values after a header."""

    path: Path
    dtype: str
    offset: int
    length: int
    kind: Literal["tokens", "text", "documents"] = "tokens"
    reader: "JsonLines | Parquet | None" = None  # of documents that are still as the user stores them

    def pieces(self) -> Iterator[NDArray[np.integer]]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.length, _PIECE):
                yield np.fromfile(file, self.dtype, min(_PIECE, self.length - start))


class NotTextError(InputError):
    pass


def total_length(parts: Iterable[Part]) -> int:
    return sum(part.length for part in parts)


def find_parts(data: str, column: str, validation: str | None) -> tuple[list[Part], list[Part]]:
    """The files to train on, and those of the validation set if there is one."""
    if data == STDLIB:
        training, held_out = _standard_library(), list[Part]()
    else:
        splits = _open(
            data, column, validation != NONE, f"Give {option('data')} a path, {STDLIB} or {ADDITION}."
        )
        training, held_out = splits["training"], splits["validation"]
    path = Path(data).expanduser()
    if not validation and path.name == "train.bin" and path.is_file() and path.with_name("val.bin").is_file():
        validation = str(path.with_name("val.bin"))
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


def _standard_library() -> list[Part]:
    root = Path(sysconfig.get_path("stdlib"))
    folders = [p for p in root.iterdir() if p.is_dir() and p.name not in _NOT_STDLIB]
    files = [*root.glob("*.py"), *(path for folder in folders for path in folder.rglob("*.py"))]
    files = sorted(path for path in files if _NOT_STDLIB.isdisjoint(path.relative_to(root).parts))
    return [Part(path, "|u1", 0, path.stat().st_size, "text") for path in files]


def _open(name: str, column: str, has_splits: bool, remedy: str) -> dict[Role, list[Part]]:
    path = Path(name).expanduser()
    if not path.is_file() and not path.is_dir():
        raise InputError(f"There is no file or folder {name}. {remedy}")
    splits: dict[Role, list[Part]] = {"validation": [], "test": []}
    if path.is_dir():
        splits |= _folder(path, column, has_splits)
    else:
        splits["training"] = [_identify(path, column != NONE)]
    if not any(map(total_length, splits.values())):
        raise InputError(f"{name} is empty: it holds no text and no tokens.")
    return splits


def _folder(folder: Path, column: str, has_splits: bool) -> dict[Role, list[Part]]:
    """Its token files if it has any, and otherwise its documents and text."""
    found = {}
    skipped: list[InputError] = []
    for path in _users_files(folder):
        try:
            found[path.relative_to(folder)] = _identify(path, column != NONE)
        except NotTextError as error:
            skipped.append(error)
    shards = {name for name, part in found.items() if part.kind != "text"}
    named = roles(found, shards) if has_splits else {}
    role = {part: named.get(name, "training") for name, part in found.items() if part.length}
    tests = [part for part in role if role[part] == "test"]
    if tests:
        log.info("Left out the test split: %d files, such as %s.", len(tests), tests[0].path)
    parts = [part for part in role if role[part] != "test"]
    tokens = [part for part in parts if part.kind == "tokens"]
    if tokens:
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


def _users_files(folder: Path) -> list[Path]:
    """In order of name, without hidden files and what isoflop wrote."""
    files, cache, is_study = [], cache_folder().resolve(), bool(read_settings(folder))
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or (is_study and is_study_file(path.name)):
            continue
        if path.is_file():
            if not written_by_isoflop(path):
                files.append(path)
        elif path.is_dir() and not path.is_symlink() and path.resolve() not in (cache, cache / "corpora"):
            if read_settings(path):
                log.info("%s is a study folder, so it is not read as data.", path)
            elif os.access(path, os.R_OK):
                files += _users_files(path)
    return files


def _text_and_documents(parts: list[Part], column: str, skipped: list[InputError]) -> list[Part]:
    """Adds to `skipped` the JSON and Parquet files that merely lie beside the corpus."""
    text = [part for part in parts if not part.reader]
    documents = []
    tables = {}  # of records that lack the column, each with its fault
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
    unread = sorted({part.path for part in text} - {part.path for part in prose})
    if unread:
        log.info("Beside the documents, %d other files are not read, such as %s.", len(unread), unread[0])
    return documents + prose


def _is_one_object(part: Part) -> bool:
    """As settings and metadata are."""
    head = read_head(part.path).removeprefix(codecs.BOM_UTF8).lstrip()
    return head.startswith(b"{") and b"\n{" not in head and part.path.suffix not in (".jsonl", ".ndjson")


def _identify(path: Path, documents: bool) -> Part:
    """Whether it holds tokens, text or documents. Without `documents`, JSON is text like any other."""
    size, head = path.stat().st_size, read_head(path)
    if head.startswith(b"\x93NUMPY"):
        try:
            array = np.load(path, mmap_mode="r", allow_pickle=False)
        except ValueError as error:
            raise InputError(f"{path} is not a whole array of tokens ({error}).") from None
        if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
            raise InputError(f"{path} holds {array.dtype} values; tokens must be integers in row order.")
        return Part(path, array.dtype.str, array.offset, array.size)
    dtype = _LLMC_TYPES.get(int.from_bytes(head[:4], "little"))
    if dtype:
        count = int.from_bytes(head[8:12], "little")
        expected = _LLMC_HEADER + count * np.dtype(dtype).itemsize
        if size != expected:
            raise InputError(
                f"{path} has {size:,} bytes, but its llm.c header promises {expected:,}. Copy it again."
            )
        return Part(path, dtype, _LLMC_HEADER, count)
    sample = np.frombuffer(head, np.uint8)
    control = np.count_nonzero((sample < 9) | ((sample > 13) & (sample < 27))) / max(1, len(sample))
    if path.suffix == ".bin":
        if head and not control:
            raise InputError(f"{path} is named like a token file but holds text. Rename it to end in .txt.")
        high_halves = np.frombuffer(head[: len(head) // 4 * 4], "<u2")[1::2]
        if size % 2 or (len(high_halves) > 16 and high_halves.max() < 8):
            raise InputError(
                f"{path} is not raw 16-bit tokens. Save wider tokens as .npy or with an llm.c header."
            )
        return Part(path, "<u2", 0, size // 2)
    is_wide = head.startswith((b"\xff\xfe", b"\xfe\xff"))  # UTF-16
    reader = _reader(path, head) if documents and not is_wide else None
    if reader:
        return Part(path, "|u1", 0, size, "documents", reader)
    for magic, kind in _PACKED.items():
        if head.startswith(magic):
            raise NotTextError(f"{path} is a {kind} file. Unpack it to plain text first.")
    if control > _MOST_CONTROL:
        raise NotTextError(
            f"{path} is not plain text. Save text as UTF-8, or give 16-bit tokens a name ending in .bin."
        )
    return Part(path, "|u1", 0, size, "text")


def read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD)


def _reader(path: Path, head: bytes) -> "JsonLines | Parquet | None":
    compression = next((kind for magic, kind in _STREAMED.items() if head.startswith(magic)), None)
    is_parquet = head.startswith(b"PAR1") or path.suffix.lower() == ".parquet"
    is_json = bool(_JSON_NAME.search(path.name)) or _is_json(head)
    if not (is_parquet or is_json or compression):
        return None
    from .documents import JsonLines, Parquet  # only these need Arrow, which is slow to load

    if is_parquet:
        return Parquet(path)
    lines = JsonLines(path, compression)
    with suppress(InputError):
        is_json = is_json or _is_json(lines.head(_HEAD))
    return lines if is_json else None


def _is_json(head: bytes) -> bool:
    """Or JSON Lines with a few bad ones."""
    return bool(_JSON_TEXT.match(head)) or 2 * head.count(b'\n{"') > head.count(b"\n")


def roles(files: Collection[PurePath], shards: Collection[PurePath]) -> dict[PurePath, Role]:
    """Which split each file is of, by its path within the folder. `shards` hold tokens or documents."""
    paths = {path for file in files for path in (file, *file.parents)}
    names = {path: _parse_name(path.name) for path in paths}
    siblings = defaultdict(set)  # the split words of names that differ in nothing else
    for path, (word, others, _) in names.items():
        siblings[path.parent, others].add(word)

    def role(file: PurePath) -> Role:
        is_shard, is_code = file in shards, file.suffix.lower() in _SOURCE_CODE
        for path in reversed((file, *file.parents)):
            word, others, is_last = names[path]
            beside, on_top = siblings[path.parent, others], len(path.parts) == 1
            if is_code and (path == file or (word in _AMBIGUOUS and not on_top)):
                continue
            if word in _VALIDATION and (
                beside & _TRAINING
                or (not others and (on_top or is_shard or file.suffix == ".txt"))
                or (is_shard and (is_last or path.suffix == ".bin"))
            ):
                return "validation"
            if word in _AMBIGUOUS and (
                beside & _TRAINING or (not is_code and beside & _VALIDATION) or (is_shard and not others)
            ):
                return _AMBIGUOUS[word]
        return "training"

    return {file: role(file) for file in files}


def _parse_name(name: str) -> tuple[str, tuple[str, ...], bool]:
    """A name's last split word, its other words, and whether it ends with that word. Numbering is dropped."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    name = re.sub(r"(?<=h[eo]ld)[-_ ](?=out)|\b[0-9a-f]{8,}\b", "", name)
    words = [word for word in re.findall(r"[^\W\d_]+", name) if word not in _FILLER]
    for index in reversed(range(len(words))):
        if words[index] in _SPLIT_WORDS:
            is_last = index == len(words) - 1
            word = words.pop(index)
            return word, tuple(words), is_last
    return "", tuple(words), False
