"""An answer in words, for the terminal, the page and the notebook alike."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import option
from ..findings import (
    COUNT_NAMES,
    UNDETERMINED,
    Notice,
    Show,
    Table,
    ends_text,
    format_count,
    format_dollars,
    format_flops,
    format_loss,
    format_share,
    format_times,
    interval_name,
    interval_text,
    model_text,
    rounded,
    span,
)
from ..models.architecture import memory_of
from ..models.cards import memory_gb
from ..models.family import Build, Family, StudyFamily
from ..models.specs import Experts
from ..solver.forms import formula_text
from .question import BUDGETS, Basis

if TYPE_CHECKING:
    from .answer import Sizing

TOO_WIDE = 10.0  # an interval on the size wider than this, end to end, settles nothing
_WORTH_SAYING = 0.0005  # a share of the cost that is wasted
_OFF_LADDER = 0.5  # in ln of tokens per parameter
_OF_THE_TABLE = ("mixed-setting", "batch-assumed")  # doubts about its reading that bear on any answer
REACH_NAMES = COUNT_NAMES | {"flops": "compute", "tokens_per_param": "tokens per parameter"}
# Each number of an answer, with its label and its format.
ANSWER_ROWS: dict[str, tuple[str, Show]] = {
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


def answer_table(sizing: "Sizing", details: bool = True) -> Table:
    """Without `details` it fits one screen."""
    basis = sizing.basis
    rows: list[Sequence[str]] = []
    for name in shown_numbers(sizing, details):
        label, show = ANSWER_ROWS[name]
        if name == "params" and basis.count == "non-embedding":
            label = "Non-embedding parameters"
        ends = span(sizing.intervals.get(name), show)
        rows.append(
            (label, show(float(sizing.numbers[name])), ends if " to " in ends or ends == UNDETERMINED else "")
        )
    notes = list(_build_notes(sizing))
    for kind, fit in basis.kinds.items():
        rows += kind.answer_rows(sizing)
        notes += kind.answer_notes(fit, sizing)
    notes += [*_against_the_best(sizing), *_basis_notes(sizing, details)]
    header = ("", "", interval_name(basis.calibrated)) if sizing.intervals else ()
    return Table(_title(sizing), header, rows, notes, sizing.build.command if sizing.build else None)


def shown_numbers(sizing: "Sizing", details: bool) -> list[str]:
    hidden = []
    if not sizing.question.serves:
        hidden.append("inference_")
    if not details:
        hidden.append("baseline_")
        if sizing.train_dollars is not None:
            hidden += ["train_gpu_hours", "inference_gpu_hours"]
    return [name for name in ANSWER_ROWS if name in sizing.numbers and not name.startswith(tuple(hidden))]


def _title(sizing: "Sizing") -> str:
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
    stated = [words.format(format_count(float(given[x]))) for x, words in limits.items() if x in given]
    if stated:
        text += f", with {' and '.join(stated)}"
    return text + _conditions(sizing)


def _expectation(sizing: "Sizing") -> str:
    model = model_text(float(sizing.params), float(sizing.tokens))
    text = f"{model}{_conditions(sizing)}: expect a loss of {format_loss(float(sizing.loss))}"
    return text + interval_text(sizing.intervals.get("loss"), format_loss, sizing.basis.calibrated)


def _conditions(sizing: "Sizing") -> str:
    question, text = sizing.question, ""
    given: dict[str, Any] = question.inputs
    if question.serves:
        text += f", serving {format_count(float(question.tokens_served))} tokens"
        if question.kind in BUDGETS:
            text += " within that budget"
    if "unique_tokens" in given:
        text += f", from {format_count(float(given['unique_tokens']))} unique tokens"
    return text


def _against_the_best(sizing: "Sizing") -> Iterator[str]:
    """What a given or limited model costs beside the optimum; for the optimum, how soft it is."""
    question, unit = sizing.question, sizing.question.unit
    found = {name: float(value) for name, value in sizing.numbers.items()}
    if question.limited and question.kind in BUDGETS:
        spent = (found[f"train_{unit}"] + found[f"inference_{unit}"]) / question.per_flop(unit)[0]
        share = spent / float(question.budget(question.inputs))
        if share < 0.999:
            yield f"These limits let it spend only {format_share(share)} of the budget."
    if found.get("waste", 0) >= _WORTH_SAYING:
        cheapest = model_text(found["cheapest_params"], found["cheapest_tokens"])
        best = f" with {format_count(found['best_params'])} parameters" if "best_params" in found else ""
        yield (
            f"Against the optimum: this cost could reach {format_loss(found['best_loss'])}{best}, and "
            f"{cheapest} would reach this loss for {format_share(found['waste'])} less."
        )
    elif sizing.size_range:
        sizes = ends_text(sizing.size_range, format_count)
        yield f"Sizes from {sizes} come within 1% of the best loss for this cost."


def _basis_notes(sizing: "Sizing", details: bool) -> Iterator[str]:
    """The law, the hardware and the reach."""
    basis, question = sizing.basis, sizing.question
    yield f"Law: {law_text(basis)}" if details else f"Law: {basis.name} ({basis.source})."
    counting = count_text(basis.count, basis.family)
    if counting:
        yield counting
    if question.hardware:
        rates = question.hardware.rates if question.serves else question.hardware.rates[:1]
        jobs = [f"{job} on {rate}" for job, rate in zip(("training", "input", "output"), rates, strict=False)]
        yield f"Hardware: {'; '.join(jobs) if len(set(rates)) > 1 else rates[0]}."
    if question.serves and question.kind in BUDGETS:
        flops = rounded(float(question.budget(question.inputs)), 3)
        yield (
            "The budget pays for serving too. If it is for training alone, ask for "
            f"{option('match_compute', flops)} instead."
        )
    yield f"Reach: {reach_text({name: float(x) for name, x in sizing.reach.items()})}"


def law_text(basis: Basis) -> str:
    """Without the constants of a forecast that has priors, since its exponents are not the runs' own."""
    about = f"{basis.name} ({basis.source}), in {basis.loss_unit}"
    if basis.forecast and not basis.forecast.without_priors:
        return f"{about}, with {basis.flops}."
    return f"{about}. {formula_text(basis.law, getattr(basis.law, 'variable', None))}, with {basis.flops}."


