"""Time and peak memory of `isoflop fit`, everything on, as a table grows.

python -m bench.fit_scaling [ROWS ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from isoflop.core import chinchilla_loss


def write_table(path, rows):
    rng = np.random.default_rng(0)
    N, D = 10 ** rng.uniform(7, 10, rows), 10 ** rng.uniform(9, 12, rows)
    loss = chinchilla_loss(N, D) * np.exp(0.005 * rng.standard_normal(rows))
    pd.DataFrame({"params": N.round(), "tokens": D.round(), "loss": loss}).to_csv(path, index=False)


def measure(*arguments):
    """Seconds, and peak megabytes (as Linux counts them)."""
    command = [Path(sys.executable).with_name("isoflop"), "fit", *arguments]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main():
    print("| Rows | No resamples | 4,000 resamples | Peak memory |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "runs.csv"
        for rows in map(int, sys.argv[1:] or (240, 24_000, 240_000)):
            write_table(path, rows)
            (bare, _), (seconds, megabytes) = measure(path, "--resamples", "0"), measure(path)
            print(f"| {rows:,} | {bare:.1f} s | {seconds:.1f} s | {megabytes:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
