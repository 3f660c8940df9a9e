from dataclasses import replace

import pytest

from isoflop.core import read_runs
from isoflop.trainer import Study
from isoflop.trainer.cell import spent_flops, waiting
from isoflop.trainer.engine.device import choose_backend, describe
from isoflop.trainer.engine.loop import Run
from isoflop.trainer.machine import Placement
from isoflop.trainer.runners.workers import LocalRunner
from isoflop.trainer.study.folder import Folder
from isoflop.trainer.study.sweep import Sweep

CPU = describe("cpu")


def alone(cell, corpus):
    return Run(cell, corpus, CPU, choose_backend(cell, CPU))


def test_the_rate_warms_up_holds_and_falls_to_zero(make_cell):
    cell = make_cell(steps=45, lr=0.01, warmup=2, schedule="wsd")
    falling = [0.001 * n for n in range(9, 0, -1)]
    assert [cell.rate(step) for step in range(45)] == pytest.approx([0.005] + [0.01] * 35 + falling)


def test_lengths_share_a_trunk_and_nothing_else_does(make_cell):
    short, middle, long = (make_cell(steps=steps, schedule="wsd") for steps in (500, 1000, 10_000))
    others = [
        replace(short, seed=1),
        replace(short, lr=1e-4),
        make_cell(steps=24, schedule="wsd"),
        make_cell(),
    ]
    assert short.trunk == long.trunk and len({cell.trunk for cell in [short, *others]}) == 5
    assert spent_flops([long, short, middle]) == pytest.approx((100 + 200 + 10_000) * short.step_flops)
    cells = [long, short, middle, *others]
    held = [waiting(cells, lambda _, grown=grown: grown) for grown in (0, 400, 800)]
    assert held == [{middle.id, long.id}, {long.id}, set()]


def test_a_branch_resumes_on_either_side_of_its_fork_and_lends_only_its_trunk(make_cell, corpus, caplog):
    cell, checkpoints = make_cell(steps=650, schedule="wsd"), []
    loss = alone(cell, corpus).train(lambda _: None, checkpoints.append, checkpoint_seconds=0).loss
    for checkpoint in (checkpoints[2], checkpoints[-1]):
        run = alone(cell, corpus)
        run.resume(checkpoint)
        assert run.done in (300, 620) and run.train(lambda _: None).loss == loss
    longer = alone(make_cell(steps=1000, schedule="wsd"), corpus)
    longer.resume(checkpoints[-1])
    assert longer.done == 0


def test_a_study_trains_each_trunk_once_and_its_branches_end_as_they_would_alone(
    text_file, corpus, tmp_path, make_cell
):
    def sweep_of(lengths, workers):
        budgets = [steps * make_cell().step_flops for steps in lengths]
        study = Study(
            data=text_file,
            budgets=budgets,
            sizes="16/1/1",
            lr=0.01,
            schedule="wsd",
            block_size=16,
            batch_size=6,
        )
        sweep = Sweep(study, LocalRunner(study, Placement(workers=workers)))
        sweep.run(tmp_path)
        return sweep

    sweep_of([400, 500, 1000], workers=2)
    sweep = sweep_of([300, 400, 500, 1000, 1200], workers=1)
    assert read_runs(tmp_path).frame.inherited_steps.tolist() == [0, 0, 320, 400, 800]
    for record in sweep.results.values():
        expected = alone(record.cell, corpus).train(lambda _: None)
        assert (record.loss, record.curve) == (expected.loss, expected.curve)
    assert Folder(tmp_path).trunk_steps(record.cell) == 960 and len(list(tmp_path.glob("trunks/*"))) == 1
