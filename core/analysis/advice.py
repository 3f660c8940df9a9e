"""Which of a table's laws answers a question, and `advise`: what its fits recommend for a larger budget."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..arrays import Interval, positive
from ..classic.results import valley_law
from ..classic.wording import APART, sizing_notices
from ..errors import InputError, option
from ..findings import COUNT_NAMES, Notice, Notices, format_count, format_flops, format_times, rounded, span
from ..forecast.law import Prediction, contradictions
from ..forecast.priors import CONSTANTS
from ..laws.repeated import short_of_data, with_repeats
from ..models.family import Build, Family, StudyFamily
from ..runs import AHEAD, Runs
from ..sizing.answer import Sizing, solve
from ..sizing.question import Approach, Basis, Question
from ..sizing.wording import ANSWER_ROWS, TOO_WIDE, beyond_support, count_text, outruns_corpus
from ..solver.estimates import LawFit
from ..stored import plain

if TYPE_CHECKING:
    from .result import Analysis

ROUGH = 5  # an interval on the size this wide, end to end, is worth a word
_ABSURD = 1e4  # and one this wide is no answer
_MOST_COUNT = 1e16  # of parameters or tokens
_FAR_BELOW = 1000  # a budget this many times below the smallest run was not meant as FLOPs
TITLES = {"surface": "the surface", "isoflop": "the IsoFLOP valleys", "envelope": "the envelope"}


def basis_of_fit(analysis: "Analysis", repeats: bool = False, approach: Approach | None = None) -> Basis:
    """The one place that decides which law answers. `repeats` asks for a law of a limited corpus."""
    name = f"the fit of {analysis.runs.name}"
    if not analysis.table.counts:
        raise InputError(
            f"In {name}, parameters or tokens are not real counts, so it gives no size. "
            f"Fit a table that has the counts themselves."
        )
    if analysis.table.frame.empty:
        raise InputError(f"There are no runs to size from in {name}.")
    offers = (kind.basis(fit, analysis, approach, repeats) for kind, fit in analysis.kinds.items() if fit)
    basis = next(filter(None, offers), None) or _plain_basis(analysis, approach or "forecast", name)
    basis = replace(
        basis,
        kinds=analysis.kinds,
        family=basis.family and family_to_build(analysis),
        notices=(*contradictions(analysis.runs, analysis.forecast), *basis.notices),
    )
    return with_repeats(basis) if repeats else basis


def family_to_build(analysis: "Analysis") -> Family | None:
    """The usual shapes take the context of the table's tuning trials."""
    family, tuning = analysis.runs.family, analysis.hyperparameters
    if family and not isinstance(family, StudyFamily) and tuning and tuning.context:
        return replace(family, block_size=tuning.context)
    return family


def _plain_basis(analysis: "Analysis", approach: Approach, name: str) -> Basis:
    if approach == "forecast" and analysis.forecast:
        return analysis.forecast.basis(analysis.runs)
    fit: LawFit | None = None
    if approach == "surface":
        fit = analysis.surface
    elif approach == "isoflop":
        fit = _valleys(analysis, name)
    if not fit:
        codes = ("unidentified", "no-surface") if approach == "surface" else ("no-forecast",)
        why = " ".join(analysis.refusals[code] for code in codes if code in analysis.refusals)
        if approach == "forecast" and analysis.isoflop and analysis.has_surface:
            why += f" For a rough size by the valleys, give {option('approach', 'isoflop')}."
        raise InputError(f"There is no {approach} to size from in {name}. {why}".strip())
    return Basis.of_fit(
        analysis.runs, fit, approach, TITLES[approach], sizing_notices(analysis, approach, fit)
    )


def _valleys(analysis: "Analysis", name: str) -> LawFit:
    """Their line, with the surface's best losses where that describes the runs, and else L(C)."""
    line, trend = analysis.isoflop, analysis.trends.get("flops")
    losses = analysis.surface if analysis.has_surface and not (trend and analysis.poor_fit) else trend
    if not (line and 0 < line.a < 1 and losses):
        raise InputError(
            f"The valleys in {name} give no law. That takes two bracketed valleys whose best size and tokens "
            "both grow with compute, and a surface or a third budget for the loss."
        )
    return valley_law(line, losses, analysis.runs.cost, analysis.runs.next_budget)


