"""A whole layer of experts, from the router's choices to the summed result, with its gradient. `nn.Experts` calls it.

The rows of `gate_up`'s weights are always the gate's and up's in turn, so that one thread gets both of a column's sums.
Only its bias may have the gate's first.
"""

from typing import Any

import torch

from ..formats.prepared import WeightKind
from ..formats.sizes import size_class
from ..runtime.dispatch import Op
from ..runtime.routine import Routine, as_rows
from ..spec import checks, problem, routing
from ..spec.activations import GATES, UNGATED_ACTIVATIONS
from ..spec.checks import Info
from ..spec.options import Options
from ..spec.problem import DOWN_KEYS, Epilogue, ExpertLayer, Input, Problem, Stack, Tensors, dense, operand
from . import backward
from .matmul import GROUPED_MATMUL

Tensor = torch.Tensor
_NAMES = {"w": "gate_up", "w_scales": "gate_up's scales", "bias": "gate_up_bias", "down_w": "down", "y": "out"}
_IDS = (torch.int32, torch.int64)
_MOST_PICKS = 2**30
_MOST_FP32_ELEMENTS = 1 << 21  # of the experts' results. More are kept as bf16, if that is what the sum is rounded to


def _in_halves(options: Options) -> bool:
    return options.gated and not options.interleaved


def _shape(options: Options, tensors: Tensors) -> tuple[int, ...]:
    if not (shape := tensors["x"].shape) or shape[-1] != options.kind.k:
        raise ValueError(f"x has shape {tuple(shape)}; expected (..., {options.kind.k}), the experts' hidden size")
    return tuple(shape)


def _check_routing(tokens: int, ids: Info, weights: Info, expert_map: Info | None) -> None:
    if len(ids.shape) != 2 or ids.shape[0] != tokens:
        raise ValueError(f"ids has shape {tuple(ids.shape)}; expected ({tokens}, top_k), a row for each token")
    checks.exact_shape("weights", weights, tuple(ids.shape), ", as ids has")
    checks.dtype("ids' dtype", ids.dtype, _IDS)
    checks.dtype("weights' dtype", weights.dtype, (*checks.FLOATS, torch.float64))
    if expert_map is not None:
        checks.dtype("expert_map's dtype", expert_map.dtype, (*_IDS, torch.int16, torch.int8, torch.uint8))
        checks.rank("expert_map", expert_map.shape, "one entry for each of the model's experts", 1, 1)


def _rows_dtype(options: Options, picks: int) -> torch.dtype:
    many = size_class(picks) * options.down_kind.n > _MOST_FP32_ELEMENTS and not options.batch_invariant
    return torch.bfloat16 if many and options.dtype == torch.bfloat16 else torch.float32


def _describe(
    options: Options,
    tokens: int,
    *,
    x: Info,
    w: Info,
    w_scales: Info,
    bias: Info | None = None,
    down_w: Info,
    down_w_scales: Info,
    down_bias: Info | None = None,
    ids: Info,
    weights: Info,
    expert_map: Info | None = None,
    y: Info | None = None,
) -> ExpertLayer | None:
    _check_routing(x.shape[0], ids, weights, expert_map)
    checks.choice("activation", options.activation, GATES if options.gated else UNGATED_ACTIVATIONS)
    top_k, experts, hidden, inner = ids.shape[1], w.shape[0], options.kind.k, options.down_kind.k
    if (picks := tokens * top_k) > _MOST_PICKS:
        raise ValueError(f"ids has shape {tuple(ids.shape)}; expected at most {_MOST_PICKS} ids in a call")
    checks.exact_shape("down", down_w, (experts, *down_w.shape[-2:]), ", a matrix for each of gate_up's")
    mapped = expert_map.shape[0] if expert_map else 0
    source = problem.chosen_input(x, hidden, None, options)

    def product(kind: WeightKind, data: Info, scales: Info, source: Input, epilogue: Epilogue) -> Problem:
        return Problem(
            m=picks,
            x=source,
            **problem.prepared_weight(kind, data, scales),
            epilogue=epilogue,
            stack=Stack(
                matrices=experts, offsets=dense("table", torch.int32, 1, experts), routed_among=max(mapped, experts)
            ),
            batch_invariant=options.batch_invariant,
            top_k=top_k,
        )

    gated = Epilogue(
        y=dense("hidden", x.dtype, picks, inner),
        bias=problem.stacked_bias("gate_up_bias", bias, experts, options.gate.columns * inner),
        bias_in_halves=_in_halves(options),
        gate=options.gate,
    )
    plain = Epilogue(
        y=dense("expert_rows", _rows_dtype(options, picks), picks, hidden),
        bias=problem.stacked_bias("down_bias", down_bias, experts, hidden),
        read_next=True,
    )
    live = dense("live", torch.int32, 1, 1) if mapped else None  # most picks may be other ranks'
    layer = ExpertLayer(
        gate_up=product(options.kind, w, w_scales, source._replace(gather=True), gated),
        down=product(options.down_kind, down_w, down_w_scales, source._replace(values=gated.y, live=live), plain),
        experts=experts,
        ids=operand("ids", ids),
        weights=operand("weights", weights),
        expert_map=operand("expert_map", expert_map) if expert_map and mapped else None,
        mapped=mapped,
        y=problem.output("out", y, options.dtype, tokens, hidden),
    )
    return layer if picks and (expert_map is None or mapped) else None


