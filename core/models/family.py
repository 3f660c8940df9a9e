"""From a number of parameters to a model that can be built, and the command that trains it."""

import math
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError
from ..study_format import BEFORE_RECIPES, DEFAULT_EVAL_ITERS, DEFAULT_SCHEDULE, is_study
from .architecture import Architecture, Size, addition_gpt
from .flops import FlopCount
from .recipe import CLASSIC, LADDERS, SCALED, USUAL_OPTIMIZER, USUAL_SCHEDULE, scaled_batch, scaled_rate

if TYPE_CHECKING:
    from ..tables.table import RunTable

# A model further than this factor from the answer is not that answer.
NEAR = 1.6
# A study's FLOP count is fitted to its family up to this multiple of its largest model.
COUNTED_UP_TO = 300
_SHAPE = ("d_model", "n_layer", "n_head")
# The columns that make a family, with their types: of every study, and of some.
_SHARED = {"vocab_size": int, "block_size": int, "batch_size": int, "data": str, "tokenizer": str}
_VARIANT = {"digits": int, "experts": int, "top_k": int, "capacity": float}
# Settings that decide a run and that its row does not give, with their defaults.
_UNTABULATED: dict[str, Any] = dict.fromkeys(
    ("vocab_size", "warmup", "eval_interval", "text_column", "validation")
)
_UNTABULATED["eval_iters"] = DEFAULT_EVAL_ITERS


@dataclass(frozen=True, kw_only=True)
class Family:
    """The models that an answer is rounded to. The defaults suit a published law; a study has its own."""

    vocab_size: int = 32_000
    block_size: int = 2048
    batch_size: int = 256
    data: str | None = None  # set for a study, whose models `isoflop train` can train
    tokenizer: str = "bytes"
    variant: dict[str, Any] = field(default_factory=dict)  # addition's digits, and the experts' routing
    settings: dict[str, Any] = field(default_factory=dict)  # the study's other options for `isoflop train`
    rates: dict[Size, float] = field(default_factory=dict)  # the study's sizes, with their learning rates
    corpus_tokens: float | None = None
    embeddings: bool = True  # whether the law's parameters and FLOPs count them
    recipe: str = CLASSIC
    optimizer: str = USUAL_OPTIMIZER[CLASSIC]
    by_rule: frozenset[str] = frozenset()  # which of batch_size and lr the recipe chooses for each run

    def models(self) -> list[Architecture]:
        return [self.model(size) for size in (*self.rates, *LADDERS[self.recipe])]

    @property
    def addition(self) -> bool:
        return "digits" in self.variant

    def model(self, size: Size) -> Architecture:
        fields = dict(self.variant)
        fields |= addition_gpt(fields.pop("digits")) if self.addition else {}
        return Architecture(size, self.vocab_size, self.block_size, **fields)

    def params(self, model: Architecture) -> int:
        """A model's parameters, as the law counts them."""
        return model.params - (0 if self.embeddings else model.embedding_params)

    def flops_per_token(self, model: Architecture) -> int:
        return model.flops_per_token - 6 * (model.params - self.params(model))

    def flop_count(self) -> FlopCount:
        own, ladder = self.models()[: len(self.rates)], self.models()[len(self.rates) :]
        largest = max(map(self.params, own))
        models = own + [model for model in ladder if largest < self.params(model) <= COUNTED_UP_TO * largest]
        return FlopCount.through(list(map(self.params, models)), list(map(self.flops_per_token, models)))

    def batch(self, model: Architecture, tokens: float) -> int:
        if "batch_size" not in self.by_rule:
            return self.batch_size
        flops = tokens * model.flops_per_token
        return scaled_batch(self.block_size, tokens, flops, model.size.d_model, self.addition)

    def rate(self, size: Size, batch_size: int, steps: int) -> float | None:
        """The recipe's rate, or the study's for this size, or its trend in width, carried on."""
        if "lr" in self.by_rule:
            length = None if self.settings.get("schedule") == "wsd" else steps
            return scaled_rate(
                size.d_model, batch_size * self.block_size, length, self.optimizer, self.addition
            )
        if size in self.rates or not self.rates:
            return self.rates.get(size)
        widths, rates = np.log([(known.d_model, rate) for known, rate in self.rates.items()]).T
        slope = np.clip(np.polyfit(widths, rates, 1)[0], -1, 0) if np.ptp(widths) else 0.0
        return float(f"{math.exp(rates.mean() + slope * (math.log(size.d_model) - widths.mean())):.2g}")