@dataclass(frozen=True, kw_only=True)
class ApproachAnswer:
    approach: str
    params: float
    tokens: float
    loss: float | None  # a line through best sizes predicts none
    intervals: dict[str, Interval]

    @property
    def is_sensible(self) -> bool:
        low, high = self.intervals.get("params", (1, 1))
        return high < _ABSURD * low and 0.1 < self.tokens / self.params < 1e6

    def figure(self, name: str) -> tuple[str, str]:
        """One of its numbers, and its interval."""
        show = ANSWER_ROWS[name][1]
        value = self.tokens / self.params if name == "tokens_per_param" else getattr(self, name)
        return show(value), span(self.intervals.get(name), show)


@dataclass(frozen=True, kw_only=True, eq=False)
class Advice:
    analysis: "Analysis" = field(repr=False)
    flops: float
    unique_tokens: float | None  # the table's largest corpus, where its runs are short of data
    opinions: tuple[ApproachAnswer, ...]  # the one to act on comes first
    answer: Sizing | None = field(repr=False)  # that one in full, if it has a loss
    build: Build | None

    @property
    def best(self) -> ApproachAnswer:
        return self.opinions[0]

    @property
    def title(self) -> str:
        """Of the approach to act on."""
        return self.answer.basis.title if self.answer else TITLES[self.best.approach]

    @property
    def command(self) -> str | None:
        return self.build.command if self.build else None

    @property
    def beyond(self) -> float:
        """The budget over the largest run's."""
        return self.flops / float(self.analysis.table.frame["flops"].max())

    @property
    def calibrated(self) -> bool:
        return bool(self.answer and self.answer.basis.calibrated)

    @property
    def is_undetermined(self) -> bool:
        if not (self.answer and self.answer.basis.forecast):
            return False
        return bool(self.answer.basis.forecast.size_doubt or self.answer.at_supported_limit)

    @cached_property
    def warnings(self) -> Notices:
        """Those of the answer itself. The fit's own are in the analysis's."""
        return Notices(_doubts(self))


def advise(analysis: "Analysis", flops: float | None = None) -> Advice | None:
    """What to train with `flops`, by default ten times the largest budget. None where no fit can say.

    The approach that leads is the one that `size_model` answers by.
    """
    forecast, runs = analysis.forecast, analysis.runs
    gives_sizes = analysis.repeated or analysis.frontiers or (forecast and not forecast.variable)
    if not (analysis.table.counts and gives_sizes):
        return None
    budget = runs.next_budget if flops is None else flops
    unique_tokens = float(analysis.table.frame["unique_tokens"].max()) if short_of_data(analysis) else None
    question = Question.of(compute=budget, unique_tokens=unique_tokens)
    check_is_flops(budget, runs)

    def by_law(approach: Approach | None) -> Sizing | None:
        with suppress(InputError):  # no law, or a budget too small for one parameter or one token
            return solve(question, basis_of_fit(analysis, bool(unique_tokens), approach))
        return None

    answer = by_law(None)
    found = [_by_law(answer)]
    if not unique_tokens:  # where runs repeat their data, the others mistake that for a matter of size
        if analysis.has_surface and (answer or (analysis.diagnostics.residual or 0) < CONSTANTS.most_scatter):
            found.append(_by_law(by_law("surface")))
        found += [_by_line(analysis, approach, budget) for approach in ("isoflop", "envelope")]
    opinions = tuple(x for x in found if x)
    if not opinions:
        return None
    build = answer.build if answer else None
    if isinstance(runs.family, StudyFamily) and not answer:
        build = runs.family.nearest_run(opinions[0].params, lambda _, cost: budget / cost, unique_tokens)
    return Advice(
        analysis=analysis,
        flops=budget,
        unique_tokens=unique_tokens,
        opinions=opinions,
        answer=answer,
        build=build,
    )


def _by_law(answer: Sizing | None) -> ApproachAnswer | None:
    if not answer:
        return None
    return ApproachAnswer(
        approach=str(answer.basis.approach),
        params=float(answer.params),
        tokens=float(answer.tokens),
        loss=float(answer.loss),
        intervals={name: (float(low), float(high)) for name, (low, high) in answer.intervals.items()},
    )


