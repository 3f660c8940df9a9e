"""Files, study folders and DataFrames, alone or several together, as one raw table."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..arrays import Mask
from ..errors import InputError
from ..findings import Notice
from ..logs.account import account
from ..logs.exports import read_chart
from ..logs.files import RECORD, Part, joint_digest
from ..logs.folders import Search
from ..logs.huggingface import with_true_counts
from ..logs.log import Hints, Log
from ..logs.rows import as_rows, is_regular, setting_columns, tidy, with_epochs_as_steps
from ..logs.settings import Settings
from ..raw.files import load_file, load_frame
from ..raw.headers import is_run_name, read_header, words
from ..raw.limits import check_size
from ..raw.numbers import read_numbers
from ..raw.table import FILE, RawTable, column_from, to_mask
from ..study_format import BEFORE_RECIPES, DEFAULT_SCHEDULE, IDENTITY, is_study
from .groups import group
from .identify.quantities import names_in
from .table import CURVE_COLUMNS

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame

_MOST_SETTING_CELLS = 2_000_000  # beyond this, settings that every run shares are left out


def hints_from(
    columns: Mapping[str, str | None], pattern: str | None = None, where: Sequence[str] = ()
) -> Hints:
    """From the columns and formulas that the user gave, by role, and the columns of any conditions."""
    names = {role: names_in(text) for role, text in columns.items() if text}
    return Hints(
        named=set[str]().union(*names.values()),
        filters={name.removesuffix("!").casefold() for name in where},
        losses=names.get("loss", set()),
        labels=names.get("run", set()) | names.get("params", set()),
        pattern=pattern,
    )


@dataclass(frozen=True)
class _Piece:
    """A part as rows, under its name."""

    name: str
    part: Part
    raw: RawTable
    constants: Settings = field(default_factory=dict)  # of all its rows


class Sources:
    """The rows of every source in turn, numbered through."""

    def __init__(self, source: Source | Sequence[Source], hints: Hints = Hints()) -> None:  # noqa: B008
        sources = source if isinstance(source, list | tuple) else [source]
        search = Search(hints)
        named = [pair for one in sources for pair in _load(one, search)]
        named = list(_with_charts_as_logs(named, hints))
        if not named:
            raise InputError("There is nothing to read. Name a table of runs or a study folder.")
        parts = [search.thinned(part) for _, part in named]
        parts = [
            replace(x, content=with_epochs_as_steps(with_true_counts(x.log))) if x.log else x for x in parts
        ]
        labels = _labels([name for name, _ in named], parts)
        self._pieces = [
            _piece(label, part, hints, len(parts) == 1) for label, part in zip(labels, parts, strict=True)
        ]
        self._shards = len(parts) > 1 and all(is_study(piece.raw.names) for piece in self._pieces)
        self.raw = _with_constants(self._stacked(hints), self._pieces, hints)
        self.folders = [part.path for part in parts if part.medium == "study" and part.path]

        paths = [Path(x).expanduser() for x in sources if isinstance(x, str | os.PathLike)]
        # A digest of the paths, by which a table that has grown is known again.
        places = b"\0".join(os.fsencode(path.resolve()) for path in paths)
        self.location = hashlib.sha256(places).hexdigest()[:16] if paths else None
        names = list(dict.fromkeys(name for name, _ in named))
        self.name = ", ".join(names) if len(names) <= 4 else f"{names[0]} and {len(names) - 1:,} more"
        self.sha256 = parts[0].sha256
        if len(parts) > 1:
            self.sha256 = joint_digest(parts) if all(part.sha256 for part in parts) else None
        runs = {x.part.run_name(x.name): x.part for x in self._pieces}
        self.notices = list(account(runs, search.unread, [path for path in paths if path.is_dir()]))
        if search.thinned_to:
            kept = f"Each was thinned evenly to {search.thinned_to:,} points or fewer, keeping its end."
            self.notices.append(Notice("thinned", f"The runs' logs are too long to hold together. {kept}"))

    def _stacked(self, hints: Hints) -> RawTable:
        tables = [piece.raw for piece in self._pieces]
        if self._shards:
            for name, earlier in ({"schedule": DEFAULT_SCHEDULE} | BEFORE_RECIPES).items():
                if any(name in table.columns for table in tables):
                    tables = [table.labelled(name, earlier) for table in tables]
        elif hints.wants(FILE) or _in_several_files(self._pieces):
            # Separate files may be separate runs or experiments, and a column lets that be seen and chosen.
            tables = [piece.raw.labelled(FILE, piece.name) for piece in self._pieces]
        if len(tables) == 1:
            return tables[0]
        check_size(rows=sum(map(len, tables)), columns=len({x for table in tables for x in table.names}))
        return RawTable.stack(tables)

    def repeated_runs(self) -> Mask:
        """The rows of runs that several shards of a study list, but for the shard that got furthest."""
        raw = self.raw
        if not self._shards:
            return np.zeros(len(raw), bool)
        same = group(*(raw.codes(name) for name in IDENTITY if name in raw.columns))
        rank = np.array([{"done": 0, "pending": 2}.get(label, 1) for label in raw.labels("status")], int)
        order = np.lexsort((rank[raw.codes("status")], same))
        best = order[np.flatnonzero(np.diff(same[order], prepend=-1))][same]
        return np.not_equal(best, np.arange(len(raw)))

    def curves(self, runs: pd.DataFrame) -> pd.DataFrame | None:
        """The logged points of `runs`, each from the folder that its `row` came from.

        A point takes its run's other columns, and its FLOPs are multiplied by the run's `recount`.
        """
        curves, start = [], 0
        for piece in self._pieces:
            folder = piece.part.path if piece.part.medium == "study" else None
            if folder and (folder / "curves.csv").exists():
                mine = runs[(runs["row"] > start) & (runs["row"] <= start + len(piece.raw))]
                curves.append(_curves(piece.raw, folder / "curves.csv", mine.assign(row=mine["row"] - start)))
            start += len(piece.raw)
        return pd.concat(curves, ignore_index=True) if curves else None


def _load(source: object, search: Search) -> list[tuple[str, Part]]:
    """Its parts, each named by its path from the source."""
    if isinstance(source, pd.DataFrame):
        return [("DataFrame", Part(content=load_frame(source)))]
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Runs are read from a path or a DataFrame, not from a {type(source).__name__}.")
    root = Path(source).expanduser()
    parts = search.read(root)

    def name(part: Part) -> str:
        path = part.path or root
        if path == root or root not in path.parents:
            return path.name if part.is_file or path.is_file() else path.resolve().name
        return (
            root.resolve().name if len(parts) == 1 and not part.is_file else path.relative_to(root).as_posix()
        )

    return [(name(part), part) for part in parts]


def _with_charts_as_logs(named: Sequence[tuple[str, Part]], hints: Hints) -> Iterator[tuple[str, Part]]:
    """Each run of exported charts as a part, though its metrics may lie in several files."""
    runs: dict[tuple[str, str], tuple[str, Part, Log]] = {}
    for name, part in named:
        file = part.path.name if part.path else ""
        chart = read_chart(part.content, file, hints.named) if isinstance(part.content, RawTable) else None
        if not chart:
            yield name, part
            continue
        for run, series in chart.runs.items():
            empty = Log(step_name=chart.axis, settings={"run": run}, named_losses=hints.losses)
            first, _, log = runs.setdefault((run, chart.axis), (name, part, empty))
            if twice := log.series.keys() & series.keys():
                raise InputError(
                    f"{first} and {name} both give {min(twice)!r} for a run named {run!r}. "
                    "Keep one, or rename one of the runs."
                )
            log.series.update({metric: x for metric, x in series.items() if len(x.steps)})
    for (run, _), (name, part, log) in runs.items():
        yield name, replace(part, content=tidy(log), medium="charts", label=run)


def _labels(names: list[str], parts: list[Part]) -> list[str]:
    """Each part's name or, where names repeat, its path from the folder that holds them all."""
    paths = [part.path.absolute() for part in parts if part.path]
    if len(paths) < len(parts) or len(set(names)) >= len(set(paths)):
        return names
    common = os.path.commonpath(paths)
    return [path.relative_to(common).as_posix() for path in paths]


