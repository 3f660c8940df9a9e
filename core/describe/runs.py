"""A table's runs, and how they were read."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ..analysis.own_law import LawOptions, TableFit
from ..analysis.result import FitOptions, Fits
from ..analysis.rows import final_rows
from ..arrays import Floats
from ..findings import Table, listing, row_name
from ..laws.repeated import ONE_EPOCH
from ..quantities import extent, format_count, format_flops, format_loss, format_share, span
from .forecast import VARIABLE_NAMES, amount

if TYPE_CHECKING:
    from ..tables.table import RunTable

Rows = list[Sequence[str]]
MOST_ROWS = 2000
_MOST_NAMED = 300
# Shares that a study records beside the loss, with their titles.
SHARES = {"accuracy": "Accuracy", "dropped": "Dropped"}
_STUDY_FACTS = {
    "data": "Corpus",
    "tokenizer": "Tokenizer",
    "block_size": "Context",
    "batch_size": "Batch size",
    "lr": "Learning rate",
    "schedule": "Schedule",
    "seed": "Seeds",
    "device": "Device",
}


def numbers_in(frame: Any, name: str) -> Any:
    """A column's numbers, without its blanks. Empty where there is no such column."""
    import pandas as pd

    column = frame[name] if name in frame else pd.Series([])
    return pd.to_numeric(column, errors="coerce").dropna().astype(float)


def experiment_facts(frame: Any) -> Iterator[tuple[str, str]]:
    """What only some studies have: accuracy, experts, caps on the data and trunks."""
    digits, accuracy, experts, top_k, total, dropped, caps = (
        numbers_in(frame, name)
        for name in ("digits", "accuracy", "experts", "top_k", "total_params", "dropped", "unique_tokens")
    )
    whole, share = "{:g}".format, format_share
    if len(accuracy):
        task = f" on sums of up to {extent(digits, whole)} digits" if len(digits) else ""
        yield "Accuracy", f"{extent(accuracy, share)} exactly right{task}"
    if len(experts) and len(top_k) and len(total):
        yield (
            "Experts",
            f"{extent(experts, whole)}, with {extent(top_k, whole)} for each token; sizes count the active "
            f"parameters, of {extent(total, format_count)} in all",
        )
    if len(dropped):
        yield "Dropped", f"{extent(dropped, share)} of routed tokens found their expert full"
    if len(caps) and (epochs := frame["tokens"][caps.index] / caps).max() > ONE_EPOCH:
        yield (
            "Repeats",
            f"up to {epochs.max():.3g} epochs of {extent(caps[epochs > ONE_EPOCH], format_count)} tokens",
        )
    if "trunk" in frame and (trunks := frame["trunk"].nunique()) < frame["run"].nunique():
        yield "Trunks", f"{trunks:,}; the branches of each are resampled together"


def summary_table(fits: Fits, lead: str = "", most_reasons: int = 12) -> Table:
    """The runs in a few lines."""
    table, frame, notes = fits.table, fits.table.frame, []
    runs = frame["run"].nunique()
    used = f"{runs:,} run{'s' * (runs != 1)}"
    if len(frame):
        extents = (
            f"{extent(frame[x], partial(amount, variable=x))} {VARIABLE_NAMES[x]}" for x in fits.measured
        )
        notes.append(f"{', '.join(extents)}; loss in {table.loss_unit}")
    notes += (f"{title}: {text}" for title, text in experiment_facts(frame))
    left_out, counts = excluded(table, 8), Counter(x.reason for x in table.excluded)
    for rows, reason in left_out[:most_reasons]:
        which = _rows(counts[reason]) if counts[reason] > 8 else f"row{'s' * (counts[reason] > 1)} {rows}"
        notes.append(f"Left out {which}: {reason}")
    if more := sum(counts[reason] for _, reason in left_out[most_reasons:]):
        notes.append(f"Left out {_rows(more)} for other reasons; the JSON has all.")
    return Table(lead + (used if runs == len(frame) else f"{len(frame):,} rows of {used}"), notes=notes)


