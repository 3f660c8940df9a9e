"""What the numbers in a printed line are: by the words before each, or by a user's pattern."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from ..errors import InputError, option
from ..raw.headers import HELD_OUT, POWERS, STEP, TRAINING, read_header, says, words
from .log import is_loss
from .settings import count_role

_NUMBER = r"[-+]?(?:\d+(?:[.,]\d+)*(?:[eE][-+]?\d+)?|\.\d+|(?i:nan|inf)\b)"
NUMBER_IN_A_LINE = re.compile(rf"(?<![\w.])(?<![A-Za-z][-/])({_NUMBER})")
_BEFORE_A_NUMBER = re.compile(r"""['"]?\s*(?:[:=#]|\.{3,}|\bwill be:?)?\s*['"(\[]?(?:\w+\.?\w*\()?$""")
_BETWEEN_NAMES = re.compile(r"""[|,;:={}\[\]'"\t]|\s[->]+\s|\s\s""")
_UNIT = re.compile(r"\)|%|\s?(?:[KMBT]|[mb]illion|ms|s|sec|[KMG]i?B)\b(?!/)|k\b")
_NOUN = re.compile(
    r"\s*((?:(?:total|trainable|active|non-embedding) )?(?:param(?:eter)?s|tokens))\b(?!\s*[:=/])", re.I
)
_NOT_THE_STEP = "per|every|warm ?up|max|total|best|next|micro|accum\\w*"
_SHORT_NAMES = {"trl": "train loss", "tel": "val loss"}  # llm.c's, beside "s" for the step
_SPLIT_WORD = re.compile(r"(?<![\w/.])(?:val|valid\w*|eval\w*|test|held.?out)(?![\w/.])", re.IGNORECASE)
_ALTERNATIVE = " OR "


class Slot(NamedTuple):
    place: int  # among the numbers of its line
    name: str
    scale: float = 1.0


@dataclass(frozen=True)
class Layout:
    step: Slot | None = None
    planned: Slot | None = None  # as in "step 5/100"
    values: tuple[Slot, ...] = ()
    has_loss: bool = False
    names_a_run: bool = False  # it has a pair such as run=small


@lru_cache(maxsize=16)
def read_pattern(text: str) -> tuple[tuple[re.Pattern[str], Layout], ...]:
    """From "step {step}: * val {val_loss}", where * is any text and OR parts the layouts of other lines."""
    patterns, every_name = [], []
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
        every_name += [slot.name for slot in slots]
    if not any(layout.has_loss for _, layout in patterns):
        example = option("log_pattern", "step {step}: loss {val_loss}")
        raise InputError(f"{option('log_pattern')} needs {{val_loss}} or {{loss}}, as in {example}.")
    return tuple(patterns)


@lru_cache(maxsize=4096)
def read_layout(around: tuple[str, ...], named: frozenset[str], losses: frozenset[str]) -> Layout:
    """`around` is a line's text before, between and after its numbers."""
    slots, asides = _slots(around)
    names = [slot.name for slot in slots]
    if _SHORT_NAMES.keys() & names and not named & {"s", *_SHORT_NAMES}:
        slots = [
            slot._replace(name=(_SHORT_NAMES | {"s": "step"}).get(slot.name, slot.name)) for slot in slots
        ]
    if "loss" in "".join(around).lower():  # "loss: train 3.1, val 3.2"
        only_a_split = f"^(?:{HELD_OUT}|{TRAINING})$(?<!loss)(?<!ppl)(?<!bpb)"
        slots = [x._replace(name=f"{x.name} loss") if says(x.name, only_a_split) else x for x in slots]
    has_loss = any(is_loss(slot.name, losses) for slot in slots)
    step = _step(slots, around, has_loss)
    is_fraction = step and around[step.place + 1].strip() in ("/", "of") and step.place + 2 < len(around)
    planned = Slot(step.place + 1, "steps") if step and is_fraction else None
    # "validate step 5: loss 3.1" and "[eval] step 5, loss 3.1" are held out.
    splits = _SPLIT_WORD.findall(" ".join([*asides, step.name if step else ""]))
    split = "test" if "test" in map(str.lower, splits) else "val" if splits else None
    values = []
    for slot in slots:
        if slot is step or not slot.name:
            continue
        name = "epoch" if words(slot.name) == "epoch" else re.sub(r"(?i)^final[ _]", "", slot.name)
        if split and is_loss(name, losses) and not says(name, f"{HELD_OUT}|{TRAINING}"):
            name = f"{split} {name}"
        values.append(slot._replace(name=name))
    if not has_loss and (not planned or split):  # such as "saved step 500", or an evaluation's progress
        return Layout(values=tuple(slot for slot in values if is_fact(slot.name)))
    names_a_run = any(re.search(r"\b(?:run|name|model|size|id)\w*[:=] ?[A-Za-z]", piece) for piece in around)
    return Layout(step, None if split else planned, tuple(values), has_loss, names_a_run)


def _slots(around: Sequence[str]) -> tuple[list[Slot], list[str]]:
    """Each number's name, which may be blank; and the text that names no number."""
    slots, asides = [], []
    for place, (before, after) in enumerate(pairwise(around)):
        if place and (unit := _UNIT.match(before)):
            before = before[unit.end() :]
        if around[0].lstrip().startswith("|") and len(around) == 2:  # | name | value |
            before = before.rstrip(" |")
        *aside, name = _BETWEEN_NAMES.split(_BEFORE_A_NUMBER.sub("", before, count=1))
        name = name.strip(" (>-/*#")
        name = name if re.fullmatch(r"[A-Za-z_][\w/.@ ()%-]{0,80}", name) else ""
        unit = _UNIT.match(after)
        noun = _NOUN.match(after, unit.end() if unit else 0)
        next_is_named_so = noun and place + 2 < len(around) and not after[noun.end() :].strip()
        if noun and not next_is_named_so and not read_header(name).role and not says(name, STEP):
            aside, name = [*aside, name], noun[1].lower()  # "124M parameters"
        is_count = read_header(name).role not in (None, "loss") or says(name, STEP) or is_fact(name)
        power = POWERS.get(unit[0].strip().lower(), 0) if unit and is_count else 0
        slots.append(Slot(place, name, 10.0**power))
        asides += aside
    return slots, asides


def _step(slots: Sequence[Slot], around: Sequence[str], has_loss: bool) -> Slot | None:
    for slot in slots:
        last_word = slot.name.rpartition(" ")[2]
        if says(last_word, STEP) and not says(slot.name, f"{_NOT_THE_STEP}|checkpoint$|ckpt$"):
            return slot
    for slot in slots if has_loss else ():
        bare_fraction = not slot.name and around[slot.place + 1] == "/" and around[slot.place].endswith("[")
        if bare_fraction or says(slot.name, "^(?:s|it|steps|iters|(?:num )?updates?|batch)$"):
            return slot
    return None


def is_fact(name: str) -> bool:
    return count_role(name) in ("params", "embedding_params") or says(name, "tokens per (?:step|iter\\w*)$")
