"""Lets peft adapt a packed model as it does the float one.

peft takes custom layers from a config, which neither its plain calls nor a saved adapter can carry, and a hub kernel
may not import it. So torch's hook for new submodules tells when one of peft's objects takes in a packed layer, and that
object alone then gets a subclass from here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ..nn.linear import Linear
from ..nn.peft_stand_ins import AbsentWeight, StandIn
from ..nn.sorted_rows import LowRank
from .replace import is_adapter
from .restore import forget_packing, restore
from .saving import PackedModel


def _stand_ins(model: nn.Module) -> list[StandIn]:
    return [module for module in model.modules() if isinstance(module, StandIn)]


@contextmanager
def _as_parameters(model: nn.Module) -> Iterator[None]:
    """peft finds its targets, and their devices, among the parameters. So meanwhile the packed weights are there."""
    for layer in _stand_ins(model):
        shown = layer._with_weights({matrix: layer._absent(matrix) for matrix in layer._matrices})
        layer._parameters.clear()
        layer._parameters.update(shown)
    try:
        yield
    finally:
        for layer in _stand_ins(model):
            for name in [name for name, each in layer._parameters.items() if isinstance(each, AbsentWeight)]:
                del layer._parameters[name]
        for parent in model.modules():  # after an error, a layer may have been taken in by one that is gone
            for name, child in parent.named_children():
                _on_submodule(parent, name, child)


class _Extension:
    _peft_class: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedModel._blank_of_peft, (self._peft_class,), vars(self)


class _Tuner(_Extension):
    """For a `BaseTuner`, through which every adapter is added and merged."""

    def inject_adapter(self: Any, model: nn.Module, adapter_name: str, *arguments: Any, **options: Any) -> None:
        with _as_parameters(model):
            self._peft_class.inject_adapter(self, model, adapter_name, *arguments, **options)
        _unpack_copies(model, trains=not self.peft_config[adapter_name].inference_mode)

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
        left, right, scale = self.get_delta_factors(adapter)
        a, b = (left, right) if layer._transposed or isinstance(layer, Linear) else (right.mT, left.mT)
        return LowRank(product=layer._matrices.index(self.parameter_name), a=a, b=b, scale=scale)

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
    if extension is _ParamWrapper and not hasattr(kind, "get_delta_factors"):
        raise RuntimeError("this peft can adapt only float parameters; expected peft 0.22 or later")
    known = (each for each in extension.__subclasses__() if each._peft_class is kind)
    members = {"__module__": kind.__module__, "_peft_class": kind}
    return next(known, None) or type(kind)(kind.__name__, (extension, kind), members)


def _on_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(child, StandIn):
        child._adapted = name == "base_layer" and is_adapter(parent)
    is_held = isinstance(child, nn.Module) and name == ("base_layer" if is_adapter(parent) else "model")
    if is_held and not isinstance(parent, _Extension) and _extension(type(parent)) and _stand_ins(child):  # type: ignore[arg-type]
        parent.__class__ = extended(type(parent))


def register() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_submodule)
