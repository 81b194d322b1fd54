"""Every private name of torch and Triton that the host code uses. Read this file first after an upgrade."""

import copy
import functools
import hashlib
import inspect
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd import forward_ad

from ..spec.plan import Launch, TensorMap
from .compiler_process import Job

# torch's own C functions, which a build for CPUs lacks. A wrapper around each would show in a call's host time.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
is_capturing: Any = getattr(torch._C, "_cuda_isCurrentStreamCapturing", None)
# An address from torch's allocator, which orders its reuse by stream and gives a captured graph its own.
allocate: Any = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", None)
free: Any = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_delete", None)
# Inductor's way to a new tensor on the current GPU. It skips torch's dispatcher.
empty_on_gpu: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_is_full_backward_hook",
)
# Where tests compare `launcher_call` with Triton's own dispatch, as the driver sees them.
DIRECT_TRITONS, _DIRECT_ARCHS = ("3.6", "3.7", "3.8", "3.9"), ("sm_90", "gfx950", "gfx942")
_PAD_WITH_ZEROS, _CACHED_MAPS = 0, 1024


def is_traced() -> bool:
    """Whether a compiler, a tracer, a mode or forward-mode autograd wants to see each op."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def tensor_maker(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """`torch.empty` with these arguments, in less host time. It is for eager calls alone."""
    strides = tuple(math.prod(shape[after:]) for after in range(1, len(shape) + 1))
    index, on_gpu = device.index, device.type == "cuda"

    def make() -> torch.Tensor:
        if on_gpu and index == current_device():
            return empty_on_gpu(shape, strides, dtype)
        return torch.empty(shape, dtype=dtype, device=device)

    return make


def in_forward_mode() -> bool:
    """Whether a tensor may carry a tangent."""
    return forward_ad._current_level >= 0


def copy_hooks(source: nn.Module, target: nn.Module) -> None:
    vars(target).update({name: getattr(source, name) for name in _HOOKS})


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor | None]:
    """A module's parameters and buffers, without its children's, and with those that are registered as None."""
    return module._parameters | module._buffers


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def scaled_mm(
    x: torch.Tensor, w: torch.Tensor, x_factors: torch.Tensor, w_factors: torch.Tensor, y: torch.Tensor
) -> None:
    torch._scaled_mm(x, w.T, x_factors, w_factors, out_dtype=y.dtype, use_fast_accum=False, out=y)


def mm_in_fp32(x: torch.Tensor, w: torch.Tensor, sums: torch.Tensor) -> None:
    """For a 16-bit result, torch would let the vendor's GEMM round its partial sums to 16 bits too."""
    torch.mm(x, w.T, out_dtype=torch.float32, out=sums)


def specialization(kernel: Any, arguments: dict[str, Any], backend: Any, binder: Any) -> tuple[Any, ...]:
    """The options, signature, constants and attributes that Triton's dispatch would compile a launch for."""
    from triton import knobs

    # With what the dispatch adds, the result lands in Triton's cache under the key that a launch looks up.
    arguments = arguments | {
        "debug": knobs.runtime.debug,
        "instrumentation_mode": knobs.compilation.instrumentation_mode,
    }
    return kernel._pack_args(backend, arguments, *binder(**arguments))


def _dispatcher(kernel: Any) -> tuple[Any, Any, Any]:
    """Triton's target, backend and binder of arguments, for the current GPU."""
    from triton.runtime import driver

    return kernel.device_caches[driver.active.get_current_device()][-3:]


def kernel_key(kernel: Any, arguments: dict[str, Any]) -> Hashable:
    """The same for launches that share a compiled kernel."""
    target, _, binder = _dispatcher(kernel)
    return kernel, target, str(binder(**arguments)[1:])


def compile_job(kernel: Any, arguments: dict[str, Any]) -> Job | None:
    """For a launch on the current GPU. None if Triton's disk cache has its kernel."""
    from triton._C.libtriton import get_cache_invalidating_env_vars
    from triton.runtime import cache, driver

    target, backend, binder = _dispatcher(kernel)
    options, *specialized = specialization(kernel, arguments, backend, binder)
    source = kernel.ASTSource(kernel, *specialized)
    key = cache.get_cache_key(source, backend, options, get_cache_invalidating_env_vars())
    if cache.get_cache_manager(hashlib.sha256(key.encode()).hexdigest()).get_group(f"{source.name}.json"):
        return None
    return Job(
        module=kernel.fn.__module__,
        name=kernel.fn.__name__,
        source_class=type(source),
        specialization=tuple(specialized),
        target=target,
        options=vars(options),
        launcher_class=driver.active.launcher_cls if triton_release() == "3.6" else None,
    )


