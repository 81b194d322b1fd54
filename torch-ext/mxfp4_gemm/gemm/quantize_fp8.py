"""W4A8's pass over x, which gives the values of `formats/fp8.py`: as e4m3, or as bf16 for the 16-bit main loops.

Either way, `row_scales` gets the E8M0 byte that each row's sums must still be multiplied by.
"""

import triton
import triton.language as tl

from .codec import FP32_INFINITY, NAN_SCALE, UNIT_SCALE, scale_value
from .dependent_launch import begin_pass
from .orders import in_order
from .rotate import load_row

# As in `formats/fp8.py`.
_CARRY, _LARGEST_EXPONENT, _MOST_FOLDED_SCALE = tl.constexpr(0x1FFFFF), tl.constexpr(8), tl.constexpr(246)
_LEAST_NORMAL = tl.constexpr(127 - 6 << 23)  # e4m3's, as the bits of an fp32
# From a power of two's bits to those of 1.5 times the one whose last place is e4m3's spacing above it.
_TO_MAGIC = tl.constexpr((23 - 3 << 23) + (1 << 22))
_TO_LOWEST_EXPONENTS = tl.constexpr(2.0 ** (7 - 127))  # an fp32 then has e4m3's exponent, subnormals included
_MOST_UNROLLED = tl.constexpr(4)


@triton.jit
def magnitudes(values: tl.tensor) -> tl.tensor:
    """As integers, which keep their order and have NaN as the largest."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _round(values: tl.tensor) -> tl.tensor:
    """To e4m3's values, by an addition that drops the lower bits. Not every GPU can convert to that type."""
    power = tl.maximum(values.to(tl.int32, bitcast=True) & FP32_INFINITY, _LEAST_NORMAL)
    magic = (power + _TO_MAGIC).to(tl.float32, bitcast=True)
    return values + magic - magic


@triton.jit
def fp8_scale(top: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scale byte for values whose largest `magnitudes` is `top`, and their factor: NaN unless that is finite."""
    scale = tl.maximum((tl.minimum(top, FP32_INFINITY) + _CARRY >> 23) - _LARGEST_EXPONENT, 0)
    return scale, scale_value(tl.where(top < FP32_INFINITY, 2 * UNIT_SCALE - scale, NAN_SCALE))


@triton.jit
def _as_fnuz(values: tl.tensor) -> tl.tensor:
    """e4m3's bytes, which MI300's e4m3fnuz reads as half their values. Its NaN is -0, which `_round` never gives."""
    bits = (_round(values) * _TO_LOWEST_EXPONENTS).to(tl.int32, bitcast=True)
    return (bits >> 20 & 0x7F | bits >> 24 & 0x80).to(tl.int8).to(tl.float8e4b8, bitcast=True)


@triton.jit(do_not_specialize=["m", "rows_at_once"])
def quantize_fp8_kernel(
    x: tl.tuple,
    rotation: tl.tuple,
    out: tl.tensor,
    row_scales: tl.tensor,
    m: tl.tensor,
    live: tl.tensor | None,
    rows_at_once: tl.tensor,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    SIDE: tl.constexpr,
    ORDER: tl.constexpr,
    ROW_PROGRAMS: tl.constexpr,
    SCAN: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """ROW_PROGRAMS programs take a row. Each reads all of it, SCAN columns at a time, and then writes its own tiles."""
    first = (tl.program_id(0) % ROW_PROGRAMS).to(tl.int64) * BLOCK_K
    begin_pass(DEPENDENT)
    rows = m if live is None else tl.load(live)
    # Each further stage would hold another copy of a rotation in shared memory.
    for row in tl.range(tl.program_id(0) // ROW_PROGRAMS, rows, rows_at_once, num_stages=1):
        values = load_row(x, rotation, row, first, K, BLOCK_K, SIDE)
        if BLOCK_K >= K:
            largest = magnitudes(values)
        else:
            largest = tl.zeros((SCAN,), tl.int32)
            for start in tl.range(0, K, SCAN, loop_unroll_factor=min((K + SCAN - 1) // SCAN, _MOST_UNROLLED)):
                largest = tl.maximum(largest, magnitudes(load_row(x, rotation, row, start, K, SCAN, SIDE)))
        top = tl.max(largest)
        scale, inverse = fp8_scale(top)
        folded = tl.minimum(scale, _MOST_FOLDED_SCALE) if out.dtype.element_ty == tl.bfloat16 else UNIT_SCALE
        left = tl.where(top < FP32_INFINITY, scale - folded + UNIT_SCALE, NAN_SCALE)
        tl.store(row_scales + row, left.to(tl.uint8), mask=first == 0)
        for offset in range(0, PADDED_K, ROW_PROGRAMS * BLOCK_K):
            begin = first + offset
            if offset > 0:
                values = load_row(x, rotation, row, begin, K, BLOCK_K, SIDE)
            rounded = values * inverse
            if out.dtype.element_ty == tl.bfloat16:
                rounded = _round(rounded) * scale_value(folded)
            elif out.dtype.element_ty == tl.float8e4b8:
                rounded = _as_fnuz(rounded)
            columns = begin + tl.arange(0, BLOCK_K)
            tile = in_order(rounded.to(out.dtype.element_ty), ORDER)
            tl.store(out + tl.cast(row, tl.int64) * PADDED_K + columns, tile, mask=columns < PADDED_K)
