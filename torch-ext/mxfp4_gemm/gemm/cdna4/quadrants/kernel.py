"""One program computes one large tile of x @ W.T on gfx950, over one split of K, and finishes it. Or it makes a sweep.

An expert's last tile runs at the lowest of four heights that holds its rows. Each is compiled in as a branch.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...schedule import locate, row_tiles, rows_of_y
from .. import trust
from ..placement import place, place_in_whole_bands
from . import order, redo
from .finish import Corner, column_bias, finish, moved
from .loop import multiply
from .sweep import sweep

HEIGHTS = gl.constexpr(4)


@gluon.constexpr_function
def _half_rows(rows: int, half: int) -> int:
    """Of the top or the bottom half of so many rows. Each is a power of two."""
    top = 1 << (rows - 1).bit_length() - 1
    return rows - top if half else top


@gluon.jit
def _finish_quadrants(
    sums: gl.tuple, corner: Corner, output: gl.tuple, EPILOGUE: gl.constexpr, N: gl.constexpr
) -> None:
    """Both halves' bias is loaded first, so that it waits for no store."""
    corners = corner, moved(corner, sums[0].shape[1])
    biases = column_bias(sums[0], corners[0], output, EPILOGUE), column_bias(sums[0], corners[1], output, EPILOGUE)
    for quadrant in gl.static_range(4):
        down = quadrant % 2 * sums[0].shape[0]
        finish(sums[quadrant], corners[quadrant // 2], down, output, EPILOGUE, N, biases[quadrant // 2])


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
) -> None:
    """It takes the arguments of `cdna4_kernel`, less WIDE and those for x that is not yet staged."""
    gl.assume(m > 0)
    EXPERTS: gl.constexpr = stack is not None and not stack.batch
    if EXPERTS:
        tile_m, tile_n, split = place_in_whole_bands(LOOP, GROUP)
        if tile_m >= row_tiles(m, stack, LOOP.block_m):
            return
    else:
        tile_m, tile_n, split = place(m, stack, LOOP, ROW_TILES, GROUP)
    matrix, row, end = locate(tile_m, m, stack, LOOP.block_m)
    column = tile_n * (LOOP.block_n * LOOP.sweep)
    if row >= end:
        return
    if stack is not None:
        w += matrix.to(gl.int64) * LOOP.w.matrix_stride
        w_scales += matrix.to(gl.int64) * LOOP.w_scales.matrix_stride
    corner = Corner(
        matrix=gl.to_tensor(matrix), row=rows_of_y(split * m + row, matrix, m, stack), column=column, rows=end - row
    )
    STEP: gl.constexpr = LOOP.block_m // HEIGHTS if EXPERTS else LOOP.block_m
    height = gl.minimum((end - row + (STEP - 1)) // STEP * STEP, LOOP.block_m) if EXPERTS else LOOP.block_m
    again = gl.to_tensor(False)
    for rows in gl.static_range(STEP, LOOP.block_m + 1, STEP):
        if height == rows:
            if LOOP.sweep > 1:
                excess = sweep(x, x_scales, w, w_scales, row, end, corner, output, rows, STEP, EPILOGUE, LOOP)
            else:
                last = multiply(
                    x,
                    x_scales,
                    sources,
                    w,
                    w_scales,
                    row,
                    end,
                    column,
                    split,
                    _half_rows(rows, 0),
                    _half_rows(rows, 1),
                    LOOP,
                )
                excess = last.excess
            if LOOP.weight_only:
                again = trust.needs_redo(excess)  # whose barrier also puts a redo's stores after a sweep's
            if LOOP.sweep == 1:
                if not again:
                    _finish_quadrants(last.sums, corner, output, EPILOGUE, LOOP.n)
            if EXPERTS and not LOOP.weight_only:
                order.end_program()
    if LOOP.weight_only:
        if again:
            for down in range(0, height, redo.ROWS):
                for right in range(0, gl.minimum(LOOP.block_n * LOOP.sweep, LOOP.n - column), redo.COLUMNS):
                    total = redo.multiply(x, sources, w, w_scales, row + down, end, column + right, split, LOOP)
                    own = moved(corner, right)
                    finish(total, own, down, output, EPILOGUE, LOOP.n, column_bias(total, own, output, EPILOGUE))
