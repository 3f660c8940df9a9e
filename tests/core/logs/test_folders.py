"""Folders of runs as they lie, and curves inside records."""

import ast
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isoflop.cli.flags import all_flags
from isoflop.core import InputError, read_runs
from isoflop.core.logs.log import Log, Series
from isoflop.core.logs.restarts import merge

NINE = [(size, steps) for size in (5, 15, 45) for steps in (100, 400, 1600)]
FORMULAS = {"params": "run:n{}_*1e6", "tokens": "step*1e6"}


def law(size, steps):
    return 1.8 + 400 / (size * 1e6) ** 0.34 + 2000 / (steps * 1e6) ** 0.37


def curve(size, steps):
    at = np.arange(1, 5) * steps // 4
    return pd.DataFrame({"step": at, "val_loss": law(size, at)})


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content)


def as_lines(frame):
    return "".join(f"step {row.step}: val loss {row.val_loss!r}\n" for row in frame.itertuples())


def assert_nine(table):
    frame = table.frame.sort_values(["params", "tokens"])
    assert list(zip(frame.params / 1e6, frame.tokens / 1e6, strict=True)) == NINE
    assert frame.loss.tolist() == pytest.approx([law(*run) for run in NINE])


def said(table, code):
    return " ".join(notice.message for notice in table.notices if notice.code == code)


