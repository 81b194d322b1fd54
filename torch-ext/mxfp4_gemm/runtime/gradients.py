"""Makes backward raise through functions that have no gradient, so that none is ever dropped silently."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import forward_ad

from .._ops import add_op_namespace_prefix
from . import compat

_MESSAGE = (
    "this call of mxfp4_gemm has no gradient: only matmul, grouped_matmul and the layers have one, without out and in "
    "reverse mode"
)


def refuse_tangents(tensors: Iterable[torch.Tensor | None]) -> None:
    """An op would drop them."""
    if compat.in_forward_mode() and any(
        each is not None and forward_ad.unpack_dual(each).tangent is not None for each in tensors
    ):
        raise NotImplementedError(_MESSAGE)


# torch.compile traces backward along with forward. Raising inside an op defers the error until backward is run.
@torch.library.custom_op(add_op_namespace_prefix("missing_gradient"), mutates_args=())
def _missing_gradient(gradient: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError(_MESSAGE)


@_missing_gradient.register_fake
def _(gradient: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(gradient)


@torch.library.custom_op(add_op_namespace_prefix("tripwire"), mutates_args=())
def _tripwire(source: torch.Tensor) -> torch.Tensor:
    """A zero that depends on `source`, and whose backward raises."""
    return source.new_zeros(())


@_tripwire.register_fake
def _(source: torch.Tensor) -> torch.Tensor:
    return source.new_empty(())


def _keep_shape(ctx: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
    ctx.shape = inputs[0].shape


def _backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
    return _missing_gradient(gradient).expand(ctx.shape)


_tripwire.register_autograd(_backward, setup_context=_keep_shape)


def refuse_backward(result: torch.Tensor, *sources: torch.Tensor | None) -> torch.Tensor:
    """Ties `result`, computed from detached `sources`, to those that want a gradient."""
    for source in sources:
        # A source on another device is for the op to refuse.
        if source is not None and torch.is_grad_enabled() and source.requires_grad and source.device == result.device:
            result[..., :0].add_(_tripwire(source))  # an empty slice: it joins the history and writes nothing
    return result
