"""Final losses of our step and of stock PyTorch, over three seeds: `python -m bench.parity [SIZE STEPS]`."""

import json
import sys

from isoflop.core import Size
from isoflop.trainer import Single
from isoflop.trainer.data.corpus import load_corpus
from isoflop.trainer.engine.device import choose_backend, describe, devices
from isoflop.trainer.engine.loop import Run
from isoflop.trainer.speed import StockRun
from isoflop.trainer.study.grid import DataSummary, Grid


def parity(size, steps, block_size=64, batch_size=16, lr=None, data="stdlib", recipe="classic"):
    corpus, hardware = load_corpus(data), describe(devices()[0])
    grid = Grid(
        Single(recipe=recipe, block_size=block_size, batch_size=batch_size),
        DataSummary(256, corpus.length, corpus.fingerprint),
    )
    for seed in range(3):
        cell = grid.cell(Size.parse(size), steps, lr, seed)
        stock = StockRun(cell, corpus, hardware)
        stock.advance(steps)
        run = Run(cell, corpus, hardware, choose_backend(cell, hardware))
        losses = {"ours": run.train(lambda _: None).loss, "stock": stock.evaluate()}
        yield {"size": size, "steps": steps, "seed": seed, "backend": str(run.backend)} | losses


if __name__ == "__main__":
    size, steps = sys.argv[1:] or ("32/2/1", 500)
    for row in parity(size, int(steps)):
        print(json.dumps(row), flush=True)
