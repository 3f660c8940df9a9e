"""An answer in words, for the terminal and the notebook alike."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..analysis.forecast import TOO_WIDE, Forecast, contradicted
from ..analysis.result import Fits
from ..errors import option
from ..findings import Notice, Table
from ..laws.published import PUBLISHED
from ..models.family import Family
from ..quantities import (
    Show,
    format_count,
    format_dollars,
    format_flops,
    format_loss,
    format_share,
    format_times,
    model_text,
    span,
)
from ..sizing.answer import Answer
from ..sizing.question import BUDGETS
from .builds import build_notes, build_warnings
from .experts import expert_notes, expert_rows, score_notes
from .fits import check_messages, formula
from .forecast import forecast_notices, interval_name
from .hyperparameters import hyperparameter_notices, setting_notes, setting_rows
from .warnings import repeat_notices, surface_notices

SOURCES = {
    "forecast": "the forecast",
    "surface": "the surface",
    "isoflop": "the IsoFLOP valleys",
    "envelope": "the envelope",
    "repeated": "the repeated-data law",
    "experts": "the law for experts",
}
_REACH = {
    "flops": "compute",
    "params": "parameters",
    "tokens": "tokens",
    "tokens_per_param": "tokens per parameter",
}


_ROWS: dict[str, tuple[str, Show]] = {
    "params": ("Parameters", format_count),
    "tokens": ("Training tokens", format_count),
    "tokens_per_param": ("Tokens per parameter", format_count),
    "epochs": ("Epochs", format_count),
    "loss": ("Loss", format_loss),
    "train_flops": ("Training FLOPs", format_flops),
    "inference_flops": ("Serving FLOPs", format_flops),
    "train_gpu_hours": ("Training GPU-hours", format_count),
    "train_days": ("Training days", format_count),
    "inference_gpu_hours": ("Serving GPU-hours", format_count),
    "train_dollars": ("Training cost", format_dollars),
    "inference_dollars": ("Serving cost", format_dollars),
    "saving": ("Saving over compute-optimal", format_share),
    "baseline_params": ("  its parameters, at this loss", format_count),
    "baseline_tokens": ("  its tokens", format_count),
}


def _title(sizing: Answer) -> str:
    question = sizing.question
    given: dict[str, Any] = question.inputs
    target = float(given[question.kind])
    if question.kind == "params":
        return _expectation(sizing)
    text = {
        "compute": f"The best model for {format_flops(target)} FLOPs",
        "gpu_hours": f"The best model for {format_count(target)} GPU-hours",
        "dollars": f"The best model for {format_dollars(target)}",
        "loss": f"The cheapest model with a loss of {target:g}",
        "match_params": f"The cheapest model as good as a compute-optimal {format_count(target)}",
        "match_compute": f"The cheapest model as good as the best for {format_flops(target)} FLOPs",
        "days": f"The best model for {target:g} days on {float(given.get('gpus', 0)):,.0f} GPUs",
    }[question.kind]
    limits = {
        "params": "{} parameters",
        "tokens": "{} tokens",
        "max_params": "at most {} parameters",
        "max_tokens": "at most {} tokens",
        "max_memory": "at most {} GB to serve",
    }
    if stated := [words.format(format_count(float(given[x]))) for x, words in limits.items() if x in given]:
        text += f", with {' and '.join(stated)}"
    return text + _conditions(sizing)


def _expectation(sizing: Answer) -> str:
    ends = span(sizing.intervals.get("loss"), format_loss)
    doubt = f" ({'95%' if sizing.forecast.calibrated else 'roughly'}: {ends})" * (" to " in ends)
    model = model_text(float(sizing.params), float(sizing.tokens))
    return f"{model}{_conditions(sizing)}: expect a loss of {format_loss(float(sizing.loss))}{doubt}"


def _against_the_best(sizing: Answer) -> Iterator[str]:
    """What a given or limited model costs beside the optimum; for the optimum, how soft it is."""
    x, question = {name: float(value) for name, value in sizing.numbers.items()}, sizing.question
    if question.limited and question.kind in BUDGETS:
        spent = (x[f"train_{question.unit}"] + x[f"inference_{question.unit}"]) / question.per_flop(
            question.unit
        )[0]
        if (share := spent / float(question.budget(question.inputs))) < 0.999:
            yield f"These limits let it spend only {format_share(share)} of the budget."
    if x.get("waste", 0) >= 0.0005:
        cheapest = model_text(x["cheapest_params"], x["cheapest_tokens"])
        best = f" with {format_count(x['best_params'])} parameters" if "best_params" in x else ""
        yield (
            f"Against the optimum: this cost could reach {format_loss(x['best_loss'])}{best}, and "
            f"{cheapest} would reach this loss for {format_share(x['waste'])} less."
        )
    elif sizing.size_range:
        sizes = span(sizing.size_range, format_count)
        yield f"Sizes from {sizes} come within 1% of the best loss for this cost."


def _conditions(sizing: Answer) -> str:
    question, text = sizing.question, ""
    given: dict[str, Any] = question.inputs
    if question.serves:
        served = format_count(float(question.tokens_served))
        text += f", serving {served} tokens{' within that budget' * (question.kind in BUDGETS)}"
    if "unique_tokens" in given:
        text += f", from {format_count(float(given['unique_tokens']))} unique tokens"
    return text


def answer_table(sizing: Answer, details: bool = True) -> Table:
    """Without `details` it fits one screen."""
    rows = []
    hidden = ("inference",) * (not sizing.question.serves) + ("baseline",) * (not details)
    hidden += ("train_gpu_hours", "inference_gpu_hours") * (not details and sizing.train_dollars is not None)
    for name, (label, show) in _ROWS.items():
        if name in sizing.numbers and not name.startswith(hidden):
            value, ends = show(float(sizing.numbers[name])), span(sizing.intervals.get(name), show)
            if name == "params" and sizing.forecast.count == "non-embedding":
                label = "Non-embedding parameters"
            rows.append((label, value, ends if " to " in ends else ""))
    rows += expert_rows(sizing)
    rows += setting_rows(sizing.hyperparameters) if sizing.hyperparameters else []
    header = ("", "", interval_name(sizing.forecast.calibrated)) if sizing.intervals else ()
    return Table(
        _title(sizing),
        header,
        rows,
        [
            *score_notes(sizing),
            *expert_notes(sizing),
            *build_notes(sizing),
            *setting_notes(sizing),
            *_against_the_best(sizing),
            *_notes(sizing, details),
        ],
        sizing.build.command if sizing.build else None,
    )


def _notes(sizing: Answer, details: bool) -> list[str]:
    """The law, the hardware and the reach."""
    named = f"{sizing.forecast.name} ({source(sizing.forecast)})."
    found = [f"Law: {law_text(sizing.forecast) if details else named}"]
    if counted := count_text(sizing.forecast.count, sizing.forecast.family):
        found.append(counted)
    question = sizing.question
    if hardware := question.hardware:
        rates = hardware.rates if question.serves else hardware.rates[:1]
        jobs = [f"{job} on {rate}" for job, rate in zip(("training", "input", "output"), rates, strict=False)]
        found.append(f"Hardware: {'; '.join(jobs) if len(set(rates)) > 1 else rates[0]}.")
    if question.serves and question.kind in BUDGETS:
        flops = float(f"{float(question.budget(question.inputs)):.3g}")
        found.append(
            "The budget pays for serving too. If it is for training alone, ask for "
            f"{option('match_compute', flops)} instead."
        )
    found.append(f"Reach: {reach_text({name: float(x) for name, x in sizing.reach.items()})}")
    return found


def source(forecast: Forecast) -> str:
    if not (fits := forecast.fits):
        return PUBLISHED[forecast.name][0] if forecast.name in PUBLISHED else "its constants"
    if fits.repeated and forecast.approach == "repeated":
        base = fits.repeated.base_name
        return f"the repeated-data law on {'its own' if base == 'fitted' else f'the {base}'} surface"
    return f"{SOURCES[str(forecast.approach)]} of {fits.table.frame['run'].nunique():,} runs"


def law_text(forecast: Forecast) -> str:
    law = f"{formula(forecast.law, getattr(forecast.law, 'variable', None))}, with {forecast.flops}"
    return f"{forecast.name} ({source(forecast)}), in {forecast.loss_unit}. {law}."


def count_text(count: str | None, family: Family | None) -> str | None:
    """Which parameters a law speaks of, unless it is all of a dense model's."""
    sentences = []
    if family and "experts" in family.variant:
        sentences.append("Parameters are the active ones: those that a token uses.")
    if count == "non-embedding":
        sentences.append("Parameters leave out the embeddings, and FLOPs leave out the output head.")
    return " ".join(sentences) or None


