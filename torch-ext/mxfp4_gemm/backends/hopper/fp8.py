"""Plans for W4A4 on Hopper's FP8 tensor cores: the pass that narrows x, and the route through cuBLAS."""

import torch

from ...formats.sizes import cdiv, next_power_of_two, round_up
from ...formats.tiled import TILE_K, TILE_ROWS
from ...gemm.hopper.fp8 import narrow_weights_kernel, narrow_x_kernel, rescale_kernel
from ...spec.plan import Buffer, Plan, Pointer, ScaledMatmul, Target, chain, strided
from ...spec.problem import Addressing, Problem
from .. import passes

_MOST_SCRATCH = 250e6


def shares_factors(problem: Problem) -> bool:
    """Whether cuBLAS gets one factor for each operand. A result that is yet to be rescaled may not fit fp16."""
    return bool(problem.weight_info.shares_scale) and problem.epilogue.y.dtype != torch.float16


def narrow_x(problem: Problem, target: Target, for_library: bool) -> Plan:
    """x as e5m2 in "staged", and what each row was divided by in "x_rows"."""
    m, padded_k = problem.m, round_up(problem.k, TILE_K)
    block = min(next_power_of_two(padded_k), 8192)
    # With few rows, many warps shorten the wait. With many, few warps do less work.
    warps = min(max(block // (256 if next_power_of_two(m) <= target.units else 1024), 4), 32)
    plan = passes.single(
        narrow_x_kernel,
        target,
        m,
        warps,
        x=strided(problem.x.values),
        out=Pointer("staged"),
        rows=Pointer("x_rows"),
        weight_scale=problem.weight_info.largest_row_scale,
        K=problem.k,
        PADDED_K=padded_k,
        CARRY=passes.carry(problem.x),
        FOR_LIBRARY=for_library,
        SHARED=for_library and shares_factors(problem),
        BLOCK_K=block,
    )
    rows = Buffer(name="x_rows", shape=(m, 1), dtype=torch.float32 if for_library else torch.uint8)
    return plan._replace(buffers=(Buffer(name="staged", shape=(m, padded_k), dtype=torch.float8_e5m2), rows))


def why_not_library(problem: Problem) -> str | None:
    y, bias, activation = problem.epilogue.y, problem.epilogue.bias, problem.epilogue.activation
    if problem.stack:
        return "cuBLAS multiplies by one matrix"
    if not problem.weight_info.fits_e4m3:
        return "the weights' scales span too much for e4m3"
    if bias is not None or activation is not None:
        return "cuBLAS would need another pass for a bias or an activation"
    if problem.n % 16 or y.misalignment or y.addressing != Addressing(row_stride=problem.n):
        return "cuBLAS needs N to be a multiple of 16, and a contiguous result"
    if problem.n * round_up(problem.k, TILE_K) > _MOST_SCRATCH:
        return "the weights are too large to expand"
    return None


def library_plan(problem: Problem, target: Target) -> Plan:
    """Expands the weights, which pays when each is used thousands of times."""
    n, padded_k, shared = problem.n, round_up(problem.k, TILE_K), shares_factors(problem)
    weights = passes.single(
        narrow_weights_kernel,
        target,
        cdiv(n, TILE_ROWS) * (padded_k // TILE_K),
        8,
        w=Pointer("w"),
        w_scales=Pointer("w_scales"),
        out=Pointer("narrow"),
        factors=Pointer("w_rows"),
        weight_scale=problem.weight_info.largest_row_scale,
        N=n,
        PADDED_K=padded_k,
        W=problem.w.addressing,
        W_SCALES=problem.w_scales.addressing,
        SHARED=shared,
    )
    buffers = (
        Buffer(name="narrow", shape=(n, padded_k), dtype=torch.float8_e4m3fn),
        Buffer(name="w_rows", shape=() if shared else (1, n), dtype=torch.float32),
    )
    product = Plan(
        launches=(
            ScaledMatmul(x="staged", w="narrow", x_factors="w_rows" if shared else "x_rows", w_factors="w_rows"),
        ),
        buffers=buffers,
    )
    if shared:
        rescale = passes.single(rescale_kernel, target, problem.m, 4, y=Pointer("y"), factors=Pointer("x_rows"), N=n)
        product = chain(product, rescale)
    return chain(weights, narrow_x(problem, target, for_library=True), product)
