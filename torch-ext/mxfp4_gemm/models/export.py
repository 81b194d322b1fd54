"""Turns a packed model into compressed-tensors' format `mxfp4-pack-quantized`, where others read that rightly.

`names` is `pretrained/names.py`'s account of what the model's published checkpoints call its tensors.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from ..checkpoints import compressed_tensors, own
from ..checkpoints.other_formats import FP8_DTYPES
from ..checkpoints.rotations import hadamard
from ..checkpoints.tensors import Tensors
from ..formats.mxfp4 import BLOCK
from ..nn.linear import ROTATION
from ..spec import checks
from .stacks import matrices_of

_FORMAT, _DATA, _SCALES = "mxfp4-pack-quantized", ".weight_packed", ".weight_scale"
_FLOAT = {"type": "float", "symmetric": True}
_MXFP4 = _FLOAT | {"num_bits": 4, "strategy": "group", "group_size": BLOCK, "scale_dtype": "torch.uint8"}
_INPUTS = {
    False: None,
    True: _MXFP4 | {"dynamic": True},
    checks.FP8: _FLOAT | {"num_bits": 8, "strategy": "token", "dynamic": True},
}
_ROTATION_USES = {"location": "input", "inverse": False}, {"location": "weight_input", "inverse": True}
# It passes over the rotation of a head, of experts, and of a layer that it has under another name.
_ROTATED_BY_VLLM = re.compile(r"model\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj")
# transformers passes over rotations, and may draw float experts at random. It quotes this status, and vLLM reads none.
_NOT_FOR_TRANSFORMERS = "open with mxfp4_transformers or vLLM"


def _is_hadamard(rotation: torch.Tensor) -> bool:
    signs, side = rotation.sign().float().cpu(), len(rotation)
    is_orthogonal = torch.equal(signs @ signs.T, side * torch.eye(side))
    return is_orthogonal and torch.equal(signs * side**-0.5, rotation.float().cpu())


def obstacles(model: Any, layers: dict[str, Any], names: Any) -> Iterator[str]:
    """Why transformers or vLLM would take the model, in this format, for another."""
    if own.UNUSED in model._unused_entries or any(
        tensor.dtype in checks.DATA and not key.endswith((_DATA, _SCALES))
        for key, tensor in model._unused_tensors.items()
    ):
        yield "the model came with tensors that only their writer's config accounts for"
    for name in (name for name, parameter in model.named_parameters() if parameter.dtype in FP8_DTYPES):
        yield f"{name} is FP8"
    for name, layer in layers.items():
        yield from names.obstacles(name, layer, matrices_of(layer))
        if layer.input_rounding != "even":
            yield f"{name} quantises its input with {layer.input_rounding!r} rounding"
        for rotation in (tensor for key, tensor in layer.named_buffers() if key.endswith(ROTATION)):
            if not (_ROTATED_BY_VLLM.fullmatch(name) and _is_hadamard(rotation)):
                yield f"vLLM would not apply the rotation of {name}"


def _take_matrices(name: str, layer: Any, state: Tensors, names: Any) -> Iterator[tuple[str, list[torch.Tensor]]]:
    """The name, data and scales of a linear layer, or of each projection of each expert. They leave `state`."""
    for slot in layer._slots:
        pair = [state.pop(f"{name}.{key}") for key in (slot.data, slot.scales)]
        if not slot.blocks:
            yield name, pair
            return
        parts = names.parts(name, slot.data.removesuffix("_blocks"))
        for index, part in enumerate(parts):
            shares = (
                stack[:, index :: len(parts)] if layer.interleaved else stack.chunk(len(parts), 1)[index]
                for stack in pair
            )
            for expert, rows in enumerate(zip(*shares, strict=True)):
                yield f"{name}.{expert}.{part}", [each.flatten(1).clone() for each in rows]


def _take_rotations(layers: dict[str, Any], state: Tensors, names: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """A transform for each matrix, whose signs stay in `state` under the first layer that has it."""
    rotations = {name: state.pop(key).cpu() for name in layers if (key := f"{name}.{ROTATION}") in state}
    groups: dict[str, list[str]] = defaultdict(list)
    for name, rotation in rotations.items():
        groups[next((first for first in groups if torch.equal(rotations[first], rotation)), name)].append(name)
    for index, (first, group) in enumerate(groups.items()):
        signs = state[f"{first}.r{index}_input.weight"] = rotations[first].sign().float()
        # A reader may compute a "hadamard" itself, so that must be Sylvester's.
        kind = "hadamard" if torch.equal(signs, hadamard(len(signs)).sign()) else "random-hadamard"
        uses = [use | {"targets": names.targets(group)} for use in _ROTATION_USES]
        yield f"r{index}", {"type": kind, "head_dim": len(signs), "apply": uses}


def compressed(model: Any, layers: dict[str, Any], state: Tensors, names: Any) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and the `quantization_config`. It uses up `state`."""
    products = defaultdict(list)
    for name, layer in layers.items():
        for matrix, pair in _take_matrices(name, layer, state, names):
            state[matrix + _DATA], state[matrix + _SCALES] = pair
            products[layer.quantize_input].append(matrix)
    groups = {
        f"group_{index}": {
            "format": _FORMAT,
            "targets": names.targets(matrices) if len(products) > 1 else ["Linear"],
            "weights": _MXFP4 | {"dynamic": False},
            "input_activations": _INPUTS[product],
        }
        for index, (product, matrices) in enumerate(products.items())
    }
    transforms = dict(_take_rotations(layers, state, names))
    config = {
        "quant_method": compressed_tensors.METHOD,
        "format": _FORMAT,
        "quantization_status": _NOT_FOR_TRANSFORMERS if transforms or names.splits_float_experts else "compressed",
        "config_groups": groups,
        "ignore": names.float_targets(),
        **({"transform_config": {"config_groups": transforms}} if transforms else {}),
    }
    return names.stored(state), config
