"""What a law is, with the surface of Hoffmann et al. 2022 and the forms nearest to it.

A subclass is a form; an instance, with its constants, is a law of that form.
A form needs only its constants as fields, `inputs`, `formula`, `bounds` and `loss`: that is enough to
fit and resample it. To be sized it also needs `as_surface`. The other methods have numerical defaults,
which a form replaces where it knows better.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, floats
from ..models.flops import FlopCount

SPAN = 80.0  # no search for a root looks further than this many e-folds: 35 orders of magnitude
_MAX_STEPS = 200

_STEP = 1e-4  # in ln N or ln D, for central differences


LOG_LIMIT = 200  # a resample that barely identifies the law can name any size; this keeps it finite
PUBLISHED_DECAY = {"rd_star": 15.388, "rn_star": 5.310}  # of the worth of repeats, by Muennighoff et al.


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


FLOOR, SCALE, EXPONENT = Bounds(0, math.inf), Bounds(1e-30, 1e100, log=True), Bounds(1e-3, 5.0)


@dataclass(frozen=True)
class Law(LawForm):
    """Loss as a function of parameters N and training tokens D."""

    E: float
    A: float
    B: float
    alpha: float
    beta: float

    inputs = ("params", "tokens")
    formula = "L = {E} + {A}/N^{alpha} + {B}/D^{beta}"
    bounds: ClassVar = {"E": FLOOR, "A": SCALE, "B": SCALE, "alpha": EXPONENT, "beta": EXPONENT}

    def loss(self, N: ArrayLike, D: ArrayLike) -> Floats:
        return self.E + self.A / floats(N) ** self.alpha + self.B / floats(D) ** self.beta

    @property
    def a(self) -> float:
        """The exponent in N* ∝ C^a."""
        return self.beta / (self.alpha + self.beta)

    def terms_for(self, loss: Any) -> Any:
        """What A/N^α + B/D^β comes to at a loss."""
        return loss - self.E

    def as_surface(self) -> Self:
        return self

    def is_surface_at(self, N: Floats, D: Floats, *limits: Floats) -> bool:
        return True

    def params_needed(self, loss: Floats, D: Floats, *limits: Floats) -> Floats:
        left = self.terms_for(loss) - self.B / D**self.beta
        N: Floats = (self.A / np.where(left > 0, left, np.nan)) ** (1 / self.alpha)
        return N

    def tokens_suiting(self, N: Floats, count: FlopCount) -> Floats:
        tokens: Floats = np.exp(self._log_tokens_suiting(np.log(N), count.slope(N)))
        return tokens

    def _log_tokens_suiting(self, log_n: Any, slope: Any) -> Any:
        """At the optimum, αA/N^α = βB/D^β times the slope of the FLOP count in N."""
        return (np.log(slope * self.beta * self.B / (self.alpha * self.A)) + self.alpha * log_n) / self.beta

    def frontier_line(self, scale: float, power: float) -> dict[str, Any]:
        """ln N* = intercept + a ln C, where a token costs scale · N^power FLOPs."""
        a = self.beta / (self.alpha + power * self.beta)
        return {"a": a, "intercept": -a * (self._log_tokens_suiting(0, power) + np.log(scale))}

    def best_size(self, C: ArrayLike, count: FlopCount) -> Floats:
        line, log_c = self.frontier_line(*count.leading), np.log(floats(C))
        log_n = np.clip(line["intercept"] + line["a"] * log_c, -LOG_LIMIT, LOG_LIMIT)
        for _ in range(0 if count.is_power else 30):  # Newton's method bends the line to the count
            N = np.exp(log_n)
            slope = count.slope(N)
            excess = np.log(count(N)) + self._log_tokens_suiting(log_n, slope) - log_c
            step = excess / (slope + (self.alpha + (1 - slope) * (1 - count.exponent / slope)) / self.beta)
            log_n = np.clip(log_n - step, -LOG_LIMIT, LOG_LIMIT)
            if not (abs(step) > 1e-6).any():
                break
        size: Floats = np.exp(log_n)
        return size


@dataclass(frozen=True)
class CoupledLaw(Law):
    """A surface whose two terms act together. With k = 1 it is Chinchilla's, and with E = 0 Kaplan's.

    k changes a budget's loss and not its best size, so the surface's closed forms size this law too.
    """

    k: float = 1.0

    formula = "L = {E} + ({A}/N^{alpha} + {B}/D^{beta})^{k}"
    bounds: ClassVar = {**Law.bounds, "k": Bounds(0.05, 5.0)}

    def loss(self, N: ArrayLike, D: ArrayLike) -> Floats:
        return self.E + (self.A / floats(N) ** self.alpha + self.B / floats(D) ** self.beta) ** self.k

    def terms_for(self, loss: Any) -> Any:
        return (loss - self.E) ** (1 / self.k)


@dataclass(frozen=True)
class OneVariableLaw(LawForm):
    """A power law with a floor, in parameters, tokens or FLOPs alone."""

    E: float
    A: float
    alpha: float

    inputs = ("x",)
    formula = "L = {E} + {A}/x^{alpha}"
    bounds: ClassVar = {"E": FLOOR, "A": SCALE, "alpha": EXPONENT}

    def loss(self, x: ArrayLike) -> Floats:
        return self.E + self.A / floats(x) ** self.alpha


@dataclass(frozen=True)
class LadderLaw(LawForm):
    """A one-variable law asked about a model: what a ladder of runs can say, which names no best size."""

    E: float
    A: float
    alpha: float
    variable: str  # "params", "tokens" or "flops"
    count: FlopCount

    inputs = ("params", "tokens")
    formula = OneVariableLaw.formula
    bounds: ClassVar = OneVariableLaw.bounds
    has_best_size = False

    def x(self, N: ArrayLike, D: ArrayLike) -> Any:
        if self.variable == "flops":
            return self.count(N) * floats(D)
        return N if self.variable == "params" else D

    def loss(self, N: ArrayLike, D: ArrayLike) -> Floats:
        return OneVariableLaw(self.E, self.A, self.alpha).loss(self.x(N, D))


PRESETS = {
    "chinchilla": Law(1.69, 406.4, 410.7, 0.34, 0.28),  # Hoffmann et al. 2022, as printed
    "sardana": Law(1.69, 406.4, 410.7, 0.336, 0.283),  # Sardana et al. 2023
    "epoch": Law(1.817218, 477.826, 2143.42, 0.347311, 0.367172),  # Besiroglu et al. 2024
    # Muennighoff et al. 2023: the surface under their repeated-data law
    "muennighoff": Law(math.exp(0.6254804), math.exp(6.255414), math.exp(7.3049974), 0.3526596, 0.3526596),
}
CHINCHILLA = PRESETS["chinchilla"]


def chinchilla_loss(
    N: ArrayLike,
    D: ArrayLike,
    E: ArrayLike = CHINCHILLA.E,
    A: ArrayLike = CHINCHILLA.A,
    B: ArrayLike = CHINCHILLA.B,
    alpha: ArrayLike = CHINCHILLA.alpha,
    beta: ArrayLike = CHINCHILLA.beta,
) -> Floats:
    """E + A/N^α + B/D^β, broadcast over every argument."""
    constants: Any = map(floats, (E, A, B, alpha, beta))
    return Law(*constants).loss(N, D)


def formula_text(law: LawForm, variable: str | None = None) -> str:
    """With its constants, and the letter of the `variable` of a one-variable law."""
    letter = {"params": "N", "tokens": "D", "flops": "C"}.get(str(variable))
    return law.formula.replace("/x^", f"/{letter}^").format(
        **{name: f"{x:.4g}" for name, x in law.values.items()}
    )
