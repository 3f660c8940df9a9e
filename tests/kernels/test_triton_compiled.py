"""Compile the chosen tiles ahead of time, through a step's own launches, and inspect the binaries."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from isoflop.core import Architecture, Size  # noqa: E402
from isoflop.core.models.architecture import addition_gpt  # noqa: E402
from isoflop.core.models.specs import Muon  # noqa: E402
from isoflop.kernels.triton import attention, blocks  # noqa: E402
from isoflop.kernels.triton.launch import Launch  # noqa: E402
from isoflop.kernels.triton.tiles import attention_tiles  # noqa: E402
from isoflop.trainer.engine import triton_model  # noqa: E402
from isoflop.trainer.engine.device import Backend  # noqa: E402
from isoflop.trainer.engine.step import Step  # noqa: E402
from isoflop.trainer.engine.transformer import Transformer  # noqa: E402
from tests.kernels.hopper_faults import hopper_faults  # noqa: E402

# What one block may have, from the CUDA programming guide. A larger kernel compiles, then fails to launch.
SHARED_BYTES = {80: 166_912, 86: 101_376, 90: 232_448, 120: 101_376}


def binaries(monkeypatch, sm, architecture):
    """Those of a step of 64 sequences, specialised as real launches on such a card would be."""
    card = SimpleNamespace(
        get_current_device=lambda: f"sm_{sm}",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", sm, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    for module in (attention, blocks, triton_model):
        monkeypatch.setattr(module, "capability", lambda _: divmod(sm, 10))
    backend = Backend(device="meta", precision="bf16", micro_batch=64, triton_step=True)
    shape = 64, architecture.block_size + 1
    step = Step(
        Transformer(architecture), backend, shape, 1, Muon(0.99, 2) if architecture.zero_residuals else None
    )
    return {launch.compile() for launch in step.triton_launches() if isinstance(launch, Launch)}


def dump(binary, option, folder):
    (folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
    tool = triton.knobs.nvidia.cuobjdump if option == "-res-usage" else triton.knobs.nvidia.nvdisasm
    return subprocess.check_output([tool.path, option, folder / "kernel.cubin"], text=True)


@pytest.mark.parametrize(
    ("sm", "architecture"),
    [
        (90, Architecture(Size(128, 1, 2))),
        (90, Architecture(Size(512, 1, 8))),
        (90, Architecture(Size(32, 1, 1), 13, 20, **addition_gpt(6))),
        (90, Architecture(Size(48, 2, 3), zero_residuals=True)),
        (80, Architecture(Size(192, 1, 3))),
        (120, Architecture(Size(256, 1, 2))),
        (80, Architecture(Size(192, 1, 3), zero_residuals=True)),
        (120, Architecture(Size(256, 1, 2), zero_residuals=True)),
    ],
    ids=lambda value: str(getattr(value, "size", value)),
)
def test_tiles_fit_the_card_and_use_tensor_cores(monkeypatch, tmp_path, sm, architecture):
    for binary in binaries(monkeypatch, sm, architecture):
        assert binary.metadata.shared <= SHARED_BYTES[sm], binary.name
        spilled = int(re.search(r"STACK:(\d+)", dump(binary, "-res-usage", tmp_path))[1])
        # A cap on registers lets more programs share a multiprocessor, which is worth some spills.
        assert spilled <= (128 if binary.metadata.maxnreg else 16), binary.name
        code = dump(binary, "-c", tmp_path)
        assert not re.search(r"\b(ATOMG?|REDG?)\.", code), binary.name
        if "tt.dot" in binary.asm["ttir"]:
            assert re.search("HG?MMA", code), binary.name
            assert (
                re.search("UTMALDG" if sm >= 90 else r"LDG(STS)?\.E\S*\.128", code)
                and "LDG.E.U16" not in code
            ), binary.name
        if binary.name in ("momentum", "normalise", "move"):  # whole vectors, transposed or not
            assert re.search(r"LDG\.E\S*\.128", code), binary.name
            assert not re.search(r"(LDG|STG)\.E\.U16", code), binary.name
        if "HGMMA" in code:
            assert hopper_faults(code) == [], binary.name


def test_the_scan_finds_both_hopper_faults():
    lines = ["UMOV UR6, 0x40", "HGMMA.64x64x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0", "MOV R5, RZ", "EXIT"]
    faults = hopper_faults("".join(f"  /*0000*/ {line} ;\n" for line in lines))
    assert [fault.split(":")[0] for fault in faults] == ["in use", "never written"]


@pytest.mark.parametrize("sm", SHARED_BYTES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_step_of_attention_divides_its_block(sm, dtype):
    for length in (*range(1, 70), 256, 1000):
        for head_dim in range(8, 129, 8):
            for tile in attention_tiles(length, head_dim, dtype, divmod(sm, 10)):
                assert tile.rows % tile.columns == 0 and tile.columns >= 16
