"""Compares one prepared layer with the checkpoint's bytes.

A plugin relies on the engine to put each byte in its place, and a new release that pads, swaps or shuffles them would
raise nothing. The tensors are found by their keys alone, so the check shares no step with the engine's loader.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

import torch

from .tensors import BYTES_PER_SCALE, KEY, Tensors, as_bytes

Tensor = torch.Tensor
Pair = tuple[Tensor, Tensor]
_ROLES = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}
_STACKS = "gate_up_proj", "down_proj"  # gpt-oss's
_PLACE = re.compile(r"(?:^|\.)(\d+)\.(?:.*\.)?(\w+)$")
# The linear layers that no model fuses or permutes as it loads.
_UNCHANGED = "o_proj", "down_proj"


class SpotCheck:
    """For the first rank of a layer, whose share is the first rows or columns of each matrix."""

    def __init__(self, pattern: str, expert: int | None) -> None:
        self._pattern, self._expert = re.compile(pattern), expert
        # By the rest of the key, as a vision tower or a draft model may have a layer of the same number.
        self._seen: dict[str, dict[tuple[str, str], Tensor]] = defaultdict(dict)

    @classmethod
    def of(cls, name: str, expert: int | None = None) -> "SpotCheck | None":
        """For a linear layer, or for the `expert` of that number in the checkpoint. None if no key could be found."""
        if not (place := _PLACE.search(name)) or (expert is None and place[2] not in _UNCHANGED):
            return None
        layer = rf"(?P<owner>(.*\.)?{place[1]}\.(.*\.)?)"
        if expert is None:
            return cls(rf"{layer}(?P<role>{place[2]})", None)
        return cls(rf"{layer}experts\.({expert}\.(?P<role>{'|'.join(_ROLES)})|(?P<stack>{'|'.join(_STACKS)}))", expert)

    def watch(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        for key, tensor in tensors:
            parts = KEY.fullmatch(key)
            found = parts and parts.lastgroup in ("data", "scales") and self._pattern.fullmatch(parts["matrix"])
            if parts and found and (found["role"] or key.endswith(("_blocks", "_scales"))) and tensor.dim() > 1:
                matrix = tensor if found["role"] else tensor[self._expert].flatten(1)
                role = found["role"] or found["stack"]
                self._seen[found["owner"]][_ROLES.get(role, role), str(parts.lastgroup)] = matrix.to("cpu", copy=True)
            yield key, tensor

    def _candidates(self) -> Iterator[dict[str, Pair]]:
        for seen in self._seen.values():
            both = [role for role, part in seen if part == "data" and (role, "scales") in seen]
            pairs = {role: (seen[role, "data"], seen[role, "scales"]) for role in both}
            packed = {
                role: (as_bytes(data), as_bytes(scales))
                for role, (data, scales) in pairs.items()
                if data.shape == (len(scales), scales.shape[1] * BYTES_PER_SCALE)
            }
            if alternating := packed.pop("gate_up_proj", None):
                packed |= {role: (alternating[0][n::2], alternating[1][n::2]) for n, role in enumerate(("gate", "up"))}
            if packed:
                yield packed

    def agrees(self, held: dict[str, Pair]) -> bool | None:
        """Whether the checkpoint has the `held` matrices, or None if its keys are of no known form. It asks once."""
        held = {_ROLES.get(role, role): pair for role, pair in held.items()}
        candidates = [stored for stored in self._candidates() if stored.keys() == held.keys()]
        self._seen.clear()
        self._pattern = re.compile("(?!)")
        verdicts = [all(all(map(_same_corner, held[role], stored[role])) for role in held) for stored in candidates]
        return any(verdicts) if verdicts else None


def _same_corner(held: Tensor, stored: Tensor) -> bool:
    rows, columns = map(min, held.shape, stored.shape)
    return torch.equal(held[:rows, :columns].cpu(), stored[:rows, :columns])
