"""How well `next_runs` chooses: `python -m bench.next_runs farseer | development | promises | design`.

farseer      R² on ScaleBench's test rows, after buying training rows for a share of their FLOPs
development  the same without the test rows: the dearest training rows, and other tables', are held out
promises     the width that was promised, beside that of a refit with the real losses
design       against the timed study's own design, on the laws of design_gain.py

A chooser sees a row's loss only once it has bought the row. All are scored by the same forecast.
"""

import math
import sys

import numpy as np
import pandas as pd

from bench.public_tables import PUBLIC_TABLES, public_table
from isoflop.core import InputError, analyze, next_runs, read_runs
from isoflop.core.forecast.fitting import fit_forecast

SHARES = (0.01, 0.05, 0.1)
ROUNDS = (0.03, 0.2, 1.0)  # the share of the budget spent by the end of each
COUNTS = ["params", "tokens"]
OTHER_TABLES = ("chinchilla-240", "llama3", "marin", "steplaw")


def with_flops(frame):
    return frame[[*COUNTS, "loss"]].assign(flops=6 * frame.params * frame.tokens).reset_index(drop=True)


def farseer():
    rows = pd.read_csv(PUBLIC_TABLES / "scalebench" / "farseer.csv").rename(
        columns={"N": "params", "D": "tokens"}
    )
    return with_flops(rows[rows.split == "train"]), with_flops(rows[rows.split == "test"])


def by_next_runs(pool, budget, at, first=0):
    """It starts from one of the cheapest rows, and asks once a round."""
    bought = [pool.flops.sort_values().index[first]]
    for share in ROUNDS:
        spend = share * budget - pool.flops[bought].sum()
        try:
            plan = next_runs(pool.loc[bought], spend=spend, at=at, candidates=pool[COUNTS])
        except InputError:  # nothing is that cheap
            continue
        bought += [run.row - 1 for run in plan.runs]
    assert pool.flops[bought].sum() <= budget * (1 + 1e-9)
    return pool.loc[bought]


def in_order(rows, budget):
    """Each in turn, if it can still be afforded."""
    bought = []
    for row, cost in rows.flops.items():
        if cost <= budget:
            bought.append(row)
            budget -= cost
    return rows.loc[bought]


def scores(bought, test):
    """R², and the mean error as a share of the loss."""
    try:
        inputs = [bought[name].to_numpy() for name in COUNTS]
        fit = fit_forecast(inputs, bought.loss.to_numpy(), None, E=None, draws=0, seed=0)
    except InputError:
        return -math.inf, math.inf
    errors = fit.loss(test.params, test.tokens) - test.loss
    return 1 - np.mean(errors**2) / (np.var(test.loss) or math.nan), np.mean(abs(errors) / test.loss)


def compare(name, pool, test, starts=5, shuffles=40):
    at = math.exp(np.log(test.flops).mean())
    print(
        f"{name}: {len(pool)} rows to buy, {len(test)} to forecast. With all: R² {scores(pool, test)[0]:.3f}"
    )
    for share in SHARES:
        budget = share * pool.flops.sum()
        found = {
            "next": [by_next_runs(pool, budget, at, first) for first in range(starts)],
            "cheapest": [in_order(pool.sort_values("flops"), budget)],
            "random": [in_order(pool.sample(frac=1, random_state=seed), budget) for seed in range(shuffles)],
        }
        line = f"  {share:4.0%}"
        for chooser, tries in found.items():
            r2, error = np.array([scores(bought, test) for bought in tries]).T
            line += (
                f" | {chooser} {np.median(r2):6.3f} ({r2.min():.2f} to {r2.max():.2f}) {np.median(error):.2%}"
            )
        print(line)


def without_dearest(frame, reach):
    """Rows to buy; and rows `reach` times dearer, near the best of their cost, to forecast."""
    top = frame[frame.flops > frame.flops.max() / 2.5]
    test = top[top.loss < 1.05 * top.loss.min()]
    return frame[frame.flops < test.flops.min() / reach].reset_index(drop=True), test


def development():
    train = farseer()[0]
    compare("farseer's training rows", *without_dearest(train, 1.7), starts=3)
    compare("those under 1e21", *without_dearest(train[train.flops < 1e21], 1.7), starts=3)
    for name in OTHER_TABLES[:3]:
        compare(name, *without_dearest(with_flops(public_table(PUBLIC_TABLES, name).frame), 1.7), starts=3)


