"""Asks the caches for what a program will need. That is safe while an earlier kernel runs, as L2 sees every write."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..addresses import data_offsets, first_rows, row_scale_offsets, scale_offsets
from ..epilogue import bias_pointers
from . import layouts, segments
from .records import Operands, Segment


@gluon.jit
def _runs(pointers: gl.tensor, wanted: gl.tensor, size: gl.tensor) -> None:
    """Takes the whole 16-byte vectors of `size` bytes at each pointer."""
    first = pointers.to(gl.int64)
    skipped = -first.to(gl.int32) & 15
    gl.inline_asm_elementwise(
        "{ .reg .pred any; setp.gt.s32 any, $2, 0; @any cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
        "=r,l,r",
        [first + skipped, gl.where(wanted, size - skipped & -16, 0)],
        gl.int32,
        is_pure=False,
        pack=1,
    )


@gluon.jit
def weights(operands: Operands, segment: Segment, most_k: gl.tensor, SPEC: gl.constexpr) -> None:
    """Asks L2 for a segment's first weights."""
    ROWS: gl.constexpr = SPEC.warpgroups * SPEC.rows
    w = operands.w + segment.matrix * SPEC.w.matrix_stride
    scales = operands.w_scales + segment.matrix * SPEC.w_scales.matrix_stride
    row, k = segment.first_n, segment.k
    depth = gl.minimum(SPEC.k - k, gl.minimum(segment.steps * SPEC.block_k, most_k))
    # One thread asks for each run of rows whose bytes are contiguous, and the runs are dealt over the warps.
    threads = gl.arange(0, 128, layouts.in_order(1))
    order = threads % 32 * 4 + threads // 32
    HEIGHT: gl.constexpr = 64 if SPEC.w.layout == "tiled" else 16 if SPEC.w.layout == "shuffled" else 1
    rows = row + first_rows(order, HEIGHT, SPEC.w)
    pointers = w + data_offsets(rows, (k // 2).to(gl.int64), SPEC.w)
    _runs(pointers, (order < ROWS // HEIGHT) & (rows < SPEC.n), depth // 2 * HEIGHT)
    if SPEC.w_scales.column_stride == 1:
        SCALE_HEIGHT: gl.constexpr = 64 if SPEC.w.layout == "tiled" else 32 if SPEC.w_scales.layout == "shuffled" else 1
        rows = row + first_rows(order, SCALE_HEIGHT, SPEC.w_scales)
        pointers = scales + scale_offsets(
            rows, (k // 256 * 8 if SPEC.w_scales.layout == "shuffled" else k // 32).to(gl.int64), SPEC.w_scales
        )
        _runs(pointers, (order < ROWS // SCALE_HEIGHT) & (rows < SPEC.n), depth // 32 * SCALE_HEIGHT)


@gluon.jit
def first_steps(operands: Operands, segment: Segment, stack: gl.tuple, SPEC: gl.constexpr) -> None:
    """The weights of a segment's first pieces, up to about `prefetch_k` columns."""
    matrix = segment.matrix
    for index in range(gl.minimum(segments.pieces(segment, SPEC), (SPEC.prefetch_k + SPEC.k - 1) // SPEC.k)):
        weights(operands, segments.piece(segment, index, matrix, SPEC), SPEC.prefetch_k, SPEC)
        matrix = segments.next_matrix(matrix, stack, SPEC)


@gluon.jit
def first_wave(operands: Operands, SPEC: gl.constexpr) -> None:
    """While the picks are still being sorted. It guesses that the first experts each have one row of tiles."""
    matrix, column = gl.program_id(0) // SPEC.column_tiles, gl.program_id(0) % SPEC.column_tiles
    guess = Segment(
        matrix=matrix.to(gl.int64),
        first_m=0,
        height=0,
        skipped=0,
        first_n=column.to(gl.int64) * (SPEC.warpgroups * SPEC.rows),
        k=0,
        steps=SPEC.steps,
        later=0,
        opens=True,
        closes=True,
    )
    if matrix < SPEC.matrices:
        weights(operands, guess, SPEC.prefetch_k, SPEC)


@gluon.jit
def _elements(pointers: gl.tensor) -> None:
    gl.inline_asm_elementwise(
        "prefetch.global.L1 [$1]; // $0", "=r,l", [pointers.to(gl.int64)], gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def bias_and_row_scales(
    w_scales: gl.tensor, output: gl.tuple, segment: Segment, SPEC: gl.constexpr, EPILOGUE: gl.constexpr
) -> None:
    """The consumers load these themselves, and an expert's tile may be over before they could come from memory."""
    rows = gl.arange(0, 128, layouts.in_order(1)) * (SPEC.warpgroups * SPEC.rows) // 128
    rows = gl.minimum(segment.first_n + rows, SPEC.n - 1)
    if SPEC.fp8 or SPEC.fp16:
        _elements(w_scales + row_scale_offsets(rows, SPEC.w_scales))
    if EPILOGUE.bias_columns:
        _elements(bias_pointers(rows, segment.matrix, output, EPILOGUE))
