"""Runs a plan on a device's current stream."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton

from .checks import DATA, SCALES
from .plan import Launch, Plan, Pointer, ScaledMatmul, Stacked, Strided, Target

# Calling a compiled kernel directly saves most of a launch's host time, but leans on Triton's internals.
# It is done only for the Triton versions and architectures on which it has run.
_DIRECT = {("3.6", "sm_90")}


def bind(launch: Launch, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """The launch's arguments with tensors in place of pointers. Kernels take MXFP4 data and scales as uint8."""

    def resolve(value: Any) -> Any:
        if isinstance(value, Strided | Stacked):
            return type(value)(*map(resolve, value))
        if isinstance(value, Pointer):
            tensor = tensors[value.name]
            return tensor.view(torch.uint8) if tensor.dtype in (*DATA, *SCALES) else tensor
        return value

    return {name: resolve(value) for name, value in launch.arguments.items()}


def start(launch: Launch, tensors: dict[str, torch.Tensor]) -> Any:
    """Launches through Triton's own dispatch, which compiles on first use. Returns the compiled kernel."""
    return launch.kernel[launch.grid](**bind(launch, tensors), **launch.options)


def _multiply(step: ScaledMatmul, tensors: dict[str, torch.Tensor], stream: int | None = None) -> None:
    x, w, x_factors, w_factors = (tensors[name] for name in step)
    y = tensors["y"]
    torch._scaled_mm(x, w.T, x_factors, w_factors, out_dtype=y.dtype, use_fast_accum=False, out=y)


class _DirectLaunch:
    """A launch whose kernel is compiled, with all but the addresses filled in."""

    def __init__(self, launch: Launch, compiled: Any) -> None:
        self.run = compiled.run
        self.grid = launch.grid
        values = [launch.arguments[name] for name in launch.kernel.arg_names]
        self.values = [compiled.function, compiled.packed_metadata, None, None, None, *values]
        places = list(enumerate(self.values))
        self.pointers = [(place, value.name) for place, value in places if isinstance(value, Pointer)]
        self.matrices = [
            (place, value.pointer.name, value[1:]) for place, value in places if isinstance(value, Strided)
        ]
        self.stacks = [(place, value) for place, value in places if isinstance(value, Stacked)]

    def __call__(self, tensors: dict[str, torch.Tensor], stream: int) -> None:
        values = self.values.copy()
        for place, name in self.pointers:
            values[place] = tensors[name].data_ptr()
        for place, name, strides in self.matrices:
            values[place] = (tensors[name].data_ptr(), *strides)
        for place, stack in self.stacks:
            values[place] = tuple(tensors[item.name].data_ptr() if type(item) is Pointer else item for item in stack)
        self.run(*self.grid, stream, *values)


class Program:
    """A plan for one device, and for tensors of the types, strides and alignment that it was made for."""

    def __init__(self, plan: Plan, target: Target, device: torch.device) -> None:
        self.plan = plan
        self.result = plan.result
        self.device = device
        self._may_go_direct = device.type == "cuda" and (triton.__version__.rpartition(".")[0], target.arch) in _DIRECT
        self._direct: list[Callable[[dict[str, torch.Tensor], int], None]] = []

    def __call__(self, tensors: dict[str, torch.Tensor]) -> None:
        """Adds the plan's buffers to `tensors` and launches its kernels."""
        device = self.device
        if device.type == "cuda" and device.index != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self(tensors)
        for name, shape, dtype in self.plan.buffers:
            tensors[name] = torch.empty(shape, dtype=dtype, device=device)
        # Profilers listen through Triton's launch hooks, which only its own dispatch feeds.
        if self._direct and not getattr(triton.knobs.runtime.launch_enter_hook, "calls", True):
            stream = torch._C._cuda_getCurrentRawStream(device.index)
            for direct in self._direct:
                direct(tensors, stream)
            return None
        steps: list[Any] = []
        for step in self.plan.launches:
            if isinstance(step, ScaledMatmul):
                _multiply(step, tensors)
                steps.append(functools.partial(_multiply, step))
            elif (compiled := start(step, tensors)) is not None and self._may_go_direct:
                steps.append(_DirectLaunch(step, compiled))
        if len(steps) == len(self.plan.launches):
            self._direct = steps
        return None
