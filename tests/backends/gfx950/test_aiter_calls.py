"""aiter's stacks and FP8 rows, through the machine code. The interpreter refuses any access outside a tensor."""

import pytest

import aiter_calls
import calls
from aiter_calls import BF16, FP4, FP8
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
                (mi355x, "separated", FP8, 3),
                (mi355x, "interleave", FP8, 100),
                (mi355x, "interleave", FP4, 100),
                (mi300, "interleave", FP8, 100),
            ]
        ),
    ],
)
def test_a_layer(chip, gate_mode, gate, quant_dtype_a, tokens):
    with chip():
        aiter_calls.check_layer("cpu", gate_mode, gate, quant_dtype_a, tokens)


@pytest.mark.parametrize("gate_mode, mode, quant_dtype_a", [("separated", "w4a4", FP4), ("interleave", "w4a8", FP8)])
def test_a_layer_in_the_largest_tiles(force, gate_mode, mode, quant_dtype_a):
    """Whose second reaches past the last row of up."""
    config = cdna4.Config(block_m=128, block_n=256, block_k=256, two_pass=mode == "w4a4")
    force(mode, "shuffled", 20, 384, 1152, config, experts=2)
    with mi355x() as runs:
        aiter_calls.check_layer("cpu", gate_mode, "swiglu", quant_dtype_a, 10, experts=2, hidden=1152)
    assert "quadrants" in kernels(runs)


@pytest.mark.parametrize("chip, config", [(mi355x, None), (mi355x, {"NUM_KSPLIT": 2}), (mi300, None)])
def test_gemm_a8wfp4(chip, config):
    with chip():
        aiter_calls.check_a8wfp4("cpu", 13, 131, 1056, place=calls.inset, config=config)


def test_gemm_a8wfp4_in_the_largest_tiles(force):
    force("w4a8", "plain", 130, 260, 1024, cdna4.Config(block_m=128, block_n=256, block_k=256))
    with mi355x() as runs:
        aiter_calls.check_a8wfp4("cpu", 130, 260, 1024)
    assert "quadrants" in kernels(runs)
