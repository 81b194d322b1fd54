"""NVIDIA's decode: each pair of unscaled floats is multiplied by its block's factor.

Every step from a load to an operand is elementwise, so Triton takes the packed words from shared memory straight into
the threads that multiply them. A `join`, or a load of single bytes, makes it copy each register of x again.
"""

import triton
import triton.language as tl

from ..addresses import cublas_scale_offsets
from ..bit_decode import BF16_HEADROOM, FP16_SCALE, LARGEST_FP16_EXPONENT, as_unscaled_bf16, as_unscaled_fp16
from ..codec import UNIT_SCALE, scale_value
from .weights import Corner, load_runs, load_scales, load_words

_UNSCALED_EXPONENT = tl.constexpr(126)  # an unscaled bf16 is its value over 2 to this power


@triton.jit
def _multiply(values: tl.tensor, factors: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    if SPEC.fp16 or not SPEC.multiplies_bf16:
        return values * factors
    else:  # LLVM would go through fp32 before sm_90
        return tl.inline_asm_elementwise(
            "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }",
            "=r,r,r",
            [values, factors],
            tl.bfloat16,
            is_pure=True,
            pack=2,
        )


@triton.jit
def _factors(scales: tl.tensor, BYTE: tl.constexpr, row_scales: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """From one byte of each of `scales`, the bits of a factor for each word that it covers."""
    scale = scales >> 8 * BYTE & 255
    if SPEC.fp16:  # only blocks of zeros come out too high, or wrap around
        bits = tl.minimum((scale + (LARGEST_FP16_EXPONENT - row_scales)).to(tl.uint32), LARGEST_FP16_EXPONENT) << 10
    elif SPEC.moderate_scales:  # two bytes at once. A block of zeros may carry into the sign, and is zeros still
        pair = (scales >> BYTE % 2 * 8 & 0x00FF00FF) + (_UNSCALED_EXPONENT - BF16_HEADROOM) * 0x10001 << 7
        bits = pair >> BYTE // 2 * 16
    else:
        bits = scale_value(scale).to(tl.int32, bitcast=True) >> 16
    COUNT: tl.constexpr = scales.shape[1]
    bits = bits.to(tl.int16)[:, :, None].broadcast_to(SPEC.block_n, COUNT, SPEC.block_k // 4 // COUNT)
    return bits.reshape(SPEC.block_n, SPEC.block_k // 4)


@triton.jit
def load_row_scales(w_scales: tl.tensor, first_n: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    rows = tl.minimum(first_n + tl.arange(0, SPEC.block_n)[:, None], SPEC.n - 1)
    offsets = cublas_scale_offsets(rows // 64 * 64, SPEC.w_scales) // 2 + rows % 64
    return tl.load(w_scales.to(tl.pointer_type(tl.int16)) + offsets).to(tl.int32)


@triton.jit
def load(corner: Corner, row_scales: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    rows, places = tl.arange(0, SPEC.block_n)[:, None], tl.arange(0, SPEC.block_k // 4)[None, :]
    words = load_words(corner, rows, places // 8, places % 8, tl.int16, SPEC)
    if SPEC.w.layout == "tiled128":
        scales = load_runs(corner, rows, 4 * tl.arange(0, SPEC.block_k // 128)[None, :], SPEC)
    else:
        scales = load_scales(corner, rows, tl.arange(0, SPEC.block_k // 32)[None, :], SPEC)
    return words, scales, row_scales


@triton.jit
def decode(step: tl.tuple, NIBBLE: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    HALF: tl.constexpr = tl.float16 if SPEC.fp16 else tl.bfloat16
    words, scales, row_scales = step
    values = (as_unscaled_fp16(words) if SPEC.fp16 else as_unscaled_bf16(words))[NIBBLE].to(HALF, bitcast=True)
    if not (SPEC.fp16 or SPEC.moderate_scales):  # 2^126 times the scale may not be a bf16
        values = _multiply(values, tl.full(values.shape, 2.0**_UNSCALED_EXPONENT, HALF), SPEC)
    factors = _factors(scales, NIBBLE if SPEC.w.layout == "tiled128" else 0, row_scales, SPEC)
    return _multiply(values, factors.to(HALF, bitcast=True), SPEC)


@triton.jit
def keep_order() -> None:
    """ptxas moves no instruction across a profiler's event. It would load later products' operands, and then spill."""
    tl.inline_asm_elementwise("pmevent 0; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def columns(NIBBLE: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    QUARTER: tl.constexpr = 8 if SPEC.w.layout == "tiled" else 32
    words = tl.arange(0, SPEC.block_k // 4)
    places = words // QUARTER * (4 * QUARTER) + NIBBLE * QUARTER + words % QUARTER
    return tl.max_contiguous(tl.multiple_of(places, QUARTER), QUARTER)


@triton.jit
def restore(total: tl.tensor, w_scales: tl.tensor, first_n: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    if SPEC.fp16:
        total = total * 2.0 ** (UNIT_SCALE - FP16_SCALE) * scale_value(load_row_scales(w_scales, first_n, SPEC))
    elif SPEC.moderate_scales:
        total *= 1 << BF16_HEADROOM
    return total
