"""Plans for W4A4 on Hopper's FP8 tensor cores: the pass that narrows x, and the route through cuBLAS."""

from typing import Any

import torch

from ...formats.sizes import cdiv, next_power_of_two, round_up
from ...formats.tiled import TILE_K, TILE_ROWS
from ...gemm.hopper.cublas import narrow_weights_kernel, rescale_kernel
from ...gemm.hopper.fp8 import narrow_x_kernel
from ...spec.checks import VECTOR_BYTES
from ...spec.plan import Buffer, Plan, Pointer, ScaledMatmul, Target, chain, strided
from ...spec.problem import Addressing, Problem
from .. import passes

_MOST_EXPANDED_BYTES = 250e6
_WIDEST_ROW_PASS = 8192
# Of x, for each warp. With few rows, many warps shorten the wait. With many, few warps do less work.
_COLUMNS_WITH_FEW_ROWS, _COLUMNS_WITH_MANY_ROWS = 256, 1024


def shares_factors(problem: Problem) -> bool:
    """Whether cuBLAS gets one factor for each operand. A result that is yet to be rescaled may not fit fp16."""
    return problem.epilogue.y.dtype != torch.float16


def narrow_x(problem: Problem, target: Target, for_cublas: bool = False) -> Plan:
    """x as e5m2 in "staged", and its row scales in "x_row_scales"."""
    m, padded_k = problem.rows, round_up(problem.k, TILE_K)
    block = min(next_power_of_two(padded_k), _WIDEST_ROW_PASS)
    per_warp = _COLUMNS_WITH_FEW_ROWS if next_power_of_two(m.most) <= target.units else _COLUMNS_WITH_MANY_ROWS
    plan = passes.single(
        narrow_x_kernel,
        target,
        programs=passes.rows_at_once(problem, target),
        warps=min(max(block // per_warp, 4), 32),
        x=strided(problem.x.values),
        out=Pointer("staged"),
        row_scales=Pointer("x_row_scales"),
        factors=Pointer("x_factors") if for_cublas else None,
        m=m,
        live=problem.x.live and Pointer(problem.x.live.name),
        K=problem.k,
        PADDED_K=padded_k,
        CARRY=passes.carry(problem.x),
        SHARED=for_cublas and shares_factors(problem),
        BLOCK_K=block,
        **passes.rotation_arguments(problem.x),
    )
    staged = Buffer(name="staged", shape=(m, padded_k), dtype=torch.float8_e5m2)
    return plan._replace(buffers=(staged, Buffer(name="x_row_scales", shape=(m,), dtype=torch.uint8)))


def why_not_cublas(problem: Problem) -> str | None:
    y = problem.epilogue.y
    if problem.stack:
        return "cuBLAS multiplies by one matrix"
    if not problem.weight_kind.fits_cublas:
        return "the weights' scales are too large or too small for cuBLAS's factors"
    if problem.epilogue.bias is not None or problem.epilogue.activation is not None:
        return "cuBLAS would need another pass for a bias or an activation"
    if problem.n % VECTOR_BYTES or y.misalignment or y.addressing != Addressing(row_stride=problem.n):
        return "cuBLAS needs N to be a multiple of 16, and a contiguous result"
    if problem.n * round_up(problem.k, TILE_K) > _MOST_EXPANDED_BYTES:
        return "the weights are too large to expand"
    return None


def cublas_plan(problem: Problem, target: Target) -> Plan:
    """Expands the weights, which pays when each is used thousands of times. It leaves wide rows' results wrong."""
    m, n, padded_k, shared = problem.rows, problem.n, round_up(problem.k, TILE_K), shares_factors(problem)
    weight: dict[str, Any] = {"w_scales": Pointer("w_scales"), "N": n, "W_SCALES": problem.w_scales.addressing}
    expand = passes.single(
        narrow_weights_kernel,
        target,
        programs=cdiv(n, TILE_ROWS) * (padded_k // TILE_K),
        warps=8,
        w=Pointer("w"),
        out=Pointer("expanded"),
        factors=Pointer("w_factors"),
        PADDED_K=padded_k,
        W=problem.w.addressing,
        SHARED=shared,
        **weight,
    )
    product = Plan(
        launches=(ScaledMatmul(x="staged", w="expanded", x_factors="x_factors", w_factors="w_factors"),),
        buffers=(
            Buffer(name="expanded", shape=(n, padded_k), dtype=torch.float8_e4m3fn),
            Buffer(name="x_factors", shape=() if shared else (m, 1), dtype=torch.float32),
            Buffer(name="w_factors", shape=() if shared else (1, n), dtype=torch.float32),
        ),
    )
    rescale = passes.single(rescale_kernel, target, m, y=Pointer("y"), x_row_scales=Pointer("x_row_scales"), **weight)
    return chain(expand, narrow_x(problem, target, for_cublas=True), product, rescale if shared else Plan())
