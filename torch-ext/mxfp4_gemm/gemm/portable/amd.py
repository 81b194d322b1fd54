"""AMD's decode. It has no packed bf16 multiplication, so a weight is looked up among its block's eight magnitudes.

A thread takes whole blocks, which it loads in the order of the matrix instruction's lanes. So no weight passes through
shared memory, unless several waves need it.
"""

import triton
import triton.language as tl

from ..addresses import row_scale_offsets
from ..codec import UNIT_SCALE, scale_value
from .weights import Corner, load_runs, load_scales, load_words

_ROWS = tl.constexpr(16)  # of a matrix instruction
_MAGNITUDES = tl.constexpr((0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
_BF16_PAIRS = tl.constexpr((-0x800000, 0x00400000, 0x00C00080, 0x01400100))  # what each two add to their scale's bits
# In e5m2, which is the high byte of fp16, a row scale becomes 2^13. So no weight is a subnormal, which MI200's matrix
# instructions take for zero.
_ROW_SCALE, _LEAST_SCALE = tl.constexpr(UNIT_SCALE + 13), tl.constexpr(UNIT_SCALE - 13)
_SMALL_E5M2, _LARGE_E5M2 = tl.constexpr(0x0A080400), tl.constexpr(0x12100E0C)  # the magnitudes under the least scale
_FNUZ_HALVINGS = tl.constexpr(2)  # MI300's FP8 types read the bytes of e5m2, and of e4m3, as half their values


@tl.core.extern
def _permute(high: tl.tensor, low: tl.tensor, selectors: tl.tensor, _semantic: object = None) -> tl.tensor:
    """Each byte of `selectors` picks one of eight bytes. In inline assembly, LLVM would leave out its wait states."""
    intrinsic = {(tl.int32,) * 3: ("llvm.amdgcn.perm", tl.int32)}
    return tl.core.extern_elementwise("", "", [high, low, selectors], intrinsic, is_pure=True, _semantic=_semantic)


@triton.jit
def _bf16_tables(scales: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """The low bytes of each block's magnitudes, and their high bytes. A table is two words."""
    pairs = ()
    for pair in tl.static_range(4):
        if SPEC.moderate_scales:  # only a block of zeros may overflow, and never into its zero
            pairs += (scales * (0x00800080 if pair else 0x00800000) + _BF16_PAIRS[pair],)
        else:
            first, second = scale_value(scales) * _MAGNITUDES[2 * pair], scale_value(scales) * _MAGNITUDES[2 * pair + 1]
            pairs += (_permute(second.to(tl.int32, bitcast=True), first.to(tl.int32, bitcast=True), 0x07060302),)
    low = _permute(pairs[1], pairs[0], 0x06040200), _permute(pairs[3], pairs[2], 0x06040200)
    return low, (_permute(pairs[1], pairs[0], 0x07050301), _permute(pairs[3], pairs[2], 0x07050301))


@triton.jit
def _e5m2_table(scales: tl.tensor) -> tl.tuple:
    """Only blocks of zeros lie outside these bounds. Each byte but the zero's takes the exponent."""
    exponents = tl.maximum(tl.minimum(scales, _ROW_SCALE), _LEAST_SCALE) - _LEAST_SCALE << 2
    return _SMALL_E5M2 + _permute(0, exponents, 0x00000004), _LARGE_E5M2 + _permute(0, exponents, 0)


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
    """As what to add to the scales. If nothing used that load before the loop, each step would wait for a load."""
    return _ROW_SCALE - _row_scales(w_scales, first_n + _load_order(SPEC)[0], SPEC)


@triton.jit
def load(corner: Corner, row_shifts: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    rows, blocks = _load_order(SPEC)
    words = load_words(corner, rows, blocks, tl.arange(0, 4)[None, :], tl.int32, SPEC)
    if SPEC.w.layout == "tiled":
        scales = load_runs(corner, rows, blocks, SPEC) >> blocks % 4 * 8 & 255
    else:
        scales = load_scales(corner, rows, blocks, SPEC)
    return words, scales.broadcast_to(words.shape), row_shifts


@triton.jit
def _look_up(table: tl.tuple, words: tl.tensor, signs: tl.tensor, HIGH: tl.constexpr) -> tl.tensor:
    """A byte for the low or the high nibble of each byte of `words`, with the sign of that nibble of `signs`."""
    return _permute(table[1], table[0], words >> 4 * HIGH & 0x07070707) | signs << 4 - 4 * HIGH & ~0x7F7F7F7F


@triton.jit
def _in_halves(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.join(words.to(HALF), (words >> HALF.primitive_bitwidth).to(HALF))


@triton.jit
def _as_fp8(words: tl.tensor, table: tl.tuple) -> tl.tensor:
    """Each block's low nibbles, and then its high ones."""
    # A negative zero would be this type's NaN. Adding 7 to any other magnitude carries into the sign's place.
    signs = (words & 0x77777777) + 0x77777777 & words
    parts = tl.join(_look_up(table, words, signs, 0), _look_up(table, words, signs, 1)).permute(0, 2, 1)
    return _in_halves(_in_halves(parts, tl.int16), tl.int8)


@triton.jit
def _as_16_bits(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """From their low bytes and their high bytes: each block's even elements, and then its odd ones."""
    parts = tl.join(_permute(high, low, 0x06020400), _permute(high, low, 0x07030501)).permute(0, 2, 1)
    return _in_halves(parts, tl.int16)


@triton.jit
def decode(step: tl.tuple, PRODUCT: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """In FP8 a step is one product. Otherwise the low nibbles of its bytes are one, and the high nibbles another."""
    words, scales, row_shifts = step
    if SPEC.fp8:
        elements = _as_fp8(words, _e5m2_table(scales + row_shifts)).to(tl.float8e5b16, bitcast=True)
    elif SPEC.fp16:
        high = _look_up(_e5m2_table(scales + row_shifts), words, words, PRODUCT)
        elements = _as_16_bits(0, high).to(tl.float16, bitcast=True)
    else:
        low_table, high_table = _bf16_tables(scales, SPEC)
        low, high = _look_up(low_table, words, 0, PRODUCT), _look_up(high_table, words, words, PRODUCT)
        elements = _as_16_bits(low, high).to(tl.bfloat16, bitcast=True)
    # A lane gives an instruction half of what it has of a block. So a run of four blocks has their first halves first.
    LANES: tl.constexpr = SPEC.row_lanes
    # (run, a lane's blocks in it, group of rows, lane, row, half, element)
    elements = elements.reshape(
        SPEC.block_k // 128, 4 // LANES, SPEC.block_n // _ROWS, LANES, _ROWS, 2, 16 // SPEC.products
    )
    return elements.permute(2, 4, 0, 5, 1, 3, 6).reshape(SPEC.block_n, SPEC.block_k // SPEC.products)


@triton.jit
def columns(PRODUCT: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    places = tl.arange(0, SPEC.block_k // SPEC.products)
    if not SPEC.fp8:
        nibbles, blocks = places // 32 % 2 * 2 + PRODUCT, places // 8 % 4
        runs = 4 * blocks + nibbles if SPEC.w.layout == "tiled" else 4 * nibbles + blocks
        places = tl.max_contiguous(tl.multiple_of(places // 64 * 128 + 8 * runs + places % 8, 8), 8)
    return places


@triton.jit
def restore(total: tl.tensor, w_scales: tl.tensor, first_n: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    if SPEC.fp16 or SPEC.fp8:
        row_scales = _row_scales(w_scales, first_n + tl.arange(0, SPEC.block_n)[:, None], SPEC)
        total = total * 2.0 ** (UNIT_SCALE - _ROW_SCALE + _FNUZ_HALVINGS * SPEC.fp8) * scale_value(row_scales)
    return total
