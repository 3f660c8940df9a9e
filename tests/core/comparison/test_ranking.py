from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from bench.comparisons import GAINS, simulate
from isoflop.core import PRESETS, compare, size_model
from isoflop.core.comparison.wording import verdict


def runs(gain=1.0, tilt=0.0, seed=0, budgets=(1e18, 3e18, 1e19, 3e19, 1e20)):
    """Valleys of a recipe whose compute is worth `gain` times as much at 1e20, changing as C^tilt."""
    C, off = (x.ravel() for x in np.meshgrid(budgets, [0.25, 0.5, 1, 2, 4]))
    worth = C * gain * (C / 1e20) ** tilt
    N = size_model(compute=worth).params * off
    loss = PRESETS["epoch"].loss(N, worth / (6 * N)) * np.exp(
        np.random.default_rng(seed).normal(0, 0.001, 25)
    )
    return pd.DataFrame({"params": N, "tokens": C / (6 * N), "loss": loss})


def ranked(frames, **options):
    table = pd.concat([frame.assign(recipe=name) for name, frame in frames.items()])
    return compare(table, by="recipe", resamples=20, **options)


def test_candidates_get_their_multipliers_and_chances():
    found = ranked({"base": runs(), "worse": runs(0.5, seed=1), "better": runs(2, seed=2)})
    assert [(x.rank, x.name) for x in found.ranking] == [(1, "better"), (2, "base"), (3, "worse")]
    for x, truth in zip(found.ranking, (2, 1, 0.5), strict=True):
        assert x.runs_multiplier.value == pytest.approx(truth, rel=0.15)
        assert x.multiplier.interval[0] <= truth <= x.multiplier.interval[1]
    assert found.ranking[0].chance_best > 0.95 and not found.ranking.crossings
    assert sum(x.chance_best for x in found.ranking) == pytest.approx(1)
    assert (found.baseline.name, found.candidate.name) == ("base", "better")


def test_equal_candidates_are_not_told_apart():
    found = compare(*(runs(seed=seed) for seed in range(3)), resamples=0)
    assert "cannot tell" in found.to_dict()["verdict"][0] and not found.ranking.crossings
    assert len({x.name for x in found.ranking}) == 3


def test_a_lead_is_less_sure_further_away():
    near, far = (ranked({"a": runs(), "b": runs(1.4, seed=1)}, at=at).ranking[0] for at in (1e20, 1e26))
    assert near.name == far.name == "b" and near.chance_best > 0.95 > far.chance_best > 0.5


@pytest.mark.parametrize(("gain", "observed", "flops"), [(1.78, True, 1e19), (0.562, False, 1e21)])
def test_crossings_are_seen_or_foreseen(gain, observed, flops):
    [crossing] = ranked({"early": runs(), "late": runs(gain, 0.25, seed=1)}).ranking.crossings
    assert (crossing.before, crossing.after, crossing.observed) == ("early", "late", observed)
    assert flops / 3 < crossing.flops < flops * 3


def test_a_target_among_the_runs_is_ranked_there():
    assert ranked({"early": runs(), "late": runs(1.78, 0.25)}, at=1e18).ranking[0].name == "early"


def test_one_candidate_with_another_loss_stops_the_ranking():
    found = compare(runs(), runs(2), runs().rename(columns={"loss": "bits_per_byte"}), resamples=0)
    assert found.ranking is None and "incomparable" in found.warnings


def test_variants_within_a_value_become_candidates_or_are_set_aside():
    mixed = [runs(gain, seed=1).assign(optimizer=name) for name, gain in (("muon", 2), ("lion", 1.3))]
    frames = {
        "old": runs().assign(optimizer="adam"),
        "new": pd.concat([*mixed, runs()[:3].assign(optimizer="sgd")]),
    }
    found = ranked(frames)
    assert [x.name for x in found.ranking] == ["new, muon", "new, lion", "old"]
    assert found.set_aside == ("new, sgd",)


