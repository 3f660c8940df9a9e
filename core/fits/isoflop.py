"""Approach 2 of Hoffmann et al. 2022: find the best size at each budget, and draw a line through them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from ..law import Floats
from .budgets import group_budgets, typical
from .inputs import check_choice, check_resamples, columns
from .lines import fit_lines
from .noise import draw_levels
from .results import IsoflopFit, Samples, Valley, ValleyMethod, intervals_of, line_intervals
from .valley import BRACKETED, FIRST, LAST, SIDE, WHERE, Profile, bottoms

ValleyResampling = Literal["noise", "runs"]


def find_valleys(
    C: ArrayLike, N: ArrayLike, loss: ArrayLike, *, method: ValleyMethod = "local"
) -> list[Valley]:
    """`find_valley` at each budget, from the smallest up. FLOPs within 16% of each other are one budget."""
    return [profile.valley(flops) for flops, profile in _profiles(C, N, loss, method, 0.0).items()]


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
) -> IsoflopFit:
    """The exponent in N* ∝ C^a, from the bottoms of the bracketed valleys. It needs two of them.

    `method` is as in `find_valley`. Intervals come from fresh "noise" on every run, or from drawing
    the "runs" of each budget with replacement. Runs below `min_loss` are left out.
    """
    check_resamples(resamples, seed)
    check_choice("resampling", resampling, ValleyResampling)
    profiles = _profiles(C, N, loss, method, min_loss)
    used = {flops: profile for flops, profile in profiles.items() if profile.bracketed}
    if len(used) < 2:
        raise InputError(
            f"An IsoFLOP fit needs two budgets with a bracketed valley, and {len(used)} of {len(profiles)} "
            f"{'is' if len(used) == 1 else 'are'}: each needs three sizes or more, the best at neither end."
        )
    valleys = list(used.values())
    x, y = np.log(list(used)), np.array([profile.bottom[WHERE] for profile in valleys])
    weights = np.ones(x.size)
    line = fit_lines(x, y, weights)

    samples: Samples = {}
    spans = {}
    if resamples:
        rng = np.random.default_rng(seed)
        if resampling == "runs":
            found = [_redraw_runs(profile, resamples, rng) for profile in valleys]
        else:
            found = _redraw_noise(valleys, x, y - line["intercept"] - line["a"] * x, resamples, rng)
        if found:
            where = np.stack([bottom[:, WHERE] for bottom in found], axis=1)
            kept = np.stack([bottom[:, SIDE] == BRACKETED for bottom in found], axis=1)
            kept[kept.sum(axis=1) < 2] = (
                True  # rather than lose the resample, take its best sizes as they are
            )
            samples = fit_lines(x, where, kept * weights)
            spans = intervals_of({str(flops): np.exp(where[:, i]) for i, flops in enumerate(used)})
    return IsoflopFit(
        a=float(line["a"]),
        intercept=float(line["intercept"]),
        intervals=line_intervals(samples),
        samples=samples,
        budgets=tuple(profile.valley(flops, spans.get(str(flops))) for flops, profile in profiles.items()),
        method=method,
        resampling=resampling if samples else None,
    )


def _profiles(
    C: ArrayLike, N: ArrayLike, loss: ArrayLike, method: ValleyMethod, min_loss: float
) -> dict[float, Profile]:
    check_choice("method", method, ValleyMethod)
    C, N, loss = columns(C=C, N=N, loss=loss)
    if min_loss:
        C, N, loss = (values[loss >= min_loss] for values in (C, N, loss))
    return {typical(C[rows]): Profile.of(N[rows], loss[rows], method) for rows in group_budgets(C)}


def _redraw_runs(profile: Profile, count: int, rng: np.random.Generator) -> Floats:
    runs, sizes = profile.run_sizes.size, profile.sizes.size
    found = []
    for batch in _batches(count, runs):
        drawn = rng.integers(runs, size=(batch, runs))
        cells = (profile.run_sizes[drawn] + sizes * np.arange(batch)[:, None]).ravel()
        counts = np.bincount(cells, minlength=batch * sizes).reshape(batch, sizes).astype(np.float64)
        totals = np.bincount(cells, profile.run_heights[drawn].ravel(), batch * sizes).reshape(batch, sizes)
        found.append(bottoms(profile.sizes, totals / np.maximum(counts, 1), counts, profile.method))
    return np.concatenate(found)


def _batches(count: int, width: int) -> list[int]:
    """Split resamples so that each batch holds about a million numbers."""
    size = 1 + 1_000_000 // width
    return [min(size, count - start) for start in range(0, count, size)]


@dataclass(frozen=True)
class _Smooth:
    """A valley without its noise, and what the noise amounts to."""

    heights: Floats
    squares: float  # of the residuals of ln loss
    freedom: int
    leverage: float  # the variance of the bottom's ln N, where the noise has variance 1


def _smooth(profile: Profile) -> _Smooth:
    window = slice(int(profile.bottom[FIRST]), int(profile.bottom[LAST]) + 1)
    counts, x = profile.counts[window], np.log(profile.sizes[window]) - profile.bottom[WHERE]
    design = np.vander(x, 3)
    inverse = np.linalg.pinv(design.T * counts @ design, hermitian=True)
    parabola = inverse @ (design.T * counts) @ profile.heights[window]
    heights = profile.heights.copy()
    heights[window] = design @ parabola
    # Outside the window each size is its own mean, so only its seeds leave residuals.
    residuals = profile.run_heights - heights[profile.run_sizes]
    return _Smooth(
        heights=heights if profile.method == "local" else profile.heights,
        squares=float(residuals @ residuals),
        freedom=residuals.size - 3 - (heights.size - x.size),
        leverage=float(inverse[1, 1] / max(2 * parabola[0], 1e-9) ** 2),
    )


def _redraw_noise(
    valleys: list[Profile], x: Floats, off_line: Floats, count: int, rng: np.random.Generator
) -> list[Floats]:
    """Each valley's bottom under fresh noise, or nothing where no residual shows how large that is."""
    smooth = [_smooth(profile) for profile in valleys]
    squares, freedom = sum(s.squares for s in smooth), sum(s.freedom for s in smooth)
    weights = 1 / np.array([s.leverage for s in smooth])
    tilt = fit_lines(x, off_line, weights)
    between = float(weights @ np.square(off_line - tilt["intercept"] - tilt["a"] * x))
    if freedom + x.size - 2 == 0:
        return []
    levels = draw_levels(squares + between, freedom + x.size - 2, count, rng)
    found = []
    for profile, valley in zip(valleys, smooth, strict=True):
        noise = rng.standard_normal((count, profile.sizes.size)) * levels[:, None] / np.sqrt(profile.counts)
        counts = np.tile(profile.counts, (count, 1))
        found.append(bottoms(profile.sizes, valley.heights + noise.clip(-5, 5), counts, profile.method))
    return found
