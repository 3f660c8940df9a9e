"""Restarts, and one run's several logs. Where two attempts cover the same steps, the later one wins."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..arrays import Floats, Ints
from ..raw.files import joint_digest
from ..raw.headers import count_role, loss_standing, read_header, says
from ..raw.table import filled_forward
from .log import Log, Part, Series

_LATEST_RIVALS = 20  # runs of one name, any of which a restart may go on from
_SIZE_IN_A_NAME = re.compile(r"(?i)\d[kmb](?![a-z])")
_FIRST_RANK = re.compile(r"(?i)rank[-_]?0+(?!\d)")
# What a trainer or a scheduler adds to a name at each start: a count, a job's number, or a time.
_ATTEMPT = re.compile(
    r"(?i)(?<![a-z])(?:version|attempt|try|retry|resumed?|restart(?:ed)?|continued?|part|rank|slurm|jobid)"
    r"(?:[-_]?\d+)?(?![a-z])"
    r"|[a-z]{3}\d\d_\d\d-\d\d-\d\d(?:_[^_]*)?"
    r"|(?<![a-z\d])(?:20[2-9]\d-?[01]\d-?[0-3]\d(?:[-_T:]?\d\d){0,3}|1[6-9]\d{8}(?<!0000))(?!\d)"
)
# RunConfig that differ between attempts at one run.
_OF_AN_ATTEMPT = (
    r"resume\w*|restart\w*|ckpt|checkpoint|load|init from|dir|path|out|output|name|id|time\w*|host\w*"
)
_LATE_START = 1.5  # logging intervals; a log whose first step is later than this lacks its beginning
_SAME_PATH = 0.002  # the most by which a loss differs when its steps are trained again


class Points(NamedTuple):
    """One name's values in the order that they were logged, each with the number of its line or row."""

    rows: Ints
    values: Floats


def merge(attempts: Sequence[Log]) -> Log:
    """One run from its attempts, in order of time."""
    merged = attempts[0]
    for later in attempts[1:]:
        if not later.losses:  # it stopped before its first step, or only evaluated
            merged = replace(
                merged,
                series=merged.series | later.series,
                summary=merged.summary | later.summary,
                settings=merged.settings | later.settings,
            )
            continue
        # Two writers at once, such as one for training and one for evaluation, share no loss.
        restarted = any(later.is_loss(name) for name in later.series.keys() & merged.series.keys())
        series = {}
        for name, (steps, values) in merged.series.items():
            kept = steps <= later.first_step if restarted else slice(None)
            if len(steps[kept]):
                series[name] = Series(steps[kept], values[kept])
        for name, new in later.series.items():
            series[name] = last_attempt(Series(*np.hstack([series[name], new]))) if name in series else new
        evaluates_again = later.first_step == later.last_step == merged.last_step
        merged = replace(
            later,
            series=series,
            settings=merged.settings | later.settings,
            planned=later.planned or merged.planned,
            restarted=restarted or merged.restarted,
            finished=merged.finished if evaluates_again else later.finished,
        )
    return merged


def combine(logs: Sequence[Log]) -> Log:
    """One run from what it wrote in several places, the most exact first.

    The log with the latest held-out loss leads, and the others add only what it lacks.
    """

    def standing(log: Log) -> tuple[bool, bool, bool]:
        return bool(log.losses and log.step_name), bool(log.held_out), bool(log.losses)

    def latest(log: Log) -> float:
        return float(log.losses[0].steps[-1]) if log.losses else 0

    best = max(map(standing, logs))
    rivals = [log for log in logs if standing(log) == best]
    furthest = max(map(latest, rivals))
    leader = next(log for log in rivals if latest(log) >= furthest - 1)  # some count their steps from zero
    combined = leader
    for other in logs:
        if other is not leader:
            combined = _filled_in(combined, other)
    return combined


def agree(first: Log, second: Log) -> bool:
    """Whether two logs can be of one run: they state no other size, and no other loss for the same step."""
    sizes = [log.counts_at(None).get("params") for log in (first, second)]
    if sizes[0] and sizes[1] and not 0.5 < sizes[0] / sizes[1] < 2:  # they may count embeddings or not
        return False
    ours, theirs = (first.held_out, second.held_out)
    if not (ours or theirs):
        ours, theirs = first.training, second.training
    if not (ours and theirs and first.step_name and second.step_name):
        return True
    if read_header(ours) != read_header(theirs):  # in other units
        return True
    one, other = _shared(first.series[ours], second.series[theirs])
    return bool(np.allclose(one[-1:], other[-1:], rtol=0.005, equal_nan=True))