def count_text(count: str | None, family: Family | None) -> str | None:
    """Which parameters a law speaks of, unless it is all of a dense model's."""
    sentences = []
    if isinstance(family, StudyFamily) and isinstance(family.recipe.model, Experts):
        sentences.append("Parameters are the active ones: those that a token uses.")
    if count == "non-embedding":
        sentences.append("Parameters leave out the embeddings, and FLOPs leave out the output head.")
    return " ".join(sentences) or None


def reach_text(reach: dict[str, float]) -> str:
    if not reach:
        return "unknown, as the law came without its runs."
    outside = []
    for name, ratio in reach.items():
        if abs(math.log(ratio)) > 0.01:
            side = "above the most" if ratio > 1 else "below the least"
            outside.append(f"{REACH_NAMES[name]} {format_times(max(ratio, 1 / ratio))} {side}")
    return f"outside the law's runs, with {', '.join(outside)}." if outside else "inside the law's runs."


def build_text(build: Build) -> str:
    model, family = build.architecture, build.family
    length = f"{format_count(build.tokens)} tokens"
    if build.steps:
        length = f"{build.steps:,} steps of {build.batch_size:,} × {model.block_size:,} tokens"
    params = format_count(model.params)
    if not isinstance(family, StudyFamily):
        return (
            f"width/layers/heads {model.size}, {model.n_kv_head} key-value heads, MLP {model.hidden}, "
            f"{'tied' if model.tied else 'untied'} vocabulary of {model.vocab_size:,} "
            f"({params} parameters, {format_count(model.embedding_params)} in embeddings), for {length}."
        )
    counts = f"{params} parameters"
    if model.experts:
        total = format_count(model.total_params)
        counts = f"{params} active parameters, {total} with all {model.experts} experts"
    if not family.embeddings:
        counts += f", {format_count(family.params(model))} without embeddings"
    return f"width/layers/heads {model.size} ({counts}), for {length}."


