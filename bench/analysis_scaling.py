"""Time and peak memory of each step after reading a table, as the table grows tenfold.

    python -m bench.analysis_scaling [--rows 240 2400 24000] [--resamples 4000] [--memory]

The tables are IsoFLOP sweeps of scattered sizes, and logs of 100 checkpoints a run. Memory is what a
step allocates through Python and NumPy; tracing it slows the step, so it is a separate pass.
"""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd

from isoflop.core import (
    PRESETS,
    RunTable,
    analyze,
    compare,
    fit_envelope,
    fit_isoflop,
    fit_surface,
    load_analysis,
)
from isoflop.core.classic.surface import diagnose
from isoflop.report import write_comparison, write_report


def table(kind, rows):
    rng, order = np.random.default_rng(0), np.arange(rows)
    if kind == "sweep":
        run, C = order, 1e18 * 2.0 ** (order % 12)
        N = 1e8 * (C / 1e18) ** 0.45 * np.exp(rng.uniform(-1.8, 1.8, rows))
    else:
        runs = max(rows // 100, 12)
        run = order % runs
        N = np.geomspace(2e7, 2e9, runs)[run]
        C = 6 * N * N * 3 * 100 ** (order // runs / (rows / runs))
    loss = PRESETS["chinchilla"].loss(N, C / (6 * N)) * np.exp(0.004 * rng.standard_normal(rows))
    columns = {"params": N, "tokens": C / (6 * N), "flops": C, "loss": loss}
    return RunTable(frame=pd.DataFrame({"row": order + 1, "run": run.astype(str), **columns}))


def steps(kind, rows, resamples, folder):
    runs = table(kind, rows)
    frame, analysis = runs.frame, analyze(runs, resamples=resamples)
    both = compare(analysis, analysis, resamples=resamples)
    C, N, D, loss = frame.flops, frame.params, frame.tokens, frame.loss
    if kind == "sweep":
        yield "fit_isoflop", lambda: fit_isoflop(C, N, loss, resamples=resamples)
    else:
        yield "fit_envelope", lambda: fit_envelope(C, N, loss, groups=frame.run, resamples=resamples)
    yield "fit_surface", lambda: fit_surface(N, D, loss, groups=frame.run, resamples=resamples)
    yield "diagnose", lambda: diagnose(analysis.runs, analysis.surface)
    yield "analyze", lambda: analyze(runs, resamples=resamples)
    yield "save", lambda: analysis.save(folder / "fit.json")
    yield "load_analysis", lambda: load_analysis(folder)
    yield "write_report", lambda: write_report(analysis, folder / "report.html")
    yield "compare", lambda: compare(analysis, analysis, resamples=resamples)
    yield "write_comparison", lambda: write_comparison(both, folder / "comparison.html")


def milliseconds(step):
    start = time.perf_counter()
    step()
    return f"{1e3 * (time.perf_counter() - start):,.0f} ms"


def megabytes(step):
    tracemalloc.start()
    step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 1e6:,.1f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[240, 2400, 24_000])
    parser.add_argument("--resamples", type=int, default=4000)
    parser.add_argument("--memory", action="store_true")
    args = parser.parse_args()
    measure = megabytes if args.memory else milliseconds
    print(f"| Table | Step | {' | '.join(f'{rows:,} rows' for rows in args.rows)} |")
    print("|---" * (2 + len(args.rows)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        for kind in "sweep", "checkpoints":
            found = {}
            for rows in args.rows:
                for name, step in steps(kind, rows, args.resamples, Path(folder)):
                    found.setdefault(name, []).append(measure(step))
            for name, cells in found.items():
                print(f"| {kind} | `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
