"""Logs kept as rows: a table of steps, a tracker's exported chart, or lists in JSON. And a log as rows."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..arrays import Floats
from ..raw.formats import are_records, records_table
from ..raw.headers import (
    DATE,
    HELD_OUT,
    SEED,
    STEP,
    TRAINING,
    Hints,
    count_role,
    is_run_name,
    loss_standing,
    read_header,
    says,
    step_column,
    words,
)
from ..raw.table import Numbers, RawTable, check_size, filled_forward, read_numbers
from .log import NO_POINTS, Log, RunConfig, Series, as_setting, flatten, is_loss, stated_counts, total_at
from .restarts import Points, fresh_starts, last_attempt, series_of, through_epochs

_DOWNLOAD = ["Wall time", "Step", "Value"]
_MOST_LEVELS = 3  # of sections, such as "history", around a curve


def read_rows(raw: RawTable, hints: Hints, one_run: bool) -> Log | None:
    """The log in a table. None if it has no loss or, unless it is known to be `one_run`, may hold several."""
    losses = [name for name in raw.names if is_loss(name, hints.losses)]
    step_name = step_column(raw.names)
    if not losses or not len(raw) or not (one_run or (step_name and _has_one_identity(raw, hints))):
        return None
    mark = read_numbers(raw, losses[0], small=True).mark
    numbers = {name: read_numbers(raw, name, mark, small=name in losses) for name in raw.names}
    steps = numbers.pop(step_name).values if step_name else np.arange(1.0, len(raw) + 1)
    columns, settings, varying = _sort_columns(raw, numbers)
    split = next((x for x in varying if not hints.wants(x) and _names_splits(raw, x, columns, losses)), None)
    if not one_run and (set(varying) - {split} or any(numbers[name].unreadable.any() for name in losses)):
        return None
    if split:
        columns = _by_split(raw, split, columns, losses)
    # A line with no step, such as one that gives the model's size, stands at the step before it.
    known = np.isfinite(steps)
    steps = np.nan_to_num(filled_forward(steps, known, fill_start=False), posinf=0, neginf=0)
    epoch = next((name for name in numbers if words(name) == "epoch"), None)
    if epoch:
        steps = through_epochs(steps, numbers[epoch].values, None)
    logged = [points for name, points in columns.items() if is_loss(name, hints.losses)]
    if not logged or not (one_run or all(known[points.rows].all() for points in logged)):
        return None
    densest = max(logged, key=lambda points: len(points.rows))
    if _is_shuffled(steps[densest.rows]):
        columns = {name: _in_order(steps, points) for name, points in columns.items()}
        series = {name: series_of(steps, {name: points})[name] for name, points in columns.items()}
    elif one_run or not (fresh_starts(steps, densest) or _is_one_point(steps[densest.rows])):
        series = series_of(steps, columns)
    else:
        return None
    log = tidy(Log(named_losses=hints.losses, series=series, settings=settings, step_name=step_name))
    return log if one_run or _is_one_model(log) else None


def tidy(log: Log) -> Log:
    """With what never changes as a setting, and without losses that only fill a place."""
    series, settings = dict(log.series), dict(log.settings)
    for name, (steps, values) in log.series.items():
        role = read_header(name).role
        if role in ("params", "embedding_params") or (role in ("tokens", "flops") and steps[-1] <= 0):
            settings[name] = float(series.pop(name).values[-1])
        elif log.is_loss(name) and loss_standing(name).held_out and log.training:
            series[name] = _evaluations(Series(steps, values), log.series[log.training])
    return replace(log, series={name: x for name, x in series.items() if len(x.steps)}, settings=settings)


def _evaluations(held_out: Series, training: Series) -> Series:
    """Between evaluations, some logs write NaN for the held-out loss, and some its last value again."""
    steps, values = held_out
    blank = np.isnan(values)
    if (blank[:-1] & ~blank[1:]).any() and np.isfinite(training.values[-1]):
        steps, values = steps[~blank], values[~blank]
    repeated = np.append(False, values[1:] == values[:-1])
    if repeated.sum() >= max(2, len(values) / 2):
        steps, values = steps[~repeated], values[~repeated]
    return Series(steps, values)


def _has_one_identity(raw: RawTable, hints: Hints) -> bool:
    for name in raw.names:
        role = read_header(name).role
        identifies = role == "params" or says(name, SEED) or is_run_name(name)
        if (identifies or name.casefold() in hints.labels) and len(set(raw.labels(name)) - {""}) > 1:
            return False
    return True


def _sort_columns(
    raw: RawTable, numbers: Mapping[str, Numbers]
) -> tuple[dict[str, Points], RunConfig, list[str]]:
    """The columns of numbers, those of one constant text, and the names of the others that are not dates."""
    columns: dict[str, Points] = {}
    settings: RunConfig = {}
    varying = []
    for name, read in numbers.items():
        rows = np.flatnonzero(~(read.missing | read.unreadable))
        is_name = is_run_name(name)
        if len(rows) >= read.unreadable.sum() and not is_name:
            values = np.where(read.has_unit, read.values / read_header(name).scale, read.values)
            if len(rows):
                columns[name] = Points(rows, values[rows])
            continue
        labels = [label for label in raw.labels(name) if label]
        if len(labels) == 1:
            settings[name] = labels[0] if is_name else as_setting(labels[0]) or labels[0]
            if is_name:
                settings.setdefault("run", labels[0])
        elif labels and not DATE.match(labels[0]):
            varying.append(name)
    return columns, settings, varying


def _names_splits(raw: RawTable, name: str, columns: dict[str, Points], losses: list[str]) -> bool:
    """Whether it says of each row with a loss that it is of training, or of validation."""
    codes = {
        int(code)
        for loss in columns.keys() & losses
        for code in np.unique(raw.codes(name)[columns[loss].rows])
    }
    return all(says(raw.labels(name)[code], f"^(?:{HELD_OUT}|{TRAINING}|step)$") for code in codes)


def _by_split(raw: RawTable, split: str, columns: dict[str, Points], losses: list[str]) -> dict[str, Points]:
    """Each loss as several, where a column says whether a row is of training or of validation."""
    divided = {name: points for name, points in columns.items() if name not in losses}
    for name in (name for name in losses if name in columns):
        rows, values = columns[name]
        if says(name, f"{HELD_OUT}|{TRAINING}"):
            divided[name] = columns[name]
            continue
        for code, label in enumerate(raw.labels(split)):
            own = raw.codes(split)[rows] == code
            if own.any():
                divided[f"{label}/{name}"] = Points(rows[own], values[own])
    return divided


def _is_shuffled(steps: Floats) -> bool:
    """A restart logs some step again. A table that only goes back was sorted by something else."""
    return bool((np.diff(steps) < 0).any()) and len(np.unique(steps)) == len(steps)


def _is_one_point(steps: Floats) -> bool:
    """Whether rows mostly repeat the step above them, as those of several runs side by side do."""
    return len(steps) > 1 and bool(np.mean(np.diff(steps) == 0) > 0.3)


def _in_order(steps: Floats, points: Points) -> Points:
    order = np.argsort(steps[points.rows], kind="stable")
    return Points(points.rows[order], points.values[order])


def _is_one_model(log: Log) -> bool:
    """Whether its counts keep step with each other, as those of separate runs of several sizes do not."""
    tokens, flops = log.total("tokens"), log.total("flops")
    if not (tokens and flops):
        counts = [name for name in log.series if read_header(name).role in ("tokens", "flops", "budget")]
        return len(counts) < 2 or bool(tokens)
    later = tokens.values > tokens.values[-1] / 100
    costs = total_at(flops, tokens.steps[later]) / tokens.values[later]
    return bool(costs.max() < 1.25 * costs.min())


def is_regular(log: Log) -> bool:
    """Whether it logged at even steps, as no table of separate runs does."""
    gaps = np.diff(max(log.losses, key=lambda series: len(series.steps)).steps)
    return len(gaps) >= 2 and bool(np.isclose(gaps[1:], gaps[:-1], rtol=0.01).mean() >= 0.5)


def with_epochs_as_steps(log: Log) -> Log:
    """A held-out loss at 1, 2, 3… beside a training loss that goes far beyond is logged by epoch."""
    if not (log.held_out and log.training and log.step_name):
        return log
    epochs, last = log.series[log.held_out].steps, log.series[log.training].steps[-1]
    if len(epochs) < 2 or epochs[0] > 1 or (np.diff(epochs) != 1).any() or last < 10 * (epochs[-1] + 1):
        return log
    steps = np.round(np.arange(1, len(epochs) + 1) * last / len(epochs))
    series = {
        name: Series(steps, x.values) if np.array_equal(x.steps, epochs) else x
        for name, x in log.series.items()
    }
    note = f"{log.held_out!r} is logged by epoch. Its points are spread evenly over the run's steps."
    return replace(log, series=series, notes=(*log.notes, note))


class Chart(NamedTuple):
    """Where the series lie in a table that TensorBoard or W&B exported."""

    axis: str
    columns: dict[str, dict[str, str]]  # by run, and then by metric


def find_chart(raw: RawTable, file: str, named: Collection[str]) -> Chart | None:
    """By its column names alone. None for any other table."""
    names = _filled_columns(raw)
    if not names:
        return None
    if names == _DOWNLOAD:
        found = re.fullmatch(r"run[-_](.+?)-tag-(.+?)(?: \(\d+\))?\.csv(?:\.gz)?", file)
        if found and "value" not in named:
            return Chart("Step", {found[1]: {found[2]: "Value"}})
    axis = step_column(names) or names[0]
    others = [name for name in names if name != axis]
    if sum(" - " in name for name in others) > 1 and says(axis, STEP):  # a note beside the chart is no run
        others = [name for name in others if " - " in name or read_header(name).role]
    # W&B names a column "RUN - METRIC", and adds two more for the band around it.
    lines = [name for name in others if not name.upper().endswith(("__MIN", "__MAX"))]
    if not lines or not all(" - " in name for name in lines) or any(x.casefold() in named for x in lines):
        return None
    columns: dict[str, dict[str, str]] = {}
    for name in lines:
        run, _, metric = name.rpartition(" - ")
        columns.setdefault(run, {})[metric] = name
    alike = len(columns) > 1 and len({tuple(metrics) for metrics in columns.values()}) == 1
    return Chart(axis, columns) if alike or len(lines) < len(others) else None


def is_download(raw: RawTable) -> bool:
    return _filled_columns(raw) == _DOWNLOAD


def _filled_columns(raw: RawTable) -> list[str]:
    """Its columns, but for those that a separator at the edge of each line leaves."""
    return [name for name in raw.names if not (name.startswith("#") and raw.blank(name).all())]


def chart_series(raw: RawTable, axis: str, name: str) -> Series:
    values = read_numbers(raw, name, small=True)
    steps = read_numbers(raw, axis, values.mark).values
    rows = np.flatnonzero(np.isfinite(steps) & ~values.missing)
    if len(np.unique(steps[rows])) == len(rows):  # with no step logged twice, there was no restart
        rows = rows[np.argsort(steps[rows])]
    return last_attempt(Series(steps[rows], values.values[rows]))


class _SeveralRuns(Exception):
    """What a record holds turns out to be runs, or one run's losses on several sets."""


