"""Writing files: never half of one, and never over one that this job did not write."""

import os
import re
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .errors import InputError, option

PARTIAL_SUFFIX = ".partial"
_HEAD_BYTES = 4096
# In order of preference. UTF-16 needs its byte-order mark, and any bytes at all are Latin-1.
_ENCODINGS = ["utf_16", "utf_8", "cp1252", "latin_1"]


class _FileKind(NamedTuple):
    mark: bytes  # a pattern that the start of such a file holds, in every version
    suffixes: tuple[str, ...]  # under which the mark alone shows that a file is ours


_PAGE = (".html", ".htm")
# Every kind of file that isoflop writes for the user. A study's working files go by `is_study_file`.
_FILE_KINDS = {
    "saved fit": _FileKind(rb'\A\W*"format": \d+,\s*"source"', (".json",)),
    "saved comparison": _FileKind(rb'\A\W*"format": \d+,\s*"verdict"', (".json",)),
    "saved law": _FileKind(rb'\A\W*"format": \d+,\s*"formula"', (".json",)),
    "report": _FileKind(rb"<title>Scaling laws of [^<]* \xc2\xb7 isoflop</title>", _PAGE),  # and law.html
    "comparison page": _FileKind(rb"<title>[^<]* against [^<]* \xc2\xb7 isoflop</title>", _PAGE),
    "explorer": _FileKind(rb"<title>Size explorer \xc2\xb7 isoflop</title>", _PAGE),
    "table of sizes": _FileKind(rb"\A[\w,]*,tokens_per_param,loss,train_flops,inference_flops,", (".csv",)),
    "plot": _FileKind(rb"isoflop\.report\.save_figures", (".png", ".svg", ".pdf")),
    # A user's own table may well begin so, which makes this a mark only in a study's folder.
    "table of a study": _FileKind(rb"\Arun,params,tokens,flops,", ()),
}


def is_kind(path: Path, kind: str) -> bool:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        if kind == "plot" and head.startswith(b"%PDF"):  # which names its creator near its end
            head += file.read()
    return re.search(_FILE_KINDS[kind].mark, head) is not None


def written_by_isoflop(path: Path) -> bool:
    """Whether a file is a result of any kind. It is opened only if its suffix is that of one."""
    suffix = path.suffix.lower()
    try:
        return any(is_kind(path, name) for name, kind in _FILE_KINDS.items() if suffix in kind.suffixes)
    except OSError:
        return False


def claim(path: Path, what: str, force: bool, ours: Callable[[Path], bool] | None = None) -> None:
    """The one rule for every writer: a file that exists is replaced only if `ours` accepts it, or by force.

    `what` is what may be there, such as "report"; by default, any file of that kind is ours.
    """
    if path.is_dir():
        raise InputError(f"{path} is a folder, so no {what} can be written there.")
    if force or not path.is_file():
        return
    if not path.stat().st_mode & stat.S_IWUSR:
        problem = "is read-only"
    elif not (ours(path) if ours else is_kind(path, what)):
        problem = f"exists, and is not isoflop's {what}"
    else:
        return
    raise InputError(
        f"{path} {problem}. Nothing was written. Write elsewhere, or replace it with {option('force', True)}."
    )


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block ends and its bytes are on disk."""
    path = Path(os.path.realpath(path))  # through a link, not over it
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not an ordinary file, so it cannot be replaced.")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes) -> None:
    """Replace `path` with `content`, whole or not at all."""
    with atomic(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 or Windows-1252 as the same text, without any byte-order mark."""
    from charset_normalizer import from_bytes

    # Its own ranking is made for prose, and misreads short tables even in UTF-8.
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False)
    return str(min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding)))
