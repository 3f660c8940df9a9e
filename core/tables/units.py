"""Whether the counts are in plain parameters, tokens and FLOPs, and how to supply a unit that is missing."""

import math

import numpy as np

from ..arrays import Ints, Mask
from ..errors import InputError, option
from ..findings import format_flops
from ..raw.headers import CONTEXT, MULTIPLES, says
from ..raw.table import listed
from .reading import Reading, times, typical
from .table import NOUNS

# Attention and the output head put the tiniest models at about three times 6ND.
USUAL_RATIO = (0.5, 5.0)
# Leaving out embeddings, or counting idle experts, can explain this much. Only a unit explains more.
POSSIBLE_RATIO = 200.0
_UNITS = {f"{x}FLOPs": MULTIPLES[f"{x.lower()}flops"] for x in "MGTPE"} | {"PF-days": MULTIPLES["pfdays"]}
_COUNT_RANGE = {"params": (100, 1e15), "tokens": (1000, 1e18)}
# Compute-optimal runs have about 20. A missing unit is a factor of 1,000 or more.
TOKENS_PER_PARAMETER = (0.1, 10_000.0)
# The power of each given count in D/N.
_POWERS = {
    ("params", "tokens"): {"params": -1, "tokens": 1},
    ("params", "flops"): {"params": -2, "flops": 1},
    ("tokens", "flops"): {"tokens": 2, "flops": -1},
}


def are_real_counts(reading: Reading) -> bool:
    """Whether the parameters and tokens of the rows in use can be real counts."""
    unreal = _unreal_counts(reading)
    for role, problem in unreal:
        column = reading.found[role].name
        message = (
            f"{problem} Sizes from this fit are in the table's own units. {_in_the_header(column)}, "
            f"or give {option(role, times(reading.found[role], '1e6'))}."
        )
        reading.note("not-counts", message)
    return not unreal


def check_flops(reading: Reading) -> None:
    """Compare given FLOPs with 6ND. Past what any way of counting explains, refuse to go on."""
    found = reading.found
    if len(reading.counts) < 3 or not reading.used.any():
        return
    ratio, mismatch, odd = _against_6nd(reading)
    instead = f"To use 6ND instead, give {option('flops', 'none')}."
    if reading.real_counts and not 1 / POSSIBLE_RATIO < ratio < POSSIBLE_RATIO:
        unit = next((unit for unit, scale in _UNITS.items() if 0.3 < ratio * scale < 5), None)
        if unit:
            scaled = times(found["flops"], format_flops(_UNITS[unit]))
            remedy = f"It looks like {unit}. If so, say that in the header or give {option('flops', scaled)}"
        else:
            scaled = option("params", times(found["params"], "1e6"))
            remedy = f"One of the three lacks a unit. Add it to the header, or give it as in {scaled}"
        raise InputError(f"{mismatch} {remedy}. {instead}")
    if not USUAL_RATIO[0] <= ratio <= USUAL_RATIO[1]:
        reading.note("flops-mismatch", f"{mismatch} It was kept as given. {instead}")
    elif odd.any():
        reading.note("flops-mismatch", _slips(reading, odd))


def check_tokens_per_parameter(reading: Reading, finals: Ints) -> None:
    """`finals` are the runs' last rows."""
    short = _short_count(reading, finals)
    if short:
        role, factor, problem = short
        name, scale = reading.found[role].name, reading.found[role].header.scale
        raise InputError(
            f"{problem}: try {option(role, f'{name}*{factor}')}. If it is right, say so with "
            f"{option(role, f'{name}*{scale:g}')}."
        )


def check_candidates(reading: Reading) -> None:
    """The same checks, for runs yet to be made. No option applies to their table, so it must be mended."""
    if not reading.used.any():
        return
    for role, problem in _unreal_counts(reading):
        raise InputError(f"In the candidates: {problem} {_in_the_header(reading.found[role].name)}.")
    short = _short_count(reading, np.flatnonzero(reading.used))
    if short:
        role, _, problem = short
        raise InputError(
            f"In the candidates: {problem}. {_in_the_header(reading.found[role].name)}. If it is right, "
            "list all three of parameters, tokens and FLOPs."
        )
    if len(reading.counts) == 3:
        ratio, mismatch, odd = _against_6nd(reading)
        if not 1 / POSSIBLE_RATIO < ratio < POSSIBLE_RATIO:
            raise InputError(f"In the candidates: {mismatch} Put the unit that is missing in its header.")
        if odd.any():
            raise InputError(f"In the candidates: {_slips(reading, odd)}")


