"""Plots for one kind of result: repeated data, scores, experts, tuning or your own law.

As in `plots`, each `draw_*` returns its caption, or None where the runs cannot support the plot.
"""

import re
from functools import partial
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from ..core.analysis.own_law import OwnLaw
from ..core.analysis.result import Analysis
from ..core.arrays import numbers_in
from ..core.classic.wording import SHARES
from ..core.findings import format_count, format_flops
from ..core.laws.repeated import ONE_EPOCH
from ..core.laws.tuning import SETTING_NAMES, setting_format, setting_label
from .canvas import GREY, QUANTITIES, Canvas, PlotSpec, caption, label, thinned
from .plots import draw_held_out

_TUNING_AHEAD = 10  # times the most tokens tried
_MOST_TUNING_LINES = 6
_EDGE_MARKERS = {0: "o", 1: "^", -1: "v"}  # an optimum inside its trials, at their top, or at their bottom
_LOGARITHMIC = 20  # values this many times apart get a logarithmic axis
_LARGEST_COUNT = 1e15  # larger values are written as FLOPs are


# Repeated data, scores and experts


def draw_repeats(analysis: Analysis, canvas: Canvas) -> str | None:
    runs = analysis.table.frame
    if "unique_tokens" not in runs:
        return None
    repeats = runs["tokens"] > ONE_EPOCH * runs["unique_tokens"]
    same = [name for name in ("params", "tokens", "seed") if name in runs]
    fresh = runs[~repeats].groupby(same)["loss"].mean().rename("fresh")
    pairs = thinned(runs[repeats].join(fresh, on=same, how="inner"))
    if pairs.empty:
        return None
    epochs = pairs["tokens"] / pairs["unique_tokens"]
    excess = pairs["loss"] / pairs["fresh"] - 1
    canvas.level(0)
    canvas.scatter_by_size(epochs, 100 * excess, pairs)
    canvas.logarithmic("x", "Epochs")
    label(canvas.axes.yaxis, "Loss above fresh data, %")
    return "Each run against one of its size and length on fresh data."


def draw_share(analysis: Analysis, canvas: Canvas, name: str) -> str | None:
    """A study's "accuracy" or "dropped" against compute."""
    runs = thinned(analysis.table.frame)
    shares = numbers_in(runs, name)
    if len(analysis.runs.measured) < 3 or not len(shares):
        return None
    runs = runs.loc[shares.index]
    canvas.scatter_by_size(runs["flops"], 100 * shares, runs)
    canvas.logarithmic("x", *QUANTITIES["flops"])
    label(canvas.axes.yaxis, f"{SHARES[name]}, %")
    if name == "dropped":
        return "The share of routed tokens that found their expert full."
    return "The share of held-out sums answered exactly." if "digits" in runs else "Each dot is a run."


# Tuning


