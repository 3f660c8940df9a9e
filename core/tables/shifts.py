"""Numbers that change what the loss means, such as the context.

A longer context lowers the loss and a larger vocabulary raises it, whatever the model has learnt. Where such
a setting changes with size, a law takes its effect for that of scale.
"""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice, product

import numpy as np

from ..arrays import Floats, Ints
from ..errors import InputError, option
from ..raw.headers import CONTEXT, read_header, says
from ..raw.table import listed
from .experiments import LEAST_F, MOST_RUNS, SEED_NOISE, law_axes, on_law_axes
from .reading import count_groups
from .trials import Trials

_LENGTH = rf"{CONTEXT}|max ?(?:len|length)|n positions|max position embeddings|tokens per sample|bptt"
_VOCABULARY = r"n?vocab(?:ulary)?(?:size)?"
_SAME_SETTING = 1.1  # values within this factor are one, since a vocabulary is padded
_MOST_VALUES, _FEWEST_RUNS, _MOST_SWITCHES = 3, 3, 10  # of a switch; at each of its values; that are tried
_EXPONENTS = np.geomspace(0.08, 0.9, 12)
_MISFIT_SHARE = 0.6  # of the residuals: the least error of a shift


def refuse_shifting_settings(trials: Trials) -> None:
    """Raise if the losses shift with a context, a vocabulary, or any number that has two or three values."""
    for name, setting, kept in (*_known_settings(trials), *islice(_switches(trials), _MOST_SWITCHES)):
        shift, error = _shift_with(trials, setting, kept)
        if abs(shift) > SEED_NOISE and shift**2 > LEAST_F * error**2:
            side = "lower" if shift < 0 else "higher"
            effect = (
                f"and its greatest value goes with a loss {abs(shift):.1%} {side} than its least, which a "
                "law would take for an effect of scale"
            )
            raise InputError(_message(trials, name, kept, effect))
    note_mixed_settings(trials)


def note_mixed_settings(trials: Trials) -> None:
    """Warn of a context or a vocabulary that differs, unless the losses show that it does no harm."""
    for name, setting, kept in _known_settings(trials):
        shift, error = _shift_with(trials, setting, kept)
        if abs(shift) + 2 * error > SEED_NOISE:
            effect = "which changes what the loss means. The law may take that for an effect of scale"
            trials.reading.note("mixed-setting", _message(trials, name, kept, effect))


def _known_settings(trials: Trials) -> Iterator[tuple[str, Floats, Ints]]:
    """Each context or vocabulary that differs, its logarithms, and the runs that they are of."""
    reading = trials.reading
    per_token = "token" in reading.found["loss"].loss_unit
    for name in reading.other_columns():
        is_known = says(name, _LENGTH) or (per_token and says(name, _VOCABULARY))
        if not is_known or read_header(name).role or not trials.differ_in(name):
            continue
        values = trials.numbers(name)
        kept = np.flatnonzero(on_law_axes(trials) & (values >= 2) & (values < np.inf))
        if len(kept) and values[kept].max() > _SAME_SETTING * values[kept].min():
            yield name, np.log(values[kept]), kept


def _switches(trials: Trials) -> Iterator[tuple[str, Floats, Ints]]:
    """The same for other numbers with few values, by their rank."""
    for name in trials.other.numbers:
        if 1 < count_groups(trials.codes(name)) <= _MOST_VALUES:
            values = trials.numbers(name)
            kept = np.flatnonzero(on_law_axes(trials) & np.isfinite(values))
            _, ranks, runs = np.unique(values[kept], return_inverse=True, return_counts=True)
            if len(runs) > 1 and runs.min() >= _FEWEST_RUNS:
                yield name, ranks.astype(float), kept


def _shift_with(trials: Trials, setting: Floats, kept: Ints) -> tuple[float, float]:
    """The share of the loss that goes with a setting's whole range, and its standard error.

    The law is L = E + A/N^α + B/D^β on a grid of exponents. A freer curve would swallow a step in size.
    """
    reading, every = trials.reading, 1 + len(kept) // MOST_RUNS
    setting, kept = (setting[::every] - setting.mean()) / np.ptp(setting), kept[::every]
    counts = np.array([values[trials.rows[kept]] for values in law_axes(reading)])
    freedom, loss = len(kept) - 2 * len(counts) - 2, trials.loss[kept]
    if reading.law_columns() or count_groups(trials.experiment) != 1 or freedom < 3 or not loss.all():
        return 0.0, math.inf
    # A row for each term that a law can have. Dividing by the loss makes errors relative.
    powers = [(x / x.min()) ** -exponent for x in counts for exponent in _EXPONENTS]
    terms = np.vstack([np.array([*powers, np.ones(len(kept))]) / loss, setting])
    choices = np.arange(len(powers)).reshape(len(counts), -1)
    shifted = np.array([(*exponents, len(powers), len(powers) + 1) for exponents in product(*choices)])
    products, sums = terms @ terms.T, terms.sum(axis=1)
    errors = []
    for laws in shifted[:, :-1], shifted:
        inverses = np.linalg.pinv(products[laws[:, :, None], laws[:, None]], rcond=1e-12, hermitian=True)
        solutions = np.einsum("lij,lj->li", inverses, sums[laws])
        squares = len(kept) - np.einsum("li,li->l", solutions, sums[laws])
        errors.append(max(float(squares.min()), 0.0))
    shift, explained = float(solutions[squares.argmin(), -1]), errors[0] - errors[1]
    if explained <= 0:
        return shift, math.inf
    # Runs share the law's misfit, so however many there are, they count as a few dozen.
    error = abs(shift) * math.sqrt(errors[1] / (min(freedom, LEAST_F) * explained))
    return shift, max(error, _MISFIT_SHARE * math.sqrt(errors[1] / freedom))


def _message(trials: Trials, name: str, kept: Ints, effect: str) -> str:
    cells = Counter(trials.reading.raw.text(name).take(trials.rows[kept]).to_pylist())
    commonest = option("where", f"{name}={cells.most_common(1)[0][0]}")
    return (
        f"Runs differ in {name!r} ({listed(list(cells), 12)}), {effect}. Choose one, as in {commonest}, or "
        f"pool them with {option('where', f'{name}=*')}."
    )
