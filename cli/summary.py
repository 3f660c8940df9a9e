"""An analysis as terminal text."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from rich.table import Table

from ..core.quantities import format_count, format_flops
from .output import err, out, print_indented, print_json

if TYPE_CHECKING:
    from ..core.analysis.result import Analysis
    from ..core.fits.results import Interval

_LISTED = 12  # valleys, and reasons for leaving rows out
# How a table was read, and that it does not support every approach, are no cause for alarm.
_ORDINARY = {
    "derived",
    "converted",
    "other-columns",
    "loss-unit",
    "checkpoints",
    "best-trial",
    "replicates",
    "no-envelope",
    "no-isoflop",
}


def present(analysis: "Analysis", folder: Path | None, json: bool) -> None:
    """Print an analysis, as JSON or as text with advice. Given a folder, save it there with its report."""
    if folder is not None:
        analysis.save(folder / "fit.json")
    if json:
        print_json(analysis.to_dict())
    else:
        from .advice import print_advice

        _print_results(analysis)
        print_advice(analysis)
    _print_warnings(analysis)
    if folder is not None:
        from ..report import write_report

        write_report(analysis, folder / "report.html")
        err.print(f"Wrote {folder / 'fit.json'} and {folder / 'report.html'}")


def _print_results(analysis: "Analysis") -> None:
    for section in (_rows, _valleys, _exponents, _surface, _repeated, _trends, _checks):
        section(analysis)


def _print_warnings(analysis: "Analysis") -> None:
    if analysis.warnings:
        err.print()
    for notice in analysis.warnings:
        ordinary = notice.code in _ORDINARY
        err.print(
            f"{'Note' if ordinary else 'Warning'}: {notice.message}", style=None if ordinary else "yellow"
        )


def _heading(text: str) -> None:
    out.print()
    out.print(text, style="bold")


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    table = Table(*header, box=None, header_style="dim", padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*row)
    out.print(table)


def _span(interval: "Interval | None", spec: str = ".4g") -> str:
    return f"{interval[0]:{spec}} to {interval[1]:{spec}}" if interval else ""


def _rows(analysis: "Analysis") -> None:
    table, frame = analysis.table, analysis.table.frame
    runs = frame["run"].nunique()
    used = f"{runs:,} run{'s' * (runs != 1)}"
    out.print(used if runs == len(frame) else f"{len(frame):,} rows of {used}", style="bold")
    if len(frame):
        params, tokens, flops = (frame[name] for name in ("params", "tokens", "flops"))
        print_indented(
            f"{format_count(params.min())} to {format_count(params.max())} parameters, "
            f"{format_count(tokens.min())} to {format_count(tokens.max())} tokens, "
            f"{format_flops(flops.min())} to {format_flops(flops.max())} FLOPs; loss in {table.loss_unit}"
        )
    reasons: dict[str, list[int]] = {}
    for exclusion in table.excluded:
        reasons.setdefault(exclusion.reason, []).append(exclusion.row)
    for reason, rows in list(reasons.items())[:_LISTED]:
        more = f" and {len(rows) - 8:,} more" if len(rows) > 8 else ""
        print_indented(f"Left out row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:8]))}{more}: {reason}")
    if rest := sum(len(rows) for rows in list(reasons.values())[_LISTED:]):
        print_indented(f"Left out {rest:,} more rows; --json lists every one with its reason.")


def _valleys(analysis: "Analysis") -> None:
    from ..core.analysis.notices import next_sizes

    if not analysis.valleys:
        return
    fullest = sorted(analysis.valleys, key=lambda valley: -len(valley.sizes))[:_LISTED]
    shown = [valley for valley in analysis.valleys if valley in fullest]
    hidden = len(analysis.valleys) > len(shown)
    _heading(f"Valleys (the {len(shown)} fullest of {len(analysis.valleys)})" if hidden else "Valleys")
    rows = []
    for valley in shown:
        row = [format_flops(valley.flops or 0), str(len(valley.sizes)), f"{valley.loss:#.4g}"]
        if valley.bracketed:
            row += [format_count(valley.params), " to ".join(map(format_count, valley.interval or ()))]
        else:
            row += ["unbracketed", next_sizes(valley)]
        rows.append(row)
    _table(["FLOPs", "sizes", "loss", "best size", "95% interval"], rows)


def _exponents(analysis: "Analysis") -> None:
    from ..core.analysis.result import APPROACH_NAMES

    frontiers = analysis.frontiers
    _heading("Exponent a in N* ∝ C^a")
    if frontiers:
        rows = [
            [name, f"{fit.a:.3f}", _span(fit.intervals.get("a"), ".3f")] if fit else [name, "none", ""]
            for name, fit in ((name, frontiers.get(key)) for key, name in APPROACH_NAMES.items())
        ]
        if analysis.predicted_a is not None:
            rows.append(["you predicted", f"{analysis.predicted_a:.3f}", ""])
        _table(["approach", "a", "95% interval"], rows)
    print_indented(analysis.agreement.message)
    if analysis.surface and abs(frontiers["surface"].a - analysis.surface.a) >= 5e-4:
        print_indented(
            f"The surface's is in this table's FLOPs. Under C = 6ND it is {analysis.surface.a:.3f}."
        )


def _surface(analysis: "Analysis") -> None:
    if fit := analysis.surface:
        _heading("Surface L = E + A/N^alpha + B/D^beta")
        rows = [
            [name, f"{value:.6g}", _span(fit.intervals.get(name)), "on its bound" * (name in fit.on_bound)]
            for name, value in vars(fit.law).items()
        ]
        _table(["", "value", "95% interval", ""], rows)
        residual = f"residuals {analysis.diagnostics.residual:.2%} (root mean square)"
        print_indented(f"Objective ({analysis.options.objective}) {fit.objective:.9e}; {residual}.")


def _repeated(analysis: "Analysis") -> None:
    if fit := analysis.repeated:
        _heading("Repeated data")
        values = {"rd_star": ("R*_D", fit.law.rd_star), "rn_star": ("R*_N", fit.law.rn_star)}
        rows = [
            [name, f"{value:.5g}", _span(fit.intervals.get(key))] for key, (name, value) in values.items()
        ]
        _table(["", "value", "95% interval"], rows)
        own = fit.base_name == "fitted"
        constants = ", ".join(f"{name} = {value:.4g}" for name, value in vars(fit.law.base).items())
        base = f"a surface fitted with them ({constants})" if own else f"the {fit.base_name} surface"
        print_indented(f"On {base}; objective (huber) {fit.objective:.7g}.")


def _trends(analysis: "Analysis") -> None:
    if analysis.trends:
        _heading("Best loss against one variable")
        rows = []
        for key, trend in analysis.trends.items():
            x = {"params": "N", "tokens": "D", "flops": "C"}[key]
            law = f"L = {trend.E:.4g} + {trend.A:.4g}/{x}^{trend.alpha:.3g}"
            rows.append([law, *(_span(trend.intervals.get(name), ".3g") for name in ("E", "alpha"))])
        _table(["law", "floor, 95%", "exponent, 95%"], rows)


def _checks(analysis: "Analysis") -> None:
    found = analysis.diagnostics
    if not (analysis.surface or found.seed_noise):
        return
    _heading("Checks")
    print_indented(
        found.seed_noise.message if found.seed_noise else "Seed noise is unknown: no cell was run twice."
    )
    if analysis.surface:
        too_few = "No back-test: without the largest budgets, too few runs are left for a surface."
        print_indented(found.backtest.message if found.backtest else too_few)
    if found.sensitivity:
        rows = [
            [
                variant.name,
                f"{variant.a:.3f}",
                format_count(variant.params),
                format_count(variant.tokens_per_param),
            ]
            for variant in found.sensitivity.variants
        ]
        _table([f"at {format_flops(found.sensitivity.flops)} FLOPs", "a", "best size", "tokens/param"], rows)
