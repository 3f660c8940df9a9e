"""The classic fits and their checks, in tables and sentences."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..arrays import numbers_in
from ..errors import option
from ..findings import (
    Notice,
    Table,
    counted,
    format_count,
    format_flops,
    format_loss,
    interval_name,
    interval_text,
    listing,
    run_label,
    span,
)
from ..solver.estimates import TAIL, LawFit
from ..solver.forms import formula_text
from .results import Valley

if TYPE_CHECKING:
    from ..analysis.result import Analysis

APPROACH_NAMES = {"envelope": "envelope", "isoflop": "IsoFLOP", "surface": "surface"}
PUBLISHED_EXPONENTS = {
    "Chinchilla, envelope": 0.50,
    "Chinchilla, IsoFLOP": 0.49,
    "Chinchilla, surface": 0.46,
    "Kaplan": 0.73,
}
# Shares that a study records beside the loss, with their titles.
SHARES = {"accuracy": "Accuracy", "dropped": "Dropped"}
WIDE = 0.3  # an interval of `a` this wide holds both Chinchilla's exponent and Kaplan's
APART = 1.5  # a factor between two approaches' sizes that is worth saying, if their intervals say so too


def check_messages(analysis: "Analysis") -> dict[str, str]:
    """A sentence for each check that could be made."""
    found, messages = analysis.diagnostics, {"agreement": _agreement(analysis)}
    noise = found.seed_noise
    if noise:
        messages["seed_noise"] = (
            f"Seeds move the loss by {noise.spread:.2%} (one standard deviation, from "
            f"{counted(noise.cells, 'repeated run')}), so a difference under "
            f"{2 * math.sqrt(2) * noise.spread:.1%} may be seed noise."
        )
    test = found.backtest
    if test:
        messages["backtest"] = (
            f"Fitted to the runs below {format_flops(test.below)} FLOPs, the surface misses the other "
            f"{test.rows} losses by {test.loss_error:.1%} on average ({test.worst_loss_error:.1%} at worst), "
            f"and picks {_size(test.params)} parameters at {format_flops(test.flops)} FLOPs where all "
            f"runs pick {_size(test.params_from_all)}."
        )
    if found.sensitivity:
        first, *others = found.sensitivity.variants
        furthest = max(others, key=lambda variant: abs(math.log(variant.params / first.params)))
        messages["sensitivity"] = (
            f"The answer moves most {furthest.name}: a from {first.a:.3f} to {furthest.a:.3f}, and "
            f"tokens per parameter at {format_flops(found.sensitivity.flops)} FLOPs from "
            f"{_ratio(first.tokens_per_param)} to {_ratio(furthest.tokens_per_param)}."
        )
    return messages


def next_sizes(valley: Valley) -> str:
    """Which sizes would bracket a valley."""
    smaller, larger = format_count(valley.sizes[0] / 2), format_count(valley.sizes[-1] * 2)
    if valley.extend == "both":
        return f"add other sizes, such as {smaller} and {larger}"
    return f"add {valley.extend} sizes, such as {smaller if valley.extend == 'smaller' else larger}"


def _size(params: float) -> str:
    if params < 1:
        return "under 1"
    return "over 1e15" if params > 1e15 else format_count(params)


def _ratio(ratio: float) -> str:
    if ratio < 1e-3:
        return "under 0.001"
    return "over 1B" if ratio > 1e9 else format_count(ratio)


def _agreement(analysis: "Analysis") -> str:
    exponents, found = {name: fit.a for name, fit in analysis.frontiers.items()}, analysis.agreement
    if not exponents:
        return "No approach gives an exponent, so there is nothing to compare."
    if len(exponents) == 1:
        [only] = exponents
        return f"Only the {APPROACH_NAMES[only]} fit gives an exponent, so there is nothing to compare."
    extent = f"a runs from {min(exponents.values()):.3f} to {max(exponents.values()):.3f}"
    if found.agree is None:
        return f"Over the approaches {extent}; without intervals, that may or may not be noise."
    if found.agree:
        return f"The approaches agree within their intervals: {extent}."
    pairs = (" and ".join(f"{APPROACH_NAMES[x]} ({exponents[x]:.3f})" for x in pair) for pair in found.apart)
    return f"The approaches disagree by more than their noise: {'; '.join(pairs)}."


def exponents_table(analysis: "Analysis") -> Table:
    frontiers, show = analysis.frontiers, "{:.3f}".format
    rows = []
    for key, name in APPROACH_NAMES.items():
        fit = frontiers.get(key)
        rows.append((name, show(fit.a), span(fit.intervals.get("a"), show)) if fit else (name, "none", ""))
    notes = [_agreement(analysis)]
    if analysis.surface and abs(frontiers["surface"].a - analysis.surface.a) >= 5e-4:
        notes.append(f"The surface's is in this table's FLOPs. Under C = 6ND it is {analysis.surface.a:.3f}.")
    if analysis.predicted_a is not None:
        rows.append(("you predicted", show(analysis.predicted_a), ""))
        notes += filter(None, [_prediction(analysis)])
    return Table(
        "Exponent a in N* ∝ C^a", ("Approach", "a", interval_name(False)), rows if frontiers else (), notes
    )


def _prediction(analysis: "Analysis") -> str:
    spans = {
        APPROACH_NAMES[key]: fit.intervals["a"] for key, fit in analysis.frontiers.items() if fit.intervals
    }
    a = analysis.predicted_a
    if a is None or not spans:
        return ""
    inside = [name for name, (low, high) in spans.items() if low <= a <= high]
    if len(inside) in (0, len(spans)):
        return f"Your prediction lies {'inside' if inside else 'outside'} every interval."
    noun = "intervals" if len(inside) > 1 else "interval"
    return f"Your prediction lies inside the {' and '.join(inside)} {noun} only."


def valleys_table(analysis: "Analysis", most: int) -> Table:
    """The fullest valleys, with any share that the study records for each one's best run."""
    fullest = set(sorted(analysis.valleys, key=lambda valley: -len(valley.sizes))[:most])
    valleys, frame = [valley for valley in analysis.valleys if valley in fullest], analysis.runs.rows
    header = ["FLOPs", "Sizes", "Loss", "Best size", interval_name(False)]
    rows = []
    for valley in valleys:
        best = ["unbracketed", next_sizes(valley)]
        if valley.bracketed:
            best = [format_count(valley.params), span(valley.interval, format_count)]
        rows.append(
            [format_flops(valley.flops or 0), str(len(valley.sizes)), format_loss(valley.loss), *best]
        )
    for name, title in SHARES.items():
        values = numbers_in(frame, name)
        if len(values):
            runs = frame.assign(share=values).dropna(subset="share")
            header.append(title)
            for row, valley in zip(rows, valleys, strict=True):
                row.append(_best_share(runs, valley))
    title = (
        f"Valleys (the {most} fullest of {len(analysis.valleys)})"
        if len(analysis.valleys) > most
        else "Valleys"
    )
    return Table(title, header, rows)


