"""What trackers and Hugging Face's Trainer keep. The real libraries wrote the files in written/."""

import ast
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from isoflop.core import InputError, read_runs
from isoflop.core.logs.files import read_log

LOGS = Path(__file__).parent / "written"
SIZES = {"lm-20M": 2e7, "lm-50M": 5e7, "lm-125M": 1.25e8, "lm-300M": 3e8}
STEPS, BATCH = np.array([2000, 4000, 8000, 16000, 32000]), 131072


def law(params, tokens):
    return 1.8 + 400 / params**0.34 + 2000 / tokens**0.37


def assert_four_runs(table, points=5):
    frame = table.frame
    assert frame.groupby("run").size().tolist() == [points] * 4
    assert sorted(set(frame.params.round())) == list(SIZES.values())
    assert_allclose(frame.loss, law(frame.params, frame.tokens), rtol=1e-6)


def save_state(folder, params, steps=STEPS, counted=True, **fields):
    history = []
    for step in map(int, steps):
        loss, seen = law(params, step * BATCH), {"num_input_tokens_seen": step * BATCH} if counted else {}
        history += [{"step": step, "loss": loss - 0.1} | seen, {"step": step, "eval_loss": loss} | seen]
    state = {"global_step": step, "max_steps": int(STEPS[-1]), "total_flos": 6 * params * step * BATCH} | seen
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "trainer_state.json").write_text(json.dumps(state | {"log_history": history} | fields))


def advice(source):
    """The options that the message suggests, with the tokens a step put right."""
    with pytest.raises(InputError) as error:
        read_runs(source)
    found = dict(re.findall(r"`(params|tokens)=('[^`]*')`", str(error.value).replace("524288", str(BATCH))))
    return {name: ast.literal_eval(value) for name, value in found.items()}


def chart(names, metric="val/loss", values=law):
    lines = {
        f"{name} - {metric}{band}": values(params, STEPS * BATCH)
        for name, params in zip(names, SIZES.values(), strict=True)
        for band in ("", "__MIN", "__MAX")
    }
    return pd.DataFrame({"Step": STEPS} | lines)


@pytest.mark.parametrize("where", ["", "checkpoint-12", "trainer_state.json", "runs"])
def test_a_real_trainer_run_is_the_same_by_its_state_and_its_events(where):
    frame = read_runs(LOGS / "trainer" / "counted" / where).frame
    assert frame.run.nunique() == 1
    assert frame.params.tolist() == [3312] * 3  # num_parameters(exclude_embeddings=True)
    assert frame.tokens.tolist() == [512, 1024, 1536]
    assert_allclose(frame.loss, [2.867452, 2.607815, 2.508080], rtol=1e-6)


@pytest.mark.parametrize("where", ["", "runs"])
def test_the_mean_over_a_run_is_not_its_training_loss(where):
    assert not any("train_loss" in name for name in read_runs(LOGS / "trainer" / "counted" / where).frame)


def test_a_trainer_that_counts_no_tokens_is_told_how_to_give_them():
    (notice,) = [x for x in read_runs(LOGS / "trainer" / "plain").notices if x.code == "one-count"]
    assert "tokens='step*524288'" in notice.message
    assert_allclose(read_runs(LOGS / "trainer" / "plain", tokens="step*128").frame.params, 12768)


def test_each_run_is_read_from_its_furthest_state(tmp_path):
    for name, params in SIZES.items():
        save_state(tmp_path / name / "checkpoint-8000", params, STEPS[:3])
        save_state(tmp_path / name / "checkpoint-32000", params)
        (tmp_path / name / "config.json").write_text('{"loss_type": null}')
    save_state(tmp_path / "lm-20M", 2e7, STEPS[:2])
    save_state(tmp_path / "crashed" / "checkpoint-4000", 1e9, STEPS[:2])
    (tmp_path / "latest").symlink_to(tmp_path / "lm-50M")
    (tmp_path / "sweep.json").write_text('{"project": "lm"}')
    table = read_runs(tmp_path)
    assert_four_runs(table)
    assert set(table.frame.run) == set(SIZES)
    assert [row.reason for row in table.excluded] == ["status is unfinished"] * 2
    assert table.source["count"] is None and "log-counts" in [notice.code for notice in table.notices]
    assert_four_runs(read_runs([tmp_path / name for name in SIZES]))


