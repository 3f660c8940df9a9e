"""The size that an analysis recommends for a budget larger than any it ran."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..architecture import Architecture
from ..errors import InputError
from ..quantities import format_count
from .answer import TOO_WIDE, size_model
from .basis import flop_count
from .nearest import Build, Family, nearest_build, study_family

if TYPE_CHECKING:
    from ..analysis_result import Analysis

AHEAD = 10  # times the largest budget
APART = 1.5  # a factor between two approaches' sizes that is worth saying, if their intervals say so too
_NAMES = {"surface": "the surface", "isoflop": "the IsoFLOP valleys", "envelope": "the envelope"}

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
        show = "{:#.4g}".format if name == "loss" else format_count
        return " to ".join(map(show, self.intervals.get(name, ())))


@dataclass(frozen=True, kw_only=True)
class Advice:
    flops: float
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
    flops = flops or float(f"{AHEAD * largest:.2g}")
    family = study_family(frame)
    count = flop_count(frame, family)

    opinions = []
    try:
        found = size_model(compute=flops, law=analysis)
        intervals = found.resampled()
        opinions.append(
            Opinion(
                approach="surface",
                params=float(found.params),
                tokens=float(found.tokens),
                loss=float(found.loss),
                intervals={name: (float(low), float(high)) for name, (low, high) in intervals.items()},
            )
        )
    except InputError:
        pass  # the analysis's own warnings say why there is no surface
    for approach in ("isoflop", "envelope"):
        if (line := getattr(analysis, approach)) and 1 < (params := float(line.params(flops))) < flops / 6:
            ends = [float(x) for x in line.params_interval(flops)] if line.samples else []
            tokens = [float(flops / count(x)) for x in (params, *ends)]
            spans = {"params": (ends[0], ends[1]), "tokens": (tokens[2], tokens[1])} if ends else {}
            opinions.append(
                Opinion(approach=approach, params=params, tokens=tokens[0], loss=None, intervals=spans)
            )
    if not opinions:
        return None

    doubts = []
    codes = {notice.code for notice in analysis.warnings}
    if opinions[0].approach == "surface" and not analysis.repeated:
        assert analysis.surface
        valleys = next((other for other in opinions if other.approach == "isoflop"), None)
        flaws = {
            "has its optimum on a bound": set(analysis.surface.on_bound) - {"E"},
            "fits the losses poorly": "poor-fit" in codes,
            "gives too wide an interval": opinions[0].spread > TOO_WIDE,
        }
        if flaw := next((text for text, present in flaws.items() if present), None):
            if valleys and valleys.spread < max(TOO_WIDE, opinions[0].spread):
                opinions.insert(0, opinions.pop(opinions.index(valleys)))
                doubts.append(f"This follows the valleys, because the surface {flaw}.")
            elif "wide" not in flaw:
                doubts.append(f"Treat this as a rough guess: the surface {flaw}.")
    best = opinions[0]
    if best.spread > TOO_WIDE:
        doubts.append("These runs do not pin the size down. Larger budgets narrow it most, then more seeds.")
    elif not best.intervals:
        doubts.append("There is no interval, so the size could be far off.")
    if any(_apart(best, other) for other in opinions[1:]):
        doubts.append("The approaches disagree, so the real uncertainty is wider than the interval.")
    elif codes & {"backtest", "sensitive"} and best.approach == "surface":
        doubts.append("The size moves by more than 2× with how it is fitted, so the interval is optimistic.")
    if family and family.corpus_tokens and best.tokens > family.corpus_tokens:
        doubts.append(
            f"That reads the corpus {best.tokens / family.corpus_tokens:.1f} times, and the fit assumes "
            f"fresh tokens."
        )

    def tokens_for(model: Architecture) -> float:
        return flops / (model.flops_per_token if family else float(count(model.params)))

    build = nearest_build(family or Family(), best.params, tokens_for)
    return Advice(
        flops=flops, beyond=flops / largest, opinions=tuple(opinions), doubts=tuple(doubts), build=build
    )


def _apart(one: Opinion, other: Opinion) -> bool:
    small, large = sorted((one, other), key=lambda opinion: opinion.params)
    ceiling = small.intervals.get("params", (0, small.params))[1]
    return large.params > APART * small.params and large.intervals.get("params", (large.params,))[0] > ceiling
