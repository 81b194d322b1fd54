"""Moves a tile a step at a time: from global memory straight into a slot of LDS, and from there to registers.

Or, with no slots, straight to registers. IMAGE is a `layouts.Image`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna4
from triton.experimental.gluon.language.amd.cdna4 import async_copy

from ...codec import UNIT_SCALE
from . import images, layouts

SLOTS = gl.constexpr(2)
_WORD = gl.constexpr(layouts.SCALE_RUN)


class Ring(NamedTuple):
    pointer: Any
    starts: Any  # of the first step's runs, counted in runs
    advance: Any  # in elements, from one step to the next
    slots: Any


@gluon.jit
def run_starts(IMAGE: gl.constexpr, LAYOUT: gl.constexpr, TRANSPOSED: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The row and the column at which each run starts, for lanes that copy it or, given a LAYOUT, that keep it."""
    if LAYOUT is None:
        like = gl.full([IMAGE.copied_runs, IMAGE.run], 0, gl.uint8, layouts.copied(IMAGE))
    else:
        like = images.model(IMAGE, LAYOUT, TRANSPOSED)
    return images.coordinates(images.places(like, IMAGE)[0], IMAGE)


@gluon.jit
def open_ring(
    pointer: gl.tensor, starts: gl.tensor, advance: gl.tensor, IMAGE: gl.constexpr, DIRECT: gl.constexpr
) -> Ring:
    """`starts` has an offset within each run."""
    TYPE: gl.constexpr = gl.bfloat16 if pointer.dtype.element_ty == gl.bfloat16 else gl.uint8
    if DIRECT:
        slots = gl.to_tensor(0)
    else:
        slots = gl.allocate_shared_memory(TYPE, [SLOTS, IMAGE.copied_runs, IMAGE.run], layouts.shared(IMAGE))
    return Ring(
        pointer=pointer.to(gl.pointer_type(TYPE), bitcast=True),
        starts=starts // IMAGE.run,
        advance=advance,
        slots=slots,
    )


@gluon.jit
def _offsets(starts: gl.tensor, IMAGE: gl.constexpr) -> gl.tensor:
    """As (runs, run). The multiplication also shows the compiler that the runs are aligned."""
    return starts * IMAGE.run + images.places(starts, IMAGE)[1]


@gluon.jit
def copy(ring: Ring, slot: gl.tensor, step: gl.tensor, IMAGE: gl.constexpr, STREAM: gl.constexpr) -> None:
    """Starts an asynchronous copy."""
    source = ring.pointer + step * ring.advance
    async_copy.buffer_load_to_shared(
        ring.slots.index(slot), source, _offsets(ring.starts, IMAGE), cache_modifier=".cg" if STREAM else ""
    )


@gluon.jit
def load(ring: Ring, offset: gl.tensor, columns: gl.tensor, IMAGE: gl.constexpr) -> gl.tensor:
    """The runs that lie `offset` after the first step's. Given `columns`, those that start past them are zeros.

    A run of scales comes as one word, for `scale_bytes`: Triton would load its bytes one by one.
    """
    source = ring.pointer + offset
    if IMAGE.run == _WORD:
        source, offsets = source.to(gl.pointer_type(gl.uint32), bitcast=True), ring.starts
    else:
        offsets = _offsets(ring.starts, IMAGE)
    if columns is None:
        return cdna4.buffer_load(source, offsets)
    else:
        firsts, _ = images.places(offsets, IMAGE)
        wanted = images.coordinates(firsts, IMAGE)[1] < columns
        return cdna4.buffer_load(source, offsets, mask=wanted.broadcast_to(offsets.shape))


@gluon.jit
def scale_bytes(words: gl.tensor, columns: gl.tensor, IMAGE: gl.constexpr) -> gl.tensor:
    """Given `columns`, those past them are 127: shuffled scales have padding there, which may be NaN."""
    firsts, within = images.places(words, IMAGE)
    runs = words >> 8 * within
    if columns is not None:
        runs = gl.where(images.coordinates(firsts + within, IMAGE)[1] < columns, runs, UNIT_SCALE)
    return runs.to(gl.uint8)


@gluon.jit
def read(ring: Ring, slot: gl.tensor, IMAGE: gl.constexpr, LAYOUT: gl.constexpr, TRANSPOSED: gl.constexpr) -> gl.tensor:
    """A slot's runs, for `images.to_tile`. The copy into it must have been waited for."""
    runs = ring.slots.index(slot).slice(0, IMAGE.runs)
    return async_copy.load_shared_relaxed(runs, images.model(IMAGE, LAYOUT, TRANSPOSED).type.layout)
