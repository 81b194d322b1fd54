"""Half of a tile's rows of x, or of the weights, with their scales. SIDE is a `Side`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna4

from ...addresses import data_offsets, strided_scale_offsets
from .. import trust
from . import images, layouts, library, ring

_BLOCK = gl.constexpr(32)
_SCALE_BLOCKS = gl.constexpr(layouts.SCALE_BLOCKS)
_BITS = {"e2m1": 4, "e4m3": 8, "bf16": 16}
_SIDE, _PRODUCT_BLOCKS = 16, 4  # of a matrix instruction, and the blocks that a scaled one takes
_DECODE_INSTRUCTIONS = 25  # for a lane's block: 16 converts, and the rest for its scale


@dataclass(frozen=True, kw_only=True)
class Shared:
    """What is compiled in of all a tile's halves."""

    floats: bool  # the product is of bf16
    split: gl.constexpr
    blocks: int  # in a step
    direct: bool  # they are loaded straight to the registers that keep them


@dataclass(frozen=True, kw_only=True)
class Side(Shared):
    """And of one of them."""

    index: int  # 0 for x, and 1 for the weights
    format: str
    data: gl.constexpr  # an image
    scales: gl.constexpr  # an image, or None where no block has a scale of its own
    loose_scales: bool  # the matrix instruction's are read by the byte
    stream: bool
    # The instructions that each wave takes for a step:
    copies: int
    reads: int
    decodes: int


class Half(NamedTuple):
    data: ring.Ring
    scales: Any  # a ring too, or each row's one scale in registers, or 0 for bf16


