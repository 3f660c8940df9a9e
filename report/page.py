"""The report and the comparison: each one HTML file that needs no network."""

from base64 import b64encode
from pathlib import Path
from typing import Any

from ..core.analysis.result import Analysis
from ..core.comparison import words
from ..core.comparison.result import Comparison
from ..core.files import write_file
from ..core.sizing.advice import Advice, advise
from ..core.sizing.answer import size_model
from ..core.sizing.words import build_text
from . import sections
from .canvas import Entry, T, drawn
from .explorer import explorer_data
from .overlays import OVERLAYS
from .plots import PLOTS
from .render import render


def write_report(analysis: Analysis, path: str | Path) -> None:
    """Write the report of any analysis. What the runs cannot support is left out, and the page says why."""
    advice = advise(analysis)
    plots = _embedded(PLOTS, analysis)
    page = render(
        "report.html",
        analysis=analysis,
        name=analysis.table.source.get("name", "your runs"),
        advice=advice,
        build_text=build_text,
        explorer=_explorer(analysis, advice),
        plots=plots,
        evidence=[name for name in plots if name != "exponents"],
        reasons=sections.reasons(analysis),
        setup=sections.setup(analysis),
        exponents=sections.exponents(analysis),
        prediction=sections.prediction(analysis),
        tables=sections.tables(analysis),
        checks=sections.checks(analysis),
        warnings=sections.warnings(analysis),
        limits=sections.limits(analysis),
        runs=sections.runs(analysis),
        excluded=sections.excluded(analysis),
    )
    write_file(Path(path), page)


def write_comparison(comparison: Comparison, path: str | Path) -> None:
    """Write a comparison's page: its verdict, overlaid plots, numbers and both set-ups."""
    page = render(
        "comparison.html",
        comparison=comparison,
        verdict=words.verdict(comparison),
        plots=_embedded(OVERLAYS, comparison),
        tables=list(words.tables(comparison)),
        setup=sections.setup,
        warnings=sections.warnings,
    )
    write_file(Path(path), page)


def _embedded(entries: dict[str, Entry[T]], subject: T) -> dict[str, dict[str, str]]:
    return {
        name: {
            "title": entries[name].title,
            "caption": entries[name].caption,
            "uri": f"data:image/svg+xml;base64,{b64encode(figure.svg().encode()).decode()}",
        }
        for name, figure in drawn(entries, subject).items()
    }


def _explorer(analysis: Analysis, advice: Advice | None) -> dict[str, Any] | None:
    if advice and any(opinion.loss for opinion in advice.opinions):  # valleys alone predict no loss to draw
        return explorer_data(
            size_model(compute=advice.flops, unique_tokens=advice.unique_tokens, law=analysis)
        )
    return None
