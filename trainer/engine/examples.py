"""What each task trains on and is scored on, as rows of context + 1 tokens."""

import torch
from torch import Tensor

from ...core.models.specs import Addition
from ..cell import Cell
from ..data.addition import Sums
from ..data.corpus import Corpus, Split


class Windows:
    def __init__(self, cell: Cell, corpus: Corpus) -> None:
        self.tokens, self.seed = corpus.tokens(), cell.seed
        self.validation = (corpus.validation or corpus).tokens()
        self.split = Split(
            corpus.length, cell.block_size, cell.eval_windows, cell.unique_tokens, corpus.validation_length
        )

    def training(self, start: int, stop: int) -> Tensor:
        """The rows at these places in the run's order."""
        return torch.from_numpy(self.split.read(self.tokens, self.split.training(start, stop, self.seed)))

    def held_out(self) -> Tensor:
        return torch.from_numpy(self.split.read(self.validation, self.split.held_out()))


def open_examples(cell: Cell, corpus: Corpus | None, device: str) -> Windows | Sums:
    if isinstance(task := cell.recipe.task, Addition):
        return Sums(task.digits, cell.seed, cell.eval_windows, device)
    assert corpus
    return Windows(cell, corpus)
