"""Remembers which weights a CUDA graph has captured, so that a layer can refuse a change that it would not follow."""

import weakref

import torch

from ..spec.problem import DOWN_KEYS, Tensors

_CAPTURED: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def note_capture(tensors: Tensors) -> None:
    _CAPTURED.update(tensors[key].untyped_storage() for key in ("w", DOWN_KEYS["w"]) if key in tensors)


def was_captured(data: torch.Tensor) -> bool:
    """Nothing tells when a graph is gone, so this holds for as long as the tensor's memory does."""
    return data.untyped_storage() in _CAPTURED
