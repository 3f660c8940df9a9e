import shlex
from pathlib import Path

from isoflop.core import read_runs

QUICK = Path(__file__).parents[1] / "stored" / "0.2.0" / "quick"


def test_it_lists_runs_and_the_interval_to_expect(isoflop):
    text = isoflop("next", QUICK, "--spend", "1e13", "--at", "1e15").out
    assert all(part in text for part in ("Learning rate", "isoflop run --data stdlib", "Now", "After"))


def test_a_users_columns_stay_text(isoflop, tmp_path):
    (tmp_path / "list.csv").write_text("name,params,tokens\n[red]a,200K,5M\n")
    assert "[red]a" in isoflop("next", QUICK, "--spend", "1e13", "--candidates", tmp_path / "list.csv").out


def test_a_studys_command_trains_that_run_and_its_row_joins_the_study(isoflop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [run] = isoflop("next", QUICK, "--spend", "3e9", "--max-runs", 1, "--json").json()["runs"]
    result = isoflop(*shlex.split(run["command"])[1:])
    assert result.code == 0, result.err
    added = read_runs([QUICK, "next-runs"]).frame.iloc[18:]
    names = ["params", "tokens", "flops", "steps", "lr"]
    assert added[names].to_dict("records") == [{name: run[name] for name in names}]
    assert isoflop("next", QUICK, "next-runs", "--spend", "1e13", "--json").json()["runs"][0]["command"]


def test_a_run_of_the_whole_sum_is_not_displaced_by_one_of_as_many_steps(isoflop):
    plan = isoflop(
        "next", Path(__file__).parents[2] / "examples" / "quick", "--spend", "3e12", "--json"
    ).json()
    assert plan["flops"] > 2.99e12
