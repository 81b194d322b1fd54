"""Keeps pickles open from one release to the next: new ones name only the package's exports, and old ones are upgraded.

Versions 1.0 and 1.1 named the private modules that their classes were in. Version 1.1 also wrote again, as they were,
the layers that it had read from a pickle of 1.0.
"""

import sys
from collections import OrderedDict
from types import ModuleType
from typing import Any

import torch
from torch import nn

_GONE = ("_facts", "_infos", "_slots", "_unfilled")
_GPT_OSS_GATE = {"interleaved": True, "activation": "silu", "beta": 1.0, "batch_invariant": False}
_LATER_GATE = {"up_limit": None, "gated": True}


def upgraded(layer: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """A packed layer's state, with what earlier versions lacked."""
    state = {"input_rounding": "even"} | {name: value for name, value in state.items() if name not in _GONE}
    if isinstance(layer, nn.Linear):
        state["_buffers"].setdefault("input_rotation", None)
        return {"_dtype": torch.float32} | state
    return _GPT_OSS_GATE | _LATER_GATE | state if "alpha" in state else state


def register(root: str) -> None:
    """`root` is the package's name, which `kernels` chooses anew for each build."""
    package: Any = sys.modules[root]

    class Answers(nn.Module):
        """It shared a transformers module's members, and had that one's `parameters` and `num_parameters`."""

        def __setstate__(self: Any, state: dict[str, Any]) -> None:
            kind = state.pop("kind")
            nn.Module.__setstate__(self, state)
            self.__class__ = package.PackedModel._class_for(kind) if hasattr(kind, "num_parameters") else nn.Module

    fused, grouped = package.FusedExperts, package.GroupedExperts
    for export in package.Linear, package.Experts, fused, grouped, package.Llama4Moe, package.PackedModel:
        export.__module__ = root
    old_modules = {
        "linear": {"Linear": package.Linear},
        "experts": {"GptOssExperts": fused},
        "nn.stacks": {"GptOssExperts": fused, "FusedExperts": fused, "GroupedExperts": grouped},
        "nn.answers": {"Answers": Answers},
        "nn.record": {"Record": OrderedDict},  # a dict with attributes
    }
    for name, members in old_modules.items():
        module = ModuleType(f"{root}.{name}")
        vars(module).update(members)
        sys.modules[module.__name__] = module
