"""How well the default forecast predicts real runs that it has not seen. docs/forecasts.md has the results.

python -m bench.forecasts [PART ...]
"""

import argparse
import itertools
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd

from bench.public_tables import PUBLIC_TABLES
from isoflop.core import Law, analyze, size_model
from isoflop.core.forecast import priors, problem

COLUMNS = ["params", "tokens", "loss"]
ADDITIVE = Law(1.8, 400.0, 2000.0, 0.34, 0.37)


def real_tables(folder="forecasts"):
    """By name. Those whose names begin alike are one family."""
    return {file.stem: pd.read_csv(file) for file in sorted((PUBLIC_TABLES / folder).glob("*.csv"))}


def other_tables():
    """Harder ones: sweeps that were mistuned on purpose, and losses on text unlike the training set."""
    porian, over = (pd.read_csv(PUBLIC_TABLES / name) for name in ("porian.csv", "overtraining.csv"))
    sweeps = porian[~porian.experiment.str.contains("tuned")].rename(columns={"n": "params", "t": "tokens"})
    tables = {f"porian-{name}": rows for name, rows in sweeps.groupby("experiment")}
    losses = [name for name in over if name.startswith("loss") and name != "loss_c4_val"]
    return tables | {f"overtraining-{name}": over.assign(loss=over[name]) for name in losses}


def misses(answer, name, truth):
    """The score is the interval's width, plus 40 times the distance of a miss (Gneiting and Raftery 2007)."""
    low, high = answer.intervals[name]
    outside = abs(np.log(truth / np.clip(truth, low, high)))
    return {
        "what": "loss" if name == "loss" else "best size",
        "error": np.mean(np.abs(np.log(getattr(answer, name) / truth))),
        "inside": np.mean((low <= truth) & (truth <= high)),
        "score": np.mean(np.log(high / low) + 40 * outside),
        "half-width": np.mean(np.log(high / low)) / 2,
    }


def score_runs(fitted, runs, **options):
    law = analyze(fitted[COLUMNS], resamples=1000, **options)
    answer = size_model(params=runs.params.to_numpy(), tokens=runs.tokens.to_numpy(), law=law)
    return misses(answer, "loss", runs.loss.to_numpy())


def measured_bottom(table):
    """The budget and the best size of the largest valley that has five sizes near its bottom."""
    for budget in table.flops[table.flops >= table.flops.max() / 30].sort_values(ascending=False):
        valley = table[np.isclose(np.log(table.flops), np.log(budget), rtol=0, atol=0.12)]
        valley = valley[valley.loss <= 1.04 * valley.loss.min()]
        if valley.params.nunique() >= 5:
            parabola = np.polynomial.Polynomial.fit(np.log(valley.params), np.log(valley.loss), 2)
            [bottom] = np.exp(parabola.deriv().roots().clip(0, 50))
            if parabola.coef[2] > 0 and valley.params.min() < bottom < valley.params.max():
                return valley.flops.median(), bottom
    return None


def cuts(table, budget, reaches):
    """Each reach that leaves a new set of a dozen runs or more, with those runs."""
    sizes = set()
    for reach in reaches:
        cheap = table[table.flops * reach <= 1.15 * budget]
        usable = (
            len(cheap) >= 12 and cheap.params.nunique() >= 3 and cheap.flops.max() >= 8 * cheap.flops.min()
        )
        if usable and len(cheap) not in sizes:
            sizes.add(len(cheap))
            yield reach, cheap


def with_a_bad_run(runs, factor):
    """The best of the largest runs has its loss multiplied."""
    spoiled = runs.copy()
    spoiled.loc[runs.loss[1.3 * runs.flops >= runs.flops.max()].idxmin(), "loss"] *= factor
    return spoiled


