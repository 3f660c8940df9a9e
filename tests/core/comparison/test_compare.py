import json
from dataclasses import replace
from html import escape

import numpy as np
import pandas as pd
import pytest

from isoflop.core import RunTable, analyze, compare, compute_optimal
from isoflop.core.comparison.wording import verdict
from tests.core.fits.examples import TRUE, sweep


def cheaper(times, law=TRUE):
    """The law of models that need a root of `times` fewer parameters, and as many fewer tokens."""
    return replace(law, A=law.A / times ** (law.alpha / 2), B=law.B / times ** (law.beta / 2))


def fitted(law=TRUE, noise=0.002, seed=0, frame=None, unit="nats per token", resamples=300, **columns):
    frame = sweep() if frame is None else frame
    luck = np.exp(noise * np.random.default_rng(seed).standard_normal(len(frame)))
    rows = np.arange(len(frame)) + 1
    frame = frame.assign(row=rows, run=rows.astype(str), loss=law.loss(frame.params, frame.tokens) * luck)
    return analyze(RunTable(frame=frame.assign(**columns), loss_unit=unit), resamples=resamples)


def messages(comparison):
    return {notice.code: notice.message for notice in comparison.warnings}


def covers(estimate, truth):
    return estimate.interval[0] < truth < estimate.interval[1]


@pytest.fixture(scope="module")
def baseline():
    return fitted()


def test_runs_without_noise_give_the_multiplier_at_every_loss():
    found = compare(fitted(noise=0), fitted(cheaper(3), noise=0), resamples=0)
    multiplier = found.multiplier
    assert multiplier.approach == "forecast"
    assert [x.multiplier.value for x in multiplier.levels] == pytest.approx([3] * 17, rel=1e-3)
    assert multiplier.overall.value == pytest.approx(3, rel=1e-3)
    assert multiplier.per_decade.value == pytest.approx(1, abs=1e-3)
    for level in multiplier.levels:
        best = TRUE.loss(*compute_optimal(level.baseline_flops, TRUE.A, TRUE.B, TRUE.alpha, TRUE.beta))
        assert level.loss == pytest.approx(best, rel=1e-3)
    assert found.exponents["alpha"].difference.value == pytest.approx(0, abs=1e-6)


def test_swapping_the_sides_inverts_the_answer(baseline):
    better = fitted(cheaper(2), seed=1)
    forth, back = compare(baseline, better), compare(better, baseline)
    assert covers(forth.multiplier.overall, 2)
    assert forth.ranking[0].chance_best == back.ranking[0].chance_best
    # Each is read at its own candidate's budget, so they share their runs and not their losses.
    assert forth.multiplier.overall.value * back.multiplier.overall.value == pytest.approx(1, abs=0.03)
    assert forth.exponents["isoflop"].difference.value == -back.exponents["isoflop"].difference.value
    assert verdict(forth)[0].startswith("your runs (2) is the best at 1e21 FLOPs")
    assert verdict(back)[0].startswith("your runs (1) is the best at 1e21 FLOPs")


def test_a_gain_that_fades_is_said_to(baseline):
    law = replace(TRUE, B=TRUE.B * 2e10**-0.06 * 0.75, beta=0.30)
    C = np.geomspace(1e16, 1e24, 500)
    costs = [
        lambda loss, x=x: np.exp(
            np.interp(-loss, -x.loss(*compute_optimal(C, x.A, x.B, x.alpha, x.beta)), np.log(C))
        )
        for x in (TRUE, law)
    ]
    found = compare(baseline, fitted(law, seed=1))
    for level in found.multiplier.levels[::8]:
        assert covers(level.multiplier, costs[0](level.loss) / costs[1](level.loss))
    assert covers(found.exponents["beta"].difference, -0.06)
    gains = [costs[0](x.loss) / costs[1](x.loss) for x in found.multiplier.levels[::16]]
    assert covers(found.multiplier.per_decade, (gains[1] / gains[0]) ** 0.5)
    assert "fall to 2.4" in verdict(found)[1]
    assert found.multiplier.flops == 10 * found.baseline.analysis.table.frame.flops.max()


def test_curves_that_cross_are_not_averaged(baseline):
    law = replace(TRUE, B=TRUE.B * 1.5e10**-0.15, beta=0.21, A=TRUE.A * 3e8**-0.12, alpha=0.21)
    sentences = verdict(compare(baseline, fitted(law, seed=1)))
    assert sentences[0].startswith("your runs (1) is the best")
    assert any(x.startswith("your runs (1) overtakes your runs (2) near") for x in sentences)


def test_fits_with_one_seed_do_not_cancel_each_others_noise(baseline):
    found = compare(baseline, baseline)
    for name, frontier in baseline.frontiers.items():
        widths = np.ptp(found.exponents[name].difference.interval), np.ptp(frontier.intervals["a"])
        assert widths[0] / widths[1] == pytest.approx(2**0.5, rel=0.2)
    assert "cannot tell" in verdict(found)[0] and "shared-runs" in messages(found)


def test_small_noisy_studies_cover_the_truth():
    small = sweep(budgets=(1e18, 3e18, 1e19, 3e19)).loc[lambda rows: (rows.index % 7).isin([0, 2, 3, 4, 6])]
    covered = [
        covers(compare(*sides, resamples=200).multiplier.overall, 1.5)
        for seed in range(0, 40, 2)
        for sides in [[fitted(cheaper(1.5**i), 0.01, seed + i, small, resamples=0) for i in range(2)]]
    ]
    assert sum(covered) >= 18


