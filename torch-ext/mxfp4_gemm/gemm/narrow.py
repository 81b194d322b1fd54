"""Writes W4A4's operands as FP8, each row over a power of two of its own, so that the values stay exact.

A row's top is its largest scale byte, rounded up to an even one. x becomes e5m2 over 2^(top - 140), so at most
6 * 2^13, and only what lies 2^26 below the row's largest value can be lost. Weights become e4m3 over 2^(top - 133).

cuBLAS is a tenth faster with one factor for a whole operand than with one for each row. With SHARED, all rows of the
weights have one top, and so do all rows of x that are exact under it. `rescale_kernel` corrects the other rows of y.
"""

import triton
import triton.language as tl

from .addresses import data_offsets, element, scale_offsets, top_offsets
from .codec import block_scale, round_trip
from .overlap import begin_pass

_SHARED_TOP = tl.constexpr(139)  # blocks whose largest value is from 2^-12 to 2^13 are normal numbers under it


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
        "=r,=r,r,r,r", [words, low, high], (tl.int32, tl.int32), is_pure=True, pack=1,
    )  # fmt: skip


@triton.jit
def _e4m3_bytes(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        """{ .reg .b16 low, high;
        cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;    cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
        mov.b32 $0, {low, high}; }""",
        "=r,f,f,f,f", [first, second, third, fourth], tl.int32, is_pure=True, pack=1,
    )  # fmt: skip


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


@triton.jit(do_not_specialize=["weights_top"])
def narrow_x_kernel(
    x: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    weights_top: tl.tensor,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    FOR_LIBRARY: tl.constexpr,
    SHARED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program quantises a row. `rows` gets its top for the Hopper kernel, or else its factor."""
    begin_pass(OVERLAP)
    blocks = _load(x, 0, K, BLOCK_K)
    scales = block_scale(blocks, 0x200000)
    largest, lowest = scales, tl.where(scales == 0, 255, scales)
    for start in range(BLOCK_K, K, BLOCK_K):
        later = block_scale(_load(x, start, K, BLOCK_K), 0x200000)
        largest, lowest = tl.maximum(largest, later), tl.minimum(lowest, tl.where(later == 0, 255, later))
    top = tl.minimum(tl.max(largest) + 1 & -2, 254)
    if SHARED:
        least = tl.min(lowest)
        fits = (least >= _SHARED_TOP - 26) & (least <= top) & (top <= _SHARED_TOP)
        top = tl.where(fits, _SHARED_TOP, top)
        tl.store(rows + tl.program_id(0), _power_of_two(top - _SHARED_TOP))
    elif FOR_LIBRARY:
        # It carries the weights' common factor too. Then it is out of fp32's range only if the products are.
        tl.store(rows + tl.program_id(0), _power_of_two(tl.maximum(top - 140 + weights_top - 133, -252)))
    else:
        tl.store(rows + tl.program_id(0), top.to(tl.uint8))
    for start in range(0, PADDED_K, BLOCK_K):
        if start > 0:
            blocks = _load(x, start, K, BLOCK_K)
            scales = block_scale(blocks, 0x200000)
        values = round_trip(blocks, scales, tl.where(scales == 255, 255, tl.maximum(scales - top + 140, 0)))
        values = values.to(tl.float8e5)
        # (run, block, i, word, half), put in the order of the weights' bytes or of `hopper_decode`'s registers
        values = values.reshape(BLOCK_K // 128, 4, 4, 4, 2)
        values = values.permute(0, 1, 3, 4, 2) if FOR_LIBRARY else values.permute(0, 3, 4, 1, 2)
        columns = start + tl.arange(0, BLOCK_K)
        row = out + tl.program_id(0).to(tl.int64) * PADDED_K
        tl.store(row + columns, values.reshape(BLOCK_K), mask=columns < PADDED_K)


@triton.jit(do_not_specialize=["weights_top"])
def narrow_weights_kernel(
    w: tl.tensor,
    w_scales: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    weights_top: tl.tensor,
    N: tl.constexpr,
    PADDED_K: tl.constexpr,
    W: tl.constexpr,
    W_SCALES: tl.constexpr,
    SHARED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program expands 64 rows by 128 of prepared weights into rows for cuBLAS. Nibbles keep their order."""
    run = (tl.program_id(0) % (PADDED_K // 128)).to(tl.int64)
    first = (tl.program_id(0) // (PADDED_K // 128)).to(tl.int64) * 64
    # Each item is half a block: two words in, and four out.
    halves = tl.arange(0, 512)[:, None]
    rows = first + halves // 8
    begin_pass(OVERLAP)
    words = (w + data_offsets(first, run * 64, W)).to(tl.pointer_type(tl.int32)) + 2 * halves + tl.arange(0, 2)[None, :]
    scales = tl.load(w_scales + scale_offsets(first, run * 4, W_SCALES) + halves // 2).to(tl.int32)
    tops = weights_top if SHARED else tl.load(w_scales + top_offsets(rows, W_SCALES)).to(tl.int32)
    # Only blocks of zeros lie outside these limits.
    unit = (tl.minimum(tl.maximum(scales - tops + 133, 1), 133) << 23).to(tl.float32, bitcast=True)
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
        tl.store(factors, _power_of_two(weights_top - 133 + _SHARED_TOP - 140 >> 1), mask=tl.program_id(0) == 0)
    else:
        factor = _power_of_two(tl.maximum(tops - weights_top, -252))
        tl.store(factors + rows, factor, mask=(rows < N) & (run == 0) & (halves % 8 == 0))


@triton.jit
def rescale_kernel(y: tl.tensor, factors: tl.tensor, N: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    """One program multiplies a row of y by its power of two, which for most is one."""
    begin_pass(OVERLAP)
    factor = tl.load(factors + tl.program_id(0))
    if factor != 1:
        for start in range(0, N, 2048):
            columns = start + tl.arange(0, 2048)
            places = y + tl.program_id(0).to(tl.int64) * N + columns
            tl.store(places, tl.load(places, mask=columns < N).to(tl.float32) * factor, mask=columns < N)
