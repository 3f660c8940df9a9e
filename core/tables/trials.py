"""Which of the usable runs the laws get, and their frame: every seed, the best tuning trial, a run's end."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..arrays import Floats, Ints, Mask
from ..errors import option
from ..findings import counted, format_flops
from ..laws.score_columns import is_score
from ..laws.tuning import SETTING_NAMES
from ..raw.headers import read_header, says, words
from ..raw.table import listed, read_numbers
from .batches import context_of, whole_batch
from .reading import Reading, alike, count_groups, group, last_rows, ranges, typical, varies_within
from .rows import OtherColumns, RunIndex, evenly_spaced, seed_column
from .table import MEASURES, TuningTrials

# The settings that get a law beside the batch, and words that make a column something else: the rate's floor.
_SETTINGS_WITH_LAWS = {
    "lr": (r"(?:max|peak|base)?lr|learning ?rate|eta", r"min\w*|final|end|decay|warm ?up|ratio|schedule\w*"),
    "weight_decay": (r"wd|weight ?decay", "ratio"),
}
_SAME_TOKENS = 1.01  # token counts within this factor are one, since batch sizes round them
_SAME_SETTING = 1.15  # and so are the values of a logged schedule, which are interpolated
Checkpoints = Literal["final", "all"]
_NEAR = 1.5  # a run further than this from its budget did not spend it
_EMPTY = pa.scalar("")
_NULL = pa.scalar(None, pa.string())


class Trials:
    """The runs in use, each seen at its last checkpoint. Every array here has one entry a run."""

    def __init__(
        self, reading: Reading, runs: RunIndex, other: OtherColumns, chosen: dict[str, list[str]]
    ) -> None:
        self.reading = reading
        self.runs = runs
        self.other = other
        used = np.flatnonzero(reading.used)
        is_last = last_rows(group(runs.of_row[used]), reading.progress[used]) == np.arange(len(used))
        self.rows: Ints = used[is_last]
        self._codes: dict[str, Ints] = {}
        self.loss = reading.values["loss"][self.rows]
        seed = seed_column(reading.raw)
        self.seeds = self.codes(seed) if seed else np.zeros_like(self.rows)
        # The experiments that the user has pooled. A filter on the runs' own names makes none.
        few = max(2, len(self.rows) / 2)
        pooled = [name for name in chosen if chosen[name] == ["*"] or count_groups(self.codes(name)) <= few]
        self.experiment = group(np.zeros_like(self.rows), *map(self.codes, pooled))
        sizes = [values[self.rows] for values in (reading.values["params"], *reading.law_values())]
        # Equal numbers for equal size and tokens, and in `setting` for equal tuned settings as well.
        self.point = alike(group(self.experiment, *sizes), reading.progress[self.rows], _SAME_TOKENS)
        self.setting = self.point
        self.varied: list[str] = []  # the tuned settings that differ at some point
        if count_groups(self.point) < len(self.rows):
            for name in other.tuned:
                value = self._tuned(name)
                if varies_within(self.point, value):
                    self.setting = group(self.setting, value)
                    self.varied.append(name)

    @property
    def kept_rows(self) -> Ints:
        """The last rows of the runs that are still in use."""
        return self.rows[self.reading.used[self.rows]]

    def differ_in(self, name: str, among: Mask | None = None) -> bool:
        """Whether runs that the user has not pooled differ in a column, where it applies to them."""
        runs = np.ones(len(self.rows), bool) if among is None else among
        for column in self.reading.law_columns():
            if name in column.settings and column.blank is not None:
                runs = runs & (self.reading.values[column.name][self.rows] > column.blank)
        if runs.all():
            return varies_within(self.experiment, self.codes(name))
        return varies_within(group(self.experiment[runs]), self.codes(name)[runs])

    def codes(self, name: str) -> Ints:
        if name not in self._codes:
            self._codes[name] = group(self.reading.raw.codes(name)[self.rows])
        return self._codes[name]

    def numbers(self, name: str) -> Floats:
        return np.asarray(read_numbers(self.reading.raw, name, small=True).values[self.rows])

    def _tuned(self, name: str) -> Floats | Ints:
        """Each run's value of a setting. Logged schedules are compared at one point that all have passed."""
        values = read_numbers(self.reading.raw, name, small=True).values
        progress = self.reading.progress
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
        return alike(self.point, np.where(np.isnan(high), 0, value), _SAME_SETTING)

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

    def tuning(self) -> TuningTrials | None:
        """The trials, for laws of their settings, with those that diverged."""
        raw, values = self.reading.raw, self.reading.values
        if not self.varied:
            return None
        tuned = sorted(self.other.tuned, key=lambda name: (name not in self.varied, len(name)))
        columns, settings = {}, {}
        for setting, (pattern, unless) in _SETTINGS_WITH_LAWS.items():
            name = next((x for x in tuned if says(x, pattern) and not says(x, unless)), None)
            if name:
                columns[setting], settings[setting] = name, read_numbers(raw, name, small=True).values
        batch = whole_batch(self.reading, tuned, self.rows, self.point)
        if not {*columns.values(), *(batch.columns if batch else ())} & {*self.varied}:
            return None
        if batch:
            columns["batch_size"], settings["batch_size"] = batch.name, batch.values
            self.reading.notices += batch.notices
        columns = {setting: columns[setting] for setting in SETTING_NAMES if setting in columns}
        peaks = {}  # of each run, since a logged rate follows its schedule
        for setting in columns:
            peaks[setting] = np.full(count_groups(self.runs.of_row), np.nan)
            np.fmax.at(peaks[setting], self.runs.of_row, settings[setting])

        def table(rows: Ints) -> pd.DataFrame:
            counts = {name: values[name][rows] for name in ("params", "tokens")}
            return pd.DataFrame(counts | {name: x[self.runs.of_row[rows]] for name, x in peaks.items()})

        finished = table(self.rows).assign(point=self.point, loss=self._steadiest_loss())
        failed = self.runs.launched & ~np.isfinite(values["loss"]) & (self.runs.last == np.arange(len(raw)))
        failed &= ~np.isin(self.runs.of_row, self.runs.of_row[self.rows])
        points = finished[["params", "tokens", "point"]].drop_duplicates(["params", "tokens"])
        diverged = table(np.flatnonzero(failed)).merge(points).assign(loss=np.inf)
        frame = pd.concat([finished, diverged], ignore_index=True) if len(diverged) else finished
        unit, context = batch.unit if batch else "sequences", context_of(self.reading, batch, self.rows)
        return TuningTrials(frame=frame, columns=columns, batch_unit=unit, context=context)

    def _steadiest_loss(self) -> Floats:
        """The smoothed loss if there is one: the noise of a last step's one batch hides the tuning."""
        if self.reading.asked["loss"]:
            return np.asarray(self.loss)
        chosen = self.reading.found["loss"].name
        for name in self.reading.other_columns():
            if re.sub(r" ?\bsmooth(?:ed)?\b ?", "", words(name)) == words(chosen) != words(name):
                smooth = self.numbers(name)
                if abs(np.median(smooth / self.loss) - 1) < 0.1:
                    self.reading.note("best-trial", f"The laws of the settings are fitted to {name!r}.")
                    return smooth
        return np.asarray(self.loss)

    def describe_replicates(self) -> None:
        kept = self.reading.used[self.rows]
        same = group(self.setting[kept], self.reading.progress[self.rows[kept]], self.seeds[kept])
        repeats = int((np.bincount(same)[same] > 1).sum())
        if repeats:
            names = [*self.other.labels, *self.other.numbers]
            names = [name for name in names if varies_within(same, self.codes(name)[kept])]
            though = f", though some differ in {listed(names)}" if names else ""
            message = (
                f"{repeats:,} runs share their size and tokens with another, and no seed or tuned setting "
                f"tells them apart{though}. They were kept "
                f"as replicates. If they are different experiments, choose one with {option('where')}."
            )
            self.reading.note("replicates", message)


