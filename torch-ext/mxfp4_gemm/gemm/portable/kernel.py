"""One program multiplies a tile of the weights by a tile of x, over one split's `steps` of K. SPEC is a `KernelSpec`.

The weights are the left operand, and are decoded in the registers that the matrix instruction reads. A step is four
products: a vendor's `decode` gives one operand for each nibble of the weights' 16-bit words, and x's columns are loaded
to match. x arrives in the type that is multiplied: W4A4 and W4A8 have rounded it in an earlier pass.
"""

import triton
import triton.language as tl

from ..addresses import BAND_ROWS, banded_tile, element
from ..epilogue import finish
from ..schedule import locate, row_tiles, rows_of_y
from .operands import columns_of, decode, load, load_row_scales, restore
from .weights import Corner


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
    STEPS: tl.constexpr = (SPEC.k + SPEC.block_k - 1) // SPEC.block_k
    tile_m, tile_n = banded_tile(tl.program_id(0), row_tiles(m, stack, SPEC.block_m), TILES_N, BAND_ROWS)
    split = tl.program_id(1).to(tl.int64)
    matrix, first_m, end = locate(tile_m.to(tl.int64), m, stack, SPEC.block_m)
    if stack is not None:
        if end == 0:
            return
        w += matrix * SPEC.w.matrix_stride
        w_scales += matrix * SPEC.w_scales.matrix_stride
    rows, first_n = first_m + tl.arange(0, SPEC.block_m), tile_n.to(tl.int64) * SPEC.block_n
    x_rows = rows if sources is None else tl.load(sources + rows, mask=rows < end, other=0).to(tl.int64)
    features = first_n + tl.arange(0, SPEC.block_n)
    row_scales = load_row_scales(w_scales, first_n, SPEC)
    total = tl.zeros((SPEC.block_n, SPEC.block_m), tl.float32)
    first = tl.program_id(1) * steps
    for step in range(first, tl.minimum(first + steps, STEPS)):
        k = tl.cast(step, tl.int64) * SPEC.block_k
        corner = Corner(data=w, scales=w_scales, row=first_n, block=k // 32)
        packed = load(corner, row_scales, SPEC)
        for nibble in tl.static_range(4):
            columns, present = columns_of(nibble, SPEC)[:, None].to(tl.int64), (rows < end)[None, :]
            if SPEC.x_columns % SPEC.block_k:
                present &= k + columns < SPEC.x_columns
            pointers = element(x, x_rows[None, :], columns) + k * x.column_stride
            weights = decode(packed, nibble, SPEC)
            if term_stride is not None:
                total = tl.dot(weights, tl.load(pointers + term_stride, mask=present, other=0.0), total)
            total = tl.dot(weights, tl.load(pointers, mask=present, other=0.0), total)
    total = restore(total, w_scales, first_n, x_row_scales, x_rows, rows < end, SPEC)
    rows, outputs = rows[:, None], features[None, :]
    inside = (rows < end) & (outputs < SPEC.n)
    finish(total, rows_of_y(split * m + rows, matrix, m, stack), outputs, inside, matrix, output, EPILOGUE)
