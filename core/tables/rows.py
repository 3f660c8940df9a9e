"""Which rows are checkpoints of one run, and which are left out: bad cells, copies, failed runs."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..arrays import Floats, Ints, Mask
from ..errors import InputError, option
from ..laws.score_columns import is_score
from ..raw.headers import (
    ACCUMULATION,
    BATCH,
    DATE,
    DEVICES,
    PER_DEVICE,
    RUN_NAMES,
    SCORE,
    SEED,
    STEP,
    read_header,
    says,
    step_column,
    words,
)
from ..raw.table import FILE, RawTable, filled_forward, listed, numeric_columns, read_numbers, to_mask
from .reading import Reading, chains, count_groups, first_rows, group, last_rows, ranges, typical
from .table import NOUNS

ColumnKind: TypeAlias = Literal["tuned", "label", "number", "ignored"]

TUNED = (
    rf"(?:max|peak|base|min)?lr|learning ?rate|eta|{BATCH}|{ACCUMULATION}|wd|weight ?decay|warm ?up|"
    r"beta ?[12]|momentum|dropout|eps|epsilon|clip|init (?:std|scale)"
)
_MEASURED = "time|seconds|sec|ms|loss|norm|eval|val|per second"
# Losses on different data are not even in the same unit.
DATA = (
    r"^(?:\w+ )?(?:data|dataset|corpus|tokenizer|tokeniser|task|split|language|sheet|digits)"
    r"(?: name| type| mix| path| dir| file| version)?$|tokeni[sz]er"
)
RECIPES = (
    r"^(?:\w+ )?(?:experiment|exp|arch|architecture|family|variant|method|optimizer|optimiser|recipe|study|"
    r"series|model|(?:model|router) type|experts)(?: name| id)?$"
)
# Where, when and by whom a run was made.
_BOOKKEEPING = (
    r"host\w*|node\w*|gpu\w*|devices?|machine|cluster|date|time\w*|created|updated|started|notes?|comments?|"
    r"user|owner|author|path|dir|url|colou?r|commit|status|state|tags?|id|name|trunk"
)
_RESULTS = rf"{_MEASURED}|{SCORE}|\w*time|hours|minutes|duration|elapsed|mfu|throughput|mem|memory|score|cost"
# These name a run in a log of checkpoints, and an architecture in a table of final losses.
_MODEL_NAMES = "model|model (?:name|id)|config|experiment|exp"

_SUBJECT = "(?:(?:is|has|was|did|run|job|trial|train|training) )*"
_STATUS = f"^{_SUBJECT}(?:status|state|outcome)$"
_YES = ("true", "yes", "y", "1", "1.0")
_NO = ("false", "no", "n", "0", "0.0")
_FAILED = "diverged?|fail(?:ed)?|crash(?:ed)?|killed|aborted|cancell?ed|oom|incomplete|unfinished"
_SUCCEEDED = "done|finish(?:ed)?|completed?|ok|success(?:ful)?|succeeded"
_FINISHED = f"{_SUCCEEDED}|converged|passed|true|final"
_UNFINISHED = (
    r"fail\w*|crash\w*|kill\w*|diverg\w*|err|error\w*|oom|out of memory|nan|cancel\w*|abort\w*|preempt\w*|"
    r"time ?out|timed out|interrupt\w*|stopped|pruned|running|pending|queued|scheduled|planned|waiting|"
    r"in progress|incomplete|unfinished|skipped|not \w+|false"
)
_SUMMARIES = ("total", "totals", "grand total", "subtotal", "sum", "average", "avg", "mean", "median")


@dataclass(frozen=True)
class OtherColumns:
    """The columns that hold neither the loss nor a count, by what they say of a run."""

    tuned: list[str]  # numbers that are searched over: the learning rate, the batch size
    labels: list[str]  # names of what was trained, or on what
    numbers: list[str]  # any other number that may have been set rather than measured
    text: list[str]  # every column of words, bookkeeping included


@dataclass(frozen=True)
class RunIndex:
    column: str | None
    of_row: Ints  # each row's run
    names: pa.Array  # each row's run, by name
    last: Ints  # for each row, the row of its run that has the most tokens
    launched: Mask  # the rows in use before failed and diverged runs were left out


def sort_other_columns(reading: Reading, known: Mapping[str, ColumnKind]) -> OtherColumns:
    """Those that are not `known` are judged by their names and cells."""
    numeric = numeric_columns(reading.raw) | set(filter(is_score, reading.raw.names))
    names = [name for name in reading.other_columns() if not says(name, SEED) and not says(name, STEP)]
    kinds = {name: known.get(name) or _kind(reading.raw, name, name in numeric) for name in names}
    if any(kinds[name] == "tuned" and says(name, BATCH) and says(name, PER_DEVICE) for name in names):
        # More devices then make a larger batch.
        kinds |= {name: "tuned" for name in names if name in numeric and says(name, DEVICES)}
    return OtherColumns(
        tuned=[name for name in names if kinds[name] == "tuned"],
        labels=[name for name in names if kinds[name] == "label"],
        numbers=[name for name in names if kinds[name] == "number"],
        text=[name for name in names if name not in numeric],
    )


def _kind(raw: RawTable, name: str, is_numeric: bool) -> ColumnKind:
    if not is_numeric:
        return "label" if says(name, f"{DATA}|{RECIPES}") or not _is_bookkeeping(raw, name) else "ignored"
    if says(name, TUNED) and not says(name, _MEASURED):
        return "tuned"
    if is_score(name):
        return "ignored"
    if name == "digits" or says(name, RECIPES):
        return "label"
    if says(name, f"{_BOOKKEEPING}|{_RESULTS}") or read_header(name).role in ("loss", "flops"):
        return "ignored"
    return "number"


def _is_bookkeeping(raw: RawTable, name: str) -> bool:
    return says(name, f"{_BOOKKEEPING}|size|shape") or any(map(DATE.match, raw.text(name)[:3].to_pylist()))


def find_runs(reading: Reading, other: OtherColumns) -> RunIndex:
    """Group rows into runs, by the column that the user named or by one that looks like it."""
    raw, asked, tokens = reading.raw, reading.asked["run"], reading.progress
    if asked and asked.lower() == "none" and raw.find(asked) is None:
        column, runs = None, np.arange(len(raw))
    else:
        column = raw.require(asked, option("run")) if asked else _run_column(reading)
        runs = _named_runs(reading, column) if column else _unnamed_runs(reading)
    if count_groups(runs) < len(runs):
        runs = _split_reused(raw, runs, tokens, [*other.labels, *other.tuned, *other.numbers])
    return RunIndex(
        column, runs, _names(raw, column, runs, reading.used), last_rows(runs, tokens), reading.used
    )


def _fixed_within_a_run(reading: Reading) -> list[NDArray[Any]]:
    """The seed and the model."""
    raw, seed = reading.raw, seed_column(reading.raw)
    keys: list[NDArray[Any]] = [raw.codes(name) for name in raw.names if says(name, "seed") or name == seed]
    if "params" in reading.found:  # derived ones vary with rounding
        # The last row of a crashed run may hold little more than its name.
        sizes = reading.values["params"]
        keys.append(filled_forward(sizes, np.isfinite(sizes), fill_start=False))
    return keys + reading.law_values("model")


def _named_runs(reading: Reading, column: str) -> Ints:
    raw, each_alone = reading.raw, np.arange(len(reading.raw))
    named = group(np.where(raw.blank(column), -1 - each_alone, raw.codes(column)), reading.used)
    if reading.asked["run"]:
        return named
    # Names get reused, but a size or a seed belongs to one run.
    runs = group(named, *_fixed_within_a_run(reading))
    is_unique = says(column, r"run\w*") and count_groups(runs) == count_groups(named)
    if is_unique or column == FILE or step_column(raw.names) or count_groups(runs) == len(runs):
        return runs
    return each_alone if _at_budgets(reading.values["flops"][reading.used]) else runs


def _unnamed_runs(reading: Reading) -> Ints:
    """With no names, a model's rows are one run if they are logged at even steps, as no sweep is."""
    models = group(reading.used, *_fixed_within_a_run(reading))
    gaps_a_model = 3 if step_column(reading.raw.names) else 7
    is_log = evenly_spaced(models, reading.progress, gaps_a_model * count_groups(models))
    return models if is_log else np.arange(len(models))


