"""gfx950's general loop: the fp32 product of BLOCK_M rows of x and BLOCK_N rows of the weights, over a span of K.

It is told where its tile starts, and returns it in registers. Which program gets which tile, and what becomes of the
result, are the calling kernel's business. LOOP is a `backends.cdna4.launches.Loop`.
"""

import triton
import triton.language as tl

from ..codec import decode
from ..rotate import load_matrix, rotated
from . import trust
from .convert import quantize_tile
from .tiles import hidden_one, load_scales, load_weights, load_x, rows_of_x

# Triton 3.6 can move the last scaled MFMAs into the branch of a masked global store. Masked-off lanes then hand them
# stale scales, and the sums are wrong. An empty assembly statement that uses the sums holds them in place.
_SINKS_MFMA = tl.constexpr(triton.__version__.startswith("3.6."))


@triton.jit
def _multiply_floats(
    x: tl.tensor, w: tl.tensor, w_scales: tl.tensor, total: tl.tensor, IN_SOFTWARE: tl.constexpr
) -> tl.tensor:
    if IN_SOFTWARE:
        return tl.dot(x, decode(w.T, w_scales).to(tl.bfloat16).T, total)
    else:
        # fast_math drops a test for scale 255 on every weight. `multiply` sends such tiles through software.
        return tl.dot_scaled(x, None, "bf16", w, w_scales, "e2m1", total, fast_math=True)


@triton.jit
def _main_loop(
    x: tl.tuple,
    x_scales: tl.tuple,
    sources: tl.tensor,
    rotation: tl.tuple,
    term_stride: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    row: tl.tensor,
    m: tl.tensor,
    column: tl.tensor,
    start: tl.tensor,
    LOOP: tl.constexpr,
    STEP: tl.constexpr,
    IN_SOFTWARE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the product and, for weight-only, the largest excess at each place of a scale tile: see `trust.py`."""
    BLOCK_M: tl.constexpr = LOOP.block_m
    BLOCK_N: tl.constexpr = LOOP.block_n
    X_SCALES: tl.constexpr = LOOP.x_scales
    W_SCALES: tl.constexpr = LOOP.w_scales
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    extremes = tl.zeros((BLOCK_N, STEP // 32), tl.uint32)
    FP8: tl.constexpr = x.pointer.dtype.element_ty == tl.float8e4nv
    x_rows = rows_of_x(sources, row, m, LOOP)
    if FP8 and X_SCALES is None:  # all of a row's blocks have its one scale
        a_scales = tl.load(x_scales.pointer + x_rows).broadcast_to(BLOCK_M, STEP // 32)
    if rotation is not None:
        matrix = load_matrix(rotation, LOOP.side)
    steps = LOOP.span // STEP
    if LOOP.span == STEP:
        # Only in a loop does Triton issue all loads at once and put the weights straight into the matrix unit's
        # registers, so a single step has to look like one.
        steps = hidden_one(m)
    for step in tl.range(steps, num_stages=1 if IN_SOFTWARE else None):
        k = start + step * STEP
        a = load_x(x, 0, x_rows, k, STEP, LOOP)
        if X_SCALES is not None:
            pointer, row_stride, column_stride = x_scales
            a_scales = load_scales(pointer, row_stride, column_stride, row, m, k, BLOCK_M, STEP, X_SCALES, LOOP, x_rows)
        b = load_weights(w, column, k, STEP, LOOP)
        b_scales = load_scales(
            w_scales, W_SCALES.row_stride, W_SCALES.column_stride, column, LOOP.n, k, BLOCK_N, STEP, W_SCALES, LOOP
        )
        if LOOP.weight_only:
            if not IN_SOFTWARE:
                b_scales, excess = trust.checked(trust.as_words(b.T), b_scales)
                extremes = tl.maximum(extremes, excess)
            if term_stride is not None:
                remainder = load_x(x, term_stride, x_rows, k, STEP, LOOP)
                total = _multiply_floats(remainder, b, b_scales, total, IN_SOFTWARE)
            total = _multiply_floats(a, b, b_scales, total, IN_SOFTWARE)
        else:
            if rotation is not None:
                a = rotated(a, matrix)
            if x_scales is None:
                a, a_scales = quantize_tile(a, LOOP.x_carry, False)
            total = tl.dot_scaled(a, a_scales, "e4m3" if FP8 else "e2m1", b, b_scales, "e2m1", total)
    return total, extremes


@triton.jit
def multiply(
    x: tl.tuple,
    x_scales: tl.tuple,
    sources: tl.tensor,
    rotation: tl.tuple,
    term_stride: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    row: tl.tensor,
    m: tl.tensor,
    column: tl.tensor,
    start: tl.tensor,
    LOOP: tl.constexpr,
) -> tl.tensor:
    """x[row : row + BLOCK_M] times w[column : column + BLOCK_N] transposed, over `LOOP.span` of K from `start`.

    With `sources`, those rows are the ones that it names.
    No row of x from `m` on is read. x is MXFP4 or e4m3 if it comes with scales. With a `term_stride`
    it is the sum of two bf16 matrices that far apart, which is how fp16 keeps all its bits.
    """
    total, extremes = _main_loop(
        x, x_scales, sources, rotation, term_stride, w, w_scales, row, m, column, start, LOOP, LOOP.block_k, False
    )
    if LOOP.weight_only:
        # As one row: Triton 3.7 leaves lanes out of a reduction over an axis whose lanes are not neighbours.
        if trust.needs_redo(extremes.reshape(1, extremes.numel, can_reorder=True)):
            total, _ = _main_loop(
                x, x_scales, sources, rotation, term_stride, w, w_scales, row, m, column, start, LOOP, 32, True
            )
    if _SINKS_MFMA:
        total = tl.inline_asm_elementwise("", "=v,0", [total], tl.float32, is_pure=False, pack=1)
    return total
