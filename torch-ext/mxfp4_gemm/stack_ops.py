"""Runs `grouped_matmul` and `batched_gemm_a16wfp4`: directly when eager, else as torch ops with fakes."""

import functools
from typing import Any

import torch

from . import backends, checks, overlap, runners, stack_problem
from ._ops import add_op_namespace_prefix
from .autograd import refuse_backward
from .backends import tuning
from .checks import fields
from .ops import detach, is_eager
from .plan import Target
from .problem import MatmulOptions
from .stack_problem import BatchedOptions
from .storage import Facts

Tensor = torch.Tensor


@functools.lru_cache(runners.CACHED_CALLS)
def _prepare(describe: Any, target: Target | None, table: str | None, *operands: Any) -> runners.Runner:
    views = checks.infos(operands)
    return runners.for_gemm(describe[0](*describe[1:], *views), target, table, views[0].device)[0]


def _runner(describe: tuple[Any, ...], *tensors: Tensor | None) -> runners.Runner:
    """`describe` is a function of `stack_problem`, then its arguments that come before the tensors."""
    target = backends.target_for(tensors[0].device)  # type: ignore[union-attr]
    return _prepare(describe, target, tuning.chosen(), *map(fields, tensors))


def _run_grouped(
    options: MatmulOptions, x: Tensor, data: Tensor, scales: Tensor, offsets: Tensor, bias: Tensor | None,
    out: Tensor | None,
) -> Tensor:  # fmt: skip
    _, n, k = options.facts[:3]
    stack_problem.check_rows(x.shape, n, k)
    if out is not None:
        overlap.check_out(out, (x.shape[0], n), {"x": x, "offsets": offsets, "bias": bias})
    run = _runner((stack_problem.describe_grouped, options), x, data, scales, offsets, bias, out)
    if out is None:
        out = torch.empty((x.shape[0], n), dtype=options.dtype, device=x.device)
    run({"x": x, "w": data, "w_scales": scales, "offsets": offsets, "bias": bias, "y": out})  # type: ignore[dict-item]
    return out


@torch.library.custom_op(add_op_namespace_prefix("grouped_matmul"), mutates_args=())
def grouped_op(
    x: Tensor, data: Tensor, scales: Tensor, offsets: Tensor, bias: Tensor | None,
    facts: list[int], dtype: torch.dtype, quantize_input: bool, activation: str | None,
) -> Tensor:  # fmt: skip
    options = MatmulOptions(Facts(*facts), dtype, quantize_input, activation)
    return _run_grouped(options, x, data, scales, offsets, bias, None)


@grouped_op.register_fake
def _(x: Tensor, *arguments: Any) -> Tensor:
    *_, facts, dtype, _, _ = arguments
    return x.new_empty((x.shape[0], Facts(*facts).n), dtype=dtype)


@torch.library.custom_op(add_op_namespace_prefix("grouped_matmul_out"), mutates_args=("out",))
def grouped_out_op(
    out: Tensor, x: Tensor, data: Tensor, scales: Tensor, offsets: Tensor, bias: Tensor | None,
    facts: list[int], quantize_input: bool, activation: str | None,
) -> None:  # fmt: skip
    options = MatmulOptions(Facts(*facts), out.dtype, quantize_input, activation)
    _run_grouped(options, x, data, scales, offsets, bias, out)


def grouped(
    options: MatmulOptions, x: Tensor, data: Tensor, scales: Tensor, offsets: Tensor, bias: Tensor | None,
    out: Tensor | None,
) -> Tensor:  # fmt: skip
    if is_eager(x, data, offsets, bias, out):
        result = _run_grouped(options, x, data, scales, offsets, bias, out)
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return result
    facts, dtype, quantize_input, activation, _ = options
    stack_problem.check_rows(x.shape, facts.n, facts.k)
    operands = x.detach(), data, scales, offsets, detach(bias), list(facts)
    if out is None:
        return refuse_backward(grouped_op(*operands, dtype, quantize_input, activation), x, bias)
    refuse_backward(out, x, bias, out)
    grouped_out_op(out.detach(), *operands, quantize_input, activation)
    return out


def _run_batched(
    options: BatchedOptions, x: Tensor, w: Tensor, w_scales: Tensor, y_scale: Tensor | None, y: Tensor | None
) -> Tensor:
    shape = stack_problem.batched_shape(x.shape, w.shape, options.transpose_bm)
    if y is None:
        y = torch.empty(shape, dtype=options.dtype, device=x.device)
    else:
        overlap.check_inputs("y", y, {"x": x, "w": w, "w_scales": w_scales, "y_scale": y_scale})
    rows = x.flatten(0, 1)
    run = _runner((stack_problem.describe_batched, options, x.shape), rows, w, w_scales, y_scale, y)
    result = y.transpose(0, 1) if options.transpose_bm else y
    run({"x": rows, "w": w, "w_scales": w_scales, "y_scale": y_scale, "y": result})  # type: ignore[dict-item]
    return y


@torch.library.custom_op(add_op_namespace_prefix("batched_gemm"), mutates_args=())
def batched_op(
    x: Tensor, w: Tensor, w_scales: Tensor, y_scale: Tensor | None,
    dtype: torch.dtype, config: list[int], transpose_bm: bool, prequant: bool,
) -> Tensor:  # fmt: skip
    return _run_batched(BatchedOptions(dtype, tuple(config), transpose_bm, prequant), x, w, w_scales, y_scale, None)


@batched_op.register_fake
def _(x: Tensor, w: Tensor, *arguments: Any) -> Tensor:
    *_, dtype, _, transpose_bm, _ = arguments
    return x.new_empty(stack_problem.batched_shape(x.shape, w.shape, transpose_bm), dtype=dtype)


@torch.library.custom_op(add_op_namespace_prefix("batched_gemm_out"), mutates_args=("y",))
def batched_out_op(
    y: Tensor, x: Tensor, w: Tensor, w_scales: Tensor, y_scale: Tensor | None,
    config: list[int], transpose_bm: bool, prequant: bool,
) -> None:  # fmt: skip
    _run_batched(BatchedOptions(y.dtype, tuple(config), transpose_bm, prequant), x, w, w_scales, y_scale, y)


def batched(
    options: BatchedOptions, x: Tensor, w: Tensor, w_scales: Tensor, y_scale: Tensor | None, y: Tensor | None
) -> Tensor:
    if is_eager(x, w, w_scales, y_scale, y):
        result = _run_batched(options, x, w, w_scales, y_scale, y)
        if y is not None:
            torch.autograd.graph.increment_version(y)
        return result
    dtype, config, *flags = options
    operands = x.detach(), w.detach(), w_scales.detach(), detach(y_scale)
    if y is None:
        return refuse_backward(batched_op(*operands, dtype, list(config), *flags), x, y_scale)
    refuse_backward(y, x, y_scale, y)
    batched_out_op(y.detach(), *operands, list(config), *flags)
    return y
