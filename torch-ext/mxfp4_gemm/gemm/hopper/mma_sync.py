"""The product of a tile of 8 or 16 tokens, by `mma.sync`. A `wgmma` takes as long for those as for 32.

With `mma.sync` each warp loads its own copy of x. So where a step is long enough, and no second warpgroup hides those
loads, the warps divide its columns, a quarter each. They then add their accumulators when the segment ends.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from . import layouts
from .decode import as_operand, decode
from .ring import x_rows

_BY_QUARTERS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))  # of (quarter, rows, tokens)
_BY_ROWS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))


@gluon.jit
def _stacked(items: gl.tensor) -> gl.tensor:
    """(rows, thread, item), with each warp's quarter of the items as rows of its own."""
    ROWS: gl.constexpr = items.shape[0]
    COUNT: gl.constexpr = items.shape[2] // 4
    return items.reshape(ROWS, 4, 4, COUNT).permute(2, 0, 1, 3).reshape(4 * ROWS, 4, COUNT)


@gluon.jit
def zeros(SPEC: gl.constexpr) -> gl.tensor:
    if SPEC.quarters:
        return gl.zeros([4, SPEC.rows, SPEC.block_m], gl.float32, _BY_QUARTERS)
    else:
        return gl.zeros([SPEC.rows, SPEC.block_m], gl.float32, _BY_ROWS)


@gluon.jit
def add_step(
    accumulator: gl.tensor,
    words: gl.tensor,
    scales: gl.tensor,
    tiles: gl.tuple,
    stage: gl.tensor,
    SPEC: gl.constexpr,
) -> gl.tensor:
    LAYOUT: gl.constexpr = accumulator.type.layout
    if SPEC.quarters:
        words, scales = _stacked(words), _stacked(scales)
    weights = as_operand(decode(words, scales, 0, SPEC), LAYOUT, SPEC)
    OPERAND: gl.constexpr = gl.DotOperandLayout(1, LAYOUT, 2)
    for term in gl.static_range(SPEC.terms):
        tile = x_rows(tiles, stage * SPEC.terms + term, 0, SPEC.block_m)
        if SPEC.quarters:
            x = tile.load(layouts.x_by_quarter(SPEC.block_m, SPEC.block_k))
            x = gl.convert_layout(x.reshape(SPEC.block_m, 4, SPEC.part).permute(1, 2, 0), OPERAND, assert_trivial=True)
        else:
            x = tile.permute((1, 0)).load(OPERAND)
        accumulator = mma_v2(weights, x, accumulator)
    return accumulator


@gluon.jit
def total(accumulator: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """Where a `wgmma` would have left it."""
    if SPEC.quarters:
        accumulator = gl.sum(gl.convert_layout(accumulator, layouts.gathered_quarters(SPEC.rows, SPEC.block_m)), 0)
    return gl.convert_layout(accumulator, layouts.accumulator(SPEC.block_m, False), assert_trivial=True)
