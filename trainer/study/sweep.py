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
from typing import TYPE_CHECKING, Any, Protocol

from ...core.errors import InputError
from ...core.models.architecture import LADDER, Architecture
from ...core.stored import BEFORE_RECIPES
from ...core.study_format import SETTINGS_FILE, Confirmation, read_stored
from ..cell import Cell, Counts, Progress, Record, own_shares
from ..machine import digest
from .design import CELLS_IN_HAND, CONFIRM_AHEAD, Design
from .folder import Folder
from .grid import DataSummary, Grid, PlannedCell
from .ownership import claim_folder, describe, keep_other_study
from .settings import Study
from .timed import FINISH_SECONDS, Pace, TimedDesign, Timing, survey

if TYPE_CHECKING:
    from .results import Tables

log = logging.getLogger(__name__)

_TABLE_SECONDS = 60.0  # between rewrites of the tables
_CLOCK_SECONDS = 5.0  # between saves of the time that a timed study has used
# The corpus's fingerprint stands for the first two.
_NOT_IN_KEY = ("text_column", "validation", "confirm", "directory", "log_pattern")
_SAMPLE_SIZE = LADDER[4]  # at which a user's model is fingerprinted, where a study names no sizes


class Runner(Protocol):
    """What a study asks of whatever trains its cells.

    It starts nothing before there is work. Checkpoints and retries are its own affair.
    """

    progress: dict[str, Progress]  # of the running cells that have reported any, by name

    @property
    def data(self) -> DataSummary: ...

    @property
    def workers(self) -> int: ...

    def count(self, architecture: Architecture) -> Counts:
        """Of the model that it would train."""

    def usual_budget(self) -> float:
        """FLOPs that suit its hardware, to within a few orders of magnitude."""

    def measure(self, cells: list[Cell]) -> Pace: ...

    def expect(self, cells: list[Cell], complete: bool) -> None:
        """These cells are to come, and if the list is `complete`, no others."""

    def recorded(self, cell: Cell, folder: Folder) -> Record | None:
        """How a cell ended in an earlier start, if it did."""

    def reserve(self, cell: Cell, folder: Folder) -> tuple[float, float]:
        """This cell will have the machine to itself. Gives its real parameters and tokens."""

    def train(self, pending: list[PlannedCell], folder: Folder) -> list[Record]:
        """Start in order what is not running and has room, wait a moment, and give the cells that ended."""

    def interrupt(self, folder: Folder) -> Iterator[Record]:
        """Keep what can be kept of the running cells, and yield those that end meanwhile."""

    def close(self) -> None: ...


class Waiting(Exception):
    """From a runner that can do no more until the user has."""


@dataclass(frozen=True)
class Status:
    """A study under way. An adaptive one learns of more cells as it goes."""

    finished: list[tuple[PlannedCell, Record]]  # since it was last started
    running: list[tuple[PlannedCell, Progress]]
    cells_done: int
    cells: int
    fraction: float
    seconds_left: float | None


Watch = Callable[[Status], None] | None


class Workload:
    """Some cells to train, and the results of those that have ended."""

    def __init__(self, least_flops: float = 0) -> None:
        self.least_flops = least_flops  # that the cells will come to, when all are known
        self.entries: dict[str, PlannedCell] = {}
        self.results: dict[str, Record] = {}
        self.want([])

    def want(self, entries: list[PlannedCell]) -> None:
        self.entries = {entry.cell.id: entry for entry in entries}
        self.pending = [entry for name, entry in self.entries.items() if name not in self.results]
        self._shares = own_shares(entry.cell for entry in entries)  # of its steps that each branch trains
        self._flops = sum(map(self._spent, self.entries))
        self._flops_done = sum(map(self._spent, self.entries.keys() & self.results.keys()))

    def add(self, record: Record) -> None:
        self.results[record.cell.id] = record
        self.pending = [entry for entry in self.pending if entry.cell.id not in self.results]
        self._flops_done += self._spent(record.cell.id)

    def progress(self, running: list[tuple[PlannedCell, Progress]]) -> tuple[float, float | None]:
        """The share of the FLOPs that is done, and the seconds left at the speed of these cells."""
        done = self._flops_done + sum(self._spent(entry.cell.id, now.steps) for entry, now in running)
        speed = sum(now.tokens_per_second * entry.cell.flops_per_token for entry, now in running)
        total = max(self._flops, self.least_flops)
        return done / total, (total - done) / speed if speed else None

    def _spent(self, name: str, steps: int | None = None) -> float:
        """The FLOPs that are spent on a cell, in all or by some step."""
        cell = self.entries[name].cell
        inherited = cell.steps * (1 - self._shares.get(name, 1))
        return cell.step_flops * max(0, (steps or cell.steps) - inherited)


