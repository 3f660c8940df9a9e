"""The size that a table's fits recommend for a budget larger than any it ran."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..analysis.forecast import Approach, forecast_of, short_of_data
from ..analysis.result import AHEAD, Fits
from ..arrays import Interval, measures, positive
from ..errors import InputError
from ..models.family import Build, nearest_build
from ..stored import plain
from .answer import Answer, solve
from .builds import ShapedBuild
from .question import Question


@dataclass(frozen=True, kw_only=True)
class ApproachAnswer:
    approach: str
    params: float
    tokens: float
    loss: float | None  # a line through best sizes predicts none
    intervals: dict[str, Interval]


@dataclass(frozen=True, kw_only=True, eq=False)
class Recommendation:
    fits: Fits = field(repr=False)
    flops: float
    unique_tokens: float | None  # the table's largest corpus, where its runs are short of data
    opinions: tuple[ApproachAnswer, ...]  # the one to act on comes first
    answer: Answer | None = field(repr=False)  # that one in full, if it has a loss
    build: Build | ShapedBuild | None

    @property
    def best(self) -> ApproachAnswer:
        return self.opinions[0]

    @property
    def beyond(self) -> float:
        """The budget over the largest run's."""
        return self.flops / float(self.fits.table.frame["flops"].max())


@dataclass(frozen=True, kw_only=True)
class LossForecast:
    """What a one-variable law gives in place of advice."""

    variable: str
    at: float
    beyond: float
    loss: float
    interval: Interval | None


def forecast_loss(fits: Fits, at: float | None) -> LossForecast | None:
    """`at` is in FLOPs, if the table has them, and by default ten times the largest run."""
    if not ((fit := fits.forecast) and fit.variable):
        return None
    x = float(f"{AHEAD * fit.largest:.2g}") if at is None else float(positive("at", at))
    if at is not None and fit.variable != "flops" and "flops" in fits.measured:
        N, D, _, _ = (np.median(values) for values in measures(fits.fitted_rows))
        x = float(fits.cost.size(np.asarray(x / D)) if fit.variable == "params" else x / fits.cost(N))
    low, high = map(float, fit.loss_interval(x)) if fit.samples else (0, 0)
    interval = (low, high) if fit.samples else None
    return LossForecast(
        variable=fit.variable, at=x, beyond=x / fit.largest, loss=float(fit.loss(x)), interval=interval
    )


def extrapolation(fits: Fits, found: Recommendation | None, at: float) -> dict[str, Any] | None:
    """Each approach's answer `at` a budget, as JSON has it. A one-variable law gives only a loss."""
    if found:
        return {"flops": found.flops, **plain({x.approach: x for x in found.opinions})}
    if not (alone := forecast_loss(fits, at)):
        return None
    loss = {"loss": alone.loss, "intervals": {"loss": alone.interval} if alone.interval else {}}
    return {"flops": at, "forecast": {"approach": "forecast", "params": None, "tokens": None, **loss}}


def recommend(fits: Fits, flops: float | None) -> Recommendation | None:
    sizes = fits.repeated or fits.frontiers or (fits.forecast and not fits.forecast.variable)
    if not (fits.table.counts and sizes):
        return None
    budget = fits.next_budget if flops is None else flops
    unique = float(fits.table.frame["unique_tokens"].max()) if short_of_data(fits) else None
    question = Question.of(compute=budget, unique_tokens=unique)

    def by_law(approach: Approach | None) -> Answer | None:
        with suppress(InputError):  # no law, or a budget too small for one parameter or one token
            return solve(question, forecast_of(fits, repeats=bool(unique), approach=approach))
        return None

    answer = by_law(None)
    found = [_by_law(answer)]
    if not unique:  # where runs repeat their data, the others mistake that for a matter of size
        found += [_by_law(by_law("surface")) if fits.has_surface else None]
        found += [_by_line(fits, approach, budget) for approach in ("isoflop", "envelope")]
    if not (ranked := [x for x in found if x]):
        return None
    family, size = fits.family, ranked[0].params
    build: Build | ShapedBuild | None = answer.build if answer else None
    if family and family.data and not answer:
        build = nearest_build(family, fits.cost, size, lambda _, cost: budget / cost, unique)
    return Recommendation(
        fits=fits,
        flops=budget,
        unique_tokens=unique,
        opinions=tuple(ranked),
        answer=answer,
        build=build,
    )


def _by_law(answer: Answer | None) -> ApproachAnswer | None:
    if not answer:
        return None
    return ApproachAnswer(
        approach=str(answer.forecast.approach),
        params=float(answer.params),
        tokens=float(answer.tokens),
        loss=float(answer.loss),
        intervals={name: (float(low), float(high)) for name, (low, high) in answer.intervals.items()},
    )


def _by_line(fits: Fits, approach: str, flops: float) -> ApproachAnswer | None:
    line = fits.frontiers.get(approach)
    if not (line and 1 < (params := float(line.params(flops))) < flops / 6):
        return None
    ends = [float(x) for x in line.params_interval(flops)] if line.samples else []
    tokens = [float(flops / fits.cost(x)) for x in (params, *ends)]
    intervals = {"params": (ends[0], ends[1]), "tokens": (tokens[2], tokens[1])} if ends else {}
    return ApproachAnswer(approach=approach, params=params, tokens=tokens[0], loss=None, intervals=intervals)
