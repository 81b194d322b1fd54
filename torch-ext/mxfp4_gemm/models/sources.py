"""Finds the tensors that a checkpoint has for each of a layer's weights. Experts come stacked, or one by one."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch

from ..checkpoints.tensors import Packed
from ..formats.mxfp4 import Pair
from ..ops.quantize import dequantize
from ..spec import checks
from .replace import Layer, join

Tensor = torch.Tensor
_GATE, _UP, _DOWN = ("gate_proj", "w1", "fc1"), ("up_proj", "w3", "fc3"), ("down_proj", "w2", "fc2")
# For each stack, the ways to store one expert's share of it: as parts, each under one of some names.
_PARTS = {
    "gate_up_proj": ((_GATE, _UP), (("gate_up_proj",),)),
    "up_proj": ((_UP,),),
    "down_proj": ((_DOWN,),),
}
_NUMBERED = re.compile(r"(?P<layer>.+)\.(?P<expert>\d+)\.(?P<part>\w+)")


class Piece(NamedTuple):
    name: str  # of the module that held it in the writer's model
    weight: Packed | Tensor


class Source(NamedTuple):
    """One of a layer's weights."""

    pieces: list[Piece]
    shape: tuple[int, ...]  # (..., N, K)
    parts: int = 0  # of each expert, whose pieces follow each other. 0 where one piece is the whole
    interleaved: bool = False  # the parts' rows alternate

    @property
    def packed(self) -> list[Packed]:
        return [piece.weight for piece in self.pieces if isinstance(piece.weight, Packed)]

    def assemble(self, read: Callable[[Piece], Tensor], device: torch.device) -> Tensor:
        """A new tensor from one for each piece, such as its data or its bias. They are read one at a time."""
        if not self.parts:
            return read(self.pieces[0]).to(device, copy=True)
        for index, piece in enumerate(self.pieces):
            values, (expert, part) = read(piece), divmod(index, self.parts)
            if not index:
                whole = torch.empty(*self.shape[:2], *values.shape[1:], dtype=values.dtype, device=device)
            rows = whole[expert, part :: self.parts] if self.interleaved else whole[expert].chunk(self.parts)[part]
            rows.copy_(values)
        return whole

    def pair(self, device: torch.device) -> Pair:
        return self.assemble(attrgetter("weight.data"), device), self.assemble(attrgetter("weight.scales"), device)

    def floats(self, dtype: torch.dtype) -> Tensor:
        def read(piece: Piece) -> Tensor:
            weight = piece.weight
            return (
                dequantize(weight.data, weight.scales, dtype)
                if isinstance(weight, Packed)
                else weight.detach().to(dtype)
            )

        return self.assemble(read, self.pieces[0].weight.data.device)


def check_shape(weight: Packed, expected: Sequence[int], given: Mapping[str, Tensor]) -> None:
    shape = (*weight.data.shape[:-1], 2 * weight.data.shape[-1])
    if shape != tuple(expected):
        raise ValueError(
            f"{weight.data_key} has shape {tuple(given[weight.data_key].shape)}, which holds a weight of shape "
            f"{shape}; expected {tuple(expected)}, as in the model"
        )


class Sources:
    """Hands out a checkpoint's tensors. `weights` and `others` keep the MXFP4 weights and the rest that are left."""

    def __init__(self, given: Mapping[str, Tensor], weights: dict[str, Packed]) -> None:
        taken = {key for weight in weights.values() for key in (weight.data_key, weight.scales_key)}
        self._given, self.weights = given, dict(weights)
        self.others = {key: value for key, value in given.items() if key not in taken}
        self._numbered: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
        for name in (*weights, *(key.removesuffix(".weight") for key in self.others if key.endswith(".weight"))):
            if match := _NUMBERED.fullmatch(name):
                layer = match["layer"].replace(".experts.experts", ".experts")  # older llm-compressor wraps the list
                self._numbered[layer][int(match["expert"]), match["part"]] = name

    def _piece(self, name: str, shape: tuple[int, ...]) -> Piece:
        if weight := self.weights.pop(name, None):
            check_shape(weight, shape, self._given)
            return Piece(name=name, weight=weight)
        values = self.others.pop(key := join(name, "weight"))
        checks.exact_shape(key, values, shape, ", as in the model")
        return Piece(name=name, weight=values)

    def _one_by_one(self, layer: Layer, name: str, matrix: str) -> Source | None:
        stored, shape = self._numbered[name], layer.shape(matrix)
        known = {part for _, part in stored}
        for parts in _PARTS[matrix]:
            if any(known.intersection(names) for names in parts):
                labels = [next(iter(known.intersection(names)), names[0]) for names in parts]
                places = [(expert, label) for expert in range(shape[0]) for label in labels]
                if absent := [
                    join(name, str(expert), label) for expert, label in places if (expert, label) not in stored
                ]:
                    raise ValueError(f"state_dict lacks the weight of {absent[0]}. Is a shard missing?")
                pieces = [self._piece(stored[place], (shape[1] // len(parts), shape[2])) for place in places]
                return Source(pieces=pieces, shape=shape, parts=len(parts), interleaved=layer.interleaved)
        return None

    def _stack_bias(self, source: Source, key: str) -> None:
        keys = [join(piece.name, "bias") for piece in source.pieces]
        if any(each in self.others for each in keys):
            rows = (source.shape[1] // source.parts,) if source.parts else source.shape[:2]
            for each in keys:
                if each not in self.others:
                    raise ValueError(f"state_dict lacks {each}. Is a shard missing?")
                checks.exact_shape(each, self.others[each], rows, ", as in the model")
            device = self.others[keys[0]].device
            self.others[key] = source.assemble(lambda piece: self.others.pop(join(piece.name, "bias")), device)

    def take(self, layer: Layer, matrix: str) -> Source | None:
        """None where the checkpoint has the weight as the model does, in floats, or not at all."""
        source = None
        for name in layer.names:
            whole, shape = join(name, matrix) if layer.is_stack else name, layer.shape(matrix)
            if whole in self.weights:
                found: Source | None = Source(pieces=[self._piece(whole, shape)], shape=shape)
            else:
                found = self._one_by_one(layer, name, matrix) if layer.is_stack else None
            if found and layer.is_stack:
                self._stack_bias(found, join(name, f"{matrix}_bias"))
            source = found or source
        return source
