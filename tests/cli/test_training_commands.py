import json
import math
import shlex
import subprocess
import sys
from importlib.metadata import version

import pytest
from safetensors import safe_open

from isoflop.core import read_runs
from isoflop.core.models.family import Build, family_of
from isoflop.trainer import Study, run_study


def test_train_learns_keeps_its_weights_and_does_not_train_twice(isoflop, tmp_path):
    flags = ["--d-model", 24, "--n-layer", 1, "--max-steps", 150, "--eval-interval", 50, "--eval-iters", 4]
    flags += ["--batch-size", 16]
    first = isoflop("train", *flags, "--device", "cpu", "--out", tmp_path, "--json")
    result = first.json()
    assert (result["params"], result["flops_per_token"], result["tokens"]) == (13_128, 87_984, 150 * 1024)
    assert result["loss"] < 3 and result["bits_per_byte"] == pytest.approx(result["loss"] / math.log(2))
    assert result["tokens_per_second"] > 0 and result["mfu"] > 0 and "step 100: held-out loss" in first.err
    with safe_open(next(tmp_path.glob("*.safetensors")), "pt") as weights:
        assert weights.get_tensor("embedding").shape == (256, 24)
    again = isoflop("train", *flags, "--out", tmp_path, "--json")
    assert again.json() == result and "already finished" in again.err


def test_the_printed_command_trains_the_very_cell_that_the_study_did(isoflop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, count in ("a b.jsonl", 900), ("held.jsonl", 200):
        (tmp_path / name).write_text(
            "".join(json.dumps({"body": str(n * count)}) + "\n" for n in range(count))
        )
    unusual = {"vocab_size": 320, "warmup": 3, "eval_iters": 2, "eval_interval": 7, "experts": 3, "top_k": 1}
    unusual |= {"schedule": "wsd", "cooldown": 0.3, "block_size": 8, "batch_size": 4}
    unusual |= {"text_column": "body", "validation": "held.jsonl", "seeds": [5]}
    study = Study(data="a b.jsonl", budgets=2e7, sizes="8/1/1", lr=0.02, **unusual)
    (row,) = run_study(study, tmp_path, device="cpu").frame.itertuples()
    family = family_of(read_runs(tmp_path))
    command = Build(family.models[0], row.tokens, 4, family).command
    monkeypatch.chdir(tmp_path / "cells")
    trained = isoflop(*shlex.split(command)[1:], "--device", "cpu", "--json").json()
    assert trained["cell"] == json.loads((tmp_path / "cells" / f"{row.run}.json").read_text())["cell"]


def test_plan_needs_neither_the_data_nor_an_extra(isoflop, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    result = isoflop("plan", "overnight-cpu", "--tokenizer", "gpt2", "--sizes", "16/1/1", "--json")
    plan = result.json()
    assert {cell["params"] for cell in plan["cells"]} == {7472 + (50257 - 256) * 16} and len(
        plan["probes"]
    ) == 3
    assert plan["seconds"] > 100 and "needs --data" in result.err


def test_a_timed_study_reports_and_then_has_nothing_left_to_do(isoflop, tmp_path):
    command = [
        "run",
        "--time",
        "30s",
        "--min-steps",
        20,
        "--no-confirm",
        "--device",
        "cpu",
        "--out",
        tmp_path,
        "--json",
    ]
    first = isoflop(*command)
    assert first.code == 0 and first.json()["rows"]["used"] >= 3 and (tmp_path / "report.html").exists()
    cells = sorted(tmp_path.glob("cells/*"))
    assert isoflop(*command).json()["isoflop"] == first.json()["isoflop"]
    assert sorted(tmp_path.glob("cells/*")) == cells
    assert json.loads((tmp_path / "fit.json").read_text())["rows"] == first.json()["rows"]


def test_bench(isoflop):
    (row,) = isoflop("bench", "--sizes", "16/1/1", "--batch-size", 4, "--seconds", 0.1, "--json").json()[
        "results"
    ]
    assert (
        row["contender"] == "isoflop" and min(row["tokens_per_second"], row["mfu"], row["setup_seconds"]) > 0
    )


def test_bench_reports_a_case_that_fails(isoflop):
    result = isoflop("bench", "--sizes", "16/1/1", "--block-size", "1M", "--batch-size", 1, "--json")
    assert result.code == 1 and "needs at least" in result.json()["results"][0]["error"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run nonesuch", "There is no study nonesuch"),
        ("run overnight", "--data"),
        ("run --data missing.txt", "no file or folder missing.txt"),
        ("run --shard 1/2", "fixed study"),
        ("run --shard 0/2", "from 1"),
        ("run --device tpu", "no device 'tpu'"),
        ("run --ray 127.0.0.1", "Ray"),
        ("plan --sizes 64/3", "width/layers/heads"),
        ("train --d-model 30 --n-head 2", "multiple of 4"),
        ("train --max-steps 0", "--max-steps"),
        ("run --predicted-a 50", "--predicted-a"),
        ("run --budgets 1e30 --sizes 8/1/1 --lr 0.01", "steps are past the limit"),
    ],
)
def test_bad_input_exits_2_with_its_cause(isoflop, tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(tmp_path)
    result = isoflop(*command.split())
    assert result.code == 2 and cause in result.err and not result.out


def test_absurd_sizes_are_refused_before_torch_loads(tmp_path):
    code = """import sys, pytest, isoflop.cli.app
for command in sys.argv[1:]:
    with pytest.raises(SystemExit, match="2"):
        isoflop.cli.app.main(command.split())
assert "torch" not in sys.modules"""
    flags = ["n-layer 100000000", "d-model 2000000000", "d-model 65536", "batch-size 1e9", "block-size 1M"]
    flags += ["block-size 200k", "vocab-size 2e9", "experts 1e6", "eval-iters 1e9", "max-steps 2e9"]
    commands = [f"train --{flag}" for flag in flags] + ["run --sizes 65536/9/1", "plan --sizes 8/99999999/1"]
    result = subprocess.run([sys.executable, "-P", "-c", code, *commands], capture_output=True, cwd=tmp_path)
    assert result.returncode == 0 and result.stderr.count(b"Error: ") == len(commands), result.stderr


def test_help_loads_no_heavy_library():
    code = "import sys, isoflop.cli.app; print({'numpy', 'torch', 'pandas', 'numba'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_the_version_is_shown(isoflop):
    assert isoflop("--version").out.split() == ["isoflop", version("isoflop")]
