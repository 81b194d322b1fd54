"""A whole layer of experts, from the router's choices to the summed result, with its gradient. `nn.Experts` calls it.

The rows of `gate_up`'s weights are always the gate's and up's in turn, so that one thread gets both of a column's sums.
Only its bias may have the gate's first.
"""

from typing import Any

import torch

from ..formats.prepared import WeightInfo
from ..formats.sizes import rows_of, size_class
from ..runtime import prepare
from ..runtime.dispatch import Op
from ..runtime.prepare import Call
from ..spec import aliasing, checks, problem, routing
from ..spec.activations import Gate
from ..spec.checks import Info
from ..spec.options import Options
from ..spec.problem import Epilogue, ExpertLayer, Gather, Input, Problem, Stack, dense, operand
from . import grouped
from .quantize import as_rows

Tensor = torch.Tensor
_KEYS = ("x", "w", "w_scales", "bias", "down_w", "down_w_scales", "down_bias", "ids", "weights", "expert_map", "y")
_NAMES = {"w": "gate_up", "w_scales": "gate_up's scales", "bias": "gate_up_bias", "down_w": "down", "y": "out"}
_IDS = (torch.int32, torch.int64)
_MOST_PICKS = 2**30
_MOST_FP32_ELEMENTS = 1 << 21  # of the experts' results. More are kept as bf16, if that is what the sum is rounded to


def _gate(options: Options) -> Gate:
    return Gate(activation=str(options.activation), alpha=options.alpha, beta=options.beta, limit=options.limit)


def _check(options: Options, x: Any, ids: Any, weights: Any, expert_map: Any, y: Any) -> None:
    if not x.shape or x.shape[-1] != options.facts.k:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected (..., {options.facts.k}), the experts' hidden size")
    if len(ids.shape) != 2 or ids.shape[0] != rows_of(x.shape):
        raise ValueError(
            f"ids has shape {tuple(ids.shape)}; expected ({rows_of(x.shape)}, top_k), a row for each token"
        )
    checks.exact_shape("weights", weights, tuple(ids.shape), ", as ids has")
    checks.exact_shape("out", y, tuple(x.shape))
    checks.dtype("ids' dtype", ids.dtype, _IDS)
    checks.dtype("weights' dtype", weights.dtype, (*checks.FLOATS, torch.float64))
    if expert_map is not None:
        checks.dtype("expert_map's dtype", expert_map.dtype, (*_IDS, torch.int16, torch.int8, torch.uint8))
        checks.rank("expert_map", expert_map.shape, "one entry for each of the model's experts", 1, 1)


def _rows_dtype(options: Options, picks: int) -> torch.dtype:
    many = size_class(picks) * options.down_facts.n > _MOST_FP32_ELEMENTS and not options.batch_invariant
    return torch.bfloat16 if many and options.dtype == torch.bfloat16 else torch.float32


def describe(
    options: Options,
    x: Info,
    w: Info,
    w_scales: Info,
    bias: Info | None,
    down_w: Info,
    down_w_scales: Info,
    down_bias: Info | None,
    ids: Info,
    weights: Info,
    expert_map: Info | None,
    y: Info | None,
) -> Call:
    """x and y are matrices, unless the call is only being checked."""
    _check(options, x, ids, weights, expert_map, y)
    (tokens, top_k), experts, hidden, inner = ids.shape, w.shape[0], options.facts.k, options.down_facts.k
    if (picks := tokens * top_k) > _MOST_PICKS:
        raise ValueError(f"ids has shape {tuple(ids.shape)}; expected at most {_MOST_PICKS} ids in a call")
    checks.exact_shape("down", down_w, (experts, *down_w.shape[-2:]), ", a matrix for each of gate_up's")
    mapped = expert_map.shape[0] if expert_map else 0
    source = problem.chosen_input(x, hidden, None, options)

    def product(info: WeightInfo, data: Info, scales: Info, source: Input, epilogue: Epilogue) -> Problem:
        return Problem(
            m=picks,
            x=source,
            **problem.prepared_weight(info, data, scales),
            epilogue=epilogue,
            stack=Stack(matrices=experts, offsets=operand("ids", ids), routed_among=max(mapped, experts)),
            batch_invariant=options.batch_invariant,
        )

    gated = Epilogue(
        y=dense("hidden", x.dtype, picks, inner),
        bias=problem.stacked_bias("gate_up_bias", bias, experts, 2 * inner),
        bias_in_halves=not options.interleaved,
        gate=_gate(options),
    )
    plain = Epilogue(
        y=dense("expert_rows", _rows_dtype(options, picks), picks, hidden),
        bias=problem.stacked_bias("down_bias", down_bias, experts, hidden),
    )
    layer = ExpertLayer(
        gate_up=product(options.facts, w, w_scales, source._replace(gather=Gather(rows=tokens)), gated),
        down=product(options.down_facts, down_w, down_w_scales, source._replace(values=gated.y), plain),
        experts=experts,
        tokens=tokens,
        top_k=top_k,
        ids=operand("ids", ids),
        weights=operand("weights", weights),
        expert_map=operand("expert_map", expert_map) if expert_map and mapped else None,
        mapped=mapped,
        y=problem.output("out", y, options.dtype, tokens, hidden),
    )
    is_empty = not picks or (expert_map is not None and not mapped)
    return Call(work=prepare.ZEROS if is_empty else layer, shape=tuple(x.shape), names=_NAMES)


