"""Routed experts, which act as a larger size with a return that levels off (after Clark et al. 2022)."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, Interval, floats, measures, numbers_in, positive
from ..errors import InputError, option
from ..findings import Notice, Show, Table, extent, format_count, format_loss, format_share, listing
from ..forecast.priors import CONSTANTS
from ..runs import FitOptions, resampling_groups, variable_of
from ..sizing.answer import Sizing, solve
from ..sizing.question import BUDGETS, Basis, Question
from ..solver.estimates import LawFit
from ..solver.forms import Bounds, LadderLaw, Law, LawForm
from ..stored import plain
from .kind import Kind, LawColumn, fit_without_strays
from .repeated import with_repeats

if TYPE_CHECKING:
    import pandas as pd

    from ..analysis.result import Analysis
    from ..forecast.law import Forecast
    from ..runs import Runs


MOST_RESAMPLES = 400
# Held where too few counts were tried to show them: how many it takes, and a value near Clark et al.'s.
_USUAL = {"start": (3, 4.0), "most": (5, 600.0)}
_RUNS_FOR_EVERY_TERM = 25
_EXACT = 1e-10  # an objective that is only rounding
_ROUTED_SHARE = 2 / 3  # of a dense model's parameters that are in its MLPs
_MISJUDGED = 0.02  # of the loss


@dataclass(frozen=True)
class ExpertsLaw(LawForm):
    """N counts the active parameters. The effective number of experts is that of Clark et al. 2022."""

    E: float
    A: float
    B: float
    alpha: float
    beta: float
    gamma: float
    start: float  # about the effective experts of a dense model
    most: float  # and of a model with very many
    omega: float = 0.0  # each expert sees fewer tokens, so more of them need a longer run
    epsilon: float = 0.0  # and given that, they reach a lower loss

    inputs = ("params", "tokens", "experts")
    formula = (
        "L = {E}/X^{epsilon} + {A}/(N^{alpha}·X^{gamma}) + {B}·X^{omega}/D^{beta}, "
        "where 1/X = 1/(experts − 1 + {start}) + 1/{most}"
    )
    bounds: ClassVar = {
        "E": Bounds(0, 20),
        **dict.fromkeys("AB", Bounds(1e-2, 1e9, log=True)),
        **dict.fromkeys(("alpha", "beta"), Bounds(0.01, 1.5)),
        "gamma": Bounds(-0.5, 1),
        "start": Bounds(1, 20),
        "most": Bounds(8, 1e4, log=True),
        "omega": Bounds(-0.5, 1),
        "epsilon": Bounds(-0.2, 0.5),
    }

    def loss(self, N: ArrayLike, D: ArrayLike, experts: ArrayLike) -> Floats:
        return self.at(experts).loss(N, D)

    def at(self, experts: Any) -> Law:
        """The surface of models with this many experts."""
        share: Any = 1 / (floats(experts) - 1 + self.start) + 1 / self.most
        E, A, B = self.E * share**self.epsilon, self.A * share**self.gamma, self.B / share**self.omega
        return Law(E, A, B, self.alpha, self.beta)


@dataclass(frozen=True, kw_only=True, eq=False)
class ExpertsFit(LawFit):
    law: ExpertsLaw
    counts: tuple[int, ...]  # of experts, that were tried
    tokens_vary: bool  # apart from size; else the law has no term for them
    undetermined: tuple[str, ...]
    total_line: Interval  # all parameters over the active ones: its intercept, and its slope in the experts
    total_assumed: bool  # whether the table gave no total
    strays: tuple[int, ...] = ()  # rows that the others contradict

    def total_ratio(self, experts: int) -> float:
        return max(self.total_line[0] + self.total_line[1] * experts, 1.0) if experts > 1 else 1.0


def _are_positive_integers(values: Floats, in_use: Floats) -> bool:
    return bool(len(in_use) and np.all((in_use >= 1) & (in_use < 2**31) & (in_use == np.round(in_use))))


_COLUMN = LawColumn(
    name="experts",
    heading=(
        r"(?:(?:config|model|moe|args) )*"
        r"(?:(?:n|num|number of|total) ?)?(?:local |routed )?(?:experts|expert count)"
    ),
    accepts=_are_positive_integers,
    describes="model",
    blank=1,  # a dense model
    dtype=np.int64,
    settings=("top_k", "capacity"),
    totals=("total_params",),
)


class ExpertsKind(Kind[ExpertsFit]):
    key = "experts"
    columns = (_COLUMN,)
    options = ("experts", "max_total_params")
    title = "the law for experts"
    refusal = "no-experts-law"
    stored_as = ExpertsFit

    def plain_rows(self, frame: "pd.DataFrame") -> "pd.DataFrame":
        """Those with the commonest number of experts."""
        if not _varies(frame):
            return frame
        experts = frame["experts"].fillna(1)
        rows: pd.DataFrame = frame[experts == experts.mode().min()]
        return rows

    def fit(self, runs: "Runs", forecast: "Forecast | None") -> ExpertsFit | None:
        if not _varies(runs.frame):
            return None
        fit = partial(fit_experts, options=runs.options)
        found, strays = fit_without_strays(self, fit, runs.frame, CONSTANTS.contradiction)
        return replace(found, strays=strays)

    def contradicted(self, fit: ExpertsFit) -> tuple[int, ...]:
        return fit.strays

    def check(self, fit: ExpertsFit) -> None:
        if not fit.counts or min(fit.counts) < 1:
            raise ValueError("its law for experts lacks the numbers of them that were tried")

    def predict(self, fit: ExpertsFit, frame: "pd.DataFrame") -> Floats:
        return fit.law.loss(*_inputs(frame))

    def facts(self, frame: "pd.DataFrame") -> Iterator[tuple[str, str]]:
        experts, top_k, total, dropped = (
            numbers_in(frame, name) for name in ("experts", "top_k", "total_params", "dropped")
        )
        whole = "{:g}".format
        if len(experts) and len(top_k) and len(total):
            routing = f"{extent(experts, whole)}, with {extent(top_k, whole)} for each token"
            yield (
                "Experts",
                f"{routing}; sizes count the active parameters, of {extent(total, format_count)} in all",
            )
        if len(dropped):
            yield "Dropped", f"{extent(dropped, format_share)} of routed tokens found their expert full"

    def listed_columns(self, after: str) -> dict[str, tuple[str, Show]]:
        if after != "params":
            return {}
        return {"experts": ("Experts", "{:g}".format), "total_params": ("In all", format_count)}

    def table(self, fit: ExpertsFit) -> Table:
        formula = fit.law.formula.replace("{", "").replace("}", "")
        table = fit.constants_table("Experts", [f"{formula}."])
        if fit.tokens_vary:
            return table
        return table._replace(rows=[row for row in table.rows if row[0] not in ("B", "beta")])

    def notices(self, fit: ExpertsFit | None, analysis: "Analysis") -> Iterator[Notice]:
        if not fit:
            return
        usual = analysis.runs.rows["experts"].fillna(1).iloc[0]
        yield Notice(
            "experts",
            f"The runs have {listing([str(x) for x in fit.counts], 12)} experts. Sizes come from "
            f"a law for all of them. The back-test and the other fits use only {_runs_with(usual)}.",
        )
        yield from _misjudged_gain(fit, analysis.table.frame, analysis.diagnostics.residual or 0)
        if fit.undetermined:
            yield Notice(
                "undetermined", f"The runs do not determine {', '.join(fit.undetermined)} in {self.title}."
            )

    def basis(
        self, fit: ExpertsFit, analysis: "Analysis", approach: str | None, repeats: bool
    ) -> Basis | None:
        return None if approach else _basis_with(max(fit.counts), fit, analysis.runs)

    def size(self, question: Question, basis: Basis, options: dict[str, Any]) -> Sizing:
        return _choose_experts(question, basis, **options)

    def advise(self, fit: ExpertsFit | None, sizing: Sizing) -> Floats | None:
        """The parameters with every expert."""
        return sizing.params * fit.total_ratio(sizing.experts) if fit and sizing.experts else None

    def answer_json(self, sizing: Sizing) -> dict[str, Any]:
        return (
            {"experts": sizing.experts, "total_params": plain(sizing.total_params)} if sizing.experts else {}
        )

    def answer_rows(self, sizing: Sizing) -> Iterator[tuple[str, str, str]]:
        if sizing.total_params is not None:
            yield "Experts", f"{sizing.experts:,}", ""
            yield "Parameters with every expert", format_count(float(sizing.total_params)), ""

    def answer_notes(self, fit: ExpertsFit | None, sizing: Sizing) -> Iterator[str]:
        if not (fit and sizing.experts):
            return
        others = [
            f"{x.experts} at {format_count(float(x.params))} for a loss of {format_loss(float(x.loss))}"
            for x in sorted(sizing.alternatives[:4], key=lambda x: x.experts or 0)
        ]
        if others:
            yield f"The next best numbers of experts: {'; '.join(others)}."
        note = "Parameters are the active ones."
        if fit.total_assumed:
            note += (
                " The total assumes one expert a token in every MLP, since the table has no total parameters."
            )
        yield note

    def brief_notes(self, fit: ExpertsFit | None, sizing: Sizing) -> Iterator[str]:
        if sizing.experts:
            yield f"That is with {sizing.experts} experts, the most that were tried."


EXPERTS = ExpertsKind()


def _varies(frame: "pd.DataFrame") -> bool:
    return "experts" in frame and frame["experts"].fillna(1).nunique() > 1


def _inputs(frame: "pd.DataFrame") -> list[Floats]:
    N, D, _, _ = measures(frame)
    return [N, np.nan_to_num(D, nan=1.0), frame["experts"].fillna(1).to_numpy(dtype=np.float64)]


def fit_experts(frame: "pd.DataFrame", options: FitOptions) -> ExpertsFit:
    from ..solver.search import Search  # late, so that a saved fit loads without Numba

    inputs, loss = _inputs(frame), measures(frame)[-1]
    N, _, experts = inputs
    counts = np.unique(experts)
    if np.isnan(N).any() or np.unique(N).size < 3:
        raise InputError("A law for experts needs three sizes, counted in active parameters.")
    tokens_vary = variable_of(frame) is None
    held = {name: value for name, (fewest, value) in _USUAL.items() if counts.size < fewest}
    if not tokens_vary:
        held |= {"B": 0.0, "beta": 1.0}
    if options.E is not None:
        held["E"] = options.E

    def search(held: dict[str, float]) -> Search:
        bounds = {name: (x.low, x.high) for name, x in ExpertsLaw.bounds.items()}
        bounds |= {name: (value, value) for name, value in held.items()}
        law = ExpertsLaw(*(low for low, _ in bounds.values()))
        # Routers and seeds scatter these runs evenly, which least squares averages best.
        return Search(law, bounds, inputs, loss, objective="log-squared", seed=options.seed)

    # Experts act as a larger size alone, unless letting them act on the other terms halves the misfit.
    best = search(held | {"omega": 0.0, "epsilon": 0.0})
    if tokens_vary and len(loss) >= _RUNS_FOR_EVERY_TERM and options.E is None:
        every_term = search(held)
        if every_term.objective + _EXACT < best.objective / 2:
            best = every_term
    fit, undetermined = best.fit(resampling_groups(frame), min(options.resamples, MOST_RESAMPLES))
    line = _total_line(frame, N, experts)
    return ExpertsFit(
        law=ExpertsLaw(**fit.values),
        samples=fit.samples,
        intervals=fit.intervals,
        counts=tuple(int(x) for x in counts),
        tokens_vary=tokens_vary,
        undetermined=undetermined,
        total_line=line or (1 - _ROUTED_SHARE, _ROUTED_SHARE),
        total_assumed=line is None,
    )


def _total_line(frame: "pd.DataFrame", N: Floats, experts: Floats) -> Interval | None:
    """From the larger half of the models, since embeddings dilute the experts of small ones."""
    for name in (str(x) for x in frame if re.search("total.*param|param.*total", str(x), re.I)):
        ratios = numbers_in(frame, name).reindex(frame.index).to_numpy() / N
        rows = (experts > 1) & (ratios >= 1) & (np.median(N) <= N)
        if not rows.any():
            continue
        points = [(x, np.median(ratios[rows & (experts == x)])) for x in np.unique(experts[rows])]
        if len(points) < 2:
            points.append((1, 1))  # a dense model
        x, y = np.transpose(points)
        slope, intercept = np.polyfit(x, y, 1, w=1 / y)
        return float(intercept), float(slope)
    return None


def _runs_with(experts: float) -> str:
    return f"the runs with {experts:g} experts" if experts > 1 else "the dense runs"


def _misjudged_gain(fit: ExpertsFit, frame: "pd.DataFrame", residual: float) -> Iterator[Notice]:
    """The law's gain from experts shrinks with compute, where that of small runs can grow."""
    largest = frame[frame["flops"] >= frame["flops"].max() / 1.5]
    if largest["experts"].nunique() < 2:
        return
    best = largest.assign(law=fit.law.loss(*_inputs(largest))).groupby("experts")[["loss", "law"]].min()
    measured, fitted = best.iloc[-1] / best.iloc[0] - 1
    if abs(measured - fitted) > max(_MISJUDGED, 3 * residual):
        yield Notice(
            "experts-gain",
            f"At the largest budget, {best.index[-1]:g} experts change the best loss of "
            f"{_runs_with(best.index[0])} by {measured:+.1%}, where the law for experts has {fitted:+.1%}. "
            "So it misjudges their worth here. A comparison by experts fits each count apart.",
        )


