"""Refuses an output that shares memory with itself or with an input."""

import math
from collections.abc import Mapping

import torch

from .checks import extent


def _repeats(view: torch.Tensor) -> bool:
    """Exact for a matrix. With more dimensions, it also refuses those that are woven through each other."""
    steps = sorted((stride, size) for stride, size in zip(view.stride(), view.shape, strict=True) if size > 1)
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


def _width(view: torch.Tensor, pitch: int) -> int:
    """How many bytes of each `pitch` the tensor can reach, from its first."""
    size = view.itemsize
    return size + sum(
        (count - 1) * (step * size % pitch) for count, step in zip(view.shape, view.stride(), strict=True)
    )


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """False only where the two are provably disjoint, as column slices of one buffer are."""
    storage, other = first.untyped_storage(), second.untyped_storage()
    if not -other.nbytes() < other.data_ptr() - storage.data_ptr() < storage.nbytes():
        return False
    distance = second.data_ptr() - first.data_ptr()
    size, other_size = (extent(view.shape, view.stride()) * view.itemsize for view in (first, second))
    if not (size and other_size and -other_size < distance < size):
        return False
    pitches = {stride * view.itemsize for view in (first, second) for stride in view.stride() if stride}
    return not any(_width(first, pitch) <= distance % pitch <= pitch - _width(second, pitch) for pitch in pitches)


def check_output(out: torch.Tensor, inputs: Mapping[str, torch.Tensor | None], names: Mapping[str, str]) -> None:
    """`names` has what the caller calls a tensor, where that is not its key. The output's key is "y"."""
    name = names.get("y", "y")
    if not out.is_contiguous() and _repeats(out):
        raise ValueError(
            f"{name} has shape {tuple(out.shape)} and strides {out.stride()}, so it overlaps itself; "
            "expected each element at its own address. Was it made by expand?"
        )
    for key, tensor in inputs.items():
        if tensor is not None and key != "y" and _overlap(out, tensor):
            raise ValueError(
                f"{name} overlaps {names.get(key, key)} in memory; expected an output that shares none with an input"
            )
