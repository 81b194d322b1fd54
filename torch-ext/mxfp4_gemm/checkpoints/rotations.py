"""The matrices by which a model's layers rotate their inputs: made anew, or found in a checkpoint."""

from collections.abc import Collection

import torch
from torch import Tensor

from ..nn.linear import ROTATION
from ..spec import checks
from .findings import Rotation
from .recipe import SUBJECT, Recipe
from .targets import Targets
from .tensors import Tensors, join

# The config need not name it. One of integers is Quark's, and one of floats Quark's or ours.
_STORED = Rotation(label="a stored rotation", key=ROTATION)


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

    def __init__(self, recipe: Recipe, tensors: Tensors) -> None:
        self._recipe, self._tensors, self.taken = recipe, tensors, set[str]()
        # A state dict of ours has every rotation as floats, even when its model's config is still a writer's.
        ours = any(key.endswith(ROTATION) and value.is_floating_point() for key, value in tensors.items())
        self._used = {rule: False for rule in recipe.rotations if rule.key == ROTATION or not ours}
        self._by_ending = Targets((".".join(key.split(".")[-2:]), key) for key in tensors)
        self._made: dict[tuple[Rotation, str | None, str | None, int], Tensor] = {}

    def _key(self, rule: Rotation, ending: str, name: str, k: int) -> str:
        if (own := join(name, ending)) in self._tensors:
            return own
        kept = [key for key in self._by_ending.find([ending]) if self._tensors[key].shape[:1] == (rule.side or k,)]
        if not (
            rule.shared and kept and all(torch.equal(self._tensors[key], self._tensors[kept[0]]) for key in kept[1:])
        ):
            raise ValueError(f"{SUBJECT} names {rule.label}, but state_dict lacks {own}. Is a shard missing?")
        return kept[0]

    def _matrix(self, rule: Rotation, key: str | None, order: str | None, k: int) -> Tensor:
        matrix = self._tensors[key].detach() if key else hadamard(rule.side or k)
        if rule.signs or not matrix.is_floating_point():
            if not matrix.dim() or not bool((matrix.abs() == 1).all()):
                raise ValueError(f"{key} holds other values than 1 and -1; expected the signs of a Hadamard matrix")
            matrix = matrix.float() * len(matrix) ** -0.5
        checks.rotation(matrix, k, key or rule.label)
        if rule.side and len(matrix) != rule.side:
            raise ValueError(f"{SUBJECT} names {rule.label} of size {rule.side}; expected {len(matrix)}")
        if order:
            matrix = matrix[self._tensors[order]][:, self._tensors[order]]
        return matrix.T if rule.transposed else matrix

    def of(self, name: str, names: Collection[str], k: int) -> Tensor | None:
        """For a matrix with K columns that the checkpoint has under `name`, and that goes by `names`."""
        rules = [rule for rule in self._recipe.rotations_of(names) if rule in self._used]
        self._used |= dict.fromkeys(rules, True)
        # A stack is no module, so its rotation's key is that of a neighbour.
        own = next((key for key in (join(name, ROTATION), f"{name}_{ROTATION}") if key in self._tensors), None)
        if not (rules := [_STORED] if own else rules):
            return None
        if len({(rule.key, rule.side, rule.transposed) for rule in rules}) > 1:
            raise ValueError(f"{SUBJECT} names {len(rules)} rotations for the input of {name}; expected at most one")
        endings = rules[0].key, rules[0].permutation
        key, order = (ending and (own or self._key(rules[0], ending, name, k)) for ending in endings)
        self.taken.update(filter(None, (key, order)))
        if (how := (rules[0], key, order, k)) not in self._made:
            self._made[how] = self._matrix(*how)
        return self._made[how]

    def check_all_used(self) -> None:
        if unused := [rule for rule, used in self._used.items() if not (used if rule.targets else self.taken)]:
            raise ValueError(f"{SUBJECT} names {unused[0].label} for no linear layer or expert in state_dict")
