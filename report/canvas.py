"""Where a plot is drawn: the user's axes, a figure of its own, or a page. Sizes and colours are rcParams'."""

import io
import math
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm, to_rgba
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, Locator, MaxNLocator, NullLocator
from numpy.typing import ArrayLike

from ..core.arrays import Interval
from ..core.findings import format_count, format_flops

GREY = "#8b95a3"
MANY = 1500  # beyond this many marks, a vector file holds them as one picture
MOST_POINTS = 20_000
_FEW = 60  # below this many marks, each has its full size
_NARROW_INCHES = 4.5
_LONGEST_LABEL = 40

# The layout of a plot on a page, in shares of the figure.
_BOTTOM, _HEIGHT = 0.14, 0.83
_LEFT, _RIGHT = 0.15, 0.96
_X_LABEL, _Y_LABEL = 0.06, 0.04
_CHARACTER = 0.0155  # the width of one, in the names of rows

T = TypeVar("T")
Formatter = Callable[[float], str]
QUANTITIES: dict[str, tuple[str, Formatter]] = {
    "params": ("Parameters", format_count),
    "tokens": ("Training tokens", format_count),
    "flops": ("Training FLOPs", format_flops),
}

# Each applies only where the user has left matplotlib's default.
_MARKS = {
    "axes.prop_cycle": cycler(
        color=["#1f62b5", "#c8550b", "#1b8a6b", "#8a4fb5", "#c2337a", "#9a8400", "#14a0c0", "#6b4a2f"]
    ),
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "legend.fontsize": "small",
    "legend.frameon": False,
    "legend.handlelength": 1.2,
    "legend.handletextpad": 0.5,
    "legend.labelspacing": 0.25,
    "legend.borderaxespad": 0.2,
}
_FIGURE = {
    "figure.figsize": (5.2, 3.6),
    "figure.dpi": 150,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "grid.linewidth": 0.6,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
_FILE = {"pdf.fonttype": 42, "ps.fonttype": 42, "svg.hashsalt": "isoflop"}  # journals refuse Type 3 fonts
_PAGE = {"font.size": 10.5, "lines.markersize": 4.6, "lines.linewidth": 1.5, "svg.fonttype": "none"}


def _unless_set(settings: dict[str, Any]) -> AbstractContextManager[None]:
    defaults: Any = matplotlib.rcParamsDefault
    current: Any = rcParams
    unset: Any = {key: x for key, x in settings.items() if current[key] == defaults[key]}
    return matplotlib.rc_context(unset)


def style(own_figure: bool, size: tuple[float, float] | None = None) -> AbstractContextManager[None]:
    """A figure as narrow as a paper's column gets smaller type."""
    if not own_figure:
        return _unless_set(_MARKS)
    width, _ = size or rcParams["figure.figsize"]
    return _unless_set(_MARKS | _FIGURE | {"font.size": 8 if width < _NARROW_INCHES else 10})


def page_style() -> AbstractContextManager[None]:
    """A page looks the same whoever writes it."""
    defaults = {key: x for key, x in dict.items(matplotlib.rcParamsDefault) if key != "backend"}
    return matplotlib.rc_context(defaults | _MARKS | _FIGURE | _PAGE)  # type: ignore[arg-type]


class Plot(Figure):
    """A figure that saves with TrueType fonts, and shows itself in a notebook without pyplot."""

    def savefig(self, *args: Any, **options: Any) -> None:
        with _unless_set(_FILE):
            super().savefig(*args, **options)

    def svg(self) -> str:
        text = io.StringIO()
        self.savefig(text, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
        return text.getvalue()

    def _repr_svg_(self) -> str:
        return self.svg()


class RoundLogs(Locator):
    """Round ticks on a logarithmic axis, whatever it spans, and no more than its length has room for."""

    def __call__(self) -> Any:
        axis: Any = self.axis
        low, high = sorted(axis.get_view_interval())
        room = min(max(int(0.9 * axis.get_tick_space()), 3), 7)
        decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        for leading in ((1,), (1, 3), (1, 2, 5)):
            rounded = [digit * 10.0**power for power in decades for digit in leading]
            ticks = [x for x in rounded if low <= x <= high]
            if len(ticks) >= 3 and (high > 5 * low or len(ticks) > 3):
                return ticks[:: math.ceil(len(ticks) / room)]
        for bins in range(room + 2, 1, -1):  # the span is too short for those, so space them evenly
            linear = MaxNLocator(bins, steps=[1, 2, 5, 10], min_n_ticks=2).tick_values(low, high)
            ticks = [x for x in linear if low <= x <= high]
            if len(ticks) <= room:
                break
        return ticks


class Canvas:
    """Its axes are made on first use, so that a plot which the runs cannot support costs nothing."""

    def __init__(self, axes: Axes | None = None, size: tuple[float, float] | None = None) -> None:
        self._given = axes
        self._size = size
        self.ink = rcParams["text.color"]
        self.colours = cycle_colours(4)
        self.width = rcParams["lines.linewidth"]
        self.mark = rcParams["lines.markersize"]

    @cached_property
    def figure(self) -> Plot:
        return Plot(figsize=self._size, layout="constrained")

    @cached_property
    def axes(self) -> Axes:
        return self._given or self.figure.add_subplot()

    def dots(self, count: int) -> dict[str, Any]:
        """How to scatter this many points."""
        area = self.mark**2
        if count >= MANY:
            area *= 0.12
        elif count >= _FEW:
            area *= 0.45
        return {"s": area, "linewidths": 0, "rasterized": count > MANY}

    def diamonds(self, x: ArrayLike, y: ArrayLike, colour: Any, **options: Any) -> None:
        edge: dict[str, Any] = {"edgecolors": self.axes.get_facecolor(), "linewidths": 0.6}
        area = self.mark**2 * (1.6 if np.size(x) <= 8 else 0.9)
        self.axes.scatter(x, y, marker="D", s=area, color=colour, zorder=4, **edge, **options)

    def band(self, x: ArrayLike, low: ArrayLike, high: ArrayLike, colour: Any) -> None:
        self.axes.fill_between(x, low, high, color=colour, alpha=0.14, linewidth=0)

    def beyond(self, start: float, end: float) -> None:
        """Shade where there are no runs."""
        self.axes.axvspan(start, end, color=GREY, alpha=0.13, linewidth=0, zorder=0)

    def level(self, y: float) -> None:
        self.axes.axhline(y, color=GREY, linewidth=0.7 * self.width)

    def baseline(self, x: float) -> None:
        self.axes.axvline(x, color=GREY, linewidth=0.7 * self.width)

    def estimate(self, value: float, interval: Interval | None, place: int, colour: Any) -> None:
        """A dot on its bar, in the row at `place`."""
        self.bar(interval, place, colour)
        self.axes.plot(value, place, "o", color=colour)

    def bar(self, interval: Interval | None, place: int, colour: Any) -> None:
        if interval:
            look = {"linewidth": 1.2 * self.mark, "alpha": 0.3, "solid_capstyle": "butt"}
            self.axes.plot(interval, [place] * 2, color=colour, **look)

    def name_rows(self, names: Sequence[str], text: str) -> None:
        """Rows from the top down, with a value along each."""
        self.axes.set_yticks(range(len(names)), names, **_literal(*names))
        self.axes.set_ylim(len(names) - 0.5, -0.5)
        self.axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        self.axes.ticklabel_format(axis="x", useOffset=False)
        label(self.axes.xaxis, text)

    def logarithmic(self, which: str, text: str, show: Formatter = "{:.4g}".format) -> None:
        low, high = getattr(self.axes.dataLim, f"interval{which}")
        if math.isclose(low, high):  # Matplotlib makes room only around values that are exactly equal
            setattr(self.axes.dataLim, f"interval{which}", (low / 2, high * 2))
        getattr(self.axes, f"set_{which}scale")("log")
        _round_ticks(getattr(self.axes, f"{which}axis"), text, show)

    def shade(self, values: ArrayLike, text: str, show: Formatter) -> ScalarMappable:
        """Colours for positive values, with their bar. The map's last part is often lost on white."""
        shades = ListedColormap(matplotlib.colormaps[rcParams["image.cmap"]](np.linspace(0.8, 0, 256)))
        colours = ScalarMappable(LogNorm(float(np.min(values)) / 1.02, float(np.max(values)) * 1.02), shades)
        bar = self._colour_bar(colours)
        bar.outline.set_visible(False)
        _round_ticks(bar.ax.yaxis, text, show)
        return colours

    def scatter_by_size(self, x: ArrayLike, y: ArrayLike, runs: pd.DataFrame) -> None:
        colours = self.shade(runs["params"], *QUANTITIES["params"]).to_rgba(runs["params"].to_numpy())
        self.axes.scatter(x, y, c=colours, zorder=3, **self.dots(len(runs)))

    def _colour_bar(self, colours: ScalarMappable) -> Any:
        return self.axes.figure.colorbar(colours, ax=self.axes, fraction=0.05, pad=0.03, aspect=28)

    def legend(self, where: Any, **options: Any) -> None:
        if self.axes.get_legend_handles_labels()[0]:
            where = where if rcParams["legend.loc"] == "best" else None
            for text in self.axes.legend(loc=where, **options).get_texts():
                text.set(**_literal(text.get_text()))


class PageCanvas(Canvas):
    """With fixed margins and labels: automatic layout measures every tick, and draws everything twice."""

    @cached_property
    def figure(self) -> Plot:
        return Plot()

    @cached_property
    def axes(self) -> Axes:
        return _placed(self.figure.add_axes((0, 0, 1, 1)))

    def name_rows(self, names: Sequence[str], text: str) -> None:
        super().name_rows(names, text)
        _placed(self.axes, left=_Y_LABEL + _CHARACTER * max(map(len, names)))

    def _colour_bar(self, colours: ScalarMappable) -> Any:
        _placed(self.axes, right=0.81)
        bar = self.figure.colorbar(colours, cax=self.figure.add_axes((0, 0, 1, 1)))
        _placed(bar.ax, left=0.83, right=0.852, y_label=0.955)
        return bar


def _placed(axes: Axes, left: float = _LEFT, right: float = _RIGHT, y_label: float = _Y_LABEL) -> Axes:
    axes.set_position((left, _BOTTOM, right - left, _HEIGHT))
    whole = axes.figure.transFigure
    axes.xaxis.set_label_coords((left + right) / 2, _X_LABEL, whole)
    axes.yaxis.set_label_coords(y_label, _BOTTOM + _HEIGHT / 2, whole)
    axes.set_title("", y=1)
    return axes


@dataclass(frozen=True)
class PlotSpec(Generic[T]):
    """Drawing gives a caption for what was drawn, or None where the runs cannot support the plot."""

    draw: Callable[[T, Canvas], str | None]
    title: str


def cycle_colours(count: int) -> list[tuple[float, float, float, float]]:
    """The first colours of the user's cycle, which repeats."""
    return [to_rgba(f"C{i}") for i in range(count)]


def caption(*sentences: object) -> str:
    """Join the sentences that apply. One that may not is written `condition and "Sentence."`."""
    return " ".join(x for x in sentences if isinstance(x, str) and x)


def thinned(frame: pd.DataFrame) -> pd.DataFrame:
    """Evenly spaced rows, few enough to draw."""
    return frame.iloc[:: 1 + len(frame) // MOST_POINTS]


def shortened(name: str, most: int) -> str:
    """A user's text on one line, without the control characters that SVG cannot hold."""
    name = "".join(x if x.isprintable() else " " for x in name)
    return name if len(name) <= most else f"{name[: most // 2 - 1]}…{name[-(most // 2) :]}"


def label(axis: Axis, text: str) -> None:
    axis.set_label_text(shortened(text, _LONGEST_LABEL), **_literal(text))


def _literal(*texts: str) -> dict[str, Any]:
    """Names may hold dollar signs, and what else TeX would choke on."""
    plain = all(re.fullmatch(r"[A-Za-z0-9 ,.:()'=/-]*", text) for text in texts)
    return {"parse_math": False, "usetex": rcParams["text.usetex"] and plain}


def _round_ticks(axis: Axis, text: str, show: Formatter) -> None:
    axis.set_major_locator(RoundLogs())
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: show(value)))
    label(axis, text)
