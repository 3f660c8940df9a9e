"""Fit results as HTML, for notebooks. Plots are in `isoflop.report`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from .quantities import format_count, format_flops
from .sizing.words import html_table

if TYPE_CHECKING:
    from .analysis.result import Analysis
    from .comparison.result import Comparison
    from .fits.results import Frontier, Interval, RepeatedFit, SurfaceFit


def _rows(values: Mapping[str, float], intervals: "Mapping[str, Interval]") -> list[tuple[str, str, str]]:
    return [
        (name, f"{value:.4g}", " to ".join(f"{end:.4g}" for end in intervals.get(name, ())))
        for name, value in values.items()
    ]


def surface_html(fit: "SurfaceFit") -> str:
    notes = [f"Objective {fit.objective:.6g}."]
    notes += [f"The optimum is on a bound of {name}." for name in fit.on_bound]
    notes += [] if fit.identified else ["These runs cannot tell the effect of N from that of D."]
    return html_table("L = E + A/N^α + B/D^β", _rows({**vars(fit.law), "a": fit.a}, fit.intervals), notes)


def frontier_html(fit: "Frontier") -> str:
    rows = _rows({"a": fit.a, "b": fit.b}, fit.intervals)
    for valley in getattr(fit, "budgets", ())[:20]:
        best = format_count(valley.params) if valley.bracketed else "not bracketed"
        span = " to ".join(map(format_count, valley.interval or ()))
        rows.append((f"N* at {format_flops(valley.flops)} FLOPs", best, span))
    return html_table("N* ∝ C^a, D* ∝ C^b", rows, [])


def repeated_html(fit: "RepeatedFit") -> str:
    from .analysis.words import repeated_table

    rows = [(name, value, interval) for name, value, interval, _ in repeated_table(fit)[1]]
    return html_table("Repeated data", rows, [f"On the {fit.base_name} surface."])


def analysis_html(analysis: "Analysis") -> str:
    from .analysis.result import APPROACH_NAMES
    from .sizing.advice import advise

    frontiers = {APPROACH_NAMES[key]: fit for key, fit in analysis.frontiers.items()}
    spans = {name: fit.intervals["a"] for name, fit in frontiers.items() if fit.intervals}
    exponents = _rows({name: fit.a for name, fit in frontiers.items()}, spans)
    parts = [html_table("Exponent a in N* ∝ C^a", exponents, [analysis.agreement.message])]
    parts += [surface_html(analysis.surface)] if analysis.surface else []
    parts += [repeated_html(analysis.repeated)] if analysis.repeated else []
    if advice := advise(analysis):
        sizes = [(f"by {x.name}", format_count(x.params), x.span("params")) for x in advice.opinions]
        parts.append(
            html_table(f"Parameters for {format_flops(advice.flops)} FLOPs", sizes, [*advice.doubts])
        )
    used = f"{len(analysis.table.frame):,} rows used, {len(analysis.table.excluded):,} left out"
    return "".join([*parts, html_table(used, [], [notice.message for notice in analysis.warnings])])


def comparison_html(comparison: "Comparison") -> str:
    from .comparison.words import tables, verdict

    names = f"{comparison.candidate.name} (B) against {comparison.baseline.name} (A)"
    parts = [html_table(names, [], verdict(comparison) + [notice.message for notice in comparison.warnings])]
    for title, _, rows in tables(comparison):
        title += ", B − A" if title == "Exponents" else ""
        parts.append(html_table(title, [(row[0], row[-2], row[-1]) for row in rows], []))
    return "".join(parts)
