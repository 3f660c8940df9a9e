import io
from dataclasses import replace
from itertools import combinations

import matplotlib
import numpy as np
import pandas as pd
import pytest
from fontTools.ttLib import TTFont
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.image import imread
from pypdf import PdfReader

from isoflop import report
from isoflop.core import InputError, analyze, compare, find_valley
from isoflop.report import figures, plot_curves, plot_forecast, plot_params, plot_repeats, save_figures
from isoflop.report.canvas import Canvas, Plot
from isoflop.report.fonts import shared_subsets
from isoflop.report.outputs import PLOTS
from isoflop.report.plots import NamedFit, draw_frontiers, draw_valleys, valley_curve
from tests.core.sizing import synthetic

COLUMN = (3.25, 2.4)


def labels(figure):
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        low, high = sorted(axis.get_view_interval())
        ticks = zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=False)
        yield from (text for at, text in ticks if low <= at <= high and text.get_text())
        yield from [axis.label] * bool(axis.label.get_text())


def test_in_a_papers_column_no_label_overprints_or_is_cut():
    study, better = synthetic.study(), synthetic.study_rows().assign(loss=lambda rows: 0.98 * rows["loss"])
    both = compare(study, analyze(better, resamples=50), resamples=50)
    for name, figure in [*figures(study, size=COLUMN).items(), *figures(both, size=COLUMN).items()]:
        FigureCanvasAgg(figure).draw()
        boxes = [text.get_window_extent() for text in labels(figure)]
        assert len(boxes) >= 5 and min(text.get_size() for text in labels(figure)) >= 7, name
        assert not any(one.overlaps(other) for one, other in combinations(boxes, 2)), name
        assert all(figure.bbox.padded(1).contains(*corner) for box in boxes for corner in box.corners()), name


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("flops", [59_984_117_760, 1e18, 6e20])
@pytest.mark.parametrize("count", [1, 5])
def test_runs_of_one_budget_get_axes_with_room(flops, count):
    params = np.round((flops / 120) ** 0.5 / 4) * 2.0 ** np.arange(count)
    runs = pd.DataFrame({"params": params, "tokens": flops / 6 / params, "loss": 3.9 + params / params[-1]})
    drawn = figures(analyze(runs, resamples=0))
    assert drawn
    for name, figure in drawn.items():
        figure.svg()
        axes = figure.axes[0]
        assert all(high > 1.001 * low for low, high in (axes.get_xlim(), axes.get_ylim())), name


def test_a_plot_goes_on_the_users_axes_in_the_users_style():
    mine = {"font.size": 14, "lines.linewidth": 3, "axes.prop_cycle": "cycler(color=['#ff0000'])"}
    with matplotlib.rc_context(mine):
        before = dict(dict.items(matplotlib.rcParams))
        left, right = Figure().subplots(1, 2)
        assert plot_forecast(synthetic.study(), ax=right) is right
        alone = plot_forecast(synthetic.study())
        assert dict(dict.items(matplotlib.rcParams)) == before
    assert not left.has_data() and right.spines["top"].get_visible()
    for axes in right, alone:
        [line] = axes.lines
        assert (line.get_linewidth(), to_hex(line.get_color()), axes.xaxis.label.get_size()) == (
            3,
            "#ff0000",
            14,
        )


def test_each_public_function_draws_or_says_what_there_is(monkeypatch):
    monkeypatch.setattr("isoflop.report.outputs.figures", lambda _: ["valleys"])
    refused = {}
    for name in (name for name in report.__all__ if name.startswith("plot_")):
        axes = Figure().subplots()
        try:
            assert getattr(report, name)(synthetic.study(), ax=axes).has_data()
        except InputError as error:
            refused[name.removeprefix("plot_")] = str(error)
            assert not axes.has_data()
    assert set(refused) == {
        "accuracy",
        "dropped",
        "repeats",
        "tuning",
        "predicted",
        "losses",
        "multiplier",
        "ranking",
    }
    assert refused["repeats"] == "These runs give no 'repeats' plot. They give: valleys."


