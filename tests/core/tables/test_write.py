import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from isoflop.core import read_runs, write_csv
from isoflop.core.raw import write


def cells(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_plain_values_are_written_plainly(tmp_path):
    frame = pd.DataFrame({"run": ["a", None], "n": [2**60, -1], "x": [-0.5, np.nan], "ok": [True, False]})
    write_csv(frame, tmp_path / "new" / "a.csv")
    assert (tmp_path / "new" / "a.csv").read_text() == f"run,n,x,ok\na,{2**60},-0.5,true\n,-1,,false\n"


def test_floats_keep_every_digit_and_their_order_across_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "ROWS_A_PIECE", 64)
    values = np.exp(np.random.default_rng(0).uniform(-700, 700, (1000, 2)))
    write_csv(pd.DataFrame(values), tmp_path / "a.csv")
    assert np.array_equal(np.loadtxt(tmp_path / "a.csv", delimiter=",", skiprows=1), values)


@pytest.mark.parametrize("kind", [object, "string", "category"])
def test_formulas_stay_text(tmp_path, kind):
    texts = ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=1", " =1"]
    write_csv(pd.DataFrame({"=name": pd.Series([*texts, "<script>"], dtype=kind)}), tmp_path / "a.csv")
    assert [row[0] for row in cells(tmp_path / "a.csv")] == ["'=name", *(f"'{t}" for t in texts), "<script>"]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.text("a1é=+-@'\",;|#\t\n ", min_size=1, max_size=8).filter(lambda name: name == name.strip()))
@example("=1+1")
@example("'=1+1")
def test_a_name_reads_back_as_it_was(tmp_path_factory, name):
    path = tmp_path_factory.getbasetemp() / "names.csv"
    write_csv(pd.DataFrame({"run": [name, "z"], "params": [1e7, 2e7], "tokens": 1e9, "loss": 3.5}), path)
    assert cells(path)[1][0][0] not in "=+-@"
    assert read_runs(path).frame.run.tolist() == [name, "z"]


def test_a_table_with_no_rows_has_its_header(tmp_path):
    write_csv(pd.DataFrame(columns=["run", "loss"]), tmp_path / "a.csv")
    assert cells(tmp_path / "a.csv") == [["run", "loss"]]


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(*args):
        raise OSError("No space left on device")

    write_csv(pd.DataFrame({"x": [1]}), tmp_path / "a.csv")
    monkeypatch.setattr(write.pyarrow.csv, "write_csv", full)
    with pytest.raises(OSError, match="No space"):
        write_csv(pd.DataFrame({"x": [2]}), tmp_path / "a.csv")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.csv", "x\n1\n")]
