"""Approach 1 of Hoffmann et al. 2022: the size of the run with the lowest loss at each amount of compute."""

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, Ints, Mask, Samples
from ..errors import InputError
from ..runs import Runs, resampling_groups
from ..solver.estimates import check_resamples, checked_columns, group_codes
from .results import EnvelopeFit, fit_lines, line_intervals
from .valleys import MARGIN

GRID = 200  # amounts of compute, even in ln C
_STRAY = 1.5  # standard deviations of the winners about the line (see bench/coverage_studies.py)
_DENSE = 16  # sizes. With fewer, leaving out wins near the edges adds more noise than it removes bias.
_RIVALS = 12  # a resample loses this many best runs at once about one time in 160,000


def envelope_of(runs: Runs) -> EnvelopeFit:
    curves = runs.curves
    curves = curves[np.isfinite(curves["loss"]) & (curves["loss"] > 0) & (curves["flops"] > 0)]
    if not curves["run"].duplicated().any():
        raise InputError("An envelope needs loss curves, and this table has one row a run.")
    return fit_envelope(
        curves["flops"],
        curves["params"],
        curves["loss"],
        groups=curves["run"].factorize()[0],
        trunks=resampling_groups(curves) if "trunk" in curves else None,
        resamples=runs.options.resamples,
        seed=runs.options.seed,
    )


def fit_envelope(
    C: ArrayLike,
    N: ArrayLike,
    loss: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    resamples: int = 4000,
    seed: int = 0,
    min_loss: float = 0.0,
    trunks: ArrayLike | None = None,
) -> EnvelopeFit:
    """The exponent in N* ∝ C^a, from points along loss curves.

    `groups` names each point's run; without it, the points of one size are one curve. A win by the
    smallest or the largest size at that compute does not count, since a size that was not tried might
    have beaten it. Nor does one below `min_loss`, or among many sizes one where the line is near those.
    Intervals come from resampling whole runs, or whole `trunks` where those name the training that
    each point's run branched from.
    """
    C, N, loss = checked_columns(C=C, N=N, loss=loss)
    check_resamples(resamples, seed)
    runs = group_codes(N if groups is None else groups, N.size)
    trunks = runs if trunks is None else group_codes(trunks, N.size)
    sizes = np.empty(trunks.max() + 1)
    sizes[trunks] = N
    if not np.allclose(sizes[trunks], N, rtol=1e-6):
        raise InputError("The points of one run differ in size. Check the column that names the runs.")
    grid = np.linspace(np.log(C.min()), np.log(C.max()), GRID)
    log_sizes = np.log(sizes)
    rivals, heights, tried, bracketed = _leaders(grid, np.log(C), np.log(loss), runs, trunks, sizes)
    used = bracketed & (np.exp(heights[:, 0]) >= min_loss)
    if np.unique(sizes[rivals[used, 0]]).size < 2:
        raise InputError(
            "An envelope needs loss curves on which two sizes take turns to be best, "
            "each between a smaller and a larger one."
        )
    if np.unique(sizes).size >= _DENSE:
        used = _clear_of_edges(grid, log_sizes[rivals[:, 0]], tried, used)
    grid, rivals, heights, winners = grid[used], rivals[used], heights[used], rivals[used, 0]
    line = fit_lines(grid, log_sizes[winners], np.ones(grid.size))

    samples: Samples = {}
    if resamples:
        # Only whether a run was drawn matters, and it is with probability 1 − (1 − 1/runs)^runs.
        candidates, places = np.unique(rivals, return_inverse=True)
        chance = 1 - (1 - 1 / sizes.size) ** sizes.size
        drawn = np.random.default_rng(seed).random((candidates.size, resamples)) < chance
        where, weights = np.zeros((2, grid.size, resamples))
        for i in range(grid.size):
            first, any_drawn = _first_drawn(drawn[places[i]])
            where[i] = log_sizes[rivals[i]].take(first)
            weights[i] = np.isfinite(heights[i]).take(first) & any_drawn
        enough = weights.sum(axis=0) >= 2
        if not enough.all():
            where, weights = where[:, enough], weights[:, enough]
        if enough.any():
            samples = fit_lines(grid, where.T, weights.T)
    return EnvelopeFit(
        a=float(line["a"]),
        intercept=float(line["intercept"]),
        intervals=line_intervals(samples),
        samples=samples,
        points={"flops": np.exp(grid), "params": sizes[winners], "loss": np.exp(heights[:, 0])},
    )


