"""The one way from a question and a forecast to an answer, with its costs, intervals and reach."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..analysis.forecast import Forecast
from ..arrays import Floats
from ..errors import InputError, option
from ..fits.results import band
from ..fits.task_fit import Score
from ..laws.ladder import LadderLaw
from ..laws.roots import find_root
from ..models.family import Build, nearest_build
from .builds import ShapedBuild, in_parameters, nearest_shape
from .closed_forms import require_reachable
from .hyperparameters import Hyperparameters, by_recipe, by_trials
from .numbers import numbers_for, sizer_for
from .question import BUDGETS, LIMITS, Question

RESAMPLED_AT_ONCE = 250_000  # answers held while their quantiles are taken
STAND_IN = 3.0  # e-folds by which a real model's tokens may differ from the answer's


def solve(question: Question, forecast: Forecast, *, checked: bool = True) -> "Answer":
    """Unless `checked`, a query that no real model answers gets numbers that are infinite or below 1."""
    law, inputs, name = forecast.law, question.inputs, forecast.name
    given = question.kind == "params" or (question.kind in BUDGETS and inputs.keys() & {"params", "tokens"})
    if forecast.family and forecast.family.data and (question.vocab_size or question.context):
        raise InputError(
            f"The losses in {name} are for the study's own vocabulary and context. "
            f"Leave out {option('vocab_size')} and {option('context')}."
        )
    if not law.has_best_size and not given:
        raise InputError(
            f"In {name}, the split between parameters and tokens cannot be identified, so it gives no best "
            f"size. For a model's loss, give {option('params')} and {option('tokens')}. For a best size, "
            "add runs with 4× and ¼ the tokens per parameter."
        )
    if checked and question.kind == "loss":
        floor = law.floor(*(inputs.get(limit, np.inf) for limit in law.inputs[2:]))
        require_reachable(
            inputs["loss"], floor, name + " with so few unique tokens" * ("unique_tokens" in inputs)
        )
    numbers: dict[str, Any] = numbers_for(question, forecast, {})
    if checked and question.limited:
        _require_met(question, numbers, name)
    if checked and not all(np.isfinite(numbers[x]).all() for x in ("params", "tokens", "train_flops")):
        raise InputError(
            f"The answer under {name} is too large for any computer. "
            f"Ask for less: its floor is a loss of {law.values['E']:.6g}."
        )
    if checked and min(np.min(numbers[x], initial=1) for x in ("params", "tokens")) < 1:
        raise InputError(
            f"Under {name} the answer is less than one parameter or one token. "
            f"Compute is in FLOPs, like 1e22, and a loss is in {forecast.loss_unit}."
        )
    return Answer(forecast=forecast, question=question, **numbers)


def _require_met(question: Question, numbers: dict[str, Floats], law: str) -> None:
    limits = " and ".join(option(name) for name in LIMITS if name in question.inputs)
    if question.kind not in BUDGETS and not np.isfinite(numbers["params"]).all():
        raise InputError(
            f"Under {law}, no model reaches that loss with this {limits}. Allow more, or ask for less."
        )
    if question.serves and np.min(numbers["tokens"], initial=1) < 1:
        raise InputError(f"With this {limits}, serving alone spends the budget. Choose a smaller size.")


@dataclass(frozen=True, kw_only=True, eq=False)
class Answer:
    """Numbers have the broadcast shape of the question; those that do not apply are None."""

    forecast: Forecast = field(repr=False)
    question: Question = field(repr=False)
    params: Floats
    tokens: Floats
    tokens_per_param: Floats
    loss: Floats
    train_flops: Floats
    inference_flops: Floats
    epochs: Floats | None = None
    train_gpu_hours: Floats | None = None
    inference_gpu_hours: Floats | None = None
    train_days: Floats | None = None
    train_dollars: Floats | None = None
    inference_dollars: Floats | None = None
    # When serving: the compute-optimal model of the same loss, and the share of its lifetime cost saved.
    baseline_params: Floats | None = None
    baseline_tokens: Floats | None = None
    saving: Floats | None = None
    # For a given or limited model: the cheapest one of the same loss, the share of the cost spent beyond
    # that, and the loss that the same cost could have bought.
    cheapest_params: Floats | None = None
    cheapest_tokens: Floats | None = None
    waste: Floats | None = None
    best_loss: Floats | None = None
    # Under limits: the model that has that loss.
    best_params: Floats | None = None
    best_tokens: Floats | None = None
    other_experts: tuple["Answer", ...] = field(
        default=(), repr=False
    )  # the answers with other numbers of them

    @property
    def numbers(self) -> dict[str, Floats]:
        return {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray | np.floating)}  # type: ignore[misc]

    @cached_property
    def size_range(self) -> tuple[Floats, ...]:
        """The sizes that come within 1% of the best loss on the same budget; empty for a ladder."""
        if not self.forecast.law.has_best_size:
            return ()
        numbers = numbers_for(self.question, self.forecast, {}, with_size_range=True)
        return numbers["smallest_params"], numbers["largest_params"]

    @cached_property
    @np.errstate(all="ignore")
    def intervals(self) -> dict[str, tuple[Floats, Floats]]:
        """The central 95% of each number over the plausible laws; empty for a published law.

        The forecast's `loss` is that of a real run of this very model. An end is infinite where that
        many of the laws cannot reach the target.
        """
        forecast, shape, size = self.forecast, np.shape(self.params), np.size(self.params)
        ends: dict[str, Floats] = {}
        step = max(1, RESAMPLED_AT_ONCE // (forecast.resamples or 1))
        for start in range(0, size if forecast.samples else 0, step):
            rows = slice(start, start + step)
            part, (N, D) = (
                self.question.rows(start, start + step),
                (np.ravel(x)[rows, None] for x in (self.params, self.tokens)),
            )
            found = numbers_for(part, forecast, forecast.laws_around(N, D))
            limits: list[Any] = [part.inputs.get(name, np.inf) for name in forecast.law.inputs[2:]]
            if (losses := forecast.real_losses(N, D, *limits)) is not None:
                found["loss"] = losses
            for name, values in found.items():
                ends.setdefault(name, np.empty((2, size)))[:, rows] = band(values)
        # An answer that was held to the supported ratios may lie outside the true best model's interval.
        own = self.numbers
        return {
            name: (np.minimum(low.reshape(shape), own[name]), np.maximum(high.reshape(shape), own[name]))
            for name, (low, high) in ends.items()
        }

    @property
    def held_back(self) -> Any:
        """Whether the law's own optimum is too far from the runs' tokens per parameter to be the answer."""
        limits = () if self.question.kind == "params" else self.forecast.supported_ratios or ()
        return np.isclose(np.expand_dims(self.tokens_per_param, -1), limits, rtol=1e-9, atol=0).any(axis=-1)

    @property
    def reach(self) -> dict[str, Floats]:
        """Each quantity over the nearest end of the law's data: 1 inside it, 40 for 40× beyond, 0.1 below."""
        return self.forecast.reach(self.numbers)

    @cached_property
    def hyperparameters(self) -> Hyperparameters | None:
        """By the laws of the fit's tuning trials, or a study's recipe. None where there is neither."""
        family, fits = self.forecast.family, self.forecast.fits
        if family and family.data:
            return by_recipe(self.build) if isinstance(self.build, Build) else None
        tuning = fits.hyperparameters if fits else None
        return by_trials(tuning, self.params, self.tokens) if tuning and tuning.laws else None

    @property
    def experts(self) -> int | None:
        return self.forecast.experts

    @property
    def total_params(self) -> Floats | None:
        """With every expert."""
        fits = self.forecast.fits
        return (
            self.params * fits.experts.total_ratio(self.experts)
            if fits and fits.experts and self.experts
            else None
        )

    @cached_property
    def scores(self) -> dict[str, Score]:
        """For each of the table's benchmarks that is above chance. A single answer's have intervals."""
        forecast, N, D = self.forecast, self.params, self.tokens
        inputs = draws = None
        if forecast.fit and self.epochs is None:
            inputs = [forecast.law.x(N, D)] if isinstance(forecast.law, LadderLaw) else [N, D]
            draws = forecast.real_losses(N, D) if forecast.samples and not np.ndim(N) else None
        tasks = forecast.fits.tasks if forecast.fits else ()
        return {task.name: task.predict(self.loss, inputs, draws) for task in tasks if task.by_loss}

    @cached_property
    def build(self) -> Build | ShapedBuild | None:
        """The nearest real architecture to a single answer, where one is near."""
        forecast = self.forecast
        if np.ndim(self.params) or not forecast.family:
            return None
        if not forecast.family.data:
            return nearest_shape(
                self.question, forecast, float(self.params), self._tokens_for, self.hyperparameters
            )
        unique = None if self.epochs is None else float(self.tokens / self.epochs)
        return nearest_build(forecast.family, forecast.flops, float(self.params), self._tokens_for, unique)

    def _tokens_for(self, N: float, per_token: float) -> float:
        """The tokens with which another size spends the same, or reaches the same loss, within the limits."""
        question = self.question
        given = {name: np.array([x], dtype=np.float64) for name, x in question.inputs.items()}
        if self._most_params < N:
            return np.inf
        sizer = sizer_for(question, self.forecast, given, {})
        most = float(given.get("tokens", given.get("max_tokens", [np.inf]))[0])
        if question.kind in BUDGETS:
            return min(most, float((question.budget(given) / per_token - sizer.served / 3)[0]))
        if "tokens" in given:
            return most
        least = self.tokens * np.exp(-STAND_IN)

        def margin(log_multiple: Floats) -> Floats:
            return self.loss - sizer.loss(np.array([N]), least * np.exp(log_multiple))

        [found] = find_root(margin, margin(np.zeros(1)), STAND_IN)
        tokens = float(least * np.exp(found))
        return tokens if found < 2 * STAND_IN and tokens <= most else np.inf

    @cached_property
    def _most_params(self) -> Any:
        return in_parameters(self.question, self.forecast).inputs.get("max_params", np.inf)
