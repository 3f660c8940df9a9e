"""What a fit takes and returns, and the bootstrap behind its intervals, for a law of any form.

Every fit keeps its resamples in `samples`, an array for each constant, so that any prediction can
be given an interval. With no resamples, `samples` and `intervals` are empty.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, get_args

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, Interval, Ints, Samples, floats, positive
from ..errors import InputError
from ..findings import Table, interval_name, span
from .forms import LawForm

Objective = Literal["huber", "squared", "log-squared"]
Resampling = Literal["noise", "rows", "runs"]
TAIL = 0.025
SIGMAS_95 = 1.96  # from the middle of a normal variable's 95% interval to an end
MAX_RESAMPLES = 100_000
POOR_FIT = 0.03  # the root mean square of log residuals
MAD_TO_SIGMA = 1.4826  # a normal variable's standard deviation over its median absolute value
OUTLIER_SIGMAS = 4.0


logger = logging.getLogger(__name__)
HUBER_DELTA = 1e-3
MANY_ROWS = 50  # from here on rows are resampled; fewer get fresh noise
FEWEST_RUNS = 5  # a law bends to the offsets of fewer, and resampling them covers far under 95%
EXACT, CLOSE = 1e-13, 1e-7  # tolerances: of a fit, and of a resample


def intervals_of(samples: Samples) -> dict[str, Interval]:
    """The central 95% of each constant's resamples."""
    if not samples:
        return {}
    low, high = np.quantile(np.stack(list(samples.values())), (TAIL, 1 - TAIL), axis=1).tolist()
    return dict(zip(samples, zip(low, high, strict=True), strict=True))


def band(predictions: Floats) -> tuple[Floats, Floats]:
    """The central 95% along the last axis. A resample with no answer counts as infinite."""
    ordered, rank = np.sort(predictions), int(TAIL * predictions.shape[-1])
    low, high = (
        np.where(np.isnan(end), np.inf, end)[()] for end in (ordered[..., rank], ordered[..., -1 - rank])
    )
    return low, high


def robust_scale(residuals: Floats, fitted: int) -> float:
    """The noise's standard deviation, unmoved by outliers. A robust fit zeroes `fitted` residuals."""
    sizes = np.sort(np.abs(residuals))[fitted:]
    return MAD_TO_SIGMA * float(np.median(sizes)) if sizes.size else 0.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Estimates:
    """Fitted values with their 95% intervals."""

    intervals: dict[str, Interval] = field(default_factory=dict)
    samples: Samples = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if len({len(x) for x in self.samples.values()}) > 1:
            raise ValueError("its constants have different numbers of resamples")

    @property
    def values(self) -> dict[str, float]:
        raise NotImplementedError

    def to_frame(self) -> Any:
        """A pandas table of the values, and the ends of their intervals."""
        import pandas as pd

        ends = pd.DataFrame(self.intervals, index=["low", "high"]).T
        return pd.DataFrame({"value": self.values}).join(ends).dropna(axis=1, how="all")

    def _repr_html_(self) -> str:
        return str(self.to_frame().to_html(float_format="{:.4g}".format))

    def _resampled(self) -> Samples:
        if not self.samples:
            raise InputError(
                "This fit has no resamples, so it gives no intervals. Fit it with resamples above 0."
            )
        return self.samples


@dataclass(frozen=True, kw_only=True, eq=False)
class LawFit(Estimates):
    """A law of any form, fitted."""

    law: LawForm

    @property
    def values(self) -> dict[str, float]:
        return self.law.values

    def loss_interval(self, *inputs: ArrayLike, **named: ArrayLike) -> tuple[Floats, Floats]:
        """The interval of the law's loss. One run's own noise comes on top."""
        return band(self.resampled_losses(*inputs, *named.values()))

    def resampled_losses(self, *inputs: ArrayLike) -> Floats:
        """Under each resampled law, along a new last axis."""
        return self.law.with_values(self._resampled()).loss(*(floats(x)[..., None] for x in inputs))

    def constants_table(self, title: str, notes: Sequence[str], on_bound: Sequence[str] = ()) -> Table:
        rows = []
        for name, value in self.values.items():
            text = f"{value:.6g}, on its bound" if name in on_bound else f"{value:.6g}"
            rows.append((name, text, span(self.intervals.get(name))))
        return Table(title, ("", "Value", interval_name(False)), rows, notes)