def seed_column(raw: RawTable) -> str | None:
    seeds = [name for name in raw.names if says(name, SEED)]
    return min(seeds, key=len, default=None)


def _run_column(reading: Reading) -> str | None:
    raw = reading.raw
    patterns = (*RUN_NAMES, _MODEL_NAMES) if step_column(raw.names) else RUN_NAMES
    for pattern in patterns:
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
    return bool(step_column(reading.raw.names)) or evenly_spaced(
        files[rows], reading.progress[rows], 3 * len(low)
    )


def _at_budgets(flops: Floats) -> bool:
    """Whether rows gather at a few budgets: a sweep that names its runs after their models."""
    flops = flops[flops > 0]
    low, high = ranges(chains(np.zeros(len(flops), np.int64), flops, 1.05), flops)
    return bool(0 < len(low) <= len(flops) / 2.5 and np.all(high < 1.15 * low))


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

    def distinct(*keys: NDArray[Any]) -> Ints:
        """For each row, how many combinations of these keys its run has."""
        return np.bincount(runs[first_rows(group(runs, *keys))])[runs]

    for name in (*settings, None):
        points, rows = distinct(tokens), np.bincount(runs)[runs]
        # A resumed run logs a few points again. Where many repeat, the name covers several runs.
        reused = points <= 0.75 * rows
        if not reused.any():
            break
        if name is None:  # no setting tells them apart, so rows at one token count are a run each
            return group(runs, np.where(reused & (points == 1), np.arange(len(runs)), -1))
        codes = raw.codes(name)
        # A logged value, such as the learning rate, would cut each curve into single points.
        helps = (distinct(tokens, codes) > points) & (2 * rows >= distinct(codes) * (points + 1))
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


