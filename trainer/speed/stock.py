"""The baselines: our model on plain PyTorch layers, trained the way nanoGPT trains.

AdamW from torch, clipping, batches built on the host, one run on all cores. "Tuned" adds the
switches that an expert would try: bf16 autocast on a CPU, and CUDA graphs from torch.compile on a GPU.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ...kernels.reference.adamw import BETA1, BETA2, MAX_NORM, WEIGHT_DECAY
from ...kernels.reference.head import IGNORED, head_loss
from ...kernels.reference.layers import Layers, attend
from ..cell import Cell
from ..data.corpus import Corpus
from ..engine.build import build_model
from ..engine.examples import open_examples
from ..engine.transformer import scored_count
from ..hardware import DTYPES, Processor


def _masked_loss(x: Tensor, gain: Tensor, table: Tensor, answers: Tensor) -> Tensor:
    return head_loss(x, gain, table, F.pad(answers, (x.shape[1] - answers.shape[1], 0), value=IGNORED))


def _unrotated(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


# On addition, stock computes every position and has the loss ignore the question.
_GPT = Layers(attend=partial(attend, mix=_unrotated), last_positions=lambda x, _: x, head_loss=_masked_loss)


class StockRun:
    def __init__(
        self,
        cell: Cell,
        corpus: Corpus | None,
        hardware: Processor,
        compiled: bool = False,
        tuned: bool = False,
    ) -> None:
        self.cell, self.device, self.done = cell, torch.device(hardware.device), 0
        self.examples = open_examples(cell, corpus, "cpu")
        self.precision = hardware.precision if hardware.is_gpu else "bf16" if tuned else "fp32"
        self.model = build_model(cell.architecture, cell.seed, None).to(self.device)
        if cell.architecture.answer_length and not cell.architecture.experts:
            self.model.layers = _GPT  # type: ignore[assignment]
        groups = [
            {"params": [p for p in self.model.parameters() if p.ndim >= 2], "weight_decay": WEIGHT_DECAY},
            {"params": [p for p in self.model.parameters() if p.ndim < 2], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(BETA1, BETA2), fused=hardware.is_gpu or None)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")
        mode = "reduce-overhead" if tuned and hardware.is_gpu else None
        self.forward = torch.compile(self.model, mode=mode, dynamic=False) if compiled else self.model
        self.ahead = torch.empty(0)

    def _autocast(self) -> torch.autocast:
        enabled = self.precision != "fp32"
        return torch.autocast(self.device.type, DTYPES[self.precision] if enabled else None, enabled)

    def _next_batch(self) -> Tensor:
        """In our order, so that losses can be compared; drawn ahead, so that it costs nothing."""
        size = self.cell.batch_size
        if not len(self.ahead):
            self.ahead = self.examples.training(self.done * size, (self.done + 50) * size)
        batch, self.ahead = self.ahead[:size], self.ahead[size:]
        return batch.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else batch

    def advance(self, steps: int) -> float:
        """Train, and return the last loss."""
        for _ in range(steps):
            batch = self._next_batch()
            for group in self.optimizer.param_groups:
                group["lr"] = self.cell.rate(self.done)
            with self._autocast():
                loss = self.forward(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
            self.scaler.scale(loss).backward()
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad(set_to_none=True)
            self.done += 1
        return float(loss.detach())

    @torch.no_grad()
    def evaluate(self) -> float:
        windows = self.examples.held_out().to(self.device)
        with self._autocast():
            parts = windows.split(self.cell.batch_size)
            counts = [scored_count(self.cell.architecture, part) for part in parts]
            losses = [self.model(part[:, :-1], part[:, 1:]) for part in parts]
        return float(
            sum(loss.double() * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
        )
