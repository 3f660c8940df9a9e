"""Back-test the ranking against trusting the largest small run: `python -m bench.rankings`.

Each set of candidates is cut off some way below its largest common budget, and every pair is put in order
from the runs that are left. The truth is the order of their best runs at that budget.
"""

from itertools import combinations

import numpy as np
import pandas as pd

from bench.comparisons import fitted
from bench.public_tables import PUBLIC_TABLES
from isoflop.core import compare

METHODS = ("compare", "largest small run", "forecasts")
TIE = 0.003  # in ln loss: about what a second seed changes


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


def best_run(runs, flops):
    """ln of the lowest loss for this compute, along a line between the runs that set a record."""
    best = runs.groupby(np.log(runs.flops).round(6)).loss.min()
    records = best[best == best.cummin()]
    return np.interp(np.log(flops), records.index, np.log(records))


def _forecast(analysis, flops):
    forecast = analysis.forecast
    return forecast.at(forecast.amount_for(flops, analysis.runs.rows)).loss if forecast else np.nan


def backtest(candidates, cut):
    """For each pair: whether each method is right, whether a winner was called, and whether it is a tie."""
    target = min(x.flops.max() for x in candidates)
    truth = [best_run(x, target) for x in candidates]
    small = [x[x.flops <= 1.1 * target / cut] for x in candidates]
    analyses = [fitted(x.astype(float).reset_index(drop=True)) for x in small]
    forecasts = [_forecast(x, target) for x in analyses]
    for i, j in combinations(range(len(candidates)), 2):
        ranking = compare(analyses[i], analyses[j], names=["i", "j"], at=target).ranking
        by_run = best_run(small[i], ranking.runs_flops) < best_run(small[j], ranking.runs_flops)
        by_forecast = by_run if np.isnan(forecasts[i] + forecasts[j]) else forecasts[i] < forecasts[j]
        picks = np.array([ranking[0].name == "i", by_run, by_forecast])
        yield *(picks == (truth[i] < truth[j])), bool(ranking.winner), abs(truth[i] - truth[j]) < TIE


if __name__ == "__main__":
    print(f"| Candidates | Pairs | {' | '.join(METHODS)} | Right, of those called | Each, without ties |")
    for name, candidates, cuts in candidate_sets():
        rows = [row for cut in cuts for row in backtest(candidates, cut)]
        found = pd.DataFrame(rows, columns=[*METHODS, "called", "tie"])
        right = " | ".join(str(found[x].sum()) for x in METHODS)
        called, clear = found[found.called], found[~found.tie]
        calls = f"{called['compare'].sum()} of {len(called)}"
        without_ties = f"{', '.join(str(clear[x].sum()) for x in METHODS)} of {len(clear)}"
        print(f"| {name} ({len(candidates)}) | {len(found)} | {right} | {calls} | {without_ties} |")
