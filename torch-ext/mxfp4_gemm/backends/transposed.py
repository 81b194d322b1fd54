"""The plan of an input's gradient, on every GPU backend whose main kernel doesn't take it."""

from typing import Any, NamedTuple

import torch

from ..formats.sizes import cdiv, next_power_of_two, size_class
from ..gemm import transposed
from ..spec.plan import Buffer, PanelMatmul, Plan, Pointer, Target, chain, strided
from ..spec.problem import Addressing, Problem
from . import passes
from .constants import for_kernels
from .schedule import schedule

_TILE_K = transposed.TILE_K.value
_LOWEST_TILE, _TALLEST_TILE, _WIDE_GRADIENT_TILE, _BLOCK_N = 32, 128, 64, 32
_FEWEST_VENDOR_ROWS = 128
_PANEL_BYTES = 128 << 20


class TransposedSpec(NamedTuple):
    """What is compiled into the kernels. N and K are the weights' own."""

    n: int
    k: int
    w: Addressing
    w_scales: Addressing
    moderate_scales: bool
    block_n: int


_Constants = for_kernels(TransposedSpec)


def _by_vendor(problem: Problem, target: Target, weights: dict[str, Any]) -> Plan:
    """The weights are expanded a panel of columns at a time."""
    all_tiles = cdiv(problem.n, _TILE_K)
    tiles = cdiv(all_tiles, cdiv(all_tiles, cdiv(_PANEL_BYTES, problem.k * _TILE_K * torch.bfloat16.itemsize)))
    panel = Buffer(name="panel", shape=(problem.k, tiles * _TILE_K), dtype=torch.bfloat16)
    plans, programs = [Plan(buffers=(panel,))], cdiv(problem.k, _BLOCK_N) * tiles
    for first in range(0, all_tiles, tiles):
        arguments: dict[str, Any] = dict(weights, panel=Pointer(panel.name), first_tile=first, TILES=tiles)
        product = PanelMatmul(x=problem.x.values, panel=panel.name, first_column=first * _TILE_K)
        plans += [passes.single(transposed.expand_columns_kernel, target, programs, **arguments), Plan((product,))]
    return chain(*plans)


def plan(problem: Problem, target: Target) -> Plan:
    """`problem.n` is the result's width, and so the weights' K."""
    spec = _Constants(
        n=problem.k,
        k=problem.n,
        w=problem.w.addressing,
        w_scales=problem.w_scales.addressing,
        moderate_scales=bool(problem.weight_kind.moderate_scales),
        block_n=_BLOCK_N,
    )
    weights: dict[str, Any] = dict(w=Pointer("w"), w_scales=Pointer("w_scales"), SPEC=spec)
    is_bf16 = problem.x.values.dtype == torch.bfloat16
    if is_bf16 and problem.epilogue.y.dtype == torch.bfloat16 and not problem.stack and problem.m > _FEWEST_VENDOR_ROWS:
        return _by_vendor(problem, target, weights)
    rows = next_power_of_two(cdiv(size_class(problem.m), problem.stack.matrices if problem.stack else 1))
    block_m = min(max(rows, _LOWEST_TILE), _TALLEST_TILE if is_bf16 else _WIDE_GRADIENT_TILE)
    listing, row_tiles, stack = schedule(problem, target, block_m)
    product = passes.single(
        transposed.transposed_kernel,
        target,
        programs=row_tiles * cdiv(problem.n, _TILE_K),
        gradient=strided(problem.x.values),
        y=strided(problem.epilogue.y),
        m=problem.rows,
        stack=stack,
        BLOCK_M=block_m,
        **weights,
    )
    return chain(listing, product)
