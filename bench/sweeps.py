"""Whole sweeps, which take minutes each: `python -m bench.sweeps cold|dispatch|dispatch-ray`.

cold: a fixed sweep from empty caches, beside stock's time for it, and beside `isoflop plan`'s forecast.
dispatch: the share of a sweep of ten-second cells that its workers do not spend on cells.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from bench.loopback_cluster import loopback_cluster
from isoflop.core import Size
from isoflop.trainer.engine.device import describe
from isoflop.trainer.machine import cores
from isoflop.trainer.speed import SpeedTest, baselines, timing_cell

ISOFLOP = Path(sys.executable).with_name("isoflop")


def cold_caches(folder):
    return os.environ | {
        key: f"{folder}/{key}" for key in ("ISOFLOP_CACHE", "NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    }


def forecast(flags):
    return json.loads(
        subprocess.run([ISOFLOP, "plan", "--json", *flags], capture_output=True, check=True).stdout
    )


def sweep(flags, folder, environment=None):
    began = time.perf_counter()
    subprocess.run(
        [ISOFLOP, "run", "--out", f"{folder}/study", *flags], env=environment, capture_output=True, check=True
    )
    return time.perf_counter() - began, pd.read_csv(f"{folder}/study/runs.csv")


def cold(folder):
    """Stock's time is projected from timed slices: for each size the faster of eager and compiled,
    compiling once, and with nothing added for starting, evaluating or fitting."""
    flags = ["--budgets", "4e11,1e12,2.5e12", "--sizes", "24/1/1,32/2/1,48/2/1,64/3/2", "--lr", "0.008"]
    seconds, runs = sweep(flags, folder, cold_caches(folder))
    os.environ["TORCHINDUCTOR_CACHE_DIR"], stock = f"{folder}/inductor", 0.0
    for size, flops in runs.groupby("size").flops.sum().items():
        rows = [
            SpeedTest(c, describe("cpu")).result()
            for c in baselines(timing_cell(Size.parse(size), 64, 16), describe("cpu"), 3.0)
        ]
        stock += min(row["setup_seconds"] + flops / row["flops_per_second"] for row in rows)
    return {
        "seconds": seconds,
        "stock_seconds": stock,
        "ratio": stock / seconds,
        "planned": forecast(flags)["seconds"],
    }


def dispatch(folder, *more):
    """From the difference of a short and a long sweep, so that starting and fitting, paid once, cancel."""
    flags = ["--sizes", "48/2/1", "--lr", "0.008", "--budgets", "6e11", *more]
    idle = []
    for waves in (1, 7):
        seconds, runs = sweep([*flags, "--seeds", str(waves * cores())], f"{folder}/{waves}")
        idle.append(seconds - runs.seconds.sum() / cores())
    per_cell = (idle[1] - idle[0]) / 6
    return {
        "cell_seconds": runs.seconds.mean(),
        "share": per_cell / runs.seconds.mean(),
        "fixed_seconds": idle[0],
    }


def dispatch_ray(folder):
    with loopback_cluster(folder) as (address, _):
        return dispatch(folder, "--ray", address)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(
            json.dumps(
                {"cold": cold, "dispatch": dispatch, "dispatch-ray": dispatch_ray}[sys.argv[1]](scratch)
            )
        )
