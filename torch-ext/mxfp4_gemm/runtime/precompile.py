"""Compiles kernels ahead, side by side, into Triton's disk cache, where their first launch then finds them.

Much of a compile is Python, so threads would wait for each other. Errors are left for the launch, which compiles again.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from concurrent import futures
from pathlib import Path
from typing import Any

from . import compat
from .compiler_process import serve

_MOST_PROCESSES = 16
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


class _Pool:
    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self.threads = futures.ThreadPoolExecutor(min(cores, _MOST_PROCESSES))  # each waits for one process
        self.seen: set[Any] = set()
        self._idle: list[subprocess.Popen[bytes]] = []

    def compile(self, job: bytes) -> None:
        process: Any
        try:
            process = self._idle.pop()
        except IndexError:
            pipe, command = subprocess.PIPE, [sys.executable, "-c", _PROGRAM, *map(str, sys.path)]
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(job)
            process.stdin.flush()
            if process.stdout.read(1):
                return self._idle.append(process)
        process.communicate()

    def finish(self) -> None:
        try:
            self.threads.shutdown()
        finally:
            self.threads.shutdown(wait=False, cancel_futures=True)
            for process in self._idle:
                process.kill()  # it may not see its input end, as a forked child of ours would hold the pipe
                process.communicate()


_lock = threading.Lock()
_pools: dict[int, _Pool] = {}  # by process, as a forked child has none of the threads


def submit(kernel: Any, arguments: dict[str, Any]) -> None:
    """Starts to compile what a launch with these arguments and options needs, unless Triton's cache has it."""
    with _lock:
        pool = _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), _Pool())
        if job := compat.compile_job(kernel, arguments, pool.seen):
            pool.threads.submit(pool.compile, pickle.dumps(job))


def wait() -> None:
    """Until all that has been submitted is compiled, and the processes have ended."""
    with _lock:
        pool = _pools.pop(os.getpid(), None)
    if pool:
        pool.finish()
