"""`fit_law` judges a table's rows and units as `read_runs` does, and keeps what a law may need."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from isoflop.core import InputError, fit_law, load_law, read_runs

SURFACE = "1.8 + A / params^0.33 + 1500 / tokens^0.36"


def fitted(table, formula=SURFACE, **options):
    return fit_law(formula, table, {"A": (1, 1e5)}, **{"resamples": 0} | options)


def with_rows(rows, *added):
    return pd.concat([rows, *(pd.DataFrame([row]) for row in added)], ignore_index=True)


BAD = {"params": 3e7, "tokens": 3e9, "loss": 9.0}
FAULTS = {
    "crashed": lambda x: with_rows(x.assign(State="finished"), BAD | {"State": "crashed"}),
    "flagged": lambda x: with_rows(x.assign(diverged=False), BAD | {"diverged": True}),
    "ends in NaN": lambda x: with_rows(
        x.assign(run=x.index.astype(str)),
        BAD | {"run": "a"},
        BAD | {"run": "a", "tokens": 4e9, "loss": "nan"},
    ),
    "header again": lambda x: with_rows(x, {name: name for name in x}),
    "summary": lambda x: with_rows(x.assign(name="")[["name", *x]], BAD | {"name": "Average"}),
    "copies": lambda x: pd.concat([x, x[:3]]),
    "forgotten unit": lambda x: with_rows(x, BAD | {"params": 30}),
    "units": lambda x: pd.DataFrame(
        {"N (M)": x.params / 1e6, "Tokens (B)": x.tokens / 1e9, "val/loss": x.loss}
    ),
    "derived": lambda x: x.assign(compute=6 * x.params * x.tokens).drop(columns="tokens"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_fits_the_rows_that_fit_does(grid, fault):
    rows = FAULTS[fault](grid)
    law, table = fitted(rows), read_runs(rows)
    assert law.values["A"] == pytest.approx(400) and law.table.excluded == table.excluded
    assert_allclose(law.table.frame[list(grid)], grid)


def test_a_law_that_takes_no_count_still_leaves_out_failed_runs():
    x = np.arange(1.0, 9)
    rows = pd.DataFrame({"D": x - 3, "loss": 7 + 2 * (x - 3), "status": ["done"] * 7 + ["failed"]})
    assert fitted(rows, "7 + A * D").table.frame.D.tolist() == (x - 3)[:7].tolist()


def test_trials_and_the_columns_of_the_law_stay(grid):
    rows = pd.concat(
        grid.assign(lr=lr, depth=depth, loss=grid.loss * depth + lr) for lr in (0.1, 0.2) for depth in (1, 2)
    )
    law = fitted(rows, f"({SURFACE}) * depth + lr")
    assert len(law.table.frame) == len(rows) and law.values["A"] == pytest.approx(400)
    with pytest.raises(InputError, match="Column 'depth' tells them apart"):
        fitted(rows)
    assert len(fitted(rows, where="depth=*").table.frame) == len(rows)


def test_a_run_table_is_not_judged_again(grid):
    rows = pd.concat(grid.assign(dataset=x, status="running", loss=grid.loss + len(x)) for x in ("a", "bb"))
    assert len(fitted(read_runs(rows, where=["dataset=*", "status=*"])).table.frame) == len(rows)


def test_a_unit_is_undone_for_a_count_and_not_for_a_column_that_the_formula_names(grid, tmp_path):
    rows = grid.assign(size_m=grid.params / 1e6).drop(columns="params").rename(columns={"size_m": "params_m"})
    fitted(rows, columns={"params": "params_m"}).save(tmp_path / "law.json")
    law = load_law(tmp_path)
    assert_allclose([law.predict(rows), law.predict(grid)], [grid.loss] * 2)
    assert fitted(rows, SURFACE.replace("params", "(params_m * 1e6)")).values["A"] == pytest.approx(400)


def test_a_perplexity_that_is_named_is_predicted_as_it_stands(grid):
    rows = grid.assign(ppl=np.exp(grid.loss)).drop(columns="loss")
    for law in fitted(rows), fitted(rows, f"exp({SURFACE})", loss="ppl"):
        assert law.values["A"] == pytest.approx(400)


def test_checkpoints_stay_and_are_resampled_by_run(grid):
    log = grid.assign(run=grid.params.astype(str), step=grid.tokens / 1e5)
    law = fitted(log, resamples=20)
    assert (len(law.table.frame), law.resampling) == (24, "runs") and "checkpoints" in law.warnings
    assert len(fitted(log, checkpoints="final").table.frame) == 6
    assert len(fitted(log.drop(columns="tokens"), "A / params^0.3", checkpoints="final").table.frame) == 6


def test_unique_tokens_come_from_epochs(grid):
    law = fitted(grid.assign(epochs=grid.tokens / 1e9), "A / unique_tokens^0.3")
    assert_allclose(law.table.frame.unique_tokens, grid.tokens.clip(upper=1e9))


def test_two_sizes_keep_their_own_columns(grid):
    rows = grid.rename(columns={"params": "params_active"}).assign(params_all=8 * grid.params)
    columns = {"N_active": "params_active", "N_total": "params_all"}
    frame = fitted(rows, "A / (N_active * N_total)^0.1", columns=columns).table.frame
    assert_allclose([frame.N_active, frame.N_total / 8], [grid.params] * 2)
