"""The types of arrays, and the ways to them."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .errors import InputError

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Interval = tuple[float, float]
Samples = dict[str, Floats]  # each constant's value in every resample


def floats(values: ArrayLike) -> Floats:
    """An array of floats. One of a subclass, such as a constant that a solver is tracing, stays as it is."""
    return np.asanyarray(values, dtype=np.float64)


def measures(frame: Any) -> tuple[Floats, Floats, Floats, Floats]:
    """A run table's N, D, C and loss."""
    N, D, C, loss = (frame[name].to_numpy(dtype=np.float64) for name in ("params", "tokens", "flops", "loss"))
    return N, D, C, loss


def positive(name: str, values: ArrayLike, *, or_zero: bool = False, remedy: str = "") -> Floats:
    """`values` as floats, all finite and above zero."""
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}.") from error
    above = np.greater_equal if or_zero else np.greater
    # NaN survives min and max, and fails both comparisons.
    if array.size and not (above(array.min(), 0) and array.max() < np.inf):
        first = int(np.argmin(above(array, 0) & (array < np.inf)))
        bound = "zero or more" if or_zero else "above zero"
        place = f" at position {first}" if array.size > 1 else ""
        problem = f"{name} must be a finite number {bound}, not {array.flat[first]:g}{place}."
        raise InputError(f"{problem} {remedy}".strip())
    return array


def count_pairs(one: Floats, other: Floats) -> int:
    """How many different pairs the two make."""
    order = np.lexsort((one, other))
    changes = (np.diff(one[order]) != 0) | (np.diff(other[order]) != 0)
    return min(one.size, 1) + int(changes.sum())


def numbers_in(frame: Any, name: str) -> Any:
    """A column's numbers, without its blanks. Empty where there is no such column."""
    import pandas as pd

    column = frame[name] if name in frame else pd.Series([])
    return pd.to_numeric(column, errors="coerce").dropna().astype(float)