def test_following_the_message_reads_states_without_tokens(tmp_path):
    for name, params in SIZES.items():
        save_state(tmp_path / name, params, counted=False)
    assert_four_runs(read_runs(tmp_path, **advice(tmp_path)))


def test_a_state_that_ends_in_nan_diverged(tmp_path):
    history = [{"step": 1, "eval_loss": 3.0}, {"step": 32000, "eval_loss": float("nan")}]
    save_state(tmp_path, 2e7, log_history=history)
    assert read_runs(tmp_path).frame.empty
    assert read_log(tmp_path).ending == "diverged"


@pytest.mark.parametrize(
    "fields", [{"log_history": [3]}, {"log_history": [{"loss": 1}]}, {"total_flos": "x"}]
)
def test_a_damaged_state_is_named(tmp_path, fields):
    save_state(tmp_path / "a", 2e7, **fields)
    with pytest.raises(InputError, match=r"trainer_state\.json.*Trainer"):
        read_runs(tmp_path)


def test_real_event_files_with_hyperparameters_and_tokens_at_other_steps():
    table = read_runs(LOGS / "events")
    assert_four_runs(table)
    assert set(table.frame.table_optimizer) == {"adamw"}


def write_events(folder, points, suffix=""):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer = EventFileWriter(str(folder), filename_suffix=suffix)
    for step, loss in points:
        writer.add_event(Event(step=step, summary={"value": [{"tag": "loss", "simple_value": loss}]}))
    writer.close()


def test_a_restart_replaces_the_steps_that_it_repeats(tmp_path):
    write_events(tmp_path, [(1, 5), (2, 4), (3, 9), (4, 9)])
    next(tmp_path.iterdir()).rename(tmp_path / "events.out.tfevents.1.host")
    write_events(tmp_path, [(3, 3)])
    assert read_log(tmp_path).series["loss"].values.tolist() == [5, 4, 3]


def test_the_folders_of_keras_are_one_run(tmp_path):
    write_events(tmp_path / "train", [(1, 5), (2, 4)])
    write_events(tmp_path / "validation", [(1, 6), (2, 4.5)])
    assert read_runs(tmp_path, tokens="step*1e6").frame.loss.tolist() == [6, 4.5]


def test_events_still_being_written_are_read_and_damaged_ones_named(tmp_path):
    write_events(tmp_path, [(1, 5), (2, 4), (3, 3)])
    data = (path := next(tmp_path.iterdir())).read_bytes()
    path.write_bytes(data[:-5])
    assert read_log(tmp_path).result().loss == 4
    for damaged in data[:-6] + b"\1\1" + data[-4:], b"not an event file at all":
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="tfevents"):
            read_runs(tmp_path)


def test_events_name_their_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(InputError, match=r"isoflop\[tensorboard\]"):
        read_runs(LOGS / "events")
    assert len(read_runs(LOGS / "trainer" / "counted").frame) == 3


def test_tensorboard_downloads_are_joined_by_run(tmp_path):
    def download(name, tag, values):
        frame = pd.DataFrame({"Wall time": 1.7e9 + STEPS, "Step": STEPS, "Value": values})
        frame.to_csv(tmp_path / f"run-{name}-tag-{tag}.csv", index=False)

    for name, params in SIZES.items():
        download(name, "val_loss", law(params, STEPS * BATCH))
    assert_four_runs(read_runs(tmp_path, **advice(tmp_path)))
    assert_four_runs(read_runs(tmp_path, loss="Value", params="file:lm-{}", tokens=f"Step*{BATCH}"))
    for name in SIZES:
        download(name, "train_loss", np.ones(5))
        download(name, "tokens", STEPS * BATCH)
    assert_four_runs(read_runs(tmp_path, params="file:lm-{}"))


