"""Turns packed weights in registers into the left operand of a Hopper matrix instruction.

Four threads share a row. Each holds words of eight weights, as (rows, thread, word), with a scale beside every word;
one word from each makes 32 columns. The order of K is free as long as both operands agree:

- Raw weights: a thread takes whole blocks, and a pass regroups x to match (`orders.py`).
- Prepared weights to 16 bits: a thread takes one word of every block, whose nibbles lie so that x keeps its order.
- Prepared weights to FP8: whole blocks again, with another regrouping.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..addresses import scale_offsets
from ..bit_decode import BF16_HEADROOM, LARGEST_FP16_EXPONENT, as_unscaled_bf16, as_unscaled_fp16
from . import layouts, transposed
from .fp8 import E5M2_SPAN, look_up
from .layouts import indices


@gluon.jit
def pick(items: gl.tensor, INDEX: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    """items[:, :, INDEX * WIDTH : (INDEX + 1) * WIDTH], where the last dimension lies in registers."""
    ROWS: gl.constexpr = items.shape[0]
    for bit in gl.static_range(6):
        if items.shape[2] > WIDTH:
            even, odd = gl.split(items.reshape(ROWS, 4, items.shape[2] // (2 * WIDTH), 2, WIDTH).permute(0, 1, 2, 4, 3))
            items = (odd if (INDEX >> bit) & 1 else even).reshape(ROWS, 4, items.shape[2] // 2)
    return items


@gluon.jit
def _twice(items: gl.tensor) -> gl.tensor:
    """Repeats each element along the last dimension."""
    return gl.join(items, items).reshape(items.shape[0], 4, 2 * items.shape[2])


@gluon.jit
def _by_thread(items: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """A tile in the layout `by_block`, as (rows, thread, item)."""
    ROWS: gl.constexpr = items.shape[0]
    COUNT: gl.constexpr = items.shape[1] // 4
    return items.reshape(ROWS, COUNT // WIDTH, 4, WIDTH).permute(0, 2, 1, 3).reshape(ROWS, 4, COUNT)


@gluon.jit
def load_words(tile: gl.shared_memory_descriptor, SPEC: gl.constexpr) -> gl.tensor:
    WIDTH: gl.constexpr = 1 if SPEC.w.layout == "tiled" and not SPEC.fp8 else 4
    return _by_thread(tile.load(layouts.by_block(SPEC.rows, tile.shape[1] // WIDTH, WIDTH, SPEC.quarters)), WIDTH)


@gluon.jit
def _factors(
    words: gl.tensor, selector: gl.tensor, row_scales: gl.tensor, SPEC: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Two bytes of each word of scales as 16-bit floats, to multiply unscaled floats by. Both halves at once."""
    if SPEC.fp16:
        # The row scale becomes the largest exponent. Only blocks of zeros come out too high, or wrap around.
        shift = (LARGEST_FP16_EXPONENT - row_scales & 0xFFFF) * 0x10001
        return gl.inline_asm_elementwise(
            """{ .reg .b32 pair, most;
            prmt.b32 pair, $2, 0, $3;    add.u16x2 pair, pair, $4;
            mov.b32 most, 0x001e001e;    min.u16x2 pair, pair, most;
            shl.b32 pair, pair, 10;      mov.b32 {$0, $1}, pair; }""",
            "=h,=h,r,r,r",
            [words, selector, shift],
            (gl.float16,) * 2,
            is_pure=True,
            pack=1,
        )
    elif SPEC.moderate_scales:
        # The scale times 2^126, less the headroom. A block of zeros may carry into the sign, and is zeros still.
        return gl.inline_asm_elementwise(
            """{ .reg .b32 pair;
            prmt.b32 pair, $2, 0, $3;    mad.lo.u32 pair, pair, 128, $4;    mov.b32 {$0, $1}, pair; }""",
            "=h,=h,r,r,r",
            [words, selector, (126 - BF16_HEADROOM << 7) * 0x10001],
            (gl.bfloat16,) * 2,
            is_pure=True,
            pack=1,
        )
    else:
        # The maximum turns byte 0 into the subnormal 2^-127. Byte 255 reads as infinity, and inf * 0 + inf is NaN.
        return gl.inline_asm_elementwise(
            """{ .reg .b32 pair, constant;
            prmt.b32 pair, $2, 0, $3;         shl.b32 pair, pair, 7;
            mov.b32 constant, 0x00400040;     max.bf16x2 pair, pair, constant;
            mov.b32 constant, 0;              fma.rn.bf16x2 pair, pair, constant, pair;
            mov.b32 {$0, $1}, pair; }""",
            "=h,=h,r,r",
            [words, selector],
            (gl.bfloat16,) * 2,
            is_pure=True,
            pack=1,
        )


