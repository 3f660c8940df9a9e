"""What compute is worth to a candidate whose corpus runs out, by the law that `size` uses for that."""

import math
from dataclasses import dataclass

import numpy as np

from ..analysis.advice import basis_of_fit
from ..analysis.result import Analysis
from ..arrays import Floats
from ..errors import InputError
from ..laws.repeated import RepeatedLaw
from ..models.flops import FlopCount

_SIZES = np.exp(np.arange(-160, 41) / 20)  # tried at each budget, over the best on fresh data
_STEP = 0.1  # in ln compute, along the curve of fresh data


@dataclass(frozen=True)
class Corpus:
    tokens: float
    law: RepeatedLaw
    cost: FlopCount
    is_measured: bool  # whether the worth of a repeat is the table's own, or the published one

    @classmethod
    def of(cls, analysis: Analysis) -> "Corpus | None":
        """None unless the table says how many tokens there are."""
        frame, family = analysis.table.frame, analysis.runs.family
        tokens = family.corpus_tokens if family else None
        if not tokens and "unique_tokens" in frame:
            # A run on fresh data has its own tokens in this column, which are no limit.
            most = frame[frame["unique_tokens"] == frame["unique_tokens"].max()]
            if (most["unique_tokens"] != most["tokens"]).any():
                tokens = float(most["unique_tokens"].max())
        if not tokens:
            return None
        try:
            law = basis_of_fit(analysis, repeats=True).law
        except InputError:  # as for a ladder, which has no surface of its own
            law = RepeatedLaw()
        assert isinstance(law, RepeatedLaw)
        return cls(tokens, law, analysis.runs.cost, bool(analysis.repeated))

    def epochs(self, flops: float) -> float:
        """Of the best model for this budget."""
        sizes, losses = self._valleys(np.array([flops]))
        return float(flops / self.cost(sizes[0, losses.argmin()]) / self.tokens)

    def fresh_compute(self, x: Floats) -> Floats:
        """The ln compute that fresh data needs for the best loss that each ln compute reaches here."""
        # With fewer FLOPs than there are tokens, nothing is repeated.
        least = math.log(self.tokens)
        budgets = np.arange(least, max(x.max(), least) + 2 * _STEP, _STEP)
        limited, unlimited = self._valleys(np.exp(x))[1].min(axis=1), self._fresh_loss(np.exp(x))
        needed = np.interp(-limited, -self._fresh_loss(np.exp(budgets)), budgets)
        fresh: Floats = np.where(limited > unlimited, np.minimum(needed, x), x)
        return fresh

    def _fresh_loss(self, flops: Floats) -> Floats:
        N = self.law.base.best_size(flops, self.cost)
        return self.law.base.loss(N, flops / self.cost(N))

    def _valleys(self, flops: Floats) -> tuple[Floats, Floats]:
        """Sizes and their losses, a row for each budget."""
        N = self.law.base.best_size(flops, self.cost)[:, None] * _SIZES
        return N, self.law.loss(N, flops[:, None] / self.cost(N), self.tokens)
