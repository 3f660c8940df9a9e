"""Printed lines as a log: a line with a step and a loss is a point, whatever stands around them.

A `Layout` says what the numbers of a line are, by the words before each or by the user's pattern. With
its digits made zeros, a line is the same as many others, so the words of only one of them are read.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..arrays import Floats, Ints, Mask
from ..errors import InputError, option
from ..raw.files import PATTERN_EXAMPLE
from ..raw.headers import (
    HELD_OUT,
    POWERS,
    SEED,
    STEP,
    TRAINING,
    Hints,
    count_role,
    loss_standing,
    meaning,
    read_header,
    says,
    words,
)
from ..raw.table import RawTable, filled_forward, read_numbers
from .log import Log, RunConfig, Series, is_loss
from .restarts import Points, fresh_starts, series_of, through_epochs
from .rows import tidy
from .trainers import as_the_trainer_means

Bytes = NDArray[np.uint8]

_COARSEST = 0.05  # the most by which a printed count may have been rounded, as a share of itself
_CLOSING_LINES = 10  # at the end of an output with no steps, within which a loss is the last word

_ESCAPES = re.compile(rb"\x1b\[[\d;?]*[A-Za-z]")
# A progress bar shows an old held-out loss beside each new step. Lines are read a byte to a character.
_BAR = re.compile(r".*(?:\d+/\d+|\dit) \[[\d:]+[^\]]*\]|.*" + "━".encode().decode("latin-1") + ".*")
_SIGNS = ("loss", "ppl", "perplex", "bpb", "nll", "entropy", "tel:", "trl:", "param", "step", "iter", "epoch")
_LONGEST_LINE = 4000

# The words around a line's numbers.
_NUMBER = r"[-+]?(?:\d+(?:[.,]\d+)*(?:[eE][-+]?\d+)?|\.\d+|(?i:nan|inf)\b)"
_NUMBER_IN_A_LINE = re.compile(rf"(?<![\w.])(?<![A-Za-z][-/])({_NUMBER})")
_BEFORE_A_NUMBER = re.compile(r"""['"]?\s*(?:[:=#]|\.{3,}|\bwill be:?)?\s*['"(\[]?(?:\w+\.?\w*\()?$""")
_BETWEEN_NAMES = re.compile(r"""[|,;:={}\[\]'"\t]|\s[->]+\s|\s\s""")
_UNIT = re.compile(r"\)|%|\s?(?:[KMBT]|[mb]illion|ms|s|sec|[KMG]i?B)\b(?!/)|k\b")
_PART = r"total|trainable|active|activated|non[- ]?embedding|embeddings?"
_NOUN = re.compile(rf"(?i)\s*((?:(?:{_PART}) )?(?:param(?:eter)?s|tokens))\b(?!\s*[:=/])")
_PART_AFTER = re.compile(rf"(?i)(?: param(?:eter)?s)?\s*\(?({_PART})\s*(?:[),;]|$)")
_ONLY_A_SPLIT = f"^(?:{HELD_OUT}|{TRAINING})$(?<!loss)(?<!ppl)(?<!bpb)"
_NOT_THE_STEP = "per|every|warm ?up|max|total|best|next|micro|accum\\w*"
_SHORT_NAMES = {"trl": "train loss", "tel": "val loss"}  # llm.c's, beside "s" for the step
_SPLIT_WORD = re.compile(r"(?<![\w/.])(?:val|valid\w*|eval\w*|test|held.?out)(?![\w/.])", re.IGNORECASE)
_ALTERNATIVE = " OR "


class Slot(NamedTuple):
    place: int  # among the numbers of its line
    name: str
    scale: float = 1.0
    follows: bool = False  # its name comes after it, as in "124M parameters"


@dataclass(frozen=True)
class Layout:
    step: Slot | None = None
    planned: Slot | None = None  # as in "step 5/100"
    values: tuple[Slot, ...] = ()
    has_loss: bool = False
    held_out: bool = False  # the whole line is
    names_a_run: bool = False  # it has a pair such as run=small

    @property
    def is_point(self) -> bool:
        """Whether it is of the run's progress, and not a fact such as its size."""
        return bool(self.step or self.has_loss)


