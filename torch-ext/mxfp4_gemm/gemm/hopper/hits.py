"""The hits of a few tokens: the experts that any of them picked, numbered in rising order.

Each warp works them out in its own registers, as a bit for each expert and a word for each lane. So no warp waits for
another.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import layouts
from .records import Hits

_LANES = gl.constexpr(32)
MOST_EXPERTS = _LANES.value * 32


@gluon.jit
def _bit_count(words: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [words], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _either(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    return first | second


@gluon.jit
def find(chosen: gl.tensor, EXPERTS: gl.constexpr) -> Hits:
    """`chosen` has each pick's expert, or EXPERTS for none."""
    chosen, lanes = chosen.reshape(chosen.numel), gl.arange(0, _LANES, layouts.in_each_warp())
    bits = gl.where(chosen < EXPERTS, 1 << (chosen & 31), 0)
    words, starts, count = gl.zeros_like(lanes), gl.zeros_like(lanes), 0
    for lane in gl.static_range((EXPERTS + 31) // 32):
        word = gl.reduce(gl.where(chosen >> 5 == lane, bits, 0), 0, _either)
        count += _bit_count(word)
        words, starts = gl.where(lanes == lane, word, words), gl.where(lanes > lane, count, starts)
    return Hits(words=words, starts=starts, count=count, chosen=chosen)


@gluon.jit
def expert_after(expert: gl.tensor, hits: Hits, EXPERTS: gl.constexpr) -> gl.tensor:
    return gl.min(gl.where(hits.chosen > expert, hits.chosen, EXPERTS), 0)


@gluon.jit
def expert_of(hit: gl.tensor, hits: Hits) -> gl.tensor:
    """Expert 0 where there are no hits."""
    lanes = gl.arange(0, _LANES, layouts.in_each_warp())
    skipped = hit - hits.starts
    owns = (skipped >= 0) & (skipped < _bit_count(hits.words))
    word, place = gl.sum(gl.where(owns, hits.words, 0)), gl.sum(gl.where(owns, lanes * 32 + skipped, 0))
    found = (word >> lanes & 1 == 1) & (_bit_count(word & (1 << lanes) - 1) == place & 31)
    return gl.sum(gl.where(found, (place & -32) + lanes, 0))
