"""The real models that an answer is rounded to: a study's own, or else today's usual shapes."""

import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ..arrays import Floats
from ..errors import flag
from ..findings import rounded
from ..study_format import is_study
from . import DEFAULT_EVAL_ITERS
from .architecture import Architecture, Size, memory_of
from .flops import FlopCount
from .recipe import Recipe, recipe_of_row, scaled_batch

if TYPE_CHECKING:
    from ..tables.table import RunTable

NEAR = 1.6  # a model further than this factor from the answer is not that answer
NODE = 8  # GPUs
COUNTED_UP_TO = 300  # a study's FLOP count is fitted to its family up to this multiple of its largest model

_WIDTHS = (128, 256, 384, 512, 768, 1024, 1536, 2048, 2560, 3072, *range(4096, 20481, 1024))
_MLP_RATIOS = (8 / 3, 2.85, 3, 3.25, 3.5, 3.75, 4)
_UNTIED_FROM = 2048  # a width
_SPREAD = 2.5  # no model is further than this factor from the usual size for its width
# Equally noticeable, in logarithms: missing the size, an unusual depth, and an unusual MLP.
_SIZE_ERROR, _DEPTH_ERROR, _MLP_ERROR = 0.02, 0.15, 0.3

_SHAPE = ("d_model", "n_layer", "n_head")
_OF_EVERY_STUDY = {"vocab_size": int, "block_size": int, "batch_size": int, "data": str, "tokenizer": str}
# Settings that decide a run and that its row does not give, with their defaults.
_UNTABULATED = {
    **dict.fromkeys(("vocab_size", "warmup", "eval_interval", "text_column", "validation")),
    "eval_iters": DEFAULT_EVAL_ITERS,
}

TokensFor = Callable[[float, float], float]  # from a model's parameters and FLOPs per token
BatchFor = Callable[[int], int | None]  # sequences in a step, from their length


@dataclass(frozen=True)
class Build:
    """A real model, and how long to train it."""

    architecture: Architecture
    tokens: float
    batch_size: int | None  # in sequences; only a study or tuning trials give one
    family: "Family" = field(repr=False)
    unique_tokens: int | None = None  # where it is to repeat a part of the study's corpus

    @property
    def steps(self) -> int | None:
        if not self.batch_size:
            return None
        return round(self.tokens / (self.batch_size * self.architecture.block_size))

    @property
    def command(self) -> str | None:
        """What trains it, if it is of a study's family."""
        if not isinstance(self.family, StudyFamily):
            return None
        return command_line("train", self.family.train_options(self))

    def to_dict(self) -> dict[str, Any]:
        model = self.architecture
        return {
            **vars(model.size),
            "vocab_size": model.vocab_size,
            "block_size": model.block_size,
            "batch_size": self.batch_size,
            **self.family.variant(model),
            "params": model.params,
            "embedding_params": model.embedding_params,
            "total_params": model.total_params,
            "steps": self.steps,
            "tokens": round(self.tokens),
            "command": self.command,
        }


def command_line(command: str, options: Mapping[str, Any]) -> str:
    words = ["isoflop", command]
    for name, value in options.items():
        if value is not None:
            words += [flag(name), str(value)]
    return shlex.join(words)


