"""A subclass of each writer's config class, which offers the `Session` each layer that has MXFP4 weights.

It finds a layer's entry in the checkpoint's config by vLLM's own rules. Every other layer, such as a mixed checkpoint's
FP8 ones, gets vLLM's own method.
"""

import math
import operator
from typing import Any, ClassVar

import torch
from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.compressed_tensors.transform.linear import (
    get_layer_partition_names,
    get_linear_transform_schemes,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.inc import INCConfig
from vllm.model_executor.layers.quantization.inc.inc_linear import INCLinearMethod
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4Config
from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped, kMxfp4Static
from vllm.model_executor.utils import replace_parameter

from mxfp4_engines.configs import Entry, Offering, of_compressed_tensors, of_quark
from mxfp4_engines.layers import BLOCK, Dense, Routed, Routing, Storage
from mxfp4_engines.session import Engine, Options, first, refuse_garbage

from . import PLUGIN
from .methods import ExpertsMethod, Scheme

# vLLM fixes these.
_GPT_OSS_GATE = {"interleaved": True, "alpha": 1.702, "beta": 1.0, "limit": 7.0}
_STEP_LIMIT = 7.0
_DeepseekV4Config: Any = get_quantization_config("deepseek_v4_fp8")  # it depends on the platform


def _gate(moe: Any) -> Options | None:
    """`mx.Experts`' arguments for vLLM's activation."""
    alpha, beta = 1.0 if moe.swiglu_alpha is None else moe.swiglu_alpha, moe.swiglu_beta or 0.0
    gates: dict[str, Options] = {
        "silu": {"limit": moe.swiglu_limit},
        **{name: {"activation": name} for name in ("gelu", "gelu_tanh")},
        **{f"{name}_no_mul": {"activation": name, "gated": False} for name in ("silu", "gelu", "gelu_tanh", "relu2")},
        "swiglustep": {"activation": "swiglu_step", "limit": moe.swiglu_limit or _STEP_LIMIT},
        "situ": {
            "activation": "situ",
            "limit": moe.activation_situ_beta,
            "up_limit": max(moe.activation_situ_linear_beta or 0, 0) or math.inf,
        },
        "swigluoai": _GPT_OSS_GATE,
        "swigluoai_uninterleave": {"alpha": alpha, "beta": beta, "limit": moe.swiglu_limit},
    }
    return gates.get(moe.activation.value)


def _routing(layer: Any, max_tokens: int) -> Routing:
    moe, expert_map = layer.moe_config, layer.expert_map_manager.expert_map
    tokens, top_k = max_tokens * moe.dp_size * moe.pcp_size, moe.experts_per_token
    if moe.moe_parallel_config.use_all2all_kernels:  # these may give a whole buffer, with room for every rank's tokens
        tokens = max(tokens, moe.max_num_tokens * moe.ep_size)
    if moe.use_deepep_v2_kernels and getattr(get_current_vllm_config().kernel_config, "deepep_v2_do_expand", False):
        tokens, top_k = tokens * top_k, 1  # from 0.36: a row for each pick
    return Routing(
        max_tokens=tokens,
        top_k=top_k,
        first_expert=0 if expert_map is None or expert_map.is_meta else expert_map.tolist().index(0),
        share=moe.intermediate_size_per_partition,
        is_first_share=moe.tp_rank == 0,
        expert_map=operator.attrgetter("expert_map"),
        has_adapters=moe.is_lora_enabled,
    )


def _rotated_experts(name: str) -> ValueError:
    return ValueError(f"{name} has a rotation at run time, which vLLM can't apply to experts; expected none there")


class _Offering(Offering):
    """What the config classes share."""

    _data: ClassVar[str] = "weight"  # what the writer calls a layer's packed weights
    _reads_gpt_oss: ClassVar[bool] = True

    def _engine(self: Any) -> Engine:
        config = get_current_vllm_config()
        dtype = config.model_config.dtype
        objections = {
            f"the model's dtype is {dtype}": dtype not in (torch.bfloat16, torch.float16),
            "online quantisation is on": self.online_quantization_config is not None,
            "additional_config is no dict": not isinstance(config.additional_config, dict),
            "a sharded state has another backend's layout": config.load_config.load_format == "sharded_state",
        }
        return Engine(
            plugin=PLUGIN,
            dtype=dtype,
            max_tokens=config.scheduler_config.max_num_batched_tokens,
            batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
            keeps_graphs=not config.model_config.enforce_eager,
            compile_factors=config.additional_config if isinstance(config.additional_config, dict) else {},
            objection=first(objections),
        )

    def _storage(self, entry: Entry) -> Storage:
        return Storage(replace=replace_parameter, data=self._data, calibrated=entry.calibrated)

    def _scheme(self, name: str, entry: Entry) -> Scheme | None:
        config = get_current_vllm_config()
        kernels = config.kernel_config
        backend = (kernels.linear_backend_per_quant or {}).get("mxfp4") or kernels.linear_backend
        options = self.session.take(name, entry.config, first({f"linear_backend is {backend!r}": backend != "auto"}))
        if options is None:
            return None
        # Latent attention expands the cached tokens of earlier steps too, a workspace at a time.
        rows = name.endswith("kv_b_proj") and MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(config)
        rank_of = operator.attrgetter("tp_rank", "tp_size")
        return Scheme(Dense(self.session, name, options, self._storage(entry), rank_of, max_rows=int(rows)))

    def _experts(self, layer: Any, name: str, entry: Entry) -> ExpertsMethod | None:
        moe, offload = layer.moe_config, get_current_vllm_config().offload_config
        gate, is_gpt_oss = _gate(moe), moe.activation.value == "swigluoai"
        cuts_blocks = moe.intermediate_size_per_partition % BLOCK and not (is_gpt_oss or moe.tp_shard_with_padding)
        by_expert, chooser = moe.use_batched_activation_format or moe.use_moonep_kernels, type(layer)._get_quant_method
        objections = {
            f"moe_backend is {moe.moe_backend!r}": moe.moe_backend != "auto",
            f"the kernels don't have the activation {moe.activation.value!r}": gate is None,
            "vLLM can't load this writer's gpt-oss": is_gpt_oss and not self._reads_gpt_oss,
            f"a rank's share of an expert is no multiple of {BLOCK} wide": cuts_blocks,
            "expert load balancing is on": moe.moe_parallel_config.enable_eplb,
            "the all-to-all backend batches tokens by expert": by_expert,
            "the all-to-all backend leaves the exchange to the experts' kernel": moe.use_passthrough_all2all,
            # Muse Spark has a norm between each expert and the sum.
            "the model has its own way to compute them": chooser is not RoutedExperts._get_quant_method,
            "shared experts are fused in": layer.expert_map_manager.num_fused_shared_experts,
            "weights are offloaded": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        }
        options = self.session.take(name, entry.config, first(objections), part=f".0.{layer.ckpt_down_proj_name}")
        if options is None or gate is None:
            return None
        routing = _routing(layer, self.session.engine.max_tokens)
        return ExpertsMethod(moe, Routed(self.session, name, options | gate, self._storage(entry), routing))


class _OfferingExperts(_Offering):
    _method: ClassVar[str] = "mxfp4"

    def _are_mxfp4(self, prefix: str) -> bool:
        return True

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        entry = Entry(config=self.stated | {"quant_method": self._method})
        ours = isinstance(layer, RoutedExperts) and self._are_mxfp4(prefix) and self._experts(layer, prefix, entry)
        return ours or super().get_quant_method(layer, prefix)  # type: ignore[misc]


class Mxfp4(_OfferingExperts, Mxfp4Config):
    pass


class GptOss(_OfferingExperts, GptOssMxfp4Config):
    pass


def _is_skipped(config: Any, prefix: str) -> bool:
    mapping, mode = config.packed_modules_mapping, config.ignored_layers_match_mode
    return is_layer_skipped(prefix, config.ignored_layers, fused_mapping=mapping, match_mode=mode)


class Fp8(_OfferingExperts, Fp8Config):
    _method = "fp8"

    def _are_mxfp4(self, prefix: str) -> bool:
        return self.store_dtype == "mxfp4" and not _is_skipped(self, prefix)


class DeepseekV4(_OfferingExperts, _DeepseekV4Config):
    _method = "fp8"

    def _are_mxfp4(self, prefix: str) -> bool:
        return self.expert_dtype == "fp4" and self.moe_quant_algo != "NVFP4" and not _is_skipped(self, prefix)


class AutoRound(_Offering, INCConfig):
    _data, _reads_gpt_oss = "weight_packed", False

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, LinearBase | RoutedExperts) and not self._is_checkpoint_unquantized(prefix):
            if (found := self.config_parser.resolve(layer, prefix)).quantized and found.is_mxfp4:
                if isinstance(layer, RoutedExperts):
                    ours: Any = self._experts(layer, prefix, Entry(config=self.stated))
                else:
                    # The config names a fused layer's parts, which vLLM has found to agree.
                    part, *_ = get_layer_partition_names(prefix, self.packed_modules_mapping)
                    own = (self.extra_config or {}).get(part) or {}
                    scheme = self._scheme(prefix, Entry(config=self.stated | {"bits": 4, "data_type": "mx_fp"} | own))
                    ours = scheme and INCLinearMethod(scheme)
                if ours:
                    return ours
        return super().get_quant_method(layer, prefix)


