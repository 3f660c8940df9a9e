"""A user's own model in place of ours."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...core.errors import InputError
from ...core.models.architecture import Architecture
from ..cache import digest
from ..cell import Counts, ModelFactory, built_in_counts
from .transformer import Transformer, exact_matches, scored


class _WithLoss(nn.Module):
    """A user's model with the methods of ours."""

    def __init__(self, model: nn.Module, architecture: Architecture) -> None:
        super().__init__()
        self.model, self.architecture = model, architecture

    def hidden_matrices(self) -> list[tuple[nn.Parameter, int]]:
        """Its matrices with their rows, but for the embeddings and the head."""
        matrices = [p for p in self.parameters() if p.ndim == 2]
        tables = [part.weight for part in self.modules() if isinstance(part, nn.Embedding)]
        head = [p for p in matrices if len(p) == self.architecture.vocab_size][-1:]
        return [(p, len(p)) for p in matrices if all(p is not other for other in tables + head)]

    def _scored(self, tokens: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        targets = scored(self.architecture, tokens, targets)
        logits = self.model(tokens.contiguous())[:, -targets.shape[1] :]
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten()), logits, targets

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return self._scored(tokens, targets)[0]

    def measure(self, tokens: Tensor, targets: Tensor) -> dict[str, Tensor]:
        loss, *answers = self._scored(tokens, targets)
        return {"loss": loss} | (
            {"accuracy": exact_matches(*answers)} if self.architecture.answer_length else {}
        )


def build_model(architecture: Architecture, seed: int, factory: ModelFactory | None) -> nn.Module:
    """A module from tokens and targets to the loss. Drawn on the CPU, it starts the same anywhere."""
    if factory is None:  # with a generator of its own, so that runs on a card can be built at once
        return Transformer(architecture, torch.Generator().manual_seed(seed))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return _WithLoss(factory(architecture)[0], architecture)


def _source(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):  # typed at a prompt, or not a plain function
        code = getattr(function, "__code__", None)
        return (
            repr((code.co_code, code.co_names, [c for c in code.co_consts if not inspect.iscode(c)]))
            if code
            else ""
        )


def inspect_model(architecture: Architecture, factory: ModelFactory | None) -> Counts:
    """A user's model is built to count it, and fingerprinted by its code, settings and shapes."""
    if factory is None:
        return built_in_counts(architecture)
    with torch.random.fork_rng(devices=[]):
        made = factory(architecture)
        if not (
            isinstance(made, tuple) and len(made) == 2 and isinstance(made[0], nn.Module) and made[1] > 0
        ):
            raise InputError("A study's model must return a torch module and its FLOPs per token.")
        module, flops_per_token = made
        with torch.no_grad():
            logits = module.eval()(torch.zeros(1, architecture.block_size, dtype=torch.int64))
    wanted = (1, architecture.block_size, architecture.vocab_size)
    if getattr(logits, "shape", None) != wanted:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"A study's model must map tokens {wanted[:2]} to logits {wanted}, not to {found}.")
    parts: list[Any] = [_source(factory), [(name, p.shape) for name, p in module.named_parameters()]]
    for part in module.modules():
        parts += [
            type(part).__qualname__,
            {k: v for k, v in vars(part).items() if isinstance(v, int | float | str)},
        ]
        if not type(part).__module__.startswith("torch."):
            parts += [_source(method) for method in vars(type(part)).values() if inspect.isfunction(method)]
    return Counts(sum(p.numel() for p in module.parameters()), round(flops_per_token), digest(parts))
