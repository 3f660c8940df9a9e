"""Logs that real trainers wrote, through tests/real_trainers/write_logs.py, against their own objects."""

import json
import shutil
from pathlib import Path

import pytest

from isoflop.core import read_runs
from isoflop.core.logs.files import read_log

LOGS = Path(__file__).parent / "written" / "trainers"
TRUTHS = json.loads((LOGS.parent / "truths.json").read_text())


@pytest.mark.parametrize("name", ["untied-resumed", "experts"])
def test_each_of_the_trainers_counts_is_what_its_name_says(name):
    truth, log = TRUTHS[name], read_log(LOGS / name)
    used = truth["params"] - truth["input_embedding_params"]
    counts = {role: truth[role] for role in ("params", "embedding_params", "tokens")}
    assert log.result().counts == pytest.approx(counts | {"flops": 6 * used * truth["tokens"]})
    assert (log.result().loss, log.settings["batch_size"]) == (truth["loss"], truth["batch_size"])
    for count, params in ("all", truth["params"]), (None, truth["params"] - truth["embedding_params"]):
        last = read_runs(LOGS / name, count=count).frame.iloc[-1]
        assert (last.params, last.tokens, last.loss) == (params, truth["tokens"], truth["loss"])


def test_the_trainers_events_give_the_same_though_it_resumed_into_another_folder():
    truth, table = TRUTHS["untied-resumed"], read_runs(LOGS / "untied-resumed" / "runs", count="all")
    assert table.frame.run.nunique() == 1 and table.frame.step.tolist() == [12, 24, 30]
    assert table.frame.params.tolist() == [truth["params"]] * 3 and table.frame.loss[2] == truth["loss"]


@pytest.mark.parametrize("only", [None, "metrics.csv", "*.tfevents.*"])
def test_lightning_resumed_is_one_run_by_either_logger(tmp_path, only):
    truth, folder = TRUTHS["lightning-resumed"], shutil.copytree(LOGS / "lightning-resumed", tmp_path / "run")
    for version in list(folder.glob("lightning_logs/*")):
        if only and not any(version.glob(only)):
            shutil.rmtree(version)
    result, frame = read_log(folder).result(), read_runs(folder, tokens="step*1024+1024").frame
    assert (result.loss, result.step) == (pytest.approx(truth["loss"]), truth["steps"] - 1)
    assert result.counts == {"params": truth["params"]} and set(frame.params) == {truth["params"]}
    assert frame.run.nunique() == 1 and frame.tokens.tolist() == [
        truth["tokens"] * k / 4 for k in range(1, 5)
    ]
    assert frame.loss.iloc[-1] == result.loss and set(frame.width) == {16}


def test_the_loss_in_lightnings_progress_bar_is_not_taken_for_a_later_one():
    log = read_log(LOGS / "lightning-between-validations")
    assert (log.result().step, log.last_step) == (49, 65)
    table = read_runs(LOGS / "lightning-between-validations", tokens="step*512")
    assert "early-loss" in [notice.code for notice in table.notices]


def test_torchtitans_tflops_is_a_rate_and_its_size_is_printed():
    truth, result = TRUTHS["torchtitan"], read_log(LOGS / "torchtitan").result()
    assert result.counts == {"params": truth["params"], "tokens": truth["tokens"]}
    last = read_runs(LOGS / "torchtitan").frame.iloc[-1]
    assert (last.params, last.tokens, last.loss) == (truth["params"], truth["tokens"], result.loss)
    assert result.loss == pytest.approx(truth["loss"])


@pytest.mark.parametrize("name", ["torchtitan", "untied-resumed", "experts"])
def test_what_a_trainer_printed_gives_its_loss_to_the_digits_printed(tmp_path, name):
    shutil.copy(LOGS / name / "console.out", tmp_path)
    log = read_log(tmp_path)
    assert log.result().held_out and log.result().loss == pytest.approx(TRUTHS[name]["loss"], abs=6e-4)
    assert log.ending == "finished" and log.result().step in (None, TRUTHS[name]["steps"])
