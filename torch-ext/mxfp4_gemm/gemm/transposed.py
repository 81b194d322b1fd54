"""The gradient of a stack's x: one program multiplies BLOCK_M rows by BLOCK_K columns of their expert's weights.

It serves every GPU and layout, and decodes the weights in registers.
"""

import triton
import triton.language as tl

from .addresses import data_offsets, element, scale_offsets
from .codec import NAN_SCALE, UNIT_SCALE, decode, scale_value
from .dependent_launch import begin_pass
from .exact import add_product
from .schedule import locate


@triton.jit(do_not_specialize=["m"])
def transposed_kernel(
    gradient: tl.tuple,
    w: tl.tensor,
    w_scales: tl.tensor,
    y: tl.tuple,
    m: tl.tensor,
    stack: tl.tuple,
    N: tl.constexpr,
    K: tl.constexpr,
    W: tl.constexpr,
    W_SCALES: tl.constexpr,
    MODERATE_SCALES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    TILES_K: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    TILED_128: tl.constexpr = W.layout == "tiled128"  # each byte of a tile then has weights of two blocks
    begin_pass(DEPENDENT)
    matrix, first_m, end = locate((tl.program_id(0) // TILES_K).to(tl.int64), m, stack, BLOCK_M)
    if end == 0:
        return
    w += matrix * W.matrix_stride
    w_scales += matrix * W_SCALES.matrix_stride
    rows, tile_k = (first_m + tl.arange(0, BLOCK_M))[:, None], (tl.program_id(0) % TILES_K).to(tl.int64)
    pairs = tile_k * (BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)[None, :]
    blocks = tile_k * (BLOCK_K // 32) + tl.arange(0, BLOCK_K // 32)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for start in range(0, N, BLOCK_N):
        features = start + tl.arange(0, BLOCK_N).to(tl.int64)
        across, down = features[None, :], features[:, None]
        values = tl.load(element(gradient, rows, across), mask=(rows < end) & (across < N), other=0.0)
        data = tl.load(w + data_offsets(down, pairs, W), mask=(down < N) & (TILED_128 | (pairs < K // 2)), other=0)
        inside = (down < N) & (blocks < K // 32)
        scales = tl.load(w_scales + scale_offsets(down, blocks, W_SCALES), mask=inside, other=UNIT_SCALE)
        if MODERATE_SCALES:  # there it marks a block of zeros: see `formats/tiled.py`
            scales = tl.where(scales == NAN_SCALE, UNIT_SCALE, scales).to(tl.uint8)
        if TILED_128:
            weights = decode(data, tl.full(scales.shape, UNIT_SCALE, tl.uint8)).reshape(BLOCK_N, 32, 4)
            weights = (weights * scale_value(scales)[:, None, :]).reshape(BLOCK_N, BLOCK_K)
        else:
            weights = decode(data, scales)
        total = add_product(total, values, weights.to(tl.bfloat16))
    if TILED_128 or W.layout == "tiled":  # back from the order of `formats/tiled.py`
        QUARTER: tl.constexpr = 32 if TILED_128 else 8
        total = total.reshape(total.numel // (4 * QUARTER), QUARTER, 4).permute(0, 2, 1).reshape(BLOCK_M, BLOCK_K)
    columns = tile_k * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    tl.store(element(y, rows, columns), total.to(y.pointer.dtype.element_ty), mask=(rows < end) & (columns < K))
