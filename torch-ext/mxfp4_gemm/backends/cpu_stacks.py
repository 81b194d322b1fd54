"""Stacks of weights, and whole layers of experts, in plain torch: one matrix at a time, through `cpu.gemm`."""

import dataclasses
import itertools

import torch

from ..formats.sizes import cdiv
from ..spec import routing
from ..spec.activations import ACTIVATIONS
from ..spec.problem import DOWN_KEYS, Epilogue, ExpertLayer, Problem, Tensors, dense
from . import cpu

_CHUNK = 1 << 22  # elements


def _experts_of_nothing(problem: Problem, tensors: Tensors) -> None:
    """K or the count of experts is 0. GPUs come here too, so it reads nothing back from the device."""
    y, bias, offsets = tensors["y"].zero_(), tensors.get("bias"), tensors["offsets"]
    if bias is not None and len(offsets):
        experts = routing.owners(offsets, problem.m)
        addends, activation = bias.float()[experts.clamp(max=len(offsets) - 1)], problem.epilogue.activation
        y.copy_(ACTIVATIONS[activation](addends) if activation else addends)
        y.masked_fill_((experts == len(offsets))[:, None], 0)


def _matrix(tensors: Tensors, index: int) -> Tensors:
    return {name: tensors[name][index] for name in ("w", "w_scales", "bias") if tensors.get(name) is not None}


def gemm(problem: Problem, tensors: Tensors) -> None:
    if problem.stack is None or not (problem.m and problem.n):
        return None
    matrices, offsets = problem.stack.matrices, problem.stack.offsets
    x = problem.x.values.view(tensors, problem.m, problem.k)
    if offsets is None:
        y = problem.epilogue.y.view(tensors, matrices, problem.m // matrices, problem.n)
        ends = [(index + 1) * problem.m // matrices for index in range(matrices)]
    elif problem.k and matrices:
        y, ends = tensors["y"], routing.bounded(tensors[offsets.name], problem.m).tolist()
        y[ends[-1] :] = 0
    else:
        return _experts_of_nothing(problem, tensors)
    for index, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        own = _matrix(tensors, index) | {"x": x[start:end], "y": y[index] if offsets is None else y[start:end]}
        if end > start:
            cpu.gemm(dataclasses.replace(problem, m=end - start, stack=None), tensors | own)
    return None


def _sums(product: Problem, matrix: Tensors, x: torch.Tensor) -> torch.Tensor:
    """One expert's product with its bias, in fp32."""
    y, bias = x.new_empty((len(x), product.n), dtype=torch.float32), matrix.get("bias")
    source = product.x._replace(values=dense("x", x.dtype, *x.shape), gather=False)
    epilogue = Epilogue(y=dense("y", y.dtype, *y.shape))
    cpu.gemm(dataclasses.replace(product, m=len(x), x=source, epilogue=epilogue, stack=None), matrix | {"x": x, "y": y})
    if run := product.w.addressing.gate_run:
        y = routing.alternate(y.view(-1, 2 * run)).view(y.shape)
    if bias is None:
        return y
    return y.add_(routing.alternate(bias[None]) if product.epilogue.bias_in_halves else bias)


def experts(layer: ExpertLayer, tensors: Tensors, m: int) -> None:
    """Takes so many tokens at a time that its memory does not grow with them."""
    down_tensors = {name: tensors[DOWN_KEYS[name]] for name in ("w", "w_scales", "bias")}
    x, y = (each.view(tensors, m, layer.down.n) for each in (layer.gate_up.x.values, layer.y))
    weights, gate, top_k = tensors[layer.weights.name], layer.gate_up.epilogue.gate, layer.down.top_k
    step = cdiv(4 * _CHUNK, top_k * max(layer.down.n, layer.gate_up.n))
    for tokens in cpu.slices(m, step):
        ids = tensors[layer.ids.name][tokens]
        picks, offsets, _ = routing.route(ids, tensors["expert_map"], layer.experts)
        rows = x.new_zeros((ids.numel(), layer.down.n), dtype=torch.float32)
        for expert, (start, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
            if end > start and gate:
                own = picks[start:end]
                sums = _sums(layer.gate_up, _matrix(tensors, expert), x[tokens][own // top_k].contiguous())
                hidden = torch.cat([gate.apply(sums[part]) for part in cpu.groups_of_rows(layer.gate_up, len(sums))])
                shares = weights[tokens].flatten()[own, None].float()
                rows[own] = _sums(layer.down, _matrix(down_tensors, expert), hidden.to(x.dtype)) * shares
        y[tokens] = sum(rows.unflatten(0, ids.shape).unbind(1))