def draw_setting(analysis: Analysis, canvas: Canvas, name: str) -> str | None:
    found = analysis.hyperparameters
    if not found or name not in found.laws:
        return None
    law = found.laws[name]
    N, D, value, edge = np.array([(x.params, x.tokens, x.value, x.edge) for x in law.optima]).T
    axes = canvas.axes
    colours = canvas.shade(N, *QUANTITIES["params"])
    tokens = np.geomspace(D.min() / 1.5, _TUNING_AHEAD * D.max(), 20)
    sizes = np.unique(N)[::-1]
    sizes = sizes[:: 1 + len(sizes) // _MOST_TUNING_LINES]
    shades = colours.to_rgba(sizes)
    for size, colour in zip(sizes, shades, strict=True):
        axes.plot(tokens, law(size, tokens), color=colour, linewidth=0.8 * canvas.width)
    canvas.band(tokens, *law.interval(sizes[0], tokens), shades[0])
    for side, marker in _EDGE_MARKERS.items():
        shown = edge == side
        shades = colours.to_rgba(N[shown])
        axes.scatter(D[shown], value[shown], c=shades, marker=marker, zorder=3, **canvas.dots(N.size))
    canvas.logarithmic("x", *QUANTITIES["tokens"])
    canvas.logarithmic("y", setting_label(name, found.batch_unit), setting_format(name))
    return caption(
        "Each mark is one model's optimum.",
        edge.any() and "A triangle is at the edge of its trials.",
        "Lines are the law, and the band is its rough range for the largest size.",
    )


TUNING_PLOTS: dict[str, PlotSpec[Analysis]] = {
    name.replace("_", "-"): PlotSpec(partial(draw_setting, name=name), f"Best {words}")
    for name, words in SETTING_NAMES.items()
}


# A law from `fit_law`


def law_plots(fit: OwnLaw) -> dict[str, PlotSpec[OwnLaw]]:
    columns = fit.table.source["columns"]
    return {
        "predicted": PlotSpec(_draw_predicted, "Predicted against actual"),
        "backtest": PlotSpec(_draw_law_backtest, "Back-test"),
        **{
            name: PlotSpec(
                partial(_draw_law_residuals, against=column), f"Residuals against {columns[column]}"
            )
            for column, name in residual_names(fit).items()
        },
    }


def residual_names(fit: OwnLaw) -> dict[str, str]:
    """For each input, a plot's name that is safe as a file's, even where case is not told apart."""
    names: dict[str, str] = {}
    for place, column in enumerate(fit.law.columns, 1):
        slug = re.sub(r"[^a-z0-9_]+", "-", column.lower())[:60].strip("-")
        name = f"residuals-{slug or place}"
        names[column] = f"{name}-{place}" if name in names.values() else name
    return names


def _draw_predicted(fit: OwnLaw, canvas: Canvas) -> str:
    axes = canvas.axes
    runs = thinned(fit.table.frame)
    name = fit.table.source["columns"]["loss"]
    predicted, actual = fit.predict(runs), runs["loss"].to_numpy()
    ends = [min(predicted.min(), actual.min()), max(predicted.max(), actual.max())]
    axes.plot(ends, ends, color=GREY, linewidth=0.7 * canvas.width)
    axes.scatter(
        actual, predicted, color=canvas.colours[0], zorder=3, label="fitted", **canvas.dots(len(runs))
    )
    if fit.backtest:
        held = np.array([(run.actual, run.predicted) for run in fit.backtest.runs]).T
        look: dict[str, Any] = canvas.dots(len(runs)) | {"marker": "D", "zorder": 4, "label": "back-test"}
        axes.scatter(*held, color=canvas.colours[1], **look)
    canvas.logarithmic("x", f"Actual {name}")
    canvas.logarithmic("y", f"Predicted {name}")
    canvas.legend("upper left")
    return caption(
        "A perfect law would put every run on the line.",
        fit.backtest and "Diamonds are predicted by a fit that left those runs out.",
    )


def _draw_law_backtest(fit: OwnLaw, canvas: Canvas) -> str | None:
    return draw_held_out(fit.backtest, canvas, fit.table.source["columns"]["loss"], calibrated=False)


def _draw_law_residuals(fit: OwnLaw, canvas: Canvas, against: str) -> str:
    axes = canvas.axes
    runs = thinned(fit.table.frame)
    x = runs[against].to_numpy()
    text = fit.table.source["columns"][against]
    errors = 100 * (runs["loss"].to_numpy() / fit.predict(runs) - 1)
    canvas.level(0)
    axes.scatter(x, errors, color=canvas.colours[0], zorder=3, **canvas.dots(len(runs)))
    if x.min() > 0 and x.max() > _LOGARITHMIC * x.min():
        canvas.logarithmic("x", text, format_count if x.max() < _LARGEST_COUNT else format_flops)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(lambda value, _: format_count(value))
        label(axes.xaxis, text)
    label(axes.yaxis, "Actual above the law, %")
    return "A bend or a trend here means that the law's form does not suit this input."
