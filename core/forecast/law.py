"""The forecast: its law, how far a real run may lie from it, and what it expects of a budget."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, Interval, Samples, floats
from ..findings import Notice, Table, ends_text, format_count, listing, model_text, run_label
from ..models.flops import FlopCount
from ..sizing.answer import Sizing, solve
from ..sizing.question import Basis, Question
from ..solver.estimates import SIGMAS_95, LawFit, band
from ..solver.forms import CoupledLaw, LadderLaw, LawForm, OneVariableLaw
from ..stored import plain, typed
from .backtest import Backtest
from .priors import CONSTANTS

if TYPE_CHECKING:
    from ..runs import Runs

Variable = Literal["params", "tokens", "flops"]


def best_loss(law: LawForm, compute: Any) -> Floats:
    """At the best size for C = 6ND. A law of one variable is simply asked about that."""
    N = law.best_size(compute, FlopCount())
    return law.loss(compute) if N is None else law.loss(N, compute / (6 * N))


def compute_of(inputs: Sequence[Floats]) -> Floats:
    """6ND, or the one variable that stands for it."""
    return inputs[0] if len(inputs) == 1 else 6 * inputs[0] * inputs[1]


def inputs_of(frame: Any, variable: str | None) -> list[Floats]:
    names = [variable] if variable else ["params", "tokens"]
    return [frame[name].to_numpy(dtype=np.float64) for name in names]


@dataclass(frozen=True, kw_only=True, eq=False)
class Forecast(LawFit):
    """A coupled law of N and D, or a law of one `variable`. `samples` are draws of its constants."""

    variable: Variable | None
    centre: float  # of the weighted runs, in 6ND or the variable
    largest: float  # run, likewise
    scatter: float  # of ln loss about the law
    fall_error: float  # the standard deviation of the fall in ln loss from the centre, as a share of it
    # The runs allow ln loss to lie below the law by this, times the square of the e-folds from the centre.
    further_fall: float
    steepening: bool  # whether the best loss falls faster at the larger budgets, as under no law with a floor
    noise_only: bool  # whether the law leaves nothing but noise, so that the runs overruled the priors
    normal_draws: Samples = field(repr=False)  # for each draw, the errors of its "loss" and "size" in sigmas
    # Whether its intervals are of the kind that was checked to hold 95% of real runs: with a fitted floor.
    calibrated: bool
    without_priors: bool = False  # whether its constants are the runs' own, and so may be shown
    ratios: Interval | None = None  # the tokens per parameter that were tried
    size_doubt: Literal["wide", "outside"] | None = None  # why the runs do not determine the best size
    mistakes: tuple[int, ...] = ()  # rows left out, since the others contradict them
    lone_run: int | None = None  # the row of a run far larger than the others, if it disagrees with them
    backtest: Backtest | None = None
    count: FlopCount = field(default_factory=FlopCount)  # what a token costs in the table's FLOPs

    def loss(self, *inputs: ArrayLike) -> Floats:
        return self.law.loss(*inputs)

    def loss_interval(self, *inputs: ArrayLike, **named: ArrayLike) -> tuple[Floats, Floats]:
        """The 95% interval for the loss of one real run."""
        return band(self.real_losses(*inputs, *named.values()))

    def at(self, amount: float) -> "Prediction":
        """The best loss for so many FLOPs. A law of N or D alone takes that many parameters or tokens."""
        if self.variable:
            return Prediction(self, amount, None)
        basis = Basis(
            name="the forecast",
            source="",
            law=self.law,
            samples=self.samples,
            flops=self.count,
            forecast=self,
        )
        return Prediction(self, amount, solve(Question.of(compute=amount), basis))

    def amount_for(self, flops: float, rows: Any) -> float:
        """What `at` takes for a budget. Under a law of N or D, the other count is that of the `rows`."""
        if self.variable == "params":
            return float(self.count.size(np.asarray(flops / np.median(rows["tokens"]))))
        if self.variable == "tokens":
            return float(flops / self.count(np.median(rows["params"])))
        return flops

    def variance(self, *inputs: Floats, off_ladder: Any = 0.0) -> Floats:
        """Of a real run's ln loss about the law. The doubt about the constants comes on top."""
        compute = compute_of(inputs)
        best = best_loss(self.law, compute)
        beyond = np.log(compute / self.largest)
        fall = np.log(best / best_loss(self.law, self.centre))
        excess = np.log(self.loss(*inputs) / best)
        variance: Floats = (
            self.scatter**2
            + CONSTANTS.run_error**2
            + CONSTANTS.extrapolation_variance(beyond, fall, self.fall_error)
            + (CONSTANTS.excess_error * excess) ** 2
            + (off_ladder * (CONSTANTS.off_ladder_error + CONSTANTS.off_ladder_growth * off_ladder)) ** 2
        )
        return variance

    def loss_factors(self, *inputs: Floats, off_ladder: Any = 0.0) -> Floats:
        """For each draw, a real run's loss over the law's. The inputs are columns."""
        normals, spread = self.normal_draws["loss"], np.sqrt(self.variance(*inputs, off_ladder=off_ladder))
        distance = np.log(compute_of(inputs) / self.centre)
        if not self.steepening:  # else the runs lie below the law on both sides
            distance = np.maximum(distance, 0)
        downward_spread = np.hypot(spread, self.further_fall * distance**2 / SIGMAS_95)
        factors: Floats = np.exp(normals * np.where(normals < 0, downward_spread, spread))
        return factors

    def real_losses(self, *inputs: ArrayLike) -> Floats:
        """A plausible loss for each draw, along a new last axis."""
        return self.resampled_losses(*inputs) * self.loss_factors(*(floats(x)[..., None] for x in inputs))

    def laws_around(self, N: Floats, D: Floats) -> Samples:
        """The draws, each with its errors in the loss and in the best size at that model's reach."""
        laws, factors = self.samples, self.loss_factors(N, D)
        size_sd = np.hypot(CONSTANTS.size_error, CONSTANTS.size_reach_error * np.log(6 * N * D / self.centre))
        shift = self.normal_draws["size"] * size_sd
        # Scaling A and B alike moves the loss alone. Trading one against the other moves the best size alone.
        scale = np.log(factors) / laws["k"]
        A = laws["A"] * np.exp(scale + laws["alpha"] * shift)
        B = laws["B"] * np.exp(scale - laws["beta"] * shift)
        return laws | {"E": laws["E"] * factors, "A": A, "B": B}

    @property
    def supported_ratios(self) -> Interval | None:
        """The tokens per parameter that an answer may have."""
        if not self.ratios:
            return None
        return self.ratios[0] / CONSTANTS.supported_ratio, self.ratios[1] * CONSTANTS.supported_ratio

    def basis(self, runs: "Runs") -> Basis:
        basis = Basis.of_fit(runs, self, "forecast", "the forecast", self.notices(runs))
        law = (
            LadderLaw(**self.values, variable=self.variable, count=self.count) if self.variable else self.law
        )
        return replace(basis, law=law, forecast=self)

    def to_dict(self) -> dict[str, Any]:
        stored: dict[str, Any] = plain(self)
        stored["shocks"] = stored.pop("normal_draws")
        del stored["count"]  # it follows from the runs
        return stored

    @classmethod
    def from_dict(cls, stored: dict[str, Any], count: FlopCount) -> "Forecast":
        own: dict[str, Any] = stored | {"law": {}, "normal_draws": stored["shocks"]}
        forecast: Forecast = typed({"forecast": own}, "forecast", cls)
        law = typed({"forecast": stored}, "forecast", OneVariableLaw if forecast.variable else CoupledLaw)
        drawn = forecast.samples | forecast.normal_draws
        lengths = {len(x) for x in drawn.values()}
        if drawn and (drawn.keys() != {*law.values, "loss", "size"} or len(lengths) > 1):
            raise ValueError("its forecast lacks some of its draws")
        return replace(forecast, law=law, count=count)

    def backtest_table(self, most: int = 5, longest_name: int = 1000) -> Table:
        if not self.backtest:
            return Table(
                "Back-test", notes=["None: without its largest runs, the table has too few for a forecast."]
            )
        return self.backtest.table(self.variable or "flops", self.calibrated, most, longest_name)

    def notices(self, runs: "Runs") -> Iterator[Notice]:
        """The reasons to doubt it."""
        if self.size_doubt and self.ratios:
            yield Notice("size-undetermined", self._why_undetermined(*self.ratios))
        test = self.backtest
        if self.samples and test and 2 * test.inside < len(test.runs):
            yield Notice(
                "backtest-missed",
                f"The forecast missed its own back-test by {test.error:.1%}, outside its interval. These "
                "runs bend away from the law, as badly tuned ones do, so check with a run nearer your "
                "target.",
            )
        if self.steepening:
            yield Notice(
                "steepening",
                "The best loss falls faster at the larger budgets, which no law with a floor can follow. "
                "The forecast may be too high, so its interval reaches as low as that trend would.",
            )
        if self.lone_run is not None:
            yield Notice("lone-run", self._why_both_readings(runs))

    def errors(self, rows: Any) -> Floats:
        """Each row's loss over the law's, less 1."""
        errors: Floats = rows["loss"].to_numpy() / self.loss(*inputs_of(rows, self.variable)) - 1
        return errors

    def _why_both_readings(self, runs: "Runs") -> str:
        row = runs.plain_rows[runs.plain_rows["row"] == self.lone_run]
        name = run_label(row["run"].iloc[0], int(row["row"].iloc[0]))
        return (
            f"A run far larger than the others disagrees with them: {name} ({self.errors(row)[0]:+.1%}). One "
            "run cannot show whether it went wrong or the law bends, so the forecast leaves it out, and its "
            "interval holds both readings. Another run like it would settle that."
        )

    def _why_undetermined(self, low: float, high: float) -> str:
        tried = f"{ends_text((low, high), format_count)} tokens per parameter"
        size = self.law.as_surface().best_size(self.centre, self.count)
        if self.size_doubt == "wide":
            why, ratios = f"they are too noisy, or too alike at {tried}", [low / 4, high * 4]
        elif self.centre / (6 * size**2) > math.sqrt(low * high):
            why, ratios = f"the loss still falls at the most of their {tried}", [high * 3, high * 10]
        else:
            why, ratios = f"the loss still falls at the fewest of their {tried}", [low / 3, low / 10]
        sizes = [math.sqrt(self.centre / (6 * ratio)) for ratio in ratios]
        models = " and ".join(model_text(N, N * ratio) for N, ratio in zip(sizes, ratios, strict=True))
        return f"These runs do not determine the best size: {why}. To find it, add {models}."


