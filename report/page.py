"""The report, a law's page and the comparison: each one HTML file that needs no network."""

import warnings
from base64 import b64encode
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..core.analysis.own_law import TableFit
from ..core.analysis.result import Fits
from ..core.api.comparison import Comparison
from ..core.api.sizing import Advice, advise
from ..core.describe import advice as advice_words
from ..core.describe import comparison as comparison_words
from ..core.describe import runs
from ..core.describe.confirmation import confirmation_table, confirmations, verdict
from ..core.describe.fits import APPROACH_NAMES, fit_tables
from ..core.describe.forecast import VARIABLE_NAMES, amount, backtest_table, forecast_notices, interval_name
from ..core.describe.hyperparameters import hyperparameter_notices, laws_table
from ..core.describe.limits import limits
from ..core.describe.own_law import law_tables, law_warnings, prediction_table
from ..core.describe.ranking import ranking_table
from ..core.describe.sizing import SOURCES, law_text
from ..core.describe.warnings import ORDINARY, fit_warnings
from ..core.errors import InputError, option
from ..core.files import claim, write_file
from ..core.findings import Notice, Table
from ..core.quantities import format_flops, format_loss, format_times, model_text
from ..core.sizing.advice import forecast_loss
from .canvas import PageCanvas, PlotSpec, T, page_style
from .explorer import ROWS, explorer_data
from .forecast_plots import draw_forecast
from .law_plots import law_plots
from .overlays import OVERLAYS
from .plots import PLOTS
from .render import render
from .tuning_plots import TUNING_PLOTS

# The report's plots, by section. It leaves to `figures` those that repeat a table or another plot.
_SECTIONS = {
    "evidence": ("forecast", "valleys", "accuracy", "repeats"),
    "tuning": tuple(TUNING_PLOTS),
    "growth": ("exponents", "params"),
    "others": ("curves", "surface", "residuals", "reducible", "dropped"),
}
_MOST_VALLEYS = 24


class Embedded(NamedTuple):
    name: str
    title: str
    caption: str
    uri: str


def write_report(
    analysis: Fits | TableFit,
    path: str | Path,
    *,
    at: float | Mapping[str, float] | None = None,
    force: bool = False,
) -> None:
    """Write the report of any analysis, or of a law from `fit_law`. What the runs cannot support is left out.

    It answers for `at` FLOPs, by default ten times the largest run. For a law, `at` gives each input.
    """
    claim(Path(path), "report", force)
    if isinstance(analysis, Fits) and not isinstance(at, Mapping):
        page = _report(analysis, at)
    elif isinstance(analysis, TableFit) and (at is None or isinstance(at, Mapping)):
        page = _law_page(analysis, at)
    else:
        raise InputError(
            f"A report is of an analysis, with {option('at')} in FLOPs, or of a law from fit_law, with "
            f"{option('at')} a dict of its inputs."
        )
    write_file(Path(path), page)


def write_comparison(comparison: Comparison, path: str | Path, *, force: bool = False) -> None:
    """Write a comparison's page: its verdict, overlaid plots, numbers and both set-ups."""
    claim(Path(path), "comparison page", force)
    said, several = list(comparison.warnings), len(comparison.analyses) > 2
    ranking = ranking_table(comparison.ranking) if comparison.ranking and several else None
    page = render(
        "comparison.html",
        comparison=comparison,
        ranking=ranking,
        verdict=comparison_words.pair_verdict(comparison)
        if ranking
        else comparison_words.verdict(comparison),
        overlays=_embedded(OVERLAYS, comparison),
        tables=[x for x in comparison_words.tables(comparison) if not (ranking and x.title == ranking.title)],
        sides=[
            (x.name, _setup(x.analysis), _unsaid([*_misread(x.analysis), *fit_warnings(x.analysis)], said))
            for x in comparison.sides
        ],
    )
    write_file(Path(path), page)


