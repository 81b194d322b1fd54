"""`save_pretrained` for a transformers model that holds packed layers."""

import copy
import json
import os
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from ..checkpoints import gpt_oss, method_of, quark
from ..checkpoints.folder import replacing
from ..checkpoints.tensors import Tensors
from . import export, record

_OWN_KEYS = "mxfp4_transformers.from_pretrained opens it, and other readers may refuse it"


def _to_host(module: nn.Module, state: Tensors, prefix: str, metadata: Any) -> None:
    """A packed layer's state is a copy, and the GPU may have no room for those of all layers."""
    state.update({key: value.cpu() for key, value in state.items() if key.startswith(prefix)})


def _state(model: Any, state: Tensors | None) -> Tensors:
    if wrapped := next((name for name, _ in model.named_modules() if name.endswith(".base_layer")), None):
        raise ValueError(f"{wrapped} is inside an adapter; expected the model that peft returned, or that one unloaded")
    with ExitStack() as hooks:
        for layer in record.packed_layers(model).values():
            hooks.enter_context(layer.register_state_dict_post_hook(_to_host))
        return dict(model.state_dict() if state is None else state)


def _as_it_came(model: Any, state: Tensors) -> tuple[Tensors, dict[str, Any]] | None:
    """The tensors and the config's files, for a checkpoint that only its own format holds whole."""
    save = getattr(getattr(model, "hf_quantizer", None), "as_it_came", None)
    try:
        found = save and save(model, state)
    except ValueError as error:
        reason = f"as {error}. Weights that were expanded are saved as floats"
        warnings.warn(f"this save is not in the format of the model's checkpoint, {reason}", stacklevel=3)
        return None
    if not found:
        return None
    tensors, files, notes = found
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return model._unused_tensors | tensors, files


def _writing(config: Any, files: dict[str, Any]) -> Any:
    """A copy of `config` that saves these files in place of its own."""

    def save_pretrained(folder: str, **options: Any) -> None:
        config.save_pretrained(folder, **options)  # with any code of its own
        for name, contents in files.items():
            Path(folder, name).write_text(json.dumps(contents, indent=2) + "\n")

    twin = copy.copy(config)
    twin.save_pretrained = save_pretrained
    return twin


def _contents(model: Any, state: Tensors, published: bool) -> tuple[Tensors, Any]:
    """The tensors to write, and their `quantization_config`."""
    layers, own = record.packed_layers(model), getattr(model.config, "quantization_config", None)
    config = own if own and method_of(own) == quark.METHOD else record.describe(model.config, layers)
    find_names = getattr(getattr(model, "hf_quantizer", None), "checkpoint_names", None)
    if published and find_names and method_of(config) != gpt_oss.METHOD:
        if reason := next(export.obstacles(model, layers, names := find_names(model)), None):
            warnings.warn(f"this save is not in compressed-tensors' format, as {reason}. {_OWN_KEYS}", stacklevel=3)
        else:
            state, config = export.compressed(model, layers, state, names)
    return model._unused_tensors | state, config if config is own else config | model._unused_entries


def _forget_quantization(config: Any) -> None:
    """In the configs of a composite model's parts too."""
    vars(config).pop("quantization_config", None)
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        _forget_quantization(part)


class PackedModel:
    """Packing makes this a base of a transformers model, whose class keeps its name.

    A method that was set on the model itself would make a cycle, and keep its memory after the last use.
    """

    _float_class: Any
    _unused_tensors: Tensors = {}  # under their checkpoint's names
    _unused_entries: dict[str, Any] = {}  # of its config, which account for them

    @classmethod
    def _class_for(cls, base: type) -> type:
        known = (each for each in PackedModel.__subclasses__() if each._float_class is base)
        members = {"__module__": base.__module__, "__doc__": base.__doc__, "_float_class": base}
        return next(known, None) or type(base.__name__, (PackedModel, base), members)

    @classmethod
    def _blank(cls, base: type) -> Any:
        return object.__new__(cls._class_for(base))

    @classmethod
    def _blank_of_peft(cls, base: type) -> Any:
        """Here so that a pickle of a model with adapters names only what is public."""
        from .adapters import extended

        return object.__new__(extended(base))

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedModel._blank, (self._float_class,), vars(self)

    def num_parameters(self: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """As the float model counts them."""
        packed = () if only_trainable else record.packed_layers(self).values()
        weights = sum(layer._weight(slot).shape.numel() for layer in packed for slot in layer._slots)
        return weights + self._float_class.num_parameters(self, only_trainable, exclude_embeddings)

    def dequantize(self: Any, dtype: Any = None) -> Any:
        """`dequantize_model`."""
        from .restore import dequantize_model

        return dequantize_model(self, dtype)

    def save_pretrained(
        self: Any,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """transformers' own, but a checkpoint that is in the folder stays whole until the new one is."""
        save, folder = self._float_class.save_pretrained, Path(save_directory)
        writes_layers = record.packed_layers(self) and not getattr(self, "_hf_peft_config_loaded", False)
        if not (writes_layers and self.should_save_on_this_rank(is_main_process)):
            return save(self, save_directory, is_main_process, state_dict, **options)
        state, published = _state(self, state_dict), options.pop("save_original_format", True)
        twin = copy.copy(self)
        twin.config, twin.hf_quantizer = copy.deepcopy(self.config), None
        _forget_quantization(twin.config)
        if published and (found := _as_it_came(self, state)):
            state, twin.config = found[0], _writing(twin.config, found[1])
        else:
            state, twin.config.quantization_config = _contents(self, state, published)
        with replacing(folder, options.get("variant")) as new:
            save(twin, new, state_dict=state, save_original_format=False, **{"repo_id": folder.name} | options)
