"""`matmul` and `grouped_matmul`: x times a prepared weight, or stack. They are the fastest way to use the package."""

from typing import Any

import torch

from ..formats.prepared import WeightKind
from ..formats.sizes import rows_of
from ..runtime.dispatch import Op
from ..runtime.routine import Routine, as_rows
from ..spec import checks, problem
from ..spec.activations import ACTIVATIONS
from ..spec.checks import Info
from ..spec.options import Options
from ..spec.problem import Epilogue, Problem, Tensors
from . import backward
from .weight import NAMES, Weight, check_weight

Tensor = torch.Tensor


def matmul(
    x: Tensor,
    weight: Weight,
    *,
    quantize_input: bool | str = False,
    bias: Tensor | None = None,
    activation: str | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    input_rounding: str = "even",
    rotation: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias)` for bf16 or fp16 x (..., K).

    `quantize_input` is False for weight-only, "fp8" for W4A8, or True for W4A4, whose scales `input_rounding` chooses.
    Before that, each run of B columns of x is multiplied by `rotation` (B, B), if there is one.
    The result is cast once, to `dtype` (default: x's). A given `out` is written and returned, in its own dtype.
    `activation` is "relu", "relu2", "relu6", "gelu", "gelu_tanh" or "silu". With `batch_invariant`, a row's result has
    the same bits whatever the other rows are and however many. Without `out`, x, `bias` and `rotation` get gradients.
    """
    tensors = _operands(x, weight, bias, out) | {"rotation": rotation}
    checks.optional_tensor("rotation", rotation)
    if bias is not None and x.dim() != 2 and rows_of(bias.shape) != 1:
        raise ValueError(f"bias has shape {tuple(bias.shape)}; expected ({weight._kind.n},), as x is not a matrix")
    options = _options(weight._kind, x.dtype, out, quantize_input, input_rounding, activation, dtype, batch_invariant)
    return MATMUL(options, tensors, out)


def grouped_matmul(
    x: Tensor,
    weight: Weight,
    offsets: Tensor,
    *,
    quantize_input: bool | str = False,
    bias: Tensor | None = None,
    activation: str | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    input_rounding: str = "even",
    batch_invariant: bool = False,
) -> Tensor:
    """`matmul` of each expert's rows of x (M, K) and its own matrix of `weight` (E, N, K), as any of its products.

    The rows are sorted by expert, and `offsets`, int32 (E,) on x's device, holds where each expert's end. Experts may
    be empty. Rows past the last offset come back as zeros. An offset counts as at least the one before it and at
    most M. `bias` is (E, N). Without `out`, x and `bias` get gradients.
    """
    checks.tensor("offsets", offsets)
    tensors = _operands(x, weight, bias, out) | {"offsets": offsets}
    if x.dim() != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected (M, {weight._kind.k}), with rows sorted by expert")
    options = _options(weight._kind, x.dtype, out, quantize_input, input_rounding, activation, dtype, batch_invariant)
    return GROUPED_MATMUL(options, tensors, out)


def _operands(x: Any, weight: Any, bias: Any, out: Any) -> Tensors:
    checks.tensor("x", x)
    check_weight("weight", weight)
    checks.optional_tensor("bias", bias)
    checks.optional_tensor("out", out)
    return {"x": x, "w": weight._data, "w_scales": weight._scales, "bias": bias}


def _options(
    kind: WeightKind,
    x_dtype: torch.dtype,
    out: Tensor | None,
    quantize_input: bool | str,
    input_rounding: str,
    activation: str | None,
    dtype: torch.dtype | None,
    batch_invariant: bool,
) -> Options:
    if activation is not None:
        checks.choice("activation", activation, ACTIVATIONS)
    if dtype is not None:
        checks.dtype("dtype", dtype, checks.FLOATS)
    return Options(
        kind=kind,
        dtype=(dtype or x_dtype) if out is None else out.dtype,
        quantize_input=checks.product(quantize_input, input_rounding),
        rounding=input_rounding,
        activation=activation,
        batch_invariant=checks.flag("batch_invariant", batch_invariant),
    )


def _shape(options: Options, tensors: Tensors) -> tuple[int, ...]:
    shape, n, k = tensors["x"].shape, options.kind.n, options.kind.k
    if not shape or shape[-1] != k:
        raise ValueError(f"x has shape {tuple(shape)}; expected (..., {k}), as the weight is {(n, k)}")
    return *shape[:-1], n


def _describe(
    options: Options,
    m: int,
    x: Info,
    w: Info,
    w_scales: Info,
    bias: Info | None = None,
    y: Info | None = None,
    rotation: Info | None = None,
    offsets: Info | None = None,
) -> Problem:
    n, k = options.kind.n, options.kind.k
    if len(w.shape) != (3 if offsets else 2):
        expected = "(E, N, K). matmul takes one matrix" if offsets else "(N, K). grouped_matmul takes a stack"
        raise ValueError(f"weight has shape {(*w.shape[:-2], n, k)}; expected {expected}")
    addend = problem.stacked_bias("bias", bias, w.shape[0], n) if offsets else problem.broadcast_bias(bias, x, n)
    return Problem(
        m=m,
        x=problem.chosen_input(x, k, rotation, options),
        **problem.prepared_weight(options.kind, w, w_scales),
        epilogue=Epilogue(y=problem.output("out", y, options.dtype, m, n), bias=addend, activation=options.activation),
        stack=offsets and problem.experts(offsets, w),
        batch_invariant=options.batch_invariant,
    )


def _saved(options: Options, tensors: Tensors) -> Tensors:
    rotation = tensors.get("rotation")
    needs_x = options.activation or (rotation is not None and rotation.requires_grad)
    return tensors if needs_x else tensors | {"x": None}


def _backward(options: Options, saved: Tensors, dtypes: Any, wanted: set[str], gradient: Tensor) -> Tensors:
    """Quantising x counts as the identity: the straight-through estimate."""
    rotation, offsets, found = saved.get("rotation"), saved.get("offsets"), {}
    if options.activation:
        plain = options._replace(dtype=torch.float32, activation=None)
        sums = (MATMUL if offsets is None else GROUPED_MATMUL)(plain, dict(saved))
        (gradient,) = torch.func.vjp(ACTIVATIONS[options.activation], sums)[1](gradient.float())
    if wanted & {"x", "rotation"}:
        dtype = dtypes["x"] if rotation is None else torch.float32
        found["x"] = backward.input_gradient(options.kind, gradient, dtypes["x"], dtype, saved)
        if rotation is not None:
            runs = found["x"].reshape(-1, len(rotation))
            with torch.autocast(gradient.device.type, enabled=False):
                if "rotation" in wanted:
                    found["rotation"] = saved["x"].reshape(runs.shape).float().T @ runs
                found["x"] = (runs @ rotation.float().T).view(found["x"].shape)
    if "bias" in wanted:
        rows = as_rows(gradient.float())
        found["bias"] = rows.sum_to_size(saved["bias"].shape) if offsets is None else backward.by_expert(rows, offsets)
    return found


def _op(name: str, last: str, by_row: tuple[str, ...]) -> Op:
    schema = (
        f"(Tensor x, Tensor w, Tensor w_scales, Tensor? bias, {last}, SymInt[] kind, ScalarType dtype, "
        "str quantize_input, str rounding, str? activation, bool batch_invariant) -> Tensor"
    )
    routine = Routine(shape=_shape, describe=_describe, by_row=by_row, names=NAMES)

    def run(options: Options, tensors: Tensors, out: Tensor | None = None) -> Tensor:
        if (rotation := tensors.get("rotation")) is not None and rotation.dtype == torch.float64:
            tensors = tensors | {"rotation": rotation.float()}  # or the widest would not fit shared memory
        return routine.run(options, tensors, out)

    op = Op.of(name, schema, routine, run)
    op.register_autograd(_backward, _saved)
    return op


MATMUL = _op("matmul", "Tensor? rotation", by_row=("x", "bias", "y"))
GROUPED_MATMUL = _op("grouped_matmul", "Tensor offsets", by_row=("x", "y"))
