"""The training step beside stock PyTorch: the same steps of the same runs, on all cores.

Ours is one run spread over the cores, as `isoflop train` does it. `isoflop bench --baseline` times
the faster way that a study uses, one run on each core.
"""

import pytest
import torch

from isoflop.core import Size
from isoflop.trainer.backend import choose_backend
from isoflop.trainer.benchmark import timing_cell
from isoflop.trainer.hardware import cores, describe, devices
from isoflop.trainer.run import Run
from isoflop.trainer.sources import load_corpus
from isoflop.trainer.stock import StockRun

SHAPES = {"32/2/1": (64, 16, 50), "128/4/2": (128, 32, 2)}  # context, batch, steps in a round


@pytest.mark.parametrize("trainer", ["stock eager", "stock compiled", "isoflop"])
@pytest.mark.parametrize("size", SHAPES)
def test_step(benchmark, size, trainer):
    block_size, batch_size, steps = SHAPES[size]
    cell, corpus, hardware = (
        timing_cell(Size.parse(size), block_size, batch_size),
        load_corpus(),
        describe(devices()[0]),
    )
    torch.set_num_threads(cores())
    expected = StockRun(cell, corpus, hardware).advance(steps)
    if trainer == "isoflop":
        run = Run(cell, corpus, hardware, choose_backend(cell, hardware, cores()))
        run.chunk = min(run.chunk, steps)

        def advance():
            stop = run.done + steps
            while run.done < stop:
                run.advance()
            return run.losses[stop - 1]
    else:
        stock = StockRun(cell, corpus, hardware, compiled=trainer == "stock compiled")

        def advance():
            return stock.advance(steps)

    assert advance() == pytest.approx(expected, rel=1e-2 if hardware.precision != "fp32" else 1e-4)
    benchmark.group = f"{steps} training steps of {size}"
    benchmark.pedantic(advance, rounds=5)
