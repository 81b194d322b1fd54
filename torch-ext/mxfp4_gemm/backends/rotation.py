"""The launch that rotates x, for the calls whose own kernels don't. It comes before any backend's plan."""

import dataclasses

from ..formats.sizes import cdiv, next_power_of_two
from ..gemm.rotate import rotate_kernel
from ..spec.plan import Buffer, Plan, Pointer, Target, chain, strided
from ..spec.problem import Problem, dense
from . import passes

_FUSED_SIDES = (32, 64, 128)  # whatever quantises x applies these itself
_RUNS, _NARROWEST, _WIDEST = 64, 16, 64  # the tile does not follow M, so neither does the order of its sums


def after(problem: Problem) -> Problem:
    """What is left for the backend to plan: `problem` itself, unless it needs that launch."""
    x = problem.x
    if x.rotation is None or (x.quantize_to and x.rotation.side in _FUSED_SIDES):
        return problem
    rotated = dense("rotated", x.values.dtype, problem.m, problem.k)
    return dataclasses.replace(problem, x=x._replace(values=rotated, rotation=None))


def before(plan: Plan, problem: Problem, target: Target) -> Plan:
    """The whole plan of `problem`, from that of `after(problem)`."""
    x, m, k = problem.x, problem.rows, problem.k
    if x.rotation is None or after(problem) is problem:
        return plan
    side = x.rotation.side
    block = min(max(next_power_of_two(side), _NARROWEST), _WIDEST)
    first = passes.single(
        rotate_kernel,
        target,
        programs=(m * (k // side)).tiles(_RUNS) * cdiv(side, block),
        x=strided(x.values),
        out=Pointer("rotated"),
        m=m,
        K=k,
        RUNS=_RUNS,
        BLOCK=block,
        **passes.rotation_arguments(x),
    )
    buffer = Buffer(name="rotated", shape=(m, k), dtype=x.values.dtype)
    return chain(first._replace(buffers=(buffer,)), plan)
