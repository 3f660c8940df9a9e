"""What a fit takes and returns. Nothing here needs Numba, so a saved fit loads quickly.

Every fit keeps its resamples in `samples`, an array for each constant, so that any prediction can
be given an interval. With no resamples, `samples` and `intervals` are empty.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, Interval, Ints, Samples, floats, positive
from ..errors import InputError
from ..findings import Table
from ..quantities import interval_name, span
from .forms import LawForm

Objective = Literal["huber", "squared", "log-squared"]
Resampling = Literal["noise", "rows", "runs"]
TAIL = 0.025
MAX_RESAMPLES = 100_000
POOR_FIT = 0.03  # the root mean square of log residuals
MAD_TO_SIGMA = 1.4826  # a normal variable's standard deviation over its median absolute value
OUTLIER_SIGMAS = 4.0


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
    """A law at the optimum of an objective, as `bootstrap.fit_at` gives it."""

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