def mid_schedule(trials: Trials, asked: Checkpoints | None) -> Mask:
    """The rows that are to feed only the envelope.

    Part-way through its schedule a run is worse than one planned to stop there, which bends the exponents.
    """
    reading = trials.reading
    earlier = reading.used.copy()
    earlier[trials.rows] = False
    if not earlier.any():
        return earlier
    finals = trials.kept_rows
    by = f"by {trials.runs.column!r}" if trials.runs.column else "by their size and evenly spaced tokens"
    message = (
        f"The {reading.used.sum():,} rows are checkpoints of {counted(len(finals), 'run')}, told apart {by}. "
    )
    final = asked == "final" if asked else _finals_suffice(reading, trials.runs, finals)
    if final:
        message += "The laws use each run's last, and the envelope all of them. "
        advice = f"With a constant learning rate, give {option('checkpoints', 'all')}. "
    else:
        message += "The laws use all of them. "
        advice = f"The final losses alone ({option('checkpoints', 'final')}) are too few or too alike. "
    if not asked:
        message += advice
    reading.note("checkpoints", f"{message}If each row is a run of its own, give {option('run', 'none')}.")
    return earlier & final


def _finals_suffice(reading: Reading, runs: RunIndex, finals: Ints) -> bool:
    """Whether the runs end at enough sizes, and at token counts that do not merely follow the size."""
    if len(reading.counts) < 2:
        return False
    # Rounded, since a derived count varies in its last digits.
    N, D = (np.log(reading.values[role][finals]).round(2) for role in ("params", "tokens"))
    sizes, points = count_groups(group(N)), count_groups(group(N, D))
    if sizes < 3 or points < 6:
        return False
    # One name a size may be a model's, over separate runs of several lengths.
    of_row, progress = runs.of_row[reading.used], reading.progress[reading.used]
    if points == sizes and not reading.asked["run"] and not evenly_spaced(of_row, progress, 2 * len(finals)):
        return False
    free = D - np.polyval(np.polyfit(N, D, 1), N)
    return bool(np.ptp(np.quantile(free, [0.2, 0.8])) > np.log(1.5))  # a run or two cut short is no design


