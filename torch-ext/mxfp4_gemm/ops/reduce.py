"""`splitk_reduce`: finishes a GEMM whose K was split."""

from typing import Any

import torch

from ..runtime import prepare
from ..runtime.dispatch import Op
from ..runtime.prepare import Call, Pass
from ..spec import checks, problem
from ..spec.activations import ACTIVATIONS
from ..spec.checks import Info
from ..spec.options import Options
from ..spec.problem import Epilogue

Tensor = torch.Tensor


def splitk_reduce(
    partials: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
) -> Tensor:
    """Finishes what `skip_reduce=True` returned: partials (splits, M, N), or a result (M, N) that wasn't split.

    It sums in split order, adds `bias` (any shape that broadcasts to (M, N)), applies `activation` ("relu",
    "relu6", "gelu", "gelu_tanh" or "silu") and casts once. A given `out` is written and returned, in its own dtype.
    """
    checks.tensor("partials", partials)
    checks.optional_tensor("bias", bias)
    if activation is not None:
        checks.choice("activation", activation, ACTIVATIONS)
    return REDUCE(Options(dtype=checks.result_dtype(dtype, "out", out), activation=activation), partials, bias, out=out)


def _result_shape(partials: Info | Tensor) -> tuple[int, int]:
    checks.rank("partials", partials.shape, "(splits, M, N), or a finished (M, N)", 2, 3)
    checks.dtype("partials' dtype", partials.dtype, checks.FLOATS)
    return partials.shape[-2], partials.shape[-1]


def describe(options: Options, partials: Info, bias: Info | None, y: Info | None) -> Call:
    m, n = _result_shape(partials)
    checks.exact_shape("out", y, (m, n))
    epilogue = Epilogue(
        y=problem.output("out", y, options.dtype, m, n),
        bias=problem.broadcast_bias(bias, m, n),
        activation=options.activation,
    )
    splits = (1, *partials.shape)[-3]
    arguments = dict(partials=problem.operand("partials", partials), splits=splits, m=m, n=n, epilogue=epilogue)
    return Call(work=Pass("reduce", arguments) if m and n else None, shape=(m, n), names={"y": "out"})


def _run(options: Options, partials: Tensor, bias: Any, out: Any = None) -> Tensor:
    return prepare.execute(describe, options, {"partials": partials, "bias": bias, "y": out})


REDUCE = Op(
    "splitk_reduce",
    schema="(Tensor partials, Tensor? bias, str? activation, ScalarType dtype) -> Tensor",
    out_schema="(Tensor(a0!) out, Tensor partials, Tensor? bias, str? activation) -> ()",
    run=_run,
    fake=lambda options, partials, bias: partials.new_empty(_result_shape(partials), dtype=options.dtype),
    describe=describe,
)
