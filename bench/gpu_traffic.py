"""Launches and bytes of device memory in one training step, by the card's own counters.

`python -m bench.gpu_traffic`. The bytes need NVIDIA's Nsight Compute (`ncu`), and leave to read the counters.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
from functools import partial

import torch

from isoflop.core import Size
from isoflop.core.models import CLASSIC, SCALED
from isoflop.trainer.engine.device import Backend
from isoflop.trainer.engine.step import Step
from isoflop.trainer.engine.transformer import build_model
from isoflop.trainer.speed import timing_cell

WAYS = "triton_step", "compiled"
MODELS = ("128/4/2", 256), ("512/10/8", 256), ("128/4/2", 50257)  # size and vocabulary, at context 256


def steps(cases):
    """Each case's step, after a first call. It is as a graph would capture it."""
    for size, vocabulary, way, recipe in cases:
        cell = timing_cell(
            Size.parse(size), 256, 64 if recipe == CLASSIC else None, vocabulary, recipe=recipe
        )
        switches = {way: True, "triton": way == "compiled", "graph": True}
        backend = Backend(device="cuda:0", precision="bf16", micro_batch=cell.batch_size, **switches)
        shape = cell.batch_size, 257
        step = Step(build_model(cell.architecture, 0, None), backend, shape, 2, cell.recipe.optimizer)
        step.stage(torch.randint(vocabulary, (2, *shape)), torch.full((2,), 1e-4))
        step()
        torch.cuda.synchronize()
        yield step


def launches(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


def gigabytes(cases):
    """Read and written. A step is one range, so that its kernels find the cache as in training."""
    if not shutil.which("ncu"):
        return [None] * len(cases)
    command = [
        "ncu",
        "--csv",
        "--page=raw",
        "--print-units=base",
        "--metrics=dram__bytes.sum",
        "--clock-control=none",
    ]
    command += ["--replay-mode=app-range", sys.executable, "-m", "bench.gpu_traffic", json.dumps(cases)]
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}  # or ncu would follow its workers
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment, check=True).stdout
    _units, *ranges = csv.DictReader(line for line in printed.splitlines() if line.startswith('"'))
    return [float(row["dram__bytes.sum"].replace(",", "")) / 1e9 for row in ranges]


def measure(recipe=SCALED):
    for way in WAYS:
        cases = [(size, vocabulary, way, recipe) for size, vocabulary in MODELS]
        counts = [
            {
                "launches": launches(step),
                "of_update": launches(partial(step.update, step.state, step.rates[0])),
            }
            for step in steps(cases)
        ]
        for (size, vocabulary), count, moved in zip(MODELS, counts, gigabytes(cases), strict=True):
            yield {"size": size, "vocabulary": vocabulary, "way": way, **count, "gigabytes": moved}


if __name__ == "__main__":
    if sys.argv[1:]:
        for step in steps(json.loads(sys.argv[1])):
            with torch.cuda.profiler.profile():
                step()
                torch.cuda.synchronize()
    else:
        for row in measure():
            print(json.dumps(row), flush=True)
