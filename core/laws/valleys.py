"""The law that IsoFLOP valleys measure: where each budget's bottom lies, and how low it is."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, floats
from ..models.flops import FlopCount
from .chinchilla import EXPONENT, FLOOR, LOG_LIMIT, SCALE, Law
from .form import Bounds, LawForm

_LEAST_SHARE = 0.01  # of the reducible loss, for either wall of a valley


def size_on_line(intercept: Any, a: Any, C: ArrayLike) -> Floats:
    size: Floats = np.exp(np.clip(intercept + a * np.log(floats(C)), -LOG_LIMIT, LOG_LIMIT))
    return size


@dataclass(frozen=True)
class ValleyLaw(LawForm):
    """A valley's walls are those of the surface with these two exponents, so they add no constant."""

    E: float
    R: float
    gamma: float
    intercept: float
    a: float
    count: FlopCount  # what a token costs in the budgets
    budget: float  # where `as_surface` touches this law

    inputs = ("params", "tokens")
    formula = "L = {E} + {R}/C^{gamma} at the best size, ln N = {intercept} + {a} ln C"
    bounds: ClassVar = {
        "E": FLOOR,
        "R": SCALE,
        "gamma": EXPONENT,
        "intercept": Bounds(-math.inf, math.inf),
        "a": Bounds(0, 1),
    }

    def loss(self, N: ArrayLike, D: ArrayLike) -> Floats:
        C, share = self.count(N) * floats(D), self._share
        off = floats(N) / self.best_size(C, self.count)
        walls = share * off ** (-self.gamma / share) + (1 - share) * off ** (self.gamma / (1 - share))
        loss: Floats = self.E + self.R / C**self.gamma * walls
        return loss

    @property
    def _share(self) -> Any:
        return np.clip(self.a, _LEAST_SHARE, 1 - _LEAST_SHARE)

    def best_size(self, C: ArrayLike, count: FlopCount) -> Floats:
        return size_on_line(self.intercept, self.a, C)

    def tokens_suiting(self, N: Floats, count: FlopCount) -> Floats:
        tokens: Floats = np.exp((np.log(N) - self.intercept) / self.a) / count(N)
        return tokens

    def as_surface(self) -> Law:
        C, share = self.budget, self._share
        N, reducible = self.best_size(C, self.count), self.R / C**self.gamma
        alpha, beta = self.gamma / share, self.gamma / (1 - share)
        A, B = reducible * share * N**alpha, reducible * (1 - share) * (C / self.count(N)) ** beta
        return Law(self.E, A, B, alpha, beta)

    def is_surface_at(self, N: Floats, D: Floats, *limits: Floats) -> Any:
        return (self._share == self.a) & (not self.count.extra) & np.isfinite(N * D)
