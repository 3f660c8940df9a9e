"""Whole commands from warm caches, beside the imports that a script doing their work would start with."""

import sys

import pytest

from bench.cases import ISOFLOP, output_of
from isoflop.core import fit_surface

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
    objective = fit_surface(frame.params, frame.tokens, frame.loss, resamples=0).objective
    assert f"{objective:.9e}" in time_command(benchmark, *ISOFLOP, "fit", tmp_path / "runs.csv")
