"""Which columns hold the loss, the counts and what a law models; and the counts that follow from them."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..arrays import Floats
from ..errors import InputError, option
from ..laws import LAW_COLUMNS
from ..laws.kind import LawColumn
from ..raw.headers import (
    CORPUS,
    HELD_OUT,
    LENGTH,
    SCORE,
    STEP,
    TRAINING,
    Count,
    is_speed,
    loss_merit,
    loss_standing,
    read_header,
    says,
    step_column,
    words,
)
from ..raw.table import FILE, RawTable, listed, read_numbers
from .reading import Quantity, Reading, asked_quantity, group, ranges, read_column, size_pattern, typical
from .table import COUNTS, NOUNS

# A column whose typical value is at least this is believed to be what its name suggests.
_BELIEVABLE = {"params": 1e3, "tokens": 1e5, "flops": 1e9, "budget": 1e9}
_MOST_LISTED = 6  # run names in an example; more than these are shortened to patterns
_MOST_PATTERNS = 20
_UP_TO_A_NUMBER = re.compile(r"\D*(?:\d+(?:[-.]\d+(?=[MmBb]))?\D?)?")
_FORMULAS = {"params": "N = C/(6D)", "tokens": "D = C/(6N)", "flops": "C = 6ND"}
_ROUNDING = 0.05  # of the embeddings' FLOPs


class _Lookalike(NamedTuple):
    """A column that is named like a count, and measures something else."""

    role: str
    pattern: str
    what: str
    factor: str  # that converts it
    when: str


_LOOKALIKES = (
    _Lookalike(
        "params", r"[kmgt]i?b|\w*bytes", "is a size in bytes", "250000", "for megabytes of 4-byte weights"
    ),
    _Lookalike(
        "tokens", r"[kmgt]i?b|\w+bytes", "is a size in bytes", "250000", "for megabytes, at 4 bytes a token"
    ),
    _Lookalike(
        "tokens", "seqs|sequences|samples|examples|docs", "counts sequences", "2048", "at 2,048 tokens each"
    ),
    _Lookalike(
        "flops", "^(?!.*(?:bwd|back)).*(?:fwd|forward)", "is the forward pass alone", "3", "for both passes"
    ),
    _Lookalike(
        "flops", "^(?!.*(?:fwd|forward)).*(?:bwd|backward)", "is the backward pass alone", "1.5", "for both"
    ),
)


class Embeddings(NamedTuple):
    params: Floats  # of each row
    origin: str  # for messages


def choose_columns(reading: Reading, *, recounting: bool) -> None:
    """Find the loss and the counts, and the budget where the table has one."""
    choose_loss(reading)
    choose_counts(reading, recounting=recounting)
    require_counts(reading)


def choose_loss(reading: Reading, skip: Collection[str] = ()) -> None:
    choose(reading, "loss", last_resort=True, skip=skip)
    if not reading.found:
        raise InputError(_no_loss(reading))


def choose_counts(reading: Reading, *, recounting: bool) -> None:
    for role in COUNTS:
        choose(reading, role, recounting=recounting)
    complete_counts(reading, recounting=recounting)


def complete_counts(reading: Reading, *, recounting: bool) -> None:
    """Find the budget. Where counts are lacking, take it for the FLOPs, and then any doubtful column."""
    found = reading.found
    _find_budget(reading)
    if "flops" not in found and "budget" in found and not reading.asked["flops"] and _spends_budget(found):
        found["flops"] = found["budget"]
    for role in COUNTS:
        if role not in found and len(reading.counts) < 2:
            choose(reading, role, recounting=recounting, last_resort=True)


def require_counts(reading: Reading) -> None:
    if len(reading.counts) < 2:
        _refuse_lookalikes(reading)
    if not reading.counts:
        raise InputError(f"No column looks like parameters, tokens or FLOPs. {how_to_name(reading)}")


def _find_budget(reading: Reading) -> None:
    """A budget is in FLOPs if it is large, or near what the runs spent."""
    counts = {role: typical(reading.found[role].values) for role in reading.counts}
    spent = counts.get("flops", 6 * counts.get("params", np.nan) * counts.get("tokens", np.nan))
    rivals = [x for x in candidates(reading, "budget") if x.numeric]
    fitting = [x for x in rivals if believable("budget", x) or typical(x.values) > spent / 10]
    fitting = [x for x in fitting if x.name.lower() == "budget"] or fitting
    if len(fitting) == 1:
        reading.found["budget"] = fitting[0]


def find_law_columns(reading: Reading, wanted: Sequence[LawColumn] = LAW_COLUMNS) -> None:
    """Take each that the table has. Of rivals that disagree, only one with the plain name is taken."""
    for column in wanted:
        rivals = []
        for name in reading.other_columns():
            is_meant = read_header(name).role == column.name or re.fullmatch(column.heading, words(name))
            if not is_meant or _lookalike(name):
                continue
            quantity = read_column(reading, column.name, name)
            values, blank = quantity.values, quantity.numbers.missing
            if quantity.numeric and column.accepts(values, values[reading.used & ~blank]):
                filled = values if column.blank is None else np.where(blank, column.blank, values)
                rivals.append(replace(quantity, values=filled))
        rivals = [x for x in rivals if x.name.lower() == column.name] or rivals
        if rivals and all(map(rivals[0].equals, rivals)):
            reading.found[column.name] = rivals[0]


def choose(
    reading: Reading,
    role: str,
    *,
    recounting: bool = False,
    last_resort: bool = False,
    skip: Collection[str] = (),
) -> None:
    """Take what the user gave for a role, or its likeliest column; as a `last_resort`, a doubtful one."""
    wanted = reading.asked[role]
    if wanted:
        take(reading, role, asked_quantity(reading, role, wanted))
        return
    rivals = candidates(reading, role, skip)
    if last_resort and role == "flops":
        rivals += candidates(reading, "budget")
    if role == "params" and recounting:  # start from all of them, so that the other count is no rival
        whole = [rival for rival in rivals if rival.header.count != "non-embedding"]
        rivals = whole if any(believable(role, rival) for rival in whole) else rivals
    take(reading, role, _best(reading, role, rivals, last_resort))


def take(reading: Reading, role: str, quantity: Quantity | None) -> None:
    if quantity:
        for other in reading.found.keys() & NOUNS.keys():
            if reading.found[other].name == quantity.name:
                raise InputError(f"{option(other)} and {option(role)} both name {quantity.name!r}.")
        reading.found[role] = quantity


def candidates(reading: Reading, role: str, skip: Collection[str] = ()) -> list[Quantity]:
    """The columns whose names suggest this role, but for those that the user gave for any."""
    claimed = {reading.raw.find(name) for name in reading.asked.values() if name}.union(skip)
    names = [name for name in reading.raw.names if read_header(name).role == role and name not in claimed]
    quantities = [read_column(reading, role, name) for name in names if not _lookalike(name)]
    return [quantity for quantity in quantities if not _is_rate(reading.raw, quantity)]


def believable(role: str, quantity: Quantity) -> bool:
    if role != "loss":
        return quantity.numeric and typical(quantity.values) >= _BELIEVABLE[role]
    # L is as often the number of layers.
    whole = np.array_equal(quantity.values, np.round(quantity.values), equal_nan=True)
    return quantity.numeric and (quantity.header.certainty == "named" or not whole)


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


def _best(reading: Reading, role: str, rivals: list[Quantity], last_resort: bool) -> Quantity | None:
    """From the first of several tiers, each less certain than the one before, that has any column."""
    numeric = [x for x in rivals if x.numeric]
    believed = [x for x in numeric if believable(role, x)]
    likely = [x for x in believed if x.header.certainty != "vague"]
    beaten = _beaten(reading, role, likely) if len(likely) > 1 else set()
    exact = [x for x in rivals if x.name.lower() == role and x.name not in beaten]
    tiers = [
        [x for x in exact if x.numeric or not len(reading.raw)],
        [x for x in likely if x.name not in beaten],
        [x for x in numeric if x.header.certainty == "named" or role == "flops"],
        believed,
    ]
    if last_resort:
        tiers += [
            [x for x in numeric if x.header.certainty == "symbol"],
            numeric,
            # A column with no number in it yet (no run has finished) is still the column.
            exact,
            [x for x in rivals if not x.numbers.unreadable.any()][:1],
            [x for x in rivals if x.header.certainty == "named"][:1],
        ]
    best = next((tier for tier in tiers if tier), None)
    if not best:
        return None
    if not all(map(best[0].equals, best)):
        remedy = option(role, max(best, key=lambda rival: _merit(role, rival)).name)
        if role == "params" and any(x.header.count == "non-embedding" for x in best):
            remedy += f", or give {option('count', 'all')} or {option('count', 'non-embedding')}"
        names = listed([quantity.name for quantity in best], 40)
        raise InputError(f"Several columns could be the {NOUNS[role]}: {names}. Try {remedy}.")
    # Of a loss and its perplexity, the loss has not been rounded twice.
    chosen = min(best, key=lambda quantity: bool(quantity.conversion))
    note_rivals(
        reading, role, chosen, [x for x in likely if x.name in beaten or x.loss_unit == chosen.loss_unit]
    )
    return chosen


def _beaten(reading: Reading, role: str, rivals: list[Quantity]) -> set[str]:
    """The rivals that lose whatever their name: sparse, constant, a corpus's size, or a training loss."""
    rows = reading.used
    if "loss" in reading.found:
        rows = rows & np.isfinite(reading.found["loss"].values)
    known = {x.name: x.values[rows & np.isfinite(x.values)] for x in rivals}
    # A log evaluates far less often than it trains.
    logged = role == "loss" and step_column(reading.raw.names)
    least = 1 if logged else max(map(len, known.values())) / 2
    left = [name for name in known if len(known[name]) >= least]
    if role == "tokens":  # a small constant is the size of an evaluation or a batch
        filled = {name: known[name] for name in left if len(known[name])}
        fewest = max((x.min() for x in filled.values()), default=0)
        small = {name for name, x in filled.items() if not np.ptp(x) and x[0] < fewest / 10}
        left = [name for name in left if name not in small]
        left = [name for name in left if not says(name, CORPUS)] or left
    elif role == "loss":
        held_out = [name for name in left if says(name, HELD_OUT)]
        training = f"{TRAINING}|^(?:loss|l|lm loss|ppl|perplexity|bpb)$" if held_out else TRAINING
        left = [name for name in left if name in held_out or not says(name, training)] or left
        if logged:
            best = max(map(loss_merit, left), default=None)
            left = [name for name in left if loss_merit(name) == best]
    return set(known) - set(left) if left else set()


