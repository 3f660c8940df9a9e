"""How well the laws of the learning rate and the batch size choose: `python -m bench.hyperparameters`."""

import sys
import time

import numpy as np
import pandas as pd

from isoflop.core import read_runs
from isoflop.core.laws.tuning import fit_hyperparameters
from tests.core.tuning_trials import RATES, best_lr, trials


def excess_losses(frame, fitted, loss):
    """For each pair of Step Law's that is not `fitted`, how far the advised trial lies above its best."""
    laws = fit_hyperparameters(read_runs(frame[fitted], loss=loss).trials).laws
    found = []
    for (N, D), pair in frame[~fitted].groupby(["N", "D"]):
        distance = np.hypot(np.log(pair.lr / laws["lr"](N, D)), np.log(pair.bs / laws["batch_size"](N, D)))
        found.append(pair["smooth loss"][distance.idxmin()] / pair["smooth loss"].min() - 1)
    return found


def simulate(name, count=100, **grid):
    """At ten times the largest size and its tokens, for a model whose optimum drifts as the others' do."""
    errors, inside = [], []
    for seed in range(count):
        law = fit_hyperparameters(read_runs(trials(drift=0.15, seed=seed, **grid)).trials).laws["lr"]
        truth = best_lr(2e9, 8e10) * np.exp(0.15 * np.random.default_rng([seed, 1]).standard_normal())
        low, high = law.interval(2e9, 8e10)
        errors.append(abs(np.log(law(2e9, 8e10) / truth)))
        inside.append(low < truth < high)
    print(f"{name}: the rate is {np.exp(np.mean(errors)):.2f}× off, and {np.mean(inside):.0%} are in range")


if __name__ == "__main__":
    steplaw = pd.read_csv(sys.argv[1] if len(sys.argv) > 1 else "../shared/data/steplaw.csv")
    for column in "smooth loss", None, "loss":
        excess = excess_losses(steplaw, 6.0 * steplaw.N * steplaw.D < 1.2e20, column)
        print(f"By {column or 'default'}: {np.mean(excess):.3%} above the best, {max(excess):.3%} at worst")
    table, start = read_runs(steplaw, loss="smooth loss"), time.process_time()
    fit_hyperparameters(table.trials)
    print(f"All {len(steplaw):,} trials: {time.process_time() - start:.3f} s of CPU")
    simulate("Rates and batches 2× apart")
    simulate("Rates 4× apart, one batch", rates=RATES[::2], batches=[128])
    simulate("1% noise", noise=0.01)
    simulate("Rates 10× apart, one batch", rates=[1e-4, 1e-3, 1e-2, 1e-1], batches=[128])
    simulate("Rates that stop short", rates=RATES[RATES < 0.004], batches=[128])
