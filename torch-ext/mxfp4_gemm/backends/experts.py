"""The plan of a whole layer of experts, on every GPU backend: route, two products and their passes, and the sum."""

import dataclasses
from typing import Any

import torch

from ..formats.sizes import cdiv, next_power_of_two
from ..gemm.combine import combine_kernel
from ..spec.plan import Buffer, Plan, Pointer, Target, chain, renamed, strided
from ..spec.problem import DOWN_KEYS, ExpertLayer, Input, Problem
from . import module_of, passes, routing

_NARROW_SUM, _WIDE_SUM = 512, 1024  # columns; the first is for few tokens, so that they fill the chip
_SUM_WARPS = 2  # each finds its token's picks for itself


def _combine(layer: ExpertLayer, target: Target) -> Plan:
    tokens, n, weights = layer.gate_up.ungathered.rows, layer.down.n, layer.weights.addressing
    block = _NARROW_SUM if next_power_of_two(tokens.most) <= target.units else _WIDE_SUM
    return passes.single(
        combine_kernel,
        target,
        programs=tokens * cdiv(n, block),
        warps=_SUM_WARPS,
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


def _quantized_by_gate(layer: ExpertLayer) -> ExpertLayer:
    """With the hidden values quantised in the first product's epilogue, which leaves the second weight-only."""
    hidden = layer.down.x.values._replace(dtype=torch.bfloat16)
    epilogue = layer.gate_up.epilogue._replace(y=hidden, quantize_as=layer.down.x)
    return layer._replace(
        gate_up=dataclasses.replace(layer.gate_up, epilogue=epilogue),
        down=dataclasses.replace(layer.down, x=Input(values=hidden)),
    )


def in_turn(gate_up: Plan, down: Plan) -> Plan:
    """A backend always uses the same names, so the second product's get others."""
    return chain(gate_up, renamed(down, DOWN_KEYS | {buffer.name: f"down_{buffer.name}" for buffer in down.buffers}))


def plan(layer: ExpertLayer, target: Target, gate_up_config: Any, down_config: Any) -> Plan:
    module, configs = module_of(target), (gate_up_config, down_config)
    if layer.down.x.quantize_to and module.BACKEND.quantizes_in_gate(*configs):
        layer = _quantized_by_gate(layer)
    if unsorted := module.BACKEND.unsorted_layer(layer, target, *configs):
        return unsorted
    products = in_turn(module.plan(layer.gate_up, target, gate_up_config), module.plan(layer.down, target, down_config))
    results = Plan(buffers=(_result(layer.gate_up, layer.down.k), _result(layer.down, layer.down.n)))
    step = module.BACKEND.height_step
    heights = (routing.Heights(tallest=each.block_m, step=step(each) if step else each.block_m) for each in configs)
    return chain(results, routing.plan(layer, target, *heights), products, _combine(layer, target))
