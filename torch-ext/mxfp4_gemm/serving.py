"""Multiplying by prepared weights: the fastest way to use the package."""

from collections.abc import Iterable
from typing import Any

import torch

from . import backends, checks, matmul_ops
from .backends.cpu import ACTIVATIONS
from .backends.tuning import bucket
from .problem import MatmulOptions
from .weight import Weight


def _check_weight(name: str, weight: object) -> None:
    if not isinstance(weight, Weight):
        raise TypeError(f"{name} is {type(weight).__name__}; expected a Weight: call prepare_weight(data, scales)")
    if weight._data.dim() != 2:
        raise ValueError(f"{name} has shape {tuple(weight.shape)}; expected one matrix (N, K), not a stack")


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
    checks.tensor("x", x)
    _check_weight("weight", weight)
    if bias is not None:
        checks.tensor("bias", bias)
    if activation is not None:
        checks.choice("activation", activation, ACTIVATIONS)
    if dtype is not None:
        checks.dtype("dtype", dtype, checks.FLOATS)
    if out is not None:
        checks.tensor("out", out)
        dtype = out.dtype
    options = MatmulOptions(
        weight._facts, dtype or x.dtype, checks.flag("quantize_input", quantize_input), activation,
        checks.flag("batch_invariant", batch_invariant),
    )  # fmt: skip
    return matmul_ops.matmul(options, x, weight._data, weight._scales, bias, out)


def warmup(
    weights: Weight | Iterable[Weight], max_m: int, *, dtype: torch.dtype = torch.bfloat16, **matmul_options: Any
) -> None:
    """Compiles every kernel that `matmul` needs for these weights and contiguous x of `dtype` with up to `max_m` rows.

    `matmul_options` are those of the later calls. Of `bias` and `out` only the dtype matters, so one serves all weights.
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

    # Triton also compiles anew when a size stops being a multiple of 16, so each bucket is run at both of its ends.
    tops = [1 << power for power in range(bucket(max_m).bit_length())] if max_m else []
    counts = sorted({*tops, *(top // 2 + 1 for top in tops)})
    for weight in {(weight.device, weight._facts): weight for weight in weights}.values():
        n, k = weight.shape
        addend = None if bias is None else torch.zeros(n, dtype=bias.dtype, device=weight.device)
        # With nothing to compile, an empty call still checks the options.
        for m in counts if backends.target_for(weight.device) else [0]:
            matmul(torch.zeros((m, k), dtype=dtype, device=weight.device), weight, bias=addend, **matmul_options)
