"""Sizes that follow a call's M, so that one plan serves a whole size class."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..formats.sizes import cdiv


@dataclass(frozen=True)
class Rows:
    """It has no order, so that a plan decides nothing by a call's own M."""

    most: int  # its value for the largest M of the size class
    at: Callable[[int], int]  # and for any other

    @classmethod
    def of(cls, most: int) -> "Rows":
        """M itself."""
        return cls(most=most, at=operator.index)

    def then(self, function: Callable[[int], int]) -> "Rows":
        return Rows(most=function(self.most), at=lambda m: function(self.at(m)))

    def tiles(self, height: int) -> "Rows":
        return self.then(lambda rows: cdiv(rows, height))

    def __mul__(self, factor: int) -> "Rows":
        return self if factor == 1 else self.then(lambda rows: rows * factor)


def sized(value: Any, m: int | None = None) -> Any:
    """With a number in place of each `Rows` in these tuples and dicts: its value for `m`, or else its largest."""
    if isinstance(value, Rows):
        return value.most if m is None else value.at(m)
    if isinstance(value, dict):
        return {name: sized(item, m) for name, item in value.items()}
    return tuple(sized(item, m) for item in value) if type(value) is tuple else value
