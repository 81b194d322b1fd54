"""Maps a row of tiles to its matrix, when the weights are a stack and each matrix has its own run of x's rows.

A batch has runs of one length. Experts have runs that only the device knows, so a pass turns their offsets into a
table with the matrix, first row and end of each row of tiles, and their count. `stack` is a `spec.plan.Stacked`, or
None for one matrix.
"""

import triton
import triton.language as tl

from .addresses import element
from .dependent_launch import begin_pass


@triton.jit
def row_tiles(m: tl.tensor, stack: tl.tuple, BLOCK_M: tl.constexpr) -> tl.tensor:
    """The rows of tiles, as `backends.schedule.schedule` counts them."""
    if stack is None:
        return tl.cdiv(m, BLOCK_M)
    elif stack.batch:
        return tl.cdiv(m // stack.matrices, BLOCK_M) * stack.matrices
    else:
        busy = tl.minimum(m, stack.matrices)
        return (m - busy) // BLOCK_M + busy


@triton.jit
def listed_tiles(stack: tl.tuple) -> tl.tensor:
    """The experts' rows of tiles, without the spare ones."""
    return tl.load(stack.table + 3)


@triton.jit
def locate(
    tile_m: tl.tensor, m: tl.tensor, stack: tl.tuple, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The matrix, the tile's first row and the end of the matrix's rows. A spare tile has an end of 0."""
    if stack is None:
        return tl.constexpr(0), tile_m * BLOCK_M, m
    elif stack.batch:
        rows = m // stack.matrices
        matrix = tile_m // tl.cdiv(rows, BLOCK_M)
        return matrix, matrix * rows + tile_m % tl.cdiv(rows, BLOCK_M) * BLOCK_M, (matrix + 1) * rows
    else:
        entry = stack.table + 4 * tile_m
        return tl.load(entry).to(tile_m.dtype), tl.load(entry + 1).to(tile_m.dtype), tl.load(entry + 2)


@triton.jit
def rows_of_y(rows: tl.tensor, matrix: tl.tensor, m: tl.tensor, stack: tl.tuple) -> tl.tensor:
    """Where the results of these rows of x go. Each matrix of a batch has a y of its own."""
    if stack is not None and stack.batch:
        rows -= matrix * (m // stack.matrices)
    return rows


@triton.jit
def write_entries(
    table: tl.tensor,
    tiles: tl.tensor,
    matrix: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    count: tl.tensor,
    wanted: tl.tensor,
) -> None:
    fields = matrix, first, end, count
    for field in tl.static_range(4):
        tl.store(table + 4 * tiles + field, fields[field], mask=wanted)


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit
def _bounds(offsets: tl.tuple, experts: tl.tensor, m: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """The offsets, made to stay within 0 and M and never to decrease."""
    inside = (experts >= 0) & (experts < EXPERTS)
    values = tl.load(offsets.pointer + experts.to(tl.int64) * offsets.column_stride, mask=inside, other=0)
    return tl.associative_scan(tl.minimum(tl.maximum(values, 0), m), 0, _larger)


@triton.jit(do_not_specialize=["m", "tiles"])
def schedule_kernel(
    offsets: tl.tuple,
    table: tl.tensor,
    y: tl.tuple,
    m: tl.tensor,
    tiles: tl.tensor,
    N: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program writes one entry of the table, and zeros into its share of the rows that have no expert."""
    tile, experts = tl.program_id(0), tl.arange(0, PADDED_EXPERTS)
    begin_pass(DEPENDENT)
    starts, ends = _bounds(offsets, experts - 1, m, EXPERTS), _bounds(offsets, experts, m, EXPERTS)
    counts = tl.cdiv(ends - starts, BLOCK_M)
    place = tile - (tl.cumsum(counts, 0) - counts)
    owner = (place >= 0) & (place < counts)
    expert, first = tl.max(tl.where(owner, experts, 0)), tl.max(tl.where(owner, starts + place * BLOCK_M, 0))
    write_entries(table, tile, expert, first, tl.max(tl.where(owner, ends, 0)), tl.sum(counts), None)
    for row in range(tl.max(ends).to(tl.int64) + tile, m, tiles):
        for start in range(0, N, 1024):
            columns = start + tl.arange(0, 1024).to(tl.int64)
            tl.store(element(y, row, columns), 0, mask=columns < N)
