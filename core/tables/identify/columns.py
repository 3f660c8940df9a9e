"""Which columns hold the parameters, tokens, FLOPs and loss, and their values in plain units."""

import os
import re
from collections.abc import Mapping

import numpy as np

from ...errors import InputError, option
from ...raw.headers import (
    HELD_OUT,
    LENGTH,
    SCORE,
    STEP,
    TRAINING,
    is_speed,
    loss_merit,
    loss_standing,
    read_header,
    says,
    words,
)
from ...raw.numbers import read_numbers
from ...raw.table import FILE, RawTable, listed
from ...study_format import is_study
from ..groups import group, ranges
from ..reading import Quantity, Reading, typical
from ..table import COUNTS, NOUNS
from .quantities import asked_quantity, read_column, size_pattern

# A column whose typical value is at least this is believed to be what its name suggests.
_BELIEVABLE = {"params": 1e3, "tokens": 1e5, "unique_tokens": 1e3, "flops": 1e9, "budget": 1e9}
_OWN_SIZES = " (with your own sizes)"
_MOST_LISTED, _MOST_PATTERNS = 6, 20
_UP_TO_A_NUMBER = re.compile(r"\D*(?:\d+(?:[-.]\d+(?=[MmBb]))?\D?)?")
# Named like a count and measuring something else: the role, the words, what it is, and how to convert it.
_LOOKALIKES = (
    ("params", r"[kmgt]i?b|\w*bytes", "is a size in bytes", "250000", "for megabytes of 4-byte weights"),
    ("tokens", r"[kmgt]i?b|\w+bytes", "is a size in bytes", "250000", "for megabytes, at 4 bytes a token"),
    ("tokens", "seqs|sequences|samples|examples|docs", "counts sequences", "2048", "at 2,048 tokens each"),
    ("flops", "^(?!.*(?:bwd|back)).*(?:fwd|forward)", "is the forward pass alone", "3", "for both passes"),
    ("flops", "^(?!.*(?:fwd|forward)).*(?:bwd|backward)", "is the backward pass alone", "1.5", "for both"),
)


def choose_columns(reading: Reading, *, recounting: bool) -> None:
    """Find the loss and the counts; also `budget` and `unique_tokens` where the table has them."""
    _choose(reading, "loss", last_resort=True)
    if not reading.found:
        raise InputError(_no_loss(reading))
    choose_counts(reading, recounting=recounting)
    if len(reading.counts) < 2:
        _refuse_lookalikes(reading)
    if not reading.counts:
        raise InputError(f"No column looks like parameters, tokens or FLOPs. {how_to_name(reading)}")


def choose_counts(reading: Reading, *, recounting: bool) -> None:
    found = reading.found
    for role in COUNTS:
        _choose(reading, role, recounting=recounting)
    for role in ("budget", "unique_tokens"):
        fitting = [x for x in candidates(reading, role) if believable(role, x)]
        if len(fitting := [x for x in fitting if x.name.lower() == role] or fitting) == 1:
            found[role] = fitting[0]
    if "flops" not in found and "budget" in found and not reading.asked["flops"] and _spends_budget(found):
        found["flops"] = found["budget"]
    for role in COUNTS:
        if role not in found and len(reading.counts) < 2:
            _choose(reading, role, recounting=recounting, last_resort=True)


def _choose(reading: Reading, role: str, *, recounting: bool = False, last_resort: bool = False) -> None:
    if wanted := reading.asked[role]:
        quantity = asked_quantity(reading, role, wanted)
    else:
        rivals = candidates(reading, role)
        rivals += candidates(reading, "budget") if last_resort and role == "flops" else []
        if role == "params" and recounting:  # start from all of them, so that the other count is no rival
            whole = [rival for rival in rivals if rival.header.count != "non-embedding"]
            rivals = whole if any(believable(role, rival) for rival in whole) else rivals
        quantity = _best(reading, role, rivals, last_resort)
    if quantity:
        for other in reading.found.keys() & NOUNS.keys():
            if reading.found[other].name == quantity.name:
                raise InputError(f"{option(other)} and {option(role)} both name {quantity.name!r}.")
        reading.found[role] = quantity