def _build_notes(sizing: "Sizing") -> Iterator[str]:
    build, settings = sizing.build, sizing.hyperparameters
    if not build:
        return
    nearest = f"Nearest real model: {build_text(build)}"
    if settings and settings.batch_size is not None and not build.steps:
        nearest += f" For its steps, give the trials' sequence length with {option('context')}."
    yield nearest
    memory = memory_of(build.architecture)
    gpus: Any = sizing.question.inputs.get("gpus", 1)
    sharded = f" ({_gigabytes(memory.training / gpus)} a GPU, sharded)" if gpus > 1 else ""
    yield (
        f"Memory: {_gigabytes(memory.training)} to train{sharded}, plus {_gigabytes(memory.activations)} a "
        f"sequence of {build.architecture.block_size:,}; {_gigabytes(memory.serving)} to serve in 16 bits."
    )


def _gigabytes(value: float) -> str:
    return f"{rounded(value, 3):,g} GB" if value >= 0.1 else f"{value * 1000:.2g} MB"


def answer_notices(sizing: "Sizing") -> Iterator[Notice]:
    basis = sizing.basis
    size_is_given = "params" in sizing.question.inputs
    yield from (x for x in basis.notices if not (size_is_given and x.code == "size-undetermined"))
    if basis.runs:
        yield from (x for x in basis.runs.table.notices if x.code in _OF_THE_TABLE)
    yield from beyond_support(sizing)
    for kind, fit in basis.kinds.items():
        yield from kind.answer_notices(fit)
    if sizing.is_grid:
        return
    yield from _out_of_memory(sizing)
    low, high = sizing.intervals.get("params", (sizing.params, sizing.params))
    if high == np.inf:
        yield Notice(
            "near-floor",
            "The target is below the floor of some plausible fits, so no size is sure to reach it. "
            "Ask for a higher loss, or fit larger runs.",
        )
    elif high > TOO_WIDE * low and not (basis.forecast and basis.forecast.size_doubt):
        yield Notice(
            "wide-interval",
            f"The runs do not pin this size down: its interval spans {format_times(float(high / low))}. "
            "Add larger budgets or more seeds.",
        )
    if sizing.epochs is None:
        yield from outruns_corpus(basis.family, float(sizing.tokens))


def _out_of_memory(sizing: "Sizing") -> Iterator[Notice]:
    hardware = sizing.question.hardware
    gpus: Any = sizing.question.inputs.get("gpus")
    room = hardware and memory_gb(str(hardware.train.card))
    if not (gpus and room and sizing.build):
        return
    need = memory_of(sizing.build.architecture).training / gpus
    if need > room:
        yield Notice(
            "out-of-memory",
            f"Even sharded, the weights and optimiser take {_gigabytes(need)} a GPU, and this card has "
            f"{room} GB. Use more GPUs, or limit the size with {option('max_params')}.",
        )


def beyond_support(sizing: "Sizing") -> Iterator[Notice]:
    basis = sizing.basis
    if np.any(sizing.at_supported_limit):
        tried = ends_text(basis.ranges["tokens_per_param"], format_count)
        yield Notice(
            "held-back",
            f"The law's own optimum lies far outside the {tried} tokens per parameter that were tried, so "
            "this is the best model that the runs support.",
        )
    if not basis.law.has_best_size and np.any(basis.off_ladder(sizing.params, sizing.tokens) > _OFF_LADDER):
        message = "This model is unlike the ladder's in tokens per parameter, so its loss is only a guess."
        yield Notice("off-ladder", message)


def outruns_corpus(family: Family | None, tokens: float) -> Iterator[Notice]:
    corpus = family and family.corpus_tokens
    if corpus and tokens > corpus:
        yield corpus_notice(corpus, f"{tokens / corpus:.1f}")


def corpus_notice(corpus_tokens: float, epochs: str) -> Notice:
    return Notice(
        "outruns-corpus",
        f"This reads the study's corpus {epochs} times, and the law assumes fresh tokens. "
        f"Find more data, or size with {option('unique_tokens', rounded(corpus_tokens, 3))}.",
    )
