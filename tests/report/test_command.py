import pytest
from matplotlib.image import imread

from isoflop.core import fit_law
from isoflop.report.outputs import PLOTS
from tests.core.sizing import synthetic


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("isoflop.report.outputs.PLOTS", {"exponents": PLOTS["exponents"]})
    synthetic.table_rows().to_csv("runs.csv", index=False)
    synthetic.table().save("saved/fit.json")


@pytest.mark.parametrize("source", ["runs.csv", "saved", "saved/fit.json"])
def test_a_table_or_a_saved_fit_gives_its_plots(isoflop, tmp_path, source):
    assert isoflop("figures", source, "--out", "out").code == 0
    assert b"/MediaBox [ 0 0 234 172.8 ]" in (tmp_path / "out/exponents.pdf").read_bytes()


def test_a_saved_law_gives_its_plots(isoflop, tmp_path):
    fit_law("A/params^a", "runs.csv", {"A": (1, 1e3), "a": (0, 1)}, resamples=0).save("mine/law.json")
    assert isoflop("figures", "mine", "--out", "out", "--format", "png", "--size", "2x1.5").code == 0
    assert imread(tmp_path / "out/residuals-params.png").shape[:2] == (450, 600)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ((), "--force"),
        (("--format", "jpg"), "png, svg or pdf"),
        (("--size", "big"), "3.25x2.4"),
        (("--size", "900x600"), "inches"),
    ],
)
def test_a_users_file_is_kept_and_bad_flags_are_explained(isoflop, tmp_path, flags, said):
    (mine := tmp_path / "exponents.pdf").write_text("mine")
    done = isoflop("figures", "saved", "--out", ".", *flags)
    assert (done.code, mine.read_text()) == (2, "mine") and said in done.err


def test_a_report_answers_for_the_budget_asked(isoflop, tmp_path, monkeypatch):
    monkeypatch.setattr("isoflop.report.outputs.PLOTS", PLOTS)
    monkeypatch.setattr(
        "isoflop.report.outputs._SECTIONS", dict.fromkeys(["evidence", "growth", "others"], ())
    )
    assert isoflop("fit", "runs.csv", "--at", "6e23", "--resamples", 0, "--out", "out").code == 0
    assert "For 6e23 FLOPs, train" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