def setup(fits: Fits) -> Rows:
    table, frame, options = fits.table, fits.table.frame, fits.options
    runs = frame["run"].nunique()
    used = f"{runs:,}" if runs == len(frame) else f"{runs:,}, in {len(frame):,} rows"
    rows: Rows = [("Runs", used + f"; {len(table.excluded):,} rows left out" * bool(table.excluded))]
    if len(frame):
        extents = {
            "params": ("Parameters", extent(frame["params"], format_count)),
            "tokens": ("Tokens", extent(frame["tokens"], format_count)),
            "flops": (
                "FLOPs",
                extent(frame["flops"], format_flops) + f", about {fits.cost}" * (len(fits.measured) > 1),
            ),
        }
        rows += [extents[name] for name in fits.measured]
        rows.append(("Loss", f"{extent(frame['loss'], format_loss)} {table.loss_unit}"))
    rows += experiment_facts(frame)
    for name, title in _STUDY_FACTS.items():
        if name in frame and len(values := frame[name].dropna().drop_duplicates().sort_values()):
            few = ", ".join(map(str, values.iloc[:6]))
            rows.append((title, few if len(values) <= 6 else f"{values.iloc[0]} to {values.iloc[-1]}"))
    return rows + _reading(table, options)


def law_setup(fit: TableFit) -> Rows:
    bounds = "; ".join(f"{name} {span(ends, '{:g}'.format)}" for name, ends in fit.bounds.items())
    return [("Rows", f"{len(fit.table.frame):,}"), ("Bounds", bounds), *_reading(fit.table, fit.options)]


def _reading(table: "RunTable", options: FitOptions | LawOptions) -> Rows:
    rows: Rows = []
    filters = table.source.get("filters", {})
    kept = [f"{column} = {value}" for column, value in filters.get("where", {}).items()]
    kept += [
        f"loss {sign} {filters[key]:g}"
        for key, sign in (("min_loss", "≥"), ("max_loss", "≤"))
        if filters.get(key)
    ]
    if kept:
        rows.append(("Filters", "; ".join(kept)))
    if named := [
        f"{role} from “{x}”" for role, x in table.source.get("columns", {}).items() if x and x != role
    ]:
        rows.append(("Columns", ", ".join(named)))
    rows.append(
        ("Fitting", f"{options.objective} objective, {options.resamples:,} resamples, seed {options.seed}")
    )
    if digest := table.source.get("sha256"):
        rows.append(("SHA-256", f"{digest[:16]}…"))
    return rows


class RunList(NamedTuple):
    """A table whose first column is the row's number."""

    tally: str
    header: Sequence[str]
    rows: Rows
    notes: Sequence[str]
    outliers: set[str]  # by that number
    name_column: int | None


def residuals(fits: Fits, frame: Any) -> tuple[str, Floats] | None:
    """The law that describes every row, and each row's observed over predicted loss, less 1."""
    if (fit := fits.forecast) and fit.variable and not fits.experts:
        return "the forecast", frame["loss"].to_numpy() / fit.loss(frame[fit.variable].to_numpy()) - 1
    law = (
        "the law for experts" if fits.experts else "the repeated-data law" if fits.repeated else "the surface"
    )
    return None if (errors := fits.errors(frame)) is None else (law, errors)


def run_table(fits: Fits) -> RunList:
    every, mistakes = fits.table.frame, fits.forecast.mistakes if fits.forecast else ()
    far = {*mistakes, *(outlier.row for outlier in fits.diagnostics.outliers[:MOST_ROWS])}
    finals = final_rows(every)
    frame = every[every.index.isin(finals.index[:MOST_ROWS]) | every["row"].isin(far)]
    shows: dict[str, tuple[str, Any]] = {
        "params": ("Parameters", format_count),
        "experts": ("Experts", str),
        "total_params": ("In all", format_count),
        "tokens": ("Tokens", format_count),
        "unique_tokens": ("Unique", format_count),
        "flops": ("FLOPs", format_flops),
        "lr": ("Learning rate", lambda x: f"{x:.3g}" if isinstance(x, float) else str(x)),
        "seed": ("Seed", str),
        **{name: (title, format_share) for name, title in SHARES.items() if len(numbers_in(frame, name))},
    }
    frame = frame.assign(**{name: numbers_in(frame, name) for name in (*SHARES, "total_params")})
    found = residuals(fits, frame)
    notes = [f"A residual is how far the loss lies above {found[0]}."] if found else []
    notes += ["Each run's last checkpoint, and any outlier."] * (len(finals) < len(every))
    return _run_list(fits.table, len(finals), frame, found[1] if found else None, shows, notes, far)