def retries(later: Log, earlier: Log) -> bool:
    """Whether a log is of the same run from scratch: it repeats all of an earlier one's losses."""
    if not (later.losses and earlier.losses) or _differ(later, earlier):
        return False
    new, old = _shared(later.losses[0], earlier.losses[0])
    return len(old) == len(earlier.losses[0].steps) > 1 and np.allclose(new, old, rtol=1e-6, atol=0)


def merge_restarts(parts: list[Part]) -> list[Part]:
    """With each restart joined to the run that it goes on from."""
    runs: list[list[Part]] = []
    by_name: dict[tuple[str, ...], list[list[Part]]] = defaultdict(list)
    for part in parts:
        folders = part.path.parts if part.path else ()
        namesakes = by_name[part.medium, *map(without_attempt, folders)]
        latest_first = reversed(namesakes[-_LATEST_RIVALS:])
        earlier = next((run for run in latest_first if _goes_on(part, run)), None)
        if not earlier and part.log and _lacks_beginning(part.log):
            extended = [run for run in runs if _extends(part, run[-1])]
            rivals = [run for run in extended if run[0].log and not _lacks_beginning(run[0].log)]
            earlier = rivals[0] if len(rivals) == 1 else None
        if earlier:
            earlier.append(part)
        else:
            runs.append([part])
            namesakes.append(runs[-1])
    return [_merged(run) if len(run) > 1 else run[0] for run in runs]


def _goes_on(later: Part, run: Sequence[Part]) -> bool:
    """Whether a part is another attempt at a run whose name is the same but for the attempt's mark."""
    first, latest = run[0].log, run[-1].log
    if not (later.log and first and latest) or later.label or run[0].label:
        return False
    if len(_FIRST_RANK.findall(str(run[0].path))) > len(_FIRST_RANK.findall(str(later.path))):
        return True  # another process of the same run
    return retries(later.log, latest) or (_resumes(later.log, latest) and not _lacks_beginning(first))


def _extends(later: Part, earlier: Part) -> bool:
    """Whether a part takes a run further, under another name that gives no size.

    A branch from the middle of a run is a run of its own.
    """
    if not (later.log and earlier.log and later.path and earlier.path) or later.medium != earlier.medium:
        return False
    names = set(later.path.parts) ^ set(earlier.path.parts)
    if len(names) != 2 or any(map(_SIZE_IN_A_NAME.search, names)):
        return False
    return later.log.last_step > earlier.log.last_step and _resumes(later.log, earlier.log)


def _merged(attempts: Sequence[Part]) -> Part:
    log = merge([part.log for part in attempts if part.log])
    return joined(attempts, log, sum(part.attempts for part in attempts))


def joined(parts: Sequence[Part], log: Log, attempts: int) -> Part:
    """The first of these parts, standing for them all with this log."""
    return replace(parts[0], content=log, sha256=joint_digest(x.sha256 for x in parts), attempts=attempts)


def without_attempt(name: str) -> str:
    """What the names of a run's attempts share."""
    return re.sub(r"[-_. ]+", "_", _ATTEMPT.sub("", name)).strip("_")


def fresh_starts(steps: Floats, points: Points) -> list[int]:
    """The rows at which a loss goes back to a beginning: another run, or the same one from scratch."""
    own = steps[points.rows]
    next_gap = np.diff(own, append=own[-1])[1:]
    is_beginning = (own[1:] <= own[0]) | (own[1:] <= next_gap)
    return [int(row) for row in points.rows[1:][(own[1:] < own[:-1]) & is_beginning]]


def through_epochs(steps: Floats, epochs: Floats, length: float | None) -> Floats:
    """Steps counted from the start of the run, where a log counts them from the start of each epoch."""
    epochs = filled_forward(epochs, ~np.isnan(epochs))
    new_epoch = np.diff(epochs) >= 1
    if not new_epoch.any() or (np.diff(steps)[new_epoch] > 0).any():
        return steps
    levels = np.unique(steps)
    from_zero = levels[1] if levels[0] == 0 and len(levels) > 1 else 0
    return np.asarray(steps + (epochs - epochs.min()) * (length or levels[-1] + from_zero))


