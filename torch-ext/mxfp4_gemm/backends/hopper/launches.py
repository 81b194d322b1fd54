"""The launches that a config makes on Hopper."""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from ...formats.sizes import cdiv, round_up
from ...formats.tiled import TILE_K, TILE_ROWS
from ...gemm.hopper.kernel import hopper_kernel
from ...spec.plan import Launch, Plan, Pointer, Target, chain
from ...spec.problem import Addressing, Epilogue, Problem
from .. import passes, portable
from ..schedule import schedule
from ..stand_ins import as_dense
from . import fp8
from .config import Config, head_columns, registers, scale_read, takes_x_as_it_is


class KernelSpec(NamedTuple):
    """What is compiled into the kernel."""

    n: int
    k: int
    span: int  # of K, per split
    planes: int
    x_stride: int
    x_columns: int
    w: Addressing
    w_scales: Addressing
    scale_read: str
    small_scales: bool  # see `WeightInfo`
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
    deferred_release: bool  # a stage is handed back once the next step's first matrix instruction is under way


class _Constants(KernelSpec):
    """Triton 3.6 takes a field of a constant for a constant only if it is wrapped too.

    The items stay plain, because Triton writes them as JSON for its compile hooks.
    """

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        return tl.constexpr(value) if name in KernelSpec._fields else value


def _has_whole_blocks(problem: Problem) -> bool:
    """Whether each block of the weights is an aligned 16 bytes. The portable backend takes any others."""
    w, scales = problem.w.addressing, problem.w_scales.addressing
    odd_scales = scales.layout == "shuffled" and (scales.column_stride != 1 or scales.fold != 0)
    aligned = not problem.w.misalignment and (w.row_stride | w.matrix_stride) % 16 == 0
    return aligned and w.column_stride == 1 and not w.fold and not odd_scales


def _prepare_x(problem: Problem, target: Target, config: Config) -> tuple[Plan, str, int, int]:
    """The pass before the main launch, if any. Then the name, row stride and width of the x that the kernel copies."""
    if takes_x_as_it_is(problem):
        return Plan(), problem.x.values.name, problem.x.values.addressing.row_stride, problem.k
    if config.route == "fp8":
        first = fp8.narrow_x(problem, target, for_library=False)
    else:
        first = passes.stage(problem, target, TILE_K, regroup=problem.w.addressing.layout != "tiled")
    return first, "staged", round_up(problem.k, TILE_K), round_up(problem.k, TILE_K)


def _constants(problem: Problem, config: Config, span: int, x_stride: int, x_columns: int) -> _Constants:
    narrow, stages = config.route == "fp8", min(config.stages, span // config.block_k)
    _, group_registers, loader_registers = registers(config)
    return _Constants(
        n=problem.n,
        k=problem.k,
        span=span,
        planes=passes.planes(problem),
        x_stride=x_stride,
        x_columns=x_columns,
        w=problem.w.addressing,
        w_scales=problem.w_scales.addressing,
        scale_read=scale_read(problem),
        small_scales=bool(problem.weight_info.small_scales),
        fp8=narrow,
        fp16=passes.staged_dtype(problem) == torch.float16,
        block_m=config.block_m,
        rows=TILE_ROWS,
        block_k=config.block_k,
        groups=config.groups,
        stages=stages,
        part=16 if config.block_m >= 128 and not narrow else 32,
        group_registers=group_registers,
        loader_registers=loader_registers,
        deferred_release=config.block_m <= 128 and stages > 2,
    )


def plan(problem: Problem, target: Target, config: Config) -> Plan:
    if not _has_whole_blocks(problem):
        return portable.plan(problem, target, portable.default_config(as_dense(problem), target))
    if config.route == "library":
        return fp8.library_plan(problem, target)
    span = passes.span_of(problem, config.splits, config.block_k)
    first, x, x_stride, x_columns = _prepare_x(problem, target, config)
    listing, row_tiles, stack = schedule(problem, target, config.block_m)

    def main(splits: int, epilogue: Epilogue, tile: Config = config, share: range | None = None) -> Launch:
        """Over all columns of tiles, or a share of them."""
        arguments = dict(
            x=Pointer(x),
            x_row_scales=Pointer("x_rows") if tile.route == "fp8" else None,
            w=Pointer("w"),
            w_scales=Pointer("w_scales"),
            m=problem.m,
            stack=stack,
            first_column=None if share is None else share.start,
            columns=None if share is None else len(share),
            SPEC=_constants(problem, tile, span, x_stride, x_columns),
            **passes.epilogue_arguments(epilogue, constant_strides=True),
        )
        columns = cdiv(problem.n, tile.groups * TILE_ROWS) if share is None else len(share)
        options = {"num_warps": 4, "maxnreg": registers(tile)[0], "launch_pdl": True, "enable_fp_fusion": False}
        return Launch(kernel=hopper_kernel, grid=(row_tiles * columns, splits, 1), arguments=arguments, options=options)

    if config.tail and span >= problem.k and stack is None:
        # A tail with no columns launches nothing. It stays in the plan, so that every M of a class compiles the same.
        head = head_columns(config, problem.m, problem.n, target)
        shares = {config: range(head), config._replace(groups=1): range(2 * head, cdiv(problem.n, TILE_ROWS))}
        return chain(first, Plan(launches=tuple(main(1, problem.epilogue, *pair) for pair in shares.items())))
    return chain(first, listing, passes.split_k(problem, target, span, main))
