"""A packed layer in a float one's place: what it remembers of that one, and what peft sees of its weights."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.quantize import dequantize
from .packed import PackedModule

_READ_NO_VALUE = "__get__", "size", "dim", "numel", "element_size", "is_floating_point", "is_complex"


class AbsentWeight(Tensor):
    """It has the float weight's shape, dtype and device. Any use of its values raises, and says why."""

    _is_param = True  # makes it an instance of nn.Parameter, which peft's layer_replication asks for

    @classmethod
    def like(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> "AbsentWeight":
        return torch.empty((), dtype=dtype, device=device).expand(shape).as_subclass(cls)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in (*_READ_NO_VALUE, "requires_grad_") and func != Tensor.requires_grad.__set__:  # type: ignore[attr-defined]
            raise RuntimeError(
                "this layer's weight is packed as MXFP4, so peft can't read or change it as floats, as PiSSA, LoftQ "
                "and a single layer's merge do. LoRA, DoRA and the whole model's merge_and_unload need no floats. For "
                "anything else, name the layer in skip, or call dequantize_model first"
            )
        return super().__torch_function__(func, types, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "AbsentWeight":
        return self.like(self.shape, self.dtype, self.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"AbsentWeight(shape={tuple(self.shape)}, dtype={self.dtype})"


class StandIn(PackedModule):
    """The defaults are for a layer that replaced none, or that an older release pickled."""

    _matrices: tuple[str, ...]  # the float weights' names, one for each slot
    _dtype = torch.bfloat16  # that they would have
    _transposed = False  # they were (..., K, N)
    _order: tuple[str, ...] = ()  # of the float module's parameters. peft nests its adapters so, which names them
    _shell: Any = None  # that module without them, unless it was a plain `nn.Linear`
    _adapted = False  # one of peft's layers holds this one

    def _remember(self, original: nn.Module, transposed: bool) -> None:
        self._dtype, self._transposed = getattr(original, self._matrices[0]).dtype, transposed
        self._order = tuple(original._parameters)
        if self._shell is None and type(original) is not nn.Linear:
            shell = vars(self)["_shell"] = copy.copy(original)
            shell._parameters = {}

    @property
    def _device(self) -> torch.device:
        return self._weight(self._slots[0]).device

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self._device)).dtype
        return self

    def _absent(self, matrix: str) -> AbsentWeight:
        *experts, n, k = self._weight(self._slots[self._matrices.index(matrix)]).shape
        shape = (*experts, k, n) if experts and self._transposed else (*experts, n, k)
        return AbsentWeight.like(shape, self._dtype, self._device)

    def _with_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        """The float module's parameters, in its order."""
        every = weights | self._parameters
        return {name: every[name] for name in self._order if name in every} | every

    def _floats(self, matrix: str, dtype: torch.dtype) -> Tensor:
        """(..., N, K), for inputs that are not rotated."""
        index = self._matrices.index(matrix)
        slot = self._slots[index]
        stored, rotation = self._stored(slot), self._buffers[self._rotations[index]] if self._rotations else None
        pair = stored[slot.data].flatten(-2) if slot.blocks else stored[slot.data], stored[slot.scales]
        if rotation is None:
            return dequantize(*pair, dtype)
        runs = dequantize(*pair, torch.float32).unflatten(-1, (-1, len(rotation)))
        with torch.autocast("cpu" if runs.is_meta else runs.device.type, enabled=False):
            return (runs @ rotation.float().T).flatten(-2).to(dtype)
