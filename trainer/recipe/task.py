"""What a model learns. `engine.examples` makes each task's batches."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ...core.architecture import addition_gpt
from ..data.names import ADDITION_SYMBOLS
from .spec import Spec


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
