"""From a number of parameters to a model that can be built, and the command that trains it."""

import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..architecture import LADDER, Architecture, Size
from ..errors import InputError
from .flops import FlopCount

# A model further than this factor from the answer is not that answer.
NEAR = 1.6
# A study's FLOP count is fitted to its family up to this multiple of its largest model.
COUNTED_UP_TO = 300
_SETTINGS = ("vocab_size", "block_size", "batch_size", "data", "tokenizer")
_SHAPE = ("d_model", "n_layer", "n_head")


@dataclass(frozen=True, kw_only=True)
class Family:
    """The models that an answer is rounded to. The defaults suit a published law; a study has its own."""

    vocab_size: int = 32_000
    block_size: int = 2048
    batch_size: int = 256
    data: str | None = None  # set for a study, whose models `isoflop train` can train
    tokenizer: str = "bytes"
    rates: dict[Size, float] = field(default_factory=dict)  # the study's sizes, with their learning rates
    corpus_tokens: float | None = None

    def models(self) -> list[Architecture]:
        return [Architecture(size, self.vocab_size, self.block_size) for size in (*self.rates, *LADDER)]

    def flop_count(self) -> FlopCount:
        own, ladder = self.models()[: len(self.rates)], self.models()[len(self.rates) :]
        largest = max(model.params for model in own)
        models = own + [model for model in ladder if largest < model.params <= COUNTED_UP_TO * largest]
        return FlopCount.through([m.params for m in models], [m.flops_per_token for m in models])

    def rate(self, size: Size) -> float | None:
        """The study's rate for this size, or its trend in width, carried on."""
        if size in self.rates or not self.rates:
            return self.rates.get(size)
        widths, rates = np.log([(known.d_model, rate) for known, rate in self.rates.items()]).T
        slope = np.clip(np.polyfit(widths, rates, 1)[0], -1, 0) if np.ptp(widths) else 0.0
        return float(f"{math.exp(rates.mean() + slope * (math.log(size.d_model) - widths.mean())):.2g}")


def study_family(frame: Any) -> Family | None:
    """The family behind a study's rows; None for any other table, or a study of a user's own model."""
    needed = [*_SHAPE, *_SETTINGS, "lr"]
    if not len(frame) or not set(needed) <= set(frame) or frame[needed].isna().any(axis=None):
        return None
    rows = frame.sort_values("flops").to_dict("records")
    last = rows[-1]
    try:
        family = Family(
            vocab_size=int(last["vocab_size"]),
            block_size=int(last["block_size"]),
            batch_size=int(last["batch_size"]),
            data=str(last["data"]),
            tokenizer=str(last["tokenizer"]),
            rates={Size(*(int(row[name]) for name in _SHAPE)): float(row["lr"]) for row in rows},
            corpus_tokens=last["tokens"] / last["epochs"] if (last.get("epochs") or 0) > 0 else None,
        )
    except (InputError, ValueError, TypeError):
        return None
    ours = {model.params for model in family.models()}
    return family if all(row["params"] in ours for row in rows) and min(family.rates.values()) > 0 else None


@dataclass(frozen=True)
class Build:
    """A real model, and how long to train it."""

    architecture: Architecture
    steps: int
    family: Family = field(repr=False)

    @property
    def tokens(self) -> int:
        return self.steps * self.family.batch_size * self.family.block_size

    @property
    def command(self) -> str | None:
        family, size = self.family, self.architecture.size
        if family.data is None:
            return None
        flags = {
            "data": family.data,
            "tokenizer": None if family.tokenizer == "bytes" else family.tokenizer,
            # A file of tokens does not state its vocabulary.
            "vocab-size": family.vocab_size
            if family.tokenizer == "bytes" and family.vocab_size != 256
            else None,
            **{name.replace("_", "-"): getattr(size, name) for name in _SHAPE},
            "block-size": family.block_size,
            "batch-size": family.batch_size,
            "max-steps": self.steps,
            "lr": family.rate(size),
        }
        words = (word for flag, x in flags.items() if x is not None for word in (f"--{flag}", str(x)))
        return shlex.join(["isoflop", "train", *words])

    def to_dict(self) -> dict[str, Any]:
        model = self.architecture
        return vars(model.size) | {
            "vocab_size": model.vocab_size,
            "block_size": model.block_size,
            "batch_size": self.family.batch_size,
            "params": model.params,
            "steps": self.steps,
            "tokens": self.tokens,
            "command": self.command,
        }


def nearest_build(family: Family, params: float, tokens_for: Callable[[Architecture], float]) -> Build | None:
    """The closest model for which `tokens_for(architecture)` is at least a step, and finite."""
    for model in sorted(family.models(), key=lambda model: abs(math.log(model.params / params))):
        if not 1 / NEAR < model.params / params < NEAR:
            break
        steps = tokens_for(model) / (family.batch_size * family.block_size)
        if 1 <= steps < math.inf:
            return Build(model, round(steps), family)
    return None
