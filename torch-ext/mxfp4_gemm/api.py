"""The package's own functions."""

import torch

from . import checks, ops
from .backends.cpu import ACTIVATIONS
from .format import ROUNDING_CARRY
from .layouts import DATA_GROUP, SCALE_GROUP


def quantize(x: torch.Tensor, *, rounding: str = "even") -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises (..., K) bf16, fp16 or fp32 to MXFP4: uint8 data (..., K/2) and uint8 scales (..., K/32).

    `rounding` picks each block's scale: "even" (aiter's Triton kernels, Quark), "floor" (the OCP specification),
    "rceil" or "ceil". A block that holds a NaN or an infinity gets scale 255, which is NaN, and zero data.
    """
    checks.tensor("x", x)
    checks.choice("rounding", rounding, ROUNDING_CARRY)
    return ops.quantize(x, rounding, False)


def dequantize(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """Expands plain MXFP4 data (..., K/2) and scales (..., K/32) to (..., K) bf16, fp16 or fp32."""
    checks.tensor("data", data)
    checks.tensor("scales", scales)
    checks.dtype("dtype", dtype, checks.FLOATS)
    return ops.dequantize(data, scales, dtype)


def preshuffle(data: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Rearranges plain weights (N, K/2) and scales (N, K/32) into the pair that the `_preshuffle` functions take.

    N must be a multiple of 16 and K of 64. Call it once, when the weights are loaded.
    """
    checks.tensor("data", data)
    checks.tensor("scales", scales)
    checks.rank("data", data.shape, "(N, K/2)", 2, 2)
    checks.packed_pair(data, scales)
    data, scales = ops.shuffle_weight("data", data), ops.shuffle_scales("scales", scales)
    return (
        data.view(data.shape[0] // DATA_GROUP, data.shape[1] * DATA_GROUP),
        scales.view(scales.shape[0] // SCALE_GROUP, scales.shape[1] * SCALE_GROUP),
    )


def splitk_reduce(
    partials: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    dtype: torch.dtype = torch.bfloat16,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Finishes what `skip_reduce=True` returned: partials (splits, M, N), or a result (M, N) that wasn't split.

    It sums in split order, adds `bias` (any shape that broadcasts to (M, N)), applies `activation` ("relu",
    "relu6", "gelu", "gelu_tanh" or "silu") and casts once. A given `out` is written and returned, in its own dtype.
    """
    checks.tensor("partials", partials)
    if bias is not None:
        checks.tensor("bias", bias)
    if activation is not None:
        checks.choice("activation", activation, ACTIVATIONS)
    if out is None:
        checks.dtype("dtype", dtype, checks.FLOATS)
    else:
        checks.tensor("out", out)
    return ops.reduce(partials, bias, activation, dtype if out is None else out.dtype, out)
