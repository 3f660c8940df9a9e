"""The one place that decides which law answers a question."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np

from ..arrays import Floats, Interval, Samples, measures, positive
from ..errors import InputError, option
from ..fits.forecast_fit import ForecastFit
from ..fits.results import ExpertsFit, LawFit
from ..laws.chinchilla import PRESETS
from ..laws.form import LawForm
from ..laws.ladder import LadderLaw
from ..laws.published import PUBLISHED, Ranges
from ..laws.repeated import RepeatedLaw
from ..laws.valleys import ValleyLaw
from ..models.family import Family
from ..models.flops import FlopCount
from .result import Fits

Approach = Literal["forecast", "surface", "isoflop"]

FAR = 2.0  # a forecast recommends tokens per parameter at most this far outside those tried
APART = 1.5  # a factor between two approaches' sizes that is worth saying, if their intervals say so too
TOO_WIDE = 10.0  # an interval on the size wider than this, end to end, settles nothing


@dataclass(frozen=True, kw_only=True, eq=False)
class Forecast:
    """What an answer rests on: a law, its resamples, its FLOP count and the extent of its runs."""

    name: str
    law: LawForm
    samples: Samples = field(default_factory=dict, repr=False)
    flops: FlopCount = field(default_factory=FlopCount)
    ranges: Ranges = field(default_factory=dict)
    family: Family | None = field(default_factory=Family)
    fits: Fits | None = field(default=None, repr=False)
    approach: str | None = None  # of a fit: "forecast", "surface", "isoflop", "repeated" or "experts"
    experts: int | None = None  # under the law for experts
    borrowed_decay: bool = False  # whether repeats are valued by constants from other runs

    @property
    def loss_unit(self) -> str:
        return self.fits.table.loss_unit if self.fits else "nats per token"

    @property
    def count(self) -> str | None:
        """Which parameters are counted, where the runs say: "all" or "non-embedding"."""
        return self.fits.table.source.get("count") if self.fits else None

    @property
    def resamples(self) -> int:
        return len(next(iter(self.samples.values()), ()))

    @property
    def fit(self) -> ForecastFit | None:
        """The table's forecast, if that is what answers. Other laws' resamples hold only the runs' noise."""
        return self.fits.forecast if self.fits and self.approach == "forecast" else None

    @property
    def calibrated(self) -> bool:
        """Whether intervals of this kind were checked to hold 95% of real runs."""
        return bool(
            self.fit and self.fits and self.fits.options.E is None and "unique_tokens" not in self.law.inputs
        )

    @property
    def supported_ratios(self) -> Interval | None:
        return (self.fit.ratios[0] / FAR, self.fit.ratios[1] * FAR) if self.fit and self.fit.ratios else None

    @property
    def floor_unseen(self) -> bool:
        """Whether a plain fit's floor might as well be 0."""
        low, high = np.quantile(self.samples.get("E", self.law.values["E"]), [0.025, 0.975])
        fitted = self.approach in ("surface", "isoflop") and self.fits and self.fits.options.E is None
        return bool(fitted and low < 1e-3 * high)

    def laws_around(self, N: Floats, D: Floats) -> Samples:
        """The plausible laws for answers near these models, which are columns."""
        return self.fit.laws_around(N, D) if self.fit and self.law.has_best_size else self.samples

    def real_losses(self, N: Floats, D: Floats, *limits: Floats) -> Floats | None:
        """The plausible losses of a real run of each model, where the forecast knows its own error."""
        if not self.fit:
            return None
        losses = self.law.with_values(self.samples).loss(N, D, *limits)
        if isinstance(self.law, LadderLaw):
            off = self.off_ladder(N, D)
            return losses * self.fit.loss_factors(self.law.x(N, D), extra=off * (0.015 + 0.004 * off))
        return losses * self.fit.loss_factors(N, D)

    def off_ladder(self, N: Floats, D: Floats) -> Any:
        """How far a model lies from the line of a ladder's runs, about as ln of tokens per parameter."""
        if not self.fits or len(self.fits.measured) < 3:
            return 0.0
        runs = np.log(measures(self.fits.fitted_rows)[:2])
        (x, y), (across_x, across_y) = runs.mean(axis=1), np.linalg.eigh(np.cov(runs))[1][:, 0]
        return 2**0.5 * abs(across_x * (np.log(N) - x) + across_y * (np.log(D) - y))

    def reach(self, numbers: dict[str, Floats]) -> dict[str, Floats]:
        values = {**numbers, "flops": numbers["train_flops"]}
        return {name: values[name] / np.clip(values[name], *ends) for name, ends in self.ranges.items()}


def forecast_of(
    source: str | LawForm | Fits,
    *,
    repeats: bool = False,
    approach: Approach | None = None,
    experts: int | None = None,
) -> Forecast:
    """From a preset's name, a law or a table's fits. `repeats` asks for a law of a limited corpus."""
    if approach not in (None, *get_args(Approach)):
        raise InputError(f"{option('approach')} is one of {', '.join(get_args(Approach))}, not {approach!r}.")
    if isinstance(source, Fits):
        forecast = _fitted(source, repeats, approach, experts)
    elif isinstance(source, str):
        forecast = Forecast(name=source, law=PRESETS[source], ranges=PUBLISHED[source][1])
    else:
        for name, value in source.values.items():
            positive(name, value, or_zero=name == "E")
        forecast = Forecast(name="the given law", law=source)
    if approach and not forecast.fits:
        raise InputError(
            f"{option('approach')} chooses within a fit of your own, and the law is {forecast.name}."
        )
    return (
        _with_published_decay(forecast)
        if repeats and "unique_tokens" not in forecast.law.inputs
        else forecast
    )


