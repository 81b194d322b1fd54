"""One program sums BLOCK columns of a token's rows, each times its routing weight, in fp32 and in the picks' order."""

import triton
import triton.language as tl

from .addresses import element
from .dependent_launch import begin_pass

_PICKS_AT_ONCE = tl.constexpr(8)  # whose loads are in flight together


@triton.jit(do_not_specialize=["row_stride", "column_stride", "top_k"])
def combine_kernel(
    rows: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    y: tl.tuple,
    top_k: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (N + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // TILES).to(tl.int64)
    columns = (tl.program_id(0) % TILES).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    begin_pass(DEPENDENT)
    for first in range(0, top_k, _PICKS_AT_ONCE):
        loaded = ()
        for ahead in tl.static_range(_PICKS_AT_ONCE):
            pick = tl.cast(first + ahead, tl.int64)
            place = tl.load(places + token * top_k + pick, mask=pick < top_k, other=-1)
            weight = tl.load(weights + token * row_stride + pick * column_stride, mask=place >= 0)
            pointers, inside = rows + place.to(tl.int64) * N + columns, (place >= 0) & (columns < N)
            loaded += ((place, weight, tl.load(pointers, mask=inside, eviction_policy="evict_first")),)  # type: ignore[assignment]
        for ahead in tl.static_range(_PICKS_AT_ONCE):
            place, weight, row = loaded[ahead]  # type: ignore[var-annotated]
            if place >= 0:  # most picks may be other ranks', and the arithmetic would then outlast the loads
                total = tl.fma(row.to(tl.float32), weight.to(tl.float32), total)
    tl.store(element(y, token, columns), total.to(y.pointer.dtype.element_ty), mask=columns < N)
