"""The runs that could be made next: a user's own list, or models around the best size."""

import math
import shlex
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from ..analysis.forecast import Forecast
from ..analysis.result import Fits
from ..analysis.rows import FEW_EPOCHS
from ..arrays import floats, measures
from ..models.family import Build
from ..sizing.builds import ShapedBuild, nearest_shape
from ..sizing.hyperparameters import Hyperparameters, by_recipe, by_trials
from ..sizing.question import Question
from .working_law import WorkingLaw

_SHARES = np.array([24, 20, 18, 16, 12, 8, 6, 4, 3, 2, 1, 1 / 3, 1 / 10]) / 24  # of what is to be spent
_SIZES = 2.0 ** (np.arange(-4, 5) / 2)  # multiples of the best
_BEYOND = 4.0  # the best size is looked for this far outside the tokens per parameter that were tried
_FEWEST_STEPS = 50  # a shorter run is mostly warm-up
_SAME_SHAPE = 1.1
_OF_ONE_RUN = ("--d-model", "--n-layer", "--n-head", "--max-steps", "--seed")
FOLDER = "next-runs"


@dataclass(frozen=True, kw_only=True)
class NextRun:
    params: float
    tokens: float
    flops: float
    build: Build | ShapedBuild | None = None
    hyperparameters: Hyperparameters | None = None
    row: int | None = None  # in the user's list of candidates
    columns: dict[str, Any] = field(default_factory=dict)  # the rest of that row

    @property
    def command(self) -> str | None:
        """For a study's model, a study of this one cell: only a study leaves a row to join the others."""
        if not (isinstance(build := self.build, Build) and build.command):
            return None
        words, size = shlex.split(build.command)[2:], build.architecture.size
        flags = dict(zip(words[::2], words[1::2], strict=True))
        flags |= {"--sizes": str(size), "--budgets": f"{self.flops:.9g}".replace("e+", "e")}
        flags |= {"--seeds": f"{flags.get('--seed', 0)},", "--adapt": "false"}
        flags["--out"] = f"{FOLDER}/{size.d_model}-{size.n_layer}-{size.n_head}-{build.steps}"
        kept = (word for pair in flags.items() if pair[0] not in _OF_ONE_RUN for word in pair)
        return shlex.join(["isoflop", "run", *kept, "--no-confirm"])


def listed_runs(fits: Fits, listed: pd.DataFrame) -> list[NextRun]:
    """`listed` is from `read_candidates`."""
    runs = []
    for row, cells in enumerate(listed.to_dict("records"), 1):
        N, D, C = (float(cells.pop(name)) for name in ("params", "tokens", "flops"))
        # The count that is missing is derived as the table's runs are counted.
        N = float(fits.cost.size(np.array(C / D))) if math.isnan(N) else N
        D = C / float(fits.cost(N)) if math.isnan(D) else D
        C = D * float(fits.cost(N)) if math.isnan(C) else C
        runs.append(NextRun(params=N, tokens=D, flops=C, row=row, columns={str(x): cells[x] for x in cells}))
    return runs


def possible_runs(fits: Fits, law: WorkingLaw, most: float) -> list[NextRun]:
    """Runs that cost up to `most`: of a study's own models, or else of any size."""
    N, D, _, _ = measures(fits.fitted_rows)
    budgets, family = most * _SHARES, fits.family
    best = law.law.best_size(budgets, fits.cost)
    ratios = np.clip(budgets / (fits.cost(best) * best), (D / N).min() / _BEYOND, (D / N).max() * _BEYOND)
    middles = np.sqrt(budgets * best / (fits.cost(best) * ratios))
    runs: dict[tuple[float, int], NextRun] = {}
    for budget, middle in zip(budgets.tolist(), middles, strict=True):
        if family and family.data:
            enough = FEW_EPOCHS * (family.corpus_tokens or np.inf)
            for model in family.models():
                batch_size = family.batch(model, min(budget / family.flops_per_token(model), enough))
                step = batch_size * family.block_size
                size, cost = family.params(model), family.flops_per_token(model) * step
                steps = math.floor(min(budget / cost, enough / step))
                if _SIZES[0] <= size / middle <= _SIZES[-1] and steps >= min(_FEWEST_STEPS, D.min() / step):
                    build = Build(model, batch_size, steps, family)
                    runs[size, steps] = NextRun(
                        params=size, tokens=build.tokens, flops=steps * cost, build=build
                    )
            continue
        for params in (float(f"{x:.2g}") for x in middle * _SIZES if x >= 1):
            if (tokens := math.floor(budget / (each := float(fits.cost(params))))) >= 1:
                runs[params, tokens] = NextRun(params=params, tokens=tokens, flops=tokens * each)
    return list(runs.values())


def with_settings(fits: Fits, law: WorkingLaw, run: NextRun) -> NextRun:
    """With the rate and batch that the runs support, and a shape unless the user listed it."""
    if isinstance(run.build, Build):
        return replace(run, hyperparameters=by_recipe(run.build))
    tuning, family = fits.hyperparameters, fits.family

    def tuned(run: NextRun) -> NextRun:
        model = floats(run.params), floats(run.tokens)
        return replace(run, hyperparameters=by_trials(tuning, *model) if tuning and tuning.laws else None)

    if run.row or not family:
        return tuned(run)
    forecast = Forecast(name=fits.name, law=law.law, flops=fits.cost, family=family, fits=fits)
    question, settings = Question.of(compute=run.flops), tuned(run).hyperparameters
    build = nearest_shape(question, forecast, run.params, lambda _, cost: run.flops // cost, settings)
    if not build:
        return tuned(run)
    size = build.architecture.params - build.architecture.embedding_params * (not family.embeddings)
    shaped = NextRun(
        params=size, tokens=build.tokens, flops=build.tokens * float(fits.cost(size)), build=build
    )
    return tuned(
        shaped if shaped.flops <= run.flops and 1 / _SAME_SHAPE < size / run.params < _SAME_SHAPE else run
    )
