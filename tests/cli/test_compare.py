import json
import math
import re

import pandas as pd
import pytest

from isoflop.core import analyze, compare, read_runs
from isoflop.report import plot_ranking
from tests.core.fits.examples import sweep


@pytest.fixture
def tables(tmp_path):
    """Two files called runs.csv. B gets the same losses from half the tokens."""
    better = sweep(seed=1).eval("tokens = tokens / 2").eval("flops = flops / 2")
    for name, frame in ("old $x^$", sweep()), ("<script>new", better):
        (tmp_path / name).mkdir()
        frame.to_csv(tmp_path / name / "runs.csv", index=False)
    pd.concat([sweep().assign(recipe="old"), better.assign(recipe="new")]).to_csv(tmp_path / "both.csv")
    return tmp_path / "old $x^$/runs.csv", tmp_path / "<script>new/runs.csv"


def test_the_text_and_the_page_give_the_verdict(isoflop, tables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [path.relative_to(tmp_path) for path in tables]
    done = isoflop("compare", *paths, "--resamples", 200, "--details", "--out", "out")
    page = (tmp_path / "out/comparison.html").read_text(encoding="utf-8")
    assert done.code == 0
    for text in "new/runs.csv is the best at 1e21 FLOPs", "a, IsoFLOP", "change per 10×", "old $x^$/runs.csv":
        assert text in done.out and text in page
    assert page.count("<img") == 5 and "<script>" not in page
    assert all(link.startswith("data:") for link in re.findall('(?:src|href)="(.*?)"', page))
    saved = json.loads((tmp_path / "out/comparison.json").read_text())
    assert saved == isoflop("compare", *paths, "--resamples", 200, "--json").json()
    assert saved["format"] == 1
    assert saved["multiplier"]["overall"]["value"] == pytest.approx(2, rel=0.05)


def test_two_parts_of_one_table(isoflop, tables, tmp_path):
    both, flags = tmp_path / "both.csv", ["--resamples", 50, "--json"]
    found = isoflop(
        "compare", both, both, "--where-a", "recipe=old", "--where-b", "recipe=new", *flags
    ).json()
    assert found["candidate"]["name"] == "both.csv, recipe=new"
    assert found["multiplier"] == isoflop("compare", *tables, *flags).json()["multiplier"]


def test_bad_input_names_its_side(isoflop, tables, tmp_path):
    done = isoflop("compare", tables[0], tmp_path / "absent.csv", "--resamples", 0)
    assert (done.code, done.out) == (2, "") and "In B" in done.err
    (tmp_path / "fit.json").write_text(isoflop("fit", tables[0], "--resamples", 0, "--json").out)
    assert isoflop("compare", tmp_path / "fit.json", tables[1], "--resamples", 0).code == 0
    done = isoflop("compare", tmp_path / "fit.json", tables[1], "--max-loss", 3)
    assert done.code == 2 and "is a saved fit" in done.err


def test_fit_extrapolates_each_approach(isoflop, tables):
    fit = isoflop("fit", tables[0], "--at", "6e23", "--resamples", 100, "--json").json()
    far = fit["extrapolation"]["isoflop"]
    assert far["params"] == pytest.approx(math.exp(fit["isoflop"]["intercept"]) * 6e23 ** fit["isoflop"]["a"])
    assert 6 * far["params"] * far["tokens"] == pytest.approx(6e23)
    assert all(low < far[name] < high for name, (low, high) in far["intervals"].items())
    assert "For 6e23 FLOPs" in isoflop("fit", tables[0], "--at", "6e23", "--resamples", 0).out
    assert isoflop("fit", tables[0], "--at", "-1", "--resamples", 0).code == 2


def test_three_tables_are_ranked_on_one_screen(isoflop, tables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sweep(seed=2).eval("tokens = tokens * 2").eval("flops = flops * 2").to_csv("worse.csv", index=False)
    flags = [*(path.relative_to(tmp_path) for path in tables), "worse.csv", "--resamples", 50, "--out", "out"]
    done = isoflop("compare", *flags)
    assert done.code == 0 and len(done.out.splitlines()) <= 24 and "…" not in done.out
    ranking = isoflop("compare", *flags, "--json").json()["ranking"]
    assert [x["name"] for x in ranking] == ["<script>new/runs.csv", "old $x^$/runs.csv", "worse.csv"]
    assert 'id="plot-ranking"' in (tmp_path / "out/comparison.html").read_text(encoding="utf-8")
    assert isoflop("compare", *flags[:2], *flags[3:]).code == 2  # another job's files


def test_the_ranking_plot_has_every_candidate():
    fits = [analyze(read_runs(sweep(seed=seed)), resamples=0) for seed in range(18)]
    assert len(plot_ranking(compare(*fits)).get_yticklabels()) == 18


def test_one_table_is_split_by_a_column(isoflop, tables, tmp_path):
    both = tmp_path / "both.csv"
    found = isoflop("compare", both, "--by", "recipe", "--at", "1e24", "--resamples", 0, "--json").json()
    assert [x["name"] for x in found["ranking"]] == ["new", "old"] and found["ranked_at"]["flops"] == 1e24
    for flags, message in (
        ([], "--by"),
        (["--by", "recipe=old,nwe"], "no row has"),
        ([both, "--by", "x"], "--by"),
    ):
        done = isoflop("compare", both, *flags)
        assert done.code == 2 and message in done.err


def test_dense_against_64_experts_takes_four_flags(isoflop, public):
    columns = "--loss", "loss_validation", "--params", "dense_parameter_count", "--tokens", "step*524288"
    done = isoflop("compare", public / "routed-models.csv.gz", "--by", "num_experts=1,64", *columns, "--json")
    ranking = done.json()["ranking"]
    assert len(ranking) == 4 and ranking[-1]["name"] == "num_experts=1" and ranking[-1]["chance_best"] < 0.05
