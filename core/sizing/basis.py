"""What an answer rests on: a law, its resamples, its FLOP count and the extent of its runs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..arrays import Floats, Interval, Samples, measures, positive
from ..errors import InputError
from ..findings import Notice
from ..models.family import Family
from ..models.flops import FlopCount
from ..solver.estimates import LawFit
from ..solver.forms import LawForm
from ..solver.surfaces import PRESETS, LadderLaw
from .question import Question

if TYPE_CHECKING:
    from ..forecast.law import Forecast
    from ..laws.kind import Kind
    from ..runs import Runs


Approach = Literal["forecast", "surface", "isoflop"]  # that a user can choose within a fit
Ranges = dict[str, Interval]

# The extent of the runs behind each published law: Besiroglu et al.'s extraction of Chinchilla's,
# and Muennighoff et al.'s repeated-data runs.
_CHINCHILLA_RUNS: Ranges = {
    "flops": (1.40e18, 1.30e22),
    "params": (5.73e7, 1.62e10),
    "tokens": (8.19e8, 3.18e11),
    "tokens_per_param": (0.456, 341),
}
_REPEATED_RUNS: Ranges = {
    "flops": (4.26e15, 9.26e21),
    "params": (7.10e6, 8.67e9),
    "tokens": (1e8, 9e11),
    "tokens_per_param": (0.0912, 63_800),
}
# Where each preset comes from.
PUBLISHED = {
    "epoch": ("Besiroglu et al. 2024, a refit of Chinchilla's runs", _CHINCHILLA_RUNS),
    "chinchilla": ("Hoffmann et al. 2022, as printed", _CHINCHILLA_RUNS),
    "sardana": ("Sardana et al. 2023", _CHINCHILLA_RUNS),
    "muennighoff": ("Muennighoff et al. 2023", _REPEATED_RUNS),
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Basis:
    name: str  # a preset's, or "the fit of runs.csv"
    source: str  # a paper, or "the forecast of 34 runs"
    law: LawForm
    samples: Samples = field(default_factory=dict, repr=False)
    flops: FlopCount = field(default_factory=FlopCount)
    ranges: Ranges = field(default_factory=dict)
    family: Family | None = field(default_factory=Family)
    notices: tuple[Notice, ...] = ()  # reasons to doubt any answer by this law
    # Of a table's fit:
    runs: "Runs | None" = field(default=None, repr=False)
    approach: str | None = None  # "forecast", "surface", "isoflop", or the key of a kind of law
    title: str = ""  # that approach in words
    # If it is the forecast that answers. Other laws' resamples hold only the runs' noise.
    forecast: "Forecast | None" = field(default=None, repr=False)
    # Each kind of law that may add to an answer, with its fit if it has one.
    kinds: "Mapping[Kind[Any], Any]" = field(default_factory=dict, repr=False)
    fixed: dict[str, Any] = field(default_factory=dict)  # the inputs beyond N and D at which `law` was taken

    def __post_init__(self) -> None:
        unknown = [name for name in self.limits if name != "unique_tokens"]
        if unknown:
            raise InputError(
                f"A law of {unknown[0]!r} is sized at one value of it, as a law of N and D alone."
            )

    @classmethod
    def of_preset(cls, name: str) -> "Basis":
        source, ranges = PUBLISHED[name]
        return cls(name=name, source=source, law=PRESETS[name], ranges=ranges)

    @classmethod
    def of_law(cls, law: LawForm) -> "Basis":
        for name, value in law.values.items():
            positive(name, value, or_zero=name == "E")
        return cls(name="the given law", source="its constants", law=law)

    @classmethod
    def of_fit(
        cls, runs: "Runs", fit: LawFit, approach: str, title: str, notices: Iterable[Notice] = ()
    ) -> "Basis":
        return cls(
            name=f"the fit of {runs.name}",
            source=f"{title} of {runs.table.frame['run'].nunique():,} runs",
            law=fit.law,
            samples=fit.samples,
            flops=runs.cost,
            ranges=runs.ranges,
            family=runs.family,
            notices=tuple(notices),
            runs=runs,
            approach=approach,
            title=title,
        )

    @property
    def loss_unit(self) -> str:
        return self.runs.table.loss_unit if self.runs else "nats per token"

    @property
    def count(self) -> str | None:
        """Which parameters are counted, where the runs say: "all" or "non-embedding"."""
        return self.runs.table.source.get("count") if self.runs else None

    @property
    def resamples(self) -> int:
        return len(next(iter(self.samples.values()), ()))

    @property
    def limits(self) -> tuple[str, ...]:
        """The law's inputs after N and D: unique tokens, which are endless unless a question gives them."""
        return self.law.inputs[2:]

    @property
    def calibrated(self) -> bool:
        """The forecast's intervals were checked on fresh data only."""
        return bool(self.forecast and self.forecast.calibrated and not self.limits)

    @property
    def supported_ratios(self) -> Interval | None:
        return self.forecast.supported_ratios if self.forecast else None

    def laws_around(self, N: Floats, D: Floats) -> Samples:
        """The plausible laws for answers near these models, which are columns."""
        return self.forecast.laws_around(N, D) if self.forecast and self.law.has_best_size else self.samples

    def real_losses(self, N: Floats, D: Floats, *limits: Floats) -> Floats | None:
        """The plausible losses of a real run of each model, where the forecast knows its own error."""
        if not self.forecast:
            return None
        losses = self.law.with_values(self.samples).loss(N, D, *limits)
        if isinstance(self.law, LadderLaw):
            return losses * self.forecast.loss_factors(self.law.x(N, D), off_ladder=self.off_ladder(N, D))
        return losses * self.forecast.loss_factors(N, D)

    def off_ladder(self, N: Floats, D: Floats) -> Any:
        """How far a model lies from the line of a ladder's runs, about as ln of tokens per parameter."""
        if not self.runs or len(self.runs.measured) < 3:
            return 0.0
        logs = np.log(measures(self.runs.rows)[:2])
        centre = logs.mean(axis=1)
        across = np.linalg.eigh(np.cov(logs))[1][:, 0]  # the direction in which the runs vary least
        return 2**0.5 * abs(across[0] * (np.log(N) - centre[0]) + across[1] * (np.log(D) - centre[1]))

    def family_for(self, question: Question) -> Family | None:
        """With any vocabulary and context that were asked for."""
        if not (self.family and (question.vocab_size or question.context)):
            return self.family
        return replace(
            self.family,
            vocab_size=question.vocab_size or self.family.vocab_size,
            block_size=question.context or self.family.block_size,
        )
