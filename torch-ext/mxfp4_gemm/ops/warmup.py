"""`warmup`: compiles ahead what later calls will need."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from .. import backends
from ..formats.sizes import size_class
from ..spec import checks
from .grouped import grouped_matmul
from .matmul import matmul
from .weight import Weight, check_weight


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
    name, weights = ("an item of weights", list(weights)) if isinstance(weights, Iterable) else ("weights", [weights])
    for weight in weights:
        check_weight(name, weight)
    if not isinstance(max_m, int) or max_m < 0:
        raise ValueError(f"max_m is {max_m!r}; expected a count of rows")
    checks.dtype("dtype", dtype, checks.HALVES)
    bias, out = matmul_options.pop("bias", None), matmul_options.pop("out", None)
    checks.optional_tensor("bias", bias)
    if out is not None:
        checks.tensor("out", out)
        matmul_options["dtype"] = out.dtype

    for weight in {(weight.device, weight.shape, weight._info): weight for weight in weights}.values():
        *experts, n, k = weight.shape
        zeros = functools.partial(torch.zeros, device=weight.device)
        addend = None if bias is None else zeros((*experts, n), dtype=bias.dtype)
        call: Any = functools.partial(grouped_matmul, offsets=zeros(experts, dtype=torch.int32)) if experts else matmul
        # With nothing to compile, an empty call still checks the options.
        for m in _row_counts(max_m if backends.target_for(weight.device) else 0):
            call(zeros((m, k), dtype=dtype), weight, bias=addend, **matmul_options)
