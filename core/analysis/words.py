"""Parts of an analysis in words, for the terminal and the report alike."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd

from ..fits.results import MOST_DECAY, ONE_EPOCH, RepeatedFit, Valley
from ..law import RepeatedLaw
from ..quantities import format_count, format_flops
from ..tables.table import RunTable

UNKNOWN_SEED_NOISE = "Seed noise is unknown: no cell was run twice."
# Shares that a study records beside the loss, with their titles.
SHARES = {"accuracy": "Accuracy", "dropped": "Dropped"}

Show = Callable[[float], str]
Table = tuple[list[str], list[list[str]]]  # a header and rows


def span(interval: Sequence[float] | None, show: Show = "{:.4g}".format) -> str:
    """From one end to the other, or one figure where they read the same."""
    return " to ".join(dict.fromkeys(map(show, interval or ())))


def extent(values: Any, show: Show) -> str:
    return span((values.min(), values.max()), show)


def next_sizes(valley: Valley) -> str:
    """Which sizes would bracket a valley."""
    smaller, larger = format_count(valley.sizes[0] / 2), format_count(valley.sizes[-1] * 2)
    if valley.extend == "both":
        return f"add other sizes, such as {smaller} and {larger}"
    return f"add {valley.extend} sizes, such as {smaller if valley.extend == 'smaller' else larger}"


def rows_by_reason(table: RunTable) -> dict[str, list[int]]:
    """The rows that were left out."""
    grouped: dict[str, list[int]] = {}
    for exclusion in table.excluded:
        grouped.setdefault(exclusion.reason, []).append(exclusion.row)
    return grouped


def some_rows(rows: list[int], most: int) -> str:
    return ", ".join(map(str, rows[:most])) + f" and {len(rows) - most:,} more" * (len(rows) > most)


def numbers_in(frame: pd.DataFrame, name: str) -> "pd.Series[float]":
    """A column's numbers, without its blanks. Empty where there is no such column."""
    column = frame[name] if name in frame else pd.Series([])
    return pd.to_numeric(column, errors="coerce").dropna().astype(float)


def experiment_facts(frame: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """What only some studies have: accuracy, experts, caps on the data and trunks."""
    digits, accuracy, experts, top_k, total, dropped, caps = (
        numbers_in(frame, name)
        for name in ("digits", "accuracy", "experts", "top_k", "total_params", "dropped", "unique_tokens")
    )
    whole, share = "{:g}".format, "{:.1%}".format
    if len(accuracy):
        task = f" on sums of up to {extent(digits, whole)} digits" if len(digits) else ""
        yield "Accuracy", f"{extent(accuracy, share)} exactly right{task}"
    if len(experts) and len(top_k) and len(total):
        yield (
            "Experts",
            f"{extent(top_k, whole)} of {extent(experts, whole)} for each token; sizes count the active "
            f"parameters, of {extent(total, format_count)} in all",
        )
    if len(dropped):
        yield "Dropped", f"{extent(dropped, share)} of routed tokens found their expert full"
    if len(caps) and (epochs := frame["tokens"][caps.index] / caps).max() > ONE_EPOCH:
        yield (
            "Repeats",
            f"up to {epochs.max():.3g} epochs of {extent(caps[epochs > ONE_EPOCH], format_count)} tokens",
        )
    if "trunk" in frame and (trunks := frame["trunk"].nunique()) < frame["run"].nunique():
        yield "Trunks", f"{trunks:,}; the branches of each are resampled together"


def valley_table(frame: pd.DataFrame, valleys: Sequence[Valley]) -> Table:
    """A row a valley, with any share that the study records for its best run."""
    header = ["FLOPs", "Sizes", "Loss", "Best size", "95% interval"]
    rows = [
        [format_flops(valley.flops or 0), str(len(valley.sizes)), f"{valley.loss:#.4g}"]
        + (
            [format_count(valley.params), span(valley.interval, format_count)]
            if valley.bracketed
            else ["unbracketed", next_sizes(valley)]
        )
        for valley in valleys
    ]
    for name, title in SHARES.items():
        if len(values := numbers_in(frame, name)):
            runs = frame.assign(share=values).dropna(subset="share")
            header.append(title)
            for row, valley in zip(rows, valleys, strict=True):
                row.append(_best_share(runs, valley))
    return header, rows


def repeated_table(fit: RepeatedFit) -> Table:
    names = {"rd_star": "R*_D, for tokens", "rn_star": "R*_N, for parameters"}

    def show(value: float) -> str:
        return f"{value:.5g}" if value < 0.99 * MOST_DECAY else "no limit"

    rows = [
        [name, show(getattr(fit.law, x)), span(fit.intervals.get(x), show), f"{getattr(RepeatedLaw, x):.3g}"]
        for x, name in names.items()
    ]
    return ["", "Value", "95% interval", "Muennighoff et al."], rows


def _best_share(runs: pd.DataFrame, valley: Valley) -> str:
    size = valley.sizes[valley.losses.index(min(valley.losses))]
    shares = runs["share"][
        (runs["params"] == size) & (runs["flops"] / (valley.flops or 1)).between(0.8, 1.25)
    ]
    return f"{shares.mean():.1%}" if len(shares) else ""
