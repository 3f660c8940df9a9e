"""The best model under a law of any form. Where the law is a surface, split.py's closed forms give it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

import numpy as np

from ..arrays import Floats, Interval
from ..errors import InputError, option
from ..models.flops import FlopCount
from ..solver.forms import SPAN, Law, LawForm, find_root, find_root_near
from . import split
from .closed_forms import map_blocks
from .question import BUDGETS, Basis, Question

NEAR_BEST = 0.01  # of the loss: the sizes that come this near the best are reported
_LOOSE = 1 + 1e-9

Model = tuple[Floats, Floats]  # parameters and tokens


@dataclass(frozen=True)
class Sizer:
    """A block of queries. Each may have its own law, whose constants are then arrays."""

    law: LawForm
    flops: FlopCount
    served: Floats  # in tokens that cost a third of a training token
    limits: tuple[Floats, ...]  # the law's inputs after N and D
    closed_forms: ModuleType = split  # or dense, which is split compiled
    ratios: Interval | None = None  # the tokens per parameter that an answer may have
    # A limited answer starts from the unlimited one, and is then compared with it.
    _last: dict[str, tuple[Floats, Model]] = field(default_factory=dict, init=False)

    def unserved(self) -> "Sizer":
        return replace(self, served=np.zeros_like(self.served))

    def loss(self, N: Floats, D: Floats) -> Floats:
        return self.law.loss(N, D, *self.limits)

    def cost(self, N: Floats, D: Floats) -> Floats:
        return self.flops(N) * (D + self.served / 3)

    def tokens_left(self, N: Floats, budget: Floats) -> Floats:
        """What a size can be trained on, once its serving is paid for."""
        return np.maximum(budget / self.flops(N) - self.served / 3, 0.0)

    def best(self, budget: Floats) -> Model:
        """The lowest loss for a lifetime budget."""
        return self._unless_repeated(self._best, budget)

    def cheapest(self, loss: Floats) -> Model:
        """The lowest lifetime cost for a loss; infinite where the law's floor is in the way."""
        return self._unless_repeated(self._cheapest, loss)

    def _unless_repeated(self, solve: Callable[[Floats], Model], target: Floats) -> Model:
        """The last answer stands for a target that is the same to rounding."""
        last = self._last.get(solve.__name__)
        if not (last and target.shape == last[0].shape and (abs(target / last[0] - 1) <= 1e-14).all()):
            last = self._last[solve.__name__] = target, solve(target)
        return last[1]

    def _best(self, budget: Floats) -> Model:
        if not isinstance(self.law, Law) and not self.served.any():
            size = self.law.best_size(budget, self.flops)
            if size is not None:
                return size, budget / self.flops(size)
        N, D = self._on_surface(self.law.as_surface(), False, budget)
        N, D = self._refined(N, D, lambda D: self.flops.size(budget / (D + self.served / 3)))
        return self._within_ratios(N, D, lambda N, D: np.log(self.cost(N, D) / budget))

    def _cheapest(self, loss: Floats) -> Model:
        surface, reachable = self.law.as_surface(), loss > self.law.floor(*self.limits)
        N, D = self._on_surface(surface, True, np.where(reachable, surface.terms_for(loss), 1.0))
        N, D = self._refined(N, D, lambda D: self.law.params_needed(loss, D, *self.limits), reachable)
        N, D = self._within_ratios(N, D, lambda N, D: np.log(loss / self.loss(N, D)))
        return np.where(reachable, N, np.inf), np.where(reachable, D, np.inf)

    def optimal_loss(self, N: Floats) -> Floats:
        """The loss of a compute-optimal N on fresh data."""
        return self.law.loss(N, self.law.tokens_suiting(N, self.flops), *(np.inf for _ in self.limits))

    def sizes_under(self, ceiling: Floats, N: Floats, budget: Floats) -> tuple[Floats, Floats]:
        """The smallest and largest size around N that the budget trains to a loss under `ceiling`."""
        best = self.loss(N, self.tokens_left(N, budget))

        def end(side: int) -> Floats:
            def height(distance: Floats) -> Floats:
                size = N * np.exp(side * distance)
                rise = (self.loss(size, self.tokens_left(size, budget)) - best) / (ceiling - best)
                # A valley is nearly a parabola, so this is nearly a line.
                straightened: Floats = np.sqrt(abs(np.where(np.isnan(rise), np.inf, rise))) - 1
                return straightened

            known = np.isfinite(best)
            found: Floats = N * np.exp(side * find_root(height, np.where(known, -1.0, 0.0), 0.7))
            return found

        return end(-1), end(1)

    def _on_surface(self, law: Law, by_loss: bool, target: Floats) -> tuple[Floats, Floats]:
        """`target` is a budget, or what the surface's two terms must come to."""

        def under_power_law(scale: Any, slope: Any) -> tuple[Floats, Floats]:
            """A cost of scale·N^slope a token is 6M for M = N^slope."""
            goal, floor = target if by_loss else target * (6 / scale), np.zeros_like(target)
            M, D = self.closed_forms.solve(
                by_loss, goal, self.served, floor, law.A, law.B, law.alpha / slope, law.beta
            )
            return M ** (1 / slope), D

        N, D = under_power_law(*self.flops.leading)
        if self.flops.is_power:
            return N, D

        # The answer is also the answer under the power law that touches the count at that very size.
        def moved(log_n: Floats) -> tuple[Floats, Floats]:
            N = np.exp(log_n)
            slope = self.flops.slope(N)
            N, D = under_power_law(self.flops(N) / N**slope, slope)
            return np.clip(np.log(N), -SPAN, 4 * SPAN) - log_n, D

        log_n = np.clip(np.log(N), -SPAN, 4 * SPAN)
        error, D = moved(log_n)
        stride = error
        for _ in range(30):  # secant steps
            if not (abs(error) > 1e-12).any():
                break
            log_n, before = log_n + stride, error
            error, D = moved(log_n)
            stride = np.where(abs(before - error) > 1e-13, stride * error / (before - error), error)
        return np.exp(log_n + error), D

    def _within_ratios(
        self, N: Floats, D: Floats, past_target: Callable[[Floats, Floats], Floats]
    ) -> tuple[Floats, Floats]:
        """Serving may call for any number of tokens, so it lifts the upper limit."""
        if not self.ratios:
            return N, D
        low, high = self.ratios
        own = D / N
        moving = (own < low) | ((own > high) & (self.served == 0))
        if not moving.any():
            return N, D
        ratio = own.clip(low, high)
        size = find_root_near(lambda N: past_target(N, ratio * N), N * np.sqrt(own / ratio), moving)
        return np.where(moving, size, N), np.where(moving, ratio * size, D)

    def _refined(
        self, N: Floats, D: Floats, params_at: Callable[[Floats], Floats], wanted: Any = True
    ) -> tuple[Floats, Floats]:
        """Move the surface's answers that are not the law's to where a parameter and a token gain as much."""
        exact = self.law.is_surface_at(N, D, *self.limits)
        if exact is True:
            return N, D
        moving = wanted & ~np.broadcast_to(exact, N.shape)
        if not moving.any():
            return N, D

        def excess(D: Floats) -> Floats:
            """Below zero while more tokens pay; NaN where no size gets there on so few."""
            N = params_at(D)
            # The cost of 1% more size, over that of 1% more tokens.
            cost_ratio = self.flops.slope(N) * (1 + self.served / (3 * D))
            return self.law.log_gain_ratio(N, D, *self.limits) - np.log(cost_ratio)

        tokens = find_root_near(excess, np.nan_to_num(D, nan=1.0).clip(1e-3, 1e40), moving, close=1e-9)
        return np.where(moving, params_at(tokens), N), np.where(moving, tokens, D)


