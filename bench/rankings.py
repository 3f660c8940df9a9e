"""Back-test the ranking against trusting the largest small run: `python -m bench.rankings`.

Each set of candidates is cut off some way below its largest common budget, and every pair is put in order
from the runs that are left. The truth is the order of their best runs at that budget.
"""

import math
from contextlib import suppress
from itertools import combinations

import numpy as np
import pandas as pd

from bench.public_tables import PUBLIC_TABLES
from isoflop.core import InputError
from isoflop.core.comparison.ranking import BestRuns, Leads
from isoflop.core.forecast.fitting import fit_forecast
from isoflop.core.runs import variable_of

METHODS = ("largest small run", "half its trend", "all its trend", "forecasts")


def _runs(N, D, loss):
    return pd.DataFrame({"params": N, "tokens": D, "flops": 6.0 * N * D, "loss": loss})


def candidate_sets():
    """Each with the factors in compute by which it is cut."""
    routed = (
        pd.read_csv(PUBLIC_TABLES / "routed-models.csv.gz").sort_values("step").groupby("hyper_id").tail(1)
    )
    routed = routed.query("k == 1 and routing_frequency == 0.5").groupby(["router_type", "num_experts"])
    whole = (x for _, x in routed if x.model_size_label.nunique() == 6)
    yield (
        "Routers and experts",
        [_runs(x.dense_parameter_count, 130e9, x.loss_validation) for x in whole],
        (3, 9),
    )
    porian = pd.read_csv(PUBLIC_TABLES / "porian.csv").query("val == 'val'").groupby("experiment")
    yield (
        "Porian's recipes",
        [_runs(x.n, x.t, x.loss).assign(flops=x.flops) for _, x in porian],
        (4, 16, 64, 256),
    )
    steplaw = pd.read_csv(PUBLIC_TABLES / "steplaw.csv").query("`smooth loss` < 3")
    rates = steplaw.groupby(np.log2(steplaw.lr).mul(2).round())
    best = (x.groupby(["N", "D"], as_index=False)["smooth loss"].min() for _, x in rates)
    yield "Step Law's rates", [_runs(x.N, x.D, x["smooth loss"]) for x in best if len(x) == 17], (3, 9)


def _forecast(rows, flops):
    with suppress(InputError):
        variable = variable_of(rows)
        inputs = [rows[name].to_numpy(float) for name in ([variable] if variable else ["params", "tokens"])]
        fit = fit_forecast(inputs, rows.loss.to_numpy(), variable, E=None, draws=0, seed=0)
        last = rows.loc[rows.flops.idxmax()]
        return float(
            fit.best_loss(
                (last[variable] if variable else 6 * last.params * last.tokens) * flops / last.flops
            )
        )
    return math.nan


def backtest(candidates, cut):
    """For each pair: whether each method is right, and the chance given to the truly better one."""
    curves = [BestRuns.of(x) for x in candidates]
    target = min(x.largest for x in curves)
    truth = np.array([x.loss(np.array(target)) for x in curves])
    small = [x[x.flops <= 1.1 * math.exp(target) / cut] for x in candidates]
    forecasts, rng = [_forecast(x, math.exp(target)) for x in small], np.random.default_rng(0)
    curves = [BestRuns.of(x) for x in small]
    for i, j in combinations(np.argsort(truth), 2):
        found = Leads.of([curves[i], curves[j]], np.zeros(2), math.exp(target))
        lead, change = found.leads[1, -1], found.trends[1] * (target - found.budgets[-1])
        by_forecast = lead < 0 if np.isnan(forecasts[i] + forecasts[j]) else forecasts[i] < forecasts[j]
        draws = found.draws(math.exp(target), rng)
        yield lead < 0, lead + change / 2 < 0, lead + change < 0, by_forecast, np.mean(draws[0] > draws[1])


if __name__ == "__main__":
    print(f"| Candidates | Pairs | {' | '.join(METHODS)} | Right, of those called at 95% |")
    for name, candidates, cuts in candidate_sets():
        found = np.array([row for cut in cuts for row in backtest(candidates, cut)])
        shares = " | ".join(f"{x:.1%}" for x in found[:, :-1].mean(axis=0))
        sure = found[abs(found[:, -1] - 0.5) >= 0.45, -1]
        print(f"| {name} ({len(candidates)}) | {len(found)} | {shares} | {sum(sure > 0.5)} of {len(sure)} |")
