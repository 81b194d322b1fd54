"""The layouts in which a weight can lie, and the way into and out of each. Only the plain one is a stored format."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from . import shuffled, tiled
from .kind import WeightKind
from .mxfp4 import BLOCK, Pair
from .shuffled import Piece
from .sizes import cdiv, round_up

_CHUNK_BYTES = 1 << 24  # that are rearranged at a time


class Layout(NamedTuple):
    """One order of a weight's bytes."""

    name: str  # in tuning tables, and in `gemm/addresses.py`
    shapes: Callable[[int, int], tuple[tuple[int, int], tuple[int, int]]]  # of the data and the scales, by N and K
    # Fills in each piece. It is also given all the packed scales, and may add to the kind what it sees of the weight.
    pack: Callable[[list[Piece], torch.Tensor, WeightKind], WeightKind]
    unpack: Callable[[torch.Tensor, torch.Tensor, WeightKind], Pair]  # a matrix or a stack, in one step
    fits: Callable[[int, int], bool] = lambda n, k: True
    row_unit: int = 1  # rows that lie together, and to which a matrix is padded
    when_ordinary: Mapping[str, int] = {}  # what `pack` adds to the kind of ordinary weights
    private: bool = False  # only `prepare_weight` writes it, and only a backend that declares it reads it


PLAIN = Layout(
    name="plain",
    shapes=lambda n, k: ((n, k // 2), (n, k // BLOCK)),
    pack=lambda pieces, packed_scales, kind: kind,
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


def _pieces(plain: Pair, packed: Pair, layout: Layout) -> Iterator[Piece]:
    """In order: a few whole matrices at a time, or runs of a large one's rows."""
    parts, (n, columns) = [*plain, *packed], plain[0].shape[-2:]
    # Matrices that need no padding lie as one tall matrix would.
    if plain[0].dim() == 2 or (n % layout.row_unit == 0 and plain[0].is_contiguous()):
        parts = [part.flatten(0, -2)[None] for part in parts]
    matrices = cdiv(_CHUNK_BYTES, parts[2][0].numel())
    rows = round_up(cdiv(_CHUNK_BYTES, columns), shuffled.SCALE_ROW_PADDING)
    heights = rows, rows, *(height for height, _ in layout.shapes(rows, 2 * columns))
    for stacks in zip(*(part.split(matrices) for part in parts), strict=True):
        runs = (stack.split(height, 1) for stack, height in zip(stacks, heights, strict=True))
        yield from map(Piece, *runs)


def _empty(like: torch.Tensor, layout: Layout, kind: WeightKind) -> Pair:
    data, scales = (like.new_empty((*like.shape[:-2], *shape)) for shape in layout.shapes(kind.n, kind.k))
    return data, scales


def pack(data: torch.Tensor, scales: torch.Tensor, layout: Layout) -> tuple[torch.Tensor, torch.Tensor, WeightKind]:
    """A copy of plain uint8 `data` (..., N, K/2) and `scales`, in `layout` if their shape allows it."""
    n, columns = data.shape[-2:]
    if layout is PLAIN or not data.numel() or not layout.fits(n, 2 * columns):
        dense = torch.contiguous_format
        return data.clone(memory_format=dense), scales.clone(memory_format=dense), WeightKind(n=n, k=2 * columns)
    kind = WeightKind(layout=LAYOUTS.index(layout), n=n, k=2 * columns)
    packed = _empty(data, layout, kind)
    return *packed, layout.pack(list(_pieces((data, scales), packed, layout)), packed[1], kind)


def unpack(data: torch.Tensor, scales: torch.Tensor, kind: WeightKind) -> Pair:
    """New tensors in the plain layout."""
    layout = LAYOUTS[kind.layout]
    if layout is PLAIN:
        return layout.unpack(data, scales, kind)
    plain = _empty(data, PLAIN, kind)
    for piece in _pieces(plain, (data, scales), layout):
        rows = kind._replace(n=piece.data.shape[1])
        piece.data[:], piece.scales[:] = layout.unpack(piece.packed_data, piece.packed_scales, rows)
    return plain
