"""The layouts in which a weight can lie, and the way into and out of each. Only the plain one is a stored format."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from . import shuffled, tiled
from .mxfp4 import BLOCK, Pair
from .sizes import cdiv, round_up

_CHUNK_BYTES = 1 << 24  # that are rearranged at a time


class Layout(NamedTuple):
    """One order of a weight's bytes. Its functions take one matrix of uint8, or whole groups of its rows."""

    name: str  # in tuning tables, and in `gemm/addresses.py`
    shapes: Callable[[int, int], tuple[tuple[int, int], tuple[int, int]]]  # of the data and the scales, by N and K
    pack: Callable[[torch.Tensor, torch.Tensor], Pair]
    unpack: Callable[[torch.Tensor, torch.Tensor, int, int], Pair]
    fits: Callable[[int, int], bool] = lambda n, k: True
    inspect: Callable[[list[Pair]], dict[str, int]] = lambda pieces: {}
    private: bool = False  # only `prepare_weight` writes it, and only the backend that declares it reads it


PLAIN = Layout(
    name="plain",
    shapes=lambda n, k: ((n, k // 2), (n, k // BLOCK)),
    pack=lambda data, scales: (data, scales),
    unpack=lambda data, scales, n, k: (data.clone(), scales.clone()),
)
SHUFFLED = Layout(
    name="shuffled", shapes=shuffled.shapes, pack=shuffled.pack, unpack=shuffled.unpack, fits=shuffled.fits
)
TILED = Layout(
    name="tiled", shapes=tiled.shapes, pack=tiled.pack, unpack=tiled.unpack, inspect=tiled.inspect, private=True
)
LAYOUTS = (PLAIN, SHUFFLED, TILED)
BY_NAME = {layout.name: layout for layout in LAYOUTS}


class WeightInfo(NamedTuple):
    """All that is known of a prepared weight besides its two tensors. Integers, so that a torch op can take them."""

    layout: int = 0  # an index into LAYOUTS
    n: int = 0
    k: int = 0
    # What the scales allow, where the layout inspects them:
    small_scales: int = 0  # none is above 2, so 2^126 times each is a bf16
    fits_fp16: int = 0  # they are small, and every weight is exact in this type
    fits_e5m2: int = 0  # every row is exact in this type, once divided by its row scale
    fits_e4m3: int = 0
    shares_scale: int = 0  # all rows are exact in e4m3 under the largest row scale
    largest_row_scale: int = 0  # where they fit e4m3


def pack(data: torch.Tensor, scales: torch.Tensor, layout: Layout) -> tuple[torch.Tensor, torch.Tensor, WeightInfo]:
    """A copy of plain uint8 `data` (..., N, K/2) and `scales`, in `layout` if their shape allows it."""
    *leading, n, columns = data.shape
    if layout is PLAIN or not data.numel() or not layout.fits(n, 2 * columns):
        dense = torch.contiguous_format
        return data.clone(memory_format=dense), scales.clone(memory_format=dense), WeightInfo(n=n, k=2 * columns)
    step = round_up(cdiv(_CHUNK_BYTES, columns), shuffled.SCALE_ROW_PADDING)
    matrices = zip(data, scales, strict=True) if leading else [(data, scales)]
    pieces = [piece for pair in matrices for piece in zip(*(part.split(step) for part in pair), strict=True)]
    data, scales = (torch.cat(parts) for parts in zip(*(layout.pack(*piece) for piece in pieces), strict=True))
    info = WeightInfo(layout=LAYOUTS.index(layout), n=n, k=2 * columns, **layout.inspect(pieces))
    return data.view(*leading, -1, data.shape[1]), scales.view(*leading, -1, scales.shape[1]), info


def unpack(data: torch.Tensor, scales: torch.Tensor, info: WeightInfo) -> Pair:
    """New tensors in the plain layout."""
    layout = LAYOUTS[info.layout]
    if layout is PLAIN or data.dim() == 2:
        return layout.unpack(data, scales, info.n, info.k)
    matrices, exponents = zip(*(unpack(*pair, info) for pair in zip(data, scales, strict=True)), strict=True)
    return torch.stack(matrices), torch.stack(exponents)
