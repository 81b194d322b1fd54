"""Arithmetic on sizes."""

import math
from collections.abc import Sequence

_NARROWEST_CLASS, _CLASSES_PER_DOUBLING = 16, 32


def cdiv(value: int, step: int) -> int:
    return (value + step - 1) // step


def round_up(value: int, step: int) -> int:
    return cdiv(value, step) * step


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def size_class(m: int) -> int:
    """The largest M that shares a plan with `m`. Every power of two ends a class."""
    top = next_power_of_two(m)
    return min(round_up(m, max(top // 2 // _CLASSES_PER_DOUBLING, _NARROWEST_CLASS)), top)


def rows_of(shape: Sequence[int]) -> int:
    """How many rows a tensor (..., K) has."""
    return math.prod(shape[:-1])
