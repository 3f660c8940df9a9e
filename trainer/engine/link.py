"""The way to a worker, and back."""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import cloudpickle

from ..cell import Cell, ModelFactory
from ..hardware import Processor

# The pipe moves off standard output before anything, a user's model included, can print to it.
_BOOT = """
import json, os, sys
pipe = os.dup(1)
os.dup2(2, 1)
sys.path[:] = json.loads(sys.argv[2])
from isoflop.trainer.engine.worker import serve_pipes
serve_pipes(sys.argv[1], pipe)
"""


class Event(NamedTuple):
    """From a worker: its `Processor`, a line to log, or a job's `Progress`, checkpoint or result, or an
    acceleration that is "unusable" for it. From the pool: that a job was "lost" with its worker, or
    "evicted" because another job broke the card."""

    kind: Literal["ready", "log", "progress", "checkpoint", "fork", "unusable", "result", "lost", "evicted"]
    job: str
    value: Any


Report = Callable[[Any, Any], None]  # sends an event of a job: its kind and value


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    cell: Cell
    model: ModelFactory | None = None
    on_main_thread: ClassVar[bool] = False  # the worker then takes nothing else meanwhile

    def run(self, hardware: Processor, report: Report, stopping: Callable[[], bool]) -> Any:
        raise NotImplementedError


class WorkerLost(Exception):
    pass


class Link(Protocol):
    def send(self, job: Job | None) -> None:
        """Start a job. None asks all that are running to checkpoint and stop."""

    def receive(self) -> Event:
        """Wait for the next event, or raise `WorkerLost`."""

    def close(self) -> None: ...


def _as_first_card(device: str) -> tuple[str, dict[str, str]]:
    """Each worker sees its card as cuda:0. The index is in Inductor's cache key, so they share code."""
    if device == "cpu":
        return device, {}
    index, visible = device.removeprefix("cuda:"), os.environ.get("CUDA_VISIBLE_DEVICES")
    return "cuda:0", {"CUDA_VISIBLE_DEVICES": visible.split(",")[int(index)].strip() if visible else index}


class ProcessLink:
    """A worker on this machine. A fresh interpreter, so that a user's script needs no main guard."""

    def __init__(self, device: str, pausable: bool = False, all_cores: bool = False) -> None:
        device, card = _as_first_card(device)
        one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, device, json.dumps(sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | ({} if all_cores else one_thread) | card,
            # Ctrl-C goes to us alone, so that the workers can checkpoint first.
            start_new_session=not pausable,
            # The system ends a stopped group whose parent has died, but only within one session.
            process_group=0 if pausable else None,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def send(self, job: Job | None) -> None:
        with suppress(OSError):  # `receive` reports the death
            self.process.stdin.write(cloudpickle.dumps(job))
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
