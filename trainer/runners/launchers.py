"""What starts a user's command: here, with a GPU or some cores to itself; or the user, by hand."""

import json
import logging
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from ...core.errors import InputError, option
from ...core.files import write_file
from ...core.logs.files import RESULT_FILE, read_log
from ..cores import cores
from ..placement import Placement
from ..study.sweep import Waiting
from . import watchdog
from .outputs import LOG_FILE, REQUEST_FILE, Job, Outcome, log_tail
from .verdict import objection, read_outcome

_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_FIRST_LOOK = 1.0  # at a running job's log, in seconds
_BETWEEN_LOOKS = 0.1  # as a share of its time so far

log = logging.getLogger(__name__)


class Launcher(Protocol):
    workers: int
    has_gpus: bool

    def start(self, job: Job) -> None: ...

    def wait(self, seconds: float) -> dict[str, Outcome]:
        """The jobs that have ended, by name, as soon as there are any."""

    def close(self) -> None:
        """End those that have not."""


class Processes:
    """Runs commands, each in a process group of its own, and leaves none of their processes behind."""

    def __init__(self, directory: str | None, timeout: float | None) -> None:
        if os.name != "posix":
            raise InputError("Commands run on Linux and macOS. Here, use isoflop ask and isoflop tell.")
        self.directory, self.timeout, self.mark = directory, timeout, uuid.uuid4().hex
        self._lock, self._closed = threading.Lock(), False
        script = [sys.executable, "-I", "-S", watchdog.__file__, self.mark]
        pipe = subprocess.PIPE  # its output closes when it has finished
        self._watchdog = subprocess.Popen(script, stdin=pipe, stdout=pipe, bufsize=0, start_new_session=True)

    def _tell(self, line: str) -> None:
        assert self._watchdog.stdin
        with suppress(OSError, ValueError):
            self._watchdog.stdin.write(f"{line}\n".encode())

    def run(self, job: Job, environment: dict[str, str]) -> Outcome:
        # Processes are found by the start of their mark, and one job's name may begin another's.
        began, mark = time.monotonic(), f"{self.mark}-{uuid.uuid4().hex}"
        job.out.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # that of a try that did not end well
            (job.out / RESULT_FILE).replace(job.out / f".earlier-{RESULT_FILE}")
        with (job.out / LOG_FILE).open("ab") as output, self._lock:
            if self._closed:
                return Outcome(problem="it was stopped")
            try:
                process = subprocess.Popen(
                    job.command,
                    cwd=self.directory,
                    env={"PYTHONUNBUFFERED": "1"} | os.environ | environment | {watchdog.MARK: mark},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            except (OSError, ValueError) as error:
                raise InputError(f"{option('command')} cannot start: {error}.") from None
            self._tell(f"+{process.pid}")

        ended, stopped = threading.Event(), list[Outcome]()

        def watch() -> None:
            if reason := self._reason_to_stop(job, ended):
                stopped.append(reason)
                watchdog.end([process.pid], mark)

        threading.Thread(target=watch, daemon=True).start()  # `wait` with a timeout would poll
        code, seconds = process.wait(), time.monotonic() - began
        ended.set()
        with suppress(ProcessLookupError, PermissionError):
            if not code:
                os.killpg(process.pid, 0)  # raises unless it left some of its own running
            watchdog.end([process.pid], mark)
        self._tell(f"-{process.pid}")
        if stopped:
            outcome = stopped[0]
        elif code < 0:
            outcome = Outcome(problem=f"it was ended by signal {-code} ({signal.strsignal(-code)})")
        elif code:
            outcome = Outcome(problem=f"it exited with code {code}")
        else:
            outcome = read_outcome(job.out, job.request)
        return replace(outcome, tail=log_tail(job.out), seconds=seconds)

    def _reason_to_stop(self, job: Job, ended: threading.Event) -> Outcome | None:
        """Waits for one, or for the job to end. Its log is read ever less often."""
        began, limit, first_seen = time.monotonic(), self.timeout or math.inf, None
        while True:
            elapsed = time.monotonic() - began
            if ended.wait(min(max(_FIRST_LOOK, elapsed * _BETWEEN_LOOKS), limit - elapsed)):
                return None
            if time.monotonic() - began >= limit:
                return Outcome(problem=f"it timed out after {self.timeout:g} s")
            with suppress(InputError, OSError):
                logged = read_log(job.out, job.request.pattern, job.request.context)
                # Until it moves, the log of a job that has run before may be that of the earlier try.
                first_seen = logged.last_step if first_seen is None else first_seen
                if (job.new or logged.last_step != first_seen) and (reason := objection(logged, job.request)):
                    return reason

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._watchdog.communicate()


def _gpus(device: str | None) -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    kind, _, index = (device or "auto").partition(":")
    if kind not in ("auto", "cpu", "cuda") or (index and not (kind == "cuda" and index.isdecimal())):
        raise InputError(f"There is no device {device!r}. Give cpu, cuda or cuda:N.")
    found = []
    if kind != "cpu" and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        found = [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1")]
    elif kind != "cpu" and shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.SubprocessError):
            listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
            found = [str(i) for i, _ in enumerate(x for x in listed.splitlines() if x.startswith("GPU "))]
    found = found[int(index) : int(index) + 1] if index else found
    if kind == "cuda" and not found:
        raise InputError(f"There is no {device} here. Leave {option('device')} out.")
    return found


class LocalLauncher:
    def __init__(self, directory: str | None, placement: Placement) -> None:
        self.gpus, self.hides_gpus = _gpus(placement.device), placement.device == "cpu"
        self.workers, self.has_gpus = placement.workers or len(self.gpus) or cores(), bool(self.gpus)
        self.processes, self.threads = (
            Processes(directory, placement.timeout),
            ThreadPoolExecutor(self.workers),
        )
        self.running: dict[Future[Outcome], tuple[str, int]] = {}  # each one's name and slot

    def start(self, job: Job) -> None:
        slot = min(set(range(len(self.running) + 1)) - {slot for _, slot in self.running.values()})
        share = cores() if job.kind == "confirmation" else max(1, cores() // self.workers)
        environment = {name: os.environ.get(name, str(share)) for name in _THREADS}
        if self.gpus or self.hides_gpus:
            environment["CUDA_VISIBLE_DEVICES"] = self.gpus[slot % len(self.gpus)] if self.gpus else ""
        self.running[self.threads.submit(self.processes.run, job, environment)] = job.run, slot

    def wait(self, seconds: float) -> dict[str, Outcome]:
        ended = wait(self.running, seconds, FIRST_COMPLETED).done
        return {self.running.pop(future)[0]: future.result() for future in ended}

    def close(self) -> None:
        self.processes.close()
        self.threads.shutdown()


class ByHand:
    """Starts nothing. A job has ended once it has the result.json of a whole run."""

    workers, has_gpus = 10**9, False

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self._unfinished: set[str] = set()

    def start(self, job: Job) -> None:
        request = json.dumps({"format": 1} | vars(job.request))
        if not (path := job.out / REQUEST_FILE).exists() or path.read_text() != request:
            write_file(path, request)
        self.jobs.append(job)

    def wait(self, seconds: float) -> dict[str, Outcome]:
        ended = {}
        for job in self.jobs:
            if job.run in self._unfinished or not (job.out / RESULT_FILE).exists():
                continue
            outcome = read_outcome(job.out, job.request)
            if outcome.unfinished:
                self._unfinished.add(job.run)
                log.warning(
                    "%s is still awaited: %s. If it has ended, say how with isoflop tell.",
                    job.out,
                    outcome.problem,
                )
            else:
                ended[job.run] = outcome
        self.jobs = [job for job in self.jobs if job.run not in ended]
        if seconds and not ended:
            raise Waiting
        return ended

    def close(self) -> None:
        pass
