"""What a law is. A subclass is a form; an instance, with its constants, is a law of that form.

A form needs only its constants as fields, `inputs`, `formula`, `bounds` and `loss`: that is enough to
fit and resample it. To be sized it also needs `as_surface`. The other methods have numerical defaults,
which a form replaces where it knows better.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats
from ..models.flops import FlopCount

SPAN = 80.0  # no search for a root looks further than this many e-folds: 35 orders of magnitude
_MAX_STEPS = 200

_STEP = 1e-4  # in ln N or ln D, for central differences


class Bounds(NamedTuple):
    low: float
    high: float
    log: bool = False  # searched on a logarithmic scale


@dataclass(frozen=True)
class LawForm:
    """Constants may be arrays, which broadcast against the inputs: that is how resampled laws are used."""

    inputs: ClassVar[tuple[str, ...]]  # the run table's columns that `loss` takes
    formula: ClassVar[str]  # with each constant's name in braces
    bounds: ClassVar[dict[str, Bounds]]  # of each constant
    has_best_size: ClassVar[bool] = True

    def loss(self, *inputs: Any, **named: Any) -> Floats:
        """Written in NumPy's arithmetic, so that the solver can trace it."""
        raise NotImplementedError

    @property
    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.bounds}

    def with_values(self, values: Mapping[str, Any]) -> Self:
        return replace(self, **values)

    # What sizing asks. `limits` are the inputs after N and D.

    def as_surface(self) -> Any:
        """A `Law` near this one. Its optimum has a closed form, from which sizing starts."""
        raise NotImplementedError

    def is_surface_at(self, N: Floats, D: Floats, *limits: Floats) -> Any:
        """Where that surface's optimum (N, D) is this law's too."""
        return False

    def floor(self, *limits: Any) -> Any:
        """The loss that no model gets below."""
        return self.as_surface().E

    def best_size(self, C: Any, count: FlopCount) -> Floats | None:
        """The compute-optimal size for C FLOPs, where the form gives it directly."""
        return None

    def tokens_suiting(self, N: Floats, count: FlopCount) -> Floats:
        """The fresh tokens for which N is the compute-optimal size."""
        tokens: Floats = self.as_surface().tokens_suiting(N, count)
        return tokens

    def log_gain_ratio(self, N: Floats, D: Floats, *limits: Floats) -> Floats:
        """ln of what 1% more parameters gains over what 1% more tokens gains."""
        up, down = np.exp(_STEP), np.exp(-_STEP)
        from_params = self.loss(N * down, D, *limits) - self.loss(N * up, D, *limits)
        from_tokens = self.loss(N, D * down, *limits) - self.loss(N, D * up, *limits)
        ratio: Floats = np.log(np.maximum(from_params, 1e-300) / np.maximum(from_tokens, 1e-300))
        return ratio

    def params_needed(self, loss: Floats, D: Floats, *limits: Floats) -> Floats:
        """The size that reaches a loss on D tokens; NaN where none does."""
        start = np.nan_to_num(self.as_surface().params_needed(loss, D), nan=1.0).clip(1, 1e15)
        N = find_root_near(lambda N: loss - self.loss(N, D, *limits), start)
        return np.where(abs(self.loss(N, D, *limits) - loss) < 1e-8 * loss, N, np.nan)


@np.errstate(all="ignore")
def find_root(
    rising: Callable[[Floats], Floats], at_zero: Floats, guess: ArrayLike, close: float = 1e-11
) -> Floats:
    """Elementwise, where in [0, SPAN] `rising` reaches zero, or the nearer end. NaN counts as below zero.

    Secant steps need far fewer calls than bisection. As in Brent's method, one that leaves the
    bracket or fails to shrink gives way to halving; or to doubling, until the root has been passed.
    """
    low, high = np.zeros_like(at_zero), np.full_like(at_zero, SPAN)
    before, f_before, done = low, at_zero, at_zero >= 0
    x = np.where(done, 0.0, guess)
    last_stride = stride = high
    for _ in range(_MAX_STEPS):
        f = rising(x)
        above = f > 0
        low, high = np.where(above, low, x), np.where(above, x, high)
        done |= (abs(f) < close) | (high - low < close / 100)
        if done.all():
            break
        secant = x - f * (x - before) / (f - f_before)
        reach = 2 * low + 2
        sound = (low < secant) & (secant < np.minimum(high, reach)) & (abs(secant - x) < last_stride / 2)
        before, f_before = x, f
        x = np.where(done, x, np.where(sound, secant, np.minimum((low + high) / 2, reach)))
        last_stride, stride = stride, abs(x - before)
    return x


@np.errstate(all="ignore")
def find_root_near(
    rising: Callable[[Floats], Floats], start: Floats, wanted: Any = True, close: float = 1e-11
) -> Floats:
    """The root of a function of positive values, on either side of `start`, which stays if not `wanted`."""
    at_start = np.where(wanted, rising(start), 0.0)
    side = np.where(at_start > 0, -1.0, 1.0)

    def outwards(distance: Floats) -> Floats:
        return side * np.nan_to_num(rising(start * np.exp(side * distance)), nan=-np.inf)

    return start * np.exp(side * find_root(outwards, side * at_start, 0.3, close))
