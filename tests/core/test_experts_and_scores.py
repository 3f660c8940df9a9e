from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from isoflop.core import InputError, advise, analyze, load_analysis, read_runs, size_model
from isoflop.core.laws.experts import ExpertsLaw
from tests.core.fits.examples import TRUE, grid

LAW = ExpertsLaw(1.7, 400.0, 1500.0, 0.33, 0.36, 0.2, 3.0, 300.0)


def routed(counts=(1, 2, 8, 32, 128), noise=0.0):
    N, D, _ = grid()
    frame = pd.concat(pd.DataFrame({"params": N, "tokens": D, "num_experts": x}) for x in counts)
    loss = LAW.loss(frame.params, frame.tokens, frame.num_experts)
    total = frame.params * (0.5 + 0.5 * frame.num_experts)
    return frame.assign(
        loss=loss * np.random.default_rng(0).lognormal(0, noise, len(frame)), all_parameters_total=total
    )


@pytest.fixture(scope="module")
def experts():
    return analyze(routed(), resamples=20)


def test_several_expert_counts_give_one_law(experts, tmp_path):
    assert experts.experts.values == pytest.approx(LAW.values, rel=1e-5)
    assert len(experts.runs.rows) == 30 and abs(experts.residuals(experts.table.frame)[1]).max() < 1e-7
    assert advise(experts).best.approach == "experts"
    experts.save(tmp_path / "fit.json")
    assert load_analysis(tmp_path).to_dict() == experts.to_dict()


@pytest.mark.parametrize("limit", [3e9, 3e10, 1e14])
def test_the_number_of_experts_beats_every_other_within_the_limit(experts, limit):
    found = size_model(compute=1e22, max_total_params=limit, law=experts)
    N, X = np.meshgrid(np.geomspace(1e7, 1e11, 20_000), 2 ** np.arange(8))
    losses = np.where(limit >= N * (0.5 + 0.5 * X), LAW.loss(N, 1e22 / (6 * N), X), np.inf)
    assert (found.experts, found.loss) == (X.flat[losses.argmin()], pytest.approx(losses.min(), rel=1e-4))
    assert found.to_dict()["total_params"] <= limit * (1 + 1e-9)


def test_a_table_without_tokens_chooses_experts_for_a_size(isoflop, tmp_path):
    frame = routed().query("tokens == 1e9").drop(columns=["tokens", "all_parameters_total"])
    frame.to_csv(tmp_path / "runs.csv", index=False)
    analyze(frame, resamples=20).save(tmp_path / "fit.json")
    result = isoflop(
        "size",
        "--law",
        tmp_path / "fit.json",
        "--params",
        "1B",
        "--tokens",
        "1B",
        "--max-total-params",
        "12B",
    )
    assert result.code == 0 and "The total assumes" in result.out
    found = size_model(params=1e9, tokens=1e9, max_total_params=12e9, law=tmp_path)
    assert (found.experts, found.loss) == (16, pytest.approx(LAW.loss(1e9, 1e9, 16), rel=1e-4))


def test_experts_need_a_table_of_them(experts):
    with pytest.raises(InputError, match="several numbers"):
        size_model(compute=1e22, experts=8)
    with pytest.raises(InputError, match="one number of experts"):
        size_model(compute=[1e21, 1e22], law=experts)


def accuracy(loss):
    return 0.25 + 0.65 / (1 + (loss / 2.4) ** 9)


@pytest.mark.parametrize("scale", [1, 100])
def test_scores_are_forecast_unless_at_chance(scale):
    (N, D, loss), rng = grid(0.001), np.random.default_rng(1)
    frame = pd.DataFrame({"params": N, "tokens": D, "loss": loss, "easy_bpb": 0.3 * loss})
    frame["easy_acc"] = scale * (accuracy(loss) + rng.normal(0, 0.003, N.size))
    frame["hard_acc"] = scale * (0.25 + rng.normal(0, 0.01, N.size))
    analysis = analyze(frame, resamples=200)
    found = size_model(params=7e10, tokens=2e12, law=analysis)
    [(name, score)], truth = found.scores.items(), accuracy(TRUE.loss(7e10, 2e12))
    assert (name, score.value) == ("easy_acc", pytest.approx(truth, abs=0.015))
    assert score.interval[0] < truth < score.interval[1]
    assert "No forecast for hard_acc" in found._repr_html_() and analysis.laws["scores"].tasks[0].by_task_loss
    assert (
        size_model(compute=[1e22, 1e23], law=analysis)
        .to_frame(intervals=False)
        .easy_acc.is_monotonic_increasing
    )


