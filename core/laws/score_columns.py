"""A table's benchmark scores: which columns hold them, which evaluations failed, and which have risen."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..arrays import Floats, Mask
from ..runs import final_rows

if TYPE_CHECKING:
    import pandas as pd

_SCORE = re.compile(
    r"(?:table_)?(?P<task>.*?)[\W_]*(?<![a-z])(?:acc|accuracy|acc[\W_]?norm|score|exact[\W_]?match|em|f1)"
    r"(?:[\W_]+none)?(?:[\W_]+(?:pct|percent))?[\W_]*",
    re.I,
)
_ACCUMULATION = re.compile(r"(?:.*[\W_])?grad(?:ient)?s?", re.I)  # before "acc"
_PERCENT = re.compile(r"%|(?<![a-z])(?:pct|percent)(?![a-z])", re.I)
_MOST_SLIPS = 2
_LONGEST_NAME = 200  # characters
_FEWEST_RUNS = 6
_FEW_VALUES = 8  # of whole numbers, which then were set and not measured
LEAST_RISE, LEAST_SIGMAS = 0.02, 3  # for a score to be above chance
_GUESSES = (1 / 2, 1 / 3, 1 / 4, 1 / 5, 1 / 10)  # chance, among so many choices
_UNDER_CHANCE = 0.05  # how far a model that favours one answer can fall below it
_LEAST_FAULT, _FAULT_SIGMAS = 0.1, 5  # for an evaluation to have failed


class ScoreColumn(NamedTuple):
    name: str
    task: str  # the name without its measure: piqa, for piqa_acc
    shares: Floats  # from 0 to 1, and NaN where a row has none
    failed: Mask  # the rows whose score was left out


def is_score(name: str) -> bool:
    """By a column's name."""
    return _task_of(name) is not None


def _task_of(name: str) -> str | None:
    found = _SCORE.fullmatch(name) if len(name) < _LONGEST_NAME else None
    return found["task"] if found and not _ACCUMULATION.fullmatch(found["task"]) else None


def score_columns(frame: "pd.DataFrame") -> Iterator[ScoreColumn]:
    for name in map(str, frame.columns):
        task = _task_of(name)
        if task is None or frame[name].dtype.kind not in "fi":
            continue
        values = frame[name].to_numpy(dtype=np.float64)
        stand_in = values == -1  # which harnesses write for a task that they could not run
        known = values[np.isfinite(values) & ~stand_in]
        if known.size < _FEWEST_RUNS or known.min() < 0 or known.max() > 100 or _is_setting(known):
            continue
        # A cell or two above 1, among shares, were typed as percentages.
        is_percent = bool(_PERCENT.search(name)) or np.sum(known > 1) > _MOST_SLIPS
        shares = np.where(stand_in, np.nan, values) / np.where(is_percent | (values > 1), 100, 1)
        failed = stand_in | _failed(frame["loss"].to_numpy(), shares)
        yield ScoreColumn(name.removeprefix("table_"), task, np.where(failed, np.nan, shares), failed)


def _is_setting(values: Floats) -> bool:
    """Whether they are powers of two, or a few whole numbers over and over that are far apart."""
    distinct = np.unique(values)
    if np.any(distinct % 1) or distinct[0] < 1:
        return False
    are_few = distinct.size <= min(_FEW_VALUES, values.size / 2) and distinct[-1] >= 3 * distinct[0]
    return bool(are_few or not np.any(np.log2(distinct) % 1))


def _noise(scores: Floats) -> float:
    """The standard deviation about a smooth curve, of scores in the order of their losses."""
    return 1.4826 * float(np.median(abs(np.diff(scores, 2)))) / np.sqrt(6) if scores.size > 2 else 0.0


def _failed(loss: Floats, scores: Floats) -> Mask:
    """The scores far under those of worse runs, or far over those of better ones."""
    order = np.flatnonzero(np.isfinite(scores))
    order = order[np.argsort(-loss[order], kind="stable")]
    failed = np.zeros(scores.size, bool)
    measured = scores[order][scores[order] > 0]
    if measured.size < _FEWEST_RUNS:
        return failed
    margin = max(_LEAST_FAULT, _FAULT_SIGMAS * _noise(measured))
    # The worst runs have none to be held against. A zero is no score where no other comes near it.
    failed[order] = _falls(scores[order], margin) | ((scores[order] == 0) & (measured.min() > _LEAST_FAULT))
    order = order[~failed[order]][::-1]
    failed[order] = _falls(-scores[order], margin)
    return failed


def _falls(values: Floats, margin: float) -> Mask:
    """Those over `margin` below a level that came before them: the median of three in a row."""
    falls = np.zeros(values.size, bool)
    if values.size > 3:
        levels = np.maximum.accumulate(np.median(sliding_window_view(values[:-1], 3), axis=1))
        falls[3:] = values[3:] < levels - margin
    return falls


def has_risen(rows: "pd.DataFrame", scores: Floats) -> bool:
    """Whether the best finished runs score above chance by two points, and by three times the noise.

    A model that has barely trained favours one answer, and scores below chance. So the climb out of that is
    no rise: chance is what the worst finished runs score, or a guess's share if that is just above it.
    Runs with fewer tokens than parameters count as early checkpoints, which a table need not label.
    """
    order = np.argsort(-rows["loss"].to_numpy(), kind="stable")
    finished = np.ones(len(rows), bool) if rows["run"].is_unique else rows.index.isin(final_rows(rows).index)
    trained = finished & ~(rows["tokens"].to_numpy() < rows["params"].to_numpy())
    judged = trained if trained.sum() >= _FEWEST_RUNS else finished
    ordered = scores[order[judged[order]]]
    count = 3 if ordered.size >= _FEWEST_RUNS else 1
    worst, best = np.median(ordered[:count]), np.median(ordered[-count:])
    chance = next((guess for guess in _GUESSES if 0 < guess - worst < _UNDER_CHANCE), worst)
    noise = _noise(ordered if ordered.size >= _FEWEST_RUNS else scores[order])
    return bool(best - chance > max(LEAST_RISE, LEAST_SIGMAS * noise))
