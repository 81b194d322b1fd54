"""A linear layer with frozen MXFP4 weights."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..formats.mxfp4 import BLOCK, Pair
from ..ops.matmul import matmul, shortcut
from ..ops.quantize import quantize
from ..runtime.dispatch import is_eager
from ..spec import checks
from ..spec.checks import fields
from .absent import AbsentWeight
from .packed import PackedModule, Slot, lay_out, operand, warn_of_stale_graphs

SLOT = Slot(data="weight", scales="weight_scale")


class Linear(PackedModule, nn.Linear):  # type: ignore[misc]
    """`nn.Linear` with frozen MXFP4 weights: weight-only, or W4A4 with `quantize_input`. x and the bias get gradients.

    `dtype` is the bias's. The result has x's dtype, or autocast's; an fp32 x is rounded to bf16 for the product.
    The buffers `weight` and `weight_scale` are laid out for their device. `state_dict()` has them in the plain layout.
    """

    _slots = (SLOT,)
    _dtype = torch.float32  # that a float weight would have. Pickles of version 1.0 lack it

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        quantize_input: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not isinstance(size, int):
                raise TypeError(f"{name} is {type(size).__name__}; expected an int")
            if size < 0:
                raise ValueError(f"{name} is {size}; expected 0 or more")
        if in_features % BLOCK:
            raise ValueError(f"in_features is {in_features}; expected a multiple of {BLOCK}")
        if dtype is not None:
            checks.dtype("dtype", dtype, checks.FLOATS)
        super().__init__(quantize_input)
        self.in_features, self.out_features = in_features, out_features
        values = torch.empty(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", nn.Parameter(values) if checks.flag("bias", bias) else None)
        self._dtype = values.dtype
        self._hold_plain(SLOT, *self._draw(values.device))

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """The packed buffer. peft has no hook for a layer that it doesn't know, so it is told apart as the caller."""
        data: Any = nn.Module.__getattr__(self, SLOT.data)
        if not torch.compiler.is_compiling():
            caller = getattr(inspect.currentframe(), "f_back", None)
            if caller and caller.f_globals.get("__name__", "").startswith("peft."):
                return AbsentWeight.like((self.out_features, self.in_features), self._dtype, data.device)
        return data

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self.weight.device)).dtype
        return self

    @classmethod
    def from_float(cls, linear: nn.Linear, *, quantize_input: bool = False, rounding: str = "even") -> "Linear":
        """A quantised copy of `linear`, on its device: weight-only, or W4A4 with `quantize_input`."""
        if not isinstance(linear, nn.Linear) or isinstance(linear, Linear):
            was = "quantised already" if isinstance(linear, Linear) else type(linear).__name__
            raise TypeError(f"linear is {was}; expected a torch.nn.Linear")
        checks.flag("quantize_input", quantize_input)
        checks.dtype("linear.weight's dtype", linear.weight.dtype, checks.FLOATS)
        checks.whole_blocks("linear.weight", linear.weight.shape, linear.weight.shape[-1])
        bias = None if linear.bias is None else nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        data, scales = quantize(linear.weight.detach(), rounding=rounding)
        return cls._from_plain(data, scales, bias, quantize_input, linear.weight.dtype).train(linear.training)

    @classmethod
    def _from_plain(
        cls, data: torch.Tensor, scales: torch.Tensor, bias: Any, quantize_input: bool, dtype: torch.dtype
    ) -> "Linear":
        """Takes over its arguments."""
        layer = cls(2 * data.shape[1], data.shape[0], False, quantize_input=quantize_input, device="meta")
        layer._hold_plain(SLOT, data, scales)
        layer.bias, layer._dtype = bias, dtype
        return layer

    def reset_parameters(self) -> None:
        """Draws new weights from `nn.Linear`'s distribution, and quantises them."""
        if self._refill(SLOT, lay_out(*self._draw(self.weight.device))):
            warn_of_stale_graphs("", stacklevel=2)

    def _draw(self, device: torch.device) -> Pair:
        """Draws the bias in place, and returns new weights."""
        bound = 1 / math.sqrt(self.in_features) if self.in_features else 0
        values = torch.empty(self.out_features, self.in_features, dtype=torch.bfloat16, device=device)
        weights = quantize(values.uniform_(-bound, bound))
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)
        return weights

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x, dtype = operand(input)
        buffers: dict[str, Any] = self._buffers
        data, scales, parameters = buffers[SLOT.data], buffers[SLOT.scales], self._parameters
        # `self.bias` takes a microsecond. A parametrisation or pruning moves the bias out of the parameters.
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401, `get` would evaluate it
        if is_eager(x, data, bias):
            # Others may swap a module's buffers, so unlike a `Weight`'s they are looked at on every call.
            signature = self._infos[SLOT.data], fields(data), fields(scales)
            if (y := shortcut(x, data, scales, signature, bias, self.quantize_input, None, dtype, False)) is not None:
                return y
        return matmul(x, self._weight(SLOT), quantize_input=self.quantize_input, bias=bias, dtype=dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weights=MXFP4, quantize_input={self.quantize_input}"
