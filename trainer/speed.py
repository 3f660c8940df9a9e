"""`isoflop bench`: steady training speed, ours beside stock PyTorch's.

Each case gets fresh workers, so that its set-up time and peak memory are its own. Ours runs
as it does in a study: one run on every core, or several on a card.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..core.machine import cores
from ..core.models import ADDITION
from ..core.models.architecture import Size
from ..core.models.specs import Muon
from ..kernels.reference.adamw import BETA1, MAX_NORM, WEIGHT_DECAY
from ..kernels.reference.head import IGNORED, head_loss
from ..kernels.reference.layers import Layers, attend
from ..kernels.reference.muon import MOMENTUM, Stack
from .cell import Cell
from .data.corpus import Corpus, noise_corpus
from .engine.device import DTYPES, Device, choose_backend, describe, devices
from .engine.loop import Run, open_examples
from .engine.transformer import build_model, scored_count
from .engine.worker import Assignment, Pool, ProcessLink, Report
from .machine import versions
from .runners.workers import stepping, steps_a_second
from .study.grid import DataSummary, Grid
from .study.training import Training

log = logging.getLogger(__name__)

OURS = "isoflop"
_ENDLESS = 1_000_000  # steps, all of them warm-up
_WARM_STEPS = 5  # of a baseline, by which it has compiled and recorded its graphs
_BATCHES_AHEAD = 50
_DENSE = dict.fromkeys(["experts", "top_k", "capacity"])
_TOKENS_PER_PARAM = 20  # of the cell whose batch a size is timed at

_prepared: list[Callable[[], int]] = []  # in a worker: each trains for a moment, and says how many steps


def measure_speed(
    sizes: Sequence[Size],
    block_size: int,
    batch_size: int | None = None,
    *,
    vocab_size: int = 256,
    baseline: bool = False,
    seconds: float = 3.0,
    device: str | None = None,
    recipe: str | None = None,
    **variant: Any,
) -> dict[str, Any]:
    """Tokens per second, MFU, set-up time (compiling included) and one run's peak memory, for each size.

    With no `batch_size`, each size has the one that a study would give it. `recipe` names another recipe.
    `digits` times addition. `experts`, `top_k` and `capacity` time a sparse model, against the dense one.
    """
    hardware = describe(devices(device)[0])
    rows = []
    for size in sizes:
        cell = timing_cell(size, block_size, batch_size, vocab_size, recipe=recipe, **variant)
        others = baselines(cell, hardware, seconds)
        if cell.architecture.experts:
            dense = timing_cell(
                size, block_size, cell.batch_size, vocab_size, recipe=recipe, **variant | _DENSE
            )
            others = [replace(ours(dense, hardware, seconds), name=f"{OURS}, dense")]
        block_size = cell.block_size
        cases = [ours(cell, hardware, seconds)]
        if baseline:
            cases += others
        for case in cases:
            log.info("Timing %s: %s.", size, case.name)
            rows.append(SpeedTest(case, hardware).result())
    rate, source = machine_peak(hardware)
    about = {"hardware": hardware.name, "device": hardware.id, "cores": cores(), "versions": versions()}
    about["batch_size"] = max((row["batch_size"] for row in rows), default=batch_size)
    about["recipe"] = Training(recipe=recipe).rules.name
    about |= {"block_size": block_size, "peak_flops": rate, "peak": source}
    return about | {"results": rows}


def timing_cell(
    size: Size, block_size: int, batch_size: int | None, vocab_size: int = 256, **variant: Any
) -> Cell:
    """With no `batch_size`, it has that of a study's cell of this size at 20 tokens a parameter.

    `variant` takes `recipe`, `experts`, `top_k`, `capacity` and `digits`, which sets context and vocabulary.
    """
    task: dict[str, Any] = {"data": ADDITION} if variant.get("digits") else {"block_size": block_size}
    settings = Training(batch_size=batch_size, **task, **variant)
    data = DataSummary(len(settings.rules.task.symbols) or vocab_size)
    counts = Grid(settings, data).counts(size)
    budget = _TOKENS_PER_PARAM * counts.params * counts.flops_per_token
    grid = Grid(settings, data, budget)
    return replace(grid.cell(size, _ENDLESS, batch_size=grid.batch(size, budget)), warmup=_ENDLESS)


@dataclass(frozen=True, kw_only=True)
class SpeedCase(Assignment):
    """A worker runs it twice: to set it up, and to time it."""

    seconds: float
    stock: dict[str, bool] | None = None  # the switches of `StockRun`
    backend: dict[str, Any] = field(default_factory=dict)  # for ours, what to change in the usual backend
    runs: int = 1  # side by side: threads on a GPU, and workers on a CPU
    on_main_thread = True  # the CUDA graphs of torch.compile belong to it

    def _prepare(self, device: Device) -> str:
        """Add a run to `_prepared`, and say how it trains."""
        cell, corpus = self.cell, noise_corpus(self.cell.vocab_size)
        if self.stock is None:
            backend = replace(choose_backend(cell, device), **self.backend)
            # Not `_ENDLESS` steps, for which it would try torch.compile against the Triton kernels.
            run = Run(cell, corpus, device, backend, shape_steps=1)
            _prepared.append(stepping(run))
            return str(run.backend)
        torch.set_num_threads(cores())
        stock = StockRun(cell, corpus, device, **self.stock)
        stock.advance(_WARM_STEPS if device.is_card else 2)
        steps = 20 if device.is_card else 1

        def advance() -> int:
            stock.advance(steps)
            return steps

        _prepared.append(advance)
        return f"{device.id}, {stock.precision}"

    def run(self, device: Device, report: Report, stopping: Callable[[], bool]) -> tuple[float, Any]:
        if _prepared:
            speed = steps_a_second(_prepared, self.seconds)
            memory = device.peak_memory()
            return speed * self.cell.step_tokens, memory and memory // len(_prepared)
        began = time.perf_counter()
        backend = self._prepare(device)
        seconds = time.perf_counter() - began
        while device.is_card and len(_prepared) < self.runs:
            self._prepare(device)
        return seconds, backend


def ours(cell: Cell, device: Device, seconds: float) -> SpeedCase:
    runs = device.runs_at_once(cell) if device.is_card else cores()
    return SpeedCase(name=OURS, cell=cell, seconds=seconds, runs=runs)


def baselines(cell: Cell, device: Device, seconds: float) -> list[SpeedCase]:
    """Tuned stock is left out on a CPU without bf16 instructions, where it is many times slower."""
    switches = {"stock, eager": {}, "stock, compiled": {"compiled": True}}
    if not device.is_card and device.precision == "bf16":
        switches["tuned stock, eager"] = {"tuned": True}
    if device.is_card or device.precision == "bf16":
        switches["tuned stock, compiled"] = {"tuned": True, "compiled": True}
    return [
        SpeedCase(name=name, cell=cell, seconds=seconds, stock=stock)
        for name, stock in switches.items()
        if device.can_compile or "compiled" not in stock
    ]


class SpeedTest:
    """A case's workers, set up and waiting to be timed."""

    def __init__(self, case: SpeedCase, device: Device) -> None:
        self.case, self.device = case, device
        self.errors: list[str] = []
        self.assignments = [replace(case, name=str(i)) for i in range(1 if device.is_card else case.runs)]
        self.pool = Pool([partial(ProcessLink, device.id, all_cores=True)] * len(self.assignments))
        self.pool.wait_for(len(self.assignments))
        self.setups = self._run()

    def _run(self) -> list[Any]:
        ends = [event.value for event in self.pool.run_alone([] if self.errors else self.assignments)]
        self.errors += [str(end).splitlines()[-1] for end in ends if not isinstance(end, tuple)]
        return ends

    def result(self) -> dict[str, Any]:
        case, cell = self.case, self.case.cell
        row: dict[str, Any] = {"size": str(cell.size), "contender": case.name, "runs": case.runs}
        row["batch_size"] = cell.batch_size
        with closing(self.pool):
            timings = self._run()
        if self.errors:
            return row | {"error": self.errors[0]}
        speeds, memories = zip(*timings, strict=True)
        seconds, backend = max(self.setups)
        work = cell.work_per_token(fused=case.stock is None and not self.device.is_card)
        return row | {
            "tokens_per_second": sum(speeds),
            "flops_per_second": sum(speeds) * cell.flops_per_token,
            "mfu": sum(speeds) * work / machine_peak(self.device)[0],
            "setup_seconds": seconds,
            "peak_memory": memories[0],
            "backend": backend,
        }


