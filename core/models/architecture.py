"""A transformer's shape, with its exact counts of parameters and FLOPs, and the memory that it needs."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal

from ..errors import InputError


@dataclass(frozen=True, order=True)
class Size:
    """Width, layers and heads, written 128/4/2."""

    d_model: int
    n_layer: int
    n_head: int

    def __post_init__(self) -> None:
        if min(self.d_model, self.n_layer, self.n_head) < 1:
            raise InputError(f"Size {self}: width, layers and heads must each be at least 1.")
        if self.d_model % (2 * self.n_head):
            raise InputError(
                f"Size {self}: rotary positions need heads of an even size, "
                f"so the width must be a multiple of {2 * self.n_head}."
            )

    def __str__(self) -> str:
        return f"{self.d_model}/{self.n_layer}/{self.n_head}"

    @classmethod
    def parse(cls, text: str) -> "Size":
        parts = [part.strip() for part in text.split("/")]
        if len(parts) != 3 or not all(part.isdecimal() for part in parts):
            raise InputError(f"{text!r} is not a size. Write width/layers/heads, like 64/3/2.")
        return cls(*map(int, parts))

    @classmethod
    def usual(cls, d_model: int) -> "Size":
        """The depth and heads that suit a width."""
        n_layer = max(1, round(d_model / 24 if d_model <= 96 else 4 * (d_model / 110) ** 0.68))
        head_dim = 128 if d_model >= 1024 else 64 if d_model >= 128 else 32
        counts = [heads for heads in range(2, d_model // head_dim + 1) if d_model % (2 * heads) == 0]
        return cls(d_model, n_layer, max(counts, default=1))

    @property
    def head_dim(self) -> int:
        return self.d_model // self.n_head

    @property
    def hidden(self) -> int:
        """The SwiGLU width: 8d/3, rounded up to 64, or to 16 in models narrower than 128."""
        step = 64 if self.d_model >= 128 else 16
        return step * math.ceil(8 * self.d_model / 3 / step)


@dataclass(frozen=True)
class Architecture:
    """A size with all else that its counts depend on."""

    size: Size
    vocab_size: int = 256
    block_size: int = 256
    _: KW_ONLY
    # Sizing varies these three for large models. The trainer builds only their defaults.
    kv_heads: int | None = None  # None for as many as there are heads
    mlp_width: int | None = None  # None for the usual
    tied: bool = True  # whether the output head is the embedding
    activation: Literal["swiglu", "gelu"] = "swiglu"
    positions: Literal["rotary", "learned"] = "rotary"
    rotary_base: float = 10_000.0
    init_std: float | None = 0.02  # None for 1/√width
    embedding_std: float | None = None  # of the tied table, where that is not `init_std`
    zero_residuals: bool = False  # whether the two projections into the residual stream start at zero
    counts_attention: bool = True  # among the FLOPs; without it a token costs 6N
    answer_length: int | None = None  # where the loss is only on an answer at the end of each sequence
    blanks: float = 0.0  # that pad the start of such a sequence, on average
    experts: int | None = None  # in place of each MLP
    top_k: int = 1  # experts that a token chooses
    capacity: float = 1.0  # an expert takes up to this many times its even share of a sequence

    @property
    def scored(self) -> int:
        """The positions, at the end of a sequence, that the loss is on."""
        return self.answer_length or self.block_size

    @property
    def hidden(self) -> int:
        """The width of the MLP or of one expert. A token's experts are together as wide as the dense MLP."""
        usual = self.size.hidden if self.activation == "swiglu" else 4 * self.size.d_model
        return math.ceil((self.mlp_width or usual) / self.top_k)

    @property
    def n_kv_head(self) -> int:
        return self.kv_heads or self.size.n_head

    @property
    def kv_width(self) -> int:
        return self.n_kv_head * self.size.head_dim

    @property
    def wide(self) -> int:
        """The outputs of an MLP's first matrix: SwiGLU has a gate for each hidden unit."""
        return 2 * self.hidden if self.activation == "swiglu" else self.hidden

    def expert_capacity(self, length: int) -> int:
        return min(length, math.ceil(self.capacity * length * self.top_k / (self.experts or 1)))

    def _mlp_params(self, used: int) -> int:
        return self.size.d_model * (1 + (self.experts or 0) + used * (self.wide + self.hidden))

    def _params(self, used: int) -> int:
        d = self.size.d_model
        attention = d * (2 * d + 2 * self.kv_width + 1)  # with its norm
        return self.size.n_layer * (attention + self._mlp_params(used)) + d + self.embedding_params

    @property
    def embedding_params(self) -> int:
        """The embedding, any separate head, and learned positions."""
        tables = 1 if self.tied else 2
        positions = self.block_size if self.positions == "learned" else 0
        return (tables * self.vocab_size + positions) * self.size.d_model

    @cached_property
    def params(self) -> int:
        """The parameters that a token uses, with the tied embedding counted once. All, in a dense model."""
        return self._params(self.top_k)

    @property
    def total_params(self) -> int:
        return self._params(self.experts or 1)

    @property
    def _attention_flops(self) -> int:
        return 6 * self.size.n_layer * self.block_size * self.size.d_model

    @property
    def flops_per_token(self) -> int:
        """Forward and backward, with the head and the unmasked half of attention."""
        return 6 * self.params + (self._attention_flops if self.counts_attention else 0)

    @property
    def shares_blanks(self) -> bool:
        """Whether the blanks are computed once a batch. Experts route each sequence apart, and in
        the narrowest models the copying costs more than it saves."""
        return bool(self.answer_length and not self.experts and self.size.d_model >= 32)

    @property
    def has_fixed_shapes(self) -> bool:
        """Routing, and answers of different lengths, make a CPU's work depend on the tokens."""
        return not (self.experts or self.answer_length)

    def work_per_token(self, sharing: bool) -> float:
        """The FLOPs really done, for MFU. The last MLP and the head skip unscored positions; and with
        `sharing`, the other products skip the blanks."""
        head, last = self.vocab_size * self.size.d_model, self._mlp_params(self.top_k)
        blanks = self.blanks if sharing and self.shares_blanks else 0
        rest = (self.params - self.embedding_params - last) * (1 - blanks / self.block_size)
        return 6 * (rest + (last + head) * self.scored / self.block_size) + self._attention_flops


