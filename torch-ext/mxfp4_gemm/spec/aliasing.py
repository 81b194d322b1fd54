"""Refuses an output that shares memory with itself or with an input."""

import math

import torch

from .checks import Info, info


def _repeats(view: Info) -> bool:
    """Exact for a matrix. With more dimensions, it also refuses those that are woven through each other."""
    steps = sorted((stride, size) for stride, size in zip(view.strides, view.shape, strict=True) if size > 1)
    if len(steps) == 2 and steps[0][0]:
        # The nearest two elements with one address are each dimension's stride over the gcd apart in the other.
        (first, first_size), (second, second_size) = steps
        return second // math.gcd(first, second) < first_size and first // math.gcd(first, second) < second_size
    reach = 0
    for stride, size in steps:
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def check_distinct(name: str, out: Info) -> None:
    """No two elements of `out` share an address."""
    if out.extent and _repeats(out):
        raise ValueError(
            f"{name} has shape {tuple(out.shape)} and strides {out.strides}, so it overlaps itself; "
            "expected each element at its own address. Was it made by expand?"
        )


def _width(view: Info, pitch: int) -> int:
    """How many bytes of each `pitch` the tensor can reach, from its first."""
    size = view.dtype.itemsize
    return size + sum((count - 1) * (step * size % pitch) for count, step in zip(view.shape, view.strides, strict=True))


def _interleaved(first: Info, second: Info, distance: int) -> bool:
    """Whether two tensors, `distance` bytes apart, are provably disjoint, like column slices of one buffer."""
    pitches = {stride * view.dtype.itemsize for view in (first, second) for stride in view.strides if stride}
    return any(_width(first, pitch) <= distance % pitch <= pitch - _width(second, pitch) for pitch in pitches)


def byte_extent(view: Info) -> int:
    return view.extent * view.dtype.itemsize


def check_apart(out_name: str, out_size: int, out: torch.Tensor, name: str, size: int, other: torch.Tensor) -> None:
    """`out` and `other`, whose extents in bytes are given, share no byte."""
    distance = other.data_ptr() - out.data_ptr()
    if -size < distance < out_size and size and out_size and not _interleaved(info(out), info(other), distance):
        raise ValueError(f"{out_name} overlaps {name} in memory; expected an output that shares none with an input")


def check_output(out_name: str, out: torch.Tensor, inputs: dict[str, torch.Tensor | None]) -> None:
    """Both checks, for tensors that the runtime will see only as copies."""
    check_distinct(out_name, info(out))
    for name, tensor in inputs.items():
        if tensor is not None:
            check_apart(out_name, byte_extent(info(out)), out, name, byte_extent(info(tensor)), tensor)