def test_wandb_charts_are_a_run_a_column(tmp_path):
    chart(SIZES).to_csv(path := tmp_path / "loss.csv", index=False)
    assert_four_runs(read_runs(path, **advice(path)))
    chart(SIZES, "tokens", lambda _, tokens: tokens).to_csv(tmp_path / "tokens.csv", index=False)
    assert_four_runs(read_runs(tmp_path, params="run:lm-{}"))
    shutil.copy(path, tmp_path / "again.csv")
    with pytest.raises(InputError, match="both give 'val/loss'"):
        read_runs(tmp_path)


def test_runs_whose_names_hold_no_size_are_given_one_each():
    frame = chart(["warm - dawn", "b+", "c", "d"])
    options = advice(frame)
    assert options["params"] == "run:warm - dawn=20M,b+=40M,c=80M,d=160M"
    assert_four_runs(read_runs(frame, **options | {"params": "run:warm - dawn=20M,b+=50M, c=125M,d=3e8"}))
    with pytest.raises(InputError, match="no number for 'c', 'd'"):
        read_runs(frame, **options | {"params": "run:warm - dawn=20M,b+=50M"})


@pytest.mark.parametrize("load", [Path, pd.read_csv])
@pytest.mark.parametrize("options", [{}, {"params": "params.n_params", "where": {"params.lr": 0.001}}])
def test_a_real_mlflow_table(load, options):
    table = read_runs(load(LOGS / "mlflow.csv"), **options)
    assert len(table.frame) == 12
    assert len(table.excluded) == 1
    assert_allclose(table.frame.loss, law(table.frame.params, table.frame.tokens))
    assert set(table.frame.lr) == {0.001}


def test_a_table_in_each_folder_beside_other_files(tmp_path):
    for name, params in SIZES.items():
        (tmp_path / name).mkdir()
        log = pd.DataFrame({"step": STEPS, "val_loss": law(params, STEPS * BATCH)})
        log.to_csv(tmp_path / name / "metrics.csv", index=False)
        (tmp_path / name / "data.jsonl").write_text('{"text": "a loss"}\n{"text": "b"}\n')
        (tmp_path / name / "vocab.json").write_text('{"loss": 7}')
    assert_four_runs(read_runs(tmp_path, **advice(tmp_path)))


def test_logs_past_the_limit_are_thinned_and_keep_their_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("isoflop.core.raw.table.MAX_ROWS", 400)
    monkeypatch.setattr("isoflop.core.logs.folders.MAX_ROWS", 400)
    for name, params in SIZES.items():
        save_state(tmp_path / name, params, np.arange(160, 32001, 160))
    table = read_runs(tmp_path)
    assert table.frame.groupby("run").size().tolist() == [15, 25, 25, 25]  # the first is thinned twice
    assert sorted(set(table.frame.params.round())) == list(SIZES.values())
    assert_allclose(table.frame.loss, law(table.frame.params, table.frame.tokens), rtol=1e-6)
    assert table.frame.groupby("run").tokens.max().tolist() == [32000 * BATCH] * 4
    assert "thinned" in [notice.code for notice in table.notices]


