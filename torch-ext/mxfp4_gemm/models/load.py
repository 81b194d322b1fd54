"""Loads an MXFP4 checkpoint into a model. Everything is checked and built before the model is changed."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ..checkpoints.recipe import Recipe
from ..checkpoints.tensors import scan, tensors_of
from ..nn.packed import PackedModule, Product
from . import answers, floats, record
from .convert import Model
from .floats import listing
from .matching import Job, Matching
from .replace import find_layers, pack_layer, replace_layer

Device = torch.device | str | int
_OLD_NAME, _NEW_NAME = ".block_sparse_moe.", ".mlp."  # of the block in Mixtral and its kin


def _stored_keys(
    model: nn.Module, state_dict: Mapping[str, Any], rename: Callable[[str], str] | None
) -> dict[str, str]:
    """Each key as the model would have it, with the key in the checkpoint."""
    tensors_of(state_dict)
    moved = not any(_OLD_NAME in f".{name}." for name, _ in model.named_modules())
    keys: dict[str, str] = {}
    for key in state_dict:
        new = rename(key) if rename else key.replace(_OLD_NAME, _NEW_NAME) if moved else key
        if keys.setdefault(new, key) != key:
            raise ValueError(f"state_dict has both {keys[new]} and {key}; expected one")
    return keys


def _check_needs_no_config(keys: Iterable[str]) -> None:
    """auto-round stores rotated weights under this name, and no tensor beside them shows it."""
    if key := next((key for key in keys if key.endswith(".weight_packed")), None):
        raise ValueError(
            f"state_dict has {key}, but the model's config has no quantization_config to say whether that is rotated; "
            "expected the config that its writer saved. If it is not, {'quant_method': 'compressed-tensors'} will do"
        )


def _pack(job: Job, place: Callable[[str, torch.device | None], torch.device]) -> PackedModule:
    module, first = job.layer.module, job.sources[0].packed[0].data
    held = getattr(module, module._slots[0].data if isinstance(module, PackedModule) else job.layer.matrices[0])
    device = place(job.layer.names[0], first.device) if held.is_meta else held.device
    dense = torch.contiguous_format
    rotations = [each if each is None else each.to(device, copy=True, memory_format=dense) for each in job.rotations]
    return pack_layer(job.layer, [source.pair(device) for source in job.sources], job.product, rotations)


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
    layers, stored_keys = find_layers(model), _stored_keys(model, state_dict, rename)
    given = {new: state_dict[old] for new, old in stored_keys.items()}
    weights, foreign = scan(given)
    if foreign:
        raise ValueError(foreign[0] + f". {len(foreign) - 1} more weights are not MXFP4 either" * (len(foreign) > 1))
    if hollow := [key for key, value in given.items() if getattr(value, "is_meta", False)]:
        raise ValueError(f"state_dict has {listing(hollow)} on the meta device; expected tensors that hold values")
    if not weights:
        raise ValueError("state_dict holds no MXFP4 weight. For a float one, call load_state_dict, then quantize_model")

    def place(name: str, own: torch.device | None) -> torch.device:
        wanted = device(name) if callable(device) else device
        return torch.device((own or next(iter(weights.values())).data.device) if wanted is None else wanted)

    stated = record.stated(model)
    if not stated and any(hasattr(vars(module).get("config"), "save_pretrained") for module in model.modules()):
        _check_needs_no_config(given)
    recipe = Recipe(stated, None if quantize_input is None else chosen)
    matching = Matching(model, given, stored_keys, weights, recipe)
    for layer in layers:
        matching.add(layer)
    rest, state = matching.rest(), floats.float_state(model, [job.layer for job in matching.jobs])
    needed = {key: value for key, value in rest.items() if key in state or not recipe.is_spare(key)}
    values = floats.complete(model, state, needed, matching.expanded)
    places, notes = floats.materialize(model, state, values, place), [*recipe.notes(), *matching.notes]
    for note in notes:
        warnings.warn(note, stacklevel=2)
    packed = {job.layer.module: _pack(job, place) for job in matching.jobs}
    for layer, *_ in matching.jobs:
        if isinstance(layer.module, PackedModule):
            layer.module._check_graphs(layer.names[0], packed[layer.module]._contents())

    for layer, *_ in matching.jobs:
        if not isinstance(layer.module, PackedModule):
            replace_layer(model, layer, packed[layer.module])
        else:
            layer.module._fill(packed.pop(layer.module)._contents())
    for module, name, tensor in places:
        setattr(packed.get(module, module), name, tensor)
    model.load_state_dict(values, strict=False)
    kept_keys = len(needed) + 2 * len(weights) == len(given) and not any(job.layer.is_stack for job in matching.jobs)
    record.write(model, loaded=True, exact=kept_keys and not notes)
    answers.attach(model)
    return model
