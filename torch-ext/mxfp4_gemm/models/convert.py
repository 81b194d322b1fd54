"""Quantises a model's layers in place."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable

import torch

from ..checkpoints.rotations import hadamard, rotate
from ..formats.mxfp4 import ROUNDING_CARRY, Pair
from ..nn.packed import PackedModule, Product
from ..ops.quantize import quantize
from ..spec import checks
from .replace import (
    OTHER_EXPERTS,
    Layer,
    Model,
    find_layers,
    finish,
    is_adapter,
    other_experts,
    pack_layer,
    replace_layer,
)
from .skipping import skipped

_COPIED_AT_ONCE = 1 << 22  # weights


def _quantize(weight: torch.Tensor, rotation: torch.Tensor | None, rounding: str) -> Pair:
    """With a rotation R that is W R, so that (x R)(W R).T is x W.T. What must be copied first is taken in parts."""
    if rotation is None and weight.is_contiguous():
        return quantize(weight, rounding=rounding)
    parts = weight.split(max(_COPIED_AT_ONCE // max(weight.shape[1:].numel(), 1), 1))
    floats = (part if rotation is None else rotate(part, rotation).float() for part in parts)
    data, scales = zip(*(quantize(part, rounding=rounding) for part in floats), strict=True)
    return torch.cat(data), torch.cat(scales)


def _takes_rotation(layer: Layer, side: int) -> bool:
    return not layer.is_stack and layer.shape("weight")[-1] % side == 0


def quantize_matrix(
    layer: Layer, weight: torch.Tensor, rounding: str, rotation: int | None
) -> tuple[Pair, torch.Tensor | None]:
    """One of a layer's float weights, as the layer holds them. With the rotation that went into it."""
    turn = hadamard(rotation) if rotation and _takes_rotation(layer, rotation) else None
    return _quantize(weight.detach().mT if layer.transposed else weight.detach(), turn, rounding), turn


def _warn(notes: dict[str, str]) -> None:
    """Once for a layer and its like in the model's other blocks."""
    alike = defaultdict(list)
    for name, note in notes.items():
        alike[re.sub(r"\.\d+\.", "..", name), note].append(name)
    for (_, note), (first, *others) in alike.items():
        warnings.warn(f"{first} is {note}" + f". So are {len(others)} more like it" * bool(others), stacklevel=3)


def quantize_model(
    model: Model,
    *,
    quantize_input: bool | str = False,
    rounding: str = "even",
    skip: Iterable[str] | None = None,
    input_rounding: str = "even",
    rotation: int | None = None,
) -> Model:
    """Packs `model`'s linear layers and transformers' experts in place, for any of `matmul`'s products.

    `rounding` is the weights'. `rotation` folds a Hadamard matrix of that size into each linear layer.
    `skip` holds fnmatch patterns for a module's full name or its last part, or regular expressions after "re:"; a match
    leaves the module and all that it holds. None leaves the head, routers and gates, and gpt-oss's attention.
    A layer that can't be converted is left as it is, with a warning. Returns `model`.
    """
    product = Product.checked(quantize_input, input_rounding)
    if isinstance(rotation, bool) or not isinstance(rotation, int | None):
        raise TypeError(f"rotation is {type(rotation).__name__}; expected the size of a Hadamard matrix, such as 32")
    if rotation is not None and (rotation < 1 or rotation.bit_count() != 1):
        raise ValueError(f"rotation is {rotation}; expected a power of two, such as 32")
    checks.choice("rounding", rounding, ROUNDING_CARRY)
    layers = find_layers(model)
    kept = skipped(model, layers, skip)
    done = [layer for layer in layers if layer.module not in kept and isinstance(layer.module, PackedModule)]
    layers = [layer for layer in layers if layer.module not in kept and not isinstance(layer.module, PackedModule)]
    notes = dict.fromkeys(other_experts(model, kept), f"left unquantised: {OTHER_EXPERTS}")
    for layer in layers:
        if layer.obstacle:
            notes[layer.names[0]] = f"left unquantised: {layer.obstacle}"
        elif rotation and not _takes_rotation(layer, rotation):
            reason = f"only a linear layer whose K is a multiple of {rotation} takes one"
            notes[layer.names[0]] = f"quantised without a rotation: {reason}"
    if any(not layer.obstacle for layer in layers) and any(map(is_adapter, model.modules())):
        raise ValueError("model has adapters of peft's; expected them merged, or added after quantize_model")
    _warn(notes)
    changed = bool(layers := [layer for layer in layers if not layer.obstacle])
    other_product = quantize_input and any(layer.module._product != product for layer in done)
    if done and not changed and (other_product or rounding != "even" or rotation):
        raise ValueError(
            f"{done[0].names[0]} is MXFP4 already, and no layer is left to take quantize_input, rounding or rotation; "
            "expected a float model. load_quantized gives packed layers another product"
        )
    while layers:
        layer = layers.pop(0)  # so that each float weight is freed as soon as it is replaced
        quantized = [quantize_matrix(layer, getattr(layer.module, name), rounding, rotation) for name in layer.matrices]
        pairs, turns = zip(*quantized, strict=True)
        replace_layer(model, layer, pack_layer(layer, pairs, product, turns))
    return finish(model, changed=changed, loaded=False)
