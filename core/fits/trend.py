"""The best loss against one variable: L(N), L(D) or L(C)."""

from numpy.typing import ArrayLike

from .inputs import check_resamples, columns
from .problem import Problem
from .results import Trend, intervals_of

NAMES = ("E", "A", "alpha")


def fit_trend(
    x: ArrayLike, loss: ArrayLike, *, resamples: int = 4000, seed: int = 0, E: float | None = None
) -> Trend:
    """L = E + A·x^−α with intervals, fitted as the surface is: by the Huber loss of ln L.

    `fit_power_law` measures its residuals in ln(L − E), where a lower floor shrinks them all, so
    under much noise it leans towards E = 0. This does not. `E` holds the floor fixed.
    """
    x, loss = columns(x=x, loss=loss)
    check_resamples(resamples, seed)
    problem = Problem(x, None, loss, "huber", tied=True, floor=E)
    best = problem.optimum()
    samples = {}
    if resamples and (how := problem.resampling(None)):
        found = problem.parameters(problem.resample(best, how, None, resamples, seed).T)
        samples = {name: found[name] for name in NAMES}
    floor, A, alpha = (float(problem.parameters(best)[name]) for name in NAMES)
    return Trend(
        E=floor,
        A=A,
        alpha=alpha,
        intervals=intervals_of(samples),
        points={"x": x, "loss": loss},
        samples=samples,
    )