def reach_text(reach: dict[str, float]) -> str:
    if not reach:
        return "unknown, as the law came without its runs."
    outside = [
        f"{_REACH[name]} {format_times(max(x, 1 / x))} {'above the most' if x > 1 else 'below the least'}"
        for name, x in reach.items()
        if abs(math.log(x)) > 0.01
    ]
    return f"outside the law's runs, with {', '.join(outside)}." if outside else "inside the law's runs."


def forecast_warnings(forecast: Forecast) -> Iterator[Notice]:
    """Reasons to doubt any answer by this law."""
    fits, approach = forecast.fits, forecast.approach
    if fits and fits.repeated and approach == "repeated":
        yield from (notice for notice in repeat_notices(fits) if notice.code == "on-bound")
        if fits.repeated.base_name != "fitted":
            message = (
                "Only the worth of repeats was fitted. Intervals leave out the published surface's error."
            )
            yield Notice("fixed-surface", message)
    elif fits and approach == "surface":
        yield from (notice for notice in surface_notices(fits) if notice.code != "outliers")
        if fits.agreement.agree is False:
            yield Notice("disagreement", check_messages(fits)["agreement"])
        if contradicted(fits):
            yield Notice("valleys-differ", _contradiction(fits))
    elif fits and approach == "forecast":
        yield from forecast_notices(fits)
    if forecast.floor_unseen:
        message = "These runs do not show where the loss levels off, so a loss beyond them may be too low."
        yield Notice("no-floor", message)
    if forecast.borrowed_decay:
        yield Notice(
            "borrowed-decay",
            "The worth of a repeated token is Muennighoff et al.'s, measured on other runs than this law's. "
            "A table with a unique_tokens column measures your own.",
        )


