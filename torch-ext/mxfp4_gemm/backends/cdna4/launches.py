"""The launches of a GEMM on gfx950: x's pass if it needs one, the main kernel, and the sum of its splits."""

from typing import Any, NamedTuple

import torch

from ...formats.mxfp4 import BLOCK
from ...formats.shuffled import SCALE_GROUP
from ...formats.sizes import cdiv, next_power_of_two
from ...gemm.cdna4.kernel import cdna4_kernel
from ...gemm.cdna4.quadrants import order
from ...gemm.cdna4.quadrants.kernel import quadrants_kernel
from ...gemm.cdna4.quadrants.layouts import SCALE_RUN
from ...spec.plan import Buffer, Launch, Plan, Pointer, Target, chain, strided
from ...spec.problem import Addressing, Epilogue, Format, Input, Problem, dense
from .. import passes
from ..schedule import schedule, sources
from . import quadrants
from .config import Config
from .heuristic import grid_of

# On a SIMD, for a sweep of one step. With fewer, Triton 3.6 keeps the sums where each takes an instruction to read.
_SWEEPING_WAVES = 2


class Loop(NamedTuple):
    """What is compiled into the main loop."""

    n: int
    k: int
    span: int  # of K, per split
    overruns: bool  # the last split runs past K
    block_m: int
    block_n: int
    block_k: int
    sweep: int  # the column tiles that a program takes in turn, with the same x in its registers
    weight_only: bool
    stream_weights: bool
    x_carry: int | None  # for x that the loop quantises
    side: int | None  # of the rotation that comes before that
    x_scales: Addressing | None  # if each block has one. Without its strides, which may follow M
    w: Addressing
    w_scales: Addressing


def _prepare_x(problem: Problem, target: Target, config: Config) -> tuple[Plan, Input]:
    """The launch that comes before the main one, if any, and x as the main loop reads it."""
    m, k, x = problem.m, problem.k, problem.x
    if passes.terms(problem) == 2:
        return passes.stage(problem, target, BLOCK), Input(values=dense("staged", torch.bfloat16, 2 * m, k))
    if x.quantize_to is Format.FP8:
        staged = dense("staged", torch.float8_e4m3fn, m, k)
        first = passes.quantize_fp8(problem, target, staged.dtype, BLOCK, order=None)
        return first, Input(values=staged, scales=dense("x_row_scales", torch.uint8, m, 1))
    if not (config.two_pass and x.quantize_to):
        return Plan(), x
    shuffle = config.block_m >= SCALE_GROUP and not problem.stack  # whose tiles start at any row
    shape, scales = passes.quantized_scales(problem.rows, k, shuffle, SCALE_RUN)
    buffers = (
        Buffer(name="x_data", shape=(problem.rows, k // 2), dtype=torch.uint8),
        Buffer(name="x_scales", shape=shape, dtype=torch.uint8),
    )
    first = passes.quantize(target, x, problem.rows, k, shuffle, "x_data", SCALE_RUN)._replace(buffers=buffers)
    return first, Input(values=dense("x_data", torch.uint8, m, k // 2), scales=scales)


def plan(problem: Problem, target: Target, config: Config) -> Plan:
    m, n, k = problem.m, problem.n, problem.k
    first, x = _prepare_x(problem.ungathered, target, config)
    listing, height, stack = schedule(problem, target, config.block_m)
    span, in_quadrants = passes.span_of(problem, config.splits, config.block_k), quadrants.takes(config, problem)
    if in_quadrants and problem.stack and problem.stack.offsets:
        height = height.tiles(config.group) * config.group
    loop = Loop(
        n=n,
        k=k,
        span=span,
        overruns=k % span != 0,
        block_m=config.block_m,
        block_n=config.block_n,
        block_k=config.block_k,
        sweep=quadrants.sweep(config, problem) if in_quadrants else 1,
        weight_only=x.multiplied_as is Format.FLOAT,
        stream_weights=config.stream_weights,
        x_carry=passes.carry(x),
        side=x.rotation and x.rotation.side,
        x_scales=None if problem.x.quantize_to is Format.FP8 else passes.without_strides(x.scales),
        w=problem.w.addressing,
        w_scales=problem.w_scales.addressing,
    )

    def main(splits: int, epilogue: Epilogue) -> Launch:
        # A grid that has a compute unit for every program anyway is made as high as M's bucket, and compiled in.
        column_tiles, most_rows = cdiv(n, config.block_n * loop.sweep), cdiv(next_power_of_two(m), config.block_m)
        fixed = not stack and (most_rows <= 2 or grid_of(config, problem)[1] <= target.units)
        row_tiles = most_rows if fixed else 0
        rotation = x.rotation and x.rotation.matrix
        operands = rotation, x.values, x.scales, problem.w, problem.w_scales, epilogue.y, epilogue.bias
        arguments: dict[str, Any] = dict(
            w=Pointer("w"),
            w_scales=Pointer("w_scales"),
            x=strided(x.values),
            m=problem.rows,
            x_scales=strided(x.scales),
            stack=stack,
            sources=sources(problem),
            LOOP=loop,
            ROW_TILES=row_tiles,
            GROUP=config.group,
            **passes.epilogue_arguments(epilogue, n),
        )
        options = {
            "num_warps": config.warps,
            "num_stages": config.stages,
            "waves_per_eu": config.waves_per_eu,
            "matrix_instr_nonkdim": config.mfma,
            "enable_fp_fusion": False,
        }
        grid = (row_tiles or height) * column_tiles, splits, 1
        if in_quadrants:
            if loop.sweep > 1 and span == config.block_k and not loop.weight_only:
                options["waves_per_eu"] = _SWEEPING_WAVES
            return Launch(kernel=quadrants_kernel, grid=grid, arguments=arguments, options=options | order.options())
        term_stride = problem.ungathered.m * k if passes.terms(problem) == 2 else None
        wide = any(operand.extent >= quadrants.OFFSET_LIMIT for operand in operands if operand is not None)
        arguments |= {"rotation": strided(rotation), "term_stride": term_stride, "WIDE": wide}
        return Launch(kernel=cdna4_kernel, grid=grid, arguments=arguments, options=options)

    return chain(first, listing, passes.split_k(problem, target, span, main))
