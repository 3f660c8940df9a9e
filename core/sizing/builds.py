"""The real models that an answer can be rounded to: a study's own, or else those of shapes.py."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..analysis.forecast import Forecast
from ..arrays import Floats
from ..errors import InputError, option
from ..models.architecture import Architecture
from ..models.family import NEAR, build_json
from .hyperparameters import Hyperparameters
from .memory import memory_of
from .question import Question
from .shapes import DEFAULT_CONTEXT, DEFAULT_VOCAB_SIZE, NODE, Shape, shapes

_SIZE_ERROR = 0.02  # is as bad as an unusual depth
_BATCH_ERROR = 0.15  # that rounding may add


@dataclass(frozen=True)
class ShapedBuild:
    """A shape, and how long to train it. Only tuning trials give it a batch size, and so steps."""

    architecture: Shape
    tokens: float
    batch_size: int | None  # in sequences
    command = None

    @property
    def steps(self) -> int | None:
        step = (self.batch_size or 0) * self.architecture.block_size
        return round(self.tokens / step) if step else None

    def to_dict(self) -> dict[str, Any]:
        model = self.architecture
        return build_json(self, {"n_kv_head": model.n_kv_head, "hidden": model.hidden, "tied": model.tied})


def real_models(question: Question, forecast: Forecast) -> list[tuple[int, Shape | Architecture]]:
    """Each with its parameters as the law counts them. A study of the user's own model has none."""
    if not (family := forecast.family):
        return []
    if family.data:
        return [(family.params(model), model) for model in family.models()]
    tuning = forecast.fits and forecast.fits.hyperparameters
    context = question.context or (tuning and tuning.context) or DEFAULT_CONTEXT
    return [
        (model.params - model.embedding_params * (not family.embeddings), model)
        for model in shapes(question.vocab_size or DEFAULT_VOCAB_SIZE, context)
    ]


def in_parameters(question: Question, forecast: Forecast) -> Question:
    """The question, with any limit on serving memory as one on parameters."""
    if "max_memory" not in (inputs := question.inputs):
        return question
    largest = _largest_served(question, forecast, inputs["max_memory"])
    return replace(
        question, inputs=inputs | {"max_params": np.minimum(largest, inputs.get("max_params", np.inf))}
    )


def _largest_served(question: Question, forecast: Forecast, gigabytes: ArrayLike) -> Floats:
    """The size of the largest real model that can be served in this much memory."""
    if not (models := real_models(question, forecast)):
        raise InputError(
            f"The memory of this study's models is unknown. Limit their size with {option('max_params')}."
        )
    needs, sizes = np.array(sorted((memory_of(model).serving, N) for N, model in models)).T
    if np.min(gigabytes) < needs[0]:
        raise InputError(
            f"No model can be served in {np.min(gigabytes):g} GB: the smallest needs {needs[0]:.2g} GB. "
            f"Raise {option('max_memory')}."
        )
    largest = np.append(np.maximum.accumulate(sizes)[:-1], np.inf)
    found: Floats = largest[needs.searchsorted(np.asarray(gigabytes), side="right") - 1]
    return found


def nearest_shape(
    question: Question,
    forecast: Forecast,
    params: float,
    tokens_for: Callable[[float, float], float],
    settings: Hyperparameters | None,
) -> ShapedBuild | None:
    """The closest usual shape for which `tokens_for(params, flops_per_token)` is at least 1, and finite."""
    memory: Any = question.inputs.get("max_memory", math.inf)
    near = [
        (math.hypot(math.log(N / params) / _SIZE_ERROR, model.oddness), N, model)
        for N, model in real_models(question, forecast)
        if isinstance(model, Shape) and 1 / NEAR < N / params < NEAR and memory_of(model).serving <= memory
    ]
    for _, N, model in sorted(near, key=lambda entry: entry[0]):
        if 1 <= (tokens := tokens_for(N, float(forecast.flops(N)))) < math.inf:
            if not (batch := _batch(question, settings, model.block_size)):
                return ShapedBuild(model, tokens, None)
            step = batch * model.block_size
            return ShapedBuild(model, step * max(1, math.floor(tokens / step)), batch)
    return None


def _batch(question: Question, settings: Hyperparameters | None, context: int) -> int | None:
    """The best batch in sequences of this length, shared evenly by the GPUs where that changes it little."""
    if not settings or settings.batch_size is None:
        return None
    if not (unit := 1 if settings.batch_unit == "tokens" else settings.context or question.context):
        return None
    best, gpus = float(settings.batch_size) * unit / context, np.asarray(question.inputs.get("gpus", NODE))
    rounded = (grain * round(best / grain) for grain in (int(gpus), NODE))
    return next((x for x in rounded if abs(x / best - 1) < _BATCH_ERROR), max(1, round(best)))
