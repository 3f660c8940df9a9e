"""`read_runs`: from a table as it comes to rows that can be fitted."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from ..errors import InputError, option
from ..raw.headers import NATS, Count
from ..study_format import read_settings
from .confirmations import read_confirmations
from .identify.columns import choose_columns
from .identify.counts import check_counts, check_flops, complete
from .identify.embeddings import find_embeddings, recount, stated_count
from .identify.experts import find_experts
from .reading import Reading
from .select import plausible, rows
from .select.budgets import settle_budget
from .select.checkpoints import Checkpoints, mid_schedule
from .select.experiments import refuse_mixtures, refuse_shifted_losses
from .select.frame import every_column, our_columns
from .select.runs import find_runs
from .select.settings import find_settings
from .select.trials import Trials
from .select.where import Where, apply_where, parse_where
from .sources import Source, Sources, hints_from
from .table import CURVE_COLUMNS, MEASURES, RunTable


def read_runs(
    source: Source | Sequence[Source],
    *,
    params: str | None = None,
    tokens: str | None = None,
    flops: str | None = None,
    loss: str | None = None,
    run: str | None = None,
    count: Count | None = None,
    checkpoints: Checkpoints | None = None,
    where: Where | None = None,
    min_loss: float | None = None,
    max_loss: float | None = None,
    log_pattern: str | None = None,
) -> RunTable:
    """Read training runs from a file, a folder or a DataFrame, or from a list of them.

    `params`, `tokens`, `flops`, `loss` and `run` name columns where their headers leave a doubt. A count
    can also be a number, a formula ("step*524288", "embed+body") or a number within a name ("file:lm-{}"),
    and "none" sets a column aside. `where` maps a column to the value to keep: text, a number, a list, or
    a pattern with `*`; a column ending in "!" keeps the others. It also takes "COLUMN=VALUE" or
    "COLUMN!=VALUE", or a list of such. `checkpoints` gives the laws "all" of a run's rows or its "final"
    one; without it, the final ones if they can support a law.
    `min_loss` and `max_loss` are inclusive. `count` is "all" parameters or the "non-embedding" ones, with
    FLOPs to match; without it they are as the table gives them. `log_pattern` shows where the numbers stand
    in printed lines that are not understood without it, as in "it {step} * val {val_loss}".

    Every row that is not used is in `excluded` with its reason, and there may be no rows left.
    Raises InputError where the table is unreadable or could be read in more than one way.
    """
    asked = {"params": params, "tokens": tokens, "flops": flops, "loss": loss, "run": run}
    for name, choice, kind in ("count", count, Count), ("checkpoints", checkpoints, Checkpoints):
        if choice not in (None, *get_args(kind)):
            raise InputError(f"{option(name)} is {' or '.join(get_args(kind))}, not {choice!r}.")
    conditions = parse_where(where)
    low = -math.inf if min_loss is None else float(min_loss)
    high = math.inf if max_loss is None else float(max_loss)
    if not low <= high:
        raise InputError(f"No loss lies between {option('min_loss', low)} and {option('max_loss', high)}.")

    sources = Sources(source, hints_from(asked, log_pattern, list(conditions)))
    try:
        return _select(sources, asked, conditions, count, checkpoints, low, high)
    except InputError as error:
        # What was passed over, or could not be counted, may be the cause.
        context = [notice.message for notice in sources.notices if notice.code in ("not-read", "log-counts")]
        if not context:
            raise
        raise InputError(" ".join([str(error), *context])) from None


def _select(
    sources: Sources,
    asked: dict[str, str | None],
    conditions: dict[str, list[str]],
    count: Count | None,
    checkpoints: Checkpoints | None,
    low: float,
    high: float,
) -> RunTable:
    reading = Reading(sources.raw, asked)
    found, values = reading.found, reading.values
    reading.notices += sources.notices
    reading.drop(sources.repeated_runs(), "another folder has the same run")
    chosen = apply_where(reading, conditions)

    choose_columns(reading, recounting=count is not None)
    if count:
        find_embeddings(reading)
    find_experts(reading)
    complete(reading)

    rows.drop_headers(reading)
    rows.drop_summaries(reading)
    settings = find_settings(reading)
    runs = find_runs(reading, settings)
    launched = reading.used
    rows.drop_unfinished(reading, runs, settings.text, chosen)
    plausible.check_filled(reading)
    rows.drop_diverged(reading, runs)
    rows.drop_bad_cells(reading)
    rows.drop_copies(reading)
    plausible.check_lengths(reading)

    counts = check_counts(reading)
    check_flops(reading, counts)
    counted_params, counted_flops = recount(reading, count)
    trials = Trials(reading, runs, settings, chosen)
    refuse_mixtures(trials)
    trials.keep_best()
    plausible.check_runs(reading, trials.rows[reading.used[trials.rows]], counts)
    refuse_shifted_losses(trials)
    trials.describe_replicates()

    factor = np.nan_to_num(counted_flops[reading.used] / values["flops"][reading.used], nan=1.0)
    values |= {"params": counted_params, "flops": counted_flops}
    recounted = bool((abs(factor - 1) > 1e-9).any())
    settle_budget(reading, runs, recounted)
    # Curves are of every finished run: one that ends under `min_loss` began above it.
    earlier, curves = mid_schedule(trials, checkpoints), None
    if earlier.any():
        curves = our_columns(reading, runs).filter(CURVE_COLUMNS)
        reading.drop(earlier, "a checkpoint before the end of its run, used only for the envelope")
    elif sources.folders:
        curves = sources.curves(our_columns(reading, runs).assign(recount=factor))
    # Thresholds come last, or `min_loss` would crown a worse trial in place of the best.
    rows.drop_outside(reading, low, high)
    if (unit := found["loss"].loss_unit) != NATS:
        reading.note("loss-unit", f"The loss is in {unit}, and is fitted as it is.")

    tuning = trials.tuning(launched) if counts else None
    frame = every_column(reading, runs)
    columns = {role: found[role].name if role in found else None for role in MEASURES}
    about: dict[str, Any] = {
        "name": sources.name,
        "sha256": sources.sha256 or hashlib.sha256(frame[list(MEASURES)].to_numpy().tobytes()).hexdigest(),
        "location": sources.location,
        "rows": len(reading.raw),
        "columns": columns | {"run": runs.column},
        "count": count or stated_count(found),
        "recounted": recounted,
        "checkpoints": "final" if earlier.any() else "all",
        "filters": {
            "where": {key: texts[0] if len(texts) == 1 else texts for key, texts in conditions.items()},
            "min_loss": low if math.isfinite(low) else None,
            "max_loss": high if math.isfinite(high) else None,
        },
    }
    if len(sources.folders) == 1 and "run" in reading.raw.columns:
        confirmed = read_confirmations(sources.folders[0], set(reading.raw.labels("run")))
        about |= {"confirmations": confirmed} if confirmed else {}
    return RunTable(
        frame=frame,
        excluded=reading.exclusions(runs.names if runs.column else None),
        notices=tuple(reading.notices),
        curves=None if curves is None else rows.curves_within(curves, low, high),
        trials=tuning,
        loss_unit=unit,
        counts=counts,
        source=about | ({"study": read_settings(sources.folders[0])} if sources.folders else {}),
    )