def numbers_for(
    question: Question, basis: Basis, samples: Mapping[str, Any], *, with_size_range: bool = False
) -> dict[str, Floats]:
    """The numbers of a `Sizing`, with `samples` in place of the law's constants."""
    question = with_memory_as_size(question, basis)
    constants = basis.law.values | dict(samples)
    count = len(question.inputs)

    def answer(closed_forms: ModuleType, *block: Floats) -> dict[str, Floats]:
        given = dict(zip(question.inputs, block[:count], strict=True))
        sizer = sizer_for(
            question, basis, given, dict(zip(constants, block[count:], strict=True)), closed_forms
        )
        if not samples:  # the draws are of the true best model, wherever it lies
            sizer = replace(sizer, ratios=basis.supported_ratios)
        return _numbers(question, given, sizer, with_size_range)

    return map_blocks(answer, [*question.inputs.values(), *constants.values()])


def sizer_for(
    question: Question,
    basis: Basis,
    given: Mapping[str, Any],
    constants: Mapping[str, Any],
    closed_forms: ModuleType = split,
) -> Sizer:
    served = question.serving(given, question.unit) / question.per_flop(question.unit)[0]
    limits = tuple(given.get(name, np.inf) for name in basis.limits)
    return Sizer(basis.law.with_values(constants), basis.flops, served, limits, closed_forms)


