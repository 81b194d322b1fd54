"""Quantises a model's layers in place."""

import warnings
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import nn

from ..formats.mxfp4 import ROUNDING_CARRY, Pair
from ..nn.packed import PackedModule, Product
from ..ops.quantize import quantize
from ..spec import checks
from . import answers, record
from .replace import Layer, find_layers, pack_layer, replace_layer
from .rotations import hadamard, rotate
from .skipping import skipped

Model = TypeVar("Model", bound=nn.Module)
_ROTATED_AT_ONCE = 1 << 22  # weights


def _check_side(side: object) -> None:
    if isinstance(side, bool) or not isinstance(side, int):
        raise TypeError(f"rotation is {type(side).__name__}; expected the size of a Hadamard matrix, such as 32")
    if side < 1 or side.bit_count() != 1:
        raise ValueError(f"rotation is {side}; expected a power of two, such as 32")


def _quantize(weight: torch.Tensor, rounding: str) -> Pair:
    """A transposed stack is no matrix, and `quantize` would copy it whole to make it one."""
    if weight.dim() == 2 or weight.is_contiguous():
        return quantize(weight, rounding=rounding)
    data, scales = zip(*(quantize(matrix, rounding=rounding) for matrix in weight), strict=True)
    return torch.stack(data), torch.stack(scales)


def _quantize_rotated(weight: torch.Tensor, rotation: torch.Tensor, rounding: str) -> Pair:
    """W R, so that (x R)(W R).T is x W.T."""
    chunks = weight.split(max(_ROTATED_AT_ONCE // max(weight.shape[1], 1), 1))
    parts = [quantize(rotate(rows, rotation).float(), rounding=rounding) for rows in chunks]
    data, scales = zip(*parts, strict=True)
    return torch.cat(data), torch.cat(scales)


def _to_pack(layers: list[Layer], kept: set[nn.Module], product: Product, rounds_anew: bool) -> list[Layer]:
    """Raises where the caller's choices would reach no layer."""
    packed = [layer for layer in layers if layer.module not in kept and isinstance(layer.module, PackedModule)]
    floats = [layer for layer in layers if layer.module not in kept and not isinstance(layer.module, PackedModule)]
    unmet = [layer for layer in packed if rounds_anew or (product.quantize_input and layer.module._product != product)]
    if unmet and all(layer.obstacle for layer in floats):
        raise ValueError(
            f"{unmet[0].names[0]} is MXFP4 already, and no layer is left to take quantize_input, rounding or rotation; "
            "expected a float model. load_quantized gives packed layers another product"
        )
    return floats


def _takes_rotation(layer: Layer, side: int) -> bool:
    return not layer.is_stack and layer.shape("weight")[-1] % side == 0


def _pack(layer: Layer, product: Product, rounding: str, side: int | None) -> PackedModule:
    weights = [layer.float_weight(matrix) for matrix in layer.matrices]
    if side is None or not _takes_rotation(layer, side):
        pairs = [_quantize(weight, rounding) for weight in weights]
        return pack_layer(layer, pairs, product, [None] * len(pairs))
    rotation = hadamard(side).to(weights[0].device)
    return pack_layer(layer, [_quantize_rotated(weights[0], rotation, rounding)], product, [rotation])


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
    if rotation is not None:
        _check_side(rotation)
    checks.choice("rounding", rounding, ROUNDING_CARRY)
    layers = find_layers(model)
    layers = _to_pack(layers, skipped(model, layers, skip), product, rounding != "even" or rotation is not None)
    for layer in layers:
        if layer.obstacle:
            warnings.warn(f"{layer.names[0]} is left unquantised: {layer.obstacle}", stacklevel=2)
        elif rotation and not _takes_rotation(layer, rotation):
            reason = f"only a linear layer whose K is a multiple of {rotation} takes one"
            warnings.warn(f"{layer.names[0]} is quantised without a rotation: {reason}", stacklevel=2)
    changes = any(not layer.obstacle for layer in layers)
    while layers:
        layer = layers.pop(0)  # so that each float weight is freed as soon as it is replaced
        if not layer.obstacle:
            replace_layer(model, layer, _pack(layer, product, rounding, rotation))
    if changes:
        record.write(model, loaded=False)
    answers.attach(model)
    return model