@dataclass
class _Curves:
    by_step: dict[str, Series] = field(default_factory=dict)
    by_share: dict[str, Series] = field(default_factory=dict)  # lists with no steps, which end together


def read_record(record: dict[str, Any], hints: Hints) -> Log | None:
    """None unless it is of one run, and holds a curve of the loss."""
    curves = _Curves()
    try:
        _gather(record, "", curves, hints)
    except _SeveralRuns:
        return None
    log = Log(series=curves.by_step, named_losses=hints.losses)
    unstepped = Log(series=curves.by_share, step_name=None, named_losses=hints.losses)
    if not log.losses or (unstepped.held_out and not log.held_out):
        log = unstepped
    logged = log.main_loss
    if not logged:
        return None
    values = flatten(record)
    summary = {name: x for name, x in values.items() if log.is_loss(name) and not isinstance(x, str)}
    log = tidy(replace(log, summary=summary, settings={x: values[x] for x in values if x not in summary}))
    totals = {role: log.counts_at(None)[role] for role in ("tokens", "flops") if log.total(role)}
    if logged.casefold() in hints.losses and log.step_name:
        return log
    # A record that states its result is one row, unless its curve is held out and says how far each point is.
    stated = log.best_loss(summary)
    states_result = stated and loss_standing(stated) >= loss_standing(logged)
    if states_result and log.ending == "finished" and not (totals and log.held_out):
        return replace(log, series={}, summary=summary | totals)
    if log.step_name or totals:
        return log
    return replace(log, series={}, summary=summary | {x: float(log.series[x].values[-1]) for x in log.series})


