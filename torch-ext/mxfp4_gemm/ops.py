"""The torch ops and their fakes, and the choice between an op and a direct call.

An op can't both write a tensor and return it, so an output argument has an op of its own that returns nothing.
"""

import torch
from torch.autograd import forward_ad

from . import checks, execute, hints, layouts, problem
from ._ops import add_op_namespace_prefix
from .autograd import needs_gradient, refuse_backward
from .problem import FORMS, Options

Tensor = torch.Tensor
_PLAIN = (Tensor, torch.nn.Parameter)


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether to skip the dispatcher. It costs more host time than a launch, but tracers and autograd need it."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    ):
        return False
    tracked = forward_ad._current_level >= 0
    for tensor in tensors:
        if tensor is not None:
            if type(tensor) not in _PLAIN or tensor.is_meta or tensor.is_neg():
                return False
            tracked = tracked or tensor.requires_grad
    return not (tracked and needs_gradient(tensors))


def detach(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()


@torch.library.custom_op(add_op_namespace_prefix("gemm"), mutates_args=())
def gemm_op(
    x: Tensor,
    x_scales: Tensor | None,
    w: Tensor,
    w_scales: Tensor,
    bias: Tensor | None,
    form: str,
    dtype: torch.dtype,
    config: list[int],
    skip_reduce: bool,
    alpha: float,
    beta: float,
) -> Tensor:
    options = Options(form, dtype, tuple(config), skip_reduce, False, alpha, beta)
    return execute.gemm(options, x, x_scales, w, w_scales, bias, None)


@gemm_op.register_fake
def _(
    x: Tensor,
    x_scales: Tensor | None,
    w: Tensor,
    w_scales: Tensor,
    bias: Tensor | None,
    form: str,
    dtype: torch.dtype,
    config: list[int],
    skip_reduce: bool,
    alpha: float,
    beta: float,
) -> Tensor:
    # The real op makes the other checks. Making them here would put guards on a dynamic M.
    m, n, k = problem.sizes(FORMS[form], x.shape, w.shape)
    if skip_reduce and (span := problem.forced_span(k, tuple(config))) and span < k:
        return x.new_empty((layouts.cdiv(k, span), m, n), dtype=torch.float32)
    return x.new_empty((m, n), dtype=dtype)


@torch.library.custom_op(add_op_namespace_prefix("gemm_out"), mutates_args=("y",))
def gemm_out_op(
    y: Tensor,
    x: Tensor,
    x_scales: Tensor | None,
    w: Tensor,
    w_scales: Tensor,
    form: str,
    config: list[int],
    accumulate: bool,
) -> None:
    execute.gemm(Options(form, y.dtype, tuple(config), False, accumulate), x, x_scales, w, w_scales, None, y)


def gemm(
    options: Options,
    x: Tensor,
    x_scales: Tensor | None,
    w: Tensor,
    w_scales: Tensor,
    bias: Tensor | None = None,
    y: Tensor | None = None,
) -> Tensor:
    if is_eager(x, x_scales, w, w_scales, bias, y):
        result = execute.gemm(options, x, x_scales, w, w_scales, bias, y)
        if result is y:
            torch.autograd.graph.increment_version(y)
        return result
    form, dtype, config, skip_reduce, accumulate, alpha, beta = options
    # A traced result's shape can't depend on the device's plan, so only a forced split yields partials.
    _, _, k = problem.sizes(FORMS[form], x.shape, w.shape)
    skip_reduce = skip_reduce and hints.split_count(config) > 1 and k >= 2 * problem.SPLIT_GRANULE
    operands = x.detach(), detach(x_scales), w.detach(), w_scales.detach()
    if y is None or skip_reduce:
        result = gemm_op(*operands, detach(bias), form, dtype, list(config), skip_reduce, alpha, beta)
        return refuse_backward(result, x, bias)
    refuse_backward(y, x, y)
    gemm_out_op(y.detach(), *operands, form, list(config), accumulate)
    return y


@torch.library.custom_op(add_op_namespace_prefix("splitk_reduce"), mutates_args=())
def reduce_op(partials: Tensor, bias: Tensor | None, activation: str | None, dtype: torch.dtype) -> Tensor:
    return execute.reduce(partials, bias, activation, dtype, None)


@reduce_op.register_fake
def _(partials: Tensor, bias: Tensor | None, activation: str | None, dtype: torch.dtype) -> Tensor:
    return partials.new_empty(execute.reduce_shape(partials), dtype=dtype)


@torch.library.custom_op(add_op_namespace_prefix("splitk_reduce_out"), mutates_args=("out",))
def reduce_out_op(out: Tensor, partials: Tensor, bias: Tensor | None, activation: str | None) -> None:
    execute.reduce(partials, bias, activation, out.dtype, out)


def reduce(
    partials: Tensor, bias: Tensor | None, activation: str | None, dtype: torch.dtype, out: Tensor | None
) -> Tensor:
    if is_eager(partials, bias, out):
        result = execute.reduce(partials, bias, activation, dtype, out)
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return result
    if out is None:
        return refuse_backward(reduce_op(partials.detach(), detach(bias), activation, dtype), partials, bias)
    refuse_backward(out, partials, bias, out)
    reduce_out_op(out.detach(), partials.detach(), detach(bias), activation)
    return out


@torch.library.custom_op(add_op_namespace_prefix("quantize"), mutates_args=())
def quantize_op(x: Tensor, rounding: str, shuffle: bool) -> tuple[Tensor, Tensor]:
    return execute.quantize(x, rounding, shuffle)


@quantize_op.register_fake
def _(x: Tensor, rounding: str, shuffle: bool) -> tuple[Tensor, Tensor]:
    return execute.quantize_outputs(x, shuffle)


def quantize(x: Tensor, rounding: str, shuffle: bool) -> tuple[Tensor, Tensor]:
    return execute.quantize(x, rounding, shuffle) if is_eager(x) else quantize_op(x.detach(), rounding, shuffle)


@torch.library.custom_op(add_op_namespace_prefix("dequantize"), mutates_args=())
def dequantize_op(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return execute.dequantize(data, scales, dtype)


dequantize_op.register_fake(execute.dequantize_output)


def dequantize(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if is_eager(data, scales):
        return execute.dequantize(data, scales, dtype)
    return dequantize_op(data.detach(), scales.detach(), dtype)


@torch.library.custom_op(add_op_namespace_prefix("shuffle_weight"), mutates_args=())
def shuffle_weight_op(data: Tensor) -> Tensor:
    return layouts.shuffle_data(data.view(torch.uint8)).view(data.dtype)


@shuffle_weight_op.register_fake
def _(data: Tensor) -> Tensor:
    return data.new_empty(data.shape)


def shuffle_weight(name: str, data: Tensor) -> Tensor:
    checks.dtype(f"{name}'s dtype", data.dtype, checks.DATA)
    checks.rank(name, data.shape, "(..., N, K/2)", 2)
    problem.check_shufflable(name, data.shape, data.shape[-2], 2 * data.shape[-1])
    return shuffle_weight_op(data.detach())


@torch.library.custom_op(add_op_namespace_prefix("e8m0_shuffle"), mutates_args=())
def shuffle_scales_op(scales: Tensor) -> Tensor:
    return layouts.shuffle_scales(scales.view(torch.uint8)).view(scales.dtype)


@shuffle_scales_op.register_fake
def _(scales: Tensor) -> Tensor:
    return scales.new_empty(layouts.shuffled_scales_shape(*scales.shape))


def shuffle_scales(name: str, scales: Tensor) -> Tensor:
    checks.dtype(f"{name}'s dtype", scales.dtype, checks.SCALES)
    checks.rank(name, scales.shape, "(rows, K/32)", 2, 2)
    return shuffle_scales_op(scales.detach())
