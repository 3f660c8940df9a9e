"""Runs that share a size and a token count. Seeds all stay, and of tuning trials the best."""

import re

import numpy as np
import pandas as pd

from ...arrays import Floats, Ints, Mask
from ...errors import option
from ...raw.headers import says, words
from ...raw.numbers import numeric_columns, read_numbers
from ...raw.table import listed
from ..groups import chains, count_groups, group, last_rows, ranges, varies_within
from ..reading import Reading
from ..table import TuningTrials
from .runs import Runs, seed_column
from .settings import Settings

# The settings that get a law, and words that make a column something else: the rate's floor, a card's share.
_SETTINGS = {
    "lr": (r"(?:max|peak|base)?lr|learning ?rate|eta", r"min\w*|final|end|decay|warm ?up|ratio|schedule\w*"),
    "batch_size": (r"g?bs|bsz|batch(?:size)?", r"micro\w*|mini|device|gpu|warm ?up"),
    "weight_decay": (r"wd|weight ?decay", "ratio"),
}
_CONTEXT = r"seq(?:uence)? ?len(?:gth)?|context|ctx|block size"
_MOST_SEQUENCES = 30_000  # a typical batch above this is in tokens


class Trials:
    """The runs in use, each seen at its last checkpoint. Every array here has one entry a run."""

    def __init__(
        self, reading: Reading, runs: Runs, settings: Settings, chosen: dict[str, list[str]]
    ) -> None:
        self.reading, self.runs, self.settings = reading, runs, settings
        values, rows = reading.values, np.flatnonzero(reading.used)
        self.rows = rows[last_rows(group(runs.of_row[rows]), reading.progress[rows]) == np.arange(len(rows))]
        self._codes: dict[str, Ints] = {}
        self.loss = values["loss"][self.rows]
        self.seeds = self.codes(seed) if (seed := seed_column(reading.raw)) else np.zeros_like(self.rows)
        # The experiments that the user has pooled. A filter on the runs' own names makes none.
        few = max(2, len(self.rows) / 2)
        pooled = [name for name in chosen if chosen[name] == ["*"] or count_groups(self.codes(name)) <= few]
        self.experiment = group(np.zeros_like(self.rows), *map(self.codes, pooled))
        sizes = [values[role][self.rows] for role in ("params", "unique_tokens", "experts") if role in values]
        # Equal numbers for equal size and tokens, and in `setting` for equal tuned settings as well.
        self.point = _alike(group(self.experiment, *sizes), reading.progress[self.rows], 1.01)
        self.setting, self.varied = self.point, []
        for name in settings.tuned if count_groups(self.point) < len(self.rows) else ():
            if varies_within(self.point, value := self._tuned(name)):
                self.setting = group(self.setting, value)
                self.varied.append(name)

    def codes(self, name: str) -> Ints:
        if name not in self._codes:
            self._codes[name] = group(self.reading.raw.codes(name)[self.rows])
        return self._codes[name]

    def _tuned(self, name: str) -> Floats | Ints:
        """Each run's value of a setting. Logged schedules are compared at one point that all have passed."""
        values, progress = read_numbers(self.reading.raw, name, small=True).values, self.reading.progress
        run = np.full(count_groups(self.runs.of_row), -1)
        run[self.runs.of_row[self.rows]] = np.arange(len(self.rows))
        run = run[self.runs.of_row]
        known = (run >= 0) & np.isfinite(values)
        low, high = (np.full(len(self.rows), np.nan) for _ in range(2))
        np.fmin.at(low, run[known], values[known])
        np.fmax.at(high, run[known], values[known])
        if not (low < high).any():
            return high
        share = progress[known] / progress[self.rows][run[known]]
        start = np.ones(len(self.rows))
        np.fmin.at(start, run[known], share)
        at = np.maximum(ranges(self.point, np.where(np.isnan(high), 0, start))[1][self.point], 0.5)
        # The runs lie end to end on one axis, so that one call interpolates them all.
        axis = 2 * run[known] + np.fmin(share, 1)
        end = ranges(run[known], np.fmin(share, 1))[1]
        at = np.fmin(at, np.pad(end, (0, len(at) - len(end))).clip(0))
        order = np.argsort(axis)
        value = np.interp(2 * np.arange(len(at)) + at, axis[order], values[known][order])
        return _alike(self.point, np.where(np.isnan(high), 0, value), 1.15)

    def keep_best(self) -> None:
        """At each point keep the setting with the lowest loss, averaged over its seeds."""
        point, setting, runs = self.point, self.setting, self.runs.of_row
        if not self.varied:
            return
        mean = (np.bincount(setting, self.loss) / np.bincount(setting))[setting]
        lowest = mean == ranges(point, mean)[0][point]
        kept = setting == ranges(point, np.where(lowest, setting, np.nan))[0][point]
        beaten = np.zeros(count_groups(runs), bool)
        beaten[runs[self.rows[~kept]]] = True
        reason = f"a run of the same size and tokens did better with another {' or '.join(self.varied)}"
        self.reading.drop(beaten[runs], reason)
        message = (
            f"Runs of the same size and tokens differ in {listed(self.varied)}. The best setting of each "
            f"was kept ({kept.sum():,} of {len(kept):,} runs); seeds of one setting all stay."
        )
        self.reading.note("best-trial", message)

    def tuning(self, launched: Mask) -> TuningTrials | None:
        """The trials, for laws of their settings. `launched` includes the rows whose runs then diverged."""
        raw, values = self.reading.raw, self.reading.values
        columns = {}
        for setting, (pattern, unless) in _SETTINGS.items():
            names = [x for x in self.settings.tuned if says(x, pattern) and not says(x, unless)]
            if names:
                columns[setting] = min(names, key=lambda x: (x not in self.varied, len(x)))
        if not set(columns.values()) & set(self.varied):
            return None
        peaks = {}  # of each run, since a logged rate follows its schedule
        for setting, name in columns.items():
            peaks[setting] = np.full(count_groups(self.runs.of_row), np.nan)
            np.fmax.at(peaks[setting], self.runs.of_row, read_numbers(raw, name, small=True).values)

        def table(rows: Ints) -> pd.DataFrame:
            counts = {name: values[name][rows] for name in ("params", "tokens")}
            return pd.DataFrame(counts | {name: x[self.runs.of_row[rows]] for name, x in peaks.items()})

        finished = table(self.rows).assign(point=self.point, loss=self._steadiest_loss())
        failed = launched & ~np.isfinite(values["loss"]) & (self.runs.last == np.arange(len(raw)))
        failed &= ~np.isin(self.runs.of_row, self.runs.of_row[self.rows])
        points = finished[["params", "tokens", "point"]].drop_duplicates(["params", "tokens"])
        diverged = table(np.flatnonzero(failed)).merge(points).assign(loss=np.inf)
        frame = pd.concat([finished, diverged], ignore_index=True) if len(diverged) else finished
        unit, context = self._batch_unit(columns.get("batch_size"), finished)
        return TuningTrials(frame=frame, columns=columns, batch_unit=unit, context=context)

    def _steadiest_loss(self) -> Floats:
        """A last step's loss is that of one batch, whose luck outweighs the tuning."""
        raw, chosen = self.reading.raw, self.reading.found["loss"].name
        for name in () if self.reading.asked["loss"] else self.reading.other_columns():
            if re.sub(r" ?\bsmooth(?:ed)?\b ?", "", words(name)) == words(chosen) != words(name):
                smooth: Floats = read_numbers(raw, name, small=True).values[self.rows]
                if abs(np.median(smooth / self.loss) - 1) < 0.1:
                    self.reading.note("best-trial", f"The laws of the settings are fitted to {name!r}.")
                    return smooth
        return np.asarray(self.loss)

    def _batch_unit(self, column: str | None, trials: pd.DataFrame) -> tuple[str, int | None]:
        """What a batch counts, and a sequence's length: from its column, or as tokens / (steps × batch)."""
        raw, numeric = self.reading.raw, numeric_columns(self.reading.raw)
        others = {
            name: read_numbers(raw, name, small=True).values[self.rows]
            for name in self.reading.other_columns()
            if name in numeric and name != column
        }
        lengths = [x for name, x in others.items() if says(name, _CONTEXT)]
        in_tokens = False
        if column:
            batch = trials["batch_size"]
            in_tokens = says(column, "tokens?|toks?") or batch.median() > _MOST_SEQUENCES
            if not in_tokens:
                with np.errstate(all="ignore"):
                    lengths += [(trials["tokens"] / batch).to_numpy() / steps for steps in others.values()]
        steady = (x for x in lengths if 8 <= x.min() <= x.max() < min(1.02 * x.min(), 2**21))
        context = next((round(float(np.median(x))) for x in steady), None)
        return "tokens" if in_tokens else "sequences", context

    def describe_replicates(self) -> None:
        kept = self.reading.used[self.rows]
        same = group(self.setting[kept], self.reading.progress[self.rows[kept]], self.seeds[kept])
        if repeats := int((np.bincount(same)[same] > 1).sum()):
            names = [*self.settings.labels, *self.settings.numbers]
            names = [name for name in names if varies_within(same, self.codes(name)[kept])]
            message = (
                f"{repeats:,} runs share their size and tokens with another, and no seed or tuned setting "
                f"tells them apart{f', though some differ in {listed(names)}' * bool(names)}. They were kept "
                f"as replicates. If they are different experiments, choose one with {option('where')}."
            )
            self.reading.note("replicates", message)


def _alike(groups: Ints, values: Floats, factor: float) -> Ints:
    """Divide `groups` by value, where values within `factor` are one: batch sizes round the token count."""
    if count_groups(groups) == len(groups):
        return groups
    near = chains(groups, values, factor)
    # A dense ladder chains from each value to the next, and is no single point.
    low, high = ranges(near, values)
    return group(near, np.where((high > factor * low)[near], values, 0))
