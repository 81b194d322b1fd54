"""What all GPU backends need to multiply by a stack of weights. `gemm/stacks.py` is the kernels' side."""

import dataclasses
import math

import torch
import triton.language as tl

from ..gemm.stacks import schedule_kernel
from ..layouts import cdiv
from ..plan import Buffer, Plan, Pointer, Stacked, Target, strided
from ..problem import Problem
from . import passes
from .tuning import bucket, size_class


def as_dense(problem: Problem) -> Problem:
    """For the heuristics: one matrix that makes about as many tiles, as full, as the stack does."""
    if problem.stack is None:
        return problem
    matrices, offsets = problem.stack[:2]
    if offsets is None:
        return dataclasses.replace(problem, m=problem.m // matrices, n=problem.n * matrices)
    # With rows routed at random, few experts get more than the mean and a standard deviation or two.
    m = size_class(problem.m)
    mean = m / matrices
    rows = min(math.ceil(mean + 1.5 * math.sqrt(mean)), m)
    return dataclasses.replace(problem, m=rows, n=problem.n * min(matrices, m))


def schedule(problem: Problem, target: Target, block_m: int) -> tuple[Plan, int, Stacked | None]:
    """The pass that lists the experts' tiles, if any, the height of the main grid, and the main kernel's `stack`."""
    m, (y, bias, *_) = problem.m, problem.epilogue
    if problem.stack is None:
        return Plan(()), cdiv(m, block_m), None
    matrices, offsets, divisor = problem.stack
    absent = tl.constexpr(0)  # Triton 3.6 can't pass None inside a tuple
    stack = Stacked(
        Pointer("table") if offsets else absent, Pointer(divisor.name) if divisor else absent, y.layout.matrix_stride,
        bias.layout.matrix_stride if bias else 0, *map(tl.constexpr, (matrices, offsets is None, divisor is not None)),
    )  # fmt: skip
    if offsets is None:
        return Plan(()), cdiv(m // matrices, block_m) * matrices, stack
    # The most tiles come of one row for each expert, and the rest for one of them.
    busy = min(m, matrices)
    tiles = (m - busy) // block_m + busy
    plan = passes.single(
        schedule_kernel, target, tiles, 1,
        offsets=strided(offsets), table=Pointer("table"), y=strided(y), m=m, tiles=tiles, N=problem.n,
        EXPERTS=matrices, PADDED_EXPERTS=bucket(matrices), BLOCK_M=block_m,
    )  # fmt: skip
    return plan._replace(buffers=(Buffer("table", (tiles, 4), torch.int32),)), tiles, stack
