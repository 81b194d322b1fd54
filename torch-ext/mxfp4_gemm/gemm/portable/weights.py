"""Loads a step's weights for a vendor's decode. Rows past the last repeat it, and columns past the last are zeros.

A vendor names the `rows` and `blocks` that it wants, counted from the tile's corner, in the shape that suits it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..addresses import data_offsets, scale_offsets


class Corner(NamedTuple):
    """Of a step's tile in one matrix."""

    data: tl.tensor
    scales: tl.tensor
    row: tl.tensor
    block: tl.tensor


@triton.jit
def _load(pointers: tl.tensor, blocks: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    if SPEC.stored_blocks % (SPEC.block_k // 32):
        return tl.load(pointers, mask=blocks < SPEC.stored_blocks, other=0)
    else:
        return tl.load(pointers)


@triton.jit
def load_words(
    corner: Corner, rows: tl.tensor, blocks: tl.tensor, words: tl.tensor, WORD: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """`words` counts integers of the type WORD within a block, along the last axis."""
    BYTES: tl.constexpr = WORD.primitive_bitwidth // 8
    rows, columns = tl.minimum(corner.row + rows, SPEC.n - 1), 16 * blocks.to(tl.int64)
    if SPEC.in_vectors:
        first = (corner.data + data_offsets(0, 16 * corner.block, SPEC.w)).to(tl.pointer_type(WORD))
        offsets = data_offsets(rows, columns, SPEC.w) // BYTES + words
        offsets = tl.max_contiguous(tl.multiple_of(offsets, [1, 16 // BYTES]), [1, 16 // BYTES])
        return _load(tl.multiple_of(first, 16) + offsets, corner.block + blocks, SPEC)
    else:
        result: tl.tensor = 0
        for byte in tl.static_range(BYTES):
            offsets = data_offsets(rows, 16 * corner.block + columns + BYTES * words + byte, SPEC.w)
            result |= _load(corner.data + offsets, corner.block + blocks, SPEC).to(tl.int32) << 8 * byte
        return result.to(WORD)


@triton.jit
def load_runs(corner: Corner, rows: tl.tensor, blocks: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """For prepared weights, the four scales of each block's run, as one word. Triton fetches nothing smaller ahead."""
    first = (corner.scales + scale_offsets(0, corner.block, SPEC.w_scales)).to(tl.pointer_type(tl.int32))
    offsets = scale_offsets(tl.minimum(corner.row + rows, SPEC.n - 1), blocks, SPEC.w_scales) // 4
    return _load(first + offsets, corner.block + blocks, SPEC)


@triton.jit
def load_scales(corner: Corner, rows: tl.tensor, blocks: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    offsets = scale_offsets(tl.minimum(corner.row + rows, SPEC.n - 1), corner.block + blocks, SPEC.w_scales)
    return _load(corner.scales + offsets, corner.block + blocks, SPEC).to(tl.int32)
