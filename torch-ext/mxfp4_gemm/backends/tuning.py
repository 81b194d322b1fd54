"""Tuning tables: JSON files that give a backend's config by shape. `docs/tuning.md` describes the format."""

import functools
import importlib
import importlib.util
import json
import os
from pathlib import Path
from typing import Any, NamedTuple, get_args

import torch

from .. import problem
from ..checks import Info
from ..format import BLOCK
from ..layouts import DATA_GROUP, SCALE_GROUP, TILE_BLOCKS, TILE_ROWS, cdiv, round_up, shuffled_scales_shape
from ..plan import Target
from ..problem import Problem
from ..storage import Facts

VARIABLE = "MXFP4_GEMM_TUNING"
_ENCODED = VARIABLE if os.name == "nt" else VARIABLE.encode()
VERSION = 1
BACKENDS = ("cdna4", "hopper", "portable")
LAYOUTS = ("plain", "shuffled", "tiled")  # in the order of storage.ARRANGEMENTS


class Key(NamedTuple):
    backend: str
    arch: str
    mode: str
    layout: str
    n: int
    k: int


Table = dict[Key, dict[int, Any]]  # the inner keys are each bucket's largest M


def chosen() -> str | None:
    """The path of the user's table."""
    # Every call asks, and os.environ takes a microsecond to raise and catch a KeyError.
    encoded = getattr(os.environ, "_data", None)
    return os.environ.get(VARIABLE) if encoded is None or _ENCODED in encoded else None


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def bucket(m: int) -> int:
    """The largest M that shares a config with `m`: the next power of two."""
    return 1 << max(m - 1, 0).bit_length()


def size_class(m: int) -> int:
    """The largest M for which a heuristic chooses as it does for `m`. Buckets from 256 on are cut in two."""
    top = bucket(m)
    return top * 3 // 4 if top >= 256 and m <= top * 3 // 4 else top


def key_of(task: Problem, target: Target) -> Key:
    layout = "tiled" if task.w.layout.tiled else "shuffled" if task.w.layout.shuffled else "plain"
    return Key(target.backend, target.arch, task.mode, layout, task.n, task.k)


def find(table: Table, task: Problem, target: Target) -> Any:
    return table.get(key_of(task, target), {}).get(bucket(task.m))


def example(mode: str, layout: str, m: int, n: int, k: int) -> Problem:
    """The problem that dense bf16 operands of this size make, with scales that allow every route."""

    def view(rows: int, columns: int, dtype: torch.dtype = torch.uint8) -> Info:
        return Info((rows, columns), (columns, 1), dtype, torch.device("cpu"), 0)

    def scales(rows: int, shuffled: bool) -> Info:
        padded_rows, columns = shuffled_scales_shape(rows, k // BLOCK)
        return view(padded_rows // SCALE_GROUP, columns * SCALE_GROUP) if shuffled else view(rows, k // BLOCK)

    shuffled = layout == "shuffled"
    if shuffled:
        problem.check_shufflable("the weight", (n, k // 2), n, k)
    w, w_scales = view(n // DATA_GROUP, 8 * k) if shuffled else view(n, k // 2), scales(n, shuffled)
    if mode == "prequantized":
        if layout == "tiled":
            raise ValueError("no function multiplies prequantized x by tiled weights")
        options = problem.Options("afp4wfp4_preshuffle" if shuffled else "afp4wfp4", torch.bfloat16)
        x_scales = scales(m, shuffled and m >= SCALE_GROUP)
        return problem.describe(options, view(m, k // 2), x_scales, w, w_scales, None, None)
    facts = Facts(LAYOUTS.index(layout), n, k)
    if layout == "tiled":
        groups, blocks = cdiv(n, TILE_ROWS), round_up(k // BLOCK, TILE_BLOCKS)
        w, w_scales = view(groups, TILE_ROWS * 16 * blocks), view(groups, TILE_ROWS * (blocks + 1))
        facts = facts._replace(small=1, fp16=1, e5m2=1, e4m3=1, uniform=1)
    matmul = problem.MatmulOptions(facts, torch.bfloat16, mode == "w4a4")
    return problem.describe_matmul(matmul, view(m, k, torch.bfloat16), w, w_scales, None, None)


def _field(source: dict[str, Any], name: str, kind: type, allowed: tuple[str, ...] = ()) -> Any:
    if name not in source:
        raise ValueError(f"{name!r} is missing")
    value = source[name]
    if type(value) is not kind or (allowed and value not in allowed):
        raise ValueError(f"{name!r} is {value!r}; expected {' or '.join(allowed) or kind.__name__}")
    return value


def _config(values: dict[str, Any], task: Problem, target: Target) -> Any:
    backend = importlib.import_module(f".{target.backend}", __package__)
    kinds = backend.Config.__annotations__
    if unknown := values.keys() - kinds.keys():
        raise ValueError(f"config has {', '.join(sorted(unknown))}; expected only {', '.join(kinds)}")
    # A field with a default may be absent, so that tables outlive the addition of one.
    values = backend.Config._field_defaults | values
    config = backend.Config(**{name: _field(values, name, kind) for name, kind in kinds.items()})
    if reason := backend.why_illegal(config, task, target):
        raise ValueError(f"its config is not legal: {reason}")
    return config


def _entry(entry: Any) -> tuple[Key, int, Any]:
    if not isinstance(entry, dict):
        raise ValueError("expected an object")
    backend, arch = _field(entry, "backend", str, BACKENDS), _field(entry, "arch", str)
    mode, layout = _field(entry, "mode", str, get_args(problem.Mode)), _field(entry, "layout", str, LAYOUTS)
    m, n, k = (_field(entry, name, int) for name in "mnk")
    if min(m, n, k) < 1 or m != bucket(m) or k % BLOCK:
        raise ValueError(f"m, n, k are {m}, {n}, {k}; expected them positive, m a power of two and k a multiple of 32")
    task, values = example(mode, layout, m, n, k), _field(entry, "config", dict)
    # Without Triton no config is ever used, and no backend can be imported to check one.
    config = _config(values, task, Target(backend, arch, 1)) if has_triton() else None
    return Key(backend, arch, mode, layout, n, k), m, config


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


@functools.cache
def load(path: str) -> Table:
    """The user's table, read once."""
    return read(Path(path).expanduser())


@functools.cache
def shipped(backend: str) -> Table:
    path = Path(__file__).with_name(f"{backend}.json")
    return read(path) if path.exists() else {}
