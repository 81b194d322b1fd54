"""Makes unscaled 16-bit floats of nibbles by bit operations alone, so that one multiplication decodes two weights.

These are PTX, for any NVIDIA GPU. In result i, each 16 bits come from nibble i of the same 16 bits of `words`.
"""

import triton
import triton.language as tl

# Moderate scales decode to the weights over 2^BF16_HEADROOM, so that the factor of a scale up to 2^8 is a bf16.
BF16_HEADROOM = tl.constexpr(7)
FP16_SCALE = tl.constexpr(128)  # what a row scale becomes in fp16
LARGEST_FP16_EXPONENT = tl.constexpr(30)


@triton.jit
def as_unscaled_fp16(words: tl.tensor) -> tuple[tl.tensor, ...]:
    # With its sign at bit 15 and its other bits at 11-9, a nibble is an fp16 of its value times 2^-14.
    return tl.inline_asm_elementwise(
        """{ .reg .b32 signs, others, even, odd;
        shl.b32 signs, $4, 4;    shl.b32 others, $4, 1;    lop3.b32 even, signs, others, 0x80808080, 0xe4;
        shr.u32 others, $4, 3;   lop3.b32 odd, $4, others, 0x80808080, 0xe4;
        and.b32 $2, even, 0x8e008e00;    shl.b32 even, even, 8;    and.b32 $0, even, 0x8e008e00;
        and.b32 $3, odd, 0x8e008e00;     shl.b32 odd, odd, 8;      and.b32 $1, odd, 0x8e008e00; }""",
        "=r,=r,=r,=r,r",
        [words],
        (words.dtype,) * 4,
        is_pure=True,
        pack=32 // words.dtype.primitive_bitwidth,
    )


@triton.jit
def as_unscaled_bf16(words: tl.tensor) -> tuple[tl.tensor, ...]:
    # With its sign at bit 15 and its other bits at 8-6, a nibble is a bf16 of its value times 2^-126. One bit-select,
    # (a & c) | (b & ~c), gives both nibbles of a byte that shape, four bits apart.
    return tl.inline_asm_elementwise(
        """{ .reg .b32 signs, others, low, high;
        shl.b32 signs, $4, 8;    shl.b32 others, $4, 2;    lop3.b32 low, signs, others, 0x88008800, 0xe4;
        shr.u32 others, $4, 6;   lop3.b32 high, $4, others, 0x88008800, 0xe4;
        and.b32 $1, low, 0x81c081c0;     shl.b32 low, low, 4;      and.b32 $0, low, 0x81c081c0;
        and.b32 $3, high, 0x81c081c0;    shl.b32 high, high, 4;    and.b32 $2, high, 0x81c081c0; }""",
        "=r,=r,=r,=r,r",
        [words],
        (words.dtype,) * 4,
        is_pure=True,
        pack=32 // words.dtype.primitive_bitwidth,
    )
