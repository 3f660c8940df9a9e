"""`make gpu`: the GPU tests and benchmarks, from cold caches, with the Python that is here.

    python -m bench.gpu [STAGE or PART ...] [--out FOLDER] [--data TEXT] [--recipe classic] [--rehearse]

Each part takes under 9 minutes, and the first is the default. A stage is a process with a time limit, and
time that it leaves goes to the next. Each row is printed and saved as it is measured, in one file for each
card and recipe, where it replaces that stage's earlier rows. `--rehearse` runs tiny shapes on what is here.

The default recipe is timed at the batches that a study would choose, and `classic` at those of `overnight`.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.table import Table

from isoflop.core.files import write_file
from isoflop.core.models import CLASSIC, SCALED

MARK = "ROW "
TABLES = "ISOFLOP_BENCH_TABLES"  # names the folder where a stage keeps its study's tables
# The seconds that each stage of bench.gpu_stages may take. The first two answer the main questions: whether a
# study trains, and how fast beside tuned stock PyTorch.
PARTS = {
    "first": {"study": 60, "speed": 170, "losses": 70, "tests": 200},
    "second": {"overnight": 500},
    "third": {"variants": 150, "plans": 150, "attention": 80, "traffic": 130},
    "fourth": {"pauses": 200},
}
LIMITS = {stage: seconds for part in PARTS.values() for stage, seconds in part.items()}


def run_stage(command, seconds, environment):
    """The rows that the command prints, as they come; then an error, if it failed or ran out of time."""
    options = {"stdout": subprocess.PIPE, "text": True, "env": environment, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:

        def end():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer, began = threading.Timer(seconds, end), time.monotonic()
        timer.start()
        try:
            yield from (
                json.loads(line.removeprefix(MARK)) for line in process.stdout if line.startswith(MARK)
            )
            if process.wait():
                late = time.monotonic() - began >= seconds
                yield {
                    "error": f"stopped after {seconds:.0f} s" if late else f"exit code {process.returncode}"
                }
        finally:
            timer.cancel()
            end()


def shown(value):
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def print_table(stage, rows):
    rows = [row for row in rows if row.get("outcome") != "passed"]
    names = list(
        {name: None for row in rows for name, value in row.items() if not isinstance(value, list | dict)}
    )
    table = Table(*names, title=stage, title_justify="left", box=None)
    for row in rows:
        table.add_row(*(shown(row.get(name)) for name in names))
    Console(width=240, markup=False).print(table)


def about(rehearse):
    import torch

    from isoflop.core.machine import cores
    from isoflop.trainer.engine.device import describe, devices
    from isoflop.trainer.machine import versions
    from isoflop.trainer.speed import machine_peak

    hardware = describe(devices()[0])
    if not (hardware.is_card or rehearse):
        sys.exit("There is no CUDA card here. `python -m bench.gpu --rehearse` runs the stages on the CPU.")
    peak, source = machine_peak(hardware)
    found = {"card": hardware.name, "cores": cores(), "cuda": torch.version.cuda, "versions": versions()}
    return found | {"peak_flops": peak, "peak": source}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", help=", ".join([*PARTS, *LIMITS]))
    parser.add_argument("--out", type=Path, help="Default: bench/results, or nowhere when rehearsing.")
    parser.add_argument("--data", default="stdlib", help="The text that the studies train on.")
    parser.add_argument("--recipe", choices=[SCALED, CLASSIC], default=SCALED)
    parser.add_argument("--rehearse", action="store_true")
    options, deadline = parser.parse_args(), time.monotonic()
    stages = [stage for name in options.stages or ["first"] for stage in PARTS.get(name, [name])]
    if unknown := [stage for stage in stages if stage not in LIMITS]:
        parser.error(f"there is no stage {unknown[0]}; choose from {', '.join([*PARTS, *LIMITS])}")
    with tempfile.TemporaryDirectory() as scratch:
        machine = about(options.rehearse)
        out = options.out or (Path(scratch) if options.rehearse else Path(__file__).with_name("results"))
        name = re.sub(r"\W+", "-", machine["card"].lower())
        path = out / (f"{name}.json" if options.recipe == CLASSIC else f"{name}-{options.recipe}.json")
        report = (
            (json.loads(path.read_text()) if path.exists() else {}) | machine | {"recipe": options.recipe}
        )
        for stage in stages:
            # A whole command is timed from cold caches. The other stages time only what follows compiling.
            cache = Path(scratch, stage if stage in ("study", "overnight", "plans") else "shared")
            caches = {
                key: str(cache / key)
                for key in ("ISOFLOP_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
            }
            command = [sys.executable, "-m", "bench.gpu_stages", stage, options.data, options.recipe]
            if options.rehearse:
                command.append("--rehearse")
            deadline, report[stage] = deadline + LIMITS[stage], []
            for row in run_stage(
                command,
                deadline - time.monotonic(),
                os.environ | caches | {TABLES: str(path.with_suffix(""))},
            ):
                report[stage].append(row)
                write_file(path, json.dumps(report, indent=1) + "\n")
                print(f"{stage}: " + ", ".join(map(shown, row.values()))[:200], file=sys.stderr, flush=True)
        for stage in stages:
            print_table(stage, report[stage])
        print(f"Wrote {path}")
    return any("error" in row or row.get("outcome") == "failed" for stage in stages for row in report[stage])


if __name__ == "__main__":
    sys.exit(main())
