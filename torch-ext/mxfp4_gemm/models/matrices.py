"""Takes a packed model apart into the single matrices that compressed-tensors stores.

`names` is `mxfp4_transformers`' account of what the model's published checkpoints call its tensors.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from ..checkpoints import export
from ..checkpoints.export import Matrix, Misread
from ..checkpoints.own import UNUSED
from ..checkpoints.tensors import Tensors
from ..nn.linear import ROTATION, Linear
from ..nn.packed import PackedModule
from ..spec import checks
from .stacks import matrices_of


def _experts(name: str, layer: Any, state: Tensors, names: Any) -> Iterator[Matrix]:
    for matrix, slot in zip(matrices_of(layer), layer._slots, strict=True):
        data, scales = state.pop(f"{name}.{slot.data}").flatten(-2), state.pop(f"{name}.{slot.scales}")
        bias, rotation = (state.pop(f"{name}.{matrix}_{key}", None) for key in ("bias", ROTATION))
        parts, height = names.parts(name, matrix), data.shape[1]
        for expert, (index, part) in itertools.product(range(len(data)), enumerate(parts)):
            share = slice(index * height // len(parts), (index + 1) * height // len(parts))
            rows = expert, slice(index, None, len(parts)) if layer.interleaved else share
            yield Matrix(
                name=f"{name}.{expert}.{part}",
                data=data[rows].clone(),
                scales=scales[rows].clone(),
                bias=None if bias is None else bias[rows].clone(),
                rotation=rotation,
                product=layer.quantize_input,
            )


def _matrices(name: str, layer: PackedModule, state: Tensors, names: Any) -> Iterator[Matrix]:
    """Takes a layer's tensors out of `state`."""
    if layer.input_rounding != "even":
        raise Misread(f"{name} quantises its input with {layer.input_rounding!r} rounding")
    if obstacle := names.obstacle(name, matrices_of(layer)):
        raise Misread(obstacle)
    if isinstance(layer, Linear):
        yield Matrix(
            name=name,
            data=state.pop(f"{name}.weight"),
            scales=state.pop(f"{name}.weight_scale"),
            bias=state.pop(f"{name}.bias", None),
            rotation=state.pop(f"{name}.{ROTATION}", None),
            product=layer.quantize_input,
        )
    else:
        yield from _experts(name, layer, state, names)


def _floats(tensors: Tensors) -> Iterator[str]:
    """Whatever a reader might take for a linear layer. vLLM's routers are, though transformers' are not."""
    for key, tensor in tensors.items():
        name, _, last = key.rpartition(".")
        if tensor.dtype in checks.DATA and last not in ("weight_packed", "weight_scale"):
            raise Misread(f"{key}, which the model doesn't use, is in another writer's format")
        if (last, tensor.dim()) in (("weight", 2), ("down_proj", 3)):
            yield name if last == "weight" else f"{name}.*"


def compressed(
    model: Any, layers: dict[str, PackedModule], state: Tensors, names: Any
) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and the `quantization_config`, or else `Misread`."""
    if UNUSED in model._unused_entries:
        raise Misread("the model came with calibrated tensors that only their writer's config accounts for")
    state, floats = dict(state), dict(model.named_parameters(remove_duplicate=False)) | model._unused_tensors
    matrices = [each for name, layer in layers.items() for each in _matrices(name, layer, state, names)]
    packed, config = export.write(matrices, list(_floats(floats)), names)
    return model._unused_tensors | names.stored(state | packed), config | model._unused_entries