def _merit(role: str, rival: Quantity) -> tuple[float, ...]:
    """What makes a column the one to suggest."""
    name = rival.name
    if role == "loss":
        return *loss_standing(name), -len(words(name).split())
    # A part is smaller than the whole. But of a mixture of experts, only the active part costs FLOPs.
    return says(name, "active|activated|seen|trained"), says(name, "total|all"), typical(rival.values)


def _spends_budget(found: Mapping[str, Quantity]) -> bool:
    """Whether each row has used up its budget, as a checkpoint on the way there has not."""
    if "params" not in found or "tokens" not in found:
        return True
    low, high = ranges(group(found["params"].values, found["budget"].values), found["tokens"].values)
    return bool(np.sum(high > 1.2 * low) <= len(low) / 2)


def note_rivals(reading: Reading, role: str, chosen: Quantity, rivals: Sequence[Quantity]) -> None:
    others = [x.name for x in rivals if not x.equals(chosen)]
    if others:
        instead = f"To use {listed(others)}, give {option(role)}."
        reading.note("other-columns", f"Took the {NOUNS[role]} from {chosen.name!r}. {instead}")


def _no_loss(reading: Reading) -> str:
    raw = reading.raw
    score = next((name for name in raw.names if says(name, SCORE)), None)
    if score:
        whole = 100 if np.any(read_column(reading, "loss", score).values > 1) else 1
        return (
            f"The table has no loss, and {score!r} rises with scale where a loss falls. "
            f"To fit the error rate, give {option('loss', f'{whole} - {score}')}."
        )
    likely = next((name for name in raw.names if says(name, f"^(?:{HELD_OUT}|value)$")), None)
    return f"No column looks like the loss. Name it with {option('loss', likely)}. {raw.listing()}"


