"""Writes MXFP4 matrices as compressed-tensors does, in its format `mxfp4-pack-quantized`."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ..formats.mxfp4 import BLOCK
from ..spec.checks import FP8
from .rotations import hadamard
from .targets import REGEX

_FORMAT = "mxfp4-pack-quantized"
_FLOAT = {"type": "float", "symmetric": True}
_MXFP4 = _FLOAT | {"num_bits": 4, "strategy": "group", "group_size": BLOCK, "scale_dtype": "torch.uint8"}
_INPUTS = {
    False: None,
    True: _MXFP4 | {"dynamic": True},
    FP8: _FLOAT | {"num_bits": 8, "strategy": "token", "dynamic": True},
}
# It passes over the rotation of a head, of experts, and of a layer that it has under another name.
_ROTATED_BY_VLLM = re.compile(r"model\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj")
# transformers passes over rotations, and may draw float experts at random. It quotes this status, and vLLM reads none.
_NOT_FOR_TRANSFORMERS = "open with mxfp4_transformers or vLLM"


class Misread(Exception):
    """Why transformers or vLLM would take a model in this format for another."""


class Matrix(NamedTuple):
    """A linear layer, or one projection of one expert."""

    name: str
    data: torch.Tensor
    scales: torch.Tensor
    bias: torch.Tensor | None
    rotation: torch.Tensor | None
    product: bool | str  # its `quantize_input`


def _stored_rotation(rotation: torch.Tensor, name: str) -> tuple[str, torch.Tensor]:
    """Its type, and its signs. A reader may compute a "hadamard" itself, so that must be Sylvester's."""
    signs, side = rotation.sign().float(), len(rotation)
    is_orthogonal = torch.equal(signs @ signs.T, side * torch.eye(side))
    if not is_orthogonal or not torch.equal(signs * side**-0.5, rotation.float()):
        raise Misread(f"{name} is rotated by no Hadamard matrix")
    return "hadamard" if torch.equal(signs, hadamard(side).sign()) else "random-hadamard", signs


def _by_rotation(matrices: Iterable[Matrix]) -> list[tuple[torch.Tensor, list[str]]]:
    groups: list[tuple[torch.Tensor, list[str]]] = []
    for matrix in matrices:
        if matrix.rotation is not None:
            if not _ROTATED_BY_VLLM.fullmatch(matrix.name):
                raise Misread(f"{matrix.name} is rotated")
            if not (same := [names for rotation, names in groups if torch.equal(rotation, matrix.rotation)]):
                groups.append((matrix.rotation, []))
            (same[0] if same else groups[-1][1]).append(matrix.name)
    return groups


def write(matrices: list[Matrix], floats: list[str], names: Any) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The tensors and the `quantization_config`. That lists a matrix, or one of the `floats`, by all its `names`."""

    def listed(layers: Iterable[str]) -> list[str]:
        return [REGEX + re.escape(name[:-1]) if name.endswith("*") else name for name in names.aliases(layers)]

    tensors: dict[str, torch.Tensor] = {}
    products = defaultdict(list)
    for matrix in matrices:
        parts = {"weight_packed": matrix.data, "weight_scale": matrix.scales, "bias": matrix.bias}
        tensors |= {f"{matrix.name}.{key}": value for key, value in parts.items() if value is not None}
        products[matrix.product].append(matrix.name)
    groups = {
        f"group_{index}": {
            "format": _FORMAT,
            "targets": listed(layers) if len(products) > 1 else ["Linear"],
            "weights": _MXFP4 | {"dynamic": False},
            "input_activations": _INPUTS[product],
        }
        for index, (product, layers) in enumerate(products.items())
    }
    transforms = {}
    for index, (rotation, layers) in enumerate(_by_rotation(matrices)):
        kind, tensors[f"{layers[0]}.r{index}_input.weight"] = _stored_rotation(rotation, layers[0])
        uses = [{"location": "input", "inverse": False}, {"location": "weight_input", "inverse": True}]
        apply = [use | {"targets": listed(layers)} for use in uses]
        transforms[f"r{index}"] = {"type": kind, "head_dim": len(rotation), "apply": apply}
    config = {
        "quant_method": "compressed-tensors",
        "format": _FORMAT,
        "quantization_status": _NOT_FOR_TRANSFORMERS if transforms or names.splits_float_experts else "compressed",
        "config_groups": groups,
        "ignore": listed(floats),
    }
    return tensors, config | ({"transform_config": {"config_groups": transforms}} if transforms else {})
