"""A weight that is prepared once for the device that multiplies by it."""

from typing import Any, NoReturn

import torch

from .. import backends
from ..formats import prepared
from ..formats.prepared import WeightKind
from ..spec import checks, problem

NAMES = {"w": "weight", "w_scales": "the weight's scales", "y": "out"}  # for errors, by a plan's keys


class Weight:
    """An immutable MXFP4 matrix (N, K), or stack (E, N, K), laid out for its device. `prepare_weight` makes one.

    It pickles in the plain layout, so a pickle opens on any device.
    """

    __slots__ = ("_data", "_kind", "_scales")
    _data: torch.Tensor
    _scales: torch.Tensor
    _kind: WeightKind

    def __init__(self, *arguments: Any) -> None:
        raise TypeError("Weight can't be called; expected prepare_weight(data, scales)")

    @property
    def shape(self) -> torch.Size:
        """In elements, not bytes."""
        return torch.Size((*self._data.shape[:-2], self._kind.n, self._kind.k))

    @property
    def device(self) -> torch.device:
        return self._data.device

    def to(self, device: torch.device | str | int) -> "Weight":
        """The same weight, laid out for `device`."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device is {device!r}; expected a device, as a Weight has no dtype to change")
        device = torch.empty(0, device=device).device
        return self if device == self.device else prepare_weight(*(part.to(device) for part in self.unpack()))

    def unpack(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies of the uint8 data and scales that it was made from, bit for bit."""
        return prepared.unpack(self._data, self._scales, self._kind)

    def parts(self) -> tuple[torch.Tensor, torch.Tensor, tuple[int, ...]]:
        """Its own two tensors, as they lie, and its kind: for an engine that keeps every tensor as a parameter.

        Only `from_parts` of this release, on such a device, reads them. Weights of one kind share their kernels.
        """
        return self._data, self._scales, self._kind

    @staticmethod
    def from_parts(data: torch.Tensor, scales: torch.Tensor, kind: tuple[int, ...]) -> "Weight":
        """A Weight over what `parts` gave, or over copies of that. It copies nothing, and torch.compile traces it."""
        if not isinstance(kind, WeightKind):
            raise TypeError(f"kind is {kind!r}; expected the last of a Weight's parts()")
        for name, tensor in ("data", data), ("scales", scales):
            checks.tensor(name, tensor)
            checks.dtype(f"{name}'s dtype", tensor.dtype, (torch.uint8,))
            if not tensor.is_contiguous():
                raise ValueError(f"{name} is not contiguous; expected one of a Weight's parts(), or a copy")
        problem.check_parts(kind, data, scales)
        checks.same_device({"data": data.device, "scales": scales.device})
        return assemble(data, scales, kind)

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise AttributeError("a Weight is immutable")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[Any, ...]:
        return prepare_weight, self.unpack()

    def __repr__(self) -> str:
        return f"Weight(shape={tuple(self.shape)}, device='{self.device}')"


def prepare_weight(data: torch.Tensor, scales: torch.Tensor) -> Weight:
    """Copies plain MXFP4 `data` (N, K/2) and `scales` (N, K/32), or a stack of them, into the form that `matmul` takes.

    Call it once, when the weights are loaded: it rearranges them for their device and may wait for that device.
    """
    checks.tensor("data", data)
    checks.tensor("scales", scales)
    checks.rank("data", data.shape, "(N, K/2) or (E, N, K/2)", 2, 3)
    checks.packed_pair(data, scales)
    layout = backends.layout_for(data.device)
    return assemble(*prepared.pack(data.detach().view(torch.uint8), scales.detach().view(torch.uint8), layout))


def assemble(data: torch.Tensor, scales: torch.Tensor, kind: WeightKind) -> Weight:
    """A Weight over tensors that already lie as `info` says. It copies nothing, and torch.compile can trace it."""
    weight = object.__new__(Weight)
    object.__setattr__(weight, "_data", data)
    object.__setattr__(weight, "_scales", scales)
    object.__setattr__(weight, "_kind", kind)
    return weight


def check_weight(name: str, weight: object) -> None:
    if isinstance(weight, Weight):
        return
    kind = type(weight)
    if kind.__name__ == Weight.__name__ and hasattr(kind, "unpack"):
        raise TypeError(
            f"{name} was prepared by another loaded copy of this package, {kind.__module__}; expected a Weight of "
            f"{Weight.__module__}: call this copy's prepare_weight(*weight.unpack())"
        )
    raise TypeError(f"{name} is {kind.__name__}; expected a Weight: call prepare_weight(data, scales)")


# Pickles name this function. The package's top level is where it is sure to stay.
prepare_weight.__module__ = __name__.removesuffix(".ops.weight")
