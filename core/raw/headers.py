"""What the name of a column, a logged series or a setting says about it: the quantity, and the unit."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Literal, NamedTuple

Count = Literal["all", "non-embedding"]
NATS = "nats per token"
SCORE = "acc|accuracy"
PERCENTAGES = f"{SCORE}|accnorm|score|exact ?match|em|f1"  # the columns in which 62.1% is a number
STEP = (
    "^(?:(?:train |trainer |training )?(?:global )?(?:step|iter|iteration)(?: num| number)?|checkpoint|ckpt)$"
)
HELD_OUT = r"(?:val|valid|validation|eval|evaluation|test|dev|held ?out|hold ?out)(?:loss|ppl|bpb)?"
TRAINING = r"train(?:ing)?(?:loss|ppl|bpb)?"
SEED = "seed|^(?:replicate|replica|rep|repeat)$"
# A column of run names, in order of preference.
RUN_NAMES = (
    "run",
    r"(?:\w+ )?run ?(?:id|uuid|hash|key|number|no)",
    r"(?:\w+ )?run ?name",
    "(?:display )?name",
    "(?:exp|experiment|trial|job|hyper) (?:name|id)|trial|job",
    "id",
)
DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4}|\d\d?:\d\d")
LENGTH = "^(?!.*(?:warm|per|time|eval|log|save|acc|sec)).*\\b(?:steps?|iters?|iterations?|epochs?|samples)"
CONTEXT = r"seq(?:uence)? ?(?:len|length|size)|n?(?:context|ctx)(?:len|length|size)?(?! parallel)|block ?size"
CORPUS = (
    r"^(?:(?:config|n|num|total|train|training) )*(?:(?:data ?set|corpus) (?:size|tokens)|"
    r"available tokens|tokens in (?:the )?(?:data ?set|corpus))(?: (?:in|tokens|[kmbt]|[mb]illions?))*$"
)
# The parts of a step's batch.
BATCH = "[gm]?bs|bsz|(?:micro|mini)?batch(?:size)?"
PER_DEVICE = r"micro\w*|mini\w*|mbs|local|device|gpu|rank|replica|core|chip"
ACCUMULATION = (
    r"(?:grad(?:ient)?)?accum(?:ulate|ulation)?(?:steps)?|grad(?:ient)? ?acc|acc steps|gas|^ga(?: steps)?$|"
    r"update freq|micro ?batches"
)
DEVICES = (
    r"^(?!(?:config |args )?(?:gpu|device)$)"  # which one, and not how many
    r"(?:(?:config|args|trainer|train|total|n|num|number of) ?)*(?:world size|n?gpus?|devices?|nprocs?|"
    r"processes|replicas|chips|dp|data parallel)(?: (?:count|size|degree|per node))?$"
)

_LOG_BASES = {"log10": 10.0, "log2": 2.0, "ln": math.e}
PF_DAY = 8.64e19
_PREFIXES = {"kilo": 3, "mega": 6, "giga": 9, "tera": 12, "peta": 15, "exa": 18, "zetta": 21, "yotta": 24}
# Powers of ten. "m" is never milli here: 125m is how model sizes are typed.
POWERS = {
    **dict.fromkeys(("k", "thousand", "thousands"), 3),
    **dict.fromkeys(("m", "mm", "mn", "mil", "mio", "million", "millions"), 6),
    **dict.fromkeys(("b", "g", "bn", "bil", "mrd", "billion", "billions"), 9),
    **dict.fromkeys(("t", "tn", "trillion", "trillions"), 12),
    **_PREFIXES,
}
# GFLOP, petaFLOPs, PF and the like.
FLOP_POWERS = {
    start + end: power
    for prefix, power in _PREFIXES.items()
    for start in (prefix, prefix[0])
    for end in ("flop", "flops")
} | {"gf": 9, "tf": 12, "pf": 15, "ef": 18, "zf": 21}
PF_DAYS = r"(?:pf|p(?:eta)?\W?flops?)(?:\W*s)?[\W_]*days?"
_TOKEN_POWERS = {x + end: POWERS[x] for x in "kmbgt" for end in ("tok", "toks", "token", "tokens")}
MULTIPLES = {word: float(10**power) for word, power in (POWERS | FLOP_POWERS | _TOKEN_POWERS).items()}
MULTIPLES["pfdays"] = PF_DAY

_LEADS = "(?:n|num|total|train|training|model|val|valid|validation|eval|test|final)?"
_NAMES = {
    "loss": rf"{_LEADS}(?:loss|losses|ppl|perplexity|bpb)|bpc|nll|ce|xent|(?:cross ?)entropy|bits per \w+",
    "params": rf"{_LEADS}param(?:eter)?s?(?:count)?|model ?size|(?:n|num|total) weights",
    "tokens": rf"{_LEADS}[kmbgt]?tok(?:en)?s?(?:count|seen)?|(?:data|dataset|train|training) ?size",
    "flops": rf"{_LEADS}flops?|flos|compute|pfdays|budget|" + "|".join(FLOP_POWERS),
}
# Symbols and vague words: believed only where the values bear them out.
_SYMBOLS = {"n": "params", "d": "tokens", "c": "flops", "l": "loss"}
_VAGUE = {"size": "params", "model": "params", "t": "tokens", "data": "tokens"}
_QUALIFIERS = (
    "total|train|training|active|no|non|(?:non)?emb(?:ed|edding|eddings)?|val|test|eval|final|in|x|"
    r"log|log10|log2|ln|1e\d+"
)
_NEVER = "std stdev stddev stderr sem sd se err error var variance ci ratio id idx label norm rate weight"
_RATES = "per sec second seconds s ps time hour hours cost batch step multiplier factor increase frac percent"
_NOT = {
    "loss": f"{_NEVER} scale scaler aux z delta diff type fn coef coeff pred predicted residual balancing",
    "params": f"{_NEVER} {_RATES} grad",
    "tokens": f"{_NEVER} {_RATES} val valid validation eval test warmup vocab seq context inference",
    "flops": f"{_NEVER} {_RATES} peak util utilization utilisation promised mfu inference usd gpu gpus",
}
_EMBEDDING = "emb(?:d|ed|eds|edding|eddings|s)?"
_WITHOUT = "no|non|not|without|wo|w o|excl|ex|excluding|minus"
_WITH = "w|with|incl|including|plus"
_POWER_OF_TEN = r"(?<![\d.])(?:1e\+?|10\^|10\*\*)(\d{1,2})\b"

_NUMBER = re.compile(r"[+-]?[\d.,]*\d[\d.,eE+\- ]*[A-Za-z]?")

_MEANINGS = {
    "steps": r"(?:(?:max|num|n|total|train|training) )+(?:steps|iters|iterations)|steps",
    "tokens_per_step": r"(?:tokens|toks) per (?:step|iter|iteration|update)",
}
# Sections of a file in which `steps` is the run's length, and not that of an evaluation or a warm-up.
_RUN_SECTIONS = r"(?:(?:args|config|cfg|hparams|train|trainer|training|run|model)\.)*"
# A name that is a count and nothing more, as `max_tokens` and `rope_parameters.theta` are not.
_COUNT_WORDS = re.compile(
    r"(?:(?:n|num|number|of|total|model|train|training|trained|trainable|active|activated|seen|input|count|"
    r"size|non|no|(?:non)?emb(?:ed|eddings?)?|in|[kmb]|[mb]illions?|param(?:eter)?s?|tokens?|flops|flos|"
    r"compute|budget|unique|(?:n|num|total)(?:params|tokens))\b ?)+"
)
_LONGEST_NAME = 200  # characters


@dataclass(frozen=True)
class Header:
    role: str | None  # params, embedding_params, tokens, unique_tokens, flops, budget or loss
    certainty: str = "named"  # or "symbol" (N, D, C, L), or "vague" (size, t)
    scale: float = 1.0
    log_base: float | None = None
    perplexity: bool = False
    loss_unit: str = NATS
    count: Count | None = None  # which parameters it counts, where its name says


class LossStanding(NamedTuple):
    """Of a log's several losses, the greatest by this is the run's result."""

    held_out: bool
    current: bool  # not the best or worst so far, nor plotted against something else
    validation: bool  # rather than a test set
    steady: bool  # Lightning logs both: an epoch's held-out loss is the whole set's, its training loss is old


class Hints(NamedTuple):
    """What the user has said of a log's contents. Names are in lower case."""

    named: Collection[str] = ()  # the columns in any count, loss or formula
    losses: Collection[str] = ()
    labels: Collection[str] = ()  # those that name a run or give its size
    filters: Collection[str] = ()  # those that a condition names
    pattern: str | None = None

    def wants(self, name: str) -> bool:
        return name.casefold() in self.named or name.casefold() in self.filters


