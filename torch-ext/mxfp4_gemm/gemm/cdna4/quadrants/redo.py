"""Weight-only's sums in plain arithmetic, for a tile whose scales the hardware's decode isn't given: see `trust.py`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna4

from ...addresses import data_offsets, element, scale_offsets
from ...codec import scale_value, unscaled
from . import layouts
from .halves import existing

ROWS, COLUMNS = gl.constexpr(32), gl.constexpr(128)
_BLOCK = gl.constexpr(32)


@gluon.jit
def multiply(
    x: gl.tuple,
    sources: gl.tensor,
    w: gl.tensor,
    w_scales: gl.tensor,
    row: gl.tensor,
    m: gl.tensor,
    column: gl.tensor,
    split: gl.tensor,
    LOOP: gl.constexpr,
) -> gl.tensor:
    """ROWS by COLUMNS of them, a block of K at a time."""
    DATA: gl.constexpr = LOOP.w
    SCALES: gl.constexpr = LOOP.w_scales
    SUMS: gl.constexpr = layouts.sums(layouts.split(ROWS, True), True)
    X: gl.constexpr = gl.DotOperandLayout(operand_index=0, parent=SUMS, k_width=8)
    BYTES: gl.constexpr = layouts.by_rows(_BLOCK // 2)
    rows = existing(row + gl.arange(0, ROWS, gl.SliceLayout(1, X))[:, None], m, sources)
    features = existing(column + gl.arange(0, COLUMNS, gl.SliceLayout(1, BYTES))[:, None], LOOP.n, None)
    total = gl.zeros((ROWS, COLUMNS), gl.float32, SUMS)
    for k in range(split * LOOP.span, gl.minimum((split + 1) * LOOP.span, LOOP.k), _BLOCK):
        a = gl.load(element(x, rows, k + gl.arange(0, _BLOCK, gl.SliceLayout(0, X))[None, :]))
        pairs = k // 2 + gl.arange(0, _BLOCK // 2, gl.SliceLayout(0, BYTES))[None, :]
        data = gl.load(w + data_offsets(features, pairs, DATA))
        scales = gl.load(w_scales + scale_offsets(features, k // _BLOCK, SCALES))
        elements = unscaled(data).reshape(COLUMNS, _BLOCK)
        b = (gl.convert_layout(elements, BYTES) * scale_value(scales)).to(gl.bfloat16).permute(1, 0)
        total = cdna4.mfma(a, gl.convert_layout(b, gl.DotOperandLayout(operand_index=1, parent=SUMS, k_width=8)), total)
    return total
