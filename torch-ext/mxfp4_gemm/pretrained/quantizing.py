"""Quantises a float checkpoint while transformers loads it: each layer as soon as its weights have come."""

import copy
import warnings
from collections import defaultdict
from typing import Any

from torch import nn

from ..models.convert import quantize_model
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
        self._places = defaultdict(list)
        for name, module in model.named_modules(remove_duplicate=False):
            self._places[id(module)].append(name)
        self.waiting = {key for key, _ in model.named_parameters() if not isinstance(kept.get(key), nn.Parameter)}

    def _pack(self, name: str) -> None:
        module = self._model.get_submodule(name)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            packed = quantize_model(nn.Sequential(module), **self._options | {"skip": ()})[0]
        for place in self._places[id(module)]:
            self._model.set_submodule(place, packed)
        compat.leave_uninitialised(self._model, name)

    def convert(self, tensors: dict[str, Any], missing_keys: Any = None, **options: Any) -> dict[str, Any]:
        """Takes the weights that are to be packed, and leaves any others to transformers."""
        for key in self.waiting & tensors.keys():
            value = tensors[key][0] if isinstance(tensors[key], list) else tensors[key]
            name, _, matrix = key.rpartition(".")
            module = self._model.get_submodule(name)
            self.waiting.remove(key)
            if value.shape == getattr(module, matrix).shape:  # or else transformers reports it
                del tensors[key]
                missing_keys.discard(key)
                setattr(module, matrix, nn.Parameter(value, requires_grad=False))
                if not any(
                    f"{name}.{other}" in missing_keys
                    for other, each in module.named_parameters()
                    if each.dim() == value.dim()
                ):
                    self._pack(name)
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
