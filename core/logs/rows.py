"""A log as a table with a row for each step, and such a table as a log."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ..arrays import Floats
from ..raw.headers import (
    DATE,
    HELD_OUT,
    SEED,
    STEP,
    TRAINING,
    is_run_name,
    loss_standing,
    read_header,
    says,
    words,
)
from ..raw.numbers import Numbers, read_numbers
from ..raw.table import RawTable
from .log import NO_POINTS, Hints, Log, Series, carried, is_loss
from .restarts import Points, filled_forward, fresh_starts, series_of, through_epochs
from .settings import Settings, as_setting, count_role, stated_counts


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


def read_rows(raw: RawTable, hints: Hints, one_run: bool) -> Log | None:
    """The log in a table. None if it has no loss or, unless it is known to be `one_run`, may hold several."""
    losses = [name for name in raw.names if is_loss(name, hints.losses)]
    step_name = next((name for name in raw.names if says(name, STEP)), None)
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
    steps = filled_forward(np.append(0, steps), np.append(True, known))[1:]
    if epoch := next((name for name in numbers if words(name) == "epoch"), None):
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


def _has_one_identity(raw: RawTable, hints: Hints) -> bool:
    for name in raw.names:
        role = read_header(name).role
        identifies = role == "params" or says(name, SEED) or is_run_name(name)
        if (identifies or name.casefold() in hints.labels) and len(set(raw.labels(name)) - {""}) > 1:
            return False
    return True


def _sort_columns(
    raw: RawTable, numbers: Mapping[str, Numbers]
) -> tuple[dict[str, Points], Settings, list[str]]:
    """Columns of numbers; those that always say one thing; and the names of the rest, but for times."""
    columns: dict[str, Points] = {}
    settings: Settings = {}
    varying = []
    for name, read in numbers.items():
        rows = np.flatnonzero(~(read.missing | read.unreadable))
        is_name = is_run_name(name)
        if len(rows) >= read.unreadable.sum() and not is_name:
            values = np.where(read.has_unit, read.values / read_header(name).scale, read.values)
            columns |= {name: Points(rows, values[rows])} if len(rows) else {}
            continue
        labels = [label for label in raw.labels(name) if label]
        if len(labels) == 1:
            settings[name] = labels[0] if is_name else as_setting(labels[0]) or labels[0]
            settings |= {"run": labels[0]} if is_name and "run" not in settings else {}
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
            if (own := raw.codes(split)[rows] == code).any():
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
    costs = carried(flops, tokens.steps[later]) / tokens.values[later]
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


def as_rows(log: Log, hints: Hints) -> tuple[RawTable, Settings]:
    """A row for each step with a loss, to which counts are carried; and what is the same in every row."""
    series = _with_closing_loss(log)
    losses = [x.steps for name, x in series.items() if log.is_loss(name)] or [
        x.steps for x in series.values()
    ]
    steps = losses[0] if len(losses) == 1 else np.unique(np.concatenate([np.empty(0), *losses]))
    columns = {log.step_name: pa.array(steps)} if log.step_name and log.series else {}
    constants: Settings = {
        **log.settings,
        **{name: x for name, x in log.summary.items() if not log.is_loss(name)},
    }
    for name, own in series.items():
        header, is_named = read_header(name), hints.wants(name)
        is_count = header.role in ("tokens", "flops")
        if is_count and log.is_total(name):
            columns[name] = pa.array(carried(own, steps))
        elif is_count and header.certainty == "named" and not is_named:
            columns[f"{name} (rate)"] = _at(own, steps)
        elif len(own.steps) == 1 and not log.is_loss(name):
            constants[name] = float(own.values[0])
        elif name != log.step_name:
            columns[name] = _at(own, steps)
    if (tokens := log.total("tokens")) and not any(read_header(name).role == "tokens" for name in columns):
        # By its tokens a step. Those of its settings may be the data's, and not the run's.
        columns |= (
            {} if "tokens" in stated_counts(log.summary) else {"tokens": pa.array(carried(tokens, steps))}
        )
    constants = setting_columns(constants, columns, hints)
    end = max(steps.max(initial=0), log.planned_steps or 0)
    shares = steps / (end if end > steps.max(initial=0) + 1 else steps.max(initial=0) or 1)
    for name, value in list(constants.items()):
        if count_role(name) in ("tokens", "flops") and isinstance(value, float) and log.series:
            columns[name] = pa.array(value * shares)  # it is the whole run's
            del constants[name]
    if log.ending != "finished" or log.finished:
        constants["status"] = log.ending
    return RawTable(list(columns), columns.values()), constants


def setting_columns(settings: Settings, columns: Collection[str], hints: Hints) -> Settings:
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
    end = log.summary_step or (log.last_step if log.ending == "unfinished" else log.planned_steps) or 0
    end = max(end if end > log.last_step + 1 else log.last_step, 1)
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
