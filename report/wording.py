"""How a page says things: its templates, and all that it words or trims beyond `core.describe`.

The templates hold the fixed headings, and each plot writes its own caption.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from markupsafe import Markup, escape

from ..core.analysis.result import Fits
from ..core.describe import advice as advice_words
from ..core.describe.confirmation import confirmation_table, confirmations, verdict
from ..core.describe.fits import APPROACH_NAMES
from ..core.describe.forecast import VARIABLE_NAMES, amount, interval_name
from ..core.describe.sizing import SOURCES, outruns_corpus
from ..core.findings import Notice, Table
from ..core.models.family import Family
from ..core.quantities import format_flops, format_loss, format_times, model_text
from ..core.sizing.advice import Recommendation, forecast_loss
from ..core.sizing.answer import Answer

if TYPE_CHECKING:
    from jinja2 import Environment

NUMBER_LABELS = {
    "params": "Parameters",
    "tokens": "Training tokens",
    "tokens_per_param": "Tokens per parameter",
    "loss": "Loss",
    "epochs": "Epochs",
    "train_flops": "Training FLOPs",
    "inference_flops": "Serving FLOPs",
    "train_gpu_hours": "Training GPU-hours",
    "inference_gpu_hours": "Serving GPU-hours",
    "train_days": "Training days",
    "train_dollars": "Training cost",
    "inference_dollars": "Serving cost",
}
SLIDER_LABELS = {
    "compute": "Compute, FLOPs",
    "gpu_hours": "GPU-hours",
    "dollars": "Budget, dollars",
    "days": "Days",
    "loss": "Target loss",
    "match_params": "As good as this compute-optimal size",
    "match_compute": "Compute to match, FLOPs",
    "params": "Parameters",
    "tokens": "Training tokens",
    "served": "Tokens served",
}
# The explorer's two models, the reference and the answer: for a given model, and for any other question.
GIVEN_TITLES = ("Cheapest for its loss", "Your model")
SERVING_TITLES = ("Training-optimal", "Serving-aware")
# The explorer's script fills these in, since their numbers change with every move of a slider.
EXPLORER_SENTENCES = {
    "impossible": "No model can do that.",
    "cheapest": "The cheapest model with this loss costs {share} less.",
    "limited": "Without the limits, this loss would cost {share} less.",
    "idle": "Nothing is served, so the two models are the same.",
    "saving": (
        "Over its life, the serving-aware model costs {share} less than a training-optimal one of its loss."
    ),
    "inside": "It is inside the law's runs.",
    "outside": "It is outside the law's runs, with {distances}.",
    "above": "{quantity} {times}× above the most",
    "below": "{quantity} {times}× below the least",
    "aboveEveryRun": "This loss is above every run's ({loss} at most), so the law is untested here.",
}
RANGE_NAMES = {
    "flops": "compute",
    "params": "parameters",
    "tokens": "tokens",
    "tokens_per_param": "tokens per parameter",
}

_OPTION = re.compile(r"`(\w+(?:=[^`]*)?)`")  # as `errors.option` writes it
_LONG_NUMBER = re.compile(r"(?<==)\d+\.0$|(?<==)[\d.]+e\+\d+$")


def render(template: str, **values: Any) -> str:
    """Everything put into a template is escaped."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, FileSystemLoader, StrictUndefined  # plots alone do without it

    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["prose"] = prose
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":")}
    return environment


def prose(message: str) -> Markup:
    """A message as HTML, with each option that it names as code."""

    def code(found: re.Match[str]) -> str:
        short = _LONG_NUMBER.sub(lambda number: _shortest(float(number[0])), found[1])
        return f"<code>{short}</code>"

    return Markup(_OPTION.sub(code, str(escape(message))))


def _shortest(value: float) -> str:
    text = format_flops(value)
    return text if float(text) == value else repr(value)


# The report


