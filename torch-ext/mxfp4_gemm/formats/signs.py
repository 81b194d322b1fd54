"""Tells whether a weight's signs are mixed enough for W4A8 to keep long sums in Hopper's FP8 tensor cores.

Those cut each product off 13 bits below the accumulator. The losses of positive and negative products cancel, so a sum
comes out too small by about 1% for each 1,000 products that one sign is ahead by. Two kinds of x put it far ahead in
many rows at once: x of one sign, if the weights lean to one too, and x with the signs that the rows share.
"""

import torch

from .mxfp4 import BLOCK_BYTES

_SAFE_LEAD = 768
_DEVIATIONS = 6.5  # by which no row of random signs leads
_SIGN_BIT, _MAGNITUDE_BITS = 8, 7
_NEIGHBOUR = 2  # rows away. The next row may be a gate's own up row


def _leads(signs: torch.Tensor) -> torch.Tensor:
    """By how many elements one sign is ahead in each row, over the run of blocks where that is most."""
    running = signs.unflatten(2, (-1, BLOCK_BYTES)).sum((0, 3), dtype=torch.int8).cumsum(1, dtype=torch.int32)
    return running.amax(1).clamp(min=0) - running.amin(1).clamp(max=0)


def are_mixed(data: torch.Tensor) -> torch.Tensor:
    """Of plain rows, as a bool on their device."""
    codes = torch.stack([data, data >> 4]).view(torch.int8)
    signs = (codes & _MAGNITUDE_BITS).sign_() * (1 - (codes & _SIGN_BIT) // 4)
    limit = max(_SAFE_LEAD, _DEVIATIONS * (2 * data.shape[1]) ** 0.5)
    shared = _leads(signs * signs.roll(_NEIGHBOUR, 1)).float().square().mean().sqrt()
    return torch.maximum(_leads(signs).max(), shared) <= limit
