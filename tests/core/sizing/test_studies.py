"""Sizing from each kind of study, and from valleys."""

import shlex
from dataclasses import astuple, replace

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from isoflop.core import (
    PRESETS,
    Architecture,
    Hardware,
    InputError,
    Rate,
    RepeatedLaw,
    advise,
    analyze,
    read_runs,
    size_model,
)
from isoflop.core.models.architecture import addition_gpt
from isoflop.core.sizing import wording as words
from tests.core.sizing import synthetic


def flags_of(build):
    parts = shlex.split(build.command)
    return dict(zip(parts[2::2], parts[3::2], strict=True))


@pytest.mark.parametrize(
    ("data", "variant"),
    [
        ("addition", {"digits": 3}),
        ("stdlib", {"experts": 8, "top_k": 2, "capacity": 1.5}),
        ("addition", {"digits": 3, "experts": 4, "top_k": 1, "capacity": 1.25}),
    ],
)
def test_the_nearest_model_is_of_the_studys_own_kind(data, variant):
    analysis = analyze(synthetic.study_rows(data=data, **variant), resamples=0)
    answer = size_model(compute=3e13, law=analysis)
    for build in answer.build, advise(analysis).build:
        model, flags = build.architecture, flags_of(build)
        routing = {name: value for name, value in variant.items() if name != "digits"}
        task = addition_gpt(3) if "digits" in variant else {}
        assert model == Architecture(model.size, 256, 64, **routing, **task)
        assert build.tokens * model.flops_per_token == pytest.approx(3e13, rel=1e-3)
        assert {name: float(flags[f"--{name.replace('_', '-')}"]) for name in variant} == variant
        assert ("--block-size" in flags) == (data != "addition")
    assert (answer.train_flops == pytest.approx(6 * answer.params * answer.tokens)) == (data == "addition")
    assert ("active" in " ".join(words.answer_table(answer).notes)) == ("experts" in variant)


def test_a_study_of_models_that_we_cannot_build_gets_none():
    rows = synthetic.study_rows()
    analysis = analyze(rows.assign(params=rows.params + 7, model="mine"), resamples=0)
    assert size_model(compute=1e19, law=analysis).build is None
    assert advise(analysis).build is None


def test_the_command_keeps_the_schedule():
    rows = synthetic.study_rows().assign(schedule="wsd", cooldown=0.2)
    assert advise(analyze(rows, resamples=0)).build.command.endswith("--schedule wsd --cooldown 0.2")


def test_a_capped_study_is_advised_for_its_largest_cap_unless_it_has_more_data():
    rows, law = synthetic.study_rows(noise=0), RepeatedLaw(synthetic.SMALL)
    capped = [
        rows.assign(run=rows.run + str(U), unique_tokens=U, epochs=rows.tokens / U).assign(
            loss=law.loss(rows.params, rows.tokens, rows.tokens.clip(upper=U))
        )
        for U in (2e5, 1e6)
    ]
    advice = advise(analyze(pd.concat(capped), resamples=0))
    assert (advice.unique_tokens, flags_of(advice.build)["--unique-tokens"]) == (1e6, "1000000")
    assert "outruns-corpus" not in advice.warnings

    analysis = analyze(pd.concat([rows, *capped]), resamples=0)
    advice = advise(analysis)
    assert advice.unique_tokens is None and "--unique-tokens" not in flags_of(advice.build)
    assert advice.best.params == size_model(compute=advice.flops, law=analysis).params
    assert size_model(compute=1e13, unique_tokens=1e6, law=analysis).basis.approach == "repeated"


def test_a_fit_without_embeddings_sizes_without_them_and_says_so():
    analysis = analyze(read_runs(synthetic.study_rows(), count="non-embedding"), resamples=0)
    answer = size_model(compute=3e13, law=analysis)
    model = answer.build.architecture
    per_token = model.flops_per_token - 6 * model.embedding_params
    assert answer.build.tokens * per_token == pytest.approx(3e13, rel=1e-3)
    assert answer.to_dict()["law"]["count"] == "non-embedding"
    assert words.answer_table(answer).rows[0][0] == "Non-embedding parameters"
    assert "leave out the embeddings" in advise(analysis).warnings[-1].message


def test_exact_valleys_give_back_the_law():
    analysis = analyze(synthetic.table_rows(noise=0), resamples=0)
    exact = analysis.frontiers["surface"]
    analysis = replace(analysis, isoflop=replace(analysis.isoflop, a=exact.a, intercept=exact.intercept))
    law = size_model(compute=1e24, law=analysis, approach="isoflop").basis.law.as_surface()
    assert_allclose(astuple(law), astuple(PRESETS["epoch"]), rtol=1e-4)


def test_valleys_size_a_model_with_no_surface():
    analysis = replace(synthetic.table(), surface=None)
    answer = size_model(compute=[1e22, 1e25], law=analysis, approach="isoflop")
    assert_allclose(answer.params, analysis.isoflop.params([1e22, 1e25]), rtol=1e-9)
    assert answer.loss[0] == pytest.approx(size_model(compute=1e22).loss, rel=0.02)
    for options, message in [
        ({"law": analysis, "approach": "surface"}, "no surface"),
        ({"approach": "isoflop"}, "your own"),
    ]:
        with pytest.raises(InputError, match=message):
            size_model(compute=1e22, **options)


def test_a_budget_that_serves_names_the_question_for_training_alone():
    answer = size_model(gpu_hours=1000, inference_tokens=1e11, hardware=Hardware(Rate(1e15, 0.5)))
    assert "`match_compute=1.8e+21`" in " ".join(words.answer_table(answer).notes)
