"""The experts of transformers' gpt-oss model, with frozen MXFP4 weights."""

from typing import Any

import torch

from ..formats.mxfp4 import Pair
from ..ops.grouped import grouped_matmul
from .packed import PackedModule, Product, Slot, operand

PROJECTIONS = ("gate_up_proj", "down_proj")
GATE_UP, DOWN = (Slot(data=f"{name}_blocks", scales=f"{name}_scales", blocks=True) for name in PROJECTIONS)


class GptOssExperts(PackedModule):
    """Stands in for transformers' class of this name, with any of `matmul`'s products. Backward raises.

    Its state dict has the names and shapes of the published gpt-oss checkpoints.
    """

    _slots = (GATE_UP, DOWN)

    def __init__(self, original: Any, gate_up: Pair, down: Pair, product: Product) -> None:
        """Takes over the plain weights, (E, N, K) in elements, and the biases of `original`."""
        super().__init__(*product)
        self.num_experts, self.hidden_size, self.intermediate_size = *down[0].shape[:2], 2 * down[0].shape[2]
        self.alpha, self.limit = float(original.alpha), float(original.limit)
        self.gate_up_proj_bias, self.down_proj_bias = original.gate_up_proj_bias, original.down_proj_bias
        self._hold_plain(GATE_UP, *gate_up)
        self._hold_plain(DOWN, *down)

    def forward(
        self, hidden_states: torch.Tensor, router_indices: torch.Tensor, routing_weights: torch.Tensor
    ) -> torch.Tensor:
        """(..., hidden) states, with each token's experts and their weights, both (tokens, top_k).

        An id that is no expert's adds nothing: expert parallelism marks another rank's choices so.
        """
        x, dtype = operand(hidden_states)
        x = x.reshape(-1, x.shape[-1])
        if router_indices.shape[:-1] != x.shape[:1] or routing_weights.shape != router_indices.shape:
            raise ValueError(
                f"router_indices has shape {tuple(router_indices.shape)} and routing_weights "
                f"{tuple(routing_weights.shape)}; expected ({x.shape[0]}, top_k) for both, as in transformers 5"
            )
        tokens, top_k = router_indices.shape
        ids = router_indices.long()
        elsewhere = (ids < 0) | (ids >= self.num_experts)
        # Sorted last, their rows lie past the last offset, and come back as zeros.
        experts, order = ids.masked_fill(elsewhere, self.num_experts).flatten().sort(stable=True)
        every_expert = torch.arange(self.num_experts, dtype=experts.dtype, device=experts.device)
        offsets = torch.searchsorted(experts, every_expert, right=True, out_int32=True)

        both = self._project(x[order // top_k], GATE_UP, offsets, self.gate_up_proj_bias)
        gate, up = both[:, 0::2].clamp(max=self.limit), both[:, 1::2].clamp(-self.limit, self.limit)
        hidden = (up + 1) * gate * torch.sigmoid(self.alpha * gate)
        rows = self._project(hidden.to(x.dtype), DOWN, offsets, self.down_proj_bias)

        # Undoing the sort and then summing gives the same bits every time, which index_add_'s atomics would not.
        by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top_k, self.hidden_size)
        shares = routing_weights.masked_fill(elsewhere, 0)
        return (by_token * shares[..., None]).sum(1).to(dtype).view(hidden_states.shape)

    def _project(self, x: torch.Tensor, slot: Slot, offsets: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return grouped_matmul(x, self._weight(slot), offsets, bias=bias, dtype=torch.float32, **self._product._asdict())

    def extra_repr(self) -> str:
        sizes = ", ".join(
            f"{name}={getattr(self, name)}" for name in ("num_experts", "hidden_size", "intermediate_size")
        )
        return f"{sizes}, weights=MXFP4, {self._product}"
