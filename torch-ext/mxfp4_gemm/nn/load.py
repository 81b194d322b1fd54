"""Loads an MXFP4 checkpoint into a model. Everything is checked and built before the model is changed."""

import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from ..ops.quantize import dequantize
from ..runtime import compat
from ..spec import checks
from . import answers, checkpoints, record, writers
from .checkpoints import Packed
from .convert import Model
from .gpt_oss import PROJECTIONS
from .linear import ROTATION
from .packed import PackedModule, Product, warn_of_stale_graphs
from .replace import Layer, find_layers, join, pack_layer, replace_layer

Tensors = dict[str, torch.Tensor]
_LISTED = 5  # keys that a message spells out
_QUANTISED_ERROR = 0.3  # relative; MXFP4 gives about 0.12, and an unrelated tensor at least 1
# What a key that the model lacks is for.
_UNSUPPORTED_KEYS = {
    r"\.[qkv]_scale$": "a quantised KV cache",
    r"\.(input|output)_(scale|quantizer\.scale)$": "a static scale for activations",
    r"(_rotation|_(input|output)\.weight)$": "a rotation",
    r"\.experts\.\d+\.": "a separate matrix for each expert",
}


def _listing(keys: Collection[str]) -> str:
    more = f" and {len(keys) - _LISTED} more" * (len(keys) > _LISTED)
    return ", ".join(list(keys)[:_LISTED]) + more


def _purpose(key: str) -> str:
    purposes = (purpose for pattern, purpose in _UNSUPPORTED_KEYS.items() if re.search(pattern, key))
    return next((f". That looks like {purpose}, which is not supported" for purpose in purposes), "")


def _check_shape(weight: Packed, expected: tuple[int, ...], given: Mapping[str, Any]) -> None:
    shape = (*weight.data.shape[:-1], 2 * weight.data.shape[-1])
    if shape != expected:
        raise ValueError(
            f"{weight.data_key} has shape {tuple(given[weight.data_key].shape)}, which holds a weight of shape "
            f"{shape}; expected {expected}, as in the model"
        )


def _match(
    model: nn.Module, layers: list[Layer], weights: dict[str, Packed], given: Mapping[str, Any]
) -> tuple[list[tuple[Layer, list[Packed]]], Tensors, list[str]]:
    """The layers to pack with their weights; then the expanded weights of those that stay float, and why they do."""
    weights, packable, expanded, notes = dict(weights), [], {}, []

    def expand(key: str, weight: Packed, like: torch.Tensor, transposed: bool, obstacle: str) -> None:
        values = dequantize(weight.data, weight.scales, like.dtype if like.dtype in checks.FLOATS else torch.float32)
        expanded[key] = values.mT if transposed else values
        notes.append(f"{key.removesuffix('.weight')} is left unquantised: {obstacle}")

    for layer in layers:
        found: dict[str, Packed] = {}
        for name in layer.names:
            for matrix in layer.matrices:
                if weight := weights.pop(name if matrix == "weight" else join(name, matrix), None):
                    _check_shape(weight, layer.shape(matrix), given)
                    found[matrix] = weight
        if len(found) == len(layer.matrices) and not layer.obstacle:
            packable.append((layer, [found[matrix] for matrix in layer.matrices]))
        elif isinstance(layer.module, PackedModule):
            raise ValueError(f"state_dict lacks MXFP4 weights for {layer.names[0]}, which the model has quantised")
        else:
            obstacle = layer.obstacle or "the checkpoint has only one of its weights in MXFP4"
            for matrix, weight in found.items():
                expand(join(layer.names[0], matrix), weight, getattr(layer.module, matrix), layer.transposed, obstacle)

    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, weight in weights.items():
        key = name if name in parameters else join(name, "weight")
        if key not in parameters:
            raise ValueError(
                f"state_dict has {weight.data_key}, but the model has no layer {name!r} to take it{_purpose(key)}"
            )
        _check_shape(weight, tuple(parameters[key].shape), given)
        expand(key, weight, parameters[key], False, "it is not a linear layer")
    return packable, expanded, notes


