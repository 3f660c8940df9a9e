"""Whether the counts are in plain parameters, tokens and FLOPs, and how to supply a unit that is missing."""

import math

import numpy as np

from ..errors import InputError, option
from ..findings import format_flops
from ..raw.headers import MULTIPLES, says
from ..raw.table import listed
from .reading import Reading, times, typical
from .table import NOUNS
from .trials import Trials

# Attention and the output head put the tiniest models at about three times 6ND.
USUAL_RATIO = (0.5, 5.0)
# Leaving out embeddings, or counting idle experts, can explain this much. Only a unit explains more.
POSSIBLE_RATIO = 200.0
_UNITS = {f"{x}FLOPs": MULTIPLES[f"{x.lower()}flops"] for x in "MGTPE"} | {"PF-days": MULTIPLES["pfdays"]}
_COUNT_RANGE = {"params": (100, 1e15), "tokens": (1000, 1e18)}
# Compute-optimal runs have about 20. A missing unit is a factor of 1,000 or more.
TOKENS_PER_PARAMETER = (0.1, 10_000.0)
_SEQUENCE_LENGTH = r"(?:seq|sequence|context|ctx|block) ?(?:len|length|size)"
# The power of each given count in D/N.
_POWERS = {
    ("params", "tokens"): {"params": -1, "tokens": 1},
    ("params", "flops"): {"params": -2, "flops": 1},
    ("tokens", "flops"): {"tokens": 2, "flops": -1},
}


def are_real_counts(reading: Reading) -> bool:
    """Whether the parameters and tokens of the rows in use can be real counts."""
    found, values, used = reading.found, reading.values, reading.used
    if not used.any():
        return True
    unreal = []
    for role, (least, most) in _COUNT_RANGE.items():
        lower, middle = np.quantile(values[role][used], [0.25, 0.5])
        if lower < least or middle < 5 * least or middle > most:
            unreal.append(role)
    # A count derived from a bad one is no news.
    for role in [role for role in unreal if role in found] or unreal:
        low, high = values[role][used].min(), values[role][used].max()
        given = role if role in found else "flops"
        column = found[given].name
        subject = f"Column {column!r} runs" if role in found else f"The values derived from {column!r} run"
        message = (
            f"{subject} from {low:.4g} to {high:.4g}, which cannot be counts of {NOUNS[role]}: perhaps "
            "they are logarithms, or a unit is missing or wrong. Sizes from this fit are in the table's own "
            f"units. Put the unit in the header, as in '{column} (millions)' or 'log10({column})', "
            f"or give {option(given, times(found[given], '1e6'))}."
        )
        reading.note("not-counts", message)
    return not unreal


def check_flops(reading: Reading) -> None:
    """Compare given FLOPs with 6ND. Past what any way of counting explains, refuse to go on."""
    found, values, rows = reading.found, reading.values, reading.used
    if len(reading.counts) < 3 or not rows.any():
        return
    with np.errstate(all="ignore"):
        ratios = values["flops"] / (6 * values["params"] * values["tokens"])
    ratio, name = typical(ratios[rows]), found["flops"].name
    mismatch = (
        f"Column {name!r} does not match 6ND from {found['params'].name!r} and {found['tokens'].name!r}: "
        f"it is typically {format_flops(ratio)} times that."
    )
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
        return
    odd = rows & ((ratios > 50 * ratio) | (ratios < ratio / 50))
    if odd.any():
        message = (
            f"Column {name!r} is more than 50 times off 6ND in rows "
            f"{listed((np.flatnonzero(odd) + 1).tolist())}. Look there for a typing slip or another unit."
        )
        reading.note("flops-mismatch", message)


def check_tokens_per_parameter(trials: Trials) -> None:
    """Of two counts taken from columns. Three are checked against 6ND, and a formula states its own units."""
    reading, finals = trials.reading, trials.kept_rows
    given, found = reading.counts, reading.found
    from_columns = all(found[role].name in reading.raw.columns for role in given)
    if not (reading.real_counts and len(given) == 2 and len(finals) and from_columns):
        return
    ratio = typical(reading.values["tokens"][finals] / reading.values["params"][finals])
    if TOKENS_PER_PARAMETER[0] <= ratio <= TOKENS_PER_PARAMETER[1] or not 0 < ratio < math.inf:
        return
    # A unit that is left out makes a column too small, never too large.
    role, power = next((role, x) for role, x in _POWERS[given[0], given[1]].items() if (x > 0) == (ratio < 1))
    name, scale = found[role].name, found[role].header.scale
    factor = format_flops(scale * 1000.0 ** max(1, round(math.log(20 / ratio, 1000) / power)))
    if role == "tokens" and ratio > 1e-4 and scale == 1:  # it may count sequences
        factor = next((x for x in reading.other_columns() if says(x, _SEQUENCE_LENGTH)), factor)
    raise InputError(
        f"By {found[given[0]].name!r} and {found[given[1]].name!r}, the typical run has "
        f"{format_flops(ratio)} tokens per parameter, where about 20 is usual. Perhaps {name!r} is not in "
        f"plain {NOUNS[role]}: try {option(role, f'{name}*{factor}')}. If it is right, say so with "
        f"{option(role, f'{name}*{scale:g}')}."
    )