def addition_gpt(digits: int) -> dict[str, Any]:
    """The `Architecture` fields for sums. From the usual 0.02, small models stall on a plateau."""
    blanks = digits - 1 + (digits - 1) * (2 * digits - 1) / (6 * digits)
    gpt = {"activation": "gelu", "positions": "learned", "init_std": None, "counts_attention": False}
    return gpt | {"answer_length": digits + 1, "blanks": blanks}


@dataclass(frozen=True, kw_only=True)
class Memory:
    training: float  # 16-bit weights and gradients, and AdamW's 32-bit weights and two moments
    activations: float  # of one sequence, with fused attention and no recomputation
    serving: float  # 16-bit weights, and the keys and values of one sequence
    cache: float  # those keys and values, which each further sequence adds


def memory_of(model: Architecture) -> Memory:
    """Plain estimates in GB, which leave out a framework's own buffers."""
    d, layers, length = model.size.d_model, model.size.n_layer, model.block_size
    cache = 2 * 2 * layers * model.kv_width * length
    # A layer keeps the inputs of its two norms and their outputs, Q, K, V, attention's output, and the
    # MLP's gate, value and product. The loss needs 32-bit logits.
    kept = 2 * layers * (6 * d + 2 * model.kv_width + 3 * model.hidden) + 4 * model.vocab_size
    return Memory(
        training=16 * model.total_params / 1e9,
        activations=kept * length / 1e9,
        serving=(2 * model.total_params + cache) / 1e9,
        cache=cache / 1e9,
    )


# One family of well-proportioned models, from thousands of parameters to hundreds of billions.
# Designed studies pick their sizes from it, and sizing rounds an answer to it.
LADDER = tuple(
    Size.usual(d)
    for d in (8, 12, 16, 24, 32, 40, 48, 64, 80, 96, *range(128, 1024, 64), *range(1024, 16385, 128))
)