@np.errstate(all="ignore")
def _with_published_decay(forecast: Forecast) -> Forecast:
    law, samples = forecast.law, forecast.samples
    if not law.has_best_size:
        raise InputError(f"The runs in {forecast.name} are a ladder, which says nothing of repeated data.")
    samples = law.with_values(samples).as_surface().values if samples else {}
    borrowed = forecast.name != "muennighoff"
    return replace(forecast, law=RepeatedLaw(law.as_surface()), samples=samples, borrowed_decay=borrowed)


def _fitted(fits: Fits, repeats: bool, approach: Approach | None, experts: int | None) -> Forecast:
    frame, name = fits.table.frame, f"the fit of {fits.name}"
    if not fits.table.counts:
        raise InputError(
            f"In {name}, parameters or tokens are not real counts, so it gives no size. "
            f"Fit a table that has the counts themselves."
        )
    if frame.empty:
        raise InputError(f"There are no runs to size from in {name}.")
    fit: LawFit | None
    family = fits.family
    if fits.experts and not approach:
        experts = experts or max(fits.experts.counts)
        chosen, fit = "experts", _with_experts(fits.experts, experts, fits.cost)
        family = None  # no model of ours or shape is known to match
    elif fits.repeated and approach in (None, "surface") and (repeats or short_of_data(fits)):
        chosen, fit = "repeated", fits.repeated
    elif fits.forecast and approach in (None, "forecast"):
        chosen, fit = "forecast", fits.forecast
        if variable := fits.forecast.variable:
            fit = replace(fit, law=LadderLaw(**fit.values, variable=variable, count=fits.cost))
    elif approach == "isoflop" and (fit := _valley_law(fits)):
        chosen = "isoflop"
    elif approach == "isoflop":
        raise InputError(
            f"The valleys in {name} give no law. That takes two bracketed valleys whose best size and tokens "
            "both grow with compute, and a surface or a third budget for the loss."
        )
    elif approach == "surface" and fits.surface:
        chosen, fit = "surface", fits.surface
    else:
        codes = ("unidentified", "no-surface") if approach == "surface" else ("no-forecast",)
        why = " ".join(fits.refusals.get(code, "") for code in codes).strip()
        raise InputError(f"There is no {approach or 'forecast'} to size from in {name}. {why}".strip())
    columns: dict[str, Floats] = {
        name: frame[name].to_numpy() for name in ("flops", "params", "tokens") if name in fits.measured
    }
    if len(columns) == 3:
        columns["tokens_per_param"] = columns["tokens"] / columns["params"]
    return Forecast(
        name=name,
        law=fit.law,
        samples=fit.samples,
        flops=fits.cost,
        ranges={name: (float(x.min()), float(x.max())) for name, x in columns.items()},
        family=family,
        experts=experts,
        fits=fits,
        approach=chosen,
    )


def _with_experts(fit: ExpertsFit, experts: int, count: FlopCount) -> LawFit:
    law, draws = (
        fit.law.at(experts),
        fit.law.with_values(fit.samples).at(experts).values if fit.samples else {},
    )
    if fit.tokens_vary:
        return LawFit(law=law, samples=draws)
    ladder = LadderLaw(float(law.E), float(law.A), law.alpha, "params", count)
    return LawFit(law=ladder, samples={name: x for name, x in draws.items() if name in ladder.bounds})


def short_of_data(fits: Fits) -> bool:
    """Whether runs repeat for want of data, so that only the law that allows for it can be trusted.

    A study with uncapped runs beside its capped ones repeats by choice, and has fits of fresh data.
    """
    by_choice = fits.family and fits.family.corpus_tokens and (fits.has_surface or fits.isoflop)
    return bool(fits.repeated and not by_choice)


def contradicted(fits: Fits) -> bool:
    """Whether three or more valleys contradict the surface. They measure what it only infers."""
    line, surface, flops = fits.isoflop, fits.frontiers.get("surface"), fits.next_budget
    if not (line and line.samples and surface) or sum(valley.bracketed for valley in line.budgets) < 3:
        return False
    measured, (low, high) = line.params(flops), line.params_interval(flops)
    return not min(low, measured / APART) <= surface.params(flops) <= max(high, measured * APART)


@np.errstate(all="ignore")
def _valley_law(fits: Fits) -> LawFit | None:
    """The valleys' line, with the surface's best losses where that describes the runs, and else L(C)."""
    line, surface, trend, C = fits.isoflop, fits.surface, fits.trends.get("flops"), fits.next_budget
    if not (line and 0 < line.a < 1):
        return None

    def best_losses(law: Any) -> dict[str, Any]:
        if law.inputs == ("x",):
            return {"E": law.E, "R": law.A, "gamma": law.alpha}
        N = law.best_size(C, fits.cost)
        gamma = law.alpha * law.beta / (law.alpha + fits.cost.slope(N) * law.beta)
        return {"E": law.E, "R": (law.loss(N, C / fits.cost(N)) - law.E) * C**gamma, "gamma": gamma}

    losses = surface if fits.has_surface and not (trend and fits.poor_fit) else trend
    if not losses:
        return None
    constants = {name: float(x) for name, x in best_losses(losses.law).items()}
    law = ValleyLaw(**constants, intercept=line.intercept, a=line.a, count=fits.cost, budget=C)
    resampled = best_losses(losses.law.with_values(losses.samples)) if line.samples else {}
    samples = {name: np.resize(x, len(line.samples["a"])) for name, x in resampled.items()}
    return LawFit(law=law, samples=samples | line.samples)
