import json

import numpy as np
import pandas as pd
import pytest

from isoflop.core import InputError, read_runs
from isoflop.core.raw.headers import read_header

MEASURES = ["params", "tokens", "flops", "loss"]
NAMES = {
    "params": "N|n_params|numParams|NUMPARAMS|# Parameters|Parameter(s)|"
    "Model Size|parameter_count|model/num_parameters|N_nonemb|params (w/o embeddings)|size",
    "tokens": "D|t|Training Tokens|tokens_seen|"
    "throughput/total_tokens|train/num_input_tokens_seen|ntokens|token_budget|dataset size",
    "flops": "C|compute|Training FLOP|total_flops|"
    "train/total_flos|compute/flops|compute_budget|budget|FLOP(s)",
    "loss": "L|val_loss|eval/loss|Validation Loss|"
    "finalLoss|Loss (nats/token)|nll|cross_entropy|eval/paloma/macro_loss",
}


def notice(table, code):
    (message,) = [notice.message for notice in table.notices if notice.code == code]
    return message


@pytest.mark.parametrize(
    ("role", "name"), [(role, name) for role in NAMES for name in NAMES[role].split("|")]
)
def test_ordinary_names_are_recognised(sweep, role, name):
    table = read_runs(sweep.rename(columns={role: name}))
    assert table.source["columns"][role] == name
    pd.testing.assert_frame_equal(table.frame[MEASURES], sweep)


@pytest.mark.parametrize(
    "name",
    [
        *(
            "Tokens/Params",
            "D/N",
            "tokens_per_param",
            "tokens/s",
            "tok/sec",
            "tokens_per_step",
            "batch_tokens",
        ),
        *(
            "warmup_tokens",
            "eval_tokens",
            "flops_per_token",
            "TFLOP/s",
            "TFLOPs/GPU",
            "peak_flops",
            "loss_scale",
        ),
        *("loss_std", "run - loss__MIN", "param_norm", "n_layer", "n_embed", "d_model"),
        *("vocab_size", "hparams", "tokenizer", "compute_hours"),
    ],
)
def test_lookalikes_are_not(name):
    assert read_header(name).role is None


def test_symbols_count_only_where_their_values_fit(sweep):
    shapes = sweep.rename(columns={"params": "n_params", "loss": "val_loss", "tokens": "train_tokens"})
    table = read_runs(shapes.assign(d=1024, L=12, n=3, t=86400.5, **{"params.lr": 0.01}))
    pd.testing.assert_frame_equal(table.frame[MEASURES], sweep)
    assert table.notices == ()


@pytest.mark.parametrize(
    ("absent", "formula"), [("params", "N = C/(6D)"), ("tokens", "D = C/(6N)"), ("flops", "C = 6ND")]
)
def test_any_two_counts_give_the_third(sweep, absent, formula):
    table = read_runs(sweep.drop(columns=absent))
    np.testing.assert_allclose(table.frame[absent], sweep[absent], rtol=1e-15)
    assert formula in notice(table, "derived")


def test_one_count_is_not_enough_where_another_varies(sweep):
    with pytest.raises(InputError, match=r"only parameters.*`tokens` or `flops`"):
        read_runs(sweep[["params", "loss"]])


@pytest.mark.parametrize("flops", [7.5e14, 1.9e15])
def test_given_flops_are_kept(read, flops):
    table = read(f"N,D,C,loss\n1e6,1e8,{flops},3.5")
    assert table.frame.flops.tolist() == [flops]
    assert table.notices == ()


def test_gaps_are_filled_as_the_other_rows_count(sweep):
    sweep["flops"] *= 1.25
    table = read_runs(sweep.assign(flops=sweep.flops.mask(sweep.index == 3)))
    np.testing.assert_allclose(table.frame.flops, sweep.flops)
    assert "C = 7.5ND" in notice(table, "derived")


@pytest.mark.parametrize(
    ("role", "name", "scale"),
    [
        ("flops", "throughput/total_gflops", 1e9),
        ("flops", "Compute (PF-days)", 8.64e19),
        ("flops", "petaflop/s-days", 8.64e19),
        ("flops", "pfdays", 8.64e19),
        ("flops", "C (ExaFLOPs)", 1e18),
        ("flops", "PFLOPs (1e15)", 1e15),
        ("flops", "FLOPs ×10¹⁸", 1e18),
        ("params", "Params (M)", 1e6),
        ("params", "N [millions]", 1e6),
        ("params", "params_b", 1e9),
        ("tokens", "Tokens (B)", 1e9),
        ("tokens", "tokens / 10^9", 1e9),
        ("tokens", "D (T)", 1e12),
    ],
)
def test_units_in_the_header_are_converted(sweep, role, name, scale):
    table = read_runs(sweep.drop(columns=role).assign(**{name: sweep[role] / scale}))
    np.testing.assert_allclose(table.frame[role], sweep[role], rtol=1e-15)
    assert name in notice(table, "converted")


