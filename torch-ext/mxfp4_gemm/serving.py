"""Multiplying by prepared weights: the fastest way to use the package."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from . import backends, checks, matmul_ops, shortcut, stack_ops
from .backends.tuning import size_class
from .problem import MatmulOptions
from .weight import Weight


def _check_weight(name: str, weight: object) -> None:
    if not isinstance(weight, Weight):
        raise TypeError(f"{name} is {type(weight).__name__}; expected a Weight: call prepare_weight(data, scales)")


def _options(
    x: torch.Tensor, weight: Weight, quantize_input: bool, bias: torch.Tensor | None, activation: str | None,
    dtype: torch.dtype | None, out: torch.Tensor | None, batch_invariant: bool,
) -> MatmulOptions:  # fmt: skip
    checks.tensor("x", x)
    _check_weight("weight", weight)
    if bias is not None:
        checks.tensor("bias", bias)
    options = matmul_ops.checked_options(weight._facts, x.dtype, quantize_input, activation, dtype, batch_invariant)
    if out is None:
        return options
    checks.tensor("out", out)
    return MatmulOptions(options.facts, out.dtype, *options[2:])


def matmul(
    x: torch.Tensor,
    weight: Weight,
    *,
    quantize_input: bool = False,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """`activation(x @ weight.T + bias)` for bf16 or fp16 x (..., K): weight-only, or W4A4 with `quantize_input`.

    The result is cast once, to `dtype` (default: x's). A given `out` is written and returned, in its own dtype.
    `activation` is "relu", "relu6", "gelu", "gelu_tanh" or "silu". With `batch_invariant`, a row's result has the
    same bits whatever the other rows are and however many. Without `out`, x and `bias` get gradients.
    """
    if out is None:
        result = shortcut.matmul(x, weight, bias, quantize_input, activation, dtype, batch_invariant)
        if result is not None:
            return result
    options = _options(x, weight, quantize_input, bias, activation, dtype, out, batch_invariant)
    if weight._data.dim() != 2:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; expected (N, K). grouped_matmul takes a stack")
    return matmul_ops.matmul(options, x, weight._data, weight._scales, bias, out)


def grouped_matmul(
    x: torch.Tensor,
    weight: Weight,
    offsets: torch.Tensor,
    *,
    quantize_input: bool = False,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`matmul` of each expert's rows of x (M, K) and its own matrix of `weight` (E, N, K): weight-only, or W4A4.

    The rows are sorted by expert, and `offsets`, int32 (E,) on x's device, holds where each expert's end. Experts may
    be empty. Rows past the last offset come back as zeros. An offset counts as at least the one before it and at
    most M. `bias` is (E, N). It has no gradient.
    """
    options = _options(x, weight, quantize_input, bias, activation, dtype, out, False)
    checks.tensor("offsets", offsets)
    if weight._data.dim() != 3:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; expected (E, N, K). matmul takes one matrix")
    return stack_ops.grouped(options, x, weight._data, weight._scales, offsets, bias, out)


def _row_counts(max_m: int) -> list[int]:
    """Both ends of each size class: Triton also compiles anew when a size stops being a multiple of 16."""
    counts = [0]
    while counts[-1] < max_m:
        counts += sorted({counts[-1] + 1, min(size_class(counts[-1] + 1), max_m)})
    return counts


def warmup(
    weights: Weight | Iterable[Weight], max_m: int, *, dtype: torch.dtype = torch.bfloat16, **matmul_options: Any
) -> None:
    """Compiles every kernel that `matmul` needs for these weights and contiguous x of `dtype` with up to `max_m` rows.

    For a stack it is `grouped_matmul`. `matmul_options` are those of the later calls. Of `bias` and `out` only the
    dtype matters, so one serves all weights.
    """
    if not isinstance(weights, Weight | Iterable):
        raise TypeError(f"weights is {type(weights).__name__}; expected a Weight or several")
    weights = [weights] if isinstance(weights, Weight) else list(weights)
    for weight in weights:
        _check_weight("an item of weights", weight)
    if not isinstance(max_m, int) or max_m < 0:
        raise ValueError(f"max_m is {max_m!r}; expected a count of rows")
    checks.dtype("dtype", dtype, checks.HALVES)
    bias, out = matmul_options.pop("bias", None), matmul_options.pop("out", None)
    if bias is not None:
        checks.tensor("bias", bias)
    if out is not None:
        checks.tensor("out", out)
        matmul_options["dtype"] = out.dtype

    for weight in {(weight.device, weight.shape, weight._facts): weight for weight in weights}.values():
        *experts, n, k = weight.shape
        zeros = functools.partial(torch.zeros, device=weight.device)
        addend = None if bias is None else zeros((*experts, n), dtype=bias.dtype)
        call: Any = functools.partial(grouped_matmul, offsets=zeros(experts, dtype=torch.int32)) if experts else matmul
        # With nothing to compile, an empty call still checks the options.
        for m in _row_counts(max_m if backends.target_for(weight.device) else 0):
            call(zeros((m, k), dtype=dtype), weight, bias=addend, **matmul_options)
