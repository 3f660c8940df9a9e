"""Writes the folders beside this file. Run it in an empty folder, with commit 1f0e29c installed."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pandas as pd

from isoflop.core import analyze, fit_law, load_analysis, load_law, size_model
from isoflop.trainer import Study, confirm_study, run_study

SCALED = {"data": "squares.txt", "sizes": "4/2/1,8/2/1,12/2/1,16/2/2", "block_size": 16, "eval_iters": 4}


def stop_in_the_largest_cell(now):
    if any(Path("scaled/checkpoints").glob("*.safetensors")):
        raise KeyboardInterrupt


def made_up_runs(**more):
    axes = {"params": [2e7, 6e7, 2e8, 6e8], "tokens": [1e9, 4e9, 1.6e10], **more}
    frame = pd.MultiIndex.from_product(axes.values(), names=axes).to_frame(index=False)
    size = frame.params * frame.get("experts", 1) ** 0.3
    noise = np.random.default_rng(0).lognormal(0, 0.002, len(frame))
    return frame.assign(loss=(1.7 + 400 / size**0.34 + 410 / frame.tokens**0.28) * noise)


Path("squares.txt").write_text(" ".join(str(n * n) for n in range(60_000)))
run_study(Study(**SCALED, budgets="2e8,5e8,1.2e9", adapt=False), "scaled", workers=1)
confirm_study("scaled", 4e9, workers=1)
grown = Study(**SCALED, budgets="2e8,5e8,1.2e9,1e10", adapt=False)
with contextlib.suppress(KeyboardInterrupt):
    run_study(grown, "scaled", workers=1, checkpoint_every=0.2, watch=stop_in_the_largest_cell)

tuning = made_up_runs(lr=[5e-4, 1e-3, 2e-3, 4e-3])
tuning["loss"] *= 1 + 0.01 * np.log(tuning.lr / (0.15 * tuning.params**-0.25)) ** 2
tuning["piqa_acc"] = 0.5 + 0.4 / (1 + (tuning.loss / 3) ** 6)
answers = {}
for name, frame in ("tuning", tuning), ("experts", made_up_runs(experts=[1, 4, 16])):
    analyze(frame, resamples=40).save(f"{name}-fit.json")
    answers[name] = size_model(compute=1e21, law=load_analysis(f"{name}-fit.json")).to_dict()
bounds = {"E": (0, 3), "A": (1, 1e5), "B": (1, 1e5), "alpha": (0.01, 2)}
fit_law("E + A/params^alpha + B/tokens^alpha", made_up_runs(), bounds, resamples=40).save("law.json")
law, model = load_law("law.json"), {"params": 1e10, "tokens": 2e11}
answers["law"] = [float(x) for x in (law.predict(model), *law.predict_interval(model))]
Path("answers.json").write_text(json.dumps(answers, indent=1) + "\n")

run_study(Study(data="squares.txt", block_size=16, eval_iters=4, time=30, confirm=False), "timed", workers=1)
