"""Benchmark scores: from a model to a loss, and from that loss to a score (Bhagia et al. 2024)."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, Interval, floats
from ..errors import InputError
from ..findings import format_share, listing, span
from ..solver.estimates import SolvedFit, band, fit_at
from ..solver.forms import Bounds, LadderLaw, LawForm
from ..stored import plain
from .kind import Kind
from .score_columns import LEAST_RISE, LEAST_SIGMAS, ScoreColumn, has_risen, score_columns

if TYPE_CHECKING:
    from ..forecast.law import Forecast, Variable
    from ..runs import Runs
    from ..sizing.answer import Sizing


MOST_TASKS = 40
_TASK_LOSS = r"[\W_]+(?:bpb|bits[\W_]per[\W_]byte|loss|nll|ce|ce[\W_]loss)[\W_]*"
_RESAMPLES = 200
FORM_ERROR = 0.2  # the standard deviation of a score, as a share of its rise beyond the best seen


@dataclass(frozen=True)
class ScoreLaw(LawForm):
    """It rises from `chance` towards `ceiling` as the loss falls, and is half-way at a loss of `midpoint`."""

    chance: float
    ceiling: float
    steepness: float
    midpoint: float

    inputs = ("loss",)
    formula = "score = {chance} + ({ceiling} − {chance})/(1 + (L/{midpoint})^{steepness})"
    bounds: ClassVar = {
        "chance": Bounds(0, 1),
        "ceiling": Bounds(0.7, 1),
        "steepness": Bounds(1, 45),
        "midpoint": Bounds(1e-3, 1e3, log=True),
    }

    def loss(self, L: ArrayLike) -> Floats:
        return self.chance + (self.ceiling - self.chance) / (
            1 + (floats(L) / self.midpoint) ** self.steepness
        )


@dataclass(frozen=True)
class Score:
    value: Floats
    interval: Interval | None


@dataclass(frozen=True, kw_only=True, eq=False)
class ScoreFit(SolvedFit):
    law: ScoreLaw
    scatter: float

    def scores_at(self, losses: Floats) -> Floats:
        """Each plausible loss under one of the resampled laws."""
        laws = {name: np.resize(values, losses.size) for name, values in self.samples.items()}
        return self.law.with_values(laws).loss(losses)


@dataclass(frozen=True, kw_only=True, eq=False)
class TaskFit:
    """Scores are shares, from 0 to 1. A task that is still at chance has no fits."""

    name: str
    best: float  # of the runs' scores
    failed: tuple[int, ...]  # the rows whose evaluation was left out
    by_loss: ScoreFit | None
    by_task_loss: ScoreFit | None = None  # where the table has the task's own loss
    task_loss: "Forecast | None" = field(default=None, repr=False)

    def predict(self, loss: Floats, inputs: list[Floats] | None, draws: Floats | None) -> Score:
        """The mean of both ways, for models with this `loss`. `inputs` are the forecast's, if that gave it.

        `draws` are plausible losses of one model.
        """
        assert self.by_loss
        ways = [(self.by_loss, loss, draws)]
        if self.by_task_loss and self.task_loss and inputs:
            own_draws = None if draws is None else self.task_loss.real_losses(*inputs)
            ways.append((self.by_task_loss, self.task_loss.loss(*inputs), own_draws))
        score = np.mean([fit.law.loss(x) for fit, x, _ in ways], axis=0)
        drawn = [fit.scores_at(x) for fit, _, x in ways if x is not None and fit.samples]
        if not drawn:
            return Score(score, None)
        scores = np.concatenate(drawn)
        spread = np.hypot(self.by_loss.scatter, FORM_ERROR * max(score - self.best, 0))
        low, high = band((scores + spread * np.random.default_rng(0).standard_normal(scores.size)).clip(0, 1))
        return Score(score, (float(low), float(high)))


@dataclass(frozen=True, eq=False)
class Benchmarks:
    """A table's scores, which are fitted only when an answer asks for them."""

    runs: "Runs" = field(repr=False)
    variable: "Variable | None"  # the forecast's

    @cached_property
    def tasks(self) -> tuple[TaskFit, ...]:
        return tuple(self._task(column) for column in islice(score_columns(self.runs.rows), MOST_TASKS))

    def _task(self, column: ScoreColumn) -> TaskFit:
        from ..forecast.fitting import fit_forecast  # late, so that a saved fit with no scores needs no Numba
        from ..forecast.law import inputs_of

        draws, seed = min(self.runs.options.resamples, _RESAMPLES), self.runs.options.seed
        scored, stem = np.isfinite(column.shares), column.task
        rows, scores = self.runs.rows[scored], column.shares[scored]
        task = TaskFit(
            name=column.name,
            best=float(scores.max()),
            failed=tuple(self.runs.rows["row"][column.failed].tolist()),
            by_loss=fit_score(rows["loss"].to_numpy(), scores, draws, seed)
            if has_risen(rows, scores)
            else None,
        )
        own = [rows[x] for x in rows if stem and re.fullmatch(re.escape(stem) + _TASK_LOSS, str(x), re.I)]
        if not (task.by_loss and own and own[0].dtype.kind == "f" and (own[0] > 0).all()):
            return task
        losses = own[0].to_numpy()
        try:
            forecast = fit_forecast(
                inputs_of(rows, self.variable), losses, self.variable, E=None, draws=draws, seed=seed
            )
        except InputError:  # a task's own loss need not fall yet
            return task
        return replace(task, by_task_loss=fit_score(losses, scores, draws, seed), task_loss=forecast)


