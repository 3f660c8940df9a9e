"""From records to the run table's files."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from ...core.errors import InputError
from ...core.raw.files import load_file, write_csv
from ...core.study_format import COLUMNS, CURVE_COLUMNS, OPTIONAL
from ..cell import Record
from .command import SETTINGS
from .grid import PlannedCell
from .settings import Study

_OF_ANY_RUN = ("run", "size", "params", "tokens", "flops", "budget", "seed", "status")
_SCORES = ("accuracy", "bits_per_byte")
_KEYS = {"runs.csv": ["run"], "probes.csv": ["run"], "curves.csv": ["run", "tokens"]}


def _row(entry: PlannedCell, record: Record | None, settings: Study, corpus: str) -> dict[str, Any]:
    """All that is known of a cell. The schema picks its columns from this."""
    cell = entry.cell
    row = vars(cell) | vars(cell.size) | {"run": cell.id, "size": str(cell.size), "trunk": cell.trunk}
    row |= {"tokens": cell.tokens, "flops": cell.flops, "budget": entry.budget, "status": "pending"}
    row |= {"data": settings.data, "tokenizer": settings.tokenizer, "corpus": corpus or None}
    row["recipe"] = cell.recipe.name
    if isinstance(settings.experts, tuple):  # for the dense rows
        row |= {"experts": 1, "total_params": cell.params}
    for spec in cell.recipe.specs:
        row |= spec.columns(cell.architecture)
    if settings.script:  # nothing is known of the script but what it is told and what it reports
        given = {name: row[name] for name in settings.script.placeholders.intersection(SETTINGS)}
        given |= dict(getattr(cell.size, "fields", ()))
        row = {name: row[name] for name in _OF_ANY_RUN} | {x: given[x] for x in SETTINGS if x in given}
        row["model"] = "command"
    if record:
        row |= vars(record) | {"device": record.hardware.get("name")} | record.reported | _metrics(record)
    return row if cell.trunk else row | {"inherited_steps": None}


def _metrics(record: Record) -> dict[str, float]:
    """The further losses and scores of a user's script, under names that a study has no other use for."""
    metrics: dict[str, float] = record.reported.get("metrics", {})
    return {name: value for name, value in metrics.items() if name not in COLUMNS or name in _SCORES}


def _with_one_kind_of_loss(results: Mapping[str, Record]) -> Mapping[str, Record]:
    """A script that validates on an interval gives its shorter runs only a training loss."""
    if not any(record.reported.get("held_out") for record in results.values()):
        return results
    note = "it ended before its first validation, and a training loss cannot stand beside held-out ones"
    return {
        name: replace(record, status="failed", loss=None, note=note)
        if record.status == "done" and record.reported.get("held_out") is False
        else record
        for name, record in results.items()
    }


def _points(record: Record) -> list[tuple[Any, ...]]:
    """Held-out losses if the run took several; else its training loss, ending on the held-out one."""
    cell, points = record.cell, record.evaluations
    if len(points) == 1:
        points = record.curve + points
    params, per_token = cell.params, float(cell.flops_per_token)
    if real := record.reported:
        params, per_token = real["params"], real["flops"] / real["tokens"]
    return [(cell.id, params, round(tokens), round(tokens) * per_token, loss) for tokens, loss in points]


def read_text(path: Path) -> pd.DataFrame:
    """A table as text, however a spreadsheet has saved it since. Empty if there is none to read."""
    try:
        raw = load_file(path, ())[0]
    except (InputError, OSError):
        return pd.DataFrame()
    return pd.DataFrame({name: raw.text(name).to_pandas() for name in raw.names})


class Tables:
    """A folder's tables. What a user has added to them stays with its rows."""

    def __init__(self, out: Path, settings: Study, corpus: str) -> None:
        self.out, self.settings, self.corpus = out, settings, corpus
        self._added: dict[str, pd.DataFrame] = {}
        self._seen: dict[str, tuple[int, int]] = {}

    def _stamp(self, name: str) -> tuple[int, int]:
        found = (self.out / name).stat()
        return found.st_mtime_ns, found.st_size

    def note_additions(self) -> None:
        for name, keys in _KEYS.items():
            if not (self.out / name).is_file() or self._seen.get(name) == self._stamp(name):
                continue
            self._seen[name] = self._stamp(name)
            with (self.out / name).open("rb") as file:
                untouched = file.readline().strip() == ",".join(CURVE_COLUMNS).encode()
            if not untouched and set(keys) <= set(old := read_text(self.out / name)):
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
        self._seen[name] = self._stamp(name)

    def write(self, entries: list[PlannedCell], results: Mapping[str, Record]) -> None:
        self.note_additions()
        results = _with_one_kind_of_loss(results)
        metrics = {
            name: None for record in results.values() for name in _metrics(record) if name not in COLUMNS
        }
        entries = sorted(entries, key=lambda e: (e.budget, e.cell.params, e.cell.seed, e.cell.lr))
        runs = [entry for entry in entries if entry.role != "probe"]
        for name, chosen in (("runs", runs), ("probes", [e for e in entries if e.role == "probe"])):
            rows = [_row(entry, results.get(entry.cell.id), self.settings, self.corpus) for entry in chosen]
            used = [c for c in COLUMNS if c not in OPTIONAL or any(row.get(c) is not None for row in rows)]
            self._write(f"{name}.csv", pd.DataFrame(rows, columns=[*used, *metrics]), metrics)
        records = [r for entry in runs if (r := results.get(entry.cell.id)) and r.status == "done"]
        points = [point for record in records for point in _points(record)]
        self._write("curves.csv", pd.DataFrame(points, columns=list(CURVE_COLUMNS)))
