"""A one-variable law asked about a model: what a ladder of runs can say, which names no best size."""

from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import ArrayLike

from ..arrays import Floats, floats
from ..models.flops import FlopCount
from .form import LawForm
from .one_variable import OneVariableLaw


@dataclass(frozen=True)
class LadderLaw(LawForm):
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
        return (
            self.count(N) * floats(D) if self.variable == "flops" else N if self.variable == "params" else D
        )

    def loss(self, N: ArrayLike, D: ArrayLike) -> Floats:
        return OneVariableLaw(self.E, self.A, self.alpha).loss(self.x(N, D))