class Lines(NamedTuple):
    """The lines of one layout."""

    layout: Layout
    rows: Ints  # rising
    spans: Ints  # where in `text` each number starts and stops, by line and number
    text: pa.Buffer

    def cells(self, slot: Slot) -> pa.Array:
        return _pieces(self.text, self.spans[:, slot.place].ravel(), pa.string())[::2]

    def read(self, slot: Slot) -> Floats:
        small = read_header(slot.name).role == "loss"
        cells = RawTable([slot.name or "step"], [self.cells(slot)])
        return read_numbers(cells, cells.names[0], small=small).values * slot.scale


def read_printed(text: str, hints: Hints, one_run: bool) -> list[Log]:
    """A log for each time that training began from its first step, in order.

    Unless the text is known to be `one_run`, it must have steps, and no line may name its own run.
    """
    groups, lines = _group_lines(text, hints)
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


def _group_lines(text: str, hints: Hints) -> tuple[list[Lines], int]:
    """The lines that say anything of a run, and how many lines there are in all."""
    data = text.replace("\N{NO-BREAK SPACE}", " ").encode(errors="replace") + b"\n"
    data = _ESCAPES.sub(b"", data) if b"\x1b" in data else data
    codes = np.frombuffer(data, np.uint8)
    starts = np.append(0, np.flatnonzero((codes == ord("\n")) | (codes == ord("\r"))) + 1)
    groups = list(_by_rule(data, starts, hints))
    if hints.pattern:  # beside which the rule only adds what the run says of its size
        facts = [group for group in groups if not group.layout.is_point]
        groups = [*_by_pattern(data, starts, hints.pattern), *facts]
    return groups, len(starts) - 1


def _by_rule(data: bytes, starts: Ints, hints: Hints) -> Iterator[Lines]:
    zeroed = pa.py_buffer(_with_zeros(np.frombuffer(data, np.uint8)))
    kinds = _pieces(zeroed, starts, pa.binary()).dictionary_encode()
    kind_of_line = kinds.indices.to_numpy()
    named, losses = frozenset(hints.named), frozenset(hints.losses)
    spans_by_layout: dict[Layout, dict[int, tuple[tuple[int, int], ...]]] = defaultdict(dict)
    for kind, line in enumerate(kinds.dictionary.to_pylist()):
        found = _read_line(line, named, losses) if len(line) <= _LONGEST_LINE else None
        if found:
            spans_by_layout[found[0]][kind] = found[1]
    order = np.argsort(kind_of_line, kind="stable")
    bounds = np.searchsorted(kind_of_line[order], np.arange(len(kinds.dictionary) + 1))
    for layout, spans in spans_by_layout.items():
        rows = np.sort(np.concatenate([order[bounds[kind] : bounds[kind + 1]] for kind in spans]))
        within = np.array(list(spans.values()))[np.searchsorted(list(spans), kind_of_line[rows])]
        yield Lines(layout, rows, starts[rows, None, None] + within, pa.py_buffer(data))


@lru_cache(maxsize=16_384)
def _read_line(
    zeroed: bytes, named: frozenset[str], losses: frozenset[str]
) -> tuple[Layout, tuple[tuple[int, int], ...]] | None:
    """Its layout, and the places of the numbers that this has a use for."""
    line = zeroed.decode("latin-1").rstrip("\r\n")
    lowered = line.lower()
    if not any(sign in lowered for sign in (*_SIGNS, *losses)):
        return None
    bar = _BAR.match(line)
    start = bar.end() if bar else 0
    layout = _read_layout(tuple(_NUMBER_IN_A_LINE.split(line[start:])[::2]), named, losses)
    used = [slot.place for slot in (layout.step, layout.planned, *layout.values) if slot]
    spans = [(start + x.start(), start + x.end()) for x in _NUMBER_IN_A_LINE.finditer(line[start:])]
    return (layout, tuple(spans[: max(used) + 1])) if used else None


def _by_pattern(data: bytes, starts: Ints, pattern: str) -> Iterator[Lines]:
    text, bounds = data.decode("latin-1"), starts.tolist()
    for regex, layout in read_pattern(pattern.encode().decode("latin-1")):
        ends = (min(stop - 1, start + _LONGEST_LINE) for start, stop in pairwise(bounds))
        matches = (regex.search(text, start, stop) for start, stop in zip(bounds, ends, strict=False))
        found = {row: match.regs[1:] for row, match in enumerate(matches) if match and match.regs[1:]}
        if found:
            yield Lines(layout, np.array(list(found)), np.array(list(found.values())), pa.py_buffer(data))