def _numbers(
    question: Question, given: dict[str, Floats], sizer: Sizer, with_size_range: bool
) -> dict[str, Floats]:
    target = given[question.kind]
    if question.kind == "params":
        N, D = target, given["tokens"]
    elif question.kind in BUDGETS:
        budget = question.budget(given)
        N, D = _limited_for_budget(sizer, given, budget) if question.limited else sizer.best(budget)
    else:
        if question.kind == "match_compute":
            target = sizer.loss(*sizer.unserved().best(target))
        elif question.kind == "match_params":
            target = sizer.optimal_loss(target)
        N, D = _limited_for_loss(sizer, given, target) if question.limited else sizer.cheapest(target)

    loss, per_token = sizer.loss(N, D), sizer.flops(N)
    found = {"params": N, "tokens": D, "tokens_per_param": D / N, "loss": loss}
    for unit in ("flops", *(question.hardware.units if question.hardware else ())):
        found[f"train_{unit}"] = per_token * D * question.per_flop(unit)[0]
        serving = question.serving(given, unit)
        found[f"inference_{unit}"] = np.where(serving > 0, per_token / 3 * serving, 0.0)
    if "gpus" in given:
        found["train_days"] = found["train_gpu_hours"] / (24 * given["gpus"])
    if "unique_tokens" in given:
        found["epochs"] = D / given["unique_tokens"]

    if not sizer.law.has_best_size:
        return found
    cost, best = sizer.cost(N, D), (N, D)
    if question.kind == "params" or question.limited:
        cheapest, best = sizer.cheapest(loss), sizer.best(cost)
        found["cheapest_params"], found["cheapest_tokens"] = cheapest
        found["waste"] = np.maximum(1 - sizer.cost(*cheapest) / cost, 0.0)
        found["best_loss"] = sizer.loss(*best)
        if question.limited:
            found["best_params"], found["best_tokens"] = best
    elif question.serves:
        baseline = sizer.unserved().cheapest(loss)
        found["baseline_params"], found["baseline_tokens"] = baseline
        saving = np.maximum(1 - cost / sizer.cost(*baseline), 0.0)
        found["saving"] = np.where(sizer.served > 0, saving, 0.0)
    if with_size_range:
        ceiling = (1 + NEAR_BEST) * sizer.loss(*best)
        found["smallest_params"], found["largest_params"] = sizer.sizes_under(ceiling, best[0], cost)
    return found


def _limited_for_budget(sizer: Sizer, given: Mapping[str, Floats], budget: Floats) -> tuple[Floats, Floats]:
    """The loss on a budget has one valley in N, so the best model within limits is the unlimited one, or lies
    on the limit that it breaks. Where both size and tokens are at their limits, part of the budget is left.
    """
    most_params, most_tokens = (given.get(name, np.inf) for name in ("max_params", "max_tokens"))

    def size_for(D: Floats) -> Floats:
        return np.minimum(sizer.flops.size(budget / (D + sizer.served / 3)), most_params)

    if "tokens" in given:
        return size_for(given["tokens"]), given["tokens"]
    N = given["params"] if "params" in given else np.minimum(sizer.best(budget)[0], most_params)
    D = sizer.tokens_left(N, budget)
    capped = np.minimum(D, most_tokens)
    return (N if "params" in given else np.where(capped < D, size_for(capped), N)), capped


def _limited_for_loss(sizer: Sizer, given: Mapping[str, Floats], loss: Floats) -> tuple[Floats, Floats]:
    """Likewise. Infinite where no model within the limits reaches the loss."""
    most_params = given.get("params", given.get("max_params", np.inf))
    most_tokens = given.get("tokens", given.get("max_tokens", np.inf))
    free, D = sizer.cheapest(loss)
    N = given.get("params", np.minimum(free, most_params))
    moved = np.isfinite(free) & (free != N)
    if "tokens" not in given and moved.any():
        size = N
        D = find_root_near(lambda D: np.log(loss / sizer.loss(size, D)), np.nan_to_num(D, posinf=1.0), moved)
    moved = (most_tokens < D) | ("tokens" in given)
    if moved.any():
        D = np.where(moved, most_tokens, D)
        N = np.where(moved, sizer.law.params_needed(loss, D, *sizer.limits), N)
    met = (N > 0) & (most_params * _LOOSE >= N) & (sizer.loss(N, D) <= loss * (1 + 1e-7))
    return np.where(met, N, np.inf), np.where(met, D, np.inf)


def with_memory_as_size(question: Question, basis: Basis) -> Question:
    """The question, with any limit on serving memory as the size of the largest real model that fits."""
    inputs = question.inputs
    if "max_memory" not in inputs:
        return question
    family = basis.family_for(question)
    if not family:
        raise InputError(
            f"The memory of this study's models is unknown. Limit their size with {option('max_params')}."
        )
    needs, sizes = family.serving_needs
    gigabytes = np.asarray(inputs["max_memory"])
    if gigabytes.min() < needs[0]:
        raise InputError(
            f"No model can be served in {gigabytes.min():g} GB: the smallest needs {needs[0]:.2g} GB. "
            f"Raise {option('max_memory')}."
        )
    largest = np.append(np.maximum.accumulate(sizes)[:-1], np.inf)
    most = largest[needs.searchsorted(gigabytes, side="right") - 1]
    return replace(
        question, inputs=inputs | {"max_params": np.minimum(most, inputs.get("max_params", np.inf))}
    )
