"""`read_runs`: from a table as it comes to rows that can be fitted."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import InputError
from . import rows
from .cells import Cells, Floats, Ints
from .columns import COUNTS, choose_columns, loss_unit, typical
from .counts import check_counts, check_flops, complete
from .formats import load_file, load_frame
from .headers import NATS
from .numbers import read_numbers
from .runs import describe_runs, find_runs, seed_column
from .table import Notice, RunTable
from .trials import Trials, setting_columns

MEASURES = (*COUNTS, "loss")
STUDY_COLUMNS = {"run", *MEASURES, "budget", "seed", "status"}
_STUDY_TEXT = ("status", "size", "data", "tokenizer")


def read_runs(
    source: str | os.PathLike[str] | pd.DataFrame,
    *,
    params: str | None = None,
    tokens: str | None = None,
    flops: str | None = None,
    loss: str | None = None,
    run: str | None = None,
    where: Mapping[str, object] | None = None,
    min_loss: float | None = None,
    max_loss: float | None = None,
) -> RunTable:
    """Read training runs from a file, a study folder or a DataFrame.

    `params`, `tokens`, `flops`, `loss` and `run` name columns where their headers leave a doubt. A count
    can also be a product ("step*524288"), and "none" sets a column aside. `where` maps a column to the
    value to keep: text, a number, a list, or a pattern with `*`; a column ending in "!" keeps the others.
    `min_loss` and `max_loss` are inclusive.

    Every row that is not used is in `excluded` with its reason, and there may be no rows left.
    Raises InputError where the table is unreadable or could be read in more than one way.
    """
    flags = {"params": params, "tokens": tokens, "flops": flops, "loss": loss, "run": run}
    where = dict(where or {})
    bounds = rows.check_thresholds(min_loss, max_loss)
    folder = digest = None
    if isinstance(source, pd.DataFrame):
        name, cells = "DataFrame", load_frame(source)
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        name = path.resolve().name if path.is_dir() else path.name
        if path.is_dir():
            folder, path = path, path / "runs.csv"
            if not path.exists():
                raise InputError(
                    f"{folder} has no runs.csv, so it is not a study folder. Name a table in it."
                )
        named = {part.strip().casefold() for flag in flags.values() if flag for part in flag.split("*")}
        cells, digest = load_file(path, named)
    else:
        raise InputError(
            f"Runs are read from a path or a pandas DataFrame, not from a {type(source).__name__}."
        )

    table = _clean(cells, flags, where, bounds)
    if digest is None:
        digest = hashlib.sha256(table.frame[list(MEASURES)].to_numpy().tobytes()).hexdigest()
    filters = {
        "where": {key: _plain(value) for key, value in where.items()},
        "min_loss": None if np.isinf(bounds[0]) else float(bounds[0]),
        "max_loss": None if np.isinf(bounds[1]) else float(bounds[1]),
    }
    about = {"name": name, "sha256": digest, "rows": len(cells), **table.source, "filters": filters}
    curves = None
    if folder and (folder / "curves.csv").exists():
        curves, about["curves_sha256"] = _curves(folder / "curves.csv", table.frame, bounds)
    return dataclasses.replace(table, curves=curves, source=about)


def _clean(
    cells: Cells, flags: Mapping[str, str | None], where: Mapping[str, object], bounds: tuple[float, float]
) -> RunTable:
    notices: list[Notice] = []
    ledger = rows.Ledger(len(cells))
    found = choose_columns(cells, flags, notices)
    values = {role: quantity.values for role, quantity in found.items()} | complete(found, notices)
    chosen = rows.apply_where(cells, where, ledger)
    rows.drop_summaries(cells, ledger)

    taken = {quantity.column for quantity in found.values() if quantity.name == quantity.column}
    tuned, labels = setting_columns(cells, taken)
    size = values["params"] if "params" in found else None
    runs = find_runs(cells, flags["run"], values, size, [*labels, *tuned], taken, ledger.used)
    rows.drop_unfinished(cells, runs.last, ledger, notices)
    rows.drop_diverged(found["loss"], values["tokens"], runs.of_row, runs.last, ledger)
    rows.drop_bad_cells(cells, found, values, ledger)
    rows.drop_copies(cells, values, ledger)

    counts = check_counts(found, values, ledger.used, notices)
    check_flops(found, values, ledger.used, counts, notices)
    trials = Trials(cells, values, runs, chosen, ledger.used)
    trials.refuse_mixtures(labels, tuned, notices)
    trials.keep_best(tuned, ledger, notices)
    # Thresholds come last, or --min-loss would crown a worse trial in place of the best.
    rows.drop_outside(values["loss"], *bounds, ledger)
    describe_runs(runs, ledger.used, notices)

    unit = loss_unit(found["loss"])
    if unit != NATS:
        notices.append(Notice("loss_unit", f"The loss is in {unit}, and is fitted as it is."))
    columns = {role: found[role].name if role in found else None for role in MEASURES} | {"run": runs.column}
    return RunTable(
        frame=_frame(cells, values, runs.names, np.flatnonzero(ledger.used)),
        excluded=ledger.exclusions(),
        notices=tuple(notices),
        loss_unit=unit,
        counts=counts,
        source={"columns": columns},
    )


def _frame(cells: Cells, values: Mapping[str, Floats], names: pa.Array, used: Ints) -> pd.DataFrame:
    frame: dict[str, Any] = {"row": used + 1, "run": names.take(used).to_pandas()}
    frame |= {role: values[role][used] for role in MEASURES}
    if "budget" in values:
        budget = values["budget"][used]
        # A budget in another unit, or with gaps, groups nothing. Checkpoints lie below theirs.
        if np.all(np.isfinite(budget) & (budget > 0)) and not typical(frame["flops"] / budget) > 10:
            frame["budget"] = budget
    if "unique_tokens" in values:
        unique = values["unique_tokens"][used]
        frame["unique_tokens"] = np.where(np.isfinite(unique) & (unique > 0), unique, frame["tokens"])
    if seed := seed_column(cells):
        frame["seed"] = _typed(cells.text(seed).take(used))
    if set(cells.names) >= STUDY_COLUMNS:
        for name in (
            name for name in cells.names if name not in frame and (name != "budget" or not len(used))
        ):
            text = cells.text(name).take(used)
            frame[name] = text.to_pandas() if name in _STUDY_TEXT else _typed(text)
    return pd.DataFrame(frame, copy=False)


def _typed(text: pa.Array) -> Any:
    """Whole numbers, floats or text: the first that holds every cell."""
    filled = pc.if_else(pc.equal(text, ""), None, text)
    for kind in (pa.int64(), pa.float64()):
        try:
            return filled.cast(kind).to_numpy(zero_copy_only=False, writable=True)
        except pa.ArrowInvalid:
            continue
    return text.to_pandas()


def _curves(path: Path, frame: pd.DataFrame, bounds: tuple[float, float]) -> tuple[pd.DataFrame, str]:
    """The logged points of the runs in `frame`."""
    cells, digest = load_file(path, ())
    columns = {role: cells.require(role, str(path)) for role in ("run", *MEASURES)}
    names = cells.text(columns["run"])
    values = {role: read_numbers(cells, columns[role], small=role == "loss").values for role in MEASURES}
    keep = pc.is_in(names, pa.array(frame["run"].tolist(), pa.string())).to_numpy(zero_copy_only=False)
    for column in values.values():
        keep &= np.isfinite(column) & (column > 0)
    keep &= (values["loss"] >= bounds[0]) & (values["loss"] <= bounds[1])
    kept = {role: column[keep] for role, column in values.items()}
    return pd.DataFrame({"run": names.filter(keep).to_pandas(), **kept}), digest


def _plain(value: object) -> str | list[str]:
    return sorted(map(str, value)) if isinstance(value, list | tuple | set | frozenset) else str(value)