def _best_share(runs: Any, valley: Valley) -> str:
    size = valley.sizes[valley.losses.index(min(valley.losses))]
    shares = runs["share"][
        (runs["params"] == size) & (runs["flops"] / (valley.flops or 1)).between(0.8, 1.25)
    ]
    return f"{shares.mean():.1%}" if len(shares) else ""


def surface_table(analysis: "Analysis") -> Table | None:
    fit = analysis.surface
    if not fit:
        return None
    residual = f"residuals {analysis.diagnostics.residual:.2%} (root mean square)"
    note = f"Objective ({analysis.options.objective}) {fit.objective:.9e}; {residual}."
    return fit.constants_table("Surface L = E + A/N^alpha + B/D^beta", [note], fit.on_bound)


def trends_table(analysis: "Analysis") -> Table:
    rows = [
        [
            formula_text(trend.law, key),
            *(span(trend.intervals.get(name), "{:.3g}".format) for name in ("E", "alpha")),
        ]
        for key, trend in analysis.trends.items()
    ]
    return Table(
        "Best loss against one variable", ("Law", "Floor, rough range", "Exponent, rough range"), rows
    )


def checks_table(analysis: "Analysis") -> Table | None:
    messages, found = check_messages(analysis), analysis.diagnostics.sensitivity
    notes = [messages.get("seed_noise", "Seed noise is unknown: no run was repeated.")]
    if not found:
        return Table("Checks", notes=notes) if "seed_noise" in messages else None
    header = f"At {format_flops(found.flops)} FLOPs", "a", "Best size", "Tokens per parameter"
    rows = [(x.name, f"{x.a:.3f}", _size(x.params), _ratio(x.tokens_per_param)) for x in found.variants]
    return Table("Checks on the surface", header, rows, [*notes, *filter(None, [messages.get("backtest")])])


def exponent_sentence(analysis: "Analysis") -> str | None:
    """By the approach that assumes least, if the runs fix it."""
    if not (analysis.isoflop or analysis.has_surface):
        return None
    name = "isoflop" if analysis.isoflop else "surface"
    line = analysis.frontiers[name]
    interval = line.intervals.get("a")
    if name == "surface" and interval and interval[1] - interval[0] > WIDE:
        return None
    doubt = interval_text(interval, "{:.2f}".format)
    return f"The best size grew as C^{line.a:.2f}{doubt}, by the {APPROACH_NAMES[name]} fit."


def classic_notices(analysis: "Analysis") -> Iterator[Notice]:
    yield from _valley_notices(analysis)
    yield from _exponent_notices(analysis)
    yield from _surface_notices(analysis)


