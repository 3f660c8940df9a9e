"""A corpus as one memory-mapped row of tokens: loading it, tokenising it, and its order of reading."""

import hashlib
import logging
import math
import mmap
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from ...core.errors import InputError, option
from ...core.files import PARTIAL_SUFFIX, atomic
from ..machine import cache_folder, digest
from . import BYTES, END_OF_DOCUMENT, STDLIB, TEXT_COLUMN
from .sources import Part, find_parts, total_length

log = logging.getLogger(__name__)

Indices = NDArray[np.int64]

GPT2 = "openai-community/gpt2"
KNOWN_VOCABULARIES = {"gpt2": 50257, GPT2: 50257}  # so that planning needs no download
_PIECE, _BATCH = 2**18, 32  # characters in a piece, and pieces encoded side by side
_LAST_WORD_END = re.compile(r".*\w(?= \w)", re.DOTALL)
_REPORT_SECONDS = 10
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_LARGEST_VOCABULARY = 2**24
_HELD_OUT_AT_MOST = 10  # one window in this many
_EPOCH_STRIDE = 1_000_003  # between the keys that shuffle one seed's epochs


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


def _from_text(parts: list[Part], coder: "Tokenizer | None", vocab_size: int) -> Corpus:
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


class Tokenizer:
    """By its name on the Hugging Face hub, or the path of a tokenizer.json or of its folder.

    It encodes text of any size in bounded memory.
    """

    def __init__(self, name: str) -> None:
        try:
            import tokenizers
        except ImportError:
            raise InputError(f"--tokenizer {name} needs an extra: pip install 'tokenizers>=0.22'") from None
        path = Path(name).expanduser()
        try:
            if path.exists():
                source = tokenizers.Tokenizer.from_file(
                    str(path / "tokenizer.json" if path.is_dir() else path)
                )
            else:
                source = tokenizers.Tokenizer.from_pretrained(GPT2 if name == "gpt2" else name)
            self._compiled = _ready(source)
        except Exception as error:  # the hub's client raises many kinds
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"Could not load the tokenizer {name} ({reason}). Give a name on the Hugging Face hub, "
                "or the path of a tokenizer.json."
            ) from None
        self.vocab_size: int = max(self._compiled.get_vocab().values()) + 1
        self.name, self.fingerprint = name, digest(source.to_str())

    def _boundary(self) -> list[int]:
        for token in _END_TOKENS:
            found = self._compiled.token_to_id(token)
            if found is not None:
                return [found]
        for text in (END_OF_DOCUMENT, "\n\n"):
            ids = self._compiled.encode(text, add_special_tokens=False).ids
            if ids:
                return list(ids)
        raise InputError(f"{self.name} has no token to end a document with. Add {_END_TOKENS[0]} to it.")

    def _encode_batch(self, texts: list[str]) -> Iterator[NDArray[Any]]:
        if major_version() == "0":
            encodings = self._compiled.encode_batch_fast(texts, add_special_tokens=False)
            return (np.array(encoding.ids, np.uint32) for encoding in encodings)
        encodings = self._compiled.encode_batch(texts, add_special_tokens=False)
        return (np.from_dlpack(encoding.ids_dlpack) for encoding in encodings)

    def encode(self, parts: list[Part]) -> Iterator[NDArray[Any]]:
        size = total_length(parts)
        log.info("Tokenising %.0f MB. The tokens are kept, so this happens once.", size / 1e6)
        boundary = np.array(self._boundary() if any(part.kind == "documents" for part in parts) else [])
        pieces = chain.from_iterable(map(_split_text, parts))
        characters = 0
        reported = time.monotonic()
        while batch := list(islice(pieces, _BATCH)):
            texts = [text for piece in batch for text in piece if text]
            encodings = self._encode_batch(texts)
            for piece in batch:
                for index, text in enumerate(piece):
                    if index:
                        yield boundary
                    if text:
                        yield next(encodings)
            characters += sum(map(len, texts))
            if time.monotonic() - reported > _REPORT_SECONDS:
                log.info("Tokenised about %.0f%%.", 100 * characters / size)
                reported = time.monotonic()


def major_version() -> str:
    import tokenizers

    return str(tokenizers.__version__).partition(".")[0]


def _ready(source: Any) -> Any:
    """What encodes, with no padding or truncation. transformers needs the library's version 0."""
    if major_version() == "0":
        source.no_padding()
        source.no_truncation()
        return source
    source.padding = source.truncation = None
    return source.compile()


