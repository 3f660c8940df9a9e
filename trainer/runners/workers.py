"""Runners that train cells with our own engine, on a pool of workers. Torch loads once there is work."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import cycle, islice
from statistics import harmonic_mean
from typing import TYPE_CHECKING, Any

from ...core.errors import InputError
from ...core.models.architecture import Architecture
from ..cell import Cell, Counts, Progress, Record, Setup, built_in_counts, waiting
from ..cores import cores
from ..data.corpus import Corpus
from ..placement import Placement
from ..study.folder import Folder
from ..study.grid import DataSummary, PlannedCell, open_data
from ..study.settings import Study
from ..study.timed import Pace

if TYPE_CHECKING:
    from ..engine.link import Event
    from .pool import Pool

log = logging.getLogger(__name__)

_TRIES = 3  # of a cell whose worker dies
_STOP_SECONDS = 5.0  # that running cells get to checkpoint in
_MOST_TIMED = 6  # sizes; the rest are interpolated


def _shapes(cells: list[Cell]) -> dict[Any, tuple[Cell, int]]:
    """By shape: its first cell, and the steps of all that have it."""
    shapes: dict[Any, tuple[Cell, int]] = {}
    for cell in cells:
        first, steps = shapes.get(cell.shape, (cell, 0))
        shapes[cell.shape] = first, steps + cell.steps
    return shapes


class PoolRunner(ABC):
    """A `study.runner.Runner` that hands cells to workers, and keeps their checkpoints."""

    def __init__(
        self, study: Study, placement: Placement, on_gpu: Callable[[], object] | None = None
    ) -> None:
        """`on_gpu` is called once a GPU is at work, and so the cores here are mostly idle."""
        self.study, self.placement, self.on_gpu = study, placement, on_gpu
        self.progress, self.started = dict[str, Progress](), dict[str, PlannedCell]()
        self.failures, self.out_of_memory = Counter[str](), Counter[str]()
        self.unusable = defaultdict[Any, frozenset[str]](frozenset)  # accelerations, by shape
        self.most_workers, self.reserved = placement.workers, set[str]()

    @cached_property
    def _opened(self) -> tuple[Corpus | None, DataSummary]:
        if not self.study.data:
            raise InputError("This study has no text of its own. Give it --data FILE.")
        return open_data(self.study)

    @property
    def data(self) -> DataSummary:
        return self._opened[1]

    @abstractmethod
    def _start_pool(self) -> "Pool": ...

    @cached_property
    def pool(self) -> "Pool":
        log.info("Starting workers.")
        return self._start_pool()

    @property
    def workers(self) -> int:
        return len(self.pool)

    def count(self, architecture: Architecture) -> Counts:
        if not self.study.model:
            return built_in_counts(architecture)
        from ..engine.build import inspect_model

        return inspect_model(architecture, self.study.model)

    def usual_budget(self) -> float:
        return 1e15 if self.pool.wait_for(1)[0].is_gpu else 1e12

    def measure(self, cells: list[Cell]) -> Pace:
        """Time some of the cells' sizes, with every worker busy as it will be in the study."""
        from .jobs import MeasureSpeed

        shapes = sorted(_shapes(cells).values(), key=lambda shape: shape[0].flops_per_token)
        count, model = min(_MOST_TIMED, len(shapes)), self.study.model
        chosen = dict(shapes[round(i * (len(shapes) - 1) / max(1, count - 1))] for i in range(count))
        jobs = [
            MeasureSpeed(name=str(i), cell=cell, model=model, shape_steps=chosen[cell], upcoming=chosen)
            for i, cell in enumerate(islice(cycle(chosen), math.ceil(count / self.workers) * self.workers))
        ]
        speeds, setups = defaultdict[int, list[float]](list), list[Setup]()
        for event in self.pool.run_alone(jobs):
            cell = jobs[int(event.job)].cell
            if event.kind == "result" and isinstance(event.value, float):
                speeds[cell.flops_per_token].append(event.value)
            elif event.kind == "progress":
                setups.append(event.value)
            elif event.kind in ("result", "lost"):
                log.warning("%s could not be timed: %s", cell.size, event.value)
        if not speeds:
            raise InputError("No size could be trained here, so none can be timed. See the messages above.")
        means = [(float(size), harmonic_mean(found)) for size, found in speeds.items()]
        return Pace(means, self.workers, setups=setups, speedup=1 if setups else min(self.cores, 4) ** 0.5)

    @property
    def cores(self) -> int:
        """That a cell can use when it runs alone."""
        return 1

    def recorded(self, cell: Cell, folder: Folder) -> Record | None:
        return folder.load(cell)

    def reserve(self, cell: Cell, folder: Folder) -> tuple[float, float]:
        self.reserved.add(cell.id)
        return cell.params, cell.tokens

    def expect(self, cells: list[Cell], complete: bool) -> None:
        self.shapes = _shapes(cells)
        if complete:
            self.most_workers = min(len(cells), self.placement.workers or len(cells))

    def train(self, pending: list[PlannedCell], folder: Folder) -> list[Record]:
        if self.pool.has_room:
            held = self.pool.running | waiting((entry.cell for entry in pending), folder.trunk_steps)
            for entry in (entry for entry in pending if entry.cell.id not in held):
                self._submit(entry, folder)
                if not self.pool.has_room:
                    break
        if self.on_gpu and any(hardware.is_gpu for hardware in self.pool.hardware):
            self.on_gpu()
            self.on_gpu = None
        return [record for event in self.pool.events() if (record := self._handle(event, folder))]

    def _submit(self, entry: PlannedCell, folder: Folder) -> None:
        from ..engine.backend import ACCELERATIONS
        from .jobs import Train

        cell = entry.cell
        alone = cell.id in self.failures  # in case the others on its card made it fail
        if not self.pool.fits(cell, alone):
            return
        own, crashes = folder.load_checkpoint(cell), self.failures[cell.id] - self.out_of_memory[cell.id]
        job = Train(
            name=cell.id,
            cell=cell,
            model=self.study.model,
            shape_steps=self.shapes[cell.shape][1],
            upcoming=dict(self.shapes.values()),
            corpus=self._opened[0],
            checkpoint=folder.load_trunk(cell) if own is None else own,
            inherited=own is None,
            checkpoint_seconds=self.placement.checkpoint_every,
            without=frozenset(ACCELERATIONS) if crashes >= _TRIES - 1 else self.unusable[cell.shape],
            halvings=self.out_of_memory[cell.id],
            cores=self.cores if cell.id in self.reserved else 1,
        )
        self.started[cell.id] = entry
        self.pool.submit(job, alone)

    def _handle(self, event: "Event", folder: Folder) -> Record | None:
        entry, value = self.started[event.job], event.value
        if event.kind == "progress":
            self.progress[event.job] = value
        elif event.kind == "unusable":  # until the study is next started
            self.unusable[entry.cell.shape] |= {value}
        elif event.kind in ("checkpoint", "fork"):
            folder.save_checkpoint(entry.cell, value)
            if event.kind == "fork" and entry.role != "probe":
                folder.save_trunk(entry.cell, value)
        elif isinstance(value, InputError):
            raise value
        else:
            self.progress.pop(event.job, None)
            if value is None or isinstance(value, Record):
                return value
            self.failures[event.job] += 1
            self.out_of_memory[event.job] += isinstance(value, MemoryError)
            reason = f"its worker died ({value})" if event.kind == "lost" else str(value)
            if self.failures[event.job] >= _TRIES:
                return Record(cell=entry.cell, status="failed", note=reason)
            last_line = reason.splitlines()[-1]
            log.warning("%s stopped: %s. It is tried again from its last checkpoint.", entry, last_line)
        return None

    def interrupt(self, folder: Folder) -> Iterator[Record]:
        if "pool" in vars(self):
            self.pool.ask_to_stop()
            deadline = time.monotonic() + _STOP_SECONDS
            while self.pool.running and time.monotonic() < deadline:
                for event in self.pool.events():
                    if isinstance(event.value, Record):
                        yield event.value
                    elif event.kind in ("checkpoint", "fork"):
                        self._handle(event, folder)

    def close(self) -> None:
        if "pool" in vars(self):
            self.pool.close()


class LocalRunner(PoolRunner):
    """A worker for each GPU or core of this machine."""

    @property
    def cores(self) -> int:
        return min(cores(), self.placement.workers or cores())

    def _start_pool(self) -> "Pool":
        from .pool import Pool

        return Pool.local(self.placement.device, self.placement.workers, self.most_workers)