def beyond(tables, reaches=(10, 30, 100), factor=1.0):
    cases = []
    for name, table in tables.items():
        table = table[COLUMNS].astype(float).assign(flops=lambda t: 6 * t.params * t.tokens)
        top, family = table.flops.max(), name.split("-")[0]
        dearest = table[table.flops >= top / 2].pipe(lambda t: t[t.loss <= 1.03 * t.loss.min()])
        for reach, cheap in cuts(table, top, reaches):
            found = score_runs(with_a_bad_run(cheap, factor), dearest)
            cases.append({"family": family, "reach": reach, **found})
        budget, bottom = measured_bottom(table) or (0, 0)
        for reach, cheap in cuts(table, budget, reaches):
            law = analyze(with_a_bad_run(cheap, factor)[COLUMNS], resamples=1000)
            answer = size_model(compute=budget, law=law)
            cases.append({"family": family, "reach": reach, **misses(answer, "params", bottom)})
    return pd.DataFrame(cases)


def families():
    """Each family scored under the priors that suit the others best."""
    trials = []
    for bend, floor in itertools.product((0.04, 0.07, 0.1), (0.1, 0.2, 0.4)):
        with patch.object(problem, "CONSTANTS", replace(priors.CONSTANTS, bend=bend, floor_sd=floor)):
            trials.append(beyond(real_tables() | real_tables("forecasts-2")))
    errors = [cases[cases.what == "loss"].groupby("family").error.mean() for cases in trials]
    chosen = {name: np.argmin([x.drop(name).mean() for x in errors]) for name in errors[0].index}
    return pd.concat(trials[i][trials[i].family == name] for name, i in chosen.items())


def inside():
    """A random fifth of each table's runs, predicted from the rest."""
    cases = []
    for (name, table), seed in itertools.product(real_tables().items(), range(3)):
        held = table.sample(frac=0.2, random_state=seed)
        cases.append({"family": name.split("-")[0], "reach": 1, **score_runs(table.drop(held.index), held)})
    return pd.DataFrame(cases)


def farseer():
    table = pd.read_csv(PUBLIC_TABLES / "scalebench" / "farseer.csv").rename(
        columns={"N": "params", "D": "tokens"}
    )
    found = score_runs(table[table.split == "train"], table[table.split != "train"])
    return pd.DataFrame([{"family": "farseer", "reach": 1, **found}])


def simulated(tables=100):
    """Additive laws with 0.1 to 1% noise: a real run at the true best size, and that size."""
    cases, rng = [], np.random.default_rng(0)
    C = np.repeat([1e18, 3e18, 1e19, 3e19, 1e20], 6)
    N = (C / 120) ** 0.5 * np.tile(np.geomspace(0.25, 4, 6), 5)
    for noise, _ in itertools.product((0.001, 0.003, 0.01), range(tables // 3)):
        loss = ADDITIVE.loss(N, C / 6 / N) * rng.lognormal(0, noise, N.size)
        law = analyze(pd.DataFrame({"params": N, "tokens": C / 6 / N, "loss": loss}), resamples=400)
        for reach in 10, 100:
            true = size_model(compute=reach * 1e20, law=ADDITIVE)
            run = size_model(params=true.params, tokens=true.tokens, law=law)
            found = misses(run, "loss", true.loss * rng.lognormal(0, noise))
            cases.append({"family": noise, "reach": reach, **found})
            found = misses(size_model(compute=reach * 1e20, law=law), "params", true.params)
            cases.append({"family": noise, "reach": reach, **found})
    return pd.DataFrame(cases)


def summary(cases):
    """Each family counts once in a mean. Half-widths are medians, by reach."""
    means = cases.groupby(["what", "family"])[["error", "inside", "score"]].mean().groupby("what").mean()
    return means.join(cases.pivot_table("half-width", "what", "reach", "median").add_prefix("± at "))


PARTS = {
    "beyond": lambda: beyond(real_tables()),
    "low": lambda: beyond(real_tables(), factor=0.94),
    "high": lambda: beyond(real_tables(), factor=1.06),
    "bent": lambda: beyond(real_tables("forecasts-2")),
    "families": families,
    "far": lambda: beyond(real_tables(), (300, 1000)),
    "inside": inside,
    "farseer": farseer,
    "others": lambda: beyond(other_tables()),
    "simulated": simulated,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    for name in parser.parse_args().parts or PARTS:
        print(f"\n{name}\n{summary(PARTS[name]()).round(4).to_string()}", flush=True)


if __name__ == "__main__":
    main()
