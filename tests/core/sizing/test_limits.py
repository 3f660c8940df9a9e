import numpy as np
import pandas as pd
import pytest

from isoflop.core import PRESETS, Architecture, Hardware, InputError, Rate, Size, analyze, size_model
from isoflop.core.models.architecture import memory_of
from isoflop.core.models.family import NEAR, Family
from tests.core.sizing import synthetic

LAW, H100 = PRESETS["epoch"], Hardware(Rate("h100"))
SIZES = np.geomspace(1e8, 1e12, 40_001)


def test_days_on_gpus_are_a_budget_and_an_answer():
    found = size_model(days=[7, 21], gpus=64, hardware=H100)
    assert found.train_flops == pytest.approx(np.array([7, 21]) * 86400 * 64 * 989e12 * 0.4)
    assert found.params == pytest.approx(size_model(compute=found.train_flops).params)
    assert size_model(loss=found.loss[1], gpus=32, hardware=H100).train_days == pytest.approx(42)
    assert "out-of-memory" in size_model(compute=1e24, gpus=2, hardware=H100).warnings


def test_a_fixed_size_is_priced_against_the_optimum():
    fixed, free = size_model(compute=1e24, params=8e9), size_model(compute=1e24)
    assert (fixed.params, fixed.tokens) == pytest.approx((8e9, 1e24 / 48e9))
    assert (fixed.best_params, fixed.best_loss) == pytest.approx((free.params, free.loss))
    assert fixed.waste == pytest.approx(1 - size_model(loss=fixed.loss).train_flops / 1e24)
    assert size_model(loss=fixed.loss, params=8e9).tokens == pytest.approx(fixed.tokens)
    for target in {"loss": fixed.loss}, {"compute": 1e24}:
        assert size_model(**target, tokens=fixed.tokens).params == pytest.approx(8e9)


@pytest.mark.parametrize("seed", range(12))
def test_limited_answers_match_a_search(seed):
    rng = np.random.default_rng(seed)
    most_params, most_tokens, served = 10 ** rng.uniform([9.5, 11, 10], [10.7, 12.3, 12])
    limits = {"max_params": most_params, "max_tokens": most_tokens, "inference_tokens": served}
    N = np.append(SIZES[most_params > SIZES], most_params)
    D = np.clip(1e23 / (6 * N) - served / 3, 1, most_tokens)
    found = size_model(compute=1e23, **limits)
    assert found.loss == pytest.approx(LAW.loss(N, D).min(), rel=1e-5)
    assert found.build.architecture.params <= most_params and found.build.tokens <= most_tokens

    loss = 1.03 * found.loss
    with np.errstate(invalid="ignore"):
        D = (LAW.B / (loss - LAW.E - LAW.A / N**LAW.alpha)) ** (1 / LAW.beta)
    found = size_model(loss=loss, **limits)
    cheapest = (N * (6 * D + 2 * served))[most_tokens >= D].min()
    assert found.train_flops + found.inference_flops == pytest.approx(cheapest, rel=1e-3)


def test_limits_broadcast_over_a_dense_grid():
    budgets, limits = np.geomspace(1e20, 1e25, 7000)[:, None], np.array([1e9, 1e10, 1e13])
    found = size_model(compute=budgets, max_params=limits)
    assert np.allclose(found.params, np.minimum(size_model(compute=budgets).params, limits))
    assert np.allclose(found.train_flops, budgets)


@pytest.mark.parametrize("gigabytes", [2, 24, 80])
def test_the_real_model_fits_the_serving_memory(gigabytes):
    found = size_model(compute=1e25, max_memory=gigabytes, vocab_size=128_256, context=8192)
    model = found.build.architecture
    assert (model.vocab_size, model.block_size) == (128_256, 8192)
    assert 0.85 * gigabytes < memory_of(model).serving <= gigabytes


def test_limits_on_a_fit_have_intervals():
    found = size_model(compute=1e14, max_params=1e5, law=synthetic.study())
    assert found.params == 1e5 and found.build.architecture.params <= 1e5
    assert found.intervals["loss"][0] < found.loss < found.intervals["loss"][1]


def test_a_ladder_forecasts_a_fixed_size_on_a_budget():
    N = np.geomspace(1e7, 1e9, 7)
    ladder = analyze(pd.DataFrame({"params": N, "tokens": 20 * N, "loss": LAW.loss(N, 20 * N)}), resamples=0)
    found = size_model(compute=120 * 4e9**2, params=4e9, law=ladder)
    assert found.loss == pytest.approx(LAW.loss(4e9, 8e10), rel=0.01)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"days": 21, "hardware": H100}, "number of GPUs"),
        ({"days": 21, "gpus": 64}, "needs hardware"),
        ({"days": 21, "gpus": 2.5, "hardware": H100}, "whole number"),
        ({"loss": 2, "max_params": 1e9}, "no model reaches that loss with this `max_params`"),
        ({"loss": 2, "params": 1e9}, "no model reaches"),
        ({"loss": 2, "max_tokens": 1e9}, "no model reaches"),
        ({"compute": 1e22, "max_memory": 1e-4}, "the smallest needs"),
        ({"compute": 1e22, "params": 7e10, "inference_tokens": 1e12}, "serving alone"),
        ({"compute": 1e22, "params": 1e9, "max_params": 2e9}, "not both"),
        ({"compute": 1e22, "params": 1e9, "tokens": 2e9}, "only one of"),
    ],
)
def test_limits_that_cannot_be_met_are_refused(asked, message):
    with pytest.raises(InputError, match=message):
        size_model(**asked)


@pytest.mark.parametrize(
    ("size", "kv_heads", "hidden", "vocabulary", "tied", "published"),
    [
        ("576/30/9", 3, 1536, 49_152, True, 134_515_008),  # SmolLM2-135M
        ("960/32/15", 5, 2560, 49_152, True, 361_821_120),  # SmolLM2-360M
        ("4096/32/32", 8, 14_336, 128_256, False, 8_030_261_248),  # Llama 3.1 8B
        ("8192/80/64", 8, 28_672, 128_256, False, 70_553_706_496),  # Llama 3.1 70B
    ],
)
def test_counts_are_those_of_published_models(size, kv_heads, hidden, vocabulary, tied, published):
    model = Architecture(Size.parse(size), vocabulary, 2048, kv_heads=kv_heads, mlp_width=hidden, tied=tied)
    assert model.params == published


def test_every_shape_splits_over_eight_gpus_and_one_is_always_close():
    for model in Family().models:
        assert not np.any(
            np.array([model.size.d_model, model.size.n_head, model.n_kv_head, model.hidden]) % 8
        )
    for N in np.geomspace(1e8, 5e11, 25):
        assert size_model(params=N, tokens=20 * N).build.architecture.params == pytest.approx(N, rel=0.06)


@pytest.mark.parametrize("embeddings", [True, False])
@pytest.mark.parametrize("vocab_size", [2, 32_000, 1_000_000])
def test_the_models_near_a_size_are_all_that_a_full_search_finds(vocab_size, embeddings):
    family = Family(vocab_size=vocab_size, embeddings=embeddings)
    models = family.models
    for params in np.geomspace(1e5, 1e13, 120):
        expected = {model for model in models if 1 / NEAR < family.params(model) / params < NEAR}
        assert set(family.near(params)) == expected
