"""Repeats a plan whose kernels are compiled, without Triton's dispatch and without a tensor for each scratch buffer.

That saves most of a call's host time, but leans on the internals of Triton and torch. So it is done only for the Triton
versions and architectures on which it has run.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton

from .layouts import round_up
from .plan import Buffer, Launch, Pointer, Stacked, Strided, Target

_HAS_RUN = {("3.6", "sm_90")}
_ALIGNMENT = 512  # of torch's own allocations


def is_possible(target: Target, device: torch.device) -> bool:
    return device.type == "cuda" and (triton.__version__.rpartition(".")[0], target.arch) in _HAS_RUN


def can_launch(compiled: Any) -> bool:
    """Not a kernel that wants memory from Triton, as an instrumented one does."""
    return not (compiled.run.global_scratch_size or compiled.run.profile_scratch_size)


class Kernel:
    """The arguments of a compiled kernel's launcher, with all but the stream and the addresses filled in."""

    def __init__(self, launch: Launch, compiled: Any) -> None:
        launcher = compiled.run
        self.start = launcher.launch
        self.values = [
            *launch.grid, None, compiled.function, launcher.launch_cooperative_grid, launcher.launch_pdl, None, None,
            compiled.packed_metadata, None, None, None, *(launch.arguments[name] for name in launch.kernel.arg_names),
        ]  # fmt: skip
        places = list(enumerate(self.values))
        self.pointers = [(place, value.name) for place, value in places if isinstance(value, Pointer)]
        self.matrices = [(place, value[0].name, *value[1:]) for place, value in places if isinstance(value, Strided)]
        self.stacks = [(place, value) for place, value in places if isinstance(value, Stacked)]

    def names(self) -> set[str]:
        in_stacks = {item.name for _, stack in self.stacks for item in stack if type(item) is Pointer}
        return {name for _, name in self.pointers} | {name for _, name, _, _ in self.matrices} | in_stacks

    def run(self, addresses: dict[str, int], stream: int) -> None:
        values = self.values.copy()
        values[3] = stream
        for place, name in self.pointers:
            values[place] = addresses[name]
        for place, name, row_stride, column_stride in self.matrices:
            values[place] = addresses[name], row_stride, column_stride
        for place, stack in self.stacks:
            values[place] = tuple(addresses[item.name] if type(item) is Pointer else item for item in stack)
        self.start(*values)


class Repeat:
    """Runs steps on the current device. Each is a `Kernel`, or a function of the tensors that needs no `scratch`."""

    def __init__(self, steps: Sequence[Any], scratch: Sequence[Buffer], index: int) -> None:
        self._steps, self._index, self._scratch_bytes = steps, index, 0
        self._offsets: dict[str, int] = {}
        for name, shape, dtype in scratch:
            self._offsets[name] = self._scratch_bytes
            self._scratch_bytes += round_up(math.prod(shape) * dtype.itemsize, _ALIGNMENT)
        used = {name for step in steps if isinstance(step, Kernel) for name in step.names()}
        self._given = tuple(used - self._offsets.keys())

    def run(self, tensors: dict[str, torch.Tensor]) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        addresses = {}
        for name in self._given:
            addresses[name] = tensors[name].data_ptr()
        # It comes from torch's allocator, which orders its reuse by stream and gives a captured graph its own.
        scratch = self._scratch_bytes and torch._C._cuda_cudaCachingAllocator_raw_alloc(self._scratch_bytes, stream)
        try:
            for name, offset in self._offsets.items():
                addresses[name] = scratch + offset
            for step in self._steps:
                if type(step) is Kernel:
                    step.run(addresses, stream)
                else:
                    step(tensors)
        finally:
            if scratch:
                torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)
