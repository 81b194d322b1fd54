"""The package keeps the shape that docs/design.md describes."""

import ast
import re
import traceback
from pathlib import Path

import pytest

import build
import calls
import mxfp4_gemm
from mxfp4_gemm import backends

PACKAGE = build.package_dir()
# From the top down. Every folder may import the generated `_ops`.
LEVELS = [
    "",
    "pretrained",
    "models",
    "checkpoints",
    "nn",
    "ops",
    "runtime",
    "backends",
    "spec",
    "formats",
    "gemm",
    "_ops",
]
OWN_BACKEND = re.compile(rf"(backends|gemm)/({'|'.join(backends.NAMES)})\b")
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}


def imported(name, source):
    """What a file imports from the package, as paths without their ending."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = [*name.split("/")[: -node.level], *(node.module.split(".") if node.module else ())]
            yield from ("/".join([*base, alias.name]) for alias in node.names)


def level(path):
    folder = path.partition("/")[0]
    return LEVELS.index(folder if folder in LEVELS else "")


def faults(name, source):
    tree, shared = ast.parse(source), not OWN_BACKEND.match(name)
    for path in imported(name, source):
        if level(path) < level(name):
            yield "imports upwards"
        if shared and OWN_BACKEND.match(path):
            yield "imports a backend"
    strings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    if shared and name != "backends/__init__.py" and strings & {*backends.NAMES}:
        yield "names a backend"
    if name != "runtime/compat.py" and re.search(r"\b(torch|triton|forward_ad|os)(\.\w+)*\._[a-zA-Z]", source):
        yield "uses a private name"
    if not name.startswith("runtime/") and re.search(r"functools\.(lru_)?cache", source):
        yield "keeps a cache"
    if name.startswith("gemm/") and re.search(r"^(import|from) torch", source, re.MULTILINE):
        yield "imports torch"


def test_every_file_keeps_the_rules():
    assert not [(name, fault) for name, source in SOURCES.items() for fault in faults(name, source)]
    assert {name.partition("/")[0] for name in SOURCES if "/" in name} == set(LEVELS[1:-1])
    assert len([name for name in SOURCES if "/" not in name]) <= 4


@pytest.mark.parametrize(
    "name, source, fault",
    [
        ("spec/a.py", "from ..runtime import routine", "imports upwards"),
        ("backends/hopper/a.py", "def f():\n    from ... import ops", "imports upwards"),
        ("gemm/a.py", "from .cdna4.convert import quantize_tile", "imports a backend"),
        ("backends/passes.py", "fast = target.backend == 'hopper'", "names a backend"),
        ("ops/a.py", "torch._C._cuda_getDevice()", "uses a private name"),
        ("backends/a.py", "f = functools.lru_cache(8)(g)", "keeps a cache"),
        ("gemm/a.py", "import torch", "imports torch"),
    ],
)
def test_a_planted_fault_is_found(name, source, fault):
    assert list(faults(name, source)) == [fault]


@pytest.mark.parametrize("traced", [False, True])
def test_few_files_stand_between_matmul_and_its_launch(traced):
    offline, stacks = pytest.importorskip("offline", exc_type=ImportError), []
    x, data, scales = calls.operands(4, 64, 128)
    with offline.pretend(offline.target_named("sm_90"), lambda *_: stacks.append(traceback.extract_stack())):
        mxfp4_gemm.matmul(x.requires_grad_(traced), mxfp4_gemm.prepare_weight(data, scales))
    files = {frame.filename for frame in stacks[0] if Path(frame.filename).is_relative_to(PACKAGE)}
    # The backend's plan and the direct launch are the other two of at most seven.
    assert 2 <= len(files) <= 5
