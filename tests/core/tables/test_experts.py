"""Tables whose runs have different numbers of experts."""

from pathlib import Path

import pandas as pd
import pytest

from isoflop.core import InputError, read_runs, write_csv
from isoflop.core.models.family import family_of

QUICK = Path(__file__).parents[2] / "stored" / "0.2.0" / "quick"


def mixture(grid, column, counts=(1, 8, 64)):
    return pd.concat([grid.assign(**{column: x}, loss=grid.loss / (x or 1) ** 0.03) for x in counts])


@pytest.mark.parametrize("column", ["experts", "num_experts", "n_experts", "config.num_local_experts"])
def test_counts_are_read(grid, column):
    table = read_runs(mixture(grid, column))
    assert table.frame.experts.tolist() == [1] * 24 + [8] * 24 + [64] * 24
    assert [notice.code for notice in table.notices] == ["derived"]


class TestWithExperts:
    def test_counts_are_neither_seeds_nor_trials(self, grid):
        frame = mixture(grid, "experts").assign(lr=lambda x: 0.01 / x.experts)
        table = read_runs(pd.concat([frame, frame.assign(lr=1.0, loss=frame.loss + 1)]))
        assert table.frame.loss.tolist() == frame.loss.tolist()

    def test_a_dense_model_has_one_and_may_say_so(self, grid):
        frame = mixture(grid, "experts", (None, 8)).assign(arch=["dense"] * 24 + ["moe"] * 24)
        assert read_runs(frame).frame.experts.tolist() == [1] * 24 + [8] * 24

    def test_sizes_alone(self, grid):
        frame = mixture(grid[:6], "experts").drop(columns="tokens")
        assert len(read_runs(frame).frame) == 18

    def test_other_mixtures_are_still_refused(self, grid):
        with pytest.raises(InputError, match=r"experiments.*'experts'"):
            read_runs(mixture(grid, "experts", (0.5, 2.5)))
        with pytest.raises(InputError, match=r"experiments.*'dataset'"):
            read_runs(mixture(grid, "experts", (1, 8)).assign(dataset=["c4"] * 24 + ["pile"] * 24))

    def test_a_study_may_vary_its_experts_and_not_its_routing(self, tmp_path):
        runs = pd.read_csv(QUICK / "runs.csv")
        kinds = [runs.assign(experts=x, top_k=2, total_params=x * runs.params) for x in (4, 8)]
        write_csv(pd.concat([runs, *kinds]), tmp_path / "runs.csv")
        assert read_runs(tmp_path).frame.experts.tolist() == [1] * 18 + [4] * 18 + [8] * 18
        write_csv(pd.concat([kinds[0], kinds[1].assign(top_k=1)]), tmp_path / "runs.csv")
        with pytest.raises(InputError, match=r"experiments.*'top_k'"):
            read_runs(tmp_path)


@pytest.mark.parametrize(("experts", "variant"), [(1, {}), (4, {"experts": 4, "top_k": 2, "capacity": 2})])
def test_one_count_of_a_study_has_models_to_build(experts, variant):
    table = read_runs(Path(__file__).parents[3] / "examples" / "experts", where={"experts": experts})
    family = family_of(table)
    assert family.variant(family.models[0]) == variant


def test_the_plain_name_wins_over_a_rival(grid):
    table = read_runs(mixture(grid, "experts").assign(num_local_experts=2))
    assert table.frame.experts.tolist() == [1] * 24 + [8] * 24 + [64] * 24