def _report(analysis: Fits, at: float | None) -> str:
    advice, confirmed = advise(analysis, at), confirmations(analysis)
    answer = _advice(advice) if advice else _no_advice(analysis, at)
    # The answer's own doubts stand beside it, and those of the plain fits beside them.
    doubts = [
        *_misread(analysis),
        *forecast_notices(analysis),
        *(advice.warnings if advice else ()),
        *hyperparameter_notices(analysis.hyperparameters),
    ]
    others = _unsaid(fit_warnings(analysis), [*doubts, *(Notice("", note) for note in answer.notes)])
    tables = {
        name: table._replace(notes=[x for x in table.notes if not any(x in said.message for said in others)])
        for name, table in fit_tables(analysis, _MOST_VALLEYS).items()
    }
    exponents = [f"{fit.a:.3f} ({APPROACH_NAMES[name]})" for name, fit in analysis.frontiers.items()]
    loss = forecast_loss(analysis, at)
    forecast = partial(draw_forecast, at=loss.at if loss else advice.flops if advice else None)
    specs = PLOTS | {"forecast": replace(PLOTS["forecast"], draw=forecast)}
    if "flops" not in analysis.trends:
        specs["reducible"] = PLOTS["reducible-params"]
    if confirmation := confirmation_table(confirmed):
        headline = verdict(confirmed[-1])
        notes = [note.replace(headline, "").strip() for note in confirmation.notes]
        confirmation = confirmation._replace(title=headline.removesuffix("."), notes=notes)
    sizing = advice.answer if advice else None
    return render(
        "report.html",
        name=analysis.name,
        confirmation=confirmation,
        answer=answer,
        figures=_figures(advice) if advice else (),
        warnings=_unsaid(doubts, ()),
        backtest=backtest_table(analysis, 12),
        explorer=sizing and explorer_data(sizing),
        law=sizing and law_text(sizing.forecast),
        settings=laws_table(analysis),
        exponents=tables.pop("exponents") if exponents else None,
        exponent_hint=f"a = {', '.join(exponents)}",
        tables=[table for name, table in tables.items() if name != "exponents"],
        plain_sizes=advice_words.plain_fits_table(advice) if advice else None,
        fit_warnings=[notice for notice in others if notice.code not in ORDINARY],
        fit_notes=[notice.message for notice in others if notice.code in ORDINARY],
        setup=_setup(analysis),
        limits=limits(analysis),
        runs=runs.run_table(analysis),
        left_out=runs.left_out_table(analysis.table),
        **{part: _embedded({x: specs[x] for x in names}, analysis) for part, names in _SECTIONS.items()},
    )


def _advice(advice: Advice) -> Table:
    best, table = advice.best, advice_words.advice_table(advice)
    verb = "these runs support at best a guess:" if advice_words.is_undetermined(advice) else "train"
    calibrated = bool(advice.answer and advice.answer.forecast.calibrated)
    beyond = f"{format_times(advice.beyond)} the largest run's compute"
    corpus = f", with {amount(advice.unique_tokens, 'tokens')} unique tokens" if advice.unique_tokens else ""
    basis = f"By {SOURCES[best.approach]}, at {beyond}{corpus}."
    basis += f" Under each figure is its {interval_name(calibrated).lower()}." * bool(best.intervals)
    title = f"For {format_flops(advice.flops)} FLOPs, {verb} about {model_text(best.params, best.tokens)}"
    return table._replace(title=title, notes=[basis, *table.notes[1:]])  # the figures say what the first does


def _figures(advice: Advice) -> list[tuple[str, str, str]]:
    names = ["params", "tokens", "tokens_per_param", *["loss"] * bool(advice.best.loss)]
    return [(ROWS[name], *advice_words.figure(advice.best, name)) for name in names]


def _no_advice(analysis: Fits, at: float | None) -> Table:
    found, table = forecast_loss(analysis, at), advice_words.loss_table(analysis, at)
    if not (found and table):
        return Table(
            "These runs do not yet say how big a model to train", notes=advice_words.why_none(analysis)
        )
    where = f"{amount(found.at, found.variable)} {VARIABLE_NAMES[found.variable]}"
    notes = [f"That is {format_times(found.beyond)} the largest run.", *table.notes]
    return Table(f"For {where}, expect a loss near {format_loss(found.loss)}", notes=[" ".join(notes)])


def _law_page(fit: TableFit, at: Mapping[str, float] | None) -> str:
    constants, *tables = law_tables(fit)
    return render(
        "law.html",
        name=fit.table.source.get("name", "your runs"),
        constants=constants,
        warnings=list(law_warnings(fit)),
        prediction=prediction_table(fit, at) if at else None,
        tables=tables,
        evidence=_embedded(law_plots(fit), fit),
        setup=runs.law_setup(fit),
        runs=runs.law_run_table(fit),
        left_out=runs.left_out_table(fit.table),
    )


def _misread(analysis: Fits) -> list[Notice]:
    """What may be wrong in how the table was read."""
    return [notice for notice in analysis.table.notices if notice.code not in ORDINARY]


def _setup(analysis: Fits) -> runs.Rows:
    notes = " ".join(notice.message for notice in analysis.table.notices if notice.code in ORDINARY)
    return [*runs.setup(analysis), *[("Reading", notes)] * bool(notes)]


def _unsaid(notices: Iterable[Notice], said: Iterable[Notice]) -> list[Notice]:
    messages = " ".join(notice.message for notice in said)
    return list({x.message: x for x in notices if x.message not in messages}.values())


def _embedded(specs: dict[str, PlotSpec[T]], subject: T) -> list[Embedded]:
    found = []
    with page_style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in its own fonts
        for name, spec in specs.items():
            if caption := spec.draw(subject, canvas := PageCanvas()):
                uri = f"data:image/svg+xml;base64,{b64encode(canvas.figure.svg().encode()).decode()}"
                found.append(Embedded(name, spec.title, caption, uri))
    return found
