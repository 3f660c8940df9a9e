"""A comparison in words and rows, for the terminal, the page and the notebook alike."""

import math
from collections.abc import Iterator
from textwrap import fill
from typing import TYPE_CHECKING

from ..analysis.advice import TITLES
from ..classic.wording import APPROACH_NAMES
from ..findings import (
    Table,
    format_flops,
    format_loss,
    format_times,
    interval_name,
    interval_text,
    listing,
    rounded,
    span,
)
from .multiplier import Estimate, Multiplier
from .ranking import Ranking

if TYPE_CHECKING:
    from .compare import Comparison, ForecastAt

MULTIPLIER_NAMES = TITLES | {"trend": "the best runs"}
EXPONENT_NAMES = {key: f"a, {name}" for key, name in APPROACH_NAMES.items()} | {"alpha": "α", "beta": "β"}
_SHOWN_LEVELS = 5
_CLOSE_CALL = 1 / 3  # of the way from no gain to the estimate, below which an interval only just excludes 1
_LONGEST_NAME = 30  # that leaves the numbers room in 80 columns
SURE = 0.95
_MOST_CROSSINGS = 2


def times(value: float) -> str:
    return f"{value:#.3g}×" if value < 99.95 else f"{format_flops(value)}×"


def verdict(comparison: "Comparison") -> list[str]:
    """The answer in a few sentences. Of several candidates, the ranking comes first."""
    pair = pair_verdict(comparison)
    ranked = list(ranking_verdict(comparison.ranking)) if comparison.ranking else []
    return ranked + pair if len(comparison.analyses) > 2 else pair + ranked


def pair_verdict(comparison: "Comparison") -> list[str]:
    """The multiplier, its trend, the forecast and the exponents."""
    a, b = comparison.baseline.name, comparison.candidate.name
    sentences = []
    if comparison.multiplier:
        sentences += [_gain(comparison.multiplier, a, b), _trend(comparison.multiplier, a, b)]
    elif not comparison.ranking:
        sentences.append("There is no compute multiplier.")
    if comparison.forecast:
        sentences.append(_forecast(comparison.forecast, a, b))
    return sentences + _exponents(comparison)


def summary(comparison: "Comparison") -> list[Table]:
    """What fits one screen."""
    ranking = [ranking_table(comparison.ranking, _LONGEST_NAME)] if comparison.ranking else []
    if ranking and len(comparison.analyses) > 2:
        return ranking
    title = f"{comparison.candidate.name} (B) against {comparison.baseline.name} (A), over all their runs"
    notes = pair_verdict(comparison)
    return [*ranking, Table(title, notes=notes)] if notes else ranking


def tables(comparison: "Comparison", with_ranking: bool = True) -> Iterator[Table]:
    """The ranking, the exponents, and each multiplier."""
    if comparison.ranking and with_ranking:
        yield ranking_table(comparison.ranking)._replace(notes=())
    if comparison.exponents:
        yield Table("Exponents", ("", "A", "B", "B − A", interval_name(False)), _exponent_rows(comparison))
    for found in comparison.multipliers:
        header = "Loss", "A's FLOPs", "B's FLOPs", "Multiplier", interval_name(False)
        yield Table(
            f"Compute at equal loss, by {MULTIPLIER_NAMES[found.approach]}", header, _level_rows(found)
        )


def _exponent_rows(comparison: "Comparison") -> list[tuple[str, ...]]:
    signed = "{:+.3f}".format
    return [
        (
            EXPONENT_NAMES[name],
            f"{x.baseline.value:.3f}",
            f"{x.candidate.value:.3f}",
            signed(x.difference.value),
            span(x.difference.interval, signed),
        )
        for name, x in comparison.exponents.items()
    ]


