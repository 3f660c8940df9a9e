"""The charts that experiment trackers export: TensorBoard's CSV downloads, and W&B's."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ..raw.headers import STEP, read_header, says
from ..raw.numbers import read_numbers
from ..raw.table import RawTable
from .log import Series
from .restarts import last_attempt

_DOWNLOAD = ["Wall time", "Step", "Value"]


class Chart(NamedTuple):
    axis: str
    runs: dict[str, dict[str, Series]]  # each run's series


def is_download(raw: RawTable) -> bool:
    return _filled(raw) == _DOWNLOAD


def read_chart(raw: RawTable, file: str, named: Collection[str]) -> Chart | None:
    """None for any other table."""
    names = _filled(raw)
    axis = next((name for name in names if says(name, STEP)), names[0] if names else "")
    others = [name for name in names if name != axis]
    if sum(" - " in name for name in others) > 1 and says(axis, STEP):  # a note beside the chart is no run
        others = [name for name in others if " - " in name or read_header(name).role]
    if is_download(raw):
        found = re.fullmatch(r"run[-_](.+?)-tag-(.+?)(?: \(\d+\))?\.csv(?:\.gz)?", file)
        if found and "value" not in named:
            return Chart("Step", {found[1]: {found[2]: _series(raw, "Step", "Value")}})
    # W&B names a column "RUN - METRIC", and adds two more for the band around it.
    lines = [name for name in others if not name.upper().endswith(("__MIN", "__MAX"))]
    if not lines or not all(" - " in name for name in lines) or any(x.casefold() in named for x in lines):
        return None
    runs: dict[str, dict[str, Series]] = {}
    for name in lines:
        run, _, metric = name.rpartition(" - ")
        runs.setdefault(run, {})[metric] = _series(raw, axis, name)
    alike = len(runs) > 1 and len({tuple(metrics) for metrics in runs.values()}) == 1
    return Chart(axis, runs) if alike or len(lines) < len(others) else None


def _filled(raw: RawTable) -> list[str]:
    """Its columns, but for those that a separator at the edge of each line leaves."""
    return [name for name in raw.names if not (name.startswith("#") and raw.blank(name).all())]


def _series(raw: RawTable, axis: str, name: str) -> Series:
    values = read_numbers(raw, name, small=True)
    steps = read_numbers(raw, axis, values.mark).values
    rows = np.flatnonzero(np.isfinite(steps) & ~values.missing)
    if len(np.unique(steps[rows])) == len(rows):  # with no step logged twice, there was no restart
        rows = rows[np.argsort(steps[rows])]
    return last_attempt(Series(steps[rows], values.values[rows]))
