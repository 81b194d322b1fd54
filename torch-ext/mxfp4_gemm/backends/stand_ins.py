"""The problem that a heuristic is asked about in place of the real one. Many calls share one, and so its answer."""

import dataclasses
import math
from typing import Any

from ..formats.sizes import size_class
from ..spec.plan import Target
from ..spec.problem import Gather, Operand, Problem
from . import backend_of

_INVARIANT_ROWS = 32  # the M whose tile serves every M, where the tile decides the order of a sum
_DEVIATIONS = 1.5  # with rows routed at random, few experts get more than this many above the mean


def as_dense(problem: Problem) -> Problem:
    """One matrix that makes about as many tiles, as full, as a stack does."""
    if problem.stack is None:
        return problem
    matrices, offsets, routed_among = problem.stack
    if offsets is None:
        return dataclasses.replace(problem, m=problem.m // matrices, n=problem.n * matrices)
    m = size_class(problem.m)
    mean = m / (routed_among or matrices)
    rows = min(math.ceil(mean + _DEVIATIONS * math.sqrt(mean)), m)
    return dataclasses.replace(problem, m=rows, n=problem.n * min(matrices, math.ceil(mean * matrices)))


def _sizeless(operand: Operand | None) -> Any:
    return operand and operand._replace(extent=0)


def stand_in(problem: Problem, target: Target) -> Problem:
    """The same for every M of a size class, because a server meets a new M on most calls."""
    one_tile = problem.batch_invariant and not backend_of(target).one_sum_order
    if one_tile and problem.stack:
        problem = dataclasses.replace(problem, m=_INVARIANT_ROWS)
    problem, x, epilogue = as_dense(problem), problem.x, problem.epilogue
    x = x._replace(gather=x.gather and Gather(rows=0))
    return dataclasses.replace(
        problem,
        m=_INVARIANT_ROWS if one_tile else size_class(problem.m),
        x=x._replace(values=_sizeless(x.values), scales=_sizeless(x.scales)),
        stack=problem.stack and problem.stack._replace(offsets=_sizeless(problem.stack.offsets)),
        epilogue=epilogue._replace(y=_sizeless(epilogue.y), bias=_sizeless(epilogue.bias)),
    )
