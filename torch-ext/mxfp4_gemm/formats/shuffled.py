"""aiter's shuffled layout, which gfx950's matrix instruction reads as it lies. `gemm/addresses.py` has its offsets.

A shuffle reorders the bytes within a group of consecutive rows: 16 rows of data, or 32 rows of scales. A shuffled
tensor either keeps its plain shape, or is viewed by group, with one tensor row for each group.
"""

from collections.abc import Sequence

import torch

from .kind import WeightKind
from .mxfp4 import BLOCK, BLOCK_BYTES, UNIT_SCALE, Pair
from .sizes import cdiv, round_up

DATA_GROUP = 16
SCALE_GROUP = 32
K_MULTIPLE = 64
SCALE_COLUMN_PADDING = 8
SCALE_ROW_PADDING = 256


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


def reorder(source: torch.Tensor, dimensions: tuple[int, ...], order: tuple[int, ...]) -> torch.Tensor:
    return source.reshape(dimensions).permute(order).clone(memory_format=torch.contiguous_format)


def shuffle_data(data: torch.Tensor) -> torch.Tensor:
    """(..., N, K/2) bytes, so that each run of 256 holds one block of 16 rows."""
    dimensions = data.shape[:-1].numel() // DATA_GROUP, DATA_GROUP, data.shape[-1] // BLOCK_BYTES, BLOCK_BYTES
    return reorder(data, dimensions, (0, 2, 1, 3)).view(data.shape)


def unshuffle_data(shuffled: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    dimensions = rows // DATA_GROUP, columns // BLOCK_BYTES, DATA_GROUP, BLOCK_BYTES
    return reorder(shuffled, dimensions, (0, 2, 1, 3)).view(rows, columns)


def shuffle_scales(scales: torch.Tensor) -> torch.Tensor:
    """(N, K/32) bytes, padded, so that each run of 256 holds 8 columns of 32 rows."""
    rows, columns = scales_shape(*scales.shape)
    padded = scales.new_full((rows, columns), UNIT_SCALE)
    padded[: scales.shape[0], : scales.shape[1]] = scales
    return reorder(padded, (rows // SCALE_GROUP, 2, 16, columns // 8, 2, 4), (0, 3, 5, 2, 4, 1)).view(rows, columns)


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
    _, (groups, scale_bytes) = shapes(len(scales), BLOCK * scales.shape[1])
    return shuffle_scales(scales).view(-1, scale_bytes)[:groups]


def _pack_rows(data: torch.Tensor, scales: torch.Tensor) -> Pair:
    data_shape, _ = shapes(len(data), 2 * data.shape[1])
    return shuffle_data(data).view(data_shape), pack_scales(scales)


def pack(pieces: list[Pair], kind: WeightKind) -> tuple[list[Pair], WeightKind]:
    return [_pack_rows(*piece) for piece in pieces], kind


def unpack(data: torch.Tensor, scales: torch.Tensor, kind: WeightKind) -> Pair:
    n, k = kind.n, kind.k
    return unshuffle_data(data, n, k // 2), unshuffle_scales(scales, n, k // BLOCK).contiguous()
