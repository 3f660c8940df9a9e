"""The launches and bytes that a card would see, counted without one: `python -m bench.launches`.

The work runs on meta tensors. A launch is a Triton kernel, or a PyTorch operation that writes to memory; the
library may split a product further. Bytes are those of each launch's operands, with no cache between them.
"""

import json
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from isoflop.kernels.triton.launch import Launch
from isoflop.trainer import Single
from isoflop.trainer.engine.device import Backend
from isoflop.trainer.engine.step import Step
from isoflop.trainer.engine.transformer import Transformer

aten = torch.ops.aten
WAYS = {"plain": {}, "graph": {"graph": True}, "triton_step": {"graph": True, "triton_step": True}}
NO_LAUNCH = {aten.empty, aten.new_empty, aten.empty_like, aten._unsafe_view}
ONLY_WRITES = {aten.zero_, aten.fill_, aten.copy_}
# The bytes that each of the optimiser's kernels reads and writes, for each value of its first argument.
# That of Muon's is the whole buffer, so they are overcounted by the embedding's share.
BYTES_A_WEIGHT = {"sum_squares": 4, "momentum": 16, "normalise": 6, "move": 14, "update": 32}


def size(*values):
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))


@dataclass
class Count(TorchDispatchMode):
    launches: int = 0
    bytes: int = 0

    def __post_init__(self):
        super().__init__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if not op.is_view and op.overloadpacket not in NO_LAUNCH:
            self.launches += 1
            self.bytes += size(args[1:] if op.overloadpacket in ONLY_WRITES else args, result)
        if op.overloadpacket is aten.baddbmm:  # out of place, CUDA first copies what it adds to
            self.launches += 1
            self.bytes += 2 * size(result)
        return result

    def add_kernel(self, launch):
        self.launches += 1
        if launch.kernel.__name__ in BYTES_A_WEIGHT:
            self.bytes += BYTES_A_WEIGHT[launch.kernel.__name__] * len(launch.args[0])


def count(work):
    counted = Count()
    with patch.object(Launch, "__call__", lambda launch: counted.add_kernel(launch)), counted:
        work()
    return counted


def meta_step(width, way, batch_size=4, block_size=64):
    """Of the default recipe, in bf16."""
    recipe = Single().rules
    with torch.device("meta"):
        model = Transformer(recipe.architecture(recipe.usual_size(width), 256, block_size))
    backend = Backend(device="meta", precision="bf16", micro_batch=batch_size, **WAYS[way])
    return Step(model, backend, (batch_size, block_size + 1), 1, recipe.optimizer)


def update(step):
    """Clipping, Muon and AdamW."""
    return count(lambda: step.update(step.state, step.rates[0]))


if __name__ == "__main__":
    for width in (32, 128, 512):
        for way in WAYS:
            counted = update(meta_step(width, way))
            row = {"width": width, "way": way, "launches": counted.launches, "megabytes": counted.bytes / 1e6}
            print(json.dumps(row))
