"""Workers: what one is asked and answers, the way to it, and a pool that replaces those that die.

A worker owns one core or one card, and lives for a whole study, so that what it compiles is kept. It never
touches the study folder: all that it makes goes back as events, over a pipe or through Ray.
This module loads torch only once a worker starts.
"""

import json
import logging
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

import cloudpickle

from ...core.errors import InputError
from ..cell import Cell, ModelFactory
from ..machine import THREAD_VARIABLES, as_first_card

if TYPE_CHECKING:
    from .device import Device

log = logging.getLogger(__name__)

OUT_OF_MEMORY = "it ran out of memory; use a smaller size, a shorter context or fewer workers"
_STARTS = 3  # in a row that may fail before a worker is given up
_PATIENCE = 600  # seconds with no worker at all

# The pipe moves off standard output before anything, a user's model included, can print to it.
_BOOT = """
import json, os, sys
pipe = os.dup(1)
os.dup2(2, 1)
sys.path[:] = json.loads(sys.argv[2])
from isoflop.trainer.engine.worker import serve_pipes
serve_pipes(sys.argv[1], pipe)
"""

Report = Callable[[Any, Any], None]  # sends an event of an assignment: its kind and value


class Event(NamedTuple):
    """What a worker, or the pool on its behalf, has to say."""

    kind: Literal[
        "ready",  # with the worker's `Device`
        "log",  # a line, with its level
        "progress",
        "checkpoint",
        "fork",  # the checkpoint at which a trunk branches
        "unusable",  # the name of an acceleration that could not run
        "result",  # or the error that it raised
        "lost",  # from the pool: its worker died
        "evicted",  # from the pool: another assignment broke the card
    ]
    assignment: str  # its name; empty if the event is of the worker itself
    value: Any


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """Something for a worker to do."""

    name: str
    cell: Cell
    model: ModelFactory | None = None
    on_main_thread: ClassVar[bool] = False  # the worker then takes nothing else meanwhile

    def run(self, device: "Device", report: Report, stopping: Callable[[], bool]) -> Any:
        raise NotImplementedError


class WorkerLost(Exception):
    pass


class Link(Protocol):
    def send(self, assignment: Assignment | None) -> None:
        """Start an assignment. None asks all that are running to checkpoint and stop."""

    def receive(self) -> Event:
        """Wait for the next event, or raise `WorkerLost`."""

    def close(self) -> None: ...


