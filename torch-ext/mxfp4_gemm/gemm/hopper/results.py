"""From a tile's accumulators to its results. FP8 and fp16 divide each row by a power of two, which is put back here."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..addresses import element, row_scale_offsets
from ..bit_decode import BF16_HEADROOM, FP16_SCALE
from ..epilogue import column_bias, finish, quantized, results
from ..schedule import rows_of_y
from . import layouts, transposed
from .fp8 import E5M2_SCALE, power_of_two
from .layouts import indices
from .records import Operands, Segment

_FEWEST_TOKENS, _STAGED_BITS = gl.constexpr(8), gl.constexpr(8 * 4096)
_STORED_AT_ONCE = gl.constexpr(32)  # tokens, by a warpgroup. So a thread's own differ by constants
_SAFE_EXPONENT = gl.constexpr(76)  # FP8's accumulators lie within 2^-30 and 2^50


@gluon.jit
def load_row_scales(operands: Operands, segment: Segment, WARPGROUP: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """Of a warpgroup's rows of the weights, in the threads that decode them."""
    PADDED_N: gl.constexpr = (SPEC.n + SPEC.rows - 1) // SPEC.rows * SPEC.rows
    LAYOUT: gl.constexpr = gl.SliceLayout(1, layouts.by_block(SPEC.rows, SPEC.block_k // 32, 1, SPEC.quarters))
    rows = segment.first_n + WARPGROUP * SPEC.rows + gl.arange(0, SPEC.rows, LAYOUT)
    w_scales = operands.w_scales + segment.matrix * SPEC.w_scales.matrix_stride
    return gl.load(w_scales + row_scale_offsets(rows, SPEC.w_scales), mask=rows < PADDED_N, other=0).to(gl.int32)


@gluon.jit
def _along(exponents: gl.tensor, AXIS: gl.constexpr, RESULTS: gl.constexpr) -> gl.tensor:
    """Their powers of two, as a factor for each token (AXIS 0) or each row of the weights (AXIS 1)."""
    return gl.convert_layout(power_of_two(exponents), gl.SliceLayout(1 - AXIS, RESULTS)).expand_dims(1 - AXIS)


@gluon.jit
def load_x_row_scales(operands: Operands, segment: Segment, TOKENS: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """Of one subtile, with at most one for each thread, so that they can be held while the loop runs."""
    tokens = layouts.subtile_start(SPEC.block_m, TOKENS) + gl.arange(0, TOKENS, layouts.in_order(1))
    rows, present = (tokens if SPEC.shares_x else segment.first_m + tokens), tokens < segment.height
    if SPEC.gathers:
        rows = gl.load(operands.sources + rows, mask=present, other=0).to(gl.int64)
    return gl.load(operands.x_row_scales + rows, mask=present, other=0)


@gluon.jit
def load_bias(
    segment: Segment, output: gl.tuple, WARPGROUP: gl.constexpr, SPEC: gl.constexpr, EPILOGUE: gl.constexpr
) -> gl.tensor:
    """Of a warpgroup's columns of y, in the threads that add it. It arrives while the loop runs."""
    features = gl.arange(0, SPEC.rows, gl.SliceLayout(0, layouts.results(_FEWEST_TOKENS, SPEC.rows)))
    return column_bias(segment.first_n + WARPGROUP * SPEC.rows + features, segment.matrix, output, EPILOGUE)


@gluon.jit
def _store_staged(
    tile: gl.tensor,
    START: gl.constexpr,
    segment: Segment,
    output: gl.tuple,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """Through shared memory, some tokens at a time, for results of which a thread has no two neighbours."""
    TOKENS: gl.constexpr = tile.shape[0]
    if tile.numel * tile.dtype.primitive_bitwidth > _STAGED_BITS >> SPEC.transposed:
        upper, lower = gl.split(tile.reshape(2, TOKENS // 2, tile.shape[1]).permute(1, 2, 0))
        _store_staged(upper, START, segment, output, WARPGROUP, SPEC, EPILOGUE)
        _store_staged(lower, START + TOKENS // 2, segment, output, WARPGROUP, SPEC, EPILOGUE)
    else:
        LAYOUT: gl.constexpr = layouts.coalesced(tile.shape[1], 8, 4)
        tokens, features = indices(TOKENS, tile.shape[1], LAYOUT)
        COLUMNS: gl.constexpr = SPEC.rows // tile.shape[1]  # of the sums, for each hidden value
        first = gl.multiple_of((segment.first_n + WARPGROUP * SPEC.rows) // COLUMNS, tile.shape[1])
        pointers = element(output.y, segment.first_m + START + tokens % _STORED_AT_ONCE, first + features)
        pointers += (tokens // _STORED_AT_ONCE * _STORED_AT_ONCE).to(gl.int64) * output.y.row_stride
        inside = (START + tokens < segment.height) & (first + features < SPEC.n // COLUMNS)
        if SPEC.overhang:
            inside &= START + tokens >= segment.skipped
        stored = quantized(gl.convert_layout(tile, LAYOUT), EPILOGUE)
        gl.store(pointers, gl.convert_layout(stored, LAYOUT, assert_trivial=True), mask=inside)


@gluon.jit
def rescaled(accumulator: gl.tensor, row_scales: gl.tensor, x_row_scales: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """As (tokens, rows), without what was done to bring the operands into their type's range."""
    RESULTS: gl.constexpr = layouts.results(accumulator.shape[1], SPEC.rows)
    total = gl.convert_layout(layouts.from_instruction_rows(accumulator).permute(1, 0), RESULTS, assert_trivial=True)
    if SPEC.fp8 or SPEC.fp16:
        # Of the weights' factor, what would take a sum out of fp32's range waits until x's has been applied.
        exponents = row_scales - (E5M2_SCALE if SPEC.fp8 else FP16_SCALE)
        early = gl.minimum(gl.maximum(exponents, -_SAFE_EXPONENT), _SAFE_EXPONENT) if SPEC.fp8 else exponents
        total *= _along(early, 1, RESULTS)
    elif SPEC.moderate_scales:
        total *= 1 << BF16_HEADROOM
    if SPEC.x_unit:
        total *= _along(x_row_scales.to(gl.int32) - SPEC.x_unit, 0, RESULTS)
    if SPEC.fp8 and not SPEC.tame_rows:
        total *= _along(exponents - early, 1, RESULTS)
    return total


@gluon.jit
def finish_subtile(
    accumulator: gl.tensor,
    row_scales: gl.tensor,
    x_row_scales: gl.tensor,
    bias: gl.tensor | None,
    segment: Segment,
    operands: Operands,
    stack: gl.tuple,
    output: gl.tuple,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    RESULTS: gl.constexpr = layouts.results(accumulator.shape[1], SPEC.rows)
    total = rescaled(accumulator, row_scales, x_row_scales, SPEC)
    tokens, features = indices(accumulator.shape[1], SPEC.rows, RESULTS)
    # A thread's tokens differ by constants. Said so, each address takes one instruction.
    own, later = (
        tokens % 8 // 2 * 2,
        layouts.subtile_start(SPEC.block_m, accumulator.shape[1]) + tokens // 8 * 8 + tokens % 2,
    )
    present, rows = later < segment.height - own, segment.first_m + own
    if SPEC.overhang:
        present &= later >= segment.skipped - own
    columns = segment.first_n + WARPGROUP * SPEC.rows + features
    if SPEC.spans > 1:
        rows += (segment.k // (SPEC.steps * SPEC.block_k)).to(gl.int64) * operands.m
    rows, inside = (
        (rows if SPEC.unsorted else rows_of_y(rows, segment.matrix, operands.m, stack)),
        present & ((columns < SPEC.n) | (SPEC.n % (SPEC.warpgroups * SPEC.rows) == 0)),
    )
    addend = None if bias is None else gl.convert_layout(bias, gl.SliceLayout(0, RESULTS), assert_trivial=True)[None, :]
    if SPEC.stores_hidden or SPEC.transposed:
        tile = results(total, rows + later, columns, inside, segment.matrix, output, EPILOGUE, addend)
        START: gl.constexpr = layouts.subtile_start(SPEC.block_m, accumulator.shape[1])
        tile = transposed.in_order(tile) if SPEC.transposed else tile
        _store_staged(tile, START, segment, output, WARPGROUP, SPEC, EPILOGUE)
    else:
        finish(total, rows, columns, inside, segment.matrix, output, EPILOGUE, addend, later.to(gl.int64))