@pytest.mark.parametrize("count", [3, 5, 9])
def test_a_valleys_curve_has_the_fits_bottom_and_follows_its_runs(count):
    N = np.geomspace(2e7, 6e8, count)
    loss = 3 * np.exp(0.02 * np.log(N / 1e8) ** 2)
    valley = find_valley(N, loss)
    sizes, curve = valley_curve(valley)
    assert (sizes[curve.argmin()], curve.min()) == pytest.approx((valley.params, valley.loss))
    np.testing.assert_allclose(np.interp(np.log(N), np.log(sizes), curve), loss, rtol=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_a_ragged_valleys_curve_never_dips_below_its_bottom(seed):
    N = np.geomspace(2e3, 2e5, 7)
    valley = find_valley(N, np.exp(0.3 * np.log(N / 1e4) ** 2 + np.random.default_rng(seed).normal(size=7)))
    higher = replace(valley, loss=3 * valley.loss)
    assert valley_curve(higher)[1].min() == pytest.approx(higher.loss)


@pytest.mark.parametrize("draw", [draw_valleys, draw_frontiers])
def test_any_number_of_fits_share_one_plot(draw):
    canvas = Canvas()
    assert draw([NamedFit(synthetic.table(), name) for name in "ABCDE"], canvas)
    assert [text.get_text()[0] for text in canvas.axes.get_legend().get_texts()] == list("ABCDE")


def test_curves_are_drawn_under_their_envelope():
    rows = synthetic.study_rows().tail(6)
    shares = np.geomspace(0.01, 1, 20)
    curves = pd.concat(rows.assign(tokens=rows["tokens"] * s, flops=rows["flops"] * s) for s in shares)
    curves = curves.assign(loss=synthetic.SMALL.loss(curves["params"], curves["tokens"]))
    axes = plot_curves(analyze(curves[["run", "params", "tokens", "flops", "loss"]], resamples=20))
    assert [len(line) for line in axes.collections[0].get_segments()] == [20] * 6
    envelope = axes.lines[0].get_ydata()
    assert (np.diff(envelope) <= 0).all() and envelope[-1] == pytest.approx(curves["loss"].min())


def test_plots_show_the_fits_numbers_and_save(tmp_path, monkeypatch):
    analysis, axes = synthetic.table(), plot_params(synthetic.table())
    line = next(line for line in axes.lines if line.get_label() == "IsoFLOP")
    np.testing.assert_allclose(line.get_ydata(), analysis.isoflop.params(line.get_xdata()))
    assert axes.figure._repr_svg_().lstrip().startswith("<?xml")
    monkeypatch.setattr("isoflop.report.outputs.PLOTS", {"valleys": PLOTS["valleys"]})
    assert save_figures(analysis, tmp_path, size=COLUMN) == [tmp_path / "valleys.png"]
    image = imread(tmp_path / "valleys.png")
    assert image.shape[:2] == (720, 975) and image.std() > 0.01
    [path] = save_figures(analysis, tmp_path, "pdf")
    assert b"/FontFile2" in path.read_bytes() and b"/Type3" not in path.read_bytes()


@pytest.mark.parametrize("title", ["Office 3×", "Потери"])
def test_a_pdf_keeps_its_text_and_its_glyphs_when_a_font_subset_is_shared(tmp_path, title):
    figure = Plot()
    figure.suptitle(title)
    figure.savefig(tmp_path / "own.pdf")
    with shared_subsets():
        figure.savefig(tmp_path / "shared.pdf")

    def text_and_outlines(name):
        [page] = PdfReader(tmp_path / name).pages
        font = page["/Resources"]["/Font"]["/F1"]["/DescendantFonts"][0].get_object()
        embedded = TTFont(io.BytesIO(font["/FontDescriptor"]["/FontFile2"].get_data()))
        used = [index for index in np.frombuffer(font["/CIDToGIDMap"].get_data(), ">u2") if index]
        table = embedded["glyf"]
        return page.extract_text(), [
            list(table[embedded.getGlyphName(i)].getCoordinates(table)[0]) for i in used
        ]

    assert text_and_outlines("shared.pdf") == text_and_outlines("own.pdf")
    is_shared = (tmp_path / "shared.pdf").stat().st_size > (tmp_path / "own.pdf").stat().st_size
    assert is_shared == (title == "Office 3×")


def test_repeats_are_drawn_against_their_twins_on_fresh_data():
    runs = {"params": [1e6] * 3 + [2e6], "tokens": [8e6] * 4, "unique_tokens": [8e6, 4e6, 1e6, 1e6]}
    analysis = analyze(pd.DataFrame(runs | {"loss": [2.0, 2.02, 2.1, 2.3]}), resamples=0)
    points = plot_repeats(analysis).collections[0].get_offsets()
    assert points.ravel().tolist() == pytest.approx([2, 1, 8, 5])


@pytest.mark.parametrize("count", [3, 10])
def test_every_candidate_is_plotted_in_a_colour_of_its_own(count):
    rows, names = synthetic.table_rows(), [f"v{n}" for n in range(count)]
    tables = (rows.assign(loss=rows["loss"] * 0.995**n) for n in range(count))
    found = figures(compare(*tables, names=names, resamples=0))
    colours = []
    for name in "multiplier", "losses", "params":
        [axes] = found[name].axes
        named = [line for line in axes.lines if not line.get_label().startswith("_")]
        colours.append({line.get_label().split()[0]: to_hex(line.get_color()) for line in named})
        assert len(axes.lines) == (len(named) if name == "params" else count)
    assert colours[0] == colours[1] == colours[2] and len(set(colours[0].values())) == min(count, 8)