def family_of(table: "RunTable") -> Family | None:
    """The models to round a fit's answer to. None for a study of models that we cannot build."""
    frame, settings = table.frame, table.source.get("study") or {}
    if not is_study([*frame, "budget"]):  # counting without embeddings drops a study's budgets
        return Family(embeddings=table.source.get("count") != "non-embedding")
    needed = [*_SHAPE, *_SHARED, "lr"]
    if not len(frame) or not set(needed) <= set(frame) or frame[needed].isna().any(axis=None):
        return None
    rows = frame.sort_values("flops").to_dict("records")
    last = rows[-1]
    stated = {key: settings[key] for key, usual in _UNTABULATED.items() if settings.get(key, usual) != usual}
    earlier = BEFORE_RECIPES | {"schedule": DEFAULT_SCHEDULE}
    recipe, optimizer, schedule = (last[x] if isinstance(last.get(x), str) else earlier[x] for x in earlier)
    if recipe not in LADDERS:
        return None
    named = {"recipe": recipe, "optimizer": optimizer, "schedule": schedule}
    usual = {"recipe": SCALED, "optimizer": USUAL_OPTIMIZER[recipe], "schedule": USUAL_SCHEDULE[recipe]}
    stated |= {name: value for name, value in named.items() if value != usual[name]}
    stated |= {"cooldown": last.get("cooldown")} if schedule == "wsd" else {}
    # The branches of a trunk share a batch. Without its settings, a study shows a rule by what varies.
    free = [] if recipe == CLASSIC else ["lr"] if schedule == "wsd" else ["lr", "batch_size"]
    by_rule = [x for x in free if (x not in settings if settings else frame[x].nunique() > 1)]
    paths = settings.get("paths", {})  # so that the command works from any directory
    last = last | {name: paths.get(last[name], last[name]) for name in ("data", "tokenizer")}
    if "validation" in stated:
        stated["validation"] = paths.get(str(stated["validation"]), stated["validation"])
    try:
        if seed := min(int(row.get("seed", 0)) for row in rows):
            stated["seed"] = seed
        # A capped run's epochs are of its cap, and the reader gives an uncapped one its own tokens as a cap.
        corpora = [
            row["tokens"] / row["epochs"]
            for row in rows
            if (row.get("epochs") or 0) > 0 and row.get("unique_tokens", row["tokens"]) == row["tokens"]
        ]
        family = Family(
            **{name: kind(last[name]) for name, kind in _SHARED.items()},
            variant={name: kind(last[name]) for name, kind in _VARIANT.items() if (last.get(name) or 0) > 0},
            settings=stated,
            rates={Size(*(int(row[name]) for name in _SHAPE)): float(row["lr"]) for row in rows},
            corpus_tokens=max(corpora, default=None),
            recipe=recipe,
            optimizer=optimizer,
            by_rule=frozenset(by_rule),
        )
    except (InputError, ValueError, TypeError, KeyError):
        return None
    for counted in family, replace(family, embeddings=False):
        if set(frame["params"]) <= set(map(counted.params, counted.models())):
            return counted if min(family.rates.values()) > 0 else None
    return None


@dataclass(frozen=True)
class Build:
    """A real model, and how long to train it."""

    architecture: Architecture
    batch_size: int
    steps: int
    family: Family = field(repr=False)
    unique_tokens: int | None = None  # where it is to repeat a part of the study's corpus

    @property
    def tokens(self) -> int:
        return self.steps * self.batch_size * self.family.block_size

    @property
    def command(self) -> str | None:
        family, size = self.family, self.architecture.size
        if family.data is None:
            return None
        flags: dict[str, Any] = {"data": family.data, **vars(size), **family.variant}
        if family.tokenizer != "bytes":
            flags["tokenizer"] = family.tokenizer
        if "digits" not in family.variant:
            if family.tokenizer == "bytes" and family.vocab_size != 256:  # token files do not state theirs
                flags["vocab_size"] = family.vocab_size
            flags |= {"unique_tokens": self.unique_tokens, "block_size": family.block_size}
        rate = family.rate(size, self.batch_size, self.steps)
        flags |= {"batch_size": self.batch_size, "max_steps": self.steps, "lr": rate}
        pairs = ((name.replace("_", "-"), value) for name, value in (flags | family.settings).items())
        words = (word for name, value in pairs if value is not None for word in (f"--{name}", str(value)))
        return shlex.join(["isoflop", "train", *words])

    def to_dict(self) -> dict[str, Any]:
        return build_json(self, self.family.variant)


def build_json(build: Any, design: Mapping[str, Any]) -> dict[str, Any]:
    """A real model and its run, of a study's family or a usual shape. `design` is what only its kind has."""
    model = build.architecture
    return {
        **vars(model.size),
        "vocab_size": model.vocab_size,
        "block_size": model.block_size,
        "batch_size": build.batch_size,
        **design,
        "params": model.params,
        "embedding_params": model.embedding_params,
        "total_params": model.total_params,
        "steps": build.steps,
        "tokens": round(build.tokens),
        "command": build.command,
    }


def nearest_build(
    family: Family,
    flops: FlopCount,
    params: float,
    tokens_for: Callable[[float, float], float],
    unique_tokens: float | None,
) -> Build | None:
    """The closest model for which `tokens_for(params, flops_per_token)` is at least a step, and finite."""
    repeats = unique_tokens and unique_tokens < (family.corpus_tokens or math.inf)
    cap = round(unique_tokens) if unique_tokens and repeats else None
    for model in sorted(family.models(), key=lambda model: abs(math.log(family.params(model) / params))):
        if not 1 / NEAR < (size := family.params(model)) / params < NEAR:
            break
        per_token = family.flops_per_token(model) if family.data else float(flops(size))
        if not 1 <= (tokens := tokens_for(size, per_token)) < math.inf:
            continue
        batch_size = family.batch(model, tokens)
        if (steps := tokens / (batch_size * family.block_size)) >= 1:
            return Build(model, batch_size, round(steps), family, cap)
    return None
