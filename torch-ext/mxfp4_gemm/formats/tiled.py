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
from .shuffled import Piece, pad
from .sizes import cdiv, round_up

TILE_ROWS = 64
TILE_BLOCKS = 4
TILE_K = TILE_BLOCKS * BLOCK
WHEN_ORDINARY = {"moderate_scales": 1, "fits_fp16": 1, "fits_e5m2": 1, "fits_cublas": 1, "mixed_signs": 1}
# A 64-bit word as 4 x 4 nibbles is transposed by two swaps: of the bits under a mask with those a distance above them.
_SWAPS = (0x0000F0F00000F0F0, 12), (0x00000000FF00FF00, 24)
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


def _transpose_nibbles(data: torch.Tensor) -> torch.Tensor:
    """In place."""
    words = data.view(torch.int64)
    for mask, distance in _SWAPS:
        words ^= (words >> distance).bitwise_xor_(words).bitwise_and_(mask).mul_(1 + (1 << distance))
    return data


def _by_tile(padded: torch.Tensor, width: int) -> torch.Tensor:
    """A view (..., rows of tiles, tiles, 64, width) of padded plain matrices."""
    return padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, TILE_ROWS)).transpose(-3, -2)


def _by_quarter(padded: torch.Tensor, run: int) -> torch.Tensor:
    """Padded plain data, viewed as 16 bits of each quarter in turn. `_transpose_nibbles` makes tiles of that."""
    return _by_tile(padded, TILE_K // 2).view(torch.int16).unflatten(-1, (TILE_K // run, _QUARTERS, -1)).mT


def _pack_piece(piece: Piece, run: int) -> tuple[torch.Tensor, ...]:
    """Writes its tiles. Gives each row's largest and lowest scale, the top scale byte, and whether signs are mixed."""
    data, scales = pad(piece.data, TILE_ROWS, TILE_K // 2), pad(piece.scales, TILE_ROWS, TILE_BLOCKS)
    quarters, scale_tiles = _by_quarter(data, run), _by_tile(scales, TILE_BLOCKS)
    piece.packed_data.view(torch.int16).view_as(quarters).copy_(quarters)
    _transpose_nibbles(piece.packed_data)
    piece.packed_scales[..., :-_TRAILER_BYTES].view_as(scale_tiles).copy_(scale_tiles)
    words = data[:, : piece.data.shape[1], : piece.data.shape[2]].view(torch.int64)
    # A block of zeros is exact at any scale, so it counts for neither end of its row's range.
    empty = (words[..., 0::2] | words[..., 1::2]).bitwise_and_(signs.MAGNITUDE_BITS) == 0
    largest, lowest = piece.scales.masked_fill(empty, 0).amax(2), piece.scales.masked_fill(empty, NAN_SCALE).amin(2)
    return largest.flatten(), lowest.flatten(), scales.max()[None], signs.are_mixed(words)[None]


def _by_group(values: torch.Tensor) -> torch.Tensor:
    """A value for each row (..., N), padded to (..., rows of tiles, 64)."""
    return pad(values[..., None], TILE_ROWS, 1).view(*values.shape[:-1], -1, TILE_ROWS)


def shapes(n: int, k: int) -> tuple[tuple[int, int], tuple[int, int]]:
    rows, blocks = cdiv(n, TILE_ROWS), round_up(k // BLOCK, TILE_BLOCKS)
    return (rows, TILE_ROWS * BLOCK_BYTES * blocks), (rows, TILE_ROWS * blocks + _TRAILER_BYTES)


def pack(pieces: list[Piece], packed_scales: torch.Tensor, kind: WeightKind, run: int) -> WeightKind:
    largest, lowest, tops, mixed = map(torch.cat, zip(*(_pack_piece(piece, run) for piece in pieces), strict=True))
    largest, lowest = (ends.short().view(*packed_scales.shape[:-2], kind.n) for ends in (largest, lowest))
    row_scales = (largest.clamp(max=NAN_SCALE - 1) + 1) // 2 * 2
    spans = row_scales - lowest
    extremes = row_scales.max(), largest.max(), lowest.min(), spans.max(), tops.max(), mixed.min()
    shared, most, least, span, top, all_mixed = torch.stack(extremes).tolist()  # the only wait for the device
    if top != NAN_SCALE:
        moderate = least >= _MODERATE_SCALES.start and most < _MODERATE_SCALES.stop
        kind = kind._replace(
            moderate_scales=int(moderate),
            fits_fp16=int(span <= _FP16_SPAN),
            fits_e5m2=int(span <= _E5M2_SPAN),
            fits_cublas=int(moderate and least >= _LEAST_CUBLAS_SCALE),
            mixed_signs=all_mixed,
        )
    if kind.moderate_scales and top >= _UNREADABLE_SCALE:
        for tiles in (piece.packed_scales[..., :-_TRAILER_BYTES] for piece in pieces):
            tiles.masked_fill_(tiles == _UNREADABLE_SCALE, NAN_SCALE)
    summary, by_row = packed_scales[..., -_TRAILER_BYTES:].tensor_split([_SUMMARY_BYTES], -1)
    summary.zero_()
    summary[..., 0], summary[..., 1], summary[..., 2] = shared, least < shared - _E4M3_SPAN, span > _E4M3_SPAN
    summary[..., 3] = _by_group(spans > _E4M3_SPAN).any(-1)
    if run == TILE_K:
        by_row[:] = _by_group(row_scales).view(torch.uint8)
    else:
        by_row[..., :TILE_ROWS] = _by_group(row_scales.masked_fill(lowest >= shared - _E4M3_SPAN, shared))
        by_row[..., TILE_ROWS:] = _by_group(row_scales)
    return kind


def unpack(data: torch.Tensor, scales: torch.Tensor, kind: WeightKind, run: int) -> Pair:
    rows, blocks = round_up(kind.n, TILE_ROWS), round_up(kind.k // BLOCK, TILE_BLOCKS)
    plain, plain_scales = (data.new_empty((*data.shape[:-2], rows, width)) for width in (blocks * BLOCK_BYTES, blocks))
    quarters, scale_tiles = _by_quarter(plain, run), _by_tile(plain_scales, TILE_BLOCKS)
    quarters.copy_(_transpose_nibbles(data.clone()).view(torch.int16).view_as(quarters))
    scale_tiles.copy_(scales[..., :-_TRAILER_BYTES].view_as(scale_tiles))
    if kind.moderate_scales:
        plain_scales.masked_fill_(plain_scales == NAN_SCALE, _UNREADABLE_SCALE)
    return plain[..., : kind.n, : kind.k // 2], plain_scales[..., : kind.n, : kind.k // BLOCK]
