"""Whether two tables' losses measure the same thing."""

from dataclasses import dataclass
from itertools import combinations

from ..analysis.result import Analysis
from ..errors import option
from ..raw.headers import HELD_OUT, TRAINING, says
from ..tables.table import RunTable

# What a loss may depend on, and the heading of a column that says so. A table's own `data` is not among
# them: people compare corpora on one held-out text.
_HEADINGS = {
    "tokenizers": r"^(?:\w+ )?tokeni[sz]er(?: name| type| path| name or path)?$",
    "vocabularies": r"^(?:\w+ )?vocab(?:ulary)?(?: size)?$",
    "held-out data": rf"^(?:table )?{HELD_OUT} (?:set|data|dataset|corpus)$",
    "digits": "^digits$",
}
_PER_TOKEN = ("tokenizers", "vocabularies")


@dataclass(frozen=True, kw_only=True)
class LossSource:
    """What a table says of its loss. An empty value is unknown."""

    unit: str
    recounted: bool
    is_training: bool
    settings: dict[str, str]  # by the keys of `_HEADINGS`
    data: str  # the name of a study's corpus
    corpus_hashes: dict[str, str]  # by tokenizer
    validation: str  # the hash of a study's validation data, or failing that its absolute path

    @classmethod
    def of(cls, table: RunTable) -> "LossSource":
        study, data = table.source.get("study") or {}, _values(table, "data")
        settings = {}
        for what, heading in _HEADINGS.items():
            column = next((name for name in map(str, table.frame) if says(name, heading)), None)
            settings[what] = _values(table, column) if column else ""
        # The hash of the text is that of its bytes; folders of 0.2.0 have only their tokenizer's.
        hashes = {}
        if "fingerprint" in study and data == study.get("data"):
            hashes[str(study.get("tokenizer"))] = study["fingerprint"]
        if _values(table, "corpus"):
            hashes["bytes"] = _values(table, "corpus")
        return cls(
            unit=table.loss_unit,
            recounted=bool(table.source.get("recounted")),
            is_training=_is_training_loss(table),
            settings=settings,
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
        if not (mine and theirs) or mine == theirs or (what in _PER_TOKEN and "byte" in one.unit):
            continue
        remedy = vouch
        if what in _PER_TOKEN:
            remedy = (
                f"Compare them with {option('loss', 'bits_per_byte')}, or pass {option('same_loss', True)} "
                "if the losses are already per byte."
            )
        return f"{a} and {b} differ in {what} ({mine} and {theirs}). {remedy}"
    return None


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


def _is_training_loss(table: RunTable) -> bool:
    name = str(table.source.get("columns", {}).get("loss") or "")
    is_named = says(name, TRAINING) and not says(name, HELD_OUT)
    return is_named or any(notice.code == "training-loss" for notice in table.notices)


def _values(table: RunTable, column: str) -> str:
    frame = table.frame
    values = set(frame[column].dropna().unique()) - {""} if column in frame else ()
    return ", ".join(sorted(f"{x:.15g}" if isinstance(x, float) else str(x) for x in values))
