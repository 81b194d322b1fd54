"""Registers the config classes, and wraps the function that builds a model, for which SGLang has no hook."""

import functools
import re
from collections.abc import Callable
from typing import Any

from sglang.srt.layers import quantization
from sglang.srt.model_loader import loader
from torch import nn

from mxfp4_engines import require
from mxfp4_engines.configs import Offering
from mxfp4_engines.layers import watch_loading
from mxfp4_engines.session import warn_of_no_layers
from mxfp4_engines.tensors import TensorCheck, Tensors

from . import PLUGIN
from .configs import CONFIGS
from .methods import ExpertsMethod, InPlace

_QUANTIZATION = "sglang.srt.layers.quantization"
PRIVATE_NAMES = {
    f"{_QUANTIZATION}.base_config:FusedMoEMethodBase": "get_moe_runner_backend restore_weights_before_loading",
    f"{_QUANTIZATION}.compressed_tensors.compressed_tensors:CompressedTensorsConfig": "get_linear_scheme",
    f"{_QUANTIZATION}.quark.quark:QuarkConfig": "get_linear_scheme",
}
# SGLang calls the experts' parameters `weight` for every writer, and few of its models rename compressed-tensors' keys.
_PACKED_EXPERTS = re.compile(r"(\.experts\.\d+\.\w+\.weight)_packed$")


def _ours(model: nn.Module) -> dict[nn.Module, InPlace]:
    found = ((layer, vars(layer).get(name)) for layer in model.modules() for name in ("scheme", "quant_method"))
    return {layer: each for layer, each in found if isinstance(each, InPlace)}


def _load(
    load: Callable[..., Any], ours: dict[nn.Module, InPlace], weights: Tensors, *others: Any, **named: Any
) -> Any:
    """Some of SGLang's updates come straight here, and expect parameters that lie as the checkpoint's tensors do."""
    if any(isinstance(each, ExpertsMethod) for each in ours.values()):
        weights = ((_PACKED_EXPERTS.sub(r"\1", key), tensor) for key, tensor in weights)
    prepared = {layer: each for layer, each in ours.items() if each.is_prepared}
    for layer, each in prepared.items():
        each.restore_weights_before_loading(layer)
    try:
        return load(weights, *others, **named)
    finally:
        for layer, each in prepared.items():
            each.process_weights_after_loading(layer)


def _build(build: Callable[..., Any], model_config: Any, load_config: Any, quant_config: Any = None) -> Any:
    model = build(model_config, load_config, quant_config)
    ours, method = _ours(model), model_config.quantization
    if not ours:
        warn_of_no_layers(PLUGIN, model_config.model_path, method, CONFIGS, quant_config)
        return model
    # Beside FP8 layers SGLang takes scales as floats too.
    check = iter if method == "fp8" else TensorCheck([name for name, _ in model.named_parameters()])
    watch, load = watch_loading({layer: each.served for layer, each in ours.items()}), model.load_weights
    model.load_weights = lambda weights, *others, **named: _load(load, ours, watch(check(weights)), *others, **named)
    return model


def install(quantize_input: bool | str | None) -> None:
    require(PRIVATE_NAMES)
    Offering.quantize_input = quantize_input
    for registry in quantization.QUANTIZATION_METHODS, quantization.CPU_QUANTIZATION_METHODS:
        registry.update(CONFIGS)
    loader._initialize_model = functools.partial(_build, loader._initialize_model)
