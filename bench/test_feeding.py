"""What training waits for besides its steps: its windows, and its checkpoints."""

import os
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch

from bench.cases import baseline, ours
from isoflop.core import Size
from isoflop.trainer.data.corpus import load_corpus, noise_corpus
from isoflop.trainer.engine.device import choose_backend, describe
from isoflop.trainer.engine.loop import Run, open_examples
from isoflop.trainer.speed import timing_cell


@pytest.fixture(scope="module")
def token_file(tmp_path_factory, timed):
    """1 GB of 16-bit tokens, on the disk."""
    path, rng = tmp_path_factory.mktemp("tokens") / "tokens.bin", np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(32 if timed else 1):
            file.write(rng.integers(50257, size=2**24 if timed else 2**21, dtype="<u2").data)
        os.fsync(file.fileno())
    yield load_corpus(str(path))
    path.unlink()


def chunk_reader(corpus, block_size, batch_size, plain):
    """A function that gives the windows of a run's first 100 steps."""
    cell = replace(timing_cell(Size(16, 1, 1), block_size, batch_size, corpus.vocab_size), eval_windows=800)
    examples, count = open_examples(cell, corpus, "cpu"), 100 * batch_size
    if not plain:
        return lambda: examples.training(0, count).numpy()
    rows = np.memmap(corpus.path, corpus.dtype, "r", shape=(examples.split.windows, block_size + 1))
    return lambda: np.asarray(rows)[examples.split.training(0, count, cell.seed)].astype(np.int64)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="cannot empty the system's cache of a file")
@pytest.mark.parametrize("plain", [baseline("a memory map", True), ours(False)])
def test_windows_from_a_cold_disk(benchmark, token_file, plain):
    benchmark.group = "Reading 1.6M tokens in random windows from a cold disk"

    def evict():
        with token_file.path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    # Each call has a mapping of its own, since pages that are still mapped are not evicted.
    found = benchmark.pedantic(lambda: chunk_reader(token_file, 256, 64, plain)(), setup=evict, rounds=5)
    assert np.array_equal(found, chunk_reader(token_file, 256, 64, not plain)())


@pytest.mark.parametrize("plain", [baseline("a memory map", True), ours(False)])
def test_windows_from_memory(benchmark, plain):
    benchmark.group = "Reading 100 batches of 4 windows from memory"
    found = benchmark(chunk_reader(noise_corpus(256), 64, 4, plain))
    assert np.array_equal(found, chunk_reader(noise_corpus(256), 64, 4, not plain)())


@pytest.mark.parametrize("plain", [baseline("safetensors, unchecked", True), ours(False)])
def test_pause_for_a_checkpoint(benchmark, timed, plain):
    benchmark.group = "Stopping training for a checkpoint of 512/10/8"
    cell, cpu = timing_cell(Size(512, 10, 8) if timed else Size(16, 1, 1), 16, 1), describe("cpu")
    run = Run(cell, noise_corpus(256), cpu, choose_backend(cell, cpu))
    run.advance()
    pause = (lambda: safetensors.torch.save(run.step.saved())) if plain else run.snapshot
    taken = benchmark.pedantic(pause, rounds=5)
    saved = safetensors.torch.load(taken if plain else taken.finish())
    assert saved["weights"].equal(run.step.state.weights)
