"""Top-k routed experts with static shapes: the plain reference, which a GPU compiles.

Within one sequence an expert takes the first `capacity` tokens that choose it, and drops the rest.
So a token's output depends on no later token and on no other sequence, and a batch can be split anyhow.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from .feed_forward import activate, norm

BALANCE = 0.01  # the weight of each layer's balancing loss, as in Switch Transformers (Fedus et al. 2022)


def experts(
    x: Tensor, gain: Tensor, router: Tensor, up: Tensor, down: Tensor, top_k: int, capacity: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the balancing loss, and the share of choices that were dropped."""
    (batch, _, d), count, normed = x.shape, len(router), norm(x, gain)
    # Not a matrix product, which autocast would round: near-ties would then pick other experts.
    shares = (normed[..., None, :] * router).sum(-1).softmax(-1)
    gates, chosen = shares.topk(top_k)
    picked = torch.zeros_like(shares).scatter(-1, chosen, 1.0)
    place = picked.cumsum(1).gather(-1, chosen).long() - 1
    kept, sequence = place < capacity, torch.arange(batch, device=x.device)[:, None, None]
    spare = count * batch * capacity  # one more row, where all that are dropped go
    slots = torch.where(kept, (chosen * batch + sequence) * capacity + place, spare).flatten()

    copies = normed[:, :, None].expand(-1, -1, top_k, -1).flatten(0, 2)
    rows = normed.new_zeros(spare + 1, d).index_copy(0, slots, copies)[:-1].view(count, -1, d)
    outputs = F.pad((activate(rows @ up.mT, down.shape[-1]) @ down.mT).flatten(0, 1), (0, 0, 0, 1))
    mixed = (outputs.index_select(0, slots).view(*gates.shape, d) * gates[..., None]).sum(2)
    balance = BALANCE * count / top_k * (picked.mean(1) * shares.mean(1)).sum(-1).mean()
    return x + mixed, balance, 1 - kept.float().mean()
