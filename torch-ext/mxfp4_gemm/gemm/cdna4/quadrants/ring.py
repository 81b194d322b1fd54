"""Moves a tile of bytes a step at a time: from global memory straight into a slot of LDS, and from there to registers.

IMAGE is a `layouts.Image`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna4
from triton.experimental.gluon.language.amd.cdna4 import async_copy
from triton.language import core

from . import layouts

SLOTS = gl.constexpr(2)


class Ring(NamedTuple):
    pointer: Any
    offsets: Any  # of the first step's bytes, as (runs, run)
    advance: Any  # in bytes, from one step to the next
    slots: Any


@gluon.jit
def _places(IMAGE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Each run's first place in the image as a column, and the places within a run as a row."""
    LAYOUT: gl.constexpr = layouts.copied(IMAGE)
    firsts = gl.arange(0, IMAGE.copied_runs, gl.SliceLayout(1, LAYOUT)) * IMAGE.run
    return firsts[:, None], gl.arange(0, IMAGE.run, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _coordinates(places: gl.tensor, IMAGE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The row and the column that these places of the image hold."""
    RANK: gl.constexpr = IMAGE.rank
    index = gl.zeros_like(places)
    for factor in gl.static_range(RANK):
        digit = places // layouts.stride_in_image(IMAGE, factor) % IMAGE.factors[factor]
        index += digit * layouts.stride_in_tile(IMAGE, factor)
    return index // IMAGE.columns, index % IMAGE.columns


@gluon.jit
def run_starts(IMAGE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The row and the column at which each run starts."""
    return _coordinates(_places(IMAGE)[0], IMAGE)


@gluon.jit
def open_ring(pointer: gl.tensor, starts: gl.tensor, advance: gl.tensor, IMAGE: gl.constexpr) -> Ring:
    """`starts` has an offset within each run. Rounding it down also shows the compiler that the runs are aligned."""
    return Ring(
        pointer=pointer.to(gl.pointer_type(gl.uint8), bitcast=True),
        offsets=starts // IMAGE.run * IMAGE.run + _places(IMAGE)[1],
        advance=advance,
        slots=gl.allocate_shared_memory(gl.uint8, [SLOTS, IMAGE.copied_runs, IMAGE.run], layouts.shared(IMAGE)),
    )


@gluon.jit
def copy(ring: Ring, slot: gl.tensor, step: gl.tensor, STREAM: gl.constexpr) -> None:
    """Starts an asynchronous copy."""
    source = ring.pointer + step * ring.advance
    async_copy.buffer_load_to_shared(
        ring.slots.index(slot), source, ring.offsets, cache_modifier=".cg" if STREAM else ""
    )


@gluon.jit
def copy_part(
    ring: Ring, slot: gl.tensor, step: gl.tensor, COLUMNS: gl.constexpr, FILL: gl.constexpr, IMAGE: gl.constexpr
) -> None:
    """Copies a step that has only its first COLUMNS, through registers. It reads no run that starts past them."""
    firsts, within = _places(IMAGE)
    wanted = (_coordinates(firsts, IMAGE)[1] < COLUMNS).broadcast_to(ring.offsets.shape)
    tile = cdna4.buffer_load(ring.pointer + step * ring.advance, ring.offsets, mask=wanted)
    ring.slots.index(slot).store(gl.where(_coordinates(firsts + within, IMAGE)[1] < COLUMNS, tile, FILL).to(gl.uint8))


# These two only rename registers. They are builtins because Triton 3.6's kernels can't permute by a constant's field.
@core.builtin
def _as_image(tile: gl.tensor, IMAGE: gl.constexpr, _semantic: Any = None) -> gl.tensor:
    image = IMAGE.value
    tile = tile.reshape(image.factors, _semantic=_semantic).permute(image.order, _semantic=_semantic)
    return tile.reshape(image.runs, image.run, _semantic=_semantic)


@core.builtin
def _as_tile(runs: gl.tensor, IMAGE: gl.constexpr, _semantic: Any = None) -> gl.tensor:
    image = IMAGE.value
    runs = runs.reshape([image.factors[factor] for factor in image.order], _semantic=_semantic)
    runs = runs.permute([image.order.index(factor) for factor in range(image.rank)], _semantic=_semantic)
    return runs.reshape(image.rows, image.columns, _semantic=_semantic)


@gluon.jit
def read(ring: Ring, slot: gl.tensor, IMAGE: gl.constexpr, LAYOUT: gl.constexpr, TRANSPOSED: gl.constexpr) -> gl.tensor:
    """A slot's tile, or its transpose, in LAYOUT. The copy into it must have been waited for."""
    ROWS: gl.constexpr = IMAGE.rows
    COLUMNS: gl.constexpr = IMAGE.columns
    # A tile of zeros in that layout, rearranged as the image is, tells which bytes each lane must read.
    if TRANSPOSED:
        model = gl.zeros((COLUMNS, ROWS), gl.uint8, LAYOUT).permute(1, 0)
    else:
        model = gl.zeros((ROWS, COLUMNS), gl.uint8, LAYOUT)
    model = _as_image(model, IMAGE)
    runs = ring.slots.index(slot).slice(0, IMAGE.runs)
    tile = _as_tile(async_copy.load_shared_relaxed(runs, model.type.layout), IMAGE)
    return gl.convert_layout(tile.permute(1, 0) if TRANSPOSED else tile, LAYOUT, assert_trivial=True)
