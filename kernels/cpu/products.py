"""The two matrix libraries that the fused CPU layers can use."""

from collections.abc import Callable

import torch

from .matmul import matmul
from .simd import Array

# (a, b, c, flip_a, flip_b, add), as `matmul` defines them.
Product = Callable[[Array, Array, Array, bool, bool, bool], None]


def bf16_matmul(a: Array, b: Array, c: Array, flip_a: bool, flip_b: bool, add: bool) -> None:
    """`matmul` with the rounding of bf16 autocast, through oneDNN."""
    left, right, target = torch.from_numpy(a).bfloat16(), torch.from_numpy(b).bfloat16(), torch.from_numpy(c)
    result = (left.T if flip_a else left) @ (right.T if flip_b else right)
    (target.add_ if add else target.copy_)(result)


PRODUCTS: dict[str, Product] = {"fp32": matmul, "bf16": bf16_matmul}
