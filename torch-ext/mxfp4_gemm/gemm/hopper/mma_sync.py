"""The product of a tile of 8 or 16 tokens, by `mma.sync`. A `wgmma` takes as long for those as for 32.

With `mma.sync` each warp loads its own copy of x. So the warps divide a step's columns, a quarter each, and not its
rows. They add their accumulators when the segment ends.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from . import layouts
from .decode import as_operand, decode

_ACCUMULATOR = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))  # of (quarter, rows, tokens)


@gluon.jit
def _stacked(items: gl.tensor) -> gl.tensor:
    """(rows, thread, item), with each warp's quarter of the items as rows of its own."""
    ROWS: gl.constexpr = items.shape[0]
    COUNT: gl.constexpr = items.shape[2] // 4
    return items.reshape(ROWS, 4, 4, COUNT).permute(2, 0, 1, 3).reshape(4 * ROWS, 4, COUNT)


@gluon.jit
def zeros(SPEC: gl.constexpr) -> gl.tensor:
    return gl.zeros([4, SPEC.rows, SPEC.block_m], gl.float32, _ACCUMULATOR)


@gluon.jit
def add_step(
    accumulator: gl.tensor,
    words: gl.tensor,
    scales: gl.tensor,
    tiles: gl.shared_memory_descriptor,
    stage: gl.tensor,
    SPEC: gl.constexpr,
) -> gl.tensor:
    weights = as_operand(decode(_stacked(words), _stacked(scales), 0, SPEC), _ACCUMULATOR, SPEC)
    for term in gl.static_range(SPEC.terms):
        x = tiles.index(stage * SPEC.terms + term).load(layouts.x_by_quarter(SPEC.block_m, SPEC.block_k))
        x = x.reshape(SPEC.block_m, 4, SPEC.part).permute(1, 2, 0)
        accumulator = mma_v2(
            weights, gl.convert_layout(x, gl.DotOperandLayout(1, _ACCUMULATOR, 2), assert_trivial=True), accumulator
        )
    return accumulator


@gluon.jit
def total(accumulator: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """The quarters' sum, where a `wgmma` would have left it."""
    gathered = gl.convert_layout(accumulator, layouts.gathered_quarters(SPEC.rows, SPEC.block_m))
    return gl.convert_layout(gl.sum(gathered, 0), layouts.accumulator(SPEC.block_m, False), assert_trivial=True)
