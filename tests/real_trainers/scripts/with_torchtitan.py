"""A small transformer that logs through torchtitan's own MetricsProcessor, as its trainer does.

That trainer needs a GPU. The processor needs one only to ask how much memory is in use.
"""

import argparse
from types import SimpleNamespace

import torch
from common import Transformer, count, keep_truth, windows
from torchtitan.components import metrics
from torchtitan.components.validate import BaseValidator
from torchtitan.distributed import ParallelDims
from torchtitan.tools.logging import init_logger, logger

parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
parser.add_argument("--tensorboard", action="store_true")
for name, default in {"width": 16, "steps": 100, "every": 50}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
args = parser.parse_args()
CONTEXT, BATCH = 32, 16

init_logger()
torch.manual_seed(0)
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
metrics.build_device_memory_monitor = lambda: SimpleNamespace(
    device_name="cpu", reset_peak_stats=lambda: None, get_peak_stats=lambda: metrics.DeviceMemStats(*[0] * 6)
)
alone = ParallelDims(dp_replicate=1, dp_shard=1, cp=1, tp=1, pp=1, ep=1, world_size=1)
config = metrics.MetricsProcessor.Config(enable_tensorboard=args.tensorboard)
processor = config.build(parallel_dims=alone, dump_folder=args.out)
validator = BaseValidator(BaseValidator.Config(freq=args.every))

training, held_out = windows(CONTEXT + 1)
model = Transformer(args.width, CONTEXT)
processor.num_flops_per_token = 6 * count(model)
color = processor.color
logger.info(f"{color.blue}Model llama3 tiny {color.red}size: {count(model):,} total parameters{color.reset}")
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, args.steps)
for step in range(1, args.steps + 1):
    loss = model(training[torch.randint(len(training), (BATCH,))])
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
    optimizer.step()
    optimizer.zero_grad()
    processor.ntokens_since_last_log += BATCH * CONTEXT
    processor.data_loading_times.append(0.0)
    if processor.should_log(step):
        extra = {"n_tokens_seen": step * BATCH * CONTEXT, "lr": schedule.get_last_lr()[0]}
        processor.log(step, loss.item(), 1.2 * loss.item(), norm, extra)
    schedule.step()
    if validator.should_validate(step):
        with torch.no_grad():
            processor.log_validation(model(held_out).item(), step)
processor.close()
with torch.no_grad():
    final = model(held_out).item()
keep_truth(args.out, loss=final, steps=step, tokens=step * BATCH * CONTEXT, params=count(model))
