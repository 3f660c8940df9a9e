import gzip
import sys
from dataclasses import replace
from itertools import chain, repeat
from types import SimpleNamespace

import numpy as np
import pytest

from isoflop.core import InputError
from isoflop.trainer.data import windows
from isoflop.trainer.data.corpus import load_corpus
from isoflop.trainer.data.split import Split
from isoflop.trainer.data.tokenizer import Tokenizer
from isoflop.trainer.data.windows import WindowReader

TOKENS = np.random.default_rng(0).integers(50257, size=5000)


def llmc(tokens, magic, dtype):
    header = np.zeros(256, "<i4")
    header[:3] = magic, 1, len(tokens)
    return header.tobytes() + tokens.astype(dtype).tobytes()


@pytest.mark.parametrize("seed", range(30))
def test_an_epoch_reads_every_window_once_but_the_held_out(seed):
    rng = np.random.default_rng(seed)
    split = Split(int(rng.integers(400, 50_000)), int(rng.integers(1, 39)), int(rng.integers(1, 300)))
    n, held_out = split.n_train, split.held_out()
    first, second = split.training(0, 2 * n, seed).reshape(2, n)
    for epoch in (first, second):
        assert sorted([*epoch, *held_out]) == list(range(split.windows))
    assert list(first) != list(second) and list(first) != list(split.training(0, n, seed + 1))
    assert list(split.training(5, 9, seed)) == list(first[5:9])
    assert np.diff([0, *held_out, split.windows]).max() <= split.windows / len(held_out) + 1


def test_the_order_is_well_mixed_and_needs_no_memory():
    split = Split(10**13, 255, 3200)
    order = split.training(0, 4000, 0) / split.windows
    assert (
        np.histogram(order, 10, (0, 1))[0].min() > 330
        and abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05
    )


def test_windows_share_no_token(tmp_path):
    np.arange(103, dtype="<u2").tofile(tmp_path / "a.bin")
    assert WindowReader(load_corpus(str(tmp_path / "a.bin")), 4).read(np.array([0, 1, 19])).tolist() == [
        [0, 1, 2, 3, 4],
        [5, 6, 7, 8, 9],
        [95, 96, 97, 98, 99],
    ]


@pytest.mark.parametrize("platform", [sys.platform, "win32"])
@pytest.mark.parametrize("in_memory", [0, 1, 2, 99], ids="{} parts in memory".format)
def test_windows_are_the_same_from_the_disk(tmp_path, monkeypatch, in_memory, platform):
    np.save(tmp_path / "a.npy", TOKENS)  # after a header, and across pages
    corpus, order = load_corpus(str(tmp_path / "a.npy")), np.random.default_rng(0).permutation(1000)
    monkeypatch.setattr(windows, "sys", SimpleNamespace(platform=platform))
    if platform != "win32":
        faults = chain([0] * (1 + in_memory), repeat(1))
        monkeypatch.setattr(windows, "_disk_faults", lambda: next(faults))
    assert np.array_equal(WindowReader(corpus, 4).read(order), TOKENS.reshape(1000, 5)[order])


