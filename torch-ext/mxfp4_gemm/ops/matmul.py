"""`matmul`: x times one prepared weight, with its gradient. It is the fastest way to use the package."""

from collections.abc import Callable
from typing import Any

import torch

from ..formats import prepared
from ..formats.mxfp4 import BLOCK
from ..formats.prepared import WeightInfo
from ..formats.sizes import cdiv, round_up, rows_of
from ..runtime import compat, prepare
from ..runtime.dispatch import Op, is_eager
from ..runtime.prepare import Call, Runner
from ..spec import aliasing, checks, problem
from ..spec.activations import ACTIVATIONS
from ..spec.checks import Info, fields
from ..spec.options import Options
from ..spec.problem import Epilogue, Problem
from .quantize import as_rows, dequantize
from .weight import Signature, Weight, check_weight

Tensor = torch.Tensor
NAMES = {"w": "weight", "w_scales": "the weight's scales", "y": "out"}
_KEYS = ("x", "w", "w_scales", "bias", "rotation", "y")
_BACKWARD_CHUNK = 1 << 24  # weights that are dequantised at a time, and elements of their product


def matmul(
    x: Tensor,
    weight: Weight,
    *,
    quantize_input: bool | str = False,
    bias: Tensor | None = None,
    activation: str | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    input_rounding: str = "even",
    rotation: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias)` for bf16 or fp16 x (..., K).

    `quantize_input` is False for weight-only, "fp8" for W4A8, or True for W4A4, whose scales `input_rounding` chooses.
    Before that, each run of B columns of x is multiplied by `rotation` (B, B), if there is one.
    The result is cast once, to `dtype` (default: x's). A given `out` is written and returned, in its own dtype.
    `activation` is "relu", "relu6", "gelu", "gelu_tanh" or "silu". With `batch_invariant`, a row's result has the
    same bits whatever the other rows are and however many. Without `out`, x, `bias` and `rotation` get gradients.
    """
    choices = quantize_input, input_rounding, activation, dtype, batch_invariant
    if out is None and type(weight) is Weight and is_eager(x, bias, rotation) and weight._signature:
        y = shortcut(x, weight._data, weight._scales, weight._signature, bias, rotation, *choices)
        if y is not None:
            return y
    check_operands(x, weight, bias, out)
    checks.optional_tensor("rotation", rotation)
    if weight._data.dim() != 2:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; expected (N, K). grouped_matmul takes a stack")
    options = checked_options(weight._info, x.dtype, out, *choices)
    return _op(options, rotation)(options, x, weight._data, weight._scales, bias, rotation, out=out)


def _op(options: Options, rotation: Tensor | None) -> Op:
    return MATMUL_V2 if needs_v2(options) or rotation is not None else MATMUL


def needs_v2(options: Options) -> bool:
    """Exported programs name an op's arguments, so a schema never changes. What the first lacks takes a second op."""
    return options.fp8 or options.rounding != "even"


def shortcut(
    x: Tensor, data: Tensor, scales: Tensor, signature: Signature, bias: Any, rotation: Any, *choices: Any
) -> Tensor | None:
    """The most common call in the least host time: one look-up, then the launches.

    The call is eager and has no `out`. None leaves it, and its errors, to the full path.
    """
    try:
        if not x.is_contiguous():
            return None
        run, new = prepare.remember(_prepare_shortcut, signature, fields(x), fields(bias), fields(rotation), *choices)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None
    y = new()
    run({"x": x, "w": data, "w_scales": scales, "bias": bias, "rotation": rotation, "y": y})
    return y


def _prepare_shortcut(
    signature: Signature, x_fields: Any, bias: Any, rotation: Any, *choices: Any
) -> tuple[Runner, Callable[[], Tensor]]:
    """What computes the result, and what allocates it."""
    info, data, scales, x = signature.info, signature.data, signature.scales, Info(*x_fields)
    options = checked_options(info, x.dtype, None, *choices)
    shape, m = _result_shape(info, x, bias and Info(*bias), None), rows_of(x.shape)

    def make() -> Runner:
        rows = x._replace(shape=(m, info.k), strides=(info.k, 1))  # x is contiguous, whatever strides it has
        return prepare.prepare(describe, options, _KEYS, rows, data, scales, bias, rotation, None).run

    key = options, data, scales, bias, rotation, x.dtype, x.device, x.misalignment
    fits_one_m = not m or (bias and rows_of(Info(*bias).shape) != 1)
    run = make() if fits_one_m else prepare.for_size_class(key, m, make)
    return run, compat.tensor_maker(shape, options.dtype, x.device)


def check_operands(x: object, weight: object, bias: object, out: object) -> None:
    checks.tensor("x", x)
    check_weight("weight", weight)
    checks.optional_tensor("bias", bias)
    checks.optional_tensor("out", out)


def checked_options(
    info: WeightInfo,
    x_dtype: torch.dtype,
    out: Tensor | None,
    quantize_input: bool | str,
    input_rounding: str,
    activation: str | None,
    dtype: torch.dtype | None,
    batch_invariant: bool,
) -> Options:
    if activation is not None:
        checks.choice("activation", activation, ACTIVATIONS)
    if dtype is not None:
        checks.dtype("dtype", dtype, checks.FLOATS)
    product = checks.product(quantize_input, input_rounding)
    return Options(
        facts=info,
        dtype=(dtype or x_dtype) if out is None else out.dtype,
        quantize_input=bool(product),
        fp8=product == checks.FP8,
        rounding=input_rounding,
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


def describe(
    options: Options, x: Info, w: Info, w_scales: Info, bias: Info | None, rotation: Info | None, y: Info | None
) -> Call:
    """x is a matrix, or it is contiguous and there is no y."""
    shape, m, n = _result_shape(options.facts, x, bias, y), rows_of(x.shape), options.facts.n
    rows = x if len(shape) == 2 else x._replace(shape=(m, x.shape[-1]), strides=(x.shape[-1], 1))
    work = Problem(
        m=m,
        x=problem.chosen_input(rows, options.facts.k, rotation, options),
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
    options: Options, x: Tensor, data: Tensor, scales: Tensor, bias: Any, rotation: Any, out: Tensor | None = None
) -> Tensor:
    if x.dim() == 2 or (out is None and x.is_contiguous()):
        return prepare.execute(describe, options, dict(zip(_KEYS, (x, data, scales, bias, rotation, out), strict=True)))
    # Strides may allow no view of x or of `out` as a matrix. Then `as_rows` copies.
    shape = _result_shape(options.facts, x, bias, out)
    if out is None:
        return _run(options, as_rows(x), data, scales, bias, rotation).view(shape)
    aliasing.check_output("out", out, {"x": x, "bias": bias, "rotation": rotation})
    rows = _run(options, as_rows(x), data, scales, bias, rotation, as_rows(out))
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


def _save(ctx: Any, options: Options, x: Tensor, data: Tensor, scales: Tensor, bias: Any, rotation: Any) -> None:
    ctx.options, ctx.x_dtype = options, x.dtype
    needs_x = options.activation or (rotation is not None and rotation.requires_grad)
    ctx.save_for_backward(x if needs_x else None, data, scales, bias, rotation)


def _runs(values: Tensor, rotation: Tensor) -> Tensor:
    return values.reshape(-1, len(rotation)).float()


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Quantising x counts as the identity: the straight-through estimate."""
    options, (x, data, scales, bias, rotation) = ctx.options, ctx.saved_tensors
    if options.activation:
        plain = options._replace(dtype=torch.float32, activation=None)
        sums = _op(plain, rotation)(plain, x, data, scales, bias, rotation)
        (gradient,) = torch.func.vjp(ACTIVATIONS[options.activation], sums)[1](gradient.float())
    x_gradient = bias_gradient = rotation_gradient = None
    learns_rotation = rotation is not None and ctx.needs_input_grad[4]
    if ctx.needs_input_grad[0] or learns_rotation:
        # The weights may not fit fp16.
        wide = gradient.to(torch.bfloat16 if ctx.x_dtype == torch.bfloat16 else torch.float32)
        x_gradient = INPUT_GRADIENT(options, wide, data, scales)
        if rotation is not None:
            runs = _runs(x_gradient, rotation)
            with torch.autocast(gradient.device.type, enabled=False):
                if learns_rotation:
                    rotation_gradient = (_runs(x, rotation).T @ runs).to(rotation.dtype)
                x_gradient = (runs @ rotation.float().T).view(x_gradient.shape)
        x_gradient = x_gradient.to(ctx.x_dtype)
    if bias is not None and ctx.needs_input_grad[3]:
        bias_gradient = as_rows(gradient.float()).sum_to_size(bias.shape).to(bias.dtype)
    return x_gradient, None, None, bias_gradient, rotation_gradient


def _register(name: str, tensors: str, choices: str, absent: tuple[str, ...] = ()) -> Op:
    op = Op(
        name,
        schema=f"({tensors}, SymInt[] facts, ScalarType dtype, {choices}) -> Tensor",
        out_schema=f"(Tensor(a0!) out, {tensors}, SymInt[] facts, {choices}) -> ()",
        run=_run,
        fake=_fake,
        describe=describe,
        absent=absent,
    )
    op.register_autograd(_backward, _save)
    return op


_TENSORS = "Tensor x, Tensor data, Tensor scales, Tensor? bias"
_CHOICES = "bool quantize_input, str? activation, bool batch_invariant"
MATMUL = _register("matmul", _TENSORS, _CHOICES, absent=("rotation",))
MATMUL_V2 = _register("matmul_v2", f"{_TENSORS}, Tensor? rotation", f"{_CHOICES}, bool fp8, str rounding")
INPUT_GRADIENT = Op(
    "matmul_input_gradient",
    schema="(Tensor gradient, Tensor data, Tensor scales, SymInt[] facts) -> Tensor",
    run=_input_gradient,
    fake=_empty_gradient,
)
