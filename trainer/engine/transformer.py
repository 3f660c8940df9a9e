"""The model: a pre-norm decoder with RMSNorm, an MLP or experts in each block, and a tied head.

A study may bring a model of its own, which `build_model` gives the same methods.
"""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...core.errors import InputError
from ...core.models.architecture import Architecture
from ...core.models.specs import ADDITION_SYMBOLS
from ...kernels.reference.attention import rotary_tables
from ...kernels.reference.head import IGNORED
from ...kernels.reference.layers import Layers
from ..cell import Counts, ModelFactory, built_in_counts
from ..machine import digest

BLANK = ADDITION_SYMBOLS.index(" ")
_ROUTER_STD = 0.02


def _init_std(architecture: Architecture) -> float:
    return architecture.init_std or 1 / math.sqrt(architecture.size.d_model)


def _matrix(generator: torch.Generator | None, *shape: int, std: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(*shape, generator=generator) * std)


def scored(architecture: Architecture, tokens: Tensor, targets: Tensor) -> Tensor:
    """The targets of the positions, at the end of each sequence, that the loss is on.

    On addition they are an answer, and the blank that ends a short one.
    """
    if not architecture.answer_length:
        return targets
    length = architecture.scored
    last = targets[:, -length:]
    return last + (IGNORED - last) * (tokens[:, -length:] == BLANK)  # arithmetic serves NumPy's arrays too


def scored_count(architecture: Architecture, windows: Tensor) -> Any:
    """What these windows weigh in a mean loss. On addition it is a tensor, since answers differ in length."""
    if not architecture.answer_length:
        return len(windows)
    return (scored(architecture, windows[:, :-1], windows[:, 1:]) != IGNORED).sum()


def exact_matches(logits: Tensor, targets: Tensor) -> Tensor:
    """The share of answers with every token right, which are those that greedy decoding gets right."""
    return ((logits.argmax(-1) == targets) | (targets == IGNORED)).all(-1).float().mean()


class Block(nn.Module):
    def __init__(self, architecture: Architecture, generator: torch.Generator | None = None) -> None:
        super().__init__()
        d, std = architecture.size.d_model, _init_std(architecture)
        residual_std = 0.0 if architecture.zero_residuals else std / math.sqrt(2 * architecture.size.n_layer)
        experts = [architecture.experts] if architecture.experts else []
        self.attention_gain = nn.Parameter(torch.ones(d))
        self.qkv = _matrix(generator, 3 * d, d, std=std)
        self.out = _matrix(generator, d, d, std=residual_std)
        self.mlp_gain = nn.Parameter(torch.ones(d))
        self.up = _matrix(generator, *experts, architecture.wide, d, std=std)
        self.down = _matrix(generator, *experts, d, architecture.hidden, std=residual_std)
        self.router = _matrix(generator, *experts, d, std=_ROUTER_STD) if experts else None


