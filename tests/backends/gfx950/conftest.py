"""Skips this folder where Triton is missing, or is a version whose output the interpreter has not been run on."""

import functools
import importlib
import importlib.util

import pytest

TRITON_VERSIONS = ("3.6", "3.7", "3.8", "3.9")


def _why_not():
    if importlib.util.find_spec("triton") is None:
        return "the AMD interpreter needs Triton to compile the kernels"
    triton = importlib.import_module("triton")
    if ".".join(triton.__version__.split(".")[:2]) not in TRITON_VERSIONS:
        return f"the AMD interpreter knows the output of Triton {', '.join(TRITON_VERSIONS)}: not {triton.__version__}"
    if "amd" not in importlib.import_module("triton.backends").backends:
        return "this Triton was built without its AMD backend"
    return None


class _Module(pytest.Module):
    def collect(self):
        if reason := _why_not():
            pytest.skip(reason)
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


@pytest.fixture
def force(force_config):
    """Makes calls of one shape on gfx950 use a config."""
    from .device import TARGET

    return functools.partial(force_config, TARGET)
