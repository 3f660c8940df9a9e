"""What was asked."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, positive
from ..errors import InputError, option
from ..models.cards import Hardware
from .closed_forms import SERVING, require_positive

# The inputs that can be a budget, with their units.
BUDGETS = {"compute": "flops", "gpu_hours": "gpu_hours", "dollars": "dollars", "days": "gpu_hours"}
TARGETS = (*BUDGETS, "loss", "match_params", "match_compute")
LIMITS = ("params", "tokens", "max_params", "max_tokens", "max_memory")  # on the model that meets a target


@dataclass(frozen=True, eq=False)
class Question:
    kind: str  # the input that sets the target, or "params" for a given model
    inputs: dict[str, ArrayLike]
    hardware: Hardware | None
    serves: bool  # whether any query serves any tokens
    vocab_size: int | None = None  # of the nearest real model
    context: int | None = None

    @classmethod
    def of(
        cls,
        hardware: Hardware | None = None,
        vocab_size: float | None = None,
        context: float | None = None,
        **asked: ArrayLike | None,
    ) -> "Question":
        """From the arguments of `size_model`, checked."""
        inputs = {name: value for name, value in asked.items() if value is not None}
        kind = _kind_of(inputs)
        served = [x for x in SERVING if x in inputs]
        if "inference_tokens" in served and len(served) > 1:
            raise InputError("Give inference tokens, or input and output tokens, not both.")
        if BUDGETS.get(kind, "flops") not in ("flops", *(hardware.units if hardware else ())):
            needs = f"{option('hardware')} and {option('price')}" if kind == "dollars" else option("hardware")
            raise InputError(f"A budget in {kind.replace('gpu_', 'GPU-')} needs hardware: give {needs}.")
        if kind == "days" and "gpus" not in inputs:
            raise InputError(f"A budget in days needs the number of GPUs: give {option('gpus')}.")
        if "gpus" in inputs and not hardware:
            raise InputError(f"The time on {option('gpus')} depends on the card: give {option('hardware')}.")
        for fixed, limit in ("params", "max_params"), ("params", "max_memory"), ("tokens", "max_tokens"):
            if fixed in inputs and limit in inputs:
                raise InputError(f"Give {option(fixed)} or {option(limit)}, not both.")
        require_positive(**inputs)
        for name, count in ("gpus", inputs.get("gpus")), ("vocab_size", vocab_size), ("context", context):
            if count is not None and np.any(positive(option(name), count) % 1):
                raise InputError(f"{option(name)} must be a whole number.")
        serves = any(np.any(inputs[name]) for name in served)
        return cls(kind, inputs, hardware, serves, *(int(x) if x else None for x in (vocab_size, context)))

    @property
    def limited(self) -> bool:
        """Whether the model that meets the target has a fixed or limited size or token count."""
        return self.kind != "params" and any(name in self.inputs for name in LIMITS)

    def budget(self, given: Mapping[str, Any]) -> Any:
        """In training FLOPs."""
        amount = 24 * given["days"] * given["gpus"] if self.kind == "days" else given[self.kind]
        return amount / self.per_flop(self.unit)[0]

    @property
    def unit(self) -> str:
        """What the answer economises: a budget's own unit, or else the nearest thing to money."""
        return BUDGETS.get(self.kind) or (self.hardware.units[-1] if self.hardware else "flops")

    @cached_property
    def tokens_served(self) -> Floats:
        return sum((np.asarray(self.inputs.get(name, 0.0)) for name in SERVING), np.zeros(()))

    def rows(self, start: int, stop: int) -> "Question":
        """Some of the queries, as a column, to broadcast against a row of laws."""
        arrays = np.broadcast_arrays(*self.inputs.values())
        columns = {name: x.flat[start:stop][:, None] for name, x in zip(self.inputs, arrays, strict=True)}
        return replace(self, inputs=dict(columns))

    def per_flop(self, unit: str) -> list[float]:
        """For training, input and output."""
        return [rate.per_flop(unit) for rate in self.hardware.rates] if self.hardware else [1.0] * 3

    def serving(self, given: Mapping[str, Floats], unit: str) -> Floats:
        """Tokens served, each weighed by the cost of its FLOPs. Undivided ones count as output."""
        _, reading, writing = self.per_flop(unit)
        total = np.zeros_like(given[self.kind])
        for name in SERVING:
            if name in given:
                total = total + given[name] * (reading if name == "input_tokens" else writing)
        return total


def _kind_of(inputs: Mapping[str, Any]) -> str:
    kinds = [x for x in TARGETS if x in inputs]
    if "params" in inputs and "tokens" in inputs:
        kinds.append("params")
    if len(kinds) > 1:
        raise InputError(f"Ask only one of {', '.join(map(option, kinds))}.")
    if kinds:
        return kinds[0]
    if "params" in inputs or "tokens" in inputs:
        raise InputError(
            "To judge a model, give both its params and its tokens, or one of them and a budget such as "
            f"{option('compute')}. For the tokens that suit a size, use {option('match_params')}."
        )
    choices = ", ".join(map(option, (*TARGETS, "params")))
    raise InputError(f"Ask one of {choices}. For example: {option('compute', 1e22)}")
