import pytest
import torch

from isoflop.core import Architecture, InputError, Size
from isoflop.core.architecture import LADDER
from isoflop.trainer.custom import build_model


@pytest.mark.parametrize(
    ("size", "params", "flops_per_token"),
    [
        ("128/4/2", 885_888, 6_101_760),
        ("192/6/3", 2_705_856, 18_004_608),
        ("256/8/4", 6_492_416, 42_100_224),
        ("384/8/6", 14_260_608, 90_282_240),
        ("512/10/8", 32_254_464, 201_391_104),
    ],
)
def test_counts_of_the_overnight_sizes(size, params, flops_per_token):
    architecture = Architecture(Size.parse(size))
    assert (architecture.params, architecture.flops_per_token) == (params, flops_per_token)


@pytest.mark.parametrize("size", LADDER[:13], ids=str)
def test_the_model_has_the_parameters_that_are_counted(size):
    architecture = Architecture(size, 301, 20)
    assert sum(p.numel() for p in build_model(architecture, 0, None).parameters()) == architecture.params


def test_the_ladder_rises():
    counts = [Architecture(size).params for size in LADDER]
    assert counts == sorted(set(counts))


def test_weights_start_small_follow_the_seed_and_leave_the_users_generator_alone():
    state, architecture = torch.get_rng_state(), Architecture(Size(128, 8, 2))
    model, same, other = (build_model(architecture, seed, None) for seed in (0, 0, 1))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(model.embedding, same.embedding) and not torch.equal(model.embedding, other.embedding)
    block = model.blocks[0]
    spreads = [weight.std().item() for weight in (block.qkv, block.up, block.out, block.down)]
    assert spreads == pytest.approx([0.02, 0.02, 0.005, 0.005], rel=0.03)


def test_no_position_sees_a_later_one():
    model = build_model(Architecture(Size(16, 1, 2), 256, 12), 0, None)
    x = torch.randn(1, 12, 16, requires_grad=True)
    model.blocks[0](x, model.cos, model.sin, model.layers)[0, 5].square().sum().backward()
    assert x.grad[0].any(dim=1).tolist() == [True] * 6 + [False] * 6


@pytest.mark.parametrize("text", ["64/3", "64x3x2", "0/1/1", "30/2/2", "-8/1/1"])
def test_bad_sizes_are_refused(text):
    with pytest.raises(InputError):
        Size.parse(text)
