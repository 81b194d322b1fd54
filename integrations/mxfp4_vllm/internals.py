"""All that touches vLLM, whose classes change with each release. `register` has checked which one this is.

Each writer's config class is replaced by a subclass. That uses vLLM's own rules to find a layer's entry in the
checkpoint's config, and where the weights are MXFP4 it offers the layer to the `Session`. vLLM has no hook for a model
as a whole, so `install` wraps the functions that build one and that reload its weights.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.fused_moe import RoutedExperts, modular_kernel
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.compressed_tensors.transform.linear import (
    get_layer_partition_names,
    get_linear_transform_schemes,
)
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4Config
from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Static
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.reload import inplace, layerwise
from vllm.model_executor.parameter import GroupQuantScaleParameter, ModelWeightParameter, PerTensorScaleParameter
from vllm.model_executor.utils import replace_parameter, set_weight_attrs

from .layers import Dense, Routed
from .session import Engine, Options, Session, refuse_garbage, stale_graphs, warn_of_no_layers
from .tensors import BYTES, TensorCheck, Tensors

Tensor = torch.Tensor
BLOCK = 32
_GPT_OSS_GATE = {"interleaved": True, "alpha": 1.702, "beta": 1.0, "limit": 7.0}  # vLLM fixes these


def _engine(quant_config: Any) -> Engine:
    config = get_current_vllm_config()
    dtype = config.model_config.dtype
    objections = {
        f"the model's dtype is {dtype}": dtype not in (torch.bfloat16, torch.float16),
        "online quantisation is on": quant_config.online_quantization_config is not None,
        "additional_config is no dict": not isinstance(config.additional_config, dict),
        "a sharded state has another backend's layout": config.load_config.load_format == "sharded_state",
    }
    return Engine(
        dtype=dtype,
        max_tokens=config.scheduler_config.max_num_batched_tokens,
        batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
        keeps_graphs=not config.model_config.enforce_eager,
        compile_factors=config.additional_config if isinstance(config.additional_config, dict) else {},
        objection=_first(objections),
    )


def _first(objections: dict[str, Any]) -> str | None:
    return next((text for text, holds in objections.items() if holds), None)


def _bytes(*shape: int) -> Tensor:
    """Zeros, so that padding adds nothing and dummy weights take the usual kernels."""
    return torch.zeros(shape, dtype=torch.uint8)


class Scheme:
    """For a linear layer. vLLM's own method wraps it, and so does its rotation of the input if there is one."""

    supports_pre_processed_weights = False

    def __init__(self, session: Session, name: str, options: Options, data: str, calibrated: bool) -> None:
        self._data, self._calibrated = data, calibrated
        self.dense = Dense(session, name, options, data, replace_parameter)

    def create_weights(
        self, layer: Any, output_partition_sizes: list[int], input_size_per_partition: int, weight_loader: Any, **_: Any
    ) -> None:
        n, k = sum(output_partition_sizes), input_size_per_partition
        if k % BLOCK:
            raise ValueError(
                f"a rank's share of an MXFP4 layer has K = {k}; expected a multiple of {BLOCK}: use fewer ranks"
            )
        layer.logical_widths, layer.input_size_per_partition = output_partition_sizes, k
        sharding = {"input_dim": 1, "output_dim": 0, "weight_loader": weight_loader}
        layer.register_parameter(self._data, ModelWeightParameter(data=_bytes(n, k // 2), **sharding))
        layer.register_parameter("weight_scale", GroupQuantScaleParameter(data=_bytes(n, k // BLOCK), **sharding))
        if self._calibrated:  # it is loaded, and not used
            scales = torch.ones(len(output_partition_sizes), dtype=torch.float32)
            layer.register_parameter("input_scale", PerTensorScaleParameter(data=scales, weight_loader=weight_loader))

    def process_weights_after_loading(self, layer: Any) -> None:
        self.dense.prepare(layer)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.dense(layer, x, bias)


class _Kernel(modular_kernel.FusedMoEExpertsModular):
    """The part of vLLM's layer between sending tokens to their ranks and bringing the results back."""

    expects_unquantized_inputs = True

    def __init__(self, routed: Routed, **configs: Any) -> None:
        super().__init__(**configs)
        self._routed = routed

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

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
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        self._routed(output, hidden_states, topk_ids, weights, expert_map)


class ExpertsMethod(FusedMoEMethodBase):
    weight_dtype = "mxfp4"  # gpt-oss's loader looks for this

    def __init__(self, moe: Any, routed: Routed, calibrated: bool) -> None:
        super().__init__(moe)
        self.routed, self._calibrated = routed, calibrated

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
        tensors, names = {}, self.routed.names
        for ours, theirs, n, k in ("gate_up", "w13", 2 * inner, hidden_size), ("down", "w2", hidden_size, inner):
            tensors[names[f"{ours}_weight"]] = _bytes(num_experts, n, k // 2)
            tensors[names[f"{ours}_weight_scale"]] = _bytes(num_experts, n, k // BLOCK)
            if self.moe.has_bias:
                tensors[f"{theirs}_bias"] = torch.zeros(num_experts, n, dtype=params_dtype)
            if self._calibrated:
                tensors[f"{theirs}_input_scale"] = torch.ones(num_experts, dtype=torch.float32)
        for name, tensor in tensors.items():
            layer.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
            set_weight_attrs(getattr(layer, name), attributes | {"quant_method": "block"})

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return FUSED_MOE_UNQUANTIZED_CONFIG  # tokens travel as they are

    def process_weights_after_loading(self, layer: Any) -> None:
        self.routed.prepare(layer, self.moe.experts_per_token, self.moe.dp_size * self.moe.pcp_size)
        if self.moe_kernel is None:  # type: ignore[has-type]
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            tables, own = layer._expert_routing_tables(), {"routed": self.routed}
            self.moe_kernel = make_moe_kernel(self.moe_quant_config, self.moe, _Kernel, tables, experts_kwargs=own)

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


def _gate(moe: Any) -> Options | None:
    """`mx.Experts`' arguments for vLLM's activation."""
    alpha, beta = 1.0 if moe.swiglu_alpha is None else moe.swiglu_alpha, moe.swiglu_beta or 0.0
    gates: dict[str, Options] = {
        "silu": {"limit": moe.swiglu_limit},
        "gelu": {"activation": "gelu"},
        "gelu_tanh": {"activation": "gelu_tanh"},
        "swigluoai": _GPT_OSS_GATE,
        "swigluoai_uninterleave": {"alpha": alpha, "beta": beta, "limit": moe.swiglu_limit},
    }
    return gates.get(moe.activation.value)


def _rotated_experts(name: str) -> ValueError:
    return ValueError(f"{name} has a rotation at run time, which vLLM can't apply to experts; expected none there")


class _Offering:
    """What the config classes share."""

    _data: ClassVar[str] = "weight"  # what the writer calls a layer's packed weights
    _reads_gpt_oss: ClassVar[bool] = True
    quantize_input: ClassVar[bool | str | None] = None  # the user's choice, which `install` sets
    _own_session: Session | None = None

    @property
    def _session(self) -> Session:
        self._own_session = self._own_session or Session(_engine(self), self.quantize_input)
        return self._own_session

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_own_session": None}

    def _scheme(self, name: str, config: dict[str, Any], calibrated: bool) -> Scheme | None:
        backend = get_current_vllm_config().kernel_config.linear_backend
        options = self._session.take(name, config, _first({f"linear_backend is {backend!r}": backend != "auto"}))
        return None if options is None else Scheme(self._session, name, options, self._data, calibrated)

    def _experts(self, layer: Any, name: str, config: dict[str, Any], calibrated: bool) -> ExpertsMethod | None:
        moe, offload = layer.moe_config, get_current_vllm_config().offload_config
        gate, is_gpt_oss = _gate(moe), moe.activation.value == "swigluoai"
        cuts_blocks = moe.intermediate_size_per_partition % BLOCK and not (is_gpt_oss or moe.tp_shard_with_padding)
        objections = {
            f"moe_backend is {moe.moe_backend!r}": moe.moe_backend != "auto",
            f"the kernels don't have the activation {moe.activation.value!r}": gate is None,
            "vLLM can't load this writer's gpt-oss": is_gpt_oss and not self._reads_gpt_oss,
            f"a rank's share of an expert is no multiple of {BLOCK} wide": cuts_blocks,
            "LoRA is on": moe.is_lora_enabled,
            "expert load balancing is on": moe.moe_parallel_config.enable_eplb,
            "the all-to-all backend batches tokens by expert": moe.use_batched_activation_format,
            "shared experts are fused in": layer.expert_map_manager.num_fused_shared_experts,
            "weights are offloaded": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        }
        options = self._session.take(name, config, _first(objections), part=f".0.{layer.ckpt_down_proj_name}")
        if options is None or gate is None:
            return None
        return ExpertsMethod(
            moe, Routed(self._session, name, options | gate, self._data, replace_parameter), calibrated
        )


class _OfferingExperts(_Offering):
    _stated: dict[str, Any] = {}  # the checkpoint's config, of which vLLM keeps nothing

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        made = super().from_config(config)  # type: ignore[misc]
        made._stated = config
        return made

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        config = self._stated | {"quant_method": "mxfp4"}
        ours = isinstance(layer, RoutedExperts) and self._experts(layer, prefix, config, False)
        return ours or super().get_quant_method(layer, prefix)  # type: ignore[misc]


class Mxfp4(_OfferingExperts, Mxfp4Config):
    pass


class GptOss(_OfferingExperts, GptOssMxfp4Config):
    pass


class CompressedTensors(_Offering, CompressedTensorsConfig):
    _data, _reads_gpt_oss = "weight_packed", False

    def _entry(self, layer: nn.Module, name: str) -> tuple[dict[str, Any], bool] | None:
        """The config with this layer's group alone, and whether the inputs have a stored scale. None unless MXFP4."""
        found = self.get_scheme_dict(layer, name)
        if not found or not self._is_mxfp4(found.get("weights")):
            return None
        keys = ("weights", "input_activations", "output_activations")
        group = {key: found[key].model_dump(mode="json") for key in keys if found.get(key)} | {"targets": ["Linear"]}
        x = found.get("input_activations")
        own = {"quant_method": self.get_name(), "config_groups": {"own": group}, "transform_config": None}
        return self.config | own, bool(x and not x.dynamic)

    def get_scheme(self, layer: nn.Module, layer_name: str | None = None) -> Any:
        entry = layer_name and self._entry(layer, layer_name)
        ours = layer_name and entry and self._scheme(layer_name, *entry)
        return ours or super().get_scheme(layer, layer_name)

    def _refuse_transforms(self, matrices: list[str]) -> None:
        """vLLM applies them around linear layers, and passes over those of experts."""
        as_written = nn.Linear(1, 1, device="meta")  # the writer's targets may name this class
        for name in matrices:
            if any(get_linear_transform_schemes(as_written, name, self.transform_config, {})):
                raise _rotated_experts(name)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts) and layer.ckpt_up_proj_name:
            self._add_fused_moe_to_target_scheme_map()
            parts = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
            first, *others = (self._entry(layer, f"{prefix}.0.{part}") for part in parts)
            if first and all(other == first for other in others):
                self._refuse_transforms([f"{prefix}.0.{part}" for part in parts])
                if ours := self._experts(layer, prefix, *first):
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
                config = {"quant_method": self.get_name(), "global_quant_config": own, "algo_config": algorithms}
                calibrated = bool(x and not x.get("is_dynamic"))
                if isinstance(layer, LinearBase):
                    for part in get_layer_partition_names(prefix, self.packed_modules_mapping):
                        refuse_garbage(config, part)  # a rotation goes by the names of a fused layer's parts
                    self._offered = self._scheme(prefix, config, calibrated)
                elif rotated := [name for name in self.input_rotation_sizes if name.startswith(f"{prefix}.")]:
                    raise _rotated_experts(rotated[0])
                elif ours := self._experts(layer, prefix, config, calibrated):
                    return ours
        return super().get_quant_method(layer, prefix)

    def init_scheme(self, *arguments: Any, **options: Any) -> Any:
        offered, self._offered = self._offered, None
        return offered or super().init_scheme(*arguments, **options)


_CONFIGS = {"compressed-tensors": CompressedTensors, "quark": Quark, "mxfp4": Mxfp4, "gpt_oss_mxfp4": GptOss}


def _served(model: nn.Module) -> dict[nn.Module, Dense | Routed]:
    served: dict[nn.Module, Dense | Routed] = {}
    for layer in model.modules():
        if isinstance(scheme := getattr(layer, "scheme", None), Scheme):
            served[layer] = scheme.dense
        elif isinstance(layer, RoutedExperts) and isinstance(layer.quant_method, ExpertsMethod):
            served[layer] = layer.quant_method.routed
    return served


def _parameter_names(model: nn.Module) -> list[str]:
    """Those that it has, and those that it was built with and has dropped since they were loaded."""
    names = [name for name, _ in (*model.named_parameters(remove_duplicate=False), *model.named_buffers())]
    for prefix, layer in model.named_modules():
        built_with, _ = layerwise.get_layerwise_info(layer).restore_metadata
        names += (f"{prefix}.{name}" for name in built_with)
    return names


def _why_none_is_served(method: str | None, quant_config: Any) -> str:
    if method is None:
        return "its config has no quantization_config"
    if method not in _CONFIGS:
        return f"its quant_method is {method!r}, and the plugin reads only {', '.join(_CONFIGS)}"
    session = getattr(quant_config, "_own_session", None)
    return "; ".join(session.reasons if session else ()) or "its config gives no linear layer or experts MXFP4 weights"


def _create_model(
    loader: Any, create: Callable[..., Any], vllm_config: Any, model_config: Any, prefix: str = ""
) -> Any:
    stated = model_config.hf_config
    if getattr(stated, "quantization_config", None) is None and getattr(stated, "compression_config", None):
        # vLLM builds the layers from either key, but models such as gpt-oss choose how to load by this one alone.
        stated.quantization_config = stated.compression_config
    model = create(loader, vllm_config, model_config, prefix)
    if not _served(model):
        warn_of_no_layers(model_config.model, _why_none_is_served(model_config.quantization, vllm_config.quant_config))
    if model_config.quantization in (None, *_CONFIGS):
        check, load = TensorCheck(_parameter_names(model)), model.load_weights
        model.load_weights = lambda weights, *others, **named: load(check(weights), *others, **named)
    return model


@torch.no_grad()
def _check_graphs_follow(model: Any, weights: Tensors) -> None:
    """Loads each packed layer into stand-ins, so that the model doesn't change."""
    layerwise.initialize_layerwise_reload(model, defer_processing=True)
    try:
        model.load_weights((key, tensor) for key, tensor in weights if tensor.dtype in BYTES)
        for layer, ours in _served(model).items():
            info = layerwise.get_layerwise_info(layer)
            layerwise.materialize_layer(layer, info)
            for name, call in info.loaded_weights:
                call.arguments["param"] = stand_in = getattr(layer, name)
                layerwise._get_original_loader(stand_in)(*call.args, **call.kwargs)
            if info.loaded_weights and not ours.graphs_follow(layer):
                raise stale_graphs(ours.name)
            _restore(layer)  # frees the stand-ins
    finally:
        for layer in model.modules():
            _restore(layer)


def _restore(layer: nn.Module) -> None:
    info = layerwise.get_layerwise_info(layer)
    if info.can_load():
        layerwise._place_kernel_tensors(layer, info)
        info.reset()


def _raise_on_all_ranks(fault: Exception | None) -> None:
    for group in get_tp_group(), get_pp_group():
        faults = [None] * group.world_size
        torch.distributed.all_gather_object(faults, fault, group=group.cpu_group)
        fault = fault or next(filter(None, faults), None)
    if fault:
        raise fault


def _reload(reload: Callable[..., None], vllm_config: Any, model: Any, weights: Tensors, from_checkpoint: bool) -> None:
    """vLLM can't undo half a reload, so whatever would stop one is looked for first, and on every rank."""
    if from_checkpoint and _served(model):
        fault = None
        try:
            # The usual loader's tensors are mapped files, so the list takes no memory.
            weights = [(key, tensor.cpu()) for key, tensor in TensorCheck(_parameter_names(model))(weights)]
            if not vllm_config.model_config.enforce_eager:
                _check_graphs_follow(model, weights)
        except Exception as error:
            fault = error
        _raise_on_all_ranks(fault)
    reload(vllm_config, model, weights, from_checkpoint)


def install(quantize_input: bool | str | None) -> None:
    _Offering.quantize_input = quantize_input
    for name, config in _CONFIGS.items():
        register_quantization_config(name)(config)
    BaseModelLoader.create_model = functools.partialmethod(_create_model, BaseModelLoader.create_model)
    inplace.reload_weights_from_iterator = functools.partial(_reload, inplace.reload_weights_from_iterator)
