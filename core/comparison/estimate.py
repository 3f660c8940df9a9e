"""A figure with its interval."""

from dataclasses import dataclass

import numpy as np

from ..arrays import Floats, Interval
from ..solver.estimates import SIGMAS_95

_LARGEST_LOG = 200


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval | None  # 95%

    @classmethod
    def of_log(cls, mean: float, sd: float) -> "Estimate":
        """Of a figure whose logarithm is normal."""
        value, low, high = log_normal(mean, sd).tolist()
        return cls(value, (low, high))

    def side(self, neutral: float) -> int:
        """1 where the whole interval lies above `neutral`, −1 where below, else 0."""
        low, high = self.interval or (neutral, neutral)
        return (low > neutral) - (high < neutral)


def log_normal(mean: Floats | float, sd: Floats | float) -> Floats:
    """The median, and the two ends of the 95% interval."""
    logs = np.array([mean, mean - SIGMAS_95 * sd, mean + SIGMAS_95 * sd])
    figures: Floats = np.exp(logs.clip(-_LARGEST_LOG, _LARGEST_LOG))
    return figures
