"""Running a study: ask the design what it wants, hand that to a runner, and keep what comes back."""

import errno
import heapq
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...core.errors import InputError
from ...core.models.architecture import LADDER
from ...core.study_format import BEFORE_RECIPES, SETTINGS_FILE
from ...core.tables.confirmations import Confirmation
from ..cache import digest
from ..cell import Progress, Record
from .budgets import TimedDesign, reopened
from .design import AHEAD, PLENTY, Design
from .folder import Folder
from .grid import Grid, PlannedCell
from .ownership import claim_folder, describe, make_way, read_stored
from .pace import Timing
from .plan import FINISH_SECONDS, survey
from .runner import Runner, Waiting
from .settings import Study
from .trunks import own_shares

if TYPE_CHECKING:
    from .tabulate import Tables

log = logging.getLogger(__name__)

_TABLE_SECONDS = 60.0  # between rewrites of the tables
_CLOCK_SECONDS = 5.0  # between saves of the time that a timed study has used
# The corpus's fingerprint stands for the first two.
_NOT_IN_KEY = ("text_column", "validation", "confirm", "directory", "log_pattern")


@dataclass(frozen=True)
class Status:
    """A study under way. An adaptive one learns of more cells as it goes."""

    finished: list[tuple[PlannedCell, Record]]  # since it was last started
    running: list[tuple[PlannedCell, Progress]]
    cells_done: int
    cells: int
    fraction: float
    seconds_left: float | None


@contextmanager
def _deferring_interrupts() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends, so that it cannot fall between a cell's end and its record."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *interrupt: held.append(interrupt))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if held:
        usual(*held[0])


def share_of(entries: list[PlannedCell], shard: int, shards: int) -> list[PlannedCell]:
    """One shard's cells. Each cell or trunk, dearest first, goes to the shard with the fewest FLOPs."""
    groups: dict[str, list[PlannedCell]] = {}
    for entry in entries:
        groups.setdefault(entry.cell.trunk or entry.cell.id, []).append(entry)
    loads, ours = [(0.0, i) for i in range(1, min(shards, len(groups)) + 1)], []
    for group in groups.values():
        load, lightest = loads[0]
        heapq.heapreplace(loads, (load + sum(entry.cell.flops for entry in group), lightest))
        ours += group if lightest == shard else []
    return ours


