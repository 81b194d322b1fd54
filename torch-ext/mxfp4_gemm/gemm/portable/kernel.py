"""One program multiplies a tile of the weights by a tile of x, over one split's `steps` of K. SPEC is a `KernelSpec`.

The weights are the left operand, and are decoded in the registers that the matrix instruction reads. A vendor's
`decode` gives one operand for each of a step's products, and x's columns are loaded to match. x arrives in the type
that is multiplied: W4A4 and W4A8 have rounded it in an earlier pass.

A tile may be several subtiles of x's rows, which share each decoded operand. That allows heights other than powers of
two. And on AMD's chips, for one tall product, Triton would divide x's rows among the waves too, and pass the weights
through shared memory.
"""

import triton
import triton.language as tl

from ..addresses import BAND_ROWS, banded_tile, element
from ..epilogue import finish
from ..schedule import locate, row_tiles, rows_of_y
from . import nvidia
from .mixed_fp8 import mixed_dot
from .operands import columns_of, decode, load, load_row_scales, restore
from .weights import Corner

_ROOMY_TILE = tl.constexpr(64)  # rows, whose accumulators leave registers for a whole step's operands


@triton.jit
def _rows(first: tl.tensor, end: tl.tensor, sources: tl.tensor, SPEC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A subtile's rows of the product, and of x. AMD's masked loads may branch, so there every row of x exists."""
    rows = first + tl.arange(0, SPEC.subtile_m)
    existing = tl.minimum(rows, end - 1) if SPEC.amd else rows
    if sources is None:
        return rows, existing
    else:
        return rows, tl.load(sources + existing, mask=(rows < end) | SPEC.amd, other=0).to(tl.int64)


@triton.jit
def _zeros(COUNT: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    totals = ()
    for _ in tl.static_range(COUNT):
        totals += (tl.zeros((SPEC.block_n, SPEC.subtile_m), tl.float32),)
    return totals


@triton.jit
def _multiply(
    x: tl.tuple,
    term_stride: tl.tensor,
    subtiles: tl.tuple,
    end: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    first_n: tl.tensor,
    steps: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """The main loop, for the `_rows` of some subtiles. Gives their accumulators."""
    row_scales, totals = load_row_scales(w_scales, first_n, SPEC), _zeros(len(subtiles), SPEC)
    CROWDED: tl.constexpr = len(subtiles) > 1 and len(subtiles) * SPEC.subtile_m > _ROOMY_TILE
    first = tl.program_id(1) * steps
    last = tl.minimum(first + steps, (SPEC.k + SPEC.block_k - 1) // SPEC.block_k)
    if SPEC.amd:  # or the last step, which Triton peels off, keeps the accumulators twice
        tl.assume(first < last)
    for step in range(first, last):
        k = tl.cast(step, tl.int64) * SPEC.block_k
        corner = Corner(data=w, scales=w_scales, row=first_n, block=k // 32)
        packed = load(corner, row_scales, SPEC)
        for product in tl.static_range(SPEC.products):
            columns, added = columns_of(product, SPEC)[:, None].to(tl.int64), ()
            weights = decode(packed, product, SPEC)
            for index in tl.static_range(len(subtiles)):
                rows, x_rows = subtiles[index]
                total, present = totals[index], ((rows < end) | SPEC.amd)[None, :]
                if SPEC.x_columns % SPEC.block_k:
                    present &= k + columns < SPEC.x_columns
                pointers = element(x, x_rows[None, :], columns) + k * x.column_stride
                if term_stride is not None:
                    total = tl.dot(weights, tl.load(pointers + term_stride, mask=present, other=0.0), total)
                added += (mixed_dot(weights, tl.load(pointers, mask=present, other=0.0), total),)
            totals = added
            if not SPEC.amd and CROWDED and product < SPEC.products - 1:
                nvidia.keep_order()
    return totals


@triton.jit(do_not_specialize=["m", "steps"])
def portable_kernel(
    x: tl.tuple,
    term_stride: tl.tensor,
    x_row_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    output: tl.tuple,
    m: tl.tensor,
    steps: tl.tensor,
    stack: tl.tuple,
    sources: tl.tensor,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    TILES_N: tl.constexpr = (SPEC.n + SPEC.block_n - 1) // SPEC.block_n
    SUBTILES: tl.constexpr = SPEC.block_m // SPEC.subtile_m
    tile_m, tile_n = banded_tile(tl.program_id(0), row_tiles(m, stack, SPEC.block_m), TILES_N, BAND_ROWS)
    split = tl.program_id(1).to(tl.int64)
    matrix, first_m, end = locate(tile_m.to(tl.int64), m, stack, SPEC.block_m)
    if stack is not None:
        if end == 0:
            return
        w += matrix * SPEC.w.matrix_stride
        w_scales += matrix * SPEC.w_scales.matrix_stride
    first_n, totals = tile_n.to(tl.int64) * SPEC.block_n, _zeros(SUBTILES, SPEC)
    first_rows, features = _rows(first_m, end, sources, SPEC), first_n + tl.arange(0, SPEC.block_n)
    # An expert's last tile runs at the lowest height that holds it, in a loop of its own.
    FEWEST: tl.constexpr = 1 if stack is not None and not stack.batch else SUBTILES
    needed = tl.minimum(tl.cdiv(end - first_m, SPEC.subtile_m), SUBTILES)
    for count in tl.static_range(FEWEST, SUBTILES + 1):
        if FEWEST == SUBTILES or needed == count:
            subtiles = (first_rows,)
            for index in tl.static_range(1, count):
                subtiles += (_rows(first_m + index * SPEC.subtile_m, end, sources, SPEC),)
            totals = _multiply(x, term_stride, subtiles, end, w, w_scales, first_n, steps, SPEC)
            totals += _zeros(SUBTILES - count, SPEC)
    for index in tl.static_range(SUBTILES):
        if SUBTILES == 1 or index < needed:
            # Several subtiles' rows are found again, as they would take registers throughout the loop.
            rows, x_rows = first_rows if SUBTILES == 1 else _rows(first_m + index * SPEC.subtile_m, end, sources, SPEC)
            total = restore(totals[index], w_scales, first_n, x_row_scales, x_rows, rows < end, SPEC)
            rows, outputs = rows[:, None], features[None, :]
            inside = (rows < end) & (outputs < SPEC.n)
            finish(total, rows_of_y(split * m + rows, matrix, m, stack), outputs, inside, matrix, output, EPILOGUE)
