"""What each op does with real tensors: check the call, pick the device's backend and run it.

Checking and planning depend on no address, so they are cached by the call's shapes, strides and types.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import backends, checks, overlap, problem, runners
from .backends import cpu, tuning
from .checks import fields
from .format import BLOCK
from .layouts import shuffled_scales_shape
from .plan import Target
from .problem import Epilogue, Layout, MatmulOptions, Operand, Options
from .runners import CACHED_CALLS, Runner, Tensors


class _Gemm(NamedTuple):
    run: Runner
    result: str
    shape: tuple[int, int]
    y_bytes: int
    inputs: tuple[tuple[str, str, int], ...]  # key, the caller's name for it, byte extent


@functools.lru_cache(CACHED_CALLS)
def _prepare_gemm(target: Target | None, table: str | None, options: Options, *operands: Any) -> _Gemm:
    views = checks.infos(operands)
    task = problem.describe(options, *views)
    run, result = runners.for_gemm(task, target, table, views[0].device)
    names = (*problem.FORMS[options.form].names, "bias")
    named = zip(("x", "x_scales", "w", "w_scales", "bias"), names, views, strict=False)
    inputs = tuple((key, name, overlap.byte_extent(view)) for key, name, view in named if view is not None)
    return _Gemm(run, result, (task.m, task.n), overlap.byte_extent(views[-1]) if views[-1] else 0, inputs)


def gemm(
    options: Options,
    x: torch.Tensor,
    x_scales: torch.Tensor | None,
    w: torch.Tensor,
    w_scales: torch.Tensor,
    bias: torch.Tensor | None,
    y: torch.Tensor | None,
) -> torch.Tensor:
    device = x.device
    call = _prepare_gemm(
        backends.target_for(device), tuning.chosen(), options,
        fields(x), fields(x_scales), fields(w), fields(w_scales), fields(bias), fields(y),
    )  # fmt: skip
    tensors: dict[str, Any] = {"x": x, "x_scales": x_scales, "w": w, "w_scales": w_scales, "bias": bias, "y": y}
    if y is not None:
        for key, name, size in call.inputs:
            overlap.check_apart("y", y, call.y_bytes, name, tensors[key], size)
    elif call.result == "y":
        tensors["y"] = torch.empty(call.shape, dtype=options.dtype, device=device)
    call.run(tensors)
    return tensors[call.result]


def _matmul_shape(options: MatmulOptions, x: Sequence[int], bias: Sequence[int]) -> tuple[int, ...]:
    _, n, k = options.facts[:3]
    if not x or x[-1] != k:
        raise ValueError(f"x has shape {tuple(x)}; expected (..., {k}), as the weight is {(n, k)}")
    if len(x) != 2 and problem.rows_of(bias) != 1:
        raise ValueError(f"bias has shape {tuple(bias)}; expected ({n},), as x is not a matrix")
    return *x[:-1], n


@functools.lru_cache(CACHED_CALLS)
def prepare_matmul(
    target: Target | None, table: str | None, options: MatmulOptions, *operands: Any
) -> tuple[Runner, tuple[int, ...]]:
    """The runner and the result's shape. x is a matrix, or it is contiguous and there is no `out`."""
    x, data, scales, bias, out = checks.infos(operands)
    shape = _matmul_shape(options, x.shape, bias.shape if bias else ())
    if len(shape) != 2:
        x = x._replace(shape=(problem.rows_of(x.shape), x.shape[-1]), strides=(x.shape[-1], 1))
    run, _ = runners.for_gemm(problem.describe_matmul(options, x, data, scales, bias, out), target, table, x.device)
    return run if len(shape) == 2 else runners.on_rows(run, x.shape[0]), shape


def matmul(
    options: MatmulOptions,
    x: torch.Tensor,
    data: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor | None,
) -> torch.Tensor:
    if out is not None or not x.is_contiguous():
        shape = _matmul_shape(options, x.shape, () if bias is None else bias.shape)
        if out is not None:
            overlap.check_out(out, shape, {"x": x, "bias": bias})
        if len(shape) != 2:
            return _matmul_reshaped(options, x, data, scales, bias, out, shape)
    device = x.device
    run, shape = prepare_matmul(
        backends.target_for(device), tuning.chosen(), options,
        fields(x), fields(data), fields(scales), fields(bias), fields(out),
    )  # fmt: skip
    if out is None:
        out = torch.empty(*shape, dtype=options.dtype, device=device)
    run({"x": x, "w": data, "w_scales": scales, "bias": bias, "y": out})  # type: ignore[dict-item]
    return out


