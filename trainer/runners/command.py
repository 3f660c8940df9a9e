"""A runner whose cells are trained by a user's own script. It never imports torch.

The design counts parameters and FLOPs as for our model. Here a cell keeps only its FLOPs from that: a few
steps of each size show what the script's model really costs, and its steps follow.
"""

import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ...core.errors import InputError
from ...core.findings import format_flops
from ...core.logs.files import RESULT_FILE, read_result
from ...core.logs.log import STATED_LOSS
from ...core.models.architecture import Architecture, Size
from ..cell import NEVER_RUNS, Cell, Counts, Progress, Record, built_in_counts
from ..machine import digest, usual_budget
from ..study.command import SETTINGS
from ..study.folder import Cost, Folder, Script
from ..study.grid import DataSummary, PlannedCell
from ..study.settings import Study
from ..study.timed import Pace
from .jobs import OUTPUTS, Costs, Job, JobMaker, budgeted_steps, cost_key
from .launchers import ByHand, Launcher
from .verdict import COUNTING_STEPS, NEAR, TOLD, VALIDATE_AT_THE_END, Outcome, read_outcome

log = logging.getLogger(__name__)

_FIRST_SIZES = 3  # that may all fail before the study stops
_MOST_LEEWAY = 2.0  # the factor by which a probe's or a confirmation's steps may be moved
_MOST_TIMED_STEPS = 10**6
_POLL_SECONDS = 0.5
_TIMED_SECONDS = 1.0  # of training, at the least, to tell it from starting up


