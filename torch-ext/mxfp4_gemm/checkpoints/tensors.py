"""Recognises the quantised weights among a checkpoint's tensors. The caller's own library opens the file."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..formats.mxfp4 import BLOCK, BLOCK_BYTES, Pair
from ..formats.sizes import cdiv
from ..ops.quantize import dequantize
from ..spec import checks
from .other_formats import FP8_DTYPES, Affine, Fp8

Tensors = dict[str, Any]
# The suffix of a weight's data, and those that its scales may have.
_SUFFIXES = {
    "._weight_qdata": ("._weight_scale",),  # torchao
    ".weight_packed": (".weight_scale",),  # compressed-tensors
    # Most writers'; Quark's; DeepSeek-V4's; Ling's and most FP8 weights'; MLX's
    ".weight": (".weight_scale", ".weight_quantizer.scale", ".scale", ".weight_scale_inv", ".scales"),
    "_blocks": ("_scales",),  # gpt-oss, and this package's experts
    "_proj_qdata": ("_proj_scale",),  # torchao's stacks, such as `experts._down_proj_qdata`
}
# Tensors that only other formats put beside a weight.
_FOREIGN_SUFFIXES = {
    ".weight_global_scale": "NVFP4",
    ".weight_scale_2": "NVFP4",
    "._weight_per_tensor_scale": "NVFP4",
    ".weight_zero_point": "an integer format",
    ".weight_quantizer.zero_point": "an integer format",
    "._weight_zero_point": "an integer format",
    ".weight_g_idx": "an integer format",
    ".weight.absmax": "a bitsandbytes format",
    ".SCB": "a bitsandbytes format",
}
_MLX_WORD, _MLX_OFFSETS = torch.uint32, ".biases"
_EXPECTED = "expected MXFP4, or beside it scaled FP8 or MLX's affine integers"
_SWIZZLE_TILE = 128, 4  # scales, stored as 32 rows of 16


class Packed(NamedTuple):
    """One MXFP4 weight of a checkpoint."""

    keys: tuple[str, ...]  # of its data and its scales
    data: torch.Tensor
    scales: torch.Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], 2 * self.data.shape[-1]

    def floats(self, dtype: torch.dtype, device: torch.device | None = None) -> torch.Tensor:
        return dequantize(self.data.to(device), self.scales.to(device), dtype)


Quantized = Packed | Fp8 | Affine


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def _with_suffix(key: str, old: str, new: str) -> str | None:
    """None if the key lacks the old one. A lone layer's keys have no name, and so no dot, before their suffix."""
    return (f".{key}".removesuffix(old) + new)[1:] if f".{key}".endswith(old) else None


def tensors_of(state_dict: Mapping[str, Any]) -> Tensors:
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict is {type(state_dict).__name__}; expected a mapping from names to tensors, such as "
            "safetensors.torch.load_file or model.state_dict returns"
        )
    if others := [key for key in state_dict if not isinstance(key, str)]:
        raise TypeError(f"state_dict has the key {others[0]!r}; expected strings")
    tensors = {key: value for key, value in state_dict.items() if not key.endswith("_extra_state")}
    for key, value in tensors.items():
        checks.tensor(key, value)
        if hasattr(value, "qdata"):
            raise TypeError(
                f"{key} is torchao's {type(value).__name__}; expected plain tensors: call flatten_tensor_state_dict"
            )
    return tensors


def _other_format(data: torch.Tensor, scales: torch.Tensor | None) -> str | None:
    """What a quantised weight looks like, unless that is MXFP4, whole or damaged."""
    if data.dtype not in checks.DATA:
        return "FP8" if data.is_floating_point() else "INT4 or another integer format"
    if scales is not None and scales.dtype not in checks.SCALES:
        integers = f"INT8, INT4 or another format with {scales.dtype} scales"
        return "NVFP4" if scales.dtype == torch.float8_e4m3fn else integers
    if scales is not None and data.dim() > 1 and data.shape[:-1] == scales.shape[:-1] and scales.numel():
        by_bytes = {8: "NVFP4, with one scale per 16 elements", 24: "MXFP6", 32: "MXFP8, MXFP6 or MXINT8"}
        return next((name for size, name in by_bytes.items() if data.shape[-1] == size * scales.shape[-1]), None)
    return None


