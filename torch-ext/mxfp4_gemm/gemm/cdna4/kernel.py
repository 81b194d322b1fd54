"""One program computes one tile of x @ W.T on gfx950, over one split of K, and finishes it.

`placement.py` maps programs to tiles, and `loop.py` multiplies.
"""

import triton
import triton.language as tl

from ..blocks import store_blocks
from ..epilogue import finish, results
from ..schedule import locate, rows_of_y
from .loop import multiply
from .placement import place


@triton.jit(do_not_specialize=["m"])
def cdna4_kernel(
    w: tl.tensor,
    w_scales: tl.tensor,
    x: tl.tuple,
    m: tl.tensor,
    x_scales: tl.tuple,
    rotation: tl.tuple,
    term_stride: tl.tensor,
    output: tl.tuple,
    stack: tl.tuple,
    sources: tl.tensor,
    EPILOGUE: tl.constexpr,
    LOOP: tl.constexpr,
    ROW_TILES: tl.constexpr,
    GROUP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """ROW_TILES, unless 0, is the grid's height whatever m is, which spares divisions. WIDE makes offsets 64-bit."""
    tl.assume(m > 0)
    tile_m, tile_n, split = place(m, stack, LOOP, ROW_TILES, GROUP)
    if WIDE:
        tile_m, tile_n, split = tile_m.to(tl.int64), tile_n.to(tl.int64), split.to(tl.int64)
    matrix, row, end = locate(tile_m, m, stack, LOOP.block_m)
    column = tile_n * LOOP.block_n
    if ROW_TILES > 2 or stack is not None:
        if row >= end:
            return
    if stack is not None:
        tl.assume(matrix >= 0)
        tl.assume(row >= 0)
        w += matrix * LOOP.w.matrix_stride
        w_scales += matrix * LOOP.w_scales.matrix_stride
    total = multiply(
        x, x_scales, sources, rotation, term_stride, w, w_scales, row, end, column, split * LOOP.span, LOOP
    )
    rows = row + tl.arange(0, LOOP.block_m)[:, None]
    columns = column + tl.arange(0, LOOP.block_n)[None, :]
    inside = rows < end
    if LOOP.n % LOOP.block_n:
        inside &= columns < LOOP.n
    y_rows = rows_of_y(split * m + rows, matrix, m, stack)
    if EPILOGUE.in_blocks:
        hidden = results(total, y_rows, columns, inside, matrix, output, EPILOGUE)
        store_blocks(hidden, y_rows, rows < end, column, LOOP.n, output, EPILOGUE)
    else:
        finish(total, y_rows, columns, inside, matrix, output, EPILOGUE)
