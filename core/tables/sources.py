"""Files, study folders and DataFrames, alone or several together, as one table of cells."""

import hashlib
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import InputError
from .cells import Cells, Ints, group, to_mask
from .columns import COUNTS
from .formats import load_file, load_frame
from .numbers import read_numbers
from .rows import Ledger

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame

MEASURES = (*COUNTS, "loss")
_STUDY_COLUMNS = {"run", *MEASURES, "budget", "seed", "status"}
# Two studies can give one name to different cells; these tell them apart.
_CELL_COLUMNS = (
    "run",
    "params",
    "budget",
    "seed",
    "data",
    "tokenizer",
    "model",
    "block_size",
    "batch_size",
    "lr",
)


def is_study(cells: Cells) -> bool:
    return cells.columns.keys() >= _STUDY_COLUMNS


@dataclass(frozen=True)
class _Part:
    name: str
    cells: Cells
    sha256: str | None = None
    curves: Path | None = None


class Sources:
    """The rows of every source in turn, numbered through."""

    def __init__(self, source: Source | Sequence[Source], named: Collection[str]) -> None:
        self._parts = parts = [
            _load(one, named) for one in (source if isinstance(source, list | tuple) else [source])
        ]
        if not parts:
            raise InputError("There is nothing to read. Name a table of runs or a study folder.")
        self.name = ", ".join(part.name for part in parts)
        self._shards = len(parts) > 1 and all(is_study(part.cells) for part in parts)
        self.cells, self.sha256 = parts[0].cells, parts[0].sha256
        if len(parts) > 1:
            # Separate files may be separate experiments, and a column lets that be seen and chosen.
            tables = [
                part.cells if self._shards else part.cells.labelled("file", part.name) for part in parts
            ]
            self.cells = Cells.stack(tables)
            digests = [part.sha256 for part in parts if part.sha256]
            self.sha256 = (
                hashlib.sha256("".join(digests).encode()).hexdigest() if len(digests) == len(parts) else None
            )

    def drop_repeated_runs(self, ledger: Ledger) -> None:
        """Count a cell that several shards of a study list once, from the shard that got furthest."""
        if not self._shards:
            return
        cells = self.cells
        same = group(*(cells.codes(name) for name in _CELL_COLUMNS if name in cells.columns))
        codes, labels = cells.labels("status")
        rank = np.array([{"done": 0, "pending": 2}.get(label, 1) for label in labels], int)[codes]
        order = np.lexsort((rank, same))
        best = order[np.flatnonzero(np.diff(same[order], prepend=-1))][same]
        ledger.drop(best != np.arange(len(cells)), "another folder has the same run")

    def curves(self, frame: pd.DataFrame, low: float, high: float) -> pd.DataFrame | None:
        """The logged points of the runs in `frame`, each from the folder that its row came from."""
        pieces, start = [], 0
        for part in self._parts:
            rows = frame["row"].to_numpy() - 1 - start
            mine = (rows >= 0) & (rows < len(part.cells))
            if part.curves:
                pieces.append(_curves(part, part.curves, rows[mine], frame["run"][mine], low, high))
            start += len(part.cells)
        return pd.concat(pieces, ignore_index=True) if pieces else None


def _load(source: object, named: Collection[str]) -> _Part:
    if isinstance(source, pd.DataFrame):
        return _Part("DataFrame", load_frame(source))
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"Runs are read from a path or a pandas DataFrame, not from a {type(source).__name__}."
        )
    path = Path(source).expanduser()
    if not path.is_dir():
        return _Part(path.name, *load_file(path, named))
    if not (path / "runs.csv").exists():
        raise InputError(f"{path} has no runs.csv, so it is not a study folder. Name a table inside it.")
    curves = path / "curves.csv"
    return _Part(
        path.resolve().name, *load_file(path / "runs.csv", named), curves if curves.exists() else None
    )


def _curves(
    part: _Part, path: Path, rows: Ints, names: "pd.Series[str]", low: float, high: float
) -> pd.DataFrame:
    cells, _ = load_file(path, ())
    columns = {role: cells.require(role, str(path)) for role in ("run", *MEASURES)}
    wanted = part.cells.text(part.cells.require("run", str(path.with_name("runs.csv")))).take(rows)
    place = pc.index_in(cells.text(columns["run"]), wanted)
    values = {role: read_numbers(cells, columns[role], small=role == "loss").values for role in MEASURES}
    keep = to_mask(place.is_valid()) & (values["loss"] >= low) & (values["loss"] <= high)
    for column in values.values():
        keep &= np.isfinite(column) & (column > 0)
    run = pa.array(names.tolist(), pa.string()).take(place.filter(keep)).to_pandas()
    return pd.DataFrame({"run": run, **{role: column[keep] for role, column in values.items()}})
