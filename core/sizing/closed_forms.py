"""The best (N, D) under C = 6ND. Every argument but a grid of sizes broadcasts against every other."""

from collections.abc import Callable
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, positive
from ..errors import InputError
from ..laws.chinchilla import CHINCHILLA, chinchilla_loss
from .blocks import map_blocks

DEFAULT_GRID = np.logspace(7, 12, 2000)
SERVING = ("inference_tokens", "input_tokens", "output_tokens")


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
    if (blocked := target <= floor).any():
        first = blocked.argmax()
        raise InputError(
            f"No model reaches a loss of {target.flat[first]:g}: the floor under {under} is "
            f"{floor.flat[first]:.6g}. Ask for a loss above that."
        )
