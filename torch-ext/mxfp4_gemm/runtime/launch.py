"""Runs a plan on a device's current stream."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from triton import knobs
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..spec.checks import DATA, SCALES
from ..spec.plan import RECORDS, Launch, Matmul, PanelMatmul, Plan, Pointer, ScaledMatmul, Target, TensorMap
from ..spec.problem import Tensors
from ..spec.rows import sized
from . import compat, direct, graphs, precompile
from .compiler_process import settle_cache_key

_REHEARSING = ContextVar("rehearsing", default=False)
# For AMD, Triton compiles 32-bit offsets into a tensor whose storage is under 2 GiB. One of fewer bytes than this stays
# so throughout its size class, in which M less than doubles.
_MAY_OUTGROW_OFFSETS = 2**29


@contextmanager
def rehearsal(wait: bool = True) -> Iterator[None]:
    """Inside, a plan's first run launches nothing, and its kernels compile in other processes, which `wait` is for."""
    token = _REHEARSING.set(True)
    try:
        yield
    finally:
        _REHEARSING.reset(token)
        if wait:
            precompile.wait()


def _resolve(value: Any, tensors: Tensors) -> Any:
    if isinstance(value, RECORDS):
        return type(value)(*(_resolve(item, tensors) for item in value))
    if isinstance(value, TensorMap):
        compat.bind_context()
        shape, strides = [value.rows, value.columns], [value.row_stride, 1]
        return TensorDescriptor(tensors[value.pointer.name], shape, strides, list(value.box), value.layout)
    if isinstance(value, Pointer):
        tensor = tensors[value.name]
        return tensor.view(torch.uint8) if tensor.dtype in (*DATA, *SCALES) else tensor
    return value


def bind(launch: Launch, tensors: Tensors) -> dict[str, Any]:
    """The launch's arguments with tensors in place of pointers. Kernels take MXFP4 data and scales as uint8."""
    return {name: _resolve(value, tensors) for name, value in launch.arguments.items()}


def start(launch: Launch, tensors: Tensors) -> Any:
    """Launches through Triton's own dispatch, which compiles on first use. Returns the compiled kernel."""
    settle_cache_key(launch.kernel)
    arguments = bind(launch, tensors) | launch.options
    if _REHEARSING.get():
        return precompile.submit(launch.kernel, arguments)
    precompile.wait_if_submitted(launch.kernel, arguments)
    return launch.kernel[launch.grid](**arguments)


def _multiply(step: ScaledMatmul | Matmul | PanelMatmul, tensors: Tensors) -> None:
    if isinstance(step, Matmul):
        x = step.x.view(tensors, len(tensors[step.sums]), step.columns).detach()
        compat.mm_in_fp32(x, tensors[step.w][:, : step.columns], tensors[step.sums])
    elif isinstance(step, PanelMatmul):
        panel, y = tensors[step.panel], tensors["y"].view(-1, tensors["y"].shape[-1])
        columns = y[:, step.first_column : step.first_column + panel.shape[1]]
        torch.mm(step.x.view(tensors, len(y), len(panel)).detach(), panel[:, : columns.shape[1]], out=columns)
    else:
        x, w, x_factors, w_factors = (tensors[name] for name in step)
        compat.scaled_mm(x, w, x_factors, w_factors, tensors["y"].view(len(x), len(w)))


def index_of(device: torch.device) -> int | None:
    """None for the CPU tensors of the tools that plan for a GPU that isn't there."""
    return device.index if device.type == "cuda" else None


class Program:
    """A plan for one device, and for tensors of the types, strides and alignment that it was made for."""

    def __init__(self, plan: Plan, target: Target, device: torch.device) -> None:
        self.plan, self._arch, self._device, self._index = plan, target.arch, device, index_of(device)
        # The result, and what torch's own functions read, must be tensors even when the plan is repeated.
        by_torch = not all(isinstance(step, Launch) for step in plan.launches)
        self._kept = [buffer for buffer in plan.buffers if by_torch or buffer.name == plan.result]
        self._repeat: direct.Repeat | None = None
        # From Triton 3.8 a kernel that nothing holds is unloaded, and Triton's cache drops one when threads race to it.
        self._kernels: set[Any] = set()

    def run(self, tensors: Tensors, m: int) -> None:
        """Launches the plan's kernels for a call with `m` rows. A buffer with the result joins `tensors`."""
        index, stream = self._index, 0
        if index is not None:
            if index != compat.current_device():
                with torch.cuda.device(index):
                    return self.run(tensors, m)
            if (stream := compat.current_stream(index)) and compat.is_capturing():
                graphs.note_capture(tensors)
        # Profilers listen through Triton's launch hooks, which only its own dispatch feeds.
        repeat = None if getattr(knobs.runtime.launch_enter_hook, "calls", True) else self._repeat
        for name, shape, dtype in self._kept if repeat else self.plan.buffers:
            tensors[name] = torch.empty(sized(shape, m), dtype=dtype, device=self._device)
        return repeat(tensors, m, stream) if repeat else self._dispatch(tensors, m)

    def _dispatch(self, tensors: Tensors, m: int) -> None:
        """Goes through Triton, and keeps what it takes to repeat the plan directly."""
        steps: list[direct.Step] = []
        for step in self.plan.launches:
            if not isinstance(step, Launch):
                _multiply(step, tensors)
                steps.append((_multiply, (step, direct.TENSORS)))
                continue
            compiled = start(step.sized(m), tensors)
            if call := compat.launcher_call(step, compiled, self._arch, direct.STREAM):
                steps.append(call)
                self._kernels.add(compiled)
        if self._index is not None and len(steps) == len(self.plan.launches):
            repeat = direct.repeater(steps, [buffer for buffer in self.plan.buffers if buffer not in self._kept])
            sizes = (tensor.untyped_storage().nbytes() for tensor in tensors.values() if tensor is not None)
            may_outgrow = self._arch.startswith("gfx") and max(sizes) >= _MAY_OUTGROW_OFFSETS
            self._repeat = functools.partial(self._repeat_up_to, m, repeat) if may_outgrow else repeat

    def _repeat_up_to(self, most: int, repeat: direct.Repeat, tensors: Tensors, m: int, stream: int) -> None:
        """For more rows than `most`, Triton chooses the kernels again."""
        if m <= most:
            return repeat(tensors, m, stream)
        self._repeat = None
        return self.run(tensors, m)
