"""The passes around cuBLAS's FP8 GEMM, which serves W4A4 at large M: x is e5m2, and the weights are expanded to e4m3.

cuBLAS is a tenth faster with one factor for a whole operand than with one for each row. With SHARED, every row of
either operand that is exact under a common scale takes it, and `rescale_kernel` corrects the results of the others.

What depends on the weights' values is read from their summary (see `formats/tiled.py`), and not compiled in. So a
captured graph stays right when other weights are loaded.
"""

import triton
import triton.language as tl

from ..addresses import cublas_scale_offsets, data_offsets, scale_offsets, summary_offset
from ..dependent_launch import begin_pass
from .fp8 import SHARED_X_SCALE, look_up, power_of_two

_E4M3_SCALE = tl.constexpr(133)  # the largest scale under which 6 is a finite e4m3
# The bytes of a summary.
SHARED_SCALE, ANY_RESCALED, ANY_WIDE, WIDE_HERE = map(tl.constexpr, range(4))
_RESCALED_AT_ONCE = tl.constexpr(2048)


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
def narrow_weights_kernel(
    w: tl.tensor,
    w_scales: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    N: tl.constexpr,
    PADDED_K: tl.constexpr,
    W: tl.constexpr,
    W_SCALES: tl.constexpr,
    SHARED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program expands a tile of 64 rows by 128, with its columns in the order in which `fp8.py` leaves x's."""
    run = (tl.program_id(0) % (PADDED_K // 128)).to(tl.int64)
    first = (tl.program_id(0) // (PADDED_K // 128)).to(tl.int64) * 64
    blocks = tl.arange(0, 256)[:, None]
    begin_pass(DEPENDENT)
    words = (w + data_offsets(first, run * 64, W)).to(tl.pointer_type(tl.int32)) + 4 * blocks + tl.arange(0, 4)[None, :]
    scales = tl.load(w_scales + scale_offsets(first, run * 4, W_SCALES) + blocks).to(tl.int32)
    row_scales = tl.load(w_scales + cublas_scale_offsets(first + blocks // 4, W_SCALES)).to(tl.int32)
    # Only blocks of zeros lie outside these limits.
    unit = (tl.minimum(tl.maximum(scales - row_scales + _E4M3_SCALE, 1), _E4M3_SCALE) << 23).to(
        tl.float32, bitcast=True
    )
    low, high = (
        _e4m3_bytes(0.0 * unit, 0.5 * unit, unit, 1.5 * unit),
        _e4m3_bytes(2 * unit, 3 * unit, 4 * unit, 6 * unit),
    )
    first_four, second_four = look_up(tl.load(words), low, high)
    # (row, block, word, half) -> (row, word, half, block)
    values = tl.join(first_four, second_four).reshape(64, 4, 4, 2).permute(0, 2, 3, 1).reshape(64, 32)
    rows = first + tl.arange(0, 64)[:, None]
    places = rows * (PADDED_K // 4) + run * 32 + tl.arange(0, 32)[None, :]
    tl.store(out.to(tl.pointer_type(tl.int32)) + places, values, mask=rows < N)
    if SHARED:
        if tl.program_id(0) == 0:
            shared = tl.load(w_scales + summary_offset(first, W_SCALES) + SHARED_SCALE).to(tl.int32)
            tl.store(factors, power_of_two(shared - _E4M3_SCALE))
    else:
        owners = first + blocks // 4
        tl.store(
            factors + owners, power_of_two(row_scales - _E4M3_SCALE), mask=(owners < N) & (run == 0) & (blocks % 4 == 0)
        )


@triton.jit
def rescale_kernel(
    y: tl.tensor,
    x_row_scales: tl.tensor,
    w_scales: tl.tensor,
    N: tl.constexpr,
    W_SCALES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program multiplies a row of y by the powers of two that SHARED left out, which for most are one."""
    begin_pass(DEPENDENT)
    summary = w_scales + summary_offset(0, W_SCALES)
    x_shift = tl.load(x_row_scales + tl.program_id(0)).to(tl.int32) - SHARED_X_SCALE
    if (x_shift != 0) | (tl.load(summary + ANY_RESCALED) != 0):
        shared = tl.load(summary + SHARED_SCALE).to(tl.int32)
        for start in range(0, N, _RESCALED_AT_ONCE):
            columns = start + tl.arange(0, _RESCALED_AT_ONCE).to(tl.int64)
            shifts = tl.load(w_scales + cublas_scale_offsets(columns, W_SCALES), mask=columns < N).to(tl.int32) - shared
            places = y + tl.program_id(0).to(tl.int64) * N + columns
            # The weights' factor comes first: it can't take a value out of fp32's range, and x's may.
            values = tl.load(places, mask=columns < N).to(tl.float32) * power_of_two(shifts) * power_of_two(x_shift)
            tl.store(places, values, mask=columns < N)
