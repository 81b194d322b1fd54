"""The product of a tile of 8 or 16 tokens, by `mma.sync`. A `wgmma` takes as long for those as for 32.

With `mma.sync` each warp loads its own copy of x. So where a step is long enough, and no second warpgroup hides those
loads, the warps divide its columns, a quarter each. They then add their accumulators when the segment ends.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from . import layouts
from .decode import as_operand, decode
from .ring import LINE_BYTES, VECTOR_BYTES, terms_bytes, x_address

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
def _load_x(start: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """An `ldmatrix` takes 32 columns of 8 tokens, and each lane gives the address of 8 columns of one."""
    LAYOUT: gl.constexpr = layouts.mma_x(SPEC.block_m, SPEC.block_k, SPEC.quarters)
    tokens, columns = layouts.indices(SPEC.block_m, SPEC.block_k, LAYOUT)
    lanes = tokens % 8 * 4 + columns % 8 // 2
    # What differs between the threads is kept apart from the constants, so that each address takes no instruction.
    own = lanes % 8 * LINE_BYTES + (lanes // 8 ^ lanes % 8) * VECTOR_BYTES
    own += columns // SPEC.part * (SPEC.part // 64 * SPEC.ring_m * LINE_BYTES)
    later = (columns % SPEC.part // 64 * SPEC.ring_m + tokens // 8 * 8) * LINE_BYTES
    return gl.inline_asm_elementwise(
        "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];",
        "=r,=r,=r,=r,r,r,r,r,r,r,r,r,~{memory}",
        [start + (own ^ columns // 32 % 2 * 64) + later],
        gl.float16 if SPEC.fp16 else gl.bfloat16,
        is_pure=False,
        pack=8,
    )


@gluon.jit
def add_step(
    accumulator: gl.tensor,
    words: gl.tensor,
    scales: gl.tensor,
    stage: gl.tensor,
    SPEC: gl.constexpr,
) -> gl.tensor:
    LAYOUT: gl.constexpr = accumulator.type.layout
    if SPEC.quarters:
        words, scales = _stacked(words), _stacked(scales)
    weights = as_operand(decode(words, scales, 0, SPEC), LAYOUT, SPEC)
    OPERAND: gl.constexpr = gl.DotOperandLayout(1, LAYOUT, 2)
    for term in gl.static_range(SPEC.terms):
        x = _load_x(x_address(stage, SPEC) + terms_bytes(term, SPEC.lines, SPEC.ring_m), SPEC)
        x = x.reshape(SPEC.block_m, 4, SPEC.part).permute(1, 2, 0) if SPEC.quarters else x.permute(1, 0)
        x = gl.convert_layout(x, OPERAND, assert_trivial=True)
        accumulator = mma_v2(weights, x, accumulator)
    return accumulator


@gluon.jit
def total(accumulator: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """Where a `wgmma` would have left it."""
    if SPEC.quarters:
        accumulator = gl.sum(gl.convert_layout(accumulator, layouts.gathered_quarters(SPEC.rows, SPEC.block_m)), 0)
    return gl.convert_layout(accumulator, layouts.accumulator(SPEC.block_m, False), assert_trivial=True)
