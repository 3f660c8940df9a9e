"""Fresh noise for a small table.

A dozen residuals give only a rough idea of the noise, so every resample first draws a noise level
that could have left those residuals, and then the noise itself. This is what widens a normal
interval into Student's.
"""

import numpy as np

from ..law import Floats

OUTLIER_SIGMAS = 4.0


def robust_scale(residuals: Floats, fitted: int) -> float:
    """The noise's standard deviation, unmoved by outliers. A robust fit zeroes `fitted` residuals."""
    sizes = np.sort(np.abs(residuals))[fitted:]
    return 1.4826 * float(np.median(sizes)) if sizes.size else 0.0


def draw_levels(squares: float, freedom: float, count: int, rng: np.random.Generator) -> Floats:
    """Standard deviations that could have left this sum of squares on these degrees of freedom."""
    return np.sqrt(squares / rng.chisquare(freedom, count))


def draw_noise(residuals: Floats, jacobian: Floats, count: int, rng: np.random.Generator) -> Floats:
    """`count` vectors of noise like that behind the residuals of a fit with this Jacobian."""
    n, fitted = jacobian.shape
    left = residuals - jacobian @ np.linalg.lstsq(jacobian, residuals)[0]
    levels = draw_levels(float(left @ left), n - fitted, count, rng)
    return levels[:, None] * rng.standard_normal((count, n))
