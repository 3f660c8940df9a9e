"""Whether two tables' losses can be compared, and what else in a comparison deserves a warning."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..analysis.result import Analysis
from ..arrays import measures
from ..errors import option
from ..findings import Notice, listing
from ..models.flops import FlopCount
from .multiplier import Multiplier
from .wording import MULTIPLIER_NAMES, times

if TYPE_CHECKING:
    from .compare import Comparison

# A study's columns that say what its loss was measured on.
PER_TOKEN = ("tokenizer", "vocab_size")
_TASK = ("data", "digits", *PER_TOKEN)
_PLURALS = {"tokenizer": "tokenizers", "vocab_size": "vocabularies"}
_OTHER_COUNT = 1.1  # FLOPs per token this far from 6N are counted another way


def obstacle(one: Analysis, other: Analysis, same_loss: bool) -> str | None:
    """Why equal losses would not be equally good models, or equal FLOPs not equal work."""
    if one.table.loss_unit != other.table.loss_unit:
        return "loss_unit"
    if bool(one.table.source.get("recounted")) != bool(other.table.source.get("recounted")):
        return "count"
    if same_loss:
        return None
    same_corpus = _same_corpus(one, other)
    if same_corpus is False:
        return "corpus" if distinct(one, "data") == distinct(other, "data") else "data"
    for column in (name for name in _TASK if not (same_corpus and name == "data")):
        mine, theirs = distinct(one, column), distinct(other, column)
        if mine and theirs and mine != theirs and not (column in PER_TOKEN and "byte" in one.table.loss_unit):
            return column
    return None


def distinct(analysis: Analysis, column: str) -> list[str]:
    frame = analysis.table.frame
    values = set(frame[column].dropna()) - {""} if column in frame else ()
    return sorted(f"{x:g}" if isinstance(x, float) else str(x) for x in values)


def _corpus_hashes(analysis: Analysis) -> dict[str, list[str]]:
    """By tokenizer. The hash of the text is that of its bytes; folders of 0.2.0 have only their own."""
    study = analysis.table.source.get("study") or {}
    stored = "fingerprint" in study and distinct(analysis, "data") == [study.get("data")]
    hashes = {str(study.get("tokenizer")): [study["fingerprint"]]} if stored else {}
    column = distinct(analysis, "corpus")
    if column:
        hashes["bytes"] = column
    return hashes


def _same_corpus(one: Analysis, other: Analysis) -> bool | None:
    """By content, where both tables tell it."""
    mine, theirs = _corpus_hashes(one), _corpus_hashes(other)
    shared = sorted(mine.keys() & theirs.keys(), key=lambda tokenizer: tokenizer != "bytes")
    return mine[shared[0]] == theirs[shared[0]] if shared else None


def comparison_notices(comparison: "Comparison") -> Iterator[Notice]:
    """Of several candidates, only what bears on their ranking: the two sides' details are not the answer."""
    if comparison.set_aside:
        yield Notice("set-aside", f"Left out for having few runs: {listing(comparison.set_aside, 3, '; ')}.")
    if not (comparison.ranking or comparison.obstacle):
        yield Notice("no-ranking", "There is no ranking, which needs runs with FLOPs from every candidate.")
    several = comparison.ranking and len(comparison.analyses) > 2
    for notice in _pair_notices(comparison):
        if not several or notice.code == "assumed-comparable":
            yield notice
        elif notice.code == "flop-counts":
            sides = f"A is {comparison.baseline.name}, and B is {comparison.candidate.name}."
            yield Notice(notice.code, f"{notice.message} {sides}")


