"""MXFP4 in portable arithmetic, on tiles in registers. It gives the bytes and values of `formats/mxfp4.py`."""

import triton
import triton.language as tl

NAN_SCALE = tl.constexpr(255)
UNIT_SCALE = tl.constexpr(127)
FP32_INFINITY = tl.constexpr(0x7F800000)
_FP32_TWO_TO_MINUS_127 = tl.constexpr(0x400000)  # and the bit that makes infinity a NaN
_FP16_TO_E2M1 = tl.constexpr(2.0**14)
_FP16_OVERFLOW = tl.constexpr(65520.0)  # the least that rounds to infinity


@triton.jit
def _bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def scale_value(scale: tl.tensor) -> tl.tensor:
    """An E8M0 byte as fp32. Byte 0 is a subnormal, and 255 is NaN."""
    scale = scale.to(tl.int32)
    return _float((scale << 23) | tl.where((scale == 0) | (scale == NAN_SCALE), _FP32_TWO_TO_MINUS_127, 0))


@triton.jit
def block_scale(blocks: tl.tensor, CARRY: tl.constexpr) -> tl.tensor:
    """The scale bytes, as int32 (rows, blocks, 1), of fp32 `blocks` (rows, blocks, 32)."""
    # As integers, magnitudes keep their order and NaN is the largest, so the maximum can't lose it.
    largest = tl.max(_bits(blocks) & 0x7FFFFFFF, axis=2, keep_dims=True)
    return tl.where(largest >= FP32_INFINITY, NAN_SCALE, tl.maximum(((largest + CARRY) >> 23) - 2, 0))


@triton.jit
def _round(blocks: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each magnitude over its scale, rounded to E2M1, as `total - magic`.

    `magic` is a power of two whose last place is E2M1's spacing there, so the addition rounds, ties to even.
    """
    magnitude = tl.minimum(tl.abs(blocks) * _float((254 - scale) << 23), 6.0)
    magic = _float(tl.maximum(_bits(magnitude) & FP32_INFINITY, UNIT_SCALE << 23) + (22 << 23))
    return magnitude + magic, magic


@triton.jit
def encode(blocks: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The nibbles, as int32."""
    total, magic = _round(blocks, scale)
    # The sum's last bits count spacings, and each doubling of the spacing skips two codes.
    code = _bits(total) - _bits(magic) + ((_bits(magic) >> 22) - 2 * (127 + 22))
    return tl.where(scale == NAN_SCALE, 0, code | (_bits(blocks) >> 28) & 8)


@triton.jit
def quantize_tile(tile: tl.tensor, CARRY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Floats (rows, K) as uint8 data (rows, K/2), and scales (rows, K/32)."""
    ROWS: tl.constexpr = tile.shape[0]
    K: tl.constexpr = tile.shape[1]
    blocks = tile.to(tl.float32).reshape(ROWS, K // 32, 32)
    scale = block_scale(blocks, CARRY)
    even, odd = tl.split(encode(blocks, scale).reshape(ROWS, K // 2, 2))
    return (even | odd << 4).to(tl.uint8), scale.reshape(ROWS, K // 32)


@triton.jit
def round_trip(blocks: tl.tensor, scale: tl.tensor, new_scale: tl.tensor) -> tl.tensor:
    """What `encode` with one scale and then `decode` with another would give."""
    total, magic = _round(blocks, scale)
    return _float(_bits(total - magic) | _bits(blocks) & -0x80000000) * scale_value(new_scale)


@triton.jit
def unscaled(data: tl.tensor) -> tl.tensor:
    """Bytes (rows, K/2) as the fp32 values of their nibbles, (rows, K/32, 32)."""
    data = data.to(tl.uint16)
    nibbles = tl.join(data & 15, data >> 4).reshape(data.shape[0], data.shape[1] // 16, 32)
    # With its exponent and mantissa at the foot of an fp16's, a nibble reads as its value times 2^-14.
    small = (((nibbles & 7) << 9) | ((nibbles & 8) << 12)).to(tl.float16, bitcast=True)
    return small.to(tl.float32) * _FP16_TO_E2M1


@triton.jit
def decode(data: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Bytes (rows, K/2) and scales (rows, K/32) as fp32 (rows, K)."""
    return (unscaled(data) * scale_value(scales)[:, :, None]).reshape(data.shape[0], data.shape[1] * 2)


@triton.jit
def narrowed(values: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """fp32 as 16 bits. On gfx950, a kernel that converts to FP8 would clamp what should overflow fp16."""
    if TYPE.is_fp16():
        values = tl.where(tl.abs(values) >= _FP16_OVERFLOW, values * float("inf"), values)
    return values.to(TYPE)


@triton.jit
def split_half(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """fp16 as the exact sum of two bf16. Weights can't be narrowed to fp16 instead: their scales span bf16's range."""
    x = x.to(tl.float32)
    high = _float(_bits(x) & -0x10000)
    return high.to(tl.bfloat16), tl.where(tl.abs(x) < float("inf"), x - high, 0.0).to(tl.bfloat16)
