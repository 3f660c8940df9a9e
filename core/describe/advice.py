"""The recommendation that ends a fit."""

from collections.abc import Iterator

from ..analysis.forecast import APART, TOO_WIDE
from ..analysis.result import Fits
from ..findings import Notice, Table
from ..quantities import format_count, format_flops, format_loss, format_times, span
from ..sizing.advice import ApproachAnswer, LossForecast, Recommendation, forecast_loss
from .builds import build_text
from .experts import score_notes
from .fits import formula
from .forecast import VARIABLE_NAMES, amount
from .hyperparameters import settings_text
from .sizing import SOURCES, beyond_support, count_text, forecast_warnings, outruns_corpus

ROUGH = 5  # an interval on the size this wide, end to end, is worth a word
_ABSURD = 1e4  # and one this wide is no answer


def advice_table(advice: Recommendation) -> Table:
    corpus = f", with {format_count(advice.unique_tokens)} unique tokens" if advice.unique_tokens else ""
    best, build = advice.best, advice.build
    label = "95%" if _calibrated(advice) else "roughly"

    def stated(name: str, unit: str = "") -> str:
        value, interval = figure(best, name)
        return value + unit + f" ({label}: {interval})" * bool(interval)

    model = f"{stated('params', ' parameters')} on {format_count(best.tokens)} tokens"
    loss = f", for a loss near {stated('loss')}" if best.loss else ""
    lead = "The best that these runs support is" if is_undetermined(advice) else "Train"
    by = f", by {SOURCES[best.approach]}" * (best.approach != "forecast")
    notes = [f"{lead} {model}{loss}{by}."]
    if (settings := advice.answer and advice.answer.hyperparameters) and settings.source == "trials":
        notes.append(settings_text(settings))
    notes += [*score_notes(advice.answer)] if advice.answer else []
    notes += (
        [f"That is with {advice.answer.experts} experts, the most that were tried."]
        if advice.answer and advice.answer.experts
        else []
    )
    notes += [f"Nearest real model: {build_text(build)}"] if build and build.command else []
    beyond = format_times(float(f"{advice.beyond:.2g}"))
    title = f"For {format_flops(advice.flops)} FLOPs, {beyond} the largest run{corpus}"
    return Table(title, notes=notes, command=build.command if build else None)


def loss_table(fits: Fits, at: float | None) -> Table | None:
    """For runs that forecast a loss and no best size."""
    found: LossForecast | None = forecast_loss(fits, at)
    if not (found and fits.forecast):
        return None
    label = "95%" if fits.options.E is None else "roughly"
    interval = f" ({label}: {span(found.interval, format_loss)})" * bool(found.interval)
    return Table(
        f"For {amount(found.at, found.variable)} {VARIABLE_NAMES[found.variable]}, "
        f"{format_times(found.beyond)} the largest run",
        notes=[
            f"A run like these should reach a loss of {format_loss(found.loss)}{interval}.",
            f"That is by {formula(fits.forecast.law, found.variable)}. These runs give no best size.",
        ],
    )


def plain_fits_table(advice: Recommendation) -> Table | None:
    """What the other approaches make of the same budget."""
    rows = [
        (SOURCES[x.approach], *figure(x, "params"), format_count(x.tokens))
        if _sensible(x)
        else (SOURCES[x.approach], "undetermined")
        for x in advice.opinions[1:]
    ]
    header = "By", "Parameters", "From noise alone", "Tokens"
    return Table(f"The plain fits at {format_flops(advice.flops)} FLOPs", header, rows) if rows else None


def is_undetermined(advice: Recommendation) -> bool:
    answer = advice.answer
    return bool(answer and answer.forecast.fit and (answer.forecast.fit.size_doubt or answer.held_back))


def _calibrated(advice: Recommendation) -> bool:
    return bool(advice.answer and advice.answer.forecast.calibrated)


def _sensible(answer: ApproachAnswer) -> bool:
    low, high = answer.intervals.get("params", (1, 1))
    return high < _ABSURD * low and 0.1 < answer.tokens / answer.params < 1e6


def figure(answer: ApproachAnswer, name: str) -> tuple[str, str]:
    """One of an answer's numbers, and its interval."""
    show = format_loss if name == "loss" else format_count
    value = answer.tokens / answer.params if name == "tokens_per_param" else getattr(answer, name)
    return show(value), span(answer.intervals.get(name), show)


def why_none(fits: Fits) -> list[str]:
    if not len(fits.table.frame):
        return ["No run could be used. The rows left out are listed at the end, with their reasons."]
    if not fits.table.counts:
        return ["The parameters or tokens in this table are not real counts, so no size can be read from it."]
    found = [
        fits.refusals[code]
        for code in ("no-forecast", "no-isoflop", "no-surface", "unidentified")
        if code in fits.refusals
    ]
    return found or ["The fits give no plausible size. The diagnostics below say what is wrong with them."]


def doubts(advice: Recommendation) -> Iterator[Notice]:
    """Those of the answer itself. The fit's own are in its warnings."""
    fits, (best, *others) = advice.fits, advice.opinions
    low, high = best.intervals.get("params", (1, 1))
    if high > ROUGH * low > 0:
        verdict = "These runs do not pin the size down" if high > TOO_WIDE * low else "The size is rough"
        message = f"{verdict}: its interval spans {format_times(high / low)}. Larger budgets narrow it most."
        yield Notice("wide-interval", message)
    elif not best.intervals:
        yield Notice("no-interval", "There is no interval, so the size could be far off.")
    if best.approach != "experts" and any(
        other.approach == "isoflop" and _apart(best, other) for other in others
    ):
        yield Notice(
            "disagreement", "The valleys point to another size, so the truth may lie outside the interval."
        )
    if advice.answer:
        yield from (x for x in forecast_warnings(advice.answer.forecast) if x.code == "fixed-surface")
        yield from beyond_support(advice.answer)
    if not advice.unique_tokens:
        yield from outruns_corpus(fits.family, best.tokens)
    if counted := count_text(fits.table.source.get("count"), fits.family):
        yield Notice("count", counted)


def _apart(one: ApproachAnswer, other: ApproachAnswer) -> bool:
    small, large = sorted((one, other), key=lambda answer: answer.params)
    ceiling = small.intervals.get("params", (0, small.params))[1]
    return large.params > APART * small.params and large.intervals.get("params", (large.params,))[0] > ceiling
