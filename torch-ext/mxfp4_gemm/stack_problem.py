"""Checks and describes a call whose weights are a stack: `grouped_matmul` and `batched_gemm_a16wfp4`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from . import checks, overlap, problem
from .checks import Info
from .format import BLOCK
from .problem import Epilogue, Layout, MatmulOptions, Operand, Problem, Stack, operand


class BatchedOptions(NamedTuple):
    dtype: torch.dtype
    hints: tuple[int, ...]
    transpose_bm: bool
    prequant: bool


def _in_stack(matrix: Operand, stride: int) -> Operand:
    return matrix._replace(layout=matrix.layout._replace(matrix_stride=stride))


def _stacked(name: str, view: Info) -> Operand:
    return _in_stack(operand(name, view), view.strides[0])


def check_rows(x: Sequence[int], n: int, k: int) -> None:
    if len(x) != 2 or x[1] != k:
        raise ValueError(f"x has shape {tuple(x)}; expected (M, {k}), as each expert's weight is {(n, k)}")


def describe_grouped(
    options: MatmulOptions, x: Info, data: Info, scales: Info, offsets: Info, bias: Info | None, out: Info | None
) -> Problem:
    experts, (_, n, k, *_) = data.shape[0], options.facts
    named = {"weight": data, "x": x, "offsets": offsets, "bias": bias}
    checks.same_device({name: view.device for name, view in named.items() if view is not None})
    check_rows(x.shape, n, k)
    checks.dtype("offsets' dtype", offsets.dtype, (torch.int32,))
    if tuple(offsets.shape) != (experts,):
        cause = ". Leave out the leading 0" if tuple(offsets.shape) == (experts + 1,) else ""
        raise ValueError(f"offsets has shape {tuple(offsets.shape)}; expected ({experts},), each expert's end{cause}")
    dense = problem.describe_matmul(options, x, data, scales, None, out)
    epilogue = dense.epilogue
    if bias is not None:
        checks.dtype("bias's dtype", bias.dtype, checks.FLOATS)
        if tuple(bias.shape) != (experts, n):
            raise ValueError(f"bias has shape {tuple(bias.shape)}; expected {(experts, n)}, a row for each expert")
        layout = Layout(0, bias.strides[1], matrix_stride=bias.strides[0])
        epilogue = epilogue._replace(bias=operand("bias", bias, layout))
    return Problem(
        dense.m, n, k, dense.mode, dense.x, None, _in_stack(dense.w, data.strides[0]),
        _in_stack(dense.w_scales, scales.strides[0]), epilogue, facts=options.facts,
        stack=Stack(experts, operand("offsets", offsets, Layout(0, offsets.strides[0]))),
    )  # fmt: skip


def batched_shape(x: Sequence[int], w: Sequence[int], transpose_bm: bool) -> tuple[int, int, int]:
    """The result's shape, from shapes that may be symbolic."""
    checks.rank("x", x, "(B, M, K)", 3, 3)
    checks.rank("w", w, "(B, N, K/2)", 3, 3)
    return (x[1], x[0], w[1]) if transpose_bm else (x[0], x[1], w[1])


def describe_batched(
    options: BatchedOptions, shape: Sequence[int], rows: Info, w: Info, scales: Info, y_scale: Info | None, y: Info
) -> Problem:
    """`rows` is x, whose `shape` is (B, M, K), as one matrix."""
    named = {"x": rows, "w": w, "w_scales": scales, "y_scale": y_scale, "y": y}
    checks.same_device({name: view.device for name, view in named.items() if view is not None})
    (batch, m, k), n = shape, w.shape[1]
    checks.dtype("x's dtype", rows.dtype, checks.HALVES)
    checks.whole_blocks("x", shape, k)
    checks.dtype("w's dtype", w.dtype, checks.DATA)
    if (w.shape[0], w.shape[2]) != (batch, k // 2):
        raise ValueError(f"w has shape {tuple(w.shape)}; expected ({batch}, N, {k // 2}), as x is {tuple(shape)}")
    checks.dtype("w_scales's dtype", scales.dtype, checks.SCALES)
    checks.plain_scales("w_scales", scales.shape, (batch, n, k // BLOCK))
    divisor = None
    if y_scale is not None:
        checks.dtype("y_scale's dtype", y_scale.dtype, checks.FLOATS)
        if y_scale.extent != 1 or any(size != 1 for size in y_scale.shape):
            raise ValueError(f"y_scale has shape {tuple(y_scale.shape)}; expected one element")
        divisor = operand("y_scale", y_scale, Layout(0, 0))

    checks.dtype("y's dtype", y.dtype, checks.FLOATS)
    batch_axis, row_axis = (1, 0) if options.transpose_bm else (0, 1)
    if len(y.shape) != 3 or y.shape[batch_axis] != batch or y.shape[row_axis] < m or y.shape[2] != n:
        expected = batched_shape(shape, w.shape, options.transpose_bm)
        raise ValueError(f"y has shape {tuple(y.shape)}; expected {expected}, or more than {m} rows")
    overlap.check_distinct("y", y)
    result = operand("y", y, Layout(y.strides[row_axis], y.strides[2], matrix_stride=y.strides[batch_axis]))
    return Problem(
        batch * m, n, k, "w4a4" if options.prequant else "weight_only", operand("x", rows), None, _stacked("w", w),
        _stacked("w_scales", scales), Epilogue(result), options.hints, stack=Stack(batch, None, divisor),
    )  # fmt: skip
