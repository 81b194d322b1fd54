"""Every name of transformers that this package uses, most of them private. Read this file first after an upgrade."""

import copy
import re
import sys
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from torch import nn

_OLDEST = 5, 17


class Transformers:
    """What is needed of the `transformers` module. Unlike a module, it can be pickled."""

    def __init__(self, transformers: Any) -> None:
        if getattr(transformers, "__name__", None) != "transformers":
            raise TypeError(f"the first argument is {transformers!r}; expected the transformers module itself")
        if tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) < _OLDEST:
            raise ImportError(
                f"transformers is {transformers.__version__}; expected {_OLDEST[0]}.{_OLDEST[1]} or later"
            )
        # transformers may replace its own module, and the caller's then has only the submodules that it exports.
        modeling, loading = transformers.modeling_utils, transformers.core_model_loading
        self.config_class, self.auto_config = transformers.PreTrainedConfig, transformers.AutoConfig
        self._causal, self._with_images = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText
        self.quantizer_class = transformers.quantizers.HfQuantizer
        self.has_accelerate = transformers.utils.is_accelerate_available
        self.progress_bar = transformers.logging.tqdm
        self.shows_progress = transformers.logging.is_progress_bar_enabled
        self.read_file, self.fetch_file = modeling.load_state_dict, transformers.utils.cached_file
        self.find_adapter = transformers.utils.find_adapter_config_file
        self.has_peft = transformers.utils.is_peft_available
        self._integrations = transformers.integrations.__name__
        self._untied = modeling.remove_tied_weights_from_state_dict
        self._conversions = modeling.get_model_conversion_mapping
        self._prefix_change, self._renaming = loading.PrefixChange, loading.WeightRenaming
        self._converter, self._natural_order = loading.WeightConverter, loading.dot_natural_key
        self._rename, self._revert = loading.rename_source_key, loading.revert_weight_conversion
        patches = transformers.quantizers.base.MODULES_TO_PATCH_FOR_QUANTIZATION.items()
        self._rebuilt = {kind for kind, patch in patches if "compressed-tensors" in patch["quantization_methods"]}

    def class_for(self, config: Any, auto_class: Any) -> Any:
        """`auto_class`, unless that is the default and the model is known only with its vision tower, as Step is."""
        causal, with_images = (type(config) in each._model_mapping for each in (self._causal, self._with_images))
        causal |= self._causal.__name__ in (getattr(config, "auto_map", None) or ())
        return self._with_images if auto_class is self._causal and with_images and not causal else auto_class

    def usual_conversions(self, model: Any) -> list[Any]:
        """From the names of the model's published checkpoints to its own."""
        return [each for each in self._conversions(model, add_legacy=False) if type(each) is not self._prefix_change]

    def rebuilt_for_compressed_tensors(self, model: nn.Module) -> list[str]:
        """The modules that transformers replaces before it reads that format, such as Llama 4's experts."""
        return [name for name, module in model.named_modules() if type(module).__name__ in self._rebuilt]

    def reverted(self, model: Any, state: dict[str, Any], conversions: list[Any]) -> dict[str, Any]:
        """As `save_pretrained` turns a model's state into a checkpoint's."""
        twin = copy.copy(model)
        twin._weight_conversions = conversions
        return self._revert(twin, self._untied(state, model))

    def _by_kind(self, conversions: list[Any]) -> tuple[list[Any], list[Any]]:
        renamings = [each for each in conversions if isinstance(each, self._renaming)]
        return renamings, [each for each in conversions if isinstance(each, self._converter)]

    def renamed(self, keys: Iterable[str], conversions: list[Any], model: Any = None) -> dict[str, str]:
        """Each key after the renamings. With a model, the key of the tensor that transformers would make of it."""
        renamings, converters = self._by_kind(copy.deepcopy(conversions))  # they note their use
        rest = (converters, model.base_model_prefix, model.state_dict()) if model else ([],)
        return {key: self._rename(key, renamings, *rest)[0] for key in sorted(keys, key=self._natural_order)}

    def converted(self, key: str, conversions: list[Any]) -> str:
        """The key of the tensor that is made of one."""
        return self._rename(key, *self._by_kind(conversions))[0]

    def is_converted(self, key: str, conversions: list[Any]) -> bool:
        """Whether one of them does more than rename this tensor."""
        return any(each.rename_source_key(key)[1] for each in self._by_kind(conversions)[1])


def fp8_modules(library: Transformers) -> SimpleNamespace:
    """Raises unless their kernels load, which come from the hub."""
    module = sys.modules[sys.modules[library._integrations].FP8Linear.__module__]
    module.load_finegrained_fp8_kernel()
    return SimpleNamespace(
        linear=module.FP8Linear, grouped=module.FP8GroupedLinear, settle=module._disable_deepgemm_on_multi_device
    )


def fetch_if_there(library: Transformers, name: Any, file: str, hub: dict[str, Any]) -> None:
    """Downloads a file of a model's repository, to lie beside its shards."""
    causes = "gated_repo", "missing_entries", "connection_errors"
    library.fetch_file(name, file, **hub, **{f"_raise_exceptions_for_{cause}": False for cause in causes})


def pass_over(model: Any, pattern: str) -> None:
    """From now on the model has no use for these keys."""
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), pattern}


def register_quantizer(transformers: Any, method: str, quantizer: type) -> None:
    """Unlike transformers' own decorator, it may be called again."""
    transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING.setdefault(method, quantizer)


def before_choosing_a_quantizer(transformers: Any, kind: type, take: Callable[[Any, Any], Any]) -> None:
    """From now on `take(choices, config)` stands for a caller's `quantization_config` of this `kind`.

    transformers refuses one for a checkpoint that has its own, before it calls any hook.
    """
    choose = transformers.modeling_utils.get_hf_quantizer

    def choose_after(config: Any, choices: Any, *arguments: Any, **options: Any) -> Any:
        return choose(config, take(choices, config) if isinstance(choices, kind) else choices, *arguments, **options)

    transformers.modeling_utils.get_hf_quantizer = choose_after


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
