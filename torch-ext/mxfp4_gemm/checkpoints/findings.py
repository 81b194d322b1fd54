"""What a writer's config can say: all that the tensors alone can't tell."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..nn.packed import Product
from .targets import LINEAR, Target, Targets

Config = dict[str, Any]
UNQUANTISED = Product(quantize_input=False, input_rounding="even")


class Scheme(NamedTuple):
    """How some layers are quantised. The first scheme that targets a layer is its own."""

    inputs: Product | str  # or else the writer's name for their format
    target: Target = LINEAR
    weights: Product | str | None = None  # the writer's name for their format, where that is not MXFP4


@dataclass(eq=False)
class Rotation:
    """A matrix that some layers multiply their input by."""

    label: str  # for messages
    targets: Collection[Target] = ()  # with none, the layers that have one are known by their tensors
    ignore: Targets[str] = Targets()
    key: str | None = None  # of the matrix, after the layer's name. None is Sylvester's Hadamard matrix
    side: int | None = None  # None where the stored matrix or the layer's K decides
    signs: bool = False  # it is stored as ±1, to be divided by the root of its side
    transposed: bool = False
    shared: bool = False  # it is stored under only one of the layers that have it
    permutation: str | None = None  # the key of an order for its rows and columns


class Remark(NamedTuple):
    """Something about the whole checkpoint."""

    step: str | None = None  # work at run time that the layers don't do, and without which the results are garbage
    defect: str | None = None  # why the tensors don't mean what they seem to
    omission: str | None = None  # arithmetic that is left out, so that results differ from the writer's
    caveat: str | None = None  # what may be worth knowing, though the checkpoint's layers run as they should
    spare: str | None = None  # a pattern for the keys of tensors that nothing here needs


Finding = Scheme | Rotation | Remark
Findings = Iterator[Finding]


def w4a4(rounding: str) -> Product:
    return Product(quantize_input=True, input_rounding=rounding.lower())


def calibrated(values: str) -> str:
    """A pattern for the keys of the scales that calibration has found for these."""
    return rf"\.({values})_(scale|zero_point|global_scale|quantizer\.(scale|zero_point))$"


def unquantised_cache(entry: str) -> Remark:
    spare = calibrated(r"[qkv]|[qkv]_proj\.output|prob_output")
    return Remark(caveat=f"has {entry}, but attention and its cache stay unquantised here", spare=spare)


def unquantised_values(entry: str) -> Remark:
    return Remark(omission=f"has {entry}, but those values stay unquantised here", spare=calibrated("(prob_)?output"))


def odd_blocks(entry: str, sides: Any) -> Findings:
    """An FP8 weight's blocks are told from its scales' shape, which works for powers of two."""
    if any(side > 0 and side.bit_count() > 1 for side in ([sides] if isinstance(sides, int) else sides or ())):
        yield Remark(defect=f"has the {entry} {sides}; expected powers of two")


def listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | dict) else list(value or ())
