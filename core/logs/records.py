"""JSON records that hold their curves: lists of numbers, of [step, loss] pairs, or of records."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..arrays import Floats
from ..raw.headers import HELD_OUT, SEED, STEP, TRAINING, loss_standing, read_header, says
from ..raw.limits import check_size
from ..raw.records import are_records, records_table
from .log import Hints, Log, Series, is_loss
from .restarts import last_attempt
from .rows import read_rows, tidy
from .settings import flatten

_MOST_LEVELS = 3  # of sections, such as "history", around a curve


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
    lists = {key: numbers for key, item in section.items() if (numbers := _numbers(item)) is not None}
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
        if (known := ~blank & np.isfinite(steps)).any():
            into[prefix + key] = last_attempt(Series(steps[known], values[known]))
    with_losses = []
    for key, item in section.items():
        before = {*curves.by_step, *curves.by_share}
        if isinstance(item, dict) and prefix.count(".") < _MOST_LEVELS:
            _gather(item, f"{prefix}{key}.", curves, hints)
        elif are_records(item):
            curves.by_step |= {prefix + name: x for name, x in _listed_points(item, key, hints).items()}
        added = {*curves.by_step, *curves.by_share} - before
        if any(is_loss(name, hints.losses) for name in added) and not is_loss(key, hints.losses):
            with_losses += [] if says(key, f"{HELD_OUT}|{TRAINING}|evals") else [key]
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
    step = next((name for name in points[0] if says(name, STEP)), None)
    if step and "value" in points[0]:
        pairs = _numbers([[point.get(step), point.get("value")] for point in points])
        return {} if pairs is None else {key: last_attempt(Series(*pairs.T))}
    raw = records_table(points)
    if not any(is_loss(name, hints.losses) for name in raw.names):
        return {}
    if (log := read_rows(raw, hints, one_run=False)) is None:
        raise _SeveralRuns
    # "eval": [{"step": 1, "loss": 4}] holds held-out losses.
    prefix = f"{key}." if loss_standing(key).held_out and not hints.losses else ""
    return {(prefix if log.is_loss(name) else "") + name: series for name, series in log.series.items()}
