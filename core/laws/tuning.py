"""Tuning: the best learning rate, batch size and weight decay for a model, where runs show them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..arrays import Floats
from ..findings import Notice, Show, Table, ends_text, format_count, format_flops, model_text, rounded, span
from ..models.family import NODE, Build, StudyFamily
from ..sizing.answer import Sizing, interval_columns
from ..sizing.question import Question
from ..stored import plain
from .kind import Kind
from .tuning_fit import PRIORS, HyperparameterFit, HyperparameterLaw, Optimum, find_optima, fit_hyperparameter

if TYPE_CHECKING:
    from ..analysis.result import Analysis
    from ..forecast.law import Forecast
    from ..runs import Runs
    from ..tables.table import TuningTrials


SETTING_NAMES = {"lr": "learning rate", "batch_size": "batch size", "weight_decay": "weight decay"}
# Li et al. 2025, for non-embedding parameters. The batch is in tokens.
STEP_LAW = {"lr": HyperparameterLaw(1.79, -0.713, 0.307), "batch_size": HyperparameterLaw(0.58, 0, 0.571)}
STEP_LAW_SMALLEST = 6e7  # parameters; it is not offered for smaller models
_FEWEST_VALUES = 3  # that show a bottom
_LEAST_SPAN = 1.5  # in size or in tokens, between the points that a law goes through
_BATCH_ERROR = 0.15  # that rounding a batch to the GPUs may add


@dataclass(frozen=True, kw_only=True, eq=False)
class HyperparameterFits:
    laws: dict[str, HyperparameterFit]  # under "lr", "batch_size" and "weight_decay"
    # Why another of the table's settings has none: too few of its values were tried, or too few models.
    lacking: dict[str, Literal["values", "points"]]
    held: dict[str, float]  # those with one value in every trial
    trials: int
    batch_unit: str  # "sequences" or "tokens"
    context: int | None  # tokens in a sequence, where the table shows it


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """Each is None where the runs do not support it, and else has the shape of the question."""

    lr: Any = None
    batch_size: Any = None
    weight_decay: Any = None
    intervals: dict[str, tuple[Floats, Floats]] = field(default_factory=dict)  # of the best value
    near_best: dict[str, tuple[Floats, Floats]] = field(default_factory=dict)  # costs under 0.25% of loss
    batch_unit: str  # "sequences" or "tokens"
    context: int | None  # tokens in a sequence of the runs, where they show it
    source: str  # "trials", or a study's "recipe"

    @property
    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTING_NAMES if getattr(self, name) is not None}

    def sequences(self, question: Question, context: int) -> int | None:
        """The best batch in sequences of this length, shared evenly by the GPUs if that is near it."""
        unit = 1 if self.batch_unit == "tokens" else self.context or question.context
        if self.batch_size is None or not unit:
            return None
        best = float(self.batch_size) * unit / context
        for grain in int(np.asarray(question.inputs.get("gpus", NODE))), NODE:
            even = grain * round(best / grain)
            if abs(even / best - 1) < _BATCH_ERROR:
                return even
        return max(1, round(best))

    def rows(self) -> Iterator[tuple[str, str, str]]:
        """Each setting's label, its value, and how sure that is."""
        for name, value in self.values.items():
            show, ends = setting_format(name), self.intervals.get(name)
            doubt = f"roughly {span(ends, show)}" if ends else "by the study's recipe"
            yield setting_label(name, self.batch_unit), show(float(value)), doubt


