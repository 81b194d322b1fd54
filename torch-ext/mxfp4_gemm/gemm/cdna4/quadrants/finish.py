"""`epilogue.finish` and `blocks.store_blocks` for Gluon, which needs indices in each tile's own layout.

Stores go through a buffer that starts at the tile's corner. So their offsets have 32 bits, and their masks no branches.
"""

from typing import Any, NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna4

from ...addresses import element
from ...blocks import quantize_fp8_tile
from ...epilogue import results
from ..convert import quantize_tile
from . import layouts

# Where the sums take half the registers, Triton 3.6 spills in the loop before a gate. An empty assembly statement that
# takes each sum as it is needed prevents that.
_GATE_SPILLS, _LARGEST_QUADRANT = gl.constexpr(triton.__version__.startswith("3.6.")), gl.constexpr(128 * 128)


class Corner(NamedTuple):
    """Of a tile in y, in 64 bits."""

    matrix: Any
    row: Any
    column: Any
    rows: Any  # that exist from there on, in 32 bits


@gluon.jit
def moved(corner: Corner, right: gl.tensor) -> Corner:
    return Corner(matrix=corner.matrix, row=corner.row, column=corner.column + right, rows=corner.rows)


@gluon.jit
def _places(
    tile: gl.tensor, corner: Corner, down: gl.tensor, WIDTH: gl.constexpr, N: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The rows and columns from the corner, and which exist, of a tile that was made of WIDTH of the N columns."""
    rows = down + gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))[:, None]
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    inside = rows < corner.rows
    if N % (2 * WIDTH):
        inside &= columns < ((N - corner.column) // (WIDTH // tile.shape[1])).to(gl.int32)
    return rows, columns, inside


@gluon.jit
def _store(
    tile: gl.tensor,
    into: gl.tuple,
    matrix_stride: gl.tensor,
    corner: Corner,
    down: gl.tensor,
    WIDTH: gl.constexpr,
    N: gl.constexpr,
) -> None:
    rows, columns, inside = _places(tile, corner, down, WIDTH, N)
    start = element(into, corner.row, corner.column // (WIDTH // tile.shape[1])) + corner.matrix * matrix_stride
    offsets = rows * into.row_stride + columns * into.column_stride
    cdna4.buffer_store(tile, start, offsets.to(gl.int32), inside.broadcast_to(tile.shape))


@gluon.jit
def finish(
    total: gl.tensor,
    corner: Corner,
    down: gl.tensor,
    output: gl.tuple,
    EPILOGUE: gl.constexpr,
    N: gl.constexpr,
    bias: gl.tensor = None,
) -> None:
    """`total` starts so many rows below the corner. `bias` is as for `epilogue.results`."""
    WIDTH: gl.constexpr = total.shape[1]
    if _GATE_SPILLS and EPILOGUE.gates and total.numel == _LARGEST_QUADRANT:
        total = gl.inline_asm_elementwise("", "=v,0", [total], gl.float32, is_pure=True, pack=1)
    rows, columns, inside = _places(total, corner, down, WIDTH, N)
    result = results(total, corner.row + rows, corner.column + columns, inside, corner.matrix, output, EPILOGUE, bias)
    if EPILOGUE.in_blocks:
        result = gl.convert_layout(result, layouts.by_rows(result.shape[1]))  # a block's sums were two waves'
        result, scales = quantize_fp8_tile(result) if EPILOGUE.to_fp8 else quantize_tile(result, EPILOGUE.carry, False)
        _store(scales, output.y_scales, 0, corner, down, WIDTH, N)
    _store(result, output.y, output.y_stride, corner, down, WIDTH, N)
