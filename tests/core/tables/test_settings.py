"""Columns that change what a run's loss, tokens or batch mean: its context, its epochs, its accumulation."""

import ast
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from isoflop.core import PRESETS, InputError, advise, analyze, read_runs, size_model
from isoflop.core.laws.repeated import RepeatedLaw
from tests.core.tuning_trials import trials

CORPUS = 3e8
LAW = RepeatedLaw(PRESETS["epoch"], 8.0, 6.0)


def codes(table):
    return [notice.code for notice in table.notices]


def noisy(rows):
    return rows.assign(loss=rows.loss * np.random.default_rng(0).lognormal(0, 0.002, len(rows)))


@pytest.mark.parametrize("large", ["params > 5e7", "params * tokens > 3e17"])
@pytest.mark.parametrize(
    ("column", "values", "factor"),
    [
        ("seq_len", (512, 4096), 0.95),
        ("Context Length", ("2k", "8k"), 0.96),
        ("config.block_size", (256, 1024), 0.95),
        ("eval_seqlen", (1024, 2048), 0.97),
        ("vocab_size", (8192, 50257), 1.1),
        ("label_smoothing", (0, 0.1), 1.05),
        ("window", (128, 1024), 0.95),
    ],
)
def test_a_setting_that_shifts_the_large_runs_is_refused(grid, large, column, values, factor):
    is_large = grid.eval(large)
    rows = noisy(grid).assign(**{column: np.where(is_large, *values[::-1])})
    assert codes(read_runs(rows)) == ["derived"]
    rows["loss"] *= np.where(is_large, factor, 1)
    with pytest.raises(InputError, match=f"differ in '{column}'") as refusal:
        read_runs(rows)
    one, pooled = (read_runs(rows, where=x) for x in re.findall("`where='(.*?)'`", str(refusal.value)))
    assert len(one.frame) >= len(rows) / 2 and len(pooled.frame) == len(rows)
    assert codes(one) == codes(pooled) == ["derived"]


def test_a_setting_whose_effect_cannot_be_told_is_named(grid):
    ladder = grid[:6].assign(n_ctx=[256, 256, 512, 512, 1024, 1024], vocab=[50257] * 3 + [50304] * 3)
    [message] = [notice.message for notice in read_runs(ladder).notices if notice.code == "mixed-setting"]
    assert "'n_ctx'" in message


@pytest.fixture
def repeated(grid):
    return grid.assign(loss=LAW.loss(grid.params, grid.tokens, grid.tokens.clip(upper=CORPUS)))


@pytest.mark.parametrize(
    "columns",
    [
        lambda passes: {"epochs": passes},
        lambda passes: {"Num Epochs": passes.round(2)},
        lambda passes: {"train/epoch": passes, "num_train_epochs": 3},
        lambda passes: {"passes over data": passes.clip(1)},
        lambda passes: {"repeats": passes.clip(1) - 1},
        lambda passes: {"dataset_size": CORPUS},
        lambda passes: {"corpus tokens (M)": CORPUS / 1e6},
    ],
)
def test_epochs_give_the_unique_tokens(repeated, columns):
    table = read_runs(repeated.assign(**columns(repeated.tokens / CORPUS)))
    assert_allclose(table.frame.unique_tokens, repeated.tokens.clip(upper=CORPUS), rtol=1e-3)
    assert table.frame.unique_tokens[repeated.tokens > CORPUS].nunique() == 1


def test_epochs_are_allowed_for_in_the_answer(repeated):
    analysis = analyze(repeated.assign(epochs=repeated.tokens / CORPUS), resamples=0)
    truth = size_model(compute=1e21, law=LAW, unique_tokens=CORPUS)
    assert advise(analysis, 1e21).best.params == pytest.approx(truth.params, rel=0.02)
    fresh = size_model(compute=1e21, law=analysis)
    assert fresh.params == pytest.approx(size_model(compute=1e21).params, rel=0.02)
    assert "fresh-data" in fresh.warnings
    assert "fresh-data" not in size_model(compute=1e21, law=analysis, unique_tokens=CORPUS).warnings


@pytest.mark.parametrize(
    "epoch",
    [
        lambda log: (log.tokens / CORPUS).round(2),
        lambda log: np.ceil(log.tokens / CORPUS) - 1,
        lambda log: log.groupby("run").tokens.transform("max") / CORPUS,
    ],
    ids=["running", "index", "planned"],
)
def test_a_logs_epochs_give_each_run_one_corpus(epoch):
    runs = [(N, passes) for N in (1e7, 3e7, 9e7) for passes in (2, 5, 12)]
    rows = [(f"{N}-{n}", N, k, k * CORPUS / 4) for N, n in runs for k in range(1, 4 * n + 1)]
    log = pd.DataFrame(rows, columns=["run", "params", "step", "tokens"])
    log["loss"] = LAW.loss(log.params, log.tokens, CORPUS)
    table = read_runs(log.assign(epoch=epoch(log)))
    assert len(table.frame) == 9 and set(table.frame.unique_tokens) == {CORPUS}


