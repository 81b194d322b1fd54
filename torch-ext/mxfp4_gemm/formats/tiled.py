"""The tiled layout, which Hopper's kernel reads. `gemm/addresses.py` has its offsets.

A tile is 64 rows by four blocks, padded with zeros, and a tensor row holds all the tiles of 64 rows. In the scales,
those rows' row scales follow. A row scale is the row's largest scale byte, rounded up to an even one. The FP8 routes
divide the row by it, to bring its values into FP8's range.
"""

import torch

from .mxfp4 import BLOCK, BLOCK_BYTES, NAN_SCALE, Pair
from .shuffled import reorder
from .sizes import cdiv, round_up

TILE_ROWS = 64
TILE_BLOCKS = 4
TILE_K = TILE_BLOCKS * BLOCK
_MAGNITUDE_BITS = 0x77  # of a byte's two elements
# How many binades below its row scale a scale may lie for the block to be normal numbers of each type.
# Subnormals would be exact too, but the tensor cores keep fewer bits of the sums beside them.
_E5M2_SPAN, _E4M3_SPAN = 26, 11
_SHARED_SCALES = range(64, 161)  # with these, sums stay well inside bf16's range whatever x is divided by
_LEAST_FP16_SCALE = 104  # at which 0.5 is fp16's smallest subnormal
_LARGEST_SMALL_SCALE = 128


def _transpose_nibbles(data: torch.Tensor, dimensions: tuple[int, ...], order: tuple[int, ...]) -> torch.Tensor:
    nibbles = torch.stack([data & 15, data >> 4], dim=-1)
    pairs = nibbles.view(-1, *dimensions).permute(0, *order).reshape(*data.shape, 2)
    return pairs[..., 0] | pairs[..., 1] << 4


def _tile(matrix: torch.Tensor, width: int) -> torch.Tensor:
    """`width` is a tile's, in bytes."""
    rows, columns = round_up(matrix.shape[0], TILE_ROWS), round_up(matrix.shape[1], width)
    padded = matrix.new_zeros((rows, columns))
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    tiles = reorder(padded, (rows // TILE_ROWS, TILE_ROWS, columns // width, width), (0, 2, 1, 3))
    return tiles.view(rows // TILE_ROWS, columns * TILE_ROWS)


def _untile(tiles: torch.Tensor, width: int, rows: int, columns: int) -> torch.Tensor:
    groups, runs = tiles.shape[0], tiles.shape[1] // (TILE_ROWS * width)
    padded = reorder(tiles, (groups, runs, TILE_ROWS, width), (0, 2, 1, 3)).view(groups * TILE_ROWS, runs * width)
    return padded[:rows, :columns]


def _row_ranges(data: torch.Tensor, scales: torch.Tensor) -> Pair:
    """Each row's row scale and lowest scale. A block of zeros is exact at any scale, so it counts for neither."""
    empty = (data & _MAGNITUDE_BITS).unflatten(1, (scales.shape[1], BLOCK_BYTES)).amax(2) == 0
    largest = scales.masked_fill(empty, 0).amax(1, keepdim=True).clamp(max=NAN_SCALE - 1)
    return largest + (largest & 1), scales.masked_fill(empty, NAN_SCALE).amin(1, keepdim=True)


def shapes(n: int, k: int) -> tuple[tuple[int, int], tuple[int, int]]:
    rows, blocks = cdiv(n, TILE_ROWS), round_up(k // BLOCK, TILE_BLOCKS)
    return (rows, TILE_ROWS * BLOCK_BYTES * blocks), (rows, TILE_ROWS * (blocks + 1))


def pack(data: torch.Tensor, scales: torch.Tensor) -> Pair:
    """Also moves a block's element 8i + 2q + h to nibble 4h + i of word q, where a Hopper thread wants it."""
    tiles = _tile(_transpose_nibbles(data, (4, 4, 2), (2, 3, 1)), TILE_K // 2)
    return tiles, torch.cat([_tile(scales, TILE_BLOCKS), _tile(_row_ranges(data, scales)[0], 1)], dim=1)


def unpack(data: torch.Tensor, scales: torch.Tensor, n: int, k: int) -> Pair:
    plain = _transpose_nibbles(_untile(data, TILE_K // 2, n, k // 2), (4, 2, 4), (3, 1, 2))
    return plain, _untile(scales[:, :-TILE_ROWS], TILE_BLOCKS, n, k // BLOCK).contiguous()


def inspect(pieces: list[Pair]) -> dict[str, int]:
    """What a weight's scales allow, as fields of `WeightInfo`. `pieces` are runs of its plain rows."""
    row_scales, lowest = (torch.cat(parts).int() for parts in zip(*(_row_ranges(*p) for p in pieces), strict=True))
    largest, least = max(int(scales.max()) for _, scales in pieces), int(lowest.min())
    shared, span = int(row_scales.max()), int((row_scales - lowest).max())
    small = largest <= _LARGEST_SMALL_SCALE
    e5m2, e4m3 = (largest < NAN_SCALE and span <= most for most in (_E5M2_SPAN, _E4M3_SPAN))
    return {
        "small_scales": int(small),
        "fits_fp16": int(small and least >= _LEAST_FP16_SCALE),
        "fits_e5m2": int(e5m2),
        "fits_e4m3": int(e4m3),
        "shares_scale": int(e4m3 and shared in _SHARED_SCALES and shared - least <= _E4M3_SPAN),
        "largest_row_scale": shared * e4m3,
    }
