"""Passes a record to a kernel as one constant."""

from typing import Any, TypeVar

import triton.language as tl

Record = TypeVar("Record")


def for_kernels(record: type[Record]) -> type[Record]:
    """A NamedTuple's subclass: Triton 3.6 takes a field of a constant for a constant only if it is wrapped too.

    The items stay plain, because Triton writes them as JSON for its compile hooks.
    """
    base: Any = record

    class Constants(base):
        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            return tl.constexpr(value) if name in base._fields else value

        def __reduce__(self) -> tuple[Any, ...]:  # for the processes that compile ahead
            return _unpickled, (base, *self)

    return Constants


def _unpickled(record: Any, *items: Any) -> Any:
    return for_kernels(record)(*items)
