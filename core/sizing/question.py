"""What was asked, and the basis of its answer: a law, its resamples and the extent of its runs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, Interval, Samples, measures, positive
from ..errors import InputError, option
from ..findings import Notice
from ..models.cards import Hardware
from ..models.family import Family
from ..models.flops import FlopCount
from ..solver.estimates import LawFit
from ..solver.forms import PRESETS, LadderLaw, LawForm
from .closed_forms import SERVING, require_positive

if TYPE_CHECKING:
    from ..forecast.law import Forecast
    from ..laws.kind import Kind
    from ..runs import Runs


# The inputs that can be a budget, with their units.
BUDGETS = {"compute": "flops", "gpu_hours": "gpu_hours", "dollars": "dollars", "days": "gpu_hours"}
TARGETS = (*BUDGETS, "loss", "match_params", "match_compute")
LIMITS = ("params", "tokens", "max_params", "max_tokens", "max_memory")  # on the model that meets a target


Approach = Literal["forecast", "surface", "isoflop"]  # that a user can choose within a fit
Ranges = dict[str, Interval]
# The extent of the runs behind each published law: Besiroglu et al.'s extraction of Chinchilla's,
# and Muennighoff et al.'s repeated-data runs.
_CHINCHILLA_RUNS: Ranges = {
    "flops": (1.40e18, 1.30e22),
    "params": (5.73e7, 1.62e10),
    "tokens": (8.19e8, 3.18e11),
    "tokens_per_param": (0.456, 341),
}
_REPEATED_RUNS: Ranges = {
    "flops": (4.26e15, 9.26e21),
    "params": (7.10e6, 8.67e9),
    "tokens": (1e8, 9e11),
    "tokens_per_param": (0.0912, 63_800),
}
# Where each preset comes from.
PUBLISHED = {
    "epoch": ("Besiroglu et al. 2024, a refit of Chinchilla's runs", _CHINCHILLA_RUNS),
    "chinchilla": ("Hoffmann et al. 2022, as printed", _CHINCHILLA_RUNS),
    "sardana": ("Sardana et al. 2023", _CHINCHILLA_RUNS),
    "muennighoff": ("Muennighoff et al. 2023", _REPEATED_RUNS),
}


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


@dataclass(frozen=True, kw_only=True, eq=False)
class Basis:
    name: str  # a preset's, or "the fit of runs.csv"
    source: str  # a paper, or "the forecast of 34 runs"
    law: LawForm
    samples: Samples = field(default_factory=dict, repr=False)
    flops: FlopCount = field(default_factory=FlopCount)
    ranges: Ranges = field(default_factory=dict)
    family: Family | None = field(default_factory=Family)
    notices: tuple[Notice, ...] = ()  # reasons to doubt any answer by this law
    # Of a table's fit:
    runs: "Runs | None" = field(default=None, repr=False)
    approach: str | None = None  # "forecast", "surface", "isoflop", or the key of a kind of law
    title: str = ""  # that approach in words
    # If it is the forecast that answers. Other laws' resamples hold only the runs' noise.
    forecast: "Forecast | None" = field(default=None, repr=False)
    # Each kind of law that may add to an answer, with its fit if it has one.
    kinds: "Mapping[Kind[Any], Any]" = field(default_factory=dict, repr=False)
    fixed: dict[str, Any] = field(default_factory=dict)  # the inputs beyond N and D at which `law` was taken

    def __post_init__(self) -> None:
        unknown = [name for name in self.limits if name != "unique_tokens"]
        if unknown:
            raise InputError(
                f"A law of {unknown[0]!r} is sized at one value of it, as a law of N and D alone."
            )

    @classmethod
    def of_preset(cls, name: str) -> "Basis":
        source, ranges = PUBLISHED[name]
        return cls(name=name, source=source, law=PRESETS[name], ranges=ranges)

    @classmethod
    def of_law(cls, law: LawForm) -> "Basis":
        for name, value in law.values.items():
            positive(name, value, or_zero=name == "E")
        return cls(name="the given law", source="its constants", law=law)

    @classmethod
    def of_fit(
        cls, runs: "Runs", fit: LawFit, approach: str, title: str, notices: Iterable[Notice] = ()
    ) -> "Basis":
        return cls(
            name=f"the fit of {runs.name}",
            source=f"{title} of {runs.table.frame['run'].nunique():,} runs",
            law=fit.law,
            samples=fit.samples,
            flops=runs.cost,
            ranges=runs.ranges,
            family=runs.family,
            notices=tuple(notices),
            runs=runs,
            approach=approach,
            title=title,
        )

    @property
    def loss_unit(self) -> str:
        return self.runs.table.loss_unit if self.runs else "nats per token"

    @property
    def count(self) -> str | None:
        """Which parameters are counted, where the runs say: "all" or "non-embedding"."""
        return self.runs.table.source.get("count") if self.runs else None

    @property
    def resamples(self) -> int:
        return len(next(iter(self.samples.values()), ()))

    @property
    def limits(self) -> tuple[str, ...]:
        """The law's inputs after N and D: unique tokens, which are endless unless a question gives them."""
        return self.law.inputs[2:]

    @property
    def calibrated(self) -> bool:
        """The forecast's intervals were checked on fresh data only."""
        return bool(self.forecast and self.forecast.calibrated and not self.limits)

    @property
    def supported_ratios(self) -> Interval | None:
        return self.forecast.supported_ratios if self.forecast else None

    def laws_around(self, N: Floats, D: Floats) -> Samples:
        """The plausible laws for answers near these models, which are columns."""
        return self.forecast.laws_around(N, D) if self.forecast and self.law.has_best_size else self.samples

    def real_losses(self, N: Floats, D: Floats, *limits: Floats) -> Floats | None:
        """The plausible losses of a real run of each model, where the forecast knows its own error."""
        if not self.forecast:
            return None
        losses = self.law.with_values(self.samples).loss(N, D, *limits)
        if isinstance(self.law, LadderLaw):
            return losses * self.forecast.loss_factors(self.law.x(N, D), off_ladder=self.off_ladder(N, D))
        return losses * self.forecast.loss_factors(N, D)

    def off_ladder(self, N: Floats, D: Floats) -> Any:
        """How far a model lies from the line of a ladder's runs, about as ln of tokens per parameter."""
        if not self.runs or len(self.runs.measured) < 3:
            return 0.0
        logs = np.log(measures(self.runs.rows)[:2])
        centre = logs.mean(axis=1)
        across = np.linalg.eigh(np.cov(logs))[1][:, 0]  # the direction in which the runs vary least
        return 2**0.5 * abs(across[0] * (np.log(N) - centre[0]) + across[1] * (np.log(D) - centre[1]))

    def family_for(self, question: Question) -> Family | None:
        """With any vocabulary and context that were asked for."""
        if not (self.family and (question.vocab_size or question.context)):
            return self.family
        return replace(
            self.family,
            vocab_size=question.vocab_size or self.family.vocab_size,
            block_size=question.context or self.family.block_size,
        )