class ScoresKind(Kind[Benchmarks]):
    key = "scores"

    def fit(self, runs: "Runs", forecast: "Forecast | None") -> Benchmarks | None:
        return Benchmarks(runs, forecast.variable) if forecast and runs.options.E is None else None

    def advise(self, fit: Benchmarks | None, sizing: "Sizing") -> dict[str, Score]:
        tasks = [task for task in fit.tasks if task.by_loss] if fit else []
        basis, N, D = sizing.basis, sizing.params, sizing.tokens
        inputs = draws = None
        if tasks and basis.forecast and sizing.epochs is None:
            inputs = [basis.law.x(N, D)] if isinstance(basis.law, LadderLaw) else [N, D]
            if basis.samples and not sizing.is_grid:
                draws = basis.real_losses(N, D)
        return {task.name: task.predict(sizing.loss, inputs, draws) for task in tasks}

    def answer_json(self, sizing: "Sizing") -> dict[str, Any]:
        return {"scores": plain(sizing.scores)} if sizing.scores else {}

    def answer_columns(self, sizing: "Sizing", intervals: bool) -> dict[str, Any]:
        return {name: score.value for name, score in sizing.scores.items()}

    def answer_notes(self, fit: Benchmarks | None, sizing: "Sizing") -> Iterator[str]:
        scores = []
        for name, score in sizing.scores.items():
            text = f"{name} {format_share(float(score.value))}"
            scores.append(f"{text} ({span(score.interval, '{:.0%}'.format)})" if score.interval else text)
        if scores:
            yield f"Scores, with rough ranges: {', '.join(scores)}."
        at_chance = [task.name for task in fit.tasks if not task.by_loss] if fit else []
        if at_chance:
            yield f"No forecast for {listing(at_chance, 6)}: finished runs do not yet rise above chance."
        failed = [f"{task.name} in row {row}" for task in (fit.tasks if fit else ()) for row in task.failed]
        if failed:
            yield f"Left out as failed evaluations, which other runs contradict: {listing(failed, 6)}."

    brief_notes = answer_notes


SCORES = ScoresKind()


@np.errstate(all="ignore")
def fit_score(loss: Floats, scores: Floats, resamples: int, seed: int) -> ScoreFit | None:
    """None unless the score clearly rises as the loss falls: by two points, and beyond its own noise."""
    from ..solver.general import FormSolver  # late, so that a saved fit loads without Numba

    correlation = np.corrcoef(np.log(loss), scores)[0, 1]
    rise = -correlation * scores.std() / np.log(loss).std() * np.ptp(np.log(loss))
    is_significant = -correlation * math.sqrt(loss.size - 2) > LEAST_SIGMAS * np.sqrt(1 - correlation**2)
    if not (rise > LEAST_RISE and is_significant):
        return None
    typical = math.exp(np.log(loss).mean())
    bounds = ScoreLaw.bounds | {
        "chance": Bounds(0, min(scores.min() + 0.02, 0.99)),
        "ceiling": Bounds(max(0.7, scores.max()), 1),
        "midpoint": Bounds(min(typical / 4.5, loss.min()), max(typical * 1.65, loss.max()), log=True),
    }
    law = ScoreLaw(0, 1, 1, typical)
    solver = FormSolver(law, bounds, [loss], scores.clip(1e-3), delta=math.inf, logs=False)
    best = solver.search(seed, effort=0.15)[:1]
    scatter = math.sqrt(2 * best[0, -1] / max(loss.size - 4, 1))
    return fit_at(ScoreFit, solver, best, None, resamples, seed, scatter=scatter)