def contradictions(runs: "Runs", forecast: Forecast | None) -> Iterator[Notice]:
    """The runs that are left out, for any answer to name. The forecast has its own words for a lone one."""
    if not runs.contradicted:
        return
    frame = runs.table.frame
    rows = frame[frame["row"].isin(runs.contradicted)].drop_duplicates("run", keep="last")
    errors = np.full(len(rows), np.nan)
    if forecast:
        rows = rows[rows["row"] != forecast.lone_run]
        errors = np.where(rows["row"].isin(forecast.mistakes), forecast.errors(rows), np.nan)
    labels: dict[str, list[str]] = {}
    for run, row, error in zip(rows["run"], rows["row"], errors, strict=True):
        label = run_label(run, row) + ("" if np.isnan(error) else f" ({error:+.1%})")
        labels.setdefault("too-good" if error < 0 else "contradicted", []).append(label)
    for code, own in labels.items():
        why = "too good to be true" if code == "too-good" else "contradicted by the other runs"
        yield Notice(code, f"Left out of the forecast, as {why}: {listing(own, 6)}.")
    if forecast:
        scale = forecast.variable or "flops"
        beyond = rows[np.isfinite(errors)]
        beyond = beyond[beyond[scale] > CONSTANTS.same_compute * runs.rows[scale].max()]
        if len(beyond) > 1 and beyond["loss"].min() > runs.rows["loss"].min():
            yield Notice(
                "largest-worse",
                f"The {len(beyond)} largest runs are worse than smaller ones. Find out why before you train "
                "a larger model: the forecast assumes that whatever went wrong there is mended.",
            )


