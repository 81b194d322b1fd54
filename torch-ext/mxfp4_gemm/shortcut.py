"""The most common call, an eager `matmul` without `out`, in the least host time: one look-up, then the launches."""

import functools
from typing import Any

import torch

from . import backends, execute
from .backends import tuning
from .checks import fields
from .matmul_ops import checked_options
from .ops import is_eager
from .runners import CACHED_CALLS, Runner
from .weight import Signature, Weight


@functools.lru_cache(CACHED_CALLS, typed=True)
def _prepare(
    target: Any, table: str | None, weight: Signature, x: Any, bias: Any, *arguments: Any
) -> tuple[Runner, tuple[int, ...], torch.dtype]:
    options = checked_options(weight.facts, x[2], *arguments)
    return *execute.prepare_matmul(target, table, options, x, weight.data, weight.scales, bias, None), options.dtype


def matmul(x: torch.Tensor, weight: Weight, bias: torch.Tensor | None, *arguments: Any) -> torch.Tensor | None:
    """`arguments` are the last of `checked_options`. None leaves the call, and its errors, to the full path."""
    if not (is_eager(x, bias) and type(weight) is Weight and weight._signature):
        return None
    try:
        if not x.is_contiguous():
            return None
        view = fields(x)
        device = view[3]  # type: ignore[index]
        run, shape, dtype = _prepare(
            backends.target_for(device), tuning.chosen(), weight._signature, view, fields(bias), *arguments
        )
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None
    y = torch.empty(*shape, dtype=dtype, device=device)
    run({"x": x, "w": weight._data, "w_scales": weight._scales, "bias": bias, "y": y})  # type: ignore[dict-item]
    return y
