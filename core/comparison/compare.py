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

from ..analysis.advice import check_is_flops
from ..analysis.result import Analysis, analyze, is_saved_fit, load_analysis
from ..arrays import positive
from ..errors import InputError, option
from ..files import claim, write_file
from ..findings import Notices, as_html
from ..solver.estimates import check_resamples
from ..stored import plain
from ..tables.read import read_runs
from ..tables.table import RunTable
from .best_losses import BestLosses, best_losses_of
from .comparable import obstacle
from .doubts import comparison_notices
from .exponents import Difference, differences
from .multiplier import Multiplier, Standings
from .ranking import Ranking, rank
from .split import split_table
from .wording import details, summary, verdict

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
    """Rank candidates by their compute multipliers `at` a budget, by default ten times the largest.

    Each is an analysis, a table, or the path of a study folder, a table or a saved fit. Or give one table,
    and `by`: the column that tells its candidates apart, or "COLUMN=A,B" for some of them. `reading` goes
    to `read_runs`, and `E` to `analyze`. `same_loss` vouches that the losses measure the same thing,
    though the tables say otherwise. What the runs cannot support is left out, and a warning says why.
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
    found = _compare(dict(zip(names, analyses, strict=True)), same_loss, seed, at)
    return replace(found, set_aside=tuple(set_aside))


def _is_saved(source: Comparable) -> bool:
    return isinstance(source, str | os.PathLike) and is_saved_fit(source)


def _analysis(source: Any, **options: Any) -> Analysis:
    if isinstance(source, Analysis):
        return source
    if _is_saved(source):
        return load_analysis(source)
    return analyze(source if isinstance(source, RunTable) else read_runs(source), **options)


@dataclass(frozen=True, kw_only=True, eq=False)
class Side:
    name: str
    analysis: Analysis = field(repr=False)


@dataclass(frozen=True, kw_only=True, eq=False)
class Comparison:
    """The candidates in order, and the best of the others beside the baseline."""

    analyses: dict[str, Analysis] = field(repr=False)  # of every candidate, the baseline first
    best_losses: dict[str, BestLosses] = field(repr=False)  # of those that have runs with FLOPs
    ranking: Ranking | None  # None where losses cannot be compared, or a table has no FLOPs
    set_aside: tuple[str, ...] = ()  # parts of a split table with too few runs
    baseline: Side
    candidate: Side
    exponents: dict[str, Difference]  # `a` by "envelope", "isoflop" and "surface"; "alpha" and "beta"
    multiplier: Multiplier | None  # the candidate's; where there is none, a warning says why
    same_loss: bool
    obstacle: str | None  # why the losses cannot be compared

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.baseline, self.candidate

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
                "best_losses": self.best_losses[side.name].band() if side.name in self.best_losses else {},
                "warnings": side.analysis.warnings,
            }
            for side in self.sides
        )
        ranking = self.ranking
        found: dict[str, Any] = plain(
            {
                "format": FORMAT,
                "verdict": verdict(self),
                "winner": ranking and ranking.winner,
                "ranking": ranking and ranking.candidates,
                "ranked_at": ranking and {"flops": ranking.flops, "runs_flops": ranking.runs_flops},
                "crossings": ranking.crossings if ranking else [],
                "sources": {
                    name: {"source": x.table.source, "options": x.options}
                    for name, x in self.analyses.items()
                },
                "exponents": self.exponents,
                "multiplier": self.multiplier,
                "other_multipliers": [],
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
        return as_html([summary(self), *details(self)], self.warnings)


def _compare(analyses: dict[str, Analysis], same_loss: bool, seed: int, at: float | None) -> Comparison:
    baseline, candidate, *_ = analyses
    losses = best_losses_of(analyses)
    ranking = multiplier = None
    candidate, in_the_way = obstacle(analyses, same_loss) or (candidate, None)
    # The streams of random numbers are apart from the fits' own.
    if not in_the_way and len(losses) == len(analyses):
        flops = max(x.runs.next_budget for x in analyses.values()) if at is None else float(at)
        check_is_flops(flops, analyses[min(losses, key=lambda name: losses[name].smallest)].runs)
        standings = Standings.of(losses)
        ranking = rank(analyses, standings, flops, np.random.default_rng([seed, 2]))
        candidate, overall = next((x.name, x.multiplier) for x in ranking.candidates if x.name != baseline)
        multiplier = standings.multiplier(candidate, flops, overall) if overall else None
    return Comparison(
        analyses=analyses,
        best_losses=losses,
        ranking=ranking,
        baseline=Side(name=baseline, analysis=analyses[baseline]),
        candidate=Side(name=candidate, analysis=analyses[candidate]),
        exponents=differences(analyses[baseline], analyses[candidate], np.random.default_rng([seed, 1])),
        multiplier=multiplier,
        same_loss=same_loss,
        obstacle=in_the_way,
    )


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
