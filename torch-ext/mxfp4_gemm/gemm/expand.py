"""One program writes a (BLOCK_M, BLOCK_K) tile of x as dense floats, for `dequantize` and for bf16 main loops.

x is MXFP4 when it comes with scales. Otherwise it is floats, which are rotated and rounded to their MXFP4 values if
there is a CARRY.
"""

import triton
import triton.language as tl

from .addresses import element, strided_scale_offsets
from .codec import UNIT_SCALE, block_scale, decode, round_trip, split_half
from .dependent_launch import begin_pass
from .orders import in_order
from .rotate import load_rotated


@triton.jit(do_not_specialize=["m", "term_rows"])
def expand_kernel(
    x: tl.tuple,
    scales: tl.tuple,
    rotation: tl.tuple,
    out: tl.tensor,
    m: tl.tensor,
    term_rows: tl.tensor,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    SCALES: tl.constexpr,
    CARRY: tl.constexpr,
    SIDE: tl.constexpr,
    TERMS: tl.constexpr,
    ORDER: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    TILES_K: tl.constexpr = (PADDED_K + BLOCK_K - 1) // BLOCK_K
    rows = ((tl.program_id(0) // TILES_K).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    tile_k = (tl.program_id(0) % TILES_K).to(tl.int64)
    columns = tile_k * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    begin_pass(DEPENDENT)
    if scales is not None:
        pairs = tile_k * (BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)[None, :]
        blocks = tile_k * (BLOCK_K // 32) + tl.arange(0, BLOCK_K // 32)[None, :]
        offsets = strided_scale_offsets(rows, blocks, scales.row_stride, scales.column_stride, SCALES)
        values = decode(
            tl.load(element(x, rows, pairs), mask=(rows < m) & (pairs < K // 2), other=0),
            tl.load(scales.pointer + offsets, mask=(rows < m) & (blocks < K // 32), other=UNIT_SCALE),
        )
    else:
        values = load_rotated(element(x, rows, columns), (rows < m) & (columns < K), rotation, SIDE)
        if CARRY is not None:
            by_block = values.to(tl.float32).reshape(BLOCK_M, BLOCK_K // 32, 32)
            scale = block_scale(by_block, CARRY)
            values = round_trip(by_block, scale, scale).reshape(BLOCK_M, BLOCK_K)

    if TERMS == 1:
        values = values.to(out.dtype.element_ty)
    values = in_order(values, ORDER)
    inside = (rows < m) & (columns < PADDED_K)
    if TERMS == 2:
        values, remainder = split_half(values)
        tl.store(out + (rows + term_rows) * PADDED_K + columns, remainder, mask=inside)
    tl.store(out + rows * PADDED_K + columns, values, mask=inside)