def _with_zeros(codes: Bytes) -> Bytes:
    """Each digit as a zero, but for those in names such as c4, top-1 and blocks.0."""
    is_digit = codes - np.uint8(ord("0")) < 10
    zeroed = np.where(is_digit, np.uint8(ord("0")), codes)
    firsts = np.flatnonzero(is_digit[1:] & ~is_digit[:-1]) + 1
    before, further = codes[firsts - 1], codes[firsts - 2]
    joined = np.isin(before, np.frombuffer(b"-/.", np.uint8)) & _is_letter(further)
    places = firsts[_is_letter(before) | (before == ord("_")) | joined]
    for _ in range(4):  # longer runs of digits are ids and hashes, which name no series
        zeroed[places] = codes[places]
        places = places[is_digit[places + 1]] + 1
    return zeroed


def _is_letter(codes: Bytes) -> NDArray[np.bool_]:
    return (codes | 32) - np.uint8(ord("a")) < 26


def _pieces(text: pa.Buffer, bounds: Ints, kind: pa.DataType) -> pa.Array:
    """What lies between each bound and the next, with nothing copied."""
    return pa.Array.from_buffers(kind, len(bounds) - 1, [None, pa.py_buffer(bounds.astype(np.int32)), text])


@lru_cache(maxsize=16)
def read_pattern(text: str) -> tuple[tuple[re.Pattern[str], Layout], ...]:
    """From "step {step}: * val {val_loss}", where * is any text and OR parts the layouts of other lines."""
    patterns = []
    for template in text.split(_ALTERNATIVE):
        pieces = re.split(r"\{([^{}]+)\}", template.strip())
        literals = [r"\s*".join(map(re.escape, re.split(r"\s+", piece))) for piece in pieces[::2]]
        regex = rf"\s*(?<![\d.])((?>{_NUMBER}))".join(literals).replace(r"\*", ".*?")
        slots = [Slot(place, name.strip()) for place, name in enumerate(pieces[1::2])]
        step = next((slot for slot in slots if says(slot.name, STEP)), None)
        planned = next((slot for slot in slots if slot.name == "steps"), None)
        values = tuple(slot for slot in slots if slot not in (step, planned))
        has_loss = any(read_header(slot.name).role == "loss" for slot in values)
        patterns.append((re.compile(regex), Layout(step, planned, values, has_loss)))
    if not any(layout.has_loss for _, layout in patterns):
        raise InputError(f"{option('log_pattern')} needs {{val_loss}} or {{loss}}, as in {PATTERN_EXAMPLE}.")
    return tuple(patterns)


@lru_cache(maxsize=4096)
def _read_layout(around: tuple[str, ...], named: frozenset[str], losses: frozenset[str]) -> Layout:
    """`around` is a line's text before, between and after its numbers."""
    slots, asides = _slots(around)
    names = [slot.name for slot in slots]
    if _SHORT_NAMES.keys() & names and not named & {"s", *_SHORT_NAMES}:
        slots = [
            slot._replace(name=(_SHORT_NAMES | {"s": "step"}).get(slot.name, slot.name)) for slot in slots
        ]
    for slot in slots:
        if says(slot.name, _ONLY_A_SPLIT) and "loss" in "".join(around[: slot.place + 1]).lower():
            slots[slot.place] = slot._replace(name=f"{slot.name} loss")  # "loss: train 3.1, val 3.2"
        elif says(slot.name, _ONLY_A_SPLIT):
            asides.append(slot.name)
    has_loss = any(is_loss(slot.name, losses) for slot in slots)
    step = _step(slots, around, has_loss)
    aside = " ".join([*asides, step.name if step else ""])
    # "validate step 5: loss 3.1" and "[eval] step 5, loss 3.1" are held out.
    splits = [word.lower() for word in _SPLIT_WORD.findall(aside)]
    split = None
    if splits:
        split = "test" if "test" in splits else "val"
    looks_back = says(aside, "best")  # "best checkpoint: step 800, val loss 3.1"
    values = []
    for slot in slots:
        if slot is step or not slot.name:
            continue
        name = re.sub(r"(?i)^final[ _]", "", slot.name)
        if is_loss(name, losses):
            name = f"{split} {name}" if split and not says(name, f"{HELD_OUT}|{TRAINING}") else name
            name = f"best {name}" if looks_back else name
        elif words(name) == "epoch":
            name = "epoch"
            if _is_fraction(slot, around):
                values.append(Slot(slot.place + 1, "epochs"))
        values.append(slot._replace(name=name))
    planned = Slot(step.place + 1, "steps") if step and _is_fraction(step, around) else None
    if not has_loss and (not planned or split):  # such as "saved step 500", or an evaluation's progress
        return Layout(values=tuple(x for x in values if _is_fact(x.name) or x.name in ("epoch", "epochs")))
    if all(loss_standing(x.name).held_out for x in values if is_loss(x.name, losses)) and has_loss:
        is_result = any(read_header(x.name).role == "params" for x in values)
        values = [x for x in values if not _may_count_the_evaluation(x, bool(step) or is_result)]
    if looks_back or not step:
        return Layout(values=tuple(values), has_loss=True)
    names_a_run = any(re.search(r"\b(?:run|name|model|size|id)\w*[:=] ?[A-Za-z]", piece) for piece in around)
    return Layout(step, planned, tuple(values), has_loss, bool(split), names_a_run)