@lru_cache(maxsize=16_384)
def read_header(name: str) -> Header:
    parts = words(name).split()
    role, certainty = _role(name, parts)
    embeddings = _embeddings(name)
    return Header(
        role=role,
        certainty=certainty,
        scale=_scale(parts),
        log_base=next((base for word, base in _LOG_BASES.items() if word in parts), None),
        perplexity=says(name, r"\w*ppl|\w*perplexity") and "log" not in parts,
        loss_unit=_loss_unit(name),
        count=None if embeddings == "alone" else embeddings,
    )


@lru_cache(maxsize=16_384)
def words(name: str) -> str:
    """A name as lower-case words: "trainLoss", "Train/Loss" and "train_loss" are all "train loss"."""
    name = re.sub(r"(?<=\w)\(s\)", "s", name)
    name = re.sub(r"10(?=[¹²³⁴⁵⁶⁷⁸⁹])", "10^", name)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).lower()
    name = re.sub(_POWER_OF_TEN, r" 1e\1", re.sub(PF_DAYS, " pfdays ", name).replace("_", " "))
    name = re.sub(r"\b(bits?) ?/ ?", "bits per ", name)
    return " ".join(re.findall(r"[^\W_]+", name))


def says(name: str, pattern: str) -> bool:
    """Whether whole words of `name` match `pattern`."""
    return _whole_words(pattern).search(words(name)) is not None


