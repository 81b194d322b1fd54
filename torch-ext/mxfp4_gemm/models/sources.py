"""One of a model's weights, as the pieces that a checkpoint has it in."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checkpoints.rotations import rotate
from ..spec import checks


def float_dtype(like: Tensor) -> torch.dtype:
    return like.dtype if like.dtype in checks.FLOATS else torch.float32


class Source(NamedTuple):
    """It is whole, or in parts such as the gate and up. Experts come stacked, or one by one."""

    pieces: dict[str, Any]  # quantised or floats, (..., N, K), by their keys
    size: tuple[int, ...]  # of the whole, (N, K) or (E, N, K)
    parts: int = 1
    by_expert: bool = False  # each expert's parts follow each other
    interleaved: bool = False  # the parts' rows alternate
    transposed: bool = False  # the model's floats are (..., K, N)
    rotation: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the model's floats."""
        return (*self.size[:-2], self.size[-1], self.size[-2]) if self.transposed else self.size

    @property
    def piece_shape(self) -> tuple[int, ...]:
        return *self.size[self.by_expert : -2], self.size[-2] // self.parts, self.size[-1]

    @property
    def device(self) -> torch.device:
        return next(iter(self.pieces.values())).data.device

    def shares(self, whole: Tensor) -> Sequence[Tensor]:
        """Each piece's rows, as a view."""
        axis, count = len(self.size) - 2, self.parts
        parts = whole.unflatten(axis, (-1, count)).unbind(axis + 1) if self.interleaved else whole.chunk(count, axis)
        return [part[expert] for expert in range(len(whole)) for part in parts] if self.by_expert else parts

    def join(self, tensors: Iterable[Tensor], device: torch.device | None = None) -> Tensor:
        """A new tensor from one for each piece, such as its data or its bias."""
        first = next(tensors := iter(tensors))
        whole = first.new_empty(self.size[:-1] + first.shape[len(self.piece_shape) - 1 :], device=device)
        for share, tensor in zip(self.shares(whole), itertools.chain([first], tensors), strict=True):
            share.copy_(tensor.detach())
        return whole

    def floats(self, like: Tensor) -> Tensor:
        """For a model's tensor. A rotation R goes into the weights, as (x R) W.T is x (W R.T).T."""
        dtype, device = float_dtype(like), self.device if like.is_meta else like.device
        pieces = self.pieces.values()
        floats = (each.to(device, dtype) if isinstance(each, Tensor) else each.floats(dtype, device) for each in pieces)
        values = next(floats) if self.piece_shape == self.size else self.join(floats)
        if self.rotation is not None:
            values = rotate(values, self.rotation.T).to(dtype)
        return values.mT if self.transposed else values
