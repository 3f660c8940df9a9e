import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from isoflop.core import InputError, analyze, next_runs, read_runs, size_model

QUICK = Path(__file__).parents[2] / "stored" / "0.2.0" / "quick"
AT = 1e22


def measured(params, tokens, noise=0.003, seed=0):
    params, tokens = np.broadcast_arrays(np.asarray(params, float), np.asarray(tokens, float))
    loss = 1.8 + 400 / params**0.34 + 2000 / tokens**0.37
    loss = loss * np.exp(noise * np.random.default_rng(seed).normal(size=loss.shape))
    return pd.DataFrame({"params": params.ravel(), "tokens": tokens.ravel(), "loss": loss.ravel()})


def at_budgets(budgets, ratios, **options):
    C, ratio = np.meshgrid(budgets, ratios)
    return measured(N := np.sqrt(C / (6 * ratio)), N * ratio, **options)


def refit(table, runs):
    added = measured([x.params for x in runs], [x.tokens for x in runs], seed=1)
    return analyze(pd.concat([table, added]), resamples=1000)


def width(analysis):
    low, high = size_model(compute=AT, law=analysis).intervals["loss"]
    return np.log(high / low) / 2


@pytest.fixture(scope="module")
def sweep():
    return at_budgets([1e17, 1e18, 1e19], [4, 12, 36, 108, 324])


@pytest.fixture(scope="module")
def plan(sweep):
    return next_runs(sweep, spend=2e20, at=AT)


def test_the_forecast_now_is_the_one_that_sizing_gives(sweep, plan):
    answer = size_model(compute=AT, law=analyze(sweep, resamples=1000))
    assert plan.now.interval == pytest.approx(answer.intervals["loss"])
    assert plan.now.params == pytest.approx(answer.params)


def test_the_promise_is_what_a_refit_gives(sweep, plan):
    assert 1.5e20 < plan.flops <= 2e20
    assert width(refit(sweep, plan.runs)) == pytest.approx(plan.expected.width, rel=0.15)
    assert plan.expected.width < 0.7 * plan.now.width


def test_the_runs_beat_plain_ways_to_spend_as_much(sweep, plan):
    for other in at_budgets([1e19], np.geomspace(4, 324, 20)), at_budgets([4e19], [4, 12, 36, 108, 324]):
        assert width(refit(sweep, plan.runs)) < width(refit(sweep, list(other.itertuples())))


def test_the_working_law_is_the_forecast(sweep, plan):
    assert plan.law.law.values == pytest.approx(plan.forecast.law.values)


@pytest.mark.parametrize(
    "table",
    [
        at_budgets(np.geomspace(1e17, 1e19, 6), [20]),
        at_budgets([1e19], [4, 12, 36, 108, 324]),
        at_budgets([1e18, 3e18, 1e19], [300, 600, 1200]),
        measured([2e7, 5e7, 1e8, 3e8], 4e9),
        at_budgets([1e18], [20]),
    ],
    ids=["ladder", "one budget", "unbracketed", "one length", "one run"],
)
def test_a_table_with_no_best_size_gets_one(table):
    plan = next_runs(table, spend=1e20, at=AT)
    assert not (plan.now and plan.now.size_found)
    after = refit(table, plan.runs)
    truth = size_model(compute=AT, law="1.8,400,2000,0.34,0.37").params
    low, high = size_model(compute=AT, law=after).intervals["params"]
    assert low < truth < high < 30 * low
    assert width(after) == pytest.approx(plan.expected.width, rel=0.5)


def test_candidates_keep_their_columns_and_their_losses_are_not_read(sweep, tmp_path):
    listed = at_budgets(np.geomspace(1e18, 1e21, 25), np.geomspace(2, 500, 20))
    listed = pd.concat([listed, sweep], ignore_index=True).assign(name=lambda x: "run-" + x.index.astype(str))
    plan = next_runs(sweep, spend=2e20, at=AT, candidates=listed, max_runs=3)
    assert 1 <= len(plan.runs) <= 3 and plan.flops <= 2e20
    for run in plan.runs:
        assert (run.params, run.tokens) == tuple(listed.loc[run.row - 1, ["params", "tokens"]])
        assert run.columns == {"name": f"run-{run.row - 1}"} and run.row <= 500 and not run.build
    typed = pd.DataFrame({"N (M)": listed.params / 1e6, "compute": 6 * listed.params * listed.tokens})
    typed.to_csv(tmp_path / "list.csv", index=False)
    again = next_runs(sweep, spend=2e20, at=AT, candidates=tmp_path / "list.csv", max_runs=3)
    assert [run.row for run in again.runs] == [run.row for run in plan.runs]


def test_no_rate_or_steps_are_made_up(plan):
    for run in json.loads(json.dumps(plan.to_dict(), allow_nan=False))["runs"]:
        assert run["lr"] is run["steps"] is run["command"] is None
        assert run["model"]["params"] == run["params"]


