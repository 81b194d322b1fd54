"""A layer of experts in separate steps, on rows that are sorted by expert, so that torch can act between the products.

No step loops over the experts, or reads a value on the host.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.routine import as_rows
from ..spec import checks, routing

_TILES = 2, 4, 8, 16, 32, 64, 128


class LowRank(NamedTuple):
    """Adds `scale * x @ a[e] @ b[e]` to a product of expert e. b's columns are in the order of the stored weights."""

    product: int  # 0 is before the gate, and 1 after it
    a: Tensor  # (E, K, rank)
    b: Tensor  # (E, rank, N)
    scale: float


class Addends(NamedTuple):
    """For a layer's two products. All have a row for each pick, in the order of the ids."""

    gate_up: Tensor  # its columns are in the order of the stored weights
    down: Callable[[Tensor], Tensor]  # from the hidden values


class SortedRows:
    """A row for each pick. Those that have no expert here come last.

    With `in_tiles`, zeros pad each expert's rows to whole tiles, so that a low-rank product is one `bmm` on any device.
    A tile is at most half of an expert's mean share, which bounds both the padding and the copies of the factors.
    """

    def __init__(self, ids: Tensor, weights: Tensor, expert_map: Tensor | None, experts: int, in_tiles: bool) -> None:
        checks.exact_shape("weights", weights, tuple(ids.shape), ", as ids has")
        picks, self.offsets, owners = routing.route(ids, expert_map, experts)
        self._weights, self._experts, self._count = weights, experts, ids.numel()
        self._tile = max([1, *(tile for tile in _TILES if in_tiles and 2 * tile * experts <= self._count)])
        places = torch.arange(self._count, device=ids.device)
        if (tile := self._tile) > 1:
            padding = -self.offsets.diff(prepend=self.offsets.new_zeros(1)) % tile
            before = torch.nn.functional.pad(padding.cumsum(0, dtype=torch.int32), (1, 0))
            places, self.offsets = places + before[owners], self.offsets + before[1:]
            self._count = (self._count + (experts + 1) * (tile - 1)) // tile * tile
        self._places = torch.empty_like(places).index_copy(0, picks, places)
        self._has_expert = (self._places < self.offsets[-1]).view(*ids.shape, 1)

    def owners(self, step: int = 1) -> Tensor:
        """The expert of every row, or of one in each `step`. Rows that have none get the last."""
        rows = torch.arange(0, self._count, step, dtype=torch.int32, device=self.offsets.device)
        return torch.searchsorted(self.offsets, rows, right=True).clamp(max=self._experts - 1)

    def spread(self, x: Tensor) -> Tensor:
        by_pick = as_rows(x).repeat_interleave(self._weights.shape[1], 0)
        return x.new_zeros((self._count, x.shape[-1])).index_copy(0, self._places, by_pick)

    def add(self, sums: Tensor, x: Tensor, terms: Iterable[LowRank], product: int) -> Tensor:
        """`sums`, and the terms that belong to this product of x."""
        for term in (each for each in terms if each.product == product):
            owners = self.owners(self._tile)
            # By way of fp32, in which the tiles' gradients then add up.
            a, b = (factor.float()[owners].to(x.dtype) for factor in (term.a, term.b))
            sums = sums + (x.unflatten(0, (-1, self._tile)) @ a * term.scale @ b).flatten(0, 1)
        return sums

    def add_by_pick(self, sums: Tensor, addend: Tensor) -> Tensor:
        return sums.index_add_(0, self._places, addend)

    def by_pick(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self._places)

    def combine(self, rows: Tensor) -> Tensor:
        """Each token's weighted sum, in fp32."""
        by_pick = self.by_pick(rows).unflatten(0, self._weights.shape)
        return torch.where(self._has_expert, by_pick * self._weights[..., None].float(), 0).sum(1)
