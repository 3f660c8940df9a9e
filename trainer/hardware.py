"""What there is to train on."""

import logging
import os
import platform
import re
import shutil
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from importlib.util import find_spec

import torch

from ..core.errors import InputError
from ..core.models.cards import peak_flops
from .cores import cores

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class Processor:
    """One GPU, or one core of a CPU."""

    device: str  # as torch names it
    name: str
    precision: str  # the fastest that it multiplies in
    can_compile: bool  # torch.compile needs a C++ compiler, and on a GPU Triton too
    memory: int | None = None  # bytes that were free on a GPU when this process first looked

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"


def _has_kernels(capability: tuple[int, int], built_for: list[str]) -> bool:
    """Machine code (sm_86) runs on later cards of its generation, and PTX (compute_86) on all later cards."""
    for kind, major, minor, only in re.findall(r"(sm|compute)_(\d+)(\d)(a?)", " ".join(built_for)):
        target = int(major), int(minor)
        if target == capability or (
            not only and target < capability and (kind == "compute" or target[0] == capability[0])
        ):
            return True
    return not any(name.startswith(("sm_", "compute_")) for name in built_for)  # as on ROCm


def _cards() -> dict[str, str | None]:
    """Each card that the driver lists, and why torch cannot use it, if it cannot."""
    names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    with warnings.catch_warnings(record=True, action="always") as said:
        if names and not torch.cuda.is_available():
            cause = str(said[-1].message).partition(". ")[0] if said else "the driver may be too old for it"
            return dict.fromkeys(names, f"torch {torch.__version__} cannot start CUDA ({cause})")
        capabilities = {name: torch.cuda.get_device_capability(name) for name in names}
    lacking = f"torch {torch.__version__} has no kernels for its compute capability, {{}}.{{}}"
    return {
        name: None if _has_kernels(capability, torch.cuda.get_arch_list()) else lacking.format(*capability)
        for name, capability in capabilities.items()
    }


def devices(wanted: str | None = None, workers: int | None = None) -> list[str]:
    """A device for each worker: every GPU that torch can use, or with none, every core."""
    cards = {} if wanted == "cpu" else _cards()
    gpus = [name for name, reason in cards.items() if not reason]
    for name, reason in cards.items():
        problem = f"{name} cannot be used: {reason}. Install a torch that suits the card and its driver"
        if reason and (wanted == name or (wanted == "cuda" and not gpus)):
            raise InputError(f"{problem}, or give --device cpu.")
        if reason and wanted in (None, "auto", "cuda"):
            log.warning("%s. Training goes on %s.", problem, "without it" if gpus else "on the CPU")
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
def describe(device: str) -> Processor:
    has_compiler = any(
        map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"])
    )
    if device == "cpu":
        features = torch.cpu.get_capabilities()
        name = str(features.get("cpu_name") or platform.machine())
        precision = "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"
        return Processor(device=device, name=name, precision=precision, can_compile=has_compiler)
    card = torch.cuda.get_device_properties(device)
    return Processor(
        device=device,
        name=card.name,
        # By capability, since torch reports emulated bf16 as supported.
        precision="bf16" if card.major >= 8 else "fp16" if card.major == 7 else "fp32",
        can_compile=has_compiler and card.major >= 7 and find_spec("triton") is not None,
        memory=torch.cuda.mem_get_info(device)[0],
    )


@cache
def peak(hardware: Processor, precision: str) -> tuple[float, str]:
    """The FLOP/s of a card or of one core that MFU is a share of, and where the figure comes from."""
    listed = peak_flops(hardware.name)
    if listed and precision != "fp32":
        return listed, f"the data sheet's dense peak of the {hardware.name}"
    n, best = 4096 if hardware.is_gpu else 384, float("inf")
    a = torch.rand(n, n, generator=torch.Generator().manual_seed(0)).to(hardware.device, DTYPES[precision])
    product: Callable[[], object] = lambda: (a @ a)[0, 0].item()  # noqa: E731
    if not hardware.is_gpu and precision == "fp32":  # torch's library is slow on some CPUs
        from ..kernels.cpu.matmul import matmul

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
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
