"""Quantises a float checkpoint while transformers loads it: each weight as soon as it has come."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from ..models.convert import quantize_matrix, quantize_model
from ..models.replace import find_layers, pack_layer, replace_layer
from ..nn.packed import Product
from . import compat
from .choices import Choices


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
        self.waiting = {key for key, _ in model.named_parameters() if not isinstance(kept.get(key), nn.Parameter)}

    def _take(self, key: str, weight: torch.Tensor) -> None:
        layer, options = self._layers[key], self._options
        done = self._quantized[layer.module]
        done[key.rpartition(".")[2]] = quantize_matrix(layer, weight, options["rounding"], options["rotation"])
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
            if value.shape == self._model.get_parameter(key).shape:  # or else transformers reports it
                del tensors[key]
                missing_keys.discard(key)
                self._take(key, value)
        return tensors

    def finish(self, missing: list[str], unexpected: list[str]) -> None:
        if missing:
            raise ValueError(f"state_dict lacks {_listing(missing)}. Is a shard missing, or is this another model's?")
        if unexpected:
            raise ValueError(f"state_dict has {_listing(unexpected)}, for which the model has no place")
        self._model.config.quantization_config = self._record
        quantize_model(self._model, skip="*")  # so that `num_parameters` counts the packed weights


def _listing(keys: list[str]) -> str:
    return keys[0] + f" and {len(keys) - 1} more" * (len(keys) > 1)
