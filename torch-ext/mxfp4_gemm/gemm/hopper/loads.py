"""The producer warpgroup: it copies each step's tiles from global to shared memory, ahead of the multiplying warps.

Weights past the last row or past K are not read, and arrive as zeros. `x_copies.py` has x's part.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from .. import dependent_launch
from ..addresses import data_offsets, scale_offsets
from . import layouts, prefetch, segments, x_copies
from .layouts import indices
from .records import Operands, Partition, PipelineState, Ring, Segment
from .ring import advance, emptied, fill, wait

_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # renamed in Triton 3.8


@gluon.jit
def _inside(rows: gl.tensor, columns: gl.tensor, row: gl.tensor, k: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """Only the tests that can fail. `rows` counts from `row`, and `columns` counts elements from `k`."""
    inside = (columns < SPEC.k - k) if SPEC.k % SPEC.block_k else columns >= 0
    return inside & ((rows < (SPEC.n - row).to(gl.int32)) if SPEC.n % (SPEC.warpgroups * SPEC.rows) else rows >= 0)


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
    is_first: gl.tensor,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> PipelineState:
    """`done` counts the segment's earlier pieces. After a lap of a panel, the ring may hold the right x already.

    The program's first piece waits for the launch before this one, once its addresses are worked out.
    """
    w = operands.w + piece.matrix * SPEC.w.matrix_stride
    w_scales = operands.w_scales + piece.matrix * SPEC.w_scales.matrix_stride
    if SPEC.experts:
        prefetch.bias_and_row_scales(w_scales, output, piece, SPEC, EPILOGUE)
    addresses = ()
    for start in gl.static_range(0, 0 if SPEC.overhang else SPEC.block_m, SPEC.copy_m):
        addresses += (x_copies.first_addresses(operands, piece, start, SPEC),)  # type: ignore[assignment]
    if is_first:
        dependent_launch.wait()
        dependent_launch.release()
    for step in range(1 if SPEC.steps == 1 and not SPEC.repairs else piece.steps):
        k, stage = piece.k + step * SPEC.block_k, state.stage
        wait(emptied(stage, SPEC), state.phase)
        if SPEC.overhang:
            x_copies.by_maps(stage, piece.first_m, k, SPEC)
        for warpgroup in gl.static_range(SPEC.warpgroups):
            row = piece.first_n + warpgroup * SPEC.rows
            slot = stage * SPEC.warpgroups + warpgroup
            if SPEC.transposed:
                _copy_transposed(ring.w.index(slot), ring.scales.index(slot), w, w_scales, k, row, SPEC)
            else:
                _copy_weights(ring.w.index(slot), w, row, k, SPEC)
                _copy_scales(ring.scales.index(slot), w_scales, row, k, SPEC)
        if not SPEC.keeps_x or done < SPEC.stages // SPEC.steps:
            x_copies.by_rows(operands, stage, addresses, piece.height, k, SPEC)
        fill(stage, SPEC)
        state = advance(state, SPEC)
        addresses = [x_copies.next_addresses(each, SPEC) for each in addresses]  # type: ignore[assignment, var-annotated]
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
        if SPEC.routed_early and index == 0:
            prefetch.first_steps(operands, segment, stack, SPEC)
        if SPEC.sums or SPEC.panel > 1:
            matrix = segment.matrix
            for done in range(segments.pieces(segment, SPEC)):
                piece = segments.piece(segment, done, matrix, SPEC)
                state = _load_piece(operands, output, ring, state, piece, done, index + done == 0, SPEC, EPILOGUE)
                matrix = segments.next_matrix(matrix, stack, SPEC)
        else:
            state = _load_piece(operands, output, ring, state, segment, 0, index == 0, SPEC, EPILOGUE)
    async_copy.commit_group()
    async_copy.wait_group(0)
