"""Layers for `kernels.kernelize`, which puts a layer's `forward` on a module of the model's own."""

import torch
from torch import nn

from .formats.prepared import WeightKind
from .nn.linear import Linear
from .nn.packed import operand
from .ops.matmul import matmul
from .ops.weight import assemble
from .spec import checks

__all__ = ["MXFP4Linear"]


class MXFP4Linear(nn.Module):
    """For a module with plain MXFP4 `weight` (N, K/2) and `weight_scale` (N, K/32), and optionally a `bias`.

    It is weight-only, unless the module has `matmul`'s `quantize_input`; `input_rounding` and `input_rotation` count
    too. It reads the tensors as they lie.
    """

    has_backward = True
    can_torch_compile = True

    weight: torch.Tensor
    weight_scale: torch.Tensor

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if isinstance(self, Linear):  # its buffers are not plain
            return Linear.forward(self, input)
        x, dtype = operand(input)
        checks.rank("weight", self.weight.shape, "(N, K/2)", 2, 2)
        checks.dtype("weight's dtype", self.weight.dtype, checks.DATA)
        checks.packed_pair(self.weight, self.weight_scale)
        data, scales = (part.detach().view(torch.uint8) for part in (self.weight, self.weight_scale))
        data, scales = (part if part.stride(1) == 1 else part.contiguous() for part in (data, scales))
        weight = assemble(data, scales, WeightKind(n=len(data), k=2 * data.shape[1]))
        return matmul(
            x,
            weight,
            quantize_input=getattr(self, "quantize_input", False),
            bias=getattr(self, "bias", None),
            dtype=dtype,
            input_rounding=getattr(self, "input_rounding", "even"),
            rotation=getattr(self, "input_rotation", None),
        )
