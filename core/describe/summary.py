"""A fit on one screen: the answer, the evidence for it and what to do next. `details` adds the rest."""

from collections.abc import Iterator

from ..analysis.result import Fits
from ..findings import Notice, Table
from ..quantities import format_flops
from ..sizing.advice import Recommendation
from .advice import advice_table, doubts, loss_table, plain_fits_table, why_none
from .confirmation import confirmation_table, confirmations
from .fits import APPROACH_NAMES, fit_tables
from .forecast import backtest_table
from .hyperparameters import laws_table
from .runs import summary_table
from .warnings import WIDE, fit_warnings

# These are about the plain fits, which give no answer while there is a forecast.
_OF_PLAIN_FITS = {
    *("no-envelope", "no-isoflop", "no-surface", "no-interval", "weak-exponent", "disagreement"),
    *("on-bound", "poor-fit", "backtest", "sensitive", "rival-optimum"),
}


def summary_tables(fits: Fits, advice: Recommendation | None, at: float | None, details: bool) -> list[Table]:
    """`advice` is for the budget `at`."""
    answer = advice_table(advice) if advice else loss_table(fits, at)
    confirmed, plain = confirmation_table(confirmations(fits)), fit_tables(fits)
    rest = [*plain.values(), laws_table(fits), plain_fits_table(advice) if advice else None]
    # The other laws' constants are themselves what their tables were fitted for.
    asked = ["repeated", "experts", *["exponents"] * (fits.predicted_a is not None)]
    runs = summary_table(fits, most_reasons=12 if details else 3)
    tables = [
        runs if details else runs._replace(notes=[*runs.notes, *_exponent(fits)]),
        *(rest if details else map(plain.get, asked)),
        backtest_table(fits, 5 if details else 3, longest_name=24) if details or not confirmed else None,
        confirmed,
        answer
        or Table("No answer" + (f" at {format_flops(at)} FLOPs" if at else ""), notes=why_none(fits)[:1]),
    ]
    return [table for table in tables if table]


def summary_notices(fits: Fits, advice: Recommendation | None, details: bool) -> list[Notice]:
    """Each once: how the table was read, then the fits' warnings, then the answer's."""
    by_forecast = fits.forecast and (not advice or advice.best.approach in ("forecast", "experts"))
    hidden = set() if details else _OF_PLAIN_FITS if by_forecast else {"no-envelope", "no-isoflop"}
    said = () if advice or fits.forecast else why_none(fits)[:1]
    own = [x for x in fit_warnings(fits) if x.code not in hidden and x.message not in said]
    codes = {x.code for x in own}
    codes |= {"wide-interval"} if "size-undetermined" in codes else set()
    return [
        *fits.table.notices,
        *own,
        *(x for x in (doubts(advice) if advice else ()) if x.code not in codes),
    ]


def _exponent(fits: Fits) -> Iterator[str]:
    """The one that assumes least, if the runs fix it."""
    name = "isoflop" if fits.isoflop else "surface"
    if fits.predicted_a is None and (fits.isoflop or fits.has_surface):
        line = fits.frontiers[name]
        low, high = line.intervals.get("a", (0, 0))
        interval = f" (95%: {low:.2f} to {high:.2f})" * bool(line.intervals)
        if fits.isoflop or high - low <= WIDE:
            yield f"The best size grew as C^{line.a:.2f}{interval}, by the {APPROACH_NAMES[name]} fit."
