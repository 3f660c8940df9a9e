"""The parts of a recipe: a task, a model, an optimiser and a schedule, each with its checks and columns."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from ..errors import InputError, flag
from . import ADAMW, MUON
from .architecture import Architecture, addition_gpt

ADDITION_SYMBOLS = "0123456789+= "


class Spec:
    """One choice of task, model, optimiser or schedule. Each is a frozen dataclass."""

    selector: ClassVar[str]  # the setting that chooses it
    settings: ClassVar[tuple[str, ...]]  # those that have no effect without it
    requirement: ClassVar[str]  # ends the refusal of one of those

    def identity(self, steps: int) -> dict[str, Any]:
        """What it adds to a cell's name and record."""
        return vars(self)

    def columns(self, architecture: Architecture) -> dict[str, Any]:
        """What it adds to a cell's row of the run table."""
        return vars(self)

    def architecture(self) -> dict[str, Any]:
        """The fields of an `Architecture` that it sets."""
        return {}

    def _at_most(self, **limits: float) -> None:
        for name, limit in limits.items():
            value = getattr(self, name)
            if value > limit:
                raise InputError(f"{flag(name)} can be at most {limit}, and is {value:g}.")


class Task(Spec):
    selector = "data"
    symbols: ClassVar[str] = ""  # the vocabulary of a task that needs no corpus
    tunable: ClassVar[bool] = True  # whether short runs can rank learning rates
    stalled_above: ClassVar[float] = 0.04  # the share by which a loss can exceed its neighbours' by chance
    solved_below: ClassVar[float] = 0.0  # losses under this count as equal, in looking for stalls

    def usual_batch(self, budget: float) -> tuple[int, int]:
        """A context and batch that give a budget's models some hundreds of steps or more."""
        return (64, 16) if budget < 1e13 else (128, 16) if budget < 3e14 else (256, 64)


@dataclass(frozen=True)
class Text(Task):
    settings = ("tokenizer", "vocab_size", "block_size", "unique_tokens")
    requirement = "applies to text, and not to --data addition"

    unique_tokens: int | None = None  # a cap, in a run long enough to meet it


@dataclass(frozen=True)
class Addition(Task):
    settings, requirement, symbols = ("digits",), "needs --data addition", ADDITION_SYMBOLS
    # Its loss falls in sudden steps, at times that vary by chance, so seeds often differ threefold.
    tunable, stalled_above, solved_below = False, 9.0, 0.1

    digits: int

    def __post_init__(self) -> None:
        self._at_most(digits=15)

    def architecture(self) -> dict[str, Any]:
        return addition_gpt(self.digits)

    def usual_batch(self, budget: float) -> tuple[int, int]:
        return 3 * self.digits + 2, 128 if budget < 1e13 else 512


@dataclass(frozen=True)
class Dense(Spec):
    def columns(self, architecture: Architecture) -> dict[str, Any]:
        return {"embedding_params": architecture.embedding_params}


@dataclass(frozen=True)
class Experts(Dense):
    selector, settings, requirement = "experts", ("top_k", "capacity"), "needs --experts"

    experts: int
    top_k: int
    capacity: float

    def __post_init__(self) -> None:
        self._at_most(experts=1024, top_k=self.experts)

    def architecture(self) -> dict[str, Any]:
        return vars(self)

    def columns(self, architecture: Architecture) -> dict[str, Any]:
        return super().columns(architecture) | vars(self) | {"total_params": architecture.total_params}


@dataclass(frozen=True)
class Custom(Spec):
    """A user's own. The table shows its name, and the fingerprint in its `Counts` names its cells."""

    model: str

    def identity(self, steps: int) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class AdamW(Spec):
    """The other constants are those of `kernels.reference.adamw`."""

    name: ClassVar[str] = ADAMW

    beta2: float = 0.95
    # The rate of all but the hidden matrices, as a multiple of theirs. Without it, embeddings count as such.
    boost: float | None = None

    def identity(self, steps: int) -> dict[str, Any]:
        return {} if self == AdamW() else {"optimizer": self.name} | vars(self)

    def columns(self, architecture: Architecture) -> dict[str, Any]:
        return {"optimizer": self.name}


@dataclass(frozen=True)
class Muon(AdamW):
    """For the hidden matrices, with AdamW for the rest."""

    name = MUON

    boost: float | None = 1.0


class Schedule(Spec):
    selector = "schedule"
    name: ClassVar[str]
    warmup_share: ClassVar[float] = 0.05
    branches: ClassVar[bool] = False  # whether runs that differ only in length share a trunk

    def decay(self, step: int, warmup: int, steps: int) -> float:
        """The share of the peak rate at a step after the warm-up."""
        raise NotImplementedError

    def fork(self, steps: int) -> int:
        """The steps that this run has in common with any longer one."""
        return 0

    def warmup(self, steps: int) -> int:
        """A share of the run. In a short one that alone is so few steps that the model often stalls early:
        at 340 steps it cost 0.2 nats and made seeds differ several times as much."""
        return max(math.ceil(self.warmup_share * steps), min(100, steps // 3))

    def columns(self, architecture: Architecture) -> dict[str, Any]:
        return {"schedule": self.name} | vars(self)


@dataclass(frozen=True)
class Cosine(Schedule):
    """Reaches a tenth of the peak on the last step."""

    name = "cosine"

    def decay(self, step: int, warmup: int, steps: int) -> float:
        return 0.1 + 0.9 * (1 + math.cos(math.pi * ((step + 1 - warmup) / (steps - warmup)))) / 2


@dataclass(frozen=True)
class Linear(Schedule):
    """Holds the peak for a fifth of the run, and then falls in a straight line to zero."""

    name = "linear"

    def decay(self, step: int, warmup: int, steps: int) -> float:
        return min(1, (steps - step) / (0.8 * steps))

    def identity(self, steps: int) -> dict[str, Any]:
        return {"schedule": self.name}


@dataclass(frozen=True)
class Wsd(Schedule):
    """Warm-up, stable, decay: the peak until the fork, and a straight line from there to zero."""

    name, settings, requirement = "wsd", ("cooldown",), "needs --schedule wsd"
    branches, warmup_share = True, 0  # a trunk's warm-up cannot grow with the length of its branches

    cooldown: float  # a share of the steps

    def __post_init__(self) -> None:
        self._at_most(cooldown=0.5)

    def fork(self, steps: int) -> int:
        return steps - max(1, int(self.cooldown * steps))

    def decay(self, step: int, warmup: int, steps: int) -> float:
        return min(1, (steps - step) / (steps - self.fork(steps) + 1))

    def identity(self, steps: int) -> dict[str, Any]:
        return {"cooldown": steps - self.fork(steps)}
