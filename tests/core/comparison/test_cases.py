"""Comparisons that people get wrong, each with its right result."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bench.comparisons import GAINS, LAW, sweep
from isoflop.core import InputError, RepeatedLaw, analyze, compare, read_runs, size_model
from isoflop.core.comparison.wording import details, summary, verdict
from isoflop.trainer import Study, run_study

EQUAL, CONSTANT, FADING = GAINS.values()
EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def inputs(public):
    return public.parent / "inputs" / "tables"


def runs(gain=EQUAL, seed=0):
    return sweep(gain, np.random.default_rng(seed))


def against(candidate, baseline=None, **options):
    baseline = runs() if baseline is None else baseline
    return compare(baseline, candidate, names=["old", "new"], resamples=0, **options)


@pytest.mark.parametrize("at", [None, 1e19])
@pytest.mark.parametrize("order", [1, -1])
def test_an_unfinished_top_budget_is_no_defeat(inputs, at, order):
    found = compare(*[inputs / "base.csv", inputs / "cmp-unfinished.csv"][::order], at=at, resamples=0)
    assert found.ranking.winner is None and "cannot tell" in verdict(found)[0]
    assert found.multiplier.overall.value == pytest.approx(1, abs=0.05)


def test_tokenizers_in_one_table_get_no_winner(inputs):
    found = compare(inputs / "cmp-by-tok.csv", by="tokenizer", resamples=0)
    assert found.ranking is found.multiplier is None and "isoflop" in found.exponents
    assert "tokenizers (llama3 and gpt2)" in found.obstacle and "No winner" in verdict(found)[0]
    assert compare(inputs / "cmp-by-tok.csv", by="arch", resamples=0).ranking is None
    assert (
        compare(inputs / "cmp-by-tok.csv", by="tokenizer", same_loss=True, resamples=0).ranking.winner
        == "gpt2"
    )


@pytest.mark.parametrize("held_out", ["val_loss", "eval/loss", "loss"])
def test_a_training_loss_does_not_beat_a_held_out_one(held_out):
    training = runs(seed=1).eval("loss = 0.95 * loss").rename(columns={"loss": "train_loss"})
    baseline = runs().rename(columns={"loss": held_out})
    found = against(training, baseline)
    assert found.ranking is None and "new gives a training loss" in found.obstacle and found.exponents
    assert against(training, baseline, same_loss=True).ranking.winner == "new"
    assert against(training, runs().rename(columns={"loss": "train/loss"})).ranking.winner == "new"


@pytest.fixture
def train(tmp_path, monkeypatch):
    """A tiny study of one of four different texts. Gives its folder."""

    def train(folder, data, validation):
        settings = {"budgets": "1e8,4e8", "sizes": "8/1/1", "lr": 0.01, "block_size": 16, "min_steps": 10}
        run_study(Study(data=data, validation=validation, **settings), folder, workers=1)
        return folder

    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("a.txt", "b.txt", "held.txt", "other.txt")):
        words = np.random.default_rng(seed).choice(["scaling", "laws", "need", "many", "runs"], 30_000)
        Path(name).write_text(" ".join(words))
    return train


def test_studies_on_two_corpora_are_compared_on_one_validation_text(train, tmp_path):
    found = compare(train("a", "a.txt", "held.txt"), train("b", "b.txt", str(tmp_path / "held.txt")))
    assert found.multiplier.overall.value == pytest.approx(1, abs=0.3)
    assert "assumed-comparable" not in found.warnings


def test_studies_on_other_validation_texts_are_not(train, made_up_runner):
    first = train("a", "a.txt", "held.txt")
    assert "differ in validation data" in compare(first, train("other", "a.txt", "other.txt")).obstacle
    assert "differ in data" in compare(first, train("sampled", "b.txt", None)).obstacle


def test_a_fading_gain_has_one_answer_for_the_budget_asked():
    found = against(runs(FADING, seed=1), at=3e21)
    [new] = (x for x in found.ranking if x.name == "new")
    assert new.rank == 2 and found.ranking.winner is None
    assert new.multiplier == found.multiplier.overall and found.multiplier.flops == 3e21
    assert new.multiplier.value == pytest.approx(0.89, abs=0.1)
    [crossing] = found.ranking.crossings
    assert (crossing.before, crossing.after, crossing.observed) == ("new", "old", False)
    assert 1e20 < crossing.flops < 2e21
    assert against(runs(FADING, seed=1), at=crossing.flops).multiplier.overall.value == pytest.approx(
        1, abs=1e-3
    )


@pytest.mark.parametrize("seed", range(1, 6))
def test_a_constant_gain_has_no_crossing(seed):
    found = against(runs(CONSTANT, seed), at=1e21)
    assert found.ranking.winner == "new" and not found.ranking.crossings
    assert found.multiplier.overall.value == pytest.approx(1.4, rel=0.1)
    assert "overtake" not in " ".join(verdict(found))


def test_a_small_corpus_loses_where_it_must_be_repeated():
    small = analyze(runs(CONSTANT, seed=1).assign(unique_tokens=2.5e10), resamples=0)
    large = analyze(runs().assign(unique_tokens=1e13), resamples=0)
    assert against(small, large, at=1e19).ranking.winner == "new"
    for found in against(small, large, at=5e22), compare(small, large, names=["new", "old"], at=5e22):
        old, new = found.ranking
        sized = size_model(compute=5e22, law=small, unique_tokens=2.5e10)
        assert found.ranking.winner == old.name == "old" and old.epochs < 1
        assert new.epochs == pytest.approx(sized.epochs, rel=0.05)
        assert new.forecast.value == pytest.approx(sized.loss, rel=1e-3)
        assert [(x.before, x.after) for x in found.ranking.crossings] == [("new", "old")]
        assert "epochs for new" in " ".join(verdict(found)) and "borrowed-decay" in found.warnings


def test_runs_that_repeat_give_the_worth_of_a_repeat():
    law = RepeatedLaw(LAW, rd_star=3.0, rn_star=3.0)
    small = runs().assign(unique_tokens=2e9, loss=lambda x: law.loss(x.params, x.tokens, 2e9))
    found = against(small, at=1e20)
    sizes = np.geomspace(1e7, 1e10, 1000)
    loss = law.loss(sizes, 1e20 / (6 * sizes), 2e9).min()
    truth = size_model(loss=loss, law=LAW).train_flops / 1e20
    low, high = found.multiplier.overall.interval
    assert low < truth < high < 1 and "borrowed-decay" not in found.warnings
    assert found.ranking.winner == "old" and found.ranking[1].runs_multiplier.value < 0.8


@pytest.mark.parametrize("figures", [2, 3, 17])
def test_runs_on_fresh_data_set_no_limit(figures):
    fresh = runs(seed=1).assign(
        unique_tokens=lambda x: x.tokens.map(f"{{:.{figures}g}}".format).astype(float)
    )
    assert [x.epochs for x in against(fresh, at=1e24).ranking] == [None, None]


@pytest.mark.parametrize("corpus", [2e9, 1e10])
def test_one_law_on_one_corpus_has_no_winner_however_often_it_repeats(corpus):
    def repeating(seed):
        frame = runs(seed=seed).assign(unique_tokens=corpus)
        cost = RepeatedLaw(LAW).loss(frame.params, frame.tokens, corpus) / LAW.loss(
            frame.params, frame.tokens
        )
        return frame.assign(loss=frame.loss * cost)

    found = [against(repeating(seed), repeating(seed + 1), at=1e23) for seed in range(0, 30, 2)]
    assert sum(bool(x.ranking.winner) for x in found) <= 1


def test_halves_of_real_runs_on_one_corpus_have_no_winner(public):
    table = pd.read_csv(public / "repeated-data.csv").query("unique_tokens == 1.5e9")
    for seed in 5, 6:
        order = np.random.default_rng(seed).permutation(len(table))
        assert (
            against(table.iloc[np.sort(order[::2])], table.iloc[np.sort(order[1::2])]).ranking.winner is None
        )


def test_repeating_one_corpus_leaves_two_studies_in_their_order():
    ranking = compare(EXAMPLES / "quick", EXAMPLES / "wsd", at=1e17, resamples=0).ranking
    assert ranking[1].name == "wsd" and ranking[0].epochs == ranking[1].epochs > 10
    assert ranking[1].multiplier.value == pytest.approx(ranking[1].runs_multiplier.value, abs=0.1)


def test_a_few_epochs_of_an_unknown_corpus_are_pointed_out():
    assert "unknown-corpus" in against(runs(seed=1).eval("epochs = tokens / 1e10"), at=1e23).warnings


def test_a_candidate_without_fresh_runs_is_named():
    law = RepeatedLaw()
    repeated = runs().assign(unique_tokens=1e7, loss=lambda x: law.loss(x.params, x.tokens, 1e7))
    assert any("FLOPs from new." in x.message for x in against(repeated).warnings)


def test_a_study_knows_the_size_of_its_corpus():
    quick = analyze(read_runs(EXAMPLES / "quick"), resamples=0)
    sized = size_model(compute=1e16, law=quick, unique_tokens=quick.runs.family.corpus_tokens)
    assert compare(quick, quick, at=1e16).ranking[0].epochs == pytest.approx(sized.epochs, rel=0.05)


def test_every_figure_for_muon_is_on_one_curve(public):
    paths = sorted(public.glob("forecasts-2/optimizers-*.csv"))
    found = compare(*paths, resamples=0)
    saved = json.loads(json.dumps(found.to_dict()))
    [muon] = (x for x in saved["ranking"] if x["name"] == saved["candidate"]["name"] == "optimizers-muon.csv")
    curve, multiplier = muon["curve"], saved["multiplier"]
    assert multiplier["overall"] == muon["multiplier"] and multiplier["flops"] == 1.4e22
    figures = {1.4e22: muon["multiplier"], saved["ranked_at"]["runs_flops"]: muon["runs_multiplier"]}
    figures |= {x["candidate_flops"]: x["multiplier"] for x in multiplier["levels"]}
    for flops, figure in figures.items():
        on_curve = np.interp(np.log(flops), np.log(curve["flops"]), curve["multiplier"])
        assert figure["value"] == pytest.approx(on_curve, rel=5e-3)
    # Wen et al. report 1.4× for the smallest models, and 1.1× for the largest.
    assert curve["multiplier"][0] == pytest.approx(1.4, abs=0.1)
    assert muon["runs_multiplier"]["value"] == pytest.approx(1.1, abs=0.1)
    assert found.ranking.winner is None and "Multiplier\nat 1.4e22" in summary(found).header


@pytest.mark.parametrize(
    ("mine", "theirs", "is_ranked"),
    [
        ("c4_val_loss", "pile_val_loss", False),
        ("val_loss", "trn_loss", False),
        ("val_loss", "tr_loss", False),
        ("c4_val_loss", "eval/c4/loss", True),
        ("c4_val_loss", "final_val_loss", True),
    ],
)
def test_the_names_of_two_losses_may_tell_them_apart(mine, theirs, is_ranked):
    sides = (runs().rename(columns={"loss": name}) for name in (mine, theirs))
    assert bool(against(*sides).ranking) == is_ranked


def test_a_column_that_says_train_marks_a_training_loss(public):
    found = compare(public / "porian.csv", by="val", params="n", tokens="t", resamples=0)
    assert "train gives a training loss" in found.obstacle


def test_losses_far_below_the_baselines_are_their_own_and_have_no_multiplier(public):
    paths = (public / f"forecasts/kempner-{name}.csv" for name in ("fineweb-edu-100b", "starcoder"))
    found = compare(*paths, resamples=0)
    best = found.ranking[0]
    assert best.runs_loss == pytest.approx(0.9477, abs=0.005) and "no-overlap" in found.warnings
    assert best.multiplier is best.runs_multiplier is best.per_decade is best.curve is None


def test_one_models_checkpoints_are_not_carried_to_a_larger_models_loss(public):
    forth, back = (
        compare(public / "gemstones.jsonl", by=f"depth={x}", resamples=0) for x in ("28,27", "27,28")
    )
    assert forth.multiplier is None and back.multiplier.overall.value > 0.1
    assert verdict(forth)[0] == verdict(back)[0]


def test_real_recipes_get_one_verdict_either_way_round(public):
    names = [f"rw-base-{x}-standard-val" for x in ("long-kaplan", "short-chinchilla")]
    options = {"params": "n", "tokens": "t", "resamples": 0}
    forth, back = (
        compare(public / "porian.csv", by=f"experiment={','.join(x)}", **options)
        for x in (names, names[::-1])
    )
    assert forth.ranking[0].chance_best == pytest.approx(back.ranking[0].chance_best)
    assert forth.multiplier.levels[-1].loss == pytest.approx(2.981, abs=0.005)


@pytest.mark.parametrize("off", [[2, 3, 4, 6, 8], [0.25]])
def test_sizes_to_one_side_of_the_best_are_no_defeat(off):
    found = [against(sweep(EQUAL, np.random.default_rng(n + 20), off=off), runs(seed=n)) for n in range(20)]
    assert sum(bool(x.ranking.winner) for x in found) <= 1
    assert sum(("off-size" if len(off) > 1 else "best-runs") in x.warnings for x in found) >= 18


def test_sizes_that_are_too_large_on_both_sides_hide_no_gain():
    sides = (
        sweep(gain, np.random.default_rng(n), off=[2, 3, 4, 6, 8]) for n, gain in enumerate((CONSTANT, EQUAL))
    )
    assert against(*sides, at=1e19).ranking.winner == "new"


def test_a_budget_far_below_every_run_is_refused():
    with pytest.raises(InputError, match="less than any run's"):
        against(runs(seed=1), at=1e5)


def test_a_budget_among_the_levels_has_one_row():
    budgets = [row[0] for row in next(details(against(runs(CONSTANT, seed=1), at=1e18))).rows]
    assert budgets.count("1e18") == 1


def test_validation_data_is_known_by_its_content(train, made_up_runner):
    first = train("a", "a.txt", "held.txt")
    Path("held.txt").rename("moved.txt")
    assert compare(first, train("b", "b.txt", "moved.txt")).ranking
    Path("other.txt").rename("held.txt")
    assert "differ in validation data" in compare(first, train("c", "b.txt", "held.txt")).obstacle
