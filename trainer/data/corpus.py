"""A corpus as one memory-mapped row of tokens: loading it, and the cache that holds what had to be made."""

import hashlib
import logging
import mmap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from ...core.errors import InputError, option
from ...core.files import PARTIAL_SUFFIX, atomic
from ..machine import cache_folder, digest
from . import BYTES, STDLIB, TEXT_COLUMN
from .sources import Part, find_parts, total_length
from .tokenizer import Tokenizer

log = logging.getLogger(__name__)

_LARGEST_VOCABULARY = 2**24


@dataclass(frozen=True, kw_only=True)
class Corpus:
    path: Path
    dtype: str
    offset: int = 0  # bytes of header
    length: int  # tokens, without those of the validation set
    vocab_size: int
    fingerprint: str  # of the content, wherever it lies
    content: str = ""  # the same before tokenising
    bytes_per_token: float | None  # of the held-out text; None where the text is unknown
    modified: int  # the file's mtime when it was fingerprinted
    validation: "Corpus | None" = None

    @property
    def validation_length(self) -> int:
        return self.validation.length if self.validation else 0

    def pieces(self, size: int) -> Iterator[NDArray[np.integer]]:
        """All that another machine needs: the tokens, and then the validation set's."""
        tokens = self.tokens()
        yield from (tokens[start : start + size] for start in range(0, len(tokens), size))
        if self.validation:
            yield from self.validation.pieces(size)

    def mapping(self) -> mmap.mmap:
        """Of the whole file."""
        self.check_unchanged()
        with self.path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def tokens(self) -> NDArray[np.integer]:
        return np.frombuffer(self.mapping(), self.dtype, self.length, self.offset)

    def check_unchanged(self) -> None:
        if self.path.stat().st_mtime_ns != self.modified:
            raise InputError(f"{self.path} changed during training. Leave it as it is, and run again.")
        if self.validation:
            self.validation.check_unchanged()


def load_corpus(
    data: str = STDLIB,
    tokenizer: str = BYTES,
    vocab_size: int | None = None,
    *,
    text_column: str = TEXT_COLUMN,
    validation: str | None = None,
) -> Corpus:
    """A single file is mapped where it lies. Joined files, documents and tokenised text go to the cache."""
    training_parts, held_out_parts = find_parts(data, text_column, validation)
    coder = None if tokenizer == BYTES else Tokenizer(tokenizer)

    def load(parts: list[Part]) -> Corpus:
        if parts[0].kind == "tokens":
            return _from_tokens(parts, vocab_size or (coder.vocab_size if coder else None))
        needed = coder.vocab_size if coder else 256
        if vocab_size and vocab_size < needed:
            raise InputError(
                f"--vocab-size {vocab_size} is below the {needed} tokens of {tokenizer}. Leave it out."
            )
        return _from_text(_extracted(parts, text_column), coder, vocab_size or needed)

    if not held_out_parts:
        return load(training_parts)
    log.info("The validation set is %d files, such as %s.", len(held_out_parts), held_out_parts[0].path)
    held_out, training = load(held_out_parts), load(training_parts)
    if held_out.fingerprint == training.fingerprint:
        raise InputError(
            f"{held_out_parts[0].path} is a copy of the training data. Change {option('validation')}."
        )
    return replace(
        training,
        validation=held_out,
        vocab_size=max(training.vocab_size, held_out.vocab_size),
        fingerprint=digest([training.fingerprint, held_out.fingerprint]),
        content=digest([training.content, held_out.content]),
        bytes_per_token=held_out.bytes_per_token,
    )


def text_bytes(
    data: str, *, text_column: str = TEXT_COLUMN, validation: str | None = None
) -> tuple[int, int] | None:
    """The sizes of the training and validation text, with no tokenising; None for token files."""
    training, held_out = (
        _extracted(parts, text_column) for parts in find_parts(data, text_column, validation)
    )
    return None if training[0].kind == "tokens" else (total_length(training), total_length(held_out))


def noise_corpus(vocab_size: int) -> Corpus:
    """Random tokens, to time training on."""
    dtype = _narrowest(vocab_size)
    rng = np.random.default_rng(0)
    part = _cached(f"noise{vocab_size}", dtype, lambda: [rng.integers(vocab_size, size=2**22)])
    return _corpus(part, vocab_size, "noise", None)


def cached_copy(corpus: Corpus, pieces: Iterable[NDArray[np.integer]] | None) -> Corpus | None:
    """Another machine's corpus in this one's cache. None if it is not there and no pieces are given."""
    dtype = np.promote_types(corpus.dtype, corpus.validation.dtype).str if corpus.validation else corpus.dtype
    if pieces is None and not _cache_path(corpus.fingerprint, dtype).exists():
        return None
    path = _cached(corpus.fingerprint, dtype, lambda: pieces or ()).path

    def moved(original: Corpus, start: int) -> Corpus:
        offset = start * np.dtype(dtype).itemsize
        return replace(original, path=path, dtype=dtype, offset=offset, modified=path.stat().st_mtime_ns)

    return replace(moved(corpus, 0), validation=corpus.validation and moved(corpus.validation, corpus.length))


