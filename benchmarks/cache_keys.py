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

    shared = importlib.import_module(f"{package.__name__}.gemm")
    folders = [shared]
    for child in pkgutil.iter_modules(shared.__path__):
        if child.ispkg and child.name == backend:
            folders.append(importlib.import_module(f"{shared.__name__}.{backend}"))
    for folder in folders:
        for name in sorted(child.name for child in pkgutil.iter_modules(folder.__path__) if not child.ispkg):
            for value in vars(importlib.import_module(f"{folder.__name__}.{name}")).values():
                if isinstance(value, triton.JITFunction):
                    _ = value.cache_key
