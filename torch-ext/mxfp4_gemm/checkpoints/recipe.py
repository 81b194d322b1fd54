"""Decides from a checkpoint's config how each of its layers is run."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from ..nn.packed import Product
from . import writers
from .targets import LINEAR, PACKED, Targets
from .writers import Remark, Rotation, Scheme

SUBJECT = "the quantization_config"
_WAY_OUT = "To run it all the same, with other results than its writer's, choose a quantize_input"


class Recipe:
    """What `configs` say. `chosen` is the caller's product for every layer, or None to follow them.

    What would give garbage is an error. What would only differ from the writer's results is one too when they are
    followed, and is otherwise among the `notes`.
    """

    def __init__(self, configs: Iterable[Any], chosen: Product | None) -> None:
        findings = [finding for config in configs for finding in writers.read(config)]
        self.rotations = [each for each in findings if type(each) is Rotation]
        self._rotated = Targets((target, rule) for rule in self.rotations for target in rule.targets)
        self._schemes = [each for each in findings if type(each) is Scheme]
        self._by_target = Targets((scheme.target, scheme) for scheme in self._schemes)
        self._remarks = list(dict.fromkeys(each for each in findings if type(each) is Remark))
        self._chosen, self._wanted = chosen, set[str]()
        if steps := self._said("step"):
            raise ValueError(
                f"{SUBJECT} names {' and '.join(steps)}, which these layers don't apply; expected a checkpoint that "
                "needs only its weights, and perhaps a rotation of their inputs"
            )
        if defects := self._said("defect"):
            raise ValueError(f"{SUBJECT} {defects[0]}")
        if chosen is None and (omissions := self._said("omission")):
            raise ValueError(f"{SUBJECT} {omissions[0]}. {_WAY_OUT}")

    def _said(self, field: str) -> list[str]:
        return list(dict.fromkeys(text for remark in self._remarks if (text := getattr(remark, field))))

    def rotations_of(self, names: Collection[str]) -> list[Rotation]:
        return [rule for rule in dict.fromkeys(self._rotated.find(names)) if not rule.ignore.find(names)]

    def is_spare(self, key: str) -> bool:
        return any(re.search(pattern, key) for pattern in self._said("spare"))

    def product(self, name: str, parts: Iterable[Collection[str]]) -> Product:
        """For the MXFP4 layer `name`, from the names of each matrix that the checkpoint has for it."""
        found = [next(iter(self._by_target.find(names)), None) for names in parts]
        if foreign := [scheme.foreign for scheme in found if scheme and scheme.foreign]:
            raise ValueError(f"{SUBJECT} says that the weights of {name} are {foreign[0]}; expected MXFP4")
        wanted = {scheme.inputs for scheme in found if scheme}
        self._wanted |= wanted
        if self._chosen:
            return self._chosen
        if self._schemes and None in found:
            raise ValueError(f"{SUBJECT} has no entry for {name}, whose weights are MXFP4. {_WAY_OUT}")
        first, *others = set(map(writers.product_for, wanted or [writers.UNQUANTISED]))
        if first is None or others:
            raise ValueError(
                f"{SUBJECT} has activations for {name} that are {' and '.join(sorted(wanted))}; expected just one of "
                f"unquantised ones, MXFP4, and 6-bit or 8-bit floats. {_WAY_OUT}"
            )
        return first

    def notes(self) -> list[str]:
        """Warnings, once `product` has seen every layer."""
        notes = [f"{SUBJECT} {text}" for text in (*self._said("omission"), *self._said("caveat"))]
        if self._chosen and (matching := set(map(writers.product_for, self._wanted))) - {self._chosen}:
            only = matching.pop() if len(matching) == 1 else None
            notes.append(
                f"{SUBJECT} has activations that are {' or '.join(sorted(self._wanted))}, but here they are "
                f"{writers.INPUTS[self._chosen]}, so results will differ from its writer's"
                + (f". Pass {only}" if only else "")
            )
        return notes


def read_config(
    quantization_config: Any, layer: str = "", *, quantize_input: bool | str | None = None
) -> dict[str, Any]:
    """`quantize_input` and `input_rounding` for an MXFP4 linear layer of this name, as a checkpoint's config has them.

    It is for loaders of your own. A given `quantize_input` goes before the config's. What `load_quantized` refuses is a
    ValueError here too, and so is a rotation, for which the config alone is not enough.
    """
    recipe = Recipe([quantization_config], None if quantize_input is None else Product.checked(quantize_input, "even"))
    names = [layer, LINEAR, PACKED]
    if rotations := [each.label for each in recipe.rotations if not each.targets or each in recipe.rotations_of(names)]:
        raise ValueError(f"{SUBJECT} names {rotations[0]} for {layer or 'its layers'}")
    return recipe.product(layer, [names])._asdict()
