"""The kernels' answers, in Triton's interpreter. It cannot do bf16, which shares fp16's code and tiles.

The interpreter is chosen on import, so the first test runs the others in a process of their own.
"""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")

from bench.attention_check import forward_and_backward, random_inputs  # noqa: E402
from isoflop.core import Architecture, Size  # noqa: E402
from isoflop.core.models.architecture import addition_gpt  # noqa: E402
from isoflop.kernels.reference.adamw import AdamState, adamw  # noqa: E402
from isoflop.kernels.reference.attention import attention  # noqa: E402
from isoflop.kernels.reference.muon import Stack, muon  # noqa: E402
from isoflop.kernels.triton import adamw as triton_adamw  # noqa: E402
from isoflop.kernels.triton import attention as triton_attention  # noqa: E402
from isoflop.kernels.triton import muon as triton_muon  # noqa: E402
from isoflop.kernels.triton.attention import fused_attention  # noqa: E402
from isoflop.kernels.triton.tiles import attention_tiles, product_tiles  # noqa: E402
from isoflop.trainer import Single  # noqa: E402
from isoflop.trainer.engine import triton_forward, triton_model  # noqa: E402
from isoflop.trainer.engine.device import Backend, describe  # noqa: E402
from isoflop.trainer.engine.loop import sums  # noqa: E402
from isoflop.trainer.engine.step import Step  # noqa: E402
from isoflop.trainer.engine.transformer import build_model  # noqa: E402
from isoflop.trainer.engine.triton_forward import TritonEvaluation  # noqa: E402
from isoflop.trainer.engine.vetting import Vetting  # noqa: E402
from isoflop.trainer.speed import timing_cell  # noqa: E402
from tests.kernels.step_check import gradient_error  # noqa: E402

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


def assert_exact(answer, qkv, cos, sin, dout, slack=1):
    tolerance = slack * (1e-5 if qkv.dtype == torch.float32 else 4e-3)
    expected = forward_and_backward(attention, qkv.double(), cos, sin, dout.double())
    for ours, exact in zip(answer, expected, strict=True):
        assert ours.dtype == qkv.dtype
        torch.testing.assert_close(ours.double(), exact, atol=tolerance, rtol=tolerance)


def without(kernel, evaluation):
    evaluation.launches = [launch for launch in evaluation.launches if launch.kernel.__name__ != kernel]


def swap_two_updates(update):
    """Between the matrices of Q and K, which leaves the update's norm as it is."""
    pair = next(update.iterate.views(update.iterate.outputs))[:2]
    update.iterate.launches.append(lambda: pair.copy_(pair.flip(0)))