class CompressedTensors(_Offering, CompressedTensorsConfig):
    _data, _reads_gpt_oss = "weight_packed", False

    def _entry(self, layer: nn.Module, name: str) -> Entry | None:
        found = self.get_scheme_dict(layer, name)
        return (
            of_compressed_tensors(self.config, found, None) if found and self._is_mxfp4(found.get("weights")) else None
        )

    def get_scheme(self, layer: nn.Module, layer_name: str | None = None) -> Any:
        entry = layer_name and self._entry(layer, layer_name)
        ours = layer_name and entry and self._scheme(layer_name, entry)
        return ours or super().get_scheme(layer, layer_name)

    def _refuse_transforms(self, matrices: list[str]) -> None:
        """vLLM applies them around linear layers, and passes over those of experts."""
        as_written = nn.Linear(1, 1, device="meta")  # the writer's targets may name this class
        for name in matrices:
            if any(get_linear_transform_schemes(as_written, name, self.transform_config, {})):
                raise _rotated_experts(name)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()
            parts = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
            matrices = [f"{prefix}.0.{part}" for part in parts if part]  # experts with no gate have two
            entry, *others = (self._entry(layer, name) for name in matrices)
            if entry and all(other == entry for other in others):
                self._refuse_transforms(matrices)
                if ours := self._experts(layer, prefix, entry):
                    return ours
        return super().get_quant_method(layer, prefix)