def test_a_cell_with_its_own_unit_is_not_scaled_twice(read):
    assert read("Params (M),tokens,loss\n125,1e9,3\n1.3B,1e9,2").frame.params.tolist() == [125e6, 1.3e9]


@pytest.mark.parametrize(("name", "scale", "unit"), [("compute", 1e9, "GFLOPs"), ("C", 8.64e19, "PF-days")])
def test_unlabelled_units_name_the_mismatch_and_the_remedies_work(sweep, name, scale, unit):
    frame = sweep.drop(columns="flops").assign(**{name: sweep.flops / scale})
    with pytest.raises(InputError, match=f"'{name}' does not match 6ND.*{unit}"):
        read_runs(frame)
    for flops in (f"{name}*{scale}", "none"):
        np.testing.assert_allclose(read_runs(frame, flops=flops).frame.flops, sweep.flops)


def test_a_mismatch_that_counting_could_explain_is_a_warning(sweep):
    assert "0.333 times" in notice(read_runs(sweep.assign(flops=sweep.flops / 3)), "flops-mismatch")
    sweep.loc[4, "flops"] *= 1000
    assert "rows 5" in notice(read_runs(sweep), "flops-mismatch")


def test_rivals_are_listed_with_their_flag(sweep):
    sizes = sweep.rename(columns={"params": "params_total"}).assign(params_no_embed=sweep.params * 0.8)
    with pytest.raises(InputError, match=r"'params_total', 'params_no_embed'.*`params="):
        read_runs(sizes)
    assert read_runs(sizes, params="PARAMS_NO_EMBED").frame.params[0] == 8e6
    with pytest.raises(InputError, match=r"'val_loss', 'test_loss'.*`loss="):
        read_runs(sweep.rename(columns={"loss": "val_loss"}).assign(test_loss=sweep.loss - 0.1))
    with pytest.raises(InputError, match="'loss #4', 'loss #5'"):
        read_runs(pd.concat([sweep, sweep.loss + 1], axis=1))


def test_the_exact_name_wins_and_says_so(sweep):
    table = read_runs(sweep.assign(train_loss=sweep.loss - 0.1))
    assert table.frame.loss.equals(sweep.loss)
    assert "'train_loss'" in notice(table, "other-columns")


def test_a_loss_and_its_perplexity_are_no_rivals(sweep):
    frame = sweep.assign(val_ppl=np.exp(sweep.loss).round(2), val_loss=sweep.loss).drop(columns="loss")
    assert read_runs(frame).frame.loss.equals(sweep.loss)


def test_perplexity_becomes_its_logarithm(sweep):
    table = read_runs(sweep.assign(Perplexity=np.exp(sweep.loss)).drop(columns="loss"))
    np.testing.assert_allclose(table.frame.loss, sweep.loss)
    assert table.loss_unit == "nats per token"


@pytest.mark.parametrize("name", ["val_bpb", "Bits per byte", "loss (bits/byte)"])
def test_bits_per_byte_stay_and_are_labelled(sweep, name):
    table = read_runs(sweep.rename(columns={"loss": name}))
    assert table.frame.loss.equals(sweep.loss)
    assert table.loss_unit == "bits per byte"


@pytest.mark.parametrize("change", [np.log10, np.log, lambda params: params / 1e6])
@pytest.mark.parametrize("other", [["tokens"], ["flops"], ["tokens", "flops"]])
def test_values_that_cannot_be_counts_are_named(sweep, change, other):
    table = read_runs(sweep.assign(params=change(sweep.params))[["params", *other, "loss"]])
    assert not table.counts
    assert "Column 'params'" in notice(table, "not-counts")


def test_tokens_derived_from_unlabelled_units_are_not_counts(sweep):
    table = read_runs(sweep.assign(flops=sweep.flops / 1e9).drop(columns="tokens"))
    assert not table.counts
    assert "'flops'" in notice(table, "not-counts")


def test_labelled_logarithms_are_undone(sweep):
    table = read_runs(
        pd.DataFrame({"log10(N)": np.log10(sweep.params), "ln_D": np.log(sweep.tokens), "L": sweep.loss})
    )
    np.testing.assert_allclose(table.frame[MEASURES], sweep)
    assert table.counts


