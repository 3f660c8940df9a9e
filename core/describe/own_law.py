"""A law of the user's own, in tables and sentences."""

from collections.abc import Iterator, Mapping

import numpy as np

from ..analysis.own_law import TableFit
from ..analysis.result import POOR_FIT
from ..findings import Notice, Table, listing
from ..quantities import format_flops, format_loss, span
from .fits import constant_rows
from .forecast import held_out_table, interval_name


def law_tables(fit: TableFit) -> list[Table]:
    rms = f"residuals {_residual(fit):.2%} (root mean square)"
    notes = [
        f"Objective ({fit.options.objective}) {fit.objective:.6g} over {len(fit.table.frame):,} rows; {rms}."
    ]
    title = f"{fit.table.source['columns']['loss']} = {fit.formula or 'your function'}"
    tables = [Table(title, ("", "Value", interval_name(False)), constant_rows(fit, fit.on_bound), notes)]
    return tables + ([held_out_table(fit.backtest, fit.scale, False)] if fit.backtest else [])


def prediction_table(fit: TableFit, at: Mapping[str, float]) -> Table:
    ends = f" (roughly {span(fit.predict_interval(at), format_loss)})" if fit.samples else ""
    where = ", ".join(f"{name} = {format_flops(x)}" for name, x in at.items())
    return Table(f"At {where}", notes=[f"The law gives {format_loss(float(fit.predict(at)))}{ends}."])


def law_warnings(fit: TableFit) -> Iterator[Notice]:
    yield from fit.table.notices
    if excluded := fit.table.excluded:
        reasons = listing(list(dict.fromkeys(x.reason for x in excluded)), 3, "; ")
        yield Notice(
            "left-out", f"{len(excluded):,} row{'s are' if len(excluded) > 1 else ' is'} left out: {reasons}."
        )
    if fit.speed == "python":
        yield Notice(
            "slower",
            "Numba cannot compile this function, so the fit calls it from Python, which is much slower.",
        )
    if fit.undetermined:
        yield Notice(
            "undetermined",
            f"The data do not determine {', '.join(fit.undetermined)}: very different values fit as well. "
            "Hold one fixed, or add runs that vary what it acts on.",
        )
    if fit.on_bound:
        yield Notice(
            "on-bound",
            f"The optimum is on a bound of {', '.join(fit.on_bound)}. Widen it, unless it is a true limit.",
        )
    if fit.options.resamples and not fit.samples:
        yield Notice("no-interval", "There are no intervals: too few runs show how large the noise is.")
    if _residual(fit) > POOR_FIT:
        yield Notice(
            "poor-fit", f"The law misses the losses by {_residual(fit):.1%}, so its form may not suit them."
        )


def _residual(fit: TableFit) -> float:
    return float(np.sqrt(np.mean(fit.errors**2)))