def test_the_result_of_real_runs():
    counted, plain = (read_log(LOGS / "trainer" / name) for name in ("counted", "plain"))
    embeddings = (32 + 16) * 16
    expected = {"params": 3312 + embeddings, "embedding_params": embeddings, "tokens": 1536}
    assert counted.result().counts == expected | {"flops": 6 * 3312 * 1536}
    assert (counted.result().loss, counted.ending) == (pytest.approx(2.50808), "finished")
    assert (counted.held_out, counted.training) == ("eval_loss", "loss")
    assert [counted.total("tokens").at(step) for step in (4, 8, 12)] == [512, 1024, 1536]
    assert counted.learning_rate.values[0] == pytest.approx(0.01 * 11 / 12)
    assert plain.result().counts == {"flops": 6 * 12768 * 1536}
    assert read_log(LOGS / "trainer" / "plain" / "checkpoint-8").ending == "unfinished"
    assert read_log(LOGS / "events" / "lm-50M").result().loss == pytest.approx(law(5e7, 32000 * BATCH))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("result.json", '{"loss": 2.5, "params": 900, "tokens": 4000}', (2.5, 900, 4000)),
        ("result.json", '{"val_loss": 2.5, "n_params": 900, "tokens_seen": 4000}', (2.5, 900, 4000)),
        ("log.csv", "step,loss,val_loss\n1,4,5\n2,3,3.5\n3,2,\n", (3.5, None, None)),
        ("log.csv", "step,split,loss\n1,train,4\n1,val,5\n2,val,3.5\n2,train,3\n", (3.5, None, None)),
        ("a/log.jsonl", '{"n_params": 9}\n{"step": 1, "loss": 4}\n{"step": 2, "loss": 3}\n', (3, 9, None)),
        ("log.jsonl", '{"step": 1, "loss": 4.0}\n{"step": 2, "loss": 3.0}\n{"step": 3, "lo', (3, None, None)),
        ("train.log", "step=1 loss=4 tokens=10\nstep=2 loss=3 tokens=20\n", (3, None, 20)),
        ("result.json", '{"loss": NaN}', (np.nan, None, None)),
        ("log.jsonl", '{"step": 1, "loss": 4}\n{"step": 2, "loss": NaN}\n', (np.nan, None, None)),
        ("log.csv", "step,loss\n1,4\n2,nan\n", (np.nan, None, None)),
    ],
)
def test_the_result_of_any_log(tmp_path, name, content, expected):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    result = read_log(tmp_path).result()
    np.testing.assert_equal((result.loss, result.counts.get("params"), result.counts.get("tokens")), expected)


def test_a_stated_result_wins_and_the_log_fills_it_in(tmp_path):
    (tmp_path / "output.log").write_text("Traceback: the loss is not here\n")
    assert read_log(tmp_path).result() is None
    save_state(tmp_path, 2e7)
    (tmp_path / "result.json").write_text('{"loss": 2.5, "params": 3e7}')
    result = read_log(tmp_path).result()
    assert (result.loss, result.counts["params"], result.counts["tokens"]) == (2.5, 3e7, 32000 * BATCH)
    assert len(read_log(tmp_path).losses[0].steps) == 5


def test_a_trainer_that_hides_its_nan_losses_diverged(tmp_path):
    history = [{"step": 1, "eval_loss": 3.0}, {"step": 32000, "loss": 0.0, "grad_norm": float("nan")}]
    save_state(tmp_path, 2e7, log_history=history)
    assert read_log(tmp_path).ending == "diverged" and read_runs(tmp_path).frame.empty


@pytest.mark.parametrize("separator", [",", ";"])
def test_a_chart_with_thousands_marks_or_a_separator_at_the_end(tmp_path, separator):
    lines = ["Step,lm-10M - val/loss,lm-20M - val/loss,", "1000,5.4515,5.1014,", "2000,5.0027,4.6526,"]
    text = "\n".join(lines)
    if separator == ";":
        text = text.replace(",", ";").replace(".", ",").replace("000;", ".000;")
    (tmp_path / "chart.csv").write_text(text)
    frame = read_runs(tmp_path / "chart.csv", params="run:lm-{}", tokens="Step*1e5").frame
    assert frame.tokens.tolist() == [1e8, 2e8] * 2 and frame.loss.tolist() == [5.4515, 5.0027, 5.1014, 4.6526]


@pytest.mark.parametrize("pattern", ["run:lm-{}_", "run:{}_", "run:lm-{}"])
def test_a_name_whose_size_cannot_be_read_is_named_and_can_be_mapped(pattern):
    frame = chart(["lm-20M_a", "lm-50M_a", "lm-125M_a", "lm-0-3B_a"])
    table = read_runs(frame, params=pattern, tokens=f"Step*{BATCH}")
    assert set(table.frame.params) == {2e7, 5e7, 1.25e8}
    assert all("'lm-0-3B_a'" in row.reason for row in table.excluded) and len(table.excluded) == 5
    sizes = "run:*20M*=20M,*50M*=50M,*5M*=5M,*125M*=125M,*0-3B*=300M"
    assert_four_runs(read_runs(frame, params=sizes, tokens=f"Step*{BATCH}"))
