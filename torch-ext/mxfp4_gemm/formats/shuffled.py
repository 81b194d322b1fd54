"""aiter's shuffled layout, which gfx950's matrix instruction reads as it lies. `gemm/addresses.py` has its offsets.

A shuffle reorders the bytes within a group of consecutive rows: 16 rows of data, or 32 rows of scales. A shuffled
tensor either keeps its plain shape, or is viewed by group, with one tensor row for each group.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .kind import WeightKind
from .mxfp4 import BLOCK, BLOCK_BYTES, UNIT_SCALE, Pair
from .sizes import cdiv, round_up

DATA_GROUP = 16
SCALE_GROUP = 32
K_MULTIPLE = 64
SCALE_COLUMN_PADDING = 8
SCALE_ROW_PADDING = 256


class Piece(NamedTuple):
    """Views (matrices, rows, bytes) of some of a weight's rows: plain, and where they lie in another layout."""

    data: torch.Tensor
    scales: torch.Tensor
    packed_data: torch.Tensor
    packed_scales: torch.Tensor


def fits(n: int, k: int) -> bool:
    return n % DATA_GROUP == 0 and k % K_MULTIPLE == 0


def check_fits(name: str, shape: Sequence[int], n: int, k: int) -> None:
    if not fits(n, k):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, so N is {n} and K is {k}; the shuffled layout needs N to be a "
            f"multiple of {DATA_GROUP} and K of {K_MULTIPLE}. The plain layout takes any N"
        )


def scales_shape(rows: int, columns: int) -> tuple[int, int]:
    return round_up(rows, SCALE_ROW_PADDING), round_up(columns, SCALE_COLUMN_PADDING)


def pad(source: torch.Tensor, row_unit: int, column_unit: int, fill: int = 0) -> torch.Tensor:
    """A new contiguous tensor, whose last two sizes are multiples of the units."""
    *leading, rows, columns = source.shape
    padded = source.new_full((*leading, round_up(rows, row_unit), round_up(columns, column_unit)), fill)
    padded[..., :rows, :columns] = source
    return padded


def reorder(source: torch.Tensor, dimensions: tuple[int, ...], order: tuple[int, ...]) -> torch.Tensor:
    return source.reshape(dimensions).permute(order).clone(memory_format=torch.contiguous_format)


def shuffle_data(data: torch.Tensor) -> torch.Tensor:
    """(..., N, K/2) bytes, so that each run of 256 holds one block of 16 rows."""
    dimensions = data.shape[:-1].numel() // DATA_GROUP, DATA_GROUP, data.shape[-1] // BLOCK_BYTES, BLOCK_BYTES
    return reorder(data, dimensions, (0, 2, 1, 3)).view(data.shape)


def unshuffle_data(shuffled: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    dimensions = rows // DATA_GROUP, columns // BLOCK_BYTES, DATA_GROUP, BLOCK_BYTES
    return reorder(shuffled, dimensions, (0, 2, 1, 3)).view(rows, columns)


def shuffle_scales(scales: torch.Tensor, row_padding: int = SCALE_ROW_PADDING) -> torch.Tensor:
    """(..., N, K/32) bytes, padded, so that each run of 256 holds 8 columns of 32 rows."""
    padded = pad(scales, row_padding, SCALE_COLUMN_PADDING, UNIT_SCALE)
    dimensions = padded.shape[:-1].numel() // SCALE_GROUP, 2, 16, padded.shape[-1] // 8, 2, 4
    return reorder(padded, dimensions, (0, 3, 5, 2, 4, 1)).view(padded.shape)


def unshuffle_scales(shuffled: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """The first `rows` and `columns`, from whole groups."""
    runs = cdiv(columns, SCALE_COLUMN_PADDING)
    groups = shuffled.numel() // (SCALE_GROUP * SCALE_COLUMN_PADDING * runs)
    plain = reorder(shuffled, (groups, runs, 4, 16, 2, 2), (0, 5, 3, 1, 4, 2))
    return plain.view(groups * SCALE_GROUP, runs * SCALE_COLUMN_PADDING)[:rows, :columns]


def shapes(n: int, k: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of data and scales that are viewed by group, with no more padding than fills the last group."""
    scale_bytes = SCALE_GROUP * round_up(k // BLOCK, SCALE_COLUMN_PADDING)
    return (n // DATA_GROUP, DATA_GROUP * k // 2), (cdiv(n, SCALE_GROUP), scale_bytes)


def pack_scales(scales: torch.Tensor) -> torch.Tensor:
    """Shuffled, in the shape that `shapes` gives."""
    return shuffle_scales(scales, SCALE_GROUP).unflatten(-2, (-1, SCALE_GROUP)).flatten(-2)


def pack(pieces: list[Piece], packed_scales: torch.Tensor, kind: WeightKind) -> WeightKind:
    for piece in pieces:
        piece.packed_data[:] = shuffle_data(piece.data).view_as(piece.packed_data)
        piece.packed_scales[:] = pack_scales(piece.scales)
    return kind


def unpack(data: torch.Tensor, scales: torch.Tensor, kind: WeightKind) -> Pair:
    leading, blocks = data.shape[:-2], kind.k // BLOCK
    data = unshuffle_data(data, leading.numel() * kind.n, kind.k // 2).view(*leading, kind.n, -1)
    scales = unshuffle_scales(scales, scales.shape[:-1].numel() * SCALE_GROUP, blocks).view(*leading, -1, blocks)
    return data, scales[..., : kind.n, :]