def _valley_notices(analysis: "Analysis") -> Iterator[Notice]:
    fullest = sorted((v for v in analysis.valleys if not v.bracketed), key=lambda v: -len(v.sizes))
    if fullest and analysis.is_sweep:
        advice = [f"at {format_flops(v.flops or 0)} FLOPs {next_sizes(v)}" for v in fullest]
        subject = "One valley is" if len(advice) == 1 else f"{len(advice)} valleys are"
        message = (
            f"{subject} not bracketed, and so left out of the IsoFLOP exponent: {listing(advice, 3, '; ')}."
        )
        if analysis.table.source.get("filters", {}).get("min_loss"):
            message += f" No size helps where {option('min_loss')} has cut the bottom away."
        yield Notice("unbracketed", message)


def _exponent_notices(analysis: "Analysis") -> Iterator[Notice]:
    wide = []
    for key, frontier in analysis.frontiers.items():
        name = APPROACH_NAMES[key]
        if frontier.intervals:
            low, high = frontier.intervals["a"]
            if high - low > WIDE:
                wide.append(f"{low:.2f} to {high:.2f} by the {name} fit")
        elif analysis.options.resamples:
            message = f"The {name} exponent has no interval: there are too few runs to measure the noise."
            yield Notice("no-interval", message)
    if wide:
        message = (
            f"The exponent is only loosely fixed: {', '.join(wide)}. Budgets further apart narrow it most."
        )
        yield Notice("weak-exponent", message)
    if analysis.agreement.agree is False:
        yield Notice("disagreement", check_messages(analysis)["agreement"])


def _surface_notices(analysis: "Analysis") -> Iterator[Notice]:
    surface, found = analysis.surface, analysis.diagnostics
    if surface is None:
        return
    if surface.on_bound == ("E",):
        message = "The surface's optimum is on the bound E = 0: these runs show no floor under the loss."
        yield Notice("on-bound", message)
    elif surface.on_bound:
        yield Notice(
            "on-bound",
            f"The surface's optimum is on a bound of {' and '.join(surface.on_bound)}: the losses do not "
            "follow this law, or do not pin it down. Do not extrapolate it.",
        )
    if analysis.poor_fit:
        yield Notice(
            "poor-fit",
            f"The surface misses the losses by {found.residual:.1%} (root mean square), and its intervals "
            "assume that its form is right. Runs far from the best size are the usual cause: "
            f"see {option('max_loss')}.",
        )
    outliers = [
        x for x in found.outliers if x.row not in analysis.runs.contradicted
    ]  # which are named anyway
    if outliers:
        rows = [f"{run_label(outlier.run, outlier.row)} ({outlier.error:+.1%})" for outlier in outliers]
        subject = "One row is" if len(rows) == 1 else f"{len(rows)} rows are"
        yield Notice("outliers", f"{subject} far from the surface, and kept in the fit: {listing(rows, 6)}.")
    messages = check_messages(analysis)
    if found.backtest and found.backtest.moved:
        yield Notice(
            "backtest", f"The surface's best size does not extrapolate steadily. {messages['backtest']}"
        )
    if found.sensitivity and found.sensitivity.moved:
        yield Notice(
            "sensitive", f"The surface's best size depends on how it is fitted. {messages['sensitivity']}"
        )


def sizing_notices(analysis: "Analysis", approach: str, fit: LawFit) -> Iterator[Notice]:
    """Reasons to doubt an answer by the "surface" or the "isoflop" valleys."""
    if approach == "surface":
        yield from (notice for notice in _surface_notices(analysis) if notice.code != "outliers")
        if analysis.agreement.agree is False:
            yield Notice("disagreement", _agreement(analysis))
        yield from _contradiction(analysis)
    low, high = np.quantile(fit.samples.get("E", fit.values["E"]), [TAIL, 1 - TAIL])
    if analysis.options.E is None and low < 1e-3 * high:  # the floor might as well be 0
        message = "These runs do not show where the loss levels off, so a loss beyond them may be too low."
        yield Notice("no-floor", message)


def _contradiction(analysis: "Analysis") -> Iterator[Notice]:
    """Of the surface, by three or more valleys. They measure what it only infers."""
    line, flops = analysis.isoflop, analysis.runs.next_budget
    if not (line and line.samples) or sum(valley.bracketed for valley in line.budgets) < 3:
        return
    measured = float(line.params(flops))
    inferred = float(analysis.frontiers["surface"].params(flops))
    low, high = map(float, line.params_interval(flops))
    if not min(low, measured / APART) <= inferred <= max(high, measured * APART):
        yield Notice(
            "valleys-differ",
            f"At {format_flops(flops)} FLOPs the IsoFLOP valleys give {format_count(measured)} "
            f"parameters, and the surface {inferred / measured:.2g}× that. The valleys assume less.",
        )
