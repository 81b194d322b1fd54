"""Tuning tables: JSON files that give a backend's config by shape. `docs/tuning.md` describes the format."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..formats import shuffled
from ..formats.mxfp4 import BLOCK
from ..formats.prepared import BY_NAME, LAYOUTS, PLAIN, SHUFFLED, Layout, WeightInfo
from ..formats.sizes import next_power_of_two
from ..spec.plan import Target
from ..spec.problem import Epilogue, Format, Input, Problem, dense
from . import NAMES, has_triton, module_of

VARIABLE = "MXFP4_GEMM_TUNING"
VERSION = 1
# A table's name for what becomes of x: the format that it is given in, and the one that the call quantises it to.
MODES = {
    "w4a4": (Format.FLOAT, Format.MXFP4),
    "weight_only": (Format.FLOAT, None),
    "prequantized": (Format.MXFP4, None),
}
_UNIT_BLOCK = (
    torch.full((1, BLOCK // 2), 0x22, dtype=torch.uint8, device="cpu"),
    torch.tensor([[127]], dtype=torch.uint8, device="cpu"),
)


class Key(NamedTuple):
    backend: str
    arch: str
    mode: str
    layout: str
    n: int
    k: int


Table = dict[Key, dict[int, Any]]  # the inner keys are each bucket's largest M


def bucket(m: int) -> int:
    """The largest M that shares an entry with `m`."""
    return next_power_of_two(m)


def mode_of(x: Input) -> str:
    return next(mode for mode, formats in MODES.items() if formats == (x.given, x.quantize_to))


def key_of(problem: Problem, target: Target) -> Key:
    mode, layout = mode_of(problem.x), problem.w.addressing.layout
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
        weight_info=WeightInfo(layout=LAYOUTS.index(layout), n=n, k=k, **layout.inspect([_UNIT_BLOCK])),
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
    kinds = backend.Config.__annotations__
    if unknown := values.keys() - kinds.keys():
        raise ValueError(f"config has {', '.join(sorted(unknown))}; expected only {', '.join(kinds)}")
    # A field with a default may be absent, so that tables outlive the addition of one.
    values = backend.Config._field_defaults | values
    config = backend.Config(**{name: _field(values, name, kind) for name, kind in kinds.items()})
    if reason := backend.why_illegal(config, problem, target):
        raise ValueError(f"its config is not legal: {reason}")
    return config


def _entry(entry: Any) -> tuple[Key, int, Any]:
    if not isinstance(entry, dict):
        raise ValueError("expected an object")
    backend, arch = _field(entry, "backend", str, NAMES), _field(entry, "arch", str)
    mode, layout = _field(entry, "mode", str, tuple(MODES)), _field(entry, "layout", str, tuple(BY_NAME))
    m, n, k = (_field(entry, name, int) for name in "mnk")
    if min(m, n, k) < 1 or m != bucket(m) or k % BLOCK:
        raise ValueError(f"m, n, k are {m}, {n}, {k}; expected them positive, m a power of two and k a multiple of 32")
    problem, values = example(mode, layout, m, n, k), _field(entry, "config", dict)
    # Without Triton no config is ever used, and no backend can be imported to check one.
    config = _config(values, problem, Target(backend=backend, arch=arch, units=1)) if has_triton() else None
    return Key(backend=backend, arch=arch, mode=mode, layout=layout, n=n, k=k), m, config


def read(path: Path) -> Table:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"tuning table {path} can't be read: {error}") from error
    if not isinstance(document, dict) or not isinstance(document.get("entries"), list):
        raise ValueError(f"tuning table {path}: expected an object with 'version' and a list of 'entries'")
    if document.get("version") != VERSION:
        raise ValueError(f"tuning table {path} has version {document.get('version')!r}; expected {VERSION}")
    table: Table = {}
    for index, entry in enumerate(document["entries"]):
        try:
            key, m, config = _entry(entry)
            if m in table.setdefault(key, {}):
                raise ValueError("an earlier entry has the same shape")
        except ValueError as error:
            raise ValueError(f"tuning table {path}, entry {index}: {error}. The entry: {json.dumps(entry)}") from None
        table[key][m] = config
    return table


def dumps(table: Table) -> str:
    """A table as the text that `read` takes, one entry to a line."""
    entries = [
        "  " + json.dumps(key._asdict() | {"m": m, "config": config._asdict()})
        for key, configs in sorted(table.items())
        for m, config in sorted(configs.items())
    ]
    return f'{{"version": {VERSION}, "entries": [\n' + ",\n".join(entries) + "\n]}\n"


def shipped_path(backend: str) -> Path | None:
    path = Path(__file__).with_name(f"{backend}.json")
    return path if path.exists() else None
