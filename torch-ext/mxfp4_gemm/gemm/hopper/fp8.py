"""Writes W4A4's operands as FP8, each row divided by a power of two of its own, so that the values stay exact.

A row scale is the row's largest scale byte, rounded up to an even one. The division turns it into E5M2_SCALE for x, so
only what lies 2^26 below the row's largest value can be lost. Weights for cuBLAS become e4m3 under _E4M3_SCALE.

cuBLAS is a tenth faster with one factor for a whole operand than with one for each row. With SHARED, all rows of the
weights have one row scale, and so do all rows of x that are exact under it. `rescale_kernel` corrects the other rows.
"""

import triton
import triton.language as tl

from ..addresses import data_offsets, element, row_scale_offsets, scale_offsets
from ..codec import NAN_SCALE, block_scale, round_trip
from ..dependent_launch import begin_pass

# The largest scale bytes under which 6 is still a finite number of each type.
E5M2_SCALE, _E4M3_SCALE = tl.constexpr(140), tl.constexpr(133)
E5M2_SPAN = tl.constexpr(26)  # binades from there down to the scale under which 0.5 is its smallest normal number
_SHARED_SCALE = tl.constexpr(139)  # blocks whose largest value is from 2^-12 to 2^13 are normal numbers under it
_LEAST_EXPONENT = tl.constexpr(-252)  # that `_power_of_two` takes


