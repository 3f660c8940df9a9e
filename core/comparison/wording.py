"""A comparison in words and rows, for the terminal, the page and the notebook alike."""

from collections.abc import Iterator, Sequence
from textwrap import fill
from typing import TYPE_CHECKING

from ..classic.wording import APPROACH_NAMES
from ..findings import (
    Table,
    format_count,
    format_flops,
    format_loss,
    format_times,
    interval_name,
    interval_text,
    listing,
    rounded,
    span,
)
from ..laws.repeated import ONE_EPOCH
from .estimate import Estimate
from .multiplier import Multiplier
from .ranking import SURE, Ranked, Ranking

if TYPE_CHECKING:
    from .compare import Comparison

EXPONENT_NAMES = {key: f"a, {name}" for key, name in APPROACH_NAMES.items()} | {"alpha": "α", "beta": "β"}
LONGEST_NAME = 26  # that leaves the numbers room in 80 columns
_SHOWN_LEVELS = 5
_MOST_CROSSINGS = 2
_STEADY = 0.05  # a change in the multiplier that is not worth stating, unless it is clear


def times(value: float) -> str:
    """To the hundredth near 1, where that tells candidates apart."""
    if 0.1 <= value < 9.95:
        return f"{value:.2f}×" if value < 2.995 else f"{value:.1f}×"
    return format_times(rounded(value, 2))


def named(names: Sequence[str], most: int = 3) -> str:
    """As a sentence lists them. Semicolons part those that hold commas."""
    separator = "; " if any("," in name for name in names) else ", "
    if 1 < len(names) <= most:
        return f"{separator.join(names[:-1])} and {names[-1]}"
    return listing(names, most, separator)


def verdict(comparison: "Comparison") -> list[str]:
    """The answer in a few sentences. The first names the winner, or says that there is none."""
    ranking = comparison.ranking
    if not ranking:
        why = "the losses cannot be compared" if comparison.obstacle else "there is no ranking"
        return [f"No winner is named, since {why}.", *_exponents(comparison)]
    candidate = next(x for x in ranking.candidates if x.name == comparison.candidate.name)
    sentences = [*_winner(ranking), *_course(ranking, candidate), *_repeats(ranking), *_crossings(ranking)]
    return sentences + _exponents(comparison) if len(ranking) == 2 else sentences


def summary(comparison: "Comparison", longest_name: int = 1000) -> Table:
    """The ranking and the verdict. Longer names take several lines."""
    ranking = comparison.ranking
    notes = verdict(comparison)
    if not ranking:
        return Table(f"{comparison.candidate.name} against {comparison.baseline.name}", notes=notes)
    here, there = f"at {format_flops(ranking.runs_flops)}", f"at {format_flops(ranking.flops)}"
    header = "", f"Best loss\n{here}", f"Multiplier\n{there}", f"Rough range\n{there}", "Chance\nof best"
    rows = [
        (
            fill(x.name, longest_name),
            format_loss(x.runs_loss) if x.runs_loss else "",
            times(x.multiplier.value) if x.multiplier else "",
            span(x.multiplier.interval, times) if x.multiplier and x.name != ranking.baseline else "",
            _chance(x.chance_best),
        )
        for x in ranking.candidates
    ]
    if any(x.multiplier and x.name != ranking.baseline for x in ranking.candidates):
        notes.append(f"At 2×, a candidate needs half the compute of {ranking.baseline} for the same loss.")
    return Table(f"Ranking for {format_flops(ranking.flops)} FLOPs", header, rows, notes)


def details(comparison: "Comparison") -> Iterator[Table]:
    """The best other candidate beside the baseline."""
    pair = f"{comparison.candidate.name} (B) against {comparison.baseline.name} (A)"
    if comparison.multiplier:
        header = "B's FLOPs", "Loss", "A's FLOPs", "Multiplier", interval_name(False)
        yield Table(f"Compute at equal loss: {pair}", header, _level_rows(comparison.multiplier))
    if comparison.exponents:
        header = "", "A", "B", "B − A", interval_name(False)
        yield Table(f"Exponents: {pair}", header, _exponent_rows(comparison))