def _split_text(part: Part) -> Iterator[list[str]]:
    """Pieces cut between documents, or else between words, where a tokenizer would cut anyway.

    A document ends between each two strings of a piece.
    """
    has_documents = part.kind == "documents"
    rest = ""
    with part.path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        while text := file.read(_PIECE):
            text = rest + text
            cut = text.rfind(END_OF_DOCUMENT) + 1 if has_documents else 0
            if not cut:
                match = _LAST_WORD_END.match(text, len(rest))
                cut = match.end() if match else len(text)
            yield text[:cut].split(END_OF_DOCUMENT) if has_documents else [text[:cut]]
            rest = text[cut:]
    if rest:
        yield [rest]


@dataclass(frozen=True)
class Split:
    """A corpus cut into windows of `block_size` + 1 tokens that share none.

    The held-out windows are evenly spaced through the validation set, or else through the corpus, and
    depend on no seed. With `unique_tokens`, a run keeps to the windows that it meets first, in a new order
    each epoch.
    """

    length: int
    block_size: int
    eval_windows: int
    unique_tokens: float | None = None
    validation_length: int = 0

    def __post_init__(self) -> None:
        if self.windows < _HELD_OUT_AT_MOST:
            raise InputError(
                f"The corpus has {self.length:,} tokens, and a context of {self.block_size} needs at least "
                f"{_HELD_OUT_AT_MOST * (self.block_size + 1):,}. Give more data or a smaller --block-size."
            )
        if 0 < self.validation_length <= self.block_size:
            raise InputError(
                f"The validation set has {self.validation_length:,} tokens, and needs "
                f"{self.block_size + 1:,} for one context. Give {option('validation')} more data, "
                f"or lower {option('block_size')}."
            )

    @property
    def windows(self) -> int:
        return self.length // (self.block_size + 1)

    @property
    def _validation_windows(self) -> int:
        return self.validation_length // (self.block_size + 1)

    @property
    def n_held_out(self) -> int:
        return min(self.eval_windows, self._validation_windows or self.windows // _HELD_OUT_AT_MOST)

    @property
    def n_train(self) -> int:
        return self.windows if self.validation_length else self.windows - self.n_held_out

    @property
    def n_unique(self) -> int:
        return max(1, int(min(self.n_train, (self.unique_tokens or math.inf) / self.block_size)))

    def epochs(self, tokens: int) -> float:
        return tokens / (self.n_unique * self.block_size)

    def held_out(self) -> Indices:
        windows = self._validation_windows or self.windows
        return (2 * np.arange(self.n_held_out) + 1) * windows // (2 * self.n_held_out)

    def training(self, start: int, stop: int, seed: int) -> Indices:
        """The windows at these places in a seed's order. Each comes once an epoch."""
        epoch, place = np.divmod(np.arange(start, stop), self.n_unique)
        if self.n_unique < self.n_train:
            place = np.where(epoch, _shuffle(place, self.n_unique, epoch * _EPOCH_STRIDE + seed), place)
            epoch = np.zeros_like(epoch)
        rank = _shuffle(place, self.n_train, epoch * _EPOCH_STRIDE + seed)
        if self.validation_length:
            return rank
        return rank + np.searchsorted(self._training_before, rank, side="right")

    @cached_property
    def _training_before(self) -> Indices:
        """The number of training windows before each held-out one."""
        return self.held_out() - np.arange(self.n_held_out)


def _shuffle(places: Indices, n: int, keys: Indices) -> Indices:
    """A random permutation of range(n) for each key, in no memory: a Feistel network on the
    smallest square above n, applied again to whatever lands outside."""
    side = np.uint64(math.isqrt(n) + 1)
    values = places.astype(np.uint64)
    salt = _mix(keys.astype(np.uint64) + np.uint64(1)) << np.uint64(24)
    outside = np.arange(len(values))
    while len(outside):
        left, right = np.divmod(values[outside], side)
        salts = salt[outside]
        for turn in range(4):
            left, right = right, (left + _mix(salts + right * np.uint64(4) + np.uint64(turn))) % side
        values[outside] = left * side + right
        outside = outside[values[outside] >= n]
    return values.astype(np.int64)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = (x ^ (x >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return (x ^ (x >> np.uint64(29))) * np.uint64(0xD1B54A32D192ED03) >> np.uint64(24)
