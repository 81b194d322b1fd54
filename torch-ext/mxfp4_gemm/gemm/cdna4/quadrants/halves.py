"""Half of a tile's rows of x, or of the weights, with their scales. SIDE is a `Side`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna4

from ...addresses import data_offsets, strided_scale_offsets
from ...codec import UNIT_SCALE
from . import layouts, ring

_BLOCK = gl.constexpr(32)
_SHARING_WAVES = 2  # a half's rows are dealt to two waves, and each is read by two


@dataclass(frozen=True, kw_only=True)
class Side:
    """What is compiled in of one operand."""

    index: int  # 0 for x, and 1 for the weights
    format: str
    data: gl.constexpr  # an image
    scales: gl.constexpr  # an image, or None where each row has one scale
    blocks: int  # in a step
    stream: bool
    # The instructions that each wave takes for a half and a step:
    copies: int
    reads: int


class Half(NamedTuple):
    data: ring.Ring
    scales: Any  # a ring too, or each row's one scale in registers


@gluon.constexpr_function
def side(
    index: int, rows: int, block_k: int, layout: str, scales_layout: str | None, stream: bool, gate_run: int = 0
) -> Side:
    """Without a layout for its scales, the operand is FP8 with one scale a row."""
    data = layouts.data_image(rows, block_k // 2 if scales_layout else block_k, layout)
    scales = layouts.scale_image(rows, scales_layout, gate_run) if scales_layout else None
    copies = sum(image.copied_runs for image in (data, scales) if image) // (layouts.LANES * layouts.WAVES)
    reads = data.runs // (layouts.LANES * _SHARING_WAVES)
    if scales:  # a lane reads shuffled scales by the word, and plain ones by the byte
        lane_bytes = scales.rows * scales.columns // (layouts.LANES * _SHARING_WAVES)
        reads += lane_bytes // scales.run if scales_layout == "shuffled" and not gate_run else lane_bytes
    return Side(
        index=index,
        format="e2m1" if scales else "e4m3",
        data=gl.constexpr(data),
        scales=gl.constexpr(scales),
        blocks=block_k // _BLOCK.value,
        stream=stream,
        copies=copies,
        reads=reads,
    )


@gluon.constexpr_function
def _scale_layout(side: Side) -> gl.DistributedLinearLayout:
    return cdna4.get_mfma_scale_layout(layouts.operand(side.index), [side.data.value.rows, side.blocks])


@gluon.jit
def _existing(rows: gl.tensor, end: gl.tensor, sources: gl.tensor) -> gl.tensor:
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
    IMAGE: gl.constexpr,
) -> ring.Ring:
    rows, blocks = ring.run_starts(IMAGE)
    starts = strided_scale_offsets(_existing(first + rows, end, sources), blocks, row_stride, 1, ADDRESSING)
    return ring.open_ring(scales, starts, strided_scale_offsets(0, IMAGE.columns, 0, 1, ADDRESSING), IMAGE)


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
    rows, columns = ring.run_starts(SIDE.data)
    starts = _existing(first + rows, end, sources) * x.row_stride + columns
    data = ring.open_ring(x.pointer, starts, SIDE.data.columns, SIDE.data)
    if SIDE.scales is None:
        own_rows = first + gl.arange(0, SIDE.data.rows, gl.SliceLayout(1, _scale_layout(SIDE)))
        row_scales = gl.load(scales.pointer + _existing(own_rows, end, sources))
        return Half(data=data, scales=row_scales[:, None].broadcast_to(SIDE.data.rows, SIDE.blocks))
    else:
        block_scales = _open_scales(scales.pointer, scales.row_stride, sources, first, end, SCALES, SIDE.scales)
        return Half(data=data, scales=block_scales)


@gluon.jit
def open_weights(w: gl.tensor, scales: gl.tensor, first: gl.tensor, SIDE: gl.constexpr, LOOP: gl.constexpr) -> Half:
    DATA: gl.constexpr = LOOP.w
    SCALES: gl.constexpr = LOOP.w_scales
    rows, columns = ring.run_starts(SIDE.data)
    starts = data_offsets(_existing(first + rows, LOOP.n, None), columns, DATA)
    return Half(
        data=ring.open_ring(w, starts, data_offsets(0, SIDE.data.columns, DATA), SIDE.data),
        scales=_open_scales(scales, SCALES.row_stride, None, first, LOOP.n, SCALES, SIDE.scales),
    )


@gluon.jit
def copy(half: Half, slot: gl.tensor, step: gl.tensor, SIDE: gl.constexpr, BLOCKS: gl.constexpr = 0) -> None:
    """BLOCKS, unless 0, is all that the step has. The rest of it become zeros."""
    if BLOCKS:
        ring.copy_part(half.data, slot, step, SIDE.data.columns // SIDE.blocks * BLOCKS, 0, SIDE.data)
        if SIDE.scales is not None:  # shuffled scales have padding there, which may be NaN
            ring.copy_part(half.scales, slot, step, BLOCKS, UNIT_SCALE, SIDE.scales)
    else:
        ring.copy(half.data, slot, step, SIDE.stream)
        if SIDE.scales is not None:
            ring.copy(half.scales, slot, step, False)


@gluon.jit
def read(half: Half, slot: gl.tensor, SIDE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The data and the scales, as the matrix instruction takes them."""
    if SIDE.scales is None:
        scales = half.scales
    else:
        scales = ring.read(half.scales, slot, SIDE.scales, _scale_layout(SIDE), False)
    return ring.read(half.data, slot, SIDE.data, layouts.operand(SIDE.index), SIDE.index == 1), scales