def test_ladders_at_one_ratio_are_compared_by_their_runs():
    N = np.geomspace(1e7, 1e9, 7)
    ladder = pd.DataFrame({"params": N, "tokens": 20 * N, "flops": 120 * N**2})
    found = compare(fitted(frame=ladder), fitted(cheaper(2), seed=1, frame=ladder))
    assert found.multiplier.approach == "trend" and covers(found.multiplier.overall, 2)
    assert {"best-runs", "no-exponents"} <= set(messages(found))


@pytest.mark.parametrize(
    ("mine", "theirs", "message"),
    [
        ({"data": "a.txt"}, {"data": "b.txt"}, "data (a.txt and b.txt)"),
        ({"tokenizer": "bytes"}, {"tokenizer": "gpt2"}, "Give each a loss in bits per byte"),
        ({"tok": "a", "bits_per_byte": 1}, {"tok": "b", "bits_per_byte": 1}, "loss='bits_per_byte'"),
        ({"config.model.vocab_size": 32000}, {"vocab": 50257}, "vocabularies"),
        *(
            ({name: "a/c4/x"}, {name: "a/pile/x"}, "(a/c4/x and a/pile/x)")
            for name in (
                "config.data.tokenizer",
                "tokenizer_id",
                "tokenizer_model",
                "val_dataset_name",
                "eval_data_path",
                "valset",
            )
        ),
        ({"split": "val"}, {"split": "train"}, "gives a training loss"),
        ({"split": "train", "dataset": "c4"}, {"split": "train", "dataset": "code"}, "training data"),
        ({"digits": 3}, {"digits": 4.0}, "digits (3 and 4)"),
        ({"table_vocab_size": 32000}, {"n_vocab": 50257}, "vocabularies (32000 and 50257)"),
        ({"val_set": "c4"}, {"val_set": "pile"}, "held-out data (c4 and pile)"),
        ({}, {"unit": "bits per byte"}, "one unit"),
    ],
)
def test_other_losses_give_exponents_and_no_multiplier(mine, theirs, message):
    sides = fitted(resamples=0, **mine), fitted(resamples=0, **theirs)
    found = compare(*sides)
    assert found.multiplier is found.ranking is None and "isoflop" in found.exponents
    assert message in messages(found)["incomparable"]
    assert (compare(*sides, same_loss=True).multiplier is None) == ("unit" in theirs)


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        ({"tokenizer": "gpt2"}, {"tokenizer": "openai/GPT-2"}),
        ({"vocab_size": 50257}, {"vocab_size": 50304}),
        ({"tokenizer": "gpt2"}, {"tokenizer_type": "bpe", "tokenizer_name": "gpt2"}),
        ({"dataset": "c4", "val_split": 0.1}, {"dataset": "code", "val_split": 0.05}),
    ],
)
def test_one_loss_described_in_two_ways_is_compared(mine, theirs):
    assert compare(fitted(resamples=0, **mine), fitted(resamples=0, **theirs)).ranking


def test_bits_per_byte_compare_across_tokenizers():
    sides = (fitted(resamples=0, unit="bits per byte", tokenizer=name) for name in ("bytes", "gpt2"))
    assert compare(*sides).multiplier.overall.value == pytest.approx(1)


def test_no_common_loss_gives_a_bound(baseline):
    found = compare(baseline, fitted(replace(TRUE, E=0.2), seed=1))
    assert found.multiplier is None
    assert "your runs (1) needs over 100× the compute of your runs (2)" in messages(found)["no-overlap"]


def test_flops_counted_two_ways_are_pointed_out(baseline):
    assert "1.30× that" in messages(compare(baseline, fitted(flops=sweep().flops * 1.3)))["flop-counts"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(25))
def test_no_pair_of_tables_is_too_small_or_too_odd(seed):
    rng = np.random.default_rng(seed)
    sides = [
        fitted(
            noise=rng.choice([0, 0.01, 0.5]),
            seed=seed + i,
            frame=sweep().sample(rng.choice([0, 1, 3, 8, 14, 35]), random_state=rng),
            resamples=rng.choice([0, 1, 20]),
        )
        for i in range(2)
    ]
    found = compare(*sides, resamples=20)
    assert (found.multiplier is None) == bool(
        {"no-ranking", "no-frontier", "no-overlap"} & set(messages(found))
    )
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["verdict"]
    assert escape(verdict(found)[0]) in found._repr_html_()


@pytest.mark.parametrize("count", [1, 3, 4, 6])
def test_a_few_runs_of_chance_sizes_seldom_make_a_winner(count):
    sides = [fitted(seed=n, frame=sweep().sample(count, random_state=n), resamples=0) for n in range(40)]
    assert sum(bool(compare(*pair).ranking.winner) for pair in zip(sides[::2], sides[1::2], strict=True)) <= 2


def test_paths_and_saved_fits_give_the_same_answer(tmp_path):
    sweep().to_csv(tmp_path / "a.csv", index=False)
    sweep(seed=1).to_json(tmp_path / "b.json", orient="records", double_precision=15)
    direct = compare(tmp_path / "a.csv", str(tmp_path / "b.json"), resamples=50)
    direct.baseline.analysis.save(tmp_path / "a/fit.json")
    direct.candidate.analysis.save(tmp_path / "renamed.json")
    assert compare(tmp_path / "a", tmp_path / "renamed.json", resamples=50).to_dict() == direct.to_dict()
