"""Studies through real trainers, held against the trainers' own objects. `make trainers` runs these.

The scripts know nothing of isoflop. Each keeps what its trainer's objects say, apart from its logs.
"""

import json
import os
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from isoflop.core import read_runs
from isoflop.core.logs.log import Log, Series, flatten
from isoflop.core.logs.trainers import with_true_counts

pytestmark = pytest.mark.skipif(not os.environ.get("REAL_TRAINERS"), reason="`make trainers` runs these")
SCRIPTS = Path(__file__).parent / "scripts"
HF = (
    "with_transformers.py --width {d_model} --context {block_size} --max_steps {steps} --output_dir {out} "
    "--per_device_train_batch_size 8 --gradient_accumulation_steps 2 --per_device_eval_batch_size 256 "
    "--learning_rate 0.01 --logging_steps 20 --report_to none"
)
LIGHTNING = "with_lightning.py --width {d_model} --steps {steps} --out {out}"
TITAN = "with_torchtitan.py --width {d_model} --steps {steps} --out {out}"
SWEEP = ["--budgets=5e9,1.5e10", "--sizes=8/1/1,16/1/1,32/1/1"]
PAIR = ["--budgets=1e10", "--sizes=12/1/1,20/1/1"]


@pytest.fixture
def study(isoflop, tmp_path, monkeypatch):
    """Runs a study, as often as its cells crash. Gives its table, with each cell's truth beside it."""
    monkeypatch.setenv("TRUTH", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def run(command, *flags, starts=1):
        command = f"{shlex.quote(sys.executable)} {command}"
        for start in reversed(range(starts)):
            result = isoflop(
                *("run", "--command", command, "--directory", SCRIPTS, "--out", tmp_path / "study"),
                *("--lr=0.01", "--block-size=32", *flags),
            )
            assert (result.code == 0) == (start == 0), result.err
        runs = pd.read_csv(tmp_path / "study" / "runs.csv")
        assert set(runs.status) == {"done"} and (tmp_path / "study" / "report.html").is_file()
        assert list(runs.flops) == pytest.approx(list(runs.budget), rel=0.1)
        for row in runs.itertuples():
            names = f"{row.run}-{row.steps}", row.run, f"{row.d_model}-{row.steps}"
            truth = next(json.loads(x.read_text()) for n in names if (x := tmp_path / f"{n}.json").exists())
            for name in truth.keys() & {"steps", "tokens", "params", "batch_size", "embedding_params"}:
                assert getattr(row, name) == truth[name], (row.run, name)
            assert row.loss == pytest.approx(
                truth["loss"], abs=6e-5 if "--tensorboard" not in command else 1e-6
            )
        return runs

    return run


def test_the_trainer_with_an_untied_head_and_accumulation(study, tmp_path):
    runs = study(HF, *SWEEP)
    inputs = runs.embedding_params / 2
    assert list(runs.flops) == list(6 * (runs.params - inputs) * runs.tokens)
    as_they_lie = read_runs([tmp_path / "study" / "outputs" / run for run in runs.run], count="all").frame
    assert as_they_lie[["params", "tokens"]].equals(runs[["params", "tokens"]].astype(float))
    record = json.loads((tmp_path / "study" / "cells" / f"{runs.run[0]}.json").read_text())
    assert record["versions"]["transformers"] == version("transformers")


def test_the_trainer_with_experts(study):
    runs = study(f"{HF} --experts 8 --include_num_input_tokens_seen true", *PAIR)
    assert list(runs.flops) == pytest.approx(
        list(6 * (runs.params - runs.embedding_params / 2) * runs.tokens)
    )


def test_the_trainer_with_a_tied_head_resumed(study):
    study(f"{HF} --tied true --save_steps 25 --crash_at 60", *PAIR, starts=2)


@pytest.mark.parametrize("logger", ["csv", "tensorboard"])
def test_lightning_validates_on_an_interval(study, logger):
    runs = study(
        f"{LIGHTNING} --logger {logger} --every 25", *(SWEEP if logger == "csv" else PAIR), "--batch-size=16"
    )
    assert not (runs.steps % 25).any()


def test_lightning_resumed_into_a_new_version_with_accumulation(study, tmp_path):
    flags = "--logger both --every 1 --accumulate 2 --crash-at 45"
    runs = study(f"{LIGHTNING} {flags}", *PAIR, "--batch-size=32", starts=2)
    folders = [tmp_path / "study" / "outputs" / run for run in runs.run]
    assert all(len(list(folder.glob("lightning_logs/version_*"))) == 4 for folder in folders)
    as_they_lie = read_runs(folders, tokens="step*1024+1024", checkpoints="final").frame
    assert as_they_lie.tokens.tolist() == runs.tokens.tolist()
    assert as_they_lie.loss.tolist() == pytest.approx(runs.loss.tolist())


def test_torchtitan_by_its_events(study):
    study(f"{TITAN} --tensorboard --every 10", *SWEEP)


def test_torchtitan_by_its_printed_lines(study):
    study(f"{TITAN} --every {{steps}}", *PAIR, "--batch-size=16")


def test_a_script_that_only_prints(study):
    study("only_prints.py --width {d_model} --steps {steps} --every 10", *SWEEP)


def test_counts_from_a_config_are_the_models_own():
    """In a process of its own, where the folder `kernels` does not hide a package that transformers needs."""
    printed = subprocess.run([sys.executable, SCRIPTS / "count_models.py"], capture_output=True, check=True)
    for kind, model in json.loads(printed.stdout).items():
        totals = {"total_flos": 6000.0 * model["counted"], "num_input_tokens_seen": 1000.0}
        series = {name: Series(np.ones(1), np.array([value])) for name, value in totals.items()}
        found = with_true_counts(Log(series=series, settings=flatten(model["config"]))).settings
        # Jamba has experts in some layers only, and OPT's config does not show its table of positions.
        assert found.get("non_embedding_params") == (None if kind == "jamba" else model["non_embedding"]), (
            kind
        )
        assert found.get("embedding_params") == (None if kind in ("jamba", "opt") else model["embedding"]), (
            kind
        )


def test_the_tokenizers_that_transformers_installs_give_the_tokens_of_the_whole_text(tmp_path):
    import tokenizers

    from isoflop.trainer.data.corpus import load_corpus

    text = "It's naïve  to split\n\n  日本語 or 12 345 mid-word, isn't it? " * 20_000
    (tmp_path / "a.txt").write_text(text)
    expected = tokenizers.Tokenizer.from_pretrained("openai-community/gpt2").encode(text).ids
    assert load_corpus(str(tmp_path / "a.txt"), "gpt2").tokens().tolist() == expected
