"""What a study makes of its records: its tables, and the run that confirms its forecast.

This loads pandas, so it is imported late.
"""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ...core.errors import InputError
from ...core.findings import format_flops
from ...core.models.architecture import Size
from ...core.raw.files import load_file
from ...core.raw.write import write_csv
from ...core.solver.first_use import compiling_solvers
from ...core.study_format import COLUMNS, CURVES_CSV_COLUMNS, OPTIONAL, Confirmation
from ..cell import Record
from ..machine import digest
from .command import SETTINGS
from .design import Design, Results
from .folder import Folder
from .grid import Grid, PlannedCell, axes_of, model_label
from .settings import Study

if TYPE_CHECKING:
    from ...core.analysis.advice import Advice
    from ...core.tables.table import RunTable
    from .sweep import Runner

log = logging.getLogger(__name__)

_OF_ANY_RUN = ("run", "size", "params", "tokens", "flops", "budget", "seed", "status")
_SCORES = ("accuracy", "bits_per_byte")
_KEYS = {"runs.csv": ["run"], "probes.csv": ["run"], "curves.csv": ["run", "tokens"]}
_CONFIRMING_SEED = 1000  # past any count of seeds, so that no later study has this cell


class Tables:
    """A folder's tables. What a user has added to them stays with its rows."""

    def __init__(self, out: Path, settings: Study, corpus: str) -> None:
        self.out = out
        self.settings = settings
        self.corpus = corpus
        self._varied = [axis for axis in axes_of(settings) if axis.further]
        self._added: dict[str, pd.DataFrame] = {}
        self._seen: dict[str, tuple[int, int]] = {}

    def write(self, entries: list[PlannedCell], results: Results) -> None:
        self.note_additions()
        results = _with_one_kind_of_loss(results)
        names = dict.fromkeys(name for record in results.values() for name in _metrics(record))
        metrics = [name for name in names if name not in COLUMNS]
        entries = sorted(entries, key=lambda e: (e.budget, e.cell.params, e.cell.seed, e.cell.lr))
        runs = [entry for entry in entries if entry.role != "probe"]
        probes = [entry for entry in entries if entry.role == "probe"]
        for name, chosen in ("runs.csv", runs), ("probes.csv", probes):
            rows = [self._row(entry, results.get(entry.cell.id)) for entry in chosen]
            used = [c for c in COLUMNS if c not in OPTIONAL or any(row.get(c) is not None for row in rows)]
            self._write(name, pd.DataFrame(rows, columns=[*used, *metrics]), metrics)
        records = [results[entry.cell.id] for entry in runs if entry.cell.id in results]
        self._write("curves.csv", _curves([record for record in records if record.status == "done"]))

    def note_additions(self) -> None:
        """Remember the columns and notes that the user has added to each table since it was last seen."""
        for name, keys in _KEYS.items():
            path = self.out / name
            if not path.is_file() or self._seen.get(name) == _stamp(path):
                continue
            self._seen[name] = _stamp(path)
            with path.open("rb") as file:
                if file.readline().strip() == ",".join(CURVES_CSV_COLUMNS).encode():
                    continue
            old = read_text(path)
            if set(keys) <= set(old):
                added = old[[*keys, *(column for column in old if column not in COLUMNS)]]
                if {"note", "status"} <= set(old):  # we leave a finished run's note blank
                    added = added.assign(note=old["note"].where(old["status"] == "done"))
                self._added[name] = added.drop_duplicates(keys).set_index(keys)

    def _write(self, name: str, frame: pd.DataFrame, metrics: Collection[str] = ()) -> None:
        if name in self._added and len(frame):
            rows = frame[_KEYS[name]].astype(str).set_index(_KEYS[name]).index
            for column, values in self._added[name].reindex(rows).reset_index(drop=True).items():
                if column not in metrics:
                    frame[column] = values.where(values.notna() & (values != ""), frame.get(column, ""))
        write_csv(frame, self.out / name)
        self._seen[name] = _stamp(self.out / name)

    def _row(self, entry: PlannedCell, record: Record | None) -> dict[str, Any]:
        """All that is known of a cell. The schema picks its columns from this."""
        cell, settings = entry.cell, self.settings
        row = vars(cell) | vars(cell.size)
        row |= {
            "run": cell.id,
            "size": str(cell.size),
            "trunk": cell.trunk,
            "tokens": cell.tokens,
            "flops": cell.flops,
            "budget": entry.budget,
            "status": "pending",
            "data": settings.data,
            "tokenizer": settings.tokenizer,
            "corpus": self.corpus or None,
            "recipe": cell.recipe.name,
        }
        for axis in self._varied:
            row |= axis.columns(cell)
        for spec in cell.recipe.specs:
            row |= spec.columns(cell.architecture)
        if settings.script:  # nothing is known of the script but what it is told and what it reports
            given = {name: row[name] for name in settings.script.placeholders.intersection(SETTINGS)}
            given |= dict(getattr(cell.size, "fields", ()))
            row = {name: row[name] for name in _OF_ANY_RUN} | {x: given[x] for x in SETTINGS if x in given}
            row["model"] = "command"
        if record:
            row |= vars(record) | {"device": record.hardware.get("name")} | record.reported | _metrics(record)
        if not cell.trunk:
            row["inherited_steps"] = None
        return row


