"""`read_runs`: from a table as it comes to rows that can be fitted."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from . import rows
from .cells import Cells, Floats, Ints
from .columns import choose_columns, loss_unit, typical
from .counts import check_counts, check_flops, complete
from .headers import NATS
from .runs import describe_runs, find_runs, seed_column
from .sources import MEASURES, Source, Sources, is_study
from .table import Notice, RunTable
from .trials import Trials, setting_columns

_STUDY_TEXT = ("status", "size", "data", "tokenizer", "model", "note")


def read_runs(
    source: Source | Sequence[Source],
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
    """Read training runs from a file, a study folder or a DataFrame, or from a list of them.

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
    named = {part.strip().casefold() for flag in flags.values() if flag for part in flag.split("*")}
    sources = Sources(source, named)
    table = _clean(sources, flags, where, bounds)
    digest = sources.sha256 or hashlib.sha256(table.frame[list(MEASURES)].to_numpy().tobytes()).hexdigest()
    filters = {
        "where": {key: _plain(value) for key, value in where.items()},
        "min_loss": None if np.isinf(bounds[0]) else float(bounds[0]),
        "max_loss": None if np.isinf(bounds[1]) else float(bounds[1]),
    }
    about = {
        "name": sources.name,
        "sha256": digest,
        "rows": len(sources.cells),
        **table.source,
        "filters": filters,
    }
    return dataclasses.replace(table, curves=sources.curves(table.frame, *bounds), source=about)


def _clean(
    sources: Sources,
    flags: Mapping[str, str | None],
    where: Mapping[str, object],
    bounds: tuple[float, float],
) -> RunTable:
    cells = sources.cells
    notices: list[Notice] = []
    ledger = rows.Ledger(len(cells))
    found = choose_columns(cells, flags, notices)
    values = {role: quantity.values for role, quantity in found.items()} | complete(found, notices)
    rows.drop_headers(cells, found, ledger)
    sources.drop_repeated_runs(ledger)
    chosen = rows.apply_where(cells, where, ledger)
    rows.drop_summaries(cells, ledger)

    taken = {quantity.column for quantity in found.values() if quantity.name == quantity.column}
    tuned, labels = setting_columns(cells, taken)
    size = values["params"] if "params" in found else None
    runs = find_runs(cells, flags["run"], values, size, [*labels, *tuned], taken, ledger.used)
    rows.drop_unfinished(cells, runs.last, ledger, notices)
    rows.drop_diverged(cells, found["loss"], values["tokens"], runs.of_row, runs.last, ledger)
    rows.drop_bad_cells(cells, found, values, ledger)
    rows.drop_copies(cells, values, ledger)

    counts = check_counts(found, values, ledger.used, notices)
    check_flops(found, values, ledger.used, counts, notices)
    trials = Trials(cells, values, runs, chosen, ledger.used)
    trials.refuse_mixtures(labels, tuned)
    trials.keep_best(tuned, ledger, notices)
    # Thresholds come last, or --min-loss would crown a worse trial in place of the best.
    rows.drop_outside(values["loss"], *bounds, ledger)
    describe_runs(runs, ledger.used, notices)

    unit = loss_unit(found["loss"])
    if unit != NATS:
        notices.append(Notice("loss-unit", f"The loss is in {unit}, and is fitted as it is."))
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
        frame["seed"] = _typed(pc.replace_substring_regex(cells.text(seed).take(used), r"\.0$", ""))
    if is_study(cells):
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


def _plain(value: object) -> str | list[str]:
    return sorted(map(str, value)) if isinstance(value, list | tuple | set | frozenset) else str(value)
