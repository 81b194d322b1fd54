"""One program multiplies BLOCK_M rows of x by BLOCK_N rows of the weights, over one split's SPAN of K.

It decodes the weights to bf16 in plain Triton. x arrives as floats: W4A4 and W4A8 have rounded it in an earlier pass.
"""

import triton
import triton.language as tl

from .addresses import BAND_ROWS, banded_tile, data_offsets, element, scale_offsets
from .codec import UNIT_SCALE, decode, scale_value, split_half
from .epilogue import finish
from .schedule import locate, row_tiles, rows_of_y


@triton.jit(do_not_specialize=["m"])
def portable_kernel(
    x: tl.tuple,
    x_row_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    output: tl.tuple,
    m: tl.tensor,
    stack: tl.tuple,
    sources: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    W: tl.constexpr,
    W_SCALES: tl.constexpr,
    EPILOGUE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tile_m, tile_n = banded_tile(
        tl.program_id(0), row_tiles(m, stack, BLOCK_M), (N + BLOCK_N - 1) // BLOCK_N, BAND_ROWS
    )
    split = tl.program_id(1).to(tl.int64)
    matrix, first_m, end = locate(tile_m.to(tl.int64), m, stack, BLOCK_M)
    if stack is not None:
        if end == 0:
            return
        w += matrix * W.matrix_stride
        w_scales += matrix * W_SCALES.matrix_stride
    rows = (first_m + tl.arange(0, BLOCK_M))[:, None]
    x_rows = rows if sources is None else tl.load(sources + rows, mask=rows < end, other=0).to(tl.int64)
    features = tile_n.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    w_rows = features[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    first = split * (SPAN // BLOCK_K)
    for step in range(first, tl.minimum(first + SPAN // BLOCK_K, (K + BLOCK_K - 1) // BLOCK_K)):
        columns = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        pairs = step * (BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)[None, :]
        blocks = step * (BLOCK_K // 32) + tl.arange(0, BLOCK_K // 32)[None, :]
        values = tl.load(element(x, x_rows, columns), mask=(rows < end) & (columns < K), other=0.0)
        data = tl.load(w + data_offsets(w_rows, pairs, W), mask=(w_rows < N) & (pairs < K // 2), other=0)
        scale_pointers = w_scales + scale_offsets(w_rows, blocks, W_SCALES)
        scales = tl.load(scale_pointers, mask=(w_rows < N) & (blocks < K // 32), other=UNIT_SCALE)
        weights = decode(data, scales).to(tl.bfloat16).T
        if values.dtype == tl.float16:
            values, remainder = split_half(values)
            total = tl.dot(remainder, weights, total)
        total = tl.dot(values, weights, total)
    if x_row_scales is not None:
        total *= scale_value(tl.load(x_row_scales + x_rows, mask=rows < end, other=UNIT_SCALE))
    outputs = features[None, :]
    inside = (rows < end) & (outputs < N)
    finish(total, rows_of_y(split * m + rows, matrix, m, stack), outputs, inside, matrix, output, EPILOGUE)
