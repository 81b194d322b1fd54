"""The op behind `batched_gemm_a16wfp4`: each matrix of x times its own plain weights."""

from typing import Any

import torch

from ..formats.mxfp4 import BLOCK
from ..runtime import prepare
from ..runtime.dispatch import Op
from ..runtime.prepare import Call
from ..spec import aliasing, checks, problem
from ..spec.checks import Info
from ..spec.options import Options
from ..spec.problem import Epilogue, Problem, Stack, operand

Tensor = torch.Tensor


def _result_shape(options: Options, x: Info | Tensor, w: Info | Tensor) -> tuple[int, int, int]:
    checks.rank("x", x.shape, "(B, M, K)", 3, 3)
    checks.rank("w", w.shape, "(B, N, K/2)", 3, 3)
    batch, m, n = *x.shape[:2], w.shape[1]
    return (m, batch, n) if options.transpose_bm else (batch, m, n)


def describe(options: Options, x: Info, w: Info, w_scales: Info, y_scale: Info | None, y: Info | None) -> Call:
    """x's first two dimensions can be viewed as one."""
    shape = _result_shape(options, x, w)
    (batch, m, k), n = x.shape, w.shape[1]
    rows = problem.float_input(x, options.prequant, row_stride=x.strides[1 if m > 1 else 0], matrix_stride=0)
    checks.whole_blocks("x", x.shape, k)
    checks.dtype("w's dtype", w.dtype, checks.DATA)
    if (w.shape[0], w.shape[2]) != (batch, k // 2):
        raise ValueError(f"w has shape {tuple(w.shape)}; expected ({batch}, N, {k // 2}), as x is {tuple(x.shape)}")
    checks.dtype("w_scales's dtype", w_scales.dtype, checks.SCALES)
    checks.plain_scales("w_scales", w_scales.shape, (batch, n, k // BLOCK))
    if y_scale is not None:
        checks.dtype("y_scale's dtype", y_scale.dtype, checks.FLOATS)
        if any(size != 1 for size in y_scale.shape):
            raise ValueError(f"y_scale has shape {tuple(y_scale.shape)}; expected one element")

    y = y or Info(shape=shape, strides=(shape[1] * n, n, 1), dtype=options.dtype, device=x.device, misalignment=0)
    batch_axis, row_axis = (1, 0) if options.transpose_bm else (0, 1)
    if len(y.shape) != 3 or y.shape[batch_axis] != batch or y.shape[row_axis] < m or y.shape[2] != n:
        raise ValueError(f"y has shape {tuple(y.shape)}; expected {shape}, or more than {m} rows")
    result = problem.output("y", y, y.dtype, m, n, row_stride=y.strides[row_axis], matrix_stride=y.strides[batch_axis])
    work = Problem(
        m=batch * m,
        n=n,
        k=k,
        x=rows,
        w=operand("w", w),
        w_scales=operand("w_scales", w_scales),
        epilogue=Epilogue(y=result, divisor=y_scale and operand("y_scale", y_scale)),
        stack=Stack(matrices=batch),
        hints=options.config,
    )
    return Call(work=work, shape=shape)


def _run(options: Options, x: Tensor, w: Tensor, w_scales: Tensor, y_scale: Any, y: Any = None) -> Tensor:
    _result_shape(options, x, w)
    rows = x.flatten(0, 1)  # a copy, where x's strides allow no view
    if y is not None and rows.data_ptr() != x.data_ptr():
        aliasing.check_output("y", y, {"x": x})
    tensors = {"x": rows.view(x.shape), "w": w, "w_scales": w_scales, "y_scale": y_scale, "y": y}
    return prepare.execute(describe, options, tensors)


def _fake(options: Options, x: Tensor, w: Tensor, *others: Any) -> Tensor:
    return x.new_empty(_result_shape(options, x, w), dtype=options.dtype)


_OPERANDS = "Tensor x, Tensor w, Tensor w_scales, Tensor? y_scale"
_CHOICES = "SymInt[] config, bool transpose_bm, bool prequant"
BATCHED = Op(
    "batched_gemm",
    schema=f"({_OPERANDS}, ScalarType dtype, {_CHOICES}) -> Tensor",
    out_schema=f"(Tensor(a0!) y, {_OPERANDS}, {_CHOICES}) -> ()",
    run=_run,
    fake=_fake,
    describe=describe,
)
