"""Run tables drawn from known laws, and their analyses, made once."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

from isoflop.core import PRESETS, Law, Size, analyze
from isoflop.core.models.recipe import recipe_of_row

SMALL = Law(0.9, 25.0, 60.0, 0.42, 0.33)
SIZES = [Size.parse(size) for size in ("16/1/1", "24/1/1", "32/2/1", "48/2/1", "64/3/2", "96/4/3")]
CORPUS = 40e6


def study_rows(noise=0.002, budgets=(1e11, 3e11, 1e12, 3e12), data="stdlib", seed=0, **variant):
    """A study's runs.csv; `variant` is addition's digits, and the experts' routing."""
    rng, rows = np.random.default_rng(seed), []
    for budget in budgets:
        for size in SIZES:
            model = recipe_of_row(variant).architecture(size, 256, 64)
            tokens = 1024 * round(budget / model.flops_per_token / 1024)
            rows.append(
                {
                    "run": f"{size}@{budget:g}",
                    "params": model.params,
                    "tokens": tokens,
                    "flops": float(tokens * model.flops_per_token),
                    "budget": budget,
                    "seed": 0,
                    "loss": float(SMALL.loss(model.params, tokens)) * np.exp(noise * rng.standard_normal()),
                    "status": "done",
                    **vars(size),
                    **variant,
                    "block_size": 64,
                    "vocab_size": 256,
                    "batch_size": 16,
                    "lr": 0.32 / size.d_model,
                    "data": data,
                    "tokenizer": "bytes",
                    "epochs": tokens / CORPUS,
                }
            )
    return pd.DataFrame(rows)


def table_rows(noise=0.003, seed=0):
    """Someone's own sweep, under the epoch law and C = 6ND."""
    C = np.repeat([1e18, 1e19, 1e20, 1e21], 7)
    N = (C / 120) ** 0.5 * np.tile(np.geomspace(1 / 5, 5, 7), 4)
    loss = PRESETS["epoch"].loss(N, C / (6 * N)) * np.exp(noise * np.random.default_rng(seed).normal(size=28))
    return pd.DataFrame({"params": N, "tokens": C / (6 * N), "loss": loss})


@cache
def study():
    return analyze(study_rows(), resamples=200, predicted_a=0.5)


@cache
def table():
    return analyze(table_rows(), resamples=400)


def with_table(analysis, **changes):
    """The same fits, of a table that says something else of itself."""
    return replace(analysis, runs=replace(analysis.runs, table=replace(analysis.table, **changes)))
