"""What in a comparison deserves a warning."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..analysis.result import Analysis
from ..arrays import measures
from ..findings import Notice, format_loss, listing, run_label
from ..models import FEW_EPOCHS
from ..models.flops import FlopCount
from .comparable import names_its_data
from .ranking import Ranking
from .wording import times

if TYPE_CHECKING:
    from .compare import Comparison

_OTHER_COUNT = 1.1  # FLOPs per token this far from 6N are counted another way


def comparison_notices(comparison: "Comparison") -> Iterator[Notice]:
    if comparison.set_aside:
        yield Notice("set-aside", f"Left out for having few runs: {listing(comparison.set_aside, 3, '; ')}.")
    if comparison.obstacle:
        yield Notice("incomparable", f"The losses cannot be compared. {comparison.obstacle}")
    elif comparison.ranking:
        yield from _no_multiplier(comparison, comparison.ranking)
        yield from _assumptions(comparison, comparison.ranking)
        yield from _left_out(comparison.analyses)
        yield from _flop_counts(comparison.analyses)
    else:
        yield Notice("no-ranking", "There is no ranking, which needs runs with FLOPs from every candidate.")
    # Of several candidates, the ranking is the answer, and one pair's details are not.
    if len(comparison.analyses) == 2 or not comparison.ranking:
        yield from _pair_notices(comparison)


def _no_multiplier(comparison: "Comparison", ranking: Ranking) -> Iterator[Notice]:
    losses = comparison.best_losses
    if not losses[ranking.baseline].exponent:
        yield Notice(
            "no-frontier",
            f"There is no compute multiplier. It needs two budgets from {ranking.baseline}, the baseline, "
            "over which the best loss falls.",
        )
        return
    apart = next((x.name for x in ranking.candidates if not x.multiplier), None)
    if apart:
        good, bad = sorted((ranking.baseline, apart), key=lambda name: losses[name].loss.min())
        ratio = losses[bad].flops[-1] / losses[good].flops[0]
        bound = f" So {bad} needs over {times(ratio)} the compute of {good} there." if ratio > 1 else ""
        yield Notice(
            "no-overlap",
            f"{apart} has no multiplier, as no loss is reached by both: the best of {bad} go down to "
            f"{format_loss(losses[bad].loss.min())}, and those of {good} start at "
            f"{format_loss(losses[good].loss.max())}.{bound} Give {bad} larger budgets.",
        )


def _assumptions(comparison: "Comparison", ranking: Ranking) -> Iterator[Notice]:
    if not (comparison.same_loss or all(names_its_data(x.table) for x in comparison.analyses.values())):
        yield Notice(
            "assumed-comparable",
            "A table does not say what its loss was measured on. The multiplier holds only if all used "
            "the same held-out text and tokenizer.",
        )
    as_run = [name for name, x in comparison.best_losses.items() if x.law != "surface"]
    if as_run:
        yield Notice(
            "best-runs",
            f"The best runs of {listing(as_run, 2, '; ')} are compared as they are, for want of a law of "
            "size and tokens. That takes in any difference in how well their sizes were chosen.",
        )
    corpora = {name: x.corpus for name, x in comparison.best_losses.items() if x.corpus}
    repeating = [x.name for x in ranking.candidates if x.epochs and x.epochs > FEW_EPOCHS]
    borrowing = [name for name in repeating if not corpora[name].is_measured]
    if borrowing:
        yield Notice(
            "borrowed-decay",
            f"For {listing(borrowing, 2, '; ')}, the worth of a repeated token is Muennighoff et al.'s. "
            "Runs that repeat their data would measure your own.",
        )


def _left_out(analyses: dict[str, Analysis]) -> Iterator[Notice]:
    labels = []
    for name, analysis in analyses.items():
        frame = analysis.table.frame
        rows = frame[frame["row"].isin(analysis.runs.contradicted)]
        labels += [
            f"{run_label(run, row)} of {name}" for run, row in zip(rows["run"], rows["row"], strict=True)
        ]
    if labels:
        yield Notice(
            "contradicted", f"Left out, as contradicted by the other runs: {listing(labels, 4, '; ')}."
        )


def _flop_counts(analyses: dict[str, Analysis]) -> Iterator[Notice]:
    simple = next((name for name, x in analyses.items() if x.runs.cost == FlopCount()), None)
    for name, analysis in analyses.items():
        if simple and analysis.runs.cost != FlopCount():
            N = math.exp(np.log(measures(analysis.table.frame)[0]).mean())
            excess = float(analysis.runs.cost(N)) / (6 * N)
            if not 1 / _OTHER_COUNT < excess < _OTHER_COUNT:
                yield Notice(
                    "flop-counts",
                    f"The FLOPs of {simple} are 6ND, and those of {name} about {times(excess)} that. If the "
                    "two only count differently, the multiplier is off by as much.",
                )
                return


def _pair_notices(comparison: "Comparison") -> Iterator[Notice]:
    if not comparison.exponents:
        yield Notice("no-exponents", "No approach gives an exponent on both sides.")
    for side in comparison.sides:
        if "alpha" in comparison.exponents and (side.analysis.poor_fit or not side.analysis.has_surface):
            yield Notice(
                "poor-surface",
                f"The surface of {side.name} does not describe its runs, so its exponents say little.",
            )
    mine, theirs = (
        side.analysis.table.frame[["tokens", "loss"]].dropna().drop_duplicates() for side in comparison.sides
    )
    shared = len(mine.merge(theirs))
    if shared:
        yield Notice(
            "shared-runs",
            f"{shared:,} rows are in both tables. The intervals take the two as independent, and so are "
            "wider than they need be.",
        )
