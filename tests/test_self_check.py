"""`self_check` launches every kernel, passes right ones, and names the case of a wrong one."""

import ast
import functools
from pathlib import Path
from unittest import mock

import pytest
import torch

import build
import mxfp4_gemm as mx
from mxfp4_gemm import backends
from mxfp4_gemm.backends import cpu
from mxfp4_gemm.runtime import routine
from mxfp4_gemm.spec.activations import Gate

launch = pytest.importorskip("mxfp4_gemm.runtime.launch", reason="needs Triton")
offline = pytest.importorskip("offline")

PACKAGE = build.package_dir()
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
ONLY_COMPILED = {(Path("gemm/portable/mixed_fp8.py"), "_probe")}


def kernels_in(sources):
    """(file, name) of each of Triton's functions that is named as a kernel, or that none of the others mentions."""
    jitted = [
        (path, node)
        for path, source in sources.items()
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef) and any("jit" in ast.unparse(each) for each in node.decorator_list)
    ]
    trees = [tree for source in sources.values() for tree in ast.parse(source).body if isinstance(tree, ast.ClassDef)]
    inner = [node for tree in (*trees, *(node for _, node in jitted)) for node in ast.walk(tree)]
    mentioned = {getattr(node, "id", None) or getattr(node, "attr", None) for node in inner}
    return {(path, node.name) for path, node in jitted if node.name.endswith("_kernel") or node.name not in mentioned}


@functools.cache
def launched_on(arch):
    """Nothing is compiled or run, so the results are wrong. They are judged after the last launch."""
    kernels = set()
    with (
        offline.pretend(offline.target_named(arch), lambda step, tensors: kernels.add(step.kernel.fn)),
        mock.patch.object(torch, "_scaled_mm"),
        pytest.raises(RuntimeError, match="is off by"),
    ):
        mx.self_check("cpu")
    return {(Path(kernel.__code__.co_filename).relative_to(PACKAGE), kernel.__name__) for kernel in kernels}


def left_out(backend, sources):
    """Of the backend's own kernels, and of the shared ones that it has none of the same name for."""
    kernels = kernels_in(sources) - ONLY_COMPILED
    own = {(path, name) for path, name in kernels if backend in path.parts}
    shared = {(path, name) for path, name in kernels if not {*backends.NAMES} & {*path.parts}}
    wanted = own | {(path, name) for path, name in shared if name not in {name for _, name in own}}
    archs = [arch for arch in ("gfx950", "gfx942", "sm_90", "sm_80") if offline.target_named(arch).backend == backend]
    return wanted.difference(*map(launched_on, archs))


@pytest.mark.parametrize("name", backends.NAMES)
def test_no_kernel_is_left_out(name):
    assert not left_out(name, SOURCES)


@pytest.mark.parametrize("arch", ["sm_90", "gfx942", "sm_89"])
def test_a_gpu_that_can_be_given_the_portable_kernels_gets_them_all(arch):
    """Hopper takes them for unaligned weights, and on AMD only a tuning table chooses the vendor's GEMM."""
    assert launched_on(arch) >= launched_on("sm_80")


@pytest.mark.parametrize("path, name", [("gemm/new.py", "unrelated"), ("gemm/cdna4/new.py", "reduce_kernel")])
def test_a_new_kernel_would_be_missed(path, name):
    planted = {Path(path): f"@triton.jit(do_not_specialize=['m'])\ndef {name}(m): pass"}
    assert left_out("cdna4", SOURCES | planted) == {(Path(path), name)}


def test_the_kernels_pass(backend):
    state = torch.get_rng_state()
    assert mx.self_check(backend.device) is None and torch.equal(torch.get_rng_state(), state)


def spoil_plans(monkeypatch, spoil):
    """After each call's last launch, `spoil` gets its tensors."""
    real_gemm, real_program = cpu.gemm, launch.Program.run
    monkeypatch.setattr(cpu, "gemm", lambda problem, tensors: (real_gemm(problem, tensors), spoil(tensors)))
    monkeypatch.setattr(launch.Program, "run", lambda *given, **more: (real_program(*given, **more), spoil(given[1])))
    routine.forget()


@pytest.fixture(autouse=True)
def _forget_spoilt_plans():
    yield
    routine.forget()


@pytest.mark.parametrize("value", [0, torch.nan])
def test_a_kernel_that_gets_one_row_of_a_tall_tile_wrong_is_caught(backend, value, monkeypatch):
    spoil_plans(monkeypatch, lambda tensors: (y := tensors["y"]).is_floating_point() and y[149:, -32:].fill_(value))
    with pytest.raises(RuntimeError, match="W4A4 on plain weights, with 150 rows is off by") as caught:
        mx.self_check(backend.device)
    gpu = torch.cuda.get_device_name() if backend.device.type == "cuda" else "cpu"
    assert all(
        part in str(caught.value) for part in (gpu, mx.__version__, torch.__version__, "MXFP4_GEMM_BACKEND=portable")
    )


def test_wrong_experts_and_a_kernel_that_fails_are_caught(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("mxfp4_gemm.spec.options.Options.gate", Gate("gelu"))
        routine.forget()
        with pytest.raises(RuntimeError, match="weight-only experts with 3 tokens is off by"):
            mx.self_check("cpu")
    spoil_plans(monkeypatch, lambda tensors: 1 / 0)
    with pytest.raises(RuntimeError, match="with 3 rows raised ZeroDivisionError"):
        mx.self_check("cpu")
