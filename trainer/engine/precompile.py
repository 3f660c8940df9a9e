"""torch.compile in helper processes, while the card trains.

A helper takes one step, which fills Inductor's cache on disk. The worker then only traces and loads.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from filelock import FileLock

from ..cache import digest
from ..cell import Cell, ModelFactory
from ..cores import cores
from ..hardware import Processor, versions
from .backend import Backend
from .build import build_model
from .compiler import inductor_cache
from .link import Job, ProcessLink, Report
from .step import Step
from .transformer import Transformer

_CORES_A_HELPER = 3

_started: dict[str, Future[None]] = {}
_links: set[ProcessLink] = set()
_helpers = threading.Semaphore(max(1, cores() // _CORES_A_HELPER))


@dataclass(frozen=True, kw_only=True)
class _Compile(Job):
    """The helper's job: each step that vetting may try."""

    backend: Backend
    threads: int  # the worker's, since Inductor's cache key has them

    def run(self, hardware: Processor, report: Report, stopping: Callable[[], bool]) -> None:
        cell = self.cell
        torch.set_num_threads(self.threads)
        for triton in {False, self.backend.triton}:
            model = build_model(cell.architecture, 0, self.model)
            backend = replace(self.backend, device=hardware.device, triton=triton)
            step = Step(model, backend, (cell.batch_size, cell.block_size + 1), 1, cell.recipe.optimizer)
            if isinstance(model, Transformer):  # layers share their code, and the card its memory
                del model.blocks[2:]
                model.architecture = replace(
                    cell.architecture, size=replace(cell.size, n_layer=len(model.blocks))
                )
            step()


def _compiled_by_helper(job: _Compile) -> bool:
    with _helpers, closing(ProcessLink(job.backend.device, pausable=True)) as link:
        _links.add(link)
        link.send(job)
        while (event := link.receive()).kind != "result":
            pass
        return event.value is None


@contextmanager
def helpers_paused() -> Iterator[None]:
    """They time kernels on the card to choose among them, which would make a step that is timed look slow."""
    processes = [link.process for link in _links.copy()]
    try:
        for process in processes:
            process.send_signal(signal.SIGSTOP)  # nothing, once it has ended
        yield
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)


def _help(job: _Compile, key: str, done: Future[None]) -> None:
    """A failure is not reported here: the worker will meet it too, and say what it is."""
    try:
        with suppress(Exception):
            # The mark lies in Inductor's cache, so that they vanish together. The lock is for other workers.
            mark = inductor_cache() / "isoflop" / key
            with FileLock(mark.with_suffix(".lock")):
                if not mark.exists() and _compiled_by_helper(job):
                    mark.touch()
    finally:
        done.set_result(None)


def precompile(cell: Cell, backend: Backend, hardware: Processor, model: ModelFactory | None) -> Future[None]:
    """Start compiling this shape, unless that has begun. It keeps no process alive."""
    backend, done = backend.switched(["graph", "triton_step"], False), Future[Any]()
    job = _Compile(name="compile", cell=cell, backend=backend, model=model, threads=torch.get_num_threads())
    key = digest([cell.shape, backend, job.threads, hardware.name, versions()])
    if _started.setdefault(key, done) is done:
        threading.Thread(target=_help, args=(job, key, done), daemon=True).start()
    return _started[key]
