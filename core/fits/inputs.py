"""Checks on what the fits are given."""

from numbers import Integral
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from .. import arrays
from ..arrays import Floats, Ints
from ..errors import InputError

MAX_RESAMPLES = 100_000


def positive(name: str, values: ArrayLike) -> Floats:
    return arrays.positive(name, values, remedy="Leave that row out; read_runs does so for a whole table.")


def columns(**named: ArrayLike) -> list[Floats]:
    """Positive, finite vectors of one length."""
    arrays = [positive(name, values) for name, values in named.items()]
    if any(array.ndim != 1 or array.size != arrays[0].size for array in arrays):
        shapes = ", ".join(f"{name} {array.shape}" for name, array in zip(named, arrays, strict=True))
        raise InputError(f"Give one value a run in each list. Their shapes are {shapes}.")
    if not arrays[0].size:
        raise InputError("There are no runs to fit.")
    return arrays


def group_codes(groups: ArrayLike, rows: int) -> Ints:
    """Number the labels from 0 in the order they first appear, so that their spelling changes nothing."""
    labels = np.asarray(groups)
    if labels.shape != (rows,):
        raise InputError(f"groups needs one label for each of the {rows} rows; its shape is {labels.shape}.")
    codes: dict[Any, int] = {}
    return np.array([codes.setdefault(label, len(codes)) for label in labels.tolist()], dtype=np.int64)


def check_resamples(resamples: int, seed: int) -> None:
    if not isinstance(resamples, Integral) or not 0 <= resamples <= MAX_RESAMPLES:
        raise InputError(f"resamples must be a whole number from 0 to {MAX_RESAMPLES:,}, not {resamples}.")
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"seed must be a whole number, 0 or more, not {seed}.")


def check_choice(name: str, value: object, choices: Any) -> None:
    """`choices` is a Literal type."""
    if value not in get_args(choices):
        raise InputError(f"{name} must be one of {', '.join(get_args(choices))}; not {value!r}.")


def design_fault(N: Floats, D: Floats, *, tied: bool = False) -> str | None:
    """Why no losses at these N and D could identify the exponent, if so."""
    x, y = np.log(N), np.log(D)
    for values, name in (x, "model sizes"), (y, "token counts"):
        low, high = values.min(), values.max()
        if high - low < 0.02:
            return f"all runs have the same {name[:-1]}"
        if not tied and not ((values > low + 0.01) & (values < high - 0.01)).any():
            return f"there are only two {name}, and a power law needs three"
    x, y = x - x.sum() / x.size, y - y.sum() / y.size
    slope = (x @ y) / (x @ x)
    if np.abs(y - slope * x).max() >= 0.1:
        return None
    if abs(slope - 1) < 0.05:
        return f"every run has about {np.median(D / N):.3g} tokens per parameter"
    return (
        "every run has the same budget" if abs(slope + 1) < 0.15 else "tokens follow from size in every run"
    )
