"""SGLang's interfaces to a linear layer and to experts, over the layers that the plugins share."""

from typing import Any

import torch
from sglang.srt.layers import parameter
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.topk import TopKOutputChecker
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from torch import nn

from mxfp4_engines.layers import BLOCK, Dense, Routed

Tensor = torch.Tensor


class InPlace:
    """Turns a layer's weights from plain to prepared and back, at the addresses that SGLang's graphs have.

    SGLang loads new weights straight into the parameters. A prepared tensor is never smaller than the plain one.
    """

    served: Any

    def __init__(self) -> None:
        self.is_prepared = False
        self._homes: dict[str, Tensor] = {}

    def replace(self, layer: nn.Module, name: str, prepared: Tensor) -> None:
        getattr(layer, name).data = self._homes.setdefault(name, prepared).copy_(prepared)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self.is_prepared:
            self.served.prepare(layer)
            self.is_prepared = True

    def restore_weights_before_loading(self, layer: Any) -> None:
        if self.is_prepared:
            for name, plain in self.served.plain(layer).items():
                getattr(layer, name).data = self._homes[name].view(-1)[: plain.numel()].view(plain.shape).copy_(plain)
            self.is_prepared = False


class Scheme(InPlace):
    """For a linear layer. SGLang's own method wraps it."""

    served: Dense
    requires_weight_loader_v2 = True

    def create_weights(
        self, layer: Any, output_partition_sizes: list[int], input_size_per_partition: int, weight_loader: Any, **_: Any
    ) -> None:
        self.served.create(layer, output_partition_sizes, input_size_per_partition, weight_loader, parameter)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.served(layer, x, bias)


class ExpertsMethod(InPlace, FusedMoEMethodBase):
    """It has no runner, which tells SGLang to give it each token's picks, as this rank counts its experts."""

    served: Routed

    def __init__(self, factor: float) -> None:
        """`factor` scales the sum."""
        super().__init__()
        self._factor = factor

    def create_weights(
        self, layer: Any, num_experts: int, intermediate_size_per_partition: int, weight_loader: Any, **_: Any
    ) -> None:
        inner = intermediate_size_per_partition + -intermediate_size_per_partition % BLOCK
        hidden = layer.hidden_size_unpadded
        self.served.create(layer, num_experts, hidden, inner, layer.with_bias, weight_loader=weight_loader)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.moe_runner_config = moe_runner_config

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        x, picks = dispatch_output.hidden_states, dispatch_output.topk_output
        if not TopKOutputChecker.format_is_standard(picks):
            raise RuntimeError(f"{self.served.name} got its routing as {picks.format.name}; expected each token's ids")
        weights = picks.topk_weights if self._factor == 1 else picks.topk_weights.float() * self._factor
        # For aiter, a model may have padded x.
        return StandardCombineInput(self.served(x[:, : layer.hidden_size_unpadded], picks.topk_ids, weights))
