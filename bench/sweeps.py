"""Whole sweeps, which take minutes: `python -m bench.sweeps cold|dispatch|dispatch-ray [classic]`.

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
from isoflop.core.machine import cores
from isoflop.trainer.engine.device import describe
from isoflop.trainer.speed import SpeedTest, baselines, timing_cell

ISOFLOP = Path(sys.executable).with_name("isoflop")
# The flags for each recipe. The default chooses each cell's batch and rate; the classic one would probe.
RECIPES = {"scaled": ["--adapt=false"], "classic": ["--recipe=classic", "--lr=0.008"]}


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


def cold(folder, recipe):
    """Stock's time is projected from timed slices: for each size and batch the faster of eager and compiled,
    compiling once, and with nothing added for starting, evaluating or fitting."""
    flags = ["--budgets", "4e11,1e12,2.5e12", "--sizes", "24/1/1,32/2/1,48/2/1,64/3/2", *RECIPES[recipe]]
    seconds, runs = sweep(flags, folder, cold_caches(folder))
    os.environ["TORCHINDUCTOR_CACHE_DIR"], stock = f"{folder}/inductor", 0.0
    shapes = runs.groupby(["size", "block_size", "batch_size"]).flops.sum()
    for (size, block_size, batch_size), flops in shapes.items():
        cell = timing_cell(Size.parse(size), int(block_size), int(batch_size), recipe=recipe)
        rows = [SpeedTest(case, describe("cpu")).result() for case in baselines(cell, describe("cpu"), 3.0)]
        stock += min(row["setup_seconds"] + flops / row["flops_per_second"] for row in rows)
    return {
        "seconds": seconds,
        "stock_seconds": stock,
        "ratio": stock / seconds,
        "planned": forecast(flags)["seconds"],
    }


def dispatch(folder, recipe, *more):
    """From the difference of a short and a long sweep, so that starting and fitting, paid once, cancel."""
    flags = ["--sizes", "48/2/1", "--budgets", "6e11", *RECIPES[recipe], *more]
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


def dispatch_ray(folder, recipe):
    with loopback_cluster(folder) as (address, _):
        return dispatch(folder, recipe, "--ray", address)


if __name__ == "__main__":
    measure = {"cold": cold, "dispatch": dispatch, "dispatch-ray": dispatch_ray}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(scratch, sys.argv[2] if sys.argv[2:] else "scaled")))
