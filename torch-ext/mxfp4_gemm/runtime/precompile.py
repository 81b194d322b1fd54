"""Compiles kernels ahead, side by side, into Triton's disk cache, where their first launch then finds them.

Much of a compile is Python, so threads would wait for each other. Errors are left for the launch, which compiles again.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Hashable
from concurrent import futures
from pathlib import Path
from typing import Any

from . import compat
from .compiler_process import Job, serve

_PACKAGE, _FOLDER = __name__.removesuffix(".runtime.precompile"), str(Path(__file__).parents[1])
# The package gets a stand-in, as the hub's loader gives it a name that no path leads to. multiprocessing would import
# the caller's program again, and refuses to start in an engine's daemon processes.
_PROGRAM = f"""
import importlib, sys, types
sys.path[:] = sys.argv[1:]
sys.modules[{_PACKAGE!r}] = package = types.ModuleType({_PACKAGE!r})
package.__path__ = [{_FOLDER!r}]
importlib.import_module({serve.__module__!r}).serve()
"""


class _Compiler:
    """The parent of the processes that compile, which starts with the first job."""

    def __init__(self) -> None:
        self.jobs: dict[Hashable, Job | None] = {}  # None for what Triton's cache has
        self._sender = futures.ThreadPoolExecutor(1)  # as a pipe holds few jobs
        self.process: Any = None

    def send(self, job: Job) -> None:
        if self.process is None:
            command, nowhere = [sys.executable, "-c", _PROGRAM, *map(str, sys.path)], subprocess.DEVNULL
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)
        self._sender.submit(self.process.stdin.write, pickle.dumps(job))
        self._sender.submit(self.process.stdin.flush)

    def finish(self) -> None:
        self._sender.shutdown()
        if self.process:
            # It may not see its input end, as a forked child of ours would hold the pipe.
            self.process.communicate(pickle.dumps(None))


_lock = threading.Lock()
_compilers: dict[int, _Compiler] = {}  # by process, as a forked child has none of the threads


def submit(kernel: Any, arguments: dict[str, Any]) -> None:
    """Starts to compile what a launch with these arguments and options needs, unless Triton's cache has it."""
    with _lock:
        compiler = _compilers.get(os.getpid()) or _compilers.setdefault(os.getpid(), _Compiler())
        if (key := compat.kernel_key(kernel, arguments)) not in compiler.jobs:
            compiler.jobs[key] = job = compat.compile_job(kernel, arguments)
            if job:
                compiler.send(job)


def wait() -> None:
    """Until all that has been submitted is compiled, and the processes have ended."""
    with _lock:
        compiler = _compilers.pop(os.getpid(), None)
    if compiler:
        compiler.finish()


def wait_if_submitted(kernel: Any, arguments: dict[str, Any]) -> None:
    """So that a launch doesn't compile its kernel a second time."""
    compiler = _compilers and _compilers.get(os.getpid())
    if compiler and compiler.process and compiler.jobs.get(compat.kernel_key(kernel, arguments)):
        wait()
