"""What compute is worth to a candidate whose corpus runs out, by the law that `size` uses for that."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ..analysis.advice import basis_of_fit
from ..analysis.result import Analysis
from ..arrays import Floats
from ..errors import InputError
from ..laws.repeated import ONE_EPOCH, RepeatedLaw
from ..models import FEW_EPOCHS
from ..models.flops import FlopCount

_SIZES = np.exp(np.arange(-160, 41) / 20)  # tried at each budget, over the best on fresh data
_STEP = 0.1  # in ln compute, along the curve of fresh data
_REPEATS_DOUBT = 0.25  # a share of what repeating data takes from ln compute


@dataclass(frozen=True)
class Corpus:
    tokens: float
    law: RepeatedLaw
    cost: FlopCount
    measured_by: str | None  # the candidate whose runs gave the worth of a repeat; None for the published one
    is_common: bool = False  # whether its law is the one that candidates share
    own: "Corpus | None" = None  # by its own surface, where it took the common law instead

    @classmethod
    def of(cls, name: str, analysis: Analysis) -> "Corpus | None":
        """None unless the table says how many tokens there are."""
        frame, family, fit = analysis.table.frame, analysis.runs.family, analysis.repeated
        tokens = family.corpus_tokens if family else None
        if not tokens and "unique_tokens" in frame:
            # A run on fresh data has its own tokens in this column, perhaps rounded, which are no limit.
            most = frame[frame["unique_tokens"] == frame["unique_tokens"].max()]
            if (abs(np.log(most["tokens"] / most["unique_tokens"])) > math.log(ONE_EPOCH)).any():
                tokens = float(most["unique_tokens"].max())
        if not tokens:
            return None
        try:
            law = basis_of_fit(analysis, repeats=True).law
        except InputError:  # as for a ladder, which has no surface of its own
            law = RepeatedLaw()
        assert isinstance(law, RepeatedLaw)
        # A few epochs cost too little to show how the worth of a repeat decays.
        if fit and not fit.on_bound and (frame["tokens"] > FEW_EPOCHS * frame["unique_tokens"]).any():
            return cls(tokens, law, analysis.runs.cost, measured_by=name)
        return cls(tokens, RepeatedLaw(law.base), analysis.runs.cost, measured_by=None)

    def doubts(self, x: Floats) -> tuple[Floats, Floats]:
        """Of `fresh_compute`: the standard deviations of its own error, and of the common law's."""
        fresh = self.fresh_compute(x)
        doubt = _REPEATS_DOUBT * (fresh - x)
        if not self.is_common:
            return doubt, 0 * x
        return self.own.fresh_compute(x) - fresh if self.own else 0 * x, doubt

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


def corpora_of(analyses: dict[str, Analysis]) -> dict[str, Corpus]:
    """Of the candidates that know theirs.

    Far beyond the runs, two fits of one law differ by more than most candidates do. So all share one law,
    the first that was measured or else the first, but for those that measured their own.
    """
    found = {name: Corpus.of(name, analysis) for name, analysis in analyses.items()}
    corpora = {name: corpus for name, corpus in found.items() if corpus}
    if not corpora:
        return {}
    lender = min(corpora, key=lambda name: corpora[name].measured_by is None)
    common = corpora[lender] = replace(corpora[lender], is_common=True)
    for name, corpus in corpora.items():
        if name != lender and not corpus.measured_by:
            corpora[name] = replace(common, tokens=corpus.tokens, own=corpus)
    return corpora
