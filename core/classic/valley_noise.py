"""Resampling the bottoms of valleys, with fresh noise or by drawing their runs again."""

import math
from dataclasses import dataclass

import numpy as np

from ..arrays import Floats, Ints
from ..solver.estimates import draw_levels, exceeds
from .results import fit_lines
from .valleys import BOTH, SIDE, WHERE, Bottom, SharedShape, locate

_BATCH = 1_000_000  # resamples × runs in one array
_POOLED_DOF = 8  # the weight of the pooled noise level beside a valley's own residuals
_SHARES = (np.arange(50) + 0.5) / 50  # of a branch's noise, that its trunk may account for


def redraw_noise(
    bottoms: list[Bottom], shared_shape: SharedShape, x: Floats, count: int, rng: np.random.Generator
) -> Floats:
    """ln N at each bottom under fresh noise, a line a resample; none if no residual shows the noise."""
    y = np.array([bottom.where for bottom in bottoms])
    own_squares, own_dof, leverage = np.array([bottom.scatter[:3] for bottom in bottoms]).T
    squares, dof, spare = shared_shape.squares + 1e-24, shared_shape.dof, x.size - 2
    if dof + spare == 0:
        return np.empty((0, x.size))

    def off_line(variances: Floats) -> float:
        line = fit_lines(x, y, 1 / variances)
        return float(np.sum((y - line["intercept"] - line["a"] * x) ** 2 / variances))

    extra_variance = 0.0
    if exceeds(off_line(leverage), spare, squares, dof):
        # The bottoms stray from the line further than the noise within the valleys explains. Each gets
        # the same extra variance, and the valleys' residuals now say little about the whole.
        extra_variance = (off_line(leverage) / spare / (squares / dof) - 1) / np.mean(1 / leverage)
        squares, dof = min(dof, 2) * squares / dof, min(dof, 2)
    levels = draw_levels(squares + off_line(leverage + extra_variance), dof + spare, count, rng)
    normal = rng.standard_normal((count, x.size))
    own, shared = np.ones(count), np.zeros((count, x.size))
    trunk = TrunkNoise.draw(bottoms, count, rng)
    if trunk:
        levels = levels if extra_variance or trunk.levels is None else trunk.levels
        own = trunk.own
        shared = np.stack([trunk.shared(bottom, bottom.scatter.pulls) for bottom in bottoms], axis=1)
    if bottoms[0].method == "spline":
        where: Floats = np.stack([_redraw_spline(bottom, own * levels, rng) for bottom in bottoms], axis=1)
        where += levels[:, None] * (math.sqrt(extra_variance) * normal + shared)
        return where

    if own_squares.sum() > 0 and own_dof.sum() > 0:  # some budgets are noisier than others
        shares = own_squares / own_squares.sum() * own_dof.sum()
        leverage *= (shares + _POOLED_DOF) / (own_dof + _POOLED_DOF)
    # To first order a vertex moves in proportion to the noise, and so does the walls' shape.
    shapes = rng.multivariate_normal(np.zeros(2), shared_shape.covariance, count, check_valid="ignore")
    pulls = np.array([bottom.scatter.shape_pull for bottom in bottoms])
    noise = np.sqrt(own[:, None] ** 2 * leverage + extra_variance) * normal + shared + shapes @ pulls.T
    redrawn: Floats = y + levels[:, None] * noise
    return redrawn


