"""`Log`: what one run logged, its settings, and what they say of how it ended."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from ..arrays import Floats
from ..raw.headers import (
    SCORE,
    STEP,
    count_role,
    is_speed,
    loss_merit,
    loss_standing,
    meaning,
    read_header,
    says,
    words,
)
from ..raw.table import RawTable

# A run's settings by name, with nested ones named like model.width.
RunConfig: TypeAlias = dict[str, float | str]
Ending: TypeAlias = Literal["finished", "unfinished", "diverged"]
# From the most exact to the least.
Medium: TypeAlias = Literal[
    "study", "Trainer state", "TensorBoard events", "table", "charts", "printed lines"
]

# The `loss` of a result.json, which is held out and final by its author's word.
STATED_LOSS = "final held-out loss"
_LEARNING_RATE = "lr|learning ?rate"
_LEAST_GROWTH = 0.8  # of a total, as a share of the growth of its steps
MOST_SETTINGS = 1000  # of one run
_MOST_LEVELS = 8  # of nested settings
_LONGEST_TEXT = 500


class Series(NamedTuple):
    steps: Floats  # rising
    values: Floats

    def at(self, step: float) -> float | None:
        place = int(np.searchsorted(self.steps, step))
        return float(self.values[place]) if place < len(self.steps) and self.steps[place] == step else None

    def ending_with(self, step: float, value: float) -> "Series":
        """With this point in place of any at that step or later."""
        earlier = self.steps < step
        return Series(np.append(self.steps[earlier], step), np.append(self.values[earlier], value))


NO_POINTS = Series(np.empty(0), np.empty(0))


@dataclass(frozen=True, kw_only=True)
class Result:
    """A loss, and what else was true at its step. Counts that the log does not give are absent."""

    name: str
    loss: float  # in nats where it was a perplexity; NaN or infinite if the run diverged
    step: float | None  # None if it was stated once training had ended
    counts: dict[str, float]  # of `params`, `embedding_params`, `tokens` and `flops`
    metrics: dict[str, float]  # the other held-out losses and scores

    @property
    def held_out(self) -> bool:
        return loss_standing(self.name).held_out


@dataclass(frozen=True, kw_only=True, eq=False)
class Log:
    series: dict[str, Series] = field(default_factory=dict)  # under the trainer's own names
    summary: dict[str, float] = field(default_factory=dict)  # stated at the end, with no step of its own
    settings: RunConfig = field(default_factory=dict)
    step_name: str | None = "step"  # None if the log has no steps, and its points are merely numbered
    reached: float = 0  # the furthest step, where the log shows more than its losses do
    planned: float | None = None  # steps, where the log itself says
    finished: bool | None = None  # the trainer's own word
    restarted: bool = False  # some of its steps were logged again, in another attempt
    named_losses: Collection[str] = ()
    notes: tuple[str, ...] = ()  # what a user should know of how it was read

    def is_loss(self, name: str) -> bool:
        return is_loss(name, self.named_losses)

    def best_loss(self, names: Collection[str]) -> str | None:
        """The one that stands for the run: held out if any is, and with the plainest name."""

        def merit(name: str) -> tuple[object, ...]:
            first = name.casefold() in self.named_losses or name == STATED_LOSS
            return first, loss_merit(name), -len(words(name).split())

        return max(filter(self.is_loss, names), key=merit, default=None)

    @cached_property
    def held_out(self) -> str | None:
        """The name of its held-out loss."""
        return self.best_loss([name for name in self.series if loss_standing(name).held_out])

    @cached_property
    def training(self) -> str | None:
        """The name of its training loss."""
        return self.best_loss([name for name in self.series if not loss_standing(name).held_out])

    @property
    def main_loss(self) -> str | None:
        """The name of its held-out loss, or failing that of its training loss."""
        return self.held_out or self.training

    @property
    def losses(self) -> list[Series]:
        """The held-out and the training loss, as far as it has them."""
        return [self.series[name] for name in (self.held_out, self.training) if name]

    @property
    def learning_rate(self) -> Series | None:
        names = [name for name in self.series if says(name, _LEARNING_RATE)]
        return self.series[min(names, key=len)] if names else None

    @property
    def has_loss(self) -> bool:
        return bool(self.losses or self.best_loss(self.summary))

    @property
    def first_step(self) -> float:
        return min((float(series.steps[0]) for series in self.losses), default=0)

    @cached_property
    def last_step(self) -> float:
        names = (name for name in self.series if self.is_loss(name) and loss_standing(name).current)
        return max([self.reached, *(float(self.series[name].steps[-1]) for name in names)])

    @property
    def planned_steps(self) -> float | None:
        return self.planned or find_setting(self.settings, "steps")

    @property
    def longest_gap(self) -> float:
        """The most steps that it ever went without logging a loss."""
        steps = np.sort(np.concatenate([[0], *(series.steps for series in self.losses)]), kind="stable")
        return float(np.diff(steps).max(initial=0))

    def stops_before(self, steps: float) -> bool:
        """Whether it would have logged again on the way there. One that logged only its start cannot say."""
        if self.step_name is None or self.last_step <= 1:
            return False
        return steps - self.last_step > max(self.longest_gap, 1)

    @cached_property
    def ending(self) -> Ending:
        """A run is finished unless the log shows otherwise."""
        result = self.result()
        if result and not math.isfinite(result.loss):
            return "diverged"
        if result and self.training:
            steps, values = self.series[self.training]
            if not math.isfinite(values[-1]) and (result.step is None or steps[-1] > result.step):
                return "diverged"
        if self.finished is not None:
            return "finished" if self.finished else "unfinished"
        return "unfinished" if self.stops_before(self.planned_steps or 0) else "finished"

    def result(self) -> Result | None:
        """Its last held-out loss, or failing that its last training loss."""
        logged, stated = self.main_loss, self.closing_loss
        if stated:
            name, value, step = stated, self.summary[stated], self.summary_step
        elif logged:
            name, value, step = logged, self.series[logged].values[-1], float(self.series[logged].steps[-1])
        else:
            return None
        at = self.last_step if step is None else step
        measures = {key: series.at(at) for key, series in self.series.items() if self._is_measure(key)}
        others = {key: x for key, x in measures.items() if x is not None} | self.summary
        counts = self.counts_at(step, with_summary=bool(stated) or at >= self.last_step - 1)
        return Result(
            name=name,
            loss=in_nats(name, float(value)),
            step=step if self.step_name or at < self.last_step else None,
            counts=counts,
            metrics={key: x for key, x in others.items() if key != name and self._is_metric(key, x)},
        )

    def _is_measure(self, name: str) -> bool:
        return (self.is_loss(name) and loss_standing(name).held_out) or says(name, f"{SCORE}|score|f1|em")

    def _is_metric(self, name: str, value: float) -> bool:
        is_count = read_header(name).role not in (None, "loss") or says(name, STEP)
        return math.isfinite(value) and not is_count

    @property
    def summary_step(self) -> float | None:
        return next((value for name, value in self.summary.items() if says(name, STEP)), None)

    @cached_property
    def closing_loss(self) -> str | None:
        """The summary's loss, unless the series has one that is as late and as good."""
        stated, logged = self.best_loss(self.summary), self.main_loss
        if not stated or not logged:
            return stated
        if loss_standing(stated) < loss_standing(logged):
            return None
        steps, values = self.series[logged]
        if self.summary_step is not None and self.summary_step < steps[-1] - 1:
            return None
        end = max(self.last_step, self.planned_steps or 0)
        if loss_standing(stated) == loss_standing(logged) and steps[-1] >= end - 1:
            return stated if stated == STATED_LOSS else None
        # Many scripts end by repeating their last evaluation, however old. Near the end, chance does too.
        old = steps[-1] < 0.98 * end or stated != STATED_LOSS
        return None if old and _same_digits(self.summary[stated], float(values[-1])) else stated

    def counts_at(self, step: float | None, with_summary: bool = True) -> dict[str, float]:
        """With no step, those at the end of training."""
        counts = stated_counts(self.settings)
        end = max(self.last_step, self.planned_steps or 0)
        for role in ("tokens", "flops"):
            if role in counts and step is not None and end > step + 1:  # a setting is the whole run's
                counts[role] *= step / end
            total = self.total(role)
            if total:
                at = step
                if at is None:
                    goes_further = end > self.last_step + 1 and not self.stops_before(end)
                    at = end if goes_further else self.last_step
                counts[role] = float(total_at(total, np.array([at]))[0])
        summary = stated_counts(self.summary)
        if not with_summary:
            summary = {role: count for role, count in summary.items() if role.endswith("params")}
        return counts | summary

    def total(self, role: str) -> Series | None:
        """Its running count of "tokens" or "flops"."""
        names = [name for name in self.series if read_header(name).role == role and self.is_total(name)]
        names = [name for name in names if read_header(name).certainty == "named"]
        if names:
            name = max(names, key=lambda name: (says(name, "seen|total|trained|consumed"), -len(name)))
            return Series(self.series[name].steps, self.series[name].values * read_header(name).scale)
        each = find_setting(self.settings, "tokens_per_step")
        if role == "tokens" and each and self.step_name:
            return Series(np.array([0.0, 1.0]), np.array([0.0, each]))
        return None

    def is_total(self, name: str) -> bool:
        """Whether a series grows as its steps do, and so is no rate and no size of one batch."""
        steps, values = self.series[name]
        if not (np.isfinite(values).all() and values[-1] > 0):
            return False
        if len(steps) < 3 and is_speed(name):
            return False
        if len(steps) == 1:
            return True
        if (np.diff(values) < 0).any() or values[-1] == values[0]:
            return False
        if self.step_name is None:
            return True
        middle = min(int(np.searchsorted(steps, steps[-1] / 2)), len(steps) - 2)
        growth = (steps[-1] + 1) / (steps[middle] + 1)
        return bool(values[-1] - values[middle] >= _LEAST_GROWTH * (growth - 1) * values[middle])

    def with_settings(self, settings: Mapping[str, float | str]) -> "Log":
        """What the log says itself wins."""
        return replace(self, settings={**settings, **self.settings}) if settings else self

    def with_summary(self, summary: Mapping[str, float]) -> "Log":
        """These win. A loss among them replaces the summary's own, and its step."""
        replaced = self.best_loss(summary) is not None
        kept = {name: x for name, x in self.summary.items() if not (replaced and says(name, STEP))}
        return replace(self, summary={**kept, **summary})

    @property
    def points(self) -> int:
        return max((len(series.steps) for series in self.series.values()), default=1)

    def thinned(self, most: int) -> "Log":
        """Each series cut evenly to `most` points or fewer, keeping its end."""
        series = {}
        for name, (steps, values) in self.series.items():
            stride = -math.ceil(len(steps) / most)
            series[name] = Series(steps[::stride][::-1].copy(), values[::stride][::-1].copy())
        return replace(self, series=series)


