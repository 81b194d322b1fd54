"""The Python side of `cuda_stub.c`: an H100 that only reports its launches."""

import ctypes
import os
import re
import sys
from pathlib import Path

from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver

import stubbed_gpu

_OVERLAPS = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
library = ctypes.CDLL("libcuda.so.1")
_widths = {}  # of each kernel's parameters


class _Config(ctypes.Structure):
    _fields_ = [
        ("sizes", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(ctypes.c_int * 18)),
        ("count", ctypes.c_uint),
    ]


def driver(arch):
    sys.setdlopenflags(os.RTLD_LAZY)  # the stub lacks what no launch calls
    driver = CudaDriver()
    driver.get_current_target = lambda: GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)
    return driver


def learn_kernel(module, function, name, files, key):
    head = re.search(r"\.entry.*?\)", Path(files[f"{name}.ptx"]).read_text(), re.DOTALL)[0]
    parameters = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+)[^,\[]*(?:\[(\d+))?", head)
    _widths[function] = [int(bits) // 8 * int(count or 1) for bits, count in parameters]


@ctypes.CFUNCTYPE(None, ctypes.POINTER(_Config), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
def on_launch(pointer, function, parameters):
    config = pointer.contents
    values = [ctypes.string_at(parameters[place], width) for place, width in enumerate(_widths[function])]
    overlaps = any(config.attributes[place][0] == _OVERLAPS for place in range(config.count))
    stubbed_gpu.note(function, config.sizes, config.stream, overlaps, values)