def series_of(steps: Floats, columns: Mapping[str, Points]) -> dict[str, Series]:
    """From rows in the order of time, without those that a later restart went back over."""
    losses = [points for name, points in columns.items() if read_header(name).role == "loss"]
    rows = max(losses or columns.values(), key=lambda points: len(points.rows)).rows
    restarts = rows[1:][np.diff(steps[rows]) < 0]
    limit = np.full(len(steps) + 1, np.inf)
    limit[restarts] = steps[restarts]
    abandoned = steps > _least_from(limit)[1:]
    series = {}
    for name, (rows, values) in columns.items():
        kept = ~abandoned[rows] if len(restarts) else slice(None)
        if len(values[kept]):
            series[name] = last_attempt(Series(steps[rows[kept]], values[kept]))
    return series


def last_attempt(series: Series) -> Series:
    """Without the points that were logged again, or gone back over."""
    if (series.steps[1:] > series.steps[:-1]).all():
        return series
    kept = series.steps < np.append(_least_from(series.steps)[1:], np.inf)
    return Series(series.steps[kept], series.values[kept])


def _least_from(values: Floats) -> Floats:
    return np.minimum.accumulate(values[::-1])[::-1]


def _resumes(later: Log, earlier: Log) -> bool:
    """Whether a log lacks its beginning, and an earlier one with the same settings leads up to it."""
    if not (later.step_name and earlier.step_name and later.losses and earlier.losses):
        return False
    spacing = _spacing(later) or _spacing(earlier)
    starts_late = later.first_step > max(_LATE_START * spacing, earlier.first_step)
    joins_up = later.first_step <= earlier.last_step + 2 * max(spacing, _spacing(earlier))
    if not (spacing and starts_late and joins_up) or _differ(later, earlier):
        return False
    # One that leaves a run's path and ends before it is a branch, such as a cool-down.
    new, old = _shared(later.losses[0], earlier.losses[0])
    is_branch = later.last_step < earlier.last_step and not np.allclose(new, old, rtol=_SAME_PATH)
    return not is_branch or earlier.ending == "diverged"


def _lacks_beginning(log: Log) -> bool:
    """Whether its first step is too late for the interval at which it logs."""
    return bool(log.step_name) and log.first_step > _LATE_START * _spacing(log) > 0


def _spacing(log: Log) -> float:
    return min((float(np.diff(x.steps).max()) for x in log.losses if len(x.steps) > 1), default=0)


def _differ(first: Log, second: Log) -> bool:
    """In their length, or in a setting other than those that each start changes."""
    if first.planned and second.planned and first.planned != second.planned:
        return True
    shared = first.settings.keys() & second.settings.keys()
    return any(
        first.settings[name] != second.settings[name] and not says(name, _OF_AN_ATTEMPT) for name in shared
    )


def _shared(first: Series, second: Series) -> tuple[Floats, Floats]:
    _, ours, theirs = np.intersect1d(first.steps, second.steps, assume_unique=True, return_indices=True)
    return first.values[ours], second.values[theirs]


def _filled_in(log: Log, other: Log) -> Log:
    series, summary = dict(log.series), other.summary
    if bool(log.step_name) == bool(other.step_name):
        kinds = {_kind(name) for name in log.series}
        series |= {name: x for name, x in other.series.items() if _kind(name) not in kinds}
    else:
        result = other.result()
        if result and result.step is None and result.name not in summary:
            summary = summary | {result.name: float(other.series[result.name].values[-1])}
    counted = {count_role(name) for name in log.settings} - {None}
    settings = {name: value for name, value in other.settings.items() if count_role(name) not in counted}
    return replace(
        log,
        series=series,
        summary=summary | log.summary,
        settings=settings | log.settings,
        planned=log.planned or other.planned,
        finished=other.finished if log.finished is None else log.finished,
    )


def _kind(name: str) -> object:
    role = read_header(name).role
    return (role, loss_standing(name).held_out) if role == "loss" else role or name
