"""Answers, as the float model would, what peft and transformers ask of a model's weights: dtype, device and size.

They ask `parameters()`, and packed weights are buffers. A real parameter in their place would need a key in the state
dict, or break whatever offloads and shards by those keys.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..nn.linear import Linear
from ..nn.packed import PackedModule
from ..runtime import compat
from .saving import PackedModel


class Answers(nn.Module):
    """Its methods go on another module. It shares that one's members, as holding the module would make a cycle."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        compat.share_members(module, self)
        self.kind: Any = getattr(module, "_float_class", type(module))

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Where packing has left none, an empty one, since callers take the first for its device and dtype."""
        found = list(super().parameters(recurse))
        if recurse and not found:
            layers = [module for module in self.modules() if isinstance(module, Linear)]
            found = [nn.Parameter(torch.empty(0, dtype=one._dtype, device=one.weight.device), False) for one in layers]
            return iter(found[:1])
        return iter(found)

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        packed = (module for module in self.modules() if isinstance(module, PackedModule) and not only_trainable)
        weights = sum(module._weight(slot).shape.numel() for module in packed for slot in module._slots)
        return weights + self.kind.num_parameters(self, only_trainable, exclude_embeddings)


def attach(model: nn.Module) -> None:
    """To the modules of transformers that hold packed layers."""
    for module in model.modules():
        if "config" in vars(module) and any(isinstance(child, PackedModule) for child in module.modules()):
            if hasattr(module, "save_pretrained") and not isinstance(module, PackedModel):
                module.__class__ = PackedModel._class_for(type(module))
            if hasattr(type(module), "num_parameters"):
                vars(module)["num_parameters"] = Answers(module).num_parameters
            if next(module.named_parameters(), None) is None:
                vars(module)["parameters"] = Answers(module).parameters
