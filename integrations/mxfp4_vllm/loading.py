"""vLLM has no hook for a model as a whole, so `install` wraps the functions that build, start and reload one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.reload import inplace, layerwise
from vllm.v1.worker.worker_base import WorkerWrapperBase

from mxfp4_engines import require
from mxfp4_engines.configs import Offering
from mxfp4_engines.layers import Served, watch_loading
from mxfp4_engines.session import Session, stale_graphs, warn_of_no_layers
from mxfp4_engines.tensors import BYTES, TensorCheck, Tensors

from . import PLUGIN
from .configs import CONFIGS
from .methods import ExpertsMethod, Scheme

_LAYERS = "vllm.model_executor.layers"
PRIVATE_NAMES = {
    f"{_LAYERS}.quantization.compressed_tensors.compressed_tensors:CompressedTensorsConfig": "get_scheme",
    f"{_LAYERS}.quantization.quark.quark:QuarkConfig": "init_scheme",
    f"{_LAYERS}.fused_moe:RoutedExperts": "_get_quant_method _expert_routing_tables expert_map",
    f"{_LAYERS}.fused_moe.config:FusedMoEConfig": "use_mori_epv1_kernels",
    f"{_LAYERS}.fused_moe.experts.lora_experts_mixin:LoRAExpertsMixin": "_lora_context apply_w13_lora apply_w2_lora",
    f"{_LAYERS}.fused_moe.fused_moe_method_base:FusedMoEMethodBase": "maybe_roundup_sizes",
    f"{_LAYERS}.fused_moe.modular_kernel:FusedMoEExpertsModular": (
        "expects_unquantized_inputs finalize_weight_and_reduce_impl workspace_shapes activation_format"
    ),
    "vllm.model_executor.model_loader.reload.layerwise": (
        "initialize_layerwise_reload get_layerwise_info materialize_layer _get_original_loader _place_kernel_tensors"
    ),
}


def _served(model: nn.Module) -> dict[nn.Module, Served]:
    served: dict[nn.Module, Served] = {}
    for layer in model.modules():
        # auto-round keeps the scheme in the layer's method.
        owner = layer if hasattr(layer, "scheme") else getattr(layer, "quant_method", None)
        if isinstance(scheme := getattr(owner, "scheme", None), Scheme):
            served[layer] = scheme.dense
        elif isinstance(layer, RoutedExperts):
            method = getattr(layer.quant_method, "old_quant_method", layer.quant_method)  # which LoRA wraps
            if isinstance(method, ExpertsMethod):
                served[layer] = method.routed
    return served


def _parameter_names(model: nn.Module) -> list[str]:
    """Those that it has, and those that it was built with and has dropped since they were loaded."""
    names = [name for name, _ in (*model.named_parameters(remove_duplicate=False), *model.named_buffers())]
    for prefix, layer in model.named_modules():
        built_with, _ = layerwise.get_layerwise_info(layer).restore_metadata
        names += (f"{prefix}.{name}" for name in built_with)
    return names


def _tensor_check(model: nn.Module, quant_config: Any) -> Callable[[Tensors], Tensors]:
    """Beside FP8 layers vLLM takes scales as floats too, and knows no rotation."""
    return iter if isinstance(quant_config, Fp8Config) else TensorCheck(_parameter_names(model))


def _create_model(
    loader: Any, create: Callable[..., Any], vllm_config: Any, model_config: Any, prefix: str = ""
) -> Any:
    stated = model_config.hf_config
    if getattr(stated, "quantization_config", None) is None and getattr(stated, "compression_config", None):
        # vLLM builds the layers from either key, but models such as gpt-oss choose how to load by this one alone.
        stated.quantization_config = stated.compression_config
    model = create(loader, vllm_config, model_config, prefix)
    served, method, quant_config = _served(model), model_config.quantization, vllm_config.quant_config
    if not served:
        warn_of_no_layers(PLUGIN, model_config.model, method, CONFIGS, quant_config)
    if method in (None, *CONFIGS):
        check, watch, load = _tensor_check(model, quant_config), watch_loading(served), model.load_weights
        model.load_weights = lambda weights, *others, **named: load(watch(check(weights)), *others, **named)
    return model


def _allocate_cache(worker: Any, allocate: Callable[..., None], *arguments: Any, **named: Any) -> None:
    """By now vLLM has compiled the model, and the memory that its KV cache will take is still free."""
    Session.stop_postponing()
    allocate(worker, *arguments, **named)


@torch.no_grad()
def _check_graphs_follow(model: Any, weights: Tensors) -> None:
    """Loads each packed layer into stand-ins, so that the model doesn't change."""
    layerwise.initialize_layerwise_reload(model, defer_processing=True)
    try:
        model.load_weights((key, tensor) for key, tensor in weights if tensor.dtype in BYTES or "scale" in key)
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


def _reload(
    reload: Callable[..., None], vllm_config: Any, model: Any, weights: Tensors, from_checkpoint: bool, **named: Any
) -> None:
    """vLLM can't undo half a reload, so whatever would stop one is looked for first, and on every rank."""
    if from_checkpoint and _served(model):
        fault = None
        try:
            # The usual loader's tensors are mapped files, so the list takes no memory.
            weights = [(key, tensor.cpu()) for key, tensor in _tensor_check(model, vllm_config.quant_config)(weights)]
            if not vllm_config.model_config.enforce_eager:
                _check_graphs_follow(model, weights)
        except Exception as error:
            fault = error
        _raise_on_all_ranks(fault)
    reload(vllm_config, model, weights, from_checkpoint, **named)


def install(quantize_input: bool | str | None) -> None:
    require(PRIVATE_NAMES)
    Offering.quantize_input = quantize_input
    for name, config in CONFIGS.items():
        register_quantization_config(name)(config)
    BaseModelLoader.create_model = functools.partialmethod(_create_model, BaseModelLoader.create_model)
    Session.postponed, allocate = [], WorkerWrapperBase.initialize_from_config
    WorkerWrapperBase.initialize_from_config = functools.partialmethod(_allocate_cache, allocate)
    inplace.reload_weights_from_iterator = functools.partial(_reload, inplace.reload_weights_from_iterator)