def advice_section(advice: Recommendation) -> Table:
    """The recommendation as a headline. `key_figures` stand in for the terminal's first sentence."""
    best = advice.best
    verb = "these runs support at best a guess:" if advice_words.is_undetermined(advice) else "train"
    title = f"For {format_flops(advice.flops)} FLOPs, {verb} about {model_text(best.params, best.tokens)}"
    corpus = f", with {amount(advice.unique_tokens, 'tokens')} unique tokens" if advice.unique_tokens else ""
    basis = (
        f"By {SOURCES[best.approach]}, at {format_times(advice.beyond)} the largest run's compute{corpus}."
    )
    if best.intervals:
        calibrated = bool(advice.answer and advice.answer.forecast.calibrated)
        basis += f" Under each figure is its {interval_name(calibrated).lower()}."
    table = advice_words.advice_table(advice)
    return table._replace(title=title, notes=[basis, *table.notes[1:]])


def key_figures(advice: Recommendation) -> list[tuple[str, str, str]]:
    """Each with its label, value and interval."""
    names = ["params", "tokens", "tokens_per_param"]
    if advice.best.loss:
        names.append("loss")
    return [(NUMBER_LABELS[name], *advice_words.figure(advice.best, name)) for name in names]


def no_advice_section(analysis: Fits, at: float | None) -> Table:
    """The headline for runs that give no best size: a loss if they forecast one, or else why not."""
    found = forecast_loss(analysis, at)
    table = advice_words.loss_table(analysis, at)
    if not (found and table):
        return Table(
            "These runs do not yet say how big a model to train", notes=advice_words.why_none(analysis)
        )
    where = f"{amount(found.at, found.variable)} {VARIABLE_NAMES[found.variable]}"
    notes = [f"That is {format_times(found.beyond)} the largest run.", *table.notes]
    return Table(f"For {where}, expect a loss near {format_loss(found.loss)}", notes=[" ".join(notes)])


def confirmation_section(analysis: Fits) -> Table | None:
    """The latest verdict moves from the notes up into the title."""
    confirmed = confirmations(analysis)
    table = confirmation_table(confirmed)
    if not table:
        return None
    headline = verdict(confirmed[-1])
    notes = [note.replace(headline, "").strip() for note in table.notes]
    return table._replace(title=headline.removesuffix("."), notes=notes)


def exponents_hint(analysis: Fits) -> str:
    exponents = [f"{fit.a:.3f} ({APPROACH_NAMES[name]})" for name, fit in analysis.frontiers.items()]
    return f"a = {', '.join(exponents)}"


def unsaid(notices: Iterable[Notice], said: Iterable[Notice] = (), notes: Iterable[str] = ()) -> list[Notice]:
    """Each of `notices` once, unless the page already has its words among those `said` or in `notes`."""
    text = " ".join([*(notice.message for notice in said), *notes])
    return list({notice.message: notice for notice in notices if notice.message not in text}.values())


def without_notes_in(table: Table, notices: Sequence[Notice]) -> Table:
    """A table less the notes that these notices repeat."""
    notes = [note for note in table.notes if not any(note in notice.message for notice in notices)]
    return table._replace(notes=notes)


# The explorer


def explorer_headline(answer: Answer, title: str) -> str:
    """`title` is the terminal's, which names the model only where the question gave it."""
    if answer.question.kind == "params":
        return title
    model = model_text(float(answer.params), float(answer.tokens))
    return f"{title}: {model}, for a loss of {format_loss(float(answer.loss))}"


def about_reference(notice: Notice) -> Notice:
    """A warning of the training-optimal model, to show beside the serving-aware one."""
    return replace(notice, message=f"{SERVING_TITLES[0]} model: {notice.message}")


def corpus_warning(family: Family, corpus_tokens: float) -> dict[str, Any]:
    """Its count of epochs differs at every position of the sliders, so the script fills that in."""
    [notice] = outruns_corpus(family, 2 * corpus_tokens)
    html = re.sub(r"[\d.]+(?= times)", "{epochs}", prose(notice.message))
    return {"code": notice.code, "html": html, "tokens": corpus_tokens}
