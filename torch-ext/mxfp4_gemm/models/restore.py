"""Puts float layers back in place of packed ones."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..checkpoints.other_formats import Fp8
from ..nn.peft_stand_ins import StandIn
from ..runtime import compat
from ..spec import checks
from . import record
from .replace import Layer, Model, find_layers, finish, is_adapter
from .saving import PackedModel


def _float_layer(packed: StandIn, dtype: torch.dtype, trainable: bool) -> nn.Module:
    """It shares the biases and hooks."""
    module: Any = copy.copy(packed._shell or nn.Linear(packed.in_features, packed.out_features, False, "meta"))  # type: ignore[arg-type]
    weights = {}
    for matrix in packed._matrices:
        values = packed._floats(matrix, dtype)
        weights[matrix] = nn.Parameter(values.mT.contiguous() if packed._transposed else values, trainable)
    for bias in packed.parameters(recurse=False):
        bias.data = bias.data.to(dtype)
    # Experts have room for biases that the float module never had.
    held = packed._with_weights(weights).items()
    module._parameters = {name: each for name, each in held if each is not None or name not in vars(module)}
    module._modules, module._buffers = dict(module._modules), dict(module._buffers)
    compat.copy_hooks(packed, module)
    return module.train(packed.training)


def _check(layers: list[Layer], adapters: list[Any]) -> None:
    for layer in layers:
        if layer.module._shell is None and layer.is_stack:
            raise ValueError(
                f"{layer.names[0]} doesn't know the float module that it replaced, as in a pickle of version 1.1; "
                "expected a model that from_pretrained has opened. Call save_pretrained, and open that folder"
            )
    if unaware := [each for each in adapters if not hasattr(each, "fan_in_fan_out")]:
        raise ValueError(
            f"{type(unaware[0]).__module__} can't adapt the Conv1D that its layer would become; expected LoRA"
        )


def expand_fp8(model: nn.Module, dtype: torch.dtype | None = None, trainable: bool = False) -> None:
    """The linear layers that `from_pretrained` handed to transformers' FP8 modules."""
    layer: Any
    for layer in model.modules():
        scales = layer._parameters.get("weight_scale_inv") if isinstance(layer, nn.Linear) else None
        if scales is not None and (weight := Fp8.of((), layer.weight, scales)):
            layer.weight = nn.Parameter(weight.floats(dtype or getattr(model, "dtype", torch.bfloat16)), trainable)
            layer.weight_scale_inv = None
            if not hasattr(layer, "n_groups"):  # DeepSeek-V4's grouped layer takes a float weight as it is
                layer.__class__ = nn.Linear


def forget_packing(model: nn.Module) -> None:
    """Once no packed layer is left, nothing may say that the model is quantised."""
    if record.packed_layers(model):
        return
    record.erase(model)
    for part in (module for module in model.modules() if isinstance(module, PackedModel)):
        part.__class__ = part._float_class
        if quantizer := getattr(part, "hf_quantizer", None):
            quantizer.remove_quantization_config(part)
        for name in "_unused_tensors", "_unused_entries":
            vars(part).pop(name, None)


def restore(model: nn.Module, chosen: Callable[[nn.Module], bool], dtype: torch.dtype | None = None) -> None:
    """The packed layers that are `chosen`. Each is freed as soon as it is replaced."""
    if not (
        layers := [each for each in find_layers(model) if isinstance(each.module, StandIn) and chosen(each.module)]
    ):
        return
    adapters: list[Any] = list(filter(is_adapter, model.modules()))
    conv1d = {id(layer.module) for layer in layers if not layer.is_stack and layer.module._transposed}
    on_conv1d = [each for each in adapters if id(each.get_base_layer()) in conv1d]
    _check(layers, on_conv1d)
    # peft's prepare_model_for_kbit_training casts a model's parameters, and a packed layer doesn't hear of it.
    dtype = dtype or getattr(model, "dtype", None)
    expand_fp8(model, dtype, trainable=not adapters)
    while layers:
        layer = layers.pop(0)
        new = _float_layer(layer.module, dtype or layer.module._dtype, trainable=not adapters)
        for name in layer.names:
            model.set_submodule(name, new)
    for part in (part for each in on_conv1d for part in each.modules() if hasattr(part, "fan_in_fan_out")):
        part.fan_in_fan_out = True
    forget_packing(finish(model, loaded=False))


@torch.no_grad()
def dequantize_model(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Undoes `quantize_model` and the loaders in place: each packed layer becomes the float module that it replaced.

    That holds the rounded values, with any rotation folded out, and no longer quantises its input. By default `dtype`
    is a transformers model's own, or else the one that each layer would have had. FP8 layers beside them are
    expanded too. Adapters stay. Returns `model`.
    """
    if dtype is not None:
        checks.dtype("dtype", dtype, checks.FLOATS)
    restore(model, lambda layer: True, dtype)
    return model
