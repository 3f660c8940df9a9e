"""The compute multiplier: the level distance between two curves of best loss against compute.

Line 0 of an array here is the fit, and the rest are its resamples.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..analysis.result import Analysis
from ..arrays import Floats, Interval, Samples, measures
from ..classic.results import fit_lines
from ..errors import InputError
from ..solver.estimates import LawFit, band, intervals_of

LEVELS = 17  # losses at which the curves are compared, even in ln loss
LEAST_SPAN = 2.0  # in compute, for a trend to be more than one stretch of noise
_POINTS = 49  # along a curve


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval | None  # 95%

    def side(self, neutral: float) -> int:
        """1 where the whole interval lies above `neutral`, −1 where below, else 0."""
        low, high = self.interval or (neutral, neutral)
        return (low > neutral) - (high < neutral)


def lines_of(value: float, samples: Samples, name: str) -> Floats:
    return np.append(value, samples.get(name, []))


def estimate(lines: Floats) -> Estimate:
    return Estimate(float(lines[0]), intervals_of({"": lines[1:]})[""] if len(lines) > 1 else None)


def difference_of(one: Floats, other: Floats, rng: np.random.Generator) -> Floats:
    """The difference of two independent estimates, with resamples if both have them.

    Two fits with one seed drew the same noise, which would cancel. So their resamples pair at random.
    """
    count = max(len(one), len(other)) - 1 if min(len(one), len(other)) > 1 else 0
    first, second = (
        lines[np.append(0, 1 + np.resize(rng.permutation(len(lines) - 1), count))] for lines in (one, other)
    )
    difference: Floats = first - second
    return difference


@dataclass(frozen=True, kw_only=True)
class Level:
    """The least compute with which each side reaches one loss."""

    loss: float
    baseline_flops: float
    candidate_flops: float
    multiplier: Estimate


@dataclass(frozen=True, kw_only=True)
class Multiplier:
    """The baseline's compute over the candidate's, at equal loss. Above 1, the candidate is the better."""

    approach: str  # "isoflop", "surface" or "trend"
    overall: Estimate  # the geometric mean over the levels
    per_decade: Estimate | None  # the factor it changes by for 10× the baseline's compute
    levels: tuple[Level, ...] = field(repr=False)  # the losses that both reach, from the highest down


@dataclass(frozen=True, eq=False)
class BestLoss:
    """The lowest loss that each amount of compute buys, as far as runs vouch for it."""

    flops: Floats  # rising
    losses: Floats  # a line for the fit, then one for each resample

    def log_flops(self, levels: Floats) -> Floats:
        """ln C at which each line reaches each loss."""
        x = np.log(self.flops)
        # Where noise makes a curve rise, sorting it is the nearest falling one (a monotone rearrangement).
        depths = np.sort(-np.log(self.losses), axis=1)
        overall = (x[-1] - x[0]) / (depths[0, -1] - depths[0, 0])
        lines, found = np.arange(len(depths)), []
        for depth in -np.log(levels):
            inside = np.clip(depth, depths[:, 0], depths[:, -1])
            i = np.clip((depths < depth).sum(axis=1), 1, x.size - 1)
            before, after = depths[lines, i - 1], depths[lines, i]
            share = (inside - before) / np.maximum(after - before, 1e-300)
            # A resample may end just short of a loss that the fit reaches.
            found.append(x[i - 1] + share * (x[i] - x[i - 1]) + overall * (depth - inside))
        return np.stack(found, axis=1)

    def summary(self) -> dict[str, Floats]:
        ends = zip(("low", "high"), band(self.losses[1:].T), strict=True) if len(self.losses) > 1 else ()
        return {"flops": self.flops, "loss": self.losses[0], **dict(ends)}


def best_losses(analysis: Analysis, resamples: int, rng: np.random.Generator) -> dict[str, BestLoss]:
    """The curve by each approach that gives a falling one."""
    curves = _curves(analysis, resamples, rng)
    return {name: curve for name, curve in curves if curve.losses[0, -1] < curve.losses[0, 0] * (1 - 1e-9)}


def multiplier(
    approach: str, baseline: BestLoss, candidate: BestLoss, rng: np.random.Generator
) -> Multiplier | None:
    """None where no loss is reached by both."""
    highest = min(baseline.losses[0].max(), candidate.losses[0].max())
    lowest = max(baseline.losses[0].min(), candidate.losses[0].min())
    if lowest >= highest:
        return None
    losses = np.geomspace(highest, lowest, LEVELS)
    costs, rivals = baseline.log_flops(losses), candidate.log_flops(losses)
    gains = difference_of(costs, rivals, rng)
    per_decade = None
    if np.ptp(costs[0]) >= math.log(LEAST_SPAN):
        per_decade = estimate(_exp(math.log(10) * fit_lines(costs[0], gains, np.ones(LEVELS))["a"]))
    return Multiplier(
        approach=approach,
        overall=estimate(_exp(gains.mean(axis=1))),
        per_decade=per_decade,
        levels=tuple(
            Level(
                loss=float(loss),
                baseline_flops=math.exp(cost),
                candidate_flops=math.exp(rival),
                multiplier=estimate(_exp(gain)),
            )
            for loss, cost, rival, gain in zip(losses, costs[0], rivals[0], gains.T, strict=True)
        ),
    )


def _exp(logs: Floats) -> Floats:
    values: Floats = np.exp(logs.clip(-200, 200))
    return values


def _curves(analysis: Analysis, resamples: int, rng: np.random.Generator) -> Iterator[tuple[str, BestLoss]]:
    from ..classic.isoflop import bottom_losses, valley_rows  # late, so that plots need no Numba

    with suppress(InputError):  # the analysis's own warnings say why there are no valleys
        flops, losses = bottom_losses(**valley_rows(analysis.runs), resamples=resamples, rng=rng)
        if flops.size > 1:
            yield "isoflop", _through(flops, losses)
    curve = _along_frontier(analysis) if analysis.has_surface and not analysis.poor_fit else None
    if curve:
        yield "surface", curve
    trend = analysis.trends.get("flops")
    if trend:
        flops = np.geomspace(trend.points["x"].min(), trend.points["x"].max(), _POINTS)
        yield "trend", BestLoss(flops, _laws(trend).loss(flops))


def _laws(fit: LawFit) -> Any:
    """The fit's law and its resamples, as a column."""
    return fit.law.with_values(
        {name: lines_of(x, fit.samples, name)[:, None] for name, x in fit.values.items()}
    )


