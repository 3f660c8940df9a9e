from dataclasses import replace

import pytest
import torch

from isoflop.core import Architecture, InputError, Size
from isoflop.core.models.architecture import LADDER, addition_gpt
from isoflop.trainer.engine.transformer import build_model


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
@pytest.mark.parametrize("kind", [{}, addition_gpt(6)], ids=["text", "addition"])
def test_the_model_has_the_parameters_that_are_counted(size, kind):
    architecture = Architecture(size, 301, 20, **kind)
    assert sum(p.numel() for p in build_model(architecture, 0, None).parameters()) == architecture.params


@pytest.mark.parametrize("kind", [{}, addition_gpt(6)], ids=["text", "addition"])
def test_experts_cost_what_the_dense_model_and_its_routers_do(kind):
    dense = Architecture(Size(32, 3, 1), 301, 20, **kind)
    sparse = replace(dense, experts=8, top_k=2)
    assert sum(p.numel() for p in build_model(sparse, 0, None).parameters()) == sparse.total_params
    assert (
        sparse.params
        == dense.params + 3 * 8 * 32
        == sparse.total_params - 3 * 3 * 32 * (dense.wide + dense.hidden)
    )
    assert sparse.flops_per_token == dense.flops_per_token + 6 * 3 * 8 * 32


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


@pytest.mark.parametrize(
    "variant", [{}, {"experts": 4, "top_k": 2, "capacity": 0.5}], ids=["dense", "full experts"]
)
def test_no_position_sees_a_later_one_or_another_sequence(variant):
    model = build_model(Architecture(Size(16, 2, 2), 256, 12, **variant), 0, None)
    tokens = torch.randint(256, (3, 12), generator=torch.Generator().manual_seed(0))
    changed = tokens.clone()
    changed[0], changed[1, 6:] = 7, 9  # another sequence too
    before, after = (model.features(x)[0][1] for x in (tokens, changed))
    assert torch.isclose(before, after, atol=1e-7).all(dim=1).tolist() == [True] * 6 + [False] * 6


@pytest.mark.parametrize("text", ["64/3", "64x3x2", "0/1/1", "30/2/2", "-8/1/1"])
def test_bad_sizes_are_refused(text):
    with pytest.raises(InputError):
        Size.parse(text)