@triton.jit
def look_up(words: tl.tensor, low: tl.tensor, high: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each word's nibbles as two words of FP8. The block's eight magnitudes are the bytes of `low` and `high`."""
    # One prmt looks up four magnitudes, another gathers the bytes whose top bits are their signs, and lop3 selects.
    return tl.inline_asm_elementwise(
        """{ .reg .b32 indices, even, signs, values;
        and.b32 indices, $2, 0x77777777;    shl.b32 even, $2, 4;
        prmt.b32 values, $3, $4, indices;   prmt.b32 signs, even, $2, 0x5140;
        lop3.b32 $0, signs, values, 0x80808080, 0xe4;
        shr.u32 indices, indices, 16;
        prmt.b32 values, $3, $4, indices;   prmt.b32 signs, even, $2, 0x7362;
        lop3.b32 $1, signs, values, 0x80808080, 0xe4; }""",
        "=r,=r,r,r,r",
        [words, low, high],
        (tl.int32, tl.int32),
        is_pure=True,
        pack=1,
    )


@triton.jit
def _e4m3_bytes(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        """{ .reg .b16 low, high;
        cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;    cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
        mov.b32 $0, {low, high}; }""",
        "=r,f,f,f,f",
        [first, second, third, fourth],
        tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    """In two factors, so that it reaches the subnormals."""
    half = exponent >> 1
    return (half + 127 << 23).to(tl.float32, bitcast=True) * (exponent - half + 127 << 23).to(tl.float32, bitcast=True)


@triton.jit
def _load(x: tl.tuple, start: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    columns = start + tl.arange(0, BLOCK_K).to(tl.int64)
    values = tl.load(element(x, tl.program_id(0).to(tl.int64), columns), mask=columns < K, other=0.0)
    return values.to(tl.float32).reshape(1, BLOCK_K // 32, 32)


@triton.jit(do_not_specialize=["weight_scale"])
def narrow_x_kernel(
    x: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    weight_scale: tl.tensor,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    CARRY: tl.constexpr,
    FOR_LIBRARY: tl.constexpr,
    SHARED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program quantises a row. `rows` gets its row scale for the Hopper kernel, or else its factor."""
    begin_pass(DEPENDENT)
    blocks = _load(x, 0, K, BLOCK_K)
    scales = block_scale(blocks, CARRY)
    largest, lowest = scales, tl.where(scales == 0, NAN_SCALE, scales)
    for start in range(BLOCK_K, K, BLOCK_K):
        later = block_scale(_load(x, start, K, BLOCK_K), CARRY)
        largest, lowest = tl.maximum(largest, later), tl.minimum(lowest, tl.where(later == 0, NAN_SCALE, later))
    row_scale = tl.minimum(tl.max(largest) + 1 & -2, 254)
    if SHARED:
        least = tl.min(lowest)
        fits = (least >= _SHARED_SCALE - E5M2_SPAN) & (least <= row_scale) & (row_scale <= _SHARED_SCALE)
        row_scale = tl.where(fits, _SHARED_SCALE, row_scale)
        tl.store(rows + tl.program_id(0), _power_of_two(row_scale - _SHARED_SCALE))
    elif FOR_LIBRARY:
        # It carries the weights' common factor too. Then it is out of fp32's range only if the products are.
        tl.store(
            rows + tl.program_id(0),
            _power_of_two(tl.maximum(row_scale - E5M2_SCALE + weight_scale - _E4M3_SCALE, _LEAST_EXPONENT)),
        )
    else:
        tl.store(rows + tl.program_id(0), row_scale.to(tl.uint8))
    for start in range(0, PADDED_K, BLOCK_K):
        if start > 0:
            blocks = _load(x, start, K, BLOCK_K)
            scales = block_scale(blocks, CARRY)
        values = round_trip(
            blocks, scales, tl.where(scales == NAN_SCALE, NAN_SCALE, tl.maximum(scales - row_scale + E5M2_SCALE, 0))
        )
        values = values.to(tl.float8e5)
        # (run, block, i, word, half), put in the order of the weights' bytes or of `decode.py`'s registers
        values = values.reshape(BLOCK_K // 128, 4, 4, 4, 2)
        values = values.permute(0, 1, 3, 4, 2) if FOR_LIBRARY else values.permute(0, 3, 4, 1, 2)
        columns = start + tl.arange(0, BLOCK_K)
        row = out + tl.program_id(0).to(tl.int64) * PADDED_K
        tl.store(row + columns, values.reshape(BLOCK_K), mask=columns < PADDED_K)


@triton.jit(do_not_specialize=["weight_scale"])
def narrow_weights_kernel(
    w: tl.tensor,
    w_scales: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    weight_scale: tl.tensor,
    N: tl.constexpr,
    PADDED_K: tl.constexpr,
    W: tl.constexpr,
    W_SCALES: tl.constexpr,
    SHARED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program expands 64 rows by 128 of prepared weights into rows for cuBLAS. Nibbles keep their order."""
    run = (tl.program_id(0) % (PADDED_K // 128)).to(tl.int64)
    first = (tl.program_id(0) // (PADDED_K // 128)).to(tl.int64) * 64
    # Each item is half a block: two words in, and four out.
    halves = tl.arange(0, 512)[:, None]
    rows = first + halves // 8
    begin_pass(DEPENDENT)
    words = (w + data_offsets(first, run * 64, W)).to(tl.pointer_type(tl.int32)) + 2 * halves + tl.arange(0, 2)[None, :]
    scales = tl.load(w_scales + scale_offsets(first, run * 4, W_SCALES) + halves // 2).to(tl.int32)
    row_scales = weight_scale if SHARED else tl.load(w_scales + row_scale_offsets(rows, W_SCALES)).to(tl.int32)
    # Only blocks of zeros lie outside these limits.
    unit = (tl.minimum(tl.maximum(scales - row_scales + _E4M3_SCALE, 1), _E4M3_SCALE) << 23).to(
        tl.float32, bitcast=True
    )
    low, high = (
        _e4m3_bytes(0.0 * unit, 0.5 * unit, unit, 1.5 * unit),
        _e4m3_bytes(2 * unit, 3 * unit, 4 * unit, 6 * unit),
    )
    first_four, second_four = look_up(tl.load(words), low, high)
    places = rows * (PADDED_K // 4) + run * 32 + halves % 8 * 4 + tl.arange(0, 4)[None, :]
    tl.store(
        out.to(tl.pointer_type(tl.int32)) + places, tl.join(first_four, second_four).reshape(512, 4), mask=rows < N
    )
    if SHARED:  # the square root of both operands' factors, so that it serves for each
        tl.store(
            factors,
            _power_of_two(weight_scale - _E4M3_SCALE + _SHARED_SCALE - E5M2_SCALE >> 1),
            mask=tl.program_id(0) == 0,
        )
    else:
        factor = _power_of_two(tl.maximum(row_scales - weight_scale, _LEAST_EXPONENT))
        tl.store(factors + rows, factor, mask=(rows < N) & (run == 0) & (halves % 8 == 0))


@triton.jit
def rescale_kernel(y: tl.tensor, factors: tl.tensor, N: tl.constexpr, DEPENDENT: tl.constexpr) -> None:
    """One program multiplies a row of y by its power of two, which for most is one."""
    begin_pass(DEPENDENT)
    factor = tl.load(factors + tl.program_id(0))
    if factor != 1:
        for start in range(0, N, 2048):
            columns = start + tl.arange(0, 2048)
            places = y + tl.program_id(0).to(tl.int64) * N + columns
            tl.store(places, tl.load(places, mask=columns < N).to(tl.float32) * factor, mask=columns < N)
