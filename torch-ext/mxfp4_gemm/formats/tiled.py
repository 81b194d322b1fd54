"""The tiled and the tiled128 layout, which 16-bit main loops read. `gemm/addresses.py` has their offsets.

A tile is 64 rows by four blocks, padded with zeros, and a tensor row holds all the tiles of 64 rows. The four quarters
of each run of elements are interleaved, so that nibble i of any 16 bits comes from quarter i. The two layouts differ
only in that run: a block when tiled, and a tile's four blocks in tiled128.

Three things follow the scales' tiles. Kernels read them, so that they need not be compiled for a weight's values.

- A summary of 16 bytes: the matrix's shared scale, which is its largest row scale; whether any row's cuBLAS scale is
  another; whether any row is wide; and whether one of these 64 is. A wide row is not exact in e4m3 under any scale.
- Each row's cuBLAS scale, under which it is expanded to e4m3 for cuBLAS: the shared one where that is exact, and
  otherwise its row scale.
- Each row's row scale: its largest scale byte, rounded up to an even one. The main kernel divides the row by it, to
  bring its values into the range of e5m2 or fp16.

the tiled128 layout has no cuBLAS scales, and gives each row scale 16 bits: see `gemm/portable/nvidia.py`.
"""

import torch

from . import signs
from .kind import WeightKind
from .mxfp4 import BLOCK, BLOCK_BYTES, NAN_SCALE, Pair
from .shuffled import reorder
from .sizes import cdiv, round_up

TILE_ROWS = 64
TILE_BLOCKS = 4
TILE_K = TILE_BLOCKS * BLOCK
WHEN_ORDINARY = {"moderate_scales": 1, "fits_fp16": 1, "fits_e5m2": 1, "fits_cublas": 1, "mixed_signs": 1}
_MAGNITUDE_BITS = 0x77  # of a byte's two elements
_QUARTERS, _SUMMARY_BYTES = 4, 16
_TRAILER_BYTES = _SUMMARY_BYTES + 2 * TILE_ROWS
# How many binades below its row scale a scale may lie for the block to be exact in each type. In FP8 it is then normal
# numbers too: the tensor cores keep fewer bits of the sums beside subnormals.
_E5M2_SPAN, _E4M3_SPAN, _FP16_SPAN = 26, 11, 24
_LEAST_CUBLAS_SCALE = 64  # with which cuBLAS's sums and factors stay far inside fp32's range, whatever x is
# With these, one multiplication decodes a block to normal bf16 numbers: see `gemm/bit_decode.py`.
_MODERATE_SCALES = range(9, 136)
# That decode reads this scale as infinity, which would make NaN of a block of zeros. It is stored as the NaN scale,
# which moderate weights never have, and which that decode reads as a number.
_UNREADABLE_SCALE = _MODERATE_SCALES.stop


def _transpose_nibbles(data: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    nibbles = torch.stack([data & 15, data >> 4], dim=-1)
    pairs = nibbles.view(-1, rows, columns).mT.reshape(*data.shape, 2)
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
    """Each row's largest and lowest scale. A block of zeros is exact at any scale, so it counts for neither."""
    empty = (data & _MAGNITUDE_BITS).unflatten(1, (scales.shape[1], BLOCK_BYTES)).amax(2) == 0
    largest, lowest = scales.masked_fill(empty, 0).amax(1), scales.masked_fill(empty, NAN_SCALE).amin(1)
    return largest[:, None].int(), lowest[:, None].int()


def _trailer(row_scales: torch.Tensor, lowest: torch.Tensor, shared: int, least: int, any_wide: bool) -> torch.Tensor:
    cublas_scales = torch.where(lowest >= shared - _E4M3_SPAN, shared, row_scales)
    wide_here = _tile(row_scales - lowest > _E4M3_SPAN, 1).any(1)
    summary = row_scales.new_zeros((len(wide_here), _SUMMARY_BYTES))
    summary[:, :3] = summary.new_tensor([shared, least < shared - _E4M3_SPAN, any_wide])
    summary[:, 3] = wide_here
    return torch.cat([summary, _tile(cublas_scales, 1), _tile(row_scales, 1)], dim=1).to(torch.uint8)


def shapes(n: int, k: int) -> tuple[tuple[int, int], tuple[int, int]]:
    rows, blocks = cdiv(n, TILE_ROWS), round_up(k // BLOCK, TILE_BLOCKS)
    return (rows, TILE_ROWS * BLOCK_BYTES * blocks), (rows, TILE_ROWS * blocks + _TRAILER_BYTES)


def pack(pieces: list[Pair], kind: WeightKind, run: int) -> tuple[list[Pair], WeightKind]:
    largest, lowest = (torch.cat(parts) for parts in zip(*(_row_ranges(*piece) for piece in pieces), strict=True))
    row_scales = (largest.clamp(max=NAN_SCALE - 1) + 1) // 2 * 2
    shared, least, span = int(row_scales.max()), int(lowest.min()), int((row_scales - lowest).max())
    if not any((scales == NAN_SCALE).any() for _, scales in pieces):
        moderate = least >= _MODERATE_SCALES.start and int(largest.max()) < _MODERATE_SCALES.stop
        kind = kind._replace(
            moderate_scales=int(moderate),
            fits_fp16=int(span <= _FP16_SPAN),
            fits_e5m2=int(span <= _E5M2_SPAN),
            fits_cublas=int(moderate and least >= _LEAST_CUBLAS_SCALE),
            mixed_signs=int(torch.stack([signs.are_mixed(data) for data, _ in pieces]).all()),
        )
    packed, heights = [], [len(data) for data, _ in pieces]
    for (data, scales), *ranges in zip(pieces, row_scales.split(heights), lowest.split(heights), strict=True):
        if kind.moderate_scales:
            scales = scales.masked_fill(scales == _UNREADABLE_SCALE, NAN_SCALE)
        trailer = _trailer(ranges[0], ranges[1], shared, least, span > _E4M3_SPAN)
        if run == TILE_K:
            trailer[:, _SUMMARY_BYTES:] = _tile(ranges[0].to(torch.int16).view(torch.uint8), 2)
        tiles = _transpose_nibbles(_tile(data, TILE_K // 2), _QUARTERS, run // _QUARTERS)
        packed.append((tiles, torch.cat([_tile(scales, TILE_BLOCKS), trailer], dim=1)))
    return packed, kind


def unpack(data: torch.Tensor, scales: torch.Tensor, kind: WeightKind, run: int) -> Pair:
    scales = _untile(scales[:, :-_TRAILER_BYTES], TILE_BLOCKS, kind.n, kind.k // BLOCK).contiguous()
    if kind.moderate_scales:
        scales.masked_fill_(scales == NAN_SCALE, _UNREADABLE_SCALE)
    data = _transpose_nibbles(data, run // _QUARTERS, _QUARTERS)
    return _untile(data, TILE_K // 2, kind.n, kind.k // 2).contiguous(), scales