class CommandRunner:
    def __init__(
        self, study: Study, launch: Callable[[], Launcher] | ByHand, folder: Path | None = None
    ) -> None:
        assert study.script
        self.study, self.command, self.folder = study, study.script, folder
        self.by_hand = isinstance(launch, ByHand)
        self._launch = (lambda: launch) if isinstance(launch, ByHand) else launch
        self._launcher: Launcher | None = None
        self.data = DataSummary(study.vocab_size or 256)
        self.progress: dict[str, Progress] = {}
        self.warn_once = cache(lambda note: log.warning("%s", note))
        self.jobs = JobMaker(study)
        self.script = Script(study, folder)
        self.costs = Costs(self.jobs, self.script, self.by_hand, self.warn_once)
        self.running: dict[str, tuple[Job, Cell]] = {}  # by job
        self.first_sizes: dict[Size, Record | None] = {}  # and how each failed, if it did
        self.reserved: set[str] = set()
        self.probes: set[str] = set()
        self.pace: Pace | None = None
        self.worked = False
        self.edited: str | None = None  # why no more may start
        self.overspent: str | None = None  # why none may go on

    @property
    def launcher(self) -> Launcher:
        if self._launcher is None:
            self._launcher = self._launch()
        return self._launcher

    @property
    def workers(self) -> int:
        return self.launcher.workers

    def _fingerprint(self, size: Size | None) -> str:
        about: list[Any] = [self.command.words, sorted(getattr(size, "fields", ()))]
        if self.script.known.mark:
            about.append(self.script.known.mark)
        return digest(about)

    def count(self, architecture: Architecture) -> Counts:
        return built_in_counts(architecture)._replace(fingerprint=self._fingerprint(architecture.size))

    def usual_budget(self) -> float:
        return usual_budget(self.launcher.has_gpus)

    def expect(self, cells: list[Cell], complete: bool) -> None:
        pass

    def _begin(self, folder: Folder) -> None:
        if not self.script.begun:
            self.script.begin(folder, {self._fingerprint(size) for size in self.command.ladder or [None]})

    def _start(self, job: Job, cell: Cell, folder: Folder) -> None:
        if not (self.edited or self.by_hand):
            self.edited = self.script.edited(folder)
        if not self.edited:
            self.running[job.run] = job, cell
            self.launcher.start(job)

    def _start_counting(self, cell: Cell, folder: Folder) -> None:
        counting = {cost_key(other) for job, other in self.running.values() if job.kind == "count"}
        if cost_key(cell) not in counting:
            self._start(self.costs.next_job(cell, folder), cell, folder)

    def _steps(self, cell: Cell, cost: Cost) -> int | Outcome:
        """Those that meet its budget, and end on a validation if the script has been seen to need that."""
        steps, rhythm = budgeted_steps(cell, cost), self.script.known.rhythm
        if not steps:
            budget = format_flops(cell.flops)
            return Outcome(problem=f"{budget} FLOPs are less than one step of the script's model")
        if not rhythm:
            return steps
        whole = max(1, round(steps / rhythm.every)) * rhythm.every + rhythm.plus
        # A probe or a forecast is good at any length.
        leeway = _MOST_LEEWAY if cell.id in self.reserved or cell.id in self.probes else NEAR
        if 1 / leeway <= whole / steps <= leeway:
            return whole
        return Outcome(
            problem=f"the script validates only every {rhythm.every:,} steps, and its budget takes "
            f"{steps:,}. {VALIDATE_AT_THE_END}"
        )

    def train(self, pending: list[PlannedCell], folder: Folder) -> list[Record]:
        self._begin(folder)
        self._stop_if_due()
        started = {cell.id for job, cell in self.running.values() if job.kind != "count"}
        ended = []
        for entry in pending:
            if len(self.running) >= self.workers or self.edited:
                break
            if entry.cell.id not in started:
                failure = self._start_cell(entry, folder)
                if failure:
                    ended.append(failure)
        ended += self._collect(folder, 0 if ended else _POLL_SECONDS)
        self._stop_if_hopeless(ended, folder)
        return ended

    def _start_cell(self, entry: PlannedCell, folder: Folder) -> Record | None:
        """Start it, or first the run that counts its size. Gives its record if it cannot run."""
        cell = entry.cell
        if entry.role == "probe":
            self.probes.add(cell.id)
        if len(self.first_sizes) < _FIRST_SIZES:
            self.first_sizes.setdefault(cell.size)
        cost = self.costs.known(cell, folder)
        if not cost:
            self._start_counting(cell, folder)
            return None
        if isinstance(cost, Outcome):
            return _failed(cell, cost)
        steps = self._steps(cell, cost)
        if isinstance(steps, Outcome):
            return replace(_failed(cell, steps), reported={NEVER_RUNS: True})
        kind = "probe" if entry.role == "probe" else "cell"
        if cell.id in self.reserved:
            kind = "confirmation"
        self._start(self.jobs.training(cell, kind, cost, steps, folder), cell, folder)
        return None

    def _collect(self, folder: Folder, seconds: float) -> list[Record]:
        records = []
        for name, outcome in self.launcher.wait(seconds).items():
            job, cell = self.running.pop(name)
            for note in outcome.notes:
                self.warn_once(note)
            if job.kind == "count":
                outcome = self.costs.learn(job, cell, outcome, folder)
            elif not self._will_run_again(job, cell, outcome, folder):
                records.append(self._record(job, cell, outcome, folder))
            if outcome.overspent and not self.by_hand:
                self.overspent = self.overspent or f"Of {cell.size}: {outcome.problem}. See {job.out}."
        return records

    def _will_run_again(self, job: Job, cell: Cell, outcome: Outcome, folder: Folder) -> bool:
        """A run that ended between validations shows their interval, and so the steps to end on one."""
        cost = self.costs.known(cell, folder)
        if not (outcome.rhythm and self.jobs.by_steps and isinstance(cost, Cost)) or self.by_hand:
            return False
        if not self.script.known.rhythm:
            self.script.remember(folder, replace(self.script.known, rhythm=outcome.rhythm))
            self.warn_once(
                "The script does not always validate at its end, so each cell's steps are moved to a "
                f"multiple of {outcome.rhythm.every:,}{', and one more' if outcome.rhythm.plus else ''}."
            )
        steps = self._steps(cell, cost)
        return not isinstance(steps, Outcome) and steps != job.request.steps

    def _record(self, job: Job, cell: Cell, outcome: Outcome, folder: Folder) -> Record:
        if outcome.problem:
            return _failed(cell, outcome)
        cost, request = self.costs.known(cell, folder), job.request
        assert isinstance(cost, Cost) and outcome.loss is not None and request.tokens and request.flops
        tokens = round(outcome.counts.get("tokens", outcome.share * request.tokens))
        flops = outcome.counts.get("flops", tokens * cost.flops_per_token)
        reported = {name: job.values[name] for name in SETTINGS if name in job.values}
        if cost.embedding_params:
            reported["embedding_params"] = cost.embedding_params
        if cost.batch_size:
            reported["batch_size"] = cost.batch_size
        reported |= {
            "steps": round(outcome.share * request.steps),
            "params": round(outcome.counts.get("params", cost.params)),
            "tokens": tokens,
            "flops": flops,
            "held_out": outcome.held_out,
            "metrics": outcome.metrics,
        }
        about: dict[str, Any] = {
            "reported": reported,
            "seconds": outcome.seconds,
            "versions": self.script.about(),
        }
        if math.isnan(outcome.loss):
            return Record(
                cell=cell, status="diverged", note="its loss is not finite" + _ending(outcome), **about
            )
        if not 1 / NEAR < flops / request.flops < NEAR:
            self.warn_once("The script does not train for as long as it is told, so runs miss their budgets.")
        return Record(
            cell=cell,
            status="done",
            loss=outcome.loss,
            curve=[(share * tokens, loss) for share, loss in outcome.curve],
            evaluations=[(tokens, outcome.loss)],
            tokens_per_second=tokens / outcome.seconds if outcome.seconds else None,
            **about,
        )

    def _stop_if_due(self) -> None:
        if self.overspent:
            raise InputError(
                f"The study stops, since its cells would cost far more than their budgets. {self.overspent} "
                "Have the script follow {steps} and report the tokens of the whole run, or give the "
                "--batch-size and --block-size that it uses. If its batch grows, give it {tokens} instead."
            )
        if self.edited and not self.running:
            raise InputError(self.edited)

    def _stop_if_hopeless(self, ended: list[Record], folder: Folder) -> None:
        """Once the first sizes have all failed, in a folder where this command has never worked."""
        for record in ended:
            if record.status == "done":
                self.worked = True
            elif record.cell.size in self.first_sizes and not record.never_runs:
                self.first_sizes[record.cell.size] = record
        failed = [record for record in self.first_sizes.values() if record]
        if self.worked or self.overspent or len(failed) < _FIRST_SIZES:
            return
        self.worked = folder.has_trained({record.cell.model for record in failed})
        if not self.worked:
            raise InputError(
                f"The first cells all failed, so the study stops. See {folder.path / OUTPUTS}. "
                f"Of {failed[0].cell.size}: {failed[0].note}"
            )

    def recorded(self, cell: Cell, folder: Folder) -> Record | None:
        """With any correction since: to its result.json, or to the counts of its size."""
        record = folder.load(cell)
        if not record:
            return None
        self._begin(folder)
        cost = self.costs.known(cell, folder)
        if not (isinstance(cost, Cost) and record.reported):
            return record
        job = self.jobs.training(cell, "cell", cost, record.reported["steps"], folder)
        if not job.out.exists():
            job = replace(job, out=job.out.with_name(cell.id))
        if self._is_corrected(record, job.out):
            corrected = self._record(job, cell, read_outcome(job.out, job.request), folder)
            if corrected.status == "failed":
                return None if self.by_hand else record
            corrected = replace(corrected, seconds=record.seconds)
            folder.save(corrected)
            return corrected
        if self.costs.is_recounted(cell, cost):
            self.warn_once(
                "The script's counting runs now give other counts, which its finished cells take too."
            )
            counts = {"params": cost.params, "flops": record.reported["tokens"] * cost.flops_per_token}
            if cost.embedding_params:
                counts["embedding_params"] = cost.embedding_params
            return replace(record, reported=record.reported | counts)
        return record

    def _is_corrected(self, record: Record, out: Path) -> bool:
        """Whether its result.json now says something else: by the user's word, or from a job that went on."""
        try:
            stated = read_result(out / RESULT_FILE)
        except InputError:
            return False
        known = record.reported | {STATED_LOSS: math.nan if record.loss is None else record.loss}
        names = stated.keys() & {STATED_LOSS, "params", "tokens", "flops"}
        differs = any(stated[name] and f"{stated[name]:.9g}" != f"{known[name]:.9g}" for name in names)
        return differs and (self.by_hand or TOLD in stated)

    def reserve(self, cell: Cell, folder: Folder) -> tuple[float, float]:
        self._begin(folder)
        self.reserved.add(cell.id)
        cost = self.costs.known(cell, folder)
        while not cost:
            self._stop_if_due()
            self._start_counting(cell, folder)
            self._collect(folder, _POLL_SECONDS)
            cost = self.costs.known(cell, folder)
        if isinstance(cost, Outcome):
            raise InputError(f"{cell.size} cannot confirm the forecast: {_failed(cell, cost).note}")
        steps = self._steps(cell, cost)
        if isinstance(steps, Outcome):
            steps = max(1, budgeted_steps(cell, cost))
        return cost.params, steps * cost.step_tokens

    def measure(self, cells: list[Cell]) -> Pace:
        """Of one size only, since each start can be slow. Longer runs tell training from starting up."""
        if not self.pace:
            cell, steps = cells[0], COUNTING_STEPS
            root = Path(tempfile.mkdtemp(".timing", ".", self.folder or "."))  # a cluster's nodes must see it
            try:
                shortest = longest = self._timed(cell, steps, root)
                while steps < _MOST_TIMED_STEPS:
                    if longest.seconds - shortest.seconds >= max(_TIMED_SECONDS, shortest.seconds / 2):
                        break
                    steps *= 8
                    longest = self._timed(cell, steps, root)
                    shortest = min(shortest, longest, key=lambda x: x.seconds)  # a cold start is slow
            finally:
                shutil.rmtree(root, ignore_errors=True)
            cost = self.costs.cost(cell, steps, longest)
            seconds = max(longest.seconds - shortest.seconds, 0.1 * longest.seconds)
            speed = (steps - COUNTING_STEPS) * cost.step_tokens * cost.flops_per_token / seconds
            self.pace = Pace([(cell.flops_per_token, speed)], self.workers, start_seconds=shortest.seconds)
        return self.pace

    def _timed(self, cell: Cell, steps: int, root: Path) -> Outcome:
        self.launcher.start(self.jobs.timing(cell, steps, root))
        ended: dict[str, Outcome] = {}
        while not ended:
            ended = self.launcher.wait(_POLL_SECONDS)
        (outcome,) = ended.values()
        if outcome.problem:
            raise InputError(f"{cell.size} could not be timed: {_failed(cell, outcome).note}")
        return outcome

    def interrupt(self, folder: Folder) -> Iterator[Record]:
        if self.running:
            with suppress(InputError):
                yield from self._collect(folder, 0)
        self.close()

    def close(self) -> None:
        launcher, self._launcher = self._launcher, None
        if launcher:
            launcher.close()
        self.running.clear()


def _ending(outcome: Outcome) -> str:
    return f". Its output ends:\n{outcome.tail}" if outcome.tail else ""


def _failed(cell: Cell, outcome: Outcome) -> Record:
    return Record(
        cell=cell, status="failed", note=outcome.problem + _ending(outcome), seconds=outcome.seconds
    )
