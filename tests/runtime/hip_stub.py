"""The Python side of `hip_stub.c`: an MI355X or an MI300 that runs its launches in the interpreter.

It knows only what the chip would: a kernel's machine code, and the sizes and bytes that the launcher hands over.
"""

import ctypes
import math
import os
import re
import traceback
from pathlib import Path

import numpy as np
import torch
import triton
from triton.backends.amd.driver import HIPDriver

import stubbed_gpu
from backends.gfx950 import device, machine
from mxfp4_gemm.runtime import compat

_LANES = 64
_ROCM_BUILD = "+rocm7.2.0.gitabc"  # how AMD's own wheels end their version
library = ctypes.CDLL(os.environ["TRITON_LIBHIP_PATH"])
_arch_name = (ctypes.c_char * 256).in_dll(library, "arch_name")
_assembly = {}  # of each kernel


def driver(arch):
    triton.__version__ = triton.__version__.partition("+")[0] + _ROCM_BUILD
    _arch_name.value = f"{arch}:sramecc+:xnack-".encode()
    compat.mm_in_fp32 = device.vendor_gemm
    return HIPDriver()


def learn_kernel(module, function, name, files, key):
    _assembly[function] = Path(files[f"{name}.amdgcn"]).read_text()


def _argument(name, kind, value):
    """As the interpreter takes it. A pointer reaches to the end of its storage."""
    number = int.from_bytes(value, "little")
    if kind == "by_value" or not number:
        return name, f"u{8 * len(value)}", number
    storage = stubbed_gpu.holder(number, stubbed_gpu.storages)
    assert storage is not None, f"{name} is {number:#x}, which is in no tensor of this call"
    return name, "*u8", torch.zeros(0, dtype=torch.uint8).set_(storage)[number - storage.data_ptr() :]


def _run(sizes, stream, function, parameters):
    text, grid, block, lds_bytes = _assembly[function], tuple(sizes[:3]), sizes[3:6], sizes[6]
    declared = re.findall(r"\.size: +(\d+)\s+\.value_kind: +(global_buffer|by_value)", text)
    values = [ctypes.string_at(parameters[place], int(size)) for place, (size, _) in enumerate(declared)]
    stubbed_gpu.note(function, sizes, stream, False, values)
    assert block == [int(re.search(r"\.max_flat_workgroup_size: +(\d+)", text)[1]), 1, 1]
    arguments = [_argument(f"argument {place}", kind, values[place]) for place, (_, kind) in enumerate(declared)]
    arch, last_first = _arch_name.value.decode().partition(":")[0], np.arange(math.prod(grid))[::-1]
    machine.run(text, grid, last_first, arguments, block[0] // _LANES, lds_bytes, arch)


@ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_uint * 7), ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)
def on_launch(sizes, stream, function, parameters):
    try:
        _run(sizes.contents, stream, function, parameters)
    except Exception:  # it can't pass through C, so the launch fails instead
        traceback.print_exc()
        return False
    return True
