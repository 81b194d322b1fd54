"""aiter's shuffled layouts, each beside its inverse. `gemm/addresses.py` has the kernels' readers.

A shuffle reorders bytes within a group of consecutive rows: 16 rows of data, or 32 rows of scales.
"""

import torch

from .format import UNIT_SCALE

DATA_GROUP = 16
SCALE_GROUP = 32
SCALE_COLUMN_PADDING = 8
SCALE_ROW_PADDING = 256
TILE_ROWS = 64
TILE_BLOCKS = 4


def cdiv(value: int, step: int) -> int:
    return (value + step - 1) // step


def round_up(value: int, step: int) -> int:
    return cdiv(value, step) * step


def shuffled_scales_shape(rows: int, columns: int) -> tuple[int, int]:
    return round_up(rows, SCALE_ROW_PADDING), round_up(columns, SCALE_COLUMN_PADDING)


def _reorder(source: torch.Tensor, dimensions: tuple[int, ...], order: tuple[int, ...]) -> torch.Tensor:
    return source.reshape(dimensions).permute(order).clone(memory_format=torch.contiguous_format)


def shuffle_data(data: torch.Tensor) -> torch.Tensor:
    """(..., N, K/2) bytes, so that each run of 256 holds one block of 16 rows."""
    groups = data.shape[:-1].numel() // DATA_GROUP
    return _reorder(data, (groups, DATA_GROUP, data.shape[-1] // 16, 16), (0, 2, 1, 3)).view(data.shape)


def unshuffle_data(shuffled: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return _reorder(shuffled, (rows // DATA_GROUP, columns // 16, DATA_GROUP, 16), (0, 2, 1, 3)).view(rows, columns)


def shuffle_scales(scales: torch.Tensor) -> torch.Tensor:
    """(N, K/32) bytes, padded, so that each run of 256 holds 8 columns of 32 rows."""
    rows, columns = shuffled_scales_shape(*scales.shape)
    padded = scales.new_full((rows, columns), UNIT_SCALE)
    padded[: scales.shape[0], : scales.shape[1]] = scales
    return _reorder(padded, (rows // SCALE_GROUP, 2, 16, columns // 8, 2, 4), (0, 3, 5, 2, 4, 1)).view(rows, columns)


def unshuffle_scales(shuffled: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """The first `rows` and `columns`, from whole groups."""
    runs = cdiv(columns, SCALE_COLUMN_PADDING)
    groups = shuffled.numel() // (256 * runs)
    plain = _reorder(shuffled, (groups, runs, 4, 16, 2, 2), (0, 5, 3, 1, 4, 2))
    return plain.view(groups * SCALE_GROUP, runs * 8)[:rows, :columns]


def _transpose_nibbles(data: torch.Tensor, dimensions: tuple[int, ...], order: tuple[int, ...]) -> torch.Tensor:
    nibbles = torch.stack([data & 15, data >> 4], dim=-1)
    pairs = nibbles.view(-1, *dimensions).permute(0, *order).reshape(*data.shape, 2)
    return pairs[..., 0] | pairs[..., 1] << 4


def tile(matrix: torch.Tensor, width: int) -> torch.Tensor:
    """Data (`width` 64) or scales (4) in tiles of 64 rows by four blocks, padded with zeros. A row holds 64 rows."""
    rows, columns = round_up(matrix.shape[0], TILE_ROWS), round_up(matrix.shape[1], width)
    padded = matrix.new_zeros((rows, columns))
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    tiles = _reorder(padded, (rows // TILE_ROWS, TILE_ROWS, columns // width, width), (0, 2, 1, 3))
    return tiles.view(rows // TILE_ROWS, columns * TILE_ROWS)


def untile(tiles: torch.Tensor, width: int, rows: int, columns: int) -> torch.Tensor:
    groups, runs = tiles.shape[0], tiles.shape[1] // (TILE_ROWS * width)
    padded = _reorder(tiles, (groups, runs, TILE_ROWS, width), (0, 2, 1, 3)).view(groups * TILE_ROWS, runs * width)
    return padded[:rows, :columns]


def tile_data(data: torch.Tensor) -> torch.Tensor:
    """Also moves a block's element 8i + 2q + h to nibble 4h + i of word q, where a Hopper thread wants it."""
    return tile(_transpose_nibbles(data, (4, 4, 2), (2, 3, 1)), 16 * TILE_BLOCKS)


def untile_data(tiles: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return _transpose_nibbles(untile(tiles, 16 * TILE_BLOCKS, rows, columns), (4, 2, 4), (3, 1, 2))
