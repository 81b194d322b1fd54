"""Starts a process in which a stub stands in for a GPU's driver, on any of the Tritons that are at hand.

MXFP4_TEST_TRITONS names folders with other releases of Triton, as PATH does. `.ci/run` installs them.
"""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
_SOURCES = [HERE, HERE.parent, HERE.parents[1] / "tools", HERE.parents[1] / "torch-ext"]
_DISTRIBUTIONS = ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm")
OTHERS = [folder for folder in os.environ.get("MXFP4_TEST_TRITONS", "").split(os.pathsep) if folder]


def tritons(path):
    """The first folder on `path` with each release of Triton, under any of its names."""
    return {
        ".".join(package.version.split(".")[:2]): Path(folder)
        for folder in reversed(path)
        for name in _DISTRIBUTIONS
        for package in importlib.metadata.distributions(name=name, path=[folder])
    }


FOLDERS = tritons([*sys.path, *OTHERS])


class Vendor(NamedTuple):
    name: str  # it starts the names of its stub's files, and of its checks'
    library: str
    headers: str  # in Triton


_HIP = Vendor(name="hip", library="libamdhip64.so", headers="triton/backends/amd/include")
_CUDA = Vendor(name="cuda", library="libcuda.so.1", headers="triton/backends/nvidia/include")


def vendor_of(arch):
    return _HIP if arch.startswith("gfx") else _CUDA


def why_not(arch, release):
    if release not in FOLDERS:
        return f"needs Triton {release} in MXFP4_TEST_TRITONS"
    return None if (FOLDERS[release] / vendor_of(arch).headers).exists() else f"this Triton has no backend for {arch}"


def runner(arch, release, scratch):
    """Builds the stub in `scratch`, which also gets Triton's cache. The result runs a script, and gives its output."""
    vendor = vendor_of(arch)
    stub, flags = scratch / vendor.library, (f"-Wl,-soname,{vendor.library}", f"-I{FOLDERS[release] / vendor.headers}")
    subprocess.run(["cc", "-shared", "-fPIC", *flags, HERE / f"{vendor.name}_stub.c", "-o", stub], check=True)
    found_by = {"TRITON_LIBHIP_PATH": stub} if vendor is _HIP else {"LD_PRELOAD": stub, "TRITON_LIBCUDA_PATH": scratch}
    environment = {
        **os.environ,
        **found_by,
        "PYTHONPATH": os.pathsep.join(map(str, [FOLDERS[release], *_SOURCES, *sys.path])),
        "TRITON_CACHE_DIR": scratch / "cache",
        "CUDA_VISIBLE_DEVICES": "",
        "HIP_VISIBLE_DEVICES": "",
    }

    def run(script):
        script = f"import stubbed_gpu; stubbed_gpu.install({arch!r}, {release!r}); {script}"
        process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr[-6000:]
        return process.stdout

    return run
