"""Loads an MXFP4 checkpoint into a model. Everything is checked and built before the model is changed."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..checkpoints.recipe import Recipe
from ..checkpoints.tensors import Packed, Quantized, Tensors, scan, tensors_of
from ..nn.packed import PackedModule, Product
from . import floats, record, unused
from .keys import placed
from .matching import Matching
from .replace import Layer, Model, find_layers, finish, pack_layer, replace_layer
from .sources import Source

Device = torch.device | str | int


def _stored_keys(
    model: nn.Module, state_dict: Mapping[str, Any], rename: Callable[[str], str] | None
) -> dict[str, str]:
    """Each key as the model would have it, with the key in the checkpoint."""
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    keys: dict[str, str] = {}
    for key in state_dict:
        new = placed(rename(key) if rename else key, modules)
        if keys.setdefault(new, key) != key:
            raise ValueError(f"state_dict has both {keys[new]} and {key}; expected one")
    return keys


def _weights(given: Tensors, lacks_config: bool) -> dict[str, Quantized]:
    """Raises unless some of the checkpoint's weights are MXFP4, and all can be run."""
    weights, foreign = scan(tensors_of(given))
    if foreign:
        raise ValueError(foreign[0] + f". {len(foreign) - 1} more weights are like it" * (len(foreign) > 1))
    if hollow := [key for key, value in given.items() if getattr(value, "is_meta", False)]:
        raise ValueError(f"state_dict has {floats.listing(hollow)} on the meta device; expected tensors with values")
    if weights and not any(isinstance(weight, Packed) for weight in weights.values()):
        first = next(iter(weights.values())).keys[0]
        raise ValueError(f"state_dict holds no MXFP4 weight: {first} looks like FP8 or integers, and so do all others")
    if not weights:
        raise ValueError("state_dict holds no MXFP4 weight. For a float one, call load_state_dict, then quantize_model")
    # auto-round stores rotated weights under this name, and no tensor beside them shows it.
    if lacks_config and (key := next((key for key in given if key.endswith(".weight_packed")), None)):
        raise ValueError(
            f"state_dict has {key}, but the model's config has no quantization_config to say whether that is rotated; "
            "expected the config that its writer saved. If it is not, {'quant_method': 'compressed-tensors'} will do"
        )
    return weights


def _pack(layer: Layer, sources: list[Source], product: Product, place: Callable[..., torch.device]) -> PackedModule:
    held = getattr(layer.module, layer.weight_keys[0])
    device = place(layer.names[0], sources[0].device) if held.is_meta else held.device
    pairs = [
        (
            source.join((piece.data for piece in source.pieces.values()), device),
            source.join((piece.scales for piece in source.pieces.values()), device),
        )
        for source in sources
    ]
    return pack_layer(layer, pairs, product, [source.rotation for source in sources])


def _notes(expanded: dict[str, str | None]) -> list[str]:
    reasons = {key.removesuffix(".weight"): why for key, why in expanded.items()}
    notes = [f"{name} is left unquantised: {why}" for name, why in reasons.items() if why]
    if others := [name for name, why in reasons.items() if not why]:
        notes.append(f"these weights are FP8 or integers, and are expanded to floats: {floats.listing(others)}")
    return notes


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
    model's. FP8 weights and MLX's integers are expanded. A tensor that is missing, unexpected, misshapen or in any
    other quantised format is an error that names it, and leaves the model untouched. Layers that are packed already
    keep their addresses. Returns `model`.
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
    if sharded := [key for key, value in model.named_parameters() if hasattr(value, "device_mesh")]:
        raise ValueError(f"{sharded[0]} is sharded, as by distributed_config or tp_plan; expected a whole model")
    matching = Matching(model, layers, given, weights, stored_keys, recipe)
    state, values = matching.state, matching.values
    real = floats.materialize(model, state, values, place)
    notes = _notes(matching.expanded)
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
    sources = {key: value for key, value in values.items() if isinstance(value, Source)}
    model.load_state_dict({key: value for key, value in values.items() if key not in sources}, strict=False)
    for key, source in sources.items():
        state[key].copy_(source.floats(state[key]))
    copies = {key: state_dict[key].to("cpu", copy=True) for key in sorted(unused_keys)}
    vars(model).update(_unused_tensors=copies, _unused_entries=unused_entries)
    every = [source for _, each, _ in matching.packed for source in each]
    is_plain = all(len(source.size) == 2 and source.parts == 1 and source.rotation is None for source in every)
    kept_keys = is_plain and len(every) == len(weights) and not sources
    return finish(model, loaded=True, exact=kept_keys and not notes and not recipe.notes)
