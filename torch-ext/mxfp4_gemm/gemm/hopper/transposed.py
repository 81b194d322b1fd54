"""The weights' way to the matrix instruction in an input's gradient, which sums over their rows and not their columns.

A warpgroup's 64 features are then two blocks of each of a step's 128 rows. `ldmatrix` gives a thread the same 16 bits
of two neighbouring rows. Their four nibbles are features that lie eight apart: two for this warp, and two for the next.
So here a thread's features are not neighbours, and tensors are (pair of features, thread, item).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..bit_decode import as_unscaled_bf16
from . import layouts

_PAIRS, _BLOCKS = gl.constexpr(32), gl.constexpr(2)  # of a warpgroup
_BY_PAIR = gl.constexpr(gl.BlockedLayout([1, 1, 1], [8, 4, 1], [4, 1, 1], [2, 1, 0]))
# The same, with a pair's number as three digits: its block, its byte, and its 16 bits of the block.
_BY_DIGIT = gl.constexpr(gl.BlockedLayout([1, 1, 1, 1, 1], [1, 1, 8, 4, 1], [2, 2, 1, 1, 1], [4, 3, 2, 1, 0]))


@gluon.jit
def _by_pair(items: gl.tensor) -> gl.tensor:
    """From (block, 16 bits, thread, item), where all warps may have the same block."""
    items = gl.convert_layout(items, gl.SliceLayout(1, _BY_DIGIT), assert_trivial=True).expand_dims(1)
    items = items.broadcast_to(_BLOCKS, 2, 8, 4, items.shape[4]).reshape(_PAIRS, 4, items.shape[4])
    return gl.convert_layout(items, _BY_PAIR, assert_trivial=True)


@gluon.jit
def _along(AXIS: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    FIRST: gl.constexpr = 1 if AXIS == 0 else 0
    SECOND: gl.constexpr = 1 if AXIS == 2 else 2
    indices = gl.arange(0, COUNT, gl.SliceLayout(FIRST, gl.SliceLayout(SECOND, _BY_PAIR)))
    return indices.expand_dims(FIRST).expand_dims(SECOND)


@gluon.jit
def _permute(first: gl.tensor, second: gl.tensor, selectors: gl.tensor) -> gl.tensor:
    operands = first, second, selectors
    return gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, gl.int32, is_pure=True, pack=1)


@gluon.jit
def load_words(tile: gl.shared_memory_descriptor) -> gl.tensor:
    """A word for each eight rows."""
    ROWS: gl.constexpr = tile.shape[0]
    halves = tile.load(layouts.transposed_halves(ROWS)).reshape(ROWS // 8, 4, 2, _BLOCKS, 8).permute(3, 4, 1, 0, 2)
    joined = gl.inline_asm_elementwise(
        "mov.b32 $0, {$1, $2};", "=r,h,h", gl.split(halves), gl.int32, is_pure=True, pack=1
    )
    return _by_pair(joined)


@gluon.jit
def load_scales(tile: gl.shared_memory_descriptor, WARPGROUP: gl.constexpr) -> gl.tensor:
    """A word for each 16 rows, with the scales of the thread's four.

    Each lane gathers one such word for eight others, as shared memory has no time for all to load their own.
    """
    even, odd = gl.split(tile.load(layouts.transposed_scales()).reshape(1, 8, 2, 4, 1, 2).permute(0, 1, 3, 4, 2, 5))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    byte = (_BLOCKS * WARPGROUP + _along(0, _PAIRS) // 16) * 0x11 + 0x40
    near, far = _permute(_by_pair(first), _by_pair(second), byte), _permute(_by_pair(third), _by_pair(fourth), byte)
    operands = _permute(near, far, 0x5410), 4 * _along(2, 8) + _along(1, 4)
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", operands, gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def unscaled(words: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """For each of a thread's two features, the bf16 of both rows."""
    words = gl.convert_layout(words, _BY_PAIR, assert_trivial=True)
    first, second, _, _ = as_unscaled_bf16(words >> (_along(0, _PAIRS) & 8))
    return first, second


@gluon.jit
def in_order(tile: gl.tensor) -> gl.tensor:
    """Results (tokens, features), which came out as if each thread's two features were neighbours."""
    return layouts.to_instruction_rows(tile.permute(1, 0)).permute(1, 0)
