"""Training on a Ray cluster: our own workers as long-lived actors, or a user's commands as tasks.

Our workers need no shared disk. Each node is sent the corpus once, and checkpoints and records come back as
events.
"""

import logging
import os
import pickle
import queue
import socket
import threading
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import cloudpickle

from ...core.errors import InputError
from ...core.files import write_file
from ..data.corpus import Corpus, cached_copy
from ..engine.worker import Assignment, Event, Pool, Worker, WorkerLost
from ..machine import Placement
from .workers import PoolRunner, Train

# What reads a command's log loads pandas, which an actor has no use for. So it is imported late.
if TYPE_CHECKING:
    from .jobs import Job
    from .verdict import Outcome

try:
    import ray
except ImportError:
    raise InputError("Ray is an extra: pip install 'ray[client]>=2.50', here and on every node.") from None

_CONNECT_SECONDS = 10
_PIECE = 2**25  # tokens sent at a time
_LOG_BYTES = 2**20  # of a command's output, that come back from a node with a disk of its own


class Cluster:
    """A running cluster. It has a slot for each of its GPUs, or with none, for each of its CPUs."""

    def __init__(self, placement: Placement) -> None:
        self.connected = not ray.is_initialized()  # by us, and so ours to shut down
        if self.connected:
            _connect(str(placement.ray))
        resources = ray.cluster_resources()
        if placement.device in (None, "auto"):
            self.has_gpus = bool(resources.get("GPU"))
        else:
            self.has_gpus = placement.device != "cpu"
        kind = "GPU" if self.has_gpus else "CPU"
        self.slots = int(resources.get(kind, 0))
        if not self.slots:
            self.close()
            raise InputError(f"The Ray cluster has no {kind}. Add a node, or change --device.")

    def workers(self, most: int | None) -> int:
        return min(self.slots, most or self.slots)

    def remote(self, target: Any, **options: Any) -> Any:
        """A function or a class as Ray runs it, in one slot."""
        return ray.remote(num_cpus=int(not self.has_gpus), num_gpus=int(self.has_gpus), **options)(target)

    def close(self) -> None:
        if self.connected:
            with suppress(Exception):
                ray.shutdown()


def _connect(address: str) -> None:
    """Join a cluster that is already running. We never start one, so none of Ray's own services start."""
    if address.startswith("ray://") and not find_spec("grpc"):
        raise InputError("A ray:// address needs Ray's client: pip install 'ray[client]>=2.50'.")
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        if address != "auto":  # Ray itself would retry for many minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({error}). Start one, and give --ray HOST:PORT or auto."
        ) from None


class RayRunner(PoolRunner):
    """One of our own workers in each slot."""

    cluster: Cluster | None = None

    def _start_pool(self) -> Pool:
        self.cluster = Cluster(self.placement)
        link = partial(_RayLink, self.cluster, _Shipment(self._opened[0]))
        return Pool([link] * self.cluster.workers(self.most_workers))

    def close(self) -> None:
        super().close()
        if self.cluster:
            self.cluster.close()


class _Shipment:
    """The corpus in Ray's object store, put there when a node first asks for it."""

    def __init__(self, corpus: Corpus | None) -> None:
        self.corpus = corpus
        self._lock = threading.Lock()
        self._pieces: list[Any] = []

    def pieces(self) -> list[Any]:
        with self._lock:
            if self.corpus and not self._pieces:
                self._pieces = [ray.put(piece) for piece in self.corpus.pieces(_PIECE)]
            return self._pieces


