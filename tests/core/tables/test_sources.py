import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from isoflop.core import InputError, read_runs, write_csv


def write_study(folder, statuses, data="code"):
    """Cells of tiny models, with FLOPs three times 6ND, and four points of a curve for each."""
    count = len(statuses)
    params = 3000.0 * 2 ** np.arange(count)
    runs = pd.DataFrame(
        {"run": [f"w{i}" for i in range(count)], "params": params, "tokens": 1e11 / (18 * params)}
    )
    runs = runs.assign(flops=1e11, budget=1e11, seed=0, loss=2 + np.arange(count) / 10, status=statuses)
    runs = runs.assign(size=[f"{16 + i}/1/1" for i in range(count)], d_model=16, lr=1 / params, data=data)
    runs = runs.assign(tokenizer="bytes", tokens_per_second=1e6, bits_per_byte=runs.loss / np.log(2), note="")
    points = [
        runs.assign(tokens=runs.tokens * k / 4, flops=1e11 * k / 4, loss=runs.loss + 4 - k)
        for k in range(1, 5)
    ]
    runs.loc[runs.status != "done", ["loss", "bits_per_byte"]] = np.nan
    write_csv(runs, folder / "runs.csv")
    write_csv(pd.concat(points)[["run", "params", "tokens", "flops", "loss"]], folder / "curves.csv")
    return folder


def test_a_study_folder_gives_its_finished_cells_and_their_curves(tmp_path):
    table = read_runs(write_study(tmp_path, ["done", "diverged", "done", "failed", "pending"]))
    assert table.frame[["run", "size", "d_model", "budget", "data"]].to_numpy().tolist() == [
        ["w0", "16/1/1", 16, 1e11, "code"],
        ["w2", "18/1/1", 16, 1e11, "code"],
    ]
    assert [e.reason for e in table.excluded] == [
        "status is diverged",
        "status is failed",
        "status is pending",
    ]
    assert list(table.curves) == ["run", "params", "tokens", "flops", "loss"]
    assert table.curves.run.value_counts().to_dict() == {"w0": 4, "w2": 4}
    assert table.counts
    assert table.notices == ()


@pytest.mark.parametrize("statuses", [[], ["pending"] * 3, ["done", "pending"]])
def test_a_study_with_one_finished_cell_or_none_still_reads(tmp_path, statuses):
    table = read_runs(write_study(tmp_path, statuses))
    assert len(table.frame) == statuses.count("done")
    assert len(table.curves) == 4 * statuses.count("done")
    assert table.source["columns"]["loss"] == "loss"


def test_both_tables_read_on_their_own(tmp_path):
    write_study(tmp_path, ["done"] * 3)
    pd.testing.assert_frame_equal(read_runs(tmp_path / "runs.csv").frame, read_runs(tmp_path).frame)
    curves = read_runs(tmp_path / "curves.csv")
    assert (len(curves.frame), curves.frame.run.nunique()) == (12, 3)
    assert [notice.code for notice in curves.notices] == ["checkpoints"]


def test_thresholds_reach_the_curves(tmp_path):
    assert read_runs(
        write_study(tmp_path, ["done"] * 2), max_loss=3.05
    ).curves.loss.tolist() == pytest.approx([3, 2, 2.1])


def test_a_folder_needs_runs_but_not_curves(tmp_path):
    with pytest.raises(InputError, match=r"no runs\.csv"):
        read_runs(tmp_path)
    (write_study(tmp_path, ["done"]) / "curves.csv").unlink()
    assert read_runs(tmp_path).curves is None


def test_shards_of_a_study_count_each_cell_once(tmp_path):
    first = write_study(tmp_path / "a", ["done", "pending", "done", "failed"])
    second = write_study(tmp_path / "b", ["pending", "done", "done", "pending"])
    table = read_runs([first, second])
    assert table.frame[["row", "run"]].to_numpy().tolist() == [[1, "w0"], [3, "w2"], [6, "w1"]]
    assert table.curves.run.value_counts().to_dict() == {"w0": 4, "w1": 4, "w2": 4}
    assert {e.row: e.reason for e in table.excluded}[7] == "another folder has the same run"


def test_studies_of_different_data_are_not_taken_for_shards(tmp_path):
    folders = [write_study(tmp_path / data, ["done"] * 3, data) for data in ("code", "prose")]
    with pytest.raises(InputError, match="where='data=code'"):
        read_runs(folders)
    assert read_runs(folders, where={"data": "prose"}).curves.run.value_counts().to_dict() == {
        "w0": 4,
        "w1": 4,
        "w2": 4,
    }
    assert read_runs(folders, where={"data": "*"}).curves.run.nunique() == 6


def test_files_are_joined_unless_they_are_rival_experiments(tmp_path, sweep):
    for name, frame in {
        "a": sweep[:6],
        "b": sweep[6:].iloc[:, ::-1],
        "c": sweep.assign(loss=sweep.loss + 1),
    }.items():
        write_csv(frame, tmp_path / f"{name}.csv")
    assert read_runs([tmp_path / "a.csv", tmp_path / "b.csv"]).frame[list(sweep)].equals(sweep)
    with pytest.raises(InputError, match=r"where='file=a\.csv"):
        read_runs([tmp_path / "a.csv", tmp_path / "c.csv"])


def test_a_study_folder_gives_its_settings(tmp_path):
    (write_study(tmp_path, ["done"]) / "study.json").write_text('{"settings": {"data": "code"}}')
    assert read_runs(tmp_path).source["study"] == {"data": "code"}
    assert "study" not in read_runs(tmp_path / "runs.csv").source


def test_a_study_that_was_killed_early_says_so(tmp_path):
    (tmp_path / "study.json").write_text('{"settings": {}}')
    (tmp_path / "cells").mkdir()
    with pytest.raises(InputError, match=r"study .* stopped before it wrote runs\.csv"):
        read_runs(tmp_path)


def test_a_plain_table_imports_no_other_reader(tmp_path, sweep):
    write_csv(sweep, tmp_path / "table.csv")
    script = (
        "import sys, isoflop.core as core; core.read_runs(sys.argv[1]);"
        "print([x for x in sys.modules if x.startswith(('isoflop.core.logs', 'isoflop.core.raw.formats'))])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "table.csv"], text=True)
    assert printed.strip() == "[]"