def _basis_with(experts: int, fit: ExpertsFit, runs: "Runs") -> Basis:
    surface = fit.law.at(experts)
    samples = fit.law.with_values(fit.samples).at(experts).values if fit.samples else {}
    law: LawForm = surface
    if not fit.tokens_vary:
        law = LadderLaw(float(surface.E), float(surface.A), surface.alpha, "params", runs.cost)
        samples = {name: x for name, x in samples.items() if name in law.bounds}
    basis = Basis.of_fit(runs, LawFit(law=law, samples=samples), EXPERTS.key, EXPERTS.title)
    return replace(basis, family=None, fixed={"experts": experts})  # no real model is known to match


def _choose_experts(
    question: Question, basis: Basis, experts: int | None, max_total_params: float | None
) -> Sizing:
    """The answer with the best number of experts that meets the limit, unless one is given."""
    if basis.approach != EXPERTS.key or not basis.runs:
        raise InputError(
            "Choosing experts needs the fit of a table with several numbers of them, and no approach."
        )
    if experts is not None and positive(option("experts"), experts) % 1:
        raise InputError(f"{option('experts')} must be a whole number.")
    limit = (
        math.inf
        if max_total_params is None
        else float(positive(option("max_total_params"), max_total_params))
    )
    fit: ExpertsFit = basis.kinds[EXPERTS]
    doublings = (2**i for i in range(20) if min(fit.counts) < 2**i < max(fit.counts))
    counts = [int(experts)] if experts else sorted({*fit.counts, *doublings})
    if len(counts) > 1 and any(np.ndim(x) for x in question.inputs.values()):
        raise InputError(f"A grid is for one number of experts: give {option('experts')}.")

    answers = []
    refusal = InputError(f"That size is over {option('max_total_params')} with any of these experts.")
    for count in counts:
        most_active = limit / fit.total_ratio(count)
        inputs = dict(question.inputs)
        if np.any(np.greater(inputs.get("params", 0), most_active)):
            continue
        if max_total_params and "params" not in inputs:
            inputs["max_params"] = np.minimum(inputs.get("max_params", np.inf), most_active)
        try:
            own = replace(_basis_with(count, fit, basis.runs), kinds=basis.kinds, notices=basis.notices)
            answers.append(
                solve(
                    replace(question, inputs=inputs), with_repeats(own) if "unique_tokens" in inputs else own
                )
            )
        except InputError as error:
            refusal = error
    if not answers:
        raise refusal
    if len(counts) > 1 and question.kind.startswith("match"):
        raise InputError(f"Each number of experts has its own best model to match: give {option('experts')}.")
    if question.kind in (*BUDGETS, "params"):
        best, *others = sorted(answers, key=lambda x: float(np.mean(x.loss)))
    else:
        best, *others = sorted(answers, key=lambda x: float(np.mean(x.train_flops + x.inference_flops)))
    return replace(best, alternatives=tuple(others))
