"""The backend in plain torch. It works in chunks, so that its extra memory does not grow with the operands."""

import dataclasses
import functools
from collections.abc import Iterator

import torch

from ..formats import mxfp4, shuffled
from ..formats.mxfp4 import BLOCK
from ..formats.prepared import SHUFFLED
from ..formats.sizes import cdiv, round_up
from ..spec.activations import ACTIVATIONS
from ..spec.problem import Epilogue, Format, Operand, Problem, Tensors

_CHUNK = 1 << 20  # elements


def _chunks(rows: int, columns: int, elements: int = _CHUNK, most: int = 2048) -> Iterator[slice]:
    """Runs of rows that begin on a shuffled group's boundary."""
    step = round_up(min(cdiv(elements, max(columns, 1)), most), shuffled.SCALE_GROUP)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def _groups(tensor: torch.Tensor, rows: slice, group: int, columns: int) -> torch.Tensor:
    """The groups that hold `rows`, from a shuffled tensor in either of its views."""
    per_group = group * columns // tensor.shape[1]
    return tensor[rows.start // group * per_group : cdiv(rows.stop, group) * per_group]


def _expand(tensors: Tensors, data: Operand, scales: Operand, rows: slice, k: int) -> torch.Tensor:
    """Some rows of an MXFP4 matrix as fp32."""
    packed, exponents = tensors[data.name].view(torch.uint8), tensors[scales.name].view(torch.uint8)
    count = rows.stop - rows.start
    if data.addressing.layout == SHUFFLED.name:
        packed = shuffled.unshuffle_data(_groups(packed, rows, shuffled.DATA_GROUP, k // 2), count, k // 2)
    else:
        packed = packed[rows]
    if scales.addressing.layout == SHUFFLED.name:
        columns = round_up(k // BLOCK, shuffled.SCALE_COLUMN_PADDING)
        exponents = shuffled.unshuffle_scales(
            _groups(exponents, rows, shuffled.SCALE_GROUP, columns), count, k // BLOCK
        )
    else:
        exponents = exponents[rows]
    return mxfp4.dequantize(packed, exponents)


def _load_x(problem: Problem, tensors: Tensors, rows: slice) -> torch.Tensor:
    """Some rows of x as they are multiplied, in fp32."""
    x = problem.x
    if x.scales is not None:
        return _expand(tensors, x.values, x.scales, rows, problem.k)
    values = x.values.view(tensors, problem.m, problem.k)[rows]
    return mxfp4.dequantize(*mxfp4.quantize(values, x.rounding)) if x.quantize_to is Format.MXFP4 else values.float()


def _finish(total: torch.Tensor, epilogue: Epilogue, tensors: Tensors, rows: slice, columns: slice) -> None:
    def part(operand: Operand) -> torch.Tensor:
        return operand.view(tensors, rows.stop, columns.stop)[rows, columns]

    total = total * epilogue.alpha
    if epilogue.divisor is not None:
        total /= tensors[epilogue.divisor.name].float().reshape(())
    if epilogue.bias is not None:
        total += part(epilogue.bias).float() * epilogue.beta
    part(epilogue.y).copy_(ACTIVATIONS[epilogue.activation](total) if epilogue.activation else total)


def _exact_matmul(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """x @ w.T in fp32, whatever autocast and `set_float32_matmul_precision` would make of it."""
    with torch.autocast(x.device.type, enabled=False):
        if torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee"):  # type: ignore[attr-defined]
            return x @ w.T
        return (x.double() @ w.double().T).float()


def result_of(problem: Problem) -> str:
    return "partials" if problem.skip_reduce and (problem.forced_span or problem.k) < problem.k else "y"


def gemm(problem: Problem, tensors: Tensors) -> None:
    m, n, k = problem.m, problem.n, problem.k
    x = tensors["x"]
    if not k:
        return _finish(x.new_zeros((m, n), dtype=torch.float32), problem.epilogue, tensors, slice(m), slice(n))
    span = problem.forced_span or k
    parts = [slice(start, start + span) for start in range(0, k, span)]
    if keep := result_of(problem) == "partials":
        tensors["partials"] = x.new_empty((len(parts), m, n), dtype=torch.float32)
    for rows in _chunks(m if n else 0, k, 4 * _CHUNK):
        left = _load_x(problem, tensors, rows)
        for columns in _chunks(n, k):
            right = _expand(tensors, problem.w, problem.w_scales, columns, k)
            if problem.batch_invariant:
                # A library's order of summation, and an activation's vector code, may depend on the count of rows.
                for row, values in enumerate(left, rows.start):
                    product = _exact_matmul(values[None].clone(), right)
                    _finish(product, problem.epilogue, tensors, slice(row, row + 1), columns)
                continue
            products = (_exact_matmul(left[:, part], right[:, part]) for part in parts)
            if keep:
                for index, product in enumerate(products):
                    tensors["partials"][index, rows, columns] = product
            else:
                _finish(functools.reduce(torch.add, products), problem.epilogue, tensors, rows, columns)
    return None


def _experts_of_nothing(problem: Problem, ends: torch.Tensor, tensors: Tensors) -> None:
    """K or the count of experts is 0. GPUs come here too, so it reads nothing back from the device."""
    y, bias = tensors["y"].zero_(), tensors["bias"]
    if bias is not None and len(ends):
        experts = torch.searchsorted(ends, torch.arange(problem.m, device=y.device), right=True)
        addends = bias.float()[experts.clamp(max=len(ends) - 1)]
        activation = problem.epilogue.activation
        y.copy_(ACTIVATIONS[activation](addends) if activation else addends).masked_fill_(
            (experts == len(ends))[:, None], 0
        )


def stack_gemm(problem: Problem, tensors: Tensors) -> None:
    if problem.stack is None or not (problem.m and problem.n):
        return None
    (matrices, offsets), bias = problem.stack, tensors.get("bias")
    x = problem.x.values.view(tensors, problem.m, problem.k)
    if offsets is None:
        y = problem.epilogue.y.view(tensors, matrices, problem.m // matrices, problem.n)
        ends = [(index + 1) * problem.m // matrices for index in range(matrices)]
    else:
        y, bounded = tensors["y"], tensors[offsets.name].clamp(0, problem.m).cummax(0).values
        if not (problem.k and matrices):
            return _experts_of_nothing(problem, bounded, tensors)
        ends = bounded.tolist()
        y[ends[-1] :] = 0
    for index, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        own = {"x": x[start:end], "w": tensors["w"][index], "w_scales": tensors["w_scales"][index]}
        own |= {"y": y[index] if offsets is None else y[start:end], "bias": None if bias is None else bias[index]}
        gemm(dataclasses.replace(problem, m=end - start, stack=None), tensors | own)
    return None


def quantize(tensors: Tensors, x: Operand, m: int, k: int, rounding: str, shuffle: bool) -> None:
    data, out = tensors["x_data"], tensors["x_scales"]
    scales = out.new_empty((m, k // BLOCK)) if shuffle else out
    for rows in _chunks(m, k, most=_CHUNK):
        data[rows], scales[rows] = mxfp4.quantize(tensors[x.name][rows], rounding)
    if shuffle:
        out.copy_(shuffled.shuffle_scales(scales))


def dequantize(tensors: Tensors, data: Operand, scales: Operand, m: int, k: int) -> None:
    for rows in _chunks(m, k, most=_CHUNK):
        tensors["values"][rows] = _expand(tensors, data, scales, rows, k)


def reduce(tensors: Tensors, partials: Operand, splits: int, m: int, n: int, epilogue: Epilogue) -> None:
    stack = partials.view(tensors, splits, m, n)
    for rows in _chunks(m, n, most=_CHUNK):
        total = stack.new_zeros((rows.stop - rows.start, n), dtype=torch.float32)
        for part in stack:
            total += part[rows]
        _finish(total, epilogue, tensors, rows, slice(n))
