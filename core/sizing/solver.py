"""The best model under a law of any form. Where the law is a surface, split.py's closed forms give it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np

from ..arrays import Floats, Interval
from ..laws.chinchilla import Law
from ..laws.form import LawForm
from ..laws.roots import SPAN, find_root, find_root_near
from ..models.flops import FlopCount
from . import split


@dataclass(frozen=True)
class Sizer:
    """A block of queries. Each may have its own law, whose constants are then arrays."""

    law: LawForm
    flops: FlopCount
    served: Floats  # in tokens that cost a third of a training token
    limits: tuple[Floats, ...]  # the law's inputs after N and D
    closed_forms: ModuleType = split  # or dense, which is split compiled
    ratios: Interval | None = None  # the tokens per parameter that an answer may have

    def unserved(self) -> "Sizer":
        return replace(self, served=np.zeros_like(self.served))

    def loss(self, N: Floats, D: Floats) -> Floats:
        return self.law.loss(N, D, *self.limits)

    def cost(self, N: Floats, D: Floats) -> Floats:
        return self.flops(N) * (D + self.served / 3)

    def tokens_left(self, N: Floats, budget: Floats) -> Floats:
        """What a size can be trained on, once its serving is paid for."""
        return np.maximum(budget / self.flops(N) - self.served / 3, 0.0)

    def best(self, budget: Floats) -> tuple[Floats, Floats]:
        """The lowest loss for a lifetime budget."""
        direct = not isinstance(self.law, Law) and not self.served.any()
        if direct and (N := self.law.best_size(budget, self.flops)) is not None:
            return N, budget / self.flops(N)
        N, D = self._on_surface(self.law.as_surface(), False, budget)
        N, D = self._refined(N, D, lambda D: self.flops.size(budget / (D + self.served / 3)))
        return self._within_ratios(N, D, lambda N, D: np.log(self.cost(N, D) / budget))

    def cheapest(self, loss: Floats) -> tuple[Floats, Floats]:
        """The lowest lifetime cost for a loss; infinite where the law's floor is in the way."""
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
        own, (low, high) = D / N, self.ratios
        if not (moving := (own < low) | ((own > high) & (self.served == 0))).any():
            return N, D
        ratio = own.clip(low, high)
        size = find_root_near(lambda N: past_target(N, ratio * N), N * np.sqrt(own / ratio), moving)
        return np.where(moving, size, N), np.where(moving, ratio * size, D)

    def _refined(
        self, N: Floats, D: Floats, params_at: Callable[[Floats], Floats], wanted: Any = True
    ) -> tuple[Floats, Floats]:
        """Move the surface's answers that are not the law's to where a parameter and a token gain as much."""
        exact = self.law.is_surface_at(N, D, *self.limits)
        if exact is True or not (moving := wanted & ~np.broadcast_to(exact, N.shape)).any():
            return N, D

        def excess(D: Floats) -> Floats:
            """Below zero while more tokens pay; NaN where no size gets there on so few."""
            N = params_at(D)
            dearer = self.flops.slope(N) * (1 + self.served / (3 * D))  # a parameter, than a token
            return self.law.log_gain_ratio(N, D, *self.limits) - np.log(dearer)

        tokens = find_root_near(excess, np.nan_to_num(D, nan=1.0).clip(1e-3, 1e40), moving, close=1e-9)
        return np.where(moving, params_at(tokens), N), np.where(moving, tokens, D)
