"""Launches and bytes of device memory in one training step, by the card's own counters.

`python -m bench.gpu_traffic`. The bytes need NVIDIA's Nsight Compute (`ncu`), and leave to read the counters.
"""

import csv
import json
import os
import shutil
import subprocess
import sys

import torch

from isoflop.core import Architecture, Size
from isoflop.trainer.engine.device import Backend
from isoflop.trainer.engine.step import Step
from isoflop.trainer.engine.transformer import build_model

# Size, vocabulary, and how the step is computed, at context 256 and batch 64.
CASES = [
    (size, vocabulary, way)
    for way in ("triton_step", "compiled")
    for size, vocabulary in (("128/4/2", 256), ("512/10/8", 256), ("128/4/2", 50257))
]


def steps(cases):
    """Each case's step, after a first call."""
    for size, vocabulary, way in cases:
        backend = Backend(
            device="cuda:0", precision="bf16", micro_batch=64, triton=way == "compiled", **{way: True}
        )
        step = Step(build_model(Architecture(Size.parse(size), vocabulary), 0, None), backend, (64, 257), 2)
        step.stage(torch.randint(vocabulary, (2, 64, 257)), torch.full((2,), 1e-4))
        step()
        torch.cuda.synchronize()
        yield step


def launches(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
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


def measure(cases=CASES):
    for way in dict.fromkeys(way for _, _, way in cases):
        some = [case for case in cases if case[2] == way]
        counts = [launches(step) for step in steps(some)]
        for (size, vocabulary, _), count, moved in zip(some, counts, gigabytes(some), strict=True):
            yield {"size": size, "vocabulary": vocabulary, "way": way, "launches": count, "gigabytes": moved}


if __name__ == "__main__":
    if sys.argv[1:]:
        for step in steps(json.loads(sys.argv[1])):
            with torch.cuda.profiler.profile():
                step()
                torch.cuda.synchronize()
    else:
        for row in measure():
            print(json.dumps(row), flush=True)
