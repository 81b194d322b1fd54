"""Between a tile and its image, which is (runs, run): see `layouts.Image`."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import core

from . import layouts


@gluon.jit
def places(like: gl.tensor, IMAGE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Each run's first place in the image as a column, and the places within a run as a row, laid out `like`."""
    LAYOUT: gl.constexpr = like.type.layout
    firsts = gl.arange(0, like.shape[0], gl.SliceLayout(1, LAYOUT)) * IMAGE.run
    return firsts[:, None], gl.arange(0, IMAGE.run, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def coordinates(places: gl.tensor, IMAGE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The row and the column that these places of the image hold."""
    RANK: gl.constexpr = IMAGE.rank
    index = gl.zeros_like(places)
    for factor in gl.static_range(RANK):
        digit = places // layouts.stride_in_image(IMAGE, factor) % IMAGE.factors[factor]
        index += digit * layouts.stride_in_tile(IMAGE, factor)
    return index // IMAGE.columns, index % IMAGE.columns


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
def model(IMAGE: gl.constexpr, LAYOUT: gl.constexpr, TRANSPOSED: gl.constexpr) -> gl.tensor:
    """The image of a tile of zeros in LAYOUT, or of its transpose. Its layout tells which runs each lane needs."""
    ROWS: gl.constexpr = IMAGE.rows
    COLUMNS: gl.constexpr = IMAGE.columns
    if TRANSPOSED:
        return _as_image(gl.zeros((COLUMNS, ROWS), gl.uint8, LAYOUT).permute(1, 0), IMAGE)
    else:
        return _as_image(gl.zeros((ROWS, COLUMNS), gl.uint8, LAYOUT), IMAGE)


@gluon.jit
def to_tile(runs: gl.tensor, IMAGE: gl.constexpr, LAYOUT: gl.constexpr, TRANSPOSED: gl.constexpr) -> gl.tensor:
    """From runs in the layout of that `model`."""
    tile = _as_tile(runs, IMAGE)
    return gl.convert_layout(tile.permute(1, 0) if TRANSPOSED else tile, LAYOUT, assert_trivial=True)