class Transformer(nn.Module):
    """Maps tokens and their targets to the mean loss. `layers` says which kernels do the work."""

    cos: Tensor
    sin: Tensor

    def __init__(self, architecture: Architecture, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.architecture, size, std = architecture, architecture.size, _init_std(architecture)
        self.layers = Layers()
        table = architecture.vocab_size, size.d_model
        self.embedding = _matrix(generator, *table, std=architecture.embedding_std or std)
        self.blocks = nn.ModuleList(Block(architecture, generator) for _ in range(size.n_layer))
        self.final_gain = nn.Parameter(torch.ones(size.d_model))
        cos, sin = rotary_tables(architecture.block_size, size.head_dim, architecture.rotary_base)
        self.positions = None
        if architecture.positions == "learned":  # and nothing is rotated
            self.positions = _matrix(generator, architecture.block_size, size.d_model, std=std)
            cos, sin = torch.ones_like(cos), torch.zeros_like(sin)
        self.register_buffer("cos", cos, persistent=False)
        self.register_buffer("sin", sin, persistent=False)

    def hidden_matrices(self) -> Iterator[tuple[nn.Parameter, int]]:
        """Each with the rows of one of its maps: Q, K and V are three, and SwiGLU's gate and value two."""
        d = self.architecture.size.d_model
        for block in self.blocks:
            parts: Any = block
            yield from ((parts.qkv, d), (parts.out, d), (parts.up, self.architecture.hidden), (parts.down, d))

    def features(self, tokens: Tensor) -> tuple[Any, list[Any], list[Any]]:
        """What the head reads; and each layer of experts' balancing loss and dropped share."""
        architecture, layers, cos, sin = self.architecture, self.layers, self.cos, self.sin
        x = layers.embed(tokens, self.embedding)
        length = architecture.block_size
        balances, dropped = [], []
        if self.positions is not None:
            x = layers.add_positions(x, self.positions)
        if architecture.shares_blanks:  # those before a question are all the same, and the others are ignored
            x = layers.deduplicate(x, tokens == BLANK)
        for left, block in zip(reversed(range(architecture.size.n_layer)), self.blocks, strict=True):
            x = layers.attend(x, block.attention_gain, block.qkv, block.out, cos, sin)
            if not left and architecture.scored < length:  # nothing reads the other positions again
                x, length = layers.last_positions(x, architecture.scored), architecture.scored
            if architecture.experts:
                routing = architecture.top_k, architecture.expert_capacity(length)
                x, balance, share = layers.experts(
                    x, block.mlp_gain, block.router, block.up, block.down, *routing
                )
                if balance is not None:
                    balances.append(balance)
                dropped.append(share)
            else:
                x = layers.feed_forward(x, block.mlp_gain, block.up, block.down)
        return x, balances, dropped

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x, balances, _ = self.features(tokens)
        targets = scored(self.architecture, tokens, targets)
        loss = self.layers.head_loss(x, self.final_gain, self.embedding, targets)
        for balance in balances:  # it steers the gradient, and is no part of the loss that is logged
            loss = loss + (balance - balance.detach())
        return loss

    def measure(self, tokens: Tensor, targets: Tensor) -> dict[str, Any]:
        """The loss, with `accuracy` on addition and the share `dropped` by experts."""
        x, _, dropped = self.features(tokens)
        targets = scored(self.architecture, tokens, targets)
        found: dict[str, Any] = {"loss": self.layers.head_loss(x, self.final_gain, self.embedding, targets)}
        if self.architecture.answer_length:
            found["accuracy"] = exact_matches(self.layers.logits(x, self.final_gain, self.embedding), targets)
        if dropped:
            found["dropped"] = sum(dropped) / len(dropped)
        return found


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
        loss, logits, targets = self._scored(tokens, targets)
        if self.architecture.answer_length:
            return {"loss": loss, "accuracy": exact_matches(logits, targets)}
        return {"loss": loss}


def build_model(architecture: Architecture, seed: int, factory: ModelFactory | None) -> nn.Module:
    """A module from tokens and targets to the loss. Drawn on the CPU, it starts the same anywhere."""
    if factory is None:  # with a generator of its own, so that runs on a card can be built at once
        return Transformer(architecture, torch.Generator().manual_seed(seed))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return _WithLoss(factory(architecture)[0], architecture)


def inspect_model(architecture: Architecture, factory: ModelFactory | None) -> Counts:
    """A user's model is built to count it, and fingerprinted by its code, settings and shapes."""
    if factory is None:
        return built_in_counts(architecture)
    with torch.random.fork_rng(devices=[]):
        made = factory(architecture)
        is_pair = isinstance(made, tuple) and len(made) == 2
        if not (is_pair and isinstance(made[0], nn.Module) and made[1] > 0):
            raise InputError("A study's model must return a torch module and its FLOPs per token.")
        module, flops_per_token = made
        with torch.no_grad():
            logits = module.eval()(torch.zeros(1, architecture.block_size, dtype=torch.int64))
    wanted = (1, architecture.block_size, architecture.vocab_size)
    if getattr(logits, "shape", None) != wanted:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"A study's model must map tokens {wanted[:2]} to logits {wanted}, not to {found}.")
    params = sum(p.numel() for p in module.parameters())
    return Counts(params, round(flops_per_token), _fingerprint(factory, module))


def _fingerprint(factory: ModelFactory, module: nn.Module) -> str:
    parts: list[Any] = [_source(factory), [(name, p.shape) for name, p in module.named_parameters()]]
    for part in module.modules():
        settings = {name: value for name, value in vars(part).items() if isinstance(value, int | float | str)}
        parts += [type(part).__qualname__, settings]
        if not type(part).__module__.startswith("torch."):
            parts += [_source(method) for method in vars(type(part)).values() if inspect.isfunction(method)]
    return digest(parts)


def _source(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):  # typed at a prompt, or not a plain function
        code = getattr(function, "__code__", None)
        if not code:
            return ""
        constants = [constant for constant in code.co_consts if not inspect.iscode(constant)]
        return repr((code.co_code, code.co_names, constants))
