"""The base of modules that hold MXFP4 weights.

Each weight is two buffers, laid out for their device, so torch.compile and CUDA graphs treat them as they do
parameters. Whatever leaves the module or enters it (a state dict, a pickle, a move) goes through the plain layout.
"""

import copy
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import backends
from ..formats.mxfp4 import BLOCK_BYTES, Pair
from ..formats.prepared import LAYOUTS, PLAIN, WeightInfo
from ..ops.weight import Weight, assemble, prepare_weight
from ..spec import checks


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
    return assemble(data.contiguous(), scales.contiguous(), WeightInfo(n=data.shape[-2], k=2 * data.shape[-1]))


def warn_of_stale_graphs(name: str, stacklevel: int) -> None:
    warnings.warn(
        f"the new weights of {name or 'this layer'} need other kernels or addresses than the old ones: a CUDA graph "
        "that was captured with those must be captured again",
        stacklevel=stacklevel + 1,
    )


class PackedModule(nn.Module):
    _slots: tuple[Slot, ...]
    _rotations: tuple[
        str, ...
    ] = ()  # buffers that may be None. Casts leave them as exact as the weights they belong to
    _unfilled: frozenset[str] = frozenset()  # buffers that `to_empty` made, and that nothing has been loaded into
    input_rounding = "even"  # pickles of version 1.0 lack it

    def __init__(self, quantize_input: bool | str, input_rounding: str) -> None:
        nn.Module.__init__(self)  # not super(): Linear's other base would allocate a float weight
        self.quantize_input, self.input_rounding = checks.product(quantize_input, input_rounding), input_rounding
        self._infos: dict[str, WeightInfo] = {}

    @property
    def _product(self) -> Product:
        return Product(quantize_input=self.quantize_input, input_rounding=self.input_rounding)

    @property
    def kind(self) -> Hashable:
        """The same for layers that share their kernels. A graph follows new weights only if this stays."""
        settings = {name: value for name, value in vars(self).items() if isinstance(value, int | float | str)}
        tensors = [(tensor.shape, tensor.dtype, tensor.device) for tensor in (*self.buffers(), *self.parameters())]
        return type(self), *settings.items(), *self._infos.values(), *tensors

    def _weight(self, slot: Slot) -> Weight:
        buffers: dict[str, Any] = self._buffers
        return assemble(buffers[slot.data], buffers[slot.scales], self._infos[slot.data])

    def _hold(self, slot: Slot, weight: Weight) -> None:
        self._buffers[slot.data], self._buffers[slot.scales] = weight._data, weight._scales
        self._infos[slot.data] = weight._info

    def _hold_plain(self, slot: Slot, data: torch.Tensor, scales: torch.Tensor) -> None:
        self._hold(slot, lay_out(data, scales))

    def _refill(self, slot: Slot, new: Weight, *, assign: bool = False, absent: Collection[str] = ()) -> bool:
        """Replaces a weight, and tells whether a graph that was captured with the old one is now wrong.

        Even then it writes to the old addresses, so that such a graph reads no freed memory. `absent` names buffers
        whose values in `new` are only the old ones.
        """
        old, names = self._weight(slot), {slot.data, slot.scales}
        first = old._data.is_meta or bool(names & self._unfilled)
        self._unfilled -= names.difference(absent)
        pairs = (old._data, new._data), (old._scales, new._scales)
        moves = assign or any(a.shape != b.shape or a.device != b.device for a, b in pairs)
        if moves:
            self._hold(slot, new)
        else:
            for buffer, values in pairs:
                with torch.inference_mode(buffer.is_inference()):
                    buffer.copy_(values)
            self._infos[slot.data] = new._info
        return not first and (new._info != old._info or (moves and old._data.is_cuda))

    def _rotate_by(self, name: str, rotation: torch.Tensor | None) -> bool:
        """Keeps the old rotation's address if it can. Tells whether a captured graph is now wrong."""
        old, device = self._buffers[name], self._weight(self._slots[0]).device
        if rotation is None:
            self._buffers[name] = None
        elif old is not None and not old.is_meta and (old.shape, old.dtype) == (rotation.shape, rotation.dtype):
            with torch.inference_mode(old.is_inference()):
                old.copy_(rotation.detach())
        else:
            self._buffers[name] = rotation.detach().to(rotation.device if device.type == "meta" else device, copy=True)
        return self._buffers[name] is not old and device.type == "cuda" and not self._unfilled

    def _take(self, other: "PackedModule") -> bool:
        """`_refill` with all the weights of `other`, its rotations and its mode."""
        data = self._weight(self._slots[0])._data
        switched = self._product != other._product and data.is_cuda and not self._unfilled
        self.quantize_input, self.input_rounding = other._product
        rotated = [self._rotate_by(name, other._buffers[name]) for name in self._rotations]
        return any([switched, *rotated, *(self._refill(slot, other._weight(slot)) for slot in self._slots)])

    def _plain(self, slot: Slot) -> Pair:
        """The buffers themselves where they are plain, and copies elsewhere."""
        weight = self._weight(slot)
        return (weight._data, weight._scales) if LAYOUTS[weight._info.layout] is PLAIN else weight.unpack()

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
                if weight._data.is_meta:
                    self._unfilled |= {slot.data, slot.scales}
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
        """Loads into plain copies, which replace the weights only if all went well."""
        state_dict, errors = dict(state_dict), len(error_msgs)
        given = [slot for slot in self._slots if prefix + slot.data in state_dict or prefix + slot.scales in state_dict]
        drafts = {name: tensor.clone() for slot in given for name, tensor in self._stored(slot).items()}
        for slot in given:
            for name, allowed in ((slot.data, checks.DATA), (slot.scales, checks.SCALES)):
                if isinstance(value := state_dict.get(prefix + name), torch.Tensor):
                    try:
                        checks.dtype(f"{prefix}{name}'s dtype", value.dtype, allowed)
                    except TypeError as error:
                        error_msgs.append(str(error))
                        return
                    state_dict[prefix + name] = value.detach().view(torch.uint8)

        with self._showing(drafts):
            arguments = local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            super()._load_from_state_dict(state_dict, prefix, *arguments)
            loaded = {name: self._buffers[name] for name in drafts}
        if len(error_msgs) > errors:
            return
        assign = bool(local_metadata.get("assign_to_params_buffers"))
        absent = [name for name in drafts if prefix + name not in state_dict]
        stale = [self._refill(slot, self._restored(slot, loaded), assign=assign, absent=absent) for slot in given]
        if any(stale):
            warn_of_stale_graphs(prefix.removesuffix("."), stacklevel=1)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        stored = {name: tensor for slot in self._slots for name, tensor in self._stored(slot).items()}
        return state | {"_buffers": state["_buffers"] | stored, "_infos": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 1.0 stored its empty `_infos` as `_facts`.
        super().__setstate__({name: value for name, value in state.items() if name != "_facts"} | {"_infos": {}})
        for slot in self._slots:
            self._hold(slot, self._restored(slot, self._buffers))

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedModule":
        """Copies the buffers as they lie. A copy by way of `__getstate__` would hold each weight three times."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        vars(twin).update(copy.deepcopy(nn.Module.__getstate__(self), memo))
        return twin
