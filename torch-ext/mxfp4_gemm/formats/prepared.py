"""The layouts in which a weight can lie, and the way into and out of each. Only the plain one is a stored format."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from . import shuffled, tiled
from .kind import WeightKind
from .mxfp4 import BLOCK, Pair
from .sizes import cdiv, round_up

_CHUNK_BYTES = 1 << 24  # that are rearranged at a time


class Layout(NamedTuple):
    """One order of a weight's bytes."""

    name: str  # in tuning tables, and in `gemm/addresses.py`
    shapes: Callable[[int, int], tuple[tuple[int, int], tuple[int, int]]]  # of the data and the scales, by N and K
    # Takes runs of plain rows, so that its temporaries stay small. It may add to the kind what it sees of the scales.
    pack: Callable[[list[Pair], WeightKind], tuple[list[Pair], WeightKind]]
    unpack: Callable[[torch.Tensor, torch.Tensor, WeightKind], Pair]  # one matrix
    fits: Callable[[int, int], bool] = lambda n, k: True
    row_unit: int = 1  # rows that lie together, and to which a matrix is padded
    when_ordinary: Mapping[str, int] = {}  # what `pack` adds to the kind of ordinary weights
    private: bool = False  # only `prepare_weight` writes it, and only a backend that declares it reads it


PLAIN = Layout(
    name="plain",
    shapes=lambda n, k: ((n, k // 2), (n, k // BLOCK)),
    pack=lambda pieces, kind: (pieces, kind),
    unpack=lambda data, scales, kind: (data.clone(), scales.clone()),
)
SHUFFLED = Layout(
    name="shuffled",
    shapes=shuffled.shapes,
    pack=shuffled.pack,
    unpack=shuffled.unpack,
    fits=shuffled.fits,
    row_unit=shuffled.SCALE_GROUP,
)
TILED, TILED_128 = (
    Layout(
        name=name,
        shapes=tiled.shapes,
        pack=functools.partial(tiled.pack, run=run),
        unpack=functools.partial(tiled.unpack, run=run),
        row_unit=tiled.TILE_ROWS,
        when_ordinary=tiled.WHEN_ORDINARY,
        private=True,
    )
    for name, run in (("tiled", BLOCK), ("tiled128", tiled.TILE_K))
)
LAYOUTS = (PLAIN, SHUFFLED, TILED, TILED_128)
BY_NAME = {layout.name: layout for layout in LAYOUTS}


def pack(data: torch.Tensor, scales: torch.Tensor, layout: Layout) -> tuple[torch.Tensor, torch.Tensor, WeightKind]:
    """A copy of plain uint8 `data` (..., N, K/2) and `scales`, in `layout` if their shape allows it."""
    *leading, n, columns = data.shape
    if layout is PLAIN or not data.numel() or not layout.fits(n, 2 * columns):
        dense = torch.contiguous_format
        return data.clone(memory_format=dense), scales.clone(memory_format=dense), WeightKind(n=n, k=2 * columns)
    step = round_up(cdiv(_CHUNK_BYTES, columns), shuffled.SCALE_ROW_PADDING)
    # Matrices that need no padding lie as one tall matrix would, so that many small ones take few steps.
    as_one = not leading or (n % layout.row_unit == 0 and data.is_contiguous())
    matrices = [(data.flatten(0, -2), scales.flatten(0, -2))] if as_one else zip(data, scales, strict=True)
    pieces = [piece for pair in matrices for piece in zip(*(part.split(step) for part in pair), strict=True)]
    packed, kind = layout.pack(pieces, WeightKind(layout=LAYOUTS.index(layout), n=n, k=2 * columns))
    data, scales = (torch.cat(parts) for parts in zip(*packed, strict=True))
    return data.view(*leading, -1, data.shape[1]), scales.view(*leading, -1, scales.shape[1]), kind


def unpack(data: torch.Tensor, scales: torch.Tensor, kind: WeightKind) -> Pair:
    """New tensors in the plain layout."""
    layout = LAYOUTS[kind.layout]
    if layout is PLAIN or data.dim() == 2:
        return layout.unpack(data, scales, kind)
    matrices, exponents = zip(*(unpack(*pair, kind) for pair in zip(data, scales, strict=True)), strict=True)
    return torch.stack(matrices), torch.stack(exponents)
