"""Refusing a table that mixes experiments.

Each experiment has a law of its own, so neither pooling them nor taking their best gives an answer.
"""

import re

import numpy as np

from ...arrays import Floats, Ints, Mask
from ...errors import InputError, option
from ...raw.headers import says
from ...raw.numbers import read_numbers
from ...raw.table import FILE, listed
from ...study_format import KINDS, is_study
from ..groups import count_groups, first_rows, group, ranges, varies_within
from ..reading import typical
from .settings import DATA, RECIPES, TUNED
from .trials import Trials

_TRIAL_LABELS = rf"{TUNED}|hparams?|hyper\w*|sweep|trial|settings?|config$"
_SEED_NOISE = 0.015  # of the loss; runs further apart than this differ in more than their seed
_MOST_EXPERIMENTS = 12
_MOST_RUNS = 2000  # are enough to see a shift in the loss


def refuse_mixtures(trials: Trials) -> None:
    """Raise if a column that the user has not asked about divides the runs into experiments."""
    raw = trials.reading.raw
    mixed = [name for name in trials.settings.labels if _labels_experiments(trials, name)]
    # A study is one experiment by design, even where two of its shapes have the same size.
    shares_points = count_groups(trials.point) < len(trials.point) and not is_study(raw.names)
    if not mixed and shares_points:
        low, high = ranges(trials.point, trials.loss)
        # While the losses agree, only a number that repeats can be a setting.
        most = len(trials.rows) / (1 if np.any(high > (1 + _SEED_NOISE) * low) else 2)
        numbers = [name for name in trials.settings.numbers if count_groups(trials.codes(name)) <= most]
        mixed = [name for name in numbers if _is_hidden_setting(trials, name)]
    _refuse(trials, mixed)
    if shares_points:
        _refuse_families_of_names(trials)


def _refuse_families_of_names(trials: Trials) -> None:
    """Raise if runs of one size and length are far apart, and only the words in their files' names differ."""
    raw = trials.reading.raw
    name = FILE if FILE in raw.columns else trials.runs.column
    if name is None:
        return
    patterns = np.array([re.sub(r"\d+(?:[.e-]+\d+)*[kKmMbB]?", "*", label) for label in raw.labels(name)])
    families = patterns[raw.codes(name)[trials.rows]]
    codes, alike = group(families), group(trials.setting, trials.seeds)
    if not 1 < count_groups(codes) <= _MOST_EXPERIMENTS or not (divided := _divided(alike, codes)).any():
        return
    low, high = ranges(group(alike[divided]), trials.loss[divided])
    if np.mean(high > (1 + _SEED_NOISE) * low) >= 0.5:
        raise InputError(_mixture_message(name, list(dict.fromkeys(families.tolist())), ""))