def _float_state(model: nn.Module, replaced: list[Layer]) -> dict[str, Any]:
    """The model's state, without the weights that packed layers will hold."""
    state = model.state_dict(keep_vars=True)
    for layer in replaced:
        held = layer.matrices
        if isinstance(layer.module, PackedModule):
            held = tuple(name for slot in layer.module._slots for name in (slot.data, slot.scales, ROTATION))
        for name in layer.names:
            for attribute in held:
                state.pop(join(name, attribute), None)
    return state


def _agree(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    if first.shape != second.shape:
        return False
    first, second = first.detach(), second.detach().to(first.device)
    if not tolerance:
        return torch.equal(first, second.to(first.dtype))
    return bool(torch.dist(first.float(), second.float()) <= tolerance * first.float().norm())


def _complete(model: nn.Module, state: dict[str, Any], given: dict[str, Any], expanded: Tensors) -> dict[str, Any]:
    """A checked value for each key of `state`. Of tied tensors a checkpoint need hold only one."""
    if unexpected := [key for key in (*given, *expanded) if key not in state]:
        raise ValueError(
            f"state_dict has {_listing(unexpected)}, for which the model has no place{_purpose(unexpected[0])}"
        )
    tied = defaultdict(list)
    for key, tensor in state.items():
        tied[id(tensor) if isinstance(tensor, torch.Tensor) else key].append(key)
    values: dict[str, Any] = {}
    for keys in tied.values():
        # A float that the checkpoint holds is more exact than a quantised copy of it.
        sources = [(key, source[key]) for source in (given, expanded) for key in keys if key in source]
        for key, value in sources[1:]:
            first_key, first = sources[0]
            if not _agree(first, value, _QUANTISED_ERROR if key in expanded and first_key in given else 0):
                raise ValueError(
                    f"{first_key} and {key} differ in state_dict; expected one tensor, as the model ties them"
                )
        if sources:
            values |= dict.fromkeys(keys, sources[0][1])
    if missing := [key for key in state if key not in values]:
        untied = set(missing) & set(getattr(model, "_tied_weights_keys", None) or ())
        cause = "If it is tied, call model.tie_weights() first" if untied else "Is a shard missing?"
        raise ValueError(f"state_dict lacks {_listing(missing)}. {cause}")

    for key, value in values.items():
        if isinstance(target := state[key], torch.Tensor):
            if value.shape != target.shape:
                raise ValueError(
                    f"{key} has shape {tuple(value.shape)}; expected {tuple(target.shape)}, as in the model"
                )
            wide = value.is_floating_point() and value.dtype.itemsize > 1
            if value.dtype != target.dtype and target.is_floating_point() and not wide:
                raise ValueError(f"{key} is {value.dtype}, so it looks quantised; expected {target.dtype} or MXFP4")
    return values


def _recompute(model: nn.Module, name: str, buffers: list[str], device: torch.device) -> Tensors:
    """A module's buffers that no checkpoint holds, such as rotary frequencies, by transformers' `_init_weights`."""
    parts = name.split(".")
    owners = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1))
    initialize = next((owner._init_weights for owner in owners if hasattr(owner, "_init_weights")), None)
    # A buffer that ends the same from two different starts has been written.
    trials = []
    for fill in (0, 1):
        twin = copy.deepcopy(model.get_submodule(name))
        for buffer in buffers:
            setattr(twin, buffer, torch.full_like(getattr(twin, buffer), fill, device=device))
        if callable(initialize):
            with torch.no_grad():
                initialize(twin)
        trials.append({buffer: getattr(twin, buffer) for buffer in buffers})
    for buffer, value in trials[0].items():
        if value.is_meta or not torch.equal(value, trials[1][buffer]):
            raise ValueError(
                f"{join(name, buffer)} is on the meta device and is not saved in state dicts; expected it to hold its "
                "values. Give it them first, or build the model under accelerate's init_empty_weights"
            )
    return trials[0]


