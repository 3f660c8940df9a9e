"""Which rows are checkpoints of one run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...arrays import Floats, Ints, Mask
from ...errors import option
from ...raw.headers import RUN_NAMES, SEED, STEP, says, words
from ...raw.table import FILE, RawTable
from ..groups import chains, count_groups, first_rows, group, last_rows, ranges
from ..reading import Reading
from .settings import Settings

# These name a run in a log of checkpoints, and an architecture in a table of final losses.
_MODEL_NAMES = "model|model (?:name|id)|config|experiment|exp"


@dataclass(frozen=True)
class Runs:
    column: str | None
    of_row: Ints  # each row's run
    names: pa.Array  # each row's run, by name
    last: Ints  # for each row, the row of its run that has the most tokens


def seed_column(raw: RawTable) -> str | None:
    seeds = [name for name in raw.names if says(name, SEED)]
    return min(seeds, key=len, default=None)


def find_runs(reading: Reading, settings: Settings) -> Runs:
    """Group rows into runs, by the column that the user named or by one that looks like it."""
    raw, values, used, asked = reading.raw, reading.values, reading.used, reading.asked["run"]
    tokens, everything, seed = reading.progress, np.arange(len(raw)), seed_column(raw)
    keys = [used, *(raw.codes(name) for name in raw.names if says(name, "seed") or name == seed)]
    if "params" in reading.found:  # derived ones vary with rounding
        keys.append(_carried(values["params"]))
    if "experts" in values:
        keys.append(values["experts"])
    unwanted = asked is not None and asked.lower() == "none" and raw.find(asked) is None
    column = None if unwanted else raw.require(asked, option("run")) if asked else _run_column(reading)
    if column is None:
        runs = everything if unwanted else _unnamed_curves(raw, group(*keys), tokens)
    else:
        named = group(np.where(raw.blank(column), -1 - everything, raw.codes(column)), used)
        # Names get reused, but a size or a seed belongs to one run.
        runs = named if asked else group(named, *keys)
        unique = says(column, r"run\w*") and count_groups(runs) == count_groups(named)
        trusted = asked or unique or column == FILE or _has_steps(raw)
        if not trusted and count_groups(runs) < len(runs) and _at_budgets(values["flops"][used]):
            runs = everything
    if count_groups(runs) < len(runs):
        runs = _split_reused(raw, runs, tokens, [*settings.labels, *settings.tuned, *settings.numbers])
    return Runs(column, runs, _names(raw, column, runs, used), last_rows(runs, tokens))


def _carried(size: Floats) -> Floats:
    """Sizes with each blank filled from above: the last row of a crashed run may hold little else."""
    known = np.where(np.isfinite(size), np.arange(len(size)), 0)
    return size[np.maximum.accumulate(known)]


def _has_steps(raw: RawTable) -> bool:
    return any(says(name, STEP) for name in raw.names)


def _run_column(reading: Reading) -> str | None:
    raw = reading.raw
    for pattern in (*RUN_NAMES, *([_MODEL_NAMES] if _has_steps(raw) else [])):
        for name in reading.other_columns():
            if re.fullmatch(pattern, words(name)) and not raw.blank(name).all():
                return name
    return FILE if FILE in raw.columns and _file_per_run(reading) else None


def _file_per_run(reading: Reading) -> bool:
    """Whether each file is the log of one model."""
    files, rows = reading.raw.codes(FILE), reading.used
    low, high = ranges(files, np.where(rows, reading.values["params"], np.nan))
    if np.mean(high > 1.05 * low) > 0.2:  # a size derived from rounded FLOPs wavers
        return False
    return _has_steps(reading.raw) or evenly_spaced(files[rows], reading.progress[rows], 3 * len(low))


def _at_budgets(flops: Floats) -> bool:
    """Whether rows gather at a few budgets: a sweep that names its runs after their models."""
    flops = flops[flops > 0]
    low, high = ranges(chains(np.zeros(len(flops), np.int64), flops, 1.05), flops)
    return bool(0 < len(low) <= len(flops) / 2.5 and np.all(high < 1.15 * low))


def _unnamed_curves(raw: RawTable, models: Ints, tokens: Floats) -> Ints:
    """With no names, a model's rows are one run if they are logged at even steps, as no sweep is."""
    least = (3 if _has_steps(raw) else 7) * count_groups(models)
    return models if evenly_spaced(models, tokens, least) else np.arange(len(raw))


def evenly_spaced(runs: Ints, tokens: Floats, least: int) -> bool:
    """Whether the runs' rows have `least` gaps between them or more, and most are like the one before."""
    if len(runs) <= least:
        return False
    order = np.lexsort((tokens, runs))
    with np.errstate(invalid="ignore"):
        gaps = np.diff(tokens[order])[np.diff(runs[order]) == 0]
    gaps = gaps[gaps > 0]
    return bool(len(gaps) >= max(least, 2) and np.isclose(gaps[1:], gaps[:-1], rtol=0.01).mean() > 0.6)


def _split_reused(raw: RawTable, runs: Ints, tokens: Floats, settings: Sequence[str]) -> Ints:
    """Tell apart runs of one name, which show by passing the same token counts more than once."""
    # The usual log, each run's rows together and in order, has no repeats.
    steps = np.diff(runs)
    if np.all((steps > 0) | ((steps == 0) & (tokens[1:] > tokens[:-1]))):
        return runs

    def distinct(*keys: Ints) -> Ints:
        return np.bincount(runs[first_rows(group(runs, tokens, *keys))])[runs]

    for name in (*settings, None):
        points = distinct()
        # A resumed run logs a few points again. Where many repeat, the name covers several runs.
        reused = points <= 0.75 * np.bincount(runs)[runs]
        if not reused.any():
            break
        if name is None:
            return group(runs, np.where(reused & (points == 1), np.arange(len(runs)), -1))
        codes = raw.codes(name)
        # A logged value, such as the learning rate, would cut each curve into single points.
        pieces = np.bincount(runs[first_rows(group(runs, codes))])[runs]
        helps = (distinct(codes) > points) & (2 * np.bincount(runs)[runs] >= pieces * (points + 1))
        runs = group(runs, np.where(reused & helps, codes, -1))
    return runs


def _names(raw: RawTable, column: str | None, runs: Ints, used: Mask) -> pa.Array:
    """Each row's run name; a run with none, or with one that another has, is known by its first row."""
    starts = first_rows(runs)
    by_row = pc.binary_join_element_wise("row", pa.array(starts + 1).cast(pa.string()), " ")
    if column is None:
        return by_row.take(runs)
    names, codes = raw.text(column).take(starts), raw.codes(column)[starts]
    shared = np.bincount(codes[used[starts]], minlength=len(runs))[codes] > 1
    distinct = pc.if_else(shared, pc.binary_join_element_wise(names, " (", by_row, ")", ""), names)
    return pc.if_else(pc.equal(names, ""), by_row, distinct).take(runs)