def _no_loss(reading: Reading) -> str:
    raw = reading.raw
    if score := next((name for name in raw.names if says(name, SCORE)), None):
        whole = 100 if np.any(read_column(reading, "loss", score).values > 1) else 1
        return (
            f"The table has no loss, and {score!r} rises with scale where a loss falls. "
            f"To fit the error rate, give {option('loss', f'{whole} - {score}')}."
        )
    likely = next((name for name in raw.names if says(name, f"^(?:{HELD_OUT}|value)$")), None)
    return f"No column looks like the loss. Name it with {option('loss', likely)}. {raw.listing()}"


def _lookalike(name: str) -> tuple[str, str, str, str, str] | None:
    role = read_header(name).role or read_header(" ".join(words(name).split()[:-1])).role
    return next((kind for kind in _LOOKALIKES if kind[0] == role and says(name, kind[1])), None)


def _refuse_lookalikes(reading: Reading) -> None:
    for name in reading.other_columns():
        if (kind := _lookalike(name)) and kind[0] not in reading.found and not reading.asked[kind[0]]:
            role, _, what, factor, when = kind
            raise InputError(
                f"Column {name!r} {what}, and so does not give a run's {NOUNS[role]}. "
                f"Convert it, as in {option(role, f'{name}*{factor}')} {when}."
            )


def how_to_name(reading: Reading) -> str:
    """How to supply the counts that were not found."""
    raw, lacking = reading.raw, [role for role in COUNTS if role not in reading.found]
    examples = []
    if "params" in lacking:
        names = [name for name in ("run", FILE) if name in raw.columns] + reading.other_columns()[-200:]
        pattern = next(filter(None, (size_pattern(raw, name) for name in names)), None)
        examples.append(option("params", pattern or _size_for_each(raw)) + ("" if pattern else _OWN_SIZES))
    if "tokens" in lacking:
        lengths = (name for pattern in (STEP, LENGTH) for name in raw.names if says(name, pattern))
        if step := next(lengths, None):
            examples.append(option("tokens", f"{step}*524288") + " (with your own tokens a step)")
        else:
            examples.append(option("tokens", "10B") + " (with your own number)")
    return (
        f"Give a column, a number or a formula with {' or '.join(map(option, lacking))}, "
        f"as in {' and '.join(examples)}. {raw.listing()}"
    )


def _size_for_each(raw: RawTable) -> str:
    """An example that gives each run its size; one number would give them all the same.

    Runs whose names begin alike, up to the first number that differs, are taken to share a size.
    """
    column = raw.find("run") or raw.find(FILE)
    labels = [label for label in raw.labels(column) if label] if column else []
    if len(labels) < 2:
        return "125M"
    if len(labels) > _MOST_LISTED:
        shared = len(os.path.commonprefix(labels).rstrip("0123456789"))  # noqa: RUF071
        starts = (label[:shared] + _UP_TO_A_NUMBER.findall(label[shared:])[0] for label in labels)
        whole = set(labels)
        labels = list(dict.fromkeys(x if x in whole else f"{x}*" for x in starts))
    pairs = [f"{label}={20 * 2 ** min(place, 9)}M" for place, label in enumerate(labels[:_MOST_PATTERNS])]
    return f"{column}:{','.join(pairs)}" + (",*=1B" if len(labels) > _MOST_PATTERNS else "")


def _spends_budget(found: Mapping[str, Quantity]) -> bool:
    """Whether each row has used up its budget, as a checkpoint on the way there has not."""
    if "params" not in found or "tokens" not in found:
        return True
    low, high = ranges(group(found["params"].values, found["budget"].values), found["tokens"].values)
    return bool(np.sum(high > 1.2 * low) <= len(low) / 2)


def candidates(reading: Reading, role: str) -> list[Quantity]:
    claimed = {reading.raw.find(name) for name in reading.asked.values() if name}
    names = [name for name in reading.raw.names if read_header(name).role == role and name not in claimed]
    quantities = [read_column(reading, role, name) for name in names if not _lookalike(name)]
    return [quantity for quantity in quantities if not _is_rate(reading.raw, quantity)]


def _is_rate(raw: RawTable, quantity: Quantity) -> bool:
    """In the logs of several runs, `tflops` is a total only if it grows as fast as the steps do."""
    step = raw.find("step") if is_speed(quantity.name) else None
    if step is None:
        return False
    steps = read_numbers(raw, step).values
    known = (steps > 0) & (quantity.values > 0)
    step_growth, growth = np.diff(np.log(steps[known])), np.diff(np.log(quantity.values[known]))
    onward = step_growth > 0
    return bool(onward.any() and np.median(growth[onward] / step_growth[onward]) < 0.5)