def _from_tokens(parts: list[Part], vocab_size: int | None) -> Corpus:
    key, vocab_size = _scan_tokens(parts, vocab_size)
    return _corpus(_joined(parts, key, vocab_size), vocab_size, key[:16], None)


def _scan_tokens(parts: list[Part], vocab_size: int | None) -> tuple[str, int]:
    """The hash of the tokens, whatever files and widths hold them, and the vocabulary."""
    content = hashlib.sha256()
    limit = vocab_size or _LARGEST_VOCABULARY
    largest = 0
    for part in parts:
        for piece in part.pieces():
            largest, smallest = max(largest, int(piece.max())), int(piece.min())
            if smallest < 0 or largest >= limit:
                raise InputError(
                    f"{part.path} holds token {smallest if smallest < 0 else largest}, beyond the vocabulary "
                    f"of {limit:,}. Give the --vocab-size or --tokenizer that it was made with."
                )
            content.update(piece.astype("<u4").data)
    # Like nanoGPT, round an unknown vocabulary up to a multiple of 64.
    return content.hexdigest(), vocab_size or (largest // 64 + 1) * 64


def _from_text(parts: list[Part], coder: Tokenizer | None, vocab_size: int) -> Corpus:
    key = _hash(parts)
    if not coder:
        return _corpus(_joined(parts, key, vocab_size), vocab_size, key[:16], total_length(parts))
    content = key[:16]
    key = digest([key, coder.fingerprint, *(part.length for part in parts if part.kind == "documents")])
    whole = _cached(key, _narrowest(vocab_size), lambda: coder.encode(parts))
    if not whole.length:
        raise InputError(f"{parts[0].path} gives no tokens under {coder.name}.")
    return replace(_corpus(whole, vocab_size, key, total_length(parts)), content=content)


def _extracted(parts: list[Part], column: str) -> list[Part]:
    """With the text of all the documents as one cached file, in place of theirs."""
    stored = [part for part in parts if part.reader]
    if not stored:
        return parts

    def extract() -> Iterator[NDArray[np.uint8]]:
        from .documents import joined

        size = total_length(stored)
        log.info("Reading %.0f MB of documents. Their text is kept, so this happens once.", size / 1e6)
        texts = joined([part.reader for part in stored if part.reader], column)
        return (np.frombuffer(text, np.uint8) for text in texts)

    whole = _cached(digest(["documents", _hash(stored), column]), "|u1", extract)
    return [replace(whole, kind="documents"), *(part for part in parts if not part.reader)]


def _joined(parts: list[Part], key: str, vocab_size: int) -> Part:
    return parts[0] if len(parts) == 1 else _cached(key[:16], _narrowest(vocab_size), lambda: _pieces(parts))


def _corpus(whole: Part, vocab_size: int, fingerprint: str, size: int | None) -> Corpus:
    return Corpus(
        path=whole.path.resolve(),
        dtype=whole.dtype,
        offset=whole.offset,
        length=whole.length,
        vocab_size=vocab_size,
        fingerprint=fingerprint,
        content=fingerprint,
        bytes_per_token=size / whole.length if size else None,
        modified=whole.path.stat().st_mtime_ns,
    )


def _cached(key: str, dtype: str, make: Callable[[], Iterable[NDArray[np.integer]]]) -> Part:
    """A file of the values that `make` yields, written once, and only ever seen whole."""
    path = _cache_path(key, dtype)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            for abandoned in path.parent.glob(f".{path.name}.*{PARTIAL_SUFFIX}"):
                abandoned.unlink()
            if not path.exists():
                with atomic(path) as scratch, scratch.open("wb") as file:
                    for piece in make():
                        file.write(piece.astype(dtype, copy=False).data)
    return Part(path, dtype, 0, path.stat().st_size // np.dtype(dtype).itemsize)


def _cache_path(key: str, dtype: str) -> Path:
    return cache_folder() / "corpora" / f"{key}.{dtype[1:]}"


def _narrowest(vocab_size: int) -> str:
    if vocab_size <= 2**8:
        return "|u1"
    return "<u2" if vocab_size <= 2**16 else "<u4"


def _hash(parts: list[Part]) -> str:
    content = hashlib.sha256()
    for piece in _pieces(parts):
        content.update(piece.data)
    return content.hexdigest()


def _pieces(parts: list[Part]) -> Iterator[NDArray[np.integer]]:
    return (piece for part in parts for piece in part.pieces())
