"""A ranking in words and rows."""

from collections.abc import Iterator
from textwrap import fill

from ..comparison.result import Ranking
from ..findings import Table, listing
from ..quantities import format_flops, format_loss, format_times, span

SURE = 0.95
_MOST_CROSSINGS = 2


def _times(value: float) -> str:
    return format_times(float(f"{value:.2g}"))


def _chance(value: float) -> str:
    return ">99%" if value > 0.99 else "<1%" if value < 0.01 else f"{value:.0%}"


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
    contenders = {x.name for x in ranking.candidates if x.chance_best >= 1 - SURE} | {
        best.name,
        ranking.baseline,
    }
    for x in [x for x in ranking.crossings if {x.before, x.after} & contenders][:_MOST_CROSSINGS]:
        passes = "overtakes" if x.observed else "would, if its trend held, overtake"
        yield f"{x.after} {passes} {x.before} near {format_flops(float(f'{x.flops:.1g}'))} FLOPs."
    forecasts = [(x.forecast.value, x.name) for x in ranking.candidates if x.forecast]
    if len(forecasts) == len(ranking.candidates) and (favourite := min(forecasts)[1]) != best.name:
        yield f"Their separate forecasts favour {favourite}, but have ranked real runs less well."
