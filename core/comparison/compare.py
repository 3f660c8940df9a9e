"""`compare`, its result, and `comparison.json`, which docs/json.md describes."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np
import pandas as pd

from ..analysis.result import Analysis, analyze, is_saved_fit, load_analysis
from ..arrays import Floats, positive
from ..errors import InputError, option
from ..files import claim, write_file
from ..findings import Notices, Table, as_html
from ..forecast.law import Forecast
from ..solver.estimates import check_resamples
from ..stored import plain
from ..tables.read import read_runs
from ..tables.table import RunTable
from .doubts import comparison_notices, obstacle
from .multiplier import (
    Estimate,
    Multiplier,
    best_losses,
    by_merit,
    difference_of,
    estimate,
    lines_of,
    multiplier,
)
from .ranking import Ranking, rank
from .split import split_table
from .wording import tables, verdict

FORMAT = 1
Comparable: TypeAlias = Analysis | RunTable | pd.DataFrame | str | os.PathLike[str]


def compare(
    baseline: Comparable,
    candidate: Comparable | None = None,
    *others: Comparable,
    by: str | None = None,
    names: Sequence[str] | None = None,
    same_loss: bool = False,
    resamples: int = 4000,
    seed: int = 0,
    at: float | None = None,
    E: float | None = None,
    **reading: Any,
) -> "Comparison":
    """Rank candidates `at` a budget, by default ten times the largest, and set the best beside the baseline.

    Each is an analysis, a table, or the path of a study folder, a table or a saved fit. Or give one table,
    and `by`: the column that tells its candidates apart, or "COLUMN=A,B" for some of them. `reading` goes
    to `read_runs`, and `E` to `analyze`. `same_loss` vouches that the losses measure the same thing,
    though the studies name different data. What the runs cannot support is left out, and a warning says why.
    """
    check_resamples(resamples, seed)
    positive("at", 1 if at is None else at)
    sources, set_aside = [x for x in (baseline, candidate, *others) if x is not None], []
    if (len(sources) == 1) != (by is not None):
        raise InputError(
            f"Give two candidates or more, or one table and the column that splits it, {option('by')}."
        )
    if by is not None:
        if isinstance(baseline, Analysis | RunTable) or _is_saved(baseline):
            raise InputError(
                f"{option('by')} splits a table of runs, and not one that was already read or fitted."
            )
        split = split_table(baseline, by, **reading)
        sources, names, set_aside = [*split.tables.values()], names or [*split.tables], split.set_aside
    elif any(value is not None for value in reading.values()):
        if any(isinstance(x, Analysis | RunTable) or _is_saved(x) for x in sources):
            raise InputError(
                "The columns and filters of a fit or a run table are settled. Give the table itself."
            )
        sources = [read_runs(cast(Any, x), **reading) for x in sources]
    analyses = [_analysis(source, resamples=resamples, seed=seed, E=E) for source in sources]
    names = names or names_of(analyses)
    if len(names) != len(analyses):
        raise InputError(f"There are {len(analyses)} candidates and {len(names)} {option('names')}.")
    names = [f"{name} ({place})" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]
    found = _compare(dict(zip(names, analyses, strict=True)), same_loss, resamples, seed, at)
    return replace(found, set_aside=tuple(set_aside))


def _is_saved(source: Comparable) -> bool:
    return isinstance(source, str | os.PathLike) and is_saved_fit(source)


def _analysis(source: Any, **options: Any) -> Analysis:
    if isinstance(source, Analysis):
        return source
    if _is_saved(source):
        return load_analysis(source)
    return analyze(source if isinstance(source, RunTable) else read_runs(source), **options)


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One exponent on both sides."""

    baseline: Estimate
    candidate: Estimate
    difference: Estimate  # the candidate's less the baseline's


@dataclass(frozen=True, kw_only=True)
class ForecastAt:
    """Both sides' forecasts of the best loss for one budget."""

    flops: float
    baseline: Estimate
    candidate: Estimate
    loss_ratio: Estimate  # the candidate's over the baseline's


@dataclass(frozen=True, kw_only=True, eq=False)
class Side:
    name: str
    analysis: Analysis = field(repr=False)
    # The best loss against compute by the leading approach: flops, loss, and with resamples low and high.
    best_losses: dict[str, Floats] = field(repr=False)


