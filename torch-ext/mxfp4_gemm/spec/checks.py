"""Argument checks that several functions share. Each error names the argument, what it was and what was expected."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from ..formats.mxfp4 import BLOCK, ROUNDING_CARRY

VECTOR_BYTES = 16  # the widest load, to which Triton specialises a pointer's alignment
HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
DATA = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
SCALES = (torch.uint8, torch.float8_e8m0fnu)
FP8 = "fp8"  # the `quantize_input` of W4A8


class Info(NamedTuple):
    """All that checking and planning may know of a tensor. Its address is left out, so plans can be cached."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0  # bytes from a 16-byte boundary to its start
    extent: int = 0  # elements from its first to its last, gaps included, for the largest M of the size class

    def as_matrix(self) -> "Info":
        """(..., K), whose strides allow that view. A dimension of size one may have any stride."""
        if len(self.shape) in (0, 2):
            return self
        *leading, k = self.shape
        steps = [stride for size, stride in zip(leading, self.strides, strict=False) if size != 1]
        return self._replace(shape=(math.prod(leading), k), strides=((k, *steps)[-1], self.strides[-1]))


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def unsupported(name: str, value: object, expected: str) -> ValueError:
    return ValueError(f"{name} is {value!r}; expected {expected}")


def tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is {type(value).__name__}; expected a torch.Tensor")
    # Known by its method, since importing DTensor is slow and some builds of torch lack it.
    if type(value) is not torch.Tensor and hasattr(value, "to_local"):
        raise TypeError(f"{name} is a DTensor; expected a plain tensor: pass to_local() or full_tensor()")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; expected a dense one")


def optional_tensor(name: str, value: object) -> None:
    if value is not None:
        tensor(name, value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, int):
        raise TypeError(f"{name} is {type(value).__name__}; expected True or False. Are the arguments in order?")
    return bool(value)


def number(name: str, value: object) -> float:
    if not isinstance(value, int | float):
        raise TypeError(f"{name} is {type(value).__name__}; expected a float")
    return float(value)


def choice(name: str, value: object, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(repr(item) for item in allowed)}")


def product(quantize_input: object, input_rounding: object) -> Any:
    """Returns `quantize_input` as False, True or "fp8"."""
    if not isinstance(quantize_input, int) and quantize_input != FP8:
        was = repr(quantize_input) if isinstance(quantize_input, str) else type(quantize_input).__name__
        error = ValueError if isinstance(quantize_input, str) else TypeError
        raise error(f"quantize_input is {was}; expected False, True or {FP8!r}")
    chosen = FP8 if quantize_input == FP8 else bool(quantize_input)
    if input_rounding != "even":
        choice("input_rounding", input_rounding, ROUNDING_CARRY)
        if chosen is not True:
            raise ValueError(
                f"input_rounding is {input_rounding!r}; expected 'even', as only quantize_input=True has a choice"
            )
    return chosen


def rotation(matrix: Info | torch.Tensor, k: int, name: str = "rotation") -> None:
    dtype(f"{name}'s dtype", matrix.dtype, (*FLOATS, torch.float64))
    shape = tuple(matrix.shape)
    if len(shape) != 2 or shape[0] != shape[1] or not shape[0] or k % shape[0]:
        raise ValueError(f"{name} has shape {shape}; expected (B, B), where B divides K, which is {k}")


def dtype(name: str, value: object, allowed: Sequence[torch.dtype]) -> None:
    if isinstance(value, torch.dtype) and value in allowed:
        return
    cause = ""
    if allowed is DATA and value in FLOATS:
        cause = ". It looks unquantised: call quantize first"
    elif allowed is HALVES and value in DATA:
        cause = ". It looks quantised already: gemm_afp4wfp4 takes that"
    elif allowed is SCALES and value is torch.float8_e4m3fn:
        cause = ". These look like NVFP4 scales, which is another format"
    was = value if isinstance(value, torch.dtype | str | None) else type(value).__name__
    raise TypeError(f"{name} is {was}; expected {' or '.join(str(item) for item in allowed)}{cause}")


def result_dtype(asked: Any, out_name: str, out: torch.Tensor | None) -> torch.dtype:
    """A given output's dtype wins."""
    if out is None:
        dtype("dtype", asked, FLOATS)
        return asked
    tensor(out_name, out)
    return out.dtype


def rank(name: str, shape: Sequence[int], expected: str, least: int, most: float = math.inf) -> None:
    if not least <= len(shape) <= most:
        raise ValueError(f"{name} has shape {tuple(shape)}; expected {expected}")


def whole_blocks(name: str, shape: Sequence[int], k: int) -> None:
    if k % BLOCK:
        raise ValueError(f"{name} has shape {tuple(shape)}, so K is {k}; expected a multiple of {BLOCK}")


def plain_scales(name: str, shape: Sequence[int], expected: tuple[int, ...]) -> None:
    shape = tuple(shape)
    if shape == expected:
        return
    cause = ""
    if shape == expected[::-1]:
        cause = ". The scales look transposed"
    elif shape == (*expected[:-1], 2 * expected[-1]):
        cause = ". One scale per 16 elements is NVFP4, which is another format"
    elif len(shape) == len(expected) == 2 and shape[1] % 8 == 0 and math.prod(shape) >= math.prod(expected):
        cause = ". If the scales are shuffled or padded, this call takes plain ones"
    raise ValueError(f"{name} has shape {shape}; expected {expected}, one scale per {BLOCK} elements{cause}")


def packed_pair(data: torch.Tensor, scales: torch.Tensor) -> None:
    """Plain MXFP4 data (..., K/2) with its scales (..., K/32)."""
    dtype("data's dtype", data.dtype, DATA)
    dtype("scales' dtype", scales.dtype, SCALES)
    rank("data", data.shape, "(..., K/2)", 1)
    whole_blocks("data", data.shape, 2 * data.shape[-1])
    plain_scales("scales", scales.shape, (*data.shape[:-1], 2 * data.shape[-1] // BLOCK))
    same_device({"data": data.device, "scales": scales.device})


def exact_shape(name: str, value: Info | torch.Tensor | None, expected: tuple[int, ...], meaning: str = "") -> None:
    if value is not None and tuple(value.shape) != expected:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; expected {expected}{meaning}")


def same_device(devices: dict[str, torch.device]) -> None:
    (first, expected), *others = devices.items()
    for name, device in others:
        if device != expected:
            raise ValueError(f"{name} is on {device}; expected {expected}, where {first} is")


def broadcast_strides(name: str, value: Info, shape: tuple[int, int]) -> tuple[int, int]:
    """The strides with which `value` covers `shape`."""
    sizes, strides = (1, 1, *value.shape), (0, 0, *value.strides)
    if len(value.shape) > 2 or sizes[-2] not in (1, shape[0]) or sizes[-1] not in (1, shape[1]):
        raise ValueError(f"{name} has shape {tuple(value.shape)}; expected one that broadcasts to {shape}")
    return 0 if sizes[-2] == 1 else strides[-2], 0 if sizes[-1] == 1 else strides[-1]
