"""vLLM's interfaces to a linear layer and to experts, over the layers that the plugins share."""

from typing import Any

import torch
from vllm.model_executor import parameter
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from mxfp4_engines.layers import BLOCK, Addends, Dense, Routed

Tensor = torch.Tensor
# What the first of vLLM's LoRA products returns, as the second calls it.
_SORTING = "sorted_token_ids_lora", "expert_ids_lora", "num_tokens_post_padded_lora", "token_lora_mapping"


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


class Kernel(LoRAExpertsMixin, modular_kernel.FusedMoEExpertsModular):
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
        if self._lora_context is None:
            self._routed(hidden_states, topk_ids, weights, expert_map, output)
        else:
            addends = self._addends(hidden_states, topk_ids, expert_map)
            output.copy_(self._routed.adapted(hidden_states, topk_ids, weights, expert_map, addends))

    def _addends(self, x: Tensor, ids: Tensor, expert_map: Tensor | None) -> Addends:
        """By vLLM's kernels, which know each token's adapter."""
        context, (tokens, top_k), hidden = self._lora_context, ids.shape, x.shape[1]
        experts, inner = self.moe_config.num_local_experts, self.moe_config.intermediate_size_per_partition
        width = inner * (2 if self.moe_config.is_act_and_mul else 1)
        both = {
            "topk_weights": torch.ones(ids.shape, dtype=torch.float32, device=x.device),  # the sum applies the router's
            "num_tokens": tokens,
            "top_k_num": top_k,
            # vLLM chooses its tiles by these shapes.
            "w1": torch.empty(experts, width, hidden, device="meta"),
            "w2": torch.empty(experts, hidden, inner, device="meta"),
        }
        gate_up = x.new_zeros(tokens, top_k, width)
        sorting = self.apply_w13_lora(context, y=gate_up, x=x, topk_ids=ids, expert_map=expert_map, **both)
        both |= zip(_SORTING, sorting, strict=True)

        def down(values: Tensor) -> Tensor:
            self.apply_w2_lora(context, y=(addend := x.new_zeros(tokens, top_k, hidden)), x=values, **both)
            return addend.flatten(0, 1)

        return Addends(gate_up=gate_up.flatten(0, 1), down=down)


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
            if self.moe.is_lora_enabled:  # vLLM's wrapper goes by these names, whatever the writer's are
                for name in {"w13_weight", "w2_weight"} - {*self.routed.names.values()}:
                    setattr(layer, name, getattr(layer, f"{name}_packed").data)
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
