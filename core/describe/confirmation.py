"""Forecasts held against the runs that were trained to test them."""

from ..analysis.result import Fits
from ..findings import Table
from ..quantities import format_count, format_flops, format_loss, format_share, format_times, span
from ..tables.confirmations import Confirmation


def confirmations(fits: Fits) -> list[Confirmation]:
    stored = fits.table.source.get("confirmations")
    return [x for x in map(Confirmation.from_dict, stored if isinstance(stored, list) else ()) if x]


def verdict(found: Confirmation) -> str:
    where = f"At {format_times(found.beyond)} the largest budget"
    if found.error is None:
        ended = (
            "has not finished. To continue it, run isoflop confirm"
            if found.status == "pending"
            else found.status
        )
        return f"{where}, the run that tests the forecast {ended}."
    side = {True: ", inside its interval", False: ", outside its interval", None: ""}[found.inside]
    miss = f"{format_share(abs(found.error))} too {'high' if found.error > 0 else 'low'}"
    return f"{where}, the forecast was {miss}{side}."


def confirmation_table(found: list[Confirmation]) -> Table | None:
    if not found:
        return None
    rows = [
        (
            format_flops(x.flops),
            f"{x.size} ({format_count(x.params)})",
            format_count(x.tokens),
            format_loss(x.predicted),
            span(x.interval, format_loss),
            x.status if x.loss is None else format_loss(x.loss) + " (outside)" * (x.inside is False),
        )
        for x in found
    ]
    header = "FLOPs", "Model", "Tokens", "Predicted", "Interval", "Measured"
    honest = (
        f"It was made from {found[-1].fitted_runs:,} runs before this one trained, and no fit uses this one."
    )
    return Table("Confirmation", header, rows, [f"{verdict(found[-1])} {honest}"])
