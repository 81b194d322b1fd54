"""Our direct launches reach the driver just as Triton's own do, on each supported Triton and with no GPU.

MXFP4_TEST_TRITONS names folders with other releases of Triton, as PATH does. `.ci/run` installs them.
"""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mxfp4_gemm.runtime.compat import DIRECT_TRITONS

triton = pytest.importorskip("triton")

HERE = Path(__file__).parent
OTHERS = [folder for folder in os.environ.get("MXFP4_TEST_TRITONS", "").split(os.pathsep) if folder]
FOLDERS = {
    package.version.rpartition(".")[0]: package.locate_file("")
    for package in importlib.metadata.distributions(name="triton", path=[*sys.path, *OTHERS])
}
every_triton = pytest.mark.parametrize("release", DIRECT_TRITONS)


@pytest.fixture
def run(tmp_path, release):
    """Runs a function of `launcher_checks.py` in a new process."""
    if release not in FOLDERS:
        assert not OTHERS, f"MXFP4_TEST_TRITONS lacks Triton {release}"
        pytest.skip(f"needs Triton {release} in MXFP4_TEST_TRITONS")
    headers = FOLDERS[release] / "triton/backends/nvidia/include"
    stub = tmp_path / "libcuda.so.1"
    flags = "-shared", "-fPIC", f"-Wl,-soname,{stub.name}", f"-I{headers}"
    subprocess.run(["cc", *flags, HERE / "driver_stub.c", "-o", stub], check=True)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [FOLDERS[release], HERE, *sys.path])),
        "LD_PRELOAD": str(stub),
        "TRITON_LIBCUDA_PATH": str(tmp_path),
        "TRITON_CACHE_DIR": str(tmp_path / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
    }

    def run(call):
        script = f"import launcher_checks; launcher_checks.{call}"
        process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr[-4000:]

    return run


@every_triton
def test_direct_launches_are_tritons_and_a_second_process_compiles_nothing(run, release):
    run(f"compare({release!r})")
    run("in_another_order()")
    run("outlive_tritons_cache()")


@every_triton
def test_warmup_compiles_in_threads(run, release):
    run("warm_up()")


@pytest.mark.parametrize("release", [triton.__version__.rpartition(".")[0]])
def test_an_unknown_triton_gets_its_own_dispatch(run, release):
    run("as_unknown()")