@dataclass(frozen=True, kw_only=True)
class Family:
    """Transformers as large ones are built today, for laws that do not come with models of their own."""

    vocab_size: int = 32_000
    block_size: int = 2048
    embeddings: bool = True  # whether the law's parameters and FLOPs count them
    corpus_tokens: float | None = None

    @property
    def models(self) -> Sequence[Architecture]:
        return [model for d in _WIDTHS for model in _usual_shapes(d, self.vocab_size, self.block_size)]

    def _models_around(self, params: float) -> Sequence[Architecture]:
        """All that may be near this size. Building every width's takes longer than an answer."""
        models: list[Architecture] = []
        for d in _WIDTHS:
            tables = self.vocab_size * d * (1 if d < _UNTIED_FROM else 2) if self.embeddings else 0
            usual_params = 12 * d**2 * _usual_depth(d) + tables
            if 1 / (NEAR * _SPREAD) < usual_params / params < NEAR * _SPREAD:
                models += _usual_shapes(d, self.vocab_size, self.block_size)
        return models

    def params(self, model: Architecture) -> int:
        """A model's parameters, as the law counts them."""
        return model.params if self.embeddings else model.params - model.embedding_params

    @property
    def serving_needs(self) -> tuple[Floats, Floats]:
        """The GB that each model is served in, rising, and its parameters."""
        return _usual_serving_needs(self)

    def _serving_needs(self) -> tuple[Floats, Floats]:
        needs, sizes = np.array(sorted((memory_of(x).serving, self.params(x)) for x in self.models)).T
        return needs, sizes

    def variant(self, model: Architecture) -> dict[str, Any]:
        """What describes a model beside its size."""
        return {"n_kv_head": model.n_kv_head, "hidden": model.hidden, "tied": model.tied}

    def near(self, params: float) -> list[Architecture]:
        """The models that could stand for this size, the best first."""
        close = [x for x in self._models_around(params) if 1 / NEAR < self.params(x) / params < NEAR]
        return sorted(close, key=lambda model: self._distance(model, params))

    def _distance(self, model: Architecture, params: float) -> float:
        width = model.size.d_model
        depth = math.log(model.size.n_layer / _usual_depth(width)) / _DEPTH_ERROR
        mlp = math.log(model.hidden / (3.5 * width)) / _MLP_ERROR
        return math.hypot(math.log(self.params(model) / params) / _SIZE_ERROR, depth, mlp)

    def nearest(
        self,
        params: float,
        count: FlopCount,
        tokens_for: TokensFor,
        *,
        batch_for: BatchFor | None = None,
        max_memory: float = math.inf,
    ) -> Build | None:
        """The closest model for which `tokens_for` is at least 1, and finite."""
        for model in self.near(params):
            if memory_of(model).serving > max_memory:
                continue
            size = self.params(model)
            tokens = tokens_for(size, float(count(size)))
            if not 1 <= tokens < math.inf:
                continue
            batch_size = batch_for(model.block_size) if batch_for else None
            if batch_size:
                step = batch_size * model.block_size
                tokens = step * max(1, math.floor(tokens / step))
            return Build(model, tokens, batch_size, self)
        return None


def _usual_depth(d_model: int) -> float:
    """32 layers at a width of 4,096, and about 60 at 8,192."""
    return float(32 * (d_model / 4096) ** (0.9 if d_model > 4096 else 0.6))


