"""`grouped_matmul`: each expert's rows of x times its own matrix of a prepared stack."""

from typing import Any

import torch

from ..runtime import prepare
from ..runtime.dispatch import Op
from ..runtime.prepare import Call
from ..spec import checks, problem, routing
from ..spec.activations import ACTIVATIONS
from ..spec.checks import Info
from ..spec.options import Options
from ..spec.problem import Epilogue, Input, Problem, Stack, dense, operand
from .matmul import NAMES, check_operands, checked_options, needs_v2
from .weight import Weight

Tensor = torch.Tensor


def grouped_matmul(
    x: Tensor,
    weight: Weight,
    offsets: Tensor,
    *,
    quantize_input: bool | str = False,
    bias: Tensor | None = None,
    activation: str | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    input_rounding: str = "even",
    batch_invariant: bool = False,
) -> Tensor:
    """`matmul` of each expert's rows of x (M, K) and its own matrix of `weight` (E, N, K), as any of its products.

    The rows are sorted by expert, and `offsets`, int32 (E,) on x's device, holds where each expert's end. Experts may
    be empty. Rows past the last offset come back as zeros. An offset counts as at least the one before it and at
    most M. `bias` is (E, N). Without `out`, x and `bias` get gradients.
    """
    check_operands(x, weight, bias, out)
    checks.tensor("offsets", offsets)
    if weight._data.dim() != 3:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; expected (E, N, K). matmul takes one matrix")
    options = checked_options(
        weight._info, x.dtype, out, quantize_input, input_rounding, activation, dtype, batch_invariant
    )
    return _op(options)(options, x, weight._data, weight._scales, offsets, bias, out=out)


def _op(options: Options) -> Op:
    return GROUPED_V2 if needs_v2(options) or options.batch_invariant else GROUPED


def _result_shape(options: Options, x: Info | Tensor) -> tuple[int, int]:
    n, k = options.facts.n, options.facts.k
    if len(x.shape) != 2 or x.shape[1] != k:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected (M, {k}), as each expert's weight is {(n, k)}")
    return x.shape[0], n


def describe(
    options: Options, x: Info, w: Info, w_scales: Info, offsets: Info, bias: Info | None, y: Info | None
) -> Call:
    experts, (m, n) = w.shape[0], _result_shape(options, x)
    checks.exact_shape("out", y, (m, n))
    checks.dtype("offsets' dtype", offsets.dtype, (torch.int32,))
    cause = ". Leave out the leading 0" * (tuple(offsets.shape) == (experts + 1,))
    checks.exact_shape("offsets", offsets, (experts,), f", each expert's end{cause}")
    work = Problem(
        m=m,
        x=problem.chosen_input(x, options.facts.k, None, options),
        **problem.prepared_weight(options.facts, w, w_scales),
        epilogue=Epilogue(
            y=problem.output("out", y, options.dtype, m, n),
            bias=problem.stacked_bias("bias", bias, experts, n),
            activation=options.activation,
        ),
        stack=Stack(matrices=experts, offsets=operand("offsets", offsets)),
        batch_invariant=options.batch_invariant,
    )
    return Call(work=work, shape=(m, n), names=NAMES)


def _run(
    options: Options, x: Tensor, data: Tensor, scales: Tensor, offsets: Tensor, bias: Any, out: Any = None
) -> Tensor:
    tensors = {"x": x, "w": data, "w_scales": scales, "offsets": offsets, "bias": bias, "y": out}
    return prepare.execute(describe, options, tensors)


def _fake(options: Options, x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(_result_shape(options, x), dtype=options.dtype)


def _describe_gradient(options: Options, x: Info, w: Info, w_scales: Info, offsets: Info, y: None) -> Call:
    n, k = options.facts.n, options.facts.k
    checks.dtype("gradient's dtype", x.dtype, checks.FLOATS)
    checks.exact_shape("gradient", x, (*x.shape[:1], n))
    checks.dtype("offsets' dtype", offsets.dtype, (torch.int32,))
    checks.exact_shape("offsets", offsets, w.shape[:1])
    weight = problem.prepared_weight(options.facts, w, w_scales)
    weight.update(n=k, k=n)
    work = Problem(
        m=x.shape[0],
        x=Input(values=operand("x", x)),
        **weight,
        epilogue=Epilogue(y=dense("y", torch.float32, x.shape[0], k)),
        stack=Stack(matrices=w.shape[0], offsets=operand("offsets", offsets)),
        transposed=True,
    )
    return Call(work=work, shape=(work.m, k), names={**NAMES, "x": "gradient"})


def _run_gradient(options: Options, gradient: Tensor, data: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    tensors = {"x": gradient, "w": data, "w_scales": scales, "offsets": offsets, "y": None}
    return prepare.execute(_describe_gradient, options._replace(dtype=torch.float32), tensors)


def input_gradient(options: Options, gradient: Tensor, x_dtype: torch.dtype, *weight_and_offsets: Tensor) -> Tensor:
    """Each expert's rows of `gradient` times its weights, in fp32. Quantising x counts as the identity."""
    wide = gradient.to(torch.bfloat16 if x_dtype == torch.bfloat16 else torch.float32)
    return INPUT_GRADIENT(options, wide, *weight_and_offsets)


def bias_gradient(gradient: Tensor, offsets: Tensor) -> Tensor:
    """The sum of each expert's rows, in fp32. `index_put` adds in a fixed order, which `index_add` does not."""
    sums = gradient.new_zeros((len(offsets) + 1, gradient.shape[1]), dtype=torch.float32)
    return sums.index_put((routing.owners(offsets, gradient.shape[0]),), gradient.float(), accumulate=True)[:-1]


def _save(ctx: Any, options: Options, x: Tensor, *others: Any) -> None:
    ctx.options, ctx.x_dtype = options, x.dtype
    ctx.save_for_backward(x if options.activation else None, *others)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    options, (x, data, scales, offsets, bias) = ctx.options, ctx.saved_tensors
    if options.activation:
        sums = _op(options)(options._replace(dtype=torch.float32, activation=None), x, data, scales, offsets, bias)
        (gradient,) = torch.func.vjp(ACTIVATIONS[options.activation], sums)[1](gradient.float())
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = input_gradient(options, gradient, ctx.x_dtype, data, scales, offsets).to(ctx.x_dtype)
    if bias is not None and ctx.needs_input_grad[4]:
        of_bias = bias_gradient(gradient, offsets).to(bias.dtype)
    return of_x, None, None, None, of_bias


def _register(name: str, choices: str) -> Op:
    operands = "Tensor x, Tensor data, Tensor scales, Tensor offsets, Tensor? bias, SymInt[] facts"
    op = Op(
        name,
        schema=f"({operands}, ScalarType dtype, {choices}) -> Tensor",
        out_schema=f"(Tensor(a0!) out, {operands}, {choices}) -> ()",
        run=_run,
        fake=_fake,
        describe=describe,
    )
    op.register_autograd(_backward, _save)
    return op


_CHOICES = "bool quantize_input, str? activation"
GROUPED = _register("grouped_matmul", _CHOICES)
GROUPED_V2 = _register("grouped_matmul_v2", f"{_CHOICES}, bool fp8, str rounding, bool batch_invariant")
INPUT_GRADIENT = Op(
    "grouped_matmul_input_gradient",
    schema="(Tensor gradient, Tensor data, Tensor scales, Tensor offsets, SymInt[] facts) -> Tensor",
    run=_run_gradient,
    fake=lambda options, gradient, *others: gradient.new_empty(
        (gradient.shape[0], options.facts.k), dtype=torch.float32
    ),
    describe=_describe_gradient,
)
