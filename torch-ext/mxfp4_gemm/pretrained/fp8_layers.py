"""Hands a checkpoint's FP8 layers to transformers' own modules, where those run. The rest are expanded to floats."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..checkpoints.other_formats import Fp8
from ..checkpoints.recipe import Recipe
from ..checkpoints.targets import LINEAR
from ..formats.sizes import cdiv
from ..models.replace import Layer, find_layers
from . import compat

_BLOCK, _OLDEST_GPU = 128, (8, 9)


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _OLDEST_GPU


def _arguments(layer: Layer, weight: Fp8) -> dict[str, Any] | None:
    """For the module, or None if its kernels don't take this weight. They have none for a scale in each row."""
    module, (n, k) = layer.module, layer.shape("weight")
    groups = module.n_groups if "GroupedLinear" in type(module).__name__ else None  # DeepSeek-V4's
    if weight.data.dtype != torch.float8_e4m3fn or weight.shape != (n, k) or k % _BLOCK:
        return None
    if (n % (groups * _BLOCK)) if groups else (layer.obstacle or type(module) is not nn.Linear):
        return None
    common = {"out_features": n, **({"in_features_per_group": k, "n_groups": groups} if groups else {"in_features": k})}
    if weight.scales.shape == (cdiv(n, _BLOCK), k // _BLOCK) and weight.block[0] <= _BLOCK == weight.block[1]:
        is_exponent = weight.scales.dtype == torch.float8_e8m0fnu
        return common | {"block_size": (_BLOCK, _BLOCK), "scale_fmt": "ue8m0" if is_exponent else "float"}
    return common if weight.scales.numel() == 1 and not groups else None


def hand_over(
    library: compat.Transformers,
    model: nn.Module,
    weights: Mapping[str, tuple[str, Fp8]],
    devices: Mapping[str, torch.device],
    recipe: Recipe,
) -> Callable[[nn.Module], None] | None:
    """Swaps in empty modules. `weights` has each FP8 weight, and its name in the checkpoint, by that in the model.

    The modules round their inputs to FP8, so they take only layers whose writer does. If there are any, it
    returns what to call with the model once they are on their devices.
    """
    if recipe.rotations or not any(has_fp8(devices[name]) for name in weights if name in devices):
        return None
    found = {}
    for layer in find_layers(model):
        name, *other_names = layer.names
        if name in weights and not (layer.is_stack or other_names) and has_fp8(devices[name]):
            stored_name, weight = weights[name]
            if recipe.has_fp8_inputs([name, stored_name, LINEAR]) and (arguments := _arguments(layer, weight)):
                found[name] = arguments
    if not found:
        return None
    try:
        modules = compat.fp8_modules(library)
    except Exception as error:  # the hub's client has classes of its own
        warnings.warn(f"transformers can't load its FP8 kernels ({error}), so no layer stays FP8", stacklevel=2)
        return None
    for name, arguments in found.items():
        old = model.get_submodule(name)
        with torch.device("meta"):
            kind = modules.grouped if "n_groups" in arguments else modules.linear
            new = kind(has_bias=old.bias is not None, **arguments).requires_grad_(False)
        new.bias = old.bias
        model.set_submodule(name, new.train(old.training))
    return modules.settle