def promises():
    tables = {"farseer": farseer()[0]} | {
        x: with_flops(public_table(PUBLIC_TABLES, x).frame) for x in OTHER_TABLES
    }
    ratios = []
    for name, frame in tables.items():
        for share in 0.25, 0.5:
            made = frame[frame.flops <= 1.01 * frame.flops.quantile(share)]
            for multiple in 1, 5:
                at, spend = 10 * frame.flops.max(), multiple * made.flops.sum()
                plan = next_runs(made, spend=spend, at=at, candidates=frame[COUNTS])
                grown = pd.concat([made, frame.loc[[run.row - 1 for run in plan.runs]]])
                real = analyze(read_runs(grown), resamples=1000).forecast.at(at).width
                ratios.append(real / plan.expected.width)
                now = f"{plan.now.width:.1%}" if plan.now else "none"
                widths = f"{now}, promised {plan.expected.width:.1%}, got {real:.1%}"
                print(f"{name:15} {len(made):3} + {len(plan.runs)}: {widths}")
    print(
        "Real over promised, at 0, 10, 50, 90 and 100%:", np.quantile(ratios, [0, 0.1, 0.5, 0.9, 1]).round(2)
    )


def design(trials=8, share=0.45):
    """Both are scored by the forecast's RMS error in ln N* and in ln loss, at design_gain's target."""
    from bench import design_gain as timed
    from isoflop.core.models.flops import FlopCount

    sizes, costs = np.exp(timed.RUNGS)
    count, rng = FlopCount.through(sizes[sizes < 1e9], costs[sizes < 1e9]), np.random.default_rng(0)

    def errors(law, runs):
        N, D, loss = np.array(runs).T
        fit = fit_forecast([N, D], loss, None, E=None, draws=0, seed=0)
        size = math.exp(timed.best_size(fit.law))
        model = size, timed.TARGET / count(size)
        return math.log(size) - timed.best_size(law), math.log(fit.loss(*model) / law.loss(*model))

    def trial(law, noise):
        def run(N, D):
            return N, D, float(law.loss(N, D)) * math.exp(noise * rng.normal())

        best_rate = math.exp(rng.uniform(-1.2, 1.2))

        def loss(entry):
            off = math.log(entry.cell.lr / timed.Recipe().usual_rate(entry.cell.size) / best_rate)
            return run(entry.cell.params, entry.cell.tokens)[2] * (1 + timed.RATE_PENALTY * off**2)

        total = share * timed.FIXED_FLOPS
        study = timed.Study(time=total / timed.SPEED, block_size=timed.OVERNIGHT.block_size)
        simulation = timed.Simulation(timed.Pace([(1.0, timed.SPEED)], workers=1))
        entries = simulation.play(simulation.timed_design(study, timed.DataSummary(256), total / 240), loss)
        cells = [entry.cell for entry in entries if entry.role != "probe"]
        # Neither pays for a wrong rate, and ours gets only the FLOPs that the other did not spend on probes.
        theirs, budget = [run(x.params, x.tokens) for x in cells], sum(x.flops for x in cells)
        ours = [min(theirs, key=lambda x: x[0] * x[1])]
        for part in ROUNDS:
            frame = pd.DataFrame(ours, columns=[*COUNTS, "loss"]).assign(
                flops=lambda x: count(x.params) * x.tokens
            )
            spend = part * budget - frame.flops.sum()
            grid = [
                (N, spend * x / 12 / count(N))
                for N in sizes[sizes < 1e8]
                for x in (12, 9, 8, 6, 4, 3, 2, 1, 0.3)
            ]
            listed = pd.DataFrame([x for x in grid if 1 < x[1] / x[0] < 2000], columns=COUNTS)
            plan = next_runs(frame, spend=spend, at=timed.TARGET, candidates=listed)
            ours += [run(x.params, x.tokens) for x in plan.runs]
        return *errors(law, theirs), *errors(law, ours)

    print("law             noise | timed design: size   loss | next: size   loss")
    for noise in 0.002, 0.01:
        for name, law in timed.LAWS.items():
            rms = np.sqrt(np.mean(np.square([trial(law, noise) for _ in range(trials)]), axis=0))
            print("{:<15} {:.1%}  | {:18.2f} {:6.2%} | {:10.2f} {:6.2%}".format(name, noise, *rms))


if __name__ == "__main__":
    jobs = {"development": development, "promises": promises, "design": design}
    (jobs | {"farseer": lambda: compare("farseer", *farseer())})[sys.argv[1]]()