def _by_line(analysis: "Analysis", approach: str, flops: float) -> ApproachAnswer | None:
    def tokens_for(params: float) -> float:
        return float(flops / analysis.runs.cost(params))

    line = analysis.frontiers.get(approach)
    if not line:
        return None
    params = float(line.params(flops))
    if not 1 < params < flops / 6:
        return None
    intervals = {}
    if line.samples:
        low, high = map(float, line.params_interval(flops))
        intervals = {"params": (low, high), "tokens": (tokens_for(high), tokens_for(low))}
    return ApproachAnswer(
        approach=approach, params=params, tokens=tokens_for(params), loss=None, intervals=intervals
    )


def _doubts(advice: Advice) -> Iterator[Notice]:
    best, *others = advice.opinions
    low, high = best.intervals.get("params", (1, 1))
    if high > ROUGH * low > 0:
        verdict = "These runs do not pin the size down" if high > TOO_WIDE * low else "The size is rough"
        message = f"{verdict}: its interval spans {format_times(high / low)}. Larger budgets narrow it most."
        yield Notice("wide-interval", message)
    elif not best.intervals:
        yield Notice("no-interval", "There is no interval, so the size could be far off.")
    of_other_models = advice.answer and advice.answer.basis.fixed  # than the valleys'
    if not of_other_models and any(x.approach == "isoflop" and _apart(best, x) for x in others):
        yield Notice(
            "disagreement", "The valleys point to another size, so the truth may lie outside the interval."
        )
    if advice.answer:
        yield from (x for x in advice.answer.basis.notices if x.code == "fixed-surface")
        yield from beyond_support(advice.answer)
    family = advice.analysis.runs.family
    if not advice.unique_tokens:
        yield from outruns_corpus(family, best.tokens)
    counting = count_text(advice.analysis.table.source.get("count"), family)
    if counting:
        yield Notice("count", counting)


def _apart(one: ApproachAnswer, other: ApproachAnswer) -> bool:
    small, large = sorted((one, other), key=lambda answer: answer.params)
    ceiling = small.intervals.get("params", (0, small.params))[1]
    return large.params > APART * small.params and large.intervals.get("params", (large.params,))[0] > ceiling


def ladder_prediction(analysis: "Analysis", at: float | None) -> Prediction | None:
    """What a one-variable law gives in place of advice.

    `at` is in FLOPs, if the table has them, and by default ten times the largest run.
    """
    forecast = analysis.forecast
    if not (forecast and forecast.variable):
        return None
    if at is None:
        return forecast.at(rounded(AHEAD * forecast.largest, 2))
    amount = float(positive("at", at))
    if "flops" in analysis.runs.measured:
        check_is_flops(amount, analysis.runs, forecast.variable)
        amount = forecast.amount_for(amount, analysis.runs.rows)
    elif amount > _MOST_COUNT:
        raise InputError(
            f"This table has no FLOPs, so {option('at')} is in {COUNT_NAMES[forecast.variable]}, and "
            f"{format_flops(amount)} is more than any model has. "
            f"Write it like {format_count(AHEAD * forecast.largest)}."
        )
    return forecast.at(amount)


def check_is_flops(at: float, runs: Runs, variable: str | None = None) -> None:
    """350B is far more likely to mean tokens or parameters than a budget below every run's."""
    of_one_count = variable in ("params", "tokens")
    if at >= runs.ranges["flops"][0] / (1 if of_one_count else _FAR_BELOW):
        return
    remedy = f"Write it like {format_flops(runs.next_budget)}."
    if variable and of_one_count:
        N, D = (at if name == variable else runs.rows[name].median() for name in ("params", "tokens"))
        flops = rounded(float(runs.cost(N)) * D, 4)
        remedy = f"For {format_count(at)} {COUNT_NAMES[variable]}, give {option('at', flops)}."
    raise InputError(f"{option('at')} is in FLOPs, and {format_flops(at)} is less than any run's. {remedy}")


def extrapolation(analysis: "Analysis", advice: Advice | None, at: float) -> dict[str, Any] | None:
    """Each approach's answer `at` a budget, as JSON has it. A one-variable law gives only a loss."""
    if advice:
        return {"flops": advice.flops, **plain({x.approach: x for x in advice.opinions})}
    found = ladder_prediction(analysis, at)
    if not found:
        return None
    loss = {"loss": found.loss, "intervals": {"loss": found.interval} if found.interval else {}}
    return {"flops": at, "forecast": {"approach": "forecast", "params": None, "tokens": None, **loss}}
