"""An input's gradient, which sums over the weights' rows. These kernels serve every GPU and layout.

SPEC is a `TransposedSpec`. A tile has `block_n` of the weights' rows, and TILE_K of their columns.
"""

import triton
import triton.language as tl

from .addresses import BAND_ROWS, banded_tile, data_offsets, element, scale_offsets
from .codec import NAN_SCALE, UNIT_SCALE, decode, scale_value
from .dependent_launch import begin_pass
from .exact import add_product
from .schedule import locate, row_tiles

TILE_K = tl.constexpr(128)


@triton.jit
def _load(w: tl.tensor, w_scales: tl.tensor, rows: tl.tensor, tile_k: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """As bf16, with the columns in their stored order."""
    TILED_128: tl.constexpr = SPEC.w.layout == "tiled128"  # each byte of a tile then has weights of two blocks
    pairs = tile_k * (TILE_K // 2) + tl.arange(0, TILE_K // 2)[None, :]
    blocks = tile_k * (TILE_K // 32) + tl.arange(0, TILE_K // 32)[None, :]
    present = rows < SPEC.n
    data = tl.load(w + data_offsets(rows, pairs, SPEC.w), mask=present & (TILED_128 | (pairs < SPEC.k // 2)), other=0)
    offsets = scale_offsets(rows, blocks, SPEC.w_scales)
    scales = tl.load(w_scales + offsets, mask=present & (blocks < SPEC.k // 32), other=UNIT_SCALE)
    if SPEC.moderate_scales:  # there it marks a block of zeros: see `formats/tiled.py`
        scales = tl.where(scales == NAN_SCALE, UNIT_SCALE, scales).to(tl.uint8)
    if TILED_128:
        weights = decode(data, tl.full(scales.shape, UNIT_SCALE, tl.uint8)).reshape(SPEC.block_n, 32, 4)
        return (weights * scale_value(scales)[:, None, :]).reshape(SPEC.block_n, TILE_K).to(tl.bfloat16)
    else:
        return decode(data, scales).to(tl.bfloat16)


@triton.jit
def _in_order(tile: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Back from the order of `formats/tiled.py`."""
    if SPEC.w.layout == "tiled128" or SPEC.w.layout == "tiled":
        QUARTER: tl.constexpr = 8 if SPEC.w.layout == "tiled" else 32
        tile = tile.reshape(tile.numel // (4 * QUARTER), QUARTER, 4).permute(0, 2, 1).reshape(tile.shape)
    return tile


@triton.jit(do_not_specialize=["m"])
def transposed_kernel(
    gradient: tl.tuple,
    w: tl.tensor,
    w_scales: tl.tensor,
    y: tl.tuple,
    m: tl.tensor,
    stack: tl.tuple,
    BLOCK_M: tl.constexpr,
    SPEC: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program multiplies BLOCK_M rows by a column of their matrix's tiles."""
    TILES_K: tl.constexpr = (SPEC.k + TILE_K - 1) // TILE_K
    tile_m, tile_k = banded_tile(tl.program_id(0), row_tiles(m, stack, BLOCK_M), TILES_K, BAND_ROWS)
    begin_pass(DEPENDENT)
    matrix, first_m, end = locate(tile_m.to(tl.int64), m, stack, BLOCK_M)
    if end == 0:
        return
    w += matrix * SPEC.w.matrix_stride
    w_scales += matrix * SPEC.w_scales.matrix_stride
    rows, tile_k = (first_m + tl.arange(0, BLOCK_M))[:, None], tile_k.to(tl.int64)
    total = tl.zeros((BLOCK_M, TILE_K), tl.float32)
    for start in range(0, SPEC.n, SPEC.block_n):
        features = start + tl.arange(0, SPEC.block_n).to(tl.int64)
        inside = (rows < end) & (features[None, :] < SPEC.n)
        values = tl.load(element(gradient, rows, features[None, :]), mask=inside, other=0.0)
        total = add_product(total, values, _load(w, w_scales, features[:, None], tile_k, SPEC))
    columns = tile_k * TILE_K + tl.arange(0, TILE_K)[None, :]
    result = _in_order(total.to(y.pointer.dtype.element_ty), SPEC)
    tl.store(element(y, rows, columns), result, mask=(rows < end) & (columns < SPEC.k))


@triton.jit(do_not_specialize=["first_tile"])
def expand_columns_kernel(
    w: tl.tensor,
    w_scales: tl.tensor,
    panel: tl.tensor,
    first_tile: tl.tensor,
    TILES: tl.constexpr,
    SPEC: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program writes a tile of a panel, for the vendor's GEMM. That has all the rows of TILES columns of tiles."""
    tile_n, tile_k = (tl.program_id(0) // TILES).to(tl.int64), (tl.program_id(0) % TILES).to(tl.int64)
    rows, columns = tile_n * SPEC.block_n + tl.arange(0, SPEC.block_n)[:, None], tl.arange(0, TILE_K)[None, :]
    begin_pass(DEPENDENT)
    if (first_tile + tile_k) * TILE_K < SPEC.k:
        weights = _in_order(_load(w, w_scales, rows, first_tile + tile_k, SPEC), SPEC)
        tl.store(panel + (rows * TILES + tile_k) * TILE_K + columns, weights, mask=rows < SPEC.n)
