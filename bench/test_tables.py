"""Reading and writing run tables, beside the few lines of pandas that one would write by hand."""

import json
import re
import sys

import numpy as np
import pandas as pd
import pytest

from bench.cases import baseline, ours, output_of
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
    params=[
        ("csv", 240),
        ("csv", 24_000),
        # Making these takes seconds, and the smaller tables go the same way.
        *(
            pytest.param(case, marks=pytest.mark.unguarded)
            for case in [("csv", 240_000), ("jsonl", 240_000), ("xlsx", 24_000)]
        ),
        ("jsonl", 24_000),
        ("xlsx", 2400),
    ],
    ids=lambda case: f"{case[0]}-{case[1]}",
)
def saved(request, tmp_path_factory, timed):
    kind, rows = request.param
    frame, path = ladder(rows if timed else 240), tmp_path_factory.mktemp("tables") / f"runs.{kind}"
    SAVE[kind](frame, path)
    done = frame[frame.status == "done"]
    return f"Read {kind}, {len(frame):,} rows", path, done.assign(flops=6 * done.params * done.tokens)


@pytest.mark.parametrize("read", [baseline("pandas", read_plainly), ours(lambda path: read_runs(path).frame)])
def test_read(benchmark, saved, read):
    benchmark.group, path, expected = saved
    frame = benchmark.pedantic(read, (path,), rounds=3, warmup_rounds=1)
    np.testing.assert_allclose(frame[MEASURES], expected[MEASURES], rtol=1e-12)
    if read is not read_plainly and benchmark.stats and sys.platform == "linux":
        benchmark.extra_info["the process peaks at"] = f"{peak_megabytes(path):.0f} MB"


@pytest.mark.unguarded
@pytest.mark.benchmark(group="Read csv, 240 rows of 3,000 columns")
@pytest.mark.parametrize("read", [baseline("pandas", read_plainly), ours(lambda path: read_runs(path).frame)])
def test_read_wide(benchmark, tmp_path, read, timed):
    metrics = pd.DataFrame(np.random.default_rng(0).random((240, 3000 if timed else 30))).add_prefix("metric")
    write_csv(ladder(240).join(metrics), tmp_path / "runs.csv")
    frame = benchmark.pedantic(read, (tmp_path / "runs.csv",), rounds=3)
    np.testing.assert_allclose(frame[metrics.columns], metrics[ladder(240).status == "done"], rtol=1e-9)


@pytest.mark.unguarded
@pytest.mark.parametrize("runs", [100, 1000])
@pytest.mark.parametrize("read", [ours(read_runs)])
def test_read_logs(benchmark, tmp_path, read, runs, timed):
    runs, points = (runs, 10_000) if timed else (runs // 25, 20)
    benchmark.group = f"Read {runs:,} trainer_state.json of {points:,} points"
    history = json.dumps([{"step": step, "loss": 2 + 9 / step**0.3} for step in range(1, points + 1)])
    for run in range(runs):
        params, tokens = 1e7 + 1e5 * run, 1e9 * (1 + run % 7)
        counts = {"global_step": points, "num_input_tokens_seen": tokens, "total_flos": 6 * params * tokens}
        (tmp_path / str(run)).mkdir()
        state = f'{json.dumps(counts)[:-1]}, "log_history": {history}}}'
        (tmp_path / str(run) / "trainer_state.json").write_text(state)
    table = benchmark.pedantic(read, (tmp_path,), rounds=1)
    assert table.frame.groupby("run").loss.min().tolist() == [2 + 9 / points**0.3] * runs


def read_lines_plainly(folder):
    """Told the layout of a line, and keeping each run's last."""
    line = re.compile(r"iter (\d+): loss ([\d.]+)")
    logs = [np.array(line.findall(path.read_text()), float) for path in sorted(folder.glob("*.log"))]
    return [log[-1, 1] for log in logs]


def read_lines(folder):
    frame = read_runs(folder, params="run:lm-{}", tokens="step*1e5", checkpoints="final").frame
    return frame.loss.tolist()


@pytest.mark.unguarded
@pytest.mark.parametrize("runs", [100, 1000])
@pytest.mark.parametrize("read", [baseline("one regular expression", read_lines_plainly), ours(read_lines)])
def test_read_printed_logs(benchmark, tmp_path, read, runs, timed):
    runs, points = (runs, 10_000) if timed else (runs // 25, 20)
    benchmark.group = f"Read {runs:,} printed logs of {points:,} points"
    steps = range(1, points + 1)
    text = "".join(f"iter {x}: loss {2 + 9 / x**0.3:.4f}, time 31.{x % 90}ms, mfu 12.34%\n" for x in steps)
    for run in range(runs):
        (tmp_path / f"lm-{10 + run}M.log").write_text(text)
    assert benchmark.pedantic(read, (tmp_path,), rounds=1) == [round(2 + 9 / points**0.3, 4)] * runs


def peak_megabytes(path):
    # Not ru_maxrss, which a child inherits from its parent.
    program = (
        "import sys, isoflop.core as core; core.read_runs(sys.argv[1]);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    return int(output_of(sys.executable, "-c", program, path)) / 1024


@pytest.mark.benchmark(group="Write csv, 250,000 × 6 floats")
@pytest.mark.parametrize(
    "write", [baseline("pandas", lambda frame, path: frame.to_csv(path, index=False)), ours(write_csv)]
)
def test_write(benchmark, tmp_path, write, timed):
    values = np.exp(np.random.default_rng(0).uniform(0, 50, (250_000 if timed else 1000, 6)))
    benchmark.pedantic(write, (pd.DataFrame(values), tmp_path / "grid.csv"), rounds=3)
    assert np.array_equal(np.loadtxt(tmp_path / "grid.csv", delimiter=",", skiprows=1), values)