def test_simulated_pairs_are_called_when_they_should_be():
    equal, constant, fading = (
        found.loc[case] for found in [simulate(40, targets=(1e19, 1e21))] for case in GAINS
    )
    assert (equal.candidate + equal.baseline).max() <= 0.06 and equal.crossing.max() <= 0.05
    assert constant.candidate[1e21] >= 0.8 and constant.crossing.max() <= 0.05
    assert fading.candidate[1e19] >= 0.8 and fading.candidate[1e21] <= 0.05
    assert min(x.covered.min() for x in (equal, constant, fading)) >= 0.9


@pytest.mark.parametrize("luck", [0.01, 0.02, 0.03])
@pytest.mark.parametrize("at", [1e20, 1e21])
def test_a_lucky_run_at_the_bottom_of_the_top_valley_wins_nothing(luck, at):
    lucky = runs(seed=1)
    lucky.loc[14, "loss"] *= 1 - luck
    found = ranked({"plain": runs(), "lucky": lucky}, at=at)
    assert found.ranking.winner is None and found.multiplier.overall.value == pytest.approx(1, abs=0.05)


def test_a_run_that_is_left_out_is_named():
    lucky = runs(seed=1)
    lucky.loc[14, "loss"] *= 0.9
    found = compare(runs(), lucky, names=["plain", "lucky"], resamples=0)
    assert any("row 15 of lucky" in x.message for x in found.warnings) and found.ranking.winner is None


def test_a_candidate_with_one_budget_is_ranked_without_a_trend():
    found = ranked({"base": runs(), "once": runs(2, seed=1).iloc[4::5]}, at=1e20)
    assert found.ranking.winner == "once" and found.multiplier.per_decade is None
    assert found.multiplier.overall.value == pytest.approx(2, rel=0.1)


def test_a_baseline_with_one_budget_gives_an_order_and_no_multiplier():
    found = ranked({"base": runs().iloc[4::5], "better": runs(2, seed=1).iloc[4::5]})
    assert [(x.name, x.multiplier) for x in found.ranking] == [("better", None), ("base", None)]
    assert "no-frontier" in found.warnings


def test_two_rivals_far_ahead_of_the_baseline_are_told_apart():
    assert (
        ranked({"base": runs(), "good": runs(5, seed=1), "best": runs(7.5, seed=2)}).ranking.winner == "best"
    )


def test_the_baseline_changes_no_chance_and_no_crossing():
    frames = {"a": runs(), "b": runs(1.2, -0.1, seed=1), "c": runs(1.1, seed=2)}
    first, *others = (ranked({x: frames[x] for x in order}).ranking for order in permutations(frames))
    for other in others:
        assert [(x.name, x.chance_best) for x in other] == [(x.name, x.chance_best) for x in first]
        assert other.crossings == first.crossings
        values = [x.multiplier.value for x in other]
        assert values == sorted(values, reverse=True)


def test_those_that_beat_the_baseline_are_named_though_none_is_the_best():
    found = ranked({"base": runs(), "same": runs(seed=3), "b": runs(2, seed=1), "c": runs(2, seed=2)})
    assert {x.name for x in found.ranking if x.beats_baseline} == {"b", "c"}
    assert found.ranking.winner is None and "clearly beat base" in verdict(found)[1]


def test_a_tiny_table_is_left_out_of_a_ranking_of_larger_ones():
    tiny = runs(seed=2, budgets=np.geomspace(1e15, 1e16, 5))
    found = ranked({"base": runs(), "better": runs(2, seed=1), "tiny": tiny})
    assert (found.ranking.winner, len(found.ranking)) == ("better", 2)
    assert found.ranking.runs_flops == pytest.approx(1e20)
    assert any("leaves out tiny" in x.message for x in found.warnings)


def test_no_loss_is_given_at_a_budget_that_was_not_run():
    found = ranked({"base": runs(), "later": runs(1.4, seed=1, budgets=np.geomspace(3e20, 3e21, 5))})
    assert [x.name for x in found.ranking if x.runs_loss is None] == ["later"]
    assert "all have run" not in " ".join(verdict(found))


def test_rivals_are_checked_against_each_other_where_the_baseline_does_not_say():
    found = compare(runs(), runs().assign(tokenizer="gpt2"), runs().assign(tokenizer="llama"), resamples=0)
    assert found.ranking is None and "incomparable" in found.warnings
