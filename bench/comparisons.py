"""How often does `compare` call a winner, and does its band hold the truth?

    python -m bench.comparisons [--pairs 1000] [--seed 0]

A table has five sizes at each of five budgets, from 1e17 to 1e19 FLOPs, with 0.3% noise. One in four has
finished only one or two runs of its top budget. One in four has a run that is 1 to 3% lucky, in its top two.
"""

import argparse

import numpy as np
import pandas as pd

from isoflop.core import Law, RunTable, analyze, compare

LAW = Law(1.81, 453.0, 1827.0, 0.3485, 0.365)
BUDGETS = (1e17, 3e17, 1e18, 3e18, 1e19)
TARGETS = (1e19, 1e20, 1e21, 3e21)
GAINS = {
    "Equal laws": lambda C: 1.0,
    "A constant 1.4×": lambda C: 1.4,
    "1.5× at 1e18, fading as C^−0.065": lambda C: 1.5 * (C / 1e18) ** -0.065,  # to 1× at 5e20
}


def sweep(gain, rng, noise=0.003, off=(0.25, 0.5, 1, 2, 4)):
    """The runs of a recipe whose compute is worth `gain(C)` times as much, at sizes `off` from the usual."""
    C = np.repeat(BUDGETS, len(off))
    N = np.sqrt(C / 120) * np.tile(off, len(BUDGETS))
    D, worth = C / (6 * N), np.sqrt(gain(C))
    loss = LAW.loss(worth * N, worth * D) * np.exp(noise * rng.standard_normal(C.size))
    return pd.DataFrame({"params": N, "tokens": D, "flops": C, "loss": loss})


def with_mishaps(runs, rng):
    if rng.random() < 0.25:
        runs = runs.drop(rng.choice(runs.index[-5:], rng.integers(3, 5), replace=False))
    if rng.random() < 0.25:
        runs.loc[rng.choice(runs.index[runs.flops >= BUDGETS[-2]]), "loss"] *= 1 - rng.uniform(0.01, 0.03)
    return runs


def fitted(runs):
    rows = np.arange(len(runs)) + 1
    return analyze(RunTable(frame=runs.assign(row=rows, run=rows.astype(str))), resamples=0)


def simulate(pairs, seed=0, targets=TARGETS):
    """By case and target: the shares of pairs with each outcome, and the median multiplier."""
    rng, found = np.random.default_rng(seed), []
    for _ in range(pairs):
        baseline = fitted(with_mishaps(sweep(GAINS["Equal laws"], rng), rng))
        for case, gain in GAINS.items():
            candidate = fitted(with_mishaps(sweep(gain, rng), rng))
            for at in targets:
                comparison = compare(baseline, candidate, names=["baseline", "candidate"], at=at)
                ranking, multiplier = comparison.ranking, comparison.multiplier.overall
                found.append(
                    {
                        "case": case,
                        "at": at,
                        "candidate": ranking.winner == "candidate",
                        "baseline": ranking.winner == "baseline",
                        "covered": multiplier.interval[0] <= gain(at) <= multiplier.interval[1],
                        "crossing": bool(ranking.crossings),
                        "multiplier": multiplier.value,
                    }
                )
    groups = pd.DataFrame(found).groupby(["case", "at"], sort=False)
    return groups.mean().assign(multiplier=groups.multiplier.median())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print("| Case | At | Truth | Median | Candidate called | Baseline called | Band holds | Crossing |")
    for (case, at), x in simulate(args.pairs, args.seed).iterrows():
        shares = " | ".join(f"{x[name]:.1%}" for name in ("candidate", "baseline", "covered", "crossing"))
        print(f"| {case} | {at:.0e} | {GAINS[case](at):.2f}× | {x.multiplier:.2f}× | {shares} |")


if __name__ == "__main__":
    main()
