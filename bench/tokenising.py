"""Time and peak memory to tokenise a text, and to load it again: `python -m bench.tokenising FILE`."""

import os
import resource
import sys
import tempfile
import time

from isoflop.trainer.sources import load_corpus

with tempfile.TemporaryDirectory() as os.environ["ISOFLOP_CACHE"]:
    for attempt in ("first", "cached"):
        began = time.perf_counter()
        corpus = load_corpus(sys.argv[1], "gpt2")
        seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(f"{attempt}: {corpus.length:,} tokens in {seconds:.1f} s, peak {peak / 1024:.0f} MB")
