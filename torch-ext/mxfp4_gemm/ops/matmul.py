"""`matmul`: x times one prepared weight, with its gradient. It is the fastest way to use the package."""

from typing import Any

import torch

from ..formats import prepared
from ..formats.mxfp4 import BLOCK
from ..formats.prepared import WeightInfo
from ..formats.sizes import cdiv, round_up, rows_of
from ..runtime import prepare
from ..runtime.dispatch import Op, is_eager
from ..runtime.prepare import Call, Prepared
from ..spec import aliasing, checks, problem
from ..spec.activations import ACTIVATIONS
from ..spec.checks import Info, fields
from ..spec.options import Options
from ..spec.problem import Epilogue, Problem
from .quantize import as_rows, dequantize
from .weight import Weight, check_weight

Tensor = torch.Tensor
NAMES = {"w": "weight", "w_scales": "the weight's scales", "y": "out"}
_KEYS = ("x", "w", "w_scales", "bias", "y")
_BACKWARD_CHUNK = 1 << 24  # weights that are dequantised at a time, and elements of their product


def matmul(
    x: Tensor,
    weight: Weight,
    *,
    quantize_input: bool = False,
    bias: Tensor | None = None,
    activation: str | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """`activation(x @ weight.T + bias)` for bf16 or fp16 x (..., K): weight-only, or W4A4 with `quantize_input`.

    The result is cast once, to `dtype` (default: x's). A given `out` is written and returned, in its own dtype.
    `activation` is "relu", "relu6", "gelu", "gelu_tanh" or "silu". With `batch_invariant`, a row's result has the
    same bits whatever the other rows are and however many. Without `out`, x and `bias` get gradients.
    """
    choices = quantize_input, activation, dtype, batch_invariant
    if out is None and type(weight) is Weight and is_eager(x, bias) and weight._signature:
        y = shortcut(x, weight._data, weight._scales, weight._signature, bias, *choices)
        if y is not None:
            return y
    check_operands(x, weight, bias, out)
    if weight._data.dim() != 2:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; expected (N, K). grouped_matmul takes a stack")
    return MATMUL(checked_options(weight._info, x.dtype, out, *choices), x, weight._data, weight._scales, bias, out=out)


def shortcut(
    x: Tensor, data: Tensor, scales: Tensor, signature: Any, bias: Tensor | None, *choices: Any
) -> Tensor | None:
    """The most common call in the least host time: one look-up, then the launches.

    The call is eager and has no `out`. None leaves it, and its errors, to the full path.
    """
    try:
        if not x.is_contiguous():
            return None
        call = prepare.remember(_prepare_shortcut, signature, fields(x), fields(bias), *choices)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None
    y = torch.empty(*call.shape, dtype=call.dtype, device=call.device)
    call.run({"x": x, "w": data, "w_scales": scales, "bias": bias, "y": y})
    return y


def _prepare_shortcut(signature: Any, x_fields: Any, bias: Any, *choices: Any) -> Prepared:
    (info, data, scales), x = signature, Info(*x_fields)
    options = checked_options(info, x.dtype, None, *choices)
    shape, m = _result_shape(info, x, bias and Info(*bias), None), rows_of(x.shape)

    def make() -> Prepared:
        rows = x._replace(shape=(m, info.k), strides=(info.k, 1))  # x is contiguous, whatever strides it has
        return prepare.prepare(describe, options, _KEYS, rows, data, scales, bias, None)._replace(shape=shape)

    if not m or (bias and rows_of(Info(*bias).shape) != 1):  # such a bias fits one M
        return make()
    return prepare.for_size_class((options, data, scales, bias, x.dtype, x.device, x.misalignment), m, shape, make)


def check_operands(x: object, weight: object, bias: object, out: object) -> None:
    checks.tensor("x", x)
    check_weight("weight", weight)
    checks.optional_tensor("bias", bias)
    checks.optional_tensor("out", out)


def checked_options(
    info: WeightInfo,
    x_dtype: torch.dtype,
    out: Tensor | None,
    quantize_input: bool,
    activation: str | None,
    dtype: torch.dtype | None,
    batch_invariant: bool,
) -> Options:
    if activation is not None:
        checks.choice("activation", activation, ACTIVATIONS)
    if dtype is not None:
        checks.dtype("dtype", dtype, checks.FLOATS)
    return Options(
        facts=info,
        dtype=(dtype or x_dtype) if out is None else out.dtype,
        quantize_input=checks.flag("quantize_input", quantize_input),
        activation=activation,
        batch_invariant=checks.flag("batch_invariant", batch_invariant),
    )


def _result_shape(info: WeightInfo, x: Info | Tensor, bias: Info | Tensor | None, y: Any) -> tuple[int, ...]:
    if not x.shape or x.shape[-1] != info.k:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected (..., {info.k}), as the weight is {(info.n, info.k)}")
    if len(x.shape) != 2 and bias is not None and rows_of(bias.shape) != 1:
        raise ValueError(f"bias has shape {tuple(bias.shape)}; expected ({info.n},), as x is not a matrix")
    checks.exact_shape("out", y, (*x.shape[:-1], info.n))
    return *x.shape[:-1], info.n


def describe(options: Options, x: Info, w: Info, w_scales: Info, bias: Info | None, y: Info | None) -> Call:
    """x is a matrix, or it is contiguous and there is no y."""
    shape, m, n = _result_shape(options.facts, x, bias, y), rows_of(x.shape), options.facts.n
    rows = x if len(shape) == 2 else x._replace(shape=(m, x.shape[-1]), strides=(x.shape[-1], 1))
    work = Problem(
        m=m,
        x=problem.float_input(rows, options.quantize_input),
        **problem.prepared_weight(options.facts, w, w_scales),
        epilogue=Epilogue(
            y=problem.output("out", y, options.dtype, m, n),
            bias=problem.broadcast_bias(bias, m, n),
            activation=options.activation,
        ),
        batch_invariant=options.batch_invariant,
    )
    return Call(work=work, shape=shape, names=NAMES)


def _run(
    options: Options, x: Tensor, data: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor | None = None
) -> Tensor:
    if x.dim() == 2 or (out is None and x.is_contiguous()):
        return prepare.execute(describe, options, dict(zip(_KEYS, (x, data, scales, bias, out), strict=True)))
    # Strides may allow no view of x or of `out` as a matrix. Then `as_rows` copies.
    shape = _result_shape(options.facts, x, bias, out)
    if out is None:
        return _run(options, as_rows(x), data, scales, bias).view(shape)
    aliasing.check_output("out", out, {"x": x, "bias": bias})
    rows = _run(options, as_rows(x), data, scales, bias, as_rows(out))
    return out if rows.data_ptr() == out.data_ptr() else out.copy_(rows.view(shape))


def _fake(options: Options, x: Tensor, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], options.facts.n), dtype=options.dtype)