def drop_headers(reading: Reading) -> None:
    """Files joined end to end repeat their header, which does no harm while its order holds."""
    raw = reading.raw
    for found in reading.found.values():
        column, unreadable = found.column, found.numbers.unreadable
        if unreadable.any():
            again = raw.rows_where(column, column.__eq__)
            reading.drop(again, "the header again")
            moved = unreadable & ~again & raw.rows_where(column, raw.columns.__contains__)
            if moved.any():
                raise InputError(
                    f"Row {moved.argmax() + 1} is a second header, with its columns in another order. "
                    "Save the two tables as two files, and give both."
                )


def drop_summaries(reading: Reading) -> None:
    """A spreadsheet's last lines can be totals, which look like one more run."""
    raw = reading.raw
    for name in raw.names[:3]:
        if raw.columns[name].type == pa.string():
            start = max(0, len(raw) - 1000)
            label = pc.utf8_rtrim(pc.ascii_lower(raw.text(name)[start:]), ":")
            summary = np.pad(to_mask(pc.is_in(label, pa.array(_SUMMARIES))), (start, 0))
            if summary.sum() <= 3:
                reading.drop(summary, "a summary of other rows, not a run")


def drop_unfinished(reading: Reading, runs: RunIndex, text: list[str], chosen: Collection[str]) -> None:
    """Leave out runs whose last row says that they did not finish.

    `text` are the columns of words. By a column that is `chosen`, the user has said which runs to keep.
    """
    raw, worded = reading.raw, set(text)
    for name in reading.other_columns():
        if name in chosen:
            continue
        if says(name, f"^{_SUBJECT}(?:{_FAILED})$"):
            flagged = raw.rows_where(name, lambda cell: cell.lower() in _YES)
            reading.drop(flagged[runs.last], f"marked as {words(name).split()[-1]}")
        elif says(name, f"^{_SUBJECT}(?:{_SUCCEEDED})$"):
            flagged = raw.rows_where(name, lambda cell: cell.lower() in _NO)
            reading.drop(flagged[runs.last], f"not marked as {words(name).split()[-1]}")
        elif says(name, _STATUS) or (name in worded and _holds_statuses(raw, name)):
            _drop_by_status(reading, name, runs)


def _holds_statuses(raw: RawTable, name: str) -> bool:
    """Whether a column of any name says that some runs finished and the others did not."""
    if raw.codes(name).max(initial=0) > 8:
        return False
    labels = [label for label in raw.labels(name) if label]
    others = [label for label in labels if not says(label, f"^(?:{_SUCCEEDED})$")]
    return len(others) < len(labels) and all(says(label, f"^(?:{_UNFINISHED})$") for label in others)


def _drop_by_status(reading: Reading, name: str, runs: RunIndex) -> None:
    labels, final = reading.raw.labels(name), reading.raw.codes(name)[runs.last]
    bad = reading.raw.rows_where(name, lambda x: says(x, _UNFINISHED) and not says(x, f"^(?:{_FINISHED})"))
    reasons = [f"status is {label.lower()}" for label in labels]
    reading.drop(bad[runs.last], lambda row: reasons[final[row]])
    present = [labels[code] for code in np.flatnonzero(np.bincount(final[reading.used]))]
    unknown = [label for label in present if label and not says(label, _FINISHED)]
    if unknown:
        remedy = f"To leave them out, give {option('where', f'{name}!={unknown[0]}')}."
        taken = f"Runs whose {name!r} is {listed(unknown)} were taken as finished."
        reading.note("unknown-status", f"{taken} {remedy}")