def _winner(ranking: Ranking) -> Iterator[str]:
    best, *others = ranking.candidates
    here, there = format_flops(ranking.runs_flops), format_flops(ranking.flops)
    if ranking.winner:
        yield f"{best.name} is the best at {there} FLOPs, with a chance of {_chance(best.chance_best)}."
        return
    rivals = [x.name for x in others if x.chance_best >= 1 - SURE]
    rival = rivals[0] if len(rivals) == 1 else "the others"
    yield f"At {there} FLOPs, the runs cannot tell whether {best.name} beats {rival}."
    ahead = [x.name for x in ranking.candidates if x.beats_baseline]
    if ahead:
        beat = "beat" if len(ahead) > 1 else "beats"
        yield f"But {named(ahead)} clearly {beat} {ranking.baseline}, the baseline."
    leader = max(ranking.candidates, key=lambda x: x.runs_chance_best)
    if not all(x.runs_loss for x in ranking.candidates):
        yield "Runs of all the candidates at one large budget would narrow the range."
    elif leader.runs_chance_best >= SURE:
        yield f"At {here} FLOPs, which all have run, {leader.name} is the best. Larger runs would tell."
    else:
        yield "More seeds, or larger runs, would narrow the range."


def _course(ranking: Ranking, x: Ranked) -> Iterator[str]:
    """How one candidate's multiplier gets from the runs to the target budget."""
    if not x.runs_multiplier:
        return
    here, there = format_flops(ranking.runs_flops), format_flops(ranking.flops)
    start = f"The multiplier of {x.name} is {_stated(x.runs_multiplier)} at {here} FLOPs"
    if not x.multiplier:
        yield f"{start}."
        return
    if not x.per_decade:
        yield f"{start}. Its runs are too few to show a trend."
        return
    if here == there:
        change, end = x.per_decade.value, "with compute"
    else:
        change, end = (
            x.multiplier.value / x.runs_multiplier.value,
            f"to {times(x.multiplier.value)} at {there}",
        )
    verb, side = ("rise", 1) if change > 1 else ("fall", -1)
    if x.per_decade.side(1) == side:
        yield f"{start}, and {verb}s {end}."
    elif abs(change - 1) >= _STEADY:
        yield f"{start}, and may {verb} {end}."
    else:
        yield f"{start}, with no clear trend."


def _epochs(ranking: Ranking) -> list[str]:
    return [
        f"{format_count(rounded(x.epochs, 2))} epochs for {x.name}"
        for x in ranking.candidates
        if x.epochs and x.epochs > ONE_EPOCH
    ]


def _repeats(ranking: Ranking) -> Iterator[str]:
    epochs = named(_epochs(ranking))
    if epochs:
        yield f"Repeated data is allowed for: {format_flops(ranking.flops)} FLOPs take {epochs}."


def _crossings(ranking: Ranking) -> Iterator[str]:
    contenders = {
        x.name for x in ranking.candidates if x.chance_best >= 1 - SURE or x.runs_chance_best >= SURE
    }
    for x in [x for x in ranking.crossings if {x.before, x.after} & contenders][:_MOST_CROSSINGS]:
        passes = "overtakes" if x.observed else "would, on this course, overtake"
        yield f"{x.after} {passes} {x.before} near {format_flops(rounded(x.flops, 1))} FLOPs."


def _exponents(comparison: "Comparison") -> list[str]:
    a, b = comparison.baseline.name, comparison.candidate.name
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
        return [f"The best size of {b} grows {', and '.join(moved)}{others}."]
    return [f"The exponents a of {a} and {b} do not differ by more than their noise."] if found else []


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
    def row(flops: float, loss: str, x: Estimate) -> tuple[str, ...]:
        figures = times(x.value), span(x.interval, times)
        return format_flops(flops), loss, format_flops(flops * x.value), *figures

    levels = found.levels[:: -max((len(found.levels) - 1) // (_SHOWN_LEVELS - 1), 1)]
    rows = {rounded(found.flops, 3): row(found.flops, "", found.overall)}
    for x in levels:
        rows[rounded(x.candidate_flops, 3)] = row(x.candidate_flops, format_loss(x.loss), x.multiplier)
    change = found.per_decade
    last = [("change per 10×", "", "", times(change.value), span(change.interval, times))] if change else []
    return [rows[flops] for flops in sorted(rows)] + last


def _stated(estimate: Estimate) -> str:
    return times(estimate.value) + interval_text(estimate.interval, times)


def _chance(value: float) -> str:
    return ">99%" if value > 0.99 else "<1%" if value < 0.01 else f"{value:.0%}"
