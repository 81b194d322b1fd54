"""The producer warpgroup: it copies each step's tiles from global to shared memory, ahead of the multiplying warps.

Whatever lies past the last row or past K is not read, and arrives as zeros. A tall tile of x comes by the copy engine
(TMA), unless it is an expert's. That knows only of the whole x: in a batch it reads on into the next matrix's rows,
whose results are dropped.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from .. import dependent_launch
from ..addresses import data_offsets, scale_offsets
from . import layouts, prefetch, segments
from .layouts import indices
from .records import Operands, Partition, PipelineState, Ring, Segment
from .ring import advance, x_rows

_VECTOR_BYTES, _ROW_THREADS = gl.constexpr(16), gl.constexpr(8)  # so a row's threads copy a whole line of 128 bytes
# Both were renamed in Triton 3.8.
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_copy_box = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.jit
def _anew(value: gl.tensor) -> gl.tensor:
    """The same 32 bits, hidden from the compiler, which would keep all that follows from them in registers."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], value.dtype, is_pure=False, pack=1)


@gluon.jit
def _inside(rows: gl.tensor, columns: gl.tensor, row: gl.tensor, k: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """Only the tests that can fail. `rows` counts from `row`, and `columns` counts elements from `k`."""
    inside = (columns < SPEC.k - k) if SPEC.k % SPEC.block_k else columns >= 0
    return inside & ((rows < (SPEC.n - row).to(gl.int32)) if SPEC.n % (SPEC.warpgroups * SPEC.rows) else rows >= 0)


@gluon.jit
def _own_and_later(rows: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The producer's threads cover 16 rows of x at a time. So the second is a constant, and takes no register."""
    return rows % 16, rows // 16 * 16


@gluon.jit
def _first_addresses(operands: Operands, segment: Segment, START: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """Where `copy_m` rows of x enter the segment: (token, thread), for the eight threads that copy a row."""
    rows, threads = indices(SPEC.copy_m, _ROW_THREADS, layouts.coalesced(_ROW_THREADS, 1, _ROW_THREADS))
    own, later = _own_and_later(rows)
    later += START
    stride = _anew(operands.x_stride).to(gl.uint32).to(gl.int64)
    if SPEC.gathers:
        present = later < _anew(segment.height) - own
        sources = gl.load(operands.sources + segment.first_m + own + later, mask=present, other=0)
        vectors = sources.to(gl.uint32).to(gl.int64) * stride
    else:
        vectors = (own if SPEC.shares_x else segment.first_m + own) * stride + later * stride
    return (operands.x + segment.k).to(gl.int64) + (vectors + threads) * _VECTOR_BYTES


@gluon.jit
def _next_addresses(addresses: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """Hidden from the compiler, so that each keeps its registers.

    ptxas would work them all out in one pair, and each copy would wait until the one before it had read that.
    """
    step = gl.to_tensor(SPEC.block_k * (1 if SPEC.fp8 else 2)).to(gl.int64)
    return gl.inline_asm_elementwise(
        "add.s64 $0, $1, $2;", "=l,l,n", [addresses, step], gl.int64, is_pure=False, pack=1
    )


@gluon.jit
def _copy_x(
    tile: gl.shared_memory_descriptor, addresses: gl.tensor, height: gl.tensor, k: gl.tensor, SPEC: gl.constexpr
) -> None:
    TOKENS: gl.constexpr = tile.shape[0]
    VECTOR: gl.constexpr = _VECTOR_BYTES // (1 if SPEC.fp8 else 2)
    LINE: gl.constexpr = _ROW_THREADS * VECTOR
    LAYOUT: gl.constexpr = layouts.coalesced(SPEC.block_k, VECTOR, _ROW_THREADS)
    rows, columns = indices(TOKENS, SPEC.block_k, LAYOUT)
    spread = addresses.reshape(TOKENS, 1, _ROW_THREADS, 1)
    spread = spread.broadcast_to(TOKENS, SPEC.block_k // LINE, _ROW_THREADS, VECTOR).reshape(TOKENS, SPEC.block_k)
    pointers = gl.convert_layout(spread, LAYOUT, assert_trivial=True).to(gl.pointer_type(tile.dtype))
    pointers += columns // LINE * LINE + columns % VECTOR
    own, later = _own_and_later(rows)
    inside = later < _anew(height) - own
    if SPEC.x_columns % SPEC.block_k:
        inside &= columns // 32 * 32 < SPEC.x_columns - k
    _copy(tile, gl.max_contiguous(gl.multiple_of(pointers, [16, 16]), [1, VECTOR]), mask=inside)


@gluon.jit
def _copy_x_by_rows(
    operands: Operands,
    ring: Ring,
    stage: gl.tensor,
    addresses: gl.tuple,
    height: gl.tensor,
    k: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    """It leaves out the rows that a lower tile will not read."""
    for term in gl.static_range(SPEC.terms):
        slot = stage * SPEC.terms + term
        offset = term * operands.term_rows.to(gl.int64) * operands.x_stride * _VECTOR_BYTES
        for run in gl.static_range(len(addresses)):
            left = height - run * SPEC.copy_m
            if run == 0 or SPEC.lower_m == 0 or left > 0:
                _copy_x(x_rows(ring.x, slot, run * SPEC.copy_m, SPEC.copy_m), addresses[run] + offset, left, k, SPEC)


@gluon.jit
def _copy_x_by_maps(
    operands: Operands, ring: Ring, stage: gl.tensor, row: gl.tensor, k: gl.tensor, SPEC: gl.constexpr
) -> None:
    mbarrier.expect(ring.filled.index(stage), SPEC.block_m * SPEC.block_k * (1 if SPEC.fp8 else 2))
    for subtile in gl.static_range(len(ring.x)):
        corner = [row.to(gl.int32) + layouts.subtile_start(SPEC.block_m, ring.x[subtile].shape[1]), k]
        _copy_box(operands.x_maps[subtile], corner, ring.filled.index(stage), ring.x[subtile].index(stage))


@gluon.jit
def _copy_weights(
    tile: gl.shared_memory_descriptor, w: gl.tensor, row: gl.tensor, k: gl.tensor, SPEC: gl.constexpr
) -> None:
    """The tile holds 32-bit words of eight weights."""
    W: gl.constexpr = SPEC.w
    WORDS: gl.constexpr = tile.shape[1]
    LAYOUT: gl.constexpr = (
        layouts.down_rows(4, 16)
        if W.layout == "shuffled"
        else layouts.coalesced(WORDS, 4, 4 if W.layout == "tiled" else 8)
    )
    rows, words = indices(SPEC.rows, WORDS, LAYOUT)
    corner = (w + data_offsets(row, (k // 2).to(gl.int64), W)).to(gl.pointer_type(gl.int32))
    pointers = corner + (data_offsets(rows.to(gl.int64), words // 4 * 16, W) >> 2) + words % 4
    pointers = gl.max_contiguous(gl.multiple_of(pointers, [16, 16]), [1, 4])
    _copy(tile, pointers, mask=_inside(rows, words // 4 * 32, row, k, SPEC))


@gluon.jit
def _copy_scales(
    tile: gl.shared_memory_descriptor, scales: gl.tensor, row: gl.tensor, k: gl.tensor, SPEC: gl.constexpr
) -> None:
    """The smallest asynchronous copy is a word, so the tile holds the word around each scale, or run of four."""
    SCALES: gl.constexpr = SPEC.w_scales
    WORDS: gl.constexpr = tile.shape[1]
    PER_WORD: gl.constexpr = SPEC.block_k // 32 // WORDS
    BY_ROW: gl.constexpr = SCALES.layout != "tiled" and SCALES.layout != "shuffled"
    LAYOUT: gl.constexpr = layouts.coalesced(WORDS, 1, 8) if BY_ROW else layouts.down_rows(1, 32)
    rows, words = indices(SPEC.rows, WORDS, LAYOUT)
    corner = scale_offsets(row, (k // 32).to(gl.int64), SCALES)
    offsets = scale_offsets(rows.to(gl.int64), (words * PER_WORD).to(gl.int64), SCALES)
    inside = _inside(rows, words * (32 * PER_WORD), row, k, SPEC)
    if SPEC.scale_read == "bytes":
        tile.store(gl.load(scales + corner + offsets, mask=inside, other=0).to(gl.int32) * 0x01010101)
    else:
        _copy(tile, scales.to(gl.pointer_type(gl.int32)) + (corner >> 2) + (offsets >> 2), mask=inside)


@gluon.jit
def _copy_transposed(
    tile: gl.shared_memory_descriptor,
    scale_tile: gl.shared_memory_descriptor,
    w: gl.tensor,
    scales: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    """For `transposed.py`. The weights' columns are padded to whole tiles."""
    rows, halves = indices(SPEC.block_k, tile.shape[1], layouts.coalesced(tile.shape[1], 8, 2))
    corner = (w + data_offsets(row.to(gl.int64), column // 2, SPEC.w)).to(gl.pointer_type(gl.int16))
    pointers = corner + (data_offsets(rows.to(gl.int64), 0, SPEC.w) >> 1) + halves
    _copy(tile, gl.max_contiguous(gl.multiple_of(pointers, [16, 16]), [1, 8]), mask=rows < SPEC.k - row)
    rows, _ = indices(SPEC.block_k, 1, layouts.coalesced(1, 1, 1))
    corner = (scales + scale_offsets(row.to(gl.int64), column // 128 * 4, SPEC.w_scales)).to(gl.pointer_type(gl.int32))
    _copy(scale_tile, corner + (scale_offsets(rows.to(gl.int64), 0, SPEC.w_scales) >> 2), mask=rows < SPEC.k - row)


@gluon.jit
def _load_piece(
    operands: Operands,
    output: gl.tuple,
    ring: Ring,
    state: PipelineState,
    piece: Segment,
    done: gl.tensor,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> PipelineState:
    """`done` counts the segment's earlier pieces. After a lap of a panel, the ring may hold the right x already."""
    w = operands.w + piece.matrix * SPEC.w.matrix_stride
    w_scales = operands.w_scales + piece.matrix * SPEC.w_scales.matrix_stride
    if SPEC.experts:
        prefetch.bias_and_row_scales(w_scales, output, piece, SPEC, EPILOGUE)
    addresses = ()
    for start in gl.static_range(0, 0 if SPEC.overhang else SPEC.block_m, SPEC.copy_m):
        addresses += (_first_addresses(operands, piece, start, SPEC),)  # type: ignore[assignment]
    for step in range(1 if SPEC.steps == 1 and not SPEC.repairs else piece.steps):
        k, stage = piece.k + step * SPEC.block_k, state.stage
        mbarrier.wait(ring.emptied.index(stage), state.phase)
        if SPEC.overhang:
            _copy_x_by_maps(operands, ring, stage, piece.first_m, k, SPEC)
        for warpgroup in gl.static_range(SPEC.warpgroups):
            row = piece.first_n + warpgroup * SPEC.rows
            slot = stage * SPEC.warpgroups + warpgroup
            if SPEC.transposed:
                _copy_transposed(ring.w.index(slot), ring.scales.index(slot), w, w_scales, k, row, SPEC)
            else:
                _copy_weights(ring.w.index(slot), w, row, k, SPEC)
                _copy_scales(ring.scales.index(slot), w_scales, row, k, SPEC)
        if not SPEC.keeps_x or done < SPEC.stages // SPEC.steps:
            _copy_x_by_rows(operands, ring, stage, addresses, piece.height, k, SPEC)
        async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)
        if SPEC.scale_read == "bytes":
            mbarrier.arrive(ring.filled.index(stage))  # for the plain stores
        state = advance(state, SPEC)
        addresses = [_next_addresses(each, SPEC) for each in addresses]  # type: ignore[assignment, var-annotated]
    return state


@gluon.jit
def load_loop(
    operands: Operands,
    stack: gl.tuple,
    output: gl.tuple,
    ring: Ring,
    work: Partition,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """It runs on into the next segment, so that those loads overlap the end of this one."""
    state = PipelineState(stage=0, phase=1)
    for index in range(segments.count(work, SPEC)):
        segment = segments.segment(index, work, operands, stack, SPEC)
        if index == 0:
            if SPEC.routed_early:
                prefetch.first_steps(operands, segment, stack, SPEC)
            dependent_launch.wait()
            dependent_launch.release()
        if SPEC.sums or SPEC.panel > 1:
            matrix = segment.matrix
            for done in range(segments.pieces(segment, SPEC)):
                piece = segments.piece(segment, done, matrix, SPEC)
                state = _load_piece(operands, output, ring, state, piece, done, SPEC, EPILOGUE)
                matrix = segments.next_matrix(matrix, stack, SPEC)
        else:
            state = _load_piece(operands, output, ring, state, segment, 0, SPEC, EPILOGUE)
    async_copy.commit_group()
    async_copy.wait_group(0)