def _gather(section: dict[str, Any], prefix: str, curves: _Curves, hints: Hints) -> None:
    """Add the curves in a section of a record, and in the sections within it."""
    arrays = {key: _numbers(item) for key, item in section.items()}
    lists = {key: numbers for key, numbers in arrays.items() if numbers is not None}
    axes = [key for key in lists if says(key.rpartition("_")[2], f"{STEP}|^(?:steps|iters)$")]
    for key, numbers in lists.items():
        if (read_header(key).role == "params" or says(key, SEED)) and len(np.unique(numbers)) > 1:
            raise _SeveralRuns
        blank = np.array([(x[-1] if isinstance(x, list) else x) is None for x in section[key]])
        if key in axes or blank.all():
            continue
        own_axes = [lists[axis] for axis in axes if lists[axis].shape == numbers.shape]
        if numbers.ndim == 2:  # [step, value], or TensorBoard's [time, step, value]
            into, steps, values = curves.by_step, numbers[:, -2], numbers[:, -1]
        elif own_axes:
            into, steps, values = curves.by_step, own_axes[0], numbers
        else:
            into, steps, values = curves.by_share, np.arange(1.0, len(numbers) + 1) / len(numbers), numbers
        known = ~blank & np.isfinite(steps)
        if known.any():
            into[prefix + key] = last_attempt(Series(steps[known], values[known]))
    with_losses = []
    for key, item in section.items():
        before = {*curves.by_step, *curves.by_share}
        if isinstance(item, dict) and prefix.count(".") < _MOST_LEVELS:
            _gather(item, f"{prefix}{key}.", curves, hints)
        elif are_records(item):
            curves.by_step |= {prefix + name: x for name, x in _listed_points(item, key, hints).items()}
        added = {*curves.by_step, *curves.by_share} - before
        may_name_a_run = not is_loss(key, hints.losses) and not says(key, f"{HELD_OUT}|{TRAINING}|evals")
        if may_name_a_run and any(is_loss(name, hints.losses) for name in added):
            with_losses.append(key)
        if len(with_losses) > 1:
            raise _SeveralRuns


