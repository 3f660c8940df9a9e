"""Attention forward and backward with the rotation: ours beside flash and cuDNN SDPA, in CUDA graphs.

`python -m bench.gpu_attention` prints the rows as JSON. The inputs are the same at every replay, so the
smaller shapes run from L2 cache, as they largely do in training.
"""

import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from isoflop.kernels.attention import attention
from isoflop.kernels.triton_attention import (
    fused_attention,
    random_inputs,
    run_backward,
    run_forward,
    tiles_for,
    why_wrong,
)
from isoflop.kernels.triton_tiles import Tile

Shape = tuple[int, int, int, int]  # batch, length, heads, head size
Row = dict[str, Any]

BASELINES = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}

# The shapes, most important first, each with the tiles to time beside the chosen ones.
SHAPES: dict[Shape, dict[str, list[Tile]]] = {
    (64, 256, 8, 64): {
        "backward": [Tile(64, 32, 4, 3, 168), Tile(64, 64, 4, 2), Tile(128, 32, 8, 3)],
        "forward": [Tile(64, 64, 4, 1, 128), Tile(64, 32, 4, 2, 128), Tile(128, 64, 8, 2, 128)],
    },
    (512, 24, 8, 32): {
        "backward": [Tile(32, 0, 1, 1), Tile(32, 0, 4, 1)],
        "forward": [Tile(32, 0, 1, 1), Tile(32, 0, 4, 1)],
    },
    (64, 256, 2, 64): {"backward": [Tile(64, 32, 4, 3, 168)], "forward": [Tile(64, 64, 4, 1, 128)]},
    (64, 96, 5, 32): {"backward": [Tile(64, 32, 4, 3)], "forward": [Tile(64, 64, 4, 2)]},
    (16, 1024, 8, 64): {"backward": [Tile(64, 32, 4, 3, 168)], "forward": [Tile(64, 64, 4, 2)]},
    (512, 24, 2, 32): {},
}

CALLS_PER_GRAPH = 20  # a call takes about as long as launching a graph
REPLAYS = 25


def measure(seconds: float = 75) -> list[Row]:
    """One row for each shape and backend or tile. Rows not begun in `seconds` say "skipped"."""
    deadline = time.monotonic() + seconds
    rows = []
    for label, job in jobs(SHAPES, torch.bfloat16, "cuda"):
        rows.append(label | (attempt(job) if time.monotonic() < deadline else {"skipped": "out of time"}))
    return with_speedups(rows)


def jobs(
    shapes: dict[Shape, dict[str, list[Tile]]], dtype: torch.dtype, device: str
) -> Iterator[tuple[Row, Callable[[], Row]]]:
    def label(shape: Shape, **rest: Any) -> Row:
        return dict(
            zip(("batch", "length", "heads", "head_dim"), shape, strict=True), dtype=str(dtype), **rest
        )

    for shape, alternatives in shapes.items():
        for backend in (*BASELINES, "ours"):
            job = partial(time_backend, backend, shape, dtype, device)
            yield label(shape, backend=backend, part="both"), job
        for part, tiles in alternatives.items():
            for tile in (None, *tiles):
                job = partial(time_tile, part, tile, shape, dtype, device)
                yield label(shape, backend="ours", part=part, chosen=tile is None), job


def attempt(job: Callable[[], Row]) -> Row:
    try:
        return job()
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"[:500]}


def with_speedups(rows: list[Row]) -> list[Row]:
    """Give each of our rows its speed over the best baseline that got the same shape right."""
    shapes: dict[Shape, dict[str, Row]] = {}
    for row in rows:
        if row["part"] == "both" and "median_us" in row and not row["wrong"]:
            shape = (row["batch"], row["length"], row["heads"], row["head_dim"])
            shapes.setdefault(shape, {})[row["backend"]] = row
    for backends in shapes.values():
        ours = backends.pop("ours", None)
        if ours and backends:
            ours["speedup"] = min(row["median_us"] for row in backends.values()) / ours["median_us"]
    return rows


def time_backend(backend: str, shape: Shape, dtype: torch.dtype, device: str) -> Row:
    inputs = qkv, cos, sin, dout = random_inputs(*shape, dtype, device)

    def step(attend: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        # A fresh leaf, so that autograd does not tie it to the stream of an earlier call.
        leaf = qkv.detach().requires_grad_()
        out = attend(leaf, cos, sin)
        return out.detach(), torch.autograd.grad(out, leaf, dout)[0]

    if backend == "ours":
        timing, answer = time_in_graph(partial(step, fused_attention))
    else:
        # The reference, compiled whole as stock training does: the rotation fuses, and so does its gradient.
        # The compiler's caches may not know which backend is enabled, so the tag tells them.
        torch.compiler.reset()
        sdpa = torch.compile(attention, fullgraph=True, dynamic=False)
        with sdpa_kernel(BASELINES[backend]), torch.compiler.config.patch(cache_key_tag=backend):
            timing, answer = time_in_graph(partial(step, sdpa))
    return timing | {"wrong": why_wrong(*inputs, *answer)}


def time_tile(part: str, tile: Tile | None, shape: Shape, dtype: torch.dtype, device: str) -> Row:
    """Time one launch with this tile, or with the chosen one."""
    inputs = qkv, cos, sin, dout = random_inputs(*shape, dtype, device)
    tiles = tiles_for(qkv)._replace(**{part: tile} if tile else {})
    forward = partial(run_forward, qkv, cos, sin, tiles.forward, whole=not tiles.backward.step)
    backward = partial(run_backward, qkv, cos, sin, dout=dout, tile=tiles.backward)
    if part == "forward":
        timing, saved = time_in_graph(forward)
        dqkv = backward(saved)
    else:
        saved = forward()
        timing, dqkv = time_in_graph(partial(backward, saved))
    return timing | {"tile": getattr(tiles, part)._asdict(), "wrong": why_wrong(*inputs, saved.out, dqkv)}


def time_in_graph(call: Callable[[], Any]) -> tuple[Row, Any]:
    """Microseconds a call, and the result of the last one replayed."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(CALLS_PER_GRAPH - 1):
            call()
        result = call()

    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    # The card has idled through the compile; this raises its clocks and fills its queue.
    for _ in range(REPLAYS):
        graph.replay()
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times = [1000 * start.elapsed_time(end) / CALLS_PER_GRAPH for start, end in pairwise(marks)]
    low, median, high = statistics.quantiles(times, n=4)
    return {"median_us": median, "iqr_us": high - low, "min_us": min(times)}, result


if __name__ == "__main__":
    print(json.dumps(measure(), indent=1))
