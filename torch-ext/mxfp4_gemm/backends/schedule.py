"""Which rows of x each row of tiles takes, on every GPU backend. `gemm/schedule.py` is the kernels' side."""

import torch
import triton.language as tl

from ..formats.sizes import next_power_of_two
from ..gemm.schedule import schedule_kernel
from ..spec.plan import Buffer, Plan, Pointer, Stacked, Target, strided
from ..spec.problem import Problem
from ..spec.rows import Rows
from . import passes


def most_tiles(m: int, experts: int, block_m: int) -> int:
    """The most rows of tiles come of one row for each expert, and the rest for one of them."""
    busy = min(m, experts)
    return (m - busy) // block_m + busy


def sources(problem: Problem) -> Pointer | None:
    """A main kernel's argument of that name."""
    return Pointer("sources") if problem.x.gather else None


def schedule(problem: Problem, target: Target, block_m: int) -> tuple[Plan, Rows, Stacked | None]:
    """The pass that lists the experts' tiles, if any, the height of the main grid, and the main kernel's `stack`."""
    m, y = problem.rows, problem.epilogue.y
    if problem.stack is None:
        return Plan(), m.tiles(block_m), None
    matrices, offsets, routed_among = problem.stack
    table = Pointer("table") if offsets else passes.ABSENT
    stack = Stacked(table=table, matrices=tl.constexpr(matrices), batch=tl.constexpr(offsets is None))
    if offsets is None:
        return Plan(), m.tiles(matrices * block_m) * matrices, stack
    tiles = m.then(lambda m: most_tiles(m, matrices, block_m))
    buffers = (Buffer(name="table", shape=(tiles.most, 4), dtype=torch.int32),)
    if routed_among:
        return Plan(buffers=buffers), tiles, stack
    plan = passes.single(
        schedule_kernel,
        target,
        programs=tiles,
        warps=1,
        offsets=strided(offsets),
        table=Pointer("table"),
        y=strided(y),
        m=m,
        tiles=tiles,
        N=problem.n,
        EXPERTS=matrices,
        PADDED_EXPERTS=next_power_of_two(matrices),
        BLOCK_M=block_m,
    )
    return plan._replace(buffers=buffers), tiles, stack