def _redraw_spline(bottom: Bottom, levels: Floats, rng: np.random.Generator) -> Floats:
    profile, found = bottom.profile, []
    for batch in np.array_split(levels, 1 + levels.size * profile.sizes.size // _BATCH):
        counts = np.tile(profile.counts, (batch.size, 1))
        noise = rng.standard_normal(counts.shape) * batch[:, None] / np.sqrt(counts)
        found.append(locate(profile.sizes, profile.heights + noise, counts, bottom.method, bottom.depth))
    return np.concatenate(found)[:, WHERE]


def redraw_runs(bottoms: list[Bottom], count: int, rng: np.random.Generator) -> Floats:
    """What `locate` finds, for each resample and valley. Trunks are drawn once for all the valleys."""
    times = None
    if share_trunks(bottoms):
        trunks = trunk_count(bottoms)
        times = rng.multinomial(trunks, np.full(trunks, 1 / trunks), count)
    return np.stack([_redraw_valley(bottom, times, count, rng) for bottom in bottoms], axis=1)


def _redraw_valley(bottom: Bottom, times: Ints | None, count: int, rng: np.random.Generator) -> Floats:
    profile, found = bottom.profile, []
    runs, sizes = profile.run_sizes.size, profile.sizes.size
    for lines in np.array_split(np.arange(count), 1 + count * runs // _BATCH):
        batch = lines.size
        if times is None:
            drawn, weights = rng.integers(runs, size=(batch, runs)), np.ones((batch, runs))
        else:
            drawn, weights = np.arange(runs), times[lines][:, profile.run_trunks].astype(np.float64)
        lost = ~weights.any(axis=1)  # none of this valley's trunks came up
        weights[lost] = 1
        cells = (profile.run_sizes[drawn] + sizes * np.arange(batch)[:, None]).ravel()
        counts, totals = (
            np.bincount(cells, values.ravel(), batch * sizes).reshape(batch, sizes).astype(np.float64)
            for values in (weights, weights * profile.run_heights[drawn])
        )
        found.append(
            locate(profile.sizes, totals / np.maximum(counts, 1), counts, bottom.method, bottom.depth)
        )
        found[-1][lost, SIDE] = BOTH
    return np.concatenate(found)


@dataclass(frozen=True, eq=False)
class TrunkNoise:
    """Noise that the branches of one trunk share.

    A cool-down branch ends at its own budget, but most of its training, and so of its luck, is its trunk's:

        noise = σ·(√share · the trunk's + √(1 − share) · the branch's own)

    The share is unknown. Each resample draws a share and a σ that could have left the valleys' residuals.
    """

    levels: Floats | None  # σ for each resample; None where the valleys leave no residual
    own: Floats  # √(1 − share) for each resample
    offsets: Floats  # √share · a normal draw, for each resample and trunk

    @classmethod
    def draw(cls, bottoms: list[Bottom], count: int, rng: np.random.Generator) -> "TrunkNoise | None":
        """None where no trunk has a branch in two of these valleys."""
        if not share_trunks(bottoms):
            return None
        trunks = trunk_count(bottoms)
        picks, levels = rng.integers(_SHARES.size, size=count), None
        dof = sum(bottom.scatter.dof for bottom in bottoms)
        if dof:
            squares, odds = _likelihood(bottoms, trunks, dof)
            picks = rng.choice(_SHARES.size, count, p=odds / odds.sum())
            levels = np.sqrt(squares[picks]) * draw_levels(1.0, dof, count, rng)
        offsets = np.sqrt(_SHARES[picks, None]) * rng.standard_normal((count, trunks))
        return cls(levels, np.sqrt(1 - _SHARES[picks]), offsets)

    def shared(self, bottom: Bottom, pull: Floats) -> Floats:
        """How the trunks' noise moves something that each size's height pulls this much, were σ 1."""
        profile = bottom.profile
        by_run = (pull / profile.counts)[profile.run_sizes]
        return self.offsets @ np.bincount(profile.run_trunks, by_run, self.offsets.shape[1])


def share_trunks(bottoms: list[Bottom]) -> bool:
    trunks = np.concatenate([bottom.profile.run_trunks for bottom in bottoms])
    return np.unique(trunks).size < trunks.size


def trunk_count(bottoms: list[Bottom]) -> int:
    return 1 + max(int(bottom.profile.run_trunks.max()) for bottom in bottoms)


def _likelihood(bottoms: list[Bottom], trunks: int, dof: int) -> tuple[Floats, Floats]:
    """At each share: the residuals' sum of squares in units of σ², and their restricted likelihood."""
    overlap, seen = np.zeros((trunks, trunks)), np.zeros(trunks)
    for bottom in bottoms:
        profile, window = bottom.profile, bottom.window
        runs = (window.start <= profile.run_sizes) & (profile.run_sizes < window.stop)
        x = np.log(profile.sizes[profile.run_sizes[runs]]) - bottom.where
        parabola = np.linalg.qr(np.vander(x, 3))[0]
        members = profile.run_trunks[runs, None] == np.arange(trunks)
        left = members - parabola @ (parabola.T @ members)  # what each trunk's noise leaves in the residuals
        overlap += left.T @ left
        seen += profile.run_heights[runs] @ left
    # Along these directions the residuals are independent, with variance σ²·(1 − share + share·gain).
    gains, directions = np.linalg.eigh(overlap)
    gains, directions = gains[gains > 1e-9], directions[:, gains > 1e-9]
    parts = (seen @ directions) ** 2 / gains
    rest = max(sum(bottom.scatter.squares for bottom in bottoms) - parts.sum(), 1e-24)
    variances = 1 - _SHARES[:, None] + _SHARES[:, None] * gains
    squares = (parts / variances).sum(axis=1) + rest / (1 - _SHARES)
    cost = np.log(variances).sum(axis=1) + (dof - gains.size) * np.log(1 - _SHARES)
    cost += dof * np.log(squares)
    return squares, np.exp((cost.min() - cost) / 2)
