"""The base of modules that hold MXFP4 weights.

Each weight is two buffers, laid out for their device, so torch.compile and CUDA graphs treat them as they do
parameters. Whatever leaves the module or enters it (a state dict, a pickle, a move) goes through the plain layout.
"""

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import backends
from ..formats.mxfp4 import BLOCK_BYTES, Pair
from ..formats.prepared import LAYOUTS, PLAIN, WeightKind
from ..ops.weight import Weight, assemble, prepare_weight
from ..runtime import graphs
from ..spec import checks
from .pickles import upgraded


class Slot(NamedTuple):
    """The names of one weight's buffers, which are also its keys in a state dict."""

    data: str
    scales: str
    blocks: bool = False  # a state dict has the data as (..., K/32, 16)


class Product(NamedTuple):
    """How a module quantises its input, by the names of `matmul`'s arguments."""

    quantize_input: bool | str
    input_rounding: str

    @classmethod
    def checked(cls, quantize_input: bool | str, input_rounding: str) -> "Product":
        return cls(quantize_input=checks.product(quantize_input, input_rounding), input_rounding=input_rounding)

    def __str__(self) -> str:
        rounding = f", input_rounding={self.input_rounding!r}" * (self.input_rounding != "even")
        return f"quantize_input={self.quantize_input!r}{rounding}"


def operand(x: torch.Tensor) -> tuple[torch.Tensor, torch.dtype]:
    """A module's input as the kernels take it, and the dtype of the module's result."""
    if type(x) is torch.Tensor and x.is_cuda and x.dtype in checks.HALVES and not torch.is_autocast_enabled("cuda"):
        return x, x.dtype  # what follows takes a tenth of a call's host time
    checks.tensor("the input", x)
    if x.dtype not in checks.FLOATS:
        cause = ". If the model casts it to the layer's weight.dtype, name the layer in skip" * (x.dtype == torch.uint8)
        raise TypeError(f"the input's dtype is {x.dtype}; expected bfloat16, float16 or float32{cause}")
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return x.bfloat16() if x.dtype == torch.float32 else x, x.dtype


def lay_out(data: torch.Tensor, scales: torch.Tensor) -> Weight:
    """Takes over plain uint8 tensors, and copies them only where their device wants another layout."""
    if not data.is_meta and data.device == scales.device and backends.layout_for(data.device) is not PLAIN:
        return prepare_weight(data, scales)
    return assemble(data.contiguous(), scales.contiguous(), WeightKind(n=data.shape[-2], k=2 * data.shape[-1]))


class Contents(NamedTuple):
    """What is to replace some or all of a module's own."""

    weights: dict[Slot, Weight]
    rotations: dict[str, torch.Tensor | None]
    product: Product
    assign: bool = False  # the module takes the weights' tensors, and does not copy them into its own


def _fits_in(old: torch.Tensor | None, new: torch.Tensor | None) -> bool:
    if old is None or new is None:
        return old is new
    return not old.is_meta and (old.shape, old.dtype) == (new.shape, new.dtype)