class TuningKind(Kind[HyperparameterFits]):
    key = "hyperparameters"
    stored_as = HyperparameterFits

    def fit(self, runs: "Runs", forecast: "Forecast | None") -> HyperparameterFits | None:
        trials = runs.table.trials
        if not (trials and runs.has_sizes_and_tokens):
            return None
        if runs.contradicted:  # such a run was the best of its trials, so they show no optimum
            bad = runs.plain_rows[runs.plain_rows["row"].isin(runs.contradicted)]
            points = trials.frame.merge(bad[["params", "tokens"]])["point"]
            trials = replace(trials, frame=trials.frame[~trials.frame["point"].isin(points)])
        return fit_hyperparameters(trials)

    def check(self, fit: HyperparameterFits) -> None:
        for name, law in fit.laws.items():
            if name not in PRIORS or not law.optima or np.shape(law.covariance) != (3, 3):
                raise ValueError(f"its law of {name!r} is incomplete")

    def table(self, fit: HyperparameterFits) -> Table | None:
        if not fit.laws:
            return None
        rows = []
        for name, law in fit.laws.items():
            formula = (
                f"{format_flops(law.coefficient)}·N^{law.params_exponent:.3f}·D^{law.tokens_exponent:.3f}"
            )
            rows.append(
                (setting_label(name, fit.batch_unit), formula, ends_text(law.near_best, "{:.2g}×".format))
            )
        points = max(len(law.optima) for law in fit.laws.values())
        title = f"Best settings, from {fit.trials:,} tuning trials of {points} models"
        return Table(title, ("", "Law", "Costs under 0.25%"), rows)

    def notices(self, fit: HyperparameterFits | None, analysis: "Analysis") -> Iterator[Notice]:
        return self.answer_notices(fit)

    def advise(self, fit: HyperparameterFits | None, sizing: Sizing) -> Hyperparameters | None:
        if isinstance(sizing.basis.family, StudyFamily):
            return by_recipe(sizing.build) if sizing.build else None
        return by_trials(fit, sizing.params, sizing.tokens)

    def answer_json(self, sizing: Sizing) -> dict[str, Any]:
        return {"hyperparameters": plain(sizing.hyperparameters), "step_law": _step_law(sizing)}

    def answer_columns(self, sizing: Sizing, intervals: bool) -> dict[str, Any]:
        settings = sizing.hyperparameters
        if not settings:
            return {}
        return settings.values | interval_columns(settings.intervals) if intervals else settings.values

    def answer_rows(self, sizing: Sizing) -> Iterable[tuple[str, str, str]]:
        return sizing.hyperparameters.rows() if sizing.hyperparameters else ()

    def answer_notes(self, fit: HyperparameterFits | None, sizing: Sizing) -> Iterator[str]:
        settings = sizing.hyperparameters
        if not settings:
            text = "Learning rate and batch size: unknown. Fit a table of tuning trials to find them."
            published = _step_law(sizing)
            if published:
                text += (
                    f" Step Law (Li et al. 2025) gives {published['lr']:.2g} and "
                    f"{format_count(published['batch_size'])} tokens for its own recipe."
                )
            yield text
        elif fit and settings.source == "trials":
            near = [
                f"a {SETTING_NAMES[x]} of {ends_text(ends, setting_format(x))}"
                for x, ends in settings.near_best.items()
            ]
            if near:
                yield f"Under 0.25% of loss is lost by {', or '.join(near)}."
            for name in ("lr", "batch_size"):
                if name not in fit.laws:
                    held = f"was {fit.held[name]:g} throughout" if name in fit.held else "was not tuned"
                    yield f"The trials' {SETTING_NAMES[name]} {held}, and this advice assumes the same."

    def brief_notes(self, fit: HyperparameterFits | None, sizing: Sizing) -> Iterator[str]:
        settings = sizing.hyperparameters
        if not (settings and settings.source == "trials"):
            return
        phrases = []
        for name, (_, value, doubt) in zip(settings.values, settings.rows(), strict=True):
            amount = f"{value} {settings.batch_unit}" if name == "batch_size" else value
            phrases.append(f"a {SETTING_NAMES[name]} of {amount} ({doubt})")
        yield f"Use {' and '.join(phrases)}."

    def answer_notices(self, fit: HyperparameterFits | None) -> Iterator[Notice]:
        if not fit:
            return
        for name, why in fit.lacking.items():
            if why == "points":
                advice = "it was tuned for one model only. Tune it again at 4× the size, and at 4× the tokens"
            elif fit.laws:
                continue  # an answer says that it was not tuned
            else:
                advice = "no model tried three values of it. Try values 2× apart, for two sizes or more"
            yield Notice("no-tuning-law", f"There is no law for the {SETTING_NAMES[name]}: {advice}.")
        for name, law in fit.laws.items():
            yield from _edges(name, law)
        assumed = [name for name, law in fit.laws.items() if law.assumed]
        if assumed:
            yield _assumed(assumed[0], fit.laws[assumed[0]])


TUNING = TuningKind()


def fit_hyperparameters(trials: "TuningTrials") -> HyperparameterFits:
    """A law for each setting that the trials varied."""
    frame, names = trials.frame[trials.frame["loss"] > 0], list(trials.columns)
    positive = frame[names].where(frame[names] > 0)  # a decay of 0 has no logarithm
    tuned = [x for x in names if positive[x].groupby(frame["point"]).nunique().max() >= _FEWEST_VALUES]
    # The best over any other setting, of the points that have a finished trial and another beside it.
    usable = frame[positive[tuned].notna().all(axis=1)]
    grid = usable.groupby(["point", *tuned], as_index=False)[["params", "tokens", "loss"]].min()
    losses = grid.groupby("point")["loss"]
    grid = grid[np.isfinite(losses.transform("min")) & (losses.transform("size") > 1)]
    laws = _laws_through(grid, tuned, trials.columns) if len(grid) else {}
    return HyperparameterFits(
        laws=laws,
        lacking={x: "points" if x in tuned else "values" for x in names if x not in laws},
        held={x: float(frame[x].max()) for x in names if frame[x].nunique() == 1},
        trials=len(frame),
        batch_unit=trials.batch_unit,
        context=trials.context,
    )