def _contradiction(fits: Fits) -> str:
    measured, inferred = (float(fits.frontiers[x].params(fits.next_budget)) for x in ("isoflop", "surface"))
    return (
        f"At {format_flops(fits.next_budget)} FLOPs the IsoFLOP valleys give {format_count(measured)} "
        f"parameters, and the surface {inferred / measured:.2g}× that. The valleys assume less."
    )


def warnings(sizing: Answer) -> Iterator[Notice]:
    given = "params" in sizing.question.inputs  # then the best size is not the question
    yield from (
        x for x in forecast_warnings(sizing.forecast) if not (given and x.code == "size-undetermined")
    )
    yield from beyond_support(sizing)
    yield from hyperparameter_notices(sizing.forecast.fits.hyperparameters if sizing.forecast.fits else None)
    if np.ndim(sizing.params):
        return
    yield from build_warnings(sizing)
    low, high = sizing.intervals.get("params", (sizing.params, sizing.params))
    if high == np.inf:
        yield Notice(
            "near-floor",
            "The target is below the floor of some plausible fits, so no size is sure to reach it. "
            "Ask for a higher loss, or fit larger runs.",
        )
    elif high > TOO_WIDE * low and not (sizing.forecast.fit and sizing.forecast.fit.size_doubt):
        yield Notice(
            "wide-interval",
            f"The runs do not pin this size down: anything from {span((low, high), format_count)} "
            "parameters fits them. Add larger budgets or more seeds.",
        )
    if sizing.epochs is None:
        yield from outruns_corpus(sizing.forecast.family, float(sizing.tokens))


def beyond_support(sizing: Answer) -> Iterator[Notice]:
    forecast = sizing.forecast
    if np.any(sizing.held_back):
        tried = span(forecast.ranges["tokens_per_param"], format_count)
        yield Notice(
            "held-back",
            f"The law's own optimum lies far outside the {tried} tokens per parameter that were tried, so "
            "this is the best model that the runs support.",
        )
    if not forecast.law.has_best_size and np.any(forecast.off_ladder(sizing.params, sizing.tokens) > 0.5):
        message = "This model is unlike the ladder's in tokens per parameter, so its loss is only a guess."
        yield Notice("off-ladder", message)


def outruns_corpus(family: Family | None, tokens: float) -> Iterator[Notice]:
    if family and (corpus := family.corpus_tokens) and tokens > corpus:
        yield Notice(
            "outruns-corpus",
            f"This reads the study's corpus {tokens / corpus:.1f} times, and the law assumes fresh tokens. "
            f"Find more data, or size with {option('unique_tokens', float(f'{corpus:.3g}'))}.",
        )
