"""Matches a checkpoint's weights, rotations and products to a model's layers. It changes neither."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from ..checkpoints.recipe import Recipe
from ..checkpoints.targets import LINEAR, PACKED
from ..checkpoints.tensors import Packed
from ..nn.packed import PackedModule, Product
from ..ops.quantize import dequantize
from ..spec import checks
from . import record
from .floats import Tensors
from .replace import Layer, join
from .rotations import StoredRotations, rotate
from .sources import Piece, Source, Sources, check_shape


class Job(NamedTuple):
    """A layer to pack, with what the checkpoint has for each of its matrices."""

    layer: Layer
    sources: list[Source]
    rotations: list[torch.Tensor | None]
    product: Product


class Matching:
    """Gives each layer its tensors. `jobs` are those to pack, `expanded` the weights of those that stay float."""

    def __init__(
        self,
        model: nn.Module,
        given: Tensors,
        stored_keys: Mapping[str, str],
        weights: dict[str, Packed],
        recipe: Recipe,
    ) -> None:
        self._given, self._stored_keys, self._recipe = given, stored_keys, recipe
        self._sources, self._rotations = Sources(given, weights), StoredRotations(recipe, given)
        self._model, self._roots = model, record.roots(model)
        self.jobs: list[Job] = []
        self.expanded: Tensors = {}
        self.notes: list[str] = []

    def _names(self, layer: Layer, piece: Piece) -> list[str]:
        """All that a config may call a piece by."""
        packed = piece.weight if isinstance(piece.weight, Packed) else None
        key = packed.data_key if packed else join(piece.name, "weight")
        stored = self._stored_keys.get(key, key).removesuffix(key.removeprefix(piece.name))
        kinds = [LINEAR, type(layer.module).__name__] + [PACKED] * bool(packed)
        names = [piece.name, stored, *layer.names]
        return [*names, *(name.removeprefix(f"{root}.") for root in self._roots if root for name in names), *kinds]

    def _rotation(self, layer: Layer, source: Source) -> torch.Tensor | None:
        first, *others = (
            self._rotations.of(piece.name, self._names(layer, piece), source.shape[-1]) for piece in source.pieces
        )
        for piece, other in zip(source.pieces[1:], others, strict=True):
            if other is not first and (first is None or other is None or not torch.equal(first, other)):
                raise ValueError(f"{piece.name} and {source.pieces[0].name} have different rotations; expected one")
        return first

    def _keep_float(self, layer: Layer, matrix: str, source: Source | None, obstacle: str) -> None:
        """A rotation R goes into the weights, as (x R) W.T is x (W R.T).T."""
        key, dtype = join(layer.names[0], matrix), _float_dtype(getattr(layer.module, matrix))
        if not source:  # the checkpoint may have it just as the model does
            stored = self._sources.others.get(key)
            if stored is None or stored.shape != getattr(layer.module, matrix).shape:
                return
            piece = Piece(name=key.removesuffix(".weight"), weight=stored.mT if layer.transposed else stored)
            source = Source(pieces=[piece], shape=layer.shape(matrix))
        rotation = self._rotation(layer, source)
        if source.packed:
            self.notes.append(f"{key.removesuffix('.weight')} is left unquantised: {obstacle}")
        if source.packed or source.parts or rotation is not None:
            values = source.floats(dtype) if rotation is None else rotate(source.floats(dtype), rotation.T).to(dtype)
            (self.expanded if source.packed else self._sources.others)[key] = values.mT if layer.transposed else values

    def add(self, layer: Layer) -> None:
        found = [self._sources.take(layer, matrix) for matrix in layer.matrices]
        whole = [source for source in found if source and len(source.packed) == len(source.pieces)]
        if len(whole) == len(found) and not layer.obstacle:
            names = (self._names(layer, piece) for source in whole for piece in source.pieces)
            product, rotations = self._recipe.product(layer.names[0], names), [self._rotation(layer, s) for s in whole]
            self.jobs.append(Job(layer=layer, sources=whole, rotations=rotations, product=product))
        elif isinstance(layer.module, PackedModule):
            raise ValueError(f"state_dict lacks MXFP4 weights for {layer.names[0]}, which the model has quantised")
        else:
            for matrix, source in zip(layer.matrices, found, strict=True):
                self._keep_float(layer, matrix, source, layer.obstacle or "only some of its weights are MXFP4")

    def rest(self) -> Tensors:
        """The tensors that are still to be placed, once the MXFP4 ones that are no layer's have been expanded."""
        self._rotations.check_all_used()
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        for name, weight in self._sources.weights.items():
            key = name if name in parameters else join(name, "weight")
            if key not in parameters:
                raise ValueError(f"state_dict has {weight.data_key}, but the model has no layer {name!r} to take it")
            check_shape(weight, parameters[key].shape, self._given)
            self.expanded[key] = dequantize(weight.data, weight.scales, _float_dtype(parameters[key]))
            self.notes.append(f"{name} is left unquantised: it is not a linear layer")
        return {key: value for key, value in self._sources.others.items() if key not in self._rotations.taken}


def _float_dtype(like: torch.Tensor) -> torch.dtype:
    return like.dtype if like.dtype in checks.FLOATS else torch.float32
