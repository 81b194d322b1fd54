"""Reads tuning tables: JSON files that give a backend's config by shape. `docs/tuning.md` describes the format."""

import json
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..formats.mxfp4 import BLOCK
from ..formats.prepared import BY_NAME, LAYOUTS, PLAIN, SHUFFLED, TILED, Layout, WeightKind
from ..formats.shuffled import check_fits
from ..formats.sizes import cdiv, next_power_of_two, size_class
from ..spec.plan import Target
from ..spec.problem import Epilogue, Format, Input, Problem, Stack, dense
from . import FALLBACK, NAMES, backend_of, has_triton, module_of, target_of

VARIABLE = "MXFP4_GEMM_TUNING"
VERSION = 1
# A table's name for what becomes of x: the format that it is given in, and the one that the call quantises it to.
MODES = {
    "w4a4": (Format.FLOAT, Format.MXFP4),
    "w4a8": (Format.FLOAT, Format.FP8),
    "weight_only": (Format.FLOAT, None),
    "prequantized": (Format.MXFP4, None),
}
# The fields of an entry that have only a few values.
CHOICES = {"backend": NAMES, "mode": tuple(MODES), "layout": (PLAIN.name, SHUFFLED.name, TILED.name)}
_ARCH = re.compile(r"sm_[1-9][0-9]{1,2}|gfx[1-9][0-9]{1,2}[0-9a-f]")  # as `target_for` spells them


class Key(NamedTuple):
    """The calls that an entry serves."""

    backend: str
    arch: str
    mode: str
    layout: str
    n: int
    k: int
    m: int  # a power of two: the most rows, of all the experts together
    experts: int = 0  # 0 for one matrix


def mode_of(x: Input) -> str:
    return next(mode for mode, formats in MODES.items() if formats == (x.given, x.quantize_to))


def listed_as(layout: Layout, target: Target) -> str:
    """A table's name for a layout. The portable backend's entries for plain weights serve its prepared ones too."""
    return PLAIN.name if layout.private and target.backend == FALLBACK else layout.name


def prepared_layout(target: Target, n: int, k: int) -> str:
    """A table's name for the layout that `prepare_weight` gives such a matrix."""
    layout = backend_of(target).layout(target)
    return listed_as(layout if layout.fits(n, k) else PLAIN, target)


def key_of(problem: Problem, target: Target) -> Key | None:
    """None for the calls that take no config from a table: batches, gradients, and batch-invariant ones."""
    stack = problem.stack
    if problem.batch_invariant or problem.transposed or (stack and stack.offsets is None):
        return None
    # Where a router chooses among other ranks' experts too, these get only their share of the rows.
    rows = cdiv(size_class(problem.m) * stack.matrices, stack.routed_among or stack.matrices) if stack else problem.m
    return Key(
        backend=target.backend,
        arch=target.arch,
        mode=mode_of(problem.x),
        layout=listed_as(BY_NAME[problem.w.addressing.layout], target),
        n=problem.n,
        k=problem.k,
        m=next_power_of_two(rows),
        experts=stack.matrices if stack else 0,
    )


def find(table: dict[Any, Any], problem: Problem, target: Target) -> Any:
    return table.get(key_of(problem, target))


