"""A table's runs in words and rows: what they are, how they were read, and what limits them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ..arrays import Floats, numbers_in
from ..classic.wording import SHARES
from ..findings import (
    COUNT_NAMES,
    Table,
    capitalised,
    counted,
    extent,
    format_amount,
    format_count,
    format_loss,
    format_share,
    listing,
    row_name,
)
from ..laws import KINDS
from ..models.family import StudyFamily
from ..runs import FitOptions, final_rows
from ..sizing.question import PUBLISHED

if TYPE_CHECKING:
    from ..tables.table import RunTable
    from .own_law import LawOptions
    from .result import Analysis

Rows = list[Sequence[str]]
MOST_ROWS = 2000
_MOST_NAMED = 300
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
_MOST_NUMBERED = 8  # rows left out for one reason, on one screen


def _experiment_facts(frame: Any) -> Iterator[tuple[str, str]]:
    """What only some tables have."""
    digits, accuracy = numbers_in(frame, "digits"), numbers_in(frame, "accuracy")
    if len(accuracy):
        task = f" on sums of up to {extent(digits, '{:g}'.format)} digits" if len(digits) else ""
        yield "Accuracy", f"{extent(accuracy, format_share)} exactly right{task}"
    for kind in KINDS:
        yield from kind.facts(frame)
    if "trunk" in frame and frame["trunk"].nunique() < frame["run"].nunique():
        yield "Trunks", f"{frame['trunk'].nunique():,}; the branches of each are resampled together"


def _extent_of(frame: Any, name: str) -> str:
    return extent(frame[name], partial(format_amount, name=name))


def runs_table(analysis: "Analysis", lead: str = "", most_reasons: int = 12) -> Table:
    """The runs in a few lines."""
    table, frame = analysis.table, analysis.table.frame
    notes = []
    if len(frame):
        extents = (f"{_extent_of(frame, name)} {COUNT_NAMES[name]}" for name in analysis.runs.measured)
        notes.append(f"{', '.join(extents)}; loss in {table.loss_unit}")
    notes += (f"{title}: {text}" for title, text in _experiment_facts(frame))
    left_out = excluded(table, _MOST_NUMBERED)
    counts = Counter(x.reason for x in table.excluded)
    for rows, reason in left_out[:most_reasons]:
        which = counted(counts[reason], "row")
        if counts[reason] <= _MOST_NUMBERED:
            which = f"row {rows}" if counts[reason] == 1 else f"rows {rows}"
        notes.append(f"Left out {which}: {reason}")
    more = sum(counts[reason] for _, reason in left_out[most_reasons:])
    if more:
        notes.append(f"Left out {counted(more, 'row')} for other reasons; the JSON has all.")
    runs = frame["run"].nunique()
    used = counted(runs, "run") if runs == len(frame) else f"{len(frame):,} rows of {counted(runs, 'run')}"
    return Table(lead + used, notes=notes)


def setup(analysis: "Analysis") -> Rows:
    table, frame, measured = analysis.table, analysis.table.frame, analysis.runs.measured
    runs = frame["run"].nunique()
    used = f"{runs:,}" if runs == len(frame) else f"{runs:,}, in {len(frame):,} rows"
    if table.excluded:
        used += f"; {counted(len(table.excluded), 'row')} left out"
    rows: Rows = [("Runs", used)]
    if len(frame):
        for name in measured:
            text = _extent_of(frame, name)
            if name == "flops" and len(measured) > 1:
                text += f", about {analysis.runs.cost}"
            rows.append((capitalised(COUNT_NAMES[name]), text))
        rows.append(("Loss", f"{extent(frame['loss'], format_loss)} {table.loss_unit}"))
    rows += _experiment_facts(frame)
    for name, title in _STUDY_FACTS.items():
        values = frame[name].dropna().drop_duplicates().sort_values().tolist() if name in frame else []
        if values:
            rows.append(
                (title, ", ".join(map(str, values)) if len(values) <= 6 else f"{values[0]} to {values[-1]}")
            )
    return rows + reading_rows(table, analysis.options)


def reading_rows(table: "RunTable", options: "FitOptions | LawOptions") -> Rows:
    rows: Rows = []
    filters = table.source.get("filters", {})
    kept = [f"{column} = {value}" for column, value in filters.get("where", {}).items()]
    for key, sign in ("min_loss", "≥"), ("max_loss", "≤"):
        if filters.get(key):
            kept.append(f"loss {sign} {filters[key]:g}")
    if kept:
        rows.append(("Filters", "; ".join(kept)))
    renamed = [f"{role} from “{x}”" for role, x in table.source.get("columns", {}).items() if x and x != role]
    if renamed:
        rows.append(("Columns", ", ".join(renamed)))
    rows.append(
        ("Fitting", f"{options.objective} objective, {options.resamples:,} resamples, seed {options.seed}")
    )
    digest = table.source.get("sha256")
    if digest:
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


def run_table(analysis: "Analysis") -> RunList:
    every = analysis.table.frame
    far = {outlier.row for outlier in analysis.diagnostics.outliers[:MOST_ROWS]}
    far.update(analysis.runs.contradicted)
    finals = final_rows(every)
    frame = every[every.index.isin(finals.index[:MOST_ROWS]) | every["row"].isin(far)]

    shown: dict[str, tuple[str, Any]] = {}
    for name, noun in COUNT_NAMES.items():
        shown[name] = capitalised(noun), partial(format_amount, name=name)
        for kind in KINDS:
            shown |= kind.listed_columns(after=name)
    shares = {name: (title, format_share) for name, title in SHARES.items()}
    frame = frame.assign(**{name: numbers_in(frame, name) for name in (*shown, *shares) if name in frame})
    shown["lr"] = "Learning rate", lambda x: f"{x:.3g}" if isinstance(x, float) else str(x)
    shown["seed"] = "Seed", str

    law, errors = analysis.residuals(frame) or (None, None)
    notes = [f"A residual is how far the loss lies above {law}."] if law else []
    if len(finals) < len(every):
        notes.append("Each run's last checkpoint, and any outlier.")
    return run_list(analysis.table, len(finals), frame, errors, shown | shares, notes, far)


def run_list(
    table: "RunTable",
    count: int,
    frame: Any,
    errors: Floats | None,
    shown: dict[str, tuple[str, Any]],
    notes: list[str],
    outliers: set[int],
) -> RunList:
    """The loss and its residual come first, where a phone shows them."""
    numbers, names = [str(row) for row in frame["row"]], frame["run"].tolist()
    has_names = names != [f"row {number}" for number in numbers]
    columns = [("Row", numbers)]
    if has_names:
        columns.append(("Run", names))
    columns.append(("Loss", list(map(format_loss, frame["loss"]))))
    if errors is not None:
        columns.append(("Residual", [f"{error:+.2%}" for error in errors]))
    for name, (title, show) in shown.items():
        if name in frame and frame[name].notna().any():
            cells = zip(frame[name].tolist(), frame[name].isna(), strict=True)
            columns.append((title, ["" if is_blank else show(x) for x, is_blank in cells]))

    notes = [" ".join(["Rows count from 1, below the header.", *notes]) if count else "No runs."]
    if count > MOST_ROWS:
        notes.append(f"The first {MOST_ROWS:,} of {count:,}; the JSON has them all.")
    tally = f"{count:,}"
    if outliers:
        tally += f"; {counted(len(outliers), 'outlier')}"
    if table.excluded:
        tally += f"; {counted(len(table.excluded), 'row')} left out"
    header, texts = zip(*columns, strict=True)
    rows: Rows = list(zip(*texts, strict=True))
    return RunList(tally, header, rows, notes, set(map(str, outliers)), 1 if has_names else None)


def left_out_table(table: "RunTable") -> Table:
    """By name where there are few enough to read, and else by ranges of rows."""
    names: dict[str, list[str]] = {}
    if len(table.excluded) <= _MOST_NAMED:
        for exclusion in table.excluded:
            if exclusion.run:
                names.setdefault(exclusion.reason, []).append(row_name(exclusion.row, exclusion.run))
    rows = []
    for numbers, reason in excluded(table, MOST_ROWS):
        by_number = f"Row {numbers}" if numbers.isdigit() else f"Rows {numbers}"
        rows.append((", ".join(names.get(reason, ())) or by_number, reason))
    notes = []
    if len(rows) > MOST_ROWS:
        notes.append(f"And more, for {len(rows) - MOST_ROWS:,} other reasons; the JSON has all.")
    return Table(f"{counted(len(table.excluded), 'row')} left out", (), rows[:MOST_ROWS], notes)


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


def limits(analysis: "Analysis") -> Iterator[str]:
    """What limits a comparison of a table's exponents with the published ones."""
    frame, family = analysis.table.frame, analysis.runs.family
    if len(frame) and "flops" in analysis.runs.measured:
        low, high = frame["flops"].min(), frame["flops"].max()
        gap = PUBLISHED["chinchilla"][1]["flops"][0] / high
        below = f" The smallest of those is {format_count(gap)} times the largest here."
        yield (
            f"Scale. The runs span a factor of {format_count(high / low)} in compute, and Chinchilla's "
            f"about 10K.{below if gap > 2 else ''}"
        )
    if isinstance(family, StudyFamily):
        yield f"Counting. {_counting(frame, family)}"
        rates = "one learning rate" if frame["lr"].nunique() == 1 else "a learning rate for each width"
        batches = "one batch size" if frame["batch_size"].nunique() == 1 else "several batch sizes"
        rates = "the recipe's rule for learning rates" if "lr" in family.by_rule else rates
        yield (
            f"Tuning. The study used {rates} and {batches}, not the best for each run. Mending warm-up, "
            f"counting and tuning moved a from 0.835 to 0.497 for Porian et al. 2024."
        )
        most = numbers_in(analysis.runs.rows, "epochs").max()
        if most > 1.01:
            yield f"Repetition. Some runs read their data {most:.1f} times; the fits take tokens as fresh."
    else:
        yield (
            "Counting. Chinchilla counted every parameter and Kaplan left embeddings out. This table's "
            "sizes are used as given, and at small scale the choice alone can move a by 0.2 or more."
        )
        yield (
            "Tuning. The fits assume that every run had a fair learning rate, batch size and warm-up. "
            "Mending those and the counting moved a from 0.835 to 0.497 for Porian et al. 2024."
        )
    yield "Data. Losses and tokens per parameter belong to one corpus and tokenizer. Only exponents compare."
    yield "Intervals. The forecast's allow for a wrong form, others only for noise, none for a new recipe."


def _counting(frame: Any, family: StudyFamily) -> str:
    if not family.embeddings:
        return "Sizes and FLOPs leave out the embedding and the head, as Kaplan's do and Chinchilla's do not."
    stated = numbers_in(frame, "embedding_params")
    share = (stated if len(stated) else family.vocab_size * frame["d_model"]) / frame["params"]
    flops = "are 6ND" if family.data == "addition" else "include the head and attention"
    return (
        f"Sizes include the embedding, as Chinchilla's do and Kaplan's do not; it is "
        f"{extent(share, '{:.0%}'.format)} of these models. FLOPs {flops}."
    )
