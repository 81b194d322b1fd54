"""Compiles the tuner's configs in worker processes, which leave the kernels in Triton's disk cache."""

import multiprocessing
import os
import queue
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch

from mxfp4_gemm import backends
from mxfp4_gemm.spec.plan import Launch, Plan, Target
from mxfp4_gemm.spec.problem import DOWN_KEYS, ExpertLayer, Operand, Problem

MOST_JOBS = 16  # by default: each is a process with its own torch


def summary(error: BaseException) -> str:
    """One line. Triton's errors quote the kernel first, and give the reason last or in their cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1 if hasattr(error, 'src') else 0].strip()}"


def _compile(make_plan: Callable[[], Plan], operands: dict[str, Operand | None], target: Target) -> str | None:
    import offline  # needs Triton

    try:
        plan = make_plan()
        # A kernel is specialised on a tensor's type and alignment, so one element can stand for it.
        named = {buffer.name: buffer for buffer in plan.buffers} | operands
        tensors = {name: torch.empty(1, dtype=each.dtype) for name, each in named.items() if each}
        for step in plan.launches:
            if isinstance(step, Launch):
                offline.compile_launch(step, tensors, target.arch)
    except Exception as error:
        return summary(error)
    return None


def _by_name(*operands: Operand | None) -> dict[str, Operand | None]:
    return {each.name: each for each in operands if each}


def compile_config(problem: Problem, target: Target, config: Any) -> str | None:
    """Compiles each launch of the config's plan, without a GPU. Returns why that failed, if it did."""
    x, epilogue = problem.x, problem.epilogue
    operands = _by_name(x.values, x.scales, problem.w, problem.w_scales, epilogue.y, epilogue.bias)
    return _compile(lambda: backends.module_of(target).plan(problem, target, config), operands, target)


def compile_layer(layer: ExpertLayer, target: Target, configs: Sequence[Any]) -> str | None:
    """The same for a layer of experts, where each product's kernel may follow the other's config too."""
    from mxfp4_gemm.backends import experts  # needs Triton

    first, second = (_by_name(each.w, each.w_scales, each.epilogue.bias) for each in (layer.gate_up, layer.down))
    operands = first | {DOWN_KEYS[name]: each for name, each in second.items()}
    operands |= _by_name(layer.gate_up.x.values, layer.ids, layer.weights, layer.expert_map, layer.y)
    return _compile(lambda: experts.plan(layer, target, *configs), operands, target)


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