def read_text(path: Path) -> pd.DataFrame:
    """A table as text, however a spreadsheet has saved it since. Empty if there is none to read."""
    try:
        raw = load_file(path, ())[0]
    except (InputError, OSError):
        return pd.DataFrame()
    return pd.DataFrame({name: raw.text(name).to_pandas() for name in raw.names})


def _stamp(path: Path) -> tuple[int, int]:
    found = path.stat()
    return found.st_mtime_ns, found.st_size


def _metrics(record: Record) -> dict[str, float]:
    """The further losses and scores of a user's script, under names that a study has no other use for."""
    metrics: dict[str, float] = record.reported.get("metrics", {})
    return {name: value for name, value in metrics.items() if name not in COLUMNS or name in _SCORES}


def _with_one_kind_of_loss(results: Results) -> Results:
    """A script that validates on an interval gives its shorter runs only a training loss."""
    if not any(record.reported.get("held_out") for record in results.values()):
        return results
    note = "it ended before its first validation, and a training loss cannot stand beside held-out ones"
    kept = dict(results)
    for name, record in results.items():
        if record.status == "done" and record.reported.get("held_out") is False:
            kept[name] = replace(record, status="failed", loss=None, note=note)
    return kept


def _curves(records: list[Record]) -> pd.DataFrame:
    """A row for each point of each run."""
    curves = [_points(record) for record in records]
    run = np.repeat(np.arange(len(records)), [len(curve) for curve in curves])
    numbers = np.fromiter(chain.from_iterable(chain.from_iterable(curves)), np.float64)
    tokens, loss = numbers[::2].round(), numbers[1::2]
    names = pd.Series([record.cell.id for record in records], dtype=str).array
    params = np.array([record.reported.get("params", record.cell.params) for record in records])
    per_token = np.array([_flops_per_token(record) for record in records])
    columns = names.take(run), params[run], tokens.astype(np.int64), tokens * per_token[run], loss
    return pd.DataFrame(dict(zip(CURVES_CSV_COLUMNS, columns, strict=True)))


def _points(record: Record) -> list[tuple[float, float]]:
    """Held-out losses if the run took several; else its training loss, ending on the held-out one."""
    return record.curve + record.evaluations if len(record.evaluations) == 1 else record.evaluations


def _flops_per_token(record: Record) -> float:
    reported = record.reported
    return float(reported["flops"] / reported["tokens"] if reported else record.cell.flops_per_token)


class NoForecast(InputError):
    """There is nothing to confirm."""


