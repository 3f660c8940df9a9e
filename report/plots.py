"""The plots that any table of runs may support, for one fit or for several on the same axes.

Each `draw_*` returns its caption, or None where the runs cannot support the plot.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection

from ..core.analysis.advice import TITLES
from ..core.analysis.result import Analysis
from ..core.analysis.summary import confirmations
from ..core.arrays import Floats
from ..core.classic.results import Valley
from ..core.classic.wording import APPROACH_NAMES, PUBLISHED_EXPONENTS
from ..core.findings import format_count, interval_name
from ..core.forecast.backtest import Backtest
from ..core.runs import AHEAD
from ..core.sizing.answer import solve
from ..core.sizing.question import Question
from .canvas import GREY, MANY, QUANTITIES, Canvas, caption, cycle_colours, label, shortened, thinned

NOISE_BANDS = "Bands show only the runs' noise."
NOISE_BARS = "Bars show only the runs' noise."
_MOST_CURVES = 400
_MOST_VALLEYS = 12
_MOST_HELD_OUT = 8
_MOST_OUTLIERS = 100
_FORECAST_AHEAD = 100  # times the largest run
_PARABOLA_SIZES = 5  # with more sizes than this, a valley's curve gets a cubic term, so its walls may lean
_HALF_WEIGHT_HEIGHT = 0.04  # in ln loss: a run this far up a valley's wall counts half
_APPROACH_COLOURS = {"surface": 0, "isoflop": 1, "envelope": 2}  # places in the colour cycle
_SHARED_APPROACHES = ("isoflop", "surface", "envelope")  # several fits are drawn by the first that all have


class NamedFit(NamedTuple):
    """Among several, a fit takes one colour and its name in the legend. A lone fit needs no name."""

    analysis: Analysis
    name: str = ""


def loss_label(analysis: Analysis) -> str:
    return f"Loss, {analysis.table.loss_unit}"


def share_loss_axis(fits: Sequence[NamedFit]) -> bool:
    return len({fit.analysis.table.loss_unit for fit in fits}) == 1


def draw_valleys(fits: Sequence[NamedFit], canvas: Canvas) -> str | None:
    """A lone fit's valleys are coloured by budget, and their bottoms have intervals."""
    shown = [_shown_valleys(fit.analysis) for fit in fits]
    if not (all(shown) and share_loss_axis(fits)):
        return None
    alone = len(fits) == 1
    for fit, valleys, colour in zip(fits, shown, cycle_colours(len(fits)), strict=True):
        if alone:
            budgets = np.array([valley.flops for valley in valleys], dtype=float)
            shades = canvas.shade(budgets, *QUANTITIES["flops"]).to_rgba(budgets)
            _draw_valleys_of(canvas, valleys, fit.name, shades, accent=canvas.colours[1])
        else:
            _draw_valleys_of(canvas, valleys, fit.name, [colour] * len(valleys), accent=colour)
    every = [valley for valleys in shown for valley in valleys]
    bars = [
        (valley.loss, *valley.interval) for valley in every if alone and valley.bracketed and valley.interval
    ]
    if bars:
        canvas.axes.hlines(
            *np.transpose(bars), color=canvas.colours[1], linewidth=0.8 * canvas.width, zorder=3
        )
    canvas.logarithmic("x", *QUANTITIES["params"])
    canvas.logarithmic("y", loss_label(fits[0].analysis))
    if alone:
        tried = np.concatenate([valley.sizes for valley in every])
        canvas.axes.set_xlim(tried.min() / 1.25, tried.max() * 1.25)
    else:
        canvas.legend("lower left")
    return caption(
        "Dots are runs.",
        any(x.bracketed for x in every)
        and "Each curve is fitted to one budget, with a diamond at its bottom.",
        not all(x.bracketed for x in every) and "A dotted valley is not bracketed, so it gives no best size.",
        bars and "Bars show how far the runs' noise could move a bottom.",
    )


def _shown_valleys(analysis: Analysis) -> list[Valley]:
    """The fullest, bracketed ones first. Those of two sizes are shown only for want of better."""
    valleys = sorted(analysis.valleys, key=lambda valley: (not valley.bracketed, -len(valley.sizes)))
    return ([valley for valley in valleys if len(valley.sizes) > 2] or valleys)[:_MOST_VALLEYS]


