"""How a prepared weight lies in memory, and the way back to the plain layout. None of it is a stored format.

- "plain": as given.
- "grouped": shuffled and viewed as for the `_preshuffle` functions, for gfx950.
- "tiled": `layouts.tile`, for Hopper. Each 64 rows of scales end with those rows' tops. A row's top is its largest
  scale, rounded up to an even byte; it fixes the power of two by which the FP8 routes divide the row.
"""

from typing import NamedTuple

import torch

from . import layouts
from .format import BLOCK, NAN_SCALE
from .layouts import DATA_GROUP, SCALE_GROUP, TILE_BLOCKS, TILE_ROWS

Pair = tuple[torch.Tensor, torch.Tensor]
ARRANGEMENTS = ("plain", "grouped", "tiled")
_CHUNK = 1 << 24  # bytes that are rearranged at a time
# How many binades below its row's top a scale may lie for the block to be normal numbers of each type.
# Subnormals would be exact too, but the tensor cores keep fewer bits of the sums beside them.
_E5M2_SPAN, _E4M3_SPAN = 26, 11
_UNIFORM_TOPS = range(64, 161)  # with these, sums stay well inside bf16's range whatever x is divided by
_LEAST_FP16_SCALE = 104  # at which 0.5 is fp16's smallest subnormal


class Facts(NamedTuple):
    """All that is known of a prepared weight besides its two tensors. Integers, so that an op can take them."""

    arrangement: int  # an index into ARRANGEMENTS
    n: int
    k: int
    # What the scales allow, where they were inspected:
    small: int = 0  # none is above 2, so 2^126 times each is a bf16
    fp16: int = 0  # they are small, and every weight is exact in this type
    e5m2: int = 0  # every row is exact in this type
    e4m3: int = 0
    uniform: int = 0  # all rows are exact in e4m3 under one top
    top: int = 0  # the largest of the rows' tops, where e4m3 holds


def _pack_tiled(data: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Whole tiles of rows, then each row's top and lowest scale."""
    # A block of zeros is exact at any scale, and quantisers give it the lowest.
    empty = (data & 0x77).unflatten(1, (scales.shape[1], BLOCK // 2)).amax(2) == 0
    tops = (scales.masked_fill(empty, 0).amax(1, keepdim=True).clamp(max=254) + 1) & 254
    lowest = scales.masked_fill(empty, NAN_SCALE).amin(1, keepdim=True)
    tiled_scales = torch.cat([layouts.tile(scales, TILE_BLOCKS), layouts.tile(tops, 1)], dim=1)
    return layouts.tile_data(data), tiled_scales, tops.int(), lowest.int()


def pack(data: torch.Tensor, scales: torch.Tensor, arrangement: str) -> tuple[torch.Tensor, torch.Tensor, Facts]:
    """A copy of plain uint8 `data` (..., N, K/2) and `scales`, in `arrangement` if their shape allows it."""
    *leading, n, columns = data.shape
    k = 2 * columns
    if not data.numel() or (arrangement == "grouped" and (n % DATA_GROUP or k % 64)):
        arrangement = "plain"
    facts = Facts(ARRANGEMENTS.index(arrangement), n, k)
    if arrangement == "plain":
        dense = torch.contiguous_format
        return data.clone(memory_format=dense), scales.clone(memory_format=dense), facts

    step = layouts.round_up(layouts.cdiv(_CHUNK, columns), layouts.SCALE_ROW_PADDING)
    pieces: list[tuple[torch.Tensor, ...]] = []
    for matrix, exponents in zip(data if leading else [data], scales if leading else [scales], strict=True):
        for rows, row_scales in zip(matrix.split(step), exponents.split(step), strict=True):
            if arrangement == "tiled":
                pieces.append(_pack_tiled(rows, row_scales))
            else:
                shuffled = layouts.shuffle_scales(row_scales)[: layouts.round_up(len(rows), SCALE_GROUP)]
                groups = layouts.shuffle_data(rows).view(-1, DATA_GROUP * columns)
                pieces.append((groups, shuffled.view(-1, SCALE_GROUP * shuffled.shape[1])))
    packed, packed_scales, *inspected = (torch.cat(parts) for parts in zip(*pieces, strict=True))
    if inspected:
        tops, lowest = inspected
        largest, top, span = (int(values.max()) for values in (scales, tops, tops - lowest))
        small, least = largest <= 128, int(lowest.min())
        fp16 = small and least >= _LEAST_FP16_SCALE
        e5m2, e4m3 = (largest < NAN_SCALE and span <= most for most in (_E5M2_SPAN, _E4M3_SPAN))
        uniform = e4m3 and top in _UNIFORM_TOPS and top - least <= _E4M3_SPAN
        facts = Facts(*facts[:3], *map(int, (small, fp16, e5m2, e4m3, uniform, top * e4m3)))
    return packed.view(*leading, -1, packed.shape[1]), packed_scales.view(*leading, -1, packed_scales.shape[1]), facts


def unpack(data: torch.Tensor, scales: torch.Tensor, facts: Facts) -> Pair:
    """New tensors in the plain layout."""
    arrangement, n, k = ARRANGEMENTS[facts.arrangement], facts.n, facts.k
    if arrangement == "plain":
        return data.clone(), scales.clone()
    if data.dim() == 3:
        matrices, exponents = zip(*(unpack(*pair, facts) for pair in zip(data, scales, strict=True)), strict=True)
        return torch.stack(matrices), torch.stack(exponents)
    if arrangement == "grouped":
        return layouts.unshuffle_data(data, n, k // 2), layouts.unshuffle_scales(scales, n, k // BLOCK).contiguous()
    plain_scales = layouts.untile(scales[:, :-TILE_ROWS], TILE_BLOCKS, n, k // BLOCK)
    return layouts.untile_data(data, n, k // 2), plain_scales.contiguous()
