"""The plan of a whole layer of experts, on every GPU backend: route, two products and their passes, and the sum."""

import math
from typing import Any

import torch

from ..formats.sizes import cdiv, next_power_of_two
from ..gemm.combine import combine_kernel
from ..gemm.route import route_kernel
from ..spec.plan import Buffer, Plan, Pointer, Target, chain, renamed, strided
from ..spec.problem import DOWN_KEYS, ExpertLayer, Problem
from . import module_of, passes
from .schedule import most_tiles

# A program's lanes, and the picks that each takes at a time: the first that hold them all, or the last. The weights
# have pushed this kernel's code out of every cache, so the shortest code is the quickest.
_ROUTE_TILES = ((128, 1), (512, 2), (512, 8))
_WARP = 32
_FEWEST_BINS = 64  # of a histogram: one for each lane of the widest warp
_NARROW_SUM, _WIDE_SUM = 512, 1024  # columns; the first is for few tokens, so that they fill the chip


def _route(layer: ExpertLayer, target: Target, heights: list[int]) -> Plan:
    picks, experts, ids = layer.down.m, layer.experts, layer.ids.addressing
    lanes, at_once = next((tile for tile in _ROUTE_TILES if picks <= math.prod(tile)), _ROUTE_TILES[-1])
    plan = passes.single(
        route_kernel,
        target,
        programs=1 + experts,
        warps=lanes // _WARP,
        ids=Pointer(layer.ids.name),
        row_stride=ids.row_stride,
        column_stride=ids.column_stride,
        expert_map=strided(layer.expert_map),
        sources=Pointer("sources"),
        places=Pointer("places"),
        first_table=Pointer("table"),
        second_table=Pointer("down_table"),
        m=layer.down.rows,
        top_k=layer.down.top_k,
        first_size=most_tiles(picks, experts, heights[0]),
        second_size=most_tiles(picks, experts, heights[1]),
        EXPERTS=experts,
        PADDED_EXPERTS=max(next_power_of_two(experts), _FEWEST_BINS),
        MAPPED=layer.mapped,
        FIRST_HEIGHT=heights[0],
        SECOND_HEIGHT=heights[1],
        LANES=lanes,
        AT_ONCE=at_once,
    )
    buffers = (Buffer(name=name, shape=(layer.down.rows,), dtype=torch.int32) for name in ("sources", "places"))
    return plan._replace(buffers=tuple(buffers))


def _combine(layer: ExpertLayer, target: Target) -> Plan:
    tokens, n, weights = layer.gate_up.ungathered.rows, layer.down.n, layer.weights.addressing
    block = _NARROW_SUM if next_power_of_two(tokens.most) <= target.units else _WIDE_SUM
    return passes.single(
        combine_kernel,
        target,
        programs=tokens * cdiv(n, block),
        rows=Pointer(layer.down.epilogue.y.name),
        places=Pointer("places"),
        weights=Pointer(layer.weights.name),
        row_stride=weights.row_stride,
        column_stride=weights.column_stride,
        y=strided(layer.y),
        top_k=layer.down.top_k,
        N=n,
        BLOCK=block,
    )


def _result(product: Problem, width: int) -> Buffer:
    return Buffer(name=product.epilogue.y.name, shape=(product.rows, width), dtype=product.epilogue.y.dtype)


def plan(layer: ExpertLayer, target: Target, gate_up_config: Any, down_config: Any) -> Plan:
    backend = module_of(target)
    gate_up, down = backend.plan(layer.gate_up, target, gate_up_config), backend.plan(layer.down, target, down_config)
    # A backend always uses the same names, so the second product's get others.
    down = renamed(down, DOWN_KEYS | {buffer.name: f"down_{buffer.name}" for buffer in down.buffers})
    results = Plan(buffers=(_result(layer.gate_up, layer.down.k), _result(layer.down, layer.down.n)))
    route = _route(layer, target, [gate_up_config.block_m, down_config.block_m])
    return chain(results, route, gate_up, down, _combine(layer, target))
