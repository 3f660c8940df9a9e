"""Approach 2 of Hoffmann et al. 2022: find the best size at each budget, and draw a line through them."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, Ints, Samples, measures
from ..errors import InputError
from ..runs import (
    BUDGET_TOLERANCE,
    Runs,
    ValleyMethod,
    ValleyResampling,
    final_rows,
    group_budgets,
    resampling_groups,
)
from ..solver.estimates import (
    check_choice,
    check_resamples,
    checked_columns,
    group_codes,
    intervals_of,
)
from .results import IsoflopFit, Valley, fit_lines, line_intervals
from .valley_noise import redraw_noise, redraw_runs
from .valleys import BRACKETED, SIDE, WHERE, Bottom, Profile, SharedShape, find_bottoms

_PLACINGS = 24  # of a row of common budgets, tried for the one that holds the most sizes


def isoflop_of(runs: Runs) -> IsoflopFit:
    options = runs.options
    return fit_isoflop(
        **valley_rows(runs),
        resamples=options.resamples,
        seed=options.seed,
        method=options.valley_method,
        resampling=options.valley_resampling,
    )


def valleys_of(runs: Runs) -> list[Valley]:
    """For a table whose valleys give no exponent."""
    try:
        rows = valley_rows(runs)
        del rows["trunks"]  # they matter only to intervals
        return find_valleys(**rows, method=runs.options.valley_method)
    except InputError:  # the IsoFLOP fit has already said why
        return []


def valley_rows(runs: Runs) -> dict[str, Any]:
    """The arguments that `fit_isoflop` and its kin take for a table."""
    finals = final_rows(runs.rows)
    N, _, C, loss = measures(finals)
    if runs.table.source.get("recounted"):
        # Counted another way, the runs of a budget no longer cost the same. Interpolated points of
        # one size are made from the same runs, so they share their noise as a trunk's branches do.
        C, N, loss = common_budgets(C, N, loss)
        return {"C": C, "N": N, "loss": loss, "trunks": N, "tolerance": 0.0}
    tolerance = BUDGET_TOLERANCE
    if "budget" in finals:
        C = finals["budget"].to_numpy(dtype=np.float64)
        if (
            2 * np.unique(C).size <= C.size
        ):  # planned budgets recur exactly, unlike measured FLOPs of that name
            tolerance = 0.0
    trunks = resampling_groups(finals) if "trunk" in finals else None
    return {"C": C, "N": N, "loss": loss, "trunks": trunks, "tolerance": tolerance}


def find_valleys(
    C: ArrayLike,
    N: ArrayLike,
    loss: ArrayLike,
    *,
    method: ValleyMethod = "local",
    tolerance: float = BUDGET_TOLERANCE,
) -> list[Valley]:
    """`find_valley` at each budget, from the smallest up."""
    budgets, _ = _bottoms(C, N, loss, None, method, 0.0, tolerance)
    return [bottom.valley(flops) for flops, bottom in budgets.items()]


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
    tolerance: float = BUDGET_TOLERANCE,
    trunks: ArrayLike | None = None,
) -> IsoflopFit:
    """The exponent in N* ∝ C^a, from the bottoms of the bracketed valleys. It needs two of them.

    `method` is as in `find_valley`. Intervals come from fresh "noise" on every run, or from drawing
    the "runs" of each budget with replacement. Runs below `min_loss` are left out.
    FLOPs whose logarithms are within `tolerance` of each other are one budget.
    `trunks` names the training that each run branched from; one trunk's branches are redrawn together.
    """
    check_resamples(resamples, seed)
    check_choice("resampling", resampling, ValleyResampling)
    budgets, shared_shape = _bottoms(C, N, loss, trunks, method, min_loss, tolerance)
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
            found = redraw_runs(bottoms, resamples, rng)
            where = found[..., WHERE] + [bottom.shift for bottom in bottoms]
            kept = found[..., SIDE] == BRACKETED
            # Rather than lose a resample, take its best sizes as they are.
            kept[kept.sum(axis=1) < 2] = True
            weights = kept * weights
        else:
            where = redraw_noise(bottoms, shared_shape, x, resamples, rng)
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
    C: ArrayLike,
    N: ArrayLike,
    loss: ArrayLike,
    trunks: ArrayLike | None,
    method: ValleyMethod,
    min_loss: float,
    tolerance: float,
) -> tuple[dict[float, Bottom], SharedShape]:
    check_choice("method", method, ValleyMethod)
    C, N, loss = checked_columns(C=C, N=N, loss=loss)
    if not tolerance >= 0:
        raise InputError(f"tolerance must be 0 or more, not {tolerance}.")
    codes = np.arange(N.size) if trunks is None else group_codes(trunks, N.size)
    if min_loss:
        kept = loss >= min_loss
        C, N, loss, codes = C[kept], N[kept], loss[kept], codes[kept]
    groups = {typical(C[rows]): rows for rows in group_budgets(C, tolerance)}
    slope = _loss_slope(C, loss, groups) if method == "local" else 0.0
    # A run that spent a little more than its budget did a little better for it. Take that off.
    profiles = {
        flops: Profile.of(N[rows], loss[rows] * (flops / C[rows]) ** slope, codes[rows])
        for flops, rows in groups.items()
    }
    bottoms, shared_shape = find_bottoms(list(profiles.values()), method)
    return dict(zip(profiles, bottoms, strict=True)), shared_shape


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


def typical(C: Floats) -> float:
    """A budget's FLOPs: the median, which is exact where the runs agree."""
    ordered = np.sort(C)
    return float(ordered[(C.size - 1) // 2] + ordered[C.size // 2]) / 2


def common_budgets(C: Floats, N: Floats, loss: Floats) -> tuple[Floats, Floats, Floats]:
    """C, N and loss at budgets that three sizes or more reach, for runs that share none.

    As in Porian et al. 2024, each size's ln loss is interpolated in ln C, never beyond its own runs.
    The budgets are as far apart as a size's runs, so that no run counts twice.
    """
    lines = {}
    for size in np.unique(N):
        logs, heights = np.log(C[size == N]), np.log(loss[size == N])
        cells = group_budgets(C[size == N], 0.01)  # seeds
        if len(cells) > 1:
            lines[size] = np.array([(logs[rows].mean(), heights[rows].mean()) for rows in cells]).T
    if len(lines) >= 3:
        first, last = np.array([x[[0, -1]] for x, _ in lines.values()]).T
        step = np.median(np.concatenate([np.diff(x) for x, _ in lines.values()]))
        places = np.arange(np.ptp([first, last]) // step + 2) + np.arange(_PLACINGS)[:, None] / _PLACINGS
        grids = first.min() + step * places
        reached = (first <= grids[..., None]) & (grids[..., None] <= last)
        reached &= reached.sum(axis=2, keepdims=True) >= 3
        best = reached.sum(axis=(1, 2)).argmax()
        points = [
            (at, size, np.interp(at, *line))
            for (size, line), inside in zip(lines.items(), reached[best].T, strict=True)
            for at in grids[best, inside]
        ]
        if points:
            at, sizes, heights = np.array(points).T
            return np.exp(at), sizes, np.exp(heights)
    raise InputError(
        "Counted this way, no three sizes reach the same compute, so there are no valleys. "
        "Train the smaller sizes at larger budgets, or the larger at smaller ones."
    )
