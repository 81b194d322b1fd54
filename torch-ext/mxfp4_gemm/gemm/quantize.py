"""One program quantises a (BLOCK_M, BLOCK_K) tile of x, and writes its data and its scales, plain or shuffled."""

import triton
import triton.language as tl

from .addresses import element, scale_offsets
from .codec import UNIT_SCALE, quantize_tile
from .dependent_launch import begin_pass
from .rotate import load_rotated


@triton.jit
def quantize_with(
    QUANTIZE_TILE: tl.constexpr,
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
    # The grid also covers the padding of shuffled scales: rows to a multiple of 256, and blocks to one of 8.
    PADDED_K: tl.constexpr = (K + 255) // 256 * 256 if SCALES.layout == "shuffled" else K
    TILES_K: tl.constexpr = (PADDED_K + BLOCK_K - 1) // BLOCK_K
    rows = ((tl.program_id(0) // TILES_K).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    start = (tl.program_id(0) % TILES_K).to(tl.int64) * BLOCK_K
    columns = start + tl.arange(0, BLOCK_K)[None, :]
    begin_pass(DEPENDENT)
    values = load_rotated(element(x, rows, columns), (rows < m) & (columns < K), rotation, SIDE)
    packed, scale = QUANTIZE_TILE(values, CARRY)
    pairs = start // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
    tl.store(data + rows * (K // 2) + pairs, packed, mask=(rows < m) & (pairs < K // 2))

    blocks = start // 32 + tl.arange(0, BLOCK_K // 32)[None, :]
    inside = (rows < m) & (blocks < K // 32)
    if SCALES.layout == "shuffled":
        scale = tl.where(inside, scale, UNIT_SCALE)
        inside = (rows < (m + 255) // 256 * 256) & (blocks < PADDED_K // 32)
    tl.store(scales + scale_offsets(rows, blocks, SCALES), scale.to(tl.uint8), mask=inside)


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
