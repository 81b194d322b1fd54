"""Arithmetic on sizes."""

import math
from collections.abc import Sequence

_FIRST_HALVED_CLASS = 256


def cdiv(value: int, step: int) -> int:
    return (value + step - 1) // step


def round_up(value: int, step: int) -> int:
    return cdiv(value, step) * step


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def size_class(m: int) -> int:
    """The largest M for which a heuristic chooses as it does for `m`: a power of two, or three quarters of one."""
    top = next_power_of_two(m)
    return top * 3 // 4 if top >= _FIRST_HALVED_CLASS and m <= top * 3 // 4 else top


def rows_of(shape: Sequence[int]) -> int:
    """How many rows a tensor (..., K) has."""
    return math.prod(shape[:-1])
