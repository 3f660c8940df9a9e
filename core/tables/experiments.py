"""Refusing a table that mixes experiments.

Each experiment has a law of its own, so neither pooling them nor taking their best gives an answer.
"""

import re

import numpy as np

from ..arrays import Floats, Ints, Mask
from ..errors import InputError, option
from ..raw.headers import says
from ..raw.table import FILE, listed
from .reading import Reading, count_groups, first_rows, group, ranges, typical, varies_within
from .rows import DATA, RECIPES, TUNED
from .trials import Trials

# How a run was trained is a choice of its own, even where it changes together with the model.
_TRAINING_LABELS = ("schedule", "recipe", "optimizer", "cooldown")
_TRIAL_LABELS = rf"{TUNED}|hparams?|hyper\w*|sweep|trial|settings?|config$"
SEED_NOISE = 0.015  # of the loss; runs further apart than this differ in more than their seed
_MOST_EXPERIMENTS = 12
LEAST_F = 25  # the F statistic at which a label's offsets are believed
MOST_RUNS = 2000  # are enough to see a shift in the loss


def refuse_mixtures(trials: Trials) -> None:
    """Raise if a column that the user has not asked about divides the runs into experiments."""
    refuse_experiments(trials, [name for name in trials.other.labels if labels_experiments(trials, name)])
    if count_groups(trials.point) == len(trials.point):
        return
    low, high = ranges(trials.point, trials.loss)
    # While the losses agree, only a number that repeats can be a setting.
    most = len(trials.rows) if np.any(high > (1 + SEED_NOISE) * low) else len(trials.rows) / 2
    numbers = [name for name in trials.other.numbers if count_groups(trials.codes(name)) <= most]
    refuse_experiments(trials, [name for name in numbers if _is_hidden_setting(trials, name)])
    _refuse_families_of_names(trials)