def _piece(name: str, part: Part, hints: Hints, alone: bool) -> _Piece:
    if isinstance(raw := part.content, RawTable):
        constants = setting_columns(part.settings, raw.names, hints)
        is_one_run = len(raw) == 1 and not alone and not any(map(is_run_name, raw.names))
        return _Piece(name, part, raw, constants | ({"run": part.run_name(name)} if is_one_run else {}))
    log = raw
    rows, constants = as_rows(log, hints)
    # One table alone is a log only if its steps say so. It may be of separate runs of one model.
    if part.medium == "table" and alone and log.losses and not (part.label or is_regular(log)):
        return _Piece(name, part, rows, constants)
    run: float | str = part.run_name(name)
    if part.label.startswith(RECORD):
        own = (x for key, x in constants.items() if is_run_name(key) or words(key) in ("model", "model name"))
        run = next(own, part.label)
    return _Piece(name, part, rows, {"run": run} | constants)


def _in_several_files(pieces: Sequence[_Piece]) -> bool:
    several = len({(piece.name, piece.part.path or id(piece)) for piece in pieces}) > 1
    return several and any(piece.part.is_file or piece.part.medium == "study" for piece in pieces)


def _with_constants(raw: RawTable, pieces: Sequence[_Piece], hints: Hints) -> RawTable:
    """With a column for each run's name, and for each of its settings."""
    names = list(dict.fromkeys(name for piece in pieces for name in piece.constants))
    if not names:
        return raw
    lengths = [len(piece.raw) for piece in pieces]
    owners = pa.array(np.repeat(np.arange(len(pieces)), lengths))
    crowded = len(raw) * len(names) > _MOST_SETTING_CELLS
    columns = dict(raw.columns)
    for name in names:
        values = [piece.constants.get(name) for piece in pieces]
        is_wanted = name in ("run", "status") or hints.wants(name) or read_header(name).role
        if crowded and not is_wanted and len(set(values)) == 1:
            continue
        check_size(rows=len(raw), columns=len(columns) + 1)
        column = column_from(values).take(owners)
        if name in columns:  # a column of some, and a setting of others
            kind = column.type if column.type == columns[name].type else pa.string()
            column = pc.coalesce(columns[name].cast(kind), column.cast(kind))
        columns[name] = column
    return RawTable(list(columns), columns.values())


def _curves(cells: RawTable, path: Path, runs: pd.DataFrame) -> pd.DataFrame:
    raw, _ = load_file(path, ())
    names = cells.text(cells.require("run", str(path.with_name("runs.csv"))))
    place = pc.index_in(raw.text(raw.require("run", str(path))), names.take(runs["row"].to_numpy() - 1))
    tokens, flops, loss = (
        read_numbers(raw, raw.require(role, str(path)), small=role == "loss").values
        for role in ("tokens", "flops", "loss")
    )
    keep = to_mask(place.is_valid()) & np.isfinite(tokens + flops + loss)
    keep &= (tokens > 0) & (flops > 0) & (loss >= 0)
    owners: pd.DataFrame = runs.iloc[place.filter(keep).to_numpy()]
    points = owners.assign(tokens=tokens[keep], flops=flops[keep] * owners["recount"], loss=loss[keep])
    return points.filter(CURVE_COLUMNS)