def test_tuning_trials_give_the_rate(sweep):
    def best(params):
        return 3e-3 * (params / 1e8) ** -0.3

    trials = [
        sweep.assign(lr=best(sweep.params) * x, loss=sweep.loss * (1 + 0.02 * np.log(x) ** 2))
        for x in (0.25, 0.5, 1, 2, 4)
    ]
    for run in next_runs(pd.concat(trials), spend=2e20, at=AT).to_dict()["runs"]:
        assert run["lr"] == pytest.approx(best(run["params"]), rel=0.1)


def test_a_study_gets_its_own_models():
    plan = next_runs(read_runs(QUICK), spend=1e13, at=1e15)
    assert plan.flops <= 1e13
    for run in plan.to_dict()["runs"]:
        assert run["tokens"] == run["steps"] * 16 * 64
        assert f"--lr {run['lr']} " in run["command"]


def test_a_sum_too_small_to_matter_is_called_so(sweep):
    assert "little-gain" in [x.code for x in next_runs(sweep, spend=1e16, at=AT).warnings]


@pytest.mark.parametrize("seed", range(8))
def test_any_plan_is_within_its_means(seed):
    random = np.random.default_rng(seed)
    sizes = 10 ** random.uniform(6, 9, random.integers(1, 12))
    table = measured(sizes, sizes * 10 ** random.uniform(0, 3, len(sizes)), noise=0.02, seed=seed)
    spend, most = 10 ** random.uniform(16, 24), int(random.integers(1, 9))
    plan = next_runs(table, spend=spend, at=AT, max_runs=most)
    assert 1 <= len({(x.params, x.tokens) for x in plan.runs}) == len(plan.runs) <= most
    assert plan.flops <= spend * (1 + 1e-9) and max(x.flops for x in plan.runs) <= AT * (1 + 1e-9)
    json.dumps(plan.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spend": 0}, "`spend` must be"),
        ({"spend": 100}, "far from any run"),
        ({"at": np.nan}, "`at` must be"),
        ({"max_runs": 0}, "from 1 to 64"),
        ({"candidates": pd.DataFrame({"params": [1e9]})}, "two of the columns"),
        ({"candidates": pd.DataFrame({"params": ["1B", "big"], "tokens": 1e9})}, "Candidate 2 has 'big'"),
        ({"candidates": pd.DataFrame({"params": [1e10], "tokens": 1e12})}, "cheapest candidate costs 6e22"),
        ({"candidates": at_budgets([1e18], [12])}, "in the table already"),
    ],
)
def test_bad_input_is_named(sweep, options, message):
    with pytest.raises(InputError, match=message):
        next_runs(sweep, **{"spend": 1e20, "at": AT} | options)


def test_a_table_of_sizes_alone_cannot_be_priced():
    with pytest.raises(InputError, match="needs real counts of two"):
        next_runs(measured([2e7, 5e7, 1e8, 3e8], 4e9).drop(columns="tokens"), spend=1e20)


@pytest.mark.parametrize(("floor", "name"), [(None, "95% interval"), (1.8, "Rough range")])
def test_an_interval_has_the_name_that_the_fit_gives_it(sweep, floor, name):
    analysis = analyze(sweep, E=floor, resamples=200)
    plan = next_runs(analysis, spend=2e20, at=AT)
    assert (
        plan.to_dict()["calibrated"] == size_model(compute=AT, law=analysis).basis.calibrated == (not floor)
    )
    other = ({"95% interval", "Rough range"} - {name}).pop()
    assert name in plan._repr_html_() and other not in plan._repr_html_()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"params": [200, 500, 1000], "tokens": [40, 20, 30]}, "'tokens' runs from 20 to 40"),
        ({"N": [2e8, 5e8], "D": [4e4, 2e4]}, "Perhaps 'D' is not in plain tokens"),
        ({"params": [2e8, 5e8], "compute": [12, 30]}, "derived from 'compute'"),
        ({"params": [2e8, 5e8], "tokens": [4e9, 2e9], "flops": [4.8e9, 6e9]}, "typically 1e-09 times"),
        ({"params": ["200M", "500M", "1B"], "tokens": ["4B", "20", "3B"]}, "Candidate 2 has '20'"),
        ({"params": [2e8] * 3, "tokens": [4e9] * 3, "flops": [4.8e18, 4.8e18, 4.8e15]}, "in rows 3"),
    ],
)
def test_candidates_that_lack_a_unit_are_refused_without_naming_an_option(sweep, columns, message):
    with pytest.raises(InputError, match=message) as refusal:
        next_runs(sweep, spend=1e20, candidates=pd.DataFrame(columns))
    assert "`" not in str(refusal.value)


def test_candidates_take_their_units_from_the_header_and_a_total_is_none(sweep):
    rows = [
        ("a", "200", "4"),
        ("name", "params (M)", "tokens (B)"),
        ("b", "500", "20"),
        ("Total", "700", "24"),
    ]
    plan = next_runs(sweep, spend=2e20, candidates=pd.DataFrame(rows, columns=rows[1]))
    listed = {(1, 2e8, 4e9), (3, 5e8, 2e10)}
    assert plan.runs and {(run.row, run.params, run.tokens) for run in plan.runs} <= listed
