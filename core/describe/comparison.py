"""A comparison in words and rows, for the terminal, the page and the notebook alike."""

import math
from collections.abc import Iterator

from ..comparison.result import Contrast, Estimate, ForecastAt, Multiplier
from ..findings import Table
from ..quantities import format_flops, format_loss, span
from .fits import APPROACH_NAMES
from .forecast import interval_name
from .ranking import ranking_table, ranking_verdict

MULTIPLIER_NAMES = {"isoflop": "the IsoFLOP valleys", "surface": "the surface", "trend": "the best runs"}
EXPONENT_NAMES = {key: f"a, {name}" for key, name in APPROACH_NAMES.items()} | {"alpha": "α", "beta": "β"}
_SHOWN_LEVELS = 5
_CLOSE_CALL = 1 / 3  # of the way from no gain to the estimate, below which an interval only just excludes 1
_LONGEST_NAME = 30  # that leaves the numbers room in 80 columns


def times(value: float) -> str:
    return f"{value:#.3g}×" if value < 99.95 else f"{format_flops(value)}×"


def verdict(comparison: Contrast) -> list[str]:
    """The answer in a few sentences. Of several candidates, the ranking comes first."""
    pair, ranked = (
        pair_verdict(comparison),
        [*ranking_verdict(comparison.ranking)] if comparison.ranking else [],
    )
    return ranked + pair if len(comparison.analyses) > 2 else pair + ranked


def pair_verdict(comparison: Contrast) -> list[str]:
    """The multiplier, its trend, the forecast and the exponents."""
    found, (a, b) = comparison.multiplier, (side.name for side in comparison.sides)
    sentences = [_gain(found, a, b), _trend(found, a, b)] if found else []
    sentences += [] if found or comparison.ranking else ["There is no compute multiplier."]
    sentences += [_forecast(comparison.forecast, a, b)] if comparison.forecast else []
    return sentences + _exponents(comparison)


def summary(comparison: Contrast) -> list[Table]:
    """What fits one screen."""
    ranking = [ranking_table(comparison.ranking, _LONGEST_NAME)] if comparison.ranking else []
    if ranking and len(comparison.analyses) > 2:
        return ranking
    title = f"{comparison.candidate.name} (B) against {comparison.baseline.name} (A), over all their runs"
    return ranking + [Table(title, notes=notes) for notes in [pair_verdict(comparison)] if notes]


def tables(comparison: Contrast) -> Iterator[Table]:
    """The ranking, the exponents, and each multiplier."""
    if comparison.ranking:
        yield ranking_table(comparison.ranking)._replace(notes=())
    if comparison.exponents:
        yield Table("Exponents", ("", "A", "B", "B − A", interval_name(False)), _exponent_rows(comparison))
    for found in comparison.multipliers:
        header = "Loss", "A's FLOPs", "B's FLOPs", "Multiplier", interval_name(False)
        yield Table(
            f"Compute at equal loss, by {MULTIPLIER_NAMES[found.approach]}", header, _level_rows(found)
        )


def _exponent_rows(comparison: Contrast) -> list[tuple[str, ...]]:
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
    return times(estimate.value) + f" (roughly {span(estimate.interval, times)})" * bool(estimate.interval)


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
    amount = f"{'probably ' * bool(close)}needs {'less' if side > 0 else 'more'} compute"
    lead = f"{b} {amount}" if side else "Neither is clearly the cheaper"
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


def _forecast(found: ForecastAt, a: str, b: str) -> str:
    first, second = (
        format_loss(x.value) + f" ({span(x.interval, format_loss)})" * bool(x.interval)
        for x in (found.baseline, found.candidate)
    )
    return f"At {format_flops(found.flops)} FLOPs the forecast is {first} for {a} and {second} for {b}."


def _exponents(comparison: Contrast) -> list[str]:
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
