"""Set-up for every test.

The suite runs in two places. In a checkout, tests import `mxfp4_gemm` from torch-ext/. Under kernel-builder's
`ci-test` there is only a copy of this folder, pytest and a finished build, so only the `kernels_ci` file is collected.
"""

import os
from importlib.util import find_spec
from pathlib import Path

TESTS = Path(__file__).parent
IN_CHECKOUT = (TESTS.parent / "tools" / "build.py").exists()
KERNELS_CI = TESTS / "release" / "test_kernels_ci.py"

if "PYTEST_XDIST_WORKER" in os.environ:  # there is a worker for each core already
    os.environ.setdefault("OMP_NUM_THREADS", "1")

if IN_CHECKOUT:
    import build

    build.write_source_ops()
    pytest_plugins = ["backend_fixtures"]

if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
    settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "kernels_ci: the quick subset that kernel-builder runs against a build")
    config.addinivalue_line("markers", "sweep: compiles every tile or chip, which is slow. Only `-m` brings it in")


def pytest_ignore_collect(collection_path):
    if not IN_CHECKOUT and not KERNELS_CI.is_relative_to(collection_path):
        return True
    return None
