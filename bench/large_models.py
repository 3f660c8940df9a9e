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
FEWEST_TO_RANK = 100  # steps; a shorter run shows only that training is stable

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, default=Path("studies", "large-models"))
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    print("| Model | Size | Parameters | Steps | Rule's rate | Rule | Classic | Half | Twice |")
    for row, (name, (size, budget, settings)) in enumerate(CASES.items()):
        settings = settings | {"data": args.data}
        cell = cell_of(budget, size, **settings)
        tries = {"rule": {}, "classic": {"recipe": "classic", "batch_size": cell.batch_size}}
        if cell.steps >= FEWEST_TO_RANK:
            tries |= {"half": {"lr": cell.lr / 2}, "twice": {"lr": 2 * cell.lr}}
        losses = [
            train_one(args.out / f"{row}-{label}", args.workers, budget, size, **settings | changes)[0]
            for label, changes in tries.items()
        ]
        figures = " | ".join(f"{loss:.3f}" for loss in losses)
        print(f"| {name} | {size} | {cell.params:,} | {cell.steps} | {cell.lr} | {figures} |", flush=True)