SETTINGS = {
    "hparams.yaml": "n_params: {n}\nseq: 1e3\nact: !!python/name:os.system ''\nmodel:\n  batch: 1000\n",
    "args.json": '{{"n_params": {n}, "seq": 1000, "batch": 1000, "max_tokens": 4096, "loss": "ce"}}',
    "config.json": '{{"model": {{"n_params": {n}, "rope_parameters": {{"theta": 1e6}}}}, '
    '"seq": 1e3, "batch": 1e3}}',
    "config.yaml": "n_params:\n  value: {n}\nseq:\n  value: 1000\nbatch:\n  value: 1000\n",
    ".hydra/config.yaml": "n_params: {n}\nseq: 1000\nbatch: 1000\n",
    "train_config.toml": "n_params = {n}\nseq = 1000\n[data]\nbatch = 1000\n",
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("log", ["metrics.csv", "logs/version_0/metrics.csv", "stdout"])
def test_a_runs_settings_are_its_columns(tmp_path, name, log):
    for place, run in enumerate(NINE):
        write(tmp_path / f"job{place}" / log, as_lines(curve(*run)) if log == "stdout" else curve(*run))
        write(tmp_path / f"job{place}" / name, SETTINGS[name].format(n=run[0] * 10**6))
    table = read_runs(tmp_path, tokens="step*seq*batch")
    assert_nine(table)
    assert set(table.frame.seq) == {1000} and said(table, "read").startswith("Read 9 runs")


def test_settings_that_unfold_without_end_are_cut_short(tmp_path):
    levels = [f"l{i}: &l{i} {{{', '.join(f'k{k}: *l{i - 1}' for k in range(9))}}}" for i in range(1, 30)]
    write(tmp_path / "hparams.yaml", "\n".join(["l0: &l0 {a: 1}", *levels]))
    write(tmp_path / "metrics.csv", curve(5, 100))
    assert read_runs(tmp_path, params="5M", tokens="step*1e6").frame.shape[1] < 1100


def test_a_run_that_stops_before_the_steps_in_its_settings_is_left_out_unless_asked_for(tmp_path):
    for size, steps in [*NINE, (90, 1600)]:
        write(tmp_path / f"n{size}_{steps}" / "log.csv", curve(size, steps)[: 2 if size == 90 else 4])
        write(
            tmp_path / f"n{size}_{steps}" / "args.json",
            json.dumps({"max_steps": steps, "eval": {"steps": 5}}),
        )
    assert_nine(table := read_runs(tmp_path, **FORMULAS))
    assert [row.reason for row in table.excluded].count("status is unfinished") == 2
    assert read_runs(tmp_path, **FORMULAS, where="status=*").frame.run.nunique() == 10


def test_a_stray_table_does_not_hide_the_runs_and_is_named(tmp_path):
    for size, steps in NINE:
        summary = {"n_params": size * 1e6, "tokens": steps * 1e6, "val_loss": law(size, steps)}
        write(tmp_path / f"n{size}_{steps}" / "summary.json", json.dumps(summary))
    write(tmp_path / "crashed" / "args.json", "{}")
    write(tmp_path / "lr.csv", pd.DataFrame({"lr": np.arange(1, 21) / 1e3, "n_params": 5e6, "val_loss": 3.0}))
    assert_nine(table := read_runs(tmp_path))
    assert "'lr.csv'" in said(table, "not-read") and "'crashed' (no log)" in said(table, "not-read")


def test_a_table_of_all_the_runs_stands_for_their_folders(tmp_path):
    for size, steps in NINE:
        write(tmp_path / f"n{size}_{steps}" / "log.csv", curve(size, steps))
    rows = [(size * 1e6, steps * 1e6, law(size, steps)) for size, steps in NINE]
    write(tmp_path / "results.csv", pd.DataFrame(rows, columns=["params", "tokens", "loss"]))
    assert_nine(table := read_runs(tmp_path))
    assert "n5_100" in said(table, "not-read")


def test_what_one_run_wrote_in_several_places_is_one_run(tmp_path):
    for size, steps in NINE:
        folder, frame = tmp_path / f"job_{size}_{steps}", curve(size, steps)
        write(folder / "val.csv", frame.rename(columns={"val_loss": "loss"}))
        write(
            folder / "train.csv", pd.DataFrame({"step": frame.step, "loss": 9.0, "tokens": frame.step * 1e6})
        )
        write(folder / "slurm-1.out", f"{size}.00M parameters\n" + as_lines(frame.round(3)))
    assert_nine(read_runs(tmp_path))


@pytest.mark.parametrize(
    "names",
    [
        ("n5_/version_9/log.csv", "n5_/version_10/log.csv"),
        ("n5_/20270101-0900/log.csv", "n5_/20270102-0100/log.csv"),
        ("n5_a.csv", "n5_a-resumed.csv"),
        ("n5_/first/log.csv", "n5_/second/log.csv"),
        ("n5_/slurm-99.out", "n5_/slurm-100.out"),
    ],
)
def test_a_run_that_resumed_elsewhere_is_one_run_and_the_later_attempt_wins(tmp_path, names):
    attempts = (
        {"step": range(100, 900, 100), "val_loss": 5 - np.arange(8) / 100},
        {
            "step": [700, 800, 900, 1000],
            "val_loss": [4.2, 4.1, 4.0, 3.9],
        },
    )
    for name, attempt in zip(names, map(pd.DataFrame, attempts), strict=True):
        write(tmp_path / name, as_lines(attempt) if name.endswith(".out") else attempt)
    table = read_runs(tmp_path, params="5M", tokens="step*1e5")
    assert table.frame.run.nunique() == 1 and table.frame.loss.tolist()[5:] == [4.95, 4.2, 4.1, 4.0, 3.9]
    assert "Restarts were merged" in said(table, "read")


def test_versions_that_start_afresh_are_separate_runs(tmp_path):
    for place, (size, steps) in enumerate(NINE):
        write(tmp_path / f"version_{place}" / "metrics.csv", curve(size, steps))
        write(tmp_path / f"version_{place}" / "hparams.yaml", f"n_params: {size}000000")
    assert_nine(read_runs(tmp_path, tokens="step*1e6"))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(2, 20)), min_size=1, max_size=5))
def test_merged_attempts_are_what_replaying_them_leaves(spans):
    logs, replayed = [], {}
    for attempt, (start, length) in enumerate(spans):
        steps = np.arange(start, start + length, dtype=float)
        logs.append(Log(series={"loss": Series(steps, np.full(length, attempt + 1.0))}))
        replayed = {step: x for step, x in replayed.items() if step < start} | dict.fromkeys(
            steps, attempt + 1
        )
    assert dict(zip(*merge(logs).series["loss"], strict=True)) == replayed


@pytest.mark.parametrize("rate", [[0.1, 120, 121, 122], [120] * 4, [119, 122, 118, 121]])
@pytest.mark.parametrize("in_one_table", [False, True])
def test_a_column_that_does_not_grow_with_the_step_is_no_total(tmp_path, rate, in_one_table):
    logs = {f"n{x[0]}_{x[1]}": curve(*x).assign(tflops=rate, tokens=lambda x: x.step * 1e6) for x in NINE}
    if in_one_table:
        write(tmp_path / "all.csv", pd.concat(log.assign(run=name) for name, log in logs.items()))
    for name, log in logs.items() if not in_one_table else ():
        write(tmp_path / f"{name}.csv", log)
    assert_nine(table := read_runs(tmp_path, params=FORMULAS["params"]))
    assert table.frame.flops.equals(6 * table.frame.params * table.frame.tokens)