def _first_drawn(drawn: Mask) -> tuple[Ints, Mask]:
    """In each column, the first row that was drawn, else 0, and whether any was. `argmax` is far slower."""
    from_last = np.arange(len(drawn), 0, -1, dtype=np.uint8)[:, None]
    highest = (drawn * from_last).max(axis=0)
    any_drawn = highest > 0
    return ((len(drawn) - highest) * any_drawn).astype(np.int64), any_drawn


def _leaders(
    grid: Floats, x: Floats, y: Floats, runs: Ints, trunks: Ints, sizes: Floats
) -> tuple[Ints, Floats, Floats, Mask]:
    """At each point of the grid: the best trunks in order, their heights (infinite past the last), ln of
    the smallest and largest size there, and whether the winner has both a smaller and a larger rival.

    Curves are straight between their points, and are never carried beyond their ends. A trunk is as
    low as its lowest branch.
    """
    branched = sizes.size <= runs.max()
    order = np.lexsort((x, runs, trunks, sizes[trunks]))
    x, y, runs, trunks = x[order], y[order], runs[order], trunks[order]
    joined = (runs[1:] == runs[:-1]) & (x[1:] > x[:-1])
    x0, x1, y0, y1 = (values[joined] for values in (x[:-1], x[1:], y[:-1], y[1:]))
    curve, owner = runs[1:][joined], trunks[1:][joined]
    ends_curve = np.append(curve[1:] != curve[:-1], True)[: curve.size]
    stop = np.where(ends_curve, x1 + 1e-9, x1)
    rivals, heights = np.zeros((grid.size, _RIVALS), dtype=np.int64), np.full((grid.size, _RIVALS), np.inf)
    tried, bracketed = np.zeros((grid.size, 2)), np.zeros(grid.size, dtype=bool)
    for i, at in enumerate(grid):
        live = np.flatnonzero((x0 <= at) & (at < stop))
        height = y0[live] + (y1[live] - y0[live]) * (at - x0[live]) / (x1[live] - x0[live])
        if branched and live.size:
            firsts = np.flatnonzero(np.diff(owner[live], prepend=-1))
            live, height = live[firsts], np.minimum.reduceat(height, firsts)
        best = height.argpartition(_RIVALS)[:_RIVALS] if live.size > _RIVALS else np.arange(live.size)
        best = best[height[best].argsort(kind="stable")]
        rivals[i, : best.size], heights[i, : best.size] = owner[live[best]], height[best]
        if live.size:
            present = np.log(sizes[owner[live]])
            tried[i], bracketed[i] = present[[0, -1]], _inside(present, height, best[0])
    return rivals, heights, tried, bracketed


def _inside(log_sizes: Floats, heights: Floats, best: int) -> bool:
    """Whether the best of these runs, which are in order of size, lies in a valley."""
    if min(log_sizes[best] - log_sizes[0], log_sizes[-1] - log_sizes[best]) < MARGIN:
        return False
    # Among many runs on a mere slope, noise hands the win to one a little way in. So there the
    # smallest tenth and the largest tenth must both do worse than the winner's neighbours.
    tenth = heights.size // 10
    if tenth < 2:
        return True
    around = heights[max(best - tenth // 2, 0) : best + tenth // 2 + 1].mean()
    return bool(
        tenth <= best < heights.size - tenth and around < min(heights[:tenth].mean(), heights[-tenth:].mean())
    )


def _clear_of_edges(grid: Floats, winners: Floats, tried: Floats, used: Mask) -> Mask:
    """The wins where the line is further from the smallest and largest size than winners stray from it.

    Nearer than that, noise can only move a win inwards, which flattens the line.
    """
    kept = used
    for _ in range(20):
        line = fit_lines(grid[kept], winners[kept], np.ones(kept.sum()))
        best = line["intercept"] + line["a"] * grid
        stray = _STRAY * np.std((winners - best)[kept])
        clear = used & (tried[:, 0] + stray < best) & (best < tried[:, 1] - stray)
        if (clear == kept).all() or 3 * clear.sum() < used.sum() or np.unique(winners[clear]).size < 2:
            break
        kept = clear
    return kept
