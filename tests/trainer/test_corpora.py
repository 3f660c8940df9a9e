"""Corpora as they are stored: documents, splits, and isoflop's own output beside them."""

import gzip
import hashlib
import json
import lzma
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from isoflop.core import InputError
from isoflop.trainer.data import documents
from isoflop.trainer.data.corpus import cached_copy, load_corpus, text_bytes
from isoflop.trainer.data.sources import roles
from isoflop.trainer.data.split import Split
from isoflop.trainer.data.tokenizer import Tokenizer

TEXTS = [f'Document {i} says "naïve" \\ 日本語 🙂\u2028\n\tand ends.' * (1 + i % 7) for i in range(200)]
TOKENS = np.random.default_rng(0).integers(1000, size=5000).astype("<u2")


def lines(texts=TEXTS, column="text", **options):
    records = ({"id": i, column: text, "meta": [{"a": 1}, "b"][i % 2]} for i, text in enumerate(texts))
    return "".join(json.dumps(record, **options) + "\n" for record in records).encode()


def parquet(texts=TEXTS, column="text", kind=None):
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.table({"id": range(len(texts)), column: pa.array(texts, kind)}), sink, row_group_size=70
    )
    return sink.getvalue().to_pybytes()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def joined(texts=TEXTS):
    return "".join(text + "\0" for text in texts).encode()


def text_of(corpus):
    return corpus.tokens().tobytes()