def test_nan_between_evaluations_is_no_divergence_and_nan_after_the_last_is(tmp_path):
    log = pd.DataFrame({"step": range(1, 6), "loss": 3.0, "val_loss": ["nan", 4, "nan", 3.5, "nan"]})
    write(tmp_path / "a.csv", log)
    write(tmp_path / "b.csv", log.assign(loss=[3, 3, 3, 3, "nan"], val_loss=["", 4, "", 3.4, ""]))
    table = read_runs(tmp_path, params="5M", tokens="step*1e7")
    assert table.frame.loss.tolist() == [4, 3.5] and "status is diverged" in [
        x.reason for x in table.excluded
    ]


CURVES = {
    "numbers": lambda x: {"tokens": x.step.iloc[-1] * 1e6, "val_losses": x.val_loss.tolist()},
    "with steps": lambda x: {
        "tokens_per_step": 1e6,
        "steps": x.step.tolist(),
        "val_loss": x.val_loss.tolist(),
    },
    "pairs": lambda x: {"total_tokens": x.step.iloc[-1] * 1e6, "val_losses": x.to_numpy().tolist()},
    "records": lambda x: {"history": x.assign(tokens=x.step * 1e6).to_dict("records")},
    "records of a total": lambda x: {"tokens": x.step.iloc[-1] * 1e6, "history": x.to_dict("records")},
    "values": lambda x: {
        "tokens_per_step": 1e6,
        "val/loss": x.rename(columns={"val_loss": "value"}).to_dict("records"),
    },
    "a section": lambda x: {"tokens_per_step": 1e6, "curves": x.to_dict("list")},
    "beside its result": lambda x: {
        "tokens": x.step.iloc[-1] * 1e6,
        "final_val_loss": x.val_loss.iloc[-1],
        "train_losses": [[step, 9.0] for step in range(20)],
    },
}


@pytest.mark.parametrize("shape", CURVES)
@pytest.mark.parametrize("layout", ["list", "lines", "by name", "files"])
def test_a_list_inside_a_record_is_its_curve(tmp_path, shape, layout):
    records = {f"n{x[0]}_{x[1]}": {"n_params": x[0] * 1e6} | CURVES[shape](curve(*x)) for x in NINE}
    files = {
        "list": {"runs.json": json.dumps([*records.values()])},
        "lines": {"runs.jsonl": "\n".join(map(json.dumps, records.values()))},
        "by name": {"runs.json": json.dumps(records)},
        "files": {f"{name}.json": json.dumps(record) for name, record in records.items()},
    }
    for name, text in files[layout].items():
        write(tmp_path / name, text)
    assert_nine(read_runs(tmp_path))


def schedules(folder):
    for size, steps in NINE:
        for name, gain in ("flat", 0), ("decay", 0.2):
            log = curve(size, steps * 10).assign(step=lambda x, gain=gain: x.step - 8 * bool(gain))
            write(folder / f"n{size}_" / f"{name}_{steps}.csv", log.assign(val_loss=log.val_loss - gain))


def test_experiments_that_differ_only_in_their_files_names(tmp_path):
    schedules(tmp_path)
    with pytest.raises(InputError, match=r"2 experiments.*Column 'file'.*flat"):
        read_runs(tmp_path, **FORMULAS)
    assert len(read_runs(tmp_path, **FORMULAS, where="file=*flat*").frame) == 9


def consoles(folder):
    for size, steps in NINE:
        write(folder / f"r{size}_{steps}" / "out.txt", as_lines(curve(size, steps)))


def named_by_words(folder):
    for name, run in zip(["ant", "bee", "cat", "dog", "elk", "fox", "gnu", "hen", "jay"], NINE, strict=True):
        write(folder / name / "log.csv", curve(*run))


def several_held_out(folder):
    for size, steps in NINE:
        log = (
            curve(size, steps).rename(columns={"val_loss": "val_loss_web"}).assign(val_loss_code=[5, 4, 3, 2])
        )
        write(folder / f"lm-{size}M-{steps}" / "log.csv", log)


def summaries(folder):
    for size, steps in NINE:
        write(folder / f"r{size}_{steps}" / "summary.json", json.dumps({"val_loss": law(size, steps)}))