def _in_the_header(column: str) -> str:
    return f"Put the unit in the header, as in '{column} (millions)' or 'log10({column})'"


def _unreal_counts(reading: Reading) -> list[tuple[str, str]]:
    """The given counts that put parameters or tokens out of any real range, each with what is wrong."""
    found, values, used = reading.found, reading.values, reading.used
    if not used.any():
        return []
    unreal = []
    for role, (least, most) in _COUNT_RANGE.items():
        lower, middle = np.quantile(values[role][used], [0.25, 0.5])
        if lower < least or middle < 5 * least or middle > most:
            unreal.append(role)
    problems = []
    # A count derived from a bad one is no news.
    for role in [role for role in unreal if role in found] or unreal:
        low, high = values[role][used].min(), values[role][used].max()
        given = role if role in found else "flops"
        column = found[given].name
        subject = f"Column {column!r} runs" if role in found else f"The values derived from {column!r} run"
        problem = (
            f"{subject} from {low:.4g} to {high:.4g}, which cannot be counts of {NOUNS[role]}: perhaps "
            "they are logarithms, or a unit is missing or wrong."
        )
        problems.append((given, problem))
    return problems


def _against_6nd(reading: Reading) -> tuple[float, str, Mask]:
    """The typical C/6ND, that in words, and the rows that are far from it."""
    found, values = reading.found, reading.values
    with np.errstate(all="ignore"):
        ratios = values["flops"] / (6 * values["params"] * values["tokens"])
    ratio = typical(ratios[reading.used])
    mismatch = (
        f"Column {found['flops'].name!r} does not match 6ND from {found['params'].name!r} and "
        f"{found['tokens'].name!r}: it is typically {format_flops(ratio)} times that."
    )
    return ratio, mismatch, reading.used & ((ratios > 50 * ratio) | (ratios < ratio / 50))


def _slips(reading: Reading, rows: Mask) -> str:
    return (
        f"Column {reading.found['flops'].name!r} is more than 50 times off 6ND in rows "
        f"{listed((np.flatnonzero(rows) + 1).tolist())}. Look there for a typing slip or another unit."
    )


def _short_count(reading: Reading, finals: Ints) -> tuple[str, str, str] | None:
    """By the tokens per parameter: the count that lacks a unit, the likeliest factor, and why.

    This is for two counts taken from columns. Three are checked against 6ND, and a formula states its units.
    """
    given, found = reading.counts, reading.found
    from_columns = all(found[role].name in reading.raw.columns for role in given)
    if not (reading.real_counts and len(given) == 2 and len(finals) and from_columns):
        return None
    ratio = typical(reading.values["tokens"][finals] / reading.values["params"][finals])
    if TOKENS_PER_PARAMETER[0] <= ratio <= TOKENS_PER_PARAMETER[1] or not 0 < ratio < math.inf:
        return None
    # A unit that is left out makes a column too small, never too large.
    role, power = next((role, x) for role, x in _POWERS[given[0], given[1]].items() if (x > 0) == (ratio < 1))
    name, scale = found[role].name, found[role].header.scale
    factor = format_flops(scale * 1000.0 ** max(1, round(math.log(20 / ratio, 1000) / power)))
    if role == "tokens" and ratio > 1e-4 and scale == 1:  # it may count sequences
        factor = next((x for x in reading.other_columns() if says(x, CONTEXT)), factor)
    problem = (
        f"By {found[given[0]].name!r} and {found[given[1]].name!r}, the typical run has "
        f"{format_flops(ratio)} tokens per parameter, where about 20 is usual. Perhaps {name!r} is not in "
        f"plain {NOUNS[role]}"
    )
    return role, factor, problem