def _backward(options: Options, saved: Tensors, dtypes: Any, wanted: set[str], gradient: Tensor) -> Tensors:
    """Computes the first product again, on sorted rows. Quantising and rounding count as the identity."""
    x, bias, down_bias, weights = saved["x"], saved["bias"], saved["down_bias"], saved["weights"]
    picks, offsets, owners = routing.route(saved["ids"], saved["expert_map"], len(saved["w"]))
    places = torch.empty_like(picks).index_copy(0, picks, torch.arange(picks.shape[0], device=x.device))
    sources, shares = picks // max(weights.shape[1], 1), weights.flatten()[picks, None].float()
    first = options._replace(dtype=torch.float32, activation=None)
    in_turn = routing.alternate(bias) if bias is not None and _in_halves(options) else bias
    gate_up = {"w": saved["w"], "w_scales": saved["w_scales"], "bias": in_turn, "offsets": offsets}
    down = {key: saved[own] for key, own in DOWN_KEYS.items()} | {"offsets": offsets}
    wide = backward.wide_dtype(x.dtype)

    def by_pick(rows: Tensor) -> Tensor:
        return rows.index_select(0, places).view(*weights.shape, rows.shape[1])

    upstream, found = as_rows(gradient).index_select(0, sources), {}
    if "down_bias" in wanted:
        found["down_bias"] = backward.by_expert(upstream * shares, offsets)
    at_hidden = backward.input_gradient(options.down_kind, upstream, x.dtype, wide, down)
    sums = GROUPED_MATMUL(first, {"x": as_rows(x).index_select(0, sources), **gate_up})
    at_sums, at_shares = backward.GATE_GRADIENT(
        options._replace(dtype=x.dtype), {"x": sums, "upstream": at_hidden, "shares": shares}
    )
    del upstream, at_hidden, sums
    if "weights" in wanted:
        if down_bias is not None:
            with torch.autocast(x.device.type, enabled=False):
                at_biases = torch.nn.functional.pad(as_rows(gradient).float() @ down_bias.float().T, (0, 1))
            at_shares = at_shares + at_biases[sources, owners, None]
        found["weights"] = by_pick(at_shares).squeeze(2)
    if "bias" in wanted:
        sums = backward.by_expert(at_sums, offsets)
        found["bias"] = routing.separate(sums) if _in_halves(options) else sums
    if "x" in wanted:
        found["x"] = (
            by_pick(backward.input_gradient(options.kind, at_sums, x.dtype, wide, gate_up)).sum(1).view(x.shape)
        )
    return found


ROUTINE = Routine(shape=_shape, describe=_describe, by_row=("x", "ids", "weights", "y"), names=_NAMES)
EXPERTS = Op.of(
    "experts",
    "(Tensor x, Tensor w, Tensor w_scales, Tensor? bias, Tensor down_w, Tensor down_w_scales, Tensor? down_bias, "
    "Tensor ids, Tensor weights, Tensor? expert_map, SymInt[] kind, SymInt[] down_kind, ScalarType dtype, "
    "bool interleaved, str activation, float alpha, float beta, float? limit, float? up_limit, bool gated, "
    "str quantize_input, str rounding, bool batch_invariant) -> Tensor",
    ROUTINE,
)
EXPERTS.register_autograd(_backward, saved=lambda options, tensors: tensors)
