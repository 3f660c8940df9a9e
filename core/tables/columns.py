"""Just the columns that a law names, as numbers. Nothing is inferred, and no trial is set aside."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from ..errors import InputError, option
from ..raw.numbers import read_numbers
from .reading import Reading
from .select.where import Where, apply_where, parse_where
from .sources import Source, Sources, hints_from
from .table import RunTable


def read_columns(
    source: Source | Sequence[Source],
    names: Mapping[str, str],
    loss: str,
    *,
    run: str | None = None,
    where: Where | None = None,
    labels: Sequence[str] = (),
    log_pattern: str | None = None,
) -> RunTable:
    """A frame of `row`, `run`, `loss`, each of `names` from its column, and any `labels` as text."""
    conditions = parse_where(where)
    hints = hints_from({"loss": loss, "run": run}, log_pattern, list(conditions))
    sources = Sources(source, hints._replace(named={*hints.named, *map(str.casefold, names.values())}))
    raw, reading = sources.raw, Reading(sources.raw, {})
    apply_where(reading, conditions)
    found = {name: raw.find(column) for name, column in names.items()}
    if unknown := [names[name] for name, column in found.items() if column is None]:
        raise InputError(
            f"The law names {', '.join(map(repr, unknown))}, which is neither a column nor a constant with "
            f"bounds. {raw.listing()}"
        )
    if taken := {"row", "run", "loss"} & {*names}:
        raise InputError(f"A law cannot take a column named {taken.pop()!r}. Rename it.")
    columns = {name: str(column) for name, column in found.items()} | {
        "loss": raw.require(loss, option("loss"))
    }
    values = {
        name: read_numbers(raw, column, small=name == "loss").values for name, column in columns.items()
    }
    for name, column in columns.items():
        reading.drop(~np.isfinite(values[name]), f"{column!r} is blank or not a finite number")
    reading.drop(values["loss"] <= 0, f"{columns['loss']!r} is not positive")
    rows = np.arange(1, len(raw) + 1)
    runs = raw.text(raw.require(run, option("run"))).to_pylist() if run else [""] * len(raw)
    texts = {name: raw.text(label).to_pylist() for name in labels if (label := raw.find(name))}
    frame = pd.DataFrame(
        {**texts, "row": rows, "run": [x or f"row {i}" for x, i in zip(runs, rows, strict=True)], **values}
    )
    if not reading.used.any():
        reasons = dict.fromkeys(exclusion.reason for exclusion in reading.exclusions())
        raise InputError(f"No rows are left to fit: {'; '.join(reasons) or 'the table is empty'}.")
    about = {"name": sources.name, "sha256": sources.sha256, "location": sources.location}
    return RunTable(
        frame=frame[reading.used].reset_index(drop=True),
        excluded=reading.exclusions(),
        notices=tuple(sources.notices),
        source=about | {"columns": columns | {"run": run}, "filters": {"where": conditions}},
    )
