"""Keeps a transformers model's config true of its state dict."""

from collections import OrderedDict
from typing import Any

from torch import nn

from .. import checkpoints
from ..checkpoints import gpt_oss, own, quark
from ..checkpoints.findings import Remark, Rotation
from ..nn.linear import Linear
from ..nn.packed import PackedModule
from .stacks import FusedExperts

_OLDER_KEY = "compression_config"
_GPT_OSS_FLOATS = "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"


def configs(model: nn.Module) -> list[Any]:
    """Outermost first. A composite model has one for each part too."""
    found = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in found if hasattr(config, "save_pretrained")}.values())


def _diffusers_models(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "register_to_config")]


def _own(config: Any) -> Any:
    return getattr(config, "quantization_config", None) or getattr(config, _OLDER_KEY, None)


def _stated(config: Any) -> Any:
    stated = _own(config)
    return getattr(stated, "replaced", None) or stated


def stated(model: nn.Module) -> list[Any]:
    """Each `quantization_config` that `model` was built with."""
    every = *configs(model), *(part.config for part in _diffusers_models(model))
    return [each for config in every if (each := _stated(config))]


def roots(model: nn.Module) -> list[str]:
    """The modules that have one, from which it counts its layers' names."""
    return [name for name, module in model.named_modules() if _stated(vars(module).get("config"))]


def _steps(config: Any, loaded: bool) -> list[str]:
    """What hooks may have been doing for a float model. They are not saved. Loading gives rotations to the layers."""
    findings = checkpoints.read(_own(config)) if _own(config) else []
    rotations = [each.label for each in findings if type(each) is Rotation and not loaded]
    return list(dict.fromkeys([*rotations, *(each.step for each in findings if type(each) is Remark and each.step)]))


def packed_layers(model: nn.Module) -> dict[str, PackedModule]:
    return {name: module for name, module in model.named_modules() if isinstance(module, PackedModule)}


def describe(config: Any, layers: dict[str, PackedModule], loaded: bool = True) -> dict[str, Any]:
    """With these, transformers alone gives the same model or raises. An entry is None where the layers differ."""
    packed, steps = layers.values(), _steps(config, loaded)
    modes, roundings = {module.quantize_input for module in packed}, {module.input_rounding for module in packed}
    entries: dict[str, Any] = {"quantize_input": next(iter(modes)) if len(modes) == 1 else None}
    if steps:
        entries["steps"] = steps
    if roundings != {"even"}:
        entries["input_rounding"] = next(iter(roundings)) if len(roundings) == 1 else None
    if None in entries.values():
        entries["layers"] = {name: module._product._asdict() for name, module in layers.items()}
    if any(isinstance(module, Linear) for module in packed):
        # transformers passes over a method that it doesn't know, and then refuses the weights' shapes.
        return {"quant_method": own.METHOD, **entries}
    experts = sum(isinstance(module, FusedExperts) and config.model_type == "gpt_oss" for module in packed)
    if experts == getattr(config, "num_hidden_layers", None) and modes == {False} and not steps:
        return {"quant_method": gpt_oss.METHOD, "modules_to_not_convert": list(_GPT_OSS_FLOATS)}
    # It would draw random experts for keys that it doesn't know. Only a null method stops both it and vLLM.
    return {"quant_method": None, "packed_by": own.METHOD, **entries}


def write(model: nn.Module, *, loaded: bool, exact: bool = False) -> None:
    """`loaded`: the weights are a checkpoint's. `exact`: they also lie and run just as its config says."""
    packed = packed_layers(model)
    for place, config in enumerate(configs(model) if packed else ()):
        old = _stated(config)
        if exact and old and checkpoints.method_of(old) == quark.METHOD:
            config.quantization_config = old  # Quark's names are ours
        elif old or not place:
            # Models may share a config, so ours remembers the writer's. JSON leaves out an OrderedDict's attributes.
            config.quantization_config = OrderedDict(describe(config, packed, loaded))
            vars(config.quantization_config)["replaced"] = old if loaded and not hasattr(old, "replaced") else None
        vars(config).pop(_OLDER_KEY, None)
    for part in _diffusers_models(model):
        if layers := packed_layers(part):
            part.register_to_config(quantization_config=describe(part.config, layers, loaded))


def erase(model: nn.Module) -> None:
    for config in configs(model):
        for key in "quantization_config", "_is_quantized":
            vars(config).pop(key, None)
    for part in _diffusers_models(model):  # whose config is frozen
        entries = {key: value for key, value in part.config.items() if key != "quantization_config"}
        part._internal_dict = type(part.config)(entries)
