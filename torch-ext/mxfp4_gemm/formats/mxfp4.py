"""MXFP4 in plain torch: the definition that every kernel must match.

A block is 32 elements along the last dimension with one E8M0 scale byte, 2^(byte - 127); byte 255 is NaN.
An element is E2M1: a sign bit and an index into `MAGNITUDES`. The low nibble holds the even element.
"""

import torch

Pair = tuple[torch.Tensor, torch.Tensor]  # data and scales

BLOCK = 32
BLOCK_BYTES = BLOCK // 2
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
NAN_SCALE = 255
UNIT_SCALE = 127
_LARGEST_EXPONENT = 2  # of an element: 6 is 1.5 * 2^2
FP32_MANTISSA_BITS, FP32_INFINITY, _FP32_TWO_TO_MINUS_127 = 23, 0x7F800000, 0x400000

# Added to the fp32 bits of a block's largest magnitude m * 2^p, so that it carries into p when the mode steps up:
# at m >= 1.75, never, at m > 1.5 and at m > 1.
ROUNDING_CARRY = {"even": 0x200000, "floor": 0, "rceil": 0x3FFFFF, "ceil": 0x7FFFFF}


def scale_values(scales: torch.Tensor) -> torch.Tensor:
    """E8M0 bytes as fp32. Byte 0 is the subnormal 2^-127."""
    bits = (scales.int() << FP32_MANTISSA_BITS).clamp_(min=_FP32_TWO_TO_MINUS_127)
    return bits.view(torch.float32).masked_fill_(scales == NAN_SCALE, torch.nan)


def quantize(x: torch.Tensor, rounding: str) -> Pair:
    """(rows, K) floats to data (rows, K/2) and scales (rows, K/32)."""
    blocks = x.float().unflatten(1, (x.shape[1] // BLOCK, BLOCK))
    magnitude = blocks.abs()
    largest = magnitude.view(torch.int32).amax(-1, keepdim=True)
    broken = largest >= FP32_INFINITY
    exponents = (largest.masked_fill(broken, 0) + ROUNDING_CARRY[rounding]) >> FP32_MANTISSA_BITS
    scales = (exponents - _LARGEST_EXPONENT).clamp_(min=0)
    magnitude *= scale_values(2 * UNIT_SCALE - scales)
    # The grid's spacing is 0.5 up to 2, then 1 up to 4, then 2, and round() takes ties to the even code.
    codes = torch.minimum((magnitude * 2).round_(), magnitude.round().clamp_(min=2).add_(2))
    codes = torch.minimum(codes, (magnitude * 0.5).round_().clamp_(2, 3).add_(4)).masked_fill_(broken, 0)
    nibbles = (codes.to(torch.uint8) | (blocks.signbit() & ~broken).to(torch.uint8) << 3).flatten(1)
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales.masked_fill_(broken, NAN_SCALE)[..., 0].to(torch.uint8)


def dequantize(data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Data (rows, K/2) and scales (rows, K/32), both uint8, to (rows, K) fp32."""
    values = torch.tensor(MAGNITUDES, dtype=torch.float32, device=data.device)
    values = torch.cat([values, -values])
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)
    blocks = pairs.view(torch.int64)[:, 0].index_select(0, data.flatten().int()).view(torch.float32)
    return blocks.view(*scales.shape, BLOCK).mul_(scale_values(scales)[..., None]).flatten(1)
