"""Quantises a model's layers in place."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from ..formats.mxfp4 import ROUNDING_CARRY
from ..ops.quantize import quantize
from ..spec import checks
from . import answers, record
from .packed import PackedModule
from .replace import find_layers, pack_layer, replace_layer

Model = TypeVar("Model", bound=nn.Module)


def _patterns(skip: Iterable[str]) -> list[str]:
    patterns = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip is {skip!r}; expected patterns of module names, such as ('lm_head', '*.mlp.gate')")
    return patterns


def _matches(name: str, patterns: list[str]) -> bool:
    """Whether a pattern matches this module or one that holds it."""
    parent, _, last = name.rpartition(".")
    matched = any(fnmatchcase(name, pattern) or fnmatchcase(last, pattern) for pattern in patterns)
    return matched or (bool(parent) and _matches(parent, patterns))


def quantize_model(
    model: Model, *, quantize_input: bool = False, rounding: str = "even", skip: Iterable[str] = ("lm_head",)
) -> Model:
    """Packs `model`'s linear layers and gpt-oss experts in place: weight-only, or W4A4 with `quantize_input`.

    `skip` holds fnmatch patterns, matched against a module's full name or its last part; a match leaves the module
    and all that it holds. A layer that can't be converted is left as it is, with a warning. Returns `model`.
    """
    checks.flag("quantize_input", quantize_input)
    checks.choice("rounding", rounding, ROUNDING_CARRY)
    patterns = _patterns(skip)
    layers = [
        layer
        for layer in find_layers(model)
        if not isinstance(layer.module, PackedModule) and not any(_matches(name, patterns) for name in layer.names)
    ]
    for layer in layers:
        if layer.obstacle:
            warnings.warn(f"{layer.names[0]} is left unquantised: {layer.obstacle}", stacklevel=2)
    changes = any(not layer.obstacle for layer in layers)
    while layers:
        layer = layers.pop(0)  # so that each float weight is freed as soon as it is replaced
        if not layer.obstacle:
            weights = [quantize(layer.float_weight(matrix), rounding=rounding) for matrix in layer.matrices]
            replace_layer(model, layer, pack_layer(layer, weights, quantize_input))
    if changes:
        record.write(model, loaded=False)
        answers.attach(model)
    return model
