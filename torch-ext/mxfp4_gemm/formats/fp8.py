"""W4A8's rounding of x in plain torch: the definition that every kernel must match.

Each row is divided by the power of two that brings its largest magnitude into (224, 448], and rounded to e4m3, ties to
even. That power is the row's scale, an E8M0 byte. A row that would need one below byte 0 takes byte 0: all its values
are normal e4m3 numbers even so, and round the same.
"""

import torch

from .mxfp4 import FP32_INFINITY, FP32_MANTISSA_BITS, NAN_SCALE, UNIT_SCALE, scale_values

_LARGEST_EXPONENT = 8  # of e4m3: 448 is 1.75 * 2^8
_CARRY = 0x1FFFFF  # added to the fp32 bits of m * 2^p, it carries into p when m > 1.75
# Under one scale more, 448 would be 2^128 or over. So the last doubling of such a row is left to the sum.
_MOST_FOLDED_SCALE = 246


def row_scales(largest: torch.Tensor) -> torch.Tensor:
    """From each row's largest magnitude, in fp32. A row with a NaN or an infinity gets the NaN scale."""
    bits = largest.abs().view(torch.int32)
    scales = ((bits.clamp(max=FP32_INFINITY) + _CARRY >> FP32_MANTISSA_BITS) - _LARGEST_EXPONENT).clamp_(min=0)
    return scales.masked_fill_(bits >= FP32_INFINITY, NAN_SCALE)


def round_trip(x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The rounded values in fp32, each row over its `unfolded` factor. `scales` is a column."""
    broken = scales == NAN_SCALE
    elements = x.float() * scale_values((2 * UNIT_SCALE - scales).masked_fill_(broken, NAN_SCALE))
    return elements.to(torch.float8_e4m3fn).float() * scale_values(scales.clamp(max=_MOST_FOLDED_SCALE))


def unfolded(scales: torch.Tensor) -> torch.Tensor:
    """What each row's sums must still be multiplied by: nearly always one."""
    return scale_values(UNIT_SCALE + (scales - _MOST_FOLDED_SCALE).clamp_(min=0))
