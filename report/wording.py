"""How a page says things: its templates, its own labels, and what it leaves out for having said it.

The templates hold the fixed headings, and each plot writes its own caption.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from markupsafe import Markup, escape

from ..core.analysis.advice import Advice
from ..core.analysis.result import Analysis
from ..core.classic.wording import APPROACH_NAMES
from ..core.findings import Notice, Table, format_flops, format_loss, model_text
from ..core.sizing.answer import Sizing
from ..core.sizing.wording import ANSWER_ROWS, corpus_notice

if TYPE_CHECKING:
    from jinja2 import Environment

# The numbers of an answer that the explorer shows. It makes its own comparison with a baseline.
NUMBER_LABELS = {
    name: label for name, (label, _) in ANSWER_ROWS.items() if not name.startswith(("saving", "baseline"))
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


def key_figures(advice: Advice) -> list[tuple[str, str, str]]:
    """Each with its label, value and interval."""
    names = ["params", "tokens", "tokens_per_param"]
    if advice.best.loss:
        names.append("loss")
    return [(NUMBER_LABELS[name], *advice.best.figure(name)) for name in names]


def exponents_hint(analysis: Analysis) -> str:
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


def explorer_headline(answer: Sizing, title: str) -> str:
    """`title` is the terminal's, which names the model only where the question gave it."""
    if answer.question.kind == "params":
        return title
    model = model_text(float(answer.params), float(answer.tokens))
    return f"{title}: {model}, for a loss of {format_loss(float(answer.loss))}"


def about_reference(notice: Notice) -> Notice:
    """A warning of the training-optimal model, to show beside the serving-aware one."""
    return replace(notice, message=f"{SERVING_TITLES[0]} model: {notice.message}")


def corpus_warning(corpus_tokens: float) -> dict[str, Any]:
    """Its count of epochs differs at every position of the sliders, so the script fills that in."""
    notice = corpus_notice(corpus_tokens, "{epochs}")
    return {"code": notice.code, "html": prose(notice.message), "tokens": corpus_tokens}
