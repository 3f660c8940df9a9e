"""`read_law_inputs`: a table for a law of the user's own.

Its rows are judged as `read_runs` judges them. But such a law may take any column, so every tuning trial
and checkpoint stays, and only the counts that it takes must be there.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from ..errors import InputError, option
from ..findings import counted
from ..laws import LAW_COLUMNS
from ..raw.headers import read_header, says, step_column
from ..solver.estimates import FEWEST_RUNS
from . import study
from .checks import finished_runs
from .columns import (
    choose,
    choose_loss,
    complete_counts,
    derive_counts,
    find_embeddings,
    find_law_columns,
    how_to_name,
    recount,
    stated_embeddings,
)
from .epochs import refuse_corpus_as_tokens, unique_tokens
from .experiments import refuse_mixtures, refuse_shifted_losses
from .read import ReadOptions, Source, Sources
from .reading import Reading, read_column, varies_within
from .rows import RunIndex, drop_outside, sort_other_columns
from .shifts import refuse_shifting_settings
from .table import COUNTS, RunTable
from .trials import Trials

_ROLES = (*COUNTS, *(column.name for column in LAW_COLUMNS))


def read_law_inputs(
    source: Source | Sequence[Source] | RunTable,
    names: Mapping[str, str],
    labels: Sequence[str],
    options: ReadOptions,
) -> RunTable:
    """The frame has `row`, `run`, `loss`, each of `names` from its column, and any `labels` as text.

    A name such as `tokens` is found, converted or derived as for any fit. Other columns stand as they are.
    """
    taken = {"row", "run", "loss"} & {*names}
    if taken:
        raise InputError(f"A law cannot take a column named {taken.pop()!r}. Rename it.")
    hints = options.hints
    hints = hints._replace(named={*hints.named, *map(str.casefold, names.values())})
    if isinstance(source, RunTable):
        # Its rows have been judged. Without its other columns, none is judged again.
        wanted = [x for x in map(str, source.frame) if x in ("loss", *labels) or hints.wants(x)]
        source = source.frame[wanted]
    sources = Sources(source, hints)
    with sources.explaining_errors():
        return _select(sources, names, labels, options)


def _select(
    sources: Sources, names: Mapping[str, str], labels: Sequence[str], options: ReadOptions
) -> RunTable:
    raw = sources.raw
    roles = {name: _role(name, column, raw.find(column)) for name, column in names.items()}
    # A law may take two sizes, such as active and total parameters, and each keeps its own column.
    claims = Counter(roles.values())
    roles = {name: role for name, role in roles.items() if role and (name == role or claims[role] == 1)}
    plain = {name: raw.find(column) or "" for name, column in names.items() if name not in roles}
    _refuse_unknown([names[name] for name, column in plain.items() if not column], sources)

    reading, chosen = sources.start(options)
    for name, role in roles.items():
        if not reading.asked.get(role) and (raw.find(name) or name != names[name]):
            reading.asked = {**reading.asked, role: names[name]}
    _find_loss(reading, plain.values())
    _find_counts(reading, roles.values(), recounting=options.count is not None)
    other = sort_other_columns(reading, study.KIND_OF_COLUMN if sources.is_study else {})
    counts = [role for role in COUNTS if role in roles.values()]
    runs = finished_runs(reading, other, {*chosen, *plain.values()}, counts)
    if options.count:
        embeddings = study.embeddings(reading) if sources.is_study else stated_embeddings(reading)
        recount(reading, options.count, embeddings)
    if "unique_tokens" in roles.values():
        _complete_unique_tokens(reading, runs)

    values = reading.values | reading.recounted
    _refuse_unknown([name for name, role in roles.items() if role not in values], sources)
    origins = {role: quantity.name for role, quantity in reading.found.items()}
    columns = {name: plain.get(name) or origins.get(roles[name], name) for name in names}
    inputs = {}
    for name, column in columns.items():
        inputs[name] = (
            values[roles[name]] if name in roles else read_column(reading, name, column).numbers.values
        )
        reading.drop(~np.isfinite(inputs[name]), f"{column!r} is blank or not a finite number")

    # The law tells apart the runs that differ in what it takes, and a back-test those that it holds out.
    held = {name: raw.find(name) or "" for name in labels if raw.find(name)}
    pooled = {column: ["*"] for column in (*plain.values(), *held.values()) if column not in origins.values()}
    trials = Trials(reading, runs, other, chosen | pooled)
    _refuse_mixtures(trials, sources.is_study)
    together = _settle_checkpoints(trials, options)
    drop_outside(reading, *options.loss_range)
    if not reading.used.any():
        reasons = dict.fromkeys(exclusion.reason for exclusion in reading.exclusions())
        raise InputError(f"No rows are left to fit: {'; '.join(reasons) or 'the table is empty'}.")

    texts = {name: raw.text(column).to_pylist() for name, column in held.items()}
    run_names = runs.names
    if options.run and runs.column:  # the user's groups stay whole, though they hold several runs
        run_names = pc.if_else(raw.blank(runs.column), run_names, raw.text(runs.column))
    own = {"row": np.arange(1, len(raw) + 1), "run": run_names.to_pylist()}
    about: dict[str, Any] = {
        "name": sources.name,
        "sha256": sources.sha256,
        "location": sources.location,
        "columns": columns | {"loss": origins["loss"], "run": together},
        "converted": [
            name for name in roles if roles[name] in origins and reading.found[roles[name]].conversion
        ],
        "filters": options.filters,
    }
    frame = pd.DataFrame(texts | own | inputs | {"loss": values["loss"]})
    return RunTable(
        frame=frame[reading.used].reset_index(drop=True),
        excluded=reading.exclusions(runs.names if runs.column else None),
        notices=tuple(reading.notices),
        source=about,
    )


def _role(name: str, column: str, found: str | None) -> str:
    """What a name in the law stands for; nothing, if it is just a column.

    `D` or `params_m` is a count only where the user has mapped it to a column: `D` alone may be a
    constant that lacks its bounds, and `params_m` says what unit the law wants.
    """
    if name in COUNTS or (name in _ROLES and name == column and not found):
        return name
    header = read_header(name)
    is_plain = header.scale == 1 and not header.log_base
    is_mapped_count = name != column and (not found or read_header(found).role == header.role)
    return header.role if header.role in COUNTS and is_plain and is_mapped_count else ""


def _refuse_unknown(names: list[str], sources: Sources) -> None:
    if names:
        raise InputError(
            f"The law names {', '.join(map(repr, names))}, which is neither a column nor a constant with "
            f"bounds. {sources.raw.listing()}"
        )


def _find_loss(reading: Reading, inputs: Collection[str]) -> None:
    """A column that the user names is predicted as it stands, though it be a perplexity."""
    choose_loss(reading, skip=inputs)
    loss = reading.found["loss"]
    if loss.conversion and reading.asked["loss"]:
        reading.found["loss"] = replace(loss, values=loss.numbers.values, conversion="")


def _find_counts(reading: Reading, roles: Collection[str], *, recounting: bool) -> None:
    """Those that the law does not take only help to tell runs apart, so doubts about them stop nothing."""
    notices = len(reading.notices)
    wanted = [role for role in COUNTS if role in roles]
    doubts: dict[str, InputError] = {}
    for role in COUNTS:
        try:
            choose(reading, role, recounting=recounting)
        except InputError as error:
            doubts[role] = error
    lacking = [role for role in wanted if role not in reading.found]
    for role, doubt in doubts.items():
        if reading.asked[role] or role in lacking or (lacking and len(reading.counts) < 2):
            raise doubt
    if lacking:
        complete_counts(reading, recounting=recounting)
    find_law_columns(reading)
    if "tokens" in wanted:
        refuse_corpus_as_tokens(reading)
    lacking = [role for role in lacking if role not in reading.found]
    if lacking and len(reading.counts) < 2:
        raise InputError(
            f"The law names {lacking[0]!r}, and no column gives that count. {how_to_name(reading)}"
        )
    if recounting:
        find_embeddings(reading)
    derive_counts(reading)
    step = step_column(reading.raw.names)
    if step and reading.counts in ([], ["params"]):
        reading.steps = read_column(reading, "step", step).values
    as_written = all(
        role in reading.found
        and reading.found[role].name == reading.asked[role]
        and np.array_equal(reading.values[role], reading.found[role].numbers.values, equal_nan=True)
        for role in wanted
    )
    if as_written and not reading.found["loss"].conversion:
        del reading.notices[notices:]


def _complete_unique_tokens(reading: Reading, runs: RunIndex) -> None:
    values = reading.values
    if "unique_tokens" in values:  # a blank is a run that repeats nothing
        given = values["unique_tokens"]
        values["unique_tokens"] = np.where(np.isnan(given), values["tokens"], given)
        return
    derived = unique_tokens(reading, runs)
    if derived:
        column, values["unique_tokens"] = derived
        reading.note("derived", f"The table gives no unique tokens, so they come from {column!r}.")


def _refuse_mixtures(trials: Trials, is_study: bool) -> None:
    if is_study:
        study.refuse_mixtures(trials)
        return
    # A column that sets some runs aside for a test is no experiment, unless it gives a run two losses.
    other = trials.other
    splits = [
        x for x in other.text if says(x, "split|fold") and not varies_within(trials.point, trials.codes(x))
    ]
    trials.other = replace(
        other,
        labels=[x for x in other.labels if x not in splits],
        text=[x for x in other.text if x not in splits],
    )
    refuse_mixtures(trials)
    if trials.reading.counts:
        refuse_shifted_losses(trials)
        refuse_shifting_settings(trials)


def _settle_checkpoints(trials: Trials, options: ReadOptions) -> str | None:
    """Keep those asked for, and name what the rows of one run share, if they are to be resampled together."""
    reading, runs = trials.reading, trials.runs
    earlier = reading.used.copy()
    earlier[trials.rows] = False
    if options.checkpoints == "final":
        reading.drop(earlier, "a checkpoint before the end of its run")
    elif earlier.any() and not options.checkpoints:
        message = (
            f"The {reading.used.sum():,} rows are checkpoints of {counted(len(trials.rows), 'run')}, and the "
            f"law is fitted to all of them. For each run's last, give {option('checkpoints', 'final')}."
        )
        reading.note("checkpoints", message)
    if options.run:
        return runs.column
    has_checkpoints = (earlier & reading.used).any()
    return (runs.column or "run") if has_checkpoints and len(trials.rows) >= FEWEST_RUNS else None