@cache
def _whole_words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{pattern})\b")


def step_column(names: Iterable[str]) -> str | None:
    """The first of these names that means the step."""
    return next((name for name in names if says(name, STEP)), None)


@lru_cache(maxsize=16_384)
def loss_standing(name: str) -> LossStanding:
    held_out = says(name, HELD_OUT)
    return LossStanding(
        held_out=held_out,
        current=not says(name, "best|lowest|min|minimum|max|maximum|initial|previous|vs"),
        validation=not says(name, r"test\w*"),
        steady=not says(name, "step$" if held_out else "epoch$"),
    )


def loss_merit(name: str) -> tuple[LossStanding, bool, bool]:
    """Of two that stand alike, a loss in nats wins over its own perplexity or bits."""
    header = read_header(name)
    return loss_standing(name), header.loss_unit == NATS, not header.perplexity


def is_run_name(name: str) -> bool:
    return re.fullmatch("|".join(RUN_NAMES), words(name)) is not None


def is_speed(name: str) -> bool:
    """Whether it is a bare unit such as `tflops`, which trainers use for FLOPs a second."""
    return says(name, "[mgtp]flops|(?:giga|tera|peta) ?flops") and not says(name, "total|cumulative|compute")


def is_unit(text: str) -> bool:
    """Whether a cell holds a unit, or a dash for none, rather than a value."""
    plain = r"pfdays|flops?|nats?|bits?|per|tokens?|bytes?|bpb|ppl|param(eter)?s|count|in|x|log10|ln"
    scaled = re.search(r"[x×(\[^]", text) is not None  # a bare 1e6 is a value
    return all(
        word in POWERS or word in FLOP_POWERS or re.fullmatch(plain, word) or (scaled and word[:2] == "1e")
        for word in words(text).split()
    )


