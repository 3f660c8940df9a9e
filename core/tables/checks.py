"""Refusing a table that no law can fit: its columns are not what they seem, or it mixes experiments.

Each experiment has a law of its own, so neither pooling them nor taking their best gives an answer.
"""

import math
import re

import numpy as np
import pandas as pd

from ..arrays import Floats, Ints, Mask
from ..errors import InputError, option
from ..findings import format_flops
from ..raw.headers import LENGTH, MULTIPLES, Count, says, step_column
from ..raw.table import FILE, listed, read_numbers
from .columns import Embeddings, how_to_name, recount
from .reading import Reading, count_groups, first_rows, group, ranges, times, typical, varies_within
from .rows import (
    DATA,
    RECIPES,
    TUNED,
    OtherColumns,
    drop_bad_cells,
    drop_copies,
    drop_diverged,
    drop_headers,
    drop_summaries,
    drop_unfinished,
    find_runs,
)
from .table import COUNTS, NOUNS
from .trials import Trials

# Attention and the output head put the tiniest models at about three times 6ND.
USUAL_RATIO = (0.5, 5.0)
# Leaving out embeddings, or counting idle experts, can explain this much. Only a unit explains more.
POSSIBLE_RATIO = 200.0
_UNITS = {f"{x}FLOPs": MULTIPLES[f"{x.lower()}flops"] for x in "MGTPE"} | {"PF-days": MULTIPLES["pfdays"]}
_COUNT_RANGE = {"params": (100, 1e15), "tokens": (1000, 1e18)}
# Compute-optimal runs have about 20. A missing unit is a factor of 1,000 or more.
TOKENS_PER_PARAMETER = (0.1, 10_000.0)
_SEQUENCE_LENGTH = r"(?:seq|sequence|context|ctx|block) ?(?:len|length|size)"
# The power of each given count in D/N.
_POWERS = {
    ("params", "tokens"): {"params": -1, "tokens": 1},
    ("params", "flops"): {"params": -2, "flops": 1},
    ("tokens", "flops"): {"tokens": 2, "flops": -1},
}

# How a run was trained is a choice of its own, even where it changes together with the model.
_TRAINING_LABELS = ("schedule", "recipe", "optimizer", "cooldown")
_TRIAL_LABELS = rf"{TUNED}|hparams?|hyper\w*|sweep|trial|settings?|config$"
_SEED_NOISE = 0.015  # of the loss; runs further apart than this differ in more than their seed
_MOST_EXPERIMENTS = 12
_LEAST_F = 25  # the F statistic at which a label's offsets are believed
_MOST_RUNS = 2000  # are enough to see a shift in the loss


def usable_runs(
    reading: Reading,
    other: OtherColumns,
    chosen: dict[str, list[str]],
    count: Count | None,
    embeddings: Embeddings | None,
) -> Trials:
    """Leave out the rows that are no measurement of a finished run, and check the counts of the rest.

    `chosen` are the values that the user asked for, by column.
    """
    drop_headers(reading)
    drop_summaries(reading)
    runs = find_runs(reading, other)
    drop_unfinished(reading, runs, other.text, chosen)
    _check_filled(reading)
    drop_diverged(reading, runs)
    drop_bad_cells(reading)
    drop_copies(reading)
    _check_lengths(reading)
    reading.real_counts = _are_real_counts(reading)
    _check_flops(reading)
    recount(reading, count, embeddings)
    return Trials(reading, runs, other, chosen)


def _check_filled(reading: Reading) -> None:
    """Refuse a column that would leave out most of the runs, in place of listing them one by one."""
    loss = reading.values["loss"]
    rows = reading.used & np.isfinite(loss)
    if np.sum(loss[rows] < 0) > rows.sum() / 2:
        quantity, scale = reading.found["loss"], reading.values[_scale_role(reading)]
        if _rank_correlation(scale[rows], loss[rows]) > 0:
            remedy = f"If it is a log-likelihood, give {option('loss', times(quantity, '-1'))}."
        else:
            example = option("loss", f"{quantity.name}+10")
            remedy = f"If a constant was taken off it, add that back, as in {example}."
        raise InputError(f"Column {quantity.name!r} is negative, and a law needs a positive loss. {remedy}")
    for role in reading.counts:
        quantity = reading.found[role]
        blank = np.sum(rows & quantity.numbers.missing & np.isnan(reading.values[role]))
        if blank > max(2, rows.sum() / 2):
            raise InputError(
                f"The {NOUNS[role]} were taken from column {quantity.column!r}, which is blank in {blank:,} "
                f"of the {rows.sum():,} rows that have a loss. Fill it in, name another with {option(role)}, "
                f"or keep the other rows with {option('where', f'{quantity.column}!=')}."
            )


