"""Leaving rows out, each with its reason: bad cells, copies, failed and diverged runs."""

import itertools
from collections.abc import Collection

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError, option
from ...raw.headers import read_header, says, words
from ...raw.numbers import read_numbers
from ...raw.table import RawTable, listed, to_mask
from ..groups import count_groups, first_rows, group, ranges
from ..reading import Reading, typical
from ..table import COUNTS, NOUNS
from .runs import Runs

_SUBJECT = "(?:(?:is|has|was|did|run|job|trial|train|training) )*"
_STATUS = f"^{_SUBJECT}(?:status|state|outcome)$"
_YES, _NO = ("true", "yes", "y", "1", "1.0"), ("false", "no", "n", "0", "0.0")
_FAILED = "diverged?|fail(?:ed)?|crash(?:ed)?|killed|aborted|cancell?ed|oom|incomplete|unfinished"
_SUCCEEDED = "done|finish(?:ed)?|completed?|ok|success(?:ful)?|succeeded"
_FINISHED = f"{_SUCCEEDED}|converged|passed|true|final"
_UNFINISHED = (
    r"fail\w*|crash\w*|kill\w*|diverg\w*|err|error\w*|oom|out of memory|nan|cancel\w*|abort\w*|preempt\w*|"
    r"time ?out|timed out|interrupt\w*|stopped|pruned|running|pending|queued|scheduled|planned|waiting|"
    r"in progress|incomplete|unfinished|skipped|not \w+|false"
)
_SUMMARIES = ("total", "totals", "grand total", "subtotal", "sum", "average", "avg", "mean", "median")


def drop_headers(reading: Reading) -> None:
    """Files joined end to end repeat their header, which does no harm while its order holds."""
    raw = reading.raw
    for column, unreadable in ((found.column, found.numbers.unreadable) for found in reading.found.values()):
        if unreadable.any():
            again = raw.rows_where(column, column.__eq__)
            reading.drop(again, "the header again")
            if (moved := unreadable & ~again & raw.rows_where(column, raw.columns.__contains__)).any():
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


def drop_unfinished(reading: Reading, runs: Runs, text: list[str], chosen: Collection[str]) -> None:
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


def _drop_by_status(reading: Reading, name: str, runs: Runs) -> None:
    labels, final = reading.raw.labels(name), reading.raw.codes(name)[runs.last]
    bad = reading.raw.rows_where(name, lambda x: says(x, _UNFINISHED) and not says(x, f"^(?:{_FINISHED})"))
    reasons = [f"status is {label.lower()}" for label in labels]
    reading.drop(bad[runs.last], lambda row: reasons[final[row]])
    present = [labels[code] for code in np.flatnonzero(np.bincount(final[reading.used]))]
    if unknown := [label for label in present if label and not says(label, _FINISHED)]:
        remedy = f"To leave them out, give {option('where', f'{name}!={unknown[0]}')}."
        taken = f"Runs whose {name!r} is {listed(unknown)} were taken as finished."
        reading.note("unknown-status", f"{taken} {remedy}")


def drop_diverged(reading: Reading, grouping: Runs) -> None:
    """Leave out every checkpoint of a run whose curve ends in NaN: its earlier best is not its result."""
    raw, loss, tokens, runs = reading.raw, reading.found["loss"], reading.progress, grouping.of_row
    finite = np.isfinite(loss.values)
    if finite.all():
        return
    # A log that evaluates every tenth step has blanks all along, and a few at its end mean nothing.
    size = count_groups(runs)
    seen = finite & reading.used
    first, final = ranges(runs, np.where(seen, tokens, np.nan))
    blank = loss.numbers.missing & reading.used
    between = np.bincount(runs[blank & (tokens > first[runs]) & (tokens < final[runs])], minlength=size)
    # Nor does a blank beside another loss that is still finite.
    ended = blank & (tokens > final[runs]) & np.isfinite(final[runs])
    for name in raw.names:
        header = read_header(name)
        if header.role == "loss" and header.certainty == "named" and name != loss.column and ended.any():
            ended &= ~np.isfinite(read_numbers(raw, name, small=True).values)
    after = np.bincount(runs[ended], minlength=size)
    intervals = np.maximum(np.bincount(runs[seen], minlength=size) - 1, 1)
    broken = np.bincount(runs[reading.used & ~finite & ~blank & ~(tokens <= final[runs])], minlength=size)
    diverged = (after > between / intervals) | (broken > 0)
    reason = "its run diverged: no finite loss at row {}".format
    reading.drop(diverged[runs] & finite, lambda row: reason(grouping.last[row] + 1))


def drop_bad_cells(reading: Reading) -> None:
    for role in ("loss", *COUNTS):
        if role in reading.found:
            _drop_bad(reading, role)
    for role in COUNTS if len(reading.counts) > 1 else ():
        values = reading.values[role]
        reading.drop(~(np.isfinite(values) & (values > 0)), f"derived {NOUNS[role]} are out of range")


def _drop_bad(reading: Reading, role: str) -> None:
    quantity, values, drop = reading.found[role], reading.values[role], reading.drop

    def cell(row: int) -> str:
        given = quantity.column in reading.raw.columns
        return reading.raw.cell(quantity.column, row)[:40] if given else quantity.name

    what = role if quantity.name == role else f"{role} (from {quantity.name!r})"
    drop(quantity.numbers.unreadable, lambda row: f"{what} is not a number: {cell(row)!r}")
    drop(np.isnan(values), f"{what} is blank or NaN")
    drop(np.isinf(values), f"{what} is infinite")
    # A loss of zero is a result, and the best of its trials. It goes later, with the thresholds.
    negative = values < 0 if role == "loss" else values <= 0
    drop(negative, lambda row: f"{what} is not positive: {values[row]:g}")
    if role != "loss" and typical(values[reading.used]) >= 1e7:
        drop(values < 1000, lambda row: f"{what} is {cell(row)}, which lacks the unit of the other rows")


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
