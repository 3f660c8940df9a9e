import numpy as np
import pytest

from isoflop.core import InputError, fit_envelope
from tests.core.fits.examples import TRUE, curves


def fit(frame, resamples=200, **options):
    return fit_envelope(
        frame.flops, frame.params, frame.loss, groups=frame.run, resamples=resamples, **options
    )


def test_a_ladder_of_curves_gives_the_laws_exponent():
    found = fit(curves(40))
    assert found.a == pytest.approx(TRUE.a, abs=0.01)
    assert found.intervals["a"][0] < TRUE.a < found.intervals["a"][1]


def test_noise_among_many_runs_does_not_flatten_the_line():
    frame = curves(1000)
    frame["loss"] *= np.exp(0.003 * np.random.default_rng(0).standard_normal(len(frame)))
    assert fit(frame).a == pytest.approx(TRUE.a, abs=0.04)


def test_the_points_are_the_lowest_curves():
    frame = curves()
    points = fit(frame).points
    sizes = frame.params.unique()[:, None]
    lowest = TRUE.loss(sizes, points["flops"] / (6 * sizes)).min(axis=0)
    assert points["loss"] == pytest.approx(lowest, rel=1e-3)
    assert frame.params.min() < points["params"].min() < points["params"].max() < frame.params.max()


def test_the_order_of_rows_and_the_names_of_runs_change_nothing():
    frame = curves()
    shuffled = frame.sample(frac=1, random_state=0)
    assert fit(shuffled).a == fit(frame).a == fit_envelope(frame.flops, frame.params, frame.loss).a


def test_wins_below_a_threshold_do_not_count():
    frame = curves()
    assert fit(frame, min_loss=3.0).points["loss"].min() >= 3.0 > fit(frame).points["loss"].min()


def test_too_few_curves_say_so():
    with pytest.raises(InputError, match="two sizes take turns"):
        fit(curves(3))
    with pytest.raises(InputError, match="two sizes take turns"):
        fit(curves().drop_duplicates("run"))


def test_a_run_has_one_size():
    with pytest.raises(InputError, match="differ in size"):
        fit(curves().assign(run=np.arange(600) % 2))


def test_wins_at_the_edge_of_a_dense_ladder_do_not_flatten_the_line():
    frame, errors = curves(40), []
    frame["tokens"] *= 0.3  # so that the best size leaves the ladder at both ends
    frame["flops"] *= 0.3
    for seed in range(12):
        luck = np.repeat(np.random.default_rng(seed).standard_normal(40), 30)
        noisy = frame.assign(loss=TRUE.loss(frame.params, frame.tokens) * np.exp(0.005 * luck))
        errors.append(fit(noisy, resamples=0).a - TRUE.a)
    assert abs(np.mean(errors)) < 0.015