def _check_lengths(reading: Reading) -> None:
    """A table of sizes alone has left out its tokens if one size was trained for several lengths."""
    if reading.counts == ["params"] and not (reading.asked["tokens"] or reading.asked["flops"]):
        sizes = group(reading.values["params"][reading.used])
        for name in (name for name in reading.other_columns() if says(name, LENGTH)):
            low, high = ranges(sizes, read_numbers(reading.raw, name, small=True).values[reading.used])
            if (high > 1.2 * low).any():
                raise InputError(f"{_gives(reading)}, but runs differ in {name!r}. {how_to_name(reading)}")


def _are_real_counts(reading: Reading) -> bool:
    """Whether the parameters and tokens of the rows in use can be real counts."""
    found, values, used = reading.found, reading.values, reading.used
    if not used.any():
        return True
    unreal = []
    for role, (least, most) in _COUNT_RANGE.items():
        lower, middle = np.quantile(values[role][used], [0.25, 0.5])
        if lower < least or middle < 5 * least or middle > most:
            unreal.append(role)
    # A count derived from a bad one is no news.
    for role in [role for role in unreal if role in found] or unreal:
        low, high = values[role][used].min(), values[role][used].max()
        given = role if role in found else "flops"
        column = found[given].name
        subject = f"Column {column!r} runs" if role in found else f"The values derived from {column!r} run"
        message = (
            f"{subject} from {low:.4g} to {high:.4g}, which cannot be counts of {NOUNS[role]}: perhaps "
            "they are logarithms, or a unit is missing or wrong. Sizes from this fit are in the table's own "
            f"units. Put the unit in the header, as in '{column} (millions)' or 'log10({column})', "
            f"or give {option(given, times(found[given], '1e6'))}."
        )
        reading.note("not-counts", message)
    return not unreal


def _check_flops(reading: Reading) -> None:
    """Compare given FLOPs with 6ND. Past what any way of counting explains, refuse to go on."""
    found, values, rows = reading.found, reading.values, reading.used
    if len(reading.counts) < 3 or not rows.any():
        return
    with np.errstate(all="ignore"):
        ratios = values["flops"] / (6 * values["params"] * values["tokens"])
    ratio, name = typical(ratios[rows]), found["flops"].name
    mismatch = (
        f"Column {name!r} does not match 6ND from {found['params'].name!r} and {found['tokens'].name!r}: "
        f"it is typically {format_flops(ratio)} times that."
    )
    instead = f"To use 6ND instead, give {option('flops', 'none')}."
    if reading.real_counts and not 1 / POSSIBLE_RATIO < ratio < POSSIBLE_RATIO:
        unit = next((unit for unit, scale in _UNITS.items() if 0.3 < ratio * scale < 5), None)
        if unit:
            scaled = times(found["flops"], format_flops(_UNITS[unit]))
            remedy = f"It looks like {unit}. If so, say that in the header or give {option('flops', scaled)}"
        else:
            scaled = option("params", times(found["params"], "1e6"))
            remedy = f"One of the three lacks a unit. Add it to the header, or give it as in {scaled}"
        raise InputError(f"{mismatch} {remedy}. {instead}")
    if not USUAL_RATIO[0] <= ratio <= USUAL_RATIO[1]:
        reading.note("flops-mismatch", f"{mismatch} It was kept as given. {instead}")
        return
    odd = rows & ((ratios > 50 * ratio) | (ratios < ratio / 50))
    if odd.any():
        message = (
            f"Column {name!r} is more than 50 times off 6ND in rows "
            f"{listed((np.flatnonzero(odd) + 1).tolist())}. Look there for a typing slip or another unit."
        )
        reading.note("flops-mismatch", message)


def check_tokens_per_parameter(trials: Trials) -> None:
    """Of two counts taken from columns. Three are checked against 6ND, and a formula states its own units."""
    reading, finals = trials.reading, trials.kept_rows
    given, found = reading.counts, reading.found
    from_columns = all(found[role].name in reading.raw.columns for role in given)
    if not (reading.real_counts and len(given) == 2 and len(finals) and from_columns):
        return
    ratio = typical(reading.values["tokens"][finals] / reading.values["params"][finals])
    if TOKENS_PER_PARAMETER[0] <= ratio <= TOKENS_PER_PARAMETER[1] or not 0 < ratio < math.inf:
        return
    # A unit that is left out makes a column too small, never too large.
    role, power = next((role, x) for role, x in _POWERS[given[0], given[1]].items() if (x > 0) == (ratio < 1))
    name, scale = found[role].name, found[role].header.scale
    factor = format_flops(scale * 1000.0 ** max(1, round(math.log(20 / ratio, 1000) / power)))
    if role == "tokens" and ratio > 1e-4 and scale == 1:  # it may count sequences
        factor = next((x for x in reading.other_columns() if says(x, _SEQUENCE_LENGTH)), factor)
    raise InputError(
        f"By {found[given[0]].name!r} and {found[given[1]].name!r}, the typical run has "
        f"{format_flops(ratio)} tokens per parameter, where about 20 is usual. Perhaps {name!r} is not in "
        f"plain {NOUNS[role]}: try {option(role, f'{name}*{factor}')}. If it is right, say so with "
        f"{option(role, f'{name}*{scale:g}')}."
    )


