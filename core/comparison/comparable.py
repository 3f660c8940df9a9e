"""Whether two tables' losses measure the same thing."""

import re
from dataclasses import dataclass
from itertools import combinations

from pandas.api.types import is_numeric_dtype

from ..analysis.result import Analysis
from ..errors import option
from ..raw.headers import HELD_OUT, TRAINING, says, words
from ..tables.table import RunTable

_NAMING = "(?: (?:name|id|model|type|path|file|dir|or))*$"
_BARE_HELD_OUT = rf"^(?:table )?{HELD_OUT}(?: name)?$"
# What a loss may depend on, and how the heading of a column that says so ends.
_HEADINGS = {
    "tokenizers": rf"(?:tokeni[sz](?:er|ation)|^tok){_NAMING}",
    "vocabularies": r"vocab(?:ulary)?(?: size)?$",
    "held-out data": rf"{HELD_OUT} ?(?:set|data|dataset|corpus|split)s?{_NAMING}|{_BARE_HELD_OUT}",
    # Only for a training loss: people compare corpora on one held-out text.
    "training data": rf"(?:data|data ?set|corpus){_NAMING}",
    "digits": "^digits$",
}
_PER_TOKEN = ("tokenizers", "vocabularies")
_COUNTED = ("vocabularies", "digits")  # the others have names
_PADDING = 1.02  # vocabularies within this factor are one, padded for speed
_TRAINING = rf"{TRAINING}|trn|tr"
_SPLIT = rf"split$|^loss (?:type|kind)$|{_BARE_HELD_OUT}"  # a column that says which loss a row has
# The words in a loss's name that do not say which text it is of.
_PLAIN_WORDS = re.compile(
    rf"{HELD_OUT}|{_TRAINING}|loss(?:es)?|ppl|perplexity|bpb|bpc|nll|ce|xent|cross|entropy|nats|bits|per|"
    r"tokens?|bytes?|lm|log|ln|final|last|best|min|mean|avg|smooth(?:ed)?|ema|total|epoch|step|metrics?|"
    r"summary|table|\d+|."
)


@dataclass(frozen=True, kw_only=True)
class LossSource:
    """What a table says of its loss. An empty value is unknown."""

    unit: str
    recounted: bool
    is_training: bool
    column: str  # the loss's
    settings: dict[str, list[str]]  # by the keys of `_HEADINGS`: what each such column holds
    has_bytes: bool  # whether it could give a loss per byte
    data: str  # the name of a study's corpus
    corpus_hashes: dict[str, str]  # by tokenizer
    validation: str  # the hash of a study's validation data, or failing that its absolute path

    @classmethod
    def of(cls, table: RunTable) -> "LossSource":
        study, data = table.source.get("study") or {}, _values(table, "data")
        column = str(table.source.get("columns", {}).get("loss") or "")
        settings = {what: _settings(table, x, named=what not in _COUNTED) for what, x in _HEADINGS.items()}
        is_training = _is_training_loss(table, column)
        if study or not is_training:  # a study's data is known by its content
            settings["training data"] = []
        if study:
            settings["held-out data"] = []
        # The hash of the text is that of its bytes; folders of 0.2.0 have only their tokenizer's.
        hashes = {}
        if "fingerprint" in study and data == study.get("data"):
            hashes[str(study.get("tokenizer"))] = study["fingerprint"]
        if _values(table, "corpus"):
            hashes["bytes"] = _values(table, "corpus")
        return cls(
            unit=table.loss_unit,
            recounted=bool(table.source.get("recounted")),
            is_training=is_training,
            column=column,
            settings=settings,
            has_bytes=any(says(str(name), "bpb|bits per byte") for name in table.frame),
            data=data,
            corpus_hashes=hashes,
            validation=study.get("held_out") or study.get("paths", {}).get(str(study.get("validation")), ""),
        )


def obstacle(analyses: dict[str, Analysis], same_loss: bool) -> tuple[str, str] | None:
    """Why equal losses would not be equally good models, or equal FLOPs not equal work.

    It gives the later of the first two candidates that differ so, and the reason.
    """
    sources = {name: LossSource.of(analysis.table) for name, analysis in analyses.items()}
    for (a, one), (b, other) in combinations(sources.items(), 2):
        if one.unit != other.unit:
            return b, f"{a} is in {one.unit} and {b} in {other.unit}. Choose one unit with {option('loss')}."
        if one.recounted != other.recounted:
            return b, f"Of {a} and {b}, one counts the FLOPs of embeddings and the other does not."
        difference = None if same_loss else _difference(a, one, b, other)
        if difference:
            return b, difference
    return None


