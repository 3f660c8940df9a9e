"""What designing a study must know of its data."""

from dataclasses import dataclass
from typing import Any

from ..data.corpus import Corpus
from ..data.files import load_corpus, text_bytes
from ..data.names import BYTES, STDLIB, TEXT_COLUMN
from ..data.tokenizer import KNOWN_VOCABULARIES, Tokenizer, major_version
from .training import Training

_BYTES_PER_TOKEN = 4.0  # of English under a subword tokenizer


@dataclass(frozen=True)
class DataSummary:
    vocab_size: int
    length: int | None = None  # tokens; None without a corpus
    fingerprint: str = ""
    validation_length: int = 0
    content: str = ""  # a hash of the text, whatever the tokenizer
    validation: str = ""  # the fingerprint of its validation data, if that is apart
    tokenizers: str = ""  # the major version of that library, where the fingerprint depends on it


def reading(settings: Training) -> dict[str, Any]:
    return {"text_column": settings.text_column or TEXT_COLUMN, "validation": settings.validation}


def open_data(settings: Training) -> tuple[Corpus | None, DataSummary]:
    if symbols := settings.rules.task.symbols:
        return None, DataSummary(len(symbols), fingerprint=str(settings.data))
    corpus = load_corpus(
        settings.data or STDLIB, settings.tokenizer, settings.vocab_size, **reading(settings)
    )
    is_tokenised = settings.tokenizer != BYTES and corpus.bytes_per_token is not None
    fingerprint, library = settings.corpus_known_as or (
        corpus.fingerprint,
        major_version() if is_tokenised else "",
    )
    return corpus, DataSummary(
        vocab_size=corpus.vocab_size,
        length=corpus.length,
        fingerprint=fingerprint,
        validation_length=corpus.validation_length,
        content=corpus.content,
        validation=corpus.validation.content if corpus.validation else "",
        tokenizers=library,
    )


def estimate_data(study: Training) -> tuple[DataSummary, list[str]]:
    """What can be told without tokenising, or with no data at all, and notes on what cannot."""
    if study.rules.task.symbols:
        return open_data(study)[1], []
    vocab_size = study.vocab_size or KNOWN_VOCABULARIES.get(study.tokenizer)
    if not vocab_size and study.tokenizer != BYTES:
        vocab_size = Tokenizer(study.tokenizer).vocab_size
    sizes = text_bytes(study.data, **reading(study)) if study.data else None
    if study.data and sizes is None:  # token files
        corpus = load_corpus(study.data, vocab_size=vocab_size, **reading(study))
        return DataSummary(corpus.vocab_size, corpus.length, validation_length=corpus.validation_length), []
    vocab_size = vocab_size or 256
    if sizes is None:
        return DataSummary(vocab_size), [
            "This study needs --data to run. Without it, the epochs are unknown."
        ]
    if study.tokenizer == BYTES:
        return DataSummary(vocab_size, sizes[0], validation_length=sizes[1]), []
    note = f"Epochs are an estimate, at {_BYTES_PER_TOKEN:g} bytes a token: planning does not tokenise."
    length, validation_length = (int(size / _BYTES_PER_TOKEN) for size in sizes)
    return DataSummary(vocab_size, length, validation_length=validation_length), [note]
