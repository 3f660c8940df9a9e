"""IsoFLOP valleys: each budget's runs, and the curve through their bottom."""

from typing import Any

import numpy as np

from ..core.analysis.result import Fits
from ..core.arrays import Floats
from ..core.fits.results import Valley
from .canvas import QUANTITIES, Canvas, caption

MOST_VALLEYS = 12
_PARABOLA = 5  # sizes; with more, the walls may lean
_SHALLOW = 0.04  # in ln loss: a run this far up a wall counts half


def shown_valleys(analysis: Fits) -> list[Valley]:
    valleys = sorted(analysis.valleys, key=lambda valley: (not valley.bracketed, -len(valley.sizes)))
    return ([valley for valley in valleys if len(valley.sizes) > 2] or valleys)[:MOST_VALLEYS]


def valley_curve(valley: Valley) -> tuple[Floats, Floats]:
    """A parabola of ln loss in ln size, with the bottom that the fit reports, as far as its walls rise."""
    x, height = np.log(np.divide(valley.sizes, valley.params)), np.log(np.divide(valley.losses, valley.loss))
    powers = np.arange(2, 3 if x.size <= _PARABOLA else 4)
    weights = 1 / (1 + (x.size > _PARABOLA) * height.clip(0) / _SHALLOW)
    terms = np.linalg.lstsq(x[:, None] ** powers * weights[:, None], height * weights)[0]
    if terms[0] <= 0:  # runs below the reported bottom would make it a hilltop
        powers, terms = powers[:1], np.linalg.lstsq(x[:, None] ** 2, height.clip(0))[0]
    along = np.union1d(np.linspace(x[0], x[-1], 50), 0.0)[:, None]
    along = along[(powers * along**powers) @ terms >= 0]
    return valley.params * np.exp(along[:, 0]), valley.loss * np.exp(along**powers @ terms)


def draw_runs_and_curves(canvas: Canvas, valleys: list[Valley], colours: Any, name: str = "") -> None:
    axes, runs = canvas.axes, sum(len(valley.sizes) for valley in valleys)
    width = canvas.width * (1 if len(valleys) <= 6 else 0.7)
    for place, (valley, colour) in enumerate(zip(valleys, colours, strict=True)):
        axes.scatter(valley.sizes, valley.losses, color=colour, label=name * (not place), **canvas.dots(runs))
        if valley.bracketed:
            axes.plot(*valley_curve(valley), color=colour, linewidth=width)
        else:
            axes.plot(valley.sizes, valley.losses, ":", color=colour, linewidth=width)


def valleys_caption(valleys: list[Valley]) -> str:
    return caption(
        "Dots are runs.",
        any(x.bracketed for x in valleys)
        and "Each curve is fitted to one budget, with a diamond at its bottom.",
        any(not x.bracketed for x in valleys)
        and "A dotted valley is not bracketed, so it gives no best size.",
    )


def draw_valleys(analysis: Fits, canvas: Canvas) -> str | None:
    if not (valleys := shown_valleys(analysis)):
        return None
    axes, budgets = canvas.axes, np.array([valley.flops for valley in valleys], dtype=float)
    colours = canvas.shade(budgets, *QUANTITIES["flops"]).to_rgba(budgets)
    draw_runs_and_curves(canvas, valleys, colours)
    bottoms, accent = [valley for valley in valleys if valley.bracketed], canvas.colours[1]
    if bottoms:
        canvas.diamonds([x.params for x in bottoms], [x.loss for x in bottoms], accent)
    if spans := [(x.loss, *x.interval) for x in bottoms if x.interval]:
        axes.hlines(*np.transpose(spans), color=accent, linewidth=0.8 * canvas.width, zorder=3)
    canvas.logarithmic("x", *QUANTITIES["params"])
    canvas.logarithmic("y", f"Loss, {analysis.table.loss_unit}")
    tried = np.concatenate([valley.sizes for valley in valleys])
    axes.set_xlim(tried.min() / 1.25, tried.max() * 1.25)
    return caption(
        valleys_caption(valleys), spans and "Bars show how far the runs' noise could move a bottom."
    )
