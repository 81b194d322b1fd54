"""`save_pretrained` for a transformers model that holds packed layers."""

import copy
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


def _contents(model: Any, state: Tensors | None, published: bool) -> tuple[Tensors, Any]:
    """The tensors to write, and their `quantization_config`."""
    layers, own = record.packed_layers(model), getattr(model.config, "quantization_config", None)
    if wrapped := next((name for name, _ in model.named_modules() if name.endswith(".base_layer")), None):
        raise ValueError(f"{wrapped} is inside an adapter; expected the model that peft returned, or that one unloaded")
    with ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(layer.register_state_dict_post_hook(_to_host))
        state = dict(model.state_dict() if state is None else state)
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

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedModel._blank, (self._float_class,), vars(self)

    def num_parameters(self: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """As the float model counts them."""
        packed = () if only_trainable else record.packed_layers(self).values()
        weights = sum(layer._weight(slot).shape.numel() for layer in packed for slot in layer._slots)
        return weights + self._float_class.num_parameters(self, only_trainable, exclude_embeddings)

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
        state, config = _contents(self, state_dict, options.pop("save_original_format", True))
        twin = copy.copy(self)
        twin.config, twin.hf_quantizer = copy.deepcopy(self.config), None
        _forget_quantization(twin.config)
        twin.config.quantization_config = config
        with replacing(folder, options.get("variant")) as new:
            save(twin, new, state_dict=state, save_original_format=False, **{"repo_id": folder.name} | options)