@dataclass(frozen=True, kw_only=True)
class Part:
    """What was found in a file or a folder: one run's log, or a table."""

    content: Log | RawTable
    medium: Medium = "table"
    path: Path | None = None  # a file; or the folder of a study, of a Trainer or of events
    sha256: str | None = None
    label: str = ""  # among several runs in its file
    attempts: int = 1
    settings: RunConfig = field(default_factory=dict)  # beside a table of one row

    @property
    def log(self) -> Log | None:
        return self.content if isinstance(self.content, Log) else None

    @property
    def is_file(self) -> bool:
        """Whether its run is named by a file, as those of a Trainer, of events and of a study are not."""
        return self.medium in ("table", "printed lines")

    def run_name(self, name: str) -> str:
        """Given the name of its file or folder."""
        return f"{name} {self.label}".strip()


def most_exact_first(parts: Iterable[Part]) -> list[Part]:
    return sorted(parts, key=lambda part: get_args(Medium).index(part.medium))


def is_loss(name: str, named: Collection[str]) -> bool:
    header = read_header(name)
    return (header.role == "loss" and header.certainty == "named") or name.casefold() in named


def in_nats(name: str, value: float) -> float:
    if not read_header(name).perplexity:
        return value
    return math.log(value) if value > 0 else math.nan


