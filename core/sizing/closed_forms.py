"""The best (N, D) under C = 6ND. Every argument but a grid of sizes broadcasts against every other."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, positive
from ..errors import InputError
from ..solver.forms import CHINCHILLA, chinchilla_loss
from . import split

DEFAULT_GRID = np.logspace(7, 12, 2000)
SERVING = ("inference_tokens", "input_tokens", "output_tokens")
BLOCK = 12_000  # smaller blocks lose to Python's overhead, and larger ones to the cache
# Below this NumPy has finished long before Numba has loaded.
DENSE = 20_000


def compute_optimal(
    C: ArrayLike,
    A: ArrayLike = CHINCHILLA.A,
    B: ArrayLike = CHINCHILLA.B,
    alpha: ArrayLike = CHINCHILLA.alpha,
    beta: ArrayLike = CHINCHILLA.beta,
) -> tuple[Floats, Floats]:
    """The (N, D) with the lowest loss for C = 6ND training FLOPs."""
    return lifetime_optimum(C, 0.0, A, B, alpha, beta)


def compute_optimal_search(
    C: ArrayLike,
    A: ArrayLike = CHINCHILLA.A,
    B: ArrayLike = CHINCHILLA.B,
    alpha: ArrayLike = CHINCHILLA.alpha,
    beta: ArrayLike = CHINCHILLA.beta,
    n_points: int = 20_000,
) -> tuple[Floats, Floats]:
    """`compute_optimal` by trying sizes from one parameter to one token: the check on any closed form."""
    require_positive(C=C, A=A, B=B, alpha=alpha, beta=beta)
    shares = np.linspace(0, 1, n_points)

    def search(C: float, *law: float) -> tuple[float, float]:
        N = (C / 6) ** shares
        best = N[np.argmin(chinchilla_loss(N, C / (6 * N), 0.0, *law))]
        return best, C / (6 * best)

    N, D = np.vectorize(search, otypes=[float, float])(C, A, B, alpha, beta)
    return N[()], D[()]


def lifetime_optimum(
    budget: ArrayLike,
    inference_tokens: ArrayLike,
    A: ArrayLike = CHINCHILLA.A,
    B: ArrayLike = CHINCHILLA.B,
    alpha: ArrayLike = CHINCHILLA.alpha,
    beta: ArrayLike = CHINCHILLA.beta,
) -> tuple[Floats, Floats]:
    """The (N, D) with the lowest loss when one budget pays for training and serving: 6ND + 2NI."""
    require_positive(compute=budget, A=A, B=B, alpha=alpha, beta=beta, inference_tokens=inference_tokens)
    return _over_blocks(
        lambda solver, *block: solver.solve(False, *block), budget, inference_tokens, 0.0, A, B, alpha, beta
    )


def inference_aware_optimum(
    target_loss: ArrayLike,
    inference_tokens: ArrayLike,
    n_grid: ArrayLike | None = None,
    E: ArrayLike = CHINCHILLA.E,
    A: ArrayLike = CHINCHILLA.A,
    B: ArrayLike = CHINCHILLA.B,
    alpha: ArrayLike = CHINCHILLA.alpha,
    beta: ArrayLike = CHINCHILLA.beta,
    *,
    exact: bool = False,
) -> tuple[Floats, Floats]:
    """The (N, D) that reaches a loss and serves I tokens for the fewest FLOPs, 6ND + 2NI.

    N is the best of the sizes in `n_grid`. Without one it is the best of 2,000 sizes from 1e7 to 1e12,
    or the exact optimum where that lies outside them. With `exact`, N is never rounded to a grid.
    """
    require_positive(
        target_loss=target_loss, inference_tokens=inference_tokens, A=A, B=B, alpha=alpha, beta=beta, E=E
    )
    require_reachable(target_loss, E)
    grid = DEFAULT_GRID if n_grid is None else np.unique(np.asarray(n_grid, dtype=np.float64))
    require_positive(n_grid=grid)
    if not grid.size:
        raise InputError("n_grid is empty. Give it some sizes, or leave it out.")
    if exact and n_grid is not None:
        raise InputError("Give n_grid to choose among sizes, or exact=True to allow any, not both.")

    def answer(solver: ModuleType, *block: Floats) -> tuple[Floats, Floats]:
        N, D = solver.solve(True, *block)
        if exact:
            return N, D
        rounded_N, rounded_D = solver.snap(grid, N, *block)
        if n_grid is None:
            outside = (grid[0] > N) | (grid[-1] < N)
            rounded_N[outside], rounded_D[outside] = N[outside], D[outside]
        elif rounded_D.max(initial=0) == np.inf:
            loss, _, E, A, _, alpha, _ = (x[rounded_D.argmax()] for x in block)
            raise InputError(
                f"No size in n_grid reaches a loss of {loss:g}: with endless data the largest, "
                f"{grid[-1]:.4g}, stops at {E + A / grid[-1] ** alpha:.6g}. Add larger sizes, "
                f"or pass none to search them all."
            )
        return rounded_N, rounded_D

    return _over_blocks(answer, target_loss, inference_tokens, E, A, B, alpha, beta)


def _over_blocks(answer: Callable[..., tuple[Floats, Floats]], *inputs: ArrayLike) -> tuple[Floats, Floats]:
    found = map_blocks(lambda *args: dict(zip("ND", answer(*args), strict=True)), inputs)
    return found["N"], found["D"]


def require_positive(**named: ArrayLike) -> None:
    """Of the floor E and of tokens served, zero is allowed too."""
    for name, value in named.items():
        positive(name, value, or_zero=name in ("E", *SERVING))


def require_reachable(target: ArrayLike, floor: ArrayLike, under: str = "this law") -> None:
    target, floor = np.broadcast_arrays(target, floor)
    blocked = target <= floor
    if blocked.any():
        first = blocked.argmax()
        raise InputError(
            f"No model reaches a loss of {target.flat[first]:g}: the floor under {under} is "
            f"{floor.flat[first]:.6g}. Ask for a loss above that."
        )


def map_blocks(function: Callable[..., dict[str, Floats]], inputs: Sequence[ArrayLike]) -> dict[str, Floats]:
    """Apply `function(solver, *flat blocks)` over the broadcast inputs, and gather what it names.

    A block at a time, so that a grid of any size needs memory only for its answers.
    The solver is `split` for a few queries, and its compiled form, on every core, for many.
    """
    arrays = [np.asarray(x, dtype=np.float64) for x in inputs]
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    size = math.prod(shape)
    outputs: dict[str, Floats] = {}
    # Most inputs are a law's constants, whose blocks need filling only once.
    varied = [x for x in arrays if x.size != 1] or arrays[:1]
    constant = [
        None if any(x is y for y in varied) else np.full(min(size, BLOCK), x.flat[:1]) for x in arrays
    ]

    def run(solver: ModuleType, start: int, stop: int) -> None:
        contiguous: Any = [["readonly", "contig"]] * len(varied)
        blocks: Any = np.nditer(
            varied,
            flags=["external_loop", "buffered", "ranged"],
            op_flags=contiguous,
            order="C",
            buffersize=BLOCK,
        )
        blocks.iterrange = (start, stop)
        # Infinity stands for "cannot be reached", and callers look for it.
        with np.errstate(all="ignore"):
            for block in blocks:
                parts = iter(block if len(varied) > 1 else [block])
                count = len(blocks[0])
                arguments = [next(parts) if x is None else x[:count] for x in constant]
                for name, values in function(solver, *arguments).items():
                    if name not in outputs:
                        outputs.setdefault(name, np.empty(size))  # atomic, should two threads race
                    outputs[name][start : start + count] = values
                start += count

    if not size:
        outputs = function(split, *(np.empty(0) for _ in arrays))
    elif size < DENSE:
        run(split, 0, size)
    else:
        from ..jit.compiler import in_parallel
        from . import dense

        in_parallel(lambda start, stop: run(dense, start, stop), size, grain=DENSE * 2)
    return {name: output.reshape(shape)[()] for name, output in outputs.items()}