def machine_peak(device: Device) -> tuple[float, str]:
    """One peak for every case: the card's, or that of all cores in their fastest precision."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    rate, source = device.peak(device.precision)
    torch.set_num_threads(threads)
    return rate * (1 if device.is_card else cores()), source


class StockRun:
    """The baseline: our model on plain PyTorch layers, trained the way nanoGPT trains.

    The recipe's optimisers from torch, clipping, batches built on the host, one run on all cores. `tuned`
    adds what an expert would try: bf16 autocast on a CPU, and CUDA graphs from torch.compile on a GPU.
    """

    def __init__(
        self,
        cell: Cell,
        corpus: Corpus | None,
        device: Device,
        compiled: bool = False,
        tuned: bool = False,
    ) -> None:
        self.cell, self.device = cell, device
        self.target = torch.device(device.id)
        self.done = 0
        self.examples = open_examples(cell, corpus, "cpu")
        if device.is_card:
            self.precision = device.precision
        else:
            self.precision = "bf16" if tuned else "fp32"
        self.model = build_model(cell.architecture, cell.seed, None).to(self.target)
        if cell.architecture.answer_length and not cell.architecture.experts:
            self.model.layers = _GPT  # type: ignore[assignment]
        self.maps: list[tuple[Tensor, int, list[Tensor]]] = []
        self.optimizers = self._optimizers()
        self.scaler = torch.amp.GradScaler(self.target.type, enabled=self.precision == "fp16")
        mode = "reduce-overhead" if tuned and device.is_card else None
        self.forward = torch.compile(self.model, mode=mode, dynamic=False) if compiled else self.model
        self.ahead = torch.empty(0)

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        model: Any = self.model
        spec = self.cell.recipe.optimizer
        if spec.boost:
            hidden = dict(model.hidden_matrices())
        else:
            hidden = {weight: len(weight) for weight in model.parameters() if weight.ndim >= 2}
        rest = [weight for weight in model.parameters() if weight not in hidden]
        groups = [{"params": rest, "weight_decay": 0.0, "boost": spec.boost or 1}]
        adamw = partial(torch.optim.AdamW, betas=(BETA1, spec.beta2), fused=self.device.is_card or None)
        if not isinstance(spec, Muon):
            return [adamw([*groups, {"params": list(hidden), "weight_decay": WEIGHT_DECAY, "boost": 1}])]
        # Muon orthogonalises each map apart, so it is given views of them.
        self.maps = [(weight, rows, _split(weight.detach(), rows)) for weight, rows in hidden.items()]
        matrices = [
            {"params": maps, "ns_steps": Stack(1, *maps[0].shape).iterations, "boost": 1}
            for _, _, maps in self.maps
        ]
        muon = torch.optim.Muon(
            matrices, weight_decay=WEIGHT_DECAY, momentum=MOMENTUM, adjust_lr_fn="match_rms_adamw"
        )
        return [muon, adamw(groups)]

    def _autocast(self) -> torch.autocast:
        enabled = self.precision != "fp32"
        return torch.autocast(self.target.type, DTYPES[self.precision] if enabled else None, enabled)

    def _next_batch(self) -> Tensor:
        """In our order, so that losses can be compared; drawn ahead, so that it costs nothing."""
        size = self.cell.batch_size
        if not len(self.ahead):
            self.ahead = self.examples.training(self.done * size, (self.done + _BATCHES_AHEAD) * size)
        batch, self.ahead = self.ahead[:size], self.ahead[size:]
        return self.device.pinned(batch).to(self.target, non_blocking=True)

    def advance(self, steps: int) -> float:
        """Train, and return the last loss."""
        for _ in range(steps):
            batch = self._next_batch()
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = group["boost"] * self.cell.rate(self.done)
            with self._autocast():
                loss = self.forward(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
            self.scaler.scale(loss).backward()
            for weight, rows, maps in self.maps:
                for one_map, grad in zip(maps, _split(weight.grad, rows), strict=True):
                    one_map.grad = grad
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
            for optimizer in self.optimizers:
                self.scaler.step(optimizer)
            self.scaler.update()
            self.model.zero_grad(set_to_none=True)
            self.done += 1
        return float(loss.detach())

    @torch.no_grad()
    def evaluate(self) -> float:
        windows = self.examples.held_out().to(self.target)
        with self._autocast():
            parts = windows.split(self.cell.batch_size)
            counts = [scored_count(self.cell.architecture, part) for part in parts]
            losses = [self.model(part[:, :-1], part[:, 1:]) for part in parts]
        return float(
            sum(loss.double() * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
        )


def _split(weight: Any, rows: int) -> list[Tensor]:
    return list(weight.view(-1, rows, weight.shape[-1]))


def _masked_loss(x: Tensor, gain: Tensor, table: Tensor, answers: Tensor) -> Tensor:
    return head_loss(x, gain, table, F.pad(answers, (x.shape[1] - answers.shape[1], 0), value=IGNORED))


def _unrotated(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


# On addition, stock computes every position and has the loss ignore the question.
_GPT = Layers(attend=partial(attend, mix=_unrotated), last_positions=lambda x, _: x, head_loss=_masked_loss)