class ForecastTest:
    """One forecast and the run that tests it. The same runs and budget give the same test, so it resumes."""

    def __init__(
        self, folder: Folder, design: Design, results: Results, budget: Callable[[float], float]
    ) -> None:
        """`budget` gives the FLOPs to test at, from the study's largest."""
        from ...core import read_runs

        self.folder = folder
        self.design = design
        self.results = results
        self.table: RunTable = read_runs(folder.path)
        frame = self.table.frame
        if not len(frame):
            raise NoForecast(f"{folder.path} has no finished run to forecast from. Run the study first.")
        self.largest = float(frame.get("budget", frame["flops"]).max())
        self.flops = budget(self.largest)
        self.runs = sorted(frame["run"])
        self.key = digest([self.runs, self.flops])
        self.sizes = {str(size): size for size in design.candidates}

    def run(self, runner: "Runner", train: Callable[[PlannedCell], Record]) -> Confirmation:
        """Record the forecast, have its cell trained unless that is done, and record the result."""
        entry, confirmation = self._begun() or self._forecast(runner)
        record = runner.recorded(entry.cell, self.folder)
        if not record:
            log.info("The forecast for %s is a loss of %.4f. Training it.", entry, confirmation.predicted)
            repetition = self.design.grid.repetition(entry.cell.tokens)
            if repetition:
                log.warning(
                    "The confirmation repeats data, which the forecast does not allow for: %s.", repetition
                )
            record = train(entry)
        confirmation = replace(confirmation, status=record.status, loss=record.loss)
        self.folder.save_confirmation(self.key, confirmation, self.runs)
        return confirmation

    def _begun(self) -> tuple[PlannedCell, Confirmation] | None:
        """The forecast that an earlier start recorded, if the design still makes its cell."""
        stored = self.folder.load_confirmation(self.key)
        size = self.sizes.get(stored.size.partition(" ")[0]) if stored else None
        if stored and size:
            for grid in self.design.grid, *(grid for _, grid in self.design.twin_grids):
                entry = self._entry(size, grid)
                if entry.cell.id == stored.run:
                    return entry, stored
        return None

    def _forecast(self, runner: "Runner") -> tuple[PlannedCell, Confirmation]:
        with compiling_solvers():
            from ...core import advise, analyze, size_model

        analysis = analyze(self.table)
        advice = advise(analysis, self.flops)
        if not (advice and advice.answer):
            raise NoForecast(
                f"The runs in {self.folder.path} give no forecast to confirm at {format_flops(self.flops)} "
                "FLOPs. More budgets or sizes would."
            )
        axes = self.design.axes
        values = {axis: axis.recommended(advice.answer) for axis in axes}
        for axis, value in values.items():
            if value is None:
                raise NoForecast(
                    f"The runs in {self.folder.path} give no law for {axis.name} to confirm. "
                    "More sizes would."
                )
        entry = self._entry(self._size(advice), self.design.grid_at(values))
        cell = entry.cell

        params, tokens = runner.reserve(cell, self.folder)
        question: dict[str, Any] = {"params": params, "tokens": tokens}
        for axis in axes:
            question |= axis.question(cell, advice.answer)
        answer = size_model(**question, law=analysis)
        low, high = map(float, answer.intervals.get("loss", (np.nan, np.nan)))
        confirmation = Confirmation(
            run=cell.id,
            size=model_label(cell.size, cell.recipe, [axis for axis in axes if axis.further]),
            flops=self.flops,
            beyond=self.flops / self.largest,
            params=params,
            tokens=tokens,
            fitted_runs=len(self.runs),
            predicted=float(answer.loss),
            interval=(low, high) if np.isfinite(low + high) else None,
            recorded=time.time(),
        )
        self.folder.save_confirmation(self.key, confirmation, self.runs)
        return entry, confirmation

    def _entry(self, size: Size, grid: Grid) -> PlannedCell:
        seed = _CONFIRMING_SEED
        if seed in self.design.seeds:
            seed += max(self.design.seeds)
        return self.design.single(size, self.flops, seed, self.results, grid)

    def _size(self, advice: "Advice") -> Size:
        """The one that `advise` names. A model that is not ours goes by how its sizes map to ours."""
        design, frame = self.design, self.table.frame
        if advice.build and advice.build.architecture.size in design.candidates:
            return advice.build.architecture.size
        our_params = {
            params: design.params(self.sizes[name])
            for name, params in zip(frame["size"], frame["params"], strict=True)
            if name in self.sizes
        }
        # In logarithms: interpolated between the sizes trained, and beyond them along the last three.
        theirs, ours = np.log(sorted(our_params.items()) or [(1, 1)]).T
        slope = np.polyfit(theirs[-3:], ours[-3:], 1)[0] if len(theirs) > 1 else 1.0
        wanted = np.log(advice.best.params)
        target = np.interp(wanted, theirs, ours) + slope * (wanted - np.clip(wanted, theirs[0], theirs[-1]))
        return min(design.candidates, key=lambda size: abs(np.log(design.params(size)) - target))
