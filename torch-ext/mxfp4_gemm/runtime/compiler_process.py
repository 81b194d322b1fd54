"""A process that compiles kernels into Triton's disk cache, each in a copy of itself. It touches no GPU."""

import ast
import importlib
import multiprocessing
import os
import pickle
import sys
from multiprocessing import connection
from types import ModuleType
from typing import Any, NamedTuple

_MOST_PROCESSES = 16
_TRITON_FUNCTIONS = ("JITFunction", "GluonJITFunction", "ConstexprFunction")


class Job(NamedTuple):
    """All that Triton compiles a kernel from."""

    module: str
    name: str
    source_class: Any
    specialization: tuple[Any, ...]  # the signature, the constants and the attributes
    target: Any
    options: dict[str, Any]
    launcher_class: Any  # on a Triton that compiles a launcher in C for each signature, and otherwise None


def _compile(kernel: Any, job: Job) -> None:
    import triton

    source = job.source_class(kernel, *job.specialization)
    compiled = triton.compile(source, target=job.target, options=job.options)
    if job.launcher_class:
        job.launcher_class(source, compiled.metadata)


def serve() -> None:
    """Reads pickled jobs up to a None. What they share takes seconds, so it is done before the copies are made."""
    from triton.runtime.cache import triton_key

    triton_key()  # a hash of all Triton's files
    most = min(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1, _MOST_PROCESSES)
    while job := pickle.load(sys.stdin.buffer):
        settle_cache_key(kernel := getattr(importlib.import_module(job.module), job.name))
        while len(busy := multiprocessing.active_children()) >= most:
            connection.wait([process.sentinel for process in busy])
        multiprocessing.get_context("fork").Process(target=_compile, args=(kernel, job)).start()


def settle_cache_key(function: Any) -> None:
    """Lets another process find a kernel in Triton's disk cache, whatever each compiled before it.

    In Triton 3.6 a function's key depends on which of its callees were hashed earlier. This hashes them all first.
    """
    if function.hash is None:
        nodes = (node for node in ast.walk(function.parse()) if isinstance(node, ast.Name | ast.Attribute))
        names = dict.fromkeys(node.id if isinstance(node, ast.Name) else node.attr for node in nodes)
        values = [function.fn.__globals__.get(name) for name in names]
        values += [vars(value).get(name) for value in values if isinstance(value, ModuleType) for name in names]
        for value in values:
            if value is not function and type(value).__name__ in _TRITON_FUNCTIONS:
                settle_cache_key(value)
        _ = function.cache_key
