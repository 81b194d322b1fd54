"""Quantises a float checkpoint while transformers loads it: each weight as soon as it has come."""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..formats.mxfp4 import BLOCK
from ..models.convert import quantize_matrix, quantize_model
from ..models.replace import find_layers, pack_layer, replace_layer
from ..nn.packed import Product
from . import compat
from .choices import Choices

# The steps by which transformers makes a stack of experts' matrices. They only move whole rows.
_STACKING = [("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]


class _Step:
    """A function as a `ConversionOps`. transformers copies each converter, and must not copy the model with it."""

    def __init__(self, convert: Callable[..., dict[str, Any]]) -> None:
        self.convert = convert

    def __deepcopy__(self, memo: Any) -> "_Step":
        return self


class Quantizing:
    """transformers runs it as a `ConversionOps`."""

    def __init__(self, model: Any, choices: Choices) -> None:
        self._model, self._options = model, choices.options(float_model=True)
        # The model is still on the meta device, so a rehearsal costs nothing. It gives the warnings too.
        twin = copy.deepcopy(model)
        vars(twin.config).pop("quantization_config", None)
        twin.tie_weights(recompute_mapping=False)
        kept = quantize_model(twin, **self._options).state_dict(keep_vars=True)
        if not hasattr(twin.config, "quantization_config"):
            raise ValueError(f"no layer of {model.name_or_path} is left to quantise; skip is {choices.skip!r}")
        self._record = twin.config.quantization_config
        self._layers = {
            f"{name}.{matrix}": layer
            for layer in find_layers(model)
            for name in layer.names
            for matrix in layer.matrices
        }
        self._quantized: dict[nn.Module, dict[str, Any]] = defaultdict(dict)  # of layers that wait for another weight
        self._as_bytes: dict[str, list[int]] = {}  # the columns of data and of scales, for a stack that comes so
        self._changed: list[list[Any]] = []
        self.waiting = {key for key, _ in model.named_parameters() if not isinstance(kept.get(key), nn.Parameter)}

    def _quantize(self, key: str, weight: torch.Tensor) -> Any:
        return quantize_matrix(self._layers[key], weight, self._options["rounding"], self._options["rotation"])

    def go_before(self, conversions: list[Any]) -> None:
        """Has experts quantised before transformers stacks them, for which it holds the stack twice."""
        for steps in (getattr(each, "operations", []) for each in conversions):
            if [(type(step).__name__, getattr(step, "dim", None)) for step in steps] in _STACKING:
                steps.insert(0, _Step(self._quantize_experts))
                self._changed.append(steps)

    def _quantize_experts(self, parts: dict[str, Any], full_layer_name: str, **options: Any) -> dict[str, Any]:
        """Each matrix becomes rows of bytes: the data, and then its scales."""
        key, pieces = full_layer_name, [piece for part in parts.values() for piece in part]
        if key not in self.waiting or not self._layers[key].is_stack or self._layers[key].transposed:
            return parts
        experts, n, k = self._model.get_parameter(key).shape
        if [piece.shape for piece in pieces] != [(n // len(parts), k)] * (experts * len(parts)):
            return parts  # transformers reports it
        self._as_bytes[key] = [k // 2, k // BLOCK]
        return {name: [torch.cat(self._quantize(key, piece)[0], 1) for piece in part] for name, part in parts.items()}

    def _take(self, key: str, weight: torch.Tensor) -> None:
        layer, options = self._layers[key], self._options
        done, columns = self._quantized[layer.module], self._as_bytes.get(key)
        quantized = ([part.contiguous() for part in weight.split(columns, 2)], None) if columns else None
        done[key.rpartition(".")[2]] = quantized or self._quantize(key, weight)
        if len(done) == len(layer.matrices):
            pairs, turns = zip(*map(self._quantized.pop(layer.module).get, layer.matrices), strict=True)
            product = Product.checked(options["quantize_input"], options["input_rounding"])
            replace_layer(self._model, layer, pack_layer(layer, pairs, product, turns))
            compat.leave_uninitialised(self._model, layer.names[0])

    def convert(self, tensors: dict[str, Any], missing_keys: Any = None, **options: Any) -> dict[str, Any]:
        """Takes the weights that are to be packed, and leaves any others to transformers."""
        for key in self.waiting & tensors.keys():
            value = tensors[key][0] if isinstance(tensors[key], list) else tensors[key]
            self.waiting.remove(key)
            # transformers reports any other shape.
            if key in self._as_bytes or value.shape == self._model.get_parameter(key).shape:
                del tensors[key]
                missing_keys.discard(key)
                self._take(key, value)
        return tensors

    def finish(self, missing: list[str], unexpected: list[str]) -> None:
        for steps in self._changed:  # the model keeps its converters
            del steps[0]
        if missing:
            raise ValueError(f"state_dict lacks {_listing(missing)}. Is a shard missing, or is this another model's?")
        if unexpected:
            raise ValueError(f"state_dict has {_listing(unexpected)}, for which the model has no place")
        self._model.config.quantization_config = self._record
        quantize_model(self._model, skip="*")  # so that `num_parameters` counts the packed weights


def _listing(keys: list[str]) -> str:
    return keys[0] + f" and {len(keys) - 1} more" * (len(keys) > 1)
