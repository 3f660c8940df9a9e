"""Fused causal attention over packed QKV with rotary positions, as a PyTorch custom op."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from . import triton_kernels
from .attention import attention, rotary_tables
from .triton_tiles import Tile, Tiles, choose_tiles, fits_one_block, padded

MAX_HEAD_DIM = 128

# The error allowed, as a fraction of a tensor's norm: three to five times what rounding gives.
TOLERANCES = {torch.bfloat16: 1.6e-2, torch.float16: 2e-3, torch.float32: 5e-5}


def fused_attention(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """(batch, length, 3, heads, head_dim) → (batch, length, heads, head_dim), as `attention` gives it.

    One launch forward and one backward, deterministic, and safe to capture in a CUDA graph once warmed up.
    cos and sin are constants, as `rotary_tables` makes them.
    """
    if problem := _why_refused(qkv, cos, sin):
        raise ValueError(f"fused attention: {problem}")
    out: Tensor = _forward_op(qkv, cos.float(), sin.float())[0]
    return out


def why_unusable(device: torch.device | str, head_dim: int) -> str | None:
    """Why `fused_attention` cannot run on this device with this head size, or None if it can."""
    device = torch.device(device)
    if problem := _why_not_head(head_dim):
        return problem
    if device.type != "cuda" or torch.version.hip:
        return "the kernel needs an NVIDIA card"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"the kernel needs compute capability 8.0 or more, and this card has {major}.{minor}"
    return None


def check_against_sdpa(
    batch: int, length: int, heads: int, head_dim: int, dtype: torch.dtype, device: torch.device | str
) -> str | None:
    """Run the kernel on random inputs of this shape. Says how it failed or differed from SDPA, or None."""
    try:
        qkv, cos, sin, dout = random_inputs(batch, length, heads, head_dim, dtype, device)
        with torch.enable_grad():
            out = fused_attention(qkv.requires_grad_(), cos, sin)
            (dqkv,) = torch.autograd.grad(out, qkv, dout)
        return why_wrong(qkv, cos, sin, dout, out, dqkv)
    except Exception as error:  # Triton, ptxas and the driver each raise their own kinds.
        return f"the kernel failed with {type(error).__name__}: {error}"


def random_inputs(
    batch: int, length: int, heads: int, head_dim: int, dtype: torch.dtype, device: torch.device | str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """qkv, cos, sin and a gradient of the output, from a generator of their own."""
    generator = torch.Generator(device).manual_seed(0)
    qkv = torch.randn(batch, length, 3, heads, head_dim, generator=generator, dtype=dtype, device=device)
    dout = torch.randn(batch, length, heads, head_dim, generator=generator, dtype=dtype, device=device)
    cos, sin = rotary_tables(length, head_dim)
    return qkv, cos.to(device), sin.to(device), dout


def why_wrong(qkv: Tensor, cos: Tensor, sin: Tensor, dout: Tensor, out: Tensor, dqkv: Tensor) -> str | None:
    """How out and dqkv differ from the reference in a wider type, for inputs of about unit size."""
    _, length, _, heads, head_dim = qkv.shape
    wide = torch.float64 if qkv.dtype == torch.float32 else torch.float32
    tolerance = TOLERANCES[qkv.dtype]
    # A few sequences at a time, so that the check does not set a run's peak memory.
    chunk = max(1, 2**23 // (heads * length * (length + 8 * head_dim)))
    for x, dy, y, dx in zip(*(t.detach().split(chunk) for t in (qkv, dout, out, dqkv)), strict=True):
        with torch.enable_grad(), torch.autocast(qkv.device.type, enabled=False):
            exact_x = x.to(wide).requires_grad_()
            exact_y = attention(exact_x, cos, sin)
            (exact_dx,) = torch.autograd.grad(exact_y, exact_x, dy.to(wide))
        names = ("output", "query gradient", "key gradient", "value gradient")
        expected = (exact_y.detach(), *exact_dx.unbind(2))
        for name, ours, exact in zip(names, (y, *dx.unbind(2)), expected, strict=True):
            error = ours - exact
            # The norm sees a small bias everywhere, the maximum a large fault in one place.
            # The floors serve gradients that are all but zero, as in a sequence of one or two.
            typical = error.norm() / exact.norm().clamp(min=4)
            worst = error.abs().max() / exact.abs().max().clamp(min=1)
            off = torch.maximum(typical, worst / 2).item()
            if not off <= tolerance:
                return f"the {name} differs from SDPA's by {off:.1e}, where {tolerance:.1e} is allowed"
    return None


def _why_not_head(head_dim: int) -> str | None:
    if head_dim % 2 or not 2 <= head_dim <= MAX_HEAD_DIM:
        return f"the kernel needs an even head size up to {MAX_HEAD_DIM}, not {head_dim}"
    return None


def _why_refused(qkv: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    if qkv.ndim != 5 or qkv.shape[2] != 3:
        return f"qkv must be (batch, length, 3, heads, head_dim), not {tuple(qkv.shape)}"
    _, length, _, heads, head_dim = qkv.shape
    if qkv.dtype not in TOLERANCES:
        return f"qkv must be bfloat16, float16 or float32, not {qkv.dtype}"
    if problem := _why_not_head(head_dim):
        return problem
    # Offsets are 64-bit between sequences and 32-bit within one.
    if length * 3 * heads * head_dim >= 2**31:
        return "one sequence of qkv must have fewer than 2**31 elements"
    for table in (cos, sin):
        if table.shape != (length, head_dim // 2) or table.device != qkv.device:
            return (
                f"cos and sin must be {(length, head_dim // 2)} on {qkv.device}, "
                f"not {tuple(table.shape)} on {table.device}"
            )
        if table.requires_grad:
            return "cos and sin get no gradient, so they must not require one"
    return None


class Saved(NamedTuple):
    """The forward pass's results. The last two are empty if the backward pass takes whole sequences."""

    out: Tensor
    rotated: Tensor
    lse: Tensor