def settle_budget(reading: Reading, runs: RunIndex, recounted: bool) -> None:
    """Leave `budget` among the values only if it is to be used, and else say why not."""
    found, used = reading.found, reading.used
    if not used.any():
        return
    if "budget" not in found:
        stated = [name for name in reading.other_columns() if read_header(name).role == "budget"]
        stated = [name for name in stated if not reading.raw.blank(name).all()]
        if stated:
            _ignore_budget(
                reading, stated, "there are several" if len(stated) > 1 else "its values are not FLOPs"
            )
        return
    name, budget = found["budget"].name, reading.values.pop("budget")
    if recounted:
        return _ignore_budget(reading, [name], "counted this way, its runs no longer cost the same")
    spent = reading.values["flops"][runs.last]
    off = used & ~((budget > spent / _NEAR) & (budget < spent * _NEAR))
    if off.sum() > used.sum() / 2:
        with np.errstate(all="ignore"):
            ratio = typical((spent / budget)[off])
        why = f"runs typically spent {format_flops(ratio)} times it" if ratio > 0 else "it is mostly blank"
        return _ignore_budget(reading, [name], why)
    reading.values["budget"] = np.where(off, spent, budget)
    if off.any():
        rows = listed((np.flatnonzero(off) + 1).tolist())
        message = f"In rows {rows}, {name!r} is blank or far from the run's FLOPs, which stand in for it."
        reading.note("budget", message)


