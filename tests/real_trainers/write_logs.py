"""Writes the small logs in tests/core/logs/written/trainers, with what each trainer's objects said.

build/trainers/bin/python tests/real_trainers/write_logs.py
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPTS = Path(__file__).parent.resolve() / "scripts"
KEPT = SCRIPTS.parents[1] / "core" / "logs" / "written" / "trainers"
HF = (
    "with_transformers.py --width 16 --max_steps 30 --logging_steps 8 --eval_strategy steps --eval_steps 12 "
    "--save_steps 12 --per_device_train_batch_size 8 --per_device_eval_batch_size 256 --learning_rate 0.01 "
    "--gradient_accumulation_steps 2 --include_num_input_tokens_seen true"
)
RUNS = {
    "untied-resumed": f"{HF} --report_to tensorboard --crash_at 20 --output_dir",
    "experts": f"{HF} --report_to none --experts 8 --disable_tqdm true --output_dir",
    "lightning-resumed": "with_lightning.py --logger both --accumulate 2 --crash-at 70 --out",
    "lightning-between-validations": "with_lightning.py --steps 66 --out",
    "torchtitan": "with_torchtitan.py --tensorboard --steps 100 --out",
}
LOGS = "trainer_state.json", "config.json", "**/*.tfevents.*", "**/metrics.csv", "**/hparams.yaml"

shutil.rmtree(KEPT, ignore_errors=True)
truths = {}
with tempfile.TemporaryDirectory() as scratch:
    for name, command in RUNS.items():
        script, *arguments = command.split()
        printed = b""
        for _ in range(2 if "crash" in command else 1):
            printed += subprocess.run(
                [sys.executable, SCRIPTS / script, *arguments, name],
                cwd=scratch,
                env=os.environ | {"TRUTH": scratch, "PYTHONWARNINGS": "ignore", "PYTHONUNBUFFERED": "1"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            ).stdout
        for path in (path for pattern in LOGS for path in Path(scratch, name).glob(pattern)):
            (KEPT / path.relative_to(scratch)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, KEPT / path.relative_to(scratch))
        places = scratch.encode(), sys.prefix.encode(), b"https://"
        lines = [line for line in printed.split(b"\n") if not any(place in line for place in places)]
        (KEPT / name / "console.out").write_bytes(b"\n".join(lines))
        truths[name] = json.loads(Path(scratch, f"{name}.json").read_text())
(KEPT.parent / "truths.json").write_text(json.dumps(truths, indent=1) + "\n")