def _matmul_reshaped(
    options: MatmulOptions, x: torch.Tensor, data: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None,
    out: torch.Tensor | None, shape: tuple[int, ...],
) -> torch.Tensor:  # fmt: skip
    if out is None:
        out = torch.empty(shape, dtype=options.dtype, device=x.device)
    overlap.check_distinct("out", checks.info(out))
    rows = matmul(options, _as_rows(x), data, scales, bias, _as_rows(out))
    if rows.data_ptr() != out.data_ptr():
        out.copy_(rows.view(shape))  # its strides allow no view as a matrix
    return out


@functools.lru_cache(CACHED_CALLS)
def _prepare_pass(name: str, target: Target | None, device: torch.device, signature: Any, *arguments: Any) -> Runner:
    """`name` is a function of both `cpu` and `passes`. A runner keeps the kernels of one `signature` of its tensors."""
    if target is None:
        return functools.partial(getattr(cpu, name), *arguments)
    from .backends import passes

    return runners.program(getattr(passes, name)(target, *arguments), target, device)


def _run_pass(name: str, tensors: Tensors, size: int, *arguments: Any) -> None:
    if size:
        device = next(iter(tensors.values())).device
        signature = tuple((tensor.dtype, tensor.data_ptr() & 15) for tensor in tensors.values())
        _prepare_pass(name, backends.target_for(device), device, signature, *arguments)(tensors)


def _matrix(name: str, tensor: torch.Tensor) -> Operand:
    return problem.operand(name, checks.info(tensor))


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """(..., K) as a matrix: a view, unless the leading dimensions' strides forbid one."""
    if tensor.dtype in (*checks.DATA, *checks.SCALES):
        tensor = tensor.view(torch.uint8)
    return tensor.reshape(problem.rows_of(tensor.shape), tensor.shape[-1])


def quantize_outputs(x: torch.Tensor, shuffle: bool) -> tuple[torch.Tensor, torch.Tensor]:
    checks.dtype("x's dtype", x.dtype, checks.FLOATS)
    checks.rank("x", x.shape, "(..., K)", 1)
    *leading, k = x.shape
    checks.whole_blocks("x", x.shape, k)
    scales = shuffled_scales_shape(problem.rows_of(x.shape), k // BLOCK) if shuffle else (*leading, k // BLOCK)
    return x.new_empty((*leading, k // 2), dtype=torch.uint8), x.new_empty(scales, dtype=torch.uint8)


def quantize(x: torch.Tensor, rounding: str, shuffle: bool) -> tuple[torch.Tensor, torch.Tensor]:
    data, scales = quantize_outputs(x, shuffle)
    rows = _as_rows(x)
    tensors = {"x": rows, "x_data": _as_rows(data), "x_scales": _as_rows(scales)}
    _run_pass("quantize", tensors, x.numel(), _matrix("x", rows), *rows.shape, rounding, shuffle)
    return data, scales


def dequantize_output(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    checks.packed_pair(data, scales)
    return data.new_empty((*data.shape[:-1], 2 * data.shape[-1]), dtype=dtype)


def dequantize(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    y = dequantize_output(data, scales, dtype)
    tensors = {"x": _as_rows(data), "x_scales": _as_rows(scales), "y": _as_rows(y)}
    operands = _matrix("x", tensors["x"]), _matrix("x_scales", tensors["x_scales"])
    _run_pass("dequantize", tensors, y.numel(), *operands, *tensors["y"].shape)
    return y


def reduce_shape(partials: torch.Tensor) -> tuple[int, int]:
    checks.rank("partials", partials.shape, "(splits, M, N), or a finished (M, N)", 2, 3)
    checks.dtype("partials' dtype", partials.dtype, checks.FLOATS)
    return partials.shape[-2], partials.shape[-1]


def reduce(
    partials: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    dtype: torch.dtype,
    out: torch.Tensor | None,
) -> torch.Tensor:
    shape = reduce_shape(partials)
    tensors = {"partials": partials if partials.dim() == 3 else partials[None], "bias": bias, "out": out}
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    views = {name: checks.info(tensor) for name, tensor in given.items()}
    checks.same_device({name: view.device for name, view in views.items()})
    if out is not None:
        overlap.check_out(out, shape, {"partials": partials, "bias": bias})
    finish: Epilogue = problem.epilogue(shape, dtype, "out", views.get("out"), views.get("bias"))
    if out is None:
        out = partials.new_empty(shape, dtype=dtype)
    source = views["partials"]
    stack = problem.operand("partials", source, Layout(*source.strides[1:]))  # type: ignore[arg-type]
    arguments = stack, source.strides[0], *source.shape, finish._replace(activation=activation)
    _run_pass("reduce", given | {"y": out}, out.numel(), *arguments)
    return out
