"""The stages of `make gpu`, which yield rows: `python -m bench.gpu_stages STAGE DATA RECIPE [--rehearse]`."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from timeit import repeat, timeit

from bench.gpu import MARK, TABLES
from isoflop.core import Size
from isoflop.core.files import write_file
from isoflop.core.models import CLASSIC
from isoflop.trainer import load_study
from isoflop.trainer.machine import cache_folder

REHEARSAL = "--rehearse" in sys.argv
RECIPE = sys.argv[3]
STUDY = load_study("quick" if REHEARSAL else "overnight")
SIZES = STUDY.sizes[:1] if REHEARSAL else STUDY.sizes
if RECIPE == CLASSIC:
    BATCH_SIZE, ADDITION_BATCH, RATE = STUDY.batch_size, 512, 1e-3
    WHOLE_GRID = "overnight", f"--lr={RATE}", "--adapt=false"  # all 15 cells, at one learning rate
else:  # the same grid, with the recipe's own batches and rates
    BATCH_SIZE = ADDITION_BATCH = RATE = None
    WHOLE_GRID = (
        f"--budgets={','.join(map(str, STUDY.budgets))}",
        f"--sizes={','.join(map(str, STUDY.sizes))}",
        f"--block-size={STUDY.block_size}",
        f"--min-steps={STUDY.min_steps}",
        "--adapt=false",
    )
SECONDS = 0.2 if REHEARSAL else 1.5


def isoflop(*arguments):
    """What a command prints as JSON, and its seconds by the wall clock."""
    if REHEARSAL:
        arguments += ("--budgets=1e9,2e9", "--sizes=16/1/1,24/1/1", "--lr=0.01")
    command = [sys.executable, "-P", "-c", "from isoflop.cli.app import main; main()", *arguments, "--json"]
    began, done = time.monotonic(), subprocess.run(command, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout), time.monotonic() - began


def whole_study(name, data, *arguments):
    """Start-up, compiling, training, fitting and the report. Its tables are kept beside the record."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch)
        fit, seconds = isoflop("run", *arguments, f"--recipe={RECIPE}", f"--data={data}", f"--out={out}")
        records = [json.loads(path.read_text()) for path in out.glob("cells/*")]
        for table in ("runs.csv", "curves.csv"):
            write_file(Path(os.environ[TABLES], name, table), (out / table).read_bytes())
        yield {
            "study": name,
            "data": Path(data).name,
            "seconds": seconds,
            "card_seconds": sum(record["seconds"] / record["sharing"] for record in records),
            "cells": len(records),
            "diverged": sum(record["status"] != "done" for record in records),
            "on_triton_kernels": sum(record["backend"]["triton_step"] for record in records),
            "a": (fit["isoflop"] or {}).get("a"),
            "report": (out / "report.html").exists(),
        }


def study(data):
    return whole_study("quick", data, "quick")


def overnight(data):
    return whole_study("overnight", data, *WHOLE_GRID)


def plans(data):
    """Planning compiles and checks each shape: those of `moe` in helpers."""
    for name, arguments in {"overnight": WHOLE_GRID, "moe": ["moe"]}.items():
        earlier = set(cache_folder().glob("trials/*"))
        plan, seconds = isoflop("plan", *arguments, f"--recipe={RECIPE}")
        trials = [json.loads(path.read_text()) for path in set(cache_folder().glob("trials/*")) - earlier]
        checks = {"trials": len(trials), "found_wrong": sum(bool(trial["fault"]) for trial in trials)}
        yield {"study": name, "seconds": seconds, "forecast": plan["seconds"]} | checks


def timed_in_turn(cases):
    """On a large card all set up at once. None is timed before all are ready, since stock PyTorch at these
    sizes waits for the host, and loses a third of its speed beside a compiler."""
    from isoflop.trainer.speed import SpeedTest

    together = len(cases) if (hardware().memory or 0) > 60e9 else 1
    for first in range(0, len(cases), together):
        some, labels = zip(*cases[first : first + together], strict=True)
        with ThreadPoolExecutor(len(some)) as threads:
            ready = list(threads.map(SpeedTest, some, [hardware()] * len(some)))
        for test, label in zip(ready, labels, strict=True):
            yield label | {name: value for name, value in test.result().items() if name != "setup_seconds"}


def hardware():
    from isoflop.trainer.engine.device import describe, devices

    return describe(devices()[0])


