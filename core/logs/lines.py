"""Sorting printed lines by their layout, at the speed of arrays.

With its digits made zeros, a line is the same as many others, and has its numbers at the same places.
So the words of only one line of each such kind are read.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..arrays import Floats, Ints
from ..raw.headers import read_header
from ..raw.numbers import read_numbers
from ..raw.table import RawTable
from .layouts import NUMBER_IN_A_LINE, Layout, Slot, read_layout, read_pattern
from .log import Hints

Bytes = NDArray[np.uint8]

_ESCAPES = re.compile(rb"\x1b\[[\d;?]*[A-Za-z]")
# A progress bar shows an old held-out loss beside each new step. Lines are read a byte to a character.
_BAR = re.compile(r".*(?:\d+/\d+|\dit) \[[\d:]+[^\]]*\]|.*" + "━".encode().decode("latin-1") + ".*")
_SIGNS = ("loss", "ppl", "perplex", "bpb", "nll", "entropy", "tel:", "trl:", "param", "step", "iter", "epoch")
_LONGEST_LINE = 4000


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
        if len(line) <= _LONGEST_LINE and (found := _read_line(line, named, losses)):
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
    start = bar.end() if (bar := _BAR.match(line)) else 0
    layout = read_layout(tuple(NUMBER_IN_A_LINE.split(line[start:])[::2]), named, losses)
    used = [slot.place for slot in (layout.step, layout.planned, *layout.values) if slot]
    spans = [
        (start + found.start(), start + found.end()) for found in NUMBER_IN_A_LINE.finditer(line[start:])
    ]
    return (layout, tuple(spans[: max(used) + 1])) if used else None


def _by_pattern(data: bytes, starts: Ints, pattern: str) -> Iterator[Lines]:
    text, bounds = data.decode("latin-1"), starts.tolist()
    for regex, layout in read_pattern(pattern.encode().decode("latin-1")):
        ends = (min(stop - 1, start + _LONGEST_LINE) for start, stop in pairwise(bounds))
        matches = (regex.search(text, start, stop) for start, stop in zip(bounds, ends, strict=False))
        if found := {row: match.regs[1:] for row, match in enumerate(matches) if match and match.regs[1:]}:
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