@dataclass(frozen=True, eq=False)
class Prediction:
    """The best loss that a forecast expects for one budget. A law of one variable names no model for it."""

    forecast: Forecast = field(repr=False)
    at: float
    sizing: Sizing | None = field(repr=False)

    @property
    def _inputs(self) -> list[Floats]:
        return [self.sizing.params, self.sizing.tokens] if self.sizing else [np.asarray(self.at)]

    @property
    def loss(self) -> float:
        return float(self.forecast.loss(*self._inputs))

    @cached_property
    def draws(self) -> Floats:
        """Plausible losses of a real run; none if the forecast has no draws."""
        return self.forecast.real_losses(*self._inputs) if self.forecast.samples else np.empty(0)

    @property
    def interval(self) -> Interval | None:
        if not self.draws.size:
            return None
        low, high = band(self.draws)
        return float(low), float(high)

    @property
    def width(self) -> float:
        """Half of the interval, as a share of the loss."""
        return math.log(self.interval[1] / self.interval[0]) / 2 if self.interval else math.inf

    @property
    def params(self) -> float | None:
        return float(self.sizing.params) if self.sizing else None

    @property
    def params_interval(self) -> Interval | None:
        if not (self.sizing and self.sizing.intervals):
            return None
        low, high = self.sizing.intervals["params"]
        return float(low), float(high)

    @property
    def size_factor(self) -> float:
        """From one end of the best size's interval to the other."""
        return self.params_interval[1] / self.params_interval[0] if self.params_interval else math.inf

    @property
    def size_found(self) -> bool:
        return bool(self.sizing and not self.forecast.size_doubt)
