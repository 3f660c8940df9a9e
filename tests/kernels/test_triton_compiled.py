"""Compile the chosen tiles ahead of time, through the op's own launches, and inspect the binaries."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from isoflop.kernels import triton_attention  # noqa: E402
from isoflop.kernels.triton_tiles import choose_tiles, fits_one_block  # noqa: E402
from tests.kernels.hopper_faults import hopper_faults  # noqa: E402

# What one block may have, from the CUDA programming guide. A larger kernel compiles, then fails to launch.
SHARED_BYTES = {80: 166_912, 86: 101_376, 90: 232_448, 120: 101_376}


def compile_both(monkeypatch, sm, length, head_dim, dtype):
    """The forward and backward binaries, specialised as a real launch on such a card would be."""
    binaries = []
    card = SimpleNamespace(
        get_current_device=lambda: f"sm_{sm}",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", sm, 32),
    )

    def compile_only(kernel, *args, warmup, **options):
        binaries.append(run(kernel, *args, warmup=True, **options))

    run = triton.JITFunction.run
    qkv, cos, sin, dout = triton_attention.random_inputs(1, length, 1, head_dim, dtype, "cpu")
    forward, backward = choose_tiles(length, head_dim, dtype, divmod(sm, 10))
    with monkeypatch.context() as patch:
        patch.setattr(triton.runtime.driver, "_active", card)
        patch.setattr(triton.JITFunction, "run", compile_only)
        saved = triton_attention.run_forward(qkv, cos, sin, forward, whole=not backward.step)
        triton_attention.run_backward(qkv, cos, sin, saved, dout, backward)
    return binaries


def dump(binary, option, folder):
    (folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
    tool = triton.knobs.nvidia.cuobjdump if option == "-res-usage" else triton.knobs.nvidia.nvdisasm
    return subprocess.check_output([tool.path, option, folder / "kernel.cubin"], text=True)


@pytest.mark.parametrize(
    ("sm", "length", "head_dim"),
    [
        (90, 24, 32),
        (90, 256, 64),
        (90, 1024, 64),
        (90, 96, 24),
        (80, 256, 64),
        (120, 256, 64),
        (120, 64, 128),
    ],
)
def test_tiles_fit_the_card_and_use_tensor_cores(monkeypatch, tmp_path, sm, length, head_dim):
    forward, backward = compile_both(monkeypatch, sm, length, head_dim, torch.bfloat16)
    for binary in (forward, backward):
        assert binary.metadata.shared <= SHARED_BYTES[sm]
        spilled = int(re.search(r"STACK:(\d+)", dump(binary, "-res-usage", tmp_path))[1])
        # A cap on registers doubles the programs on a multiprocessor, which is worth two spilled values.
        assert spilled <= (8 if binary.metadata.maxnreg else 0)
        code = dump(binary, "-c", tmp_path)
        assert "LDG.E.128" in code
        assert not re.search(r"\b(ATOMG?|REDG?)\.", code)
        if sm == 90 and head_dim == 64:
            # ptxas waits after every product when it cannot prove that overlapping them is safe.
            assert code.count("HGMMA") > 2 * code.count("WARPGROUP.DEPBAR") > 0
            assert hopper_faults(code) == []
        else:
            assert "HMMA" in code


def test_the_scan_finds_both_hopper_faults():
    lines = ["UMOV UR6, 0x40", "HGMMA.64x64x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0", "MOV R5, RZ", "EXIT"]
    faults = hopper_faults("".join(f"  /*0000*/ {line} ;\n" for line in lines))
    assert [fault.split(":")[0] for fault in faults] == ["in use", "never written"]


def test_the_widest_fp32_block_fits_a_consumer_card(monkeypatch):
    forward, backward = compile_both(monkeypatch, 120, 32, 128, torch.float32)
    assert max(forward.metadata.shared, backward.metadata.shared) <= SHARED_BYTES[120]


@pytest.mark.parametrize("sm", SHARED_BYTES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_choice_covers_its_sequence(sm, dtype):
    for length in (*range(1, 70), 256, 1000):
        for head_dim in range(2, 130, 2):
            for tile in choose_tiles(length, head_dim, dtype, divmod(sm, 10)):
                assert (tile.step == 0) == fits_one_block(length, dtype)
                assert tile.block % tile.step == 0 and tile.step >= 16 if tile.step else tile.block >= length
