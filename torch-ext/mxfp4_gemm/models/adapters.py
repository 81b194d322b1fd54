"""Lets peft adapt a packed model as it does the float one.

peft takes custom layers from a config, but neither a plain `LoraConfig` nor a saved adapter names ours, and peft looks
for its targets among the parameters. So a tuner that takes in a packed model gets a subclass from here, which sees to
both. torch's hook for new submodules finds that tuner, and passes over every other module.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from ..nn.linear import Linear
from ..nn.peft_stand_ins import AbsentWeight, StandIn
from ..nn.sorted_rows import LowRank
from .gpt_oss import MXFP4ExpertsLayout
from .replace import is_adapter
from .restore import expand_fp8, forget_packing, restore
from .saving import PackedModel
from .stacks import GATED


def _stand_ins(model: nn.Module) -> list[StandIn]:
    return [module for module in model.modules() if isinstance(module, StandIn)]


@contextmanager
def _as_parameters(model: Any) -> Iterator[None]:
    """peft finds its targets, and their devices, among the parameters. So meanwhile the packed weights are there."""
    for layer in _stand_ins(model):
        shown = layer._with_weights({matrix: layer._absent(matrix) for matrix in layer._matrices})
        layer._parameters.clear()
        layer._parameters.update(shown)
    try:
        yield
    finally:
        held = {module.get_base_layer() for module in model.modules() if is_adapter(module)}
        for layer in _stand_ins(model):
            layer._adapted = layer in held
            for name in [name for name, each in layer._parameters.items() if isinstance(each, AbsentWeight)]:
                del layer._parameters[name]


def _custom_layer(target: nn.Module, adapter_name: str, **options: Any) -> nn.Module | None:
    """With None, peft goes on to its own layers, which serve a whole linear module."""
    if options.get("parameter_name") is None:
        return None
    return extended(sys.modules["peft.tuners.lora"].ParamWrapper)(target, adapter_name, **options)


@contextmanager
def _with_custom_layer(config: Any) -> Iterator[None]:
    """Only meanwhile, as the config is the caller's. Any custom layers of theirs come first."""
    own = config._custom_modules
    config._custom_modules = dict(own or {})
    config._register_custom_module({StandIn: _custom_layer})
    try:
        yield
    finally:
        config._custom_modules = own


def _check_targets(model: nn.Module, config: Any) -> None:
    """peft would pass over these, and drop what an adapter has learnt for them."""
    targets = tuple(f".{target}" for target in getattr(config, "target_parameters", None) or ())
    for name, module in model.named_modules():
        if isinstance(module, MXFP4ExpertsLayout) and any(f".{name}.{each}".endswith(targets) for each in GATED):
            raise ValueError(
                f"the adapter targets {name}, which a KernelConfig has replaced; expected a model from this package's "
                "from_pretrained, whose experts take adapters"
            )


class _Extension:
    _peft_class: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedModel._blank_of_peft, (self._peft_class,), vars(self)


class _Tuner(_Extension):
    """For a `BaseTuner`, through which every adapter is added and merged."""

    def inject_adapter(self: Any, model: nn.Module, adapter_name: str, *arguments: Any, **options: Any) -> None:
        _check_targets(model, config := self.peft_config[adapter_name])
        expand_fp8(model)  # peft reads FP8 without its scales, and transformers 5.17 has no gradient through it
        with _as_parameters(model), _with_custom_layer(config) if config.peft_type == "LORA" else nullcontext():
            self._peft_class.inject_adapter(self, model, adapter_name, *arguments, **options)
        _unpack_copies(model, trains=not config.inference_mode)

    def _replace_module(self: Any, parent: nn.Module, name: str, new: nn.Module, old: nn.Module) -> None:
        if isinstance(new, StandIn):  # first, as peft assigns an unloaded layer its own `weight`
            new._adapted = False
        self._peft_class._replace_module(self, parent, name, new, old)

    def _unpack_adapted(self: Any, adapter_names: list[str] | None) -> None:
        """Rounding a merged weight to MXFP4 would erase a small adapter."""
        self._check_merge_allowed()
        chosen = {
            id(layer.get_base_layer())
            for layer in filter(is_adapter, self.model.modules())
            for held in layer.adapter_layer_names
            if any(name in getattr(layer, held) for name in adapter_names or layer.active_adapters)
        }
        restore(self.model, lambda layer: id(layer) in chosen)

    def merge_adapter(self: Any, adapter_names: list[str] | None = None, *arguments: Any, **options: Any) -> None:
        self._unpack_adapted(adapter_names)
        self._peft_class.merge_adapter(self, adapter_names, *arguments, **options)

    def merge_and_unload(
        self: Any, progressbar: bool = False, safe_merge: bool = False, adapter_names: list[str] | None = None
    ) -> nn.Module:
        self._unpack_adapted(adapter_names)
        model = self._peft_class.merge_and_unload(self, progressbar, safe_merge, adapter_names)
        forget_packing(model)  # the last packed layers may have gone for `modules_to_save`'s copies
        return model


