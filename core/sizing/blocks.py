"""Broadcasting a block at a time, so that a grid of any size needs memory only for its answers."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..law import Floats
from . import split

BLOCK = 12_000  # smaller blocks lose to Python's overhead, and larger ones to the cache
# Below this NumPy has finished long before Numba has loaded.
DENSE = 20_000


def map_blocks(function: Callable[..., dict[str, Floats]], inputs: Sequence[ArrayLike]) -> dict[str, Floats]:
    """Apply `function(solver, *flat blocks)` over the broadcast inputs, and gather what it names.

    The solver is `split` for a few queries, and its compiled form, on every core, for many.
    """
    arrays = [np.asarray(x, dtype=np.float64) for x in inputs]
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    size = math.prod(shape)
    outputs: dict[str, Floats] = {}
    contiguous: Any = [["readonly", "contig"]] * len(arrays)

    def run(solver: ModuleType, start: int, stop: int) -> None:
        blocks: Any = np.nditer(
            arrays,
            flags=["external_loop", "buffered", "ranged"],
            op_flags=contiguous,
            order="C",
            buffersize=BLOCK,
        )
        blocks.iterrange = (start, stop)
        # Infinity stands for "cannot be reached", and callers look for it.
        with np.errstate(all="ignore"):
            for block in blocks:
                end = start + len(block[0])
                for name, values in function(solver, *block).items():
                    if name not in outputs:
                        outputs.setdefault(name, np.empty(size))  # atomic, should two threads race
                    outputs[name][start:end] = values
                start = end

    if not size:
        outputs = function(split, *(np.empty(0) for _ in arrays))
    elif size < DENSE:
        run(split, 0, size)
    else:
        from ..jit import in_parallel
        from . import dense

        in_parallel(lambda start, stop: run(dense, start, stop), size, grain=DENSE * 2)
    return {name: output.reshape(shape)[()] for name, output in outputs.items()}


def bisect(too_small: Callable[[Floats], np.ndarray], low: Floats, high: Floats, steps: int = 54) -> Floats:
    """Where `too_small` turns false, elementwise. Gives the last point found on the `high` side."""
    for _ in range(steps):
        middle = (low + high) / 2
        small = too_small(middle)
        low, high = np.where(small, middle, low), np.where(small, high, middle)
    return high
