"""Repeated data: the surface when tokens repeat (Muennighoff et al. 2023)."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, floats, measures, numbers_in
from ..errors import InputError, option
from ..findings import Notice, Show, Table, extent, format_count, interval_name, span
from ..forecast.priors import CONSTANTS
from ..models import FEW_EPOCHS
from ..sizing.question import Basis
from ..solver.estimates import (
    EXACT,
    POOR_FIT,
    LawFit,
    Resampling,
    SolvedFit,
    Variation,
    check_resamples,
    checked_columns,
    fit_at,
)
from ..solver.forms import PRESETS, PUBLISHED_DECAY, Bounds, Law, LawForm, formula_text
from .kind import Kind, LawColumn, fit_without_strays

if TYPE_CHECKING:
    import pandas as pd

    from ..analysis.result import Analysis
    from ..forecast.law import Forecast
    from ..runs import Runs


ONE_EPOCH = 1.05  # tokens over unique tokens, up to which a run counts as repeating nothing
DECAY = Bounds(1e-2, 1e4, log=True)  # at the upper bound, nothing decays any more
MOST_RESAMPLES = 200  # the objective is flat, so each takes many steps
_INDISTINGUISHABLE = 0.005  # optima whose objectives are this close
_OWN_BASE_GAIN = 3  # how many times better a table's own surface must fit, to replace the published one


@dataclass(frozen=True)
class RepeatedLaw(LawForm):
    """A repeated token is worth less each time: its worth decays over `rd_star` repeats.

    Parameters beyond the compute-optimal size for the unique tokens decay likewise, over `rn_star`
    multiples of it. The defaults are the paper's constants.
    """

    base: Law = PRESETS["muennighoff"]
    rd_star: float = PUBLISHED_DECAY["rd_star"]
    rn_star: float = PUBLISHED_DECAY["rn_star"]

    inputs = ("params", "tokens", "unique_tokens")
    formula = Law.formula + ", where repeats decay by R*_D = {rd_star} and R*_N = {rn_star}"
    bounds: ClassVar = {"rd_star": DECAY, "rn_star": DECAY, **Law.bounds}

    def loss(self, N: ArrayLike, D: ArrayLike, U: ArrayLike) -> Floats:
        """The loss of N parameters after D tokens drawn from a corpus of U."""
        return self.base.loss(_worth(N, self.useful_params(U), self.rn_star), _worth(D, U, self.rd_star))

    def useful_params(self, U: ArrayLike) -> Floats:
        """The compute-optimal size for U tokens."""
        law = self.base
        log_ratio = np.log(law.alpha * law.A / (law.beta * law.B))
        size: Floats = np.exp((log_ratio + law.beta * np.log(U)) / law.alpha)
        return size

    @property
    def values(self) -> dict[str, Any]:
        return {**self.base.values, "rd_star": self.rd_star, "rn_star": self.rn_star}

    def with_values(self, values: Mapping[str, Any]) -> Self:
        own = {name: x for name, x in values.items() if name not in self.base.bounds}
        base = self.base.with_values({name: x for name, x in values.items() if name not in own})
        return replace(self, base=base, **own)

    def as_surface(self) -> Law:
        return self.base

    def is_surface_at(self, N: Floats, D: Floats, *limits: Floats) -> Any:
        return (limits[0] >= D) & (self.useful_params(*limits) >= N)

    def floor(self, *limits: Any) -> Any:
        [U] = limits
        return self.base.loss(self.useful_params(U) * (1 + self.rn_star), np.multiply(U, 1 + self.rd_star))

    def log_gain_ratio(self, N: Floats, D: Floats, *limits: Floats) -> Floats:
        [U], base = limits, self.base
        from_params = _log_gain(N, self.useful_params(U), self.rn_star, base.A, base.alpha)
        return from_params - _log_gain(D, U, self.rd_star, base.B, base.beta)

    def params_needed(self, loss: Floats, D: Floats, *limits: Floats) -> Floats:
        [U] = limits
        effective = self.base.params_needed(loss, _worth(D, U, self.rd_star))
        useful = np.minimum(effective, self.useful_params(U))
        N: Floats = useful * (1 - self.rn_star * np.log1p((1 - effective / useful) / self.rn_star))
        return N


def _worth(total: ArrayLike, limit: ArrayLike, decay: float) -> Floats:
    """What `total` tokens or parameters count for, when only `limit` of them count in full."""
    fresh: Floats = np.minimum(floats(total), floats(limit))
    return fresh * (1 - decay * np.expm1((1 - floats(total) / fresh) / decay))


def _log_gain(total: Floats, limit: Floats, decay: float, scale: float, exponent: float) -> Floats:
    """ln(−∂L/∂ln total). In logs, since after many epochs the gain itself underflows."""
    gain: Floats = np.log(exponent * scale * total) - (exponent + 1) * np.log(_worth(total, limit, decay))
    return gain - np.maximum(total / limit - 1, 0) / decay


@dataclass(frozen=True)
class RepeatedRival:
    rd_star: float
    rn_star: float
    objective: float
    base_name: str


@dataclass(frozen=True, kw_only=True, eq=False)
class RepeatedFit(SolvedFit):
    law: RepeatedLaw
    base_name: str  # the preset that was held fixed, or "fitted" or "given"
    rivals: tuple[RepeatedRival, ...]  # other constants that describe the runs as well or better
    resampling: Resampling | None = "rows"
    strays: tuple[int, ...] = ()  # rows that the others contradict


def _are_token_counts(values: Floats, in_use: Floats) -> bool:
    finite = values[np.isfinite(values)]
    return bool(len(finite) and np.quantile(finite, 0.5, method="lower") >= 1000)


_COLUMN = LawColumn(
    name="unique_tokens", heading="unique tokens", accepts=_are_token_counts, describes="data", blank=None
)


class RepeatedKind(Kind[RepeatedFit]):
    key = "repeated"
    columns = (_COLUMN,)
    title = "the repeated-data law"
    refusal = "no-repeated-law"
    stored_as = RepeatedFit

    def plain_rows(self, frame: "pd.DataFrame") -> "pd.DataFrame":
        """Those on fresh data. Of runs that differ only in their cap, which are no replicates, one."""
        if "unique_tokens" not in frame:
            return frame
        caps = frame["unique_tokens"].astype("float64").fillna(frame["tokens"])
        fresh = frame["tokens"] <= FEW_EPOCHS * caps
        if "seed" in frame:
            twins = [frame[name] for name in ("params", "tokens", "seed")]
            fresh &= caps == caps.groupby(twins, dropna=False).transform("max")
        return frame[fresh]

    def fit(self, runs: "Runs", forecast: "Forecast | None") -> RepeatedFit | None:
        frame = runs.table.frame
        if "unique_tokens" not in frame or not runs.has_sizes_and_tokens:
            return None
        if not np.any(frame["tokens"] > ONE_EPOCH * unique_read(frame)):
            return None
        # The fit is robust, and real runs of many epochs lie far from it. So only a diverged run goes.
        found, strays = fit_without_strays(
            self, partial(_on_the_better_base, runs), frame, CONSTANTS.gross_error
        )
        return replace(found, strays=strays)

    def contradicted(self, fit: RepeatedFit) -> tuple[int, ...]:
        return fit.strays

    def predict(self, fit: RepeatedFit, frame: "pd.DataFrame") -> Floats:
        return fit.law.loss(frame["params"], frame["tokens"], unique_read(frame))

    def facts(self, frame: "pd.DataFrame") -> Iterator[tuple[str, str]]:
        caps = numbers_in(frame, "unique_tokens")
        epochs = frame["tokens"][caps.index] / caps
        if epochs.max() > ONE_EPOCH:
            repeated = extent(caps[epochs > ONE_EPOCH], format_count)
            yield "Repeats", f"up to {epochs.max():.3g} epochs of {repeated} tokens"

    def listed_columns(self, after: str) -> dict[str, tuple[str, Show]]:
        return {"unique_tokens": ("Unique", format_count)} if after == "tokens" else {}

    def table(self, fit: RepeatedFit) -> Table:
        def show(value: float) -> str:
            return f"{value:.5g}" if value < 0.99 * DECAY.high else "no limit"

        rows = [
            [
                title,
                show(fit.values[name]),
                span(fit.intervals.get(name), show),
                f"{PUBLISHED_DECAY[name]:.3g}",
            ]
            for name, title in {"rd_star": "R*_D, for tokens", "rn_star": "R*_N, for parameters"}.items()
        ]
        base = f"the {fit.base_name} surface"
        if fit.base_name == "fitted":
            base = f"a surface fitted with them, {formula_text(fit.law.base)}"
        header = "", "Value", interval_name(False), "Muennighoff et al."
        return Table("Repeated data", header, rows, [f"On {base}; objective (huber) {fit.objective:.7g}."])

    def notices(self, fit: RepeatedFit | None, analysis: "Analysis") -> Iterator[Notice]:
        total = len(analysis.table.frame)
        repeating = total - len(self.plain_rows(analysis.table.frame))
        if repeating:
            yield Notice(
                "repeated-data",
                f"{repeating} of {total} rows go over their data more than {FEW_EPOCHS} times, or more often "
                "than a run that is otherwise the same. The forecast and the plain fits leave them out, "
                "since those are for fresh data.",
            )
        if fit:
            yield from _on_bound(fit)
            yield from _rivals(fit)

    def basis(
        self, fit: RepeatedFit, analysis: "Analysis", approach: str | None, repeats: bool
    ) -> Basis | None:
        if approach not in (None, "surface") or not (repeats or short_of_data(analysis)):
            return None
        notices, base = list(_on_bound(fit)), "its own"
        if fit.base_name != "fitted":
            base = f"the {fit.base_name}"
            message = (
                "Only the worth of repeats was fitted. Intervals leave out the published surface's error."
            )
            notices.append(Notice("fixed-surface", message))
        if not repeats:
            corpus = float(analysis.table.frame["unique_tokens"].max())
            message = (
                "These runs repeated their data, and this answer is for data that never repeats. For their "
                f"largest corpus, give {option('unique_tokens', format_count(corpus))}."
            )
            notices.append(Notice("fresh-data", message))
        basis = Basis.of_fit(analysis.runs, fit, self.key, self.title, notices)
        return replace(basis, source=f"{self.title} on {base} surface")


REPEATED = RepeatedKind()


def unique_read(frame: "pd.DataFrame") -> Floats:
    """The different tokens that each row has read. A cap that a run never reached changes nothing."""
    caps = frame["unique_tokens"].to_numpy(dtype=np.float64, na_value=np.nan)
    read: Floats = np.fmin(caps, frame["tokens"].to_numpy(dtype=np.float64))
    return read


def fit_repeated(
    N: ArrayLike,
    D: ArrayLike,
    U: ArrayLike,
    loss: ArrayLike,
    *,
    base: str | Law | LawFit = "muennighoff",
    resamples: int = MOST_RESAMPLES,
    seed: int = 0,
) -> RepeatedFit:
    """R*_D and R*_N by the Huber loss of log residuals, for runs of D tokens drawn from U unique ones.

    `base` is the surface for fresh data. A preset's name or a law is held fixed; a fit is a start,
    from which all seven constants are fitted together. It is resampled 200 times at most.

    The objective is very flat. Of optima within 0.5% of the lowest, the one nearest the published
    constants is the fit, and the rest are its `rivals`.
    """
    from ..solver.general import FormSolver  # late, so that a saved fit loads without Numba

    N, D, U, loss = checked_columns(N=N, D=D, U=U, loss=loss)
    check_resamples(resamples, seed)
    if np.count_nonzero(D > ONE_EPOCH * U) < 3:
        raise InputError("The repeated-data law needs three runs or more that repeat their data.")
    free = {"rd_star": DECAY, "rn_star": DECAY}
    if isinstance(base, Law):
        surface, base_name = base, "given"
    elif isinstance(base, LawFit):
        surface, base_name, free = base.law.as_surface(), "fitted", RepeatedLaw.bounds
    elif base in PRESETS:
        surface, base_name = PRESETS[base], base
    else:
        raise InputError(f"There is no law named {base!r}. The presets are {', '.join(PRESETS)}.")

    # A point begins with ln R*_D and ln R*_N, and ends with its objective.
    solver = FormSolver(RepeatedLaw(surface), free, (N, D, U), loss)
    axis = np.geomspace(DECAY.low, DECAY.high, 15)
    grid = solver.points({"rd_star": axis, "rn_star": axis[:, None]})
    points = np.vstack([solver.points({}), solver.best_of(grid, 3)])
    published = points[0, :2].copy()
    solver.descend(points, EXACT, Variation())
    lowest = points[:, -1].min()
    if not np.isfinite(lowest):
        raise InputError("The repeated-data law gives no finite loss for these runs. Check the columns.")
    optima: list[Floats] = []
    for point in points[np.abs(points[:, :2] - published).sum(axis=1).argsort()]:
        is_new = all(np.abs(point[:2] - other[:2]).max() > 1 for other in optima)
        if is_new and point[-1] <= (1 + _INDISTINGUISHABLE) * lowest + 1e-24:
            optima.append(point)
    rivals = tuple(
        RepeatedRival(float(np.exp(x[0])), float(np.exp(x[1])), float(x[-1]), base_name) for x in optima[1:]
    )
    count = min(resamples, MOST_RESAMPLES)
    return fit_at(
        RepeatedFit, solver, np.array(optima), None, count, seed, base_name=base_name, rivals=rivals
    )


def _on_the_better_base(runs: "Runs", frame: "pd.DataFrame") -> RepeatedFit:
    """On the published surface, so that its constants can be set beside the published ones, unless a surface
    of the table's own describes the runs far better.
    """
    from ..classic.surface import surface_of

    options = runs.options
    N, D, _, loss = measures(frame)
    U = unique_read(frame)
    fit = partial(fit_repeated, N, D, U, loss, seed=options.seed)
    if options.base_law not in (None, "fitted"):
        return fit(base=str(options.base_law), resamples=options.resamples)
    published = fit(base="muennighoff", resamples=0)
    try:
        start = surface_of(runs.rows, replace(options, resamples=0))
    except InputError as error:
        if options.base_law or np.median(np.abs(np.log(published.law.loss(N, D, U) / loss))) > POOR_FIT:
            raise InputError(
                "The repeated-data law needs a surface for fresh data, and the runs that repeat little give "
                f"none. {error} Or name a published surface with {option('base_law')}."
            ) from error
        return fit(base="muennighoff", resamples=options.resamples)
    own = fit(base=start, resamples=0)
    if options.base_law or _OWN_BASE_GAIN * own.objective < published.objective:
        return fit(base=start, resamples=options.resamples)
    chosen = fit(base="muennighoff", resamples=options.resamples)
    rival = RepeatedRival(own.law.rd_star, own.law.rn_star, own.objective, own.base_name)
    return replace(chosen, rivals=(*chosen.rivals, rival)) if own.objective < chosen.objective else chosen


def _on_bound(fit: RepeatedFit) -> Iterator[Notice]:
    if fit.on_bound:
        names = " and ".join(fit.on_bound)
        yield Notice(
            "on-bound", f"The repeated-data law is on a bound of {names}: these runs do not pin it down."
        )


def _rivals(fit: RepeatedFit) -> Iterator[Notice]:
    rivals = []
    for rival in fit.rivals:
        text = f"R*_D = {rival.rd_star:.4g} and R*_N = {rival.rn_star:.4g} reach {rival.objective:.4g}"
        if rival.base_name != fit.base_name:
            text += f" on the table's own surface ({option('base_law', 'fitted')})"
        rivals.append(text)
    if rivals:
        yield Notice(
            "rival-optimum",
            f"The repeated-data constants (objective {fit.objective:.4g}) are not the only ones "
            f"that fit: {'; '.join(rivals)}.",
        )


def short_of_data(analysis: "Analysis") -> bool:
    """Whether runs repeat for want of data, so that only the law that allows for it can be trusted.

    A study with uncapped runs beside its capped ones repeats by choice, and has fits of fresh data.
    """
    by_choice = (
        analysis.runs.family
        and analysis.runs.family.corpus_tokens
        and (analysis.has_surface or analysis.isoflop)
    )
    return bool(analysis.repeated and not by_choice)


@np.errstate(all="ignore")
def with_repeats(basis: Basis) -> Basis:
    """For a limited corpus. A law of fresh data takes the published worth of a repeated token."""
    law = basis.law
    if "unique_tokens" in law.inputs:
        return basis
    if not law.has_best_size:
        raise InputError(f"The runs in {basis.name} are a ladder, which says nothing of repeated data.")
    samples = law.with_values(basis.samples).as_surface().values if basis.samples else {}
    notices = basis.notices
    if basis.name != "muennighoff":
        message = (
            "The worth of a repeated token is Muennighoff et al.'s, measured on other runs than this law's. "
            "A table with a unique_tokens column measures your own."
        )
        notices = (*notices, Notice("borrowed-decay", message))
    return replace(basis, law=RepeatedLaw(law.as_surface()), samples=samples, notices=notices)