def name_of(argument):
    return argument if isinstance(argument, str) else ""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """An empty current folder with the cache in it, and blocks so small that every file spans many."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ISOFLOP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(documents, "_BLOCK", 500)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", lines()),
        ("a.NDJSON", b"\xef\xbb\xbf" + lines(ensure_ascii=False).replace(b"\n", b"\r\n\r\n").rstrip()),
        ("a.json", lines(["", *TEXTS])),
        ("misnamed.txt", lines()),
        ("c4.json.gz", gzip.compress(lines(TEXTS[:9])) + gzip.compress(lines(TEXTS[9:]))),
        ("a.jsonl.zst", zstd(lines(TEXTS[:9])) + zstd(lines(TEXTS[9:]))),
        ("shard-0.zst", zstd(lines())),
        ("unpacked.jsonl.gz", lines()),
        ("nan.jsonl", lines().replace(b'"b"', b"NaN")),
        ("a.parquet", parquet()),
        ("large.pq", parquet(kind=pa.large_string())),
        ("category.parquet", parquet(kind=pa.dictionary(pa.int32(), pa.string()))),
    ],
    ids=name_of,
)
def test_documents_give_their_text_however_they_are_stored(name, content):
    write({name: content})
    for data in (name, "."):
        corpus = load_corpus(data)
        assert text_of(corpus) == joined()
        assert corpus.fingerprint == hashlib.sha256(joined()).hexdigest()[:16]
    assert text_bytes(name) == (len(joined()), 0)


@pytest.mark.parametrize("seed", range(8))
def test_any_sharding_of_any_text_is_the_same_corpus(seed):
    rng = np.random.default_rng(seed)
    texts = ["".join(rng.choice([*'ab {}[]":,\\\n\r\x1cé🙂'], rng.integers(1, 900))) for _ in range(30)]
    stores = {"jsonl": lines, "parquet": parquet, "json.gz": lambda *a: gzip.compress(lines(*a))}
    edges = [0, *sorted(rng.choice(range(1, 30), 3, replace=False)), 30]
    for i, suffix in enumerate(rng.choice(list(stores), 4)):
        write({f"{i}.{suffix}": stores[suffix](texts[edges[i] : edges[i + 1]], "content")})
    assert text_of(load_corpus(".", text_column="content")) == joined(texts)


def test_a_lone_surrogate_and_an_invalid_byte_are_replaced():
    write({"a.jsonl": b'{"text": "a\\ud83d"}\n{"text": "b\xff"}\n'})
    assert text_of(load_corpus("a.jsonl")).decode() == "a\ufffd\0b\ufffd\0"


def test_the_cache_follows_the_content_and_the_column(monkeypatch):
    for text in "ab":
        write({"a.jsonl": json.dumps({"text": text, "title": "t"}).encode()})
        assert text_of(load_corpus("a.jsonl")) == joined([text])
    assert text_of(load_corpus("a.jsonl", text_column="title")) == b"t\0"
    monkeypatch.setattr(documents, "joined", lambda *_: pytest.fail("read twice"))
    assert load_corpus("a.jsonl").length == 2


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", lines(column="body"), "no column 'text', only 'id', 'body', 'meta'.*text_column"),
        ("a.parquet", parquet(column="body"), "no column 'text', only 'id', 'body'"),
        ("a.jsonl", lines() + b'{"id": 1}\n', "Line 201 of a.jsonl has no column"),
        ("a.jsonl", lines() + b'\n{"text": "cut sho', "Line 202 of a.jsonl is not a whole JSON object"),
        ("a.txt", b"oops\n" + lines(), "Line 1 of a.txt is not a whole JSON object"),
        ("a.jsonl", lines([*TEXTS, None]), "Line 201 of a.jsonl has null"),
        ("a.jsonl", lines([["a"]]), r'has \["a"\] in .text., not text'),
        ("a.parquet", parquet([*TEXTS, None]), "Row 201 of a.parquet has null"),
        ("a.parquet", parquet([[1, 2]]), "has list<.*not text"),
        ("a.jsonl", lines(["", ""]), "Every 'text' of a.jsonl is empty"),
        ("a.json", json.dumps([{"text": "a"}], indent=1).encode(), "one JSON array"),
        ("a.txt", json.dumps({"pages": TEXTS}, indent=1).encode(), "JSON"),
        ("a.jsonl.gz", gzip.compress(lines())[:-99], "cannot be read"),
        ("a.parquet", parquet()[:-99], "cannot be read"),
        ("pointer.parquet", b"version 1\noid sha256:00\nsize 9\n", "cannot be read"),
        ("a.jsonl.xz", lzma.compress(lines()), "xz file"),
        ("a.jsonl", lines().decode().encode("utf-16"), "UTF-8"),
    ],
    ids=name_of,
)
def test_bad_documents_are_named_and_a_readme_never_stands_in(name, content, cause):
    write({name: content, "README.md": b"About this data. " * 9999})
    for data in (name, "."):
        with pytest.raises(InputError, match=cause):
            load_corpus(data)
    assert all(path.suffix == ".lock" for path in Path().glob("cache/corpora/*"))


def test_an_endless_line_is_refused(monkeypatch):
    monkeypatch.setattr(documents, "_LONGEST_LINE", 9000)
    write({"a.jsonl": lines(["a", "b" * 20_000])})
    with pytest.raises(InputError, match=r"Line 2 of a\.jsonl is over"):
        load_corpus("a.jsonl")


def test_a_dataset_is_read_without_what_describes_it():
    write(
        {"data/0.jsonl": lines(), "README.md": b"About", "get.py": b"pass", "info.json": b'{\n "rows": 2\n}'}
    )
    assert text_of(load_corpus(".")) == joined()
    write({"data/1.jsonl": lines(["a"], "body")})
    with pytest.raises(InputError, match=r"1\.jsonl has no column"):
        load_corpus(".")


def test_json_beside_text_is_never_raw_text(caplog):
    book = b"A long book. " * 99
    write(
        {"a.md": book, "tokenizer.json": json.dumps({"vocab": TEXTS}).encode(), "log.jsonl": b'{"step": 1}\n'}
    )
    assert text_of(load_corpus(".")) == book and "Left out 2 files" in caplog.text
    write({"more.ndjson": lines(["More."])})
    assert text_of(load_corpus(".")) == b"More.\0" + book


@pytest.mark.parametrize("start", [b'{"title": "Front matter"}\n', b"[1] ", b"{\\rtf1 ", b'["Quoted"] '])
def test_text_that_merely_starts_like_json_is_text(start):
    write({"a.txt": start + b"Then prose.\n" * 9})
    assert load_corpus("a.txt").path.name == "a.txt"


def test_none_reads_every_file_as_it_is_stored():
    files = {"a.jsonl": lines(), "test/b.txt": b"b", "train/c.txt": b"c", "val/d.txt": b"d"}
    write(files)
    corpus = load_corpus(".", text_column="none", validation="none")
    assert corpus.fingerprint == hashlib.sha256(b"".join(files.values())).hexdigest()[:16]


def test_plain_text_does_not_load_arrow():
    write({"a.txt": b"words"})
    code = (
        "import sys, isoflop.trainer.data.corpus as f; f.load_corpus('.'); sys.exit('pyarrow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_each_document_is_tokenised_alone_and_then_ended(monkeypatch):
    pytest.importorskip("tokenizers")
    try:
        gpt2 = Tokenizer("gpt2")._compiled
    except InputError as error:
        pytest.skip(str(error))
    monkeypatch.setattr("isoflop.trainer.data.tokenizer._PIECE", 97)
    write({"a.parquet": parquet(), "same-bytes.txt": joined(TEXTS[1:3]), "b.jsonl": lines(TEXTS[1:3])})
    expected = [token for text in TEXTS for token in (*gpt2.encode(text).ids, 50256)]
    assert load_corpus("a.parquet", "gpt2").tokens().tolist() == expected
    assert load_corpus("b.jsonl", "gpt2").fingerprint != load_corpus("same-bytes.txt", "gpt2").fingerprint


@pytest.mark.parametrize(
    ("training", "validation", "test"),
    [
        ("train.bin", "val.bin", "test.bin"),
        ("fineweb_train_000001.bin", "fineweb_val_000000.bin", ""),
        ("a.bin", "edu_val_10B.bin web_val.npy", ""),
        ("a.txt en/a.txt", "val/a.md Validation/b/c.txt en/val/a.txt held-out/a.txt valid.txt", "test/a.txt"),
        (
            "d/train-00000-of-00002.parquet",
            "d/validation-00000-of-00001-3fa9c0de.parquet",
            "d/test-0.parquet",
        ),
        ("c4-train.00000-of-01024.json.gz", "c4-validation.00000-of-00008.json.gz", ""),
        ("train/00.jsonl.zst", "val.jsonl.zst", "test.jsonl.zst"),
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"),
        ("TinyStoriesTrain.txt train.en", "TinyStoriesValid.txt dev.en", ""),
        ("training_data/train.txt", "training_data/val.txt", ""),
        ("0.parquet", "eval/0.parquet", "test/0.parquet"),
        ("medieval.txt interval/a.txt val_kilmer.txt cross_validation.txt valley.bin", "", ""),
        ("the_turing_test.txt test.txt contest.jsonl web_dev.jsonl validation_of_models.jsonl", "", ""),
        (
            "train.py val.py test.py tests/a.py test/b.py src/validation/c.py docs/validation.md dev/a.md",
            "",
            "",
        ),
        ("src/train/a.py src/eval/a.py", "", ""),
    ],
)
def test_splits_are_known_by_their_names(training, validation, test):
    names = {"training": training, "validation": validation, "test": test}
    expected = {Path(name): role for role in names for name in names[role].split()}
    shards = [
        path for path in expected if path.suffix in (".bin", ".npy", ".parquet", ".jsonl", ".gz", ".zst")
    ]
    assert roles(expected, shards) == expected


def test_val_bin_is_held_out_and_both_are_mapped_where_they_lie():
    write({"train.bin": TOKENS.tobytes(), "val.bin": (TOKENS[:900] + 1000).tobytes(), "input.txt": b"text"})
    write({"test.bin": TOKENS[:50].tobytes()})
    corpus = load_corpus(".")
    assert np.array_equal(corpus.tokens(), TOKENS) and corpus.validation.tokens().min() >= 1000
    assert (corpus.path.name, corpus.validation.path.name, corpus.vocab_size) == (
        "train.bin",
        "val.bin",
        2048,
    )
    assert corpus == load_corpus("train.bin", validation="val.bin") == load_corpus("train.bin")
    alone = load_corpus("train.bin", validation="none")
    assert alone.fingerprint == hashlib.sha256(TOKENS.astype("<u4")).hexdigest()[:16]
    write({"val.bin": TOKENS[:900].tobytes()})
    assert len({data.fingerprint for data in (corpus, load_corpus("."), alone)}) == 3


def test_a_named_validation_set_is_not_trained_on_and_nor_are_the_others():
    write({"d/a.txt": b"a" * 9, "d/b/b.jsonl": lines(["b"]), "d/val/c.txt": b"c"})
    corpus = load_corpus("d", validation=str(Path("d/b").resolve()))
    assert (text_of(corpus), text_of(corpus.validation)) == (b"a" * 9, b"b\0")
    assert text_bytes("d", validation="d/b") == (9, 2)


@pytest.mark.parametrize(
    ("data", "validation", "cause"),
    [
        ("a.txt", "./a.txt", "All of a.txt is validation"),
        ("only", None, "All of only is validation"),
        ("a.txt", "copy.txt", "a copy of the training data"),
        ("a.txt", "only/val.bin", "text for both"),
        ("a.txt", "missing", "no file or folder missing"),
    ],
)
def test_a_validation_set_that_cannot_serve_is_refused(data, validation, cause):
    write({"a.txt": b"words", "copy.txt": b"words", "only/val.bin": TOKENS.tobytes()})
    with pytest.raises(InputError, match=cause):
        load_corpus(data, validation=validation)


def test_with_a_validation_set_an_epoch_reads_every_window():
    split = Split(1000, 9, 4, validation_length=85)
    assert sorted(split.training(0, 100, 0)) == list(range(100)) and split.epochs(900) == 1
    assert split.held_out().tolist() == [1, 3, 5, 7]
    assert replace(split, eval_windows=99).held_out().tolist() == list(range(8))
    with pytest.raises(InputError, match="validation set has 9 tokens"):
        replace(split, validation_length=9)


def test_another_machine_gets_the_validation_set_too():
    np.save("train.npy", TOKENS % 200)
    np.save("val.npy", TOKENS[:99].astype(np.int64) + 70_000)
    corpus = load_corpus(".")
    assert cached_copy(corpus, None) is None
    copy = cached_copy(corpus, corpus.pieces(77))
    assert np.array_equal(copy.tokens(), corpus.tokens()) and cached_copy(corpus, None) == copy
    assert np.array_equal(copy.validation.tokens(), corpus.validation.tokens())


@pytest.mark.parametrize("out", ["studies/model", "."])
def test_training_on_the_current_folder_resumes_and_is_scored_on_its_validation_set(isoflop, out):
    write({"a.txt": b"ab" * 2000, "b.txt": b"ab" * 2000, "val/a.txt": b"xyz" * 200})
    size = "--d-model", 16, "--n-layer", 1, "--block-size", 8, "--batch-size", 4, "--max-steps", 60
    first, again = (isoflop("train", "--data", ".", *size, "--out", out, "--json") for _ in range(2))
    assert "already finished" in again.err and again.json()["loss"] == first.json()["loss"]
    assert first.json()["curve"][-1][1] < 3 < 5 < first.json()["loss"]


def test_reports_fits_and_tables_of_sizes_are_not_data(isoflop, caplog):
    write({"page.html": b"<!doctype html><title>Mine</title>", "runs.csv": b"a,b\n1,2\n"})
    before = load_corpus(".").fingerprint
    quick = Path(__file__).parents[2] / "examples/quick/runs.csv"
    assert isoflop("fit", quick, "--out", "fitted").code == 0
    for name in ("sizes.csv", "explorer.html"):
        assert isoflop("size", "--compute", "1e20", "--out", name).code == 0
    caplog.clear()
    assert load_corpus(".").fingerprint == before and "Left out" not in caplog.text


def test_a_plan_counts_the_epochs_of_the_training_text_alone(isoflop):
    write({"d/train.jsonl": lines(), "d/val.jsonl": lines(TEXTS[:50])})
    plan = isoflop(
        "plan", "--data", "d", "--budgets", "1e10,2e10,4e10", "--block-size", 9, "--max-epochs", 999, "--json"
    )
    cell = plan.json()["cells"][0]
    assert cell["epochs"] == pytest.approx(cell["tokens"] / (len(joined()) // 10 * 9))
