"""What in a table's fits deserves a warning, in plain words."""

from collections.abc import Iterator

from ..analysis.result import Fits
from ..analysis.rows import FEW_EPOCHS
from ..errors import option
from ..findings import Notice, listing, run_label
from ..quantities import format_flops
from .experts import expert_notices
from .fits import APPROACH_NAMES, check_messages, next_sizes
from .forecast import forecast_notices
from .hyperparameters import hyperparameter_notices

WIDE = 0.3  # an interval of `a` this wide holds both Chinchilla's exponent and Kaplan's
# How a table was read, and that it does not support every approach, are no cause for alarm.
ORDINARY = {
    *("derived", "converted", "count", "other-columns", "loss-unit", "checkpoints", "best-trial"),
    *("replicates", "budget", "experts", "one-count", "assumed-comparable", "set-aside"),
    *("no-envelope", "no-isoflop", "read", "log-counts", "training-loss"),
}


def fit_warnings(fits: Fits) -> Iterator[Notice]:
    yield from (Notice(*refusal) for refusal in fits.refusals.items())
    yield from expert_notices(fits)
    yield from forecast_notices(fits)
    yield from hyperparameter_notices(fits.hyperparameters)
    yield from _valley_notices(fits)
    yield from _exponent_notices(fits)
    yield from surface_notices(fits)
    yield from repeat_notices(fits)


def _valley_notices(fits: Fits) -> Iterator[Notice]:
    fullest = sorted((v for v in fits.valleys if not v.bracketed), key=lambda v: -len(v.sizes))
    if fullest and fits.is_sweep:
        advice = [f"at {format_flops(v.flops or 0)} FLOPs {next_sizes(v)}" for v in fullest]
        subject = "One valley is" if len(advice) == 1 else f"{len(advice)} valleys are"
        message = (
            f"{subject} not bracketed, and so left out of the IsoFLOP exponent: {listing(advice, 3, '; ')}."
        )
        if fits.table.source.get("filters", {}).get("min_loss"):
            message += f" No size helps where {option('min_loss')} has cut the bottom away."
        yield Notice("unbracketed", message)


def _exponent_notices(fits: Fits) -> Iterator[Notice]:
    wide = []
    for key, frontier in fits.frontiers.items():
        name = APPROACH_NAMES[key]
        if frontier.intervals:
            low, high = frontier.intervals["a"]
            wide += [f"{low:.2f} to {high:.2f} by the {name} fit"] * (high - low > WIDE)
        elif fits.options.resamples:
            message = f"The {name} exponent has no interval: there are too few runs to measure the noise."
            yield Notice("no-interval", message)
    if wide:
        message = (
            f"The exponent is only loosely fixed: {', '.join(wide)}. Budgets further apart narrow it most."
        )
        yield Notice("weak-exponent", message)
    if fits.agreement.agree is False:
        yield Notice("disagreement", check_messages(fits)["agreement"])


def surface_notices(fits: Fits) -> Iterator[Notice]:
    surface, found = fits.surface, fits.diagnostics
    if surface is None:
        return
    if surface.on_bound == ("E",):
        message = "The surface's optimum is on the bound E = 0: these runs show no floor under the loss."
        yield Notice("on-bound", message)
    elif surface.on_bound:
        yield Notice(
            "on-bound",
            f"The surface's optimum is on a bound of {' and '.join(surface.on_bound)}: the losses do not "
            "follow this law, or do not pin it down. Do not extrapolate it.",
        )
    if fits.poor_fit:
        yield Notice(
            "poor-fit",
            f"The surface misses the losses by {found.residual:.1%} (root mean square), and its intervals "
            "assume that its form is right. Runs far from the best size are the usual cause: "
            f"see {option('max_loss')}.",
        )
    if found.outliers:
        rows = [f"{run_label(outlier.run, outlier.row)} ({outlier.error:+.1%})" for outlier in found.outliers]
        subject = "One row is" if len(rows) == 1 else f"{len(rows)} rows are"
        yield Notice("outliers", f"{subject} far from the surface, and kept in the fit: {listing(rows, 6)}.")
    messages = check_messages(fits)
    if found.backtest and found.backtest.moved:
        yield Notice(
            "backtest", f"The surface's best size does not extrapolate steadily. {messages['backtest']}"
        )
    if found.sensitivity and found.sensitivity.moved:
        yield Notice(
            "sensitive", f"The surface's best size depends on how it is fitted. {messages['sensitivity']}"
        )


def repeat_notices(fits: Fits) -> Iterator[Notice]:
    total, repeated = len(fits.table.frame), fits.repeated
    if not fits.experts and (count := total - len(fits.fitted_rows)):
        yield Notice(
            "repeated-data",
            f"{count} of {total} rows go over their data more than {FEW_EPOCHS} times, or more often than "
            "a run that is otherwise the same. Only the repeated-data law is fitted to those; the other "
            "fits are for fresh data.",
        )
    if repeated and repeated.on_bound:
        names = " and ".join(repeated.on_bound)
        yield Notice(
            "on-bound", f"The repeated-data law is on a bound of {names}: these runs do not pin it down."
        )
    if repeated and repeated.rivals:
        rivals = [
            f"R*_D = {rival.rd_star:.4g} and R*_N = {rival.rn_star:.4g} reach {rival.objective:.4g}"
            + (
                f" on the table's own surface ({option('base_law', 'fitted')})"
                if rival.base_name != repeated.base_name
                else ""
            )
            for rival in repeated.rivals
        ]
        yield Notice(
            "rival-optimum",
            f"The repeated-data constants (objective {repeated.objective:.4g}) are not the only ones "
            f"that fit: {'; '.join(rivals)}.",
        )
