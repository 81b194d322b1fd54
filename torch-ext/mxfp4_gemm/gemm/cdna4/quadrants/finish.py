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
from ...epilogue import bias_places, results
from ..convert import quantize_tile
from . import layouts, library

# Where the sums take half the registers, Triton 3.6 spills in the loop before a gate, unless each sum is made opaque
# as it is needed. It also moves sums about in the loop before stores to a buffer.
_CRAMPED_ROWS = gl.constexpr(128 if triton.__version__.startswith("3.6.") else 0)  # of a quadrant


class Corner(NamedTuple):
    """Of a tile in y."""

    matrix: Any
    row: Any
    column: Any
    rows: Any  # that exist from there on


@gluon.jit
def moved(corner: Corner, right: gl.tensor) -> Corner:
    return Corner(matrix=corner.matrix, row=corner.row, column=corner.column + right, rows=corner.rows)


@gluon.jit
def _widened(corner: Corner) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Only now, because the loop has no scalar registers to spare."""
    return corner.matrix.to(gl.int64), corner.row.to(gl.int64), corner.column.to(gl.int64)


@gluon.jit
def _places(
    tile: gl.tensor, corner: Corner, down: gl.tensor, WIDTH: gl.constexpr, N: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The rows and columns from the corner, and which exist, of a tile that was made of WIDTH of the N columns."""
    rows = down + gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))[:, None]
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    inside = rows < corner.rows
    if N % (2 * WIDTH):
        inside &= columns < (N - corner.column) // (WIDTH // tile.shape[1])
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
    matrix, row, column = _widened(corner)
    start = element(into, row, column // (WIDTH // tile.shape[1])) + matrix * matrix_stride
    offsets = rows * into.row_stride + columns * into.column_stride
    if tile.shape[0] == _CRAMPED_ROWS:
        gl.store(start + offsets, tile, inside)
    else:
        cdna4.buffer_store(tile, start, offsets.to(gl.int32), inside.broadcast_to(tile.shape))


@gluon.jit
def column_bias(like: gl.tensor, corner: Corner, output: gl.tuple, EPILOGUE: gl.constexpr) -> gl.tensor:
    """For sums `like` these, as a row. It is zeros unless every row has the same bias."""
    WIDTH: gl.constexpr = like.shape[1]
    columns = corner.column + gl.arange(0, WIDTH, gl.SliceLayout(0, like.type.layout))
    if EPILOGUE.bias_columns:
        start = output.bias.pointer + _widened(corner)[0] * output.bias_stride
        offsets = (bias_places(columns, EPILOGUE) * output.bias.column_stride).to(gl.int32)
        inside = columns < EPILOGUE.bias_columns if EPILOGUE.bias_columns % (2 * WIDTH) else None
        return cdna4.buffer_load(start, offsets, inside)[None, :]
    else:
        return gl.zeros_like(columns)[None, :]


@gluon.jit
def finish(
    total: gl.tensor,
    corner: Corner,
    down: gl.tensor,
    output: gl.tuple,
    EPILOGUE: gl.constexpr,
    N: gl.constexpr,
    bias: gl.tensor,
) -> None:
    """`total` starts so many rows below the corner. `bias` is its `column_bias`."""
    WIDTH: gl.constexpr = total.shape[1]
    if EPILOGUE.gates and total.shape[0] == _CRAMPED_ROWS:
        total = library.opaque(total)
    rows, columns, inside = _places(total, corner, down, WIDTH, N)
    matrix, row, column = _widened(corner)
    result = results(total, row + rows, column + columns, inside, matrix, output, EPILOGUE, bias)
    if EPILOGUE.in_blocks:
        result = gl.convert_layout(result, layouts.by_rows(result.shape[1]))  # a block's sums were two waves'
        result, scales = quantize_fp8_tile(result) if EPILOGUE.to_fp8 else quantize_tile(result, EPILOGUE.carry, False)
        _store(scales, output.y_scales, 0, corner, down, WIDTH, N)
    _store(result, output.y, output.y_stride, corner, down, WIDTH, N)
