"""Quantises a tile in registers with gfx950's FP4 convert. It gives the bytes of `formats/mxfp4.py`.

The convert is asked only to round: values are divided by their scale first, so nothing rests on how it treats scale
byte 0, subnormal input or overflow. It is called as an LLVM intrinsic, not as inline assembly, so the compiler
supplies the wait states that it needs.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language import core

from ..codec import FP32_INFINITY, NAN_SCALE

_LEAST_CARRY_BELOW_7 = tl.constexpr(0x200000)  # a smaller one lets a value reach 7, and round past 6


@core.extern
def _convert_pair(word: Any, low: Any, high: Any, scale: Any, byte: Any, _semantic: Any = None) -> Any:
    """`word` with one byte replaced by the nibbles of low / scale and high / scale."""
    types = (tl.int32, tl.float32, tl.float32, tl.float32, tl.int32)
    symbols = {types: ("llvm.amdgcn.cvt.scalef32.pk.fp4.f32", tl.int32)}
    return core.extern_elementwise("", "", [word, low, high, scale, byte], symbols, is_pure=True, _semantic=_semantic)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def quarters(values: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The four entries of (..., 2, 2), in order."""
    even, odd = tl.split(values)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def quantize_tile(
    tile: tl.tensor, CARRY: tl.constexpr, ZERO_NAN_BLOCKS: tl.constexpr = True
) -> tuple[tl.tensor, tl.tensor]:
    """Floats (rows, K) as uint8 data (rows, K/2) and scales (rows, K/32).

    The data of a block with scale 255 is arbitrary unless ZERO_NAN_BLOCKS. A product with it is NaN either way.
    """
    ROWS: tl.constexpr = tile.shape[0]
    BLOCKS: tl.constexpr = tile.shape[1] // 32
    # A lane loads eight values. Its own maximum takes three floats at a time; between lanes, integers need no move.
    values = tile.to(tl.float32).reshape(ROWS, BLOCKS, 4, 8)
    largest = tl.max(tl.reduce(tl.abs(values), 3, _larger).to(tl.uint32, bitcast=True), 2)
    finite = largest < FP32_INFINITY
    scale = (tl.maximum(largest, 2 << 23) + CARRY - (2 << 23)) >> 23
    values *= ((254 - scale) << 23).to(tl.float32, bitcast=True)[:, :, None, None]
    if CARRY < _LEAST_CARRY_BELOW_7:
        values = tl.minimum(tl.maximum(values, -6.0), 6.0)

    low, high = tl.split(values.reshape(ROWS, BLOCKS, 4, 2, 2, 2))
    lows, highs = quarters(low), quarters(high)
    word = lows[0].to(tl.int32, bitcast=True)  # any register will do: all four bytes are replaced
    for byte in tl.static_range(4):
        word = _convert_pair(word, lows[byte], highs[byte], 1.0, byte)
    if ZERO_NAN_BLOCKS:
        word = tl.where(finite[:, :, None], word, 0)
    data = tl.join(tl.join(word, word >> 16), tl.join(word >> 8, word >> 24)).to(tl.uint8)
    return data.reshape(ROWS, BLOCKS * 16), tl.where(finite, scale, NAN_SCALE).to(tl.uint8)
