"""`save_pretrained` for a transformers model that holds packed layers."""

import os
from pathlib import Path
from typing import Any

from ..checkpoints.folder import replacing


class PackedModel:
    """Packing makes this a base of a transformers model, whose class keeps its name.

    A method that was set on the model itself would make a cycle, and keep its memory after the last use.
    """

    _float_class: Any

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

    def save_pretrained(
        self: Any,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """transformers' own, but a checkpoint that is in the folder stays whole until the new one is."""
        save, folder = self._float_class.save_pretrained, Path(save_directory)
        if getattr(self, "_hf_peft_config_loaded", False) or not self.should_save_on_this_rank(is_main_process):
            return save(self, save_directory, is_main_process, state_dict, **options)  # an adapter alone, or nothing
        if quantizer := getattr(self, "hf_quantizer", None):
            quantizer.is_serializable()
        with replacing(folder, options.get("variant")) as new:
            save(self, new, state_dict=state_dict, **{"repo_id": folder.name} | options)
