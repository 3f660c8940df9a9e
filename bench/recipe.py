"""The default recipe against the classic one, and how well `quick` fits: `python -m bench.recipe stdlib`.

For each corpus it runs `quick` with its confirmation, and classic cells at the same context and on the same
held-out set. All are kept under --out, so that running it again trains nothing.

A cell's time is its tokens at the speed that `isoflop bench --baseline` measures for its shape, with every
core busy. The default's time to a loss is interpolated in logarithms along its quickest cells.
"""

import argparse
from functools import cache
from pathlib import Path

import numpy as np

from isoflop.core import Size, analyze
from isoflop.trainer import Study, load_study, run_study
from isoflop.trainer.engine.device import describe
from isoflop.trainer.speed import SpeedTest, baselines, ours, timing_cell
from isoflop.trainer.study.grid import Grid, open_data

# Classic's best sizes, with the multiples of its usual rate that its probe chose on the standard library.
CLASSIC = {
    1e11: [("24/1/1", 2.4), ("24/1/1", 1)],
    3e11: [("32/2/1", 1.8), ("32/2/1", 1)],
    1e12: [("32/2/1", 1.8), ("48/2/1", 1)],
    1e13: [("80/3/2", 1), ("64/3/2", 1)],
}
# The default's cells beyond quick's budgets, so that it has one on either side of each of classic's losses.
FURTHER = {1e10: "16/2/2", 1e12: "48/2/3", 2e12: "64/3/4", 5e12: "64/3/4"}
CPU, SECONDS = describe("cpu"), 2


@cache
def tokens_per_second(size, block_size, batch_size, recipe, stock):
    cell = timing_cell(size, block_size, batch_size, recipe=recipe)
    cases = baselines(cell, CPU, SECONDS) if stock else [ours(cell, CPU, SECONDS)]
    return max(SpeedTest(case, CPU).result()["tokens_per_second"] for case in cases)


def seconds_of(cell, stock=False):
    return cell.tokens / tokens_per_second(
        cell.size, cell.block_size, cell.batch_size, cell.recipe.name, stock
    )


def cost_of(loss, runs):
    """Along the (cost, loss) runs that no cheaper one beat, interpolated in logarithms."""
    costs, losses = np.log(sorted(runs)).T
    best = losses == np.minimum.accumulate(losses)
    return np.exp(np.interp(-np.log(loss), -losses[best], costs[best], np.nan, np.nan))


def study_of(budget, size, **settings):
    return Study(budgets=budget, sizes=size, block_size=64, adapt=False, **settings)


def cell_of(budget, size, **settings):
    study = study_of(budget, size, **settings)
    return Grid(study, open_data(study)[1]).at_budget(Size.parse(size), budget)


def train_one(out, workers, budget, size, **settings):
    """The loss and cell of one run."""
    table = run_study(study_of(budget, size, **settings), out, device="cpu", workers=workers)
    return table.frame.loss.item(), cell_of(budget, size, **settings)


def best_classic(data, budget, out, workers):
    tries, classic = [], {"data": data, "recipe": "classic", "batch_size": 16}
    for i, (size, multiple) in enumerate(CLASSIC[budget]):
        lr = float(f"{multiple * Study(budgets=budget, **classic).rules.usual_rate(Size.parse(size)):.2g}")
        tries.append(train_one(out / f"classic-{budget:.0e}-{i}", workers, budget, size, lr=lr, **classic))
    return min(tries, key=lambda pair: pair[0])


def measure(data, out, workers):
    study = load_study("quick", data=data)
    table = run_study(study, out / "quick", device="cpu", workers=workers)
    fits, confirmed = analyze(table), table.source["confirmations"][-1]
    runs = table.frame
    coupled = np.sqrt(np.mean(np.log(runs.loss / fits.forecast.loss(runs.params, runs.tokens)) ** 2))
    print(f"\n{data}: RMS residuals {coupled:.2%} (forecast), {fits.diagnostics.residual:.2%} (surface)")
    for name, fit in {"IsoFLOP": fits.isoflop, "envelope": fits.envelope, "surface": fits.surface}.items():
        low, high = fit.intervals["a"]
        print(f"a, {name}: {fit.a:.3f} ({low:.3f}, {high:.3f}), width {high - low:.3f}")
    print(
        "At {beyond:g}×, {size}: predicted {predicted:.4f} ({interval[0]:.4f}, {interval[1]:.4f}), "
        "measured {loss:.4f}, {error:+.2%}".format(**confirmed)
    )

    grid, frame = Grid(study, open_data(study)[1]), runs[runs.seed == 0]
    near = frame[frame.loss < 1.01 * frame.groupby("budget").loss.transform("min")]
    picked = [*near[["loss", "size", "budget"]].values, [confirmed[x] for x in ("loss", "size", "flops")]]
    default = [(loss, grid.at_budget(Size.parse(size), budget)) for loss, size, budget in picked]
    default += [train_one(out / f"default-{C:.0e}", workers, C, FURTHER[C], data=data) for C in FURTHER]
    classic = {budget: best_classic(data, budget, out, workers) for budget in CLASSIC}
    flops, seconds = [(cell.flops, x) for x, cell in default], [(seconds_of(cell), x) for x, cell in default]
    print("| Classic's FLOPs | Size | Loss | Seconds | Default's FLOPs | Seconds | Sooner | Than stock |")
    for budget, (loss, cell) in classic.items():
        needed, taken = cost_of(loss, flops), cost_of(loss, seconds)
        theirs, stock = seconds_of(cell), seconds_of(cell, stock=True)
        print(
            f"| {budget:.0e} | {cell.size} | {loss:.3f} | {theirs:.1f} | {needed:.1e} | {taken:.1f} "
            f"| {theirs / taken:.1f}× | {stock / taken:.1f}× |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+")
    parser.add_argument("--out", type=Path, default=Path("studies", "recipe"))
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    for data in args.corpora:
        measure(data, args.out / Path(data).stem, args.workers)
