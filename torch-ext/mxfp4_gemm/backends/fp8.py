"""Plans for W4A4 on Hopper's FP8 tensor cores: the pass that narrows x, and the route through cuBLAS."""

import torch

from ..gemm.narrow import narrow_weights_kernel, narrow_x_kernel, rescale_kernel
from ..layouts import TILE_ROWS, cdiv, round_up
from ..plan import Buffer, Plan, Pointer, ScaledMatmul, Target, chain, strided
from ..problem import Layout, Problem
from . import passes
from .tuning import bucket

RUN = 128  # K is padded to a multiple of this
_MOST_SCRATCH = 250e6


def shares_factors(problem: Problem) -> bool:
    """Whether cuBLAS gets one factor for each operand. A result that is yet to be rescaled may not fit fp16."""
    return bool(problem.facts.uniform) and problem.epilogue.y.dtype != torch.float16


def narrow_x(problem: Problem, target: Target, for_library: bool) -> Plan:
    """x as e5m2 in "staged", and what each row was divided by in "x_rows"."""
    m, padded_k = problem.m, round_up(problem.k, RUN)
    block = min(bucket(padded_k), 8192)
    # With few rows, many warps shorten the wait. With many, few warps do less work.
    warps = min(max(block // (256 if bucket(m) <= target.units else 1024), 4), 32)
    plan = passes.single(
        narrow_x_kernel, target, m, warps,
        x=strided(problem.x), out=Pointer("staged"), rows=Pointer("x_rows"), weights_top=problem.facts.top,
        K=problem.k, PADDED_K=padded_k, FOR_LIBRARY=for_library, SHARED=for_library and shares_factors(problem),
        BLOCK_K=block,
    )  # fmt: skip
    rows = Buffer("x_rows", (m, 1), torch.float32 if for_library else torch.uint8)
    return plan._replace(buffers=(Buffer("staged", (m, padded_k), torch.float8_e5m2), rows))


def why_not_library(problem: Problem) -> str | None:
    y, bias, _, _, activation = problem.epilogue
    if problem.stack:
        return "cuBLAS multiplies by one matrix"
    if not problem.facts.e4m3:
        return "the weights' scales span too much for e4m3"
    if bias is not None or activation is not None:
        return "cuBLAS would need another pass for a bias or an activation"
    if problem.n % 16 or not y.aligned or y.layout != Layout(problem.n, 1):
        return "cuBLAS needs N to be a multiple of 16, and a contiguous result"
    if problem.n * round_up(problem.k, RUN) > _MOST_SCRATCH:
        return "the weights are too large to expand"
    return None


def library_plan(problem: Problem, target: Target) -> Plan:
    """Expands the weights, which pays when each is used thousands of times."""
    n, padded_k, shared = problem.n, round_up(problem.k, RUN), shares_factors(problem)
    weights = passes.single(
        narrow_weights_kernel, target, cdiv(n, TILE_ROWS) * (padded_k // RUN), 8,
        w=Pointer("w"), w_scales=Pointer("w_scales"), out=Pointer("narrow"), factors=Pointer("w_rows"),
        weights_top=problem.facts.top, N=n, PADDED_K=padded_k, W=problem.w.layout, W_SCALES=problem.w_scales.layout,
        SHARED=shared,
    )  # fmt: skip
    buffers = (
        Buffer("narrow", (n, padded_k), torch.float8_e4m3fn),
        Buffer("w_rows", () if shared else (1, n), torch.float32),
    )
    product = Plan((ScaledMatmul("staged", "narrow", "w_rows" if shared else "x_rows", "w_rows"),), buffers)
    if shared:
        rescale = passes.single(rescale_kernel, target, problem.m, 4, y=Pointer("y"), factors=Pointer("x_rows"), N=n)
        product = chain(product, rescale)
    return chain(weights, narrow_x(problem, target, for_library=True), product)
