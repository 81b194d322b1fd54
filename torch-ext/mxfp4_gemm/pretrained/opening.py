"""Opens an MXFP4 checkpoint. transformers loads the float modules, and `load_quantized` all that it leaves."""

from typing import Any

import torch
from torch import nn

from ..models.load import load_quantized
from .choices import Choices
from .compat import Transformers
from .unused import forms_of

_ROOM = "mxfp4_room"


class Opening:
    def __init__(self, library: Transformers, model: Any, tensors: dict[str, torch.Tensor], choices: Choices) -> None:
        self._library, self._model, self._tensors, self._choices = library, model, tensors, choices
        self._modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        self._aside: dict[str, dict[str, nn.Parameter]] = {}

    def _owner(self, key: str) -> str:
        """The innermost module on a key's path. For one expert's matrix, that is the whole layer of experts."""
        while key not in self._modules:
            key = key.rpartition(".")[0]
        return key

    def _closest(self, *keys: str) -> str:
        """Of a key's possible forms, the first that reaches furthest into the model."""
        forms = [form for key in keys for form in forms_of(self._model, key)]
        return min(forms, key=lambda form: form.removeprefix(self._owner(form)).lstrip(".").count("."))

    def has_the_models_names(self) -> bool:
        return all(self._owner(key) == key.rpartition(".")[0] for key in self._tensors)

    def set_aside(self, conversions: list[Any]) -> None:
        """Hides the parameters of each module that the checkpoint has quantised.

        An unsaved buffer of their packed size takes their place, so that transformers gives the module a device.
        """
        model, renamed = self._model, self._library.renamed
        self._keys = {key: self._closest(new, key) for key, new in renamed(self._tensors, conversions).items()}
        sizes: dict[str, int] = {}
        for key, tensor in self._tensors.items():
            if tensor.element_size() == 1 or not tensor.is_floating_point():
                owner = self._owner(self._keys[key])
                sizes[owner] = sizes.get(owner, 0) + tensor.nbytes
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

    def finish(self, missing: list[str], unexpected: list[str]) -> None:
        model, choices = self._model, self._choices
        state = {key: value for key, value in model.state_dict().items() if key not in missing}
        stored = {key: self._keys[key] for key in self._left}
        devices = self._restore()
        model.config.quantization_config = choices.stated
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
