"""Writes the files in this folder with the real libraries, offline.

pip install transformers accelerate tensorboard mlflow-skinny && python write.py
"""

import os
import shutil
import tempfile
from pathlib import Path

import mlflow
import torch
from torch.utils.tensorboard import SummaryWriter
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

HERE = Path(__file__).parent
SIZES = {"20M": 2e7, "50M": 5e7, "125M": 1.25e8, "300M": 3e8}


def law(params, tokens):
    return 1.8 + 400 / params**0.34 + 2000 / tokens**0.37


def hugging_face(name, width, *, count_tokens, save_state):
    torch.manual_seed(0)
    data = [{"input_ids": x, "labels": x} for x in torch.arange(16) + torch.randint(16, (64, 1))]
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=16, n_embd=width, n_layer=1, n_head=2))
    arguments = TrainingArguments(
        f"trainer/{name}",
        max_steps=12,
        learning_rate=1e-2,
        logging_steps=2,
        eval_strategy="steps",
        eval_steps=4,
        save_steps=8,
        report_to="tensorboard",
        include_num_input_tokens_seen=count_tokens,
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:8])
    trainer.train()
    if save_state:
        trainer.save_state()
        trainer.save_metrics("eval", trainer.evaluate())


def tensorboard(name, params):
    with SummaryWriter(f"events/lm-{name}") as writer:
        for step in 2000, 4000, 8000, 16000, 32000:
            loss = law(params, step * 131072)
            writer.add_scalar("tokens", (step - 500) * 131072, step - 500)
            writer.add_scalar("train/loss", loss - 0.01, step - 500)
            writer.add_scalar("val/loss", loss, step, new_style=name == "50M")
        writer.add_text("notes", "not a scalar")
        writer.add_hparams({"n_params": int(params), "optimizer": "adamw"}, {"hparam/loss": loss})


def mlflow_table():
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    mlflow.set_tracking_uri("mlruns")
    for params in SIZES.values():
        for ratio in 10, 40, 160:
            with mlflow.start_run():
                mlflow.log_params({"n_params": int(params), "lr": 0.001, "max_steps": 9000, "seq_len": 2048})
                loss = law(params, ratio * params)
                mlflow.log_metrics({"val_loss": loss, "train_loss": loss - 0.01, "tokens": ratio * params})
    mlflow.start_run()
    mlflow.log_param("n_params", 20_000_000)
    mlflow.log_metrics({"val_loss": 9.0, "tokens": 1e8})
    mlflow.end_run("FAILED")
    mlflow.search_runs().to_csv("mlflow.csv")


if __name__ == "__main__":
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.chdir(scratch := tempfile.mkdtemp())
    hugging_face("counted", 16, count_tokens=True, save_state=True)
    hugging_face("plain", 32, count_tokens=False, save_state=False)
    for name, params in SIZES.items():
        tensorboard(name, params)
    mlflow_table()
    for pattern in "trainer_state.json", "eval_results.json", "*.tfevents.*", "mlflow.csv":
        for path in Path(scratch).rglob(pattern):
            (HERE / path.relative_to(scratch)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, HERE / path.relative_to(scratch))
