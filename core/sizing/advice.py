"""The size that an analysis recommends for a budget larger than any it ran."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..architecture import Architecture
from ..errors import InputError
from ..quantities import format_count
from .answer import TOO_WIDE, size_model
from .basis import AHEAD, APART, FIXED_SURFACE, NO_FLOOR, against_valleys, floorless, flop_count
from .flops import FlopCount
from .nearest import Build, Family, nearest_build, study_family
from .optimum import require_positive
from .words import format_loss, format_times

if TYPE_CHECKING:
    from ..analysis_result import Analysis

ROUGH = 3  # an interval on the size this wide, end to end, is worth a word
_NAMES = {
    "surface": "the surface",
    "isoflop": "the IsoFLOP valleys",
    "envelope": "the envelope",
    "repeated": "the repeated-data law",
}

Interval = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Opinion:
    """One approach's answer."""

    approach: str
    params: float
    tokens: float
    loss: float | None  # only a surface predicts one
    intervals: dict[str, Interval]

    @property
    def name(self) -> str:
        return _NAMES[self.approach]

    @property
    def spread(self) -> float:
        low, high = self.intervals.get("params", (1, 1))
        return high / low if low > 0 else np.inf

    def span(self, name: str) -> str:
        """An interval in words, or nothing."""
        show = format_loss if name == "loss" else format_count
        return " to ".join(map(show, self.intervals.get(name, ())))


@dataclass(frozen=True, kw_only=True)
class Advice:
    flops: float
    unique_tokens: float | None  # the table's largest corpus, where its runs repeat their data
    beyond: float  # that budget over the largest run's
    opinions: tuple[Opinion, ...]  # the one to act on comes first
    doubts: tuple[str, ...]
    build: Build | None

    @property
    def best(self) -> Opinion:
        return self.opinions[0]


def advise(analysis: "Analysis", flops: float | None = None) -> Advice | None:
    """What to train with `flops`, by default ten times the largest budget. None where no fit can say.

    The surface leads, unless it is in doubt and the valleys, which assume far less, have an answer.
    """
    frame = analysis.table.frame
    if not (analysis.table.counts and (analysis.frontiers or analysis.repeated)):
        return None
    largest = float(frame["flops"].max())
    budget = float(f"{AHEAD * largest:.2g}") if flops is None else flops
    require_positive(flops=budget)
    family = study_family(frame)
    count = flop_count(frame, family)
    unique = float(frame["unique_tokens"].max()) if analysis.repeated else None
    if not (opinions := list(_opinions(analysis, budget, unique, count))):
        return None

    doubts = []
    if _on_bound(analysis):
        doubts.append("The surface is left out, because its optimum is on a bound.")
    elif flaw := _surface_flaw(analysis, opinions[0]):
        valleys = next((other for other in opinions if other.approach == "isoflop"), None)
        if (
            valleys
            and bool(valleys.intervals) == bool(opinions[0].intervals)
            and valleys.spread < max(TOO_WIDE, opinions[0].spread)
        ):
            opinions.sort(key=lambda opinion: opinion is not valleys)
            doubts.append(f"This follows the valleys, because the surface {flaw}.")
        elif opinions[0].spread <= TOO_WIDE:
            doubts.append(f"Treat this as a guess: the surface {flaw}.")
    doubts += _doubts(analysis, *opinions)
    best = opinions[0]
    if family and family.corpus_tokens and (epochs := best.tokens / family.corpus_tokens) > 1:
        doubts.append(f"That reads the corpus {epochs:.1f} times, and the fit assumes fresh tokens.")

    def tokens_for(model: Architecture) -> float:
        return budget / (model.flops_per_token if family else float(count(model.params)))

    build = nearest_build(family or Family(), best.params, tokens_for)
    return Advice(
        flops=budget,
        unique_tokens=unique,
        beyond=budget / largest,
        opinions=tuple(opinions),
        doubts=tuple(doubts),
        build=build,
    )


def _opinions(
    analysis: "Analysis", flops: float, unique: float | None, count: FlopCount
) -> Iterator[Opinion]:
    with suppress(InputError):  # the analysis's own warnings say why there is no surface
        found = size_model(compute=flops, unique_tokens=unique, law=analysis)
        if not _on_bound(analysis):
            yield Opinion(
                approach="repeated" if unique else "surface",
                params=float(found.params),
                tokens=float(found.tokens),
                loss=float(found.loss),
                intervals={
                    name: (float(low), float(high)) for name, (low, high) in found.resampled().items()
                },
            )
    # Where runs repeat their data, the other approaches mistake that for a matter of size.
    for approach in () if analysis.repeated else ("isoflop", "envelope"):
        line = getattr(analysis, approach)
        if line and 1 < (params := float(line.params(flops))) < flops / 6:
            ends = [float(x) for x in line.params_interval(flops)] if line.samples else []
            tokens = [float(flops / count(x)) for x in (params, *ends)]
            spans = {"params": (ends[0], ends[1]), "tokens": (tokens[2], tokens[1])} if ends else {}
            yield Opinion(approach=approach, params=params, tokens=tokens[0], loss=None, intervals=spans)


def _on_bound(analysis: "Analysis") -> bool:
    """A floor of zero is an answer; any other bound means that a term of the law was not found."""
    return bool(analysis.surface and not analysis.repeated and set(analysis.surface.on_bound) - {"E"})


def _surface_flaw(analysis: "Analysis", first: Opinion) -> str | None:
    if first.approach != "surface":
        return None
    if any(notice.code == "poor-fit" for notice in analysis.warnings):
        return "fits the losses poorly"
    if first.spread > TOO_WIDE:
        return "gives too wide an interval"
    return "points outside their interval" if against_valleys(analysis) else None


def _doubts(analysis: "Analysis", best: Opinion, *others: Opinion) -> Iterator[str]:
    if best.spread > ROUGH:
        verdict = "These runs do not pin the size down" if best.spread > TOO_WIDE else "The size is rough"
        yield f"{verdict}: its interval spans {format_times(best.spread)}. Larger budgets narrow it most."
    elif not best.intervals:
        yield "There is no interval, so the size could be far off."
    own_surface = best.approach == "surface"
    if any(_apart(best, other) for other in others):
        yield "The approaches disagree, so the real uncertainty is wider than the interval."
    elif own_surface and any(notice.code in ("backtest", "sensitive") for notice in analysis.warnings):
        yield "The size moves by more than 2× with how it is fitted, so the interval is optimistic."
    if own_surface and analysis.surface and floorless(analysis.surface):
        yield NO_FLOOR
    if analysis.repeated and analysis.repeated.base_name != "fitted":
        yield FIXED_SURFACE


def _apart(one: Opinion, other: Opinion) -> bool:
    small, large = sorted((one, other), key=lambda opinion: opinion.params)
    ceiling = small.intervals.get("params", (0, small.params))[1]
    return large.params > APART * small.params and large.intervals.get("params", (large.params,))[0] > ceiling
