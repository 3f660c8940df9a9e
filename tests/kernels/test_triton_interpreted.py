"""The kernels' answers, in Triton's interpreter. It cannot do bf16, which shares fp16's code and tiles.

The interpreter is chosen on import, so the first test runs the others in a process of their own.
"""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")

from isoflop.kernels import triton_attention  # noqa: E402
from isoflop.kernels.attention import attention  # noqa: E402
from isoflop.kernels.triton_attention import check_against_sdpa, fused_attention, random_inputs  # noqa: E402
from isoflop.kernels.triton_tiles import Tile, choose_tiles  # noqa: E402

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.mark.skipif(
    triton.__version__.startswith("3.6") and np.lib.NumpyVersion(np.__version__) >= "2.4.0",
    reason="Triton 3.6's interpreter cannot run loops with this NumPy",
)
class TestInAProcess:
    __test__ = not INTERPRETING

    def test_the_interpreted_tests_pass(self):
        command = [sys.executable, "-m", "pytest", __file__, "-q", "-p", "no:cacheprovider"]
        env = os.environ | {"TRITON_INTERPRET": "1"}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def both_ways(attend, qkv, cos, sin, dout):
    qkv = qkv.detach().requires_grad_()
    out = attend(qkv, cos, sin)
    return out.detach(), torch.autograd.grad(out, qkv, dout)[0]


def assert_exact(answer, qkv, cos, sin, dout, slack=1):
    tolerance = slack * (1e-5 if qkv.dtype == torch.float32 else 4e-3)
    expected = both_ways(attention, qkv.double(), cos, sin, dout.double())
    for ours, exact in zip(answer, expected, strict=True):
        assert ours.dtype == qkv.dtype
        torch.testing.assert_close(ours.double(), exact, atol=tolerance, rtol=tolerance)


class TestInterpreted:
    __test__ = INTERPRETING

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
    @pytest.mark.parametrize(
        "shape",
        [
            (2, 1, 1, 2),
            (2, 24, 3, 32),
            (1, 17, 2, 40),
            (2, 33, 1, 8),
            (1, 64, 1, 48),
            (2, 65, 2, 12),
            (1, 97, 1, 24),
            (1, 131, 1, 64),
            (1, 70, 1, 126),
            (1, 96, 1, 128),
        ],
        ids=str,
    )
    def test_output_and_gradients_match_float64(self, shape, dtype):
        inputs = random_inputs(*shape, dtype, "cpu")
        assert_exact(both_ways(fused_attention, *inputs), *inputs)

    @pytest.mark.parametrize(
        ("forward", "backward"),
        [
            choose_tiles(1024, 64, torch.float16, (9, 0)),
            choose_tiles(256, 64, torch.float16, (8, 0)),
            choose_tiles(256, 64, torch.float16, (12, 0)),
            (Tile(256, 0, 8, 1), Tile(128, 32, 8, 3)),
        ],
    )
    def test_other_tiles_give_the_same_answer(self, forward, backward):
        inputs = qkv, cos, sin, dout = random_inputs(1, 150, 1, 40, torch.float32, "cpu")
        saved = triton_attention.run_forward(qkv, cos, sin, forward, whole=False)
        dqkv = triton_attention.run_backward(qkv, cos, sin, saved, dout, backward)
        assert_exact((saved.out, dqkv), *inputs)

    @pytest.mark.parametrize("length", [20, 45])
    def test_scores_far_beyond_the_range_of_exp(self, length):
        qkv, *rest = random_inputs(1, length, 1, 16, torch.float32, "cpu")
        qkv[:, :, :2] *= 10
        assert_exact(both_ways(fused_attention, qkv, *rest), qkv, *rest, slack=100)

    @pytest.mark.parametrize("length", [20, 45])
    def test_padding_reads_nothing_of_the_next_head_or_sequence(self, length):
        qkv, cos, sin, dout = random_inputs(2, length, 2, 12, torch.float32, "cpu")
        clean_out, clean_dqkv = both_ways(fused_attention, qkv, cos, sin, dout)
        qkv[1] = qkv[:, :, :, 1] = dout[1] = dout[:, :, 1] = torch.nan
        out, dqkv = both_ways(fused_attention, qkv, cos, sin, dout)
        assert torch.equal(out[0, :, 0], clean_out[0, :, 0])
        assert torch.equal(dqkv[0, :, :, 0], clean_dqkv[0, :, :, 0])

    def test_strided_inputs_and_an_expanded_gradient(self):
        qkv, cos, sin, _ = random_inputs(1, 40, 2, 16, torch.float32, "cpu")
        inputs = qkv[:, :, :, 1:], cos.T.contiguous().T, sin.double(), torch.ones(()).expand(1, 40, 1, 16)
        assert_exact(both_ways(fused_attention, *inputs), *inputs)

    @pytest.mark.parametrize("length", [20, 45])
    def test_traces_as_one_graph(self, length):
        inputs = random_inputs(2, length, 1, 16, torch.float32, "cpu")
        compiled = torch.compile(fused_attention, fullgraph=True, backend="aot_eager")
        assert_exact(both_ways(compiled, *inputs), *inputs)

    @pytest.mark.parametrize("length", [20, 45])
    def test_traced_shapes_are_the_real_ones(self, length):
        qkv, cos, sin, _ = random_inputs(1, length, 1, 16, torch.float32, "cpu")
        checks = ("test_faketensor", "test_autograd_registration")
        torch.library.opcheck(
            torch.ops.isoflop.triton_attention, (qkv.requires_grad_(), cos, sin), test_utils=checks
        )

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
    @pytest.mark.parametrize("length", [1, 2, 70])
    def test_the_check_passes_and_leaves_the_global_generator_alone(self, length, dtype):
        state = torch.get_rng_state()
        with torch.no_grad(), torch.autocast("cpu"):
            assert check_against_sdpa(1, length, 2, 24, dtype, "cpu") is None
        assert torch.equal(torch.get_rng_state(), state)

    def test_the_benchmark_checks_every_answer_and_survives_a_missing_backend(self, monkeypatch):
        from bench import gpu_attention as bench

        monkeypatch.setattr(bench, "time_in_graph", lambda call: ({"median_us": 1.0}, call()))
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
        shape = (1, 40, 1, 16)
        tiles = {part: [Tile(16, 16, 4, 1)] for part in ("forward", "backward")}
        jobs = bench.jobs({shape: tiles}, torch.float32, "cpu")
        flash, cudnn, ours, *tiled = bench.with_speedups([label | bench.attempt(job) for label, job in jobs])
        assert "error" in cudnn
        assert ours["speedup"] == 1
        assert [row["wrong"] for row in (flash, ours, *tiled)] == [None] * 6
        assert [row["tile"]["block"] for row in tiled] == [32, 16, 32, 16]
