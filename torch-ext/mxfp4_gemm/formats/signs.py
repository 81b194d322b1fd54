"""Tells whether a weight's signs are mixed enough for W4A8 to keep long sums in Hopper's FP8 tensor cores.

Those cut each product off 13 bits below the accumulator. The losses of positive and negative products cancel, so a sum
comes out too small by about 1% for each 1,000 products that one sign is ahead by. Two kinds of x put it far ahead in
many rows at once: x of one sign, if the weights lean to one too, and x with the signs that the rows share.
"""

import torch

from .mxfp4 import BLOCK

_SAFE_LEAD = 768
_DEVIATIONS = 6.5  # by which no row of random signs leads
_NEIGHBOUR = 2  # rows away. The next row may be a gate's own up row
_JUDGED_ROWS = 64  # together, for shared signs. Over more, one small expert could hide among the others
_EACH_NIBBLE, _EACH_BYTE = 0x1111111111111111, 0x0101010101010101  # a one in each, of a 64-bit word
MAGNITUDE_BITS = 7 * _EACH_NIBBLE


def _leads(nonzero: torch.Tensor, negative: torch.Tensor) -> torch.Tensor:
    """By how many elements one sign is ahead in each row, over the run of blocks where that is most.

    Both are words with an element's flag in the lowest bit of its nibble. `nonzero` has no other bits.
    """
    signs = nonzero.sub(nonzero & negative, alpha=2)  # digits of -1, 0 or 1
    sums = (signs[..., 0::2] + signs[..., 1::2]).add_(2 * _EACH_NIBBLE)  # a word for each block, of digits 0 to 4
    sums.add_(sums >> 4).bitwise_and_(15 * _EACH_BYTE)
    sums.mul_(_EACH_BYTE).bitwise_right_shift_(56)  # the product's top byte is the sum of all eight
    lowest, highest = sums.sub_(BLOCK).cumsum(-1).aminmax(dim=-1)
    return highest.clamp(min=0) - lowest.clamp(max=0)


def are_mixed(words: torch.Tensor) -> torch.Tensor:
    """Of plain matrices (..., N, K/16) viewed as int64, as a bool on their device."""
    # Adding 7 to any magnitude but zero carries into the sign's place.
    nonzero = (words & MAGNITUDE_BITS).add_(MAGNITUDE_BITS).bitwise_right_shift_(3).bitwise_and_(_EACH_NIBBLE)
    negative = words >> 3
    own = _leads(nonzero, negative)
    nonzero &= nonzero.roll(_NEIGHBOUR, -2)
    negative ^= negative.roll(_NEIGHBOUR, -2)
    shared = _leads(nonzero, negative).float().square()
    shared = torch.nn.functional.avg_pool1d(shared.reshape(-1, shared.shape[-1]), _JUDGED_ROWS, ceil_mode=True).sqrt()
    limit = max(_SAFE_LEAD, _DEVIATIONS * (BLOCK // 2 * words.shape[-1]) ** 0.5)
    return torch.maximum(own.max(), shared.max()) <= limit
