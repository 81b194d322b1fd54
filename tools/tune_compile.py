"""Compiles the tuner's configs in worker processes, which leave the kernels in Triton's disk cache."""

import multiprocessing
import os
import queue
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch

from mxfp4_gemm import backends
from mxfp4_gemm.spec.plan import Launch, Target
from mxfp4_gemm.spec.problem import Problem

MOST_JOBS = 16  # by default: each is a process with its own torch


def summary(error: BaseException) -> str:
    """One line. Triton's errors quote the kernel first, and give the reason last or in their cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1 if hasattr(error, 'src') else 0].strip()}"


def compile_config(problem: Problem, target: Target, config: Any) -> str | None:
    """Compiles each launch of the config's plan, without a GPU. Returns why that failed, if it did."""
    import offline  # needs Triton

    try:
        plan = backends.module_of(target).plan(problem, target, config)
        x, epilogue, offsets = problem.x, problem.epilogue, problem.stack and problem.stack.offsets
        operands = x.values, x.scales, problem.w, problem.w_scales, epilogue.y, epilogue.bias, offsets
        # A kernel is specialised on a tensor's type and alignment, so one element can stand for it.
        tensors = {each.name: torch.empty(1, dtype=each.dtype) for each in (*operands, *plan.buffers) if each}
        tensors["sources"] = torch.empty(1, dtype=torch.int32)  # a layer of experts has it from its first launch
        for step in plan.launches:
            if isinstance(step, Launch):
                offline.compile_launch(step, tensors, target.arch)
    except Exception as error:
        return summary(error)
    return None


class Workers:
    """Processes that start when first needed. Each has a pool to itself, so one that aborts fails only its own job."""

    def __init__(self, count: int | None) -> None:
        count = count or min(len(os.sched_getaffinity(0)), MOST_JOBS)
        self._threads = ThreadPoolExecutor(count)
        self._idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()
        for _ in range(count):
            self._idle.put(self._new_pool())

    @staticmethod
    def _new_pool() -> ProcessPoolExecutor:
        # Forking a process that has started a GPU runtime is unsafe.
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def map(self, function: Callable[[Any], str | None], items: Iterable[Any]) -> list[str | None]:
        """For each item, why `function` failed on it, or None."""

        def run(item: Any) -> str | None:
            pool = self._idle.get()
            try:
                return pool.submit(function, item).result()
            except BrokenProcessPool:
                pool = self._new_pool()
                return "the compiler's process died"
            finally:
                self._idle.put(pool)

        return list(self._threads.map(run, items))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        pools = [self._idle.get() for _ in range(self._idle.qsize())]
        # A process that has loaded torch is slow to exit, so they all do it at once.
        with ThreadPoolExecutor(len(pools)) as threads:
            threads.map(ProcessPoolExecutor.shutdown, pools)