class _RayLink:
    def __init__(self, cluster: Cluster, shipment: _Shipment) -> None:
        self.shipment = shipment
        self.supplied = False  # with the corpus
        self.receiving = threading.Lock()
        self.actor = cluster.remote(_Actor, max_concurrency=2).remote("cuda:0" if cluster.has_gpus else "cpu")

    def send(self, assignment: Assignment | None) -> None:
        self.actor.take.remote(assignment.name if assignment else "", cloudpickle.dumps(assignment))

    def receive(self) -> Event:
        with self.receiving:
            try:
                if self.actor is None:
                    raise WorkerLost("closed")
                actor, corpus = self.actor, self.shipment.corpus
                if corpus and not self.supplied and not ray.get(actor.adopt.remote(corpus, None)):
                    ray.get(actor.adopt.remote(corpus, self.shipment.pieces()))
                self.supplied = True
                event: Event = ray.get(actor.poll.remote())
            except ray.exceptions.RayError as error:
                died = isinstance(error, ray.exceptions.RayActorError)
                raise WorkerLost("Ray lost it or its node" if died else str(error).splitlines()[-1]) from None
        return event

    def close(self) -> None:
        actor, self.actor = self.actor, None
        if actor is not None:
            ray.kill(actor)
            # Ray must not shut down under a thread that still waits on it.
            if self.receiving.acquire(timeout=5):
                self.receiving.release()


class _Actor:
    def __init__(self, device: str) -> None:
        self.outbox: queue.Queue[Event] = queue.Queue()
        self.worker = Worker(device, self.outbox.put)
        self.corpus: Corpus | None = None

    def adopt(self, corpus: Corpus, pieces: list[Any] | None) -> bool:
        """Use this node's copy of the corpus, made from the pieces if it has none. False if it needs them."""
        copy = cached_copy(corpus, map(ray.get, pieces) if pieces else None)
        self.corpus = copy or corpus
        return copy is not None

    def take(self, name: str, pickled: bytes) -> None:
        try:
            assignment = pickle.loads(pickled)
        except Exception as error:  # a user's model that this node cannot import, say
            self.outbox.put(Event("result", name, InputError(f"A Ray node cannot load the study: {error}.")))
        else:
            if isinstance(assignment, Train):
                assignment = replace(assignment, corpus=self.corpus)
            self.worker.take(assignment)

    def poll(self) -> Event:
        return self.outbox.get()


class RayLauncher:
    """A user's command in each slot."""

    def __init__(self, directory: str | None, placement: Placement) -> None:
        self.directory, self.timeout = directory, placement.timeout
        self.cluster = Cluster(placement)
        self.has_gpus = self.cluster.has_gpus
        self.workers = self.cluster.workers(placement.workers)
        self.task = self.cluster.remote(_run_command, max_retries=2)
        self.running: dict[Any, Job] = {}

    def start(self, job: "Job") -> None:
        self.running[self.task.remote(job, self.directory, self.timeout)] = job

    def wait(self, seconds: float) -> dict[str, "Outcome"]:
        from .verdict import LOG_FILE, Outcome

        if not self.running:
            return {}
        ended = {}
        tasks, _ = ray.wait(list(self.running), timeout=seconds)
        for task in tasks:
            job = self.running.pop(task)
            try:
                outcome, output = ray.get(task)
            except ray.exceptions.RayError as error:
                outcome, output = Outcome(problem=f"Ray lost it ({str(error).splitlines()[-1]})"), b""
            if isinstance(outcome, InputError):
                raise outcome
            if not (job.out / LOG_FILE).exists():
                write_file(job.out / LOG_FILE, output)
            ended[job.run] = outcome
        return ended

    def close(self) -> None:
        for task in self.running:
            ray.cancel(task, force=True)
        self.cluster.close()


def _run_command(
    job: "Job", directory: str | None, timeout: float | None
) -> tuple["Outcome | InputError", bytes]:
    """Ray has set CUDA_VISIBLE_DEVICES and OMP_NUM_THREADS. If it kills this process, the watchdog acts."""
    from .launchers import Processes
    from .verdict import output_end

    with closing(Processes(directory, timeout)) as processes:
        try:
            outcome = processes.run(job, {})
        except InputError as error:
            return error, b""
    return outcome, output_end(job.out, _LOG_BYTES)
