"""Time and memory to tokenise a text, and to load it again: `python -m bench.tokenising FILE [TOKENIZER]`."""

import os
import resource
import sys
import tempfile
import time
from unittest import mock

from isoflop.trainer.data.corpus import load_corpus


def main(file, tokenizer="gpt2"):
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, ISOFLOP_CACHE=cache):
        for attempt in ("first", "cached"):
            began = time.perf_counter()
            corpus = load_corpus(file, tokenizer)
            seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            print(f"{attempt}: {corpus.length:,} tokens in {seconds:.1f} s, peak {peak / 1024:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