@dataclass(frozen=True, kw_only=True, eq=False)
class Comparison:
    """The candidates in order, and the best of the others beside the baseline."""

    analyses: dict[str, Analysis] = field(repr=False)  # of every candidate, the baseline first
    ranking: Ranking | None  # None where losses cannot be compared, or a table has no FLOPs
    set_aside: tuple[str, ...] = ()  # parts of a split table with too few runs
    baseline: Side
    candidate: Side
    exponents: dict[str, Difference]  # `a` by "envelope", "isoflop" and "surface"; "alpha" and "beta"
    multipliers: tuple[Multiplier, ...]  # by each approach that gives one; the one to act on comes first
    forecast: ForecastAt | None
    same_loss: bool
    obstacle: str | None  # why the losses cannot be compared: "loss_unit", "count" or a column that differs

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.baseline, self.candidate

    @property
    def multiplier(self) -> Multiplier | None:
        """None where the losses cannot be compared, and a warning says why."""
        return self.multipliers[0] if self.multipliers else None

    @cached_property
    def warnings(self) -> Notices:
        return Notices(comparison_notices(self))

    def to_dict(self) -> dict[str, Any]:
        """Everything, as strict JSON."""
        baseline, candidate = (
            {
                "name": side.name,
                "source": side.analysis.table.source,
                "options": side.analysis.options,
                "rows": len(side.analysis.table.frame),
                "loss_unit": side.analysis.table.loss_unit,
                "best_losses": side.best_losses,
                "warnings": side.analysis.warnings,
            }
            for side in self.sides
        )
        ranking = self.ranking
        found: dict[str, Any] = plain(
            {
                "format": FORMAT,
                "verdict": verdict(self),
                "ranking": ranking and ranking.candidates,
                "ranked_at": ranking and {"flops": ranking.flops, "runs_flops": ranking.runs_flops},
                "crossings": ranking.crossings if ranking else [],
                "sources": {
                    name: {"source": x.table.source, "options": x.options}
                    for name, x in self.analyses.items()
                },
                "exponents": self.exponents,
                "forecast": self.forecast,
                "multiplier": self.multiplier,
                "other_multipliers": self.multipliers[1:],
                "warnings": self.warnings,
                "baseline": baseline,
                "candidate": candidate,
            }
        )
        return found

    def save(self, path: str | Path, *, force: bool = False) -> None:
        """Write `comparison.json`. Only `force` replaces another kind of file."""
        claim(Path(path), "saved comparison", force)
        write_file(Path(path), json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n")

    def _repr_html_(self) -> str:
        names = f"{self.candidate.name} (B) against {self.baseline.name} (A)"
        return as_html([Table(names, notes=verdict(self)), *tables(self)], self.warnings)


def _compare(
    analyses: dict[str, Analysis], same_loss: bool, resamples: int, seed: int, at: float | None
) -> Comparison:
    rng = np.random.default_rng([seed, 1])  # a stream apart from the fits' own
    (baseline, one), *others = analyses.items()
    unlike = [name for name, other in others if obstacle(one, other, same_loss)]
    ranking = None if unlike else _ranking(analyses, at, np.random.default_rng([seed, 2]))
    order = [x.name for x in ranking.candidates] if ranking else unlike or list(analyses)
    candidate = next(name for name in order if name != baseline)
    other = analyses[candidate]

    mine, theirs = _exponents(one), _exponents(other)
    exponents = {
        name: Difference(
            baseline=estimate(lines),
            candidate=estimate(theirs[name]),
            difference=estimate(difference_of(theirs[name], lines, rng)),
        )
        for name, lines in mine.items()
        if name in theirs
    }
    curves, rivals = (best_losses(analysis, resamples, rng) for analysis in (one, other))
    pairs = {name: (curve, rivals[name]) for name, curve in curves.items() if name in rivals}
    in_the_way = obstacle(one, other, same_loss)
    multipliers, forecast = [], None
    if not in_the_way:
        multipliers = by_merit(list(filter(None, (multiplier(name, *pairs[name], rng) for name in pairs))))
        forecast = _both_forecasts(one, other, ranking.flops if ranking else at, rng)
    shown = pairs[multipliers[0].approach] if multipliers else next(iter(pairs.values()), (None, None))
    first, second = (
        Side(name=name, analysis=analysis, best_losses=curve.summary() if curve else {})
        for name, analysis, curve in zip((baseline, candidate), (one, other), shown, strict=True)
    )
    return Comparison(
        analyses=analyses,
        ranking=ranking,
        baseline=first,
        candidate=second,
        exponents=exponents,
        multipliers=tuple(multipliers),
        forecast=forecast,
        same_loss=same_loss,
        obstacle=in_the_way,
    )


def _ranking(analyses: dict[str, Analysis], at: float | None, rng: np.random.Generator) -> Ranking | None:
    if not all(len(x.runs.rows) and "flops" in x.runs.measured for x in analyses.values()):
        return None
    flops = max(x.runs.next_budget for x in analyses.values()) if at is None else at
    forecasts = map(_forecast_of_budgets, analyses.values())
    return rank(analyses, [estimate(_best_loss(x, flops)) if x else None for x in forecasts], flops, rng)


def _both_forecasts(
    one: Analysis, other: Analysis, at: float | None, rng: np.random.Generator
) -> ForecastAt | None:
    mine, theirs = _forecast_of_budgets(one), _forecast_of_budgets(other)
    if not (mine and theirs):
        return None
    flops = max(one.runs.next_budget, other.runs.next_budget) if at is None else at
    first, second = _best_loss(mine, flops), _best_loss(theirs, flops)
    ratio = np.exp(difference_of(np.log(second), np.log(first), rng))
    return ForecastAt(
        flops=flops, baseline=estimate(first), candidate=estimate(second), loss_ratio=estimate(ratio)
    )


def _forecast_of_budgets(analysis: Analysis) -> Forecast | None:
    """Unless it is a law of N or D alone."""
    forecast = analysis.forecast
    return forecast if forecast and forecast.variable in (None, "flops") and analysis.table.counts else None


def _best_loss(forecast: Forecast, flops: float) -> Floats:
    """The forecast, then its draws."""
    found = forecast.at(flops)
    return np.append(found.loss, found.draws)


def names_of(analyses: list[Analysis]) -> list[str]:
    """Each table's name, with the filters that tell it from the others."""
    sources = [analysis.table.source for analysis in analyses]
    filters = [
        [f"{column}={x}" for column, x in source.get("filters", {}).get("where", {}).items()]
        + ([source["count"]] if source.get("count") else [])
        for source in sources
    ]
    shared = set.intersection(*map(set, filters))
    return [
        ", ".join([source.get("name", "your runs"), *(text for text in own if text not in shared)])
        for source, own in zip(sources, filters, strict=True)
    ]


def _exponents(analysis: Analysis) -> dict[str, Floats]:
    found = {name: lines_of(fit.a, fit.samples, "a") for name, fit in analysis.frontiers.items()}
    surface = analysis.surface
    if surface:
        found |= {x: lines_of(surface.values[x], surface.samples, x) for x in ("alpha", "beta")}
    return found
