"""Checks a checkpoint's other tensors against a model's, and makes room for them where the model has none."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from ..nn.packed import PackedModule
from ..runtime import compat
from .replace import Layer, join

Tensors = dict[str, torch.Tensor]
_LISTED = 5  # keys that a message spells out
_QUANTISED_ERROR = 0.3  # relative; MXFP4 gives about 0.12, and an unrelated tensor at least 1
# What a key that the model lacks is for.
_UNSUPPORTED_KEYS = {
    r"\.[qkv]_scale$": "a quantised KV cache",
    r"\.(input|output)_(scale|quantizer\.scale)$": "a static scale for activations",
    r"(_rotation|_(input|output)\.weight)$": "a rotation",
    r"(prescale|smooth\w*|pre_quant_scale)$": "a smoothing scale",
}


def listing(keys: Collection[str]) -> str:
    more = f" and {len(keys) - _LISTED} more" * (len(keys) > _LISTED)
    return ", ".join(list(keys)[:_LISTED]) + more


def purpose(key: str) -> str:
    purposes = (label for pattern, label in _UNSUPPORTED_KEYS.items() if re.search(pattern, key))
    return next((f". That looks like {label}, which the config doesn't account for" for label in purposes), "")


def float_state(model: nn.Module, replaced: list[Layer]) -> dict[str, Any]:
    """The model's state, without the weights that packed layers will hold."""
    state = model.state_dict(keep_vars=True)
    for layer in replaced:
        held = layer.matrices
        if isinstance(layer.module, PackedModule):
            slots = layer.module._slots
            held = (*layer.module._rotations, *(name for slot in slots for name in (slot.data, slot.scales)))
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


def complete(model: nn.Module, state: dict[str, Any], given: dict[str, Any], expanded: Tensors) -> dict[str, Any]:
    """A checked value for each key of `state`. Of tied tensors a checkpoint need hold only one."""
    if unexpected := [key for key in (*given, *expanded) if key not in state]:
        raise ValueError(
            f"state_dict has {listing(unexpected)}, for which the model has no place{purpose(unexpected[0])}"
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
        raise ValueError(f"state_dict lacks {listing(missing)}. {cause}")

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


def materialize(
    model: nn.Module,
    state: dict[str, Any],
    values: dict[str, Any],
    place: Callable[[str, torch.device | None], torch.device],
) -> list[tuple[nn.Module, str, torch.Tensor]]:
    """A real tensor for each place where the model has one on the meta device: empty, if it is about to be loaded.

    `place` gives the device from a module's name, and that of the tensor that it will get.
    """
    real: dict[int, torch.Tensor] = {}
    for key, tensor in state.items():
        if isinstance(tensor, torch.Tensor) and tensor.is_meta and id(tensor) not in real:
            empty = torch.empty_like(tensor, device=place(key.rpartition(".")[0], values[key].device))
            real[id(tensor)] = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
    places = []
    for name, module in model.named_modules():
        tensors = compat.own_tensors(module)
        places += [(module, key, real[id(tensor)]) for key, tensor in tensors.items() if id(tensor) in real]
        unsaved = [key for key in compat.unsaved_buffers(module) if getattr(tensors.get(key), "is_meta", False)]
        if unsaved:
            places += [(module, *item) for item in _recompute(model, name, sorted(unsaved), place(name, None)).items()]
    return places