def drop_diverged(reading: Reading, runs: RunIndex) -> None:
    """Leave out every checkpoint of a run whose curve ends in NaN: its earlier best is not its result."""
    raw, loss, tokens = reading.raw, reading.found["loss"], reading.progress
    finite = np.isfinite(loss.values)
    if finite.all():
        return

    def count(rows: Mask) -> Ints:
        """In each run."""
        return np.bincount(runs.of_row[rows], minlength=count_groups(runs.of_row))

    seen = finite & reading.used
    blank = loss.numbers.missing & reading.used
    # For each row, the tokens at its run's first and last finite loss.
    first, final = (x[runs.of_row] for x in ranges(runs.of_row, np.where(seen, tokens, np.nan)))
    # A log that evaluates every tenth step has blanks all along, and a few at its end mean nothing.
    usual_blanks = count(blank & (tokens > first) & (tokens < final)) / np.maximum(count(seen) - 1, 1)
    # Nor does a blank beside another loss that is still finite.
    ended = blank & (tokens > final) & np.isfinite(final)
    for name in raw.names:
        header = read_header(name)
        if header.role == "loss" and header.certainty == "named" and name != loss.column and ended.any():
            ended &= ~np.isfinite(read_numbers(raw, name, small=True).values)
    broken = reading.used & ~finite & ~blank & ~(tokens <= final)
    diverged = (count(ended) > usual_blanks) | (count(broken) > 0)
    reading.drop(
        diverged[runs.of_row] & finite,
        lambda row: f"its run diverged: no finite loss at row {runs.last[row] + 1}",
    )


def drop_bad_cells(reading: Reading, counts: Sequence[str]) -> None:
    """Those of the loss, and of these counts."""
    for role in ("loss", *counts):
        if role in reading.found:
            _drop_bad(reading, role)
    if len(reading.counts) < 2:
        return
    for role in counts:
        values = reading.values[role]
        reading.drop(~(np.isfinite(values) & (values > 0)), f"derived {NOUNS[role]} are out of range")


def _drop_bad(reading: Reading, role: str) -> None:
    quantity, values = reading.found[role], reading.values[role]

    def cell(row: int) -> str:
        given = quantity.column in reading.raw.columns
        return reading.raw.cell(quantity.column, row)[:40] if given else quantity.name

    what = role if quantity.name == role else f"{role} (from {quantity.name!r})"
    reading.drop(quantity.numbers.unreadable, lambda row: f"{what} is not a number: {cell(row)!r}")
    reading.drop(np.isnan(values), f"{what} is blank or NaN")
    reading.drop(np.isinf(values), f"{what} is infinite")
    # A loss of zero is a result, and the best of its trials. It goes later, with the thresholds.
    negative = values < 0 if role == "loss" else values <= 0
    reading.drop(negative, lambda row: f"{what} is not positive: {values[row]:g}")
    if role != "loss":
        reading.drop(
            lacks_unit(values, reading.used),
            lambda row: f"{what} is {cell(row)}, which lacks the unit of the other rows",
        )


def lacks_unit(counts: Floats, used: Mask) -> Mask:
    """The rows that say 350 among others that say 125M."""
    return np.logical_and(counts < 1000, typical(counts[used]) >= 1e7)


def drop_copies(reading: Reading) -> None:
    """A row pasted twice is one measurement; counted twice, it would narrow every interval."""
    raw, values = reading.raw, reading.values
    rows = np.flatnonzero(reading.used)
    if np.diff(np.sort(values["loss"][rows])).all():  # quicker than grouping
        return
    same = group(values["loss"][rows])
    keys = itertools.chain([reading.progress], map(raw.codes, raw.names))
    for key in keys:
        repeated = np.bincount(same)[same] > 1
        if not repeated.any():
            return
        rows, same = rows[repeated], same[repeated]
        same = group(same, key[rows])
    copies = np.zeros(len(raw), bool)
    copies[np.delete(rows, first_rows(same))] = True
    reading.drop(copies, "a copy of an earlier row")


def drop_outside(reading: Reading, low: float, high: float) -> None:
    loss = reading.values["loss"]
    reading.drop(loss < low, f"loss is below {option('min_loss', low)}")
    reading.drop(loss == 0, "loss is zero, and laws are fitted to its logarithm")
    reading.drop(loss > high, f"loss is above {option('max_loss', high)}")


def curves_within(points: pd.DataFrame, low: float, high: float) -> pd.DataFrame:
    # Once one curve is under the threshold, the best of the others is no longer the best.
    solved = points["flops"][(points["loss"] < low) | (points["loss"] == 0)].min()
    kept: pd.DataFrame = points[~(points["flops"] >= solved) & (points["loss"] <= high)]
    return kept.reset_index(drop=True)