def example(mode: str, layout_name: str, m: int, n: int, k: int, experts: int = 0) -> Problem:
    """The problem that dense operands of this size make, with scales that allow every route."""
    layout = BY_NAME[layout_name]
    if layout is SHUFFLED:
        check_fits("the weight", (n, k // 2), n, k)
    given, quantize_to = MODES[mode]
    floats = Input(values=dense("x", torch.bfloat16, m, k), quantize_to=quantize_to)
    packed = Input(values=dense("x", torch.uint8, m, k // 2), scales=dense("x_scales", torch.uint8, m, k // BLOCK))
    data_shape, scales_shape = layout.shapes(n, k)
    return Problem(
        m=m,
        n=n,
        k=k,
        x=floats if given is Format.FLOAT else packed,
        w=dense("w", torch.uint8, *data_shape, layout.name),
        w_scales=dense("w_scales", torch.uint8, *scales_shape, layout.name),
        epilogue=Epilogue(y=dense("y", torch.bfloat16, m, n)),
        weight_kind=WeightKind(layout=LAYOUTS.index(layout), n=n, k=k)._replace(**layout.when_ordinary),
        stack=Stack(matrices=experts, offsets=dense("offsets", torch.int32, 1, experts)) if experts else None,
    )


def _record(record: Any, values: Any) -> Any:
    """A NamedTuple from a JSON object. A field with a default may be absent, so that tables outlive its addition."""
    if not isinstance(values, dict):
        raise ValueError(f"expected an object with {', '.join(record._fields)}")
    values = record._field_defaults | values
    for name, kind in record.__annotations__.items():
        if type(value := values.get(name)) is not kind or value not in CHOICES.get(name, [value]):
            expected = " or ".join(CHOICES.get(name, [kind.__name__]))
            raise ValueError(f"{name!r} is {repr(value) if name in values else 'missing'}; expected {expected}")
    return record(**{name: values[name] for name in record._fields})


def _config(values: Any, problem: Problem, target: Target) -> Any:
    backend = module_of(target)
    config = _record(backend.Config, values)
    # Version 1.0's routes had `tail`, a second launch that halved the last wave's tiles.
    if "route" in config._fields and isinstance(values.get("tail"), bool) and values.pop("tail"):
        config = config._replace(splits=2)
    if reason := _unknown_keys(values, config._fields) or backend.why_illegal(config, problem, target):
        raise ValueError(f"its config is not legal: {reason}")
    return config


def _why_unreachable(key: Key, target: Target) -> str | None:
    if not _ARCH.fullmatch(key.arch):
        return f"'arch' is {key.arch!r}; expected a name such as sm_90 or gfx950"
    if key.backend not in (FALLBACK, native := target_of(key.arch, target.units).backend):
        return f"backend {key.backend} doesn't serve {key.arch}; expected {native}"
    prepared = key.experts or BY_NAME[key.layout].private
    if prepared and MODES[key.mode][0] is not Format.FLOAT:
        return f"no function multiplies {key.mode} x by experts or by {TILED.name} weights"
    if prepared and has_triton() and key.layout != (own := prepared_layout(target, key.n, key.k)):
        return f"'layout' is {key.layout!r}; expected {own}, as backend {key.backend} prepares such weights"
    return None


def _best_served(key: Key, target: Target) -> str:
    """Of the layouts that the entry serves, the one that allows the most: only prepared weights can take FP8."""
    own = backend_of(target).layout(target) if has_triton() else PLAIN
    return own.name if listed_as(own, target) == key.layout else key.layout


def _unknown_keys(values: dict[str, Any], known: tuple[str, ...]) -> str | None:
    unknown = ", ".join(repr(name) for name in values if name not in known)
    return f"{unknown} is unknown; expected only {', '.join(known)}" if unknown else None


def _add(table: dict[Key, Any], entry: Any) -> str | None:
    """Adds the entry, unless no call can reach it. Returns what to warn of, and raises if it is broken."""
    key = _record(Key, entry)
    if min(key.m, key.n, key.k) < 1 or key.m.bit_count() > 1 or key.k % BLOCK or key.experts < 0:
        raise ValueError("expected positive sizes, with m a power of two and k a multiple of 32")
    target = Target(backend=key.backend, arch=key.arch, units=1)
    if reason := _why_unreachable(key, target):
        return f"it can never apply: {reason}"
    if key in table:
        raise ValueError("an earlier entry has the same shape")
    problem = example(key.mode, _best_served(key, target), key.m, key.n, key.k, key.experts)
    # Without Triton no config is ever used, and no backend can be imported to check one.
    table[key] = _config(entry.get("config"), problem, target) if has_triton() else None
    return _unknown_keys(entry, (*Key._fields, "config"))


def read(path: str | Path) -> dict[Key, Any]:
    """Each entry's config. Raises if the table is broken, and warns of whatever in it can have no effect."""
    try:
        document = json.loads(Path(path).expanduser().read_bytes())
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"tuning table {path} can't be read as JSON: {error}") from error
    if not isinstance(document, dict) or not isinstance(document.get("entries"), list):
        raise ValueError(f"tuning table {path}: expected an object with 'version' and a list of 'entries'")
    if document.get("version") != VERSION:
        raise ValueError(f"tuning table {path} has version {document.get('version')!r}; expected {VERSION}")
    if fault := _unknown_keys(document, ("version", "entries")):
        warnings.warn(f"tuning table {path}: {fault}", stacklevel=2)
    table: dict[Key, Any] = {}
    for index, entry in enumerate(document["entries"]):
        place = f"tuning table {path}, entry {index}, {json.dumps(entry)}"
        try:
            if fault := _add(table, entry):
                warnings.warn(f"{place}: {fault}", stacklevel=2)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    return table


def shipped_path(backend: str) -> Path | None:
    path = Path(__file__).with_name(f"{backend}.json")
    return path if path.exists() else None