class Sweep:
    def __init__(self, study: Study, runner: Runner, shard: tuple[int, int] | None = None) -> None:
        self.started = time.monotonic()
        if shard and not (study.budgets and study.sizes and (study.lr or not study.varies("lr"))):
            raise InputError(
                "--shard needs a fixed study, since shards cannot confer: give budgets, sizes and lr."
            )
        self.study, self.runner, self.shard, self.data = study, runner, shard, runner.data
        self.entries: dict[str, PlannedCell] = {}
        self.results: dict[str, Record] = {}
        self.finished: list[tuple[PlannedCell, Record]] = []
        self.timing = Timing(lambda: (study.time or 0) - FINISH_SECONDS - (time.monotonic() - self.started))
        self.tables: Tables | None = None  # until the folder's tables are this study's
        self.confirming, self.clocked = False, bool(study.time)
        self.warn_once = cache(lambda note: log.warning("%s", note))

    def _timed_design(self) -> Design:
        study, data, count, timing = self.study, self.data, self.runner.count, self.timing
        model = Grid(study, data, count=count).counts((study.sizes or LADDER[4:])[0]).fingerprint
        settings = {name: value for name, value in study.settings().items() if name not in _NOT_IN_KEY}
        if settings.items() >= BEFORE_RECIPES.items():
            settings = {name: value for name, value in settings.items() if name not in BEFORE_RECIPES}
        settings |= {"data": data.fingerprint, "model": model or False}

        def key_for(seconds: Any) -> str:
            return digest([settings | {"time": seconds}, study.rules.version])

        key, before = key_for(study.time), self.previous and self.previous.settings.get("time")
        saved = self.folder.load_design(key)
        if not saved["decided"] and isinstance(before, float) and before < settings["time"]:
            saved = self.folder.load_design(key_for(before))
            saved["decided"] = reopened(saved["decided"])
        self.started, timing.decided = self.started - saved["seconds"], saved["decided"]
        timing.save = lambda: self.folder.save_design(key, time.monotonic() - self.started, timing.decided)
        found = timing.frozen("survey", lambda: survey(study, data, self.runner))
        return TimedDesign(study, data, found, timing, count=count)

    def run(self, out: Path, watch: Callable[[Status], None] | None = None, force: bool = False) -> None:
        design = None if self.study.time else Design(self.study, self.data, self.runner.count, not self.shard)
        claim_folder(out, self.study, force, tables=True)
        self.about, self.tables = describe(self.study, self.data), None
        with Folder.open(out) as self.folder:
            self.previous = read_stored(out)
            with closing(self.runner), self._marking_a_new_folder():
                self.design = design or self._timed_design()
                pending = self._ask()
                if self.results:
                    log.info("%d cells are already finished in %s.", len(self.results), out)
                self._train(pending, watch)
                self._write_tables()
                if self.study.confirms and not self.shard:
                    self._end_by_confirming(watch)

    def _end_by_confirming(self, watch: Callable[[Status], None] | None) -> None:
        from .confirmation import NoForecast

        def budget(largest: float) -> float:
            if not (flops := self.design.confirmation_budget(largest, self.results)):
                raise NoForecast("No time is left to confirm the forecast. To do that, run isoflop confirm.")
            return flops

        if any(x.status == "failed" and not x.never_runs for x in self.results.values()):
            log.warning("The forecast will be confirmed once no cell has failed.")
            return
        try:
            self._confirm(budget, watch)
        except NoForecast as reason:
            log.warning("%s", reason)

    def confirm(self, out: Path, at: float | None, watch: Callable[[Status], None] | None) -> Confirmation:
        """Test the forecast of the folder's table as it is. No other cell trains, and no table changes."""
        with Folder.open(out) as self.folder, closing(self.runner):
            self.previous = read_stored(out)
            if self.study.time:
                self.design = self._timed_design()
                self.timing.save, self.clocked = lambda: None, False  # this is not of the study's time
            else:
                self.design = Design(self.study, self.data, self.runner.count)
            self._ask()
            return self._confirm(lambda largest: at or AHEAD * largest, watch)

    def _confirm(
        self, budget: Callable[[float], float], watch: Callable[[Status], None] | None
    ) -> Confirmation:
        from .confirmation import Trial

        self.confirming, reserve = True, partial(self.runner.reserve, folder=self.folder)
        trial = Trial(self.folder, self.design, self.results, budget)
        entry = trial.begin(reserve)
        if not (record := self.runner.recorded(cell := entry.cell, self.folder)):
            log.info(
                "The forecast for %s is a loss of %.4f. Training it.", entry, trial.confirmation.predicted
            )
            if repeats := self.design.grid.repetition(cell.tokens):
                log.warning(
                    "The confirmation repeats data, which the forecast does not allow for: %s.", repeats
                )
            self.entries, self.results = {cell.id: entry}, {}
            self.flops, self.flops_done = cell.flops, 0.0
            self.runner.expect([cell], complete=True)
            reserve(cell)
            self._train([entry], watch)
            record = self.results[cell.id]
        return trial.end(record)

    @contextmanager
    def _marking_a_new_folder(self) -> Iterator[None]:
        """So that what is written there is never taken for data. A refusal takes the mark back."""
        mark = self.folder.path / SETTINGS_FILE
        if new := not mark.exists():
            self.folder.save_settings(self.about)
        try:
            yield
        except InputError:
            if new and not self.tables:
                mark.unlink()
            raise

    def _ask(self) -> list[PlannedCell]:
        """The cells still to start. Finished ones are read from the folder, which may call for more."""
        while True:
            entries = self.design.wanted(self.results, self.warn_once)
            entries = share_of(entries, *self.shard) if self.shard else entries
            new = [entry.cell for entry in entries if entry.cell.id not in self.entries]
            self.entries = {entry.cell.id: entry for entry in entries}
            records = (self.runner.recorded(cell, self.folder) for cell in new)
            stored = {record.cell.id: record for record in records if record}
            self.results |= stored
            if not stored:
                break
        self.shares = own_shares(entry.cell for entry in entries)  # of its steps that each branch trains
        self.flops = sum(map(self._spent, self.entries))
        self.flops_done = sum(map(self._spent, self.entries.keys() & self.results.keys()))
        pending = [entry for name, entry in self.entries.items() if name not in self.results]
        later = self.design.expected if any(entry.role == "probe" for entry in pending) else []
        self.runner.expect([entry.cell for entry in pending] + later, complete=not self.study.adaptive)
        return pending

    def _train(self, pending: list[PlannedCell], watch: Callable[[Status], None] | None) -> None:
        try:
            self._train_all(pending, watch)
        except BaseException as error:
            with suppress(OSError):
                for record in self.runner.interrupt(self.folder):
                    self._finish(record)
                if self.tables or isinstance(error, Waiting):
                    self._write_tables()
                self.timing.save()
            raise

    def _train_all(self, pending: list[PlannedCell], watch: Callable[[Status], None] | None) -> None:
        tabled = clocked = time.monotonic()
        while pending:
            with _deferring_interrupts():
                for record in (ended := self.runner.train(pending, self.folder)):
                    self._finish(record)
            # A study that is already there stays as it is until this one has shown that it can train.
            trained = self.runner.progress or any(record.status != "failed" for record in ended)
            if not self.tables and (trained or not self.previous):
                self._write_tables()
            if ended:
                pending = [entry for entry in pending if entry.cell.id not in self.results]
                if not self.confirming and len(pending) < PLENTY * self.runner.workers:
                    pending = self._ask()
            if self.folder.full:
                raise OSError(errno.ENOSPC, "No space left on device")
            if ended or time.monotonic() - clocked > _CLOCK_SECONDS:
                self.timing.save()
                clocked = time.monotonic()
            if self.tables and time.monotonic() - tabled > _TABLE_SECONDS:
                self._write_tables()
                tabled = time.monotonic()
            if watch:
                watch(self._status())

    def _finish(self, record: Record) -> None:
        entry = self.entries[record.cell.id]
        if record.status != "failed":
            self.folder.save(record)
        self.results[entry.cell.id] = record
        self.finished.append((entry, record))
        self.flops_done += self._spent(entry.cell.id)
        retried = self.design.retries and record.status == "diverged"  # which the design reports
        if record.status != "done" and not retried and (entry.role != "probe" or record.status == "failed"):
            why, lead, output = record.note.partition(" Its output ends:")
            log.warning(
                "%s %s: %s. The sweep goes on without it.%s",
                entry,
                record.status,
                why.rstrip("."),
                lead + output,
            )

    def _write_tables(self) -> None:
        from .tabulate import Tables

        if self.confirming:
            return
        if not self.tables:
            tables = Tables(self.folder.path, self.study, self.data.content)
            tables.note_additions()
            make_way(self.folder.path, self.previous, self.study, self.entries.keys())
            self.folder.save_settings(self.about)
            self.tables = tables
        self.tables.write(list(self.entries.values()), self.results)

    def _spent(self, name: str, steps: int | None = None) -> float:
        """The FLOPs that this study spends on a cell, in all or by some step."""
        cell = self.entries[name].cell
        inherited = cell.steps * (1 - self.shares.get(name, 1))
        return cell.step_flops * max(0, (steps or cell.steps) - inherited)

    def _status(self) -> Status:
        running = [(self.entries[name], progress) for name, progress in self.runner.progress.items()]
        if self.clocked and self.study.time:
            left: float | None = max(0.0, self.timing.left())
            fraction = 1 - (left or 0.0) / self.study.time
        else:
            done = self.flops_done + sum(self._spent(entry.cell.id, now.steps) for entry, now in running)
            speed = sum(now.tokens_per_second * entry.cell.flops_per_token for entry, now in running)
            total = self.flops if self.shard or self.confirming else max(self.flops, self.design.flops)
            fraction, left = done / total, (total - done) / speed if speed else None
        return Status(self.finished, running, len(self.results), len(self.entries), fraction, left)