def _pair_notices(comparison: "Comparison") -> Iterator[Notice]:
    one, other = (side.analysis for side in comparison.sides)
    if not comparison.exponents:
        yield Notice("no-exponents", "No approach gives an exponent on both sides.")
    if comparison.obstacle:
        yield Notice(
            "incomparable",
            f"The losses cannot be compared. {_obstacle_text(comparison.obstacle, one, other)}",
        )
    elif not comparison.multipliers:
        yield _no_multiplier(comparison)
    for letter, analysis in ("A", one), ("B", other):
        if "alpha" in comparison.exponents and (analysis.poor_fit or not analysis.has_surface):
            yield Notice(
                "poor-surface",
                f"{letter}'s surface does not describe its runs, so it gives no multiplier, and the "
                "differences in its exponents say little.",
            )
    shared = _shared_rows(one, other)
    if shared:
        yield Notice(
            "shared-runs",
            f"{shared:,} rows are in both tables. The intervals take the two as independent, and so are "
            "wider than they need be.",
        )
    first = comparison.multiplier
    if not first:
        return
    if not comparison.same_loss and not (distinct(one, "data") and distinct(other, "data")):
        yield Notice(
            "assumed-comparable",
            "A table does not say what its loss was measured on. The multiplier holds only if all used "
            "the same held-out text and tokenizer.",
        )
    for (letter, simple), (rival, full) in (("A", one), ("B", other)), (("B", other), ("A", one)):
        N = math.exp(np.log(measures(full.table.frame)[0]).mean())
        excess = float(full.runs.cost(N)) / (6 * N)
        if simple.runs.cost == FlopCount() and not 1 / _OTHER_COUNT < excess < _OTHER_COUNT:
            yield Notice(
                "flop-counts",
                f"{letter}'s FLOPs are 6ND, and {rival}'s about {times(excess)} that. If the two only count "
                "differently, the multiplier is off by as much.",
            )
    if first.approach == "trend":
        yield Notice(
            "best-runs",
            "The multiplier compares the best runs as they are, for want of valleys or a surface on both "
            "sides. It takes in any difference in how well their sizes were chosen.",
        )
    if not first.overall.interval:
        yield Notice("no-interval", "The multiplier has no interval, so the difference may be noise.")
    for second in comparison.multipliers[1:]:
        if _apart(first, second):
            names = (MULTIPLIER_NAMES[found.approach] for found in (first, second))
            yield Notice(
                "disagreement",
                f"The multipliers by {' and by '.join(names)} differ by more than their noise, so the real "
                "uncertainty is wider than either interval.",
            )


def _obstacle_text(what: str, one: Analysis, other: Analysis) -> str:
    if what == "loss_unit":
        units = f"A's loss is in {one.table.loss_unit} and B's in {other.table.loss_unit}"
        return f"{units}. Choose one unit with {option('loss')}."
    if what == "count":
        return "One counts the FLOPs of embeddings and the other does not."
    remedy = ""
    if what in PER_TOKEN:
        remedy = f" Compare them with {option('loss', 'bits_per_byte')}."
    elif what != "digits":
        remedy = f" If the held-out text is in fact the same, pass {option('same_loss', True)}."
    if what == "corpus":
        name = ", ".join(distinct(one, "data"))
        return f"They differ in data: both name {name}, but the contents are not the same.{remedy}"
    values = " and ".join(", ".join(distinct(side, what)) for side in (one, other))
    return f"They differ in {_PLURALS.get(what, what)} ({values}).{remedy}"


def _no_multiplier(comparison: "Comparison") -> Notice:
    if not comparison.baseline.best_losses:
        return Notice(
            "no-frontier",
            "There is no compute multiplier. It needs, on both sides, two bracketed valleys, or a surface "
            "that fits, or three budgets whose best loss falls.",
        )
    curves = zip("AB", (side.best_losses for side in comparison.sides), strict=True)
    (good, better), (bad, worse) = sorted(curves, key=lambda item: item[1]["loss"].min())
    ratio = worse["flops"][-1] / better["flops"][0]
    bound = f" So {bad} needs over {times(ratio)} the compute of {good} there." if ratio > 1 else ""
    return Notice(
        "no-overlap",
        f"No loss is reached by both: {bad}'s best losses go down to {worse['loss'].min():.4g}, and "
        f"{good}'s start at {better['loss'].max():.4g}.{bound} Give {bad} larger budgets.",
    )


def _shared_rows(one: Analysis, other: Analysis) -> int:
    mine, theirs = (x.table.frame[["tokens", "loss"]].dropna().drop_duplicates() for x in (one, other))
    return len(mine.merge(theirs))


def _apart(first: Multiplier, second: Multiplier) -> bool:
    """Whether the two bands part at most of the losses that both cover."""
    if not (first.overall.interval and second.overall.interval):
        return False
    (loss, low, high), (other_loss, other_low, other_high) = (
        np.array([(level.loss, *(level.multiplier.interval or ())) for level in found.levels[::-1]]).T
        for found in (first, second)
    )
    common = (other_loss[0] <= loss) & (loss <= other_loss[-1])
    parted = (low > np.interp(loss, other_loss, other_high)) | (high < np.interp(loss, other_loss, other_low))
    return bool(2 * parted[common].sum() > common.sum())