def _unpack_copies(model: nn.Module, trains: bool) -> None:
    """`modules_to_save` trains copies of whole modules, which must be float."""
    for holder in [module for module in model.modules() if "modules_to_save" in dict(module.named_children())]:
        copies: Any = holder.modules_to_save
        for name in [name for name in copies if _stand_ins(copies[name])]:
            restore(model, _stand_ins(copies[name]).__contains__)
            copies[name].requires_grad_(trains and name in holder.active_adapters)  # type: ignore[operator]


class _Prompts(_Extension):
    """For adaption prompts, whose tuner is no `BaseTuner`."""

    def add_adapter(self: Any, *arguments: Any, **options: Any) -> None:
        with _as_parameters(self.model):
            self._peft_class.add_adapter(self, *arguments, **options)


class _ParamWrapper(_Extension):
    """peft's own adds its factors' product to a copy of the whole weight. This one hands the layer the factors."""

    def _packed(self: Any) -> Any:
        """The layer, unless a merge has made it float or the target is its bias."""
        layer = self.get_base_layer()
        return layer if isinstance(layer, StandIn) and self.parameter_name in layer._matrices else None

    def _term(self: Any, layer: Any, adapter: str) -> LowRank:
        a = self.lora_A[adapter].weight.unflatten(0, (self.num_experts, -1)).mT
        b = self.lora_B[adapter].weight.unflatten(1, (-1, self.num_experts)).permute(2, 1, 0)
        if layer._transposed and self._did_swap_in_out_features:  # peft takes Llama 4's inputs for its outputs
            a, b = b.mT, a.mT
        return LowRank(product=layer._matrices.index(self.parameter_name), a=a, b=b, scale=self.scaling[adapter])

    def forward(self: Any, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if not (layer := self._packed()) or self.disable_adapters or options.get("adapter_names") is not None:
            return self._peft_class.forward(self, x, *arguments, **options)
        options.pop("adapter_names", None)
        terms = [self._term(layer, adapter) for adapter in self.active_adapters if adapter in self.lora_A]
        if not isinstance(layer, Linear):
            return self.base_layer(x, *arguments, **options | {"low_rank": [*options.get("low_rank", ()), *terms]})
        y = self.base_layer(x, *arguments, **options)
        return sum((x @ term.a[0].to(x.dtype) * term.scale @ term.b[0].to(x.dtype) for term in terms), y)


# By a method that only their class of peft's has.
_EXTENSIONS = {"inject_adapter": _Tuner, "_create_adapted_attentions": _Prompts, "get_param": _ParamWrapper}


def _extension(kind: type) -> Any:
    return next((extension for method, extension in _EXTENSIONS.items() if hasattr(kind, method)), None)


def extended(kind: Any) -> type:
    """It keeps its name, by which peft knows it."""
    extension = _extension(kind)
    known = (each for each in extension.__subclasses__() if each._peft_class is kind)
    members = {"__module__": kind.__module__, "_peft_class": kind}
    return next(known, None) or type(kind)(kind.__name__, (extension, kind), members)


def _on_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name != "model" or child is None or isinstance(parent, _Extension) or not _extension(type(parent)):
        return
    is_pefts = any(kind.__module__.startswith("peft.") for kind in type(parent).__mro__)
    if is_pefts and any(isinstance(module, StandIn | MXFP4ExpertsLayout) for module in child.modules()):
        parent.__class__ = extended(type(parent))


def register() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_submodule)
