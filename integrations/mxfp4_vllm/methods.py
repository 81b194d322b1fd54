"""vLLM's interfaces to a linear layer and to experts, over the layers that the plugins share."""

from typing import Any

import torch
from vllm.model_executor import parameter
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from mxfp4_engines.layers import BLOCK, Dense, Routed

Tensor = torch.Tensor


class Scheme:
    """For a linear layer. vLLM's own method wraps it, and so does its rotation of the input if there is one."""

    supports_pre_processed_weights = False

    def __init__(self, dense: Dense) -> None:
        self.dense = dense

    def create_weights(
        self, layer: Any, output_partition_sizes: list[int], input_size_per_partition: int, weight_loader: Any, **_: Any
    ) -> None:
        self.dense.create(layer, output_partition_sizes, input_size_per_partition, weight_loader, parameter)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.dense.prepare(layer)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.dense(layer, x, bias)


class Kernel(modular_kernel.FusedMoEExpertsModular):
    """The part of vLLM's layer between sending tokens to their ranks and bringing the results back."""

    expects_unquantized_inputs = True

    def __init__(self, routed: Routed, **configs: Any) -> None:
        super().__init__(**configs)
        self._routed = routed

    @staticmethod
    def activation_format() -> Any:
        """Rows may be padding, whose ids are -1."""
        return modular_kernel.FusedMoEActivationFormat.PaddedStandard

    @staticmethod
    def _supported(*_: Any) -> bool:
        """vLLM asks these only of the kernels that it chooses among."""
        return True

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = _supported
    _supports_activation = _supports_parallel_config = _supports_batch_invariance = _supported

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, tokens: int, n: int, hidden: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (tokens, hidden)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        if self.moe_config.use_mori_epv1_kernels:
            # MoRI gives its whole buffer, and the count of tokens that came. The other rows have an older step's ids.
            rows = torch.arange(len(topk_ids), device=topk_ids.device)
            topk_ids = topk_ids.masked_fill((rows >= expert_tokens_meta.expert_num_tokens)[:, None], -1)
        self._routed(hidden_states, topk_ids, weights, expert_map, output)


class ExpertsMethod(FusedMoEMethodBase):
    weight_dtype = "mxfp4"  # gpt-oss's loader looks for this

    def __init__(self, moe: Any, routed: Routed) -> None:
        super().__init__(moe)
        self.routed = routed

    def maybe_roundup_sizes(self, *sizes: Any, **named: Any) -> tuple[int, int]:
        hidden, inner = super().maybe_roundup_sizes(*sizes, **named)
        return hidden, inner + -inner % BLOCK

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        layer.num_experts, layer.params_dtype, inner = num_experts, params_dtype, intermediate_size_per_partition
        self.routed.create(layer, num_experts, hidden_size, inner, self.moe.has_bias, **attributes)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return FUSED_MOE_UNQUANTIZED_CONFIG  # tokens travel as they are

    def process_weights_after_loading(self, layer: Any) -> None:
        self.routed.prepare(layer)
        if self.moe_kernel is None:  # type: ignore[has-type]
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            tables, own = layer._expert_routing_tables(), {"routed": self.routed}
            self.moe_kernel = make_moe_kernel(self.moe_quant_config, self.moe, Kernel, tables, experts_kwargs=own)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Tensor:
        return self.moe_kernel.apply(
            x,
            *(getattr(layer, self.routed.names[name]) for name in ("gate_up_weight", "down_weight")),
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            **shared,
        )
