"""The forecast's evidence, and the reasons to doubt it."""

from collections.abc import Iterator

from ..analysis.result import Fits
from ..findings import Notice, Table, listing, run_label
from ..fits.forecast_fit import ForecastBacktest, ForecastFit
from ..quantities import format_count, format_flops, format_loss, format_times, span

VARIABLE_NAMES = {"params": "parameters", "tokens": "tokens", "flops": "FLOPs"}


def interval_name(calibrated: bool) -> str:
    """Only an interval that was checked against real runs is called 95%."""
    return "95% interval" if calibrated else "Rough range"


def amount(value: float, variable: str | None) -> str:
    return format_count(value) if variable in ("params", "tokens") else format_flops(value)


def backtest_table(fits: Fits, most: int = 5, longest_name: int = 1000) -> Table | None:
    if not (fit := fits.forecast):
        return None
    if not (test := fit.backtest):
        return Table(
            "Back-test", notes=["None: without its largest runs, the table has too few for a forecast."]
        )
    return held_out_table(test, fit.variable or "flops", fits.options.E is None, most, longest_name)


def held_out_table(
    test: ForecastBacktest, variable: str, calibrated: bool, most: int = 5, longest_name: int = 1000
) -> Table:
    rows = [
        (
            run.run if len(run.run) <= longest_name else f"row {run.row}",
            amount(run.x, variable),
            format_loss(run.predicted),
            span(run.interval, format_loss),
            format_loss(run.actual) + " (outside)" * (run.inside is False),
        )
        for run in test.runs[:most]
    ]
    count, title = len(test.runs), VARIABLE_NAMES.get(variable, variable)
    held = f"{count:,} held-out run{'s' * (count > 1)}"
    inside = f", with {test.inside:,} inside the interval" if test.runs[0].interval else ""
    reach = f" up to {format_times(float(f'{test.reach:.2g}'))} as large" if test.reach > 1.1 else ""
    return Table(
        "Back-test",
        ("Run", title[0].upper() + title[1:], "Predicted", interval_name(calibrated), "Actual"),
        rows,
        [f"Fitted to {test.fitted:,} other runs, the law misses {held}{reach} by {test.error:.1%}{inside}."],
    )


def forecast_notices(fits: Fits) -> Iterator[Notice]:
    if not (fit := fits.forecast):
        return
    if fit.size_doubt and fit.ratios:
        yield Notice("size-undetermined", _undetermined(fits, fit, *fit.ratios))
    if fit.samples and (test := fit.backtest) and 2 * test.inside < len(test.runs):
        yield Notice(
            "backtest-missed",
            f"The forecast missed its own back-test by {test.error:.1%}, outside its interval. These runs "
            "bend away from the law, as badly tuned ones do, so check with a run nearer your target.",
        )
    if fit.mistakes:
        names = dict(zip(fits.table.frame["row"], fits.table.frame["run"], strict=True))
        rows = listing([run_label(names[row], row) for row in fit.mistakes if row in names], 6)
        yield Notice("too-good", f"The forecast leaves out losses that are too good to be true: {rows}.")


def _undetermined(fits: Fits, fit: ForecastFit, low: float, high: float) -> str:
    tried = f"{span((low, high), format_count)} tokens per parameter"
    if fit.size_doubt == "wide":
        why, ratios = f"they are too noisy, or too alike at {tried}", [low / 4, high * 4]
    else:
        size = fit.law.as_surface().best_size(fit.centre, fits.cost)
        more = fit.centre / (6 * size**2) > (low * high) ** 0.5
        why = f"the loss still falls at the {'most' if more else 'fewest'} of their {tried}"
        ratios = [high * 3, high * 10] if more else [low / 3, low / 10]
    sizes = [(fit.centre / (6 * ratio)) ** 0.5 for ratio in ratios]
    runs = " and ".join(
        f"{format_count(N)} parameters on {format_count(N * x)} tokens"
        for N, x in zip(sizes, ratios, strict=True)
    )
    return f"These runs do not determine the best size: {why}. To find it, add {runs}."
