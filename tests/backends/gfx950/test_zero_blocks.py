"""Weight-only redoes a tile in software for extreme scales, but not for those that quantisers give to zeros."""

import pytest
import torch

import calls
import mxfp4_gemm
import oracle

from .cases import check, pinned_triton
from .device import mi355x

# Prepared weights are shuffled where their shape allows, and plain in the last case.
every_weight = pytest.mark.parametrize(
    "layout, shape, dtype",
    [
        ("shuffled", (4, 64, 1024), torch.bfloat16),
        ("prepared", (4, 64, 1024), torch.float16),
        ("prepared", (4, 67, 352), torch.bfloat16),
    ],
)


def instructions(layout, x, data, scales):
    return [run.instructions for run in check("weight_only", layout, x, data, scales)]


@every_weight
def test_blocks_of_zeros_cost_nothing(layout, shape, dtype):
    x, data, scales = calls.operands(*shape, dtype)
    ordinary = instructions(layout, x, data, scales)
    data[3, :16], scales[3, 0] = 0, 0
    data[-1], scales[-1] = 0x88, 1  # a row that was multiplied by a mask keeps its signs
    assert instructions(layout, x, data, scales) == ordinary


@every_weight
def test_a_block_of_zeros_under_scale_255_is_nan(layout, shape, dtype):
    x, data, scales = calls.operands(*shape, dtype)
    data[3, :16], scales[3, 0] = 0, 255
    check("weight_only", layout, x, data, scales)


@pytest.mark.parametrize("place", [torch.clone, calls.column_major])
@pytest.mark.parametrize("scale", [0, 1])
def test_one_value_anywhere_in_a_block_keeps_its_tiny_scale(place, scale):
    """Each matrix is a tile of its own, with a single bit set: each magnitude bit of each element of one block."""
    codes = torch.zeros(96, 16, 64, dtype=torch.uint8)
    index = torch.arange(96)
    codes[index, index % 16, 32 + index // 3] = (1 << index % 3).to(torch.uint8)
    data, scales = codes[..., 0::2] | codes[..., 1::2] << 4, torch.full((96, 16, 2), scale, dtype=torch.uint8)
    x = torch.full((96, 1, 64), 2.0**100, dtype=torch.bfloat16)
    with mi355x():
        y = mxfp4_gemm.batched_gemm_a16wfp4(x, place(data), scales, torch.float32, prequant=False)
    assert torch.equal(y.double(), x.double() @ oracle.dequantize(data, scales).mT)


@pinned_triton
def test_looking_for_zeros_is_cheap():
    (count,) = instructions("shuffled", *calls.operands(4, 64, 1024))
    assert count <= 700
