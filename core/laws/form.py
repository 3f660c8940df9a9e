"""What a law is. A subclass is a form; an instance, with its constants, is a law of that form.

A form needs only its constants as fields, `inputs`, `formula`, `bounds` and `loss`: that is enough to
fit and resample it. To be sized it also needs `as_surface`. The other methods have numerical defaults,
which a form replaces where it knows better.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ..arrays import Floats
from ..models.flops import FlopCount
from .roots import find_root_near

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
