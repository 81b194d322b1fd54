"""Stores a gate's results as the next product's x: MXFP4, or e4m3 with a scale for each block.

A block's scale is at most W4A8's for its whole row, so its values round alike, unless they are too small for that one.
"""

import triton
import triton.language as tl

from .addresses import element
from .codec import FP32_INFINITY, NAN_SCALE, quantize_tile
from .quantize_fp8 import fp8_scale, magnitudes


@triton.jit
def quantize_fp8_tile(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Floats (rows, K) as e4m3, and their scales (rows, K/32)."""
    blocks = tile.to(tl.float32).reshape(tile.shape[0], tile.shape[1] // 32, 32)
    top = tl.max(magnitudes(blocks), 2)
    scale, inverse = fp8_scale(top)
    data = (blocks * inverse[:, :, None]).reshape(tile.shape).to(tl.float8e4nv)
    return data, tl.where(top < FP32_INFINITY, scale, NAN_SCALE).to(tl.uint8)


@triton.jit
def store_blocks(
    tile: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
    output: tl.tuple,
    EPILOGUE: tl.constexpr,
) -> None:
    """`tile` is `epilogue.results` of the sums from `column` on, of N. `present` says which of the `rows` exist."""
    parts = quantize_fp8_tile(tile) if EPILOGUE.to_fp8 else quantize_tile(tile, EPILOGUE.carry)
    for part in tl.static_range(2):
        values = parts[part]
        sums = (2 if EPILOGUE.gates else 1) * tile.shape[1] // values.shape[1]  # for each byte
        places = column // sums + tl.arange(0, values.shape[1])[None, :]
        pointers = element(output.y_scales if part else output.y, rows, places)
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask=present & (places < N // sums))