@pytest.mark.parametrize("lay_out", [schedules, consoles, named_by_words, several_held_out, summaries])
def test_following_each_message_ends_in_a_table(tmp_path, lay_out):
    lay_out(tmp_path)
    options = {}
    for _ in range(4):
        try:
            assert len(read_runs(tmp_path, **options).frame) >= 9
            return
        except InputError as error:
            suggested = re.findall(r"`(\w+)=('[^`]*')`", str(error))
            new = {name: ast.literal_eval(value) for name, value in reversed(suggested)}
            assert new.items() - options.items(), error
            options |= new
    pytest.fail(f"The messages go round in a circle: {options}")


def test_every_option_that_a_message_names_is_a_flag():
    root = Path(__file__).parents[3]
    folders = ("core/raw", "core/logs", "core/tables", "trainer")
    texts = [path.read_text() for folder in folders for path in (root / folder).rglob("*.py")]
    named = {name for text in texts for name in re.findall(r"""\boption\(\s*["'](\w+)["']""", text)}
    spelled = {flag for text in texts for flag in re.findall(r"[ \"](--[a-z][a-z-]+)[ .,:]", text)}
    assert len(named) > 15 and not named - all_flags().keys()
    assert not spelled - {*all_flags().values(), "--no-confirm"}


@pytest.mark.parametrize(
    "name", ["N{size}000000_D{steps}000000.csv", "Jan01_10-00-00_host_N{size}000000_{steps}/log.csv"]
)
def test_runs_that_log_only_their_ends_are_not_taken_for_restarts(tmp_path, name):
    for size, steps in NINE:
        at = np.linspace(0.5, 1, 6) * steps
        write(
            tmp_path / name.format(size=size, steps=steps),
            pd.DataFrame({"step": at, "val_loss": law(size, at)}),
        )
    assert_nine(read_runs(tmp_path, params="run:N{}_", tokens="step*1e6"))


def test_a_cool_down_from_the_middle_of_a_run_is_a_run_of_its_own(tmp_path):
    for version, (at, gain) in enumerate([(np.arange(1, 41) * 100, 0), (np.arange(11, 16) * 100, 0.1)]):
        write(
            tmp_path / f"version_{version}" / "log.csv",
            pd.DataFrame({"step": at, "val_loss": law(5, at) - gain}),
        )
    frame = read_runs(tmp_path, params="5M", tokens="step*1e6", checkpoints="final").frame
    assert frame.tokens.tolist() == [4e9, 1.5e9]


@pytest.mark.parametrize("parent", ["runs", "rank0"])
def test_the_logs_of_a_runs_ranks_and_of_its_evaluations_are_one_run(tmp_path, parent):
    tmp_path /= parent
    for size, steps in NINE:
        lines = as_lines(curve(size, steps)).replace("val ", "")
        write(tmp_path / f"n{size}_{steps}" / "eval.log", lines)
        for rank in range(2):
            write(
                tmp_path / f"n{size}_{steps}" / f"rank{rank}.log", lines.replace("loss ", f"loss {rank + 1}")
            )
    assert_nine(read_runs(tmp_path, **FORMULAS))


def test_rows_of_several_kinds_in_one_log(tmp_path):
    for size, steps in NINE:
        rows = [{"event": "config", "n_params": size * 1e6}]
        for step, loss in curve(size, steps).to_numpy():
            rows += [{"event": "eval", "step": step, "loss": loss}]
            rows += [{"event": "train", "step": step, "loss": 9.0, "tokens": step * 1e6}]
        write(tmp_path / f"{size}-{steps}.jsonl", "\n".join(map(json.dumps, rows)))
    assert_nine(read_runs(tmp_path))


def test_tokens_a_step_win_over_a_total_that_may_be_the_datas(tmp_path):
    for size, steps in NINE:
        write(tmp_path / f"n{size}_{steps}" / "log.csv", curve(size, steps))
        write(tmp_path / f"n{size}_{steps}" / "args.json", '{"tokens_per_step": 1e6, "train_tokens": 1.03e8}')
    assert_nine(read_runs(tmp_path, params=FORMULAS["params"]))


def test_a_held_out_loss_that_is_logged_by_epoch(tmp_path):
    for size, steps in NINE:
        losses = curve(size, steps)
        record = {"train_loss": [[x, 9.0] for x in losses.step], "val_loss": list(enumerate(losses.val_loss))}
        write(tmp_path / f"n{size}_{steps}.json", json.dumps(record))
    assert_nine(table := read_runs(tmp_path, **FORMULAS))
    assert "by epoch" in said(table, "log-counts")
