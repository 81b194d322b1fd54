"""W4A4's operands as e5m2, each row divided by a power of two of its own, so that the values stay exact.

The division turns the row scale into E5M2_SCALE. Of x, only what lies 2^26 below the row's largest value can be lost.
"""

import triton
import triton.language as tl

from ..codec import NAN_SCALE, block_scale, round_trip
from ..dependent_launch import begin_pass
from ..orders import in_order
from ..rotate import load_row

E5M2_SCALE = tl.constexpr(140)  # the largest scale under which 6 is a finite e5m2
E5M2_SPAN = tl.constexpr(26)  # binades from there down to the scale under which 0.5 is its smallest normal number
SHARED_X_SCALE = tl.constexpr(138)  # blocks whose largest value is from 2^-13 to 2^12 are normal numbers under it


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """In two factors, so that it reaches the subnormals."""
    half = exponent >> 1
    return (half + 127 << 23).to(tl.float32, bitcast=True) * (exponent - half + 127 << 23).to(tl.float32, bitcast=True)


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
def _load(
    x: tl.tuple,
    rotation: tl.tuple,
    row: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SIDE: tl.constexpr,
) -> tl.tensor:
    return load_row(x, rotation, row, start, K, BLOCK_K, SIDE).reshape(1, BLOCK_K // 32, 32)


@triton.jit(do_not_specialize=["m"])
def narrow_x_kernel(
    x: tl.tuple,
    rotation: tl.tuple,
    out: tl.tensor,
    row_scales: tl.tensor,
    factors: tl.tensor,
    m: tl.tensor,
    live: tl.tensor | None,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    CARRY: tl.constexpr,
    SIDE: tl.constexpr,
    SHARED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program quantises whole rows. `factors`, unless None, and SHARED are for cuBLAS: see `cublas.py`."""
    begin_pass(DEPENDENT)
    # Each further stage would hold another copy of a rotation in shared memory.
    for row in tl.range(tl.program_id(0), m if live is None else tl.load(live), tl.num_programs(0), num_stages=1):
        blocks = _load(x, rotation, row, 0, K, BLOCK_K, SIDE)
        scales = block_scale(blocks, CARRY)
        largest, lowest = scales, tl.where(scales == 0, NAN_SCALE, scales)
        for start in range(BLOCK_K, K, BLOCK_K):
            later = block_scale(_load(x, rotation, row, start, K, BLOCK_K, SIDE), CARRY)
            largest, lowest = tl.maximum(largest, later), tl.minimum(lowest, tl.where(later == 0, NAN_SCALE, later))
        row_scale = tl.minimum(tl.max(largest) + 1 & -2, NAN_SCALE - 1)
        if SHARED:
            least = tl.min(lowest)
            fits = (least >= SHARED_X_SCALE - E5M2_SPAN) & (least <= row_scale) & (row_scale <= SHARED_X_SCALE)
            row_scale = tl.where(fits, SHARED_X_SCALE, row_scale)
            tl.store(factors, 1.0 / (1 << E5M2_SCALE - SHARED_X_SCALE), mask=row == 0)
        elif factors is not None:
            tl.store(factors + row, power_of_two(row_scale - E5M2_SCALE))
        tl.store(row_scales + row, row_scale.to(tl.uint8))
        for start in range(0, PADDED_K, BLOCK_K):
            if start > 0:
                blocks = _load(x, rotation, row, start, K, BLOCK_K, SIDE)
                scales = block_scale(blocks, CARRY)
            lowered = tl.where(scales == NAN_SCALE, NAN_SCALE, tl.maximum(scales - row_scale + E5M2_SCALE, 0))
            values = round_trip(blocks, scales, lowered).to(tl.float8e5)
            columns = start + tl.arange(0, BLOCK_K)
            pointers = out + tl.cast(row, tl.int64) * PADDED_K + columns
            tl.store(pointers, in_order(values.reshape(BLOCK_K), "fp8"), mask=columns < PADDED_K)