def _draw_valleys_of(canvas: Canvas, valleys: list[Valley], name: str, colours: Any, accent: Any) -> None:
    """Each valley's runs and curve in its own colour, and every bottom in the accent."""
    axes = canvas.axes
    dots = canvas.dots(sum(len(valley.sizes) for valley in valleys))
    width = canvas.width * (1 if len(valleys) <= 6 else 0.7)
    for place, (valley, colour) in enumerate(zip(valleys, colours, strict=True)):
        axes.scatter(valley.sizes, valley.losses, color=colour, label=name if place == 0 else "", **dots)
        if valley.bracketed:
            axes.plot(*valley_curve(valley), color=colour, linewidth=width)
        else:
            axes.plot(valley.sizes, valley.losses, ":", color=colour, linewidth=width)
    bottoms = [valley for valley in valleys if valley.bracketed]
    if bottoms:
        canvas.diamonds([x.params for x in bottoms], [x.loss for x in bottoms], accent)


def valley_curve(valley: Valley) -> tuple[Floats, Floats]:
    """A parabola of ln loss in ln size, with the bottom that the fit reports, as far as its walls rise."""
    x = np.log(np.divide(valley.sizes, valley.params))
    height = np.log(np.divide(valley.losses, valley.loss))
    if x.size > _PARABOLA_SIZES:
        powers = np.array([2, 3])
        weights = 1 / (1 + height.clip(0) / _HALF_WEIGHT_HEIGHT)
    else:
        powers = np.array([2])
        weights = np.ones(x.size)
    terms = np.linalg.lstsq(x[:, None] ** powers * weights[:, None], height * weights)[0]
    if terms[0] <= 0:  # runs below the reported bottom would make it a hilltop
        powers = powers[:1]
        terms = np.linalg.lstsq(x[:, None] ** 2, height.clip(0))[0]
    along = np.union1d(np.linspace(x[0], x[-1], 50), 0.0)[:, None]
    rising = (powers * along**powers) @ terms >= 0
    along = along[rising]
    return valley.params * np.exp(along[:, 0]), valley.loss * np.exp(along**powers @ terms)


def draw_frontiers(fits: Sequence[NamedFit], canvas: Canvas, quantity: str = "params") -> str | None:
    """N* against C, or D* with `quantity="tokens"`.

    A lone fit gets a line for each approach, which goes on beyond its runs. Several get one line each.
    """
    first, alone = fits[0].analysis, len(fits) == 1
    shared = [name for name in _SHARED_APPROACHES if all(name in fit.analysis.frontiers for fit in fits)]
    if not shared:
        return None
    axes = canvas.axes
    envelope = first.envelope if alone else None
    if alone:
        flops = first.table.frame["flops"]
        least = min(flops.min(), envelope.points["flops"].min()) if envelope else flops.min()
        C = np.geomspace(least, AHEAD * flops.max(), 20)
        canvas.beyond(flops.max(), C[-1])
    else:
        fitted = np.concatenate([fit.analysis.runs.rows["flops"] for fit in fits])
        C = np.geomspace(fitted.min(), fitted.max(), 20)

    def value(analysis: Analysis, budget: Any, size: Any) -> Floats:
        return np.asarray(size if quantity == "params" else budget / analysis.runs.cost(size))

    lines, has_bands, has_bottoms = [], False, False
    for (analysis, name), own_colour in zip(fits, cycle_colours(len(fits)), strict=True):
        colours = {x: canvas.colours[i] if alone else own_colour for x, i in _APPROACH_COLOURS.items()}
        for approach in analysis.frontiers if alone else shared[:1]:
            frontier = analysis.frontiers[approach]
            lines.append(value(analysis, C, frontier.params(C)))
            legend = APPROACH_NAMES[approach] if alone else f"{name} (a = {frontier.a:.3f})"
            axes.plot(C, lines[-1], color=colours[approach], label=legend)
            if frontier.samples:
                low, high = frontier.params_interval(C)
                canvas.band(C, value(analysis, C, low), value(analysis, C, high), colours[approach])
                has_bands = True
        if envelope:
            budgets = envelope.points["flops"]
            best = value(analysis, budgets, envelope.points["params"])
            axes.scatter(budgets, best, s=canvas.mark**2 / 5, color=colours["envelope"], linewidths=0)
        bottoms = [(valley.flops, valley.params) for valley in analysis.valleys if valley.bracketed]
        if bottoms:
            budgets, sizes = np.array(bottoms, dtype=float).T
            canvas.diamonds(budgets, value(analysis, budgets, sizes), colours["isoflop"])
            has_bottoms = True

    text, show = QUANTITIES[quantity]
    canvas.logarithmic("x", *QUANTITIES["flops"])
    canvas.logarithmic("y", f"Best {text.lower()}", show)
    if alone:
        axes.set_xlim(C[0] / 1.25, C[-1])
    axes.set_ylim(np.min(lines) / 2, np.max(lines) * 2)
    canvas.legend("upper left")
    return caption(
        "Each line is one plain fit." if alone else f"By the {APPROACH_NAMES[shared[0]]} fit.",
        has_bands and NOISE_BANDS,
        has_bottoms and "Diamonds are the valleys' bottoms.",
        envelope and "Dots are the runs on the envelope.",
        alone and "The shaded strip is beyond every run.",
    )