def refuse_shifted_losses(trials: Trials) -> None:
    """Raise if the losses lie on one smooth surface only when a text column shifts them."""
    reading = trials.reading
    if reading.law_columns("data") or count_groups(trials.experiment) != 1:
        return
    kept = np.flatnonzero(on_law_axes(trials))
    kept = kept[:: 1 + len(kept) // MOST_RUNS]
    rows, loss = trials.rows[kept], trials.loss[kept]
    if not trials.other.text or len(rows) < 10 or not loss.all():
        return
    # Like the laws, a sum of one curve in the size and one in the tokens. Dividing makes errors relative.
    axes = law_axes(reading) + reading.law_values("model")
    logs = [np.log(values[rows]) for values in axes]
    smooth = np.hstack([np.vander(x - x.mean(), 4) for x in logs]) / loss[:, None]
    refuse_experiments(trials, [x for x in trials.other.text if _shifts(smooth, loss, trials, kept, x)])


def law_axes(reading: Reading) -> list[Floats]:
    """The parameters and the tokens, or the one count that the table gives."""
    return [reading.values[x] for x in (reading.counts if len(reading.counts) == 1 else ("params", "tokens"))]


def on_law_axes(trials: Trials) -> Mask:
    """The runs in use that lie on those axes. A law of the user's own may not need them to."""
    counts = np.array([values[trials.rows] for values in law_axes(trials.reading)])
    return np.asarray(trials.reading.used[trials.rows] & ((counts > 0) & (counts < np.inf)).all(axis=0))


def labels_experiments(trials: Trials, name: str) -> bool:
    """Whether a label that the user has not asked about tells experiments apart."""
    if not trials.differ_in(name):
        return False
    codes = trials.codes(name)
    if any(name in column.settings for column in trials.reading.law_columns()):
        return True
    models = [values[trials.rows] for values in trials.reading.law_values("model")]
    may_restate_model = models and not says(name, DATA) and name not in _TRAINING_LABELS
    if may_restate_model and not varies_within(group(trials.experiment, *models), codes):
        return False
    if count_groups(codes) > len(codes) / 2:
        return False  # a label for each run
    if says(name, DATA) and not _follows_tokens(trials, codes):
        return True
    if says(name, RECIPES):
        return bool(_divided(trials.point, codes).any()) or _holds_sweeps(
            trials, codes, np.arange(len(codes))
        )
    same = trials.setting if says(name, _TRIAL_LABELS) else trials.point
    return bool(_divided(group(same, trials.seeds), codes).any())


def refuse_experiments(trials: Trials, mixed: list[str]) -> None:
    """Raise if there are any `mixed` columns, each of which tells experiments apart."""
    if not mixed:
        return
    name = max(mixed, key=lambda name: count_groups(trials.codes(name)))
    values = trials.reading.raw.text(name).take(trials.rows).unique().to_pylist()
    others = [other for other in mixed if other != name]
    sized = name in trials.other.numbers and _may_count_parameters(trials, name)
    aside = f"If it counts the parameters that a token uses, give {option('params', name)}. " if sized else ""
    also = f" They also differ in {listed(others)}." if others else ""
    raise InputError(_mixture_message(name, values, aside) + also)


def _refuse_families_of_names(trials: Trials) -> None:
    """Raise if runs of one size and length are far apart, and only the words in their files' names differ."""
    raw = trials.reading.raw
    name = FILE if FILE in raw.columns else trials.runs.column
    if name is None:
        return
    patterns = np.array([re.sub(r"\d+(?:[.e-]+\d+)*[kKmMbB]?", "*", label) for label in raw.labels(name)])
    families = patterns[raw.codes(name)[trials.rows]]
    codes, alike = group(families), group(trials.setting, trials.seeds)
    if not 1 < count_groups(codes) <= _MOST_EXPERIMENTS:
        return
    divided = _divided(alike, codes)
    if not divided.any():
        return
    low, high = ranges(group(alike[divided]), trials.loss[divided])
    if np.mean(high > (1 + SEED_NOISE) * low) >= 0.5:
        raise InputError(_mixture_message(name, list(dict.fromkeys(families.tolist())), ""))


def _shifts(smooth: Floats, loss: Floats, trials: Trials, kept: Ints, name: str) -> bool:
    """Whether an offset for each value of a label explains much of what the smooth surface misses."""
    codes = group(trials.codes(name)[kept])
    kinds = count_groups(codes)
    if not 1 < kinds <= _MOST_EXPERIMENTS or not _holds_sweeps(trials, codes, kept, 3):
        return False
    offsets = (codes[:, None] == np.arange(1, kinds)) * (np.median(loss) / loss[:, None])
    errors = []
    for design in smooth, np.hstack([smooth, offsets]):
        solution, _, rank, _ = np.linalg.lstsq(design, np.ones(len(loss)))
        errors.append(float(np.sum((design @ solution - 1) ** 2)))
    shifts = np.append(0, solution[1 - kinds :])[np.bincount(codes) >= 3]
    explained = errors[0] - errors[1]
    freedom = len(loss) - rank
    significant = freedom >= 3 and explained / (kinds - 1) > LEAST_F * errors[1] / freedom
    return bool(significant and explained > max(errors[1], 1e-5 * len(loss)) and np.ptp(shifts) > SEED_NOISE)


def _mixture_message(name: str, values: list[str], aside: str) -> str:
    return (
        f"The table mixes {len(values)} experiments, each with a law of its own. Column {name!r} tells them "
        f"apart: {listed(values, 12)}. {aside}Choose one, as in {option('where', f'{name}={values[0]}')}, "
        f"or pool them with {option('where', f'{name}=*')}."
    )


def _is_hidden_setting(trials: Trials, name: str) -> bool:
    """Whether runs that would pass as seeds differ in a number that was set, and not merely measured."""
    codes = trials.codes(name)
    if not varies_within(trials.point, codes):
        return False
    # Steps follow a tuned batch size. A size is no consequence of tuning, though its rate may differ.
    same = trials.point if _may_count_parameters(trials, name) else trials.setting
    divided = _divided(same, codes)
    if not divided.any():
        return False
    groups, codes = group(same[divided]), group(codes[divided])
    values = trials.numbers(name)[divided]
    low, high = ranges(groups, trials.loss[divided])
    far_apart = np.mean(high > (1 + SEED_NOISE) * low) >= 0.5
    # A setting takes the same few values wherever runs share a point. Chance does so only here and there.
    shared = np.sum(np.bincount(same) > 1)
    crossed = count_groups(group(groups, codes)) >= 0.9 * shared * count_groups(codes)
    if not _divided(group(same, trials.seeds), trials.codes(name)).any():  # it changes only with the seed
        return bool(crossed and far_apart)
    whole = np.array_equal(values, np.round(values), equal_nan=True)
    numbering = whole and np.all(values <= count_groups(codes))  # 1, 2, 3
    return bool(
        (crossed and not numbering) or (far_apart and (whole or count_groups(codes) <= len(codes) / 4))
    )


def _may_count_parameters(trials: Trials, name: str) -> bool:
    if count_groups(trials.codes(name)) > len(trials.rows) / 2:
        return False
    size = typical(trials.numbers(name))
    return size >= 1e6 and not size > typical(trials.reading.values["params"])


def _divided(groups: Ints, codes: Ints) -> Mask:
    """The runs of the groups in which `codes` differ; none if those are only a stray one or two."""
    divided = np.bincount(groups[first_rows(group(groups, codes))]) > 1
    return np.asarray(divided[groups] & (divided.sum() >= max(2, 0.1 * len(divided))))


def _follows_tokens(trials: Trials, codes: Ints) -> bool:
    """Whether a label only restates the amount of data, as the name of a subset of one corpus does."""
    amounts = trials.reading.law_values("data") or [trials.reading.values["tokens"]]
    amount = group(*(values[trials.rows] for values in amounts))
    return not varies_within(amount, codes) and not varies_within(codes, amount)


def _holds_sweeps(trials: Trials, codes: Ints, runs: Ints, least: int = 2) -> bool:
    """Whether two labels each cover several sizes and budgets, rather than one valley or one model."""
    reading = trials.reading
    wide = np.bincount(codes) >= least
    for role in reading.counts if len(reading.counts) == 1 else ("params", "flops"):
        low, high = ranges(codes, reading.values[role][trials.rows[runs]])
        wide &= high > 2 * low
    return bool(wide.sum() >= 2)
