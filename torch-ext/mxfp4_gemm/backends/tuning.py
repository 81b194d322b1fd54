"""Tuning tables: JSON files that give a backend's config by shape. `docs/tuning.md` describes the format."""

import json
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..formats import shuffled
from ..formats.mxfp4 import BLOCK
from ..formats.prepared import BY_NAME, LAYOUTS, PLAIN, SHUFFLED, TILED, Layout, WeightInfo
from ..formats.sizes import next_power_of_two
from ..spec.plan import Target
from ..spec.problem import Epilogue, Format, Input, Problem, dense
from . import FALLBACK, NAMES, has_triton, module_of, reads, target_of

VARIABLE = "MXFP4_GEMM_TUNING"
VERSION = 1
# A table's name for what becomes of x: the format that it is given in, and the one that the call quantises it to.
MODES = {
    "w4a4": (Format.FLOAT, Format.MXFP4),
    "w4a8": (Format.FLOAT, Format.FP8),
    "weight_only": (Format.FLOAT, None),
    "prequantized": (Format.MXFP4, None),
}
LAYOUT_NAMES = PLAIN.name, SHUFFLED.name, TILED.name
_ARCH = re.compile(r"sm_[1-9][0-9]{1,2}|gfx[1-9][0-9]{1,2}[0-9a-f]")  # as `target_for` spells them
_QUOTED_CHARACTERS = 20  # of a file that is not JSON, from where it goes wrong


class Key(NamedTuple):
    backend: str
    arch: str
    mode: str
    layout: str
    n: int
    k: int


Table = dict[Key, dict[int, Any]]  # the inner keys are each bucket's largest M
_ENTRY_FIELDS = (*Key._fields, "m", "config")


def bucket(m: int) -> int:
    """The largest M that shares an entry with `m`."""
    return next_power_of_two(m)


def mode_of(x: Input) -> str:
    return next(mode for mode, formats in MODES.items() if formats == (x.given, x.quantize_to))


def listed_as(layout: Layout, target: Target) -> str:
    """A table's name for a layout. The portable backend's entries for plain weights serve its prepared ones too."""
    return PLAIN.name if layout.private and target.backend == FALLBACK else layout.name


def key_of(problem: Problem, target: Target) -> Key:
    mode, layout = mode_of(problem.x), listed_as(BY_NAME[problem.w.addressing.layout], target)
    return Key(backend=target.backend, arch=target.arch, mode=mode, layout=layout, n=problem.n, k=problem.k)


def find(table: Table, problem: Problem, target: Target) -> Any:
    """Stacks and batch-invariant calls take no config from a table."""
    listed = table and not problem.stack and not problem.batch_invariant
    return table.get(key_of(problem, target), {}).get(bucket(problem.m)) if listed else None


