"""The runs that a table offers, and refusing a table whose columns are not what they seem."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from ..arrays import Floats, Ints
from ..errors import InputError, option
from ..findings import extent, format_amount, format_loss
from ..raw.headers import LENGTH, Count, says, step_column
from ..raw.table import listed, read_numbers
from .columns import Embeddings, how_to_name, recount
from .reading import Reading, group, ranges, times
from .rows import (
    OtherColumns,
    RunIndex,
    drop_bad_cells,
    drop_copies,
    drop_diverged,
    drop_headers,
    drop_summaries,
    drop_unfinished,
    find_runs,
)
from .table import COUNTS, NOUNS
from .trials import Trials
from .units import are_real_counts, check_flops

_WORSE = 1.03  # times the best loss of any smaller run


def usable_runs(
    reading: Reading,
    other: OtherColumns,
    chosen: Collection[str],
    count: Count | None,
    embeddings: Embeddings | None,
) -> RunIndex:
    """The finished runs, with their counts checked and then counted as `count` asks."""
    runs = finished_runs(reading, other, chosen, COUNTS)
    _check_lengths(reading)
    reading.real_counts = are_real_counts(reading)
    check_flops(reading)
    recount(reading, count, embeddings)
    return runs


def finished_runs(
    reading: Reading, other: OtherColumns, chosen: Collection[str], counts: Sequence[str]
) -> RunIndex:
    """Leave out the rows that are no measurement of a finished run, or that lack one of these `counts`.

    By the columns that are `chosen`, the user has said which runs to keep.
    """
    drop_headers(reading)
    drop_summaries(reading)
    runs = find_runs(reading, other)
    drop_unfinished(reading, runs, other.text, chosen)
    _check_filled(reading, counts)
    drop_diverged(reading, runs)
    drop_bad_cells(reading, counts)
    drop_copies(reading)
    return runs


def _check_filled(reading: Reading, counts: Sequence[str]) -> None:
    """Refuse a column that would leave out most of the runs, in place of listing them one by one."""
    loss = reading.values["loss"]
    rows = reading.used & np.isfinite(loss)
    if np.sum(loss[rows] < 0) > rows.sum() / 2:
        quantity, scale = reading.found["loss"], reading.values[_scale_role(reading)]
        if _rank_correlation(scale[rows], loss[rows]) > 0:
            remedy = f"If it is a log-likelihood, give {option('loss', times(quantity, '-1'))}."
        else:
            example = option("loss", f"{quantity.name}+10")
            remedy = f"If a constant was taken off it, add that back, as in {example}."
        raise InputError(f"Column {quantity.name!r} is negative, and a law needs a positive loss. {remedy}")
    for role in (role for role in counts if role in reading.found):
        quantity = reading.found[role]
        blank = np.sum(rows & quantity.numbers.missing & np.isnan(reading.values[role]))
        if blank > max(2, rows.sum() / 2):
            raise InputError(
                f"The {NOUNS[role]} were taken from column {quantity.column!r}, which is blank in {blank:,} "
                f"of the {rows.sum():,} rows that have a loss. Fill it in, name another with {option(role)}, "
                f"or keep the other rows with {option('where', f'{quantity.column}!=')}."
            )


def _check_lengths(reading: Reading) -> None:
    """A table of sizes alone has left out its tokens if one size was trained for several lengths."""
    if reading.counts == ["params"] and not (reading.asked["tokens"] or reading.asked["flops"]):
        sizes = group(reading.values["params"][reading.used])
        for name in (name for name in reading.other_columns() if says(name, LENGTH)):
            low, high = ranges(sizes, read_numbers(reading.raw, name, small=True).values[reading.used])
            if (high > 1.2 * low).any():
                raise InputError(f"{_gives(reading)}, but runs differ in {name!r}. {how_to_name(reading)}")


def check_loss_falls(trials: Trials) -> None:
    reading, finals = trials.reading, trials.kept_rows
    role = _scale_role(reading)
    scale, loss = reading.values[role][finals], reading.values["loss"][finals]
    if reading.law_columns("data") or len(np.unique(scale)) < 3:
        return
    if len(reading.counts) == 1 and not any(reading.asked[x] for x in COUNTS if x != role):
        _refuse_broken_top(reading, role, finals)
    if len(loss) >= 5 and scale.max() > 5 * scale.min() and _rank_correlation(scale, loss) > 0.7:
        name = reading.found["loss"].name
        raise InputError(
            f"Column {name!r} rises with {NOUNS[role]}, and a loss falls. Name another with "
            f"{option('loss')}, or turn a score into an error, as in {option('loss', f'1 - {name}')}."
        )


def _refuse_broken_top(reading: Reading, role: str, rows: Ints) -> None:
    """Where the loss falls up to some size, and the runs beyond it, too many for strays, are all worse."""
    rows = rows[reading.values[role][rows].argsort(kind="stable")]
    count, loss = reading.values[role][rows], reading.values["loss"][rows]
    is_worse = loss > _WORSE * np.minimum.accumulate(loss)
    first = int(is_worse.argmax())
    is_top = first > 1 and is_worse[first:].all() and count[first] > count[first - 1]
    if not (is_top and is_worse.sum() > max(1, len(loss) / 4) and loss[first - 1] < loss[0]):
        return
    largest_good = format_amount(count[first - 1], role)
    raise InputError(
        f"The largest runs are worse than smaller ones: the loss falls to {format_loss(loss.min())} by "
        f"{largest_good} {NOUNS[role]}, and is {extent(loss[first:], format_loss)} beyond (rows "
        f"{listed((rows[first:] + 1).tolist())}). They may have diverged or overfitted, or been trained for "
        "less. Give each run's tokens if those differ, or else delete those rows."
    )


def check_one_count(trials: Trials) -> None:
    """A loss against one count is a law only if nothing else is moving it."""
    reading, rows = trials.reading, trials.reading.used
    if len(reading.counts) > 1:
        return
    role = reading.counts[0]
    count, loss = reading.values[role][rows], reading.values["loss"][rows]
    order = np.lexsort((loss, count))
    models = group(np.zeros(len(loss)), *(values[rows][order] for values in reading.law_values("model")))
    best_so_far = pd.Series(loss[order]).groupby(models).cummin()
    scattered = np.sum(loss[order] > _WORSE * best_so_far) > len(loss) / 4
    step = step_column(reading.raw.names)
    has_checkpoints = rows.sum() > len(trials.kept_rows)
    if step and role == "flops" and has_checkpoints:  # of models whose steps differ in cost
        costs = count / np.maximum(read_numbers(reading.raw, step).values[rows], 1)
        scattered |= np.ptp(np.log(np.quantile(costs, [0.1, 0.9]))) > np.log(1.5)
    if scattered and not any(reading.asked[other] for other in COUNTS if other != role):
        raise InputError(f"{_gives(reading)}, and the loss depends on more than that. {how_to_name(reading)}")
    alone = "so the loss is fitted against that alone. A best size needs two of parameters, tokens and FLOPs."
    how = f" {how_to_name(reading)}" if step else ""
    reading.note("one-count", f"{_gives(reading)}, {alone}{how}")


def _scale_role(reading: Reading) -> str:
    return reading.counts[0] if len(reading.counts) == 1 else "flops"


def _rank_correlation(x: Floats, y: Floats) -> float:
    ranks = [np.searchsorted(np.sort(values), values) for values in (x, y)]
    return float(np.asarray(np.corrcoef(ranks))[0, 1]) if np.ptp(ranks, axis=1).all() else 0.0


def _gives(reading: Reading) -> str:
    (role,) = reading.counts
    return f"The table gives only {NOUNS[role]} ({reading.found[role].name!r})"
