"""Refuses an output that shares memory with itself or with an input."""

import math

import torch

from .checks import Info, info


def check_distinct(name: str, out: Info) -> None:
    """No two elements of the matrix `out` share an address."""
    (rows, columns), (row_stride, column_stride) = out.shape, out.strides
    if not rows or not columns:
        return
    repeats = (rows > 1 and not row_stride) or (columns > 1 and not column_stride)
    # The nearest two elements with one address are column_stride / gcd rows and row_stride / gcd columns apart.
    gcd = math.gcd(row_stride, column_stride)
    if repeats or (gcd and column_stride // gcd < rows and row_stride // gcd < columns):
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


def check_apart(out_name: str, out: torch.Tensor, out_bytes: int, name: str, other: torch.Tensor, size: int) -> None:
    """`out` and `other`, whose byte extents are given, share no byte."""
    distance = other.data_ptr() - out.data_ptr()
    if -size < distance < out_bytes and size and out_bytes and not _interleaved(info(out), info(other), distance):
        raise ValueError(f"{out_name} overlaps {name} in memory; expected an output that shares none with an input")
