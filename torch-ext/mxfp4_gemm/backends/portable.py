"""The backend for every GPU without one of its own: bf16 matrix instructions and no inline assembly."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..formats.mxfp4 import BLOCK
from ..formats.prepared import PLAIN
from ..formats.sizes import cdiv, next_power_of_two
from ..gemm.portable import portable_kernel
from ..spec.plan import Launch, Plan, Pointer, Target, chain, strided
from ..spec.problem import Epilogue, Format, Problem, dense
from . import Backend, passes
from .schedule import schedule, sources

BACKEND = Backend(layout=PLAIN, quantizer=passes.ARITHMETIC_QUANTIZER)
_SHARED_BYTES = 64 * 1024  # MI300 has the least


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    splits: int
    warps: int
    stages: int


def why_illegal(config: Config, problem: Problem, target: Target) -> str | None:
    block_m, block_n, block_k, splits, warps, stages = config
    if not {block_m, block_n} <= {16, 32, 64, 128} or block_k not in (64, 128, 256):
        return "block_m and block_n must be 16, 32, 64 or 128, and block_k 64, 128 or 256"
    if warps not in (2, 4, 8) or not 1 <= stages <= 4 or not 1 <= splits <= 64:
        return "warps must be 2, 4 or 8, stages 1 to 4, and splits 1 to 64"
    decoded = 2 * block_k * (block_n + (passes.planes(problem) - 1) * 2 * block_m)
    if stages * block_k * (2 * block_m + block_n // 2) + decoded > _SHARED_BYTES:
        return "the tiles do not fit in shared memory"
    return None


def default_config(problem: Problem, target: Target) -> Config:
    block_m = min(max(next_power_of_two(problem.m), 16), 128 // passes.planes(problem))
    block_n, block_k = (64, 128) if block_m <= 32 else (128, 64)
    tiles = cdiv(next_power_of_two(problem.m), block_m) * cdiv(problem.n, block_n)
    splits = max(1, min(2 * target.units // tiles, problem.k // 1024, 16))
    return Config(
        block_m=block_m,
        block_n=block_n,
        block_k=block_k,
        splits=splits,
        warps=8 if block_m == 128 else 4,
        stages=3 if block_m <= 32 else 2,
    )


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    default = default_config(problem, target)
    splits = {max(default.splits // 2, 1), default.splits, min(2 * default.splits, cdiv(problem.k, 512))}
    rows = {default.block_m, max(default.block_m // 2, 16)}
    return itertools.starmap(Config, itertools.product(rows, (32, 64, 128), (64, 128, 256), splits, (4, 8), (2, 3)))


def plan(problem: Problem, target: Target, config: Config) -> Plan:
    m, n, k = problem.m, problem.n, problem.k
    span = passes.span_of(problem, config.splits, config.block_k)
    first, x = Plan(), problem.x.values
    if problem.x.multiplied_as is not Format.FLOAT:
        first, x = passes.stage(problem.ungathered, target, BLOCK), dense("staged", torch.bfloat16, m, k)
    listing, row_tiles, stack = schedule(problem, target, config.block_m)

    def main(splits: int, epilogue: Epilogue) -> Launch:
        arguments = dict(
            x=strided(x),
            x_row_scales=Pointer("x_row_scales") if problem.x.quantize_to is Format.FP8 else None,
            w=Pointer("w"),
            w_scales=Pointer("w_scales"),
            m=m,
            stack=stack,
            sources=sources(problem),
            N=n,
            K=k,
            SPAN=span,
            W=problem.w.addressing,
            W_SCALES=problem.w_scales.addressing,
            BLOCK_M=config.block_m,
            BLOCK_N=config.block_n,
            BLOCK_K=config.block_k,
            **passes.epilogue_arguments(epilogue, n),
        )
        grid = row_tiles * cdiv(n, config.block_n), splits, 1
        options = {"num_warps": config.warps, "num_stages": config.stages, "enable_fp_fusion": False}
        return Launch(kernel=portable_kernel, grid=grid, arguments=arguments, options=options)

    return chain(first, listing, passes.split_k(problem, target, span, main))
