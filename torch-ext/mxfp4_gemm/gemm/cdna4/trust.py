"""Which scales the hardware's decode of FP4 to bf16 is given: 2 to 252, which make normal numbers of every code.

A tile that needs another is done again in plain arithmetic. Both loops call these functions.
"""

import triton
import triton.language as tl

from .convert import quarters

# Triton 3.6 reorders an OR of several words' bytes, and then pays for each byte. Empty assembly keeps the words whole.
_MIXES_WORDS = tl.constexpr(triton.__version__.startswith("3.6."))
_LEAST_SCALE, _MOST_SCALE = tl.constexpr(2), tl.constexpr(252)
_MAGNITUDE_BITS = tl.constexpr(0x77777777)  # of a word's eight elements


@triton.jit
def as_words(data: tl.tensor) -> tl.tensor:
    """Bytes (rows, K/2) as (rows, K/32, 4). They were loaded as words, so putting them back together costs nothing."""
    first, second, third, fourth = quarters(data.reshape(data.shape[0], data.shape[1] // 16, 4, 2, 2).to(tl.uint32))
    return (first | second << 8) | (third << 16 | fourth << 24)


@triton.jit
def checked(words: tl.tensor, scales: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scales to decode with, and each one's excess: its unsigned distance above the least that is trusted.

    Quantisers give a block of zeros scale 0 or 1. It is the same under a trusted one, so its excess doesn't wrap round.
    """
    if _MIXES_WORDS:
        words = tl.inline_asm_elementwise("", "=v,0", [words], tl.uint32, is_pure=True, pack=1)
    holds_values = tl.minimum(tl.reduce_or(words, 2) & _MAGNITUDE_BITS, 1)
    return tl.maximum(scales, _LEAST_SCALE).to(tl.uint8), scales.to(tl.uint32) - _LEAST_SCALE * holds_values


@triton.jit
def needs_redo(excess: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(excess, 1), 0) > _MOST_SCALE - _LEAST_SCALE
