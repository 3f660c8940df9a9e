"""What starts a user's command: here, with a GPU or some cores to itself; or the user, by hand.

Another way to start one, as `ray.RayLauncher` is, meets `Launcher` and is chosen in `studies.py`.
"""

import json
import logging
import math
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Protocol

from ...core.errors import InputError, option
from ...core.files import write_file
from ...core.logs.files import RESULT_FILE, read_log
from ...core.machine import cores
from ..machine import THREAD_VARIABLES, VISIBLE_CARDS, Placement, visible_cards
from ..study.sweep import Waiting
from . import watchdog
from .jobs import Job
from .verdict import LOG_FILE, Outcome, output_end, read_outcome, reason_to_stop

REQUEST_FILE = ".request.json"  # beside a job that the user launches, for `tell` to hold its log against
_TAIL_BYTES, _TAIL_LINES = 2000, 12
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
        self.directory, self.timeout = directory, timeout
        self.mark = uuid.uuid4().hex
        self._lock = threading.Lock()
        self._closed = False
        script = [sys.executable, "-I", "-S", watchdog.__file__, self.mark]
        pipe = subprocess.PIPE  # its output closes when it has finished
        self._watchdog = subprocess.Popen(script, stdin=pipe, stdout=pipe, bufsize=0, start_new_session=True)

    def _tell(self, line: str) -> None:
        assert self._watchdog.stdin
        with suppress(OSError, ValueError):
            self._watchdog.stdin.write(f"{line}\n".encode())

    def run(self, job: Job, environment: dict[str, str]) -> Outcome:
        began = time.monotonic()
        # Processes are found by the start of their mark, and one job's name may begin another's.
        mark = f"{self.mark}-{uuid.uuid4().hex}"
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

        ended = threading.Event()
        stopped: list[Outcome] = []

        def watch() -> None:
            reason = self._wait_for_reason(job, ended)
            if reason:
                stopped.append(reason)
                watchdog.end([process.pid], mark)

        threading.Thread(target=watch, daemon=True).start()  # `wait` with a timeout would poll
        code = process.wait()
        seconds = time.monotonic() - began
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
        return replace(outcome, tail=_last_lines(job.out), seconds=seconds)

    def _wait_for_reason(self, job: Job, ended: threading.Event) -> Outcome | None:
        """Wait for a reason to stop the job, or for it to end. Its log is read ever less often."""
        began = time.monotonic()
        limit = self.timeout or math.inf
        first_seen = None
        while True:
            elapsed = time.monotonic() - began
            if ended.wait(min(max(_FIRST_LOOK, elapsed * _BETWEEN_LOOKS), limit - elapsed)):
                return None
            if time.monotonic() - began >= limit:
                return Outcome(problem=f"it timed out after {self.timeout:g} s")
            with suppress(InputError, OSError):
                logged = read_log(job.out, job.request.pattern, job.request.context)
                # Until it moves, the log of a job that has run before may be that of the earlier try.
                if first_seen is None:
                    first_seen = logged.last_step
                if job.new or logged.last_step != first_seen:
                    reason = reason_to_stop(logged, job.request)
                    if reason:
                        return reason

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._watchdog.communicate()


def _last_lines(out: Path) -> str:
    lines = output_end(out, _TAIL_BYTES).decode(errors="replace").splitlines()
    return "\n".join([line for line in lines if line.strip()][-_TAIL_LINES:])


class LocalLauncher:
    def __init__(self, directory: str | None, placement: Placement) -> None:
        self.gpus = visible_cards(placement.device)
        self.has_gpus = bool(self.gpus)
        self.hides_gpus = placement.device == "cpu"
        self.workers = placement.workers or len(self.gpus) or cores()
        self.processes = Processes(directory, placement.timeout)
        self.threads = ThreadPoolExecutor(self.workers)
        self.running: dict[Future[Outcome], tuple[str, int]] = {}  # each one's name and slot

    def start(self, job: Job) -> None:
        taken = {slot for _, slot in self.running.values()}
        slot = min(set(range(len(self.running) + 1)) - taken)
        share = cores() if job.kind == "confirmation" else max(1, cores() // self.workers)
        environment = {name: os.environ.get(name, str(share)) for name in THREAD_VARIABLES}
        if self.gpus or self.hides_gpus:
            environment[VISIBLE_CARDS] = self.gpus[slot % len(self.gpus)] if self.gpus else ""
        self.running[self.threads.submit(self.processes.run, job, environment)] = job.run, slot

    def wait(self, seconds: float) -> dict[str, Outcome]:
        ended = wait(self.running, seconds, FIRST_COMPLETED).done
        return {self.running.pop(future)[0]: future.result() for future in ended}

    def close(self) -> None:
        self.processes.close()
        self.threads.shutdown()


class ByHand:
    """Starts nothing. A job has ended once it has the result.json of a whole run."""

    workers = 10**9  # so that every job is listed at once
    has_gpus = False

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self._unfinished: set[str] = set()

    def start(self, job: Job) -> None:
        request = json.dumps({"format": 1} | asdict(job.request))
        path = job.out / REQUEST_FILE
        if not path.exists() or path.read_text() != request:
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
