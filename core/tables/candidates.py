"""`read_candidates`: a table of runs that could be made, which has counts and no loss."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from ..errors import InputError
from ..raw.headers import read_header
from .identify.columns import choose_counts
from .reading import Reading
from .select.frame import typed
from .sources import Source, Sources
from .table import COUNTS, NOUNS

MAX_CANDIDATES = 10_000


def read_candidates(source: Source, columns: Mapping[str, str | None]) -> pd.DataFrame:
    """`params`, `tokens` and `flops`, one of which may be NaN, and then the other columns.

    `columns` are those that the table of runs took its counts from, which win where this one has them.
    """
    raw = Sources(source).raw
    if not 0 < len(raw) <= MAX_CANDIDATES:
        raise InputError(f"There are {len(raw):,} candidates. List from 1 to {MAX_CANDIDATES:,}.")
    reading = Reading(raw, {role: raw.find(columns.get(role) or "") for role in COUNTS})
    choose_counts(reading, recounting=False)
    if len(reading.counts) < 2:
        raise InputError(
            f"Candidates need two of the columns 'params', 'tokens' and 'flops'. {raw.listing()}"
        )
    counts = {role: np.full(len(raw), np.nan) for role in COUNTS}
    for role in reading.counts:
        counts[role] = values = reading.found[role].values
        if (bad := ~((values >= 1) & (values < 1e35))).any():
            cell = raw.cell(reading.found[role].column, int(bad.argmax()))
            raise InputError(
                f"Candidate {bad.argmax() + 1} has {cell!r} for its {NOUNS[role]}. Give a count."
            )
    others = [
        name for name in reading.other_columns() if name not in counts and read_header(name).role != "loss"
    ]
    return pd.DataFrame(counts | {name: typed(raw.text(name)).to_pandas() for name in others})
