"""What there is to train on."""

import os
import platform
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from importlib.util import find_spec

import torch

from ..core.cards import peak_flops
from ..core.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One GPU, or one core of a CPU."""

    device: str  # as torch names it
    name: str
    precision: str  # the fastest that it multiplies in
    can_compile: bool  # torch.compile needs a C++ compiler, and on a GPU Triton too
    memory: int | None = None  # a GPU's, in bytes

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def devices(wanted: str | None = None, workers: int | None = None) -> list[str]:
    """A device for each worker: every GPU, or with none, every core."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if wanted == "cpu" or (wanted in (None, "auto") and not gpus):
        return ["cpu"] * (workers or cores())
    if wanted in gpus:
        return [wanted]
    if wanted in (None, "auto", "cuda") and gpus:
        return gpus[:workers]
    raise InputError(
        f"There is no device {wanted!r} here. Give --device as one of: {', '.join(['cpu', *gpus])}."
    )


@cache
def describe(device: str) -> Hardware:
    has_compiler = any(
        map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"])
    )
    if device == "cpu":
        features = torch.cpu.get_capabilities()
        name = str(features.get("cpu_name") or platform.machine())
        precision = "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"
        return Hardware(device=device, name=name, precision=precision, can_compile=has_compiler)
    card = torch.cuda.get_device_properties(device)
    return Hardware(
        device=device,
        name=card.name,
        # By capability, since torch reports emulated bf16 as supported.
        precision="bf16" if card.major >= 8 else "fp16" if card.major == 7 else "fp32",
        can_compile=has_compiler and card.major >= 7 and find_spec("triton") is not None,
        memory=card.total_memory,
    )


@cache
def peak(hardware: Hardware, precision: str) -> tuple[float, str]:
    """The FLOP/s of a card or of one core that MFU is a share of, and where the figure comes from."""
    listed = peak_flops(hardware.name)
    if listed and precision != "fp32":
        return listed, f"the data sheet's dense peak of the {hardware.name}"
    n, best = 4096 if hardware.is_gpu else 384, float("inf")
    a = torch.rand(n, n, generator=torch.Generator().manual_seed(0)).to(hardware.device, DTYPES[precision])
    product: Callable[[], object] = lambda: (a @ a)[0, 0].item()  # noqa: E731
    if not hardware.is_gpu and precision == "fp32":  # torch's library is slow on some CPUs
        from .cpu_kernels import matmul

        product = partial(matmul, a.numpy(), a.numpy(), a.clone().numpy(), False, False, False)
    for _ in range(12):
        start = time.perf_counter()
        product()
        best = min(best, time.perf_counter() - start)
    return 2 * n**3 / best, f"a measured {precision} matrix product"


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("isoflop", "torch", "triton", "numba", "numpy"):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return found