def _difference(a: str, one: LossSource, b: str, other: LossSource) -> str | None:
    vouch = f"If the losses are in fact of the same text, pass {option('same_loss', True)}."
    if one.is_training != other.is_training:
        training, rest = (a, b) if one.is_training else (b, a)
        return (
            f"{training} gives a training loss, and {rest} does not. Choose one kind with {option('loss')}, "
            f"or pass {option('same_loss', True)} if they are the same."
        )
    if not _same_text(one, other):
        if one.validation and other.validation:
            return f"{a} and {b} differ in validation data. {vouch}"
        if one.data == other.data:
            return f"{a} and {b} both name {one.data}, but the contents are not the same. {vouch}"
        return (
            f"{a} and {b} differ in data ({one.data} and {other.data}). {vouch} "
            f"Studies that share one {option('validation')} need no such word."
        )
    for what in _HEADINGS:
        mine, theirs = one.settings[what], other.settings[what]
        if _agree(what, mine, theirs) or (what in _PER_TOKEN and "byte" in one.unit):
            continue
        remedy = vouch
        if what in _PER_TOKEN:
            remedy = "Give each a loss in bits per byte"
            if one.has_bytes and other.has_bytes:
                remedy = f"Compare them with {option('loss', 'bits_per_byte')}"
            remedy += f", or pass {option('same_loss', True)} if the losses are already per byte."
        return f"{a} and {b} differ in {what} ({', '.join(mine)} and {', '.join(theirs)}). {remedy}"
    my_text, their_text = _text_named(one.column), _text_named(other.column)
    if my_text - their_text and their_text - my_text:
        return f"{a} and {b} name different losses ({one.column} and {other.column}). {vouch}"
    return None


def _text_named(column: str) -> set[str]:
    return {word for word in words(column).split() if not _PLAIN_WORDS.fullmatch(word)}


def _agree(what: str, mine: list[str], theirs: list[str]) -> bool:
    """Whether the table that says less says nothing that the other does not."""
    fewer, more = sorted((mine, theirs), key=len)
    return all(any(_is_same(what, x, y) for y in more) for x in fewer)


def _is_same(what: str, one: str, other: str) -> bool:
    if what == "vocabularies" and one.isdecimal() and other.isdecimal():
        return max(int(one), int(other)) <= _PADDING * min(int(one), int(other))
    # One path may be the end of the other, as gpt2 is of openai/GPT-2.
    paths = (re.sub(r"[^\w/,]|_", "", name).casefold().strip("/").split("/")[::-1] for name in (one, other))
    return all(x == y for x, y in zip(*paths, strict=False))


def _same_text(one: LossSource, other: LossSource) -> bool:
    """By content where both tables tell it, else by name. True unless they are known to differ."""
    if one.validation and one.validation == other.validation:
        return True
    shared = sorted(one.corpus_hashes.keys() & other.corpus_hashes.keys(), key=lambda name: name != "bytes")
    if shared:
        return one.corpus_hashes[shared[0]] == other.corpus_hashes[shared[0]]
    return not (one.data and other.data) or one.data == other.data


def names_its_data(table: RunTable) -> bool:
    return bool(_values(table, "data"))


def _is_training_loss(table: RunTable, column: str) -> bool:
    if any(notice.code == "training-loss" for notice in table.notices):
        return True
    # The loss's own name decides. Beside a held-out loss, a `split` is that of the training data.
    for name in column, *_settings(table, _SPLIT, named=True):
        if says(name, f"{HELD_OUT}|{_TRAINING}"):
            return not says(name, HELD_OUT)
    return False


def _settings(table: RunTable, heading: str, named: bool) -> list[str]:
    """The values of each column with such a heading. Where names are wanted, numbers mean something else."""
    frame = table.frame
    columns = [name for name in map(str, frame) if says(name, heading)]
    found = (_values(table, name) for name in columns if not (named and is_numeric_dtype(frame[name])))
    return list(dict.fromkeys(filter(None, found)))


def _values(table: RunTable, column: str) -> str:
    frame = table.frame
    values = set(frame[column].dropna().unique()) - {""} if column in frame else ()
    return ", ".join(sorted(f"{x:.15g}" if isinstance(x, float) else str(x) for x in values))
