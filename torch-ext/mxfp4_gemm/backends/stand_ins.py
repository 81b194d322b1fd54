"""The problem that a heuristic is asked about in place of the real one."""

import dataclasses
import math

from ..formats.sizes import size_class
from ..spec.plan import Target
from ..spec.problem import Problem
from . import backend_of

_INVARIANT_ROWS = 32  # the M whose tile serves every M, where the tile decides the order of a sum
_DEVIATIONS = 1.5  # with rows routed at random, few experts get more than this many above the mean


def as_dense(problem: Problem) -> Problem:
    """One matrix that makes about as many tiles, as full, as a stack does."""
    if problem.stack is None:
        return problem
    matrices, offsets, routed_among = problem.stack
    if offsets is None:
        return dataclasses.replace(problem, m=size_class(problem.m // matrices), n=problem.n * matrices)
    m = size_class(problem.m)
    mean = m / (routed_among or matrices)
    rows = min(math.ceil(mean + _DEVIATIONS * math.sqrt(mean)), m)
    return dataclasses.replace(problem, m=size_class(rows), n=problem.n * min(matrices, math.ceil(mean * matrices)))


def stand_in(problem: Problem, target: Target) -> Problem:
    """Where the tile decides the order of a sum, a batch-invariant call gets the same for every M."""
    if problem.stack and problem.stack.offsets and backend_of(target).weighs_experts:
        return problem
    if not problem.batch_invariant or backend_of(target).one_sum_order:
        return as_dense(problem)
    return dataclasses.replace(as_dense(dataclasses.replace(problem, m=_INVARIANT_ROWS)), m=_INVARIANT_ROWS)