def total_at(total: Series, steps: Floats) -> Floats:
    """Tokens or FLOPs at these steps, taken to grow evenly between and beyond those logged."""
    x, y = total
    if x[-1] <= 0:  # logged once, at the start, so the whole run's
        return np.asarray(y[-1] * (steps / steps[-1] if steps[-1] > 0 else np.ones(len(steps))))
    if x[0] > 0:
        x, y = np.append(0, x), np.append(0, y)
    beyond = np.maximum(steps - x[-1], 0) * (y[-1] - y[-2]) / (x[-1] - x[-2])
    return np.asarray(np.interp(steps, x, y) + beyond)


def _same_digits(first: float, second: float) -> bool:
    """Whether one is the other as it would be printed, or stored in single precision."""
    roundings = (
        round(x, digits) == y for digits in range(2, 7) for x, y in ((first, second), (second, first))
    )
    return math.isclose(first, second, rel_tol=1e-6) or any(roundings)


def flatten(value: Any) -> RunConfig:
    """The numbers and text in nested mappings, named like model.width."""
    settings: RunConfig = {}
    waiting = [("", value, 0)] if isinstance(value, dict) else []
    for name, item, level in waiting:
        if isinstance(item, dict) and "value" in item and item.keys() <= {"value", "desc"}:  # W&B's
            item = item["value"]
        if isinstance(item, dict):
            inner = [key for key in item if level < _MOST_LEVELS and not str(key).startswith("_")]
            inner = inner[: max(0, 5 * MOST_SETTINGS - len(waiting))]
            waiting += [(f"{name}.{key}".removeprefix(".").strip(), item[key], level + 1) for key in inner]
        elif len(settings) < MOST_SETTINGS:
            setting = as_setting(item)
            if setting is not None:
                settings[name] = setting
    return settings


