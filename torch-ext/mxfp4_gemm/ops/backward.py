"""What the backward passes share: a gradient times the weights, and its sums for each expert."""

from typing import Any

import torch

from ..formats import prepared
from ..formats.mxfp4 import BLOCK
from ..formats.sizes import cdiv, round_up
from ..runtime.dispatch import Op
from ..runtime.routine import Routine, as_rows
from ..spec import checks, problem, routing
from ..spec.checks import Info
from ..spec.options import Options
from ..spec.problem import Epilogue, Input, Problem, Tensors, operand
from .quantize import dequantize
from .weight import NAMES

Tensor = torch.Tensor
_CHUNK = 1 << 24  # weights that are dequantised at a time, and elements of their product


def input_gradient(options: Options, gradient: Tensor, x_dtype: torch.dtype, product: Tensors) -> Tensor:
    """gradient @ W, from the tensors of a product. With offsets, each expert's rows times its own weights, in fp32."""
    wide = gradient.to(torch.bfloat16 if x_dtype == torch.bfloat16 else torch.float32)  # the weights may not fit fp16
    tensors = {"x": wide} | {key: product[key] for key in ("w", "w_scales", "offsets") if key in product}
    return (_GROUPED if "offsets" in product else _DENSE)(Options(kind=options.kind, dtype=torch.float32), tensors)


def by_expert(gradient: Tensor, offsets: Tensor) -> Tensor:
    """The sum of each expert's rows, in fp32. `index_put` adds in a fixed order, which `index_add` does not."""
    sums = gradient.new_zeros((len(offsets) + 1, gradient.shape[1]), dtype=torch.float32)
    return sums.index_put((routing.owners(offsets, gradient.shape[0]),), gradient.float(), accumulate=True)[:-1]


def _shape(options: Options, tensors: Tensors) -> tuple[int, ...]:
    gradient = tensors["x"]
    checks.dtype("gradient's dtype", gradient.dtype, checks.FLOATS)
    checks.exact_shape("gradient", gradient, (*gradient.shape[:-1], options.kind.n))
    return *gradient.shape[:-1], options.kind.k


def _empty(options: Options, tensors: Tensors) -> Tensor:
    checks.same_device({_NAMES[key]: tensor.device for key, tensor in tensors.items()})
    return tensors["x"].new_empty(_shape(options, tensors))


def _by_columns(options: Options, tensors: Tensors) -> Tensor:
    """Dequantises a few columns of W at a time."""
    result, data, scales = _empty(options, tensors), tensors["w"], tensors["w_scales"]
    if prepared.LAYOUTS[options.kind.layout] is not prepared.PLAIN:
        data, scales = prepared.unpack(data, scales, options.kind)
    rows, result_rows = as_rows(tensors["x"]), as_rows(result)
    step = round_up(cdiv(_CHUNK, max(options.kind.n, 1)), BLOCK)
    height = cdiv(_CHUNK, max(min(step, options.kind.k), 1))
    with torch.autocast(rows.device.type, enabled=False):
        for start in range(0, options.kind.k, step):
            stop = start + step
            columns = data[:, start // 2 : stop // 2], scales[:, start // BLOCK : stop // BLOCK]
            values = dequantize(*columns, rows.dtype)
            for first in range(0, len(rows), height):
                result_rows[first : first + height, start:stop] = rows[first : first + height] @ values
    return result


def _describe(
    options: Options, m: int, x: Info, w: Info, w_scales: Info, offsets: Info, y: Info | None = None
) -> Problem:
    n, k = options.kind.n, options.kind.k
    weight: dict[str, Any] = problem.prepared_weight(options.kind, w, w_scales) | {"n": k, "k": n}
    return Problem(
        m=m,
        x=Input(values=operand("x", x)),
        **weight,
        epilogue=Epilogue(y=problem.output("out", y, options.dtype, m, k)),
        stack=problem.experts(offsets, w),
        transposed=True,
    )


_NAMES, _OPERANDS = NAMES | {"x": "gradient"}, "Tensor x, Tensor w, Tensor w_scales"
_DENSE = Op("matmul_input_gradient", schema=f"({_OPERANDS}, SymInt[] kind) -> Tensor", run=_by_columns, fake=_empty)
_GROUPED = Op.of(
    "grouped_matmul_input_gradient",
    f"({_OPERANDS}, Tensor offsets, SymInt[] kind, ScalarType dtype) -> Tensor",
    Routine(shape=_shape, describe=_describe, by_row=("x", "y"), names=_NAMES),
)
