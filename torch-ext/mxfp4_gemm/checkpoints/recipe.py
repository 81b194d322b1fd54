"""Decides from a checkpoint's config how each of its layers is run."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from ..nn.packed import Product
from ..spec.checks import FP8
from . import read
from .findings import UNQUANTISED, Remark, Rotation, Scheme
from .targets import LINEAR, PACKED, Targets

SUBJECT = "the quantization_config"
_WAY_OUT = "To run it all the same, with other results than its writer's, choose a quantize_input"
_SMALL_FLOATS = re.compile(r"[68]-bit (float|(mx_)?fp)|(fp|float)[68]")  # as the writers name them. W4A8 serves all


def _product_for(inputs: Product | str) -> Product | str:
    return Product(quantize_input=FP8, input_rounding="even") if _SMALL_FLOATS.match(str(inputs)) else inputs


class Recipe:
    """What `configs` say. `chosen` is the caller's product for every layer, or None to follow them.

    What would give garbage is an error. What would only differ from the writer's results is one too when they are
    followed, and is otherwise among the `notes`.
    """

    def __init__(self, configs: Iterable[Any], chosen: Product | None) -> None:
        findings = [finding for config in configs for finding in read(config)]
        self.rotations = [each for each in findings if type(each) is Rotation]
        self._rotated = Targets((target, rule) for rule in self.rotations for target in rule.targets)
        self._schemes = Targets((each.target, each) for each in findings if type(each) is Scheme)
        remarks = dict.fromkeys(each for each in findings if type(each) is Remark)
        said = {field: [text for each in remarks if (text := getattr(each, field))] for field in Remark._fields}
        if said["step"]:
            raise ValueError(
                f"{SUBJECT} names {' and '.join(said['step'])}, which these layers don't apply; expected a checkpoint "
                "that needs only its weights, and perhaps a rotation of their inputs"
            )
        if faults := said["defect"] + [f"{text}. {_WAY_OUT}" for text in said["omission"] if not chosen]:
            raise ValueError(f"{SUBJECT} {faults[0]}")
        self._chosen, self.departs = chosen, False  # whether a layer has got another product than the config's
        self.notes = dict.fromkeys(f"{SUBJECT} {text}" for text in said["omission"] + said["caveat"])

    def rotations_of(self, names: Collection[str]) -> list[Rotation]:
        return [rule for rule in self._rotated.find(names) if not rule.ignore.find(names)]

    def has_fp8_inputs(self, names: Collection[str]) -> bool:
        """Whether the writer rounds the inputs of a layer that is not MXFP4 to FP8."""
        return any(_SMALL_FLOATS.match(str(scheme.inputs)) for scheme in self._schemes.find(names)[:1])

    def product(self, name: str, parts: Iterable[Collection[str]]) -> Product:
        """For the MXFP4 layer `name`, from the names of each matrix that the checkpoint has for it."""
        found = [next(iter(self._schemes.find(names)), None) for names in parts]
        if foreign := [scheme.weights for scheme in found if scheme and isinstance(scheme.weights, str)]:
            raise ValueError(f"{SUBJECT} says that the weights of {name} are {foreign[0]}; expected MXFP4")
        wanted = dict.fromkeys(_product_for(scheme.inputs) for scheme in found if scheme)
        if self._chosen:
            differ = f"but the layers get {self._chosen}, so results will differ from its writer's"
            self.notes |= {f"{SUBJECT} asks for {other}, {differ}": None for other in wanted if other != self._chosen}
            self.departs |= any(other != self._chosen for other in wanted)
            return self._chosen
        if self._schemes.entries and None in found:
            raise ValueError(f"{SUBJECT} has no entry for {name}, whose weights are MXFP4. {_WAY_OUT}")
        first, *others = wanted or [UNQUANTISED]
        if isinstance(first, str) or others:
            raise ValueError(
                f"{SUBJECT} has activations for {name} that are {' and '.join(map(str, wanted))}; expected just one of "
                f"unquantised ones, MXFP4, and 6-bit or 8-bit floats. {_WAY_OUT}"
            )
        return Product.checked(*first)


def read_config(
    quantization_config: Any, layer: str = "", *, quantize_input: bool | str | None = None
) -> dict[str, Any]:
    """`quantize_input` and `input_rounding` for an MXFP4 linear layer of this name, as a checkpoint's config has them.

    It is for loaders of your own. A given `quantize_input` goes before the config's. What `load_quantized` refuses is a
    ValueError here too, and so is a rotation, for which the config alone is not enough.
    """
    recipe = Recipe([quantization_config], None if quantize_input is None else Product.checked(quantize_input, "even"))
    names = [layer, LINEAR, PACKED]
    if rotations := recipe.rotations_of(names) + [rule for rule in recipe.rotations if not rule.targets]:
        raise ValueError(f"{SUBJECT} names {rotations[0].label} for {layer or 'its layers'}")
    return recipe.product(layer, [names])._asdict()
