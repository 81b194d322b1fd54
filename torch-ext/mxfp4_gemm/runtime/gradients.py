"""Makes backward raise through functions that have no gradient, so that none is ever dropped silently."""

from collections.abc import Iterable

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
@torch.library.custom_op(add_op_namespace_prefix("tripwire"), mutates_args=())
def _tripwire(source: torch.Tensor, backward: bool) -> torch.Tensor:
    """A zero that depends on `source`, and whose backward raises."""
    if backward:
        raise NotImplementedError(_MESSAGE)
    return source.new_zeros(())


_tripwire.register_fake(lambda source, backward: source.new_empty(()))
_tripwire.register_autograd(
    lambda ctx, gradient: (_tripwire(gradient, True).expand(ctx.shape), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "shape", inputs[0].shape),
)


def refuse_backward(result: torch.Tensor, *sources: torch.Tensor | None) -> torch.Tensor:
    """Ties `result`, computed from detached `sources`, to those that want a gradient."""
    for source in sources:
        # A source on another device is for the op to refuse.
        if source is not None and torch.is_grad_enabled() and source.requires_grad and source.device == result.device:
            result[..., :0].add_(_tripwire(source, False))  # an empty slice: it joins the history and writes nothing
    return result
