"""Decides which of a model's layers stay float: those that the caller's patterns name, or else the usual ones."""

import difflib
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from ..checkpoints.targets import REGEX, regex
from .replace import Layer

_HEAD = "lm_head"
_HEADS_AND_ROUTERS = ("*lm_head", "score", "classifier", "router", "router_*", "*_router")
_GATES = re.compile(r"(^|[._])gate(\.|$)")
_PUBLISHED_AS_FLOAT = "GptOssAttention"


def _named(modules: dict[str, nn.Module], pattern: str) -> list[nn.Module]:
    """`lm_head` stands for the output embeddings too, whatever a transformers model calls them."""
    if pattern.startswith(REGEX):
        return [modules[name] for name in filter(regex(pattern.removeprefix(REGEX)).match, modules)]
    found = [modules[name] for name in modules if any(fnmatchcase(n, pattern) for n in (name, name.split(".")[-1]))]
    heads = (getattr(module, "get_output_embeddings", None) for module in modules.values() if pattern == _HEAD)
    return found + [head for getter in heads if getter and isinstance(head := getter(), nn.Module)]


def _usual(modules: dict[str, nn.Module], layers: list[Layer]) -> list[nn.Module]:
    """A gate that widens its input is half of a gated MLP. Any other scales or chooses, and is small."""
    gates = (layer for layer in layers if _GATES.search(layer.names[0]))
    return [
        *(module for pattern in (_HEAD, *_HEADS_AND_ROUTERS) for module in _named(modules, pattern)),
        *(gate.module for gate in gates if not gate.is_stack and gate.shape("weight")[0] <= gate.shape("weight")[1]),
        *(module for module in modules.values() if type(module).__name__ == _PUBLISHED_AS_FLOAT),
    ]


def skipped(model: nn.Module, layers: list[Layer], skip: Iterable[str] | None) -> set[nn.Module]:
    """The modules that `skip` names, and all that they hold."""
    modules = dict(model.named_modules(remove_duplicate=False))
    found = _usual(modules, layers) if skip is None else []
    for pattern in [skip] if isinstance(skip, str) or not isinstance(skip, Iterable | None) else skip or ():
        if not isinstance(pattern, str):
            raise TypeError(f"skip has {pattern!r}; expected patterns of module names, such as ('lm_head', '*.mlp')")
        found += (named := _named(modules, pattern))
        # A model with no head loses nothing by `lm_head`, and one with no layers nothing by any pattern.
        if not named and pattern != _HEAD and layers:
            names = {*modules, *(name.rpartition(".")[2] for name in modules)} - {""}
            nearest = ", ".join(difflib.get_close_matches(pattern.removeprefix(REGEX), names, cutoff=0))
            raise ValueError(f"skip has {pattern!r}, which matches no module. The nearest names are {nearest}")
    return {module for parent in found for module in parent.modules()}
