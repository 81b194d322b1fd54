"""Matches a checkpoint's weights, rotations and products to a model's layers. It changes neither."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.other_formats import Affine, Fp8
from ..checkpoints.recipe import Recipe
from ..checkpoints.rotations import StoredRotations
from ..checkpoints.targets import LINEAR, PACKED
from ..checkpoints.tensors import Packed, Quantized, Tensors, join
from ..nn.packed import PackedModule, Product
from ..spec import checks
from . import floats, record
from .replace import Layer
from .sources import Source

_FP8_SCALES = "weight_scale_inv"  # transformers' FP8 layers have this beside their weight
# For each matrix, the parts that it may be stored in.
_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3"), ("fc1", "fc3"), ("gate_up_proj",)),
    "up_proj": (("up_proj",), ("w3",), ("fc3",), ("fc1",)),
    "down_proj": (("down_proj",), ("w2",), ("fc2",)),
    "weight": (("gate_proj", "up_proj"),),
}


def _by_float_keys(given: Tensors, weights: Mapping[str, Quantized], float_keys: set[str]) -> Tensors:
    """The checkpoint, with each quantised weight as one entry."""
    parts = {key for weight in weights.values() for key in weight.keys}
    entries = {key: value for key, value in given.items() if key not in parts}
    for name, weight in weights.items():
        if entries.setdefault(key := name if name in float_keys else join(name, "weight"), weight) is not weight:
            raise ValueError(f"state_dict has both {key} and {weight.keys[0]}; expected one")
    return entries


class Matching:
    """What a checkpoint's tensors, with the quantised `weights` among them, are to a model with these `layers`.

    `packed` are the layers to pack. `values` has a tensor or a `Source` for each key of `state`, which is the rest of
    the model's. `expanded` names those that come from quantised weights, and says why if they are MXFP4.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: list[Layer],
        given: Tensors,
        weights: Mapping[str, Quantized],
        stored_keys: dict[str, str],
        recipe: Recipe,
    ) -> None:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        matrices = {join(name, matrix) for layer in layers for name in layer.names for matrix in layer.matrices}
        self._left = _by_float_keys(given, weights, {*matrices, *parameters})
        self._stored_keys, self._recipe, self._roots = stored_keys, recipe, set(record.roots(model))
        self._rotations = StoredRotations(recipe, dict(self._left))
        self.packed: list[tuple[Layer, list[Source], Product]] = []
        self.expanded: dict[str, str | None] = {}
        for layer in layers:
            self._add(layer)
        self._rotations.check_all_used()
        for key, parameter in parameters.items():
            if isinstance(self._left.get(key), Quantized):
                size = tuple(parameter.shape)
                self._expand(key, Source(pieces={key: self._take(key, size)}, size=size), "it is not a linear layer")
        self.state = floats.float_state(model, [layer for layer, _, _ in self.packed])
        rest = {key: value for key, value in self._left.items() if key not in self._rotations.taken}
        self.values = floats.complete(model, self.state, rest, self.expanded)

    def _names(self, layer: Layer, key: str, piece: Any) -> list[str]:
        """All that a config may call a piece by."""
        name, key = key.removesuffix(".weight"), piece.keys[0] if isinstance(piece, Quantized) else key
        names = [name, self._stored_keys[key].removesuffix(key.removeprefix(name)), *layer.names]
        kinds = [LINEAR, type(layer.module).__name__] + [PACKED] * isinstance(piece, Packed)
        stems = ((each, stem) for each in names for stem in itertools.accumulate(each.split("."), "{}.{}".format))
        return [*names, *(each.removeprefix(f"{stem}.") for each, stem in stems if stem in self._roots), *kinds]

    def _take(self, key: str, shape: tuple[int, ...]) -> Any:
        if key not in self._left:
            raise ValueError(f"state_dict lacks {key}. Is a shard missing?")
        piece = self._left.pop(key)
        fitted: Any = piece.with_columns(shape[-1]) if isinstance(piece, Affine) else piece
        name = piece.keys[0] if isinstance(piece, Quantized) else key
        checks.exact_shape(name, fitted, shape, " elements, as in the model")
        return fitted

    def _in_parts(self, name: str, matrix: str, whole: Source) -> Source:
        """`whole`, with the pieces that the checkpoint has of it, if any. Older llm-compressor wraps experts' list."""
        experts = range(whole.size[0] if len(whole.size) > 2 else 0)
        by_expert = ([f"{stem}.{expert}" for expert in experts] for stem in (name, f"{name}.experts"))
        for stems in *by_expert, [name]:
            for parts in _PARTS.get(matrix, ()):
                keys = [f"{stem}.{part}.weight" for stem in stems for part in parts]
                if any(key in self._left for key in keys):
                    source = whole._replace(parts=len(parts), by_expert=stems != [name])
                    return source._replace(pieces={key: self._take(key, source.piece_shape) for key in keys})
        return whole

    def _source(self, layer: Layer, name: str, matrix: str) -> Source:
        whole, shape = join(name, matrix), layer.shape(matrix)
        source = Source(pieces={}, size=shape, interleaved=layer.interleaved, transposed=layer.transposed)
        if whole not in self._left:
            source = self._in_parts(name, matrix, source)
        elif layer.transposed and isinstance(self._left[whole], Tensor):
            source = source._replace(pieces={whole: self._take(whole, source.shape).mT})
        else:
            source = source._replace(pieces={whole: self._take(whole, shape)})
        pieces = source.pieces
        stems = [key.removesuffix(".weight") for key in pieces]
        found = [
            self._rotations.of(stem, self._names(layer, *item), shape[-1])
            for stem, item in zip(stems, pieces.items(), strict=True)
        ]
        for stem, each in zip(stems, found, strict=True):
            if each is not found[0] and (each is None or found[0] is None or not torch.equal(each, found[0])):
                raise ValueError(f"{stem} and {stems[0]} have different rotations; expected one")
        if stems != [name] and any(f"{stem}.bias" in self._left for stem in stems):
            biases = (self._take(f"{stem}.bias", source.piece_shape[:-1]) for stem in stems)
            self._left[f"{whole}_bias" if layer.is_stack else join(name, "bias")] = source.join(biases)
        return source._replace(rotation=next(iter(found), None))

    def _expand(self, key: str, source: Source, why: str) -> None:
        """The floats are made only when the model has room for them, one weight at a time."""
        kinds = {type(piece) for piece in source.pieces.values() if isinstance(piece, Quantized)}
        if kinds:
            self.expanded[key] = why if Packed in kinds else None
        self._left[key] = source

    def _keep_unpacked(self, layer: Layer, name: str, matrix: str, source: Source) -> None:
        key, scales = join(name, matrix), getattr(layer.module, _FP8_SCALES, None)
        piece = source.pieces.get(key) if source.rotation is None else None
        if isinstance(piece, Tensor):
            self._left[key] = piece.mT if layer.transposed else piece
        elif isinstance(piece, Fp8) and scales is not None:
            stored = piece.scales.to(scales.dtype)
            self._left |= {key: piece.data, join(name, _FP8_SCALES): stored if scales.dim() else stored.squeeze()}
        else:
            self._expand(key, source, layer.obstacle or "only some of its weights are MXFP4")

    def _add(self, layer: Layer) -> None:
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
                self._keep_unpacked(layer, *place, source)
