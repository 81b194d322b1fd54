"""The plan of a whole layer of experts, on every GPU backend: route, two products and their passes, and the sum."""

import dataclasses
from typing import Any

import torch

from ..formats.mxfp4 import BLOCK
from ..formats.sizes import cdiv, next_power_of_two, round_up
from ..gemm.combine import combine_kernel
from ..spec.plan import Buffer, Plan, Pointer, Target, chain, renamed, strided
from ..spec.problem import DOWN_KEYS, ExpertLayer, Format, Input, Problem, dense
from . import module_of, passes, routing

_NARROW_SUM, _WIDE_SUM = 512, 1024  # columns; the first is for few tokens, so that they fill the chip
_SUM_WARPS = 2  # each finds its token's picks for itself
_SCALE_WORD = 4  # bytes, to which a row of scales is padded so that it can be loaded by the word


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


def _results(product: Problem) -> tuple[Buffer, ...]:
    parts = (each for each in (product.epilogue.y, product.epilogue.y_scales) if each)
    return tuple(
        Buffer(name=each.name, shape=(product.rows, each.addressing.row_stride), dtype=each.dtype) for each in parts
    )


def _in_blocks(down: Problem) -> Input:
    """Its x as bytes. Each block of e4m3 has a scale of its own too, because no tile sees the whole of a row."""
    name, fp8 = down.x.values.name, down.x.quantize_to is Format.FP8
    values = dense(name, torch.float8_e4m3fn if fp8 else torch.uint8, down.m, down.k if fp8 else down.k // 2)
    blocks = round_up(down.k // BLOCK, _SCALE_WORD)
    return Input(values=values, scales=dense(f"{name}_scales", torch.uint8, down.m, blocks))


def _quantized_by_gate(layer: ExpertLayer, in_blocks: bool) -> ExpertLayer:
    """With the hidden values quantised in the first product's epilogue. As bf16, they leave the second weight-only."""
    hidden = _in_blocks(layer.down) if in_blocks else Input(values=layer.down.x.values._replace(dtype=torch.bfloat16))
    epilogue = layer.gate_up.epilogue._replace(y=hidden.values, y_scales=hidden.scales, quantize_as=layer.down.x)
    return layer._replace(
        gate_up=dataclasses.replace(layer.gate_up, epilogue=epilogue), down=dataclasses.replace(layer.down, x=hidden)
    )


def in_turn(gate_up: Plan, down: Plan) -> Plan:
    """A backend always uses the same names, so the second product's get others."""
    return chain(gate_up, renamed(down, DOWN_KEYS | {buffer.name: f"down_{buffer.name}" for buffer in down.buffers}))


def plan(layer: ExpertLayer, target: Target, gate_up_config: Any, down_config: Any) -> Plan:
    module, configs = module_of(target), (gate_up_config, down_config)
    if layer.down.x.quantize_to and module.BACKEND.quantizes_in_gate(*configs):
        layer = _quantized_by_gate(layer, module.BACKEND.multiplies_blocks)
    if unsorted := module.BACKEND.unsorted_layer(layer, target, *configs):
        return unsorted
    products = in_turn(module.plan(layer.gate_up, target, gate_up_config), module.plan(layer.down, target, down_config))
    results = Plan(buffers=_results(layer.gate_up) + _results(layer.down))
    step = module.BACKEND.height_step
    heights = (routing.Heights(tallest=each.block_m, step=step(each) if step else each.block_m) for each in configs)
    return chain(results, routing.plan(layer, target, *heights), products, _combine(layer, target))
