"""Descriptions as terminal text, and what ends `isoflop fit` and `isoflop run`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import rich.table

from ..core.describe.warnings import ORDINARY
from ..core.findings import Notice, Table
from .output import err, out, print_indented, print_json, with_flags_spelled

if TYPE_CHECKING:
    from ..core.api.analysis import Analysis


def present(
    analysis: "Analysis", folder: Path | None, json: bool, details: bool = False, *, at: float | None = None
) -> None:
    """Print an analysis as JSON, or as text with its answer `at` a budget.

    Given a folder whose files the caller has claimed, save it there with its report.
    """
    from ..core.api.sizing import advise
    from ..core.describe.confirmation import confirmations
    from ..core.describe.summary import summary_notices, summary_tables
    from ..core.sizing.advice import extrapolation

    far = advise(analysis, at) if at is not None or not json else None
    if folder is not None:
        analysis.save(folder / "fit.json", force=True)
    if json:
        confirmed = confirmations(analysis)
        latest = {"confirmation": confirmed[-1].to_dict()} if confirmed else {}
        ahead = {} if at is None else {"extrapolation": extrapolation(analysis, far, at)}
        print_json(analysis.to_dict() | latest | ahead)
        print_notices(analysis.warnings)
    else:
        print_tables(*summary_tables(analysis, far, at, details))
        print_notices(summary_notices(analysis, far, details))
    if folder is not None:
        _save_report(analysis, folder, at)


def save(analysis: "Analysis", folder: Path) -> None:
    """As `present` does, with nothing shown."""
    analysis.save(folder / "fit.json", force=True)
    _save_report(analysis, folder)


def _save_report(analysis: "Analysis", folder: Path, at: float | None = None) -> None:
    from ..report import write_report

    write_report(analysis, folder / "report.html", at=at, force=True)
    err.print(f"Wrote {folder / 'report.html'}, with every fit and check, and fit.json beside it.")


def print_notices(notices: Sequence[Notice]) -> None:
    if notices:
        err.print()
    for notice in notices:
        ordinary, message = notice.code in ORDINARY, with_flags_spelled(notice.message)
        err.print(f"{'Note' if ordinary else 'Warning'}: {message}", style=None if ordinary else "yellow")


def print_tables(*tables: Table) -> None:
    for place, (title, header, rows, notes, command) in enumerate(tables):
        out.print("\n" * bool(place) + title, style="bold")
        grid = rich.table.Table(
            *header, box=None, show_header=bool(header), header_style="dim", padding=(0, 0, 0, 2)
        )
        for row in rows:
            grid.add_row(*row)
        if rows:
            out.print(grid)
        for note in notes:
            print_indented(note)
        if command:
            out.print(f"  {command}", style="cyan", soft_wrap=True)
