"""Turning a size and a budget into a cell, under one study's settings and data."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from ...core.errors import InputError
from ...core.models.architecture import Architecture, Size
from ...core.models.recipe import scaled_batch
from ...core.models.specs import Text
from ...core.quantities import format_count, format_flops
from ..cell import Cell, Counts, built_in_counts
from ..data.corpus import Split
from .data import DataSummary
from .training import Training

Count = Callable[[Architecture], Counts]


def model_label(model: Architecture) -> str:
    return f"{model.size} with {model.experts} experts" if model.experts else str(model.size)


@dataclass(frozen=True)
class PlannedCell:
    """A cell's place in a study: in the first grid, added at an edge, a further seed, or a probe,
    which is not fitted."""

    cell: Cell
    budget: float
    role: Literal["grid", "edge", "seed", "probe"] = "grid"

    def __str__(self) -> str:
        cell, name = self.cell, model_label(self.cell.architecture)
        if self.role == "probe":
            return f"{name} probe, lr {cell.lr:g}"
        unique = f", {format_count(cell.unique_tokens)} unique" if cell.unique_tokens else ""
        seed = f", seed {cell.seed}" if cell.seed else ""
        return f"{name} at {format_flops(self.budget)}{unique}{seed}"


class Grid:
    """The only place that turns FLOPs into steps and tokens. Its context suits budgets of about `scale`."""

    def __init__(
        self,
        settings: Training,
        data: DataSummary,
        scale: float = 0,
        count: Count = built_in_counts,
        experts: int | None = None,
    ) -> None:
        self.settings, self.data = settings, data
        self.recipe = settings.rules_with(experts) if experts else settings.rules
        self.block_size = settings.block_size or self.recipe.task.usual_batch(scale)[0]
        # None where each cell has its own.
        self.batch_size = settings.batch_size or self.recipe.study_batch(self.block_size, scale)
        self.eval_windows = settings.eval_iters * self.recipe.held_out_batch(self.block_size, self.batch_size)
        caps = settings.unique_tokens or (math.inf,)
        *self.smaller_caps, self.cap = caps  # the study's valleys are those of its largest
        if caps[0] < self.block_size:
            raise InputError(
                f"--unique-tokens {caps[0]} is less than one context of {self.block_size} tokens."
            )
        self.split = (
            None
            if data.length is None
            else Split(data.length, self.block_size, self.eval_windows, None, data.validation_length)
        )
        self.architecture = cache(
            lambda size: self.recipe.architecture(size, data.vocab_size, self.block_size)
        )
        self.counts = cache(lambda size: count(self.architecture(size)))
        self.cell, self.batch = cache(self._cell), cache(self._batch)

    def _batch(self, size: Size, budget: float) -> int:
        tokens, addition = budget / self.counts(size).flops_per_token, self.recipe.addition
        return self.batch_size or scaled_batch(self.block_size, tokens, budget, size.d_model, addition)

    def _batch_for_steps(self, size: Size, steps: int) -> int:
        """The smallest that suits the run that it makes."""
        batch, sequence = 1, steps * self.block_size * self.counts(size).flops_per_token
        while (wanted := self.batch(size, batch * sequence)) > batch:
            batch = wanted
        return batch

    def steps(self, size: Size, budget: float) -> int:
        return round(
            budget / (self.counts(size).flops_per_token * self.block_size * self.batch(size, budget))
        )

    def at_budget(self, size: Size, budget: float, lr: float | None = None, seed: int = 0) -> Cell:
        return self.cell(size, max(1, self.steps(size, budget)), lr, seed, self.batch(size, budget))

    def tokens(self, size: Size, budget: float) -> int:
        return self.steps(size, budget) * self.block_size * self.batch(size, budget)

    def epochs(self, tokens: int, cap: int | None = None) -> float:
        """Passes over a cell's cap, or over the corpus. NaN if its length is unknown."""
        return tokens / cap if cap else self.split.epochs(tokens) if self.split else math.nan

    def repetition(self, tokens: int, most_epochs: float = 1) -> str | None:
        """In words, if so many tokens go over the corpus too often and no cap asks for that."""
        if self._unique(self.cap) or not self.epochs(tokens) > most_epochs:
            return None
        corpus = format_count(self.data.length or 0)
        return f"{format_count(tokens)} tokens are {self.epochs(tokens):.2f} epochs of the {corpus} corpus"

    def _unique(self, cap: float) -> int | None:
        """A cap in whole contexts, if it leaves any of the corpus out."""
        whole = self.split.n_train * self.block_size if self.split else math.inf
        return int(cap) // self.block_size * self.block_size if cap < whole else None

    def capped(self, cell: Cell, cap: float) -> Cell:
        """A run that ends before it would repeat anything is the same under any cap, and keeps its name."""
        if (unique := self._unique(cap)) and cell.tokens > unique:
            return replace(cell, recipe=replace(cell.recipe, task=Text(unique)))
        return cell

    def _cell(
        self, size: Size, steps: int, lr: float | None = None, seed: int = 0, batch_size: int | None = None
    ) -> Cell:
        """For a number of steps. Where batches vary, that does not fix the FLOPs: `at_budget` does."""
        settings, counts = self.settings, self.counts(size)
        batch_size = batch_size or self._batch_for_steps(size, steps)
        cell = Cell(
            size=size,
            vocab_size=self.data.vocab_size,
            block_size=self.block_size,
            batch_size=batch_size,
            steps=steps,
            lr=settings.lr or lr or self.recipe.rate(size, batch_size * self.block_size, steps),
            warmup=self.recipe.warmup(steps) if settings.warmup is None else min(settings.warmup, steps // 2),
            seed=seed,
            eval_windows=self.eval_windows,
            eval_interval=settings.eval_interval,
            params=counts.params,
            flops_per_token=counts.flops_per_token,
            data=self.data.fingerprint,
            model=counts.fingerprint,
            recipe=self.recipe,
        )
        return self.capped(cell, self.cap)
