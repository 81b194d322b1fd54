"""The op behind `fused_moe`: the layer of `ops/moe.py`, on a caller's stacks in aiter's shuffled layout.

They differ from gfx950's prepared weights only in the order of the gate's and up's rows, which is compiled into the
kernels' addresses. So they are read where they lie, on every backend, and nothing is kept from one call to the next.
"""

from dataclasses import replace

import torch

from ..formats import shuffled
from ..formats.prepared import LAYOUTS, SHUFFLED, WeightKind
from ..runtime.dispatch import Op, check_traced
from ..spec.checks import Info
from ..spec.options import Options
from ..spec.problem import ExpertLayer, Tensors
from . import moe
from .quantize import HIP_ROUNDING

_NAMES = {
    "x": "hidden_states",
    "w": "w1",
    "w_scales": "w1_scale",
    "bias": "bias1",
    "down_w": "w2",
    "down_w_scales": "w2_scale",
    "down_bias": "bias2",
    "ids": "topk_ids",
    "weights": "topk_weight",
}


def _describe(options: Options, tokens: int, **views: Info) -> ExpertLayer | None:
    layer = moe.ROUTINE.describe(options, tokens, **views)
    if not isinstance(layer, ExpertLayer):
        return None
    if not options.gated:
        return layer
    first, run = layer.gate_up, shuffled.DATA_GROUP if options.gate_mode == "interleave" else layer.down.k
    w, scales = (each._replace(addressing=each.addressing._replace(gate_run=run)) for each in (first.w, first.w_scales))
    return layer._replace(gate_up=replace(first, w=w, w_scales=scales))


_ROUTINE = replace(moe.ROUTINE, describe=_describe, names=_NAMES)


def _as_prepared(options: Options, tensors: Tensors, quantize_input: bool | str) -> tuple[Options, Tensors]:
    """The call with each stack viewed by group, as a prepared one is. The caller has checked their sizes."""
    kinds, views = [], {}
    for data, scales in ("w", "w_scales"), ("down_w", "down_w_scales"):
        experts, n, columns = tensors[data].shape
        kinds.append(WeightKind(layout=LAYOUTS.index(SHUFFLED), n=n, k=2 * columns))
        for key, (groups, width) in zip((data, scales), shuffled.shapes(n, 2 * columns), strict=True):
            views[key] = tensors[key].as_strided((experts, groups, width), (groups * width, width, 1))
    rounding = HIP_ROUNDING if quantize_input is True else options.rounding
    chosen = options._replace(kind=kinds[0], down_kind=kinds[1], quantize_input=quantize_input, rounding=rounding)
    return chosen, tensors | views


def _run(options: Options, tensors: Tensors) -> torch.Tensor:
    """The product is chosen here, so that one traced graph serves every count of tokens."""
    quantizes = tensors["x"].shape[0] >= options.quantize_from
    return _ROUTINE.run(*_as_prepared(options, tensors, quantizes and options.quantize_input))


def _fake(options: Options, tensors: Tensors) -> torch.Tensor:
    check_traced(_ROUTINE, *_as_prepared(options, tensors, options.quantize_input))
    return tensors["x"].new_empty(tensors["x"].shape, dtype=options.dtype)


SHUFFLED_EXPERTS = Op(
    "shuffled_experts",
    schema="(Tensor x, Tensor w, Tensor w_scales, Tensor? bias, Tensor down_w, Tensor down_w_scales, "
    "Tensor? down_bias, Tensor ids, Tensor weights, Tensor? expert_map, ScalarType dtype, str gate_mode, "
    "str activation, float alpha, float beta, float? limit, float? up_limit, bool gated, str quantize_input, "
    "int quantize_from) -> Tensor",
    run=_run,
    fake=_fake,
)