def cell_of(size, **variant):
    from isoflop.trainer.speed import timing_cell

    batch_size = 2 if REHEARSAL else ADDITION_BATCH if "digits" in variant else BATCH_SIZE
    return timing_cell(size, STUDY.block_size, batch_size, recipe=RECIPE, **variant)


def beside_stock(cell, **label):
    """Ours, as a study runs it, and the most tuned of the baselines."""
    from isoflop.trainer.speed import baselines, ours

    label["batch_size"] = cell.batch_size
    stock = baselines(cell, hardware(), SECONDS)[0 if REHEARSAL else -1]
    return [(ours(cell, hardware(), SECONDS), label), (stock, label)]


def with_ratios(rows):
    """The second row of each pair to arrive gets our speed over the baseline's."""
    pairs = {}
    for row in rows:
        pair = pairs.setdefault((row.get("work"), row["size"]), {})
        pair[row["contender"].startswith("isoflop")] = row.get("tokens_per_second")
        yield row | (
            {"ours_over_stock": pair[True] / pair[False]} if pair.get(True) and pair.get(False) else {}
        )


def speed(data):
    sizes = dict.fromkeys((SIZES[0], SIZES[-1], *SIZES))  # the two ends first, in case the time runs out
    return with_ratios(timed_in_turn([pair for size in sizes for pair in beside_stock(cell_of(size))]))


def variants(data):
    """The other models; and one run of the dense model by itself, without each acceleration."""
    small, cases = SIZES[0], []
    cases += beside_stock(cell_of(Size(32, 2, 1), digits=6), work="addition")
    cases += beside_stock(cell_of(small, vocab_size=50257), work="GPT-2's vocabulary")
    cases += beside_stock(cell_of(SIZES[:2][-1], experts=8), work="8 experts")
    alone = replace(beside_stock(cell_of(small))[0][0], runs=1)
    for work, off in {
        "one run": [],
        "one run, no graph": ["graph"],
        "one run, compiled": ["triton_step"],
        "one run, graph only": ["triton_step", "compiled", "triton"],
    }.items():
        cases.append((replace(alone, backend=dict.fromkeys(off, False)), {"work": work}))
    return with_ratios(timed_in_turn(cases))


def losses(data):
    from bench.parity import parity

    for size, steps in {SIZES[0]: 20}.items() if REHEARSAL else {SIZES[0]: 1000, SIZES[2]: 300}.items():
        yield from parity(str(size), steps, STUDY.block_size, cell_of(size).batch_size, RATE, data, RECIPE)


def pauses(data):
    """What stops a run's steps: an evaluation, and the copy for a checkpoint."""
    from isoflop.trainer.data.corpus import noise_corpus
    from isoflop.trainer.engine.device import choose_backend
    from isoflop.trainer.engine.loop import Run

    for size in SIZES if REHEARSAL else (Size(32, 2, 2), SIZES[0], SIZES[-1]):
        cell = cell_of(size)
        backend = choose_backend(cell, hardware())
        with closing(Run(cell, noise_corpus(cell.vocab_size), hardware(), backend, shape_steps=1)) as run:
            run.advance()
            row, windows = {"size": str(size), "backend": str(run.backend)}, run.examples.held_out()
            with run.prepared.turn():
                for name, plain in {"evaluation": False, "plain_evaluation": True}.items():
                    evaluate = partial(run.step.evaluate, windows, plain)
                    row |= {f"{name}_loss": evaluate()["loss"], f"{name}_seconds": timeit(evaluate, number=1)}
            yield row | {"checkpoint_seconds": min(repeat(run.snapshot, number=1, repeat=3))}


def tests(data):
    """The trainer's first, since the kernels' alone would not show that a study works."""
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider"]
    command += ["tests/trainer/test_gpu.py", "tests/kernels", *(["-n", "8"] if find_spec("xdist") else [])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            name, outcome = (
                re.search(r"tests/\S+::\S+(?:, \S+)*", line),
                re.search("PASSED|FAILED|ERROR|SKIPPED", line),
            )
            if name and outcome and "%]" in line:
                yield {"test": name[0], "outcome": outcome[0].lower()}
            elif not name:
                print(line, end="", file=sys.stderr)
    yield {"error": f"exit code {process.returncode}"} if process.returncode else {"outcome": "all passed"}


def attention(data):
    from bench.gpu_attention import measure

    return () if REHEARSAL else measure()


def traffic(data):
    from bench.gpu_traffic import measure

    return () if REHEARSAL else measure(RECIPE)


if __name__ == "__main__":
    for row in globals()[sys.argv[1]](sys.argv[2]):
        print(MARK + json.dumps(row), flush=True)
