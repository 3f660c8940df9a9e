"""The batch of one optimiser step, from columns that may each give only a part of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Floats, Ints
from ..findings import Notice
from ..raw.headers import ACCUMULATION, BATCH, CONTEXT, DEVICES, PER_DEVICE, says
from ..raw.table import listed, numeric_columns, read_numbers
from .reading import Reading, group, typical, varies_within

_WHOLE = "global|total|effective|eff|gbs"
_NOT_A_BATCH = rf"{ACCUMULATION}|warm ?up|ramp\w*|tokens per"
_DATA_PARALLEL = "dp|data parallel|replicas"
_MODEL_PARALLEL = "^(?:config )?(?:tp|pp|(?:tensor|pipeline)(?: model)? parallel)(?: size| degree)?$"
_NODES = "^(?:config |trainer )?(?:(?:n|num|number of) ?)?nodes$"
_STEPS = "steps?|iters?|iterations?|updates"
_MOST_SEQUENCES = 30_000  # a typical batch above this is in tokens
_STEADY = 1.02  # steps are rounded
_CONTEXTS = 8, 2**21  # the least and the most


@dataclass(frozen=True)
class Batch:
    columns: tuple[str, ...]  # whose product it is
    values: Floats  # in every row of the table
    unit: str  # "sequences" or "tokens"
    notices: tuple[Notice, ...] = ()

    @property
    def name(self) -> str:
        return "*".join(self.columns)


@dataclass(frozen=True)
class _Factor:
    columns: tuple[str, ...]
    values: Floats


def whole_batch(reading: Reading, names: Sequence[str], rows: Ints, point: Ints) -> Batch | None:
    """`names` are the tuned columns, in order of preference. `rows` end the runs, which share a `point`."""
    batches = {
        name: _numbers(reading, name) for name in names if says(name, BATCH) and not says(name, _NOT_A_BATCH)
    }
    whole = next((name for name in batches if says(name, _WHOLE)), None)
    part = next((name for name in batches if says(name, PER_DEVICE)), None)
    plain = next((name for name in batches if not says(name, PER_DEVICE)), None)
    if plain and not whole:
        exceeds_part = part and (batches[plain] > batches[part])[rows].any()
        if exceeds_part or _unit(plain, batches[plain][rows]) == "tokens":
            whole = plain
    column = whole or part or plain
    if not column:
        return None
    given = Batch((column,), batches[column], _unit(column, batches[column][rows]))
    if whole:
        return given

    accumulation, devices = _factor(reading, names, ACCUMULATION, rows), _devices(reading, rows)
    accumulated = _times(given, accumulation)
    # The likeliest reading comes first. A plain batch is a device's only where the steps show it.
    ways = [accumulated, _times(accumulated, devices), _times(given, devices), given]
    if part:
        ways.insert(0, ways.pop(1))
    elif accumulation and _follows(accumulation.values[rows], given.values[rows], point):
        ways.insert(0, ways.pop())
    ways = list({way.name: way for way in ways}.values())
    possible = [way for way in ways if _adds_up(reading, way, rows)] if len(ways) > 1 else ways
    batch = (possible or ways)[0]

    stated = f"The batch of a step was taken as {' × '.join(map(repr, batch.columns))}"
    if part and not devices and not _adds_up(reading, batch, rows):
        notice = Notice("batch-assumed", f"{stated}, on one device. For more, add a column 'world_size'.")
    elif not part and len(possible) != 1:
        others = listed(list(dict.fromkeys(name for way in ways for name in way.columns[1:])))
        message = (
            f"{stated}. The table does not show whether {column!r} includes {others}. To settle it, name it "
            "'global_batch_size' or 'per_device_batch_size'."
        )
        notice = Notice("batch-assumed", message)
    elif len(batch.columns) > 1:
        notice = Notice("derived", f"{stated}.")
    else:
        return batch
    return replace(batch, notices=(notice,))


def context_of(reading: Reading, batch: Batch | None, rows: Ints) -> int | None:
    """The tokens in a sequence, if all runs have the same: from their column, or tokens/(steps × batch)."""
    lengths = [values for _, values in _columns(reading, rows, CONTEXT)]
    if batch and batch.unit == "sequences":
        lengths += [length for name, length in _lengths(reading, batch, rows) if name not in batch.columns]
    return next((round(float(np.median(x))) for x in lengths if _is_context(x)), None)


def _numbers(reading: Reading, name: str) -> Floats:
    mark = reading.found["loss"].numbers.mark
    return read_numbers(reading.raw, name, mark).values


def _columns(reading: Reading, rows: Ints, pattern: str) -> Iterator[tuple[str, Floats]]:
    numeric = numeric_columns(reading.raw)
    for name in reading.other_columns():
        if name in numeric and says(name, pattern):
            yield name, _numbers(reading, name)[rows]


def _unit(name: str, values: Floats) -> str:
    return "tokens" if says(name, "tokens?|toks?") or typical(values) > _MOST_SEQUENCES else "sequences"


def _factor(reading: Reading, names: Sequence[str], pattern: str, rows: Ints) -> _Factor | None:
    """The first such column of whole numbers. A blank stands for 1."""
    for name in names:
        if says(name, pattern):
            values = _numbers(reading, name)
            known = values[rows][np.isfinite(values[rows])]
            if known.size and np.all((known >= 1) & (known % 1 == 0)):
                return _Factor((name,), np.nan_to_num(values, nan=1))
    return None


def _devices(reading: Reading, rows: Ints) -> _Factor | None:
    """Those that each take a share of the batch, as the devices of one model-parallel copy do not."""
    names = reading.other_columns()
    counts = [name for name in names if says(name, DEVICES)]
    copies = _factor(reading, counts, _DATA_PARALLEL, rows)
    if copies:
        return copies
    devices = _factor(reading, counts, "world", rows) or _factor(reading, counts, DEVICES, rows)
    if not devices:
        return None
    columns, values = devices.columns, devices.values
    nodes = _factor(reading, names, _NODES, rows)
    if nodes and says(columns[0], "per node|^(?:trainer )?devices"):  # Lightning's are each node's
        columns, values = columns + nodes.columns, values * nodes.values
    for name in names:
        split = _factor(reading, [name], _MODEL_PARALLEL, rows)
        if split:
            columns, values = (*columns, f"1/{name}"), values / split.values
    return _Factor(columns, values)


def _times(batch: Batch, factor: _Factor | None) -> Batch:
    if not factor or np.all(factor.values == 1):
        return batch
    return Batch(batch.columns + factor.columns, batch.values * factor.values, batch.unit)


def _follows(accumulation: Floats, batch: Floats, point: Ints) -> bool:
    """Whether each model's accumulation was set by its batch, so as to fit that batch in memory."""
    order = np.lexsort((batch, point))
    rises = np.diff(accumulation[order])[np.diff(point[order]) == 0]
    is_function = not varies_within(group(point, batch), accumulation)
    return bool(is_function and rises.any() and (rises >= 0).all() and not np.any(batch % accumulation))


def _lengths(reading: Reading, batch: Batch, rows: Ints) -> Iterator[tuple[str, Floats]]:
    """The length of a sequence, if each column in turn held the steps."""
    for name, steps in _columns(reading, rows, r"\w+"):
        with np.errstate(all="ignore"):
            length = reading.values["tokens"][rows] / (batch.values[rows] * steps)
        yield name, length


@np.errstate(all="ignore")
def _adds_up(reading: Reading, batch: Batch, rows: Ints) -> bool:
    """Whether steps × batch × context are the tokens. Any one context will do, where the table gives none."""
    contexts = [values for _, values in _columns(reading, rows, CONTEXT)]
    if batch.unit == "tokens":
        contexts = [np.ones(len(rows))]
    for name, length in _lengths(reading, batch, rows):
        if says(name, ACCUMULATION):
            continue
        if any(np.mean(abs(length - x) < (_STEADY - 1) * x) > 0.9 for x in contexts):
            return True
        if not contexts and says(name, _STEPS) and _is_context(length):
            return True
    return False


def _is_context(lengths: Floats) -> bool:
    return bool(_CONTEXTS[0] <= lengths.min() <= lengths.max() < min(_STEADY * lengths.min(), _CONTEXTS[1]))
