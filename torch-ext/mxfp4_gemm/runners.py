"""Turns a described call into a function that computes it, on the backend of its device."""

import dataclasses
import functools
from collections.abc import Callable

import torch

from . import backends
from .backends import cpu, tuning
from .plan import Plan, Target
from .problem import Problem

Tensors = dict[str, torch.Tensor]
Runner = Callable[[Tensors], None]
CACHED_CALLS = 4096
_MOST_PLANE_ELEMENTS = 1 << 25


def program(plan: Plan, target: Target, device: torch.device) -> Runner:
    from .launch import Program  # needs Triton, which a CPU may lack

    return Program(plan, target, device)


def on_rows(run: Runner, m: int) -> Runner:
    """Lets `run` take contiguous x and y of any rank, with `m` rows."""

    def flattened(tensors: Tensors) -> None:
        run(tensors | {name: tensors[name].view(m, tensors[name].shape[-1]) for name in ("x", "y")})

    return run if getattr(run, "goes_by_address", False) else flattened


def _in_row_chunks(task: Problem, step: int, make: Callable[[Problem], Runner]) -> Runner:
    whole, last = (make(dataclasses.replace(task, m=rows)) for rows in (step, task.m % step or step))

    def run(tensors: Tensors) -> None:
        tall = {"x": tensors["x"], "y": tensors["y"]}
        if tensors["bias"] is not None:
            tall["bias"] = tensors["bias"].expand(task.m, task.n)
        for start in range(0, task.m, step):
            chunk = {name: tensor[start : start + step] for name, tensor in tall.items()}
            (whole if start + step < task.m else last)(tensors | chunk)

    return run


def for_gemm(task: Problem, target: Target | None, table: str | None, device: torch.device) -> tuple[Runner, str]:
    """What computes `task`, and the name of the tensor that it leaves the result in."""
    overrides = tuning.load(table) if table else {}
    if target is None or not (task.m and task.n and task.k and (task.stack is None or task.stack.matrices)):
        return functools.partial(cpu.stack_gemm if task.stack else cpu.gemm, task), cpu.result_of(task)

    def make(part: Problem) -> Runner:
        return program(backends.plan_gemm(part, target, overrides), target, device)

    plan = backends.plan_gemm(task, target, overrides)
    # fp16 x may be staged as two bf16 planes, twice its size. Taking a large one in chunks bounds that scratch.
    step = max(tuning.bucket(_MOST_PLANE_ELEMENTS // task.k), 16)
    in_planes = any(buffer.name == "staged" and buffer.shape[:-2] == (2,) for buffer in plan.buffers)
    if in_planes and task.m > step and plan.result == "y" and not task.stack:
        return _in_row_chunks(dataclasses.replace(task, skip_reduce=False), step, make), "y"
    return program(plan, target, device), plan.result