@pytest.mark.skipif(sys.platform == "win32", reason="it takes no advice")
def test_only_windows_after_a_read_from_the_disk_are_requested(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", TOKENS)
    reader, order, advised = WindowReader(load_corpus(str(tmp_path / "a.npy")), 4), np.arange(1000)[::-1], []
    reader.mapping = SimpleNamespace(madvise=lambda _, start, length: advised.append(start + length))
    monkeypatch.setattr(windows, "_disk_faults", lambda: 0)
    reader.read(order)
    assert not advised
    monkeypatch.setattr(windows, "_disk_faults", iter([0, 0, 1]).__next__)
    reader.read(order)
    assert advised == (reader.offset + (order[8:] + 1) * 5 * TOKENS.itemsize).tolist()


def test_a_folder_is_its_text_files_joined(text_file, corpus, tmp_path, caplog):
    text = text_file.read_bytes()
    (tmp_path / "b").mkdir(), (tmp_path / ".git").mkdir()
    for name, content in {
        "a.txt": text[:999],
        "b/c.md": text[999:],
        ".git/x": b"no",
        "d.png": bytes(99),
    }.items():
        (tmp_path / name).write_bytes(content)
    joined = load_corpus(str(tmp_path))
    assert joined.tokens().tobytes() == text and joined.fingerprint == corpus.fingerprint
    assert corpus.path == text_file and "d.png" in caplog.text


def test_token_files_of_every_kind_give_the_same_corpus(tmp_path):
    (tmp_path / "shards").mkdir()
    files = {
        "train.bin": TOKENS.astype("<u2").tobytes(),
        "short.bin": llmc(TOKENS, 20240520, "<u2"),
        "wide.dat": llmc(TOKENS, 20240801, "<u4"),
        "shards/0.bin": llmc(TOKENS[:77], 20240520, "<u2"),
        "shards/1.bin": llmc(TOKENS[77:], 20240520, "<u2"),
        "shards/prepare.py": b"print('not data')",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    np.save(tmp_path / "array.npy", TOKENS)
    found = [
        load_corpus(str(tmp_path / name))
        for name in ("train.bin", "short.bin", "wide.dat", "shards", "array.npy")
    ]
    assert {(c.fingerprint, c.vocab_size, c.bytes_per_token) for c in found} == {
        (found[0].fingerprint, 50304, None)
    }
    assert all(np.array_equal(c.tokens(), TOKENS) for c in found)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("missing.txt", None, "no file"),
        ("empty.txt", b"", "is empty"),
        ("text.gz", gzip.compress(b"words"), "gzip"),
        ("wide.txt", "some words".encode("utf-16"), "UTF-8"),
        ("tokens.txt", TOKENS.astype("<u2").tobytes(), "not plain text"),
        ("text.bin", b"plain words here", "holds text"),
        ("cut.bin", llmc(TOKENS, 20240520, "<u2")[:-10], "header promises"),
        ("wide.bin", TOKENS.astype("<u4").tobytes(), "not raw 16-bit"),
        ("large.bin", TOKENS.astype("<u2").tobytes(), "beyond the vocabulary of 1,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_named_and_leaves_no_cache(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setenv("ISOFLOP_CACHE", str(tmp_path / "cache"))
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        load_corpus(str(tmp_path / name), vocab_size=1000)
    assert not (tmp_path / "cache").exists()


def test_an_array_of_objects_is_never_unpickled(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}, 1], object))
    with pytest.raises(InputError, match="not a whole array"):
        load_corpus(str(tmp_path / "x.npy"))


def test_too_little_data_and_data_that_changes(corpus):
    with pytest.raises(InputError, match="needs at least 650"):
        Split(500, 64, 10)
    with pytest.raises(InputError, match="changed during training"):
        replace(corpus, modified=0).tokens()


@pytest.fixture(scope="module")
def gpt2():
    pytest.importorskip("tokenizers")
    try:
        return Tokenizer("gpt2")
    except InputError as error:
        pytest.skip(str(error))


def test_streaming_gives_the_tokens_of_the_whole_text(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr("isoflop.trainer.data.tokenizer._PIECE", 97)
    text = "It's naïve  to split\r\n\n  日本語 or 12 345 mid-word, isn't it? " * 200
    (tmp_path / "a.txt").write_bytes(text.encode())
    corpus = load_corpus(str(tmp_path / "a.txt"), "gpt2")
    assert corpus.tokens().tolist() == gpt2._compiled.encode(text).ids
    assert (corpus.vocab_size, corpus.bytes_per_token) == (50257, len(text.encode()) / corpus.length)
    monkeypatch.setattr(Tokenizer, "encode", lambda *_: pytest.fail("tokenised twice"))
    assert load_corpus(str(tmp_path / "a.txt"), "gpt2") == corpus


def test_interrupted_tokenising_leaves_no_cache(gpt2, text_file, tmp_path, monkeypatch):
    def interrupted(*_):
        yield np.arange(10)
        raise KeyboardInterrupt

    monkeypatch.setenv("ISOFLOP_CACHE", str(tmp_path))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Tokenizer, "encode", interrupted)
        load_corpus(str(text_file), "gpt2")
    assert all(path.suffix == ".lock" for path in (tmp_path / "corpora").iterdir())
    assert load_corpus(str(text_file), "gpt2").length > 100_000


def test_a_study_keeps_its_cells_under_another_version_of_tokenizers(
    gpt2, text_file, tmp_path, monkeypatch, made_up_runner
):
    from isoflop.trainer import Study, run_study
    from isoflop.trainer.study import grid

    monkeypatch.chdir(tmp_path)
    study = Study(data=text_file, tokenizer="gpt2", budgets=1e10, sizes="4/1/1", lr=0.01, eval_iters=2)
    first = run_study(study).frame
    monkeypatch.setattr(grid, "major_version", lambda: "another")

    def load_otherwise(self, name, load=Tokenizer.__init__):
        load(self, name)
        self.fingerprint = "as that version writes it"

    monkeypatch.setattr(Tokenizer, "__init__", load_otherwise)
    for _ in range(2):
        assert run_study(study).frame.run.equals(first.run) and len(made_up_runner) == 1


def test_a_missing_extra_is_named(text_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InputError, match="pip install"):
        load_corpus(str(text_file), "gpt2")