def refuse_shifted_losses(trials: Trials) -> None:
    """Raise if the losses lie on one smooth surface only when a text column shifts them."""
    reading = trials.reading
    kept = np.flatnonzero(reading.used[trials.rows])
    kept = kept[:: 1 + len(kept) // _MOST_RUNS]
    if (
        is_study(reading.raw.names)
        or "unique_tokens" in reading.values
        or count_groups(trials.experiment) != 1
    ):
        return
    rows, loss = trials.rows[kept], trials.loss[kept]
    if not trials.settings.text or len(rows) < 10 or not loss.all():
        return
    # Like the laws, a sum of one curve in the size and one in the tokens. Dividing makes errors relative.
    roles = reading.counts if len(reading.counts) == 1 else ("params", "tokens")
    logs = [np.log(reading.values[role][rows]) for role in (*roles, "experts") if role in reading.values]
    smooth = np.hstack([np.vander(x - x.mean(), 4) for x in logs]) / loss[:, None]
    _refuse(trials, [x for x in trials.settings.text if _shifts(smooth, loss, trials, kept, x)])


def _shifts(smooth: Floats, loss: Floats, trials: Trials, kept: Ints, name: str) -> bool:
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
    explained, spare = errors[0] - errors[1], len(loss) - rank
    significant = spare >= 3 and explained / (kinds - 1) > 25 * errors[1] / spare
    return bool(significant and explained > max(errors[1], 1e-5 * len(loss)) and np.ptp(shifts) > _SEED_NOISE)


def _refuse(trials: Trials, mixed: list[str]) -> None:
    if not mixed:
        return
    name = max(mixed, key=lambda name: count_groups(trials.codes(name)))
    values = trials.reading.raw.text(name).take(trials.rows).unique().to_pylist()
    others = [other for other in mixed if other != name]
    sized = name in trials.settings.numbers and _may_count_parameters(trials, name)
    aside = f"If it counts the parameters that a token uses, give {option('params', name)}. " if sized else ""
    also = f" They also differ in {listed(others)}." if others else ""
    raise InputError(_mixture_message(name, values, aside) + also)


def _mixture_message(name: str, values: list[str], aside: str) -> str:
    return (
        f"The table mixes {len(values)} experiments, each with a law of its own. Column {name!r} tells them "
        f"apart: {listed(values, 12)}. {aside}Choose one, as in {option('where', f'{name}={values[0]}')}, "
        f"or pool them with {option('where', f'{name}=*')}."
    )


def _labels_experiments(trials: Trials, name: str) -> bool:
    codes = trials.codes(name)
    if not varies_within(trials.experiment, codes):
        return False
    if "experts" in trials.reading.values and not says(name, DATA):
        # A dense model has no router, and a label may only restate the number of experts.
        experts = trials.reading.values["experts"][trials.rows]
        routed = experts > 1
        if name in ("top_k", "capacity"):
            return varies_within(group(trials.experiment[routed]), codes[routed])
        if name not in KINDS and not varies_within(group(trials.experiment, experts), codes):
            return False
    if name == "data" and _one_corpus(trials):  # under a relative path and an absolute one, say
        return False
    if name == "corpus" and is_study(trials.reading.raw.names):  # older studies did not record theirs
        known = ~trials.reading.raw.blank(name)[trials.rows]
        if not varies_within(group(trials.experiment[known]), codes[known]):
            return False
    if name in KINDS and is_study(trials.reading.raw.names):
        return True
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


def _one_corpus(trials: Trials) -> bool:
    raw = trials.reading.raw
    if not is_study(raw.names) or "corpus" not in raw.columns or raw.blank("corpus")[trials.rows].any():
        return False
    return not varies_within(trials.experiment, trials.codes("corpus"))


def _is_hidden_setting(trials: Trials, name: str) -> bool:
    """Whether runs that would pass as seeds differ in a number that was set, and not merely measured."""
    codes = trials.codes(name)
    if not varies_within(trials.point, codes):
        return False
    # Steps follow a tuned batch size. A size is no consequence of tuning, though its rate may differ.
    same = trials.point if _may_count_parameters(trials, name) else trials.setting
    if not (divided := _divided(same, codes)).any():
        return False
    groups, codes, values = group(same[divided]), group(codes[divided]), _numbers(trials, name)[divided]
    low, high = ranges(groups, trials.loss[divided])
    far_apart = np.mean(high > (1 + _SEED_NOISE) * low) >= 0.5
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


def _numbers(trials: Trials, name: str) -> Floats:
    return np.asarray(read_numbers(trials.reading.raw, name, small=True).values[trials.rows])


def _may_count_parameters(trials: Trials, name: str) -> bool:
    if count_groups(trials.codes(name)) > len(trials.rows) / 2:
        return False
    size = typical(_numbers(trials, name))
    return size >= 1e6 and not size > typical(trials.reading.values["params"])


def _divided(groups: Ints, codes: Ints) -> Mask:
    """The runs of the groups in which `codes` differ; none if those are only a stray one or two."""
    divided = np.bincount(groups[first_rows(group(groups, codes))]) > 1
    return np.asarray(divided[groups] & (divided.sum() >= max(2, 0.1 * len(divided))))


def _follows_tokens(trials: Trials, codes: Ints) -> bool:
    """Whether a label only restates the token count, as the name of a subset of one corpus does."""
    values = trials.reading.values
    amount = group(values.get("unique_tokens", values["tokens"])[trials.rows])
    return not varies_within(amount, codes) and not varies_within(codes, amount)


def _holds_sweeps(trials: Trials, codes: Ints, runs: Ints, least: int = 2) -> bool:
    """Whether two labels each cover several sizes and budgets, rather than one valley or one model."""
    wide, reading = np.bincount(codes) >= least, trials.reading
    for role in reading.counts if len(reading.counts) == 1 else ("params", "flops"):
        low, high = ranges(codes, reading.values[role][trials.rows[runs]])
        wide &= high > 2 * low
    return bool(wide.sum() >= 2)