@dataclass(frozen=True, kw_only=True, eq=False)
class SolvedFit(LawFit):
    """A law at the optimum of an objective, as `fit_at` gives it."""

    objective: float
    on_bound: tuple[str, ...]  # the constants whose optimum is on a bound
    resampling: Resampling | None


def checked_columns(**named: ArrayLike) -> list[Floats]:
    """Positive, finite vectors of one length."""
    arrays = [positive_column(name, values) for name, values in named.items()]
    if any(array.ndim != 1 or array.size != arrays[0].size for array in arrays):
        shapes = ", ".join(f"{name} {array.shape}" for name, array in zip(named, arrays, strict=True))
        raise InputError(f"Give one value a run in each list. Their shapes are {shapes}.")
    if not arrays[0].size:
        raise InputError("There are no runs to fit.")
    return arrays


def positive_column(name: str, values: ArrayLike) -> Floats:
    return positive(name, values, remedy="Leave that row out; read_runs does so for a whole table.")


def group_codes(groups: ArrayLike, rows: int) -> Ints:
    """Number the labels from 0 in the order they first appear, so that their spelling changes nothing."""
    labels = np.asarray(groups)
    if labels.shape != (rows,):
        raise InputError(f"groups needs one label for each of the {rows} rows; its shape is {labels.shape}.")
    codes: dict[Any, int] = {}
    return np.array([codes.setdefault(label, len(codes)) for label in labels.tolist()], dtype=np.int64)


def check_resamples(resamples: int, seed: int) -> None:
    if not isinstance(resamples, Integral) or not 0 <= resamples <= MAX_RESAMPLES:
        raise InputError(f"resamples must be a whole number from 0 to {MAX_RESAMPLES:,}, not {resamples}.")
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"seed must be a whole number, 0 or more, not {seed}.")


def check_choice(name: str, value: object, choices: Any) -> None:
    """`choices` is a Literal type."""
    if value not in get_args(choices):
        raise InputError(f"{name} must be one of {', '.join(get_args(choices))}; not {value!r}.")


Fit = TypeVar("Fit", bound=SolvedFit)


class Variation(NamedTuple):
    """What start i is fitted to: `targets[i]`, or `draws` groups drawn with `keys[i]`, or else the rows."""

    targets: Floats = np.empty((0, 0))
    groups: Ints = np.empty(0, dtype=np.int64)
    keys: Ints = np.empty(0, dtype=np.int64)
    draws: int = 0


class Solver(Protocol):
    """A form and a table. A point holds the constants in the solver's own units, then the objective."""

    log_loss: Floats  # of each row
    free: int  # constants
    delta: float  # where the Huber loss turns straight

    def linearise(self, point: Floats) -> tuple[Floats, Floats]:
        """The fitted ln loss of each row, and its derivatives in the free constants."""

    def targets(self, log_loss: Floats) -> Floats:
        """Losses as `descend` takes them."""

    def descend(self, points: Floats, tolerance: float, variation: Variation) -> None:
        """Move each point to the nearest optimum."""

    def values(self, point: Floats) -> Samples:
        """The constants at a point, or at a column of them."""

    def law_at(self, point: Floats) -> Any: ...

    def on_bound(self, point: Floats) -> tuple[str, ...]: ...


def fit_at(
    kind: type[Fit],
    solver: Solver,
    optima: Floats,
    groups: Ints | None,
    resamples: int,
    seed: int,
    **own: Any,
) -> Fit:
    """The fit at the first of `optima`, with its resamples. `own` are the further fields of its `kind`."""
    resampling, samples = bootstrap(solver, optima, groups, resamples, seed)
    best = optima[0]
    return kind(
        law=solver.law_at(best),
        objective=float(best[-1]),
        on_bound=solver.on_bound(best),
        resampling=resampling,
        intervals=intervals_of(samples),
        samples=samples,
        **own,
    )


