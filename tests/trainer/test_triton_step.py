"""The step as a GPU runs it, short of the graph: compiled around Triton attention, here interpreted.

Its experts and large vocabulary are compiled nowhere else.
"""

import os
import subprocess
import sys
from functools import partial

import pytest


def main():
    from isoflop.core import Size
    from isoflop.trainer.backend import Backend
    from isoflop.trainer.benchmark import timing_cell
    from isoflop.trainer.custom import build_model
    from isoflop.trainer.vetting import _fault, try_backend

    cell = timing_cell(Size(24, 2, 2), block_size=9, batch_size=2, vocab_size=4099, experts=3)
    trial = partial(try_backend, cell, partial(build_model, cell.architecture, 0, None))
    print(
        _fault(trial(Backend(micro_batch=2, triton=True, compiled=True)), trial(Backend(micro_batch=2)), 1e-3)
    )


def test_the_compiled_step_with_triton_attention_matches_the_plain_one():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run([sys.executable, "-P", __file__], env=environment, capture_output=True, text=True)
    assert result.stdout == "None\n", result.stderr


if __name__ == "__main__":
    main()
