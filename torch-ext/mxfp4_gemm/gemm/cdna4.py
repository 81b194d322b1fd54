"""One program computes one tile of x @ W.T on gfx950, over one split of K, and finishes it.

This file maps programs to tiles; `cdna4_loop.py` multiplies.
"""

import triton
import triton.language as tl

from .addresses import grouped_tile
from .cdna4_loop import multiply
from .epilogue import finish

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
    m: tl.tensor, LOOP: tl.constexpr, ROW_TILES: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row of tiles, column of tiles and split."""
    COLUMN_TILES: tl.constexpr = (LOOP.n + LOOP.block_n - 1) // LOOP.block_n
    SPLITS: tl.constexpr = (LOOP.k + LOOP.span - 1) // LOOP.span
    row_tiles = ROW_TILES if ROW_TILES else tl.cdiv(m, LOOP.block_m)
    tile = tl.program_id(0)
    tl.assume(tile >= 0)
    if ROW_TILES != 1:
        tile = gather_by_xcd(tile, row_tiles * COLUMN_TILES)
    if ROW_TILES:
        tile_m, tile_n = tile % ROW_TILES, tile // ROW_TILES
    else:
        tile_m, tile_n = grouped_tile(tile, row_tiles, COLUMN_TILES, GROUP)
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
    plane_stride: tl.tensor,
    y: tl.tuple,
    bias: tl.tuple,
    alpha: tl.tensor,
    beta: tl.tensor,
    ACTIVATION: tl.constexpr,
    LOOP: tl.constexpr,
    ROW_TILES: tl.constexpr,
    GROUP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """ROW_TILES, unless 0, is the grid's height whatever m is, which spares divisions. WIDE makes offsets 64-bit."""
    tl.assume(m > 0)
    tile_m, tile_n, split = _place(m, LOOP, ROW_TILES, GROUP)
    if WIDE:
        tile_m, tile_n, split = tile_m.to(tl.int64), tile_n.to(tl.int64), split.to(tl.int64)
    row, column = tile_m * LOOP.block_m, tile_n * LOOP.block_n
    if ROW_TILES > 2:
        if row >= m:
            return
    total = multiply(x, x_scales, plane_stride, w, w_scales, row, m, column, split * LOOP.span, LOOP)
    rows = row + tl.arange(0, LOOP.block_m)[:, None]
    columns = column + tl.arange(0, LOOP.block_n)[None, :]
    inside = rows < m
    if LOOP.n % LOOP.block_n:
        inside &= columns < LOOP.n
    finish(total, split * m + rows, columns, inside, y, bias, alpha, beta, ACTIVATION)
