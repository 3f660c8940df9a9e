"""Reading and writing run tables, beside the few lines of pandas that one would write by hand."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from isoflop.core import read_runs, write_csv

MEASURES = ["params", "tokens", "flops", "loss"]
CHECKPOINTS = 40

SAVE = {
    "csv": write_csv,
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, double_precision=15),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
}
LOAD = {
    "csv": pd.read_csv,
    "jsonl": lambda path: pd.read_json(path, lines=True, precise_float=True),
    "xlsx": lambda path: pd.read_excel(path, engine="openpyxl"),
}


def ladder(rows):
    """A log of checkpoints, in which one run in twenty crashed."""
    random = np.random.default_rng(0)
    run, step = np.divmod(np.arange(rows), CHECKPOINTS)
    params = np.round(10 ** random.uniform(7, 10, run.max() + 1))[run]
    tokens = params * (step + 1)
    loss = (1.8 + 400 / params**0.33 + 1500 / tokens**0.36) * np.exp(random.normal(0, 0.002, rows))
    frame = pd.DataFrame({"run": [f"run-{i}" for i in run], "params": params, "tokens": tokens, "step": step})
    return frame.assign(lr=random.random(rows), loss=loss, status=np.where(run % 20 == 1, "crashed", "done"))


def read_plainly(path):
    """Told the columns, and checking only the status and the loss."""
    frame = LOAD[path.suffix[1:]](path)
    frame = frame[(frame.status == "done") & np.isfinite(frame.loss)]
    return frame.assign(flops=6.0 * frame.params * frame.tokens)


@pytest.fixture(
    scope="module",
    params=[("csv", 240), ("csv", 24_000), ("csv", 240_000), ("jsonl", 240_000), ("xlsx", 24_000)],
    ids=lambda case: f"{case[0]}-{case[1]}",
)
def saved(request, tmp_path_factory):
    kind, rows = request.param
    frame, path = ladder(rows), tmp_path_factory.mktemp("tables") / f"{rows}.{kind}"
    SAVE[kind](frame, path)
    return path, frame[frame.status == "done"].assign(flops=lambda runs: 6 * runs.params * runs.tokens)


@pytest.mark.parametrize(
    "read", [read_plainly, lambda path: read_runs(path).frame], ids=["pandas", "isoflop"]
)
def test_read(benchmark, saved, read):
    path, expected = saved
    benchmark.group = f"read {path.name}"
    frame = benchmark.pedantic(read, (path,), rounds=3, warmup_rounds=1)
    np.testing.assert_allclose(frame[MEASURES], expected[MEASURES], rtol=1e-12)


def test_memory(saved):
    # Not ru_maxrss, which a child inherits from its parent.
    program = (
        "import sys, isoflop.core as core; core.read_runs(sys.argv[1]);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    if sys.platform != "linux":
        pytest.skip("reads the peak from /proc")
    megabytes = int(subprocess.check_output([sys.executable, "-c", program, saved[0]])) / 1024
    print(f"\n{saved[0].name}: the process peaks at {megabytes:.0f} MB")
    assert megabytes < 1000


@pytest.mark.parametrize(
    "write", [lambda frame, path: frame.to_csv(path, index=False), write_csv], ids=["pandas", "isoflop"]
)
def test_write(benchmark, tmp_path, write):
    values = np.exp(np.random.default_rng(0).uniform(0, 50, (250_000, 6)))
    benchmark.group = "write 250,000 × 6 floats"
    benchmark.pedantic(write, (pd.DataFrame(values), tmp_path / "grid.csv"), rounds=3)
    assert np.array_equal(np.loadtxt(tmp_path / "grid.csv", delimiter=",", skiprows=1), values)
