"""Every private name of transformers that this package uses. Read this file first after an upgrade."""

import copy
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from torch import nn
from transformers import modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION


def before_choosing_a_quantizer(kind: type, take: Callable[[Any, Any], Any]) -> None:
    """From now on `take(choices, config)` stands for a caller's `quantization_config` of this `kind`.

    transformers refuses one for a checkpoint that has its own, before it calls any hook.
    """
    choose = modeling_utils.get_hf_quantizer

    def choose_after(config: Any, choices: Any, *arguments: Any, **options: Any) -> Any:
        return choose(config, take(choices, config) if isinstance(choices, kind) else choices, *arguments, **options)

    modeling_utils.get_hf_quantizer = choose_after


def when_loaded(model: Any, finish: Callable[[Any], None]) -> None:
    """Calls `finish` with the lists of missing and unexpected keys, before they are logged and the model dispatched."""

    def adjust(report: Any) -> None:
        del model._adjust_missing_and_unexpected_keys
        model._adjust_missing_and_unexpected_keys(report)
        finish(report)

    model._adjust_missing_and_unexpected_keys = adjust


def unexpected(model: Any, keys: Iterable[str]) -> set[str]:
    """Those of `keys` that the model's class doesn't say to pass over, as it does a head for speculative decoding."""
    report = SimpleNamespace(missing_keys=set(), unexpected_keys=set(keys))
    type(model)._adjust_missing_and_unexpected_keys(model, report)
    return report.unexpected_keys


def leave_uninitialised(model: nn.Module, name: str) -> None:
    """Keeps transformers from drawing weights for a module, as its own rule or its parent's would."""
    module, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    for each in (module, *module.buffers()):
        vars(each)["_is_hf_initialized"] = True
    # Buffers that no checkpoint holds are computed by the same rules.
    if not any(child._non_persistent_buffers_set for child in parent.modules() if child is not module):
        vars(parent)["_is_hf_initialized"] = True


def usual_conversions(model: Any) -> list[Any]:
    """From the names of the model's published checkpoints to its own."""
    return [each for each in get_model_conversion_mapping(model, add_legacy=False) if type(each) is not PrefixChange]


def rebuilt_for_compressed_tensors(model: nn.Module) -> list[str]:
    """The modules that transformers replaces before it reads that format, such as Llama 4's experts."""
    patches = MODULES_TO_PATCH_FOR_QUANTIZATION.items()
    kinds = {kind for kind, patch in patches if "compressed-tensors" in patch["quantization_methods"]}
    return [name for name, module in model.named_modules() if type(module).__name__ in kinds]


def reverted(model: Any, state: dict[str, Any], conversions: list[Any]) -> dict[str, Any]:
    """As `save_pretrained` turns a model's state into a checkpoint's."""
    twin = copy.copy(model)
    twin._weight_conversions = conversions
    return revert_weight_conversion(twin, modeling_utils.remove_tied_weights_from_state_dict(state, model))


def renamed(keys: Iterable[str], conversions: list[Any], model: Any = None) -> dict[str, str]:
    """Each key after the renamings. With a model, the key of the tensor that transformers would make of it."""
    conversions = copy.deepcopy(conversions)  # they note their use
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter) and model]
    prefix_and_state = (model.base_model_prefix, model.state_dict()) if model else ()
    ordered = sorted(keys, key=dot_natural_key)
    return {key: rename_source_key(key, renamings, converters, *prefix_and_state)[0] for key in ordered}


def converted(key: str, conversions: list[Any]) -> str:
    """The key of the tensor that is made of one."""
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    return rename_source_key(key, renamings, [each for each in conversions if isinstance(each, WeightConverter)])[0]


def is_converted(key: str, conversions: list[Any]) -> bool:
    """Whether one of them does more than rename this tensor."""
    return any(isinstance(each, WeightConverter) and each.rename_source_key(key)[1] for each in conversions)