def bootstrap(
    solver: Solver, optima: Floats, groups: Ints | None, count: int, seed: int
) -> tuple[Resampling | None, Samples]:
    """Refits that start from each of `optima` in turn; none where nothing shows how large the noise is.

    `groups` numbers each row's run.
    """
    from ..jit.compiler import in_parallel  # late, so that a saved fit loads without Numba

    n = solver.log_loss.size
    runs = n if groups is None else int(groups.max()) + 1
    how: Resampling = "rows" if n >= MANY_ROWS else "noise"
    enough = n > solver.free
    if runs < n:
        how, enough = "runs", runs >= FEWEST_RUNS
    if not (count and enough):
        return None, {}
    rng = np.random.default_rng(seed)
    if how == "noise":
        variation = Variation(targets=solver.targets(_with_fresh_noise(solver, optima[0], count, rng)))
    elif how == "runs" and groups is not None:
        variation = Variation(groups=groups, keys=rng.integers(2**63, size=count), draws=runs)
    else:
        # A resample holds fewer distinct rows than the table, which overstates the spread by an amount
        # that grows with constants over rows. A few more draws undo that (see bench/coverage.py).
        keys = rng.integers(2**63, size=count)
        variation = Variation(groups=np.arange(n), keys=keys, draws=n + 3 * solver.free)
    if n * count > 1e8:
        logger.info(f"Refitting {n:,} rows {count:,} times for the intervals. Fewer resamples are quicker.")
    points = optima[np.arange(count) % len(optima)]

    def refit(start: int, stop: int) -> None:
        part = variation._replace(targets=variation.targets[start:stop], keys=variation.keys[start:stop])
        solver.descend(points[start:stop], CLOSE, part)

    in_parallel(refit, count, grain=1 + 30_000 // (n + 50))
    return how, solver.values(points.T)


def _with_fresh_noise(solver: Solver, best: Floats, count: int, rng: np.random.Generator) -> Floats:
    """A dozen residuals give only a rough idea of the noise, so every resample first draws a noise level that
    could have left them, and then the noise itself. This is what widens a normal interval into Student's.
    """
    fitted, jacobian = solver.linearise(best)
    residuals = solver.log_loss - fitted
    if solver.delta < math.inf:  # an outlier that does not move the fit should not widen it
        limit = OUTLIER_SIGMAS * max(robust_scale(residuals, solver.free), HUBER_DELTA)
        residuals = residuals.clip(-limit, limit)
    noise: Floats = draw_noise(residuals, jacobian, solver.delta, count, rng).clip(-5, 5)
    return fitted + noise


def exceeds(squares: float, dof: float, noise_squares: float, noise_dof: float) -> bool:
    """Whether one sum of squares is clearly more than another's noise explains: an F test, near 5%."""
    if dof <= 0 or noise_dof <= 0:
        return False
    dof = max(dof, 1)
    allowed = math.exp(1.645 * math.sqrt(2 / dof + 2 / noise_dof) + 1 / noise_dof - 1 / dof)
    return squares / dof > allowed * noise_squares / noise_dof


def draw_levels(squares: float, dof: float, count: int, rng: np.random.Generator) -> Floats:
    """Standard deviations that could have left this sum of squares on these degrees of freedom."""
    return np.sqrt(squares / rng.chisquare(dof, count))


def draw_noise(
    residuals: Floats, jacobian: Floats, delta: float, count: int, rng: np.random.Generator
) -> Floats:
    """`count` vectors of noise like that behind the residuals of a Huber fit with this Jacobian."""
    n, fitted = jacobian.shape
    left = residuals - jacobian @ np.linalg.lstsq(jacobian, residuals)[0]
    dof = n - fitted
    seen = math.sqrt(left @ left / (dof + 1))  # with the 1, bench/coverage.py centres on 95%
    # A Huber fit strays from the least-squares one by an amount that the residuals already show.
    # Only the rest of its variance is in doubt.
    doubtful = _efficiency(delta / (seen + 1e-300))
    levels = seen * np.sqrt(doubtful * draw_levels(dof, dof, count, rng) ** 2 + 1 - doubtful)
    noise: Floats = levels[:, None] * rng.standard_normal((count, n))
    return noise


def _efficiency(k: float) -> float:
    """The variance of least squares over that of a Huber fit, for normal noise and δ = k·σ."""
    k = min(k, 10.0)
    inside = math.erf(k / math.sqrt(2))
    density = math.exp(-k * k / 2) / math.sqrt(2 * math.pi)
    return inside**2 / (inside - 2 * k * density + k * k * (1 - inside))