@gluon.constexpr_function
def shared(least_rows: int, block_k: int, floats: bool, direct: bool) -> Shared:
    split = gl.constexpr(layouts.split(least_rows, floats))
    return Shared(floats=floats, split=split, blocks=block_k // _BLOCK.value, direct=direct)


@gluon.constexpr_function
def _side(
    index: int,
    rows: int,
    format: str,
    layout: str,
    scales_layout: str | None,
    gate_run: int,
    stream: bool,
    shared: Shared,
) -> Side:
    itemsize, row_waves = max(_BITS[format] // 8, 1), shared.split.value.row_waves
    data = layouts.data_image(rows, shared.blocks * _BLOCK.value * _BITS[format] // (8 * itemsize), layout, itemsize)
    scales = layouts.scale_image(rows, scales_layout, gate_run) if scales_layout else None
    lanes = layouts.LANES * (layouts.WAVES // row_waves if index else row_waves)  # that its rows are dealt to
    reads = data.runs // lanes
    by_word = scales_layout == "shuffled" and not gate_run
    if scales:
        reads += rows * scales.columns // lanes // (scales.run if by_word else 1)
    return Side(
        **vars(shared),
        index=index,
        format=format,
        data=gl.constexpr(data),
        scales=gl.constexpr(scales),
        loose_scales=bool(scales) and not (by_word or shared.floats),
        stream=stream,
        copies=sum(image.copied_runs for image in (data, scales) if image) // (layouts.LANES * layouts.WAVES),
        reads=reads,
        decodes=rows * shared.blocks // lanes * _DECODE_INSTRUCTIONS if index and shared.floats else 0,
    )


@gluon.constexpr_function
def x_side(rows: int, fp8: bool, scales_layout: str | None, shared: Shared) -> Side:
    return _side(
        0, rows, "bf16" if shared.floats else "e4m3" if fp8 else "e2m1", "plain", scales_layout, 0, False, shared
    )


@gluon.constexpr_function
def weights_side(rows: int, layout: str, scales_layout: str, gate_run: int, stream: bool, shared: Shared) -> Side:
    return _side(1, rows, "e2m1", layout, scales_layout, gate_run, stream, shared)


@gluon.constexpr_function
def products(x: Side, w: Side) -> int:
    """The matrix instructions that each wave takes for a quadrant."""
    tiles = (x.data.value.rows // _SIDE) * (w.data.value.rows // _SIDE) // layouts.WAVES
    return tiles * (x.blocks if x.floats else x.blocks // _PRODUCT_BLOCKS)


@gluon.constexpr_function
def _scale_layout(side: Side) -> gl.DistributedLinearLayout:
    operand = layouts.operand(side.index, side.split.value, False)
    return cdna4.get_mfma_scale_layout(operand, [side.data.value.rows, layouts.SCALE_BLOCKS])


@gluon.constexpr_function
def _data_layout(side: Side) -> gl.DotOperandLayout:
    return layouts.operand(side.index, side.split.value, side.format == "bf16")


@gluon.jit
def existing(rows: gl.tensor, end: gl.tensor, sources: gl.tensor) -> gl.tensor:
    """Rows past the last repeat it, which needs no mask: their results are never stored."""
    rows = gl.minimum(rows, end - 1)
    return rows if sources is None else gl.load(sources + rows)


@gluon.jit
def _open_scales(
    scales: gl.tensor,
    row_stride: gl.tensor,
    sources: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    ADDRESSING: gl.constexpr,
    SIDE: gl.constexpr,
) -> ring.Ring:
    IMAGE: gl.constexpr = SIDE.scales
    rows, blocks = ring.run_starts(IMAGE, _scale_layout(SIDE) if SIDE.direct else None, False)
    starts = strided_scale_offsets(existing(first + rows, end, sources), blocks, row_stride, 1, ADDRESSING)
    return ring.open_ring(scales, starts, strided_scale_offsets(0, IMAGE.columns, 0, 1, ADDRESSING), IMAGE, SIDE.direct)


@gluon.jit
def open_x(
    x: gl.tuple,
    scales: gl.tuple,
    sources: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    SIDE: gl.constexpr,
    LOOP: gl.constexpr,
) -> Half:
    SCALES: gl.constexpr = LOOP.x_scales
    rows, columns = ring.run_starts(SIDE.data, _data_layout(SIDE) if SIDE.direct else None, False)
    starts = existing(first + rows, end, sources) * x.row_stride + columns
    data = ring.open_ring(x.pointer, starts, SIDE.data.columns, SIDE.data, SIDE.direct)
    if SIDE.floats:
        return Half(data=data, scales=gl.to_tensor(0))
    elif SIDE.scales is None:
        own_rows = first + gl.arange(0, SIDE.data.rows, gl.SliceLayout(1, _scale_layout(SIDE)))
        row_scales = gl.load(scales.pointer + existing(own_rows, end, sources))
        return Half(data=data, scales=row_scales[:, None].broadcast_to(SIDE.data.rows, SIDE.blocks))
    else:
        block_scales = _open_scales(scales.pointer, scales.row_stride, sources, first, end, SCALES, SIDE)
        return Half(data=data, scales=block_scales)


@gluon.jit
def open_weights(w: gl.tensor, scales: gl.tensor, first: gl.tensor, SIDE: gl.constexpr, LOOP: gl.constexpr) -> Half:
    DATA: gl.constexpr = LOOP.w
    SCALES: gl.constexpr = LOOP.w_scales
    rows, columns = ring.run_starts(SIDE.data, _data_layout(SIDE) if SIDE.direct else None, True)
    starts = data_offsets(existing(first + rows, LOOP.n, None), columns, DATA)
    return Half(
        data=ring.open_ring(w, starts, data_offsets(0, SIDE.data.columns, DATA), SIDE.data, SIDE.direct),
        scales=_open_scales(scales, SCALES.row_stride, None, first, LOOP.n, SCALES, SIDE),
    )


@gluon.jit
def load(
    half: Half, step: gl.tensor, offsets: gl.tuple, SIDE: gl.constexpr, BLOCKS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """A step in registers, from `offsets` further on in the data and in the scales.

    BLOCKS, unless 0, is all that the step has, because K ends there. The rest of its data become zeros.
    """
    columns: gl.constexpr = SIDE.data.columns // SIDE.blocks * BLOCKS if BLOCKS else None
    data = ring.load(half.data, step * half.data.advance + offsets[0], columns, SIDE.data)
    if SIDE.scales is None:
        return data, half.scales
    else:
        offset = step // (_SCALE_BLOCKS // SIDE.blocks) * half.scales.advance + offsets[1]
        return data, ring.load(half.scales, offset, _last_blocks(step, SIDE, BLOCKS) if BLOCKS else None, SIDE.scales)


@gluon.jit
def _last_blocks(step: gl.tensor, SIDE: gl.constexpr, BLOCKS: gl.constexpr) -> gl.tensor:
    """Of the last image of scales, which two of weight-only's steps share."""
    return step * SIDE.blocks % _SCALE_BLOCKS + BLOCKS


@gluon.jit
def with_scale_image(loaded: gl.tuple, step: gl.tensor, SIDE: gl.constexpr, BLOCKS: gl.constexpr) -> gl.tuple:
    """From the words that `load` gave."""
    if SIDE.scales is None:
        return loaded
    else:
        return loaded[0], ring.scale_bytes(loaded[1], _last_blocks(step, SIDE, BLOCKS) if BLOCKS else None, SIDE.scales)


@gluon.jit
def copy(half: Half, slot: gl.tensor, step: gl.tensor, SIDE: gl.constexpr, BLOCKS: gl.constexpr = 0) -> None:
    """Into a slot: asynchronously, unless K ends within the step."""
    if BLOCKS:
        data, scales = with_scale_image(load(half, step, (0, 0), SIDE, BLOCKS), step, SIDE, BLOCKS)
        half.data.slots.index(slot).store(data)
        if SIDE.scales is not None:
            half.scales.slots.index(slot).store(scales)
    else:
        ring.copy(half.data, slot, step, SIDE.data, SIDE.stream)
        if SIDE.scales is not None:
            ring.copy(half.scales, slot, step // (_SCALE_BLOCKS // SIDE.blocks), SIDE.scales, False)


@gluon.jit
def _decoded(words: gl.tensor, scales: gl.tensor, step: gl.tensor, SIDE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The weights as bf16, and the excess of their scales: see `trust.py`."""
    ROWS: gl.constexpr = SIDE.data.rows
    even, odd = gl.split(scales.reshape(ROWS, 2, SIDE.blocks).permute(0, 2, 1))
    own = gl.where(step % 2 == 0, even, odd)
    own, excess = trust.checked(
        words, gl.convert_layout(own, gl.SliceLayout(2, words.type.layout), assert_trivial=True)
    )
    factors = (own.to(gl.uint32) << 23).to(gl.float32, bitcast=True)[:, :, None].broadcast_to(words.shape)
    pairs = gl.join(
        gl.join(library.decode_pair(words, factors, 0), library.decode_pair(words, factors, 2)),
        gl.join(library.decode_pair(words, factors, 1), library.decode_pair(words, factors, 3)),
    )
    values = gl.join(pairs.to(gl.uint16), (pairs >> 16).to(gl.uint16)).to(gl.bfloat16, bitcast=True)
    values = values.reshape(ROWS, SIDE.blocks * _BLOCK).permute(1, 0)
    return gl.convert_layout(values, layouts.operand(1, SIDE.split, True), assert_trivial=True), library.opaque(excess)


@gluon.jit
def arranged(runs: gl.tensor, SIDE: gl.constexpr) -> gl.tensor:
    """An image of data as the matrix instruction takes it, or as words to decode. It only renames registers."""
    data = images.to_tile(runs, SIDE.data, _data_layout(SIDE), SIDE.index == 1)
    if SIDE.decodes:
        data = trust.as_words(data.permute(1, 0))
    return data


@gluon.jit
def as_operand(parts: gl.tuple, step: gl.tensor, SIDE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """A step's `arranged` data and its image of scales as the matrix instruction takes them, or else `_decoded`."""
    data = parts[0]
    scales = parts[1] if SIDE.scales is None else images.to_tile(parts[1], SIDE.scales, _scale_layout(SIDE), False)
    if SIDE.decodes:
        data, scales = _decoded(data, scales, step, SIDE)
    return data, scales


@gluon.jit
def read(half: Half, slot: gl.tensor, step: gl.tensor, SIDE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The step in that slot, `as_operand`."""
    scales = (
        half.scales if SIDE.scales is None else ring.read(half.scales, slot, SIDE.scales, _scale_layout(SIDE), False)
    )
    runs = ring.read(half.data, slot, SIDE.data, _data_layout(SIDE), SIDE.index == 1)
    return as_operand((arranged(runs, SIDE), scales), step, SIDE)


@gluon.jit
def carried(operand: gl.tuple, SIDE: gl.constexpr) -> gl.tuple:
    """For the next step. LLVM would pack loose scales together with the data's bytes, and so shift all of those."""
    return (operand[0], library.opaque(operand[1].to(gl.uint32))) if SIDE.loose_scales else operand


@gluon.jit
def add(total: gl.tensor, x: gl.tuple, w: gl.tuple, X: gl.constexpr) -> gl.tensor:
    """The product of two operands."""
    FORMAT: gl.constexpr = X.format
    if X.floats:
        return cdna4.mfma(x[0], w[0], total)
    else:
        return cdna4.mfma_scaled(x[0], x[1].to(gl.uint8), FORMAT, w[0], w[1].to(gl.uint8), "e2m1", total)
