"""The activations in plain torch: the definition that `gemm/activations.py` must match."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

Tensor = torch.Tensor
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": lambda sums: F.relu(sums).square(),
    "relu6": F.relu6,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
UNGATED_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")


class Gate(NamedTuple):
    """Makes an expert's hidden values: one of each two columns, gate and up, by `GATES`, or without `gated` of each."""

    activation: str
    alpha: float = 1.0  # the sigmoid is of alpha * g
    beta: float = 0.0  # added to up
    limit: float | None = None
    up_limit: float | None = None  # None is `limit`
    gated: bool = True

    @property
    def limits(self) -> tuple[float | None, float | None]:
        """The gate's and up's, with None for no limit."""
        return self.limit, None if self.up_limit == math.inf else self.up_limit or self.limit

    @property
    def columns(self) -> int:
        """Of the sums, for each hidden value."""
        return 2 if self.gated else 1

    def activate(self, sums: Tensor) -> Tensor:
        return sums * torch.sigmoid(self.alpha * sums) if self.alpha != 1 else ACTIVATIONS[self.activation](sums)

    def apply(self, sums: Tensor) -> Tensor:
        if not self.gated:
            return self.activate(sums)
        gate, up = GATES[self.activation](self, sums[:, 0::2], sums[:, 1::2], *self.limits)
        return gate * (up + self.beta)


def _clamped(values: Tensor, limit: float | None, both_ways: bool = True) -> Tensor:
    return values if limit is None else values.clamp(-limit if both_ways else None, limit)


def _soft_capped(values: Tensor, limit: float | None) -> Tensor:
    return values if limit is None else limit * torch.tanh(values / limit)


# From a `Gate`, g, u and their limits, to the two factors. Each has a branch in `gemm/activations.py`.
GATES: dict[str, Callable[[Gate, Tensor, Tensor, float | None, float | None], tuple[Tensor, Tensor]]] = {
    **dict.fromkeys(
        UNGATED_ACTIVATIONS,
        lambda gate, g, u, limit, up_limit: (gate.activate(_clamped(g, limit, both_ways=False)), _clamped(u, up_limit)),
    ),
    "swiglu_step": lambda _, g, u, limit, up_limit: (
        _clamped(F.silu(g), limit, both_ways=False),
        _clamped(u, up_limit),
    ),
    "situ": lambda _, g, u, limit, up_limit: (_soft_capped(g, limit) * torch.sigmoid(g), _soft_capped(u, up_limit)),
}