class Sweep:
    """One start of a study. `run` trains it, and `confirm` only tests its forecast."""

    def __init__(self, study: Study, runner: Runner, shard: tuple[int, int] | None = None) -> None:
        self.started = time.monotonic()
        if shard and not (study.budgets and study.sizes and (study.lr or not study.varies("lr"))):
            raise InputError(
                "--shard needs a fixed study, since shards cannot confer: give budgets, sizes and lr."
            )
        self.study = study
        self.runner = runner
        self.shard = shard
        self.data = runner.data
        self.cells = Workload()
        self.finished: list[tuple[PlannedCell, Record]] = []
        self.timing = Timing(lambda: (study.time or 0) - FINISH_SECONDS - (time.monotonic() - self.started))
        self.on_the_clock = bool(study.time)
        self.tables: Tables | None = None  # until the folder's tables are this study's
        self.warn_once = cache(lambda note: log.warning("%s", note))

    @property
    def results(self) -> dict[str, Record]:
        """Of the study's cells, and of a confirmation that this start trained."""
        return self.cells.results | {record.cell.id: record for _, record in self.finished}

    def run(self, out: Path, watch: Watch = None, force: bool = False) -> None:
        """Train the study's cells, write its tables, and end by confirming if it asks for that."""
        # A study with given budgets is designed first, so that a refusal leaves no folder.
        design = None if self.study.time else Design(self.study, self.data, self.runner.count, not self.shard)
        claim_folder(out, self.study, force, tables=True)
        self.about = describe(self.study, self.data)
        self.tables = None
        with Folder.open(out) as self.folder:
            self.previous = read_stored(out)
            with closing(self.runner), self._marking_a_new_folder():
                self.design = design or self._timed_design()
                self.cells.least_flops = 0 if self.shard else self.design.flops
                self._ask()
                if self.cells.results:
                    log.info("%d cells are already finished in %s.", len(self.cells.results), out)
                self._train_study(watch)
                if self.study.confirms and not self.shard:
                    self._end_by_confirming(watch)

    def confirm(self, out: Path, at: float | None, watch: Watch) -> Confirmation:
        """Test the forecast of the folder's table as it is. No other cell trains, and no table changes."""
        with Folder.open(out) as self.folder, closing(self.runner):
            self.previous = read_stored(out)
            if self.study.time:
                self.design = self._timed_design()
                self.on_the_clock = False  # this is not of the study's time
            else:
                self.design = Design(self.study, self.data, self.runner.count)
            self._ask()
            return self._confirm(lambda largest: at or CONFIRM_AHEAD * largest, watch)

    def _timed_design(self) -> Design:
        """With the decisions of the study's earlier starts, or of the same study with less time."""
        study, timing = self.study, self.timing
        assert study.time
        grid = Grid(study, self.data, count=self.runner.count)
        model = grid.counts(study.sizes[0] if study.sizes else _SAMPLE_SIZE).fingerprint
        settings = {name: value for name, value in study.settings().items() if name not in _NOT_IN_KEY}
        if settings.items() >= BEFORE_RECIPES.items():  # the key stays what it was before recipes had names
            settings = {name: value for name, value in settings.items() if name not in BEFORE_RECIPES}
        settings |= {"data": self.data.fingerprint, "model": model or False}

        def key_for(seconds: float) -> str:
            return digest([settings | {"time": seconds}, study.rules.version])

        key = key_for(study.time)
        decisions = self.folder.load_decisions(key)
        time_before = self.previous.settings.get("time") if self.previous else None
        if not decisions.survey and isinstance(time_before, float) and time_before < study.time:
            decisions = self.folder.load_decisions(key_for(time_before)).with_more_time()
        self.started -= decisions.seconds

        def save() -> None:
            if self.on_the_clock:
                decisions.seconds = time.monotonic() - self.started
                self.folder.save_decisions(key, decisions)

        timing.decisions = decisions
        timing.save = save
        if not decisions.survey:
            decisions.survey = survey(study, self.data, self.runner)
            save()
        return TimedDesign(study, self.data, decisions.survey, timing, count=self.runner.count)

    @contextmanager
    def _marking_a_new_folder(self) -> Iterator[None]:
        """So that what is written there is never taken for data. A refusal takes the mark back."""
        mark = self.folder.path / SETTINGS_FILE
        is_new = not mark.exists()
        if is_new:
            self.folder.save_settings(self.about)
        try:
            yield
        except InputError:
            if is_new and not self.tables:
                mark.unlink()
            raise

    def _ask(self) -> None:
        """Learn which cells are wanted. Finished ones are read from the folder, which may call for more."""
        cells = self.cells
        known = set(cells.entries)
        while True:
            entries = self.design.wanted(cells.results, self.warn_once)
            if self.shard:
                entries = share_of(entries, *self.shard)
            new = [entry.cell for entry in entries if entry.cell.id not in known]
            known = {entry.cell.id for entry in entries}
            records = (self.runner.recorded(cell, self.folder) for cell in new)
            stored = {record.cell.id: record for record in records if record}
            if not stored:
                break
            cells.results |= stored
        cells.want(entries)
        coming = [entry.cell for entry in cells.pending]
        if any(entry.role == "probe" for entry in cells.pending):
            coming += self.design.expected
        self.runner.expect(coming, complete=not self.study.adaptive)

    def _train_study(self, watch: Watch) -> None:
        last_written = time.monotonic()

        def follow(ended: list[Record]) -> None:
            nonlocal last_written
            # A study that is already there stays as it is until this one has shown that it can train.
            trained = self.runner.progress or any(record.status != "failed" for record in ended)
            if not self.tables and (trained or not self.previous):
                self._write_tables()
            if ended and len(self.cells.pending) < CELLS_IN_HAND * self.runner.workers:
                self._ask()
            if self.tables and time.monotonic() - last_written > _TABLE_SECONDS:
                self._write_tables()
                last_written = time.monotonic()

        try:
            self._train(self.cells, watch, follow)
        except BaseException as error:
            if self.tables or isinstance(error, Waiting):
                with suppress(OSError):
                    self._write_tables()
            raise
        self._write_tables()

    def _write_tables(self) -> None:
        from .results import Tables

        if not self.tables:
            tables = Tables(self.folder.path, self.study, self.data.content)
            tables.note_additions()
            keep_other_study(self.folder.path, self.previous, self.study, self.cells.entries.keys())
            self.folder.save_settings(self.about)
            self.tables = tables
        self.tables.write(list(self.cells.entries.values()), self.cells.results)

    def _end_by_confirming(self, watch: Watch) -> None:
        from .results import NoForecast

        results = self.cells.results

        def budget(largest: float) -> float:
            flops = self.design.confirmation_budget(largest, results)
            if not flops:
                raise NoForecast("No time is left to confirm the forecast. To do that, run isoflop confirm.")
            return flops

        if any(record.status == "failed" and not record.never_runs for record in results.values()):
            log.warning("The forecast will be confirmed once no cell has failed.")
            return
        try:
            self._confirm(budget, watch)
        except NoForecast as reason:
            log.warning("%s", reason)

    def _confirm(self, budget: Callable[[float], float], watch: Watch) -> Confirmation:
        from .results import ForecastTest

        test = ForecastTest(self.folder, self.design, self.cells.results, budget)
        return test.run(self.runner, partial(self._train_alone, watch=watch))

    def _train_alone(self, entry: PlannedCell, watch: Watch) -> Record:
        """A cell outside the study, with the machine to itself."""
        work = Workload()
        work.want([entry])
        self.runner.expect([entry.cell], complete=True)
        self.runner.reserve(entry.cell, self.folder)
        self._train(work, watch)
        return work.results[entry.cell.id]

    def _train(
        self, work: Workload, watch: Watch, follow: Callable[[list[Record]], None] = lambda ended: None
    ) -> None:
        """Until nothing is pending. `follow` hears of the cells that end in each round, and may add more."""
        last_saved = time.monotonic()
        try:
            while work.pending:
                with _deferring_interrupts():
                    ended = self.runner.train(work.pending, self.folder)
                    for record in ended:
                        self._keep(work, record)
                follow(ended)
                if self.folder.full:
                    raise OSError(errno.ENOSPC, "No space left on device")
                if ended or time.monotonic() - last_saved > _CLOCK_SECONDS:
                    self.timing.save()
                    last_saved = time.monotonic()
                if watch:
                    watch(self._status(work))
        except BaseException:
            with suppress(OSError):
                for record in self.runner.interrupt(self.folder):
                    self._keep(work, record)
                self.timing.save()
            raise

    def _keep(self, work: Workload, record: Record) -> None:
        entry = work.entries[record.cell.id]
        if record.status != "failed":
            self.folder.save(record)
        work.add(record)
        self.finished.append((entry, record))
        # A probe is meant to find where training diverges, and the design itself reports a retry.
        is_expected = record.status == "diverged" and (entry.role == "probe" or self.design.retries)
        if record.status != "done" and not is_expected:
            why, lead, output = record.note.partition(" Its output ends:")
            log.warning(
                "%s %s: %s. The sweep goes on without it.%s",
                *(entry, record.status, why.rstrip("."), lead + output),
            )

    def _status(self, work: Workload) -> Status:
        running = [(work.entries[name], progress) for name, progress in self.runner.progress.items()]
        left: float | None
        if self.on_the_clock and self.study.time:
            left = max(0.0, self.timing.left())
            fraction = 1 - left / self.study.time
        else:
            fraction, left = work.progress(running)
        return Status(self.finished, running, len(work.results), len(work.entries), fraction, left)


def share_of(entries: list[PlannedCell], shard: int, shards: int) -> list[PlannedCell]:
    """One shard's cells. Each cell or trunk, longest first, goes to the shard with the fewest FLOPs."""
    groups: dict[str, list[PlannedCell]] = {}
    for entry in entries:
        groups.setdefault(entry.cell.trunk or entry.cell.id, []).append(entry)
    loads = [(0.0, number) for number in range(1, min(shards, len(groups)) + 1)]
    ours = []
    for group in groups.values():
        load, lightest = loads[0]
        heapq.heapreplace(loads, (load + sum(entry.cell.flops for entry in group), lightest))
        if lightest == shard:
            ours += group
    return ours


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