def _unswizzled(scales: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """torchao's `quantize_` stores scales in Blackwell's tiles. Those of no such size are returned as they are."""
    rows, (height, width) = math.prod(shape[:-1]), _SWIZZLE_TILE
    down, across = cdiv(rows, height), cdiv(shape[-1], width)
    if (
        scales.shape[-2:] != (cdiv(shape[-2], height) * 32, across * 16)
        or scales.numel() != down * across * height * width
    ):
        return scales
    tiles = scales.reshape(down, across, 32, height // 32, width).permute(0, 3, 2, 1, 4)
    return tiles.reshape(down * height, across * width)[:rows, : shape[-1]].reshape(shape)


def _as_plain(data_key: str, scales_key: str, data: torch.Tensor, scales: torch.Tensor) -> Packed:
    data, scales = data.detach().view(torch.uint8), scales.detach().view(torch.uint8)
    checks.same_device({data_key: data.device, scales_key: scales.device})
    checks.rank(data_key, data.shape, "(N, K/2) or (E, N, K/2)", 2, 3)
    checks.whole_blocks(data_key, data.shape, 2 * data.shape[-1])
    expected = (*data.shape[:-1], data.shape[-1] // BLOCK_BYTES)
    if data_key.endswith("_qdata") and scales.shape != expected:
        scales = _unswizzled(scales, expected)
    checks.plain_scales(f"beside {data_key} of shape {tuple(data.shape)}, {scales_key}", scales.shape, expected)
    return Packed(keys=(data_key, scales_key), data=data, scales=scales)


def _expandable(tensors: Tensors, key: str, scales_key: str, data: torch.Tensor) -> Fp8 | Affine | str | None:
    """A weight that is FP8 or MLX's integers, or what is wrong with it."""
    scales, offsets_key = tensors[scales_key], _with_suffix(key, ".weight", _MLX_OFFSETS) or ""
    misfit = f"{scales_key} ({scales.dtype}, shape {tuple(scales.shape)}) does not fit {key}"
    if tensors[key].dtype == _MLX_WORD and scales.dtype in checks.FLOATS:
        if offsets_key not in tensors:
            return f"{key} has no offsets; expected {offsets_key} too. Is a shard missing?"
        is_grouped = scales.shape[:-1] == data.shape[:-1] and scales.numel() and data.shape[-1] % scales.shape[-1] == 0
        if not is_grouped or scales.shape != tensors[offsets_key].shape:
            return f"{misfit} and {offsets_key}; expected a scale and an offset for each group of each row"
        return Affine(keys=(key, scales_key, offsets_key), data=data, scales=scales, offsets=tensors[offsets_key])
    if tensors[key].dtype == _MLX_WORD and data.shape == (*scales.shape[:-1], BLOCK * scales.shape[-1]):
        data = data.view(torch.float8_e4m3fn)
    if data.dtype in FP8_DTYPES:
        expected = "one scale for all, for each row, or for each block whose sides are powers of two"
        found = Fp8.of((key, scales_key), data, scales)
        return found or f"{misfit}, which is FP8 of shape {tuple(data.shape)}; expected {expected}"
    return None


def _weight(tensors: Tensors, key: str, suffix: str) -> Quantized | str | None:
    """What a tensor holds: a weight that can be run, one that can't, with the reason, or no quantised weight."""
    data, scale_keys = tensors[key], [_with_suffix(key, suffix, other) or "" for other in _SUFFIXES[suffix]]
    present = [other for other in scale_keys if other in tensors]
    if data.dtype == _MLX_WORD and data.dim() > 1:
        data = data.contiguous().view(torch.uint8)
    if (data.dtype.itemsize > 1 or data.dtype == torch.bool) and (data.is_floating_point() or not present):
        return None
    flat = data.flatten(-2) if suffix == "_blocks" and data.dim() > 2 else data
    signs = (label for other, label in _FOREIGN_SUFFIXES.items() if _with_suffix(key, suffix, other) in tensors)
    sign = next(signs, None)
    if suffix == ".weight" and len(present) == 1 and not sign:
        if other := _expandable(tensors, key, present[0], data):
            return other
    if looks := _other_format(flat, tensors[present[0]] if present else None) or sign:
        lack = "" if present else f", and has no scales beside it, such as {scale_keys[0]}"
        return f"{key} ({tensors[key].dtype}, shape {tuple(tensors[key].shape)}) looks like {looks}{lack}; {_EXPECTED}"
    if not present:
        raise ValueError(f"{key} has no scales; expected {' or '.join(scale_keys)} too. Is a shard missing?")
    if len(present) > 1:
        raise ValueError(f"state_dict has both {' and '.join(present)}; expected one")
    if suffix == "_blocks" and (flat is data or data.shape[-1] != BLOCK_BYTES):
        raise ValueError(f"{key} has shape {tuple(data.shape)}; expected (E, N, K/32, {BLOCK_BYTES})")
    return _as_plain(key, present[0], flat, tensors[present[0]])


def scan(tensors: Tensors) -> tuple[dict[str, Quantized], list[str]]:
    """The quantised weights by name, and a message for each that can't be run. Raises for damaged MXFP4."""
    weights, foreign = dict[str, Quantized](), []
    for key, suffix in ((key, suffix) for key in tensors for suffix in _SUFFIXES if f".{key}".endswith(suffix)):
        stem = f".{key}".removesuffix(suffix)
        name = (f"{stem}_proj".replace("._", ".") if suffix == "_proj_qdata" else stem)[1:]
        if isinstance(found := _weight(tensors, key, suffix), str):
            foreign.append(found)
        elif found and weights.setdefault(name, found) is not found:
            raise ValueError(f"state_dict has both {weights[name].keys[0]} and {key}; expected one")
    for key in (key for key, tensor in tensors.items() if tensor.dtype in checks.SCALES):
        partners = [each for new, olds in _SUFFIXES.items() for old in olds if (each := _with_suffix(key, old, new))]
        if partners and not any(partner in tensors for partner in partners):
            raise ValueError(f"{key} has no data; expected {' or '.join(partners)} too. Is a shard missing?")
    return weights, foreign


def read_weights(state_dict: Mapping[str, Any]) -> dict[str, Pair]:
    """The MXFP4 weights of a checkpoint: {module name: (data, scales)}, as uint8 in the plain layout.

    They are views, but for scales that torchao has swizzled. It knows the names that this package, Quark, ModelOpt,
    compressed-tensors, auto-round, torchao, MLX, gpt-oss, DeepSeek-V4, MiMo-V2 and Ling write. Floats and other formats
    (NVFP4, FP8, INT4) are left out. An MXFP4 weight with no scales or a wrong shape is a ValueError.
    """
    weights = scan(tensors_of(state_dict))[0]
    return {name: (weight.data, weight.scales) for name, weight in weights.items() if isinstance(weight, Packed)}


def from_gguf_blocks(blocks: torch.Tensor) -> Pair:
    """GGUF's MXFP4 blocks (type 39), uint8 (..., K/32 * 17), as plain data (..., K/2) and scales (..., K/32)."""
    checks.tensor("blocks", blocks)
    checks.dtype("blocks' dtype", blocks.dtype, (torch.uint8,))
    if not blocks.dim() or blocks.shape[-1] % (BLOCK_BYTES + 1):
        raise ValueError(f"blocks has shape {tuple(blocks.shape)}; expected (..., K/32 * 17): 17 bytes to a block")
    blocks = blocks.unflatten(-1, (blocks.shape[-1] // (BLOCK_BYTES + 1), BLOCK_BYTES + 1))
    # After the scale, byte j holds elements j and j + 16.
    codes = torch.cat([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], dim=-1).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4, blocks[..., 0].clone(memory_format=torch.contiguous_format)
