"""Which tile, and which split of K, each program of a gfx950 kernel takes."""

import triton
import triton.language as tl

from ..addresses import banded_tile
from ..schedule import row_tiles

XCDS = tl.constexpr(8)


@triton.jit
def _gather_by_xcd(program: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Renumbers the programs so that each XCD, which has an L2 cache of its own, gets a run of consecutive numbers.

    The hardware deals programs to the XCDs in turn. Only speed depends on that.
    """
    xcd = program % XCDS
    return xcd * (programs // XCDS) + tl.minimum(xcd, programs % XCDS) + program // XCDS


@triton.jit
def place(
    m: tl.tensor, stack: tl.tuple, LOOP: tl.constexpr, ROW_TILES: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row of tiles, column of tiles or of sweeps, and split."""
    COLUMN_TILES: tl.constexpr = (LOOP.n - 1) // (LOOP.block_n * LOOP.sweep) + 1
    SPLITS: tl.constexpr = (LOOP.k + LOOP.span - 1) // LOOP.span
    height = ROW_TILES if ROW_TILES else row_tiles(m, stack, LOOP.block_m)
    tile = tl.program_id(0)
    tl.assume(tile >= 0)
    # The experts' spare tiles come last, so runs of consecutive numbers would leave whole XCDs idle.
    if ROW_TILES != 1 and (stack is None or stack.batch):
        tile = _gather_by_xcd(tile, height * COLUMN_TILES)
    if ROW_TILES:
        tile_m, tile_n = tile % ROW_TILES, tile // ROW_TILES
    elif LOOP.sweep > 1:
        # A division by a variable can leave the column in a vector register, and then each load is a loop over lanes.
        tile_m, tile_n = tile // COLUMN_TILES, tile % COLUMN_TILES
    else:
        tile_m, tile_n = banded_tile(tile, height, COLUMN_TILES, GROUP)
    tl.assume(tile_m >= 0)
    tl.assume(tile_n >= 0)
    return tile_m, tile_n, tl.program_id(1) if SPLITS > 1 else tl.cast(0, tl.int32)
