"""Runs a plan on a device's current stream."""

import functools
from typing import Any

import torch
from triton import knobs

from . import direct
from .checks import DATA, SCALES
from .plan import Launch, Plan, Pointer, ScaledMatmul, Stacked, Strided, Target


def _resolve(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, Strided | Stacked):
        return type(value)(*(_resolve(item, tensors) for item in value))
    if isinstance(value, Pointer):
        tensor = tensors[value.name]
        return tensor.view(torch.uint8) if tensor.dtype in (*DATA, *SCALES) else tensor
    return value


def bind(launch: Launch, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """The launch's arguments with tensors in place of pointers. Kernels take MXFP4 data and scales as uint8."""
    return {name: _resolve(value, tensors) for name, value in launch.arguments.items()}


def start(launch: Launch, tensors: dict[str, torch.Tensor]) -> Any:
    """Launches through Triton's own dispatch, which compiles on first use. Returns the compiled kernel."""
    return launch.kernel[launch.grid](**bind(launch, tensors), **launch.options)


def _multiply(step: ScaledMatmul, tensors: dict[str, torch.Tensor]) -> None:
    x, w, x_factors, w_factors = (tensors[name] for name in step)
    y = tensors["y"].view(len(x), len(w))
    torch._scaled_mm(x, w.T, x_factors, w_factors, out_dtype=y.dtype, use_fast_accum=False, out=y)


class Program:
    """A plan for one device, and for tensors of the types, strides and alignment that it was made for."""

    goes_by_address = True  # so a contiguous tensor of any rank can stand for a matrix

    def __init__(self, plan: Plan, target: Target, device: torch.device) -> None:
        self.plan = plan
        self.device = device
        self._index = device.index if device.type == "cuda" else None
        kept = {plan.result, *(name for step in plan.launches if isinstance(step, ScaledMatmul) for name in step)}
        self._kept = [buffer for buffer in plan.buffers if buffer.name in kept]
        self._may_repeat = direct.is_possible(target, device)
        self._repeat: direct.Repeat | None = None

    def __call__(self, tensors: dict[str, torch.Tensor]) -> None:
        """Launches the plan's kernels. A buffer that holds the result is added to `tensors`."""
        if self._index is not None and self._index != torch._C._cuda_getDevice():
            with torch.cuda.device(self._index):
                return self(tensors)
        # Profilers listen through Triton's launch hooks, which only its own dispatch feeds.
        repeat = None if getattr(knobs.runtime.launch_enter_hook, "calls", True) else self._repeat
        for name, shape, dtype in self._kept if repeat else self.plan.buffers:
            tensors[name] = torch.empty(shape, dtype=dtype, device=self.device)
        if repeat:
            return repeat.run(tensors)
        steps: list[Any] = []
        for step in self.plan.launches:
            if isinstance(step, ScaledMatmul):
                _multiply(step, tensors)
                steps.append(functools.partial(_multiply, step))
            elif (compiled := start(step, tensors)) is not None and self._may_repeat and direct.can_launch(compiled):
                steps.append(direct.Kernel(step, compiled))
        if len(steps) == len(self.plan.launches):
            scratch = [buffer for buffer in self.plan.buffers if buffer not in self._kept]
            self._repeat = direct.Repeat(steps, scratch, self.device.index)
        return None
