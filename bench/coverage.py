"""Do the 95% intervals for `a` cover the truth, and how wide are they?

    python -m bench.coverage [--trials 1000] [--only TEXT]

Each trial draws noise on runs of the `chinchilla` law and fits them with default options. The true
width is that of the central 95% of the trials' estimates.
"""

import argparse
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

import numpy as np

from isoflop.core import PRESETS, InputError, fit_isoflop, fit_surface

LAW = PRESETS["chinchilla"]
OVERNIGHT_SIZES = np.array([885_888, 2_705_856, 6_492_416, 14_260_608, 32_254_464], dtype=float)


@dataclass(frozen=True)
class Design:
    C: np.ndarray
    N: np.ndarray
    runs: np.ndarray | None = None

    @property
    def D(self):
        return self.C / (6 * self.N)


def best_size(C):
    scale = (LAW.alpha * LAW.A / (LAW.beta * LAW.B)) ** (1 / (LAW.alpha + LAW.beta))
    return scale * (C / 6) ** LAW.a


def three_by_five(shift=1.0):
    """The overnight grid: the same five sizes at three budgets."""
    return Design(np.repeat([1e15, 3e15, 1e16], 5), np.tile(shift * OVERNIGHT_SIZES, 3))


def nine_by_eight(reach=5.0):
    """Chinchilla's budgets, with eight sizes from about 1/reach to reach times the best."""
    C = np.repeat([6e18, 1e19, 3e19, 6e19, 1e20, 3e20, 6e20, 1e21, 3e21], 8)
    off_centre = np.repeat(np.resize([0.8, 1.25, 1.0], 9), 8)
    return Design(C, best_size(C) * off_centre * np.tile(np.geomspace(1 / reach, reach, 8), 9))


def ladder():
    """Ten sizes, each with twenty checkpoints up to 100 tokens a parameter."""
    N = np.repeat(np.geomspace(2e7, 2e9, 10), 20)
    return Design(6 * N * N * np.tile(np.linspace(5, 100, 20), 10), N, np.repeat(np.arange(10), 20))


def draw(design, level, pattern, rng):
    """Noisy losses. Unequal noise spans a factor of four, and has the root mean square `level`."""
    size = design.N.size
    if pattern == "correlated":  # each run has its own offset, and wanders about it
        steps = rng.standard_normal((10, size // 10))
        for i in range(1, steps.shape[1]):
            steps[:, i] = 0.8 * steps[:, i - 1] + 0.6 * steps[:, i]
        noise = (0.8 * rng.standard_normal((10, 1)) + 0.6 * steps).ravel()
    else:
        along = {"equal": np.ones(size), "by size": design.N, "by tokens": design.D, "by budget": design.C}
        logs = np.log(along[pattern])
        scale = 4.0 ** -((logs - logs.min()) / (np.ptp(logs) or 1))
        noise = scale / np.sqrt(np.mean(scale**2)) * rng.standard_normal(size)
    return LAW.loss(design.N, design.D) * np.exp(level * noise)


def simulate(approach, design, level, pattern, trials, resamples=400):
    """The share of intervals that cover the truth, and their median width over the true width."""
    rng = np.random.default_rng(0)
    found = []
    for seed in range(trials):
        loss = draw(design, level, pattern, rng)
        try:
            if approach == "surface":
                fit = fit_surface(
                    design.N, design.D, loss, groups=design.runs, resamples=resamples, seed=seed
                )
            else:
                fit = fit_isoflop(design.C, design.N, loss, resamples=resamples, seed=seed)
        except InputError:  # the noise left fewer than two valleys bracketed, and the user is told so
            continue
        found.append((fit.a, *fit.intervals["a"]))
    a, low, high = np.array(found).T
    true_width = np.ptp(np.quantile(a, [0.025, 0.975]))
    return np.mean((low <= LAW.a) & (high >= LAW.a)), np.median(high - low) / true_width


def error_ratio(design, level, trials):
    """The root mean square error of the default IsoFLOP exponent, over the textbook parabola's."""
    rng = np.random.default_rng(0)
    errors = []
    for _ in range(trials):
        loss = draw(design, level, "equal", rng)
        with suppress(InputError):
            fits = [
                fit_isoflop(design.C, design.N, loss, resamples=0, method=m) for m in ("local", "parabola")
            ]
            errors.append([fit.a - LAW.a for fit in fits])
    default, textbook = np.sqrt(np.mean(np.square(errors), axis=0))
    return default / textbook


def cases():
    designs = {"3 × 5": three_by_five(), "9 × 8": nine_by_eight()}
    patterns = ("equal", "by size", "by tokens", "by budget")
    for approach, name, level, pattern in product(("surface", "IsoFLOP"), designs, (0.002, 0.01), patterns):
        yield approach, name, designs[name], level, pattern
    for level in 0.002, 0.01:
        yield "surface", "ladder", ladder(), level, "correlated"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--only", default="", help="run the rows that hold this text")
    args = parser.parse_args()
    print("| Fit | Design | Noise | Pattern | Covered | Width |\n|---|---|---|---|---|---|")
    for approach, name, design, level, pattern in cases():
        label = f"| {approach} | {name} | {level:.1%} | {pattern} |"
        if args.only in label:
            covered, width = simulate(approach, design, level, pattern, args.trials)
            print(f"{label} {covered:.1%} | {width:.2f}× |", flush=True)
    if args.only in "RMS error":
        print("\n| Design | Noise | RMS error over the textbook's |\n|---|---|---|")
        designs = {"3 × 5": three_by_five(), "3 × 5, off centre": three_by_five(0.6)}
        designs |= {f"9 × 8, sizes ÷{reach} to ×{reach}": nine_by_eight(reach) for reach in (5, 10)}
        for (name, design), level in product(designs.items(), (0.002, 0.01)):
            print(f"| {name} | {level:.1%} | {error_ratio(design, level, args.trials):.2f}× |", flush=True)


if __name__ == "__main__":
    main()
