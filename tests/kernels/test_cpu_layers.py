"""The Numba kernels against plain PyTorch in float64, on shapes that fill no vector or tile."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from isoflop.core import Architecture, Size
from isoflop.core.models.architecture import addition_gpt
from isoflop.kernels.cpu import simd
from isoflop.kernels.cpu.adamw import fused_adamw
from isoflop.kernels.cpu.bf16 import Bf16Products
from isoflop.kernels.cpu.copying import move_columns
from isoflop.kernels.cpu.layers import fused_layers
from isoflop.kernels.cpu.matmul import NOTHING, product
from isoflop.kernels.cpu.norm import rms_norm
from isoflop.kernels.reference.adamw import AdamState, adamw
from isoflop.trainer import Single, train_model
from isoflop.trainer.engine.loop import sums
from isoflop.trainer.engine.transformer import build_model


def pair(size, vocab, length, precision="fp32", spread=0.2, **variant):
    torch.manual_seed(0)
    plain = build_model(Architecture(Size.parse(size), vocab, length, **variant), 0, None)
    for parameter in plain.parameters():
        parameter.data += spread * torch.randn_like(parameter)
    fused = copy.deepcopy(plain)
    fused.layers = fused_layers(precision)
    for parameter in fused.parameters():
        parameter.grad = torch.zeros_like(parameter)
    return plain.double(), fused


def worst_error(plain, fused, windows):
    losses = [model(windows[:, :-1], windows[:, 1:]) for model in (plain, fused)]
    (0.7 * losses[0]).backward()
    losses[1].backward(0.7)
    pairs = zip(plain.parameters(), fused.parameters(), strict=True)
    errors = [(p.grad - q.grad).norm() / (p.grad.norm() + 1e-6) for p, q in pairs]
    return torch.stack([*errors, (losses[0] - losses[1]).abs() / losses[0]]).max().item()


def rounded_to_bf16(x):
    return torch.tensor(x).bfloat16().double().numpy()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_products_of_any_shape_and_orientation_stay_inside_their_output(precision):
    rng = np.random.default_rng(0)
    multiply = Bf16Products() if precision == "bf16" else product

    def fenced(rows, columns):
        """A view, perhaps transposed, and the array around it. Its values are exact in bf16."""
        flipped = rng.integers(2)
        shape = (columns + 2, rows + 2) if flipped else (rows + 2, columns + 2)
        whole = rounded_to_bf16(rng.normal(size=shape)).astype("f")
        whole = whole.T if flipped else whole
        return whole[1:-1, 1:-1], whole

    for _ in range(400):
        m, n, k = rng.integers(1, rng.choice([12, 70, 600], 3))
        (a, _), (b, _), (c, around) = fenced(m, k), fenced(k, n), fenced(m, n)
        plus = [NOTHING, c, c.copy(order="C" if around.flags.c_contiguous else "F")][rng.integers(3)]
        if len(plus) and plus.strides[0] == plus.strides[1]:  # one row or column has no orientation
            plus = c
        expected, exact = around.astype("d"), a.astype("d") @ b
        expected[1:-1, 1:-1] = exact + (plus if len(plus) else 0)
        multiply(a, b, c, plus)()
        by_onednn = precision == "bf16" and simd.BF16_BY_ONEDNN  # which rounds its result too
        np.testing.assert_allclose(around, expected, atol=2e-4 + by_onednn * np.abs(exact).max() / 128)


@pytest.mark.parametrize("seed", range(20))
def test_moved_columns_add_up_where_they_meet(seed):
    rng = np.random.default_rng(seed)
    features, tokens = int(rng.integers(1, 9)), int(rng.choice([1, 7, 16, 48, 61]))
    starts, lengths = rng.integers(tokens, size=6), rng.integers(1, 40, size=6)
    places = np.concatenate([np.arange(tokens)[i : i + n] for i, n in zip(starts, lengths, strict=True)])
    x, taken = simd.activations(features, tokens), simd.activations(features, len(places))
    x[:], taken[:] = rng.integers(-9, 9, x.shape), np.nan

    move_columns(x, places, taken, np.arange(len(places)))
    assert np.array_equal(taken, x[:, places])

    expected = x * np.bincount(places, minlength=tokens)
    move_columns(taken, np.arange(len(places)), x, places)
    assert np.array_equal(x, expected)


@pytest.mark.skipif(simd.BF16_BY_ONEDNN, reason="needs a CPU with AVX-512's bf16")
def test_bf16_products_round_to_the_nearest_and_keep_nan():
    x = np.random.default_rng(0).normal(size=(37, 50)).astype("f")
    x[3, 4], found = np.nan, np.empty_like(x)
    Bf16Products()(x, np.eye(50, dtype="f"), found)()
    assert np.isnan(found[3]).all()
    np.testing.assert_array_equal(np.delete(found, 3, 0), np.delete(rounded_to_bf16(x), 3, 0))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("size", "vocab", "length"), [("8/2/1", 256, 64), ("132/1/2", 3000, 37)])
def test_replayed_calls_give_what_the_layers_would_on_new_tokens_and_weights(size, vocab, length, precision):
    (_, replayed), (_, direct), calls = *(pair(size, vocab, length, precision) for _ in range(2)), []
    replayed.layers = fused_layers(precision, calls)
    windows = np.random.default_rng(0).integers(vocab, size=(3, 5, length + 1))
    inputs = windows[0].copy()
    recorded = replayed(inputs[:, :-1], inputs[:, 1:])
    recorded.backward(0.5)
    for inputs[:] in windows[1:]:
        for parameter in (*replayed.parameters(), *direct.parameters()):
            parameter.data *= 0.9
            parameter.grad.zero_()
        for call in calls:
            call()
        loss = direct(inputs[:, :-1], inputs[:, 1:])
        loss.backward(0.5)
        assert recorded.latest() == loss
        assert all(
            torch.equal(p.grad, q.grad)
            for p, q in zip(replayed.parameters(), direct.parameters(), strict=True)
        )
    inputs[0, 0] = vocab
    with pytest.raises(IndexError):
        calls[0]()


@pytest.mark.parametrize(("size", "length"), [("144/1/1", 130), ("4/2/2", 513)])
def test_wide_heads_and_long_contexts(size, length):
    plain, fused = pair(size, 50, length, spread=0.1)
    assert worst_error(plain, fused, torch.randint(50, (2, length + 1))) < 1e-4


@pytest.mark.parametrize("seed", range(24))
def test_loss_and_gradients_on_random_shapes(seed):
    rng = np.random.default_rng(seed)
    heads, head_dim = rng.integers(1, 4), 2 * rng.integers(2, 34)
    vocab, length, batch = (int(rng.integers(low, high)) for low, high in ((2, 700), (1, 100), (1, 4)))
    plain, fused = pair(f"{heads * head_dim}/2/{heads}", vocab, length, spread=0.1)
    assert worst_error(plain, fused, torch.randint(vocab, (batch, length + 1))) < 1e-4


@pytest.mark.parametrize("seed", range(24))
def test_addition_and_experts_on_random_shapes(seed):
    rng = np.random.default_rng(seed)
    digits, experts = int(rng.integers(1, 7)), int(rng.integers(2, 20))
    variant = addition_gpt(digits) if seed % 3 else {}
    if seed % 3 < 2:
        variant |= {"experts": experts, "top_k": min(experts, seed % 4 + 1), "capacity": rng.uniform(0.3, 2)}
    plain, fused = pair(f"{2 * rng.integers(8, 30)}/2/1", 13, 3 * digits + 2, spread=0.1, **variant)
    windows = sums(0, int(rng.integers(1, 9)), seed, digits)
    assert worst_error(plain, fused, windows) < 1e-4
    with torch.no_grad():
        theirs, ours = (model.measure(windows[:, :-1], windows[:, 1:]) for model in (plain, fused))
    assert {k: float(v) for k, v in ours.items()} == pytest.approx(
        {k: float(v) for k, v in theirs.items()}, abs=1e-5
    )


def test_the_kernels_are_cached_on_disk():
    assert rms_norm.stats.cache_path


def test_a_large_vocabulary():
    plain, fused = pair("8/1/1", 50257, 50)
    assert worst_error(plain, fused, torch.randint(50257, (2, 51))) < 1e-4


def test_saturated_softmaxes_stay_finite():
    plain, fused = pair("32/1/1", 64, 40, spread=1.5)
    assert worst_error(plain, fused, torch.randint(64, (2, 41))) < 2e-3


def test_bf16_products_are_as_close_as_bf16_allows():
    plain, fused = pair("48/2/2", 100, 33, "bf16", spread=0.05)
    assert 1e-4 < worst_error(plain, fused, torch.randint(100, (3, 34))) < 0.03


def test_the_other_width_of_vector_gives_the_same_answers(tmp_path):
    """Eight lanes on a CPU with AVX-512, and sixteen on one without, where LLVM splits them."""
    from llvmlite.binding import get_host_cpu_features

    features = get_host_cpu_features().flatten()
    if "avx512f" not in features:
        pytest.skip("needs an x86 CPU")
    # LLVM takes the last word on a feature, while `simd` only looks for its name.
    other = features.replace("+avx512", "-avx512") if "+avx512f" in features else f"+avx512f,{features}"
    environment = os.environ | {"NUMBA_CPU_FEATURES": other, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "random_shapes or orientation or adamw"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_a_cpu_told_to_use_no_avx_trains_in_fp32_to_the_same_loss(tmp_path):
    settings = {"d_model": 64, "n_layer": 1, "max_steps": 5, "eval_iters": 1}
    program = (
        "from isoflop.trainer import Single, train_model\n"
        f"record = train_model(Single(**{settings}), device='cpu')\n"
        "print(record.backend['precision'], record.loss)"
    )
    environment = os.environ | {"NUMBA_ENABLE_AVX": "0", "NUMBA_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    precision, loss = result.stdout.split()
    assert precision == "fp32"
    assert float(loss) == pytest.approx(train_model(Single(**settings), device="cpu").loss, rel=0.01)


def test_a_nan_weight_gives_a_nan_loss():
    for name in ("embedding", "blocks.0.qkv", "blocks.0.up", "final_gain", "blocks.0.router"):
        _, fused = pair("16/1/1", 20, 9, **{"experts": 4, "top_k": 2} if "router" in name else {})
        fused.get_parameter(name).data.view(-1)[3] = torch.nan
        windows = torch.randint(20, (2, 10))
        assert np.isnan(fused(windows[:, :-1], windows[:, 1:])), name


@pytest.mark.parametrize("token", [-1, 20])
def test_tokens_outside_the_vocabulary_are_refused(token):
    _, fused = pair("16/1/1", 20, 4)
    good, bad = torch.zeros(1, 4, dtype=torch.int64), torch.full((1, 4), token)
    for inputs in ((good, bad), (bad, good)):
        with pytest.raises(IndexError):
            fused(*inputs)


def adam_state(weights, loss_scale=1.0):
    zeros = [torch.zeros_like(weights) for _ in range(3)]
    return AdamState(weights.clone(), *zeros, torch.zeros(()), torch.tensor(loss_scale))


@pytest.mark.parametrize("update", [adamw, fused_adamw])
@pytest.mark.parametrize(("beta2", "boost"), [(0.95, 1), (0.99, 2)])
def test_adamw_is_torchs_with_clipping(update, beta2, boost):
    torch.manual_seed(0)
    state = adam_state(torch.randn(5003))
    matrices, gains = (part.clone().requires_grad_() for part in state.weights.split([4001, 1002]))
    groups = [{"params": [matrices], "weight_decay": 0.1}, {"params": [gains], "weight_decay": 0.0}]
    groups[1]["lr"] = boost * 0.05
    optimizer = torch.optim.AdamW(groups, lr=0.05, betas=(0.9, beta2))
    for scale in (1.0, 1e-3, 0.3, 1e-4):  # clipped and not
        state.grads.copy_(scale * torch.randn(5003))
        matrices.grad, gains.grad = state.grads.clone().split([4001, 1002])
        torch.nn.utils.clip_grad_norm_([matrices, gains], 1.0)
        optimizer.step()
        update(state, torch.tensor(0.05), 4001, beta2, boost)
    torch.testing.assert_close(state.weights, torch.cat([matrices, gains]).detach())
    assert not state.grads.any()


def test_an_fp16_overflow_skips_the_update_and_halves_the_scale():
    state = adam_state(torch.ones(4), loss_scale=1024.0)
    state.grads.fill_(torch.inf)
    adamw(state, torch.tensor(0.1), 0, scaled=True)
    assert (state.weights.tolist(), state.updates, state.loss_scale) == ([1.0] * 4, 0, 512)
    state.grads.fill_(512 * 0.01)
    adamw(state, torch.tensor(0.1), 0, scaled=True)
    torch.testing.assert_close(state.mean, torch.full((4,), 0.001))
    assert state.loss_scale > 512