class Quark(_Offering, QuarkConfig):
    _offered: Scheme | None = None

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        self._offered = None
        if isinstance(layer, LinearBase | RoutedExperts):
            weights, *_ = self.get_quant_method_target(prefix, type(layer))
            if weights == kMxfp4Static and self._scale_block_rows(prefix, type(layer)) == 1:
                own = self._find_matched_config(prefix, type(layer))
                x = self._unwrap_single_quant_config(own.get("input_tensors"))
                own = own | {"weight": self._unwrap_single_quant_config(own["weight"]), "input_tensors": x}
                # vLLM applies the rotations whose tensors it has found, and no other algorithm.
                algorithms = None if self.input_rotation_sizes else self.quant_config.get("algo_config")
                entry = of_quark(own, algorithms)
                if isinstance(layer, LinearBase):
                    for part in get_layer_partition_names(prefix, self.packed_modules_mapping):
                        refuse_garbage(entry.config, part)  # a rotation goes by the names of a fused layer's parts
                    self._offered = self._scheme(prefix, entry)
                elif rotated := [name for name in self.input_rotation_sizes if name.startswith(f"{prefix}.")]:
                    raise _rotated_experts(rotated[0])
                elif ours := self._experts(layer, prefix, entry):
                    return ours
        return super().get_quant_method(layer, prefix)

    def init_scheme(self, *arguments: Any, **options: Any) -> Any:
        offered, self._offered = self._offered, None
        return offered or super().init_scheme(*arguments, **options)


CONFIGS = {
    "compressed-tensors": CompressedTensors,
    "quark": Quark,
    "inc": AutoRound,
    "mxfp4": Mxfp4,
    "gpt_oss_mxfp4": GptOss,
    "fp8": Fp8,
    "deepseek_v4_fp8": DeepseekV4,
}
