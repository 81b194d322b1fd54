"""The torch ops behind `matmul`, with their fakes and the gradient."""

from typing import Any

import torch

from . import checks, execute, layouts, problem, storage
from ._ops import add_op_namespace_prefix
from .autograd import needs_gradient, refuse_backward
from .backends.cpu import ACTIVATIONS
from .format import BLOCK
from .ops import is_eager
from .problem import MatmulOptions
from .storage import Facts

Tensor = torch.Tensor
_BACKWARD_CHUNK = 1 << 25  # weights that are dequantised at a time


@torch.library.custom_op(add_op_namespace_prefix("matmul"), mutates_args=())
def matmul_op(
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    facts: list[int],
    dtype: torch.dtype,
    quantize_input: bool,
    activation: str | None,
    batch_invariant: bool,
) -> Tensor:
    options = MatmulOptions(Facts(*facts), dtype, quantize_input, activation, batch_invariant)
    return execute.matmul(options, x, data, scales, bias, None)


@matmul_op.register_fake
def _(
    x: Tensor, data: Tensor, scales: Tensor, bias: Tensor | None, facts: list[int], dtype: torch.dtype, *_: Any
) -> Tensor:
    return x.new_empty((*x.shape[:-1], Facts(*facts).n), dtype=dtype)


@torch.library.custom_op(add_op_namespace_prefix("matmul_out"), mutates_args=("out",))
def matmul_out_op(
    out: Tensor,
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    facts: list[int],
    quantize_input: bool,
    activation: str | None,
    batch_invariant: bool,
) -> None:
    options = MatmulOptions(Facts(*facts), out.dtype, quantize_input, activation, batch_invariant)
    execute.matmul(options, x, data, scales, bias, out)


@torch.library.custom_op(add_op_namespace_prefix("matmul_input_gradient"), mutates_args=())
def input_gradient_op(gradient: Tensor, data: Tensor, scales: Tensor, facts: list[int]) -> Tensor:
    """gradient @ W, for a bf16 or fp32 gradient, with a few columns of W dequantised at a time."""
    _, n, k, *_ = facts
    data, scales = storage.unpack(data, scales, Facts(*facts))
    result = gradient.new_empty((*gradient.shape[:-1], k))
    step = layouts.round_up(layouts.cdiv(_BACKWARD_CHUNK, max(n, 1)), BLOCK)
    with torch.autocast(gradient.device.type, enabled=False):
        for start in range(0, k, step):
            stop = start + step
            columns = data[:, start // 2 : stop // 2], scales[:, start // BLOCK : stop // BLOCK]
            result[..., start:stop] = gradient @ execute.dequantize(*columns, gradient.dtype)
    return result


@input_gradient_op.register_fake
def _(gradient: Tensor, data: Tensor, scales: Tensor, facts: list[int]) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], Facts(*facts).k))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, data, scales, bias, ctx.facts, _, ctx.quantize_input, ctx.activation, ctx.batch_invariant = inputs
    ctx.x_dtype = x.dtype
    ctx.save_for_backward(x if ctx.activation else None, data, scales, bias)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Quantising x counts as the identity: the straight-through estimate."""
    x, data, scales, bias = ctx.saved_tensors
    if ctx.activation:
        options = ctx.facts, torch.float32, ctx.quantize_input, None, ctx.batch_invariant
        _, pull_back = torch.func.vjp(ACTIVATIONS[ctx.activation], matmul_op(x, data, scales, bias, *options))[:2]
        (gradient,) = pull_back(gradient.float())
    x_gradient = bias_gradient = None
    if ctx.needs_input_grad[0]:
        # The weights may not fit fp16.
        wide = gradient.to(torch.bfloat16 if ctx.x_dtype == torch.bfloat16 else torch.float32)
        x_gradient = input_gradient_op(wide, data, scales, ctx.facts).to(ctx.x_dtype)
    if bias is not None and ctx.needs_input_grad[3]:
        rows = gradient.float().reshape(problem.rows_of(gradient.shape), gradient.shape[-1])
        bias_gradient = rows.sum_to_size(bias.shape).to(bias.dtype)
    return x_gradient, None, None, bias_gradient, None, None, None, None, None


matmul_op.register_autograd(_backward, setup_context=_save)


def checked_options(
    facts: Facts, x_dtype: torch.dtype, quantize_input: bool, activation: str | None, dtype: torch.dtype | None,
    batch_invariant: bool,
) -> MatmulOptions:  # fmt: skip
    if activation is not None:
        checks.choice("activation", activation, ACTIVATIONS)
    if dtype is not None:
        checks.dtype("dtype", dtype, checks.FLOATS)
    return MatmulOptions(
        facts, dtype or x_dtype, checks.flag("quantize_input", quantize_input), activation,
        checks.flag("batch_invariant", batch_invariant),
    )  # fmt: skip


def matmul(
    options: MatmulOptions, x: Tensor, data: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor | None
) -> Tensor:
    if is_eager(x, data, bias, out):
        result = execute.matmul(options, x, data, scales, bias, out)
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return result
    checks.rank("x", x.shape, "(..., K)", 1)
    facts, dtype, *rest = options
    if out is None:
        needs_gradient((x, bias))  # raises on a forward-mode tangent, which the op would drop
        return matmul_op(x, data, scales, bias, list(facts), dtype, *rest)
    refuse_backward(out, x, bias, out)
    matmul_out_op(out.detach(), x.detach(), data, scales, None if bias is None else bias.detach(), list(facts), *rest)
    return out