class PackedModule(nn.Module):
    _slots: tuple[Slot, ...]
    # Buffers that may be None, one for each slot. Casts leave them as exact as the weights they belong to.
    _rotations: tuple[str, ...] = ()

    def __init__(self, quantize_input: bool | str, input_rounding: str) -> None:
        nn.Module.__init__(self)  # not super(): Linear's other base would allocate a float weight
        self.quantize_input, self.input_rounding = checks.product(quantize_input, input_rounding), input_rounding
        self._kinds: dict[str, WeightKind] = {}

    @property
    def _product(self) -> Product:
        return Product(quantize_input=self.quantize_input, input_rounding=self.input_rounding)

    @property
    def kind(self) -> Hashable:
        """The same for layers that share their kernels. A graph follows new weights only if this stays."""
        settings = {name: value for name, value in vars(self).items() if isinstance(value, int | float | str)}
        tensors = [(tensor.shape, tensor.dtype, tensor.device) for tensor in (*self.buffers(), *self.parameters())]
        return type(self), *settings.items(), *self._kinds.values(), *tensors

    def _weight(self, slot: Slot) -> Weight:
        buffers: dict[str, Any] = self._buffers
        return assemble(buffers[slot.data], buffers[slot.scales], self._kinds[slot.data])

    def _hold(self, slot: Slot, weight: Weight) -> None:
        self._buffers[slot.data], self._buffers[slot.scales] = weight._data, weight._scales
        self._kinds[slot.data] = weight._kind

    def _hold_plain(self, slot: Slot, data: torch.Tensor, scales: torch.Tensor) -> None:
        self._hold(slot, lay_out(data, scales))

    def _contents(self) -> Contents:
        weights = {slot: self._weight(slot) for slot in self._slots}
        rotations = {name: self._buffers[name] for name in self._rotations}
        return Contents(weights=weights, rotations=rotations, product=self._product)

    def _check_graphs(self, name: str, new: Contents) -> None:
        """Raises if a CUDA graph that has captured this layer would not compute with the `new` contents."""
        if not graphs.was_captured(self._weight(self._slots[0])._data):
            return
        changes = {
            "its new weights need other kernels, as the old or the new are not ordinary": any(
                weight._kind != self._kinds[slot.data] for slot, weight in new.weights.items()
            ),
            "assign=True gives its weights new addresses": new.assign and new.weights,
            f"its product becomes {new.product}": new.product != self._product,
            "its rotation changes in shape or dtype": not all(
                _fits_in(self._buffers[key], rotation) for key, rotation in new.rotations.items()
            ),
        }
        if reasons := [reason for reason, holds in changes.items() if holds]:
            raise ValueError(
                f"{name or 'this layer'} has been captured in a CUDA graph, which would give wrong results: "
                f"{reasons[0]}. Load into a new layer, or into this one after .cpu(), and capture that"
            )

    def _fill(self, new: Contents) -> None:
        """Writes to the old addresses wherever it can, so that a captured graph follows."""
        self.quantize_input, self.input_rounding = new.product
        tensors = dict(new.rotations)
        for slot, weight in new.weights.items():
            if new.assign or weight.device != self._weight(slot).device:
                self._hold(slot, weight)
            else:
                tensors |= {slot.data: weight._data, slot.scales: weight._scales}
                self._kinds[slot.data] = weight._kind
        device = self._weight(self._slots[0]).device
        for name, tensor in tensors.items():
            if tensor is None:
                self._buffers[name] = None
            elif (old := self._buffers[name]) is not None and _fits_in(old, tensor):
                with torch.inference_mode(old.is_inference()):
                    old.copy_(tensor.detach())
            else:
                self._buffers[name] = tensor.detach().to(tensor.device if device.type == "meta" else device, copy=True)

    def _plain(self, slot: Slot) -> Pair:
        """The buffers themselves where they are plain, and copies elsewhere."""
        weight = self._weight(slot)
        return (weight._data, weight._scales) if LAYOUTS[weight._kind.layout] is PLAIN else weight.unpack()

    def _stored(self, slot: Slot) -> dict[str, torch.Tensor]:
        data, scales = self._plain(slot)
        return {slot.data: data.view(*scales.shape, BLOCK_BYTES) if slot.blocks else data, slot.scales: scales}

    def _restored(self, slot: Slot, stored: dict[str, Any]) -> Weight:
        """From tensors that are as `_stored` gives them."""
        return lay_out(stored[slot.data].flatten(-2) if slot.blocks else stored[slot.data], stored[slot.scales])

    @contextmanager
    def _showing(self, buffers: dict[str, Any]) -> Iterator[None]:
        """Lets torch's own code see `buffers` in place of the real ones."""
        real = {name: self._buffers[name] for name in buffers}
        self._buffers.update(buffers)
        try:
            yield
        finally:
            self._buffers.update(real)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Behind `to`, `cuda`, `half`, `type`, `to_empty` and `share_memory`. Only a move touches the packed bytes."""
        hidden: dict[str, None] = {}
        for slot in self._slots:
            weight = self._weight(slot)
            probe = fn(torch.zeros(1, dtype=torch.uint8, device=weight.device))
            if probe.device != weight.device:
                plain = self._plain(slot)
                # Only to_empty gets this far from the meta device.
                moved = (torch.zeros_like(p, device=probe.device) if p.is_meta else p.to(probe.device) for p in plain)
                self._hold_plain(slot, *moved)
            if probe.device != weight.device or probe.dtype != torch.uint8:
                hidden |= {slot.data: None, slot.scales: None}
        rotations = {name: self._buffers[name] for name in self._rotations}
        with self._showing(hidden):
            super()._apply(fn, recurse)
        for name, old in rotations.items():
            if old is not None and (new := getattr(self, name)).dtype != old.dtype:
                self._buffers[name] = old.to(new.device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for slot in self._slots:
            destination.update({prefix + name: tensor for name, tensor in self._stored(slot).items()})
        with self._showing({name: None for slot in self._slots for name in (slot.data, slot.scales)}):
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _incoming(self, slot: Slot, given: dict[str, Any], prefix: str, assign: bool) -> Weight:
        """A weight from a state dict's tensors. Where that has only one of the two, the other stays."""
        stored = self._stored(slot)
        for name, allowed in ((slot.data, checks.DATA), (slot.scales, checks.SCALES)):
            old, new = stored[name], given.get(name, stored[name])
            checks.tensor(prefix + name, new)
            checks.dtype(f"{prefix}{name}'s dtype", new.dtype, allowed)
            if new.shape != old.shape:
                raise ValueError(f"size mismatch for {prefix}{name}: it is {new.shape}; expected {old.shape}")
            if old.is_meta and not new.is_meta and not assign:
                raise ValueError(f"{prefix}{name} is on the meta device in the layer; expected assign=True")
            stored[name] = new.detach().view(torch.uint8).to(new.device if assign else old.device)
        return self._restored(slot, stored)

    def _load_from_state_dict(  # type: ignore[override]
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Weights mean nothing without the rotation that was folded into them, so a layer takes on any that comes."""
        own = [*(name for slot in self._slots for name in (slot.data, slot.scales)), *self._rotations]
        others, errors = dict(state_dict), len(error_msgs)
        given = {name: others.pop(prefix + name) for name in own if prefix + name in others}
        assign = bool(local_metadata.get("assign_to_params_buffers"))
        rotations = {name: given[name] for name in self._rotations if name in given}
        missing_keys += [prefix + name for name in own if name not in given and self._buffers[name] is not None]
        try:
            for name, slot in zip(self._rotations, self._slots, strict=False):
                if name in given:
                    checks.tensor(prefix + name, given[name])
                    checks.rotation(given[name], self._kinds[slot.data].k, prefix + name)
            slots = [slot for slot in self._slots if slot.data in given or slot.scales in given]
            weights = {slot: self._incoming(slot, given, prefix, assign) for slot in slots}
            new = Contents(weights=weights, rotations=rotations, product=self._product, assign=assign)
            self._check_graphs(prefix.removesuffix("."), new)
        except (TypeError, ValueError) as error:
            return error_msgs.append(str(error))
        with self._showing(dict.fromkeys(own)):
            arguments = local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            super()._load_from_state_dict(others, prefix, *arguments)
        return self._fill(new) if len(error_msgs) == errors else None

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        stored = {name: tensor for slot in self._slots for name, tensor in self._stored(slot).items()}
        return state | {"_buffers": state["_buffers"] | stored, "_kinds": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgraded(self, state) | {"_kinds": {}})
        for slot in self._slots:
            self._hold(slot, self._restored(slot, self._buffers))

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedModule":
        """Copies the buffers as they lie. A copy by way of `__getstate__` would hold each weight three times."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        vars(twin).update(copy.deepcopy(nn.Module.__getstate__(self), memo))
        return twin
