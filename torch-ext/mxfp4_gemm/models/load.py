"""Loads an MXFP4 checkpoint into a model. Everything is checked and built before the model is changed."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..checkpoints.recipe import Recipe
from ..checkpoints.tensors import Packed, Tensors, join, scan, tensors_of
from ..nn.packed import PackedModule, Product
from ..ops.quantize import dequantize
from . import floats, record, unused
from .matching import Matching, Source, float_dtype
from .replace import Layer, Model, find_layers, finish, pack_layer, replace_layer

Device = torch.device | str | int
_OLD_NAME, _NEW_NAME = ".block_sparse_moe.", ".mlp."  # of the block in Mixtral and its kin


def _stored_keys(
    model: nn.Module, state_dict: Mapping[str, Any], rename: Callable[[str], str] | None
) -> dict[str, str]:
    """Each key as the model would have it, with the key in the checkpoint."""
    moved = not any(_OLD_NAME in f".{name}." for name, _ in model.named_modules())
    keys: dict[str, str] = {}
    for key in state_dict:
        new = rename(key) if rename else key.replace(_OLD_NAME, _NEW_NAME) if moved else key
        if keys.setdefault(new, key) != key:
            raise ValueError(f"state_dict has both {keys[new]} and {key}; expected one")
    return keys


def _weights(given: Tensors, lacks_config: bool) -> dict[str, Packed]:
    """Raises unless the checkpoint has some, and all its quantised weights are MXFP4 that can be run."""
    weights, foreign = scan(tensors_of(given))
    if foreign:
        raise ValueError(foreign[0] + f". {len(foreign) - 1} more weights are not MXFP4 either" * (len(foreign) > 1))
    if hollow := [key for key, value in given.items() if getattr(value, "is_meta", False)]:
        raise ValueError(f"state_dict has {floats.listing(hollow)} on the meta device; expected tensors with values")
    if not weights:
        raise ValueError("state_dict holds no MXFP4 weight. For a float one, call load_state_dict, then quantize_model")
    # auto-round stores rotated weights under this name, and no tensor beside them shows it.
    if lacks_config and (key := next((key for key in given if key.endswith(".weight_packed")), None)):
        raise ValueError(
            f"state_dict has {key}, but the model's config has no quantization_config to say whether that is rotated; "
            "expected the config that its writer saved. If it is not, {'quant_method': 'compressed-tensors'} will do"
        )
    return weights


def _by_float_keys(given: Tensors, weights: dict[str, Packed], float_keys: set[str]) -> Tensors:
    """The checkpoint, with each MXFP4 weight as one entry."""
    parts = {key for weight in weights.values() for key in (weight.data_key, weight.scales_key)}
    entries = {key: value for key, value in given.items() if key not in parts}
    for name, weight in weights.items():
        if entries.setdefault(key := name if name in float_keys else join(name, "weight"), weight) is not weight:
            raise ValueError(f"state_dict has both {key} and {weight.data_key}; expected one")
    return entries


def _pack(layer: Layer, sources: list[Source], product: Product, place: Callable[..., torch.device]) -> PackedModule:
    held, first = getattr(layer.module, layer.weight_keys[0]), next(iter(sources[0].pieces.values()))
    device = place(layer.names[0], first.data.device) if held.is_meta else held.device
    pairs = [
        (
            source.join((piece.data for piece in source.pieces.values()), device),
            source.join((piece.scales for piece in source.pieces.values()), device),
        )
        for source in sources
    ]
    return pack_layer(layer, pairs, product, [source.rotation for source in sources])


@torch.no_grad()
def load_quantized(
    model: Model,
    state_dict: Mapping[str, Any],
    *,
    quantize_input: bool | str | None = None,
    input_rounding: str = "even",
    device: Device | Callable[[str], Device] | None = None,
    rename: Callable[[str], str] | None = None,
) -> Model:
    """Loads a whole checkpoint in place, keeping its MXFP4 weights packed, for any of `matmul`'s products.

    By default each layer's product is as a transformers model's config says, or else weight-only. Rotations are
    always applied. Tensors take the model's dtypes and devices. Where the model is on the meta device they go to
    `device`, which may be a function of a module's name, or else stay on their own. `rename` turns each key into the
    model's. A tensor that is missing, unexpected, misshapen or in another quantised format is an error that names it,
    and leaves the model untouched. Layers that are packed already keep their addresses. Returns `model`.
    """
    chosen = Product.checked(False if quantize_input is None else quantize_input, input_rounding)
    layers = find_layers(model)
    tensors_of(state_dict)
    stored_keys, stated = _stored_keys(model, state_dict, rename), record.stated(model)
    unused_keys, unused_entries = unused.find(model, layers, stored_keys, stated)
    given = {new: state_dict[old] for new, old in stored_keys.items() if old not in unused_keys}
    weights = _weights(given, lacks_config=bool(record.configs(model)) and not stated)

    def place(name: str, own: torch.device | None) -> torch.device:
        wanted = device(name) if callable(device) else device
        return torch.device((own or next(iter(weights.values())).data.device) if wanted is None else wanted)

    recipe = Recipe(stated, None if quantize_input is None else chosen)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if sharded := [key for key, value in parameters.items() if hasattr(value, "device_mesh")]:
        raise ValueError(f"{sharded[0]} is sharded, as by distributed_config or tp_plan; expected a whole model")
    float_keys = {join(name, matrix) for layer in layers for name in layer.names for matrix in layer.matrices}
    matching = Matching(model, _by_float_keys(given, weights, {*float_keys, *parameters}), stored_keys, recipe)
    for layer in layers:
        matching.add(layer)
    matching.rotations.check_all_used()
    state = floats.float_state(model, [layer for layer, _, _ in matching.packed])
    rest = {key: value for key, value in matching.left.items() if key not in matching.rotations.taken}
    for key, weight in rest.items():
        if isinstance(weight, Packed) and key in parameters:
            rest[key] = dequantize(weight.data, weight.scales, float_dtype(parameters[key]))
            matching.expanded[key] = "it is not a linear layer"
    values = floats.complete(model, state, rest, matching.expanded)
    real = floats.materialize(model, state, values, place)
    notes = [f"{key.removesuffix('.weight')} is left unquantised: {why}" for key, why in matching.expanded.items()]
    for note in *recipe.notes, *notes:
        warnings.warn(note, stacklevel=3)
    packed = [(layer, _pack(layer, sources, product, place)) for layer, sources, product in matching.packed]
    for layer, new in packed:
        if isinstance(layer.module, PackedModule):
            layer.module._check_graphs(layer.names[0], new._contents())

    for layer, new in packed:
        replace_layer(model, layer, new)
    for old, new_tensor in real.items():
        torch.utils.swap_tensors(old, new_tensor)  # so that whatever shares it still does
    model.load_state_dict(values, strict=False)
    copies = {key: state_dict[key].to("cpu", copy=True) for key in sorted(unused_keys)}
    vars(model).update(_unused_tensors=copies, _unused_entries=unused_entries)
    kept_keys = len(rest) + 2 * len(weights) == len(given) and not any(layer.is_stack for layer, _ in packed)
    return finish(model, loaded=True, exact=kept_keys and not notes and not recipe.notes)