def _through(flops: Floats, losses: Floats) -> BestLoss:
    """A curve through every bottom, which assumes no law. Between them it bends as they do on the whole."""
    x, y = np.log(flops / flops[0]), np.log(losses)
    steps = np.linspace(0, x.size - 1, (x.size - 1) * math.ceil(_POINTS / x.size) + 1)
    weights = np.maximum(1 - np.abs(steps - np.arange(x.size)[:, None]), 0)  # of straight lines
    between = x @ weights
    curvature = np.polyfit(x, y.T, 2)[0] if x.size > 2 else np.zeros(len(y))
    return BestLoss(
        flops[0] * np.exp(between), np.exp(y @ weights + curvature[:, None] * (between**2 - x**2 @ weights))
    )


def _along_frontier(analysis: Analysis) -> BestLoss | None:
    """The surface's loss at its best size, where that is no extrapolation in size, compute or loss."""
    assert analysis.surface
    N, _, C, loss = measures(analysis.runs.rows)
    law, frontier = analysis.surface.law, analysis.frontiers["surface"]
    flops = np.geomspace(C.min(), C.max(), 1000)
    best = frontier.params(flops)
    flops = flops[
        (N.min() <= best)
        & (best <= N.max())
        & (law.loss(best, flops / analysis.runs.cost(best)) >= loss.min())
    ]
    if flops.size < 2:
        return None
    flops = np.geomspace(flops[0], flops[-1], _POINTS)
    laws = _laws(analysis.surface)
    sizes = laws.best_size(flops, analysis.runs.cost)
    return BestLoss(flops, laws.loss(sizes, flops / analysis.runs.cost(sizes)))


def by_merit(found: list[Multiplier]) -> list[Multiplier]:
    """The valleys lead, as they assume least, unless they lack an interval or cover little of the range.

    The best runs stand in only where nothing else has an interval.
    """
    fitted = [x for x in found if x.approach != "trend"]
    if not any(x.overall.interval for x in fitted):
        fitted += [x for x in found if x.approach == "trend" and (x.overall.interval or not fitted)]
    spans = {x.approach: math.log(x.levels[0].loss / x.levels[-1].loss) for x in fitted}
    return sorted(fitted, key=lambda x: (not x.overall.interval, 2 * spans[x.approach] < max(spans.values())))
