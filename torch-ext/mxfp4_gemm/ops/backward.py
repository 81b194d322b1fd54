"""What the backward passes share: a gradient times the weights, through a gate, and summed for each expert."""

from typing import Any

import torch

from ..formats.prepared import WeightKind
from ..runtime.dispatch import Op, as_dtype
from ..runtime.planning import Pass
from ..runtime.routine import Routine
from ..spec import checks, problem, routing
from ..spec.checks import Info
from ..spec.options import Options
from ..spec.problem import Epilogue, Input, Problem, Tensors, dense, operand
from ..spec.rows import Rows
from .weight import NAMES

Tensor = torch.Tensor


def wide_dtype(x_dtype: torch.dtype) -> torch.dtype:
    """For gradients on their way. Before a routing weight has made them smaller, they may not fit fp16."""
    return torch.bfloat16 if x_dtype == torch.bfloat16 else torch.float32


def input_gradient(
    kind: WeightKind, gradient: Tensor, x_dtype: torch.dtype, dtype: torch.dtype, product: Tensors
) -> Tensor:
    """gradient @ W as `dtype`, from a product's tensors. With offsets, each expert's rows times its own weights."""
    x = as_dtype(gradient, x_dtype) if x_dtype == torch.bfloat16 else gradient
    tensors = {"x": x, "w": product["w"], "w_scales": product["w_scales"], "offsets": product.get("offsets")}
    return _INPUT_GRADIENT(Options(kind=kind, dtype=dtype), tensors)


def by_expert(gradient: Tensor, offsets: Tensor) -> Tensor:
    """The sum of each expert's rows, in fp32. `index_put` adds in a fixed order, which `index_add` does not."""
    sums = gradient.new_zeros((len(offsets) + 1, gradient.shape[1]), dtype=torch.float32)
    return sums.index_put((routing.owners(offsets, gradient.shape[0]),), gradient.float(), accumulate=True)[:-1]


def _shape(options: Options, tensors: Tensors) -> tuple[int, ...]:
    gradient = tensors["x"]
    checks.dtype("gradient's dtype", gradient.dtype, checks.FLOATS)
    checks.exact_shape("gradient", gradient, (*gradient.shape[:-1], options.kind.n))
    return *gradient.shape[:-1], options.kind.k


def _describe(
    options: Options, m: int, x: Info, w: Info, w_scales: Info, offsets: Info | None = None, y: Info | None = None
) -> Problem | None:
    kind = options.kind._replace(fits_fp16=0)  # the factors that would make them fit differ along the sum
    weight: dict[str, Any] = problem.prepared_weight(kind, w, w_scales) | {"n": kind.k, "k": kind.n}
    product = Problem(
        m=m,
        x=Input(values=operand("x", x)),
        **weight,
        epilogue=Epilogue(y=problem.output("out", y, options.dtype, m, kind.k)),
        stack=offsets and problem.experts(offsets, w),
        transposed=True,
    )
    return product if m and all(w.shape) else None


_INPUT_GRADIENT = Op.of(
    "input_gradient",
    "(Tensor x, Tensor w, Tensor w_scales, Tensor? offsets, SymInt[] kind, ScalarType dtype) -> Tensor",
    Routine(shape=_shape, describe=_describe, by_row=("x", "y"), names=NAMES | {"x": "gradient"}),
)


def _describe_gate(options: Options, m: int, x: Info, upstream: Info, shares: Info, **outputs: Info) -> Pass | None:
    rows, inner = x.shape[0], x.shape[1] // options.gate.columns
    for name, given, width in ("upstream", upstream, inner), ("shares", shares, 1):
        checks.exact_shape(name, given, (rows, width))
    quantize_to = problem.QUANTIZED_TO[options.quantize_input]
    hidden = Input(values=dense("y", options.dtype, m, inner), quantize_to=quantize_to, rounding=options.rounding)
    return Pass("gate_gradient", dict(m=Rows.of(m), inner=inner, gate=options.gate, hidden=hidden)) if m else None


_GATE = Routine(
    shape=lambda options, tensors: tuple(tensors["x"].shape),
    describe=_describe_gate,
    by_row=("x", "upstream", "shares", "share_gradients"),
)


def _through_gate(options: Options, tensors: Tensors) -> tuple[Tensor, Tensor]:
    given = {key: tensor.contiguous() for key, tensor in tensors.items()}
    at_shares = torch.empty_like(given["shares"])
    return _GATE.run(options, given | {"share_gradients": at_shares}), at_shares


def _empty_pair(options: Options, tensors: Tensors) -> tuple[Tensor, Tensor]:
    sums, shares = tensors["x"], tensors["shares"]
    return sums.new_empty(sums.shape, dtype=options.dtype), shares.new_empty(shares.shape)


# From the first product's fp32 sums, the hidden values' gradient and each row's routing weight, to the gradients of the
# sums and of those weights. `dtype` is the hidden values' too.
GATE_GRADIENT = Op(
    "gate_gradient",
    schema="(Tensor x, Tensor upstream, Tensor shares, ScalarType dtype, str activation, float alpha, float beta, "
    "float? limit, float? up_limit, bool gated, str quantize_input, str rounding) -> (Tensor, Tensor)",
    run=_through_gate,
    fake=_empty_pair,
)
