"""Makes this process take its CPU tensors for a GPU's, down to the driver. `stubbed_process.py` starts such processes.

Triton compiles and launches as it does on a GPU. Then a stub of the driver reports each launch, and AMD's also runs it.
"""

import contextlib
import ctypes
import importlib
from typing import NamedTuple
from unittest import mock

import torch
import triton

import offline
import stubbed_process
from mxfp4_gemm import backends
from mxfp4_gemm.runtime import compat, launch

STREAM = 77


class Seen(NamedTuple):
    function: int
    sizes: tuple  # the grid, the block and the shared memory
    stream: int
    overlaps: bool
    parameters: tuple  # their bytes, as numbers of up to eight


seen = []
storages = []  # of each tensor whose address was taken, in the last `launches`
vendor = None  # the module of the stub that is installed


def install(arch, release):
    """The stub drops every launch, except inside `launches`."""
    global vendor
    vendor = importlib.import_module(f"{stubbed_process.vendor_of(arch).name}_stub")
    driver = vendor.driver(arch)
    assert compat.triton_release() == release
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: STREAM
    triton.runtime.driver.set_active(driver)
    triton.knobs.runtime.kernel_load_end_hook.add(vendor.learn_kernel)

    target = offline.target_named(arch)
    backends.target_for = lambda device: target
    launch.index_of = lambda device: 0
    compat.current_device, compat.current_stream = driver.get_current_device, driver.get_current_stream
    compat.is_capturing = lambda: False
    compat.allocate, compat.free = lambda size, stream: _allocate(size), lambda address: None


def _allocate(size):
    return torch.empty(size, dtype=torch.uint8).data_ptr()


def note(function, sizes, stream, overlaps, values):
    numbers = (int.from_bytes(value[at : at + 8], "little") for value in values for at in range(0, len(value), 8))
    seen.append(Seen(function, tuple(sizes), stream, overlaps, tuple(numbers)))


def holder(address, among):
    return next((each for each in among if 0 <= address - each.data_ptr() < each.nbytes()), None)


@contextlib.contextmanager
def _listening():
    slot = ctypes.c_void_p.in_dll(vendor.library, "on_launch")
    slot.value = ctypes.cast(vendor.on_launch, ctypes.c_void_p).value
    try:
        yield
    finally:
        slot.value = None


class Launches(NamedTuple):
    seen: list  # by the driver, with the addresses of the call's own allocations named
    dispatched: list  # the names of the kernels that went through Triton's dispatch
    result: object


def launches(call):
    """Makes a call, whose new memory starts as all ones: NaN, or scale 255."""
    made, empty, data_ptr = [], torch.empty, torch.Tensor.data_ptr

    def allocate(*sizes, **options):
        tensor = empty(*sizes, **options)
        made.append(tensor.untyped_storage().fill_(255))
        return tensor

    def address_of(tensor):
        storages.append(tensor.untyped_storage())
        return data_ptr(tensor)

    seen.clear()
    storages.clear()
    with (
        mock.patch.object(torch, "empty", allocate),
        mock.patch.object(torch.Tensor, "data_ptr", address_of),
        mock.patch.object(launch, "start", wraps=launch.start) as start,
        _listening(),
    ):
        result = call()
    names = {}

    def named(value):
        return value if holder(value, made) is None else names.setdefault(value, f"buffer {len(names)}")

    return Launches(
        seen=[each._replace(parameters=[*map(named, each.parameters)]) for each in seen],
        dispatched=[each.args[0].kernel.__name__ for each in start.call_args_list],
        result=result,
    )


def assert_repeats(by_triton, direct):
    assert len(by_triton.dispatched) == len(by_triton.seen) > 0 and not direct.dispatched
    assert direct.seen == by_triton.seen, (direct.seen, by_triton.seen)
    assert all(each.stream == STREAM for each in direct.seen)


def repeats(call):
    """Makes a new call twice. Its direct launches must reach the driver just as Triton's own did. Returns both."""
    both = launches(call), launches(call)
    assert_repeats(*both)
    return both
