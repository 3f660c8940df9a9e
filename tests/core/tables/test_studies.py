"""The columns that the addition, experts, embeddings, WSD and repeated-data studies add."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from isoflop.core import InputError, read_runs, write_csv

QUICK = Path(__file__).parents[2] / "stored" / "0.2.0" / "quick"
BLANK = ("digits", "accuracy", "experts", "top_k", "total_params", "dropped", "unique_tokens", "trunk")


@pytest.fixture
def runs():
    rows = pd.read_csv(QUICK / "runs.csv")
    return rows.assign(**dict.fromkeys(BLANK), schedule="cosine", embedding_params=256 * rows.d_model)


def save(folder, runs):
    """With a curve of four points for each run, which ends on its loss."""
    points = [
        runs.assign(tokens=runs.tokens * k / 4, flops=runs.flops * k / 4, loss=runs.loss + 4 - k)
        for k in range(1, 5)
    ]
    write_csv(runs, folder / "runs.csv")
    write_csv(pd.concat(points)[["run", "params", "tokens", "flops", "loss"]], folder / "curves.csv")
    return folder


def test_blank_columns_change_nothing(tmp_path, runs):
    table, before = read_runs(save(tmp_path, runs)), read_runs(QUICK)
    pd.testing.assert_frame_equal(table.frame[list(before.frame)], before.frame)
    assert not set(BLANK) & set(table.frame)
    assert table.notices == ()


def test_a_sparse_study_is_read_by_its_active_parameters(tmp_path, runs):
    table = read_runs(
        save(tmp_path, runs.assign(experts=8, top_k=2, total_params=3 * runs.params, dropped=0.1))
    )
    assert table.frame.params.tolist() == runs.params.tolist()
    assert table.frame.total_params.tolist() == (3 * runs.params).tolist()
    assert table.notices == ()


def test_caps_are_neither_trials_nor_experiments(tmp_path, runs):
    caps = [runs.assign(unique_tokens=cap, run=runs.run + str(cap), lr=cap / 1e7) for cap in (1e4, 1e5)]
    table = read_runs(save(tmp_path, pd.concat([runs, *caps])))
    assert table.frame.unique_tokens.tolist() == [*runs.tokens, *[1e4] * 18, *[1e5] * 18]
    assert (table.curves.unique_tokens == 1e4).sum() == 4 * 18
    assert table.notices == table.excluded == ()


def test_branches_keep_their_trunk(tmp_path, runs, sweep):
    table = read_runs(save(tmp_path, runs.assign(schedule="wsd", trunk=runs["size"] + runs.seed.astype(str))))
    assert (table.frame.run.nunique(), table.frame.trunk.nunique(), table.curves.trunk.nunique()) == (
        18,
        8,
        8,
    )
    own = read_runs(sweep.assign(Trunk=["007", "007", "b", None] * 3)).frame
    assert own.trunk[:4].tolist() == ["007", "007", "b", "row 4"]


@pytest.mark.parametrize(("column", "value"), [("digits", 6), ("schedule", "wsd")])
@pytest.mark.parametrize("rows", [2, 18])
def test_studies_of_two_kinds_are_a_mixture(tmp_path, runs, column, value, rows):
    other = runs[:rows].assign(**{column: value}, params=runs.params + 1)
    folders = [save(tmp_path / "a", runs[:rows]), save(tmp_path / "b", other)]
    with pytest.raises(InputError, match=f"2 experiments.*'{column}'"):
        read_runs(folders)
    assert read_runs(folders, where={column: value}).frame.params.tolist() == other.params.tolist()


def test_a_study_that_did_not_record_its_corpus_joins_one_that_did(tmp_path, runs):
    a, b = (save(tmp_path / x, runs.assign(corpus=x, seed=runs.seed + ord(x))) for x in "ab")
    assert len(read_runs([QUICK, a]).frame) == 36
    with pytest.raises(InputError, match="'corpus'"):
        read_runs([QUICK, a, b])


def test_a_folder_with_no_schedule_is_a_shard_of_a_cosine_study(tmp_path, runs):
    assert len(read_runs([QUICK, save(tmp_path, runs)]).frame) == 18


def test_a_solved_task_ends_the_curves_and_crowns_no_worse_run(tmp_path, runs, read):
    solved = runs.assign(data="addition", digits=2, loss=np.where(runs.index == 15, 0, runs.loss))
    table = read_runs(save(tmp_path, solved))
    assert [(e.row, e.reason[:12]) for e in table.excluded] == [(16, "loss is zero")]
    assert table.curves.loss[table.curves.run == runs.run[15]].tolist() == [3, 2, 1]
    assert read_runs(tmp_path, min_loss=1.5).curves.flops.max() < 0.75 * runs.flops[15]
    assert read("N,D,lr,loss\n1e7,1e9,1,0\n1e7,1e9,2,0.5\n1e7,2e9,1,0.25").frame.loss.tolist() == [0.25]


def test_a_study_without_embeddings(tmp_path, runs):
    for folder in QUICK, save(tmp_path, runs):
        table = read_runs(folder, count="non-embedding")
        params = runs.params - 256 * runs.d_model
        per_token = dict(zip(runs.run, 6 * params + 6 * runs.n_layer * 64 * runs.d_model, strict=True))
        assert table.frame.params.tolist() == params.tolist()
        assert set(table.curves.params) == set(params)
        for rows in table.frame, table.curves:
            assert_allclose(rows.flops / rows.tokens, rows.run.map(per_token), rtol=1e-12)
        assert "budget" not in table.frame
        assert (table.source["count"], table.source["recounted"]) == ("non-embedding", True)
    table = read_runs(QUICK, count="all")
    assert table.frame.equals(read_runs(QUICK).frame)
    assert (table.source["count"], table.source["recounted"]) == ("all", False)


@pytest.mark.parametrize(
    "headers",
    [
        {"params_total": "all", "params_no_embed": "body"},
        {"params": "all", "Params (w/o embeddings)": "body"},
        {"params": "body", "params incl. embeddings": "all"},
        {"N": "all", "Embedding params": "table"},
        {"N_nonemb": "body", "n_params_embedding": "table"},
    ],
    ids=",".join,
)
@pytest.mark.parametrize("flops_by", [None, "all", "body"])
def test_any_two_counts_give_either(sweep, headers, flops_by):
    counts = {"all": sweep.params, "table": 900 * sweep.params**0.5}
    counts["body"] = counts["all"] - counts["table"]
    rows = sweep[["tokens", "loss"]].assign(**{name: counts[kind] for name, kind in headers.items()})
    if flops_by:
        rows["flops"] = 6 * counts[flops_by] * sweep.tokens
    for count, kind in ("all", "all"), ("non-embedding", "body"):
        frame = read_runs(rows, count=count).frame
        assert_allclose(frame.params, counts[kind], rtol=1e-12)
        assert_allclose(frame.flops, 6 * counts[kind] * sweep.tokens, rtol=1e-12)


def test_a_count_that_the_table_cannot_give_is_refused(sweep, runs):
    body = sweep.rename(columns={"params": "params_no_embed"})
    assert read_runs(body).source["count"] == "non-embedding"
    for rows, count, message in [
        (sweep, "non-embedding", "needs the size of the embeddings"),
        (body, "all", "needs the size of the embeddings"),
        (runs.assign(model="mine", embedding_params=None), "non-embedding", "needs the size"),
        (sweep.assign(embedding_params=1e9), "non-embedding", "more than all"),
        (body.assign(params=2 * sweep.params).drop(columns="tokens"), "all", "Say which with `params`"),
        (sweep, "kaplan", "all or non-embedding"),
    ]:
        with pytest.raises(InputError, match=message):
            read_runs(rows, count=count)


def test_two_shapes_of_one_size_do_not_make_a_study_unreadable(runs):
    other = runs.assign(run=runs.run + "b", n_head=2 * runs.n_head, loss=1.05 * runs.loss)
    assert len(read_runs(pd.concat([runs, other])).frame) == 36


def test_widths_that_each_have_several_depths_are_one_experiment(runs):
    deeper = runs.assign(run=runs.run + "b", n_layer=3, params=3 * runs.params, flops=3 * runs.flops)
    assert len(read_runs(pd.concat([runs, deeper])).frame) == 36


def test_an_added_loss_is_pointed_out_and_not_taken(runs):
    table = read_runs(runs.assign(val_loss=runs.loss + 1))
    assert table.frame.loss.tolist() == runs.loss.tolist()
    assert [(notice.code, "'val_loss'" in notice.message) for notice in table.notices] == [
        ("other-columns", True)
    ]


def test_the_budgets_of_a_tiny_study_are_used(tmp_path, runs):
    tiny = runs.assign(**{name: runs[name] / 1000 for name in ("tokens", "flops", "budget")})
    table = read_runs(save(tmp_path, tiny))
    assert tiny.budget.median() < 1e9 and table.frame.budget.tolist() == tiny.budget.tolist()
    assert "budget" not in [notice.code for notice in table.notices]


def test_a_studys_contexts_are_named_and_never_refused(tmp_path, runs):
    longer = runs.budget == runs.budget.max()
    mixed = runs.assign(block_size=np.where(longer, 256, 64), loss=runs.loss * np.where(longer, 0.9, 1))
    [notice] = read_runs(save(tmp_path, mixed)).notices
    assert notice.code == "mixed-setting" and "'block_size'" in notice.message
