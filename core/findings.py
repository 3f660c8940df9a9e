"""What a result tells a person: notices and tables of text, for the terminal, a page or a notebook."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

# How a table was read, and that it does not support every approach, are no cause for alarm.
ORDINARY = {
    *("derived", "converted", "count", "other-columns", "loss-unit", "checkpoints", "best-trial"),
    *("replicates", "budget", "experts", "one-count", "assumed-comparable", "set-aside"),
    *("no-envelope", "no-isoflop", "read", "log-counts", "training-loss"),
}


@dataclass(frozen=True)
class Notice:
    """A message, with a stable code for programs."""

    code: str
    message: str


class Notices(tuple[Notice, ...]):
    """Notices in order. `"poor-fit" in notices` asks for a code."""

    def __new__(cls, notices: Iterable[Notice] = ()) -> "Notices":
        return super().__new__(cls, notices)

    def __contains__(self, wanted: object) -> bool:
        return any(wanted in (notice, notice.code) for notice in self)


class Table(NamedTuple):
    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()
    command: str | None = None  # to be copied whole


def capitalised(text: str) -> str:
    """Unlike str.capitalize, it leaves FLOPs as they are."""
    return text[:1].upper() + text[1:]


def listing(items: Sequence[str], most: int, separator: str = ", ") -> str:
    shown = separator.join(items[:most])
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


def row_name(row: int, run: str) -> str:
    """A row's number, after its run's name if it has one."""
    number = f"row {row}"
    if run == number or run.endswith(f"({number})"):
        return run
    return f"{run} ({number})" if run else number


def run_label(run: str, row: int) -> str:
    """A run by its row, and by its name where it has one."""
    return f"row {row}" if run == f"row {row}" else f"{run} in row {row}"


def as_html(tables: Iterable[Table], warnings: Iterable[Notice]) -> str:
    """For notebooks, which bring their own style."""
    cell, parts = '<td style="text-align:left;white-space:pre">{}</td>'.format, []
    for title, header, rows, notes, command in tables:
        body = "".join(f"<tr>{''.join(cell(escape(x)) for x in row)}</tr>" for row in (header, *rows))
        parts.append(f"<p><b>{escape(title)}</b></p><table>{body}</table>")
        parts += (f"<p>{escape(text)}</p>" for text in (*notes, command) if text)
    return "".join([*parts, *(f"<p>{escape(notice.message)}</p>" for notice in warnings)])
