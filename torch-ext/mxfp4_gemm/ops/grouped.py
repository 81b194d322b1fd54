"""`grouped_matmul`: each expert's rows of x times its own matrix of a prepared stack."""

from typing import Any

import torch

from ..runtime import prepare
from ..runtime.dispatch import Op
from ..runtime.prepare import Call
from ..spec import checks, problem
from ..spec.checks import Info
from ..spec.options import Options
from ..spec.problem import Epilogue, Problem, Stack, operand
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
) -> Tensor:
    """`matmul` of each expert's rows of x (M, K) and its own matrix of `weight` (E, N, K), as any of its products.

    The rows are sorted by expert, and `offsets`, int32 (E,) on x's device, holds where each expert's end. Experts may
    be empty. Rows past the last offset come back as zeros. An offset counts as at least the one before it and at
    most M. `bias` is (E, N). It has no gradient.
    """
    check_operands(x, weight, bias, out)
    checks.tensor("offsets", offsets)
    if weight._data.dim() != 3:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; expected (E, N, K). matmul takes one matrix")
    options = checked_options(weight._info, x.dtype, out, quantize_input, input_rounding, activation, dtype, False)
    op = GROUPED_V2 if needs_v2(options) else GROUPED
    return op(options, x, weight._data, weight._scales, offsets, bias, out=out)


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
    checks.exact_shape("bias", bias, (experts, n), ", a row for each expert")
    if bias is not None:
        checks.dtype("bias's dtype", bias.dtype, checks.FLOATS)
    work = Problem(
        m=m,
        x=problem.chosen_input(x, options.facts.k, None, options),
        **problem.prepared_weight(options.facts, w, w_scales),
        epilogue=Epilogue(
            y=problem.output("out", y, options.dtype, m, n),
            bias=bias and operand("bias", bias, row_stride=0, matrix_stride=bias.strides[0]),
            activation=options.activation,
        ),
        stack=Stack(matrices=experts, offsets=operand("offsets", offsets)),
    )
    return Call(work=work, shape=(m, n), names=NAMES)


def _run(
    options: Options, x: Tensor, data: Tensor, scales: Tensor, offsets: Tensor, bias: Any, out: Any = None
) -> Tensor:
    tensors = {"x": x, "w": data, "w_scales": scales, "offsets": offsets, "bias": bias, "y": out}
    return prepare.execute(describe, options, tensors)


def _fake(options: Options, x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(_result_shape(options, x), dtype=options.dtype)


def _register(name: str, choices: str) -> Op:
    operands = "Tensor x, Tensor data, Tensor scales, Tensor offsets, Tensor? bias, SymInt[] facts"
    return Op(
        name,
        schema=f"({operands}, ScalarType dtype, {choices}) -> Tensor",
        out_schema=f"(Tensor(a0!) out, {operands}, {choices}) -> ()",
        run=_run,
        fake=_fake,
        describe=describe,
    )


_CHOICES = "bool quantize_input, str? activation"
GROUPED = _register("grouped_matmul", _CHOICES)
GROUPED_V2 = _register("grouped_matmul_v2", f"{_CHOICES}, bool fp8, str rounding")
