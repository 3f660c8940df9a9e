"""The training step beside stock PyTorch: the same steps of the same runs, on all cores.

Ours is one run spread over the cores, as `isoflop train` does it. `isoflop bench --baseline` times
the faster way that a study uses, one run on each core.
"""

import io
from dataclasses import replace

import pytest
import torch
from loky import cpu_count

from bench.cases import baseline, ours
from isoflop.core import Size
from isoflop.trainer.data.corpus import noise_corpus
from isoflop.trainer.engine.device import choose_backend, describe, devices
from isoflop.trainer.engine.loop import Run
from isoflop.trainer.speed import StockRun, timing_cell

# Size, context, batch and steps in a round; and what else there is to say of the model.
# The first five have the batches that studies give them.
WORK = {
    "8/2/1": ("8/2/1", 64, 8, 100, {}),
    "16/2/2": ("16/2/2", 64, 16, 50, {}),
    "32/2/2": ("32/2/2", 64, 16, 20, {}),
    "64/3/4": ("64/3/4", 64, 32, 4, {}),
    "128/4/4": ("128/4/4", 64, 32, 1, {}),
    "128/4/2 under the classic recipe": ("128/4/2", 128, 32, 1, {"recipe": "classic"}),
    "32/2/1 on addition at batch 512": ("32/2/1", 0, 512, 5, {"digits": 6}),
    "32/2/1 with GPT-2's vocabulary": ("32/2/1", 64, 16, 1, {"vocab_size": 50257}),
}


@pytest.fixture
def hardware():
    torch.set_num_threads(cpu_count())
    return describe(devices()[0])


def start(cell, hardware, steps, threads=None):
    """A run, and a function that trains it for some steps and gives the last loss."""
    run = Run(
        cell,
        noise_corpus(cell.vocab_size),
        hardware,
        choose_backend(cell, hardware, threads or cpu_count()),
        shape_steps=1,
    )
    run.chunk = min(run.chunk, steps)

    def advance():
        stop = run.done + steps
        while run.done < stop:
            run.advance()
        return run.losses[stop - 1]

    return run, advance


@pytest.mark.parametrize(
    "stock", [baseline("stock eager", "eager"), baseline("stock compiled", "compiled"), ours(None)]
)
@pytest.mark.parametrize("work", WORK)
def test_step(benchmark, timed, hardware, work, stock):
    size, block_size, batch_size, steps, variant = WORK[work]
    cell = timing_cell(
        Size.parse(size), block_size, batch_size if timed else 2, **{"recipe": "scaled"} | variant
    )
    benchmark.group = f"{steps} training step{'s' * (steps > 1)} of {work}"
    advance = start(cell, hardware, steps)[1]
    if stock:
        expected = advance()
        torch.set_num_threads(cpu_count())
        run = StockRun(cell, noise_corpus(cell.vocab_size), hardware, compiled=timed and stock == "compiled")
        assert run.advance(steps) == pytest.approx(
            expected, rel=1e-4 if hardware.precision == "fp32" else 1e-2
        )
        benchmark.pedantic(run.advance, (steps,), rounds=5)
    else:
        assert benchmark.pedantic(advance, rounds=5, warmup_rounds=1) > 0


@pytest.mark.parametrize("experts", [baseline("our dense model", 1), ours(8)])
def test_experts(benchmark, hardware, experts):
    benchmark.group = "5 training steps of 64/3/2 with 2 of 8 experts, on one core"
    advance = start(
        timing_cell(Size(64, 3, 2), 64, 16, experts=experts, recipe="scaled"), hardware, 5, threads=1
    )[1]
    assert benchmark.pedantic(advance, rounds=25, warmup_rounds=5) > 0


@pytest.mark.parametrize("trains", [baseline("making them and training 16/1/1", True), ours(False)])
def test_making_sums(benchmark, hardware, trains):
    benchmark.group = "20 batches of 512 sums, on one core"
    run, advance = start(timing_cell(Size(16, 1, 1), 0, 512, digits=6), hardware, 20, threads=1)
    assert benchmark.pedantic(
        advance if trains else lambda: run.examples.training(0, 20 * 512), rounds=9
    ).any()


@pytest.mark.parametrize("stock", [baseline("stock eager", True), ours(False)])
def test_evaluation(benchmark, timed, hardware, stock):
    benchmark.group = "The held-out loss of 64/3/2"
    cell = replace(timing_cell(Size(64, 3, 2), 64, 16), eval_windows=800 if timed else 16)
    run = start(cell, hardware, 1)[0]

    def evaluate():
        return run.step.evaluate(run.examples.held_out())["loss"]

    if stock:
        expected = evaluate()
        torch.set_num_threads(cpu_count())
        evaluate = StockRun(cell, noise_corpus(256), hardware).evaluate
        assert evaluate() == pytest.approx(expected, rel=1e-3)
    assert benchmark.pedantic(evaluate, rounds=5) > 0


@pytest.mark.parametrize("plain", [baseline("torch.save, unchecked", True), ours(False)])
def test_checkpoint(benchmark, timed, hardware, plain):
    benchmark.group = "Making a checkpoint of 256/8/4 and resuming from it"
    run, advance = start(timing_cell(Size(256, 8 if timed else 1, 4), 16, 2), hardware, 1)
    advance()
    before = run.step.state.weights.clone()

    def through_torch():
        torch.save(run.step.saved(), buffer := io.BytesIO())
        buffer.seek(0)
        run.step.restore(torch.load(buffer))

    benchmark.pedantic(through_torch if plain else lambda: run.resume(run.checkpoint()), rounds=5)
    assert torch.equal(run.step.state.weights, before) and run.done == 1
