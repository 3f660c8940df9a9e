"""Repeated data in a table that has no `unique_tokens`: a column of epochs, or of the corpus's size."""

import re

import numpy as np
import pandas as pd

from ..arrays import Floats
from ..errors import InputError, option
from ..findings import format_flops
from ..laws.repeated import ONE_EPOCH
from ..models import FEW_EPOCHS
from ..raw.headers import CORPUS, says, words
from ..raw.table import read_numbers
from .reading import Quantity, Reading, alike, count_groups, ranges, read_column, typical
from .rows import RunIndex

_EPOCHS = re.compile(
    r"(?:(?:config|args|train|training|trainer|data|dataset|total|num|number|no|of|n|max|effective|final) ?)*"
    r"(?:epochs?|passes|repeats|repetitions)"
    r"(?: (?:seen|trained|done|completed|count|over|through|of|the|data|dataset|corpus))*"
)
_PLANNED = "max|num|n|total"
_REPEATS = "repeats|repetitions"  # of the data, or else of the run with another seed
_SAME_CORPUS = 1.05  # sizes within this factor are one, since epochs are rounded


def refuse_corpus_as_tokens(reading: Reading) -> None:
    """With epochs beside it, the size of the data is not the tokens trained on."""
    found = reading.found
    if reading.asked["tokens"] or {"params", "flops"} <= found.keys():
        return
    size = found.get("tokens") or found.get("unique_tokens")
    is_corpus = size and ("tokens" not in found or says(size.name, CORPUS))
    column = _epochs_column(reading) if is_corpus else None
    if size and column and (_passes(reading, column)[reading.used] > ONE_EPOCH).any():
        unit = "" if size.header.scale == 1 else f"*{format_flops(size.header.scale)}"
        raise InputError(
            f"By {column!r}, runs read their data more than once, and {size.name!r} looks like the size of "
            f"that data. If so, give {option('tokens', f'{size.name}{unit}*{column}')}. If it counts every "
            f"pass, give {option('tokens', size.name)}."
        )


def allow_for_repeats(reading: Reading, runs: RunIndex) -> None:
    """Derive `unique_tokens`, where taking every token as fresh would bend the law."""
    if "unique_tokens" in reading.values or len(reading.counts) < 2 or not reading.used.any():
        return
    derived = unique_tokens(reading, runs)
    if not derived:
        return
    column, unique = derived
    if not (reading.values["tokens"] > ONE_EPOCH * unique)[reading.used].any():
        return
    epochs = _final_tokens(reading, runs)[reading.used] / unique[reading.used]
    most = epochs.max()
    if most < _SAME_CORPUS * epochs.min():  # which only multiplies the law's B
        message = f"By {column!r}, every run reads its data {most:.3g} times, so answers are for as many."
        reading.note("epochs", message)
    elif most <= FEW_EPOCHS:
        message = f"By {column!r}, runs read their data up to {most:.3g} times, which is taken as fresh data."
        reading.note("epochs", message)
    else:
        reading.values["unique_tokens"] = unique
        message = (
            f"By {column!r}, runs read their data up to {most:.3g} times, and their unique tokens come from "
            "that. If it means something else, rename it."
        )
        reading.note("derived", message)


@np.errstate(all="ignore")
def unique_tokens(reading: Reading, runs: RunIndex) -> tuple[str, Floats] | None:
    """The column that shows them, and each row's. A run that repeats nothing has its own tokens."""
    tokens, column = reading.values["tokens"], _epochs_column(reading)
    if column:
        passes = _passes(reading, column)
        if not (passes > 1).any():
            return column, tokens
        # The greatest ratio is right for a run's planned epochs, and for a count that grows as it trains.
        ratios = np.where(reading.used & (passes > 1), tokens / passes, np.nan)
        sizes = ranges(runs.of_row, ratios)[1][runs.of_row]
    elif corpus := _corpus_column(reading, runs):
        column, sizes = corpus.name, corpus.values
    else:
        return None
    final = _final_tokens(reading, runs)
    repeats = reading.used & (sizes > 0) & (sizes < final)
    corpora = alike(np.zeros(repeats.sum(), np.int64), sizes[repeats], _SAME_CORPUS)
    if says(column, _REPEATS) and count_groups(corpora) > len(np.unique(runs.of_row[repeats])) / 2:
        return None  # runs would share their corpora, so it counts seeds
    unique = final.copy()
    unique[repeats] = pd.Series(sizes[repeats]).groupby(corpora).transform("median").round().clip(1)
    return column, unique


def _final_tokens(reading: Reading, runs: RunIndex) -> Floats:
    """For each row, those of its run's last row in use."""
    return ranges(runs.of_row, np.where(reading.used, reading.values["tokens"], np.nan))[1][runs.of_row]


def _epochs_column(reading: Reading) -> str | None:
    """The epochs that were run, before those that were planned: a limit on the steps overrides them."""
    names = [name for name in reading.other_columns() if _EPOCHS.fullmatch(words(name))]
    if len(names) > 1:
        names = [name for name in names if not reading.raw.blank(name).all()]
    return min(names, key=lambda name: (says(name, _REPEATS), says(name, _PLANNED)), default=None)


def _passes(reading: Reading, column: str) -> Floats:
    """A column that is 0 once training has begun counts from there, as Lightning's `epoch` does."""
    numbers = read_numbers(reading.raw, column, small=True)
    values, unreadable = numbers.values, numbers.unreadable & reading.used
    if 2 * unreadable.sum() > reading.used.sum():
        cell = reading.raw.cell(column, int(unreadable.argmax()))[:40]
        if re.match(r"\d", cell):
            raise InputError(
                f"Column {column!r} has {cell!r}. Write its epochs as plain numbers, or rename it."
            )
    begun = values[reading.values["tokens"] > 0] if "tokens" in reading.values else values
    from_zero = (begun == 0).any() and (says(column, _REPEATS) or not np.any(begun > np.floor(begun)))
    return values + 1 if from_zero else values


def _corpus_column(reading: Reading, runs: RunIndex) -> Quantity | None:
    """A bare size may count documents. It is taken for tokens if some run then repeats little."""
    for name in reading.raw.names:
        if says(name, CORPUS):
            size = read_column(reading, "unique_tokens", name)
            repeats_little = (_final_tokens(reading, runs) <= FEW_EPOCHS * size.values)[reading.used].any()
            if typical(size.values) >= 1000 and (repeats_little or says(name, r"\w?tok(?:en)?s?")):
                return size
    return None
