"""The matrices by which a model's layers rotate their inputs: made anew, or found in a checkpoint."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import torch

from ..checkpoints.recipe import SUBJECT, Recipe
from ..checkpoints.writers import STORED_ROTATION, Rotation
from ..nn.linear import ROTATION
from ..spec import checks
from .replace import join

Tensor = torch.Tensor


def hadamard(side: int) -> Tensor:
    """Sylvester's, scaled so that it is its own inverse."""
    signs = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    while len(signs) < side:
        signs = torch.kron(signs.new_tensor([[1, 1], [1, -1]]), signs)
    return signs * side**-0.5


def rotate(rows: Tensor, rotation: Tensor) -> Tensor:
    """Each run of columns times `rotation`. Float64 is safe from autocast and TF32."""
    return (rows.double().reshape(-1, len(rotation)) @ rotation.to(rows.device, torch.float64)).view(rows.shape)


class StoredRotations:
    """Finds each layer's rotation among a checkpoint's tensors, by its config's rules. `taken` has the keys used."""

    def __init__(self, recipe: Recipe, tensors: Mapping[str, Tensor]) -> None:
        self._recipe, self._tensors, self.taken = recipe, tensors, set[str]()
        # A state dict of ours has every rotation as floats, even when its model's config is still a writer's.
        ours = any(key.endswith(ROTATION) and value.is_floating_point() for key, value in tensors.items())
        self._used = {rule: False for rule in recipe.rotations if rule.key == ROTATION or not ours}
        self._kept = defaultdict(list)
        for key in tensors:
            self._kept[".".join(key.split(".")[-2:])].append(key)
        self._made: dict[tuple[object, ...], Tensor] = {}

    def _key(self, rule: Rotation, ending: str, name: str, k: int) -> str:
        if (own := join(name, ending)) in self._tensors:
            return own
        kept = [key for key in self._kept[ending] if rule.shared and self._tensors[key].shape[:1] == (rule.side or k,)]
        if not kept or not all(torch.equal(self._tensors[key], self._tensors[kept[0]]) for key in kept[1:]):
            raise ValueError(f"{SUBJECT} names {rule.label}, but state_dict lacks {own}. Is a shard missing?")
        return kept[0]

    def _read(self, rule: Rotation, key: str, order: str | None) -> Tensor:
        matrix = self._tensors[key].detach()
        if rule.signs or not matrix.is_floating_point():
            if not matrix.dim() or not bool((matrix.abs() == 1).all()):
                raise ValueError(f"{key} holds other values than 1 and -1; expected the signs of a Hadamard matrix")
            matrix = matrix.float() * len(matrix) ** -0.5
        if order:
            matrix = matrix[self._tensors[order]][:, self._tensors[order]]
        return matrix.T if rule.transposed else matrix

    def _matrix(self, rule: Rotation, name: str, k: int) -> Tensor:
        key, order = (ending and self._key(rule, ending, name, k) for ending in (rule.key, rule.permutation))
        self.taken |= {each for each in (key, order) if each}
        if (rule, key, order) not in self._made:
            self._made[rule, key, order] = self._read(rule, key, order) if key else hadamard(rule.side or k)
        matrix = self._made[rule, key, order]
        checks.rotation(matrix, k, key or f"for {name}, {rule.label}")
        if rule.side and len(matrix) != rule.side:
            raise ValueError(f"{SUBJECT} names {rule.label} of size {rule.side}; expected {len(matrix)}")
        return matrix

    def of(self, name: str, names: Collection[str], k: int) -> Tensor | None:
        """For a matrix with K columns that the checkpoint has under `name`, and that goes by `names`."""
        rules = [rule for rule in self._recipe.rotations_of(names) if rule in self._used]
        self._used |= dict.fromkeys(rules, True)
        # A stack is no module, so its rotation's key is that of a neighbour.
        for own in join(name, ROTATION), f"{name}_{ROTATION}":
            if own in self._tensors:
                self.taken.add(own)
                checks.rotation(matrix := self._read(STORED_ROTATION, own, None), k, own)
                return matrix
        if len({(rule.key, rule.side, rule.transposed) for rule in rules}) > 1:
            raise ValueError(f"{SUBJECT} names {len(rules)} rotations for the input of {name}; expected at most one")
        return self._matrix(rules[0], name, k) if rules else None

    def check_all_used(self) -> None:
        for rule, used in self._used.items():
            if not rule.targets and not any(key.endswith(ROTATION) for key in self.taken):
                raise ValueError(f"{SUBJECT} names {rule.label}, but no layer has its {ROTATION}. Is a shard missing?")
            if rule.targets and not used:
                raise ValueError(f"{SUBJECT} names {rule.label} for no linear layer or expert of this model")
