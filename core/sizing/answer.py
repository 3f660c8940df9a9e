"""The one way from a question and a basis to an answer, with its costs, intervals and reach."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ..arrays import Floats
from ..errors import InputError, option
from ..findings import Notices, as_html
from ..models.architecture import memory_of
from ..models.family import Build, StudyFamily
from ..solver.estimates import band
from ..solver.forms import PUBLISHED_DECAY, find_root
from ..stored import plain
from .closed_forms import require_reachable
from .optimum import numbers_for, sizer_for, with_memory_as_size
from .question import BUDGETS, LIMITS, Basis, Question
from .wording import answer_notices, answer_table

if TYPE_CHECKING:
    from ..laws.scores import Score
    from ..laws.tuning import Hyperparameters

RESAMPLED_AT_ONCE = 250_000  # answers held while their quantiles are taken
STAND_IN = 3.0  # e-folds by which a real model's tokens may differ from the answer's


def solve(question: Question, basis: Basis, *, checked: bool = True) -> "Sizing":
    """Unless `checked`, a query that no real model answers gets numbers that are infinite or below 1."""
    _check_question(question, basis)
    if checked and question.kind == "loss":
        inputs = question.inputs
        floor = basis.law.floor(*(inputs.get(limit, np.inf) for limit in basis.limits))
        under = f"{basis.name} with so few unique tokens" if "unique_tokens" in inputs else basis.name
        require_reachable(inputs["loss"], floor, under)
    numbers: dict[str, Any] = numbers_for(question, basis, {})
    if checked:
        _check_answer(question, basis, numbers)
    return Sizing(basis=basis, question=question, **numbers)


def _check_question(question: Question, basis: Basis) -> None:
    if isinstance(basis.family, StudyFamily) and (question.vocab_size or question.context):
        raise InputError(
            f"The losses in {basis.name} are for the study's own vocabulary and context. "
            f"Leave out {option('vocab_size')} and {option('context')}."
        )
    fixes_a_count = "params" in question.inputs or "tokens" in question.inputs
    names_a_model = question.kind == "params" or (question.kind in BUDGETS and fixes_a_count)
    if not (basis.law.has_best_size or names_a_model):
        raise InputError(
            f"In {basis.name}, the split between parameters and tokens cannot be identified, so it gives no "
            f"best size. For a model's loss, give {option('params')} and {option('tokens')}. For a best "
            "size, add runs with 4× and ¼ the tokens per parameter."
        )


def _check_answer(question: Question, basis: Basis, numbers: dict[str, Floats]) -> None:
    if question.limited:
        limits = " and ".join(option(name) for name in LIMITS if name in question.inputs)
        if question.kind not in BUDGETS and not np.isfinite(numbers["params"]).all():
            raise InputError(
                f"Under {basis.name}, no model reaches that loss with this {limits}. "
                "Allow more, or ask for less."
            )
        if question.serves and np.min(numbers["tokens"], initial=1) < 1:
            raise InputError(f"With this {limits}, serving alone spends the budget. Choose a smaller size.")
    if not all(np.isfinite(numbers[x]).all() for x in ("params", "tokens", "train_flops")):
        raise InputError(
            f"The answer under {basis.name} is too large for any computer. "
            f"Ask for less: its floor is a loss of {basis.law.values['E']:.6g}."
        )
    if min(np.min(numbers[x], initial=1) for x in ("params", "tokens")) < 1:
        raise InputError(
            f"Under {basis.name} the answer is less than one parameter or one token. "
            f"Compute is in FLOPs, like 1e22, and a loss is in {basis.loss_unit}."
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Sizing:
    """An answer. Numbers have the broadcast shape of the question; those that do not apply are None."""

    basis: Basis = field(repr=False)
    question: Question = field(repr=False)
    params: Floats
    tokens: Floats
    tokens_per_param: Floats
    loss: Floats
    train_flops: Floats
    inference_flops: Floats
    epochs: Floats | None = None
    train_gpu_hours: Floats | None = None
    inference_gpu_hours: Floats | None = None
    train_days: Floats | None = None
    train_dollars: Floats | None = None
    inference_dollars: Floats | None = None
    # When serving: the compute-optimal model of the same loss, and the share of its lifetime cost saved.
    baseline_params: Floats | None = None
    baseline_tokens: Floats | None = None
    saving: Floats | None = None
    # For a given or limited model: the cheapest one of the same loss, the share of the cost spent beyond
    # that, and the loss that the same cost could have bought.
    cheapest_params: Floats | None = None
    cheapest_tokens: Floats | None = None
    waste: Floats | None = None
    best_loss: Floats | None = None
    # Under limits: the model that has that loss.
    best_params: Floats | None = None
    best_tokens: Floats | None = None
    # Where a kind of law made a choice, the answers that it passed over, the best first.
    alternatives: tuple["Sizing", ...] = field(default=(), repr=False)
    known_intervals: dict[str, tuple[Floats, Floats]] | None = field(default=None, repr=False)

    @property
    def numbers(self) -> dict[str, Floats]:
        values: dict[str, Any] = {x.name: getattr(self, x.name) for x in fields(self)}
        return {name: x for name, x in values.items() if isinstance(x, np.ndarray | np.floating)}  # type: ignore[misc]

    @property
    def is_grid(self) -> bool:
        return np.ndim(self.params) > 0

    @cached_property
    def size_range(self) -> tuple[Floats, ...]:
        """The sizes that come within 1% of the best loss on the same budget; empty for a ladder."""
        if not self.basis.law.has_best_size:
            return ()
        numbers = numbers_for(self.question, self.basis, {}, with_size_range=True)
        return numbers["smallest_params"], numbers["largest_params"]

    @cached_property
    @np.errstate(all="ignore")
    def intervals(self) -> dict[str, tuple[Floats, Floats]]:
        """The central 95% of each number over the plausible laws; empty for a published law.

        The forecast's `loss` is that of a real run of this very model. An end is infinite where that
        many of the laws cannot reach the target.
        """
        if self.known_intervals is not None:
            return self.known_intervals
        basis, count = self.basis, np.size(self.params)
        if not basis.samples:
            return {}
        ends: dict[str, Floats] = {}
        step = max(1, RESAMPLED_AT_ONCE // basis.resamples)
        for start in range(0, count, step):
            rows = slice(start, start + step)
            part = self.question.rows(start, start + step)
            N, D = np.ravel(self.params)[rows, None], np.ravel(self.tokens)[rows, None]
            drawn = numbers_for(part, basis, basis.laws_around(N, D))
            limits: list[Any] = [part.inputs.get(name, np.inf) for name in basis.limits]
            losses = basis.real_losses(N, D, *limits)
            if losses is not None:
                drawn["loss"] = losses
            for name, values in drawn.items():
                ends.setdefault(name, np.empty((2, count)))[:, rows] = band(values)
        # An answer that was held to the supported ratios may lie outside the true best model's interval.
        own, shape = self.numbers, np.shape(self.params)
        return {
            name: (np.minimum(low.reshape(shape), own[name]), np.maximum(high.reshape(shape), own[name]))
            for name, (low, high) in ends.items()
        }

    def each(self) -> Iterator["Sizing"]:
        """The single answers of a line of queries, with the intervals that were found for all at once."""
        for i in range(np.size(self.params)):
            inputs = {name: np.asarray(x)[i] if np.ndim(x) else x for name, x in self.question.inputs.items()}
            numbers: dict[str, Any] = {name: x[i] for name, x in self.numbers.items()}
            intervals = {name: (low[i], high[i]) for name, (low, high) in self.intervals.items()}
            yield replace(
                self, question=replace(self.question, inputs=inputs), known_intervals=intervals, **numbers
            )

    @property
    def at_supported_limit(self) -> Any:
        """Whether the law's own optimum is too far from the runs' tokens per parameter to be the answer."""
        limits = () if self.question.kind == "params" else self.basis.supported_ratios or ()
        return np.isclose(np.expand_dims(self.tokens_per_param, -1), limits, rtol=1e-9, atol=0).any(axis=-1)

    @property
    def reach(self) -> dict[str, Floats]:
        """Each quantity over the nearest end of the law's data: 1 inside it, 40 for 40× beyond, 0.1 below."""
        values = {**self.numbers, "flops": self.train_flops}
        return {name: values[name] / np.clip(values[name], *ends) for name, ends in self.basis.ranges.items()}

    @cached_property
    def _advice(self) -> dict[str, Any]:
        return {}

    def advice_of(self, key: str) -> Any:
        """What one kind of law adds to this answer, or None."""
        if key not in self._advice:
            found = (kind.advise(fit, self) for kind, fit in self.basis.kinds.items() if kind.key == key)
            self._advice[key] = next(found, None)
        return self._advice[key]

    @property
    def hyperparameters(self) -> "Hyperparameters | None":
        """By the laws of the fit's tuning trials, or a study's recipe. None where there is neither."""
        return cast("Hyperparameters | None", self.advice_of("hyperparameters"))

    @property
    def scores(self) -> "dict[str, Score]":
        """For each of the table's benchmarks that is above chance. A single answer's have intervals."""
        return self.advice_of("scores") or {}

    @property
    def experts(self) -> int | None:
        return self.basis.fixed.get("experts")

    @property
    def total_params(self) -> Floats | None:
        return cast(Floats | None, self.advice_of("experts"))

    @cached_property
    def build(self) -> Build | None:
        """The nearest real architecture to a single answer, where one is near."""
        family = self.basis.family_for(self.question)
        if self.is_grid or not family:
            return None
        if isinstance(family, StudyFamily):
            unique_tokens = None if self.epochs is None else float(self.tokens / self.epochs)
            return family.nearest_run(float(self.params), self._tokens_for, unique_tokens)
        settings = self.hyperparameters
        return family.nearest(
            float(self.params),
            self.basis.flops,
            self._tokens_for,
            batch_for=partial(settings.sequences, self.question) if settings else None,
            max_memory=float(np.asarray(self.question.inputs.get("max_memory", np.inf))),
        )

    def _tokens_for(self, N: float, per_token: float) -> float:
        """The tokens with which another size spends the same, or reaches the same loss, within the limits."""
        question = self.question
        given = {name: np.array([x], dtype=np.float64) for name, x in question.inputs.items()}
        if self._most_params < N:
            return np.inf
        sizer = sizer_for(question, self.basis, given, {})
        most = float(given.get("tokens", given.get("max_tokens", [np.inf]))[0])
        if question.kind in BUDGETS:
            return min(most, float((question.budget(given) / per_token - sizer.served / 3)[0]))
        if "tokens" in given:
            return most
        least = self.tokens * np.exp(-STAND_IN)

        def margin(log_multiple: Floats) -> Floats:
            return self.loss - sizer.loss(np.array([N]), least * np.exp(log_multiple))

        [found] = find_root(margin, margin(np.zeros(1)), STAND_IN)
        tokens = float(least * np.exp(found))
        return tokens if found < 2 * STAND_IN and tokens <= most else np.inf

    @cached_property
    def _most_params(self) -> Any:
        return with_memory_as_size(self.question, self.basis).inputs.get("max_params", np.inf)

    @cached_property
    def warnings(self) -> Notices:
        return Notices(answer_notices(self))

    def context(self) -> dict[str, Any]:
        """The law and the warnings, as JSON."""
        basis, count = self.basis, self.basis.flops
        constants = basis.law.values
        if basis.law.has_best_size:  # enough for a program to size by, with or without repeats
            constants = basis.law.as_surface().values | PUBLISHED_DECAY | constants
        law = {
            "name": basis.name,
            "source": basis.source,
            **{name: float(x) for name, x in constants.items()},
            "flops": {"dense": count.dense, "extra": count.extra, "power": count.exponent},
            "count": basis.count,
            "approach": basis.approach,
            "calibrated": basis.calibrated,
            "loss_unit": basis.loss_unit,
            "range": basis.ranges,
        }
        return {"law": law, "warnings": plain(self.warnings)}

    def to_dict(self) -> dict[str, Any]:
        """A single answer as strict JSON: an unbounded end of an interval is None."""
        result: dict[str, Any] = {name: float(x) for name, x in self.numbers.items()}
        result["size_range"] = [float(x) for x in self.size_range] or None
        if self.intervals:
            result["intervals"] = plain(self.intervals)
        result |= {
            "minimises": self.question.unit,
            "reach": {name: float(x) for name, x in self.reach.items()},
            "architecture": self.build and self.build.to_dict(),
            "memory": self.build and plain(memory_of(self.build.architecture)),
        }
        for kind in self.basis.kinds:
            result |= kind.answer_json(self)
        return result | self.context()

    def to_frame(self, *, intervals: bool = True) -> Any:
        """A pandas table with a row for each query: what was asked, then the answer."""
        import pandas as pd

        columns: dict[str, Any] = {
            "target_loss" if name == "loss" else name: x for name, x in self.question.inputs.items()
        }
        columns |= self.numbers
        columns |= zip(("smallest_params", "largest_params"), self.size_range, strict=False)
        if intervals:
            columns |= interval_columns(self.intervals)
        for kind in self.basis.kinds:
            columns |= kind.answer_columns(self, intervals)
        columns |= {f"reach_{name}": x for name, x in self.reach.items()}
        flat = {name: np.broadcast_to(x, np.shape(self.params)).ravel() for name, x in columns.items()}
        return pd.DataFrame(flat).assign(law=self.basis.name)

    def _repr_html_(self) -> str | None:
        return None if self.is_grid else as_html([answer_table(self)], self.warnings)


def interval_columns(intervals: Mapping[str, tuple[Floats, Floats]]) -> dict[str, Floats]:
    columns: dict[str, Floats] = {}
    for name, (low, high) in intervals.items():
        columns |= {f"{name}_low": low, f"{name}_high": high}
    return columns
