"""Nothing is overwritten, and nothing in a file harms the terminal or ends in a traceback."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from isoflop.core import InputError, compare, load_analysis, size_model
from isoflop.report import save_figures, write_comparison, write_explorer, write_report
from tests.core.sizing import synthetic

FIT = ("fit", "runs.csv", "--resamples", 20, "--out", "out")
COMPARE = ("compare", "runs.csv", "other.csv", "--resamples", 20, "--out", "out")
SIZE = ("size", "--compute", "1e20,1e21", "--out", "out/grid.csv")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("isoflop.report.outputs._embedded", lambda *_: {})  # plots take most of the time
    synthetic.table_rows().to_csv("runs.csv", index=False)
    synthetic.table_rows(seed=1).to_csv("other.csv", index=False)
    Path("out").mkdir()


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused_then_forced(isoflop, *command):
    before, result = files(), isoflop(*command)
    assert (result.code, files()) == (2, before) and "--force" in result.err
    assert isoflop(*command, "--force").code == 0 and files() != before


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (FIT, "fit.json"),
        (FIT, "report.html"),
        (COMPARE, "comparison.json"),
        (COMPARE, "comparison.html"),
        (SIZE, "grid.csv"),
        (("size", "--out", "out/page.html"), "page.html"),
    ],
)
def test_a_command_replaces_only_its_own_files(isoflop, command, name):
    shutil.copy("runs.csv", mine := Path("out", name))
    assert_refused_then_forced(isoflop, *command)
    assert isoflop(*command).code == 0
    mine.chmod(0o444)
    assert "read-only" in isoflop(*command).err


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (FIT, ("fit", "other.csv", *FIT[2:])),
        (FIT, (*FIT, "--max-loss", 3.3)),
        (FIT, (*FIT, "--tied")),
        (COMPARE, ("compare", "other.csv", "runs.csv", *COMPARE[3:])),
        (SIZE, ("size", "--compute", "1e20,1e22", *SIZE[3:])),
        (SIZE, (*SIZE, "--law", "sardana")),
    ],
)
def test_another_job_leaves_the_first_ones_results(isoflop, first, second):
    assert isoflop(*first).code == 0
    assert_refused_then_forced(isoflop, *second)


def test_a_table_that_grew_or_moved_is_the_same_job(isoflop):
    isoflop(*FIT)
    synthetic.table_rows().head(21).to_csv("runs.csv", index=False)
    assert isoflop(*FIT).code == 0 and len(load_analysis("out").table.frame) == 21
    Path("runs.csv").rename("moved.csv")
    assert isoflop("fit", "moved.csv", *FIT[2:]).code == 0


def test_a_column_added_to_the_answers_is_kept(isoflop):
    isoflop(*SIZE)
    grid = Path("out/grid.csv")
    grid.write_text(grid.read_text().replace("\n", ",mine\n"))
    assert_refused_then_forced(isoflop, *SIZE)


def test_python_replaces_only_a_file_of_the_same_kind():
    analysis = synthetic.table()
    comparison = compare(analysis, analysis, resamples=0)
    writers = {
        "fit": analysis.save,
        "comparison": comparison.save,
        "report": lambda path, **force: write_report(analysis, path, **force),
        "page": lambda path, **force: write_comparison(comparison, path, **force),
        "explorer": lambda path, **force: write_explorer("epoch", path, **force),
    }
    for write in writers.values():
        with pytest.raises(InputError, match="force"):
            write("runs.csv")
        write("runs.csv", force=True)
        write("runs.csv")


@pytest.mark.parametrize("format", ["png", "svg", "pdf"])
def test_a_users_own_plot_is_kept(format, monkeypatch):
    from isoflop.report.outputs import PLOTS

    monkeypatch.setattr("isoflop.report.outputs.PLOTS", {"exponents": PLOTS["exponents"]})
    [path] = save_figures(synthetic.table(), "out", format)
    save_figures(synthetic.table(), "out", format)
    path.write_text("mine")
    with pytest.raises(InputError, match="force"):
        save_figures(synthetic.table(), "out", format)


def test_writing_goes_through_a_link():
    Path("link.json").symlink_to("out/fit.json")
    synthetic.table().save("link.json")
    assert Path("link.json").is_symlink() and load_analysis("out").surface


def test_escape_codes_never_reach_the_terminal(isoflop):
    rows = synthetic.table_rows().assign(status="done")
    rows.loc[3, "status"] = "failed\x1b]0;title\x07\x9b2J"
    rows.to_csv(name := "\x1b[2Jruns.csv", index=False)
    for result in (
        isoflop("fit", name, "--resamples", 0, "--out", "out"),
        isoflop("size", "--compute", "1e22", "--law", "out"),
        isoflop("size", "--compute", "1e22,1e23", "--law", "out"),
        isoflop("fit", name, "--loss", "status"),
    ):
        assert result.out + result.err and not set("\x1b\x07\x9b") & set(result.out + result.err)


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_a_console_that_is_not_utf8(encoding):
    command = [sys.executable, "-P", "-c", "from isoflop.cli.app import main; main()", *map(str, FIT[:4])]
    command.append("--details")
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": encoding})
    assert b"N* ~ C^a" in printed and b"?" not in printed


def test_too_large_a_grid_is_refused_before_it_is_made(isoflop):
    huge = "1e9:1e12:2e7"
    tracemalloc.start()
    results = [isoflop("size", "--compute", huge, *more) for more in ((), ("--inference-tokens", huge))]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [result.code for result in results] == [2, 2] and peak < 50e6


def leaves(value, path=()):
    """The way to everything in a JSON object, and to the first item of each list."""
    items = (
        value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    )
    for key, item in items:
        yield (*path, key)
        yield from leaves(item, (*path, key))


@pytest.mark.parametrize("damage", [None, "oops"])
def test_a_damaged_fit_is_refused_or_still_works(damage):
    from isoflop.core import analyze

    text = json.dumps(analyze(synthetic.study_rows(), resamples=8).to_dict())
    refused = 0
    for *way, last in leaves(json.loads(text)):
        holder = saved = json.loads(text)
        for key in way:
            holder = holder[key]
        holder[last] = damage
        Path("fit.json").write_text(json.dumps(saved))
        try:
            analysis = load_analysis("fit.json")
            assert size_model(compute=1e13, law=analysis).to_dict()["params"] > 1 and analysis._repr_html_()
        except InputError:
            refused += 1
        except Exception as error:
            error.add_note(f"at {[*way, last]}")
            raise
    assert refused > 150
