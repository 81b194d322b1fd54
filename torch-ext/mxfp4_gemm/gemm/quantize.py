"""One program quantises a (BLOCK_M, BLOCK_K) tile of x, and writes its data and its scales, plain or shuffled."""

import triton
import triton.language as tl

from .addresses import element, scale_offsets
from .cdna4_convert import quantize_tile
from .codec import block_scale, encode
from .overlap import begin_pass


@triton.jit(do_not_specialize=["m"])
def quantize_kernel(
    x: tl.tuple,
    data: tl.tensor,
    scales: tl.tensor,
    m: tl.tensor,
    K: tl.constexpr,
    CARRY: tl.constexpr,
    SCALES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HARDWARE_CONVERT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # The grid also covers the padding of shuffled scales: rows to a multiple of 256, and blocks to one of 8.
    PADDED_K: tl.constexpr = (K + 255) // 256 * 256 if SCALES.shuffled else K
    TILES_K: tl.constexpr = (PADDED_K + BLOCK_K - 1) // BLOCK_K
    rows = ((tl.program_id(0) // TILES_K).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    start = (tl.program_id(0) % TILES_K).to(tl.int64) * BLOCK_K
    columns = start + tl.arange(0, BLOCK_K)[None, :]
    begin_pass(OVERLAP)
    values = tl.load(element(x, rows, columns), mask=(rows < m) & (columns < K), other=0.0)
    if HARDWARE_CONVERT:
        packed, scale = quantize_tile(values, CARRY, True)
    else:
        values = values.to(tl.float32).reshape(BLOCK_M, BLOCK_K // 32, 32)
        scale = block_scale(values, CARRY)
        even, odd = tl.split(encode(values, scale).reshape(BLOCK_M, BLOCK_K // 2, 2))
        packed = (even | odd << 4).to(tl.uint8)
    pairs = start // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
    tl.store(data + rows * (K // 2) + pairs, packed, mask=(rows < m) & (pairs < K // 2))

    blocks = start // 32 + tl.arange(0, BLOCK_K // 32)[None, :]
    scale = scale.reshape(BLOCK_M, BLOCK_K // 32)
    inside = (rows < m) & (blocks < K // 32)
    if SCALES.shuffled:
        scale = tl.where(inside, scale, 127)
        inside = (rows < (m + 255) // 256 * 256) & (blocks < PADDED_K // 32)
    tl.store(scales + scale_offsets(rows, blocks, SCALES), scale.to(tl.uint8), mask=inside)
