"""The passes around the vendor's GEMM, which multiplies x by one panel of the weights' rows at a time.

SPEC is the main kernel's. The last panel is as tall as the others: its spare rows repeat the weights' last.
"""

import triton
import triton.language as tl

from ..epilogue import finish
from .operands import columns_of, decode, load, load_row_scales, restore
from .weights import Corner


@triton.jit(do_not_specialize=["first_tile"])
def expand_panel_kernel(
    w: tl.tensor, w_scales: tl.tensor, panel: tl.tensor, first_tile: tl.tensor, SPEC: tl.constexpr
) -> None:
    """One program writes the operands that the main kernel would decode in one step, under x's columns."""
    STEPS: tl.constexpr = (SPEC.k + SPEC.block_k - 1) // SPEC.block_k
    tile, k = (tl.program_id(0) // STEPS).to(tl.int64), (tl.program_id(0) % STEPS).to(tl.int64) * SPEC.block_k
    first_n = (first_tile + tile) * SPEC.block_n
    corner = Corner(data=w, scales=w_scales, row=first_n, block=k // 32)
    packed = load(corner, load_row_scales(w_scales, first_n, SPEC), SPEC)
    starts = panel + (tile * SPEC.block_n + tl.arange(0, SPEC.block_n))[:, None] * (STEPS * SPEC.block_k) + k
    for product in tl.static_range(SPEC.products):
        tl.store(starts + columns_of(product, SPEC)[None, :], decode(packed, product, SPEC))


@triton.jit(do_not_specialize=["m", "first_tile", "tiles"])
def finish_panel_kernel(
    sums: tl.tensor,
    x_row_scales: tl.tensor,
    w_scales: tl.tensor,
    output: tl.tuple,
    m: tl.tensor,
    first_tile: tl.tensor,
    tiles: tl.tensor,
    SPEC: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """One program takes a tile of the panel's fp32 sums to y."""
    rows = (tl.program_id(0) // tiles).to(tl.int64) * SPEC.block_m + tl.arange(0, SPEC.block_m)
    tile, features = (tl.program_id(0) % tiles).to(tl.int64), tl.arange(0, SPEC.block_n)
    first_n = (first_tile + tile) * SPEC.block_n
    pointers = sums + (rows[None, :] * tiles + tile) * SPEC.block_n + features[:, None]
    total = restore(tl.load(pointers, mask=rows[None, :] < m), w_scales, first_n, x_row_scales, rows, rows < m, SPEC)
    rows, outputs = rows[:, None], first_n + features[None, :]
    finish(total, rows, outputs, (rows < m) & (outputs < SPEC.n), 0, output, EPILOGUE)
