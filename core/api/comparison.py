"""`compare`, and its JSON. docs/json.md describes the format."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias, cast

import pandas as pd

from ..analysis.file import is_saved_fit
from ..analysis.result import Fits
from ..arrays import positive
from ..comparison.compare import contrast, names_of
from ..comparison.result import Contrast
from ..comparison.split import split_table
from ..describe.comparison import tables, verdict
from ..describe.comparison_warnings import comparison_warnings
from ..errors import InputError, option
from ..files import claim, write_file
from ..findings import Notices, Table, as_html
from ..fits.inputs import check_resamples
from ..stored import plain
from ..tables.read import read_runs
from ..tables.table import RunTable
from .analysis import Analysis, analyze, load_analysis

FORMAT = 1
Comparable: TypeAlias = Fits | RunTable | pd.DataFrame | str | os.PathLike[str]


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
        if isinstance(baseline, Fits | RunTable) or _is_saved(baseline):
            raise InputError(
                f"{option('by')} splits a table of runs, and not one that was already read or fitted."
            )
        split = split_table(baseline, by, **reading)
        sources, names, set_aside = [*split.tables.values()], names or [*split.tables], split.set_aside
    elif any(value is not None for value in reading.values()):
        if any(isinstance(x, Fits | RunTable) or _is_saved(x) for x in sources):
            raise InputError(
                "The columns and filters of a fit or a run table are settled. Give the table itself."
            )
        sources = [read_runs(cast(Any, x), **reading) for x in sources]
    analyses = [_analysis(source, resamples=resamples, seed=seed, E=E) for source in sources]
    if len(names := names or names_of(analyses)) != len(analyses):
        raise InputError(f"There are {len(analyses)} candidates and {len(names)} {option('names')}.")
    names = [f"{name} ({place})" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]
    found = contrast(dict(zip(names, analyses, strict=True)), same_loss, resamples, seed, at)
    return Comparison(**vars(replace(found, set_aside=tuple(set_aside))))


def _is_saved(source: Comparable) -> bool:
    return isinstance(source, str | os.PathLike) and is_saved_fit(source)


def _analysis(source: Any, **options: Any) -> Fits:
    if isinstance(source, Fits):
        return source
    if _is_saved(source):
        return load_analysis(source)
    return analyze(source if isinstance(source, RunTable) else read_runs(source), **options)


@dataclass(frozen=True, kw_only=True, eq=False)
class Comparison(Contrast):
    """The candidates in order, and the best of the others beside the baseline."""

    @cached_property
    def warnings(self) -> Notices:
        return Notices(comparison_warnings(self))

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
                "warnings": Analysis.of(side.analysis).warnings,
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
