"""Two tables' exponents side by side. They can be compared even where the losses cannot."""

from dataclasses import dataclass

import numpy as np

from ..analysis.result import Analysis
from ..arrays import Floats
from ..solver.estimates import intervals_of
from .estimate import Estimate


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One exponent on both sides."""

    baseline: Estimate
    candidate: Estimate
    difference: Estimate  # the candidate's less the baseline's


def differences(baseline: Analysis, candidate: Analysis, rng: np.random.Generator) -> dict[str, Difference]:
    """`a` by each approach that both have, and the surface's "alpha" and "beta"."""
    found, theirs = {}, _exponents(candidate)
    for name, (value, samples) in _exponents(baseline).items():
        if name not in theirs:
            continue
        rival, rivals = theirs[name]
        count = max(samples.size, rivals.size) if samples.size and rivals.size else 0
        # Two fits with one seed drew the same noise, which would cancel. So their resamples pair at random.
        gaps = np.resize(rng.permutation(rivals), count) - np.resize(rng.permutation(samples), count)
        found[name] = Difference(
            baseline=_estimate(value, samples),
            candidate=_estimate(rival, rivals),
            difference=_estimate(rival - value, gaps),
        )
    return found


def _exponents(analysis: Analysis) -> dict[str, tuple[float, Floats]]:
    """Each with its resamples."""
    none = np.empty(0)
    found = {name: (fit.a, fit.samples.get("a", none)) for name, fit in analysis.frontiers.items()}
    surface = analysis.surface
    if surface:
        found |= {name: (surface.values[name], surface.samples.get(name, none)) for name in ("alpha", "beta")}
    return found


def _estimate(value: float, samples: Floats) -> Estimate:
    return Estimate(float(value), intervals_of({"": samples})[""] if samples.size else None)