def test_experts_that_need_long_runs_get_a_law_that_says_so():
    recorded = analyze(read_runs(Path(__file__).parents[2] / "examples" / "experts"), resamples=0)
    assert recorded.experts.values["omega"] > 0 and recorded.residuals(recorded.table.frame)[1].std() < 0.012
    assert "experts-gain" not in [x.code for x in recorded.warnings]
    assert analyze(routed(noise=0.01), resamples=0).experts.values["omega"] == 0


def test_a_law_that_misjudges_the_largest_runs_says_so(experts):
    rows = routed()
    flops = rows.params * rows.tokens
    rows["loss"] *= np.where((flops >= flops.max() / 1.5) & (rows.num_experts == 128), 0.9, 1)
    assert "experts-gain" in [x.code for x in analyze(rows, resamples=0).warnings]
    for sound in experts, analyze(routed(noise=0.01), resamples=0):
        assert "experts-gain" not in [x.code for x in sound.warnings]


def scored(**columns):
    """A score that rises from 25% to about 55%, beside any other columns."""
    N, D, loss = grid(0.001)
    scores = 0.25 + 0.55 / (1 + (loss / loss.min()) ** 8) + np.random.default_rng(0).normal(0, 0.003, N.size)
    frame = pd.DataFrame({"params": N, "tokens": D, "loss": loss, "piqa_acc": scores.round(3)})
    return frame.sort_values("loss", ignore_index=True).assign(**columns)


def far_answer(frame, **reading):
    return size_model(params=7e10, tokens=2e12, law=analyze(read_runs(frame, **reading), resamples=0))


@pytest.mark.parametrize(
    ("rows", "written"),
    [([0], 0), ([0, 1, 2, 3], 0), ([2], 0.25), ([29], 0), ([5], -1), ([20], 1), ([3, 9], "failed")],
)
def test_a_failed_evaluation_is_as_none(rows, written):
    frame = scored()
    broken = frame.piqa_acc.astype(object).mask(frame.index.isin(rows), written)
    found = far_answer(frame.assign(piqa_acc=broken))
    without = far_answer(frame.assign(piqa_acc=frame.piqa_acc.drop(rows)))
    assert found.scores["piqa_acc"].value == pytest.approx(without.scores["piqa_acc"].value)
    assert written == "failed" or f"piqa_acc in row {rows[0] + 1}" in found._repr_html_()


def test_zeros_are_scores_where_a_task_starts_from_nothing():
    found = far_answer(scored(piqa_acc=lambda x: (x.piqa_acc - 0.3).clip(0)))
    assert found.scores and "failed evaluations" not in found._repr_html_()


@pytest.mark.parametrize("spelling", ["{:.1f}%", "{:.1f} %", "**{:.1f}**", "{:.1f} ± 0.4"])
def test_scores_are_read_as_people_write_them(spelling):
    frame = scored()
    found = far_answer(frame.assign(piqa_acc=(100 * frame.piqa_acc).map(spelling.format)))
    assert found.scores["piqa_acc"].value == pytest.approx(far_answer(frame).scores["piqa_acc"].value)


@pytest.mark.parametrize("name", ["grad_acc", "config.gradient_acc", "n_acc", "step_acc"])
@pytest.mark.parametrize("steps", [(16, 8, 4, 2, 1), (12, 6, 3, 2, 1)])
def test_accumulation_is_no_score(name, steps):
    found = far_answer(scored(**{name: np.repeat(steps, 6)}))
    assert list(found.scores) == ["piqa_acc"] and name not in found._repr_html_()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("early", "late", "named"), [(0.225, 0.257, False), (0.38, 0.62, True)])
def test_the_climb_of_early_checkpoints_to_chance_is_no_rise(early, late, named, seed):
    N, D = (x.ravel() for x in np.meshgrid(np.geomspace(7e7, 1e10, 8), np.geomspace(1e8, 3e11, 10)))
    scores = late + (early - late) / (1 + D / 2e9) + np.random.default_rng(seed).normal(0, 0.007, N.size)
    frame = pd.DataFrame({"params": N, "tokens": D, "loss": TRUE.loss(N, D), "mmlu_acc": scores})
    found = far_answer(frame.assign(run=frame.params.astype(str), step=D // 2e6) if named else frame)
    assert not found.scores and "No forecast for mmlu_acc" in found._repr_html_()
