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
def _split(LOOP: tl.constexpr) -> tl.tensor:
    return tl.program_id(1) if LOOP.k > LOOP.span else tl.cast(0, tl.int32)


@triton.jit
def place(
    m: tl.tensor, stack: tl.tuple, LOOP: tl.constexpr, ROW_TILES: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row of tiles, column of tiles and split."""
    COLUMN_TILES: tl.constexpr = (LOOP.n + LOOP.block_n - 1) // LOOP.block_n
    height = ROW_TILES if ROW_TILES else row_tiles(m, stack, LOOP.block_m)
    tile = tl.program_id(0)
    tl.assume(tile >= 0)
    # The experts' spare tiles come last, so runs of consecutive numbers would leave whole XCDs idle.
    if ROW_TILES != 1 and (stack is None or stack.batch):
        tile = _gather_by_xcd(tile, height * COLUMN_TILES)
    if ROW_TILES:
        tile_m, tile_n = tile % ROW_TILES, tile // ROW_TILES
    else:
        tile_m, tile_n = banded_tile(tile, height, COLUMN_TILES, GROUP)
    tl.assume(tile_m >= 0)
    tl.assume(tile_n >= 0)
    return tile_m, tile_n, _split(LOOP)


@triton.jit
def place_in_whole_bands(LOOP: tl.constexpr, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `place`, in a grid whose height is padded to a multiple of GROUP. A column is then one of sweeps.

    Dividing by a variable can leave the column in a vector register, and then each buffer's address takes a loop.
    """
    BAND: tl.constexpr = GROUP * ((LOOP.n - 1) // (LOOP.block_n * LOOP.sweep) + 1)
    tile = tl.program_id(0)
    tl.assume(tile >= 0)
    return tile // BAND * GROUP + tile % GROUP, tile % BAND // GROUP, _split(LOOP)
