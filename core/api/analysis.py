"""`analyze` and `load_analysis`."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from ..analysis import file
from ..analysis.result import FitOptions, Fits
from ..describe.fits import check_messages
from ..describe.summary import summary_tables
from ..describe.warnings import fit_warnings
from ..errors import InputError
from ..files import claim, write_file
from ..findings import Notices, as_html
from ..fits.results import Objective, ValleyMethod, ValleyResampling
from ..sizing.advice import recommend
from ..stored import plain
from ..study_format import loss_floor
from ..tables.table import RunTable


def analyze(
    table: RunTable | pd.DataFrame,
    *,
    resamples: int = 4000,
    seed: int = 0,
    objective: Objective = "huber",
    tied: bool = False,
    E: float | None = None,
    valley_method: ValleyMethod = "local",
    valley_resampling: ValleyResampling = "noise",
    base_law: str | None = None,
    predicted_a: float | None = None,
    hold_out: str | Sequence[str] = (),
) -> "Analysis":
    """Make the forecast and back-test it; fit the envelope, the IsoFLOP valleys and the surface beside it.

    `objective`, `tied` and `E` go to `fit_surface`; `valley_method` and `valley_resampling` to
    `fit_isoflop`. `base_law` is the surface under the repeated-data law: a preset, or "fitted".
    `predicted_a` is the exponent you expected, kept to be shown beside the measured ones. E is held
    at 0 for an addition study. Only bad options raise: an approach that the table cannot support is
    None, and a warning says why. `hold_out` names the runs to back-test on, in place of the largest.
    """
    # Late, so that a saved fit loads without Numba or the readers.
    from ..analysis.approaches import fit_all
    from ..tables.read import read_runs

    table = read_runs(table) if isinstance(table, pd.DataFrame) else table
    if not isinstance(table, RunTable):
        raise InputError(
            "analyze takes a DataFrame or a run table. For a file, use analyze(read_runs(path))."
        )
    options = FitOptions(
        resamples=resamples,
        seed=seed,
        objective=objective,
        tied=tied,
        E=loss_floor(table.frame) if E is None else E,
        valley_method=valley_method,
        valley_resampling=valley_resampling,
        base_law=base_law,
        hold_out=(hold_out,) if isinstance(hold_out, str) else tuple(hold_out),
    )
    return Analysis.of(fit_all(table, options, predicted_a))


def load_analysis(path: str | os.PathLike[str]) -> "Analysis":
    """Read a saved analysis, given its file or the folder that holds `fit.json`."""
    return Analysis.of(file.load_fits(path))


@dataclass(frozen=True, kw_only=True, eq=False)
class Analysis(Fits):
    """Every fit that a table supports. An approach it cannot support is None, and a warning says why."""

    @classmethod
    def of(cls, fits: Fits) -> "Analysis":
        return cls(**{field.name: getattr(fits, field.name) for field in fields(fits)})

    @cached_property
    def warnings(self) -> Notices:
        """The table's notices, then the fits'."""
        return Notices([*self.table.notices, *fit_warnings(self)])

    def to_dict(self) -> dict[str, Any]:
        """Everything, as strict JSON."""
        found = file.to_dict(self) | {"warnings": plain(self.warnings)}
        for name, message in check_messages(self).items():
            if check := found.get(name) or found["diagnostics"].get(name):
                check["message"] = message
        return found

    def save(self, path: str | Path, *, force: bool = False) -> None:
        """Write `fit.json`, which `load_analysis` reads back. Only `force` replaces another kind of file."""
        claim(Path(path), "saved fit", force)
        # One top-level key a line: readable at its head, and far quicker to write than full indentation.
        lines = (f'  "{key}": {json.dumps(value, allow_nan=False)}' for key, value in self.to_dict().items())
        write_file(Path(path), "{\n" + ",\n".join(lines) + "\n}\n")

    def _repr_html_(self) -> str:
        return as_html(summary_tables(self, recommend(self, None), None, True), self.warnings)