class ProcessLink:
    """A worker on this machine. A fresh interpreter, so that a user's script needs no main guard."""

    def __init__(self, device: str, pausable: bool = False, all_cores: bool = False) -> None:
        device, card = as_first_card(device)
        threads = {} if all_cores else dict.fromkeys(THREAD_VARIABLES, "1")
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, device, json.dumps(sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | threads | card,
            # Ctrl-C goes to us alone, so that the workers can checkpoint first.
            start_new_session=not pausable,
            # The system ends a stopped group whose parent has died, but only within one session.
            process_group=0 if pausable else None,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def send(self, assignment: Assignment | None) -> None:
        with suppress(OSError):  # `receive` reports the death
            self.process.stdin.write(cloudpickle.dumps(assignment))
            self.process.stdin.flush()

    def receive(self) -> Event:
        try:
            event: Event = pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            self.process.stdout.close()
            code = self.process.wait()
            reason = "killed, perhaps for lack of memory" if code == -9 else f"exit code {code}"
            raise WorkerLost(reason) from None
        return event

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        with suppress(OSError):
            self.process.stdin.close()


def serve_pipes(device: str, pipe_out: int) -> None:
    """Take assignments from standard input until it closes, as it does however the parent ends."""
    out = os.fdopen(pipe_out, "wb")
    writer = ThreadPoolExecutor(1)

    def write(event: Event) -> None:
        try:
            pickle.dump(event, out)
            out.flush()
        except OSError:
            os._exit(0)

    def send(event: Event) -> None:
        written = writer.submit(write, event)
        if event.kind != "progress":  # which would stop training while a checkpoint fills the pipe
            written.result()

    worker = Worker(device, send)
    try:
        while True:
            worker.take(pickle.load(sys.stdin.buffer))
    except (EOFError, pickle.UnpicklingError):
        os._exit(0)


class Worker:
    def __init__(self, device: str, send: Callable[[Event], None]) -> None:
        from .device import describe

        logger = logging.getLogger("isoflop")
        logger.handlers = [_Forward(send)]
        logger.propagate = False
        logger.setLevel(logging.INFO)
        self.device = describe(device)
        self.send = send
        self.stopping = threading.Event()
        self.lanes = ThreadPoolExecutor(self.device.lanes)
        send(Event("ready", "", self.device))

    def take(self, assignment: Assignment | None) -> None:
        """Start an assignment. None asks all that are running to checkpoint and stop."""
        if assignment is None:
            self.stopping.set()
        elif assignment.on_main_thread:
            self._run(assignment)
        else:
            self.lanes.submit(self._run, assignment)

    def _run(self, assignment: Assignment) -> None:
        def report(kind: Any, value: Any) -> None:
            self.send(Event(kind, assignment.name, value))

        try:
            result = assignment.run(self.device, report, self.stopping.is_set)
        except Exception as error:
            result = self._explain(error)
        report("result", result)

    def _explain(self, error: Exception) -> Exception:
        """An error that can cross to the other process, whatever class it was."""
        if isinstance(error, InputError):
            return error
        if self.device.is_out_of_memory(error):
            return MemoryError(OUT_OF_MEMORY)
        return RuntimeError("".join(traceback.format_exception(error, limit=-4)).strip())


class _Forward(logging.Handler):
    def __init__(self, send: Callable[[Event], None]) -> None:
        super().__init__()
        self.send = send

    def emit(self, record: logging.LogRecord) -> None:
        self.send(Event("log", "", (record.levelno, record.getMessage())))


@dataclass(eq=False)
class _Member:
    """A worker, as the pool knows it."""

    start: Callable[[], Link]
    link: Link = field(init=False)
    device: "Device | None" = None  # None until the worker is ready
    assignments: dict[str, int] = field(default_factory=dict)  # the lanes that each takes
    failed_starts: int = 0
    restarting: bool = False  # we ended it ourselves

    @property
    def free(self) -> int:
        return self.device.lanes - sum(self.assignments.values()) if self.device else 0


class Pool:
    """Hands assignments to workers, and replaces the workers that die."""

    def __init__(self, starters: Sequence[Callable[[], Link]]) -> None:
        self._workers = [_Member(start) for start in starters]
        self._inbox: queue.Queue[tuple[_Member, Event]] = queue.Queue()
        self._said: set[tuple[int, str]] = set()
        self._last_alive = time.monotonic()
        for worker in self._workers:
            self._start(worker)

    @classmethod
    def local(cls, device: str | None = None, workers: int | None = None, most: int | None = None) -> "Pool":
        from .device import devices

        return cls([partial(ProcessLink, name) for name in devices(device, workers)[:most]])

    def __len__(self) -> int:
        return len(self._workers)

    @property
    def running(self) -> set[str]:
        return {name for worker in self._workers for name in worker.assignments}

    @property
    def ready(self) -> list["Device"]:
        """The devices of the workers that are ready."""
        return [worker.device for worker in self._workers if worker.device]

    def wait_for(self, workers: int) -> list["Device"]:
        while len(self.ready) < min(workers, len(self)):
            self.events()
        return self.ready

    def _start(self, worker: _Member) -> None:
        def listen(link: Link) -> None:
            try:
                while True:
                    self._inbox.put((worker, link.receive()))
            except WorkerLost as loss:
                self._inbox.put((worker, Event("lost", "", str(loss))))

        worker.link = worker.start()
        worker.device = None
        worker.assignments = {}
        worker.restarting = False
        threading.Thread(target=listen, args=(worker.link,), daemon=True).start()

    @property
    def has_room(self) -> bool:
        return any(worker.free for worker in self._workers)

    def _emptiest(self) -> _Member:
        return max(self._workers, key=lambda worker: worker.free)

    def fits(self, cell: Cell, alone: bool = False) -> bool:
        """Whether a worker has room for the cell, or is idle if it must run `alone`."""
        worker = self._emptiest()
        if not worker.device or (alone and worker.assignments):
            return False
        return worker.device.lanes_needed(cell) <= worker.free

    def submit(self, assignment: Assignment, alone: bool = False) -> None:
        """Start an assignment that `fits`."""
        worker = self._emptiest()
        assert worker.device
        lanes = worker.free if alone else worker.device.lanes_needed(assignment.cell)
        worker.assignments[assignment.name] = lanes
        worker.link.send(assignment)

    def run_alone(self, assignments: Sequence[Assignment]) -> Iterator[Event]:
        """The events of these assignments, each on a worker that does nothing else."""
        waiting = list(assignments)
        while waiting or self.running:
            while waiting and self.fits(waiting[0].cell, alone=True):
                self.submit(waiting.pop(0), alone=True)
            yield from self.events()

    def events(self, timeout: float = 0.5) -> list[Event]:
        """What the next message means for the assignments. Each ends with a "result", "lost" or "evicted"."""
        if self.ready:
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
            worker.device = event.value
            worker.failed_starts = 0
        elif event.kind == "log" and event.value not in self._said:
            self._said.add(event.value)
            log.log(event.value[0], "%s", event.value[1])
        elif event.kind == "result":
            del worker.assignments[event.assignment]
            # An error can leave a card's context broken for every later assignment.
            if isinstance(event.value, RuntimeError) and worker.device and worker.device.is_card:
                worker.device = None
                worker.restarting = True
                worker.link.close()
        return [event] if event.assignment else []

    def _replace(self, worker: _Member, reason: str) -> list[Event]:
        if worker.restarting:
            lost = [Event("evicted", name, None) for name in worker.assignments]
        else:
            lost = [Event("lost", name, reason) for name in worker.assignments]
            if worker.device is None:
                worker.failed_starts += 1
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
            if worker.assignments:
                worker.link.send(None)

    def close(self) -> None:
        for worker in self._workers:
            worker.link.close()