def _may_count_the_evaluation(slot: Slot, is_of_the_run: bool) -> bool:
    """As in "val loss 3.1 (51,200 tokens)"."""
    if read_header(slot.name).role != "tokens" or says(slot.name, "seen|train\\w*|consumed"):
        return False
    return slot.follows or not is_of_the_run


def _is_fraction(slot: Slot, around: Sequence[str]) -> bool:
    return around[slot.place + 1].strip() in ("/", "of") and slot.place + 2 < len(around)


def _slots(around: Sequence[str]) -> tuple[list[Slot], list[str]]:
    """Each number's name, which may be blank; and the text that names no number."""
    slots, asides = [], []
    is_of_params = "param" in "".join(around).lower()
    for place, (before, after) in enumerate(pairwise(around)):
        if place and (unit := _UNIT.match(before)):
            before = before[unit.end() :]
        if around[0].lstrip().startswith("|") and len(around) == 2:  # | name | value |
            before = before.rstrip(" |")
        *aside, name = _BETWEEN_NAMES.split(_BEFORE_A_NUMBER.sub("", before, count=1))
        name = name.strip(" (>-/*#")
        name = name if re.fullmatch(r"[A-Za-z_][\w/.@ ()%-]{0,80}", name) else ""
        unit = _UNIT.match(after)
        rest = after[unit.end() :] if unit else after
        noun, header = _NOUN.match(rest), read_header(name)
        names_the_next = noun and place + 2 < len(around) and not rest[noun.end() :].strip()
        is_named = (header.role and header.certainty == "named") or says(name, STEP)
        follows = bool(noun and not names_the_next and not is_named)
        if is_of_params and (part := _PART_AFTER.match(rest)):  # "10M params (5M non-embedding)"
            name = f"{part[1]} params"
        elif noun and follows:  # "124M parameters", or "Embedding: 2M parameters"
            part_before = re.search(rf"(?i)\b(?:{_PART})$", name)
            aside.append(name)
            name = f"{part_before[0]} {noun[1]}" if part_before else noun[1].lower()
        is_count = read_header(name).role not in (None, "loss") or says(name, STEP) or _is_fact(name)
        if is_count and after.startswith("%"):
            name = ""
        power = POWERS.get(unit[0].strip().lower(), 0) if unit and is_count else 0
        slots.append(Slot(place, name, 10.0**power, follows))
        asides += aside
    return slots, asides


def _step(slots: Sequence[Slot], around: Sequence[str], has_loss: bool) -> Slot | None:
    """The number that is the step. Where a line has an iteration too, that is a part of a step."""
    named = [
        slot
        for slot in slots
        if says(slot.name.rpartition(" ")[2], STEP)
        and not says(slot.name, f"{_NOT_THE_STEP}|checkpoint$|ckpt$")
    ]
    if named:
        return max(named, key=lambda slot: (says(slot.name, "global"), says(slot.name, "step")))
    if not has_loss:
        return None
    for slot in slots:
        is_bare = not slot.name or says(slot.name, _ONLY_A_SPLIT)
        in_brackets = around[slot.place].endswith(("[", "(")) and _is_fraction(slot, around)
        if (is_bare and in_brackets) or says(slot.name, "^(?:s|it|steps|iters|(?:num )?updates?|batch)$"):
            return slot
    return None


def _is_fact(name: str) -> bool:
    """Whether it is one of the things that a run says of itself before it trains."""
    is_size = count_role(name) in ("params", "embedding_params")
    is_length = meaning(name) == "steps" and words(name) != "steps"
    return is_size or is_length or says(name, "tokens per (?:step|iter\\w*)$")
