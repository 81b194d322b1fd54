"""aiter's stacks and FP8 rows, through the machine code. The interpreter refuses any access outside a tensor."""

import pytest
import torch

import aiter_calls
import calls
import mxfp4_gemm as mx
import oracle
from aiter_calls import BF16, FP4, FP8, both_gate_modes
from mxfp4_gemm.backends import cdna4

from .cases import kernels
from .device import mi300, mi355x


@pytest.mark.parametrize(
    "chip, gate_mode, gate, quant_dtype_a, tokens",
    [
        (mi355x, "separated", "silu", FP4, 3),
        (mi355x, "interleave", "swiglu", BF16, 3),
        (mi300, "separated", "swiglu", BF16, 3),
        *(
            pytest.param(chip, gate_mode, "clamped", product, tokens, marks=pytest.mark.sweep)
            for chip, gate_mode, product, tokens in [
                (mi355x, "separated", BF16, 100),
                (mi355x, "interleave", FP8, 100),
                (mi355x, "interleave", FP4, 100),
                (mi300, "interleave", FP8, 100),
                (mi300, "separated", FP4, 100),
            ]
        ),
    ],
)
def test_a_layer(chip, gate_mode, gate, quant_dtype_a, tokens):
    with chip():
        aiter_calls.check_layer("cpu", gate_mode, gate, quant_dtype_a, tokens)


@pytest.mark.parametrize(
    "gate_mode, mode, quant_dtype_a",
    [
        ("separated", "w4a4", FP4),
        pytest.param("interleave", "w4a8", FP8, marks=pytest.mark.sweep),
        pytest.param("interleave", "weight_only", BF16, marks=pytest.mark.sweep),
        pytest.param("separated", "weight_only", BF16, marks=pytest.mark.sweep),
    ],
)
def test_a_layer_in_the_largest_tiles(force, gate_mode, mode, quant_dtype_a):
    """Whose second reaches past the last row of up."""
    config = cdna4.Config(
        block_m=128, block_n=256, block_k=128 if mode == "weight_only" else 256, two_pass=mode == "w4a4"
    )
    force(mode, "shuffled", 20, 384, 1152, config, experts=2)
    with mi355x() as runs:
        aiter_calls.check_layer("cpu", gate_mode, "swiglu", quant_dtype_a, 10, experts=2, hidden=1152)
    assert "quadrants" in kernels(runs)


@pytest.mark.sweep
@both_gate_modes
@pytest.mark.parametrize("block_n", [32, 64, 256])
def test_each_way_of_loading_scales(force, gate_mode, block_n):
    """A tile has one group of 32 rows, or one of the gate's and one of up's, or reaches past the last."""
    force("w4a4", "shuffled", 6, 384, 320, cdna4.Config(block_m=16, block_n=block_n, block_k=256), experts=3)
    with mi355x() as runs:
        aiter_calls.check_layer("cpu", gate_mode, "silu", FP4, 3)
    assert next(run for run in runs if "LOOP" in run.launch.arguments).launch.arguments["LOOP"].block_n == block_n


@pytest.mark.parametrize(
    "chip, config", [(mi355x, {"NUM_KSPLIT": 2}), pytest.param(mi300, None, marks=pytest.mark.sweep)]
)
def test_gemm_a8wfp4(chip, config):
    with chip():
        aiter_calls.check_a8wfp4("cpu", 13, 131, 1056, place=calls.inset, config=config)


@pytest.mark.sweep
def test_gemm_a8wfp4_in_the_largest_tiles(force):
    force("w4a8", "plain", 130, 260, 1024, cdna4.Config(block_m=128, block_n=256, block_k=256))
    with mi355x() as runs:
        aiter_calls.check_a8wfp4("cpu", 130, 260, 1024)
    assert "quadrants" in kernels(runs)


@pytest.mark.parametrize("chip", [mi355x, mi300], ids=["gfx950", "gfx942"])
def test_the_hip_quantiser_and_the_batched_pre_quant(chip):
    x, data, scales = calls.operands(2 * 5, 2 * 40, 160)
    batches = [tensor.unflatten(0, (2, -1)) for tensor in (x, data, scales)]
    with chip():
        codes, code_scales = mx.per_1x32_f4_quant_hip(x, shuffle=True)
        y = mx.batched_gemm_afp4wfp4_pre_quant(*batches)
    expected = oracle.quantize(x, "rceil")
    assert torch.equal(codes.view(torch.uint8), expected[0])
    assert torch.equal(code_scales.view(torch.uint8), oracle.shuffle_scales(expected[1]))
    for found, *operands in zip(y, *batches, strict=True):
        oracle.assert_close(found, *oracle.product(*operands, True))
