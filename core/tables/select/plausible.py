"""Whether the runs, taken as a whole, can be what their columns were taken for."""

import math

import numpy as np
import pandas as pd

from ...arrays import Floats, Ints
from ...errors import InputError, option
from ...quantities import format_flops
from ...raw.headers import LENGTH, STEP, says
from ...raw.numbers import read_numbers
from ...study_format import is_study
from ..groups import group, ranges
from ..identify.columns import how_to_name
from ..identify.quantities import times
from ..reading import Reading, typical
from ..table import COUNTS, NOUNS

# Compute-optimal runs have about 20. A missing unit is a factor of 1,000 or more.
TOKENS_PER_PARAMETER = (0.1, 10_000.0)
_SEQUENCE_LENGTH = r"(?:seq|sequence|context|ctx|block) ?(?:len|length|size)"
# The power of each given count in D/N.
_POWERS = {
    ("params", "tokens"): {"params": -1, "tokens": 1},
    ("params", "flops"): {"params": -2, "flops": 1},
    ("tokens", "flops"): {"tokens": 2, "flops": -1},
}


def check_filled(reading: Reading) -> None:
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
    for role in reading.counts:
        quantity = reading.found[role]
        blank = np.sum(rows & quantity.numbers.missing & np.isnan(reading.values[role]))
        if blank > max(2, rows.sum() / 2):
            raise InputError(
                f"The {NOUNS[role]} were taken from column {quantity.column!r}, which is blank in {blank:,} "
                f"of the {rows.sum():,} rows that have a loss. Fill it in, name another with {option(role)}, "
                f"or keep the other rows with {option('where', f'{quantity.column}!=')}."
            )


def check_runs(reading: Reading, finals: Ints, counts: bool) -> None:
    """`finals` are the last rows of the runs, and `counts` is whether sizes passed for real counts."""
    if counts:
        _check_tokens_per_parameter(reading, finals)
    _check_loss_falls(reading, finals)
    if len(reading.counts) == 1:
        _check_one_count(reading, checkpoints=reading.used.sum() > len(finals))


def _check_tokens_per_parameter(reading: Reading, finals: Ints) -> None:
    """Three counts are checked against each other, and a formula states its own units."""
    given, found = tuple(reading.counts), reading.found
    if (
        len(given) != 2
        or not len(finals)
        or any(found[role].name not in reading.raw.columns for role in given)
    ):
        return
    ratio = typical(reading.values["tokens"][finals] / reading.values["params"][finals])
    if TOKENS_PER_PARAMETER[0] <= ratio <= TOKENS_PER_PARAMETER[1] or not 0 < ratio < math.inf:
        return
    # A unit that is left out makes a column too small, never too large.
    role, power = next((role, x) for role, x in _POWERS[given[0], given[1]].items() if (x > 0) == (ratio < 1))
    name, scale = found[role].name, found[role].header.scale
    factor = format_flops(scale * 1000.0 ** max(1, round(math.log(20 / ratio, 1000) / power)))
    length = (column for column in reading.other_columns() if says(column, _SEQUENCE_LENGTH))
    factor = next(length, factor) if role == "tokens" and ratio > 1e-4 and scale == 1 else factor
    raise InputError(
        f"By {found[given[0]].name!r} and {found[given[1]].name!r}, the typical run has "
        f"{format_flops(ratio)} tokens per parameter, where about 20 is usual. Perhaps {name!r} is not in "
        f"plain {NOUNS[role]}: try {option(role, f'{name}*{factor}')}. If it is right, say so with "
        f"{option(role, f'{name}*{scale:g}')}."
    )


def _check_loss_falls(reading: Reading, finals: Ints) -> None:
    """Repeated data can make a loss rise, and a study's own losses are what they are."""
    role = _scale_role(reading)
    scale, loss = reading.values[role][finals], reading.values["loss"][finals]
    if is_study(reading.raw.names) or "unique_tokens" in reading.values or len(np.unique(scale)) < 3:
        return
    if len(loss) >= 5 and scale.max() > 5 * scale.min() and _rank_correlation(scale, loss) > 0.7:
        name = reading.found["loss"].name
        raise InputError(
            f"Column {name!r} rises with {NOUNS[role]}, and a loss falls. Name another with "
            f"{option('loss')}, or turn a score into an error, as in {option('loss', f'1 - {name}')}."
        )


def _scale_role(reading: Reading) -> str:
    return "flops" if len(reading.counts) > 1 else reading.counts[0]


def _rank_correlation(x: Floats, y: Floats) -> float:
    ranks = [np.searchsorted(np.sort(values), values) for values in (x, y)]
    return float(np.asarray(np.corrcoef(ranks))[0, 1]) if np.ptp(ranks, axis=1).all() else 0.0


def check_lengths(reading: Reading) -> None:
    """A table of sizes alone has left out its tokens if one size was trained for several lengths."""
    if reading.counts == ["params"] and not (reading.asked["tokens"] or reading.asked["flops"]):
        sizes = group(reading.values["params"][reading.used])
        for name in (name for name in reading.other_columns() if says(name, LENGTH)):
            low, high = ranges(sizes, read_numbers(reading.raw, name, small=True).values[reading.used])
            if (high > 1.2 * low).any():
                raise InputError(f"{_gives(reading)}, but runs differ in {name!r}. {how_to_name(reading)}")


def _check_one_count(reading: Reading, *, checkpoints: bool) -> None:
    """A loss against one count is a law only if nothing else is moving it."""
    (role,), rows = reading.counts, reading.used
    count, loss = reading.values[role][rows], reading.values["loss"][rows]
    order = np.lexsort((loss, count))
    experts = reading.values["experts"][rows][order] if "experts" in reading.values else np.ones(len(loss))
    scattered = np.sum(loss[order] > 1.03 * pd.Series(loss[order]).groupby(experts).cummin()) > len(loss) / 4
    step = next((name for name in reading.raw.names if says(name, STEP)), None)
    if step and role == "flops" and checkpoints:  # of models whose steps differ in cost
        costs = count / np.maximum(read_numbers(reading.raw, step).values[rows], 1)
        scattered |= np.ptp(np.log(np.quantile(costs, [0.1, 0.9]))) > np.log(1.5)
    if scattered and not any(reading.asked[other] for other in COUNTS if other != role):
        raise InputError(f"{_gives(reading)}, and the loss depends on more than that. {how_to_name(reading)}")
    alone = "so the loss is fitted against that alone. A best size needs two of parameters, tokens and FLOPs."
    how = f" {how_to_name(reading)}" if step else ""
    reading.note("one-count", f"{_gives(reading)}, {alone}{how}")


def _gives(reading: Reading) -> str:
    (role,) = reading.counts
    return f"The table gives only {NOUNS[role]} ({reading.found[role].name!r})"
