"""Layers for `kernels.kernelize`, which puts a layer's `forward` on a module of the model's own."""

from typing import Any

import torch
from torch import nn

from .formats.prepared import WeightKind
from .models.gpt_oss import MXFP4ExpertsLayout  # noqa: F401 (transformers looks for it beside the layer)
from .nn.experts import checked_gate
from .nn.linear import Linear
from .nn.packed import Product, operand
from .ops.matmul import matmul
from .ops.moe import EXPERTS
from .ops.weight import Weight, assemble
from .spec import checks
from .spec.activations import Gate
from .spec.options import Options

__all__ = ["MXFP4Experts", "MXFP4Linear"]

_SWIGLU: dict[str, Any] = {"activation": "silu", "alpha": 1.0, "beta": 0.0, "limit": None, "up_limit": None}


def _as_it_lies(data: torch.Tensor, scales: torch.Tensor) -> Weight:
    checks.packed_pair(data, scales)
    data, scales = (part.detach().view(torch.uint8) for part in (data, scales))
    data, scales = (part if part.stride(-1) == 1 else part.contiguous() for part in (data, scales))
    return assemble(data, scales, WeightKind(n=data.shape[-2], k=2 * data.shape[-1]))


def _stack(module: nn.Module, name: str) -> Weight:
    blocks = getattr(module, f"{name}_blocks")
    checks.rank(f"{name}_blocks", blocks.shape, "(E, N, K/32, 16)", 4, 4)
    return _as_it_lies(blocks.flatten(2), getattr(module, f"{name}_scales"))


def _product(module: nn.Module) -> Product:
    return Product.checked(getattr(module, "quantize_input", False), getattr(module, "input_rounding", "even"))


class MXFP4Experts(nn.Module):
    """For a module with gpt-oss's tensors: `gate_up_proj_blocks` (E, 2I, H/32, 16), in which the gate's rows and up's
    alternate, `down_proj_blocks` (E, H, I/32, 16), their `_scales`, and optionally their `_bias`.

    Its gate is SwiGLU, unless the module has `Experts`' `activation`, `alpha`, `beta`, `limit` or `up_limit`;
    `quantize_input` and `input_rounding` count too. It reads the tensors as they lie.
    """

    has_backward = True
    can_torch_compile = True

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        (x, dtype), product = operand(hidden_states), _product(self)
        gate_up, down = _stack(self, "gate_up_proj"), _stack(self, "down_proj")
        experts, hidden, inner = down.shape
        if tuple(gate_up.shape) != (expected := (experts, 2 * inner, hidden)):
            raise ValueError(
                f"gate_up_proj has weights of shape {tuple(gate_up.shape)}; expected {expected}, by down's"
            )
        gate = checked_gate(Gate(**{name: getattr(self, name, usual) for name, usual in _SWIGLU.items()}))
        options = Options(
            dtype=dtype,
            kind=gate_up._kind,
            down_kind=down._kind,
            quantize_input=product.quantize_input,
            rounding=product.input_rounding,
            interleaved=True,
            **gate._asdict(),
        )
        tensors = {
            "x": x,
            "w": gate_up._data,
            "w_scales": gate_up._scales,
            "bias": getattr(self, "gate_up_proj_bias", None),
            "down_w": down._data,
            "down_w_scales": down._scales,
            "down_bias": getattr(self, "down_proj_bias", None),
            "ids": top_k_index,
            "weights": top_k_weights,
            "expert_map": None,
        }
        return EXPERTS(options, tensors, None)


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
        return matmul(
            x,
            _as_it_lies(self.weight, self.weight_scale),
            bias=getattr(self, "bias", None),
            dtype=dtype,
            **_product(self)._asdict(),
            rotation=getattr(self, "input_rotation", None),
        )
