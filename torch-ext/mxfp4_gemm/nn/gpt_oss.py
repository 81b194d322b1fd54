"""The experts of transformers' gpt-oss model, with frozen MXFP4 weights."""

from typing import Any

import torch

from ..formats.mxfp4 import Pair
from .experts import Experts
from .packed import Product, Slot

PROJECTIONS = ("gate_up_proj", "down_proj")


class GptOssExperts(Experts):
    """Stands in for transformers' class of this name. Its state dict is as in the published gpt-oss checkpoints."""

    _slots = tuple(Slot(data=f"{name}_blocks", scales=f"{name}_scales", blocks=True) for name in PROJECTIONS)
    _biases = ("gate_up_proj_bias", "down_proj_bias")
    interleaved, activation, beta, batch_invariant = True, "silu", 1.0, False  # pickles of version 1.0 lack them

    def __init__(self, original: Any, gate_up: Pair, down: Pair, product: Product) -> None:
        """Takes over the plain weights, (E, N, K) in elements, and the biases of `original`."""
        super().__init__(
            gate_up,
            down,
            interleaved=self.interleaved,
            alpha=float(original.alpha),
            beta=self.beta,
            limit=float(original.limit),
            **product._asdict(),
        )
        for name in self._biases:  # they may still be on the meta device
            self.register_parameter(name, getattr(original, name))

    def _own(self, slot: Slot, rows: torch.Tensor) -> torch.Tensor:
        return rows

    def forward(  # type: ignore[override]
        self, hidden_states: torch.Tensor, router_indices: torch.Tensor, routing_weights: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        """`Experts`' own, under transformers' names for its arguments."""
        if routing_weights.shape != router_indices.shape:
            raise ValueError(
                f"router_indices has shape {tuple(router_indices.shape)} and routing_weights "
                f"{tuple(routing_weights.shape)}; expected (tokens, top_k) for both, as in transformers 5"
            )
        return super().forward(hidden_states, router_indices, routing_weights, **options)
