"""Whole commands, beside the imports that a script doing their work would start with."""

import sys
import tempfile
from pathlib import Path

import pytest

from bench.cases import ISOFLOP, output_of

pytestmark = pytest.mark.benchmark(group="Whole process")


def time_command(benchmark, *command):
    return benchmark.pedantic(output_of, command, rounds=7, warmup_rounds=1)


@pytest.mark.baseline("importing SciPy's optimiser and pandas")
def test_imports(benchmark):
    program = "import scipy.optimize, pandas; print('imported')"
    assert time_command(benchmark, sys.executable, "-c", program) == "imported\n"


def test_help(benchmark):
    benchmark.name = "`isoflop --help`"
    benchmark.extra_info["target:"] = "2× as fast"
    assert "Commands:" in time_command(benchmark, *ISOFLOP, "--help")


def test_size(benchmark):
    benchmark.name = "`isoflop size`"
    benchmark.extra_info["target:"] = "1.5× as long"
    assert "tokens" in time_command(benchmark, *ISOFLOP, "size", "--loss", "2.2", "--inference-tokens", "10T")


def test_fit(benchmark, usual_runs, tmp_path):
    name, frame = usual_runs
    benchmark.name = f"`isoflop fit`, {name}"
    benchmark.extra_info["target:"] = "3× as long"
    frame.to_csv(tmp_path / "runs.csv", index=False)
    assert "parameters" in time_command(benchmark, *ISOFLOP, "fit", tmp_path / "runs.csv")


@pytest.fixture
def first_use(timed, tmp_path, monkeypatch):
    """A function that runs a command from empty caches, with a new folder for `--out`."""

    def run(*words):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        if timed:
            for cache in "NUMBA_CACHE_DIR", "MPLCONFIGDIR", "ISOFLOP_CACHE":
                monkeypatch.setenv(cache, str(folder / cache))
        return output_of(*ISOFLOP, *words, "--out", folder / "out")

    return run


@pytest.mark.benchmark(group="First `isoflop fit --out`, from empty caches")
def test_first_fit(benchmark, usual_runs, first_use, tmp_path):
    usual_runs[1].to_csv(runs := tmp_path / "runs.csv", index=False)
    assert "Back-test" in benchmark.pedantic(first_use, ("fit", runs), rounds=3, warmup_rounds=1)


@pytest.mark.benchmark(group="First `isoflop run`, from empty caches")
def test_first_run(benchmark, first_use, timed):
    fewer_cells = [] if timed else ["--budgets", "1e10,2e10,3e10", "--no-confirm"]
    assert "best size" in benchmark.pedantic(first_use, ("run", *fewer_cells), rounds=3)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("size --gpus 64 --days 21 --card h100 --max-params 8B", "Against the optimum"),
        ("size --compute 1e20:1e26:9000 --max-memory 80", "cheapest_params"),
        ("fit examples/quick", "34 runs"),
        ("fit {runs} --out {out}", "Back-test"),
        ("next {runs} --spend 1e22", "Next runs"),
        (
            "fit-law {runs} E+A/params^a+B/tokens^b --bounds E=0:3,A=1:1e6,B=1:1e6,a=0.01:2,b=0.01:2",
            "Back-test",
        ),
        ("compare examples/quick examples/moe examples/wsd", "Ranking"),
    ],
    ids=[
        "size under a limit",
        "size a grid under a limit",
        "fit a study",
        "fit with a report",
        "next",
        "fit-law",
        "compare",
    ],
)
def test_other_commands(benchmark, line, expected, usual_runs, tmp_path, request, monkeypatch):
    benchmark.name = f"`isoflop` {request.node.callspec.id}"
    monkeypatch.chdir(Path(__file__).parents[1])
    usual_runs[1].to_csv(runs := tmp_path / "runs.csv", index=False)
    words = [word.format(runs=runs, out=tmp_path / "out") for word in line.split()]
    assert expected in time_command(benchmark, *ISOFLOP, *words)