@pytest.mark.parametrize(
    "columns",
    [
        lambda rows: {"epochs": 1},
        lambda rows: {"epoch": rows.tokens / 1e12},
        lambda rows: {"epoch": 3 * rows.tokens / rows.tokens.max()},
        lambda rows: {"max_epochs": 1000},
        lambda rows: {"repeats": np.where(rows.params > 5e7, 1, 5) + (rows.params < 2e7)},
        lambda rows: {"best_epoch": np.arange(len(rows))},
        lambda rows: {"dataset_size": 1e5},  # in documents
    ],
)
def test_other_epochs_change_nothing(grid, columns):
    rows = grid.assign(tokens=grid.tokens * np.random.default_rng(0).uniform(1, 2, len(grid)))
    assert "unique_tokens" not in read_runs(rows.assign(**columns(rows))).frame


@pytest.mark.parametrize(("column", "unit"), [("dataset_size", 1), ("unique tokens (M)", 1e6)])
def test_the_size_of_the_data_is_not_the_tokens_trained_on(repeated, column, unit):
    rows = repeated.drop(columns="tokens").assign(**{column: CORPUS / unit}, epochs=repeated.tokens / CORPUS)
    with pytest.raises(InputError, match="more than once") as refusal:
        read_runs(rows)
    formula = ast.literal_eval(re.search("`tokens=(.*?)`", str(refusal.value))[1])
    frame = read_runs(rows, tokens=formula).frame
    assert_allclose(frame.tokens, repeated.tokens)
    assert frame.unique_tokens.max() == CORPUS


def steps(rows):
    return np.ceil(rows.tokens / (rows.whole * 1024))


# Each gives its columns from the `whole` batch and a `part`, which is 1 for small models and 4 for others.
BATCHES = {
    "accumulation": (lambda x: {"batch_size": x.whole / x.part, "grad_acc": x.part}, "batch-assumed"),
    "accumulation, by steps": (
        lambda x: {"bs": x.whole / x.part, "accumulate_grad_batches": x.part, "steps": steps(x)},
        "derived",
    ),
    "whole, by steps": (
        lambda x: {"batch": x.whole, "grad_accum": x.part, "gpus": 8, "iters": steps(x)},
        None,
    ),
    "devices, by steps": (lambda x: {"batch": x.whole / 8, "n_gpus": 8, "max_steps": steps(x)}, "derived"),
    "devices, unsettled": (lambda x: {"batch_size": x.whole, "n_gpus": x.part}, "batch-assumed"),
    "per device": (
        lambda x: {
            "per_device_train_batch_size": x.whole / x.part / 2,
            "gradient_accumulation_steps": x.part,
            "world_size": 2,
        },
        "derived",
    ),
    "model parallel": (lambda x: {"mbs": x.whole / 8, "gpus_per_node": 8, "nodes": 2, "tp": 2}, "derived"),
    "tuned by accumulation": (lambda x: {"micro_batch_size": 8, "gas": x.whole / 16, "dp": 2}, "derived"),
    "tuned by devices": (lambda x: {"batch_per_gpu": 16, "world_size": x.whole / 16}, "derived"),
    "global": (lambda x: {"global_batch_size": x.whole, "grad_accum": x.part, "micro_batch": 2}, None),
    "beside its part": (
        lambda x: {"batch_size": x.whole, "micro_batch_size": 16, "accum": x.whole / 16},
        None,
    ),
    "set by the batch": (lambda x: {"batch_size": x.whole, "accum_steps": x.whole / 16}, "batch-assumed"),
}


@pytest.mark.parametrize("layout", BATCHES)
def test_the_batch_is_that_of_a_whole_step(layout):
    rows = trials(rates=[1e-3, 2e-3, 4e-3], batches=[16, 64, 256]).rename(columns={"batch_size": "whole"})
    columns, code = BATCHES[layout]
    parts = columns(rows.assign(part=np.where(rows.params > 5e7, 4, 1)))
    table = read_runs(rows.drop(columns="whole").assign(**parts))
    found = table.trials
    assert sorted(found.frame.batch_size) == sorted(rows.whole)
    assert (found.batch_unit, found.context) == ("sequences", 1024)
    assert [x.code for x in table.notices if "batch of a step" in x.message] == ([code] if code else [])
