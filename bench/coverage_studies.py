"""Do the 95% intervals of the envelope, of studies with trunks and of `compare` cover the truth?

    python -m bench.coverage_studies [--trials 300] [--only TEXT]

Each trial places its sizes afresh, draws noise on runs of the `chinchilla` law and fits them with
default options. A width is the intervals' median over that of the central 95% of the errors.
"""

import argparse
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from bench.coverage import LAW, best_size
from isoflop.core import (
    InputError,
    RunTable,
    analyze,
    compare,
    compute_optimal,
    fit_envelope,
    fit_isoflop,
    fit_surface,
)

RESAMPLES = 400
# A candidate whose gain fades with scale, and whose best size grows more slowly.
CANDIDATE = replace(LAW, B=LAW.B * 1e9**-0.03 * 0.9, beta=LAW.beta - 0.03)


def cells(budgets, sizes, rng):
    """C and N of a sweep: budgets 3× apart, each with the sizes nearest its best from one 2× ladder."""
    C = 1e15 * 3.0 ** np.arange(budgets)
    offset = rng.random()
    first = np.round(np.log2(best_size(C)) - offset - (sizes - 1) / 2)
    return np.repeat(C, sizes), (2 ** (first[:, None] + offset + np.arange(sizes))).ravel()


def envelope(C, N, level, rng, seed):
    """Curves that end at C. Each run has its own offset, and wanders about it."""
    flops = C[:, None] * np.geomspace(0.01, 1, 30)
    steps = rng.standard_normal(flops.shape)
    for i in range(1, steps.shape[1]):
        steps[:, i] = 0.8 * steps[:, i - 1] + 0.6 * steps[:, i]
    noise = level * (0.8 * rng.standard_normal((C.size, 1)) + 0.6 * steps)
    loss = LAW.loss(N[:, None], flops / (6 * N[:, None])) * np.exp(noise)
    runs = np.repeat(np.arange(C.size), flops.shape[1])
    fit = fit_envelope(flops.ravel(), N[runs], loss.ravel(), groups=runs, resamples=RESAMPLES, seed=seed)
    yield "a", LAW.a, fit.a, fit.intervals.get("a")


def envelope_of_sweep(shape, level, rng, seed):
    return envelope(*cells(*shape, rng), level, rng, seed)


def envelope_of_ladder(runs, level, rng, seed):
    N = np.geomspace(2e7, 2e9, runs) * np.exp(rng.uniform(-0.1, 0.1, runs))
    return envelope(6 * 300 * N**2, N, level, rng, seed)


def trunks(shape, share, level, rng, seed):
    """One trunk a size, which has this share of the noise's variance."""
    C, N = cells(*shape, rng)
    trunk = np.unique(N, return_inverse=True)[1]
    noise = share**0.5 * rng.standard_normal(N.size)[trunk] + (1 - share) ** 0.5 * rng.standard_normal(N.size)
    loss = LAW.loss(N, C / (6 * N)) * np.exp(level * noise)
    options = {"resamples": RESAMPLES, "seed": seed}
    fit = fit_surface(N, C / (6 * N), loss, groups=trunk, **options)
    yield "surface a", LAW.a, fit.a, fit.intervals.get("a")
    for name, groups in ("IsoFLOP", trunk), ("IsoFLOP, trunks ignored,", None):
        fit = fit_isoflop(C, N, loss, trunks=groups, **options)
        far = 100 * C.max()
        yield f"{name} a", LAW.a, fit.a, fit.intervals["a"]
        yield f"{name} N*", np.log(best_size(far)), np.log(fit.params(far)), np.log(fit.params_interval(far))


def least_compute(law, losses):
    C = np.geomspace(1e12, 1e22, 2000)
    best = law.loss(*compute_optimal(C, law.A, law.B, law.alpha, law.beta))
    return np.interp(-np.log(losses), -np.log(best), np.log(C))


def comparison(shape, level, rng, seed):
    def side(law):
        C, N = cells(*shape, rng) if shape[1] > 1 else (C := np.geomspace(1e15, 1e18, shape[0]), best_size(C))
        loss = law.loss(N, C / (6 * N)) * np.exp(level * rng.standard_normal(N.size))
        rows = np.arange(N.size) + 1
        frame = {"row": rows, "run": rows, "params": N, "tokens": C / (6 * N), "flops": C, "loss": loss}
        return analyze(RunTable(frame=pd.DataFrame(frame)), resamples=RESAMPLES, seed=seed)

    # A ladder's sizes are the baseline's best, so there the candidate is only a cheaper copy.
    candidate = CANDIDATE if shape[1] > 1 else replace(LAW, A=LAW.A * 0.9, B=LAW.B * 0.9)
    found = compare(side(LAW), side(candidate), resamples=RESAMPLES, seed=seed)
    for name in found.exponents.keys() & {"isoflop", "surface"}:
        difference = found.exponents[name].difference
        yield f"{name} difference in a", candidate.a - LAW.a, difference.value, difference.interval
    multiplier = found.multiplier
    if not multiplier:
        return

    def gain(flops):
        best = candidate.loss(
            *compute_optimal(flops, candidate.A, candidate.B, candidate.alpha, candidate.beta)
        )
        return least_compute(LAW, best) - np.log(flops)

    top = multiplier.levels[-1]
    for name, truth, estimate in (
        ("multiplier at the top budget", gain(top.candidate_flops), top.multiplier),
        ("multiplier at 10×", gain(multiplier.flops), multiplier.overall),
    ):
        yield name, truth, np.log(estimate.value), np.log(estimate.interval)


def simulate(trial, trials):
    """By quantity: the trials with an interval, the share that cover the truth, and their width."""
    rng, found = np.random.default_rng(0), defaultdict(list)
    for seed in range(trials):
        with suppress(InputError):  # the noise left too little to fit, and the user is told so
            for name, truth, value, interval in trial(rng, seed):
                if interval is not None:
                    found[name].append(np.array([value, *interval]) - truth)
    for name, rows in sorted(found.items()):
        error, low, high = np.array(rows).T
        width = np.median(high - low) / max(np.ptp(np.quantile(error, [0.025, 0.975])), 1e-12)
        yield name, len(rows), np.mean((low <= 0) & (high >= 0)), width


def cases():
    for level in 0.002, 0.01:
        for shape in (3, 5), (6, 6):
            yield "envelope, {} × {}".format(*shape), level, partial(envelope_of_sweep, shape)
        for runs in 15, 40:
            yield f"envelope, ladder of {runs}", level, partial(envelope_of_ladder, runs)
    for share in 0.0, 0.5, 0.9:
        yield f"trunks with {share:.0%} of the variance, 4 × 5", 0.005, partial(trunks, (4, 5), share)
    for shape, level in ((3, 4), 0.01), ((4, 5), 0.002), ((4, 5), 0.01), ((6, 1), 0.005):
        yield "compare, {} × {}".format(*shape), level, partial(comparison, shape)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    args = parser.parse_args()
    print("| Case | Noise | Quantity | Trials | Covered | Width |\n|---|---|---|---|---|---|")
    for case, level, trial in cases():
        if args.only in case:
            for name, count, covered, width in simulate(partial(trial, level), args.trials):
                print(
                    f"| {case} | {level:.1%} | {name} | {count} | {covered:.1%} | {width:.2f}× |", flush=True
                )


if __name__ == "__main__":
    main()