def test_flags_name_any_column_or_a_product(read):
    text = "Sweep\nweights_x,iters,rows,score\n1e7,100,32,3.5\n2e7,300,64,3.25"
    table = read(text, params="weights_x", tokens="iters * rows * 2K", loss="score")
    assert table.frame.tokens.tolist() == [6.4e6, 38.4e6]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"loss": "lose"}, "`loss`: there is no column 'lose'. The columns are 'params'"),
        ({"run": "id"}, "`run`: there is no column"),
        ({"tokens": "steps*5"}, "`tokens`: there is no column 'steps'"),
        ({"params": "note"}, "`params`: column 'note' holds text"),
        ({"params": "tokens", "tokens": "tokens"}, "`params` and `tokens` both name"),
    ],
)
def test_a_wrong_flag_is_named(sweep, flags, cause):
    with pytest.raises(InputError, match=cause):
        read_runs(sweep.assign(note="fine"), **flags)


def test_a_budget_is_not_the_flops_of_a_checkpoint(curves):
    table = read_runs(curves.assign(budget=6e9 * curves.params))
    assert table.frame.flops.equals(6 * curves.params * curves.tokens)


def test_the_source_is_recorded_as_json(sweep):
    source = read_runs(sweep, where={"flops": [np.float64(6e16), "6e17"]}, max_loss=np.float32(9)).source
    assert json.loads(json.dumps(source, allow_nan=False)) == source
    assert source["filters"] == {"where": {"flops": ["6e+16", "6e17"]}, "min_loss": None, "max_loss": 9}
    assert source["sha256"] != read_runs(sweep).source["sha256"]


@pytest.mark.parametrize("training", ["loss", "train_loss", "train/loss", "L"])
@pytest.mark.parametrize("held_out", ["val_loss", "eval/loss", "Test Loss", "loss_heldout"])
def test_a_held_out_loss_beats_a_training_loss(sweep, training, held_out):
    table = read_runs(sweep.rename(columns={"loss": held_out}).assign(**{training: sweep.loss * 0.9}))
    assert table.frame.loss.equals(sweep.loss)
    assert repr(training) in notice(table, "other-columns")


def test_a_held_out_loss_wins_in_a_log_that_seldom_has_it_but_not_where_most_runs_lack_it(curves, sweep):
    log = curves.assign(step=curves.tokens / 1e6, val_loss=(curves.loss + 1).where(curves.index % 5 == 4))
    assert read_runs(log).frame.loss.tolist() == log.val_loss.dropna().tolist()
    assert read_runs(sweep.assign(val_loss=sweep.loss.where(sweep.index < 2) + 1)).frame.loss.equals(
        sweep.loss
    )


def test_a_nearly_empty_column_loses_to_a_full_one_or_is_named(sweep):
    sparse = sweep.assign(params=(sweep.params / 2).where(sweep.index < 2)).drop(columns="flops")
    assert read_runs(sparse.assign(N=sweep.params)).frame.params.equals(sweep.params)
    with pytest.raises(InputError, match="column 'Params', which is blank in 10 of the 12 rows"):
        read_runs(sparse.rename(columns={"params": "Params"}))


def test_a_blank_cell_is_reported_with_its_column(sweep):
    rows = sweep[["params", "loss"]].assign(compute=sweep.flops.mask(sweep.index == 3))
    assert read_runs(rows).excluded[0].reason == "flops (from 'compute') is blank or NaN"


def test_counts_may_be_formulas(sweep):
    rows = sweep[["tokens", "loss"]].assign(a=sweep.params / 4, b=sweep.params * 0.75, x=2 * sweep.params)
    rows["name"] = [f"gpt2-{size / 1e6:g}M-v3" for size in sweep.params]
    for formula in "a+b", "a + 3*a", "x - a - b", "x*5e-1", "a*4e+0", "name:-{}-", "name:gpt2-{}":
        np.testing.assert_allclose(read_runs(rows, params=formula).frame.params, sweep.params)
    assert read_runs(sweep[:3][["tokens", "loss"]], params="10M").frame.flops.equals(sweep.flops[:3])
    with pytest.raises(InputError, match="matches no 'name'"):
        read_runs(rows, params="name:llama-{}")


@pytest.mark.parametrize("role", ["params", "tokens", "flops"])
def test_a_loss_against_one_count_is_read(role):
    count = 10.0 ** np.arange(10, 15)
    rows = pd.DataFrame({role: count, "loss": 2 + 400 / count**0.3, "n_layer": range(5), "hours": 1.5})
    table = read_runs(rows)
    assert table.frame[[role, "loss"]].equals(rows[[role, "loss"]])
    assert table.frame[MEASURES].isna().all().sum() == 2
    assert table.counts
    assert [notice.code for notice in table.notices] == ["one-count"]
