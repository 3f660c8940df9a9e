"""What the numbers in printed lines are.

A `Layout` says what the numbers of a line are, by the words before each or by the user's pattern. With
its digits made zeros, a line is the same as many others, so the words of only one of them are read.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..arrays import Floats, Ints
from ..errors import InputError, option
from ..raw.files import PATTERN_EXAMPLE
from ..raw.headers import (
    HELD_OUT,
    POWERS,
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
from ..raw.table import RawTable, read_numbers
from .log import is_loss

Bytes = NDArray[np.uint8]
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


def group_lines(text: str, hints: Hints) -> tuple[list[Lines], int]:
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