def _level_rows(found: Multiplier) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [
        (
            f"{level.loss:#.4g}",
            format_flops(level.baseline_flops),
            format_flops(level.candidate_flops),
            times(level.multiplier.value),
            span(level.multiplier.interval, times),
        )
        for level in found.levels[:: (len(found.levels) - 1) // (_SHOWN_LEVELS - 1)]
    ]
    totals = {"overall": found.overall, "change per 10×": found.per_decade}
    return rows + [(name, "", "", times(x.value), span(x.interval, times)) for name, x in totals.items() if x]


def _stated(estimate: Estimate) -> str:
    return times(estimate.value) + interval_text(estimate.interval, times)


def _gain(found: Multiplier, a: str, b: str) -> str:
    approach = MULTIPLIER_NAMES[found.approach]
    clear = [level for level in found.levels if level.multiplier.side(1)]
    if clear and clear[0].multiplier.side(1) != clear[-1].multiplier.side(1):  # an average would hide that
        first, last = found.levels[0], found.levels[-1]
        return (
            f"They change places, and {b if clear[-1].multiplier.side(1) > 0 else a} ends ahead. By "
            f"{approach}, {a} takes {_stated(first.multiplier)} the FLOPs of {b} for a loss of "
            f"{first.loss:#.4g}, and {_stated(last.multiplier)} for {last.loss:#.4g}."
        )
    side = found.overall.side(1)
    nearest = min(found.overall.interval or [1], key=lambda end: abs(math.log(end)))
    close = side and math.log(nearest) / math.log(found.overall.value) < _CLOSE_CALL
    needs = "probably needs" if close else "needs"
    lead = (
        f"{b} {needs} {'less' if side > 0 else 'more'} compute" if side else "Neither is clearly the cheaper"
    )
    text = f"{lead} for the same loss: {a} takes {_stated(found.overall)} the FLOPs of {b}, by {approach}."
    if close:
        least = max(nearest, 1 / nearest) - 1
        text += f" That is a close call: the difference could be as little as {max(least, 0.01):.0%}."
    return text


def _trend(found: Multiplier, a: str, b: str) -> str:
    change = found.per_decade
    if change is None:
        return "The losses that both reach span too little compute to say how that changes with scale."
    direction = change.side(1)
    moves = {
        1: f"Scale favours {b}",
        -1: f"Scale favours {a}",
        0: "These runs show no clear trend with scale",
    }
    return f"{moves[direction]}: the multiplier changes by {_stated(change)} for each 10× in compute."


def _forecast(found: "ForecastAt", a: str, b: str) -> str:
    first, second = (
        f"{format_loss(x.value)} ({span(x.interval, format_loss)})" if x.interval else format_loss(x.value)
        for x in (found.baseline, found.candidate)
    )
    return f"At {format_flops(found.flops)} FLOPs the forecast is {first} for {a} and {second} for {b}."


def _exponents(comparison: "Comparison") -> list[str]:
    found = {
        name: comparison.exponents[key].difference
        for key, name in APPROACH_NAMES.items()
        if key in comparison.exponents and comparison.exponents[key].difference.interval
    }
    moved = [
        f"{'faster' if x.value > 0 else 'more slowly'} by the {name} fit ({x.value:+.3f} in a)"
        for name, x in found.items()
        if x.side(0)
    ]
    if moved:
        others = "; the other fits cannot tell" if len(moved) < len(found) else ""
        return [f"The best size of {comparison.candidate.name} grows {', and '.join(moved)}{others}."]
    return ["The exponents a do not differ by more than their noise."] if found else []


def ranking_table(ranking: Ranking, longest_name: int = 1000) -> Table:
    """Longer names take several lines."""
    here, there = format_flops(ranking.runs_flops), format_flops(ranking.flops)
    rows = [
        (
            fill(x.name, longest_name),
            format_loss(x.runs_loss),
            _times(x.multiplier.value) if x.multiplier else "",
            span(x.multiplier.interval, _times) if x.multiplier else "",
            _chance(x.chance_best),
        )
        for x in ranking.candidates
    ]
    header = "", f"Loss at\n{here}", "Compute\nmultiplier", f"Rough range\nat {there}", "Chance\nof best"
    meaning = f"At 2×, a candidate needs half the compute of {ranking.baseline} for the same loss."
    notes = [*ranking_verdict(ranking), meaning]
    return Table(f"Ranking for {there} FLOPs, by the largest runs that all have made", header, rows, notes)


def ranking_verdict(ranking: Ranking) -> Iterator[str]:
    best, *others = ranking.candidates
    here, there = format_flops(ranking.runs_flops), format_flops(ranking.flops)
    if best.chance_best >= SURE:
        yield f"{best.name} is the best at {there} FLOPs, with a chance of {_chance(best.chance_best)}."
    else:
        rivals = sorted(others, key=lambda x: -x.chance_best)
        names = listing([x.name for x in rivals if x.chance_best >= 1 - SURE or x is rivals[0]], 2, "; ")
        remedy = "Larger runs" if best.runs_chance_best >= SURE else "More seeds, or larger runs,"
        yield (
            f"{best.name} leads at {here} FLOPs, but the runs cannot tell for sure that it beats {names} "
            f"at {there}. {remedy} would tell."
        )
    contenders = {x.name for x in ranking.candidates if x.chance_best >= 1 - SURE}
    contenders |= {best.name, ranking.baseline}
    for x in [x for x in ranking.crossings if {x.before, x.after} & contenders][:_MOST_CROSSINGS]:
        passes = "overtakes" if x.observed else "would, if its trend held, overtake"
        yield f"{x.after} {passes} {x.before} near {format_flops(rounded(x.flops, 1))} FLOPs."
    forecasts = [(x.forecast.value, x.name) for x in ranking.candidates if x.forecast]
    favourite = min(forecasts)[1] if len(forecasts) == len(ranking.candidates) else best.name
    if favourite != best.name:
        yield f"Their separate forecasts favour {favourite}, but have ranked real runs less well."


def _times(value: float) -> str:
    return format_times(rounded(value, 2))


def _chance(value: float) -> str:
    return ">99%" if value > 0.99 else "<1%" if value < 0.01 else f"{value:.0%}"
