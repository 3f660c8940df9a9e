"""The runs that could be made next: a user's own list, or models around the best size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..arrays import floats, measures
from ..findings import rounded
from ..laws.tuning import Hyperparameters, by_recipe, by_trials
from ..models import FEW_EPOCHS
from ..models.family import Build, StudyFamily, command_line
from ..models.flops import FlopCount
from ..runs import Runs
from ..sizing.question import Question
from ..solver.forms import Law
from .advice import family_to_build
from .result import Analysis

_SHARES = np.array([24, 20, 18, 16, 12, 8, 6, 4, 3, 2, 1, 1 / 3, 1 / 10]) / 24  # of what is to be spent
_SIZES = 2.0 ** (np.arange(-4, 5) / 2)  # multiples of the best
_BEYOND = 4.0  # the best size is looked for this far outside the tokens per parameter that were tried
_FEWEST_STEPS = 50  # a shorter run is mostly warm-up
_SAME_SHAPE = 1.1
_OF_ONE_RUN = ("d_model", "n_layer", "n_head", "max_steps", "seed")
FOLDER = "next-runs"


@dataclass(frozen=True, kw_only=True)
class NextRun:
    params: float
    tokens: float
    flops: float
    build: Build | None = None
    hyperparameters: Hyperparameters | None = None
    row: int | None = None  # in the user's list of candidates
    columns: dict[str, Any] = field(default_factory=dict)  # the rest of that row

    @property
    def command(self) -> str | None:
        """For a study's model, a study of this one cell: only a study leaves a row to join the others."""
        build = self.build
        if not (build and isinstance(build.family, StudyFamily)):
            return None
        size, training = build.architecture.size, build.family.train_options(build)
        options = {name: value for name, value in training.items() if name not in _OF_ONE_RUN}
        options |= {
            "sizes": size,
            "budgets": f"{self.flops:.9g}".replace("e+", "e"),
            "seeds": f"{training.get('seed', 0)},",
            "adapt": "false",
            "out": f"{FOLDER}/{size.d_model}-{size.n_layer}-{size.n_head}-{build.steps}",
        }
        return f"{command_line('run', options)} --no-confirm"

    def to_dict(self) -> dict[str, Any]:
        settings = self.hyperparameters
        return {
            "params": self.params,
            "tokens": self.tokens,
            "flops": self.flops,
            "steps": self.build and self.build.steps,
            "lr": settings and settings.lr,
            "command": self.command,
            "model": self.build and self.build.to_dict(),
            "hyperparameters": settings and settings.values | {"intervals": settings.intervals},
            "row": self.row,
            "columns": self.columns,
        }


def listed_runs(listed: pd.DataFrame, cost: FlopCount) -> list[NextRun]:
    """`listed` is from `read_candidates`. A missing count is derived as the table's runs are counted."""
    runs = []
    for row, cells in zip(listed.index.tolist(), listed.to_dict("records"), strict=True):
        N, D, C = (float(cells.pop(name)) for name in ("params", "tokens", "flops"))
        if math.isnan(N):
            N = float(cost.size(np.array(C / D)))
        elif math.isnan(D):
            D = C / float(cost(N))
        elif math.isnan(C):
            C = D * float(cost(N))
        runs.append(NextRun(params=N, tokens=D, flops=C, row=row, columns={str(x): cells[x] for x in cells}))
    return runs


def possible_runs(runs: Runs, law: Law, most: float) -> list[NextRun]:
    """Runs that cost up to `most`: of a study's own models, or else of any size."""
    N, D, _, _ = measures(runs.rows)
    budgets, cost = most * _SHARES, runs.cost
    best = law.best_size(budgets, cost)
    ratios = np.clip(budgets / (cost(best) * best), (D / N).min() / _BEYOND, (D / N).max() * _BEYOND)
    middles = np.sqrt(budgets * best / (cost(best) * ratios))
    found: dict[tuple[float, float], NextRun] = {}
    for budget, middle in zip(budgets.tolist(), middles, strict=True):
        if isinstance(runs.family, StudyFamily):
            around = _of_family(runs.family, budget, middle, D.min())
        else:
            around = _of_any_size(cost, budget, middle)
        found |= {(run.params, run.tokens): run for run in around}
    return list(found.values())


def _of_family(family: StudyFamily, budget: float, middle: float, shortest_run: float) -> Iterator[NextRun]:
    most_tokens = FEW_EPOCHS * (family.corpus_tokens or np.inf)
    for model in family.models:
        size, per_token = family.params(model), family.flops_per_token(model)
        if not _SIZES[0] <= size / middle <= _SIZES[-1]:
            continue
        batch_size = family.batch(model, min(budget / per_token, most_tokens))
        step = batch_size * family.block_size
        steps = math.floor(min(budget / (per_token * step), most_tokens / step))
        if steps >= min(_FEWEST_STEPS, shortest_run / step):
            tokens = steps * step
            build = Build(model, tokens, batch_size, family)
            yield NextRun(params=size, tokens=tokens, flops=tokens * per_token, build=build)


def _of_any_size(cost: FlopCount, budget: float, middle: float) -> Iterator[NextRun]:
    for params in (rounded(x, 2) for x in middle * _SIZES if x >= 1):
        per_token = float(cost(params))
        tokens = math.floor(budget / per_token)
        if tokens >= 1:
            yield NextRun(params=params, tokens=tokens, flops=tokens * per_token)


def with_settings(run: NextRun, analysis: Analysis) -> NextRun:
    """With the rate and batch that the runs support, and a shape unless the user listed it."""
    if run.build:
        return replace(run, hyperparameters=by_recipe(run.build))

    def tuned(run: NextRun) -> NextRun:
        return replace(
            run, hyperparameters=by_trials(analysis.hyperparameters, floats(run.params), floats(run.tokens))
        )

    run, family, cost = tuned(run), family_to_build(analysis), analysis.runs.cost
    if run.row or not family:
        return run
    settings = run.hyperparameters
    batch_for = partial(settings.sequences, Question.of(compute=run.flops)) if settings else None
    build = family.nearest(run.params, cost, lambda _, per_token: run.flops // per_token, batch_for=batch_for)
    if not build:
        return run
    size = family.params(build.architecture)
    shaped = NextRun(params=size, tokens=build.tokens, flops=build.tokens * float(cost(size)), build=build)
    return (
        tuned(shaped)
        if shaped.flops <= run.flops and 1 / _SAME_SHAPE < size / run.params < _SAME_SHAPE
        else run
    )
