"""Repeats a plan whose kernels are compiled, without Triton's dispatch and without a tensor for each scratch buffer.

That saves most of a call's host time. `compat.launcher_call` says where it can be done.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ..formats.sizes import round_up
from ..spec.plan import RECORDS, Buffer, Pointer
from ..spec.problem import Tensors
from . import compat

STREAM = Pointer("stream")
_ALIGNMENT = 512  # of torch's own allocations


class Arguments:
    """A tuple of arguments, perhaps with tuples inside, that lacks only the addresses of its pointers."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = list(values)
        self._pointers = [(place, value.name) for place, value in enumerate(values) if type(value) is Pointer]
        nested = ((place, Arguments(value)) for place, value in enumerate(values) if type(value) in (tuple, *RECORDS))
        self._nested: list[tuple[int, Arguments]] = [(place, inner) for place, inner in nested if inner.names]
        self.names: set[str] = {name for _, name in self._pointers}.union(*(inner.names for _, inner in self._nested))

    def fill(self, addresses: dict[str, int]) -> tuple[Any, ...]:
        values = self._values.copy()
        for place, name in self._pointers:
            values[place] = addresses[name]
        for place, inner in self._nested:
            values[place] = inner.fill(addresses)
        return tuple(values)


# A launcher and its arguments, or a function of the tensors, which may use no scratch, and None.
Step = tuple[Callable[..., None], Arguments | None]


class Repeat:
    """Runs steps on the current device, whose index is `device`."""

    def __init__(self, steps: Sequence[Step], scratch: Sequence[Buffer], device: int) -> None:
        self._steps, self._device, self._scratch_bytes = steps, device, 0
        self._offsets: dict[str, int] = {}
        for buffer in scratch:
            self._offsets[buffer.name] = self._scratch_bytes
            self._scratch_bytes += round_up(buffer.nbytes, _ALIGNMENT)
        used = {name for _, arguments in steps if arguments for name in arguments.names}
        self._given = tuple(used - {*self._offsets, STREAM.name})

    def run(self, tensors: Tensors) -> None:
        stream = compat.current_stream(self._device)
        addresses = {STREAM.name: stream}
        for name in self._given:
            addresses[name] = tensors[name].data_ptr()
        scratch = self._scratch_bytes and compat.allocate(self._scratch_bytes, stream)
        try:
            for name, offset in self._offsets.items():
                addresses[name] = scratch + offset
            for start, arguments in self._steps:
                if arguments is None:
                    start(tensors)
                else:
                    start(*arguments.fill(addresses))
        finally:
            if scratch:
                compat.free(scratch)