def _materialize(
    model: nn.Module, state: dict[str, Any], values: dict[str, Any], device: torch.device
) -> list[tuple[nn.Module, str, torch.Tensor]]:
    """A real tensor for each place where the model has one on the meta device: empty, if it is about to be loaded."""
    real: dict[int, torch.Tensor] = {}
    for key, tensor in state.items():
        if isinstance(tensor, torch.Tensor) and tensor.is_meta and id(tensor) not in real:
            empty = torch.empty_like(tensor, device=values[key].device)
            real[id(tensor)] = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
    places = []
    for name, module in model.named_modules():
        tensors = compat.own_tensors(module)
        places += [(module, key, real[id(tensor)]) for key, tensor in tensors.items() if id(tensor) in real]
        unsaved = [key for key in compat.unsaved_buffers(module) if getattr(tensors.get(key), "is_meta", False)]
        if unsaved:
            places += [(module, *item) for item in _recompute(model, name, sorted(unsaved), device).items()]
    return places


def _rotation_keys(layer: Layer, given: Mapping[str, Any]) -> list[str]:
    """Where a linear layer's rotation is stored, checked. One of integers is another writer's, and means another."""
    keys = [join(name, ROTATION) for name in layer.names if layer.matrices != PROJECTIONS]
    keys = [key for key in keys if isinstance(given.get(key), torch.Tensor) and given[key].is_floating_point()]
    for key in keys:
        checks.rotation(given[key], layer.shape("weight")[-1], key)
    return keys


def _pack(layer: Layer, weights: list[Packed], product: Product, given: Mapping[str, Any]) -> PackedModule:
    module = layer.module
    held = getattr(module, module._slots[0].data if isinstance(module, PackedModule) else layer.matrices[0])
    device = weights[0].data.device if held.is_meta else held.device
    pairs = [(weight.data.to(device, copy=True), weight.scales.to(device, copy=True)) for weight in weights]
    rotations = (given[key].detach().to(device, copy=True) for key in _rotation_keys(layer, given))
    return pack_layer(layer, pairs, product, next(rotations, None))


def load_quantized(
    model: Model, state_dict: Mapping[str, Any], *, quantize_input: bool | str = False, input_rounding: str = "even"
) -> Model:
    """Loads a whole checkpoint in place, keeping its MXFP4 weights packed, for any of `matmul`'s products.

    Tensors take the model's dtypes and devices; where the model is on the meta device, they stay on their own. A
    tensor that is missing, unexpected, misshapen or in another quantised format is an error that names it, and
    leaves the model untouched. So is a rotation or the like in a transformers model's config; where that has other
    activations, there is a warning. Layers that are packed already keep their addresses. Returns `model`.
    """
    product = Product.checked(quantize_input, input_rounding)
    layers = find_layers(model)
    weights, foreign = checkpoints.scan(state_dict)
    if foreign:
        raise ValueError(foreign[0] + f". {len(foreign) - 1} more weights are not MXFP4 either" * (len(foreign) > 1))
    if hollow := [key for key, value in state_dict.items() if getattr(value, "is_meta", False)]:
        raise ValueError(f"state_dict has {_listing(hollow)} on the meta device; expected tensors that hold values")
    if not weights:
        raise ValueError("state_dict holds no MXFP4 weight. For a float one, call load_state_dict, then quantize_model")

    differences = writers.check(record.stated(model), product)
    packable, expanded, notes = _match(model, layers, weights, state_dict)
    state = _float_state(model, [layer for layer, _ in packable])
    taken = {key for weight in weights.values() for key in (weight.data_key, weight.scales_key)}
    taken |= {key for layer, _ in packable for key in _rotation_keys(layer, state_dict)}
    values = _complete(model, state, {key: value for key, value in state_dict.items() if key not in taken}, expanded)
    places = _materialize(model, state, values, next(iter(weights.values())).data.device)
    for note in (*differences, *notes):
        warnings.warn(note, stacklevel=2)
    packed = {layer.module: _pack(layer, found, product, state_dict) for layer, found in packable}

    stale = []
    for layer, _ in packable:
        if not isinstance(layer.module, PackedModule):
            replace_layer(model, layer, packed[layer.module])
        elif layer.module._take(packed.pop(layer.module)):
            stale.append(layer.names[0])
    for module, name, tensor in places:
        setattr(packed.get(module, module), name, tensor)
    model.load_state_dict(values, strict=False)
    record.write(model, loaded=True, exact=not differences and not notes)
    answers.attach(model)
    if stale:
        warn_of_stale_graphs(_listing(stale), stacklevel=2)
    return model
