"""A recipe: the specs that a user's settings choose, and the rules for what they leave unset."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from ...core.architecture import Architecture, Size
from ...core.recipes import CLASSIC, LADDERS, SCALED, scaled_batch, scaled_rate, scaled_size
from ..data.names import ADDITION
from .model import Custom, Dense, Experts
from .optimizer import AdamW, Muon
from .schedule import Cosine, Linear, Schedule, Wsd
from .spec import Spec
from .task import Addition, Task, Text


@dataclass(frozen=True)
class Recipe:
    """The classic recipe. One with other rules is a subclass."""

    name: ClassVar[str] = CLASSIC

    task: Task = field(default_factory=Text)
    model: Spec = field(default_factory=Dense)
    optimizer: AdamW = field(default_factory=AdamW)
    schedule: Schedule = field(default_factory=Cosine)
    # Raise this when a change to the model, the optimiser or the data order would change a loss by
    # more than rounding. Finished cells of an older version are then kept, but no longer reused.
    version: int = 1

    @property
    def specs(self) -> tuple[Spec, ...]:
        return self.task, self.model, self.optimizer, self.schedule

    @property
    def addition(self) -> bool:
        return isinstance(self.task, Addition)

    def unused_specs(self) -> list[type[Spec]]:
        """Those with settings of their own, which here would have no effect."""
        return [spec for spec in (Text, Addition, Experts, Wsd) if spec not in map(type, self.specs)]

    def architecture(self, size: Size, vocab_size: int, block_size: int) -> Architecture:
        return Architecture(
            size, vocab_size, block_size, **self.task.architecture(), **self.model.architecture()
        )

    def usual_rate(self, size: Size) -> float:
        """A good peak learning rate for this width, and where a probe starts."""
        return float(f"{0.01 * math.sqrt(32 / size.d_model):.2g}")

    @property
    def ladder(self) -> tuple[Size, ...]:
        return LADDERS[self.name]

    def usual_size(self, d_model: int) -> Size:
        return Size.usual(d_model)

    def study_batch(self, block_size: int, scale: float) -> int | None:
        """The batch of every cell of a study with budgets from about `scale`, or None if each has its own."""
        return self.task.usual_batch(scale)[1]

    def held_out_batch(self, block_size: int, batch_size: int | None) -> int:
        assert batch_size
        return batch_size

    def rate(self, size: Size, step_tokens: int, steps: int) -> float:
        return self.usual_rate(size)

    def warmup(self, steps: int) -> int:
        return self.schedule.warmup(steps)


@dataclass(frozen=True)
class Scaled(Recipe):
    """Its batch and rate follow from each run's size and length, so it needs no probe."""

    name = SCALED
    version: int = 2

    def architecture(self, size: Size, vocab_size: int, block_size: int) -> Architecture:
        start = 0.5 if isinstance(self.optimizer, Muon) else 1.0
        return replace(
            super().architecture(size, vocab_size, block_size),
            init_std=start / math.sqrt(size.d_model),
            # Digits that stand out from their positions end the first plateau sooner.
            embedding_std=2 / math.sqrt(size.d_model) if self.addition else None,
            zero_residuals=True,
            # At the usual 10,000, most of a small head would hardly turn within a short context.
            rotary_base=block_size * max(1, size.head_dim / 16) ** 2,
        )

    def usual_size(self, d_model: int) -> Size:
        return scaled_size(d_model)

    def study_batch(self, block_size: int, scale: float) -> int | None:
        """Only the branches of a trunk must share one. It suits a budget a few times the first."""
        if not (self.schedule.branches and scale):
            return None
        return scaled_batch(block_size, 2 * math.sqrt(3 * scale), scale, 0, self.addition)

    def held_out_batch(self, block_size: int, batch_size: int | None) -> int:
        """Whatever a run's batch, so that all runs are scored on the same windows."""
        return 128 if self.task.symbols else 16 if block_size <= 128 else 64

    def rate(self, size: Size, step_tokens: int, steps: int) -> float:
        length = None if self.schedule.branches else steps
        return scaled_rate(size.d_model, step_tokens, length, self.optimizer.name, self.addition)

    def warmup(self, steps: int) -> int:
        return min(10, steps // 3) if isinstance(self.optimizer, Muon) else super().warmup(steps)


def choose_recipe(settings: Any, experts: int) -> Recipe:
    names = settings.recipe_names()
    scaled, optimizer = names["recipe"] == SCALED, Muon if names["optimizer"] == Muon.name else AdamW
    ours = Experts(experts, settings.top_k, settings.capacity) if experts > 1 else Dense()
    schedule = {Cosine.name: Cosine, Linear.name: Linear}.get(names["schedule"])
    return (Scaled if scaled else Recipe)(
        task=Addition(settings.digits) if settings.data == ADDITION else Text(),
        model=Custom(getattr(settings.model, "__name__", "custom")) if settings.model else ours,
        optimizer=optimizer(beta2=0.99, boost=2.0 if optimizer is Muon else 1.0) if scaled else optimizer(),
        schedule=schedule() if schedule else Wsd(settings.cooldown),
    )
