"""The plan of a stack's input gradient, on every GPU backend."""

from ..formats.sizes import cdiv
from ..formats.tiled import TILE_K
from ..gemm.transposed import transposed_kernel
from ..spec.plan import Plan, Pointer, Target, chain, strided
from ..spec.problem import Problem
from . import passes
from .schedule import schedule

_BLOCK_M, _BLOCK_N, _BLOCK_K = 64, 32, TILE_K


def plan(problem: Problem, target: Target) -> Plan:
    """`problem.n` is the result's width, and so the weights' K."""
    listing, row_tiles, stack = schedule(problem, target, _BLOCK_M)
    product = passes.single(
        transposed_kernel,
        target,
        programs=row_tiles * cdiv(problem.n, _BLOCK_K),
        gradient=strided(problem.x.values),
        w=Pointer("w"),
        w_scales=Pointer("w_scales"),
        y=strided(problem.epilogue.y),
        m=problem.rows,
        stack=stack,
        N=problem.k,
        K=problem.n,
        W=problem.w.addressing,
        W_SCALES=problem.w_scales.addressing,
        MODERATE_SCALES=bool(problem.weight_kind.moderate_scales),
        BLOCK_M=_BLOCK_M,
        BLOCK_N=_BLOCK_N,
        BLOCK_K=_BLOCK_K,
    )
    return chain(listing, product)