def check_loss_falls(trials: Trials) -> None:
    reading, finals = trials.reading, trials.kept_rows
    role = _scale_role(reading)
    scale, loss = reading.values[role][finals], reading.values["loss"][finals]
    if reading.law_columns("data") or len(np.unique(scale)) < 3:
        return
    if len(loss) >= 5 and scale.max() > 5 * scale.min() and _rank_correlation(scale, loss) > 0.7:
        name = reading.found["loss"].name
        raise InputError(
            f"Column {name!r} rises with {NOUNS[role]}, and a loss falls. Name another with "
            f"{option('loss')}, or turn a score into an error, as in {option('loss', f'1 - {name}')}."
        )


def check_one_count(trials: Trials) -> None:
    """A loss against one count is a law only if nothing else is moving it."""
    reading, rows = trials.reading, trials.reading.used
    if len(reading.counts) > 1:
        return
    role = reading.counts[0]
    count, loss = reading.values[role][rows], reading.values["loss"][rows]
    order = np.lexsort((loss, count))
    models = group(np.zeros(len(loss)), *(values[rows][order] for values in reading.law_values("model")))
    best_so_far = pd.Series(loss[order]).groupby(models).cummin()
    scattered = np.sum(loss[order] > 1.03 * best_so_far) > len(loss) / 4
    step = step_column(reading.raw.names)
    has_checkpoints = rows.sum() > len(trials.kept_rows)
    if step and role == "flops" and has_checkpoints:  # of models whose steps differ in cost
        costs = count / np.maximum(read_numbers(reading.raw, step).values[rows], 1)
        scattered |= np.ptp(np.log(np.quantile(costs, [0.1, 0.9]))) > np.log(1.5)
    if scattered and not any(reading.asked[other] for other in COUNTS if other != role):
        raise InputError(f"{_gives(reading)}, and the loss depends on more than that. {how_to_name(reading)}")
    alone = "so the loss is fitted against that alone. A best size needs two of parameters, tokens and FLOPs."
    how = f" {how_to_name(reading)}" if step else ""
    reading.note("one-count", f"{_gives(reading)}, {alone}{how}")


def _scale_role(reading: Reading) -> str:
    return "flops" if len(reading.counts) > 1 else reading.counts[0]


def _rank_correlation(x: Floats, y: Floats) -> float:
    ranks = [np.searchsorted(np.sort(values), values) for values in (x, y)]
    return float(np.asarray(np.corrcoef(ranks))[0, 1]) if np.ptp(ranks, axis=1).all() else 0.0


def _gives(reading: Reading) -> str:
    (role,) = reading.counts
    return f"The table gives only {NOUNS[role]} ({reading.found[role].name!r})"


def refuse_mixtures(trials: Trials) -> None:
    """Raise if a column that the user has not asked about divides the runs into experiments."""
    refuse_experiments(trials, [name for name in trials.other.labels if labels_experiments(trials, name)])
    if count_groups(trials.point) == len(trials.point):
        return
    low, high = ranges(trials.point, trials.loss)
    # While the losses agree, only a number that repeats can be a setting.
    most = len(trials.rows) if np.any(high > (1 + _SEED_NOISE) * low) else len(trials.rows) / 2
    numbers = [name for name in trials.other.numbers if count_groups(trials.codes(name)) <= most]
    refuse_experiments(trials, [name for name in numbers if _is_hidden_setting(trials, name)])
    _refuse_families_of_names(trials)


def refuse_shifted_losses(trials: Trials) -> None:
    """Raise if the losses lie on one smooth surface only when a text column shifts them."""
    reading = trials.reading
    if reading.law_columns("data") or count_groups(trials.experiment) != 1:
        return
    kept = np.flatnonzero(reading.used[trials.rows])
    kept = kept[:: 1 + len(kept) // _MOST_RUNS]
    rows, loss = trials.rows[kept], trials.loss[kept]
    if not trials.other.text or len(rows) < 10 or not loss.all():
        return
    # Like the laws, a sum of one curve in the size and one in the tokens. Dividing makes errors relative.
    roles = reading.counts if len(reading.counts) == 1 else ("params", "tokens")
    axes = [reading.values[role] for role in roles] + reading.law_values("model")
    logs = [np.log(values[rows]) for values in axes]
    smooth = np.hstack([np.vander(x - x.mean(), 4) for x in logs]) / loss[:, None]
    refuse_experiments(trials, [x for x in trials.other.text if _shifts(smooth, loss, trials, kept, x)])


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
    if np.mean(high > (1 + _SEED_NOISE) * low) >= 0.5:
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
    significant = freedom >= 3 and explained / (kinds - 1) > _LEAST_F * errors[1] / freedom
    return bool(significant and explained > max(errors[1], 1e-5 * len(loss)) and np.ptp(shifts) > _SEED_NOISE)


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