class Computed(NamedTuple):
    """An argument of a launcher that must be computed for each call."""

    function: Any
    arguments: tuple[Any, ...]


def bind_context() -> None:
    """The driver encodes a tensor map only in a thread that has a context, and a new one has none until it launches."""
    if torch.cuda.is_initialized():
        torch.cuda.set_device(current_device())


@functools.lru_cache(_CACHED_MAPS)
def _encoded(encode: Any, address: int, rows: int) -> Any:
    """Encoding a tensor map takes half as long as a launch, and an allocator gives the same few addresses again."""
    bind_context()
    return encode(address, rows)


def _encode(fill: Any, box: tuple[Any, ...], columns: int, strides: tuple[int, int], address: int, rows: int) -> Any:
    return fill(address, *box, (rows, columns), strides, _PAD_WITH_ZEROS)


def _tensor_map_arguments(value: TensorMap, form: dict[str, Any]) -> tuple[Any, ...]:
    """As the C function takes it: encoded by the driver, and then its sizes and strides."""
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
    from triton.runtime import driver

    utilities, strides = driver.active.utils, (value.row_stride, 1)
    fill = utilities.fill_tma_descriptor if triton_release() == "3.6" else utilities.fill_tma_descriptor_tiled
    box = form["swizzle"], form["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[form["elem_type"]], form["block_size"]
    encoder = functools.partial(_encode, fill, box, value.columns, strides)
    return Computed(_encoded, (encoder, value.pointer, value.rows)), value.rows, value.columns, *strides


def _plain_arguments(launch: Launch, compiled: Any) -> Iterator[Any]:
    forms = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
    for value in (launch.arguments[name] for name in launch.kernel.arg_names):
        yield from _tensor_map_arguments(value, next(forms)) if type(value) is TensorMap else (value,)


def triton_release() -> str:
    """As "3.6". A vendor's version goes on, as in 3.6.0+rocm7.2.0.gitabc."""
    import triton

    return ".".join(triton.__version__.split(".")[:2])


def launcher_call(launch: Launch, compiled: Any, arch: str, stream: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """Triton's C function that starts a compiled kernel, and its arguments.

    None where only Triton's own dispatch will do: on a Triton or a GPU for which this call is untested, and for a
    kernel that is instrumented or wants memory from Triton.
    """
    if compiled is None or triton_release() not in DIRECT_TRITONS or arch not in _DIRECT_ARCHS:
        return None
    launcher, no_hooks = copy.copy(compiled.run), (None, None, None)
    scratch = getattr(launcher, "global_scratch_size", 0) or launcher.profile_scratch_size  # AMD's has both from 3.8
    if scratch or compiled.metadata.instrumentation_mode:
        return None
    start, calls = launcher.launch, []
    if inspect.isfunction(start):  # it is wrapped in Python that encodes the tensor maps, slowly
        start = inspect.getclosurevars(start).nonlocals["launcher"]
    # The order of the C function's arguments differs by vendor and by release, and a vendor's build may lie between
    # two releases. So a copy of Triton's launcher puts them in order, and launches nothing.
    launcher.launch = lambda *arguments: calls.append((start, arguments))
    kernel = compiled.function, compiled.packed_metadata
    launcher(*launch.grid, stream, *kernel, *no_hooks, *_plain_arguments(launch, compiled))
    (call,) = calls
    return call


def share_members(source: nn.Module, target: nn.Module) -> None:
    """From now on the two have the same parameters and children."""
    vars(target).update(_parameters=source._parameters, _modules=source._modules)


def example_size(size: Any) -> Any:
    """A symbolic size's value in the call that is being traced, with no guard. One that data decides stays symbolic."""
    return size.node.hint if isinstance(size, torch.SymInt) and size.node.hint is not None else size
