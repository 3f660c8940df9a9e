"""The learning rate, batch size and weight decay for an answer, where there is evidence for them."""

from dataclasses import dataclass, field
from typing import Any

from ..analysis.hyperparameters import HyperparameterFits
from ..arrays import Floats
from ..models.family import Build


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """Each is None where the runs do not support it, and else has the shape of the question."""

    lr: Any = None
    batch_size: Any = None
    weight_decay: Any = None
    intervals: dict[str, tuple[Floats, Floats]] = field(default_factory=dict)  # of the best value
    near_best: dict[str, tuple[Floats, Floats]] = field(default_factory=dict)  # costs under 0.25% of loss
    batch_unit: str  # "sequences" or "tokens"
    context: int | None  # tokens in a sequence of the runs, where they show it
    source: str  # "trials", or a study's "recipe"

    @property
    def values(self) -> dict[str, Any]:
        return {
            name: x for name in ("lr", "batch_size", "weight_decay") if (x := getattr(self, name)) is not None
        }


def by_trials(fits: HyperparameterFits, N: Floats, D: Floats) -> Hyperparameters:
    values: dict[str, Any] = {name: law(N, D) for name, law in fits.laws.items()}
    return Hyperparameters(
        **values,
        intervals={name: law.interval(N, D) for name, law in fits.laws.items()},
        near_best={
            name: (values[name] * law.near_best[0], values[name] * law.near_best[1])
            for name, law in fits.laws.items()
            if law.near_best
        },
        batch_unit=fits.batch_unit,
        context=fits.context,
        source="trials",
    )


def by_recipe(build: Build) -> Hyperparameters:
    return Hyperparameters(
        lr=build.family.rate(build.architecture.size, build.batch_size, build.steps),
        batch_size=build.batch_size,
        batch_unit="sequences",
        context=build.architecture.block_size,
        source="recipe",
    )
