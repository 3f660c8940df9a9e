"""Counting parameters with their embeddings (Hoffmann et al. 2022) or without (Kaplan et al. 2020)."""

import numpy as np

from ...arrays import Floats
from ...errors import InputError, option
from ...raw.headers import Count
from ...raw.numbers import read_numbers
from ...raw.table import listed
from ...study_format import is_study
from ..reading import Quantity, Reading, typical
from .columns import believable, candidates

_ROUNDING = 0.05  # of the embeddings' FLOPs


def find_embeddings(reading: Reading) -> None:
    """Add `embedding_params`, and `other_params`: the parameters counted the other way."""
    found, size = reading.found, reading.found.get("params")
    others = [x for x in candidates(reading, "params") if size and x.header.count != size.header.count]
    others = [x for x in others if size and believable("params", x) and not x.equals(size)]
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


def recount(reading: Reading, count: Count | None) -> tuple[Floats, Floats]:
    """The parameters and FLOPs with embeddings or without. Each costs a token 6 FLOPs in the output head."""
    N, D, C = (reading.values[role] for role in ("params", "tokens", "flops"))
    if count is None or not reading.used.any():
        return N, C
    given = stated_count(reading.found) or "all"
    embeddings, origin = _embeddings(reading)
    if embeddings is None:
        if count == given:
            return N, C
        example = "params_total" if count == "all" else "params_no_embed"
        raise InputError(
            f"{option('count', count)} needs the size of the embeddings: a column such as "
            f"'embedding_params' or {example!r}, or a study's folder. {reading.raw.listing()}"
        )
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
            counted = body, np.fmax(C - 6 * embeddings * D, 6 * body * D)
        else:
            # FLOPs above the bare 6ND count something more, and the head is what people add first.
            paid = typical(((C / (6 * D) - body) / embeddings)[reading.used])
            counted = whole, 6 * whole * D if abs(paid) < _ROUNDING else C
        changed = count != given or (abs(counted[1] / C - 1) > 1e-9)[reading.used].any()
    if changed:
        verb = "include" if count == "all" else "leave out"
        message = f"Parameters and FLOPs {verb} the embeddings and the output head, sized by {origin}."
        reading.note("count", message)
    return counted


def _embeddings(reading: Reading) -> tuple[Floats | None, str]:
    """Each row's embedding parameters if the table shows them, and what they came from."""
    raw, found, N = reading.raw, reading.found, reading.values["params"]
    if other := found.get("other_params"):
        return (N - other.values) * (1 if stated_count(found) == "all" else -1), repr(other.name)
    given = found.get("embedding_params")
    # Only a study's embeddings are known to be one tied table. A user's own model states no such thing.
    if is_study(raw.names) and {"vocab_size", "d_model"} <= raw.columns.keys():
        tied = read_numbers(raw, "vocab_size").values * read_numbers(raw, "d_model").values
        if "model" in raw.columns:
            tied[~raw.blank("model")] = np.nan
        if given:
            return np.where(given.numbers.missing, tied, given.values), repr(given.name)
        if np.isfinite(tied).any():
            return tied, "vocab_size × d_model"
    return (given.values, repr(given.name)) if given else (None, "")
