"""A linear layer with frozen MXFP4 weights."""

import math
from typing import Any

import torch
from torch import nn

from ..formats.mxfp4 import BLOCK, Pair
from ..ops.matmul import MATMUL
from ..ops.quantize import quantize
from ..spec import checks
from ..spec.options import Options
from .packed import Contents, Product, Slot, lay_out, operand
from .peft_stand_ins import StandIn

SLOT = Slot(data="weight", scales="weight_scale")
ROTATION = "input_rotation"


class Linear(StandIn, nn.Linear):  # type: ignore[misc]
    """`nn.Linear` with frozen MXFP4 weights, and any of `matmul`'s products. x and the bias get gradients.

    `dtype` is the bias's. The result has x's dtype, or autocast's; an fp32 x is rounded to bf16 for the product.
    The buffers `weight` and `weight_scale` are laid out for their device. `state_dict()` has them in the plain layout.
    `input_rotation` is `matmul`'s `rotation`, or None. Casts leave it as exact as the weights that it belongs to.
    """

    _slots, _rotations, _matrices = (SLOT,), (ROTATION,), ("weight",)
    input_rotation: torch.Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        quantize_input: bool | str = False,
        input_rounding: str = "even",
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
        super().__init__(quantize_input, input_rounding)
        self.in_features, self.out_features = in_features, out_features
        values = torch.empty(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", nn.Parameter(values) if checks.flag("bias", bias) else None)
        self._dtype = values.dtype
        self._hold_plain(SLOT, *self._draw_weight(values.device))
        self._draw_bias()
        self.register_buffer(ROTATION, None)

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """The packed buffer. peft would take that for floats, so while it holds the layer it sees a stand-in."""
        return self._absent("weight") if self._adapted else nn.Module.__getattr__(self, SLOT.data)  # type: ignore[return-value]

    @property
    def W_q(self) -> torch.Tensor:
        """peft's DoRA asks a layer that has this to `dequantize`."""
        return self._weight(SLOT)._data

    def dequantize(self) -> torch.Tensor:
        """The float weight (N, K) with which `nn.Linear` gives the weight-only result."""
        return self._floats("weight", self._dtype)

    @classmethod
    def from_float(
        cls,
        linear: nn.Linear,
        *,
        quantize_input: bool | str = False,
        rounding: str = "even",
        input_rounding: str = "even",
    ) -> "Linear":
        """A quantised copy of `linear`, on its device. `rounding` is the weights'."""
        if not isinstance(linear, nn.Linear) or isinstance(linear, Linear):
            was = "quantised already" if isinstance(linear, Linear) else type(linear).__name__
            raise TypeError(f"linear is {was}; expected a torch.nn.Linear")
        product = Product.checked(quantize_input, input_rounding)
        checks.dtype("linear.weight's dtype", linear.weight.dtype, checks.FLOATS)
        checks.whole_blocks("linear.weight", linear.weight.shape, linear.weight.shape[-1])
        bias = None if linear.bias is None else nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        data, scales = quantize(linear.weight.detach(), rounding=rounding)
        return cls._from_plain(data, scales, bias, product, linear.weight.dtype).train(linear.training)

    @classmethod
    def from_packed(
        cls,
        data: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        quantize_input: bool | str = False,
        input_rounding: str = "even",
        rotation: torch.Tensor | None = None,
    ) -> "Linear":
        """A layer with copies of plain MXFP4 `data` (N, K/2) and `scales`, of `bias` (N,) and of `rotation` (B, B)."""
        product = Product.checked(quantize_input, input_rounding)
        given = {"data": data, "scales": scales}
        given |= {name: value for name, value in (("bias", bias), ("rotation", rotation)) if value is not None}
        for name, value in given.items():
            checks.tensor(name, value)
        checks.rank("data", data.shape, "(N, K/2)", 2, 2)
        checks.packed_pair(data, scales)
        checks.same_device({name: value.device for name, value in given.items()})
        if bias is not None:
            checks.dtype("bias's dtype", bias.dtype, checks.FLOATS)
            checks.exact_shape("bias", bias, (len(data),))
            bias = nn.Parameter(bias.detach().clone(), bias.requires_grad or not isinstance(bias, nn.Parameter))
        if rotation is not None:
            checks.rotation(rotation, 2 * data.shape[1])
            rotation = rotation.detach().clone(memory_format=torch.contiguous_format)
        data, scales = (part.detach().view(torch.uint8).clone() for part in (data, scales))
        dtype = torch.get_default_dtype() if bias is None else bias.dtype
        return cls._from_plain(data, scales, bias, product, dtype, rotation)

    @classmethod
    def _from_plain(
        cls,
        data: torch.Tensor,
        scales: torch.Tensor,
        bias: Any,
        product: Product,
        dtype: torch.dtype,
        rotation: torch.Tensor | None = None,
    ) -> "Linear":
        """Takes over its arguments."""
        layer = cls(2 * data.shape[1], data.shape[0], False, **product._asdict(), device="meta")
        layer._hold_plain(SLOT, data, scales)
        layer.bias, layer._dtype, layer.input_rotation = bias, dtype, rotation
        return layer

    def reset_parameters(self) -> None:
        """Draws new weights from `nn.Linear`'s distribution, and quantises them."""
        weight = lay_out(*self._draw_weight(self.weight.device))
        self._check_graphs("", new := Contents(weights={SLOT: weight}, rotations={}, product=self._product))
        self._fill(new)
        self._draw_bias()

    @property
    def _bound(self) -> float:
        return 1 / math.sqrt(self.in_features) if self.in_features else 0

    def _draw_weight(self, device: torch.device) -> Pair:
        values = torch.empty(self.out_features, self.in_features, dtype=torch.bfloat16, device=device)
        return quantize(values.uniform_(-self._bound, self._bound))

    def _draw_bias(self) -> None:
        if self.bias is not None:
            nn.init.uniform_(self.bias, -self._bound, self._bound)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x, dtype = operand(input)
        held, parameters, (data, scales, _) = self._buffers, self._parameters, SLOT
        # `self.bias` takes a microsecond. A parametrisation or pruning moves the bias out of the parameters.
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401, `get` would evaluate it
        tensors = {"x": x, "w": held[data], "w_scales": held[scales], "bias": bias, "rotation": held[ROTATION]}
        options = Options(
            dtype=dtype, kind=self._kinds[data], quantize_input=self.quantize_input, rounding=self.input_rounding
        )
        return MATMUL(options, tensors)

    def extra_repr(self) -> str:
        rotation = "" if self.input_rotation is None else f", rotation={len(self.input_rotation)}"
        return f"{super().extra_repr()}, weights=MXFP4, {self._product}{rotation}"
