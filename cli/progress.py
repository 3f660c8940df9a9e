"""Progress bars on a terminal. Elsewhere, a line for each finished cell and a line now and then."""

import time

import rich.progress
from rich.progress import BarColumn, TaskID, TaskProgressColumn, TextColumn

from ..core.quantities import format_count, format_duration
from ..trainer.cell import Cell, Progress
from ..trainer.study.sweep import Status
from .output import err, printable

_LINE_SECONDS = 20.0
_MOST_BARS = 16


def _speed(tokens_per_second: float | None, mfu: float | None) -> str:
    return f"{format_count(tokens_per_second or 0)} tokens/s" + ("" if mfu is None else f"  MFU {mfu:.0%}")


class Bars:
    def __init__(self) -> None:
        name, detail = (
            TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[detail]}")
        )
        columns = name, BarColumn(20), TaskProgressColumn(), detail
        self.progress = rich.progress.Progress(
            *columns, console=err, transient=True, disable=not err.is_terminal, refresh_per_second=4
        )
        self.tasks: dict[str, TaskID] = {}
        self.printed, self.last_line = 0, time.monotonic()

    def _show(self, rows: dict[str, tuple[float, str]]) -> None:
        for name in self.tasks.keys() - rows.keys():
            self.progress.remove_task(self.tasks.pop(name))
        for name, (fraction, detail) in rows.items():
            if name not in self.tasks:
                self.tasks[name] = self.progress.add_task(printable(name), total=1.0, detail="")
            self.progress.update(self.tasks[name], completed=fraction, detail=printable(detail))
        if not err.is_terminal and time.monotonic() - self.last_line > _LINE_SECONDS:
            name, (fraction, detail) = next(iter(rows.items()))
            err.print(f"{name}: {fraction:.0%}  {detail}")
            self.last_line = time.monotonic()

    @staticmethod
    def _row(cell: Cell, now: Progress) -> tuple[float, str]:
        left = format_duration((cell.steps - now.steps) * cell.step_tokens / now.tokens_per_second)
        speed = _speed(now.tokens_per_second, now.mfu)
        return now.steps / cell.steps, f"loss {now.loss:.3f}  {speed}  {left} left"

    def cell(self, cell: Cell, now: Progress) -> None:
        if now.held_out is not None and now.steps < cell.steps:
            err.print(f"step {now.steps}: held-out loss {now.held_out:.4f}")
        self._show({str(cell.size): self._row(cell, now)})

    def study(self, status: Status) -> None:
        for entry, record in status.finished[self.printed :]:
            result = record.status if record.loss is None else f"loss {record.loss:.4f}"
            result += "" if record.accuracy is None else f"  {record.accuracy:.0%} right"
            result += "" if record.dropped is None else f"  {record.dropped:.1%} dropped"
            speed = _speed(record.tokens_per_second, record.mfu)
            err.print(f"{entry!s:<30} {result}  {speed}  {format_duration(record.seconds)}")
        self.printed = len(status.finished)
        left = "" if status.seconds_left is None else f"  {format_duration(status.seconds_left)} left"
        rows = {"Study": (status.fraction, f"{status.cells_done} of {status.cells} cells{left}")}
        self._show(rows | {str(e): self._row(e.cell, now) for e, now in status.running[:_MOST_BARS]})