def draw_forecast(analysis: Analysis, canvas: Canvas, at: float | None = None) -> str | None:
    """`at` is a value of the law's variable that the plot must reach."""
    fit = analysis.forecast
    if not (fit and analysis.table.counts):
        return None
    variable = fit.variable or "flops"
    runs = thinned(analysis.runs.rows)
    tests = [test for test in confirmations(analysis) if test.loss and variable == "flops"]
    confirmed_flops = [test.flops for test in tests]
    confirmed_losses = [float(test.loss or 0) for test in tests]
    last = max(_FORECAST_AHEAD * runs[variable].max(), 1.5 * max([at or 0, *confirmed_flops]))
    x = np.geomspace(runs[variable].min(), last, 30)
    inputs = [x]
    if not fit.variable:
        best = solve(Question.of(compute=x), fit.basis(analysis.runs), checked=False)
        inputs = [best.params, best.tokens]
    loss = fit.loss(*inputs)

    axes, colour = canvas.axes, canvas.colours[0]
    canvas.beyond(runs[variable].max(), last)
    axes.scatter(runs[variable], runs["loss"], color=GREY, label="runs", **canvas.dots(len(runs)))
    axes.plot(x, loss, color=colour, label="forecast")
    if fit.samples:
        canvas.band(x, *fit.loss_interval(*inputs), colour)
    if tests:
        canvas.diamonds(confirmed_flops, confirmed_losses, canvas.colours[1], label="confirmation")
    canvas.logarithmic("x", *QUANTITIES[variable])
    canvas.logarithmic("y", loss_label(analysis))
    low, high = axes.get_ylim()
    losses = np.append(loss, confirmed_losses)
    axes.set_ylim(max(low, losses.min() / 3), min(high, 1.5 * losses.max()))
    axes.set_xlim(right=last)
    canvas.legend("lower left")
    band = f", with its {interval_name(fit.calibrated).lower()} for one real run"
    return caption(
        f"The best loss to expect{band if fit.samples else ''}.",
        analysis.experts and "It is for the runs with one number of experts, which the plain fits use too.",
        "The shaded strip is beyond every run that was fitted.",
    )


def draw_backtest(analysis: Analysis, canvas: Canvas) -> str | None:
    forecast = analysis.forecast
    if not forecast:
        return None
    return draw_held_out(forecast.backtest, canvas, loss_label(analysis), forecast.calibrated)


def draw_held_out(test: Backtest | None, canvas: Canvas, text: str, calibrated: bool) -> str | None:
    if not test:
        return None
    runs = test.runs[:_MOST_HELD_OUT]
    colour = canvas.colours[0]
    for place, run in enumerate(runs):
        canvas.bar(run.interval, place, colour)
    canvas.axes.plot([run.predicted for run in runs], range(len(runs)), "o", color=colour, label="predicted")
    canvas.diamonds([run.actual for run in runs], range(len(runs)), canvas.colours[1], label="actual")
    canvas.name_rows([shortened(run.run, 16) for run in runs], text)
    canvas.axes.set_ylim(top=-0.6 - 0.15 * len(runs))  # room for the legend
    canvas.legend("upper center", ncols=2, columnspacing=0.8)
    return caption(
        "Runs that the law was not fitted to, beside what it predicted.",
        runs[0].interval and f"Each bar is a {interval_name(calibrated).lower()}.",
        len(runs) < len(test.runs) and f"These are the largest {len(runs)} of {len(test.runs)}.",
    )


