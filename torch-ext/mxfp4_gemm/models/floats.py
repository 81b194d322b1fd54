"""Checks a checkpoint's other tensors against a model's, and makes room for them where the model has none."""

import copy
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from ..checkpoints.tensors import Tensors, join
from ..runtime import compat
from ..spec import checks
from .replace import Layer
from .sources import Source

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
    return ", ".join(list(keys)[:_LISTED]) + f" and {len(keys) - _LISTED} more" * (len(keys) > _LISTED)


def float_state(model: nn.Module, replaced: list[Layer]) -> Tensors:
    """The model's state, without the weights that packed layers will hold."""
    held = {join(name, key) for layer in replaced for name in layer.names for key in layer.weight_keys}
    return {key: value for key, value in model.state_dict(keep_vars=True).items() if key not in held}


def _agree(like: torch.Tensor, values: tuple[Any, Any], tolerance: float) -> bool:
    first, second = (value.floats(like) if isinstance(value, Source) else value for value in values)
    if tolerance and first.shape == second.shape:
        return bool(torch.dist(first.float(), second.to(first.device).float()) <= tolerance * first.float().norm())
    return torch.equal(first, second.to(first))


def complete(model: nn.Module, state: Tensors, given: Tensors, expanded: Collection[str]) -> Tensors:
    """A checked value for each key of `state`. Of tied tensors a checkpoint need hold only one."""
    if unexpected := [key for key in given if key not in state]:
        labels = [label for pattern, label in _UNSUPPORTED_KEYS.items() if re.search(pattern, unexpected[0])]
        cause = f". That looks like {labels[0]}, which the config doesn't account for" if labels else ""
        raise ValueError(f"state_dict has {listing(unexpected)}, for which the model has no place{cause}")
    ties = {key: id(tensor) if isinstance(tensor, torch.Tensor) else key for key, tensor in state.items()}
    firsts: dict[int | str, str] = {}
    # A float that the checkpoint holds is more exact than a quantised copy of it.
    for key in sorted(given, key=expanded.__contains__):
        first = firsts.setdefault(ties[key], key)
        tolerance = _QUANTISED_ERROR if key in expanded and first not in expanded else 0
        if first != key and not _agree(state[key], (given[first], given[key]), tolerance):
            raise ValueError(f"{first} and {key} differ in state_dict; expected one tensor, as the model ties them")
    values = {key: given[firsts[tie]] for key, tie in ties.items() if tie in firsts}
    if missing := [key for key in state if key not in values]:
        untied = set(missing) & set(getattr(model, "_tied_weights_keys", None) or ())
        cause = "If it is tied, call model.tie_weights() first" if untied else "Is a shard missing?"
        raise ValueError(f"state_dict lacks {listing(missing)}. {cause}")

    for key, value in values.items():
        if isinstance(target := state[key], torch.Tensor):
            checks.exact_shape(key, value, tuple(target.shape), ", as in the model")
            wide = isinstance(value, Source) or (value.is_floating_point() and value.dtype.itemsize > 1)
            if not wide and value.dtype != target.dtype and target.is_floating_point():
                raise ValueError(f"{key} is {value.dtype}, so it looks quantised; expected {target.dtype} or MXFP4")
    return values


def _initialized(model: nn.Module, name: str, buffers: Tensors) -> nn.Module:
    """A copy of a module with these buffers, after the `_init_weights` of the nearest transformers model."""
    twin, parts = copy.deepcopy(model.get_submodule(name)), name.split(".")
    for key, buffer in buffers.items():
        setattr(twin, key, buffer)
    owners: Any = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1))
    if initialize := next((owner._init_weights for owner in owners if hasattr(owner, "_init_weights")), None):
        initialize(twin)
    return twin


def materialize(
    model: nn.Module, state: Tensors, values: Tensors, place: Callable[[str, torch.device | None], torch.device]
) -> dict[torch.Tensor, torch.Tensor]:
    """A real tensor for each that the model has on the meta device: empty, if it is about to be loaded.

    `place` gives the device from a module's name, and that of the tensor that it will get.
    """
    real = {}
    for key, tensor in state.items():
        if getattr(tensor, "is_meta", False) and tensor not in real:
            empty = torch.empty_like(tensor, device=place(key.rpartition(".")[0], values[key].device))
            real[tensor] = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
    # No checkpoint holds some buffers, such as rotary frequencies. One that ends the same from two starts is computed.
    for name, module in model.named_modules():
        buffers = module.named_buffers(recurse=False)
        unsaved = {key: each for key, each in buffers if each.is_meta and key in compat.unsaved_buffers(module)}
        starts = (
            {key: torch.full_like(each, fill, device=place(name, None)) for key, each in unsaved.items()}
            for fill in (0, 1)
        )
        twins = [_initialized(model, name, start) for start in starts if start]
        for key, buffer in unsaved.items():
            real[buffer], other = (getattr(twin, key) for twin in twins)
            if other.is_meta or not torch.equal(real[buffer], other):
                raise ValueError(
                    f"{join(name, key)} is on the meta device and is not saved in state dicts; expected it to hold its "
                    "values. Give it them first, or build the model under accelerate's init_empty_weights"
                )
    return real
