"""Time and peak memory of `isoflop fit`, everything on, as a table grows.

    python -m bench.fit_scaling [ROWS ...]

Memory is as Linux counts it.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.cases import ISOFLOP, scattered_runs


def measure(*arguments):
    """Seconds, and peak megabytes."""
    command = [*ISOFLOP, "fit", *arguments]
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
            scattered_runs(rows).to_csv(path, index=False)
            (bare, _), (seconds, megabytes) = measure(path, "--resamples", "0"), measure(path)
            print(f"| {rows:,} | {bare:.1f} s | {seconds:.1f} s | {megabytes:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
