"""A run table as the fits see it: its plain rows, their budgets, and what a token costs."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .arrays import Floats, Interval, Ints, measures
from .errors import InputError
from .findings import COUNT_NAMES, rounded
from .models.family import Family, StudyFamily, family_of
from .models.flops import FlopCount
from .solver.estimates import Objective, check_choice, check_resamples
from .solver.forms import PRESETS

if TYPE_CHECKING:
    import pandas as pd

    from .tables.table import RunTable

ValleyMethod = Literal["local", "parabola", "spline"]
ValleyResampling = Literal["noise", "runs"]

AHEAD = 10  # advice is for this multiple of the largest budget
UNVARIED = 0.02  # in ln N or ln D: counts that span less than this do not vary
OFF_LINE = 0.1  # in ln D: runs that are all this near one line in ln N are a ladder
BUDGET_TOLERANCE = 0.15  # in ln C: runs further apart than this never share a budget


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """`analyze` explains each."""

    resamples: int
    seed: int
    objective: Objective
    tied: bool
    E: float | None
    valley_method: ValleyMethod
    valley_resampling: ValleyResampling
    base_law: str | None
    hold_out: tuple[str, ...] = ()

    def check(self, frame: "pd.DataFrame") -> None:
        check_resamples(self.resamples, self.seed)
        check_choice("objective", self.objective, Objective)
        check_choice("The valley method", self.valley_method, ValleyMethod)
        check_choice("The valley resampling", self.valley_resampling, ValleyResampling)
        lowest = frame["loss"].min() if len(frame) else math.inf
        if self.E is not None and not 0 <= self.E < lowest:
            raise InputError(f"A fixed E must be at least 0 and below the lowest loss, {lowest:.6g}.")
        if self.base_law not in (None, "fitted", *PRESETS):
            raise InputError(f"The base law is fitted or one of {', '.join(PRESETS)}; not {self.base_law!r}.")


@dataclass(frozen=True, eq=False)
class Runs:
    table: "RunTable" = field(repr=False)
    options: FitOptions
    plain_rows: "pd.DataFrame" = field(repr=False)  # those that no `Kind` keeps for a law of its own
    contradicted: tuple[int, ...] = ()  # the rows of the table that the others contradict

    @cached_property
    def rows(self) -> "pd.DataFrame":
        """What a fit takes, unless it is robust by itself."""
        return self._without_contradicted(self.plain_rows)

    @cached_property
    def frame(self) -> "pd.DataFrame":
        """The same for a kind of law, whose own rows are among these."""
        return self._without_contradicted(self.table.frame)

    def _without_contradicted(self, frame: "pd.DataFrame") -> "pd.DataFrame":
        return frame[~frame["row"].isin(self.contradicted)] if self.contradicted else frame

    @property
    def name(self) -> str:
        return str(self.table.source.get("name", "your runs"))

    @cached_property
    def measured(self) -> list[str]:
        """Which of "params", "tokens" and "flops" the table gives: all, or just one."""
        return [name for name in COUNT_NAMES if self.table.frame[name].notna().all()]

    @property
    def has_sizes_and_tokens(self) -> bool:
        return "params" in self.measured and "tokens" in self.measured

    @cached_property
    def family(self) -> Family | None:
        return family_of(self.table)

    @cached_property
    def cost(self) -> FlopCount:
        """FLOPs per token. A study's follow its family of models beyond the sizes that it trained."""
        known = self.family.flop_count() if isinstance(self.family, StudyFamily) else None
        return FlopCount.of_runs(self.table.frame, known)

    @cached_property
    def ranges(self) -> dict[str, Interval]:
        """The least and the most of each count, and of tokens per parameter."""
        frame = self.frame
        columns: dict[str, Floats] = {
            x: frame[x].to_numpy() for x in ("flops", "params", "tokens") if x in self.measured
        }
        if len(columns) == 3:
            columns["tokens_per_param"] = columns["tokens"] / columns["params"]
        return {name: (float(x.min()), float(x.max())) for name, x in columns.items()}

    @property
    def next_budget(self) -> float:
        return rounded(AHEAD * self.table.frame["flops"].max(), 2)

    @property
    def curves(self) -> "pd.DataFrame":
        """The points along the plain rows' loss curves."""
        curves = self.table.curves
        if curves is None:
            return self.rows
        others = set(self.table.frame["run"]) - set(self.rows["run"])
        return curves[~curves["run"].isin(others)]


def final_rows(frame: "pd.DataFrame") -> "pd.DataFrame":
    """Each run's last checkpoint."""
    return frame.sort_values("tokens", kind="stable").drop_duplicates("run", keep="last").sort_index()


def resampling_groups(frame: "pd.DataFrame") -> Ints:
    """Equal numbers for the rows that a bootstrap draws together: a trunk's, else a run's."""
    names = frame["trunk"].fillna(frame["run"]) if "trunk" in frame else frame["run"]
    return names.factorize()[0]


def group_budgets(C: Floats, tolerance: float = BUDGET_TOLERANCE) -> list[Ints]:
    """The rows of each budget, from the smallest budget up.

    Measured FLOPs never quite agree, since a run takes a whole number of steps.
    The fullest window of ln C becomes a budget, then the fullest of what is left, and so on. Joining
    neighbours instead would chain the scattered runs between two budgets into one.
    """
    order = C.argsort(kind="stable")
    logs = np.log(C[order])
    ends = logs.searchsorted(logs + tolerance, side="right")
    budgets, gaps = [], [(0, C.size)]
    while gaps:
        low, high = gaps.pop()
        if low < high:
            stops = np.minimum(ends[low:high], high)
            # Among equally full windows, the tightest.
            fullness = stops - np.arange(low, high) - (logs[stops - 1] - logs[low:high])
            start = low + int(fullness.argmax())
            stop = int(stops[start - low])
            budgets.append((start, stop))
            gaps += [(low, start), (stop, high)]
    return [order[start:stop] for start, stop in sorted(budgets)]


def variable_of(rows: "pd.DataFrame") -> Any:
    """None where N and D vary apart. Else the one of "params", "tokens" and "flops" that the loss follows."""
    N, D, C, _ = (np.log(x) for x in measures(rows))
    if np.isnan(N + D).all():
        return next(name for name, x in (("params", N), ("tokens", D), ("flops", C)) if not np.isnan(x).all())
    if min(np.ptp(N), np.ptp(D)) < UNVARIED:
        return "params" if np.ptp(N) > np.ptp(D) else "tokens"
    N, D = N - N.mean(), D - D.mean()
    return "flops" if np.abs(D - (N @ D) / (N @ N) * N).max() < OFF_LINE else None
