"""Rotations: each run of SIDE columns of x times a (SIDE, SIDE) matrix, summed in fp32 and rounded once to x's type.

Whatever quantises x rotates the tiles that it loads, where SIDE is a power of two. `rotate_kernel` serves all other
cases. `rotation` is a `spec.plan.Strided`.
"""

import triton
import triton.language as tl

from .addresses import element
from .codec import narrowed
from .dependent_launch import begin_pass
from .exact import add_product


@triton.jit
def load_matrix(rotation: tl.tuple, SIDE: tl.constexpr) -> tl.tensor:
    places = tl.arange(0, SIDE)
    return tl.load(element(rotation, places[:, None], places[None, :]), eviction_policy="evict_last")


@triton.jit
def rotated(tile: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """The tile's rows are whole runs."""
    SIDE: tl.constexpr = matrix.shape[0]
    RUNS: tl.constexpr = tile.numel // SIDE
    total = add_product(tl.zeros((RUNS, SIDE), tl.float32), tile.reshape(RUNS, SIDE), matrix)
    return narrowed(total, tile.dtype).reshape(tile.shape)


@triton.jit
def load_rotated(pointers: tl.tensor, inside: tl.tensor, rotation: tl.tuple, SIDE: tl.constexpr) -> tl.tensor:
    """A tile of x, with zeros outside it. The matrix is asked for first, so that both loads are under way at once."""
    if rotation is None:
        return tl.load(pointers, mask=inside, other=0.0)
    else:
        matrix = load_matrix(rotation, SIDE)
        return rotated(tl.load(pointers, mask=inside, other=0.0), matrix)


@triton.jit
def load_row(
    x: tl.tuple,
    rotation: tl.tuple,
    row: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
) -> tl.tensor:
    """WIDTH columns of one row of x, rotated, in fp32. Past K they are zeros."""
    columns = start + tl.arange(0, WIDTH).to(tl.int64)
    return load_rotated(element(x, row.to(tl.int64), columns), columns < K, rotation, SIDE).to(tl.float32)


@triton.jit(do_not_specialize=["m"])
def rotate_kernel(
    x: tl.tuple,
    rotation: tl.tuple,
    out: tl.tensor,
    m: tl.tensor,
    K: tl.constexpr,
    SIDE: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program writes BLOCK columns of each of RUNS runs, to the dense `out`."""
    TILES: tl.constexpr = (SIDE + BLOCK - 1) // BLOCK
    runs = ((tl.program_id(0) // TILES).to(tl.int64) * RUNS + tl.arange(0, RUNS))[:, None]
    rows, first = runs // (K // SIDE), runs % (K // SIDE) * SIDE
    columns = ((tl.program_id(0) % TILES).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[None, :]
    total = tl.zeros((RUNS, BLOCK), tl.float32)
    begin_pass(DEPENDENT)
    for step in tl.range(TILES, num_stages=1):  # more stages would not fit MI300's shared memory
        inner = step * BLOCK + tl.arange(0, BLOCK).to(tl.int64)
        across, down = inner[None, :], inner[:, None]
        values = tl.load(element(x, rows, first + across), mask=(rows < m) & (across < SIDE), other=0.0)
        matrix = tl.load(element(rotation, down, columns), mask=(down < SIDE) & (columns < SIDE), other=0.0)
        total = add_product(total, values, matrix)
    tl.store(out + runs * SIDE + columns, total.to(out.dtype.element_ty), mask=(rows < m) & (columns < SIDE))
