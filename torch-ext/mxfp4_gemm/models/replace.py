"""Finds a model's weight matrices, tells which of their layers can be packed, and swaps packed layers in.

transformers' classes are known by name, since a hub package may not import them.
"""

import dis
import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from ..formats.mxfp4 import BLOCK, Pair
from ..nn.linear import Linear
from ..nn.packed import PackedModule, Product
from ..runtime import compat
from ..spec import checks
from . import llama4, record, stacks
from .saving import PackedModel

Model = TypeVar("Model", bound=nn.Module)
# These read a child's weight only on a path that is off by default, that needs Mamba's fused kernels and training, or
# that passes over bytes.
_HARMLESS_READS = re.compile(
    r"Bloom\w+\.\w+|\w+(Mixer|MambaLayer)\.(out|x)_proj|(NllbMoeDenseActDense|SeamlessM4T\w*FeedForwardNetwork)\.fc2"
)
_KEPT_IN_FP32 = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
_PLAIN_SUBCLASS = "FalconLinear"  # its forward spells out nn.Linear's
_TRANSPOSED = ("Conv1D", "GptOssExperts", llama4.EXPERTS)  # where they don't say so
_EXPERTS = re.compile("Experts|ExpertGLU")  # in the names of classes
OTHER_EXPERTS = "these experts don't use transformers' experts interface"


class Layer(NamedTuple):
    module: Any
    names: list[str]  # more than one where the model uses the module in several places
    matrices: tuple[str, ...]  # the attributes that hold its float weights, or held them
    transposed: bool  # those are (..., K, N)
    interleaved: bool  # the rows of the gate and of up alternate
    obstacle: str | None = None  # why it can't be packed

    @property
    def is_stack(self) -> bool:
        return self.matrices != ("weight",)

    @property
    def weight_keys(self) -> tuple[str, ...]:
        """Those that its weights and rotations have in its state dict."""
        if isinstance(self.module, PackedModule):
            return *(key for slot in self.module._slots for key in (slot.data, slot.scales)), *self.module._rotations
        return self.matrices

    def shape(self, matrix: str) -> tuple[int, ...]:
        if isinstance(self.module, PackedModule):
            return tuple(self.module._weight(self.module._slots[self.matrices.index(matrix)]).shape)
        weight = getattr(self.module, matrix).detach()
        return tuple((weight.mT if self.transposed else weight).shape)


def _layer(module: nn.Module, names: list[str]) -> Layer:
    """It has no matrices if it is neither a linear layer nor a stack of experts."""
    kind = type(module).__name__
    is_linear = isinstance(module, nn.Linear) or (kind == "Conv1D" and hasattr(module, "nf"))
    return Layer(
        module=module,
        names=names,
        matrices=("weight",) if is_linear else stacks.matrices_of(module),
        transposed=not isinstance(module, PackedModule) and bool(getattr(module, "is_transposed", kind in _TRANSPOSED)),
        interleaved=not is_linear and stacks.is_interleaved(module),
    )


def _memory(tensor: torch.Tensor) -> tuple[torch.device, int] | int:
    """The same for tensors that are tied."""
    if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.data_ptr():
        return tensor.device, tensor.data_ptr()
    return id(tensor)


def _weights_read(kind: type[nn.Module]) -> set[str]:
    """Each `path` in a `self.path.weight` that is in the code of a class's forward, or of a method that it calls."""
    forward = getattr(inspect.unwrap(kind.forward), "__code__", None)
    methods = (inspect.getattr_static(kind, name, None) for name in ("forward", *getattr(forward, "co_names", ())))
    steps = (step for each in methods if inspect.isfunction(each) for step in dis.Bytecode(inspect.unwrap(each)))
    code = "".join(f".{step.argval}" if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else " " for step in steps)
    paths = re.findall(r"\.([\w.]+?)\.weight\b(?!\.device)", code)
    return {path for path in paths if not _HARMLESS_READS.fullmatch(f"{kind.__name__}.{path}")}


