"""`splitk_reduce`: finishes a GEMM whose K was split."""

import torch

from ..runtime.dispatch import Op
from ..runtime.planning import Pass
from ..runtime.routine import Routine
from ..spec import checks, problem
from ..spec.activations import ACTIVATIONS
from ..spec.checks import Info
from ..spec.options import Options
from ..spec.problem import Epilogue, Tensors
from ..spec.rows import Rows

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
    options = Options(dtype=checks.result_dtype(dtype, "out", out), activation=activation)
    return REDUCE(options, {"x": partials, "bias": bias}, out)


def _shape(options: Options, tensors: Tensors) -> tuple[int, ...]:
    checks.rank("partials", tensors["x"].shape, "(splits, M, N), or a finished (M, N)", 2, 3)
    return tuple(tensors["x"].shape[-2:])


def _describe(options: Options, most: int, x: Info, bias: Info | None = None, y: Info | None = None) -> Pass | None:
    """The partials' stride follows M, so each M has a plan of its own."""
    checks.dtype("partials' dtype", x.dtype, checks.FLOATS)
    splits, m, n = (1, *x.shape)[-3:]
    epilogue = Epilogue(
        y=problem.output("out", y, options.dtype, m, n),
        bias=problem.broadcast_bias(bias, x, n),
        activation=options.activation,
    )
    rows = Rows(most=m, at=lambda stacked_rows: m)
    arguments = dict(partials=problem.operand("x", x), splits=splits, m=rows, n=n, epilogue=epilogue)
    return Pass("reduce", arguments) if m and n else None


REDUCE = Op.of(
    "splitk_reduce",
    "(Tensor x, Tensor? bias, str? activation, ScalarType dtype) -> Tensor",
    Routine(shape=_shape, describe=_describe, names={"x": "partials", "y": "out"}),
)
