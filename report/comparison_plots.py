"""Plots of a comparison, with every candidate on the same axes and in the same colour throughout.

As in `plots`, each `draw_*` returns its caption, or None where the runs cannot support the plot.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rcParams
from matplotlib.font_manager import FontProperties

from ..core.comparison.compare import Comparison
from ..core.comparison.wording import EXPONENT_NAMES
from ..core.findings import format_flops
from .canvas import GREY, QUANTITIES, Canvas, caption, cycle_colours, shortened, thinned
from .plots import NOISE_BARS, NamedFit, loss_label, share_loss_axis

_LONGEST_NAME = 24
_MOST_NAMED = 8  # as many as there are colours
_MOST_BANDS = 4
_MOST_ROWS = 16  # whose names fit at full size
_BAND_IN_VIEW = 3  # times beyond the curves themselves


class _Look(NamedTuple):
    label: str  # empty for none
    colour: Any


def _times(value: float) -> str:
    return f"{format_flops(value)}×"


def _looks(comparison: Comparison) -> dict[str, _Look]:
    """The baseline, and then the best first. Those for which the colours run out are grey."""
    ranked = [x.name for x in comparison.ranking.candidates] if comparison.ranking else []
    names = list(dict.fromkeys([comparison.baseline.name, *ranked, *comparison.analyses]))
    looks = dict.fromkeys(names, _Look("", GREY))
    for name, colour in zip(names, cycle_colours(_MOST_NAMED), strict=False):
        # A legend leaves out a label that starts with an underscore.
        looks[name] = _Look(shortened(name, _LONGEST_NAME).lstrip("_"), colour)
    return looks


def named_fits(comparison: Comparison) -> list[NamedFit]:
    return [NamedFit(comparison.analyses[name], x.label) for name, x in _looks(comparison).items() if x.label]


def _unnamed(comparison: Comparison) -> str:
    count = len(comparison.analyses) - _MOST_NAMED
    return f"Grey stands for {count} more, which rank lower." if count > 0 else ""


def draw_multiplier(comparison: Comparison, canvas: Canvas) -> str | None:
    ranking, looks = comparison.ranking, _looks(comparison)
    curves = {x.name: x.curve for x in ranking.candidates if x.curve} if ranking else {}
    if not (ranking and curves):
        return None
    axes = canvas.axes
    label, colour = looks[ranking.baseline]
    axes.axhline(1, color=colour, label=label)
    for place, (name, curve) in enumerate(curves.items()):
        label, colour = looks[name]
        axes.plot(curve["flops"], curve["multiplier"], color=colour, label=label, zorder=3 if label else 1)
        if place == 0 or len(curves) <= _MOST_BANDS:
            canvas.band(curve["flops"], curve["low"], curve["high"], colour)
    for x in ranking.candidates:
        if x.curve and x.multiplier:
            canvas.diamonds([ranking.flops], [x.multiplier.value], looks[x.name].colour)
    is_beyond = ranking.flops > ranking.runs_flops
    if is_beyond:
        canvas.beyond(ranking.runs_flops, ranking.flops)
    canvas.logarithmic("x", *QUANTITIES["flops"])
    canvas.logarithmic("y", "Compute multiplier", _times)
    values, lows, highs = (
        np.concatenate([[1], *(curve[key] for curve in curves.values())])
        for key in ("multiplier", "low", "high")
    )
    low, high = max(lows.min(), values.min() / _BAND_IN_VIEW), min(highs.max(), values.max() * _BAND_IN_VIEW)
    axes.set_ylim(low / 1.1, high * 1.1)
    canvas.legend("best")
    return caption(
        f"Above 1, a candidate needs less compute than {ranking.baseline} for the same loss.",
        "Bands are rough ranges."
        if len(curves) <= _MOST_BANDS
        else "The band is the best one's rough range.",
        f"Diamonds are at {format_flops(ranking.flops)} FLOPs.",
        is_beyond and "The shaded strip is beyond some candidate's runs.",
        _unnamed(comparison),
    )


def draw_ranking(comparison: Comparison, canvas: Canvas) -> str | None:
    ranking, looks = comparison.ranking, _looks(comparison)
    if not ranking or len(ranking) < 3 or not any(x.curve for x in ranking.candidates):
        return None
    canvas.baseline(1)
    for place, found in enumerate(ranking.candidates):
        if found.multiplier:
            canvas.estimate(
                found.multiplier.value, found.multiplier.interval, place, looks[found.name].colour
            )
    # Names shrink to half their size, and after that only some rows have one.
    step = math.ceil(len(ranking) / (2 * _MOST_ROWS))
    names = ["" if (x.rank - 1) % step else shortened(x.name, _LONGEST_NAME) for x in ranking.candidates]
    canvas.name_rows(names, "")
    size = FontProperties(size=rcParams["ytick.labelsize"]).get_size_in_points()
    canvas.axes.tick_params(axis="y", labelsize=size * min(1, _MOST_ROWS * step / len(ranking)))
    canvas.logarithmic("x", f"Compute multiplier at {format_flops(ranking.flops)} FLOPs", _times)
    return caption(
        f"Each candidate against {ranking.baseline}. Bars are rough ranges.",
        step > 1 and f"One row in {step} is named.",
        not all(x.multiplier for x in ranking.candidates) and "An empty row has no multiplier.",
    )


def draw_losses(comparison: Comparison, canvas: Canvas) -> str | None:
    analyses, looks = comparison.analyses, _looks(comparison)
    if len(comparison.best_losses) < len(analyses) or not share_loss_axis(
        [*map(NamedFit, analyses.values())]
    ):
        return None
    every = {name: thinned(analyses[name].runs.rows) for name, x in looks.items() if x.label}
    dots = canvas.dots(sum(map(len, every.values())))
    for name, (label, colour) in looks.items():
        best = comparison.best_losses[name].band()
        canvas.axes.plot(best["flops"], best["loss"], color=colour, label=label, zorder=3 if label else 1)
        if label:
            canvas.axes.scatter(every[name]["flops"], every[name]["loss"], color=colour, alpha=0.45, **dots)
            canvas.band(best["flops"], best["low"], best["high"], colour)
    canvas.logarithmic("x", *QUANTITIES["flops"])
    canvas.logarithmic("y", loss_label(comparison.baseline.analysis))
    canvas.legend("lower left")
    return caption(
        "Dots are runs or their checkpoints, and lines are the losses at the best size.",
        "These losses cannot be compared."
        if comparison.obstacle
        else "The multiplier is their level distance.",
        _unnamed(comparison),
    )


def draw_differences(comparison: Comparison, canvas: Canvas) -> str | None:
    if not comparison.exponents:
        return None
    baseline, candidate = comparison.baseline.name, comparison.candidate.name
    differences = [x.difference for x in comparison.exponents.values()]
    canvas.baseline(0)
    for place, found in enumerate(differences):
        canvas.estimate(found.value, found.interval, place, _looks(comparison)[candidate].colour)
    canvas.name_rows([EXPONENT_NAMES[name] for name in comparison.exponents], "Exponent less the baseline's")
    return caption(
        f"Right of 0, {candidate} has a larger exponent than {baseline}.",
        any(x.interval for x in differences) and NOISE_BARS,
    )
