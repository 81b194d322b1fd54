"""The op behind `batched_gemm_a16wfp4`: each matrix of x times its own plain weights."""

from typing import Any

from ..formats.mxfp4 import BLOCK
from ..runtime.dispatch import Op
from ..runtime.routine import Routine
from ..spec import aliasing, checks, problem
from ..spec.checks import Info
from ..spec.options import Options
from ..spec.problem import QUANTIZED_TO, Epilogue, Problem, Stack, Tensors, operand


def result_shape(options: Options, tensors: Tensors) -> tuple[int, int, int]:
    x, w = tensors["x"], tensors["w"]
    checks.rank("x", x.shape, "(B, M, K)", 3, 3)
    checks.rank("w", w.shape, "(B, N, K/2)", 3, 3)
    batch, m, n = x.shape[0], x.shape[1], w.shape[1]
    return (m, batch, n) if options.transpose_bm else (batch, m, n)


def _describe(
    options: Options, most: int, x: Info, w: Info, w_scales: Info, y_scale: Info | None = None, y: Info | None = None
) -> Problem:
    """x's first two dimensions can be viewed as one. Its strides and y's follow M, so each M has a plan of its own."""
    (batch, m, k), n = x.shape, w.shape[1]
    rows = problem.float_input(
        x, QUANTIZED_TO[options.quantize_input], row_stride=x.strides[1 if m > 1 else 0], matrix_stride=0
    )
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

    strides = y.strides if y and len(y.shape) == 3 else ((batch if options.transpose_bm else m) * n, n, 1)
    row_stride, matrix_stride = strides[:2] if options.transpose_bm else strides[1::-1]
    result = problem.output("y", y, options.dtype, batch * m, n)
    result = result._replace(addressing=result.addressing._replace(row_stride=row_stride, matrix_stride=matrix_stride))
    return Problem(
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


_ROUTINE = Routine(shape=result_shape, describe=_describe)


def _run(options: Options, tensors: Tensors, y: Any = None) -> Any:
    result_shape(options, tensors)
    if y is not None:
        aliasing.check_output(y, {"x": tensors["x"]}, {})
    x = tensors["x"].flatten(0, 1).view(tensors["x"].shape)  # a copy, where x's strides allow no view
    return _ROUTINE.run(options, tensors | {"x": x}, y)


BATCHED = Op.of(
    "batched_gemm",
    "(Tensor x, Tensor w, Tensor w_scales, Tensor? y_scale, ScalarType dtype, SymInt[] config, bool transpose_bm, "
    "str quantize_input) -> Tensor",
    _ROUTINE,
    run=_run,
)
