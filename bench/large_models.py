"""The default recipe on models far larger than it was tuned on: `python -m bench.large_models TEXT`.

Each model has a short run at the rule's rate, at half and twice that, and under `classic` with the same
batch. All are kept under --out, so that running it again trains nothing.
"""

import argparse
from pathlib import Path

from .recipe import cell_of, train_one

CASES = {
    "bytes": ("128/4/4", 5e12, {}),
    "eight experts": ("128/4/4", 3e12, {"experts": 8}),
    "wsd": ("128/4/4", 3e12, {"schedule": "wsd", "batch_size": 16}),
    "GPT-2's vocabulary": ("128/4/4", 7e12, {"tokenizer": "gpt2", "eval_iters": 10}),
    "bytes, wider": ("256/8/4", 8e12, {"batch_size": 16, "eval_iters": 10}),
    "bytes, widest": ("512/10/8", 8e12, {"batch_size": 16, "eval_iters": 5}),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, default=Path("studies", "large-models"))
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    print("| Model | Size | Parameters | Steps | Rule's rate | Half | Rule | Twice | Classic |")
    for row, (name, (size, budget, settings)) in enumerate(CASES.items()):
        settings = settings | {"data": args.data}
        cell = cell_of(budget, size, **settings)
        tries = [{"lr": multiple * cell.lr} for multiple in (0.5, 1, 2)]
        tries.append({"recipe": "classic", "batch_size": cell.batch_size})
        losses = [
            train_one(args.out / f"{row}-{i}", args.workers, budget, size, **settings | changes)[0]
            for i, changes in enumerate(tries)
        ]
        figures = " | ".join(f"{loss:.3f}" for loss in losses)
        print(f"| {name} | {size} | {cell.params:,} | {cell.steps} | {cell.lr} | {figures} |", flush=True)
