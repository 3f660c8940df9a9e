"""`size_model` and `advise`."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ..analysis.forecast import Approach, Forecast, forecast_of
from ..analysis.result import Fits
from ..arrays import positive
from ..describe import sizing as describe
from ..describe.advice import doubts
from ..describe.hyperparameters import step_law
from ..errors import InputError, option
from ..findings import Notices, as_html
from ..laws.chinchilla import PRESETS, Law
from ..laws.form import LawForm
from ..laws.repeated import RepeatedLaw
from ..quantities import parse_number
from ..sizing.advice import Recommendation, recommend
from ..sizing.answer import Answer, solve
from ..sizing.experts import by_experts
from ..sizing.memory import memory_of
from ..sizing.pricing import Hardware
from ..sizing.question import Question
from ..stored import plain

LawLike: TypeAlias = str | os.PathLike[str] | LawForm | Fits | Forecast


def size_model(
    *,
    compute: ArrayLike | None = None,
    gpu_hours: ArrayLike | None = None,
    dollars: ArrayLike | None = None,
    days: ArrayLike | None = None,
    gpus: ArrayLike | None = None,
    loss: ArrayLike | None = None,
    match_params: ArrayLike | None = None,
    match_compute: ArrayLike | None = None,
    params: ArrayLike | None = None,
    tokens: ArrayLike | None = None,
    inference_tokens: ArrayLike | None = None,
    input_tokens: ArrayLike | None = None,
    output_tokens: ArrayLike | None = None,
    unique_tokens: ArrayLike | None = None,
    max_params: ArrayLike | None = None,
    max_tokens: ArrayLike | None = None,
    max_memory: ArrayLike | None = None,
    experts: int | None = None,
    max_total_params: float | None = None,
    vocab_size: int | None = None,
    context: int | None = None,
    hardware: Hardware | None = None,
    law: "LawLike | None" = None,
    approach: Approach | None = None,
) -> "Sizing":
    """Size a model, exactly. Every number broadcasts. Ask one of:

    - `compute`, `gpu_hours`, `dollars`, or `days` on `gpus`: the best model for a budget, serving included;
    - `loss`: the cheapest model, over its life, that reaches it;
    - `match_params` or `match_compute`: the same, for the loss of that compute-optimal model;
    - `params` with `tokens`: that model's loss, and the cost it wastes.

    Beside a budget or a loss, `params` or `tokens` fixes that count, and `max_params`, `max_tokens` and
    `max_memory` (GB, to serve) limit it. `vocab_size` and `context` are those of the nearest real model.
    A fit with several numbers of `experts` chooses one, within `max_total_params`.
    Serving is `inference_tokens`, or `input_tokens` and `output_tokens` where `hardware` prices them apart.
    `law` is a preset's name, a `Law`, an `Analysis` or the path of a saved one. A fit answers by its
    forecast, unless `approach` asks for its plain "surface" or its "isoflop" valleys.
    """
    question = Question.of(
        hardware,
        vocab_size,
        context,
        compute=compute,
        gpu_hours=gpu_hours,
        dollars=dollars,
        days=days,
        gpus=gpus,
        loss=loss,
        match_params=match_params,
        match_compute=match_compute,
        params=params,
        tokens=tokens,
        unique_tokens=unique_tokens,
        max_params=max_params,
        max_tokens=max_tokens,
        max_memory=max_memory,
        inference_tokens=inference_tokens,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
    )
    forecast = read_forecast(law, unique_tokens is not None, approach)
    if not (forecast.experts and forecast.fits):
        if experts is not None or max_total_params is not None:
            raise InputError(
                "Choosing experts needs the fit of a table with several numbers of them, and no approach."
            )
        return Sizing(**vars(solve(question, forecast)))
    if experts is not None and positive(option("experts"), experts) % 1:
        raise InputError(f"{option('experts')} must be a whole number.")
    limit = (
        None if max_total_params is None else float(positive(option("max_total_params"), max_total_params))
    )
    best, *others = by_experts(question, forecast.fits, experts and int(experts), limit)
    return replace(Sizing(**vars(best)), other_experts=tuple(others))


def advise(analysis: Fits, flops: float | None = None) -> "Advice | None":
    """What to train with `flops`, by default ten times the largest budget. None where no fit can say.

    The approach that leads is the one that `size_model` answers by.
    """
    found = recommend(analysis, flops)
    return Advice(**vars(found)) if found else None


def read_forecast(law: LawLike | None, repeats: bool = False, approach: Approach | None = None) -> Forecast:
    """From whatever `size_model` takes as its law."""
    if isinstance(law, Forecast):
        return law
    if law is None:
        law = "muennighoff" if repeats else "epoch"
    if isinstance(law, str | os.PathLike):
        law = _read(os.fspath(law))
    elif not isinstance(law, LawForm | Fits):
        raise InputError(
            f"A law is a preset's name, a Law, an Analysis or a path, not a {type(law).__name__}."
        )
    return forecast_of(law, repeats=repeats, approach=approach)


def _read(text: str) -> str | Law | Fits:
    if (name := text.strip().lower()) in PRESETS:
        return name
    if text and (path := Path(text).expanduser()).exists():
        from ..analysis.file import load_fits

        return load_fits(path)
    if len(parts := text.split(",")) == 5:
        return Law(*map(parse_number, parts))
    raise InputError(
        f"There is no law or file named {text!r}. Give a preset ({', '.join(PRESETS)}), "
        f"a fit.json or its folder, or five numbers: E,A,B,alpha,beta."
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Advice(Recommendation):
    @cached_property
    def warnings(self) -> Notices:
        return Notices(doubts(self))


@dataclass(frozen=True, kw_only=True, eq=False)
class Sizing(Answer):
    """An answer. Numbers have the broadcast shape of the question; those that do not apply are None."""

    @cached_property
    def warnings(self) -> Notices:
        return Notices(describe.warnings(self))

    def context(self) -> dict[str, Any]:
        """The law and the warnings, as JSON."""
        forecast, count = self.forecast, self.forecast.flops
        surface = RepeatedLaw(forecast.law.as_surface()).values if forecast.law.has_best_size else {}
        constants = surface | forecast.law.values
        law = {
            "name": forecast.name,
            "source": describe.source(forecast),
            **{name: float(x) for name, x in constants.items()},
            "flops": {"dense": count.dense, "extra": count.extra, "power": count.exponent},
            "count": forecast.count,
            "approach": forecast.approach,
            "calibrated": forecast.calibrated,
            "loss_unit": forecast.loss_unit,
            "range": forecast.ranges,
        }
        return {"law": law, "warnings": [vars(notice) for notice in self.warnings]}

    def to_dict(self) -> dict[str, Any]:
        """A single answer as strict JSON: an unbounded end of an interval is None."""
        result: dict[str, Any] = {name: float(x) for name, x in self.numbers.items()}
        result["size_range"] = [float(x) for x in self.size_range] or None
        if self.intervals:
            result["intervals"] = {
                name: [float(x) if np.isfinite(x) else None for x in ends]
                for name, ends in self.intervals.items()
            }
        return result | {
            "minimises": self.question.unit,
            "reach": {name: float(x) for name, x in self.reach.items()},
            "architecture": self.build and self.build.to_dict(),
            "memory": self.build and vars(memory_of(self.build.architecture)),
            "hyperparameters": plain(self.hyperparameters),
            "step_law": step_law(self),
            **({"experts": self.experts, "total_params": plain(self.total_params)} if self.experts else {}),
            **({"scores": plain(self.scores)} if self.scores else {}),
            **self.context(),
        }

    def to_frame(self, *, intervals: bool = True) -> Any:
        """A pandas table with a row for each query: what was asked, then the answer."""
        import pandas as pd

        columns: dict[str, Any] = {
            "target_loss" if name == "loss" else name: x for name, x in self.question.inputs.items()
        }
        columns |= self.numbers
        columns |= zip(("smallest_params", "largest_params"), self.size_range, strict=False)
        for name, (low, high) in self.intervals.items() if intervals else ():
            columns[f"{name}_low"], columns[f"{name}_high"] = low, high
        if settings := self.hyperparameters:
            columns |= settings.values
            for name, (low, high) in settings.intervals.items() if intervals else ():
                columns[f"{name}_low"], columns[f"{name}_high"] = low, high
        columns |= {name: score.value for name, score in self.scores.items()}
        columns |= {f"reach_{name}": x for name, x in self.reach.items()}
        flat = {name: np.broadcast_to(x, np.shape(self.params)).ravel() for name, x in columns.items()}
        return pd.DataFrame(flat).assign(law=self.forecast.name)

    def _repr_html_(self) -> str | None:
        return None if np.ndim(self.params) else as_html([describe.answer_table(self)], self.warnings)
