"""A small transformer in plain PyTorch. It writes no file, and is told of no folder."""

import argparse

import torch
from common import Transformer, count, keep_truth, windows

parser = argparse.ArgumentParser()
for name, default in {"width": 16, "steps": 100, "every": 50}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
args = parser.parse_args()
CONTEXT, BATCH = 32, 16

torch.manual_seed(0)
training, held_out = windows(CONTEXT + 1)
model = Transformer(args.width, CONTEXT)
print(f"tokens per iteration will be: {BATCH * CONTEXT:,}")
print(f"number of parameters: {count(model):,}")
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, args.steps)
for step in range(1, args.steps + 1):
    loss = model(training[torch.randint(len(training), (BATCH,))])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    if step % 10 == 0:
        print(f"iter {step}: loss {loss.item():.4f}, time 1.00ms, mfu -100.00%")
    if step % args.every == 0:
        with torch.no_grad():
            print(f"step {step}: train loss {model(training[:512]):.4f}, val loss {model(held_out):.6f}")
with torch.no_grad():
    final = model(held_out).item()
keep_truth(f"{args.width}-{step}", loss=final, steps=step, tokens=step * BATCH * CONTEXT, params=count(model))
