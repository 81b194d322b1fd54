"""Matches a checkpoint's weights, rotations and products to a model's layers. It changes neither."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..checkpoints.recipe import Recipe
from ..checkpoints.rotations import StoredRotations, rotate
from ..checkpoints.targets import LINEAR, PACKED
from ..checkpoints.tensors import Packed, Tensors, join
from ..nn.packed import PackedModule, Product
from ..ops.quantize import dequantize
from ..spec import checks
from . import record
from .replace import Layer

# For each stack, the ways to store one expert's share of it.
_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3"), ("fc1", "fc3"), ("gate_up_proj",)),
    "up_proj": (("up_proj",), ("w3",), ("fc3",)),
    "down_proj": (("down_proj",), ("w2",), ("fc2",)),
}


def float_dtype(like: Tensor) -> torch.dtype:
    return like.dtype if like.dtype in checks.FLOATS else torch.float32


class Source(NamedTuple):
    """One of a layer's weights. Experts come stacked, or one by one."""

    pieces: dict[str, Any]  # `Packed` or floats, (..., N, K), by their keys
    parts: int  # of each expert, whose pieces follow each other. 0 where one piece is the whole
    interleaved: bool  # the parts' rows alternate
    rotation: Tensor | None

    def join(self, tensors: Iterable[Tensor], device: torch.device | None = None) -> Tensor:
        """A new tensor from one for each piece, such as its data or its bias."""
        whole = torch.stack([each.detach().to(device) for each in tensors]).unflatten(0, (-1, self.parts or 1))
        return (whole.transpose(1, 2) if self.interleaved else whole).flatten(1, 2) if self.parts else whole[0, 0]


class Matching:
    """Gives each layer its tensors, out of `left`, which has each MXFP4 weight under the key that floats would have.

    `packed` are the layers to pack, and `expanded` says why each other MXFP4 weight is floats in `left`.
    """

    def __init__(self, model: nn.Module, left: Tensors, stored_keys: dict[str, str], recipe: Recipe) -> None:
        self.left, self._stored_keys, self._recipe, self._roots = left, stored_keys, recipe, record.roots(model)
        self.rotations = StoredRotations(recipe, dict(left))
        self.packed: list[tuple[Layer, list[Source], Product]] = []
        self.expanded: dict[str, str] = {}

    def _names(self, layer: Layer, key: str, piece: Any) -> list[str]:
        """All that a config may call a piece by."""
        name, key = key.removesuffix(".weight"), piece.data_key if isinstance(piece, Packed) else key
        names = [name, self._stored_keys[key].removesuffix(key.removeprefix(name)), *layer.names]
        kinds = [LINEAR, type(layer.module).__name__] + [PACKED] * isinstance(piece, Packed)
        return [*names, *(each.removeprefix(f"{root}.") for root in self._roots if root for each in names), *kinds]

    def _take(self, key: str, shape: tuple[int, ...]) -> Any:
        if key not in self.left:
            raise ValueError(f"state_dict lacks {key}. Is a shard missing?")
        checks.exact_shape(
            getattr(self.left[key], "data_key", key), self.left[key], shape, " elements, as in the model"
        )
        return self.left.pop(key)

    def _one_by_one(self, layer: Layer, name: str, matrix: str) -> list[str]:
        """The keys of each expert's parts, if the checkpoint has any. Older llm-compressor wraps their list."""
        ways = ((stem, parts) for stem in (name, f"{name}.experts") for parts in _PARTS.get(matrix, ()))
        experts = range(layer.shape(matrix)[0])
        keys = ([f"{stem}.{expert}.{part}.weight" for expert in experts for part in parts] for stem, parts in ways)
        return next((each for each in keys if any(key in self.left for key in each)), [])

    def _source(self, layer: Layer, name: str, matrix: str) -> Source:
        whole, shape = join(name, matrix), layer.shape(matrix)
        keys = [] if whole in self.left else self._one_by_one(layer, name, matrix)
        if parts := len(keys) and len(keys) // shape[0]:
            pieces = {key: self._take(key, (shape[1] // parts, shape[2])) for key in keys}
        elif layer.transposed and isinstance(self.left.get(whole), Tensor):
            pieces = {whole: self._take(whole, (*shape[:-2], shape[-1], shape[-2])).mT}
        else:
            pieces = {whole: self._take(whole, shape)} if whole in self.left else {}
        stems = [key.removesuffix(".weight") for key in pieces]
        found = [
            self.rotations.of(stem, self._names(layer, *item), shape[-1])
            for stem, item in zip(stems, pieces.items(), strict=True)
        ]
        for stem, each in zip(stems, found, strict=True):
            if each is not found[0] and (each is None or found[0] is None or not torch.equal(each, found[0])):
                raise ValueError(f"{stem} and {stems[0]} have different rotations; expected one")
        source = Source(pieces=pieces, parts=parts, interleaved=layer.interleaved, rotation=next(iter(found), None))
        if layer.is_stack and any(f"{stem}.bias" in self.left for stem in stems):
            biases = (self._take(f"{stem}.bias", (shape[1] // parts,) if parts else shape[:2]) for stem in stems)
            self.left[f"{whole}_bias"] = source.join(biases)
        return source

    def _keep_float(self, layer: Layer, name: str, matrix: str, source: Source) -> None:
        """A rotation R goes into the weights, as (x R) W.T is x (W R.T).T."""
        dtype, pieces = float_dtype(getattr(layer.module, matrix)), source.pieces.values()
        if any(isinstance(piece, Packed) for piece in pieces):
            self.expanded[join(name, matrix)] = layer.obstacle or "only some of its weights are MXFP4"
        floats = [dequantize(each.data, each.scales, dtype) if isinstance(each, Packed) else each for each in pieces]
        values = source.join(floats) if source.parts else floats[0]
        if source.rotation is not None:
            values = rotate(values, source.rotation.T).to(dtype)
        self.left[join(name, matrix)] = values.mT if layer.transposed else values

    def add(self, layer: Layer) -> None:
        """A module that has several names may have its weights under any of them."""
        every = {(name, matrix): self._source(layer, name, matrix) for matrix in layer.matrices for name in layer.names}
        found = {place: source for place, source in every.items() if source.pieces}
        by_matrix = {matrix: source for (_, matrix), source in found.items()}
        pieces = [item for source in found.values() for item in source.pieces.items()]
        is_whole = len(by_matrix) == len(layer.matrices) and all(isinstance(piece, Packed) for _, piece in pieces)
        if is_whole and not layer.obstacle:
            product = self._recipe.product(layer.names[0], (self._names(layer, *item) for item in pieces))
            self.packed.append((layer, list(by_matrix.values()), product))
        elif isinstance(layer.module, PackedModule):
            raise ValueError(f"state_dict lacks MXFP4 weights for {layer.names[0]}, which the model has quantised")
        else:
            for place, source in found.items():
                self._keep_float(layer, *place, source)
