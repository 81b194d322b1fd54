"""The way from packed weights to operands, and from their sums back to the product, on either vendor's GPU."""

import triton
import triton.language as tl

from ..codec import UNIT_SCALE, scale_value
from . import amd, nvidia
from .weights import Corner


@triton.jit
def load_row_scales(w_scales: tl.tensor, first_n: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    if SPEC.fp16 or SPEC.fp8:
        return (amd.load_row_scales if SPEC.amd else nvidia.load_row_scales)(w_scales, first_n, SPEC)
    else:
        return UNIT_SCALE


@triton.jit
def load(corner: Corner, row_scales: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    return (amd.load if SPEC.amd else nvidia.load)(corner, row_scales, SPEC)


@triton.jit
def decode(step: tl.tuple, PRODUCT: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    return (amd.decode if SPEC.amd else nvidia.decode)(step, PRODUCT, SPEC)


@triton.jit
def columns_of(PRODUCT: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """Of a step's x, those that meet this operand's. For raw weights, and for FP8, a pass has interleaved x."""
    return (amd.columns if SPEC.amd else nvidia.columns)(PRODUCT, SPEC)


@triton.jit
def restore(
    total: tl.tensor,
    w_scales: tl.tensor,
    first_n: tl.tensor,
    x_row_scales: tl.tensor,
    x_rows: tl.tensor,
    present: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """From (block_n, block_m) sums, the product's (block_m, block_n) tile, with what both operands were divided by."""
    total = (amd.restore if SPEC.amd else nvidia.restore)(total, w_scales, first_n, SPEC).T
    if x_row_scales is not None:
        total *= scale_value(tl.load(x_row_scales + x_rows, mask=present, other=UNIT_SCALE))[:, None]
    return total
