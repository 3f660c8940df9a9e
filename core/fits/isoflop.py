"""Approach 2 of Hoffmann et al. 2022: find the best size at each budget, and draw a line through them."""

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from ..law import Floats
from .budgets import TOLERANCE, group_budgets, typical
from .inputs import Ints, check_choice, check_resamples, columns
from .lines import fit_lines
from .noise import draw_levels, exceeds
from .results import IsoflopFit, Samples, Valley, ValleyMethod, intervals_of, line_intervals
from .valley import Bottom, Profile, Walls, find_bottoms
from .vertices import BRACKETED, SIDE, WHERE, locate

ValleyResampling = Literal["noise", "runs"]

_BATCH = 1_000_000  # resamples × runs in one array
_POOLED_FREEDOM = 8  # the weight of the pooled noise level beside a valley's own residuals


def find_valleys(
    C: ArrayLike,
    N: ArrayLike,
    loss: ArrayLike,
    *,
    method: ValleyMethod = "local",
    tolerance: float = TOLERANCE,
) -> list[Valley]:
    """`find_valley` at each budget, from the smallest up."""
    return [bottom.valley(flops) for flops, bottom in _bottoms(C, N, loss, method, 0.0, tolerance)[0].items()]


def fit_isoflop(
    C: ArrayLike,
    N: ArrayLike,
    loss: ArrayLike,
    *,
    resamples: int = 4000,
    seed: int = 0,
    method: ValleyMethod = "local",
    resampling: ValleyResampling = "noise",
    min_loss: float = 0.0,
    tolerance: float = TOLERANCE,
) -> IsoflopFit:
    """The exponent in N* ∝ C^a, from the bottoms of the bracketed valleys. It needs two of them.

    `method` is as in `find_valley`. Intervals come from fresh "noise" on every run, or from drawing
    the "runs" of each budget with replacement. Runs below `min_loss` are left out.
    FLOPs whose logarithms are within `tolerance` of each other are one budget.
    """
    check_resamples(resamples, seed)
    check_choice("resampling", resampling, ValleyResampling)
    budgets, walls = _bottoms(C, N, loss, method, min_loss, tolerance)
    used = {flops: bottom for flops, bottom in budgets.items() if bottom.bracketed}
    if len(used) < 2:
        raise InputError(
            "An IsoFLOP fit needs two budgets with a bracketed valley (three sizes or more, the best at "
            f"neither end), and these runs have {'one' if used else 'none'}."
        )
    bottoms = list(used.values())
    x, y = np.log(list(used)), np.array([bottom.where for bottom in bottoms])
    weights = _weights(bottoms) if method == "local" else np.ones(x.size)
    line = fit_lines(x, y, weights)

    samples: Samples = {}
    spans = {}
    if resamples:
        rng = np.random.default_rng(seed)
        if resampling == "runs":
            found = np.stack([_redraw_runs(bottom, resamples, rng) for bottom in bottoms], axis=1)
            where = found[..., WHERE] + [bottom.shift for bottom in bottoms]
            kept = found[..., SIDE] == BRACKETED
            kept[kept.sum(axis=1) < 2] = (
                True  # rather than lose the resample, take its best sizes as they are
            )
            weights = kept * weights
        else:
            where = _redraw_noise(bottoms, walls, x, resamples, rng)
        if where.size:
            samples = fit_lines(x, where, weights)
            spans = intervals_of(
                {str(flops): np.exp(where[:, i].clip(-200, 200)) for i, flops in enumerate(used)}
            )
    return IsoflopFit(
        a=float(line["a"]),
        intercept=float(line["intercept"]),
        intervals=line_intervals(samples),
        samples=samples,
        budgets=tuple(bottom.valley(flops, spans.get(str(flops))) for flops, bottom in budgets.items()),
        method=method,
        resampling=resampling if samples else None,
    )


def _bottoms(
    C: ArrayLike, N: ArrayLike, loss: ArrayLike, method: ValleyMethod, min_loss: float, tolerance: float
) -> tuple[dict[float, Bottom], Walls]:
    check_choice("method", method, ValleyMethod)
    C, N, loss = columns(C=C, N=N, loss=loss)
    if not tolerance >= 0:
        raise InputError(f"tolerance must be 0 or more, not {tolerance}.")
    if min_loss:
        C, N, loss = (values[loss >= min_loss] for values in (C, N, loss))
    groups = {typical(C[rows]): rows for rows in group_budgets(C, tolerance)}
    slope = _loss_slope(C, loss, groups) if method == "local" else 0.0
    # A run that spent a little more than its budget did a little better for it. Take that off.
    profiles = {
        flops: Profile.of(N[rows], loss[rows] * (flops / C[rows]) ** slope) for flops, rows in groups.items()
    }
    bottoms, walls = find_bottoms(list(profiles.values()), method)
    return dict(zip(profiles, bottoms, strict=True)), walls