def _ignore_budget(reading: Reading, names: list[str], why: str) -> None:
    reading.note("budget", f"Runs are grouped by their FLOPs, not by the budget in {listed(names)}: {why}.")


def own_frame(reading: Reading, runs: RunIndex) -> pd.DataFrame:
    """The rows in use, with only the columns whose meaning is known."""
    frame: pd.DataFrame = pa.table(_own_columns(reading, runs)).to_pandas(use_threads=False)
    return frame


def whole_frame(
    reading: Reading,
    runs: RunIndex,
    reserved: Collection[str],
    text: Collection[str] = (),
    left_out: Collection[str] = (),
) -> pd.DataFrame:
    """`own_frame`, and then the table's other columns but those `left_out`.

    One whose name is taken or `reserved` becomes `table_NAME`. Those of `text` never become numbers.
    """
    raw, used, frame = reading.raw, np.flatnonzero(reading.used), _own_columns(reading, runs)
    taken = {*frame, *reserved}
    origins = {role: found.name for role, found in reading.found.items()}
    origins |= {"run": runs.column or "", "seed": "seed", "trunk": "trunk"}
    rows, mark = pa.array(used), reading.found["loss"].numbers.mark
    others = {}
    for name, column in raw.columns.items():
        if name in left_out or (name in frame and origins.get(name) == name):
            continue
        label = name
        while label in taken or label in others or (label != name and label in raw.columns):
            label = f"table_{label}"
        if name in text or column.type == pa.string():
            column = raw.text(name)
        if len(used) < len(raw):
            column = column.take(rows)
        others[label] = column if name in text else typed(column, mark)
        if others[label].type == pa.string() and is_score(name):  # written like 62.1%, or with gaps like n/a
            scores = read_numbers(raw, name, small=True).values[used]
            if np.isfinite(scores).sum() > len(used) / 4:
                others[label] = pa.array(scores)
    whole: pd.DataFrame = pa.table(frame | others).to_pandas(use_threads=False)
    return whole


def _own_columns(reading: Reading, runs: RunIndex) -> dict[str, Any]:
    raw, values, used = reading.raw, reading.values, np.flatnonzero(reading.used)
    frame: dict[str, Any] = {"row": used + 1, "run": runs.names.take(used)}
    frame |= {role: values[role][used] for role in MEASURES}
    if "budget" in values:
        frame["budget"] = values["budget"][used]
    for column in reading.law_columns():
        own = values[column.name][used]
        if column.blank is None:
            if not (own > 0).any():
                continue
            own = np.where(np.isfinite(own) & (own > 0), own, frame["tokens"])
        frame[column.name] = own.astype(column.dtype)
    seed = seed_column(raw)
    if seed:
        frame["seed"] = typed(pc.replace_substring_regex(raw.text(seed).take(used), r"\.0$", ""))
    trunk = next((name for name in raw.names if words(name) in ("trunk", "trunk id", "trunk name")), None)
    if trunk and not raw.blank(trunk)[used].all():
        frame["trunk"] = pc.if_else(raw.blank(trunk)[used], runs.names.take(used), raw.text(trunk).take(used))
    return frame


def typed(column: pa.Array, mark: str | None = None) -> pa.Array:
    """Text as whole numbers or floats, if every cell is one."""
    if column.type != pa.string():
        return column
    start = " ".join(column[:20].to_pylist())
    if re.search(r"(?:^| )0[\dxX]", start):  # 007 is a name
        return column
    filled = pc.if_else(pc.equal(column, _EMPTY), _NULL, column)
    filled = pc.replace_substring(filled, ",", ".") if mark == "," and "," in start else filled
    kinds = [pa.float64()] if "." in start else [pa.int64(), pa.float64()]
    for kind in kinds:
        with suppress(pa.ArrowInvalid):
            filled[:100].cast(kind)  # Arrow is slow to fail on a long column
            return filled.cast(kind)
    return column
