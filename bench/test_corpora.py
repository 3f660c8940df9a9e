"""Reading documents for the first time, beside only decompressing them."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from isoflop.trainer.data.corpus import load_corpus


@pytest.fixture(scope="module")
def texts(timed):
    """100 MB of the standard library, in documents of a web page's length."""
    source = load_corpus().tokens().tobytes().decode(errors="replace").replace("\0", "")
    starts = range(0, 10**8 if timed else 10**5, 3000)
    return [source[(at := start % (len(source) - 3000)) : at + 3000] for start in starts]


def store(path, texts):
    if path.suffix == ".parquet":
        return pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), path)
    with pa.output_stream(path) as file:
        file.write(
            "".join(json.dumps({"id": i, "text": text}) + "\n" for i, text in enumerate(texts)).encode()
        )


def decompress(path):
    if path.suffix == ".parquet":
        return sum(batch.nbytes for batch in pq.ParquetFile(path).iter_batches(512, use_threads=False))
    with pa.input_stream(path) as file:
        return sum(map(len, iter(lambda: file.read(2**20), b"")))


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "jsonl.zst", "parquet"])
@pytest.mark.parametrize(
    "ours",
    [
        pytest.param(False, id="arrow", marks=pytest.mark.baseline("only decompressing")),
        pytest.param(True, id="ours"),
    ],
)
def test_reading_documents(benchmark, texts, tmp_path, monkeypatch, suffix, ours):
    benchmark.group = f"Reading 100 MB of text from .{suffix}"
    store(path := tmp_path / f"documents.{suffix}", texts)
    monkeypatch.setenv("ISOFLOP_CACHE", str(tmp_path / "cache"))
    size = benchmark.pedantic(
        lambda: load_corpus(str(path)).length if ours else decompress(path),
        setup=lambda: shutil.rmtree(tmp_path / "cache", ignore_errors=True),
        rounds=3,
    )
    expected = sum(len(text.encode()) + 1 for text in texts)
    assert size == expected if ours else size > expected