def _lookalike(name: str) -> _Lookalike | None:
    role = read_header(name).role or read_header(" ".join(words(name).split()[:-1])).role
    return next((kind for kind in _LOOKALIKES if kind.role == role and says(name, kind.pattern)), None)


def _refuse_lookalikes(reading: Reading) -> None:
    for name in reading.other_columns():
        kind = _lookalike(name)
        if kind and kind.role not in reading.found and not reading.asked[kind.role]:
            raise InputError(
                f"Column {name!r} {kind.what}, and so does not give a run's {NOUNS[kind.role]}. "
                f"Convert it, as in {option(kind.role, f'{name}*{kind.factor}')} {kind.when}."
            )


def how_to_name(reading: Reading) -> str:
    """How to supply the counts that were not found."""
    raw = reading.raw
    lacking = [role for role in COUNTS if role not in reading.found]
    examples = []
    if "params" in lacking:
        names = [name for name in ("run", FILE) if name in raw.columns] + reading.other_columns()[-200:]
        pattern = next(filter(None, (size_pattern(raw, name) for name in names)), None)
        if pattern:
            examples.append(option("params", pattern))
        else:
            examples.append(option("params", _size_for_each(raw)) + " (with your own sizes)")
    if "tokens" in lacking:
        lengths = (name for pattern in (STEP, LENGTH) for name in raw.names if says(name, pattern))
        step = next(lengths, None)
        if step:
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


