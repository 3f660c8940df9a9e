import numpy as np
import pytest

from isoflop.core import InputError
from isoflop.trainer import Study, load_study
from isoflop.trainer.data.split import Split
from isoflop.trainer.study.design import Design
from isoflop.trainer.study.grid import DataSummary


@pytest.mark.parametrize("seed", range(5))
def test_a_cap_repeats_the_first_windows_of_the_uncapped_run_in_new_orders(seed):
    unique = int(np.random.default_rng(seed).integers(20, 300))
    capped, whole = Split(9000, 8, 30, 8 * unique), Split(9000, 8, 30)
    epochs = capped.training(0, 6 * unique, seed).reshape(6, unique)
    assert epochs[0].tolist() == whole.training(0, unique, seed).tolist()
    assert all(sorted(epoch) == sorted(epochs[0]) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 6 and capped.epochs(48 * unique) == 6
    assert capped.held_out().tolist() == whole.held_out().tolist()


def cells(**settings):
    study = Study(budgets=[1e10, 1e11], sizes="16/1/1", lr=0.01, block_size=64, **settings)
    return sorted((e.cell for e in Design(study, DataSummary(256, 10**7)).wanted({})), key=lambda c: c.tokens)


def test_a_cap_makes_new_cells_only_where_it_is_met():
    short, long = cells()
    assert [(c.tokens, c.unique_tokens) for c in cells(unique_tokens="1M")] == [
        (short.tokens, None),
        (long.tokens, 10**6),
    ]
    assert set(cells(unique_tokens="1M,all")) == {short, long, *cells(unique_tokens="1M")}
    assert cells(unique_tokens="1B") == [short, long]
    with pytest.raises(InputError, match="less than one context"):
        cells(unique_tokens=20)


def test_the_built_in_study_goes_well_past_four_epochs_and_says_so():
    design = Design(load_study("repeated-data", lr=1e-3), DataSummary(256, 2 * 10**9))
    notes = []
    assert {e.cell.unique_tokens for e in design.wanted({}, notes.append)} == {None, 20 * 10**6}
    assert any("81.9 epochs" in note for note in notes)
    assert Study(**design.study.settings()) == design.study
