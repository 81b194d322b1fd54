"""Turns the work that an op has described into a function that computes it, for every M of a size class."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import backends
from ..backends import cpu, cpu_stacks, tuning
from ..backends.stand_ins import stand_in
from ..spec.plan import Launch, Plan, Target
from ..spec.problem import ExpertLayer, Problem, Tensors
from ..spec.rows import sized

_CACHED_CONFIGS = 1024
_log = logging.getLogger("mxfp4_gemm")  # not `__name__`, which `kernels` changes with every build


class Pass(NamedTuple):
    """Work that is no GEMM: the name of a function of both `backends.cpu` and `backends.passes`, and its arguments."""

    name: str
    arguments: dict[str, Any]


Work = Problem | ExpertLayer | Pass | None  # None where the result is zeros, or has no elements


class Planned(NamedTuple):
    run: Callable[[Tensors, int], Any]  # takes the call's tensors and its M
    result: str = "y"  # the key of the tensor that it leaves the result in
    row_limit: int | None = None  # if there is one, the call must be made for this many rows at a time


read_table = functools.cache(tuning.read)


@functools.lru_cache(_CACHED_CONFIGS)
def heuristic(problem: Problem, target: Target) -> Any:
    return backends.module_of(target).default_config(problem, target)


def choose_config(problem: Problem, target: Target) -> Any:
    """The first legal config of: the user's table, the shipped table and the heuristic. Then the caller's hints."""
    module = backends.module_of(target)
    paths = os.environ.get(tuning.VARIABLE), tuning.shipped_path(target.backend)
    listed = (tuning.find(read_table(path), problem, target) for path in paths if path)
    legal = (config for config in listed if config and module.why_illegal(config, problem, target) is None)
    config = next(legal, None) or heuristic(stand_in(problem, target), target)
    return module.BACKEND.follow_hints(config, problem, target) if problem.hints else config


def _on_gpu(plan: Plan, target: Target, device: torch.device, work: str) -> Planned:
    from .launch import Program  # needs Triton, which a CPU may lack

    if _log.isEnabledFor(logging.DEBUG):
        steps = (f"{s.kernel.__name__}{sized(s.grid)}" if isinstance(s, Launch) else "BLAS" for s in plan.launches)
        scratch = sum(buffer.nbytes for buffer in plan.buffers)
        _log.debug(
            "backend %s on %s: %s; launches: %s; scratch: %d bytes", *target[:2], work, ", ".join(steps), scratch
        )
    return Planned(run=Program(plan, target, device).run, result=plan.result)


def _accepted(problem: Problem, target: Target | None) -> str:
    """Raises unless the target can take this product. Returns its description, for the log."""
    if path := os.environ.get(tuning.VARIABLE):
        read_table(path)  # a broken table is an error on every device
    if not backends.reads(target, problem.w.addressing.layout):
        raise ValueError(f"weight was prepared for another backend; expected {backends.VARIABLE} to be set before that")
    mode = "gradient" if problem.transposed else tuning.mode_of(problem.x)
    return f"M<={problem.m} N={problem.n} K={problem.k} {mode} {problem.w.addressing.layout}"


def _gemm(problem: Problem, target: Target | None, device: torch.device) -> Planned:
    work = _accepted(problem, target)
    if target is None or not (problem.m and problem.n and problem.k and (not problem.stack or problem.stack.matrices)):
        _log.debug("backend cpu: %s; plain torch in chunks, with no tile, launches or scratch of its own", work)
        gemm = cpu_stacks.gemm if problem.stack else cpu.gemm
        return Planned(
            run=lambda tensors, m: gemm(dataclasses.replace(problem, m=m), tensors), result=cpu.result_of(problem)
        )
    from ..backends import passes, rotation, transposed  # these need Triton

    module, rest = backends.module_of(target), rotation.after(problem)
    if problem.transposed and not module.BACKEND.transposes(problem):
        return _on_gpu(transposed.plan(problem, target), target, device, work)
    config = choose_config(rest, target)
    plan = rotation.before(module.plan(rest, target, config), problem, target)
    limit = passes.row_limit(problem, rotates=rest is not problem) if plan.result == "y" else None
    return _on_gpu(plan, target, device, f"{work}; tile: {config}")._replace(row_limit=limit)


def _layer(layer: ExpertLayer, target: Target | None, device: torch.device) -> Planned:
    products = layer.gate_up, layer.down
    work = f"{layer.experts} experts, {' and '.join(_accepted(product, target) for product in products)}"
    if target is None:
        _log.debug("backend cpu: %s; plain torch in chunks", work)
        return Planned(run=functools.partial(cpu_stacks.experts, layer))
    from ..backends import experts  # needs Triton

    configs = [choose_config(product, target) for product in products]
    return _on_gpu(experts.plan(layer, target, *configs), target, device, f"{work}; tiles: {configs}")


def plan(work: Work, device: torch.device) -> Planned:
    target = backends.target_for(device)
    if isinstance(work, Problem):
        return _gemm(work, target, device)
    if isinstance(work, ExpertLayer):
        return _layer(work, target, device)
    if work is None:
        return Planned(run=lambda tensors, m: tensors["y"].zero_())
    if target is None:
        return Planned(run=lambda tensors, m: getattr(cpu, work.name)(tensors, **sized(work.arguments, m)))
    from ..backends import passes  # needs Triton

    return _on_gpu(getattr(passes, work.name)(target, **work.arguments), target, device, work.name)