def draw_exponents(analysis: Analysis, canvas: Canvas) -> str | None:
    if not analysis.frontiers:
        return None
    rows: list[tuple[str, float, Any, Any]] = [
        (APPROACH_NAMES[name], fit.a, fit.intervals.get("a"), canvas.colours[_APPROACH_COLOURS[name]])
        for name, fit in analysis.frontiers.items()
    ]
    if analysis.predicted_a is not None:
        rows.append(("predicted", analysis.predicted_a, None, canvas.ink))
    rows += [(name, a, None, GREY) for name, a in PUBLISHED_EXPONENTS.items()]
    for place, (_, a, interval, colour) in enumerate(rows):
        canvas.estimate(a, interval, place, colour)
    names, exponents, intervals, _ = zip(*rows, strict=True)
    canvas.name_rows(names, "Exponent a")
    low, high = canvas.axes.get_xlim()
    canvas.axes.set_xlim(max(low, min(exponents) - 0.4), min(high, max(exponents) + 0.4))
    return caption(any(intervals) and NOISE_BARS, "Grey dots are published.")


def draw_curves(analysis: Analysis, canvas: Canvas) -> str | None:
    table = analysis.table
    if not len(table.frame) or len(analysis.runs.measured) < 3:
        return None
    points = table.frame if table.curves is None or not len(table.curves) else table.curves
    axes = canvas.axes
    colours = canvas.shade(points["params"], *QUANTITIES["params"])
    points = points.sort_values("flops", kind="stable")
    on_curves = points[points["run"].duplicated(keep=False)]
    xy = on_curves[["flops", "loss"]].to_numpy(dtype=float)
    runs = list(on_curves.groupby("run", sort=False).indices.values())
    runs = runs[:: 1 + len(runs) // _MOST_CURVES]
    curves = [xy[rows] for rows in runs]
    if curves:
        sizes = on_curves["params"].to_numpy(dtype=float)[[rows[0] for rows in runs]]
        lines = LineCollection(curves, linewidths=0.55 * canvas.width, alpha=0.75)
        lines.set(color=colours.to_rgba(sizes), rasterized=len(xy) > 10 * MANY)
        axes.add_collection(lines)
    finals = thinned(table.frame).sort_values("flops").drop_duplicates("run", keep="last")
    shades = colours.to_rgba(finals["params"].to_numpy())
    axes.scatter(finals["flops"], finals["loss"], c=shades, zorder=3, **canvas.dots(len(finals)))
    axes.plot(*_lower_envelope(points, curves), color=canvas.ink, label="envelope", zorder=2.5)
    canvas.logarithmic("x", *QUANTITIES["flops"])
    canvas.logarithmic("y", loss_label(analysis))
    canvas.legend("lower left")
    marks = "Each run's curve ends in a dot." if curves else "Each dot is a run."
    return f"{marks} The envelope is the lowest loss for that much compute."


def _lower_envelope(points: pd.DataFrame, curves: list[Floats]) -> tuple[Floats, Floats]:
    """The lowest loss so far, over `points` in order of compute and the lines that join each curve's."""
    logs = [np.log(points[["flops", "loss"]].to_numpy(dtype=float))]
    grid = np.linspace(logs[0][0, 0], logs[0][-1, 0], 300)
    for curve in curves:
        x, y = np.log(curve).T
        logs.append(np.column_stack([grid, np.interp(grid, x, y, left=np.inf, right=np.inf)]))
    flops, loss = np.exp(np.concatenate(logs)).T
    order = np.lexsort((loss, flops))
    flops, loss = flops[order], loss[order]
    best = loss <= np.minimum.accumulate(loss)
    return flops[best], loss[best]


def draw_surface(analysis: Analysis, canvas: Canvas) -> str | None:
    surface = analysis.surface
    if not surface:
        return None
    axes = canvas.axes
    points = thinned(analysis.table.frame)
    C = np.geomspace(points["flops"].min() / 2, points["flops"].max() * AHEAD, 60)
    N = np.geomspace(points["params"].min() / 2, points["params"].max() * 3, 60)
    loss = surface.law.loss(N[:, None], C / analysis.runs.cost(N)[:, None])
    levels = np.geomspace(max(loss.min(), 1e-12), points["loss"].max(), 13)[1:]
    colours = canvas.shade([*levels, *points["loss"]], loss_label(analysis), "{:.3g}".format)
    if np.ptp(loss) > 0 and levels[0] < levels[-1]:
        axes.contour(C, N, loss, levels, colors=colours.to_rgba(levels), linewidths=0.55 * canvas.width)
    shades = colours.to_rgba(points["loss"].to_numpy())
    axes.scatter(points["flops"], points["params"], c=shades, zorder=3, **canvas.dots(len(points)))
    axes.plot(C, analysis.frontiers["surface"].params(C), color=canvas.ink, label="best size", zorder=4)
    canvas.logarithmic("x", *QUANTITIES["flops"])
    canvas.logarithmic("y", *QUANTITIES["params"])
    axes.set(xlim=(C[0], C[-1]), ylim=(N[0], N[-1]))
    axes.grid(False)
    canvas.legend("lower right", frameon=True, edgecolor="none")
    return "Contours of predicted loss, with the runs coloured by their own."


def draw_reducible(analysis: Analysis, canvas: Canvas, against: str = "flops") -> str | None:
    """L − E against "flops", "params" or "tokens"."""
    trend = analysis.trends.get(against)
    if not trend:
        return None
    axes, colour = canvas.axes, canvas.colours[0]
    points = thinned(analysis.table.frame)
    points = points[points["loss"] > trend.E]
    best = trend.points
    x = np.geomspace(best["x"].min() / 1.3, best["x"].max() * 1.3, 2)
    axes.scatter(points[against], points["loss"] - trend.E, color=GREY, alpha=0.5, **canvas.dots(len(points)))
    axes.scatter(best["x"], best["loss"] - trend.E, color=colour, **canvas.dots(len(best["x"])))
    axes.plot(x, trend.A * x**-trend.alpha, color=colour, label=f"slope −{trend.alpha:.3g}")
    canvas.logarithmic("x", *QUANTITIES[against])
    canvas.logarithmic("y", f"Loss − {trend.E:.4g}" if trend.E else "Loss (floor 0)")
    canvas.legend("lower left")
    each = {"flops": "budget", "params": "size", "tokens": "token count"}[against]
    return caption(
        f"A power law is a straight line here. It is fitted to the best loss at each {each}.",
        len(points) > len(best["x"]) and "Other runs are grey.",
    )


def draw_residuals(analysis: Analysis, canvas: Canvas) -> str | None:
    points = thinned(analysis.table.frame)
    found = analysis.residuals(points)
    if not found:
        return None
    law, errors = found
    axes = canvas.axes
    canvas.level(0)
    variable: str | None = analysis.forecast.variable if analysis.forecast else None
    if len(analysis.runs.measured) == 1:
        variable = analysis.runs.measured[0]
    if variable:
        x = points[variable].to_numpy()
        text, show = QUANTITIES[variable]
        axes.scatter(x, 100 * errors, color=canvas.colours[0], zorder=3, **canvas.dots(len(points)))
    else:
        x = (points["tokens"] / points["params"]).to_numpy()
        text, show = "Tokens per parameter", format_count
        canvas.scatter_by_size(x, 100 * errors, points)
    outliers = [outlier.row for outlier in analysis.diagnostics.outliers[:_MOST_OUTLIERS]]
    far = points["row"].isin(outliers).to_numpy()
    ringed = far.any() and law == TITLES["surface"]  # they were found against that law
    if ringed:
        ring = {"facecolors": "none", "edgecolors": canvas.colours[1], "linewidths": 0.6 * canvas.width}
        axes.scatter(x[far], 100 * errors[far], s=3 * canvas.mark**2, label="outlier", **ring)
    canvas.logarithmic("x", text, show)
    label(axes.yaxis, "Loss above the fit, %")
    reach = max(115 * np.abs(errors).max(), 0.01)  # in percent, with a margin
    axes.set_ylim(max(-reach, -100), reach)
    canvas.legend("lower right")
    return caption(
        f"Each row against {law}. A bend or a trend means that its form does not suit the runs.",
        ringed and "Outliers are ringed.",
    )