def _run(options: Options, x: Tensor, *others: Any) -> Tensor:
    tensors = dict(zip(_KEYS, (x, *others, None), strict=False))
    if x.dim() == 2:
        return prepare.execute(describe, options, tensors)
    # Strides may allow no view of x or of `out` as a matrix. Then `as_rows` copies.
    _check(options, x, *(tensors[key] for key in _KEYS[-4:]))
    if (out := tensors["y"]) is None:
        return _run(options, as_rows(x), *others).view(x.shape)
    aliasing.check_output("out", out, {_NAMES.get(key, key): tensors[key] for key in _KEYS[:-1]})
    rows = _run(options, as_rows(x), *others[:-1], as_rows(out))
    return out if rows.data_ptr() == out.data_ptr() else out.copy_(rows.view(x.shape))


def _fake(options: Options, x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=options.dtype)


def _save(ctx: Any, options: Options, *tensors: Any) -> None:
    ctx.options = options
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Computes the hidden values again, on sorted rows. Quantising and rounding count as the identity."""
    x, w, w_scales, bias, down_w, down_w_scales, down_bias, ids, weights, expert_map = ctx.saved_tensors
    wanted, options, (tokens, top_k) = dict(zip(_KEYS, ctx.needs_input_grad, strict=False)), ctx.options, ids.shape
    picks, offsets = routing.route(ids, expert_map, len(w))
    live = (torch.arange(picks.shape[0], device=x.device) < offsets[-1])[:, None]
    first = options._replace(dtype=torch.float32, activation=None)
    second, sources = first._replace(facts=options.down_facts), picks // max(top_k, 1)

    def by_pick(rows: Tensor) -> Tensor:
        return torch.empty_like(rows).index_copy(0, picks, rows).view(tokens, top_k, rows.shape[1])

    in_turn = bias if bias is None or options.interleaved else routing.alternate(bias)
    sums = grouped.GROUPED_V2(first, as_rows(x)[sources], w, w_scales, offsets, in_turn)
    hidden, through_gate = torch.func.vjp(_gate(options).apply, sums)[:2]
    upstream, found = torch.where(live, as_rows(gradient)[sources].float(), 0), dict.fromkeys(_KEYS[:-1])
    if wanted["weights"]:
        rows = grouped.GROUPED_V2(second, hidden.to(x.dtype), down_w, down_w_scales, offsets, down_bias)
        found["weights"] = by_pick((rows * upstream).sum(1, keepdim=True)).squeeze(2).to(weights.dtype)
    upstream = torch.where(live, upstream * weights.flatten()[picks, None].float(), 0)
    if wanted["down_bias"]:
        found["down_bias"] = grouped.bias_gradient(upstream, offsets).to(down_bias.dtype)
    if wanted["x"] or wanted["bias"]:
        (upstream,) = through_gate(grouped.input_gradient(second, upstream, x.dtype, down_w, down_w_scales, offsets))
    if wanted["bias"]:
        sums = grouped.bias_gradient(upstream, offsets)
        found["bias"] = (sums if options.interleaved else routing.separate(sums)).to(bias.dtype)
    if wanted["x"]:
        rows = grouped.input_gradient(first, upstream, x.dtype, w, w_scales, offsets)
        found["x"] = by_pick(rows).sum(1).to(x.dtype).view(x.shape)
    return tuple(found.values())


_OPERANDS = (
    "Tensor x, Tensor gate_up, Tensor gate_up_scales, Tensor? gate_up_bias, Tensor down, Tensor down_scales, "
    "Tensor? down_bias, Tensor ids, Tensor weights, Tensor? expert_map, SymInt[] facts, SymInt[] down_facts"
)
_CHOICES = (
    "bool interleaved, str activation, float alpha, float beta, float? limit, bool quantize_input, bool fp8, "
    "str rounding, bool batch_invariant"
)
EXPERTS = Op(
    "experts",
    schema=f"({_OPERANDS}, ScalarType dtype, {_CHOICES}) -> Tensor",
    out_schema=f"(Tensor(a0!) out, {_OPERANDS}, {_CHOICES}) -> ()",
    run=_run,
    fake=_fake,
    describe=describe,
)
EXPERTS.register_autograd(_backward, _save)