def _numbers(item: Any) -> Floats | None:
    """A list of numbers, or of pairs or triples of them."""
    if not isinstance(item, list) or not item or isinstance(item[0], dict | str | bool):
        return None
    check_size(rows=len(item))
    try:
        numbers = np.array(item, float)
    except (ValueError, TypeError, OverflowError):
        return None
    return numbers if numbers.ndim == 1 or numbers.shape[1:] in ((2,), (3,)) else None


def _listed_points(points: list[dict[str, Any]], key: str, hints: Hints) -> dict[str, Series]:
    """A list such as "history": [{"step": 1, "loss": 4}, …], or "val/loss": [{"step": 1, "value": 4}, …]."""
    step = step_column(points[0])
    if step and "value" in points[0]:
        pairs = _numbers([[point.get(step), point.get("value")] for point in points])
        return {} if pairs is None else {key: last_attempt(Series(*pairs.T))}
    raw = records_table(points)
    if not any(is_loss(name, hints.losses) for name in raw.names):
        return {}
    log = read_rows(raw, hints, one_run=False)
    if log is None:
        raise _SeveralRuns
    # "eval": [{"step": 1, "loss": 4}] holds held-out losses.
    prefix = f"{key}." if loss_standing(key).held_out and not hints.losses else ""
    return {(prefix if log.is_loss(name) else "") + name: series for name, series in log.series.items()}


