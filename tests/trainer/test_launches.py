"""What a card would launch, counted on meta tensors."""

import pytest
import torch

pytest.importorskip("triton")

from bench.launches import count, meta_step, update


def test_the_count_has_the_copy_of_a_product_out_of_place_and_no_views():
    x = torch.empty(2, 4, 4, device="meta")
    assert count(lambda: torch.baddbmm(x, x.mT, x)).launches == 2
    assert count(lambda: x.baddbmm_(x.mT, x.view(2, 4, 4))).launches == 1


@pytest.mark.parametrize("width", [32, 40, 64, 96, 128, 256, 512])
def test_clipping_muon_and_adamw_take_at_most_35_launches(width):
    assert update(meta_step(width, "triton_step")).launches <= 35


def test_without_triton_muon_takes_at_most_56():
    step = meta_step(128, "graph")
    assert count(lambda: step.update.muon(step.state, step.rates[0])).launches <= 56
