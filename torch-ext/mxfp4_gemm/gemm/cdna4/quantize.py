"""The quantising pass, with gfx950's FP4 convert."""

import triton
import triton.language as tl

from ..quantize import quantize_with
from .convert import quantize_tile


@triton.jit(do_not_specialize=["m"])
def quantize_kernel(
    x: tl.tuple,
    rotation: tl.tuple,
    data: tl.tensor,
    scales: tl.tensor,
    m: tl.tensor,
    K: tl.constexpr,
    CARRY: tl.constexpr,
    SIDE: tl.constexpr,
    SCALES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    quantize_with(quantize_tile, x, rotation, data, scales, m, K, CARRY, SIDE, SCALES, BLOCK_M, BLOCK_K, DEPENDENT)
