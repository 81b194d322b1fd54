"""Opens an MXFP4 checkpoint. transformers loads the float modules, and `load_quantized` all that it leaves."""

import copy
from typing import Any

import torch
from torch import nn

from ..checkpoints import fp8, method_of, mlx, modelopt
from ..checkpoints.other_formats import Fp8
from ..checkpoints.recipe import Recipe
from ..checkpoints.tensors import Packed, Quantized, Tensors, scan
from ..models import keys, record
from ..models.load import load_quantized
from . import compat, fp8_layers, mimo
from .choices import Choices
from .origin import Origin
from .unused import forms_of

_SAVED_AS_THEY_CAME = fp8.METHOD, mlx.METHOD, modelopt.METHOD
_ROOM = "mxfp4_room"


class Opening:
    def __init__(self, library: compat.Transformers, model: Any, tensors: Tensors, choices: Choices) -> None:
        self._library, self._model, self._tensors, self._choices = library, model, tensors, choices
        self._modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        self._aside: dict[str, dict[str, nn.Parameter]] = {}
        if model.config.model_type == mimo.MODEL_TYPE:
            compat.pass_over(model, mimo.TOWERS)
        self._fused = mimo.fused(model, tensors)
        self._parts = mimo.split(model, self._fused) if self._fused else {}

    def _owner(self, key: str) -> str:
        return keys.owner(key, self._modules)

    def _closest(self, *forms: str) -> str:
        """Of a key's possible forms, the first that reaches furthest into the model."""
        every = {each: keys.placed(each, self._modules) for form in forms for each in forms_of(self._model, form)}
        return min(every, key=lambda form: every[form].removeprefix(self._owner(every[form])).lstrip(".").count("."))

    def _renamed(self, conversions: list[Any]) -> dict[str, str]:
        """transformers' rules are for floats, so each tensor of a quantised weight goes where its floats would."""
        names = {key: name for name, each in self._weights.items() for key in each.keys if key.startswith(f"{name}.")}
        as_floats = {key: f"{names[key]}.weight" if key in names else key for key in self._tensors}
        renamed = self._library.renamed(set(as_floats.values()), conversions)
        found = {key: self._closest(new, key) for key, new in renamed.items()}
        return {
            key: found[form].removesuffix(".weight") + key.removeprefix(names[key]) if key in names else found[form]
            for key, form in as_floats.items()
        }

    def has_the_models_names(self) -> bool:
        return all(self._owner(key) == key.rpartition(".")[0] for key in self._tensors)

    def set_aside(self, conversions: list[Any]) -> None:
        """Hides the parameters of each module that the checkpoint has quantised.

        An unsaved buffer of their final size takes their place, so that transformers gives the module a device.
        """
        model, renamed = self._model, self._library.renamed
        self._tensors = {key: value for key, value in self._tensors.items() if key not in self._fused} | self._parts
        self._weights: dict[str, Quantized] = scan(self._tensors)[0]
        self._renamings = self._renamed(conversions)
        self._keys = {key: keys.placed(new, self._modules) for key, new in self._renamings.items()}
        sizes: dict[str, int] = {}
        for key, tensor in self._tensors.items():
            if tensor.element_size() == 1 or not tensor.is_floating_point():
                owner = self._owner(self._keys[key])
                sizes[owner] = sizes.get(owner, 0) + tensor.nbytes
        for weight in self._weights.values():
            module = self._modules[owner := self._owner(self._keys[weight.keys[0]])]
            if not isinstance(weight, Packed) or isinstance(module, nn.Embedding):
                sizes[owner] = sum(parameter.nbytes for parameter in module.parameters(recurse=False))
        ties = {pair: [key.rpartition(".")[0] for key in pair] for pair in model.all_tied_weights_keys.items()}
        self._ties = dict(pair for pair, owners in ties.items() if sizes.keys() & owners)
        for pair in self._ties.items():
            del model.all_tied_weights_keys[pair[0]]
            sizes = dict.fromkeys(ties[pair], 0) | sizes
        for name, size in sizes.items():
            module = self._modules[name]
            if parameters := dict(module.named_parameters(recurse=False)):
                self._aside[name] = parameters
                for key, parameter in parameters.items():
                    delattr(module, key)
                    setattr(module, key, parameter.data)
                module.register_buffer(_ROOM, torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)
        state, targets = model.state_dict(), renamed(self._tensors, conversions, model)
        self._left = [key for key, target in targets.items() if target not in state and key not in state]
        self._targets = {key: target if target in state else key for key, target in targets.items()}
        self._conversions = copy.deepcopy(conversions)

    def _restore(self) -> dict[str, torch.device]:
        """Undoes `set_aside`, and returns each module's device."""
        devices = {}
        for name, parameters in self._aside.items():
            devices[name] = getattr(module := self._modules[name], _ROOM).device
            delattr(module, _ROOM)
            for key, parameter in parameters.items():
                setattr(module, key, parameter)
        for target, source in self._ties.items():
            owner, _, key = target.rpartition(".")
            setattr(self._modules[owner], key, self._model.get_parameter(source))
        self._model.all_tied_weights_keys.update(self._ties)
        return devices

    def _fp8_weights(self) -> dict[str, tuple[str, Fp8]]:
        """Each with its name in the checkpoint, by that in the model."""
        found = ((name, weight) for name, weight in self._weights.items() if isinstance(weight, Fp8))
        return {self._keys[weight.keys[0]].removesuffix(".weight"): (name, weight) for name, weight in found}

    def finish(self, missing: list[str], unexpected: list[str]) -> None:
        model, choices = self._model, self._choices
        state = {key: value for key, value in model.state_dict().items() if key not in missing}
        stored = {key: self._keys[key] for key in self._left}
        devices = self._restore()
        model.config.quantization_config = choices.stated
        self._floats, settle = list(state), None
        if choices.stated and choices.quantize_input is not False and (weights := self._fp8_weights()):
            recipe = Recipe([choices.stated], choices.product())
            settle = fp8_layers.hand_over(self._library, model, weights, devices, recipe)
        bar, seen = self._library.progress_bar(total=len(devices), desc="Packing MXFP4 layers"), set()

        def device_of(name: str) -> torch.device:
            bar.update(name not in seen)
            seen.add(name)
            return devices[name]

        with bar:
            load_quantized(
                model,
                state | {key: self._tensors[key] for key in stored},
                quantize_input=choices.quantize_input,
                input_rounding=choices.input_rounding,
                device=device_of,
                rename=lambda key: stored.get(key, key),
            )
        if settle:
            settle(model)

    def origin(self, files: dict[str, Any]) -> Origin | None:
        """After `finish`. None where compressed-tensors' format, or gpt-oss's, holds all that the checkpoint does."""
        model, weights = self._model, self._weights.values()
        is_usual = all(
            type(each) is Packed and self._keys[each.keys[0]] == self._renamings[each.keys[0]] for each in weights
        )
        if is_usual and method_of(self._choices.stated or {}) not in _SAVED_AS_THEY_CAME:
            return None
        packed, state, left = record.packed_layers(model), dict(model.named_parameters()), set(self._left)
        floats: dict[str, str | None] = dict.fromkeys(self._floats)
        held = {key for each in weights for key in each.keys if self._owner(self._keys[key]) in packed}
        for key in self._tensors.keys() - left:
            target = self._targets[key]
            if key == target or not self._library.is_converted(self._renamings[key], self._conversions):
                floats[target] = key
            if target in state and state[target].dtype == self._tensors[key].dtype:
                held.add(key)
        own = {key: value for key, value in self._tensors.items() if key not in self._parts}
        return Origin(
            tensors={key: value.to("meta") if key in held else value for key, value in own.items()},
            keys={key: self._keys[key] for key in self._left if key not in model._unused_tensors},
            floats=floats,
            fused=self._fused,
            packed=list(packed),
            files=files,
        )
