"""Text to tokens, through Hugging Face's `tokenizers`."""

import logging
import re
import time
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.errors import InputError
from ..machine import digest
from . import END_OF_DOCUMENT
from .sources import Part, total_length

log = logging.getLogger(__name__)

GPT2 = "openai-community/gpt2"
KNOWN_VOCABULARIES = {"gpt2": 50257, GPT2: 50257}  # so that planning needs no download
_PIECE, _BATCH = 2**18, 32  # characters in a piece, and pieces encoded side by side
_LAST_WORD_END = re.compile(r".*\w(?= \w)", re.DOTALL)
_REPORT_SECONDS = 10
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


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
