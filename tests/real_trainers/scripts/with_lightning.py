"""A small transformer under Lightning. Run again, it resumes from its last checkpoint."""

import argparse
from pathlib import Path

import lightning
import torch
from common import Transformer, count, crash_once, keep_truth, windows
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
parser.add_argument("--logger", choices=["csv", "tensorboard", "both"], default="csv")
for name, default in {"width": 16, "steps": 100, "every": 25, "accumulate": 1, "crash-at": 0}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
args = parser.parse_args()
CONTEXT, BATCH = 32, 16


class Module(lightning.LightningModule):
    def __init__(self, width, lr=0.01):
        super().__init__()
        self.model = Transformer(width, CONTEXT)
        self.save_hyperparameters({"width": width, "lr": lr, "n_params": count(self.model)})

    def training_step(self, rows):
        if args.crash_at and self.global_step == args.crash_at:
            crash_once(args.out)
        loss = self.model(rows)
        self.log("train_loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, rows):
        self.log("val_loss", self.model(rows), prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, args.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


lightning.seed_everything(0)
training, held_out = windows(CONTEXT + 1)
loggers = {"csv": [CSVLogger], "tensorboard": [TensorBoardLogger], "both": [CSVLogger, TensorBoardLogger]}
trainer = lightning.Trainer(
    max_steps=args.steps,
    val_check_interval=args.every * args.accumulate,
    check_val_every_n_epoch=None,
    accumulate_grad_batches=args.accumulate,
    log_every_n_steps=10,
    logger=[kind(args.out) for kind in loggers[args.logger]],
    callbacks=[ModelCheckpoint(args.out, "last", enable_version_counter=False), LearningRateMonitor()],
)
module, last = Module(args.width), Path(args.out, "last.ckpt")
loaders = DataLoader(training, BATCH, shuffle=True, drop_last=True), DataLoader(held_out, 256)
trainer.fit(module, *loaders, ckpt_path=last if last.exists() else None)
with torch.no_grad():
    final = module.model(held_out).item()
tokens = trainer.global_step * args.accumulate * BATCH * CONTEXT
keep_truth(args.out, loss=final, steps=trainer.global_step, tokens=tokens, params=count(module))
