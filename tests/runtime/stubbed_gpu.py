"""Makes this process take its CPU tensors for an H100's, down to the driver. `test_launcher.py` starts such processes.

Triton compiles and launches as it does on a GPU, but `driver_stub.c` only reports each launch.
"""

import ctypes
import os
import re
import sys
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver

import offline
from mxfp4_gemm import backends
from mxfp4_gemm.runtime import compat, launch

STREAM, SCRATCH = 77, 1 << 60  # no tensor lies as high
_OVERLAPS = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION


class _Config(ctypes.Structure):
    _fields_ = [
        ("sizes", ctypes.c_uint * 7),  # the grid, the block and the shared memory
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(ctypes.c_int * 18)),
        ("count", ctypes.c_uint),
    ]


class Seen(NamedTuple):
    function: int
    sizes: tuple
    stream: int
    overlaps: bool
    parameters: tuple


seen, kernels = [], {}


@ctypes.CFUNCTYPE(None, ctypes.POINTER(_Config), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
def _record(pointer, function, parameters):
    config, widths = pointer.contents, kernels[function]
    values = (ctypes.string_at(parameters[place], width) for place, width in enumerate(widths))
    overlaps = any(config.attributes[place][0] == _OVERLAPS for place in range(config.count))
    numbers = tuple(int.from_bytes(value[at : at + 8], "little") for value in values for at in range(0, len(value), 8))
    seen.append(Seen(function, tuple(config.sizes), config.stream, overlaps, numbers))


def _learn_parameters(module, function, name, files, key):
    with open(files[f"{name}.ptx"]) as ptx:
        head = re.search(r"\.entry.*?\)", ptx.read(), re.DOTALL)[0]
    parameters = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+)[^,\[]*(?:\[(\d+))?", head)
    kernels[function] = [int(bits) // 8 * int(count or 1) for bits, count in parameters]


def install(record=True):
    sys.setdlopenflags(os.RTLD_LAZY)  # the stub lacks what no launch calls
    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: STREAM
    driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(driver)
    triton.knobs.runtime.kernel_load_end_hook.add(_learn_parameters)
    if record:
        ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "on_launch").value = ctypes.cast(
            _record, ctypes.c_void_p
        ).value

    target = offline.target_named("sm_90")
    backends.target_for = lambda device: target
    launch.index_of = lambda device: 0
    compat.current_device, compat.current_stream = driver.get_current_device, driver.get_current_stream
    compat.is_capturing = lambda: False
    compat.allocate, compat.free = lambda size, stream: SCRATCH, lambda address: None
