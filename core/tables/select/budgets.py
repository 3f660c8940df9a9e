"""Whether a stated budget can group the runs into valleys."""

import numpy as np

from ...quantities import format_flops
from ...raw.headers import read_header
from ...raw.table import listed
from ..reading import Reading, typical
from .runs import Runs

_NEAR = 1.5  # a run further than this from its budget did not spend it


def settle_budget(reading: Reading, runs: Runs, recounted: bool) -> None:
    """Leave `budget` among the values only if it is to be used, and else say why not."""
    found, used = reading.found, reading.used
    stated = [name for name in reading.other_columns() if read_header(name).role == "budget"]
    if not used.any():
        return
    if "budget" not in found:
        if stated := [name for name in stated if not reading.raw.blank(name).all()]:
            _ignore(reading, stated, "there are several" if len(stated) > 1 else "its values are not FLOPs")
        return
    name, budget = found["budget"].name, reading.values.pop("budget")
    if recounted:
        return _ignore(reading, [name], "counted this way, its runs no longer cost the same")
    spent = reading.values["flops"][runs.last]
    off = used & ~((budget > spent / _NEAR) & (budget < spent * _NEAR))
    if off.sum() > used.sum() / 2:
        with np.errstate(all="ignore"):
            ratio = typical((spent / budget)[off])
        why = f"runs typically spent {format_flops(ratio)} times it" if ratio > 0 else "it is mostly blank"
        return _ignore(reading, [name], why)
    reading.values["budget"] = np.where(off, spent, budget)
    if off.any():
        rows = listed((np.flatnonzero(off) + 1).tolist())
        message = f"In rows {rows}, {name!r} is blank or far from the run's FLOPs, which stand in for it."
        reading.note("budget", message)


def _ignore(reading: Reading, names: list[str], why: str) -> None:
    reading.note("budget", f"Runs are grouped by their FLOPs, not by the budget in {listed(names)}: {why}.")