def _laws_through(grid: Any, tuned: list[str], columns: dict[str, str]) -> dict[str, HyperparameterFit]:
    _, first, point = np.unique(grid["point"], return_index=True, return_inverse=True)
    found = find_optima(point, np.log(grid[tuned].to_numpy(float)), grid["loss"].to_numpy(float))
    models = grid[["params", "tokens"]].to_numpy(float)[first]
    laws = {}
    for name, best, edge, near in zip(tuned, found.best.T, found.edge.T, found.near_best, strict=True):
        known = np.isfinite(best)
        if not known.any() or np.ptp(np.log(models[known]), axis=0).max() < np.log(_LEAST_SPAN):
            continue
        rows = zip(*(x[known].tolist() for x in (*models.T, np.exp(best), edge)), strict=True)
        optima = tuple(Optimum(params=N, tokens=D, value=x, edge=side) for N, D, x, side in rows)
        low, high = np.exp(near).tolist()
        values = grid[["point", name]].drop_duplicates().sort_values(name)
        spacing = math.log((values[name] / values.groupby("point")[name].shift()).median())
        laws[name] = fit_hyperparameter(
            name, columns[name], optima, (low, high) if low < high else None, spacing
        )
    return laws


def by_trials(fits: HyperparameterFits | None, N: Floats, D: Floats) -> Hyperparameters | None:
    if not (fits and fits.laws):
        return None
    values: dict[str, Any] = {name: law(N, D) for name, law in fits.laws.items()}
    return Hyperparameters(
        **values,
        intervals={name: law.interval(N, D) for name, law in fits.laws.items()},
        near_best={
            name: (values[name] * law.near_best[0], values[name] * law.near_best[1])
            for name, law in fits.laws.items()
            if law.near_best
        },
        batch_unit=fits.batch_unit,
        context=fits.context,
        source="trials",
    )


def by_recipe(build: Build) -> Hyperparameters:
    assert isinstance(build.family, StudyFamily)
    return Hyperparameters(
        lr=build.family.rate(build),
        batch_size=build.batch_size,
        batch_unit="sequences",
        context=build.architecture.block_size,
        source="recipe",
    )


def _step_law(sizing: Sizing) -> dict[str, float] | None:
    """The published rate and batch, for an answer whose own runs give neither."""
    if sizing.hyperparameters or sizing.params < STEP_LAW_SMALLEST:
        return None
    return {name: float(law(sizing.params, sizing.tokens)) for name, law in STEP_LAW.items()}


def setting_label(name: str, batch_unit: str) -> str:
    label = SETTING_NAMES[name].capitalize()
    return f"{label}, {batch_unit}" if name == "batch_size" else label


def setting_format(name: str) -> Show:
    return _format_batch if name == "batch_size" else "{:.2g}".format


def _format_batch(value: float) -> str:
    return f"{rounded(value, 3):,.0f}" if 1 <= value < 1e4 else format_count(value)


def _edges(name: str, law: HyperparameterFit) -> Iterator[Notice]:
    for side, end, direction in (1, "highest", "up"), (-1, "lowest", "down"):
        edges = [x for x in law.optima if x.edge == side]
        if edges:
            model = max(edges, key=lambda x: x.params * x.tokens)
            value = setting_format(name)(model.value * 2.0**side)
            yield Notice(
                "tuning-edge",
                f"For {len(edges)} of {len(law.optima)} models the best {SETTING_NAMES[name]} was the "
                f"{end} tried, so the optimum may lie beyond it. Try {direction} to {value} for "
                f"{model_text(model.params, model.tokens)}.",
            )


def _assumed(name: str, law: HyperparameterFit) -> Notice:
    largest = max(law.optima, key=lambda x: x.params * x.tokens)
    one_size = np.ptp(np.log([x.params for x in law.optima])) < np.log(_LEAST_SPAN)
    N, D = (largest.params / 4, largest.tokens) if one_size else (largest.params, largest.tokens / 4)
    return Notice(
        "tuning-assumed",
        f"The trials do not tell the effect of size on the {SETTING_NAMES[name]} from that of tokens, "
        f"so for models unlike theirs it is a guess. Also tune {model_text(N, D)}.",
    )
