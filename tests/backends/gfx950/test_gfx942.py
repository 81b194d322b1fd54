"""MI300's machine code, which is the portable backend's. The interpreter refuses any access outside a tensor."""

import re

import pytest
import torch

import calls
import expert_layers as layers
import isa_report
import mxfp4_gemm
import oracle
from calls import FORMS, ragged
from mxfp4_gemm.backends import portable

from .cases import check, kernels, pinned_triton
from .device import MI300, mi300
from .errors import OutOfBounds, Race

DOCUMENTED_COUNT = 4193


@pytest.mark.parametrize("mode, layout", [*FORMS, ("w4a8", "prepared")])
def test_each_product_and_layout(mode, layout):
    """On views with NaN all round them, in sizes that no tile divides."""
    x, data, scales = ragged(layout, 13)
    x[7, 45], scales[3, 2] = float("nan"), 255
    runs = check(mode, layout, x, data, scales, chip=mi300, place=calls.inset)
    assert "portable" in kernels(runs) and all("gfx942" in run.assembly for run in runs)


@pytest.mark.parametrize("mode, dtype", [("weight_only", torch.float16), ("w4a4", torch.bfloat16)], ids=str)
def test_many_rows(mode, dtype):
    check(mode, "prepared", *calls.operands(131, 131, 288, dtype), chip=mi300, dtype=dtype)


def test_split_k_with_a_bias_and_an_activation():
    (x, data, scales), bias = calls.operands(3, 70, 2080, torch.float16), torch.arange(70.0) - 30
    with mi300() as runs:
        y = mxfp4_gemm.matmul(x, mxfp4_gemm.prepare_weight(data, scales), bias=bias, activation="gelu")
    oracle.assert_close(y, *oracle.finish(*oracle.product(x, data, scales, False), bias, "gelu"))
    assert kernels(runs)[-1] == "reduce"


@pytest.mark.parametrize(
    "mode, layout, dtype",
    [
        ("weight_only", "prepared", torch.float16),
        ("w4a8", "prepared", torch.bfloat16),
        ("w4a4", "plain", torch.bfloat16),
    ],
    ids=str,
)
def test_the_passes_around_the_vendor_gemm(force_config, monkeypatch, mode, layout, dtype):
    """In two panels, of which the second overhangs the weights."""
    shape = 37, 1100, 160
    monkeypatch.setattr(portable.vendor_gemm, "_most_tiles", lambda problem: 5)
    force_config(MI300, mode, "plain", *shape, portable.Config(16, 64, 128, 1, 4, 2, library=True))
    runs = check(mode, layout, *calls.operands(*shape, dtype), chip=mi300, place=calls.inset)
    assert kernels(runs)[-4:] == ["expand_panel", "finish_panel"] * 2


def test_a_rotation_of_fp16():
    x, data, scales = calls.operands(20, 40, 256, torch.float16)
    # A signed permutation, so that the rotated values are exact.
    rotation = torch.eye(32, dtype=x.dtype).roll(5, 0) * (-1) ** torch.arange(32)
    options = {"quantize_input": True, "rotation": rotation}
    with mi300():
        y = mxfp4_gemm.matmul(x, mxfp4_gemm.prepare_weight(data, scales), **options)
    oracle.assert_close(y, *oracle.product(x, data, scales, **options))


@torch.no_grad()
def _layer(arguments, *tensors):
    with mi300():
        return mxfp4_gemm.Experts(**arguments)(*tensors)


@layers.every_product
def test_experts_under_any_routing(quantize_input):
    layers.check_routings(_layer, quantize_input, 70)


@pytest.mark.parametrize("quantize_input, dtype", [("fp8", torch.bfloat16), (True, torch.float16)])
def test_hidden_values_are_quantised_by_the_gate(quantize_input, dtype):
    layers.check_hidden_values(_layer, 8, quantize_input, dtype)


def test_experts_in_fp16_with_their_gradients():
    arguments = layers.layer(hidden=96, inner=64, **layers.GPT_OSS)
    with mi300():
        module = mxfp4_gemm.Experts(**arguments)
        layers.assert_gradients(module, module, arguments, *layers.routed(arguments, 30, 2, torch.float16, among=6))


@pytest.mark.parametrize(
    "pattern, replacement, fault",
    [("s_barrier", "s_nop 0", Race), (r"(_store_\w+ .*)", r"\1 offset:4", OutOfBounds)],
    ids=["no barriers", "stores one element on"],
)
def test_a_planted_fault_is_caught(pattern, replacement, fault):
    with pytest.raises(fault), mi300(lambda text: re.sub(pattern, replacement, text)):
        calls.multiply("weight_only", "prepared", *ragged("prepared", 13), place=calls.inset)


@pinned_triton
def test_the_count_at_a_real_size_does_not_rise(monkeypatch):
    monkeypatch.setattr(isa_report, "_WHOLE_GRID_PRODUCTS", 0)  # a sample has the longest wave too
    report = isa_report.measure(isa_report.SHAPES["gfx942"][0], "gfx942", "weight-only")
    assert 0 < report["busiest_simd"] <= DOCUMENTED_COUNT and not report["spills"]
