"""Checks a checkpoint's tensors on their way into a model. Engines cast other dtypes, and may drop the rest."""

import inspect
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch

Tensors = Iterable[tuple[str, torch.Tensor]]
BYTES = (torch.uint8, torch.int8, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)
BYTES_PER_SCALE = 16
# A key is a matrix's name, and then an ending that tells the tensor's role.
KEY = re.compile(
    r"(?P<matrix>.+?)(?:"
    r"[._](?P<scales>(?:weight_)?scales?(?:_inv)?)"
    r"|[._](?P<rotation>input_rotation|hadamard_matrix|(?<=\.)\w+_(?:input|output)\.weight)"
    r"|(?P<data>\.weight|\.weight_packed|_blocks|))"
)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Packed elements or scales as uint8. Some models' loaders have made floats of the scales."""
    return (tensor if tensor.dtype in BYTES else tensor.to(torch.float8_e8m0fnu)).view(torch.uint8)


def loading_bytes(load: Any) -> Callable[..., Any]:
    """A layer's method that loads a parameter, for scales. Its own `copy_` would cast each one's value to a byte."""
    # vLLM keeps loaders for reloading, and frees a layer only if they don't hold it.
    method = weakref.WeakMethod(load)

    def loader(param: torch.Tensor, loaded_weight: torch.Tensor, *others: Any, **named: Any) -> Any:
        return method()(param, as_bytes(loaded_weight), *others, **named)  # type: ignore[misc]

    vars(loader).update(vars(load), __signature__=inspect.signature(load))
    return loader


class _Seen(NamedTuple):
    key: str
    dtype: torch.dtype
    elements: int


class TensorCheck:
    """A matrix's tensors come in any order, and an update may bring them in separate calls."""

    def __init__(self, parameters: Collection[str]) -> None:
        """`parameters` are the names of the model's own tensors."""
        self._applied = {found["rotation"] for name in parameters if (found := KEY.fullmatch(name))} - {None}
        self._seen: dict[str, dict[str, _Seen]] = defaultdict(dict)

    def __call__(self, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        for key, tensor in tensors:
            found = KEY.fullmatch(key)
            if found and found.lastgroup and tensor.dim() > 1 and found["rotation"] not in self._applied:
                roles = self._seen[found["matrix"]]
                roles[found.lastgroup] = _Seen(key=key, dtype=tensor.dtype, elements=tensor.numel())
                if fault := _fault(**roles):
                    del self._seen[found["matrix"]]
                    raise ValueError(fault)
            yield key, tensor


def _fault(data: _Seen | None = None, scales: _Seen | None = None, rotation: _Seen | None = None) -> str | None:
    # compressed-tensors' rotations end as any layer's weight does, so only packed data beside one gives it away.
    if rotation and (not rotation.key.endswith(".weight") or (data and data.dtype in BYTES)):
        return (
            f"{rotation.key} is a rotation, but the engine has built no layer that applies it; expected a "
            "quantization_config that names the rotation, on a linear layer"
        )
    if data and scales and data.elements == scales.elements * BYTES_PER_SCALE:
        if data.dtype in BYTES and scales.dtype not in BYTES:
            return f"{scales.key} is {scales.dtype}; expected MXFP4's scales as bytes, each 127 + log2 of its value"
        if scales.dtype in BYTES and data.dtype not in BYTES:
            return f"{data.key} is {data.dtype}; expected MXFP4's elements as bytes, two in each"
    return None
