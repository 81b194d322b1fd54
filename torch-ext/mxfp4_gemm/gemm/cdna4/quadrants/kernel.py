"""One program computes one large tile of x @ W.T on gfx950, over one split of K, and finishes it."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...addresses import element
from ...epilogue import results
from ...schedule import locate, rows_of_y
from ..placement import place
from .loop import multiply

# Where the sums take half the registers, Triton 3.6 spills in the loop before a gate. An empty assembly statement that
# takes each sum as it is needed prevents that.
_GATE_SPILLS, _LARGEST_QUADRANT = gl.constexpr(triton.__version__.startswith("3.6.")), gl.constexpr(128 * 128)


@gluon.jit
def _places(
    tile: gl.tensor, row: gl.tensor, end: gl.tensor, column: gl.tensor, N: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A tile's rows and columns in its own layout, and which of them exist."""
    rows = row + gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))[:, None]
    columns = column + gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    inside = rows < end
    if N % (2 * tile.shape[1]):
        inside &= columns < N
    return rows, columns, inside


@gluon.jit
def _finish(
    total: gl.tensor,
    row: gl.tensor,
    end: gl.tensor,
    column: gl.tensor,
    matrix: gl.tensor,
    output: gl.tuple,
    EPILOGUE: gl.constexpr,
    N: gl.constexpr,
) -> None:
    """`epilogue.finish` for a quadrant. Gluon needs new indices for a gate's results, which have another layout."""
    if _GATE_SPILLS and EPILOGUE.gates and total.numel == _LARGEST_QUADRANT:
        total = gl.inline_asm_elementwise("", "=v,0", [total], gl.float32, is_pure=True, pack=1)
    rows, columns, inside = _places(total, row, end, column, N)
    result = results(total, rows, columns, inside, matrix, output, EPILOGUE)
    if EPILOGUE.gates:
        rows, columns, inside = _places(result, row, end, column // 2, N // 2)
    gl.store(element(output.y, rows, columns) + matrix * output.y_stride, result, mask=inside)


@gluon.jit(do_not_specialize=["m"])
def quadrants_kernel(
    w: gl.tensor,
    w_scales: gl.tensor,
    x: gl.tuple,
    m: gl.tensor,
    x_scales: gl.tuple,
    output: gl.tuple,
    stack: gl.tuple,
    sources: gl.tensor,
    EPILOGUE: gl.constexpr,
    LOOP: gl.constexpr,
    ROW_TILES: gl.constexpr,
    GROUP: gl.constexpr,
    WIDE: gl.constexpr,
) -> None:
    """It takes the arguments of `cdna4_kernel`, less those for x that is still floats."""
    gl.assume(m > 0)
    tile_m, tile_n, split = place(m, stack, LOOP, ROW_TILES, GROUP)
    matrix, row, end = locate(tile_m, m, stack, LOOP.block_m)
    column = tile_n * LOOP.block_n
    if row >= end:
        return
    if stack is not None:
        matrix = matrix.to(gl.int64)
        w += matrix * LOOP.w.matrix_stride
        w_scales += matrix * LOOP.w_scales.matrix_stride
    sums = multiply(x, x_scales, sources, w, w_scales, row, end, column, split, LOOP)
    if WIDE:
        row, column, split = row.to(gl.int64), column.to(gl.int64), split.to(gl.int64)
    to_y = rows_of_y(split * m, matrix, m, stack)  # from a row of x to its row of y
    for quadrant in gl.static_range(4):
        first_row = row + quadrant % 2 * (LOOP.block_m // 2)
        first_column = column + quadrant // 2 * (LOOP.block_n // 2)
        _finish(sums[quadrant], first_row + to_y, end + to_y, first_column, matrix, output, EPILOGUE, LOOP.n)
