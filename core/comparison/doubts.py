"""What in a comparison deserves a warning."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..analysis.result import Analysis
from ..arrays import measures
from ..findings import Notice, counted, format_flops, format_loss, listing, run_label
from ..models import FEW_EPOCHS
from ..models.flops import FlopCount
from .comparable import names_its_data
from .ranking import Ranking
from .wording import named, times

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
        yield from _assumptions(comparison)
        yield from _repeats(comparison, comparison.ranking)
        yield from _left_out(comparison.analyses)
        yield from _flop_counts(comparison.analyses)
    else:
        lacking = [name for name in comparison.analyses if name not in comparison.best_losses]
        yield Notice(
            "no-ranking",
            f"There is no ranking, for want of runs with FLOPs from {named(lacking)}. Runs that read their "
            f"data over {FEW_EPOCHS} times do not count.",
        )
    # Of several candidates, the ranking is the answer, and one pair's details are not.
    if len(comparison.analyses) == 2 or not comparison.ranking:
        yield from _pair_notices(comparison)


def _no_multiplier(comparison: "Comparison", ranking: Ranking) -> Iterator[Notice]:
    losses = comparison.best_losses
    unranked = [name for name in losses if name not in {x.name for x in ranking.candidates}]
    if unranked:
        yield Notice(
            "no-overlap",
            f"The ranking leaves out {named(unranked)}, whose runs are over 10× in compute from the others' "
            "budgets and losses alike.",
        )
    if not losses[ranking.baseline].exponent:
        yield Notice(
            "no-frontier",
            f"There is no compute multiplier. It needs two budgets from {ranking.baseline}, the baseline, "
            "over which the best loss falls.",
        )
        return
    apart = [x.name for x in ranking.candidates if not x.multiplier]
    if not apart:
        return
    good, bad = sorted((ranking.baseline, apart[0]), key=lambda name: losses[name].loss.min())
    lowest, start = losses[bad].loss.min(), losses[good].loss.max()
    if lowest > start:
        ratio = losses[bad].flops[-1] / losses[good].flops[0]
        bound = f" So {bad} needs over {times(ratio)} the compute of {good} there." if ratio > 1 else ""
        theirs = f"start at {format_loss(start)}.{bound}"
    else:
        theirs = f"to {format_loss(losses[good].loss.min())}."
    remedy = f"Give {bad} larger budgets" + (f", or name {good} first." if bad == ranking.baseline else ".")
    yield Notice(
        "no-overlap",
        f"There is no multiplier at {format_flops(ranking.flops)} FLOPs for {named(apart)}, with losses too "
        f"far from the baseline's. The best of {bad} go down to {format_loss(lowest)}, and those of {good} "
        f"{theirs} {remedy}",
    )


def _assumptions(comparison: "Comparison") -> Iterator[Notice]:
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
            f"The best runs of {named(as_run, 2)} are compared as they are, for want of a law of "
            "size and tokens. That takes in any difference in how well their sizes were chosen.",
        )
    off_size = [
        name
        for name, x in comparison.best_losses.items()
        if x.law == "surface" and x.untried[-1] > x.error[-1]
    ]
    if off_size:
        yield Notice(
            "off-size",
            f"The best size for {named(off_size, 2)} seems to lie outside the tokens per parameter that were "
            "tried. What that may cost widens the range. Runs on both sides of it would narrow it.",
        )


def _repeats(comparison: "Comparison", ranking: Ranking) -> Iterator[Notice]:
    borrowers: dict[str | None, list[str]] = {}
    for x in ranking.candidates:
        corpus = comparison.best_losses[x.name].corpus
        if corpus and x.epochs and x.epochs > FEW_EPOCHS and corpus.measured_by != x.name:
            borrowers.setdefault(corpus.measured_by, []).append(x.name)
    for lender, names in borrowers.items():
        source = f"that of {lender}" if lender else "Muennighoff et al.'s"
        yield Notice(
            "borrowed-decay",
            f"For {named(names, 2)}, the worth of a repeated token is {source}. "
            "Runs that repeat their data many times would measure your own.",
        )
    repeating = [
        x.name
        for x in ranking.candidates
        if x.epochs is None
        and any(notice.code == "epochs" for notice in comparison.analyses[x.name].table.notices)
    ]
    if repeating:
        yield Notice(
            "unknown-corpus",
            f"Runs of {named(repeating, 2)} read their data more than once, but the ranking is for data that "
            "never runs out. To allow for that, give the corpus's size in a column unique_tokens.",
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
            f"The tables share {counted(shared, 'row')}. The intervals take the two as independent, "
            "and so are wider than they need be.",
        )
