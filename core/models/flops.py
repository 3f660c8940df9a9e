"""How many FLOPs a token costs, as a smooth function of the model's size."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, measures

# Counts this close to a simpler formula are that formula, rounded.
SAME_COUNT = 0.01


@dataclass(frozen=True)
class FlopCount:
    """Training FLOPs per token: dense·N + extra·N^exponent. Serving a token costs a third of that.

    The second term is attention, whose share falls as models grow.
    """

    dense: float = 6.0
    extra: float = 0.0
    exponent: float = 0.0
    # For quoting an exponent, never for sizing: over a table's runs, a token costs about scale · N^power.
    over_runs: tuple[float, float] | None = field(default=None, compare=False)

    def __call__(self, N: ArrayLike) -> Floats:
        dense: Floats = self.dense * np.asarray(N, dtype=np.float64)
        return dense + self.extra * np.power(N, self.exponent) if self.extra else dense

    def __str__(self) -> str:
        dense, extra = f"{self.dense:.3g}N", f"{self.extra:.3g}·N^{self.exponent:.2f}"
        terms = f"({dense} + {extra})·" if not self.is_power else f"{extra}·" if self.extra else dense
        return f"C = {terms}D"

    @property
    def is_power(self) -> bool:
        return not (self.dense and self.extra)

    @property
    def leading(self) -> tuple[float, float]:
        """The scale and the power of the first term."""
        return (self.dense, 1.0) if self.dense else (self.extra, self.exponent)

    @property
    def scale(self) -> float:
        return (self.over_runs or self.leading)[0]

    @property
    def power(self) -> float:
        return (self.over_runs or self.leading)[1]

    def slope(self, N: Floats) -> Floats:
        """The exponent of the power law that touches this count at N."""
        return self.exponent + (1 - self.exponent) * self.dense * N / self(N)

    def size(self, per_token: Floats) -> Floats:
        """The N at which a token costs `per_token`; next to nothing where every size costs more."""
        N = per_token / (self.dense or 6)
        # Newton in logs, from above on a convex curve.
        for _ in range(6 if self.extra else 0):
            N = np.fmax(N * (per_token / self(N)) ** (1 / self.slope(N)), 1e-30)
        return N

    @classmethod
    def of_runs(cls, frame: Any, known: "FlopCount | None" = None) -> "FlopCount":
        """A table's own count unless one is `known`."""
        N, D, C, _ = measures(frame)
        if np.isnan(N + D).all():
            return cls()
        count = known or cls.through(N, C / D)
        excess, x = np.log(C / (6 * N * D)), np.log(N) - np.log(N).mean()
        if np.abs(excess).max() < 1e-3:
            return count
        extra_power = float(np.clip(x @ excess / (x @ x), -0.9, 1.0)) if np.ptp(x) > 0.01 else 0.0
        return replace(
            count,
            over_runs=(6 * float(np.exp(excess.mean() - extra_power * np.log(N).mean())), 1 + extra_power),
        )

    @classmethod
    def through(cls, params: ArrayLike, per_token: ArrayLike) -> "FlopCount":
        """The count that follows these models' own FLOPs per token."""
        N, per_token = np.asarray(params, dtype=np.float64), np.asarray(per_token, dtype=np.float64)
        extra = per_token - 6 * N
        ratio = float(np.median(per_token / N))
        if abs(ratio / 6 - 1) < SAME_COUNT:
            return cls()
        if np.ptp(N) == 0:
            return cls(ratio)
        # Where some models cost under 6N, as with experts counted in full, all of the cost is a power.
        dense, most = (6.0, 1) if (extra > 0).all() else (0.0, 2)
        x, y = np.log(N), np.log(per_token - dense * N)
        exponent = float(np.clip(np.polyfit(x - x.mean(), y, 1)[0], 0 if dense else 0.1, most))
        if abs(exponent - 1) < SAME_COUNT:
            return cls(ratio)
        return cls(dense, float(np.exp(np.mean(y - exponent * x))), exponent)