def _allocate(qkv: Tensor, whole: bool) -> Saved:
    batch, length, _, heads, head_dim = qkv.shape
    kept = 0 if whole else batch
    return Saved(
        qkv.new_empty(batch, length, heads, head_dim),
        qkv.new_empty(kept, heads, 2, length, head_dim),
        qkv.new_empty(kept, heads, length, dtype=torch.float32),
    )


def _launch(kernel: Any, tile: Tile, qkv: Tensor, *tensors: Tensor | None) -> None:
    batch, length, _, heads, head_dim = qkv.shape
    sizes = {"DIM": head_dim, "WIDTH": padded(head_dim), "BLOCK": tile.block}
    if "STEP" in kernel.arg_names:
        sizes["STEP"] = tile.step
    grid = (batch * heads * triton.cdiv(length, tile.block),)
    pointers = [None if t is None else t.contiguous() for t in (qkv, *tensors)]
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers}
    with torch.cuda.device_of(qkv):
        kernel[grid](*pointers, length, heads, **sizes, **options)


def run_forward(qkv: Tensor, cos: Tensor, sin: Tensor, tile: Tile, whole: bool) -> Saved:
    """The forward launch with a given tile. `whole` says that the backward tile's step will be 0."""
    saved = _allocate(qkv, whole)
    _launch(triton_kernels.forward, tile, qkv, cos, sin, *((saved.out, None, None) if whole else saved))
    return saved


def run_backward(qkv: Tensor, cos: Tensor, sin: Tensor, saved: Saved, dout: Tensor, tile: Tile) -> Tensor:
    """The backward launch with a given tile."""
    dqkv = qkv.new_empty(qkv.shape)
    if tile.step:
        _launch(triton_kernels.backward, tile, qkv, cos, sin, *saved, dout, dqkv)
    else:
        _launch(triton_kernels.backward_whole, tile, qkv, cos, sin, dout, dqkv)
    return dqkv


def tiles_for(qkv: Tensor) -> Tiles:
    """The forward and backward tiles for this tensor's card; an H100's in Triton's interpreter."""
    capability = torch.cuda.get_device_capability(qkv.device) if qkv.is_cuda else (9, 0)
    return choose_tiles(qkv.shape[1], qkv.shape[4], qkv.dtype, capability)


@torch.library.custom_op("isoflop::triton_attention", mutates_args=())
def _forward_op(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    forward, backward = tiles_for(qkv)
    out, rotated, lse = run_forward(qkv, cos, sin, forward, whole=not backward.step)
    return out, rotated, lse


@torch.library.custom_op("isoflop::triton_attention_backward", mutates_args=())
def _backward_op(
    qkv: Tensor, cos: Tensor, sin: Tensor, out: Tensor, rotated: Tensor, lse: Tensor, dout: Tensor
) -> Tensor:
    return run_backward(qkv, cos, sin, Saved(out, rotated, lse), dout, tiles_for(qkv)[1])


@_forward_op.register_fake
def _forward_shapes(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return tuple(_allocate(qkv, fits_one_block(qkv.shape[1], qkv.dtype)))


@_backward_op.register_fake
def _backward_shape(qkv: Tensor, *_: Tensor) -> Tensor:
    return qkv.new_empty(qkv.shape)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs, *output)
    ctx.mark_non_differentiable(*output[1:])
    # Otherwise autograd fills a gradient of zeros for `rotated` at every step.
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, *_: None) -> tuple[Tensor | None, None, None]:
    return None if dout is None else _backward_op(*ctx.saved_tensors, dout), None, None


_forward_op.register_autograd(_differentiate, setup_context=_save)
