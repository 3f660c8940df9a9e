import pytest
import torch

from isoflop.kernels.cpu.muon import FusedMuon
from isoflop.kernels.reference.adamw import AdamState, adamw
from isoflop.kernels.reference.muon import Stack, muon
from isoflop.kernels.reference.stacked_muon import StackedMuon

STACKS = [
    Stack(3, 12, 12),
    Stack(2, 37, 10),
    Stack(1, 10, 37),
    Stack(1, 70, 90),
    Stack(1, 80, 131),
    Stack(1, 99, 48),
]
HIDDEN, REST = sum(stack.size for stack in STACKS), 13


def start(loss_scale=1.0):
    weights = 0.1 * torch.randn(HIDDEN + REST, generator=torch.Generator().manual_seed(0))
    zeros = [torch.zeros_like(weights) for _ in range(3)]
    return AdamState(weights, *zeros, torch.zeros(()), torch.tensor(loss_scale))


def gradients():
    generator = torch.Generator().manual_seed(1)
    return [scale * torch.randn(HIDDEN + REST, generator=generator) for scale in (1.0, 1e-3, 0.3, 1e-4)]


def pieces(flat):
    parts = flat[:HIDDEN].split([stack.size for stack in STACKS])
    return [(matrix, stack) for part, stack in zip(parts, STACKS, strict=True) for matrix in part.view(stack)]


def fused_muon(state, rate, stacks, dtype=torch.float32):
    FusedMuon(stacks, "bf16" if dtype == torch.bfloat16 else "fp32")(state, rate)


def stacked_muon(state, rate, stacks, dtype=torch.float32, scaled=False):
    StackedMuon(stacks, dtype, "cpu", scaled)(state, rate)


@pytest.mark.parametrize("update", [muon, fused_muon, stacked_muon])
def test_muon_is_torchs_with_clipping(update):
    state, before = start(), start().weights
    theirs = [(matrix.clone().requires_grad_(), stack) for matrix, stack in pieces(before)]
    groups = [{"params": [matrix], "ns_steps": stack.iterations} for matrix, stack in theirs]
    optimizer = torch.optim.Muon(groups, 0.05, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for grads in gradients():
        clipped = grads / grads.norm().clamp(min=1)
        for (matrix, _), (grad, _) in zip(theirs, pieces(clipped), strict=True):
            matrix.grad = grad.clone()
        optimizer.step()
        state.grads.copy_(grads)
        update(state, torch.tensor(0.05), STACKS)
        assert not state.grads[:HIDDEN].any()
        torch.testing.assert_close(state.grads[HIDDEN:], clipped[HIDDEN:])
    for (ours, _), (wanted, _), (old, _) in zip(pieces(state.weights), theirs, pieces(before), strict=True):
        assert (ours - wanted).norm() < 0.04 * (wanted - old).norm()  # torch iterates in bf16
    assert torch.equal(state.weights[HIDDEN:], before[HIDDEN:])


@pytest.mark.parametrize("kernel", [fused_muon, stacked_muon])
def test_the_kernel_is_the_reference_even_on_zero_gradients(kernel):
    states = start(), start()
    for grads in torch.zeros(HIDDEN + REST), *gradients():
        for update, state in zip((muon, kernel), states, strict=True):
            state.grads.copy_(grads)
            update(state, torch.tensor(0.05), STACKS)
    torch.testing.assert_close(*states)


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [(stacked_muon, torch.bfloat16), (stacked_muon, torch.float16), (fused_muon, torch.bfloat16)],
)
def test_a_kernel_adds_little_to_the_rounding_of_16_bits(kernel, dtype):
    def weights(update, dtype):
        state = start()
        for grads in gradients():
            state.grads.copy_(grads)
            update(state, torch.tensor(0.05), STACKS, dtype)
        return state.weights

    exact = weights(muon, torch.float32)
    assert (weights(kernel, dtype) - exact).norm() < 1.5 * (weights(muon, dtype) - exact).norm()


@pytest.mark.parametrize("update", [muon, stacked_muon])
@pytest.mark.parametrize("place", [0, -1], ids=["in a matrix", "elsewhere"])
def test_an_fp16_overflow_skips_both_updates(place, update):
    plain, scaled = start(), start(1024.0)

    def step(state, grads):
        state.grads.copy_(grads * state.loss_scale)
        update(state, torch.tensor(0.05), STACKS, scaled=state is scaled)
        adamw(state.after(HIDDEN), torch.tensor(0.05), 0, scaled=state is scaled)

    for grads in gradients():
        step(plain, grads)
        step(scaled, grads)
        grads[place] = torch.inf
        step(scaled, grads)
    torch.testing.assert_close(scaled[:5], plain[:5])
    assert scaled.loss_scale == pytest.approx(64, rel=0.01)
