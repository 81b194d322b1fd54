"""AMD's decode. It has no packed bf16 multiplication, so a weight is looked up among its block's eight magnitudes.

A thread takes whole blocks, which it loads in the order of the matrix instruction's lanes. So no weight passes through
shared memory, unless several waves need it.
"""

import triton
import triton.language as tl

from ..addresses import row_scale_offsets
from ..codec import NAN_SCALE, UNIT_SCALE, scale_value
from .weights import Corner, load_runs, load_scales, load_words

_ROWS = tl.constexpr(16)  # of a matrix instruction
_MAGNITUDES = tl.constexpr((0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
# In fp16 a row scale becomes 2^13, so that no weight is a subnormal, which MI200's matrix instructions take for zero.
_FP16_ROW_SCALE = tl.constexpr(UNIT_SCALE + 13)


@tl.core.extern
def _permute(high: tl.tensor, low: tl.tensor, selectors: tl.tensor, _semantic: object = None) -> tl.tensor:
    """Each byte of `selectors` picks one of eight bytes. In inline assembly, LLVM would leave out its wait states."""
    intrinsic = {(tl.int32,) * 3: ("llvm.amdgcn.perm", tl.int32)}
    return tl.core.extern_elementwise("", "", [high, low, selectors], intrinsic, is_pure=True, _semantic=_semantic)


@triton.jit
def _bytes_of_four(scale: tl.tensor, FIRST: tl.constexpr, FP16: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The low bytes of four magnitudes, and their high bytes."""
    bits = ()
    for place in tl.static_range(FIRST, FIRST + 4):
        value = scale * _MAGNITUDES[place]
        if FP16:
            bits += (value.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32),)
        else:
            bits += (value.to(tl.int32, bitcast=True),)
    BY_BYTE: tl.constexpr = 0x05010400 if FP16 else 0x07030602
    first, second = _permute(bits[1], bits[0], BY_BYTE), _permute(bits[3], bits[2], BY_BYTE)
    return _permute(second, first, 0x05040100), _permute(second, first, 0x07060302)


@triton.jit
def _scale(corner: Corner, rows: tl.tensor, blocks: tl.tensor, row_scales: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    if SPEC.w.layout == "tiled":
        scales = load_runs(corner, rows, blocks, SPEC) >> blocks % 4 * 8 & 255
    else:
        scales = load_scales(corner, rows, blocks, SPEC)
    if SPEC.fp16:  # only blocks of zeros lie outside these bounds
        exponents = tl.maximum(tl.minimum(scales - row_scales, 0) + _FP16_ROW_SCALE, 0)
        return (exponents << 23).to(tl.float32, bitcast=True)
    elif SPEC.moderate_scales:  # the NaN scale marks a block of zeros
        return (tl.minimum(scales, NAN_SCALE - 1) << 23).to(tl.float32, bitcast=True)
    else:
        return scale_value(scales)


@triton.jit
def _load_order(SPEC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rows and the blocks of a step, as a column. `decode` undoes this order."""
    places = tl.arange(0, SPEC.block_n * SPEC.block_k // 32)[:, None]
    rows = places // (_ROWS * SPEC.row_lanes) % (SPEC.block_n // _ROWS) * _ROWS + places % _ROWS
    return rows, places // (SPEC.row_lanes * SPEC.block_n) * SPEC.row_lanes + places // _ROWS % SPEC.row_lanes


@triton.jit
def _row_scales(w_scales: tl.tensor, rows: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return tl.load(w_scales + row_scale_offsets(tl.minimum(rows, SPEC.n - 1), SPEC.w_scales)).to(tl.int32)


@triton.jit
def load_row_scales(w_scales: tl.tensor, first_n: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return _row_scales(w_scales, first_n + _load_order(SPEC)[0], SPEC)


@triton.jit
def load(corner: Corner, row_scales: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    rows, blocks = _load_order(SPEC)
    words = load_words(corner, rows, blocks, tl.arange(0, 4)[None, :], tl.int32, SPEC)
    scale = _scale(corner, rows, blocks, row_scales, SPEC).broadcast_to(words.shape)
    return words, _bytes_of_four(scale, 0, SPEC.fp16), _bytes_of_four(scale, 4, SPEC.fp16)


@triton.jit
def decode(step: tl.tuple, NIBBLE: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    words, small, large = step
    magnitudes, signs = words >> NIBBLE % 2 * 4 & 0x07070707, words << 4 - NIBBLE % 2 * 4 & ~0x7F7F7F7F
    low, high = _permute(large[0], small[0], magnitudes), _permute(large[1], small[1], magnitudes) | signs
    pairs = _permute(high, low, 0x06020400 + NIBBLE // 2 * 0x01010101)
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    halves = halves.reshape(SPEC.block_k // 32 // SPEC.row_lanes, SPEC.block_n // _ROWS, SPEC.row_lanes, _ROWS, 8)
    halves = halves.permute(1, 3, 0, 2, 4).reshape(SPEC.block_n, SPEC.block_k // 4)
    return halves.to(tl.float16 if SPEC.fp16 else tl.bfloat16, bitcast=True)


@triton.jit
def restore(total: tl.tensor, w_scales: tl.tensor, first_n: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    if SPEC.fp16:
        row_scales = _row_scales(w_scales, first_n + tl.arange(0, SPEC.block_n)[:, None], SPEC)
        total = total * 2.0 ** (UNIT_SCALE - _FP16_ROW_SCALE) * scale_value(row_scales)
    return total
