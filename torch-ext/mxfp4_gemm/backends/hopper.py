"""The backend for NVIDIA Hopper: the launches that a config makes."""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from ..gemm.hopper import hopper_kernel
from ..layouts import TILE_ROWS, cdiv, round_up
from ..plan import Launch, Plan, Pointer, Strided, Target, chain
from ..problem import Epilogue, Layout, Problem
from . import fp8, passes, portable, stacks
from .hopper_config import Config, head_columns, registers, scale_read, takes_x_as_it_is, why_illegal
from .hopper_estimate import candidates, default_config

__all__ = ["Config", "candidates", "default_config", "plan", "why_illegal"]


class Spec(NamedTuple):
    """What is compiled into the kernel."""

    n: int
    k: int
    span: int  # of K, per split
    planes: int
    x_stride: int
    x_columns: int
    w: Layout
    w_scales: Layout
    scale_read: str
    small: bool  # see `storage.Facts`
    fp8: bool
    fp16: bool  # the weights are decoded to fp16 rather than bf16
    block_m: int
    rows: int  # of the weights, for each group
    block_k: int
    groups: int
    stages: int
    part: int  # columns that are decoded between matrix instructions
    group_registers: int
    loader_registers: int
    late: bool  # a stage is handed back once the next step's first matrix instruction is under way


class _Constants(Spec):
    """Triton 3.6 takes a field of a constant for a constant only if it is wrapped too.

    The items stay plain, because Triton writes them as JSON for its compile hooks.
    """

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        return tl.constexpr(value) if name in Spec._fields else value


def _has_whole_blocks(problem: Problem) -> bool:
    """Whether each block of the weights is an aligned 16 bytes. The portable backend takes any others."""
    w, scales = problem.w.layout, problem.w_scales.layout
    odd_scales = scales.shuffled and (scales.column_stride != 1 or scales.fold != 0)
    aligned = problem.w.aligned and (w.row_stride | w.matrix_stride) % 16 == 0
    return aligned and w.column_stride == 1 and not w.fold and not odd_scales


def _prepare_x(problem: Problem, target: Target, config: Config) -> tuple[Plan, str, int, int]:
    """The pass before the main launch, if any. Then the name, row stride and width of the x that the kernel copies."""
    if takes_x_as_it_is(problem):
        return Plan(()), problem.x.name, problem.x.layout.row_stride, problem.k
    if config.route == "fp8":
        first = fp8.narrow_x(problem, target, for_library=False)
    else:
        first = passes.stage(problem, target, fp8.RUN, regroup=not problem.w.layout.tiled)
    return first, "staged", round_up(problem.k, fp8.RUN), round_up(problem.k, fp8.RUN)


def _constants(problem: Problem, config: Config, span: int, x_stride: int, x_columns: int) -> _Constants:
    narrow, stages = config.route == "fp8", min(config.stages, span // config.block_k)
    return _Constants(
        problem.n, problem.k, span, passes.planes(problem), x_stride, x_columns, problem.w.layout,
        problem.w_scales.layout, scale_read(problem), bool(problem.facts.small), narrow,
        passes.staged_dtype(problem) == torch.float16, config.block_m, TILE_ROWS, config.block_k, config.groups, stages,
        16 if config.block_m >= 128 and not narrow else 32, *registers(config)[1:],
        config.block_m <= 128 and stages > 2,
    )  # fmt: skip


def plan(problem: Problem, target: Target, config: Config) -> Plan:
    if not _has_whole_blocks(problem):
        return portable.plan(problem, target, portable.default_config(stacks.as_dense(problem), target))
    if config.route == "library":
        return fp8.library_plan(problem, target)
    span = passes.span_of(problem, config.splits, config.block_k)
    first, x, x_stride, x_columns = _prepare_x(problem, target, config)
    schedule, row_tiles, stack = stacks.schedule(problem, target, config.block_m)

    def main(splits: int, epilogue: Epilogue, tile: Config = config, share: range | None = None) -> Launch:
        """Over all columns of tiles, or a share of them."""
        arguments = dict(
            x=Pointer(x), x_tops=Pointer("x_rows") if tile.route == "fp8" else None, w=Pointer("w"),
            w_scales=Pointer("w_scales"), m=problem.m, stack=stack,
            first_column=None if share is None else share.start, columns=None if share is None else len(share),
            SPEC=_constants(problem, tile, span, x_stride, x_columns), **passes.epilogue_arguments(epilogue),
        )  # fmt: skip
        if epilogue.y.layout.column_stride == 1:  # then the row stride can't follow M, and constants make stores cheap
            arguments["y"] = Strided(Pointer(epilogue.y.name), tl.constexpr(epilogue.y.layout.row_stride), 1)
        columns = cdiv(problem.n, tile.groups * TILE_ROWS) if share is None else len(share)
        options = {"num_warps": 4, "maxnreg": registers(tile)[0], "launch_pdl": True, "enable_fp_fusion": False}
        return Launch(hopper_kernel, (row_tiles * columns, splits, 1), arguments, options)

    if config.tail and span >= problem.k and stack is None:
        # A tail with no columns launches nothing. It stays in the plan, so that every M of a class compiles the same.
        head = head_columns(config, problem.m, problem.n, target)
        shares = {config: range(head), config._replace(groups=1): range(2 * head, cdiv(problem.n, TILE_ROWS))}
        return chain(first, Plan(tuple(main(1, problem.epilogue, *pair) for pair in shares.items())))
    return chain(first, schedule, passes.split_k(problem, target, span, main))