@gluon.jit
def load_scales(
    tile: gl.shared_memory_descriptor, k: gl.tensor, row_scales: gl.tensor, SPEC: gl.constexpr
) -> gl.tensor:
    """For bf16, what to multiply by. For FP8, how many binades each scale lies above its row's lowest allowed."""
    SCALES: gl.constexpr = SPEC.w_scales
    ROWS: gl.constexpr = SPEC.rows
    BLOCKS: gl.constexpr = SPEC.block_k // 32
    LAYOUT: gl.constexpr = layouts.by_block(ROWS, BLOCKS, 1, SPEC.quarters)
    if SPEC.fp8 or SPEC.fp16:
        row_scales = row_scales[:, None]
    if SPEC.scale_read == "runs":
        RUNS: gl.constexpr = layouts.by_run(ROWS, BLOCKS // 4, SPEC.quarters)
        words = tile.load(gl.SliceLayout(2, RUNS))[:, :, None] + gl.zeros([ROWS, BLOCKS // 4, 4], gl.int32, RUNS)
        words = gl.convert_layout(words.reshape(ROWS, BLOCKS), LAYOUT, assert_trivial=True)
    else:
        words = tile.load(LAYOUT)
    if SCALES.layout == "tiled" and not SPEC.fp8:
        row_scales, words = _by_thread(row_scales + gl.zeros_like(words), 1), _by_thread(words, 1)
        first, second = _factors(words, 0x4140, row_scales, SPEC)
        third, fourth = _factors(words, 0x4342, row_scales, SPEC)
        return gl.join(gl.join(first, third), gl.join(second, fourth)).reshape(ROWS, 4, BLOCKS)
    else:
        rows, blocks = indices(ROWS, BLOCKS, LAYOUT)
        byte = scale_offsets(rows.to(gl.int64), blocks.to(gl.int64), SCALES).to(gl.int32)
        if SCALES.layout == "shuffled" and BLOCKS == 4:
            byte += k // 64 & 2
        if SPEC.fp8:
            scales = (words >> 8 * (byte & 3) & 255) - (row_scales - E5M2_SPAN)
        else:
            scales, _ = _factors(words, 0x4440 + (byte & 3), row_scales, SPEC)
        return _twice(_twice(_by_thread(scales, 1)))


@gluon.jit
def _scaled(pairs: gl.tensor, low: gl.tensor, high: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """Pairs of unscaled floats, times a factor for each half."""
    if not (SPEC.fp16 or SPEC.moderate_scales):
        # 2^126 times the scale may not be a bf16, so they are applied one after the other.
        pairs = gl.inline_asm_elementwise(
            "{ .reg .b32 factor; mov.b32 factor, 0x7e807e80; mul.rn.bf16x2 $0, $1, factor; }",
            "=r,r",
            [pairs],
            gl.int32,
            is_pure=True,
            pack=1,
        )
    return gl.inline_asm_elementwise(
        "{ .reg .b32 factor; mov.b32 factor, {$2, $3}; mul.rn.f16x2 $0, $1, factor; }"
        if SPEC.fp16
        else "{ .reg .b32 factor; mov.b32 factor, {$2, $3}; mul.rn.bf16x2 $0, $1, factor; }",
        "=r,r,h,h",
        [pairs, low, high],
        gl.int32,
        is_pure=True,
        pack=1,
    )


@gluon.jit
def _to_halves(words: gl.tensor, scales: gl.tensor, HALF: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    first, second, third, fourth = as_unscaled_fp16(words) if SPEC.fp16 else as_unscaled_bf16(words)
    pairs = gl.join(gl.join(first, third), gl.join(second, fourth)).reshape(words.shape[0], 4, 4 * words.shape[2])
    scales = _twice(_twice(scales))
    if HALF is not None:
        pairs = pick(pairs, HALF, 2)
        scales = pick(scales, HALF, 2)
    return _scaled(pairs, scales, scales, SPEC)


@gluon.jit
def _from_transposed(words: gl.tensor, scales: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    first, second = transposed.unscaled(words)
    near, far, factors = _factors(scales, 0x4140, 0, SPEC), _factors(scales, 0x4342, 0, SPEC), ()
    for row in gl.static_range(2):
        both = gl.join(near[row], far[row]).reshape(words.shape)
        factors += (gl.convert_layout(both, first.type.layout, assert_trivial=True),)
    pairs = gl.join(_scaled(first, factors[0], factors[1], SPEC), _scaled(second, factors[0], factors[1], SPEC))
    return pairs.permute(0, 3, 1, 2).reshape(SPEC.rows, 4, words.shape[2])


@gluon.jit
def _to_e5m2(words: gl.tensor, binades: gl.tensor) -> gl.tensor:
    # At the lowest scale, 0.5 is the smallest normal e5m2. Each binade adds one to every exponent but zero's.
    first, second = look_up(words, 0x0A080400 + binades * 0x04040400, 0x12100E0C + binades * 0x04040404)
    return gl.join(first, second).reshape(words.shape[0], 4, 2 * words.shape[2])


@gluon.jit
def decode(words: gl.tensor, scales: gl.tensor, PART: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """One part of a step's weights: (rows, SPEC.part)."""
    if SPEC.transposed:
        return _from_transposed(pick(words, PART, SPEC.part // 8), pick(scales, PART, SPEC.part // 16), SPEC)
    else:
        WORDS: gl.constexpr = max(SPEC.part // 32, 1)
        words = pick(words, PART * SPEC.part // (32 * WORDS), WORDS)
        scales = pick(scales, PART * SPEC.part // (32 * WORDS), WORDS)
        if SPEC.fp8:
            return _to_e5m2(words, scales)
        else:
            return _to_halves(words, scales, PART % 2 if SPEC.part == 16 else None, SPEC)


@gluon.jit
def as_operand(registers: gl.tensor, ACCUMULATOR: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """Gives `decode`'s registers their type and columns, at no cost. Until then they are words, to stay packed."""
    ROWS: gl.constexpr = registers.shape[0]
    COUNT: gl.constexpr = registers.shape[2]
    copies = _twice(registers)
    copies = copies.reshape(ROWS, 4, COUNT, 2).permute(0, 2, 1, 3).reshape(ROWS, 8 * COUNT)
    copies = layouts.to_instruction_rows(copies)
    if SPEC.quarters:
        copies = copies.reshape(4, SPEC.rows, SPEC.part)
    copies = gl.convert_layout(copies, gl.DotOperandLayout(0, ACCUMULATOR, 2), assert_trivial=True)
    if SPEC.fp16:
        return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [copies], gl.float16, is_pure=True, pack=2)
    else:
        return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [copies], gl.bfloat16, is_pure=True, pack=2)