def as_rows(log: Log, hints: Hints) -> tuple[RawTable, RunConfig]:
    """A row for each step with a loss, with the counts at that step; and what is the same in every row."""
    series = _with_closing_loss(log)
    axes = [x.steps for name, x in series.items() if log.is_loss(name)]
    axes = axes or [x.steps for x in series.values()]
    steps = axes[0] if len(axes) == 1 else np.unique(np.concatenate([np.empty(0), *axes]))
    columns = {log.step_name: pa.array(steps)} if log.step_name and log.series else {}
    constants = log.settings | {name: x for name, x in log.summary.items() if not log.is_loss(name)}
    for name, own in series.items():
        header = read_header(name)
        is_count = header.role in ("tokens", "flops")
        if is_count and log.is_total(name):
            columns[name] = pa.array(total_at(own, steps))
        elif is_count and header.certainty == "named" and not hints.wants(name):
            columns[f"{name} (rate)"] = _at(own, steps)
        elif len(own.steps) == 1 and not log.is_loss(name):
            constants[name] = float(own.values[0])
        elif name != log.step_name:
            columns[name] = _at(own, steps)
    # Tokens a step are believed before a setting named `tokens`, which may be the size of the data.
    tokens = log.total("tokens")
    has_tokens = any(read_header(name).role == "tokens" for name in columns)
    if tokens and not has_tokens and "tokens" not in stated_counts(log.summary):
        columns["tokens"] = pa.array(total_at(tokens, steps))
    constants = setting_columns(constants, columns, hints)
    last, planned = steps.max(initial=0), log.planned_steps or 0
    length = planned if planned > last + 1 else last
    shares = steps / (length or 1)
    for name, value in list(constants.items()):
        if count_role(name) in ("tokens", "flops") and isinstance(value, float) and log.series:
            columns[name] = pa.array(value * shares)  # it is the whole run's
            del constants[name]
    if log.ending != "finished" or log.finished:
        constants["status"] = log.ending
    return RawTable(list(columns), columns.values()), constants


def setting_columns(settings: RunConfig, columns: Collection[str], hints: Hints) -> RunConfig:
    """The settings to put beside these columns.

    Unless it is asked for, one that is named like a loss or a count stays out if it is none, or is a rival.
    """
    roles = {read_header(name).role for name in columns}

    def belongs(name: str) -> bool:
        if name in columns or says(name, STEP):
            return False
        if read_header(name).role is None or hints.wants(name):
            return True
        return count_role(name) is not None and count_role(name) not in roles

    return {name: value for name, value in settings.items() if belongs(name)}


def _with_closing_loss(log: Log) -> dict[str, Series]:
    """The series, with the losses that were stated at the end as their last points."""
    series, closing = dict(log.series), log.closing_loss
    stated_end = log.summary_step or (log.last_step if log.ending == "unfinished" else log.planned_steps) or 0
    end = max(stated_end if stated_end > log.last_step + 1 else log.last_step, 1)
    for name, value in log.summary.items():
        if name == closing and log.held_out and read_header(name) == read_header(log.held_out):
            name = log.held_out
        elif not log.is_loss(name) or (name != closing and (name in series or not closing)):
            continue
        series[name] = series.get(name, NO_POINTS).ending_with(end, value)
    return series


def _at(series: Series, steps: Floats) -> pa.Array:
    if len(series.steps) == len(steps) and np.array_equal(series.steps, steps):
        return pa.array(series.values)
    place = np.searchsorted(series.steps, steps).clip(max=len(series.steps) - 1)
    return pa.array(series.values[place], mask=series.steps[place] != steps)
