"""Where an element lies, in the plain layout and in the shuffled ones that `layouts.py` writes.

A LAYOUT is a `problem.Layout`. Offsets take the type of their indices, so int64 indices give 64-bit offsets.
These functions are elementwise, so Gluon kernels call them too.
"""

import triton
import triton.language as tl


@triton.jit
def element(matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Pointers into a `plan.Strided`."""
    return matrix.pointer + (rows * matrix.row_stride + columns * matrix.column_stride)


@triton.jit
def within_group(place: tl.tensor, column_stride: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """The offset of byte `place` of a shuffled group, from the group's start."""
    if LAYOUT.fold:
        return place // LAYOUT.fold * LAYOUT.fold_stride + place % LAYOUT.fold * column_stride
    else:
        return place * column_stride


@triton.jit
def data_offsets(rows: tl.tensor, columns: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """`columns` counts bytes."""
    if LAYOUT.shuffled:
        place = columns // 16 * 256 + rows % 16 * 16 + columns % 16
        return rows // 16 * LAYOUT.row_stride + within_group(place, LAYOUT.column_stride, LAYOUT)
    elif LAYOUT.tiled:
        return rows // 64 * LAYOUT.row_stride + columns // 64 * 4096 + rows % 64 * 64 + columns % 64
    else:
        return rows * LAYOUT.row_stride + columns * LAYOUT.column_stride


@triton.jit
def strided_scale_offsets(
    rows: tl.tensor, blocks: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """For scales whose strides are not compiled in."""
    if LAYOUT.shuffled:
        place = blocks // 8 * 256 + blocks % 4 * 64 + blocks % 8 // 4 * 2 + (rows % 16 * 4 + rows % 32 // 16)
        return rows // 32 * row_stride + within_group(place, column_stride, LAYOUT)
    elif LAYOUT.tiled:
        return rows // 64 * row_stride + blocks // 4 * 256 + rows % 64 * 4 + blocks % 4
    else:
        return rows * row_stride + blocks * column_stride


@triton.jit
def scale_offsets(rows: tl.tensor, blocks: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return strided_scale_offsets(rows, blocks, LAYOUT.row_stride, LAYOUT.column_stride, LAYOUT)


@triton.jit
def top_offsets(rows: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """In tiled scales, each 64 rows end with their tops: see `storage.py`."""
    return (rows // 64 + 1) * LAYOUT.row_stride - 64 + rows % 64


@triton.jit
def grouped_tile(
    tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row and column, in an order that walks GROUP rows at a time so that neighbours share operands."""
    first = tile // (GROUP * tiles_n) * GROUP
    height = tl.minimum(tiles_m - first, GROUP)
    place = tile % (GROUP * tiles_n)
    return first + place % height, place // height
