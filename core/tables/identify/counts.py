"""Parameters, tokens and FLOPs: deriving the one that is absent, and checking that they can be true."""

import numpy as np

from ...errors import InputError, option
from ...quantities import format_flops
from ...raw.headers import MULTIPLES
from ...raw.table import listed
from ..reading import Reading, typical
from ..table import COUNTS, NOUNS
from .quantities import times

# Attention and the output head put the tiniest models at about three times 6ND.
USUAL_RATIO = (0.5, 5.0)
# Leaving out embeddings, or counting idle experts, can explain this much. Only a unit explains more.
POSSIBLE_RATIO = 200.0
_UNITS = {f"{x}FLOPs": MULTIPLES[f"{x.lower()}flops"] for x in "MGTPE"} | {"PF-days": MULTIPLES["pfdays"]}
_COUNT_RANGE = {"params": (100, 1e15), "tokens": (1000, 1e18)}
_FORMULAS = {"params": "N = C/(6D)", "tokens": "D = C/(6N)", "flops": "C = 6ND"}


def complete(reading: Reading) -> None:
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
    if len(reading.counts) == 1:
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


def check_counts(reading: Reading) -> bool:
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


def check_flops(reading: Reading, counts: bool) -> None:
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
    if counts and not 1 / POSSIBLE_RATIO < ratio < POSSIBLE_RATIO:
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
    elif (odd := rows & ((ratios > 50 * ratio) | (ratios < ratio / 50))).any():
        message = (
            f"Column {name!r} is more than 50 times off 6ND in rows "
            f"{listed((np.flatnonzero(odd) + 1).tolist())}. Look there for a typing slip or another unit."
        )
        reading.note("flops-mismatch", message)
