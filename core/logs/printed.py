"""Printed lines as a log: a line with a step and a loss is a point, whatever stands around them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ..arrays import Floats, Mask
from ..raw.headers import (
    SEED,
    Hints,
    count_role,
    loss_standing,
    read_header,
    says,
)
from ..raw.table import filled_forward
from .lines import Lines, Slot, group_lines
from .log import Log, RunConfig, Series
from .restarts import Points, fresh_starts, series_of, through_epochs
from .rows import tidy
from .trainers import as_the_trainer_means

_COARSEST = 0.05  # the most by which a printed count may have been rounded, as a share of itself
_CLOSING_LINES = 10  # at the end of an output with no steps, within which a loss is the last word


def read_printed(text: str, hints: Hints, one_run: bool) -> list[Log]:
    """A log for each time that training began from its first step, in order.

    Unless the text is known to be `one_run`, it must have steps, and no line may name its own run.
    """
    groups, lines = group_lines(text, hints)
    groups = _on_one_axis(_without_batches_of_an_evaluation(groups))
    stepped = [group for group in groups if group.layout.step]
    has_points = stepped and any(group.layout.has_loss for group in groups)
    if not one_run and (not has_points or any(map(_tells_runs_apart, stepped))):
        return []
    facts = [group for group in groups if not group.layout.is_point]
    columns = _columns([group for group in groups if group.layout.is_point])
    steps, planned = _steps(groups, lines)
    has_step = np.isfinite(steps)
    if not has_step.any():
        return [_unstepped(columns, _stated(facts, 0, lines))]

    # A line with no step stands at the step before it.
    steps = filled_forward(steps, has_step)
    logs = []
    for start, stop in pairwise([0, *_boundaries(steps, has_step, columns, facts), lines]):
        first = start + int(has_step[start:stop].argmax())
        own = {name: _between(points, first, stop) for name, points in columns.items()}
        log = _attempt(steps, has_step, {name: x for name, x in own.items() if len(x.rows)}, first, stop)
        lengths = planned[start:stop][planned[start:stop] > 0]
        log = replace(log, planned=float(lengths[-1]) if len(lengths) else None, named_losses=hints.losses)
        logs.append(tidy(log.with_settings(_stated(facts, start, stop))))
    return logs


def _without_batches_of_an_evaluation(groups: list[Lines]) -> list[Lines]:
    """Among lines such as "[300/500] loss 3.1", one such as "test [10/20] loss 3.3" is of no step."""
    totals = [(x, set(x.read(x.layout.planned).tolist())) for x in groups if x.layout.planned]
    of_training = set().union(*(own for group, own in totals if not group.layout.held_out))
    batches = [id(group) for group, own in totals if of_training and own.isdisjoint(of_training)]
    return [group for group in groups if id(group) not in batches]


def _on_one_axis(groups: list[Lines]) -> list[Lines]:
    """Where some lines count both steps and iterations, a line with only its iteration has no step."""
    finer = {x.name.lower() for group in groups if group.layout.step for x in group.layout.values}
    return [
        group._replace(layout=replace(group.layout, step=None, planned=None))
        if group.layout.step and group.layout.step.name.lower() in finer
        else group
        for group in groups
    ]


def _steps(groups: Sequence[Lines], lines: int) -> tuple[Floats, Floats]:
    """Each line's step from the start of the run, and the run's length, where the line gives them."""
    steps, planned, epoch, epochs = np.full((4, lines), np.nan)
    for group in groups:
        layout = group.layout
        slots = {slot.name: slot for slot in layout.values}
        wanted = (
            (steps, layout.step),
            (planned, layout.planned),
            (epoch, slots.get("epoch")),
            (epochs, slots.get("epochs")),
        )
        for numbers, slot in wanted:
            if slot:
                numbers[group.rows] = group.read(slot)
    has_step, has_epoch = np.isfinite(steps), np.isfinite(epoch)
    if has_step.any() and has_epoch.any():
        epoch = filled_forward(epoch, has_epoch)
        through = through_epochs(steps[has_step], epoch[has_step], float(np.nan_to_num(planned).max()))
        if not np.array_equal(through, steps[has_step]):
            steps[has_step] = through
            planned *= np.nan_to_num(epochs).max()
    return steps, planned


def _tells_runs_apart(group: Lines) -> bool:
    sizes = [x for x in group.layout.values if read_header(x.name).role == "params" or says(x.name, SEED)]
    return group.layout.names_a_run or any(len(group.cells(slot).unique()) > 1 for slot in sizes)


def _columns(groups: Sequence[Lines]) -> dict[str, Points]:
    pieces: dict[str, list[Points]] = defaultdict(list)
    for group in groups:
        for slot in group.layout.values:
            points = Points(group.rows, group.read(slot))
            if not group.layout.step and read_header(slot.name).role == "loss":
                # In "computing the loss 2 times" or "val_loss = 0", the number is no loss.
                measured = np.array(
                    [not cell.lstrip("+-").isdecimal() for cell in group.cells(slot).to_pylist()]
                )
                points = Points(points.rows[measured], points.values[measured])
            pieces[slot.name].append(points)
    columns: dict[str, Points] = {}
    for name, parts in pieces.items():
        rows, values = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        order = np.argsort(rows, kind="stable")
        if len(rows):
            columns[name] = Points(rows[order], values[order])
    return columns


def _between(points: Points, start: int, stop: int) -> Points:
    own = slice(*np.searchsorted(points.rows, [start, stop]))
    return Points(points.rows[own], points.values[own])


def _boundaries(
    steps: Floats, has_step: Mask, columns: dict[str, Points], facts: Sequence[Lines]
) -> list[int]:
    """The line at which each later run, or start from scratch, begins: with its size, or its first step."""
    stepped = np.flatnonzero(has_step)
    said = [(x, slot) for x in facts for slot in x.layout.values if count_role(slot.name) == "params"]
    announcements = np.sort(np.concatenate([[], *(group.rows for group, _ in said)]))
    firsts: set[int] = set()  # of the stepped lines, by their place among those
    for group, slot in said:  # another size
        sizes = group.read(slot)
        places = np.searchsorted(stepped, group.rows)
        is_new = (sizes[1:] != sizes[:-1]) & (places[1:] > places[:-1])
        firsts.update(places[1:][is_new].tolist())
    losses = [points for name, points in columns.items() if read_header(name).role == "loss"]
    drops = np.flatnonzero(np.diff(steps) < 0) + 1
    if losses:
        for row in fresh_starts(steps, max(losses, key=lambda points: len(points.rows))):
            drop = drops[np.searchsorted(drops, row, "right") - 1]  # the line at which the step went back
            firsts.add(int(np.searchsorted(stepped, drop)))
    boundaries = []
    for place in sorted(firsts - {0, len(stepped)}):
        announced = announcements[np.searchsorted(announcements, stepped[place - 1]) :][:1]
        boundaries.append(int(min([stepped[place], *announced])))
    return boundaries


def _attempt(steps: Floats, has_step: Mask, columns: dict[str, Points], first: int, stop: int) -> Log:
    """What is printed after the last step is a summary, unless it is merely due at that step."""
    last = first + int(np.flatnonzero(has_step[first:stop])[-1])
    summary, every = {}, dict(columns)
    for name, (rows, values) in list(columns.items()):
        earlier = steps[rows[rows <= last]]
        earlier = earlier[earlier > 1]
        is_due = False
        if len(earlier) and (rows > last).sum() == 1:
            interval = earlier[-1] - earlier[-2] if len(earlier) > 1 else earlier[0]
            is_due = abs(steps[last] - earlier[-1] - interval) <= 1
        if rows[-1] > last and not is_due:
            summary[name] = float(values[-1])
            columns[name] = Points(rows[:-1], values[:-1])
    columns = {name: points for name, points in columns.items() if len(points.rows)}
    series = series_of(steps, columns) if columns else {}
    notes = tuple(
        f"{name!r} is printed with several values at one step, and the last is used. Give each set its own "
        "name, or print the mean of the ranks."
        for name, (rows, values) in every.items()
        if read_header(name).role == "loss"
        and loss_standing(name).held_out
        and _has_rivals(steps[rows], values)
    )
    return as_the_trainer_means(Log(series=series, summary=summary, reached=float(steps[last]), notes=notes))


def _has_rivals(steps: Floats, values: Floats) -> bool:
    return len(steps) > 1 and steps[-1] == steps[-2] and not np.isclose(values[-1], values[-2], rtol=1e-3)


def _unstepped(columns: dict[str, Points], settings: RunConfig) -> Log:
    """A held-out loss that is printed once, at the end, is a summary."""
    series = {
        name: Series(points.rows.astype(np.float64) + 1, points.values) for name, points in columns.items()
    }
    finished = None
    if "epochs" in series:  # "epoch 4/4"
        epoch, epochs = series["epoch"].values, series["epochs"].values[-1]
        finished = bool(epoch[-1] >= (epochs - 1 if epoch[0] == 0 else epochs))
    log = tidy(as_the_trainer_means(Log(series=series, settings=settings, step_name=None, finished=finished)))
    closing = [
        name
        for name, x in log.series.items()
        if len(x.steps) == 1 and x.steps[0] >= log.last_step - _CLOSING_LINES
    ]
    if log.main_loss not in closing:
        return log
    summary = {name: float(log.series[name].values[0]) for name in closing}
    return replace(
        log, series={name: x for name, x in log.series.items() if name not in closing}, summary=summary
    )


def _stated(facts: Sequence[Lines], start: int, stop: int) -> RunConfig:
    """The size that a run prints, and its tokens a step. A name that is given two values is not believed."""
    found: dict[str, set[float]] = defaultdict(set)
    for group in facts:
        own = np.flatnonzero((group.rows >= start) & (group.rows < stop))
        for slot in group.layout.values if len(own) else ():
            values, cells = group.read(slot), group.cells(slot).to_pylist()
            found[slot.name] |= {float(values[i]) for i in own if _is_exact_enough(cells[i], slot)}
    stated = {name: values.pop() for name, values in found.items() if len(values) == 1}
    sizes = [name for name in stated if count_role(name) == "params"]

    def merit(name: str) -> tuple[bool, ...]:
        whole = read_header(name).count != "non-embedding"
        return says(name, "activ\\w+"), whole, says(name, "total|number|num|n"), not says(name, "trainable")

    settings: RunConfig = {}
    for name, value in stated.items():
        if count_role(name) == "embedding_params":
            settings["embedding_params"] = value
        elif says(name, "tokens per"):
            settings["tokens_per_step"] = value
        elif name not in (*sizes, "epoch", "epochs"):
            settings[name] = value
    if sizes:
        name = max(sizes, key=merit)
        key = "non_embedding_params" if read_header(name).count == "non-embedding" else "params"
        settings[key] = round(stated[name] * read_header(name).scale)
    return settings


def _is_exact_enough(cell: str, slot: Slot) -> bool:
    """0.01M parameters could be half as many again."""
    if slot.scale == 1 and read_header(slot.name).scale == 1:
        return bool(re.search("[1-9]", cell))
    digits = re.sub(r"\D", "", cell.lower().partition("e")[0]).lstrip("0")
    return bool(digits) and 0.5 / int(digits[:9]) <= _COARSEST