def header_score(row: Sequence[str], named: Collection[str]) -> int:
    """How many different quantities a row of cells names. Each column that the user `named` is one."""
    names = [
        " ".join(cell.split()) for cell in row if len(cell) < _LONGEST_NAME and not _NUMBER.fullmatch(cell)
    ]
    roles = {name.casefold() if name.casefold() in named else read_header(name).role for name in names}
    return len(roles - {None})


def is_data(row: Sequence[str]) -> bool:
    return sum(_NUMBER.fullmatch(cell.strip()) is not None for cell in row) >= 2


@lru_cache(maxsize=16_384)
def meaning(name: str) -> str | None:
    own = words(re.sub(f"^{_RUN_SECTIONS}", "", name))
    return next((found for found, pattern in _MEANINGS.items() if re.fullmatch(pattern, own)), None)


@lru_cache(maxsize=16_384)
def count_role(name: str) -> str | None:
    """Which count a setting is, if its name says that and no more."""
    header, own = read_header(name), re.split(r"[./]", name)[-1]
    plain = header.certainty == "named" and _COUNT_WORDS.fullmatch(words(own))
    return header.role if plain and header.role != "loss" else None


def _role(name: str, parts: list[str]) -> tuple[str | None, str]:
    # W&B's charts export the band around each curve as two more columns.
    if name.lower().endswith(("__min", "__max")):
        return None, "named"
    roles = [role for role, pattern in _NAMES.items() if says(name, pattern)]
    if roles == ["tokens", "flops"] and not says(name, r"\w*flops?|compute"):
        roles = ["tokens"]  # a token budget
    if not roles:
        return _role_of_symbol(name, parts)
    role = roles[0]
    if set(parts) & set(_NOT[role].split()) or (role != "loss" and len(roles) > 1):
        return None, "named"  # a rate, a spread, or one quantity over another: Tokens/Params
    if role != "loss" and re.search(r"/ ?(?:[ndc]|gpu|device|iter|it|sample|layer|epoch)\b", name.lower()):
        return None, "named"
    if role == "params" and _embeddings(name) == "alone":
        return "embedding_params", "named"
    if role == "tokens" and says(name, "unique"):
        return "unique_tokens", "named"
    if role == "flops" and says(name, "budget|target|nominal"):
        return "budget", "named"
    return role, "named"


def _role_of_symbol(name: str, parts: list[str]) -> tuple[str | None, str]:
    """N, D (B), log10(C), N_nonemb; but not n_layer, n_embed or n_test."""
    core = [part for part in parts if part not in POWERS and not re.fullmatch(_QUALIFIERS, part)]
    word = " ".join(core) or "".join(parts[:1])
    if _embeddings(name) == "alone" or (word == "n" and says(name, "train|training|val|test|eval")):
        return None, "named"
    return (_SYMBOLS[word], "symbol") if word in _SYMBOLS else (_VAGUE.get(word), "vague")


def _loss_unit(name: str) -> str:
    if says(name, r"\w*bpb"):
        return "bits per byte"
    if says(name, "bpc"):
        return "bits per character"
    if bits := re.search(r"\bbits per (\w+)", words(name)):
        return bits[0]
    return "bits per token" if says(name, "bits") else NATS


def _embeddings(name: str) -> Count | Literal["alone"] | None:
    """Whether a count of parameters is with the embeddings, without them, or of them alone."""
    if says(name, f"non?{_EMBEDDING}"):
        return "non-embedding"
    if not says(name, _EMBEDDING):
        return None
    if says(name, _WITHOUT):
        return "non-embedding"
    return "all" if says(name, _WITH) else "alone"


def _scale(parts: list[str]) -> float:
    parts = parts[1:] if parts[:1] == ["t"] else parts  # t alone is the symbol for tokens
    scales = {float(part) if re.fullmatch(r"1e\d{1,2}", part) else MULTIPLES.get(part, 1.0) for part in parts}
    return math.prod(scales, start=1.0)  # of a set, since "PFLOPs (1e15)" says one thing twice
