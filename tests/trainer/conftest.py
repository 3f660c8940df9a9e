import numpy as np
import pytest

from isoflop.core import Size
from isoflop.trainer import Single
from isoflop.trainer.data.corpus import load_corpus
from isoflop.trainer.engine.transformer import inspect_model
from isoflop.trainer.study.grid import DataSummary, Grid


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    """600 kB of made-up words, with enough pattern to learn from."""
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("etaoinshrdlu"), rng.integers(2, 8))) for _ in range(300)]
    path = tmp_path_factory.mktemp("text") / "words.txt"
    path.write_text(" ".join(words[rank % 300] for rank in rng.zipf(1.2, 130_000))[:600_000])
    return path


@pytest.fixture(scope="session")
def corpus(text_file):
    return load_corpus(str(text_file))


@pytest.fixture
def make_cell(corpus):
    def make(size="16/1/1", steps=40, block_size=16, batch_size=6, seed=0, **settings):
        data = DataSummary(corpus.vocab_size, corpus.length, corpus.fingerprint)
        single = Single(eval_iters=4, block_size=block_size, batch_size=batch_size, **settings)
        grid = Grid(single, data, count=lambda architecture: inspect_model(architecture, single.model))
        return grid.cell(Size.parse(size), steps, seed=seed)

    return make