@lru_cache(maxsize=8 * len(_WIDTHS))
def _usual_shapes(d: int, vocab_size: int, context: int) -> tuple[Architecture, ...]:
    """Of one width, with eight key-value heads. Both divide by eight, so that a layer splits over a node."""
    head_dim = next(x for x in (128, 64, 48, 32, 16) if d % (NODE * x) == 0 and (x < 128 or d > 1024))
    grain = min(256, d // 4)
    mlp_widths = sorted({grain * math.ceil(ratio * d / grain) for ratio in _MLP_RATIOS})
    usual = _usual_depth(d)
    step = 4 if usual > 16 else 2
    shapes = []
    for layers in range(step * math.ceil(0.6 * usual / step), round(1.5 * usual) + 1, step):
        size = Size(d, layers, d // head_dim)
        shapes += [
            Architecture(size, vocab_size, context, kv_heads=NODE, mlp_width=x, tied=d < _UNTIED_FROM)
            for x in mlp_widths
        ]
    return tuple(shapes)


# Each question makes a family of its own, and going through thousands of shapes takes longer than sizing.
_usual_serving_needs = lru_cache(maxsize=8)(Family._serving_needs)


@dataclass(frozen=True, kw_only=True)
class StudyFamily(Family):
    """The models of a study's recipe, which `isoflop train` can train."""

    recipe: Recipe
    batch_size: int
    data: str
    tokenizer: str
    settings: dict[str, Any]  # the study's other options for `isoflop train`
    rates: dict[Size, float]  # the study's sizes, with their learning rates
    by_rule: frozenset[str]  # which of batch_size and lr the recipe chooses for each run

    @cached_property
    def models(self) -> Sequence[Architecture]:
        """The study's own, and then the recipe's ladder."""
        sizes = *self.rates, *self.recipe.ladder
        return [self.recipe.architecture(size, self.vocab_size, self.block_size) for size in sizes]

    def _models_around(self, params: float) -> Sequence[Architecture]:
        return self.models

    @cached_property
    def serving_needs(self) -> tuple[Floats, Floats]:
        return self._serving_needs()

    def variant(self, model: Architecture) -> dict[str, Any]:
        settings = vars(self.recipe.task) | vars(self.recipe.model)
        return {name: value for name, value in settings.items() if value is not None}

    def flops_per_token(self, model: Architecture) -> int:
        return model.flops_per_token - 6 * (model.params - self.params(model))

    def flop_count(self) -> FlopCount:
        own, ladder = self.models[: len(self.rates)], self.models[len(self.rates) :]
        largest = max(map(self.params, own))
        models = [*own, *(x for x in ladder if largest < self.params(x) <= COUNTED_UP_TO * largest)]
        return FlopCount.through(list(map(self.params, models)), list(map(self.flops_per_token, models)))

    def batch(self, model: Architecture, tokens: float) -> int:
        if "batch_size" not in self.by_rule:
            return self.batch_size
        flops = tokens * model.flops_per_token
        return scaled_batch(self.block_size, tokens, flops, model.size.d_model, self.recipe.addition)

    def rate(self, build: Build) -> float:
        """The recipe's rate, or the study's for this size, or its trend in width, carried on."""
        assert build.batch_size and build.steps
        size = build.architecture.size
        if "lr" in self.by_rule:
            return self.recipe.rate(size, build.batch_size * self.block_size, build.steps)
        if size in self.rates:
            return self.rates[size]
        widths, rates = np.log([(known.d_model, rate) for known, rate in self.rates.items()]).T
        slope = np.clip(np.polyfit(widths, rates, 1)[0], -1, 0) if np.ptp(widths) else 0.0
        return rounded(math.exp(rates.mean() + slope * (math.log(size.d_model) - widths.mean())), 2)

    def _distance(self, model: Architecture, params: float) -> float:
        return abs(math.log(self.params(model) / params))

    def nearest_run(self, params: float, tokens_for: TokensFor, unique_tokens: float | None) -> Build | None:
        """The closest model for which `tokens_for` is at least a step, and finite."""
        cap = None
        if unique_tokens and unique_tokens < (self.corpus_tokens or math.inf):
            cap = round(unique_tokens)
        for model in self.near(params):
            tokens = tokens_for(self.params(model), self.flops_per_token(model))
            if not 1 <= tokens < math.inf:
                continue
            batch_size = self.batch(model, tokens)
            step = batch_size * self.block_size
            if tokens >= step:
                return Build(model, round(tokens / step) * step, batch_size, self, cap)
        return None

    def train_options(self, build: Build) -> dict[str, Any]:
        model = build.architecture
        options: dict[str, Any] = {"data": self.data, **vars(model.size), **self.variant(model)}
        if self.tokenizer != "bytes":
            options["tokenizer"] = self.tokenizer
        if not self.recipe.addition:
            if self.tokenizer == "bytes" and self.vocab_size != 256:  # token files do not state theirs
                options["vocab_size"] = self.vocab_size
            options |= {"unique_tokens": build.unique_tokens, "block_size": self.block_size}
        options |= {"batch_size": build.batch_size, "max_steps": build.steps, "lr": self.rate(build)}
        return options | self.settings


def family_of(table: "RunTable") -> Family | None:
    """The models to round a fit's answer to. None for a study of models that we cannot build."""
    frame = table.frame
    if not is_study([*frame, "budget"]):  # counting without embeddings drops a study's budgets
        return Family(embeddings=table.source.get("count") != "non-embedding")
    needed = [*_SHAPE, *_OF_EVERY_STUDY, "lr"]
    if not len(frame) or not set(needed) <= set(frame) or frame[needed].isna().any(axis=None):
        return None
    try:
        family = _study_family(frame.sort_values("flops").to_dict("records"), table.source.get("study") or {})
    except (ValueError, TypeError, KeyError):  # as in a table that was edited, or a recipe that we lack
        return None
    if min(family.rates.values()) <= 0:
        return None
    for counted in family, replace(family, embeddings=False):
        if set(frame["params"]) <= set(map(counted.params, counted.models)):
            return counted
    return None


def _study_family(rows: list[dict[Any, Any]], settings: dict[str, Any]) -> StudyFamily:
    """From its rows, the largest run last, and the settings in its folder if that is at hand."""
    last, paths = rows[-1], settings.get("paths", {})
    recipe = recipe_of_row(last)
    stated = {key: settings[key] for key, usual in _UNTABULATED.items() if settings.get(key, usual) != usual}
    stated |= recipe.unusual_settings()
    seed = min(int(row.get("seed", 0)) for row in rows)
    if seed:
        stated["seed"] = seed
    # With absolute paths, a command works from any directory.
    last = last | {name: paths.get(last[name], last[name]) for name in ("data", "tokenizer")}
    if "validation" in stated:
        stated["validation"] = paths.get(str(stated["validation"]), stated["validation"])

    if settings:
        by_rule = {name for name in recipe.chooses if name not in settings}
    else:
        by_rule = {name for name in recipe.chooses if len({row[name] for row in rows}) > 1}
    # A capped run's epochs are of its cap, and the reader gives an uncapped one its own tokens as a cap.
    corpora = [
        row["tokens"] / row["epochs"]
        for row in rows
        if (row.get("epochs") or 0) > 0 and row.get("unique_tokens", row["tokens"]) == row["tokens"]
    ]
    return StudyFamily(
        **{name: kind(last[name]) for name, kind in _OF_EVERY_STUDY.items()},
        recipe=recipe,
        settings=stated,
        rates={Size(*(int(row[name]) for name in _SHAPE)): float(row["lr"]) for row in rows},
        corpus_tokens=max(corpora, default=None),
        by_rule=frozenset(by_rule),
    )
