"""`make gpu`: the GPU tests and benchmarks in under 9 minutes, from cold caches, to bench/results/.

Each stage is a process with a time limit, which reports row by row. So a stage that fails or
overruns loses only its own remaining rows. Time that a stage leaves goes to the next.
`--rehearse` runs the same stages on tiny shapes on whatever is here, and keeps nothing.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from bench.parity import parity
from isoflop.core import Size
from isoflop.trainer import Study, load_study
from isoflop.trainer.benchmark import OURS, Heat, baselines, machine_peak, ours, timing_cell
from isoflop.trainer.grid import Data
from isoflop.trainer.hardware import describe, devices, versions
from isoflop.trainer.pace import Pace
from isoflop.trainer.plan import make_design
from isoflop.trainer.vetting import ACCELERATIONS

REHEARSAL = "--rehearse" in sys.argv
STUDY = load_study("quick" if REHEARSAL else "overnight")
SIZES = STUDY.sizes[:1] if REHEARSAL else STUDY.sizes
SECONDS = 0.2 if REHEARSAL else 1.5
MARK = "ROW "


def hardware():
    return describe(devices()[0])


def cell_of(size):
    return timing_cell(size, STUDY.block_size, STUDY.batch_size)


def tests():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-m",
        "gpu",
        "-v",
        "--tb=short",
        "tests/kernels",
        "tests/trainer",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", file=sys.stderr)
            if outcome := re.match(r"(\S+::.+) (PASSED|FAILED|ERROR|SKIPPED)", line):
                yield {"test": outcome[1], "outcome": outcome[2].lower()}
    yield {"exit_code": process.returncode}


def speed():
    # The smallest and the largest first, in case the time runs out.
    for size in dict.fromkeys((SIZES[0], SIZES[-1], *SIZES)):
        yield Heat(ours(cell_of(size), hardware(), SECONDS)).result()


def stock():
    """On a large card all compile at once, which lengthens their set-up times, and are timed in turn."""
    contenders = [c for size in SIZES[::2] for c in baselines(cell_of(size), hardware(), SECONDS)]
    heats = map(Heat, contenders)
    if (hardware().memory or 0) > 60e9:
        heats = list(heats)
        for heat in heats:
            heat.wait()
    return (heat.result() for heat in heats)


def attention():
    if not REHEARSAL:
        from bench.gpu_attention import measure

        yield from measure(seconds=45)


def switches():
    """One run of the smallest size, with everything on and then with each acceleration off."""
    alone = replace(ours(cell_of(SIZES[0]), hardware(), SECONDS), runs=1)
    for off in (None, *ACCELERATIONS):
        yield Heat(replace(alone, backend={off: False} if off else {})).result() | {"off": off}


def variants():
    """Addition and the large vocabulary beside eager stock, and experts at the smallest size of `speed`."""
    size, (block_size, batch_size) = SIZES[0], (8, 2) if REHEARSAL else (STUDY.block_size, STUDY.batch_size)
    for name, cell in {
        "addition": timing_cell(Size(32, 2, 1), 0, 512, digits=6),
        "experts": timing_cell(size, block_size, batch_size, experts=8),
        "gpt2": timing_cell(size, block_size, batch_size, 50257),
    }.items():
        others = [] if cell.experts else baselines(cell, hardware(), SECONDS)[:1]
        for contender in (ours(cell, hardware(), SECONDS), *others):
            yield Heat(contender).result() | {"variant": name}


def losses():
    yield from parity(str(SIZES[0]), 20 if REHEARSAL else 300, STUDY.block_size, STUDY.batch_size, 1e-3)


STAGES = {tests: 100, speed: 130, stock: 95, attention: 55, switches: 50, losses: 30, variants: 75}  # seconds


def project(rows):
    """Seconds for the whole grid by each contender, from its timed slices and one compile a shape."""
    fixed = Study(**STUDY.settings() | {"lr": 1e-3, "adapt": False})
    cells, projected = [entry.cell for entry in make_design(fixed, Data(256)).wanted({})], {}
    for name in dict.fromkeys(row["contender"] for row in rows if "flops_per_second" in row):
        timed = [row for row in rows if row.get("contender") == name and "flops_per_second" in row]
        speeds = [
            (cell_of(Size.parse(row["size"])).flops_per_token, row["flops_per_second"]) for row in timed
        ]
        compiling = len(STUDY.sizes) * sum(row["setup_seconds"] for row in timed) / len(timed)
        training = Pace(speeds, workers=1).span(cells)
        projected[name] = {"training": training, "compiling": compiling, "sizes_timed": len(timed)}
    totals = {name: parts["training"] + parts["compiling"] for name, parts in projected.items()}
    if (own := totals.pop(OURS, None)) and totals:
        projected["times_faster"] = min(totals.values()) / own
    return projected


def run_stage(name, seconds, environment):
    command = [sys.executable, "-m", "bench.gpu", name, *sys.argv[1:]]
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, env=environment, start_new_session=True)
        try:
            trouble = process.wait(seconds) and f"exit code {process.returncode}"
        except subprocess.TimeoutExpired:
            trouble = f"stopped after {seconds:.0f} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        rows = [json.loads(line.removeprefix(MARK)) for line in output if line.startswith(MARK)]
    return rows + ([{"error": trouble}] if trouble else [])


def main():
    deadline = time.monotonic()
    if not REHEARSAL and not torch.cuda.is_available():
        sys.exit("There is no CUDA card here. `python -m bench.gpu --rehearse` runs the stages on the CPU.")
    card, (peak, source) = hardware().name, machine_peak(hardware())
    report = {
        "card": card,
        "cuda": torch.version.cuda,
        "versions": versions(),
        "peak_flops": peak,
        "peak": source,
    }
    with tempfile.TemporaryDirectory() as scratch:
        name = re.sub(r"\W+", "-", card.lower()) + ".json"
        path = (Path(scratch) if REHEARSAL else Path(__file__).with_name("results")) / name
        path.parent.mkdir(exist_ok=True)
        for stage, seconds in STAGES.items():
            # Only these two follow `speed` in using what it compiled.
            cache = f"{scratch}/{'speed' if stage in (switches, losses) else stage.__name__}"
            caches = {
                key: f"{cache}/{key}"
                for key in ("ISOFLOP_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
            }
            deadline += seconds
            report[stage.__name__] = run_stage(
                stage.__name__, deadline - time.monotonic(), os.environ | caches
            )
            report["grid_seconds"] = project(report.get("speed", []) + report.get("stock", []))
            path.write_text(json.dumps(report, indent=1) + "\n")
        print(path.read_text() if REHEARSAL else f"Wrote {path}")


if __name__ == "__main__":
    if stage := next((stage for stage in STAGES if stage.__name__ in sys.argv), None):
        for row in stage():
            print(MARK + json.dumps(row), flush=True)
    else:
        main()
