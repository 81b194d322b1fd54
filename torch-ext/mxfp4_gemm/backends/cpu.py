"""The backend in plain torch. It works in chunks, so that its extra memory does not grow with the operands."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ..formats import fp8, mxfp4, shuffled
from ..formats.mxfp4 import BLOCK
from ..formats.prepared import SHUFFLED
from ..formats.sizes import cdiv, round_up
from ..spec.activations import ACTIVATIONS, Gate
from ..spec.problem import Epilogue, Format, Input, Operand, Problem, Tensors

_CHUNK = 1 << 20  # elements
# A longer row is cut at multiples of this, whatever the count of rows, so that a sum's order depends on K alone.
_LONGEST_ROW = 1 << 16


def slices(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def _chunks(rows: int, columns: int, elements: int = _CHUNK, most: int = 2048) -> Iterator[slice]:
    """Runs of rows that begin on a shuffled group's boundary."""
    return slices(rows, round_up(min(cdiv(elements, min(max(columns, 1), _LONGEST_ROW)), most), shuffled.SCALE_GROUP))


def _tiles(rows: int, columns: int) -> Iterator[tuple[slice, slice]]:
    return itertools.product(_chunks(rows, columns, most=_CHUNK), slices(columns, _LONGEST_ROW))


def _per(part: slice, elements: int) -> slice:
    """A run of K, counted in bytes or in blocks."""
    return slice(part.start // elements, part.stop // elements)


def _groups(tensor: torch.Tensor, group: int, width: int, rows: slice, columns: slice) -> torch.Tensor:
    """The bytes that hold these rows and columns, from a shuffled matrix of `width` columns in either of its views."""
    length = tensor.shape[1]
    groups = tensor.unflatten(0, (-1, group * width // length))[rows.start // group : cdiv(rows.stop, group)]
    start, stop = group * columns.start, group * columns.stop
    # A group may lie in several rows of the tensor, with gaps between them.
    lines = range(start // length, cdiv(stop, length))
    return torch.cat([groups[:, line, max(start - line * length, 0) : stop - line * length] for line in lines], 1)


def _expand(tensors: Tensors, data: Operand, scales: Operand, rows: slice, part: slice, k: int) -> torch.Tensor:
    """Some rows of an MXFP4 matrix, over a part of its K, as fp32."""
    packed, exponents = tensors[data.name].view(torch.uint8), tensors[scales.name].view(torch.uint8)
    count, length, blocks = rows.stop - rows.start, part.stop - part.start, _per(part, BLOCK)
    if data.addressing.layout == SHUFFLED.name:
        packed = _groups(packed, shuffled.DATA_GROUP, k // 2, rows, _per(part, 2))
        packed = shuffled.unshuffle_data(packed, count, length // 2)
    else:
        packed = packed[rows, _per(part, 2)]
    if scales.addressing.layout == SHUFFLED.name:
        width, stop = (round_up(end, shuffled.SCALE_COLUMN_PADDING) for end in (k // BLOCK, blocks.stop))
        exponents = _groups(exponents, shuffled.SCALE_GROUP, width, rows, slice(blocks.start, stop))
        exponents = shuffled.unshuffle_scales(exponents, count, length // BLOCK)
    else:
        exponents = exponents[rows, blocks]
    return mxfp4.dequantize(packed, exponents)


def _rotated(problem: Problem, tensors: Tensors, rows: slice, part: slice) -> torch.Tensor:
    """Some rows of a float x, over a part of K, after any rotation."""
    values, rotation = problem.x.values.view(tensors, problem.m, problem.k)[rows], problem.x.rotation
    if rotation is None:
        return values[:, part]
    side, start = rotation.side, part.start // rotation.side * rotation.side
    runs, matrix = values[:, start : round_up(part.stop, side)], rotation.matrix.view(tensors, side, side)
    result = runs.new_empty(runs.shape)
    for group, columns in itertools.product(groups_of_rows(problem, len(runs)), _chunks(side, side)):
        product = exact_matmul(runs[group].float().reshape(-1, side), matrix[:, columns].float().T)
        result[group].view(-1, side)[:, columns] = product
    return result[:, part.start - start : part.stop - start]


def groups_of_rows(problem: Problem, rows: int) -> Iterator[slice]:
    """A library's order of summation, and an activation's vector code, may depend on the count of rows."""
    return slices(rows, 1 if problem.batch_invariant else rows)


def _fp8_scales(problem: Problem, tensors: Tensors, rows: slice) -> torch.Tensor | None:
    if problem.x.quantize_to is not Format.FP8:
        return None
    parts = [_rotated(problem, tensors, rows, part).abs().amax(1) for part in slices(problem.k, _LONGEST_ROW)]
    return fp8.row_scales(torch.stack(parts).amax(0).float()[:, None])


def _load_x(problem: Problem, tensors: Tensors, rows: slice, part: slice, fp8_scales: Any) -> torch.Tensor:
    """Some rows of x, over a part of K, as they are multiplied, in fp32."""
    x = problem.x
    if x.scales is not None:
        return _expand(tensors, x.values, x.scales, rows, part, problem.k)
    values = _rotated(problem, tensors, rows, part)
    if fp8_scales is not None:
        return fp8.round_trip(values, fp8_scales)
    return mxfp4.dequantize(*mxfp4.quantize(values, x.rounding)) if x.quantize_to is Format.MXFP4 else values.float()


def _finish(total: torch.Tensor, epilogue: Epilogue, tensors: Tensors, rows: slice, columns: slice) -> None:
    def part(operand: Operand) -> torch.Tensor:
        return operand.view(tensors, rows.stop, columns.stop)[rows, columns]

    total = total * epilogue.alpha
    if epilogue.divisor is not None:
        total /= tensors[epilogue.divisor.name].float().reshape(())
    if epilogue.row_factors is not None:
        total *= part(epilogue.row_factors)
    if epilogue.bias is not None:
        total += part(epilogue.bias).float() * epilogue.beta
    part(epilogue.y).copy_(ACTIVATIONS[epilogue.activation](total) if epilogue.activation else total)


def exact_matmul(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """x @ w.T in fp32, whatever autocast and `set_float32_matmul_precision` would make of it."""
    with torch.autocast(x.device.type, enabled=False):
        if torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee"):  # type: ignore[attr-defined]
            return x @ w.T
        return (x.double() @ w.double().T).float()


def result_of(problem: Problem) -> str:
    return "partials" if problem.skip_reduce and (problem.forced_span or problem.k) < problem.k else "y"


def _products(problem: Problem, x: torch.Tensor, w: torch.Tensor, part: slice) -> Iterator[tuple[int, torch.Tensor]]:
    """Each split that reaches into this part of K, with its share of x @ w.T."""
    if problem.batch_invariant:  # a library's order of summation may depend on the count of rows
        yield 0, torch.cat([exact_matmul(row[None].clone(), w) for row in x])
        return
    span = problem.forced_span or problem.k
    for split in range(part.start // span, cdiv(part.stop, span)):
        share = slice(max(split * span - part.start, 0), (split + 1) * span - part.start)
        yield split, exact_matmul(x[:, share], w[:, share])


def _finish_sums(total: torch.Tensor, problem: Problem, tensors: Tensors, rows: slice, columns: slice) -> None:
    for run in groups_of_rows(problem, len(total)):
        _finish(total[run], problem.epilogue, tensors, slice(rows.start + run.start, rows.start + run.stop), columns)


def _transposed_gemm(problem: Problem, tensors: Tensors) -> None:
    """The weights are (K, N)."""
    m, n, k = problem.m, problem.n, problem.k
    x, y = problem.x.values.view(tensors, m, k), problem.epilogue.y.view(tensors, m, n)
    for rows, columns in itertools.product(_chunks(m, max(n, k), 4 * _CHUNK), slices(n, _LONGEST_ROW)):
        total = torch.zeros_like(y[rows, columns], dtype=torch.float32)
        for part in _chunks(k, n):
            weights = _expand(tensors, problem.w, problem.w_scales, part, columns, n)
            total += exact_matmul(x[rows, part].float(), weights.T)
        y[rows, columns] = total


def gemm(problem: Problem, tensors: Tensors) -> None:
    if problem.transposed:
        return _transposed_gemm(problem, tensors)
    m, n, k = problem.m, problem.n, problem.k
    x = tensors["x"]
    if not k:
        for rows, columns in _tiles(m, n):
            zeros = x.new_zeros((rows.stop - rows.start, columns.stop - columns.start), dtype=torch.float32)
            _finish(zeros, problem.epilogue, tensors, rows, columns)
        return
    if keep := result_of(problem) == "partials":
        tensors["partials"] = x.new_zeros((cdiv(k, problem.forced_span or k), m, n), dtype=torch.float32)
    totals: dict[int, torch.Tensor] = {}  # by first column, until K's last part is in them
    for rows, part in itertools.product(_chunks(m if n else 0, k, 4 * _CHUNK), slices(k, _LONGEST_ROW)):
        if not part.start:
            fp8_scales = _fp8_scales(problem, tensors, rows)
        left = _load_x(problem, tensors, rows, part, fp8_scales)
        for columns in _chunks(n, k):
            right, first = _expand(tensors, problem.w, problem.w_scales, columns, part, k), columns.start
            for split, product in _products(problem, left, right, part):
                if keep:
                    tensors["partials"][split, rows, columns] += product
                else:
                    totals[first] = totals[first] + product if first in totals else product
            if part.stop == k and not keep:
                total = totals.pop(first) if fp8_scales is None else totals.pop(first) * fp8.unfolded(fp8_scales)
                _finish_sums(total, problem, tensors, rows, columns)


def quantize(tensors: Tensors, x: Input, m: int, k: int, shuffle: bool) -> None:
    data, scales, group = tensors["y"].view(m, k // 2), tensors["x_scales"], shuffled.SCALE_GROUP
    if shuffle:
        scales = scales.fill_(mxfp4.UNIT_SCALE).view(len(scales) // group, -1)
    for rows, part in _tiles(m, k):
        data[rows, _per(part, 2)], exponents = mxfp4.quantize(x.values.view(tensors, m, k)[rows, part], x.rounding)
        if shuffle:
            padded = shuffled.shuffle_scales(exponents)
            groups = padded.view(len(padded) // group, -1)[: cdiv(len(exponents), group)]
            scales[rows.start // group :, part.start // BLOCK * group :][: len(groups), : groups.shape[1]] = groups
        else:
            scales[rows, _per(part, BLOCK)] = exponents


def dequantize(tensors: Tensors, data: Operand, scales: Operand, m: int, k: int) -> None:
    matrices = tensors | {data.name: data.view(tensors, m, k // 2)}
    for rows, part in _tiles(m, k):
        tensors["y"].view(m, k)[rows, part] = _expand(matrices, data, scales, rows, part, k)


def gate_gradient(tensors: Tensors, m: int, inner: int, gate: Gate, hidden: Input) -> None:
    for rows in _chunks(m, inner):
        with torch.enable_grad():
            values, through_gate = torch.func.vjp(gate.apply, tensors["x"][rows])[:2]
        upstream, values = tensors["upstream"][rows].float(), values.to(hidden.values.dtype)
        (tensors["y"][rows],) = through_gate(upstream * tensors["shares"][rows])
        if hidden.quantize_to is Format.FP8:
            scales = fp8.row_scales(values.abs().amax(1, keepdim=True).float())
            values = fp8.round_trip(values, scales) * fp8.unfolded(scales)
        elif hidden.quantize_to:
            values = mxfp4.dequantize(*mxfp4.quantize(values, hidden.rounding))
        tensors["share_gradients"][rows] = (upstream * values).sum(1, keepdim=True)


def reduce(tensors: Tensors, partials: Operand, splits: int, m: int, n: int, epilogue: Epilogue) -> None:
    stack = partials.view(tensors, splits, m, n)
    for rows, columns in _tiles(m, n):
        total = stack.new_zeros((rows.stop - rows.start, columns.stop - columns.start), dtype=torch.float32)
        for part in stack:
            total += part[rows, columns]
        _finish(total, epilogue, tensors, rows, columns)
