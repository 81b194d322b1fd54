"""Saves a model under the keys and the config of the checkpoint that it came from, where no other format holds it all.

A save matches that checkpoint to the model again. Packed weights then go back into their pieces. An expanded weight
can't be rounded again without loss, so its tensors stay in their mapped files, and are written if it has not changed.
"""

import copy
import json
from typing import Any, TypedDict

import torch
from torch import Tensor

from ..checkpoints import entries_of, mlx, modelopt
from ..checkpoints.recipe import Recipe
from ..checkpoints.tensors import Tensors, scan
from ..models.matching import Matching
from ..models.replace import find_layers
from ..models.sources import Source
from ..nn.packed import PackedModule
from . import compat, files, mimo
from .choices import CONFIG_KEYS, Choices
from .unused import forms_of, has_another_head


class Origin(TypedDict):
    """Plain data, as a pickle holds it."""

    tensors: Tensors  # by their keys in the checkpoint. Those that the model holds exactly are on the meta device
    keys: dict[str, str]  # for each that `load_quantized` took, its key in the model's terms
    floats: dict[str, str | None]  # for each of the model's that transformers filled, the key that it only renamed
    fused: Tensors  # MiMo-V2's, whose parts are not among `tensors`
    packed: list[str]  # the names of the layers
    files: dict[str, Any]  # the contents of the config's files


def _same(stored: Tensor | None, held: Tensor | None) -> bool:
    if stored is None or held is None:
        return stored is held
    if stored.is_meta or stored.shape != held.shape:
        return False
    return torch.equal(*(each.detach().contiguous().flatten().view(torch.uint8) for each in (stored.to(held), held)))


def _write_packed(matching: Matching, state: Tensors) -> None:
    """The pieces are views of the tensors to save. It uses up these layers' state."""
    for layer, sources, _ in matching.packed:
        for slot, source in zip(layer.module._slots, sources, strict=True):
            data, scales = (state.pop(f"{layer.names[0]}.{key}") for key in (slot.data, slot.scales))
            shares = source.shares(data.flatten(-2) if slot.blocks else data), source.shares(scales)
            for piece, own_data, own_scales in zip(source.pieces.values(), *shares, strict=True):
                piece.data.copy_(own_data)
                piece.scales.copy_(own_scales)


def _floats(library: compat.Transformers, model: Any, origin: Origin, state: Tensors) -> Tensors:
    """Those that transformers loaded, under the checkpoint's keys, and in its dtypes unless they have changed."""
    renamed = {stored: key for key, stored in origin["floats"].items() if stored}
    tied = model.all_tied_weights_keys
    found = {stored: state[key].clone() if key in tied else state[key] for stored, key in renamed.items()}
    rest = {key: state[key] for key, stored in origin["floats"].items() if not stored and key not in tied}
    for key, tensor in library.reverted(model, rest, library.usual_conversions(model)).items():
        found[next((form for form in forms_of(model, key) if form in origin["tensors"]), key)] = tensor
    return {key: old if _same(old := origin["tensors"].get(key), new) else new for key, new in found.items()}


def _merged(stored: dict[str, Any], read: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """`stored`, with what has changed since it was `read`. transformers would rewrite entries that others need."""
    merged = dict(stored)
    for key, value in now.items():
        if not (key in (*CONFIG_KEYS, mlx.SECOND_KEY) or key.startswith("_") or value == read.get(key)):
            is_part = all(isinstance(each.get(key), dict) for each in (stored, read, now)) and "model_type" in value
            merged[key] = _merged(stored[key], read[key], value) if is_part else value
    return merged


def _config_files(model: Any, origin: Origin, choices: Choices) -> dict[str, Any]:
    stored = origin["files"].get(files.CONFIG, {})
    # A config's class changes the entries that it is given.
    read = type(model.config).from_dict(copy.deepcopy(mimo.translated(stored) if mimo.is_published(stored) else stored))
    config = _merged(stored, *(json.loads(each.to_json_string(use_diff=False)) for each in (read, model.config)))
    config.setdefault("model_type", model.config.model_type)
    if has_another_head(model):
        config["architectures"] = [type(model).__name__]
    if choices.stated != (Choices().taking(read).stated or origin["files"].get(modelopt.FILE)):  # it is the caller's
        config[CONFIG_KEYS[0]] = entries_of(choices.stated or {})
    return origin["files"] | {files.CONFIG: config}


def contents(
    library: compat.Transformers, model: Any, origin: Origin, choices: Choices, state: Tensors
) -> tuple[Tensors, dict[str, Any], list[str]]:
    """The tensors, the config's files and any warnings. A ValueError says what has changed, and spares `state`."""
    layers, keys = find_layers(model), origin["keys"]
    packed = [layer.names[0] for layer in layers if isinstance(layer.module, PackedModule)]
    if changed := set(packed).symmetric_difference(origin["packed"]) or origin["floats"].keys() - state.keys():
        raise ValueError(f"{min(changed)} has been replaced")
    parts = mimo.split(model, origin["fused"]) if origin["fused"] else {}
    stored = {key: parts[key] if key in parts else origin["tensors"][key] for key in keys}
    stored |= {key: torch.empty_like(tensor, device="cpu") for key, tensor in stored.items() if tensor.is_meta}
    given = {key: state[key] for key in origin["floats"]} | {new: stored[key] for key, new in keys.items()}
    stored_keys = {key: key for key in origin["floats"]} | {new: key for key, new in keys.items()}
    recipe = Recipe([choices.stated] if choices.stated else [], choices.product())
    matching = Matching(model, layers, given, scan(given)[0], stored_keys, recipe)
    for layer, sources, product in matching.packed:
        held = [layer.module._buffers[name] for name in layer.module._rotations] or [None] * len(sources)
        if product != layer.module._product or not all(map(_same, (each.rotation for each in sources), held)):
            raise ValueError(f"the product or the rotation of {layer.names[0]} has changed")
    for key, value in matching.values.items():
        if key in origin["floats"] or _same(value.floats(state[key]) if type(value) is Source else value, state[key]):
            continue
        if value is not given.get(key):
            raise ValueError(f"{key} has changed")
        stored[stored_keys[key]] = state[key]
    floats, config_files = _floats(library, model, origin, state), _config_files(model, origin, choices)
    _write_packed(matching, state)
    notes = ["this save keeps its writer's config, so it opens with that one's products"] * recipe.departs
    return floats | {key: stored[key] for key in stored if key not in parts} | origin["fused"], config_files, notes