def derive_counts(reading: Reading) -> None:
    """Derive the other counts, which stay NaN where only one is known. A given value is never replaced."""
    found, values, size = reading.found, reading.values, len(reading.raw)
    values |= {role: quantity.values for role, quantity in found.items()}
    N, D, C = (found[role].values if role in found else np.full(size, np.nan) for role in COUNTS)
    with np.errstate(all="ignore"):
        derived = {"params": C / (6 * D), "tokens": C / (6 * N), "flops": 6 * N * D}
        # Gaps in a column are filled the way its other rows count, or they would fall between budgets.
        ratio = typical(C / derived["flops"]) if len(reading.counts) == 3 else 1.0
    ratio = ratio if ratio > 0 else 1.0
    for quantity in {x.name: x for x in found.values() if x.conversion}.values():
        reading.note("converted", f"Column {quantity.name!r} {quantity.conversion}.")
    if len(reading.counts) < 2:
        values |= {"params": N, "tokens": D, "flops": C}
        return
    for role in COUNTS:
        if role not in found:
            values[role] = derived[role]
            reading.note("derived", f"The table gives no {NOUNS[role]}, so they come from {_FORMULAS[role]}.")
            continue
        gaps = found[role].numbers.missing & np.isfinite(derived[role])
        filled = derived[role] * (ratio if role == "flops" else 1 / ratio)
        values[role] = np.where(gaps, filled, found[role].values)
        if gaps.any():
            message = (
                f"Column {found[role].name!r} is blank in {gaps.sum():,} of {size:,} rows. "
                f"There it was derived from C = {6 * ratio:.3g}ND, as holds in the other rows."
            )
            reading.note("derived", message)