def _input_gradient(options: Options, gradient: Tensor, data: Tensor, scales: Tensor) -> Tensor:
    """gradient @ W, for a bf16 or fp32 gradient, with a few columns of W dequantised at a time."""
    result = _empty_gradient(options, gradient, data, scales)
    if prepared.LAYOUTS[options.facts.layout] is not prepared.PLAIN:
        data, scales = prepared.unpack(data, scales, options.facts)
    rows, result_rows = as_rows(gradient), as_rows(result)
    step = round_up(cdiv(_BACKWARD_CHUNK, max(options.facts.n, 1)), BLOCK)
    height = cdiv(_BACKWARD_CHUNK, max(min(step, options.facts.k), 1))
    with torch.autocast(gradient.device.type, enabled=False):
        for start in range(0, options.facts.k, step):
            stop = start + step
            columns = data[:, start // 2 : stop // 2], scales[:, start // BLOCK : stop // BLOCK]
            values = dequantize(*columns, gradient.dtype)
            for first in range(0, len(rows), height):
                result_rows[first : first + height, start:stop] = rows[first : first + height] @ values
    return result


def _empty_gradient(options: Options, gradient: Tensor, data: Tensor, scales: Tensor) -> Tensor:
    checks.dtype("gradient's dtype", gradient.dtype, checks.FLOATS)
    checks.same_device({"gradient": gradient.device, NAMES["w"]: data.device, NAMES["w_scales"]: scales.device})
    checks.exact_shape("gradient", gradient, (*gradient.shape[:-1], options.facts.n))
    return gradient.new_empty((*gradient.shape[:-1], options.facts.k))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options, x, data, scales, bias = MATMUL.unflatten(inputs)
    ctx.x_dtype = x.dtype
    ctx.save_for_backward(x if ctx.options.activation else None, data, scales, bias)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Quantising x counts as the identity: the straight-through estimate."""
    options, (x, data, scales, bias) = ctx.options, ctx.saved_tensors
    if options.activation:
        sums = MATMUL(options._replace(dtype=torch.float32, activation=None), x, data, scales, bias)
        (gradient,) = torch.func.vjp(ACTIVATIONS[options.activation], sums)[1](gradient.float())
    x_gradient = bias_gradient = None
    if ctx.needs_input_grad[0]:
        # The weights may not fit fp16.
        wide = gradient.to(torch.bfloat16 if ctx.x_dtype == torch.bfloat16 else torch.float32)
        x_gradient = INPUT_GRADIENT(options, wide, data, scales).to(ctx.x_dtype)
    if bias is not None and ctx.needs_input_grad[3]:
        bias_gradient = as_rows(gradient.float()).sum_to_size(bias.shape).to(bias.dtype)
    return x_gradient, None, None, bias_gradient, None, None, None, None, None


_OPERANDS = "Tensor x, Tensor data, Tensor scales, Tensor? bias, SymInt[] facts"
_CHOICES = "bool quantize_input, str? activation, bool batch_invariant"
MATMUL = Op(
    "matmul",
    schema=f"({_OPERANDS}, ScalarType dtype, {_CHOICES}) -> Tensor",
    out_schema=f"(Tensor(a0!) out, {_OPERANDS}, {_CHOICES}) -> ()",
    run=_run,
    fake=_fake,
    describe=describe,
)
MATMUL.register_autograd(_backward, _save)
INPUT_GRADIENT = Op(
    "matmul_input_gradient",
    schema="(Tensor gradient, Tensor data, Tensor scales, SymInt[] facts) -> Tensor",
    run=_input_gradient,
    fake=_empty_gradient,
)
