"""Handing jobs to workers, and replacing the workers that die."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from ...core.errors import InputError
from ..cell import Cell
from ..engine.backend import GPU_LANES, lanes_needed
from ..engine.link import Event, Job, Link, ProcessLink, WorkerLost
from ..hardware import Processor, devices

log = logging.getLogger(__name__)

_STARTS = 3  # in a row that may fail before a worker is given up
_PATIENCE = 600  # seconds with no worker at all


@dataclass(eq=False)
class _Worker:
    start: Callable[[], Link]
    link: Link = field(init=False)
    hardware: Processor | None = None  # None until the worker is ready
    jobs: dict[str, int] = field(default_factory=dict)  # the lanes that each takes
    failed_starts: int = 0
    restarting: bool = False  # we ended it ourselves

    @property
    def free(self) -> int:
        return (GPU_LANES if self.hardware.is_gpu else 1) - sum(self.jobs.values()) if self.hardware else 0


class Pool:
    def __init__(self, starters: Sequence[Callable[[], Link]]) -> None:
        self._workers = [_Worker(start) for start in starters]
        self._inbox: queue.Queue[tuple[_Worker, Event]] = queue.Queue()
        self._said: set[tuple[int, str]] = set()
        self._last_alive = time.monotonic()
        for worker in self._workers:
            self._start(worker)

    @classmethod
    def local(cls, device: str | None = None, workers: int | None = None, most: int | None = None) -> "Pool":
        return cls([partial(ProcessLink, name) for name in devices(device, workers)[:most]])

    def __len__(self) -> int:
        return len(self._workers)

    @property
    def running(self) -> set[str]:
        return {name for worker in self._workers for name in worker.jobs}

    @property
    def hardware(self) -> list[Processor]:
        """Of the workers that are ready."""
        return [worker.hardware for worker in self._workers if worker.hardware]

    def wait_for(self, workers: int) -> list[Processor]:
        while len(self.hardware) < min(workers, len(self)):
            self.events()
        return self.hardware

    def _start(self, worker: _Worker) -> None:
        def listen(link: Link) -> None:
            try:
                while True:
                    self._inbox.put((worker, link.receive()))
            except WorkerLost as loss:
                self._inbox.put((worker, Event("lost", "", str(loss))))

        worker.link, worker.hardware, worker.jobs, worker.restarting = worker.start(), None, {}, False
        threading.Thread(target=listen, args=(worker.link,), daemon=True).start()

    @property
    def has_room(self) -> bool:
        return any(worker.free for worker in self._workers)

    def _emptiest(self) -> _Worker:
        return max(self._workers, key=lambda worker: worker.free)

    def fits(self, cell: Cell, alone: bool = False) -> bool:
        """Whether a worker has room for the cell, or is idle if it must run `alone`."""
        worker = self._emptiest()
        if not worker.hardware or (alone and worker.jobs):
            return False
        return lanes_needed(cell, worker.hardware) <= worker.free

    def submit(self, job: Job, alone: bool = False) -> None:
        """Start a job that `fits`."""
        worker = self._emptiest()
        assert worker.hardware
        worker.jobs[job.name] = worker.free if alone else lanes_needed(job.cell, worker.hardware)
        worker.link.send(job)

    def run_alone(self, jobs: Sequence[Job]) -> Iterator[Event]:
        """The events of these jobs, each on a worker that does nothing else."""
        waiting = list(jobs)
        while waiting or self.running:
            while waiting and self.fits(waiting[0].cell, alone=True):
                self.submit(waiting.pop(0), alone=True)
            yield from self.events()

    def events(self, timeout: float = 0.5) -> list[Event]:
        """What the next message means for the jobs. Every job ends with one "result", "lost" or "evicted"."""
        if self.hardware:
            self._last_alive = time.monotonic()
        elif time.monotonic() - self._last_alive > _PATIENCE:
            raise InputError(f"No worker has been available for {_PATIENCE} s. Run again to continue.")
        try:
            worker, event = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return []
        if event.kind == "lost":
            return self._replace(worker, event.value)
        if event.kind == "ready":
            worker.hardware, worker.failed_starts = event.value, 0
        elif event.kind == "log" and event.value not in self._said:
            self._said.add(event.value)
            log.log(event.value[0], "%s", event.value[1])
        elif event.kind == "result":
            del worker.jobs[event.job]
            # An error can leave a card's context broken for every later job.
            if isinstance(event.value, RuntimeError) and worker.hardware and worker.hardware.is_gpu:
                worker.hardware, worker.restarting = None, True
                worker.link.close()
        return [event] if event.job else []

    def _replace(self, worker: _Worker, reason: str) -> list[Event]:
        lost = [
            Event("evicted", j, None) if worker.restarting else Event("lost", j, reason) for j in worker.jobs
        ]
        worker.failed_starts += worker.hardware is None and not worker.restarting
        worker.link.close()
        if worker.failed_starts < _STARTS:
            self._start(worker)
            return lost
        self._workers.remove(worker)
        if not self._workers:
            raise InputError(f"No worker could start ({reason}). See the messages above.")
        log.warning("A worker could not start (%s). The others carry on.", reason)
        return lost

    def ask_to_stop(self) -> None:
        for worker in self._workers:
            if worker.jobs:
                worker.link.send(None)

    def close(self) -> None:
        for worker in self._workers:
            worker.link.close()
