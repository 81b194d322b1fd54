"""Routing in plain torch, for the CPU and for gradients. It reads no value on the host."""

from typing import NamedTuple

import torch


class Routing(NamedTuple):
    """The router's picks, (tokens, top_k) flattened, sorted by expert. Those that have no expert here come last."""

    picks: torch.Tensor  # of each sorted row
    offsets: torch.Tensor  # where each expert's rows end, as int32
    owners: torch.Tensor  # each sorted row's expert, or the count of experts for none


def route(ids: torch.Tensor, expert_map: torch.Tensor | None, experts: int) -> Routing:
    chosen = ids.flatten().long()
    if expert_map is not None:
        outside = (chosen < 0) | (chosen >= len(expert_map))
        chosen = torch.cat([expert_map.long(), chosen.new_full((1,), -1)])[chosen.masked_fill(outside, len(expert_map))]
    owners, picks = chosen.masked_fill((chosen < 0) | (chosen >= experts), experts).int().sort(stable=True)
    every_expert = torch.arange(experts, dtype=owners.dtype, device=ids.device)
    offsets = torch.searchsorted(owners, every_expert, right=True, out_int32=True)
    return Routing(picks=picks, offsets=offsets, owners=owners)


def bounded(offsets: torch.Tensor, rows: int) -> torch.Tensor:
    """Each offset counts as at least the one before it, and at most `rows`."""
    return offsets.clamp(0, rows).cummax(0).values


def owners(offsets: torch.Tensor, rows: int) -> torch.Tensor:
    """Each row's expert, or the count of experts past the last offset."""
    return torch.searchsorted(bounded(offsets, rows), torch.arange(rows, device=offsets.device), right=True)


def alternate(rows: torch.Tensor) -> torch.Tensor:
    """(E, 2I, ...), with the gate's rows first, as one with the gate's and up's in turn."""
    return rows.unflatten(1, (2, rows.shape[1] // 2)).transpose(1, 2).flatten(1, 2)


def separate(rows: torch.Tensor) -> torch.Tensor:
    """Undoes `alternate`."""
    return rows.unflatten(1, (rows.shape[1] // 2, 2)).transpose(1, 2).flatten(1, 2)
