"""One program computes one tile of x @ W.T on gfx950, over one split of K, and finishes it.

This file maps programs to tiles; `loop.py` multiplies.
"""

import triton
import triton.language as tl

from ..addresses import banded_tile
from ..epilogue import finish
from ..schedule import locate, row_tiles, rows_of_y
from .loop import multiply

XCDS = tl.constexpr(8)


@triton.jit
def gather_by_xcd(program: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Renumbers the programs so that each XCD, which has an L2 cache of its own, gets a run of consecutive numbers.

    The hardware deals programs to the XCDs in turn. Only speed depends on that.
    """
    xcd = program % XCDS
    return xcd * (programs // XCDS) + tl.minimum(xcd, programs % XCDS) + program // XCDS


@triton.jit
def _place(
    m: tl.tensor, stack: tl.tuple, LOOP: tl.constexpr, ROW_TILES: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row of tiles, column of tiles and split."""
    COLUMN_TILES: tl.constexpr = (LOOP.n + LOOP.block_n - 1) // LOOP.block_n
    SPLITS: tl.constexpr = (LOOP.k + LOOP.span - 1) // LOOP.span
    height = ROW_TILES if ROW_TILES else row_tiles(m, stack, LOOP.block_m)
    tile = tl.program_id(0)
    tl.assume(tile >= 0)
    # The experts' spare tiles come last, so runs of consecutive numbers would leave whole XCDs idle.
    if ROW_TILES != 1 and (stack is None or stack.batch):
        tile = gather_by_xcd(tile, height * COLUMN_TILES)
    if ROW_TILES:
        tile_m, tile_n = tile % ROW_TILES, tile // ROW_TILES
    else:
        tile_m, tile_n = banded_tile(tile, height, COLUMN_TILES, GROUP)
    tl.assume(tile_m >= 0)
    tl.assume(tile_n >= 0)
    return tile_m, tile_n, tl.program_id(1) if SPLITS > 1 else tl.zeros((), tl.int32)


@triton.jit(do_not_specialize=["m"])
def cdna4_kernel(
    w: tl.tensor,
    w_scales: tl.tensor,
    x: tl.tuple,
    m: tl.tensor,
    x_scales: tl.tuple,
    rotation: tl.tuple,
    plane_stride: tl.tensor,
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
    tile_m, tile_n, split = _place(m, stack, LOOP, ROW_TILES, GROUP)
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
        x, x_scales, sources, rotation, plane_stride, w, w_scales, row, end, column, split * LOOP.span, LOOP
    )
    rows = row + tl.arange(0, LOOP.block_m)[:, None]
    columns = column + tl.arange(0, LOOP.block_n)[None, :]
    inside = rows < end
    if LOOP.n % LOOP.block_n:
        inside &= columns < LOOP.n
    finish(total, rows_of_y(split * m + rows, matrix, m, stack), columns, inside, matrix, output, EPILOGUE)