def as_setting(value: Any) -> float | str | None:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, int | float | str) or value in ("", "null", "None", "~"):
        return None
    try:
        return str(value) if re.match(r"0\d", str(value)) else float(value)  # 007 is a name
    except (ValueError, OverflowError):
        return str(value)[:_LONGEST_TEXT].encode(errors="replace").decode()


def find_setting(settings: Mapping[str, float | str], wanted: str) -> float | None:
    """The run's "steps" or "tokens_per_step", if its settings agree on that."""
    values = {value for name, value in settings.items() if meaning(name) == wanted}
    numbers = [value for value in values if not isinstance(value, str) and 1 <= value < math.inf]
    return numbers[0] if len(numbers) == 1 else None


def stated_counts(values: Mapping[str, float | str]) -> dict[str, float]:
    """The `params` (all that a token uses, where that is known), `embedding_params`, `tokens` and `flops`."""

    def merit(name: str) -> tuple[bool, ...]:
        said = words(name).split()
        whole = read_header(name).count != "non-embedding"
        return name == count_role(name), "active" in said or "activated" in said, whole, "total" in said

    counts: dict[str, float] = {}
    partial = False
    for name in sorted((name for name in values if count_role(name)), key=merit):  # so that the best is last
        role, value = count_role(name), values[name]
        if isinstance(value, str) or not value or not math.isfinite(value):
            continue
        if role in ("params", "embedding_params", "tokens", "flops"):
            counts[role] = value * read_header(name).scale
        if role == "params":
            partial = read_header(name).count == "non-embedding"
    if partial and "embedding_params" in counts:
        counts["params"] += counts["embedding_params"]
    return counts
