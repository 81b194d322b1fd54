"""Loads one step's tile of x, of the weights or of either's scales, for the gfx950 main loop.

A tile starts at row `first` and at element `k` of K. Rows past the last repeat it, which needs no mask: their results
are never stored. Only a loop whose last steps overrun K masks anything.
"""

import triton
import triton.language as tl

from ..addresses import data_offsets, element, first_rows, stored_rows, strided_scale_offsets, within_group


@triton.jit
def hidden_one(value: tl.tensor) -> tl.tensor:
    """1, in a form that LLVM folds and Triton does not. It steers Triton's passes and costs nothing at run time."""
    return (value | 1) & 1


@triton.jit
def _rows(first: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """The tile's rows as a column, counted in groups of GROUP."""
    rows = first // GROUP + tl.arange(0, ROWS // GROUP)
    if not (isinstance(count, tl.constexpr) and count % ROWS == 0):
        rows = tl.minimum(rows, (count - 1) // GROUP)
    return rows[:, None]


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor, LOOP: tl.constexpr, STREAM: tl.constexpr) -> tl.tensor:
    if LOOP.overruns:
        return tl.load(pointers, mask=inside, other=0.0, cache_modifier=".cg" if STREAM else "")
    else:
        return tl.load(pointers, cache_modifier=".cg" if STREAM else "")


@triton.jit
def rows_of_x(sources: tl.tensor, first: tl.tensor, m: tl.tensor, LOOP: tl.constexpr) -> tl.tensor:
    rows = _rows(first, m, LOOP.block_m, 1)
    return rows if sources is None else tl.load(sources + rows).to(rows.dtype)


@triton.jit
def load_x(
    x: tl.tuple, term: tl.tensor, rows: tl.tensor, k: tl.tensor, STEP: tl.constexpr, LOOP: tl.constexpr
) -> tl.tensor:
    """(block_m, STEP) floats, or (block_m, STEP / 2) bytes. `term` is added to every offset."""
    PACKING: tl.constexpr = 2 if x.pointer.dtype.element_ty == tl.uint8 else 1
    columns = k // PACKING + tl.arange(0, STEP // PACKING)[None, :]
    return _load(element(x, rows, columns) + term, columns < LOOP.k // PACKING, LOOP, False)


@triton.jit
def load_weights(w: tl.tensor, first: tl.tensor, k: tl.tensor, STEP: tl.constexpr, LOOP: tl.constexpr) -> tl.tensor:
    """(STEP / 2, block_n) bytes."""
    ROWS: tl.constexpr = LOOP.block_n
    ADDRESSING: tl.constexpr = LOOP.w
    if ADDRESSING.layout == "shuffled" and not ADDRESSING.gate_run:
        # A group of 16 rows is stored in the order of the FP4 instruction's lanes, so a wave reads one run of bytes.
        place = k * 8 + tl.arange(0, STEP * 8)[None, :]
        offsets = _rows(first, LOOP.n, ROWS, 16) * ADDRESSING.row_stride + within_group(
            place, ADDRESSING.column_stride, ADDRESSING
        )
        tile = _load(w + offsets, place < LOOP.k * 8, LOOP, LOOP.stream_weights)
        if LOOP.weight_only:
            # Keeps the load in registers. From Triton 3.8 it would go straight to LDS, but four bytes at a time.
            tile *= hidden_one(first).to(tl.uint8)
        return tile.reshape(ROWS // 16, STEP // 32, 16, 16).permute(0, 2, 1, 3).reshape(ROWS, STEP // 2).T
    else:
        columns = k // 2 + tl.arange(0, STEP // 2)[None, :]
        offsets = data_offsets(_rows(first, LOOP.n, ROWS, 1), columns, ADDRESSING)
        return _load(w + offsets, columns < LOOP.k // 2, LOOP, LOOP.stream_weights).T


@triton.jit
def load_scales(
    scales: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    ADDRESSING: tl.constexpr,
    LOOP: tl.constexpr,
    rows: tl.tensor = None,
) -> tl.tensor:
    """(ROWS, STEP / 32) bytes, with 127 past K: shuffled scales keep padding there, which may be NaN.

    Plain scales may be given other `rows` than those from `first` on.
    """
    blocks = k // 32 + tl.arange(0, STEP // 32)[None, :]
    GATE_RUN: tl.constexpr = min(ADDRESSING.gate_run, 32)  # within a tile's groups
    if ADDRESSING.layout == "shuffled" and ROWS % max(2 * GATE_RUN, 32) == 0 and STEP % 256 == 0:
        # 32 rows by 8 blocks make a run of 256 bytes, in which each lane finds its four scales in one word.
        place = k + tl.arange(0, STEP)[None, :]
        groups = _rows(first, count, ROWS, 32)
        if GATE_RUN == 32:
            groups = stored_rows(first_rows(groups, 32, ADDRESSING), ADDRESSING) // 32
        offsets = groups * row_stride + within_group(place, column_stride, ADDRESSING)
        tile = _load(scales + offsets, place < (LOOP.k + 255) // 256 * 256, LOOP, False)
        tile = tile.reshape(ROWS // 32, STEP // 256, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2).reshape(ROWS, STEP // 32)
        if GATE_RUN:
            tile = tile.reshape(ROWS // (2 * GATE_RUN), 2, GATE_RUN, STEP // 32).permute(0, 2, 1, 3).reshape(tile.shape)
    else:
        taken = _rows(first, count, ROWS, 1) if rows is None else rows
        offsets = strided_scale_offsets(taken, blocks, row_stride, column_stride, ADDRESSING)
        tile = _load(scales + offsets, blocks < LOOP.k // 32, LOOP, False)
    if LOOP.overruns:
        tile = tl.where(blocks < LOOP.k // 32, tile, 127)
    return tile
