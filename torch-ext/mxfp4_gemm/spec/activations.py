"""The activations in plain torch: the definition that `gemm/epilogue.py` must match."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
GATE_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


class Gate(NamedTuple):
    """Makes one value of each two columns, gate and up: activation(min(gate, limit)) * (clamp(up, ±limit) + beta)."""

    activation: str
    alpha: float  # silu is g * sigmoid(alpha * g)
    beta: float
    limit: float | None

    def apply(self, sums: torch.Tensor) -> torch.Tensor:
        gate, up = sums[:, 0::2], sums[:, 1::2]
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.activation == "silu":
            return gate * torch.sigmoid(self.alpha * gate) * (up + self.beta)
        return ACTIVATIONS[self.activation](gate) * (up + self.beta)
