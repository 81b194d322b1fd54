"""Where an element lies, in each of the layouts that `formats/` writes.

An ADDRESSING is a `spec.problem.Addressing`. Offsets take the type of their indices, so int64 indices give 64-bit
offsets. These functions are elementwise, so Gluon kernels call them too.
"""

import triton
import triton.language as tl

BAND_ROWS = tl.constexpr(8)  # of tiles: see `banded_tile`


@triton.jit
def element(matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Pointers into a `plan.Strided`."""
    return matrix.pointer + (rows * matrix.row_stride + columns * matrix.column_stride)


@triton.jit
def within_group(place: tl.tensor, column_stride: tl.tensor, ADDRESSING: tl.constexpr) -> tl.tensor:
    """The offset of byte `place` of a shuffled group, from the group's start."""
    if ADDRESSING.fold:
        return place // ADDRESSING.fold * ADDRESSING.fold_stride + place % ADDRESSING.fold * column_stride
    else:
        return place * column_stride


@triton.jit
def stored_rows(rows: tl.tensor, ADDRESSING: tl.constexpr) -> tl.tensor:
    """Where the gate's rows and up's, which kernels take in turn, lie in a shuffled matrix."""
    RUN: tl.constexpr = ADDRESSING.gate_run
    return rows // 2 + (rows // (2 * RUN) + rows % 2) * RUN if RUN else rows


@triton.jit
def first_rows(groups: tl.tensor, HEIGHT: tl.constexpr, ADDRESSING: tl.constexpr) -> tl.tensor:
    """The first row of each group of HEIGHT that lie together, counted from a tile's corner."""
    return groups // 2 * (2 * HEIGHT) + groups % 2 if ADDRESSING.gate_run >= HEIGHT else groups * HEIGHT


@triton.jit
def data_offsets(rows: tl.tensor, columns: tl.tensor, ADDRESSING: tl.constexpr) -> tl.tensor:
    """`columns` counts bytes."""
    if ADDRESSING.layout == "shuffled":
        rows = stored_rows(rows, ADDRESSING)
        place = columns // 16 * 256 + rows % 16 * 16 + columns % 16
        return rows // 16 * ADDRESSING.row_stride + within_group(place, ADDRESSING.column_stride, ADDRESSING)
    elif ADDRESSING.layout == "tiled" or ADDRESSING.layout == "tiled128":
        return rows // 64 * ADDRESSING.row_stride + columns // 64 * 4096 + rows % 64 * 64 + columns % 64
    else:
        return rows * ADDRESSING.row_stride + columns * ADDRESSING.column_stride


@triton.jit
def strided_scale_offsets(
    rows: tl.tensor, blocks: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor, ADDRESSING: tl.constexpr
) -> tl.tensor:
    """For scales whose strides are not compiled in."""
    if ADDRESSING.layout == "shuffled":
        rows = stored_rows(rows, ADDRESSING)
        place = blocks // 8 * 256 + blocks % 4 * 64 + blocks % 8 // 4 * 2 + (rows % 16 * 4 + rows % 32 // 16)
        return rows // 32 * row_stride + within_group(place, column_stride, ADDRESSING)
    elif ADDRESSING.layout == "tiled" or ADDRESSING.layout == "tiled128":
        return rows // 64 * row_stride + blocks // 4 * 256 + rows % 64 * 4 + blocks % 4
    else:
        return rows * row_stride + blocks * column_stride


@triton.jit
def scale_offsets(rows: tl.tensor, blocks: tl.tensor, ADDRESSING: tl.constexpr) -> tl.tensor:
    return strided_scale_offsets(rows, blocks, ADDRESSING.row_stride, ADDRESSING.column_stride, ADDRESSING)


@triton.jit
def row_scale_offsets(rows: tl.tensor, ADDRESSING: tl.constexpr) -> tl.tensor:
    """In tiled scales, each 64 rows end with their row scales: see `formats/tiled.py`."""
    return (rows // 64 + 1) * ADDRESSING.row_stride - 64 + rows % 64


@triton.jit
def cublas_scale_offsets(rows: tl.tensor, ADDRESSING: tl.constexpr) -> tl.tensor:
    """Their cuBLAS scales come before those."""
    return row_scale_offsets(rows, ADDRESSING) - 64


@triton.jit
def summary_offset(row: tl.tensor, ADDRESSING: tl.constexpr) -> tl.tensor:
    """And before those the 16 bytes of their summary."""
    return (row // 64 + 1) * ADDRESSING.row_stride - (16 + 64 + 64)


@triton.jit
def banded_tile(
    tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row and column, in an order that walks a band of BAND rows at a time, so that L2 holds their x."""
    first = tile // (BAND * tiles_n) * BAND
    height = tl.minimum(tiles_m - first, BAND)
    place = tile % (BAND * tiles_n)
    return first + place % height, place // height