def law_run_table(fit: TableFit) -> RunList:
    frame, names = fit.table.frame, fit.table.source["columns"]
    shows = {name: (names[name], format_count) for name in fit.law.columns}
    notes = ["A residual is how far the actual value lies above the law."]
    return _run_list(fit.table, len(frame), frame[:MOST_ROWS], fit.errors[:MOST_ROWS], shows, notes, set())


def _run_list(
    table: "RunTable",
    count: int,
    frame: Any,
    errors: Floats | None,
    shows: dict[str, tuple[str, Any]],
    notes: list[str],
    far: set[int],
) -> RunList:
    """The loss and its residual come first, where a phone shows them."""
    numbers, names = [str(row) for row in frame["row"]], frame["run"].tolist()
    named = names != [f"row {number}" for number in numbers]
    columns = [("Row", numbers), *[("Run", names)] * named, ("Loss", list(map(format_loss, frame["loss"])))]
    columns += [] if errors is None else [("Residual", [f"{error:+.2%}" for error in errors])]
    columns += [
        (title, ["" if blank else show(x) for x, blank in zip(frame[name].tolist(), blanks, strict=True)])
        for name, (title, show) in shows.items()
        if name in frame and not (blanks := frame[name].isna()).all()
    ]
    notes = [" ".join(["Rows count from 1, below the header.", *notes]) if count else "No runs."]
    notes += [f"The first {MOST_ROWS:,} of {count:,}; the JSON has them all."] * (count > MOST_ROWS)
    counts = [
        f"{count:,}",
        f"{len(far):,} outlier{'s' * (len(far) > 1)}" * bool(far),
        f"{_rows(len(table.excluded))} left out" * bool(table.excluded),
    ]
    header, cells = zip(*columns, strict=True)
    rows: Rows = list(zip(*cells, strict=True))
    return RunList(
        "; ".join(filter(None, counts)), header, rows, notes, set(map(str, far)), 1 if named else None
    )


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def left_out_table(table: "RunTable") -> Table:
    """By name where there are few enough to read, and else by ranges of rows."""
    names: dict[str, list[str]] = {}
    for x in table.excluded if len(table.excluded) <= _MOST_NAMED else ():
        names.setdefault(x.reason, []).extend([row_name(x.row, x.run)] * bool(x.run))
    rows = [
        (", ".join(names.get(reason, ())) or f"Row{'s' * (not x.isdigit())} {x}", reason)
        for x, reason in excluded(table, MOST_ROWS)
    ]
    more = [f"And more, for {len(rows) - MOST_ROWS:,} other reasons; the JSON has all."] * (
        len(rows) > MOST_ROWS
    )
    return Table(f"{_rows(len(table.excluded))} left out", (), rows[:MOST_ROWS], more)


def excluded(table: "RunTable", most: int) -> Rows:
    """Rows that were left out, and why. Neighbours are given as one range."""
    grouped: dict[str, list[list[int]]] = {}
    for exclusion in table.excluded:
        ranges = grouped.setdefault(exclusion.reason, [])
        if ranges and ranges[-1][1] == exclusion.row - 1:
            ranges[-1][1] = exclusion.row
        else:
            ranges.append([exclusion.row, exclusion.row])
    return [(listing(list(map(_range, ranges)), most), reason) for reason, ranges in grouped.items()]


def _range(ends: list[int]) -> str:
    first, last = ends
    return str(first) if first == last else f"{first}{', ' if last == first + 1 else ' to '}{last}"
