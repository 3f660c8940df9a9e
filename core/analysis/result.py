"""Every fit of one table, as numbers. It needs no Numba, so a saved one loads quickly."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ..arrays import Floats, measures
from ..diagnostics import Agreement, Diagnostics, agreement
from ..fits.forecast_fit import ForecastFit
from ..fits.results import (
    EnvelopeFit,
    ExpertsFit,
    Frontier,
    IsoflopFit,
    Objective,
    RepeatedFit,
    SurfaceFit,
    Trend,
    Valley,
    ValleyMethod,
    ValleyResampling,
)
from ..fits.task_fit import TaskFit
from ..models.family import Family, family_of
from ..models.flops import FlopCount
from .hyperparameters import HyperparameterFits
from .rows import fresh_rows, unique_read
from .tasks import fit_tasks

if TYPE_CHECKING:
    import pandas as pd

    from ..tables.table import RunTable

POOR_FIT = 0.03  # the root mean square of log residuals
AHEAD = 10  # advice is for this multiple of the largest budget
# The codes under which a fit that the table cannot support is refused.
REFUSALS = (
    "no-envelope",
    "no-isoflop",
    "no-surface",
    "unidentified",
    "no-repeated-law",
    "no-forecast",
    "no-experts-law",
)


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """`analyze` explains each."""

    resamples: int
    seed: int
    objective: Objective
    tied: bool
    E: float | None
    valley_method: ValleyMethod
    valley_resampling: ValleyResampling
    base_law: str | None
    hold_out: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class Fits:
    table: "RunTable" = field(repr=False)
    refusals: dict[str, str]  # the error of each fit that is None
    diagnostics: Diagnostics
    predicted_a: float | None
    options: FitOptions
    valleys: tuple[Valley, ...]  # budgets with several sizes, even where they give no exponent
    trends: dict[str, Trend]  # L(N), L(D) and L(C), under "params", "tokens" and "flops"
    envelope: EnvelopeFit | None
    isoflop: IsoflopFit | None
    surface: SurfaceFit | None
    repeated: RepeatedFit | None
    hyperparameters: HyperparameterFits | None  # where the table has tuning trials
    experts: ExpertsFit | None  # where it has several numbers of them
    forecast: ForecastFit | None

    @property
    def name(self) -> str:
        return str(self.table.source.get("name", "your runs"))

    @cached_property
    def fitted_rows(self) -> "pd.DataFrame":
        """The rows behind the three approaches: all but those that repeat their data many times."""
        return fresh_rows(self.table.frame)

    @cached_property
    def measured(self) -> list[str]:
        """Which of "params", "tokens" and "flops" the table gives: all, or just one."""
        return [name for name in ("params", "tokens", "flops") if self.table.frame[name].notna().all()]

    @cached_property
    def family(self) -> Family | None:
        return family_of(self.table)

    @cached_property
    def cost(self) -> FlopCount:
        """FLOPs per token. A study's follow its family of models beyond the sizes that it trained."""
        family = self.family
        return FlopCount.of_runs(self.table.frame, family.flop_count() if family and family.rates else None)

    @cached_property
    def frontiers(self) -> dict[str, Frontier]:
        """N*(C) by each approach that has one, all in the table's own FLOPs."""
        surface = self.surface.frontier(self.cost) if self.surface else None
        found = {"envelope": self.envelope, "isoflop": self.isoflop, "surface": surface}
        return {name: frontier for name, frontier in found.items() if frontier}

    @cached_property
    def tasks(self) -> tuple[TaskFit, ...]:
        """A fit for each benchmark that the table scores."""
        if not self.forecast or self.options.E is not None:
            return ()
        return tuple(
            fit_tasks(self.fitted_rows, self.forecast.variable, self.options.resamples, self.options.seed)
        )

    @property
    def agreement(self) -> Agreement:
        return agreement(self.frontiers)

    @property
    def next_budget(self) -> float:
        return float(f"{AHEAD * self.table.frame['flops'].max():.2g}")

    @property
    def is_sweep(self) -> bool:
        """Whether the runs were laid out as IsoFLOP valleys, and do not merely share a budget by chance."""
        in_valleys = sum(len(valley.sizes) for valley in self.valleys)
        return bool(self.isoflop) or 2 * in_valleys > self.fitted_rows["run"].nunique()

    @property
    def has_surface(self) -> bool:
        """A floor of zero is an answer; any other bound means that a term of the law was not found."""
        return bool(self.surface and self.surface.identified and set(self.surface.on_bound) <= {"E"})

    @property
    def poor_fit(self) -> bool:
        return (self.diagnostics.residual or 0) > POOR_FIT

    def errors(self, frame: "pd.DataFrame") -> Floats | None:
        """Observed over predicted loss, less 1, under the law that describes every row."""
        N, D, _, loss = measures(frame)
        if self.experts:
            return loss / self.experts.law.loss(N, np.nan_to_num(D, nan=1.0), frame["experts"].fillna(1)) - 1
        if not (fit := self.repeated or self.surface):
            return None
        return loss / fit.law.loss(N, D, *([unique_read(frame)] if self.repeated else [])) - 1
