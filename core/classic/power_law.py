"""The one-variable law L = E + A·x^−α. With E fixed it is a line in (ln x, ln(L − E))."""

from numbers import Integral
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats
from ..errors import InputError
from ..jit.compiler import helper, in_parallel, kernel
from ..jit.vecmath import exp, log
from ..solver.estimates import positive_column
from .results import PowerLaw

# The residual is smooth in ln(min L − E), so a scan that is even in that sees each of its valleys.
# Only those are then searched floor by floor, which finds the floor that trying all of them would.
_STRIDE = 0.1  # of the distance to min L
_FINE = 16  # floors in each round of narrowing
_FLOOR, _SUM, _MOMENT, _SQUARES = range(4)  # the lines of a scan
_WIDTH = 256  # floors in the first scan, at most
_MAX_GRID = 10**9


def fit_power_law(N: ArrayLike, L: ArrayLike, n_grid: int = 4000) -> PowerLaw:
    """(E, A, alpha): of the `n_grid` floors evenly spaced over [0, min L), the one that fits a line best.

    N may be parameters, tokens or FLOPs. Points go along the last axis; given many curves (N
    broadcasts against L), E, A and alpha are arrays with one value a curve.
    """
    if (type(n_grid) is not int and not isinstance(n_grid, Integral)) or not 1 <= n_grid <= _MAX_GRID:
        raise InputError(f"n_grid is how many floors to try, from 1 to {_MAX_GRID:,}; not {n_grid}.")
    try:
        x, loss = np.array(N, dtype=np.float64, order="C"), np.array(L, dtype=np.float64, order="C")
        if x.shape != loss.shape:
            x, loss = (np.array(values, order="C") for values in np.broadcast_arrays(x, loss))
    except (TypeError, ValueError) as error:
        raise InputError(f"N and L must be numbers, one of each a point: {error}") from error
    points = loss.shape[-1] if loss.ndim else 1
    if points < 3:
        raise InputError(f"A power law with a floor needs three points or more, and there are {points}.")
    xs, losses = x.reshape(-1, points), loss.reshape(-1, points)
    laws = np.empty((len(losses), 3))

    def work(start: int, stop: int) -> None:
        scans = np.empty((2, 4, _WIDTH))
        if not _fit_curves(xs[start:stop], losses[start:stop], int(n_grid), scans, laws[start:stop]):
            positive_column("N", N)
            positive_column("L", L)
            raise InputError("A power law with a floor needs three different values of N.")

    if loss.ndim == 1:
        work(0, 1)
        return PowerLaw(*laws[0].tolist())
    in_parallel(work, len(laws), grain=1 + 5000 // points)
    return PowerLaw(*cast(list[float], laws.T.reshape(3, *loss.shape[:-1])))


@helper
def _score(x: Floats, loss: Floats, spacing: float, count: int, scan: Floats) -> None:
    """For each floor in `scan` (counted in grid steps), the line's sums and its squared residual."""
    for j in range(count):
        scan[_SUM, j] = scan[_MOMENT, j] = scan[_SQUARES, j] = 0.0
    for i in range(x.size):
        here, height = x[i], loss[i]
        for j in range(count):
            y = log(height - spacing * scan[_FLOOR, j])
            scan[_SUM, j] += y
            scan[_MOMENT, j] += y * here
            scan[_SQUARES, j] += y * y
    for j in range(count):
        scan[_SQUARES, j] -= scan[_SUM, j] * scan[_SUM, j] / x.size + scan[_MOMENT, j] * scan[_MOMENT, j]


@kernel
def _fit_curves(xs: Floats, losses: Floats, floors: int, scans: Floats, laws: Floats) -> bool:
    """Fit each curve, overwriting its x. False if one has a bad value or fewer than three values of x."""
    coarse, fine = scans[0], scans[1]
    count, floor = 0, 0
    while floor < floors:
        coarse[_FLOOR, count] = floor
        count, floor = count + 1, floor + max(1, int(_STRIDE * (floors - floor)))
    for c in range(len(losses)):
        x, loss = xs[c], losses[c]
        lowest, centre, spread, second, third = np.inf, 0.0, 0.0, x[0], False
        for i in range(x.size):
            if not (0 < x[i] < np.inf and 0 < loss[i] < np.inf):
                return False
            lowest = min(lowest, loss[i])
            second = x[i] if second == x[0] else second
            third = third or (x[i] != x[0] and x[i] != second)
        if not third:
            return False
        for i in range(x.size):
            x[i] = log(x[i])
            centre += x[i] / x.size
        for i in range(x.size):
            spread += (x[i] - centre) * (x[i] - centre)
        spread = np.sqrt(spread)
        for i in range(x.size):
            x[i] = (x[i] - centre) / spread

        spacing, least = lowest / floors, np.inf
        _score(x, loss, spacing, count, coarse)
        for j in range(count):
            left, right = max(j - 1, 0), min(j + 1, count - 1)
            if coarse[_SQUARES, j] > min(coarse[_SQUARES, left], coarse[_SQUARES, right]):
                continue
            low, high, step, best = coarse[_FLOOR, left], coarse[_FLOOR, right], 2.0, 0
            while step > 1:
                step = max(np.ceil((high - low) / (_FINE - 1)), 1.0)
                for k in range(_FINE):
                    fine[_FLOOR, k] = min(low + k * step, high)
                _score(x, loss, spacing, _FINE, fine)
                best = 0
                for k in range(_FINE):
                    if fine[_SQUARES, k] < fine[_SQUARES, best]:
                        best = k
                low, high = max(fine[_FLOOR, best] - step + 1, low), min(fine[_FLOOR, best] + step - 1, high)
            if fine[_SQUARES, best] < least - 1e-300:
                least, alpha = fine[_SQUARES, best], -fine[_MOMENT, best] / spread
                laws[c, 0], laws[c, 2] = spacing * fine[_FLOOR, best], alpha
                laws[c, 1] = exp(max(-700.0, min(fine[_SUM, best] / x.size + alpha * centre, 700.0)))
    return True
