"""Lets one process find the kernels that another has compiled into Triton's cache."""

import functools
import importlib
import pkgutil
from types import ModuleType


@functools.cache
def settle(package: ModuleType, backend: str) -> None:
    """Call it before anything is compiled, in the workers and in the process that is to find their kernels.

    In Triton 3.6 a function's key depends on which others were hashed before it. This hashes all in one order.
    """
    import triton

    kernels = importlib.import_module(f"{package.__name__}.gemm")
    foreign = tuple({"cdna4", "hopper"} - {backend})
    for name in sorted(module.name for module in pkgutil.iter_modules(kernels.__path__)):
        if not name.startswith(foreign):
            for value in vars(importlib.import_module(f"{kernels.__name__}.{name}")).values():
                if isinstance(value, triton.JITFunction):
                    _ = value.cache_key