def _obstacle(layer: Layer, holders: dict[Any, int], read: set[nn.Module], in_fp32: set[str]) -> str | None:
    module = layer.module
    if isinstance(module, PackedModule):
        return None
    if layer.is_stack and not hasattr(module, "is_concatenated") and type(module).__name__ != llama4.EXPERTS:
        return OTHER_EXPERTS
    subclassed = isinstance(module, nn.Linear) and type(module).forward is not nn.Linear.forward
    if "forward" in vars(module) or (subclassed and type(module).__name__ != _PLAIN_SUBCLASS):
        return "it has a forward of its own"
    if any(f".{entry}." in f".{name}.weight." for entry in in_fp32 for name in layer.names):
        return "the model asks to keep it in full precision"
    if module in read:
        return "a module above it reads its weight directly"
    for matrix in layer.matrices:
        weight = compat.own_tensors(module).get(matrix)
        if type(weight) is not nn.Parameter:
            return "its weight is not a plain parameter"
        if weight.dtype not in checks.FLOATS:
            return f"its weight is {weight.dtype}"
        if (k := layer.shape(matrix)[-1]) % BLOCK:
            return f"its K is {k}, not a multiple of {BLOCK}"
        if holders[_memory(weight)] > 1:
            return "its weight is tied to another module's"
    known = {*layer.matrices, "bias", *(f"{matrix}_bias" for matrix in layer.matrices)}
    children = () if layer.is_stack else dict(module.named_children())
    if extra := {*compat.own_tensors(module), *children} - known:
        return f"it also holds {', '.join(sorted(extra))}"
    return None


def find_layers(model: nn.Module) -> list[Layer]:
    """Every linear layer and stack of experts below `model`, packed or not."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {type(model).__name__}; expected a torch.nn.Module")
    if _layer(model, []).matrices:
        raise TypeError(
            f"model is a bare {type(model).__name__}, which can't be replaced in place; expected a module that holds "
            "layers. Wrap it in nn.Sequential, or call Linear.from_float"
        )
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    tensors = (tensor for module in names for tensor in compat.own_tensors(module).values() if tensor is not None)
    holders = Counter(map(_memory, tensors))
    layers = [layer for layer in map(_layer, names, names.values()) if layer.matrices]
    reads = {kind: _weights_read(kind) for kind in set(map(type, names))}
    read = {
        module
        for parent in names
        if (paths := reads[type(parent)])
        for path, module in parent.named_modules(remove_duplicate=False)
        if path in paths
    }
    in_fp32 = {entry for module in names for key in _KEPT_IN_FP32 for entry in getattr(module, key, None) or ()}
    return [layer._replace(obstacle=_obstacle(layer, holders, read, in_fp32)) for layer in layers]


def is_adapter(module: nn.Module) -> bool:
    """Whether it is one of the layers that peft puts around a model's own."""
    return hasattr(type(module), "adapter_layer_names") and hasattr(type(module), "get_base_layer")


def other_experts(model: nn.Module, skipped: set[nn.Module]) -> list[str]:
    """The modules that hold experts' weights in a form of their own, as DBRX's and JetMoE's do."""
    return [
        name
        for name, module in model.named_modules()
        if _EXPERTS.search(type(module).__name__)
        and module not in skipped
        and not _layer(module, []).matrices
        and not isinstance(module, PackedModule)
        and any(each.dim() > 1 for each in module.parameters(recurse=False))
    ]


def pack_layer(
    layer: Layer, weights: Sequence[Pair], product: Product, rotations: Sequence[torch.Tensor | None]
) -> PackedModule:
    """What stands in for `layer`. It takes over the weights, copies their rotations, and shares biases and hooks."""
    device, dense = weights[0][0].device, torch.contiguous_format
    rotations = [each if each is None else each.to(device, copy=True, memory_format=dense) for each in rotations]
    if layer.is_stack:
        packed = stacks.pack(layer.module, weights, product, rotations)
    else:
        packed = Linear._from_plain(*weights[0], layer.module.bias, product, torch.bfloat16, rotations[0])
    if not isinstance(layer.module, PackedModule):
        packed._remember(layer.module, layer.transposed)
    compat.copy_hooks(layer.module, packed)
    return packed.train(layer.module.training)


def replace_layer(model: nn.Module, layer: Layer, packed: PackedModule) -> None:
    """A layer that is packed already stays, and keeps its addresses."""
    if isinstance(layer.module, PackedModule):
        return layer.module._fill(packed._contents())
    for name in layer.names:
        model.set_submodule(name, packed)


def finish(model: Model, *, changed: bool = True, loaded: bool, exact: bool = False) -> Model:
    """Makes each transformers model that holds packed layers say so in its config, and count and save them."""
    llama4.adapt_blocks(model)
    if changed:
        record.write(model, loaded=loaded, exact=exact)
    for part in (module for module in model.modules() if "config" in vars(module)):
        if hasattr(part, "save_pretrained") and not isinstance(part, PackedModel) and record.packed_layers(part):
            part.__class__ = PackedModel._class_for(type(part))
    return model
