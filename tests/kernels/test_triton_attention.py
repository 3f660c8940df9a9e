"""The op's guards and its self-check, and on a card its real answers."""

import pytest
import torch

pytest.importorskip("triton")

from isoflop.kernels import triton_attention
from isoflop.kernels.attention import attention, rotary_tables
from isoflop.kernels.triton_attention import (
    check_against_sdpa,
    fused_attention,
    random_inputs,
    why_unusable,
    why_wrong,
)
from tests.kernels.test_triton_interpreted import both_ways


@pytest.mark.parametrize(
    ("shape", "dtype", "table", "message"),
    [
        ((2, 8, 3, 32), torch.float32, (8, 16), "batch, length, 3"),
        ((2, 8, 3, 1, 32), torch.float64, (8, 16), "float64"),
        ((2, 8, 3, 1, 7), torch.float32, (8, 3), "even head size"),
        ((2, 8, 3, 1, 130), torch.float32, (8, 65), "up to 128"),
        ((2, 8, 3, 1, 32), torch.float32, (7, 16), r"must be \(8, 16\)"),
        ((1, 2**20, 3, 8, 128), torch.float32, (2**20, 64), "one sequence"),
    ],
)
def test_bad_input_is_refused(shape, dtype, table, message):
    qkv, table = torch.empty(shape, dtype=dtype, device="meta"), torch.empty(table, device="meta")
    with pytest.raises(ValueError, match=message):
        fused_attention(qkv, table, table)


@pytest.mark.parametrize(
    ("device", "capability", "head_dim", "reason"),
    [("cuda", (7, 5), 64, "7.5"), ("cuda", (9, 0), 256, "256"), ("cpu", None, 64, "NVIDIA")],
)
def test_why_unusable_names_the_cause(monkeypatch, device, capability, head_dim, reason):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert reason in why_unusable(device, head_dim)


def test_an_ampere_card_is_usable(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    assert why_unusable("cuda", 24) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("length", [24, 256])
def test_the_check_allows_rounding_and_nothing_more(dtype, length):
    inputs = random_inputs(4, length, 2, 32, dtype, "cpu")
    out, dqkv = both_ways(attention, *inputs)
    assert why_wrong(*inputs, out, dqkv) is None
    assert "output" in why_wrong(*inputs, out * 1.03, dqkv)
    for part, name in enumerate(["query", "key", "value"]):
        for fault in (0.5, torch.nan):
            broken = dqkv.clone()
            broken[-1, -1, part, -1, -1] += fault
            assert name in why_wrong(*inputs, out, broken)


def test_the_check_reports_a_kernel_that_cannot_run(monkeypatch):
    def fail(*_):
        raise RuntimeError("out of shared memory")

    monkeypatch.setattr(triton_attention, "_launch", fail)
    assert "out of shared memory" in check_against_sdpa(1, 8, 1, 16, torch.float32, "cpu")


@pytest.mark.gpu
class TestOnACard:
    @pytest.fixture(autouse=True)
    def usable(self):
        if reason := why_unusable("cuda", 64):
            pytest.skip(reason)

    @pytest.mark.parametrize(
        ("shape", "dtype"),
        [
            ((512, 24, 4, 32), torch.bfloat16),
            ((64, 256, 8, 64), torch.bfloat16),
            ((4, 1000, 3, 64), torch.bfloat16),
            ((16, 96, 5, 32), torch.bfloat16),
            ((8, 131, 3, 40), torch.bfloat16),
            ((8, 200, 2, 128), torch.bfloat16),
            ((8, 64, 3, 48), torch.bfloat16),
            ((8, 50, 1, 24), torch.float16),
            ((8, 77, 2, 12), torch.float16),
            ((8, 22, 1, 8), torch.float32),
            ((8, 77, 2, 24), torch.float32),
        ],
        ids=str,
    )
    def test_matches_sdpa(self, shape, dtype):
        assert check_against_sdpa(*shape, dtype, "cuda") is None

    @pytest.mark.parametrize("shape", [(512, 24, 4, 32), (64, 256, 8, 64)], ids=str)
    def test_compiled_and_captured_it_repeats_exactly(self, shape):
        inputs = random_inputs(*shape, torch.bfloat16, "cuda")
        compiled = torch.compile(fused_attention, fullgraph=True, dynamic=False)
        both_ways(compiled, *inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = both_ways(compiled, *inputs)
        for _ in range(20):
            inputs[0].normal_()
            graph.replay()
            assert all(map(torch.equal, captured, both_ways(fused_attention, *inputs)))

    def test_offsets_beyond_32_bits(self):
        if torch.cuda.mem_get_info()[0] < 20e9:
            pytest.skip("needs 20 GB of free memory")
        qkv = torch.randn(5500, 256, 3, 8, 64, dtype=torch.bfloat16, device="cuda")
        dout = torch.randn_like(qkv[:, :, 0])
        cos, sin = (table.cuda() for table in rotary_tables(256, 64))
        assert qkv[:-2].numel() > 2**31
        out, dqkv = both_ways(fused_attention, qkv, cos, sin, dout)
        assert why_wrong(qkv[-2:], cos, sin, dout[-2:], out[-2:], dqkv[-2:]) is None