def find_embeddings(reading: Reading) -> None:
    """Add `embedding_params`, and `other_params`: the parameters counted the other way."""
    found, size = reading.found, reading.found.get("params")
    others = []
    if size:
        others = [x for x in candidates(reading, "params") if x.header.count != size.header.count]
        others = [x for x in others if believable("params", x) and not x.equals(size)]
    tables = [x for x in candidates(reading, "embedding_params") if x.numeric]
    for role, rivals in ("embedding_params", tables), ("other_params", others):
        if not all(rivals[0].equals(x) for x in rivals):
            names = listed([x.name for x in rivals])
            raise InputError(f"Several columns could give the size of the embeddings: {names}. Keep one.")
        if rivals:
            found[role] = rivals[0]
    if size and others and "tokens" not in found and not reading.asked["params"]:
        raise InputError(
            f"The tokens must come from the FLOPs, which could be 6ND by {size.name!r} or by "
            f"{others[0].name!r}. Say which with {option('params')} as well."
        )


def stated_count(found: dict[str, Quantity]) -> Count | None:
    """The count that the headers say the parameters column holds."""
    stated = found["params"].header.count if "params" in found else None
    if stated is None and "other_params" in found:
        return "non-embedding" if found["other_params"].header.count == "all" else "all"
    return stated


def stated_embeddings(reading: Reading) -> Embeddings | None:
    """From the columns that `find_embeddings` found."""
    other, given = reading.found.get("other_params"), reading.found.get("embedding_params")
    if other:
        surplus = reading.values["params"] - other.values
        return Embeddings(surplus if stated_count(reading.found) == "all" else -surplus, repr(other.name))
    return Embeddings(given.values, repr(given.name)) if given else None


def recount(reading: Reading, count: Count | None, known: Embeddings | None) -> None:
    """Count parameters and FLOPs with the embeddings (Hoffmann et al. 2022) or without (Kaplan et al. 2020).

    Each embedding parameter costs a token 6 FLOPs in the output head.
    """
    if count is None or not reading.used.any():
        return
    N, D, C = (reading.values[role] for role in COUNTS)
    given = stated_count(reading.found) or "all"
    if known is None:
        if count == given:
            return
        example = "params_total" if count == "all" else "params_no_embed"
        raise InputError(
            f"{option('count', count)} needs the size of the embeddings: a column such as "
            f"'embedding_params' or {example!r}, or a study's folder. {reading.raw.listing()}"
        )
    embeddings, origin = known
    whole, body = (N, N - embeddings) if given == "all" else (N + embeddings, N)
    if count != given:
        sound = (embeddings >= 0) & (body > 0) & np.isfinite(whole)
        if not sound[reading.used].any():
            raise InputError(
                f"{option('count', count)}: by {origin}, the embeddings are blank, negative or more than "
                "all the parameters. If a column leaves them out, put 'non-embedding' in its header."
            )
        reading.drop(~sound, f"{origin} gives no count of the embeddings")

    with np.errstate(all="ignore"):
        if count == "non-embedding":
            # The floor is for FLOPs that never paid for the embeddings, or for only one of two tables.
            flops = np.fmax(C - 6 * embeddings * D, 6 * body * D)
        else:
            # FLOPs above the bare 6ND count something more, and the head is what people add first.
            paid = typical(((C / (6 * D) - body) / embeddings)[reading.used])
            flops = 6 * whole * D if abs(paid) < _ROUNDING else C
        changed = count != given or (abs(flops / C - 1) > 1e-9)[reading.used].any()
    if changed:
        verb = "include" if count == "all" else "leave out"
        message = f"Parameters and FLOPs {verb} the embeddings and the output head, sized by {origin}."
        reading.note("count", message)
    reading.recounted = {"params": whole if count == "all" else body, "flops": flops}