def _loss_slope(C: Floats, loss: Floats, groups: dict[float, Ints]) -> float:
    """How the best ln loss falls with ln C, where that matters and the budgets show it."""
    full = {flops: rows for flops, rows in groups.items() if rows.size >= 3}
    if len(full) < 2 or all(C[rows[0]] == C[rows[-1]] for rows in full.values()):
        return 0.0
    lowest, counts = np.array([(loss[rows].min(), rows.size) for rows in full.values()]).T
    return min(float(fit_lines(np.log(list(full)), np.log(lowest), counts)["a"]), 0.0)


def _weights(bottoms: list[Bottom]) -> Floats:
    """A flat or thinly sampled valley counts for less, and none for more than twice a typical one."""
    leverage: Floats = np.array([bottom.scatter.leverage for bottom in bottoms])
    return 1 / (leverage + typical(leverage))


def _redraw_noise(
    bottoms: list[Bottom], walls: Walls, x: Floats, count: int, rng: np.random.Generator
) -> Floats:
    """ln N at each bottom under fresh noise, a line a resample; none if no residual shows the noise."""
    y = np.array([bottom.where for bottom in bottoms])
    own_squares, own_freedom, leverage = np.array([bottom.scatter[:3] for bottom in bottoms]).T
    squares, freedom, spare = walls.squares + 1e-24, walls.freedom, x.size - 2
    if freedom + spare == 0:
        return np.empty((0, x.size))

    def off_line(variances: Floats) -> float:
        line = fit_lines(x, y, 1 / variances)
        return float(np.sum((y - line["intercept"] - line["a"] * x) ** 2 / variances))

    wander = 0.0
    if exceeds(off_line(leverage), spare, squares, freedom):
        # The bottoms stray from the line further than the noise within the valleys explains. Each gets
        # the same extra variance, and the valleys' residuals now say little about the whole.
        wander = (off_line(leverage) / spare / (squares / freedom) - 1) / np.mean(1 / leverage)
        squares, freedom = min(freedom, 2) * squares / freedom, min(freedom, 2)
    levels = draw_levels(squares + off_line(leverage + wander), freedom + spare, count, rng)
    normal = levels[:, None] * rng.standard_normal((count, x.size))
    if bottoms[0].method == "spline":
        where: Floats = np.stack([_redraw_spline(bottom, levels, rng) for bottom in bottoms], axis=1)
        where += math.sqrt(wander) * normal
        return where

    if own_squares.sum() > 0 and own_freedom.sum() > 0:  # some budgets are noisier than others
        shares = own_squares / own_squares.sum() * own_freedom.sum()
        leverage *= (shares + _POOLED_FREEDOM) / (own_freedom + _POOLED_FREEDOM)
    # To first order a vertex moves in proportion to the noise, and so does the walls' shape.
    shapes = rng.multivariate_normal(np.zeros(2), walls.covariance, count, check_valid="ignore")
    pulls = np.array([bottom.scatter.wall_pull for bottom in bottoms])
    redrawn: Floats = y + np.sqrt(leverage + wander) * normal + levels[:, None] * (shapes @ pulls.T)
    return redrawn


def _redraw_spline(bottom: Bottom, levels: Floats, rng: np.random.Generator) -> Floats:
    profile, found = bottom.profile, []
    for batch in np.array_split(levels, 1 + levels.size * profile.sizes.size // _BATCH):
        counts = np.tile(profile.counts, (batch.size, 1))
        noise = rng.standard_normal(counts.shape) * batch[:, None] / np.sqrt(counts)
        found.append(locate(profile.sizes, profile.heights + noise, counts, bottom.method, bottom.depth))
    return np.concatenate(found)[:, WHERE]


def _redraw_runs(bottom: Bottom, count: int, rng: np.random.Generator) -> Floats:
    profile, found = bottom.profile, []
    runs, sizes = profile.run_sizes.size, profile.sizes.size
    for batch in map(len, np.array_split(np.arange(count), 1 + count * runs // _BATCH)):
        drawn = rng.integers(runs, size=(batch, runs))
        cells = (profile.run_sizes[drawn] + sizes * np.arange(batch)[:, None]).ravel()
        counts = np.bincount(cells, minlength=batch * sizes).reshape(batch, sizes).astype(np.float64)
        totals = np.bincount(cells, profile.run_heights[drawn].ravel(), batch * sizes).reshape(batch, sizes)
        found.append(
            locate(profile.sizes, totals / np.maximum(counts, 1), counts, bottom.method, bottom.depth)
        )
    return np.concatenate(found)
