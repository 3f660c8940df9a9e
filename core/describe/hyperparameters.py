"""The laws of the learning rate and the batch size, what they advise, and what the trials cannot support."""

from collections.abc import Iterator

import numpy as np

from ..analysis.hyperparameters import HyperparameterFits
from ..analysis.result import Fits
from ..findings import Notice, Table
from ..fits.hyperparameters import HyperparameterFit
from ..laws.hyperparameter import STEP_LAW, STEP_LAW_SMALLEST
from ..quantities import Show, format_count, format_flops, model_text, span
from ..sizing.answer import Answer
from ..sizing.hyperparameters import Hyperparameters

SETTING_NAMES = {"lr": "learning rate", "batch_size": "batch size", "weight_decay": "weight decay"}


def setting_label(name: str, batch_unit: str) -> str:
    return SETTING_NAMES[name].capitalize() + f", {batch_unit}" * (name == "batch_size")


def setting_format(name: str) -> Show:
    return _batch if name == "batch_size" else "{:.2g}".format


def _batch(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if 1 <= value < 1e4 else format_count(value)


def _formula(law: HyperparameterFit) -> str:
    return f"{format_flops(law.coefficient)}·N^{law.params_exponent:.3f}·D^{law.tokens_exponent:.3f}"


def laws_table(fits: Fits) -> Table | None:
    if not (found := fits.hyperparameters) or not found.laws:
        return None
    rows = [
        (setting_label(name, found.batch_unit), _formula(law), span(law.near_best, "{:.2g}×".format))
        for name, law in found.laws.items()
    ]
    points = max(len(law.optima) for law in found.laws.values())
    return Table(
        f"Best settings, from {found.trials:,} tuning trials of {points} models",
        ("", "Law", "Costs under 0.25%"),
        rows,
    )


def setting_rows(settings: Hyperparameters) -> Iterator[tuple[str, str, str]]:
    for name, value in settings.values.items():
        show, ends = setting_format(name), settings.intervals.get(name)
        doubt = f"roughly {span(ends, show)}" if ends else "by the study's recipe"
        yield setting_label(name, settings.batch_unit), show(float(value)), doubt


def settings_text(settings: Hyperparameters) -> str:
    found = [
        f"a {SETTING_NAMES[name]} of {value}{f' {settings.batch_unit}' * (name == 'batch_size')} ({doubt})"
        for name, (_, value, doubt) in zip(settings.values, setting_rows(settings), strict=True)
    ]
    return f"Use {' and '.join(found)}."


def step_law(sizing: Answer) -> dict[str, float] | None:
    """The published rate and batch, for an answer whose own runs give neither."""
    if sizing.hyperparameters or sizing.params < STEP_LAW_SMALLEST:
        return None
    return {name: float(law(sizing.params, sizing.tokens)) for name, law in STEP_LAW.items()}


def setting_notes(sizing: Answer) -> Iterator[str]:
    settings, fits = sizing.hyperparameters, sizing.forecast.fits
    if not settings:
        text = "Learning rate and batch size: unknown. Fit a table of tuning trials to find them."
        if published := step_law(sizing):
            text += (
                f" Step Law (Li et al. 2025) gives {published['lr']:.2g} and "
                f"{format_count(published['batch_size'])} tokens for its own recipe."
            )
        yield text
    elif settings.source == "trials" and fits and (found := fits.hyperparameters):
        near = [
            f"a {SETTING_NAMES[x]} of {span(ends, setting_format(x))}"
            for x, ends in settings.near_best.items()
        ]
        if near:
            yield f"Under 0.25% of loss is lost by {', or '.join(near)}."
        for name in ("lr", "batch_size"):
            if name not in found.laws:
                held = f" was {found.held[name]:g} throughout" if name in found.held else " was not tuned"
                yield f"The trials' {SETTING_NAMES[name]}{held}, and this advice assumes the same."


def hyperparameter_notices(found: HyperparameterFits | None) -> Iterator[Notice]:
    if not found:
        return
    for name, why in found.lacking.items():
        if why == "points":
            advice = "it was tuned for one model only. Tune it again at 4× the size, and at 4× the tokens"
        elif found.laws:
            continue  # an answer says that it was not tuned
        else:
            advice = "no model tried three values of it. Try values 2× apart, for two sizes or more"
        yield Notice("no-tuning-law", f"There is no law for the {SETTING_NAMES[name]}: {advice}.")
    for name, law in found.laws.items():
        yield from _edges(name, law)
    if name := next((name for name, law in found.laws.items() if law.assumed), ""):
        optima = found.laws[name].optima
        last = max(optima, key=lambda x: x.params * x.tokens)
        one_size = np.ptp(np.log([x.params for x in optima])) < np.log(1.5)
        N, D = (last.params / 4, last.tokens) if one_size else (last.params, last.tokens / 4)
        yield Notice(
            "tuning-assumed",
            f"The trials do not tell the effect of size on the {SETTING_NAMES[name]} from that of tokens, "
            f"so for models unlike theirs it is a guess. Also tune {model_text(N, D)}.",
        )


def _edges(name: str, law: HyperparameterFit) -> Iterator[Notice]:
    for side, end, direction in (1, "highest", "up"), (-1, "lowest", "down"):
        if edges := [x for x in law.optima if x.edge == side]:
            model = max(edges, key=lambda x: x.params * x.tokens)
            value = setting_format(name)(model.value * 2.0**side)
            yield Notice(
                "tuning-edge",
                f"For {len(edges)} of {len(law.optima)} models the best {SETTING_NAMES[name]} was the "
                f"{end} tried, so the optimum may lie beyond it. Try {direction} to {value} for "
                f"{model_text(model.params, model.tokens)}.",
            )