class TestInterpreted:
    __test__ = INTERPRETING

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
    @pytest.mark.parametrize(
        "shape",
        [
            (2, 1, 1, 8),
            (2, 24, 3, 32),
            (1, 17, 2, 40),
            (2, 33, 1, 8),
            (1, 64, 1, 48),
            (2, 65, 2, 16),
            (1, 97, 1, 24),
            (1, 131, 1, 64),
            (1, 70, 1, 120),
            (1, 96, 1, 128),
        ],
        ids=str,
    )
    def test_output_and_gradients_match_float64(self, shape, dtype):
        inputs = random_inputs(*shape, dtype, "cpu")
        assert_exact(forward_and_backward(fused_attention, *inputs), *inputs)

    @pytest.mark.parametrize("capability", [(9, 0), (8, 0)])
    def test_a_cards_tiles_give_the_same_answer(self, monkeypatch, capability):
        monkeypatch.setattr(
            triton_attention, "_tiles", lambda _: attention_tiles(256, 64, torch.bfloat16, capability)
        )
        inputs = random_inputs(1, 150, 1, 40, torch.float32, "cpu")
        assert_exact(forward_and_backward(fused_attention, *inputs), *inputs)

    @pytest.mark.parametrize("length", [20, 45])
    def test_scores_far_beyond_the_range_of_exp(self, length):
        qkv, *rest = random_inputs(1, length, 1, 16, torch.float32, "cpu")
        qkv[:, :, :2] *= 10
        assert_exact(forward_and_backward(fused_attention, qkv, *rest), qkv, *rest, slack=100)

    @pytest.mark.parametrize("length", [20, 45])
    def test_padding_reads_nothing_of_the_next_head_or_sequence(self, length):
        qkv, cos, sin, dout = random_inputs(2, length, 2, 24, torch.float32, "cpu")
        clean_out, clean_dqkv = forward_and_backward(fused_attention, qkv, cos, sin, dout)
        qkv[1] = qkv[:, :, :, 1] = dout[1] = dout[:, :, 1] = torch.nan
        out, dqkv = forward_and_backward(fused_attention, qkv, cos, sin, dout)
        assert torch.equal(out[0, :, 0], clean_out[0, :, 0])
        assert torch.equal(dqkv[0, :, :, 0], clean_dqkv[0, :, :, 0])

    def test_strided_inputs_and_an_expanded_gradient(self):
        qkv, cos, sin, _ = random_inputs(1, 40, 2, 16, torch.float32, "cpu")
        inputs = qkv[:, :, :, 1:], cos.T.contiguous().T, sin.double(), torch.ones(()).expand(1, 40, 1, 16)
        assert_exact(forward_and_backward(fused_attention, *inputs), *inputs)

    @pytest.mark.parametrize("length", [20, 45])
    def test_traces_as_one_graph(self, length):
        inputs = random_inputs(2, length, 1, 16, torch.float32, "cpu")
        compiled = torch.compile(fused_attention, fullgraph=True, backend="aot_eager")
        assert_exact(forward_and_backward(compiled, *inputs), *inputs)

    @pytest.mark.parametrize("length", [20, 45])
    def test_traced_shapes_are_the_real_ones(self, length):
        qkv, *_ = random_inputs(1, length, 1, 16, torch.float32, "cpu")
        checks = ("test_faketensor", "test_autograd_registration")
        torch.library.opcheck(torch.ops.isoflop.triton_attention, (qkv.requires_grad_(),), test_utils=checks)

    def test_the_benchmark_checks_every_answer_and_survives_a_missing_backend(self, monkeypatch):
        from bench import gpu_attention as bench

        monkeypatch.setattr(bench, "time_in_graph", lambda call: ({"median_us": 1.0}, call()))
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
        flash, cudnn, ours = bench.measure([(1, 40, 1, 16)], torch.float32, "cpu")
        assert "skipped" in cudnn and ours["speedup"] == 1 and flash["wrong"] is ours["wrong"] is None

    @pytest.mark.parametrize("tuned_for", [(128, (9, 0)), (512, (9, 0)), (512, (8, 0))], ids=str)
    @pytest.mark.parametrize(
        "architecture",
        [
            Architecture(Size(80, 2, 2), 70, 37),
            Architecture(Size(24, 1, 1), 13, 11, **addition_gpt(3)),
            Architecture(Size(16, 1, 2), 4099, 3),
        ],
        ids=["text", "addition", "large vocabulary"],
    )
    def test_the_whole_model_has_autograds_gradients(self, monkeypatch, architecture, tuned_for):
        monkeypatch.setattr(triton_model, "product_tiles", lambda *_: product_tiles(16384, *tuned_for))
        assert gradient_error(architecture, 3, 2, "cpu", "fp32") < 1e-5

    def test_and_with_the_scaled_recipes_rotation_heads_and_order_of_weights(self):
        recipe = Single().rules
        architecture = recipe.architecture(recipe.usual_size(24), 70, 19)
        assert gradient_error(architecture, 2, 2, "cpu", "fp32", recipe.optimizer) < 1e-5

    @pytest.mark.parametrize("tuned_for", [(128, (9, 0)), (512, (8, 0))], ids=str)
    @pytest.mark.parametrize(
        "architecture",
        [Architecture(Size(24, 3, 3), 70, 9), Architecture(Size(24, 2, 1), 13, 5, **addition_gpt(1))],
        ids=["text", "addition"],
    )
    def test_evaluation_in_a_large_batch_is_the_plain_one(self, monkeypatch, architecture, tuned_for):
        monkeypatch.setattr(triton_model, "product_tiles", lambda *_: product_tiles(16384, *tuned_for))
        monkeypatch.setattr(triton_forward, "evaluation_batch", lambda *_: 5)
        shape, model = (7, architecture.block_size + 1), build_model(architecture, 0, None)
        step = Step(model, Backend(micro_batch=2, triton_step=True), shape, 1)
        generator = torch.Generator().manual_seed(0)
        step.state.weights.add_(0.2 * torch.randn(len(step.state.weights), generator=generator))
        windows = torch.randint(architecture.vocab_size, shape, generator=generator)
        if architecture.answer_length:  # every other answer is the model's own, so that some are right
            windows = sums(0, 7, 0, 1)
            for place in range(-architecture.scored, 0):
                x = model.features(windows[:, :-1])[0]
                logits = model.layers.logits(x, model.final_gain, model.embedding)
                windows[::2, place] = logits[::2, place].argmax(-1)
        plain = step.evaluate(windows, plain=True)
        assert step.evaluate(windows) == pytest.approx(plain, rel=1e-5) and plain.get("accuracy", 1) > 0.5

    @pytest.mark.parametrize(
        ("kind", "spoil", "reason"),
        [
            (TritonEvaluation, lambda _: None, None),
            (TritonEvaluation, partial(without, "fold_gains"), "held-out loss differs"),
            (TritonEvaluation, partial(without, "forward"), "held-out loss differs"),
            (triton_muon.TritonMuon, swap_two_updates, "update differs"),
        ],
        ids=["right", "stale weights", "no attention", "updates swapped"],
    )
    def test_vetting_checks_evaluation_and_muon(self, monkeypatch, tmp_path, caplog, kind, spoil, reason):
        def build(self, *arguments, build=kind.__init__):
            build(self, *arguments)
            spoil(self)

        monkeypatch.setattr(kind, "__init__", build)
        monkeypatch.setenv("ISOFLOP_CACHE", str(tmp_path))
        cell = timing_cell(Size(16, 1, 1), 9, 2, 40, recipe="scaled")
        chosen = Vetting(cell, None, describe("cpu"), timed=False).choose(
            Backend(micro_batch=2, triton_step=True)
        )
        assert chosen.triton_step == (reason is None) and (reason or "") in caplog.text

    def test_it_also_takes_matrices_as_older_cards_do(self, monkeypatch):
        monkeypatch.setattr("isoflop.kernels.triton.blocks.capability", lambda _: (8, 0))
        assert gradient_error(Architecture(Size(144, 1, 2), 70, 9), 2, 2, "cpu", "fp32") < 1e-5

    @pytest.mark.parametrize("scale", [1e-3, 1.0, float("nan")], ids=["small", "clipped", "NaN"])
    def test_the_update_is_the_references(self, scale):
        generator = torch.Generator().manual_seed(0)
        start = [torch.rand(5000, generator=generator) for _ in range(4)] + [
            torch.tensor(2.0),
            torch.tensor(1.0),
        ]
        start[1][:2500] *= scale
        start[1][2500:] *= 1e-3
        states = [AdamState(*(tensor.clone() for tensor in start)) for _ in range(2)]
        adamw(states[0], torch.tensor(0.1), 3000, 0.99, 2.0)
        for launch in triton_adamw.launches(states[1], torch.tensor(0.1), 3000, 0.99, 2.0):
            launch()
        torch.testing.assert_close(*states, equal_nan=True)

    @pytest.mark.parametrize(
        "stacks",
        [
            [Stack(4, 72, 72), Stack(1, 72, 136), Stack(2, 136, 72)],
            [Stack(3, 12, 12), Stack(2, 37, 10), Stack(1, 70, 131), Stack(1, 10, 37)],
        ],
        ids=["a block", "odd shapes"],
    )
    def test_muon_is_the_references(self, monkeypatch, stacks):
        monkeypatch.setattr(triton_muon, "TILES_AT_ONCE", triton.language.constexpr(4))
        generator, hidden = torch.Generator().manual_seed(0), sum(stack.size for stack in stacks)
        weights, rate = 0.1 * torch.randn(hidden + 50, generator=generator), torch.tensor(0.05)
        plain, ours = (
            AdamState(weights.clone(), *torch.zeros(3, len(weights)), torch.zeros(()), torch.ones(()))
            for _ in range(2)
        )
        kernels = triton_muon.TritonMuon(stacks, torch.float32, "cpu", 0.99, 2.0)
        for scale in (0.0, 1.0, 1e-3, float("nan")):
            plain.grads[:] = ours.grads[:] = scale * torch.randn(len(weights), generator=generator)
            muon(plain, rate, stacks)
            adamw(plain.after(hidden), rate, 0, 0.99, 2.0)
            for launch in kernels.launches(ours, rate):
                launch()
            torch.testing.assert_close(ours, plain, equal_nan=True)