def believable(role: str, quantity: Quantity) -> bool:
    if role != "loss":
        return quantity.numeric and typical(quantity.values) >= _BELIEVABLE[role]
    # L is as often the number of layers.
    whole = np.array_equal(quantity.values, np.round(quantity.values), equal_nan=True)
    return quantity.numeric and (quantity.header.certainty == "named" or not whole)


def _best(reading: Reading, role: str, rivals: list[Quantity], last_resort: bool) -> Quantity | None:
    numeric = [x for x in rivals if x.numeric]
    believed = [x for x in numeric if believable(role, x)]
    likely = [x for x in believed if x.header.certainty != "vague"]
    beaten = _beaten(reading, role, likely) if len(likely) > 1 else set()
    exact = [x for x in rivals if x.name.lower() == role and x.name not in beaten]
    named = [x for x in numeric if x.header.certainty == "named" or role == "flops"]
    tiers = [[x for x in exact if x.numeric or not len(reading.raw)]]
    tiers += [[x for x in likely if x.name not in beaten], named, believed]
    if last_resort:
        tiers += [[x for x in numeric if x.header.certainty == "symbol"], numeric]
        # A column with no number in it yet (no run has finished) is still the column.
        tiers += [exact, [x for x in rivals if not x.numbers.unreadable.any()][:1]]
        tiers += [[x for x in rivals if x.header.certainty == "named"][:1]]
    if not (best := next(filter(None, tiers), None)):
        return None
    if not all(map(best[0].equals, best)):
        remedy = option(role, max(best, key=lambda rival: merit(role, rival)).name)
        if role == "params" and any(x.header.count == "non-embedding" for x in best):
            remedy += f", or give {option('count', 'all')} or {option('count', 'non-embedding')}"
        names = listed([quantity.name for quantity in best], 40)
        raise InputError(f"Several columns could be the {NOUNS[role]}: {names}. Try {remedy}.")
    # Of a loss and its perplexity, the loss has not been rounded twice.
    chosen = min(best, key=lambda quantity: bool(quantity.conversion))
    others = [x for x in likely if x.name in beaten or x.loss_unit == chosen.loss_unit]
    others = [x for x in others if not x.equals(chosen)]
    if is_study(reading.raw.names):  # its laws are in active parameters, by design
        others = [x for x in others if x.name != "total_params"]
    if others:
        instead = f"To use {listed([x.name for x in others])}, give {option(role)}."
        reading.note("other-columns", f"Took the {NOUNS[role]} from {chosen.name!r}. {instead}")
    return chosen


def _beaten(reading: Reading, role: str, rivals: list[Quantity]) -> set[str]:
    """The rivals that lose whatever their name: nearly empty, constant, or measured on the training data."""
    rows = reading.used & (np.isfinite(reading.found["loss"].values) if "loss" in reading.found else True)
    known = {x.name: x.values[rows & np.isfinite(x.values)] for x in rivals}
    # A log evaluates far less often than it trains.
    logged = role == "loss" and any(says(name, STEP) for name in reading.raw.names)
    least = 1 if logged else max(map(len, known.values())) / 2
    left = [name for name in known if len(known[name]) >= least]
    if role == "tokens":  # a small constant is the size of an evaluation or a batch
        fewest = max((known[name].min() for name in left if len(known[name])), default=0)
        left = [name for name in left if not len(x := known[name]) or np.ptp(x) or x[0] >= fewest / 10]
    elif role == "loss" and not is_study(reading.raw.names):
        held_out = [name for name in left if says(name, HELD_OUT)]
        training = f"{TRAINING}|^(?:loss|l|lm loss|ppl|perplexity|bpb)$" if held_out else TRAINING
        left = [name for name in left if name in held_out or not says(name, training)] or left
        if logged:
            best = max(map(loss_merit, left), default=None)
            left = [name for name in left if loss_merit(name) == best]
    return set(known) - set(left) if left else set()


def merit(role: str, rival: Quantity) -> tuple[float, ...]:
    """What makes a column the one to suggest."""
    name = rival.name
    if role == "loss":
        return *loss_standing(name), -len(words(name).split())
    # A part is smaller than the whole. But of a mixture of experts, only the active part costs FLOPs.
    return says(name, "active|activated|seen|trained"), says(name, "total|all"), typical(rival.values)