def _example_input(mode: str, layout: Layout, m: int, k: int) -> Input:
    given, quantize_to = MODES[mode]
    if given is Format.FLOAT:
        return Input(values=dense("x", torch.bfloat16, m, k), quantize_to=quantize_to)
    if layout.private:
        raise ValueError(f"no function multiplies {mode} x by {layout.name} weights")
    layout = layout if m >= shuffled.SCALE_GROUP else PLAIN
    scales = dense("x_scales", torch.uint8, *layout.shapes(m, k)[1], layout.name)
    return Input(values=dense("x", torch.uint8, m, k // 2), scales=scales)


def example(mode: str, layout_name: str, m: int, n: int, k: int) -> Problem:
    """The problem that dense bf16 operands of this size make, with scales that allow every route."""
    layout = BY_NAME[layout_name]
    if layout is SHUFFLED:
        shuffled.check_fits("the weight", (n, k // 2), n, k)
    data_shape, scales_shape = layout.shapes(n, k)
    return Problem(
        m=m,
        n=n,
        k=k,
        x=_example_input(mode, layout, m, k),
        w=dense("w", torch.uint8, *data_shape, layout.name),
        w_scales=dense("w_scales", torch.uint8, *scales_shape, layout.name),
        epilogue=Epilogue(y=dense("y", torch.bfloat16, m, n)),
        weight_info=WeightInfo(layout=LAYOUTS.index(layout), n=n, k=k)._replace(**layout.when_ordinary),
    )


def _field(source: dict[str, Any], name: str, kind: type, allowed: tuple[str, ...] = ()) -> Any:
    if name not in source:
        raise ValueError(f"{name!r} is missing")
    value = source[name]
    if type(value) is not kind or (allowed and value not in allowed):
        raise ValueError(f"{name!r} is {value!r}; expected {' or '.join(allowed) or kind.__name__}")
    return value


def _config(values: dict[str, Any], problem: Problem, target: Target) -> Any:
    backend = module_of(target)
    kinds, values = backend.Config.__annotations__, backend.BACKEND.upgrade(values)
    if unknown := values.keys() - kinds.keys():
        raise ValueError(f"config has {', '.join(sorted(unknown))}; expected only {', '.join(kinds)}")
    # A field with a default may be absent, so that tables outlive the addition of one.
    values = backend.Config._field_defaults | values
    config = backend.Config(**{name: _field(values, name, kind) for name, kind in kinds.items()})
    if reason := backend.why_illegal(config, problem, target):
        raise ValueError(f"its config is not legal: {reason}")
    return config


def _shape(entry: Any) -> tuple[Key, int]:
    if not isinstance(entry, dict):
        raise ValueError("expected an object")
    backend, arch = _field(entry, "backend", str, NAMES), _field(entry, "arch", str)
    mode, layout = _field(entry, "mode", str, tuple(MODES)), _field(entry, "layout", str, LAYOUT_NAMES)
    m, n, k = (_field(entry, name, int) for name in "mnk")
    if min(m, n, k) < 1 or m != bucket(m) or k % BLOCK:
        raise ValueError(f"m, n, k are {m}, {n}, {k}; expected them positive, m a power of two and k a multiple of 32")
    return Key(backend=backend, arch=arch, mode=mode, layout=layout, n=n, k=k), m


def _why_unreachable(key: Key, target: Target) -> str | None:
    if not _ARCH.fullmatch(key.arch):
        return f"'arch' is {key.arch!r}; expected a name such as sm_90 or gfx950"
    if key.backend not in (FALLBACK, native := target_of(key.arch, target.units).backend):
        return f"backend {key.backend} doesn't serve {key.arch}; expected {native}"
    if BY_NAME[key.layout].private and MODES[key.mode][0] is not Format.FLOAT:
        return f"no function multiplies {key.mode} x by {key.layout} weights"
    if (listed := listed_as(BY_NAME[key.layout], target)) != key.layout:
        return f"backend {key.backend} has no entries for {key.layout} weights; expected {listed}"
    if has_triton() and not reads(target, key.layout):
        return f"backend {key.backend} doesn't read {key.layout} weights"
    return None


def _ignored_keys(source: dict[str, Any], known: tuple[str, ...]) -> str | None:
    unknown = ", ".join(repr(name) for name in source if name not in known)
    return f"{unknown} is ignored; expected only {', '.join(known)}" if unknown else None


def _add(table: Table, entry: Any) -> str | None:
    """Adds the entry, unless no call can reach it. Returns what to warn of, and raises if it is broken."""
    key, m = _shape(entry)
    target = Target(backend=key.backend, arch=key.arch, units=1)
    if reason := _why_unreachable(key, target):
        return f"it can never apply: {reason}"
    problem, values = example(key.mode, key.layout, m, key.n, key.k), _field(entry, "config", dict)
    # Without Triton no config is ever used, and no backend can be imported to check one.
    config = _config(values, problem, target) if has_triton() else None
    if m in table.setdefault(key, {}):
        raise ValueError("an earlier entry has the same shape")
    table[key][m] = config
    return _ignored_keys(entry, _ENTRY_FIELDS)


def expand_home(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(f"tuning table {path} can't be read: {path.parts[0]} names no home directory") from None


def document_of(path: Path) -> dict[str, Any]:
    """A table's JSON, with its entries unchecked."""
    try:
        document = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        found = repr(error.doc[error.pos :][:_QUOTED_CHARACTERS]) if error.doc.strip() else "an empty file"
        raise ValueError(
            f"tuning table {path} can't be read: {error}. Found {found}; expected JSON alone, with no comment or "
            "trailing comma"
        ) from error
    except (OSError, ValueError) as error:
        raise ValueError(f"tuning table {path} can't be read: {error}") from error
    if not isinstance(document, dict) or not isinstance(document.get("entries"), list):
        raise ValueError(f"tuning table {path}: expected an object with 'version' and a list of 'entries'")
    if document.get("version") != VERSION:
        raise ValueError(f"tuning table {path} has version {document.get('version')!r}; expected {VERSION}")
    return document


def read(path: Path) -> Table:
    """Raises if the table is broken, and warns of whatever in it can have no effect."""
    document = document_of(path)
    if fault := _ignored_keys(document, ("version", "entries")):
        warnings.warn(f"tuning table {path}: {fault}", stacklevel=2)
    table: Table = {}
    for index, entry in enumerate(document["entries"]):
        place, text = f"tuning table {path}, entry {index}", f"The entry: {json.dumps(entry)}"
        try:
            fault = _add(table, entry)
        except ValueError as error:
            raise ValueError(f"{place}: {error}. {text}") from None
        if fault:
            warnings.warn(f"{place}: {fault}. {text}", stacklevel=2)
    return table


def dumps(table: Table, earlier: dict[str, Any] | None = None) -> str:
    """A table as the text that `read` takes, one entry to a line.

    Of an `earlier` document, all that the table doesn't replace stays as it is, even what `read` passes over.
    """
    head: dict[str, Any] = {"version": VERSION} | (earlier or {})
    tuned = {(key, m): config for key, configs in table.items() for m, config in configs.items()}
    entries = [entry for entry in head.pop("entries", ()) if _shape(entry) not in tuned]
    entries += [key._asdict() | {"m": m, "config": config._asdict()} for (key, m), config in tuned.items()]
    lines = ",\n".join("  " + json.dumps(entry) for entry in sorted(entries, key=_shape))
    return f'{json.dumps(head)[:-1]}, "entries": [\n{lines}\n]}}\n'


def shipped_path(backend: str) -> Path | None:
    path = Path(__file__).with_name(f"{backend}.json")
    return path if path.exists() else None
