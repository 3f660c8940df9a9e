"""The step as a GPU runs it, short of the graph: compiled around Triton attention, here interpreted.

Its experts and large vocabulary are compiled nowhere else.
"""

import os
import subprocess
import sys

import pytest


def main():
    from isoflop.core import Size
    from isoflop.trainer.engine.device import Backend, describe
    from isoflop.trainer.engine.vetting import Vetting
    from isoflop.trainer.speed import timing_cell

    cell = timing_cell(Size(16, 2, 2), block_size=9, batch_size=2, vocab_size=4099, experts=3)
    print(
        Vetting(cell, None, describe("cpu"), timed=False).choose(
            Backend(micro_batch=2, triton=True, compiled=True)
        )
    )


def test_the_compiled_step_with_triton_attention_matches_the_plain_one():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run([sys.executable, "-P", __file__], env=environment, capture_output=True, text=True)
    assert result.stdout == "cpu, fp32, torch.compile, Triton attention\n", result.stderr


if __name__ == "__main__":
    main()
