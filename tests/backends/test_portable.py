"""The portable backend: its tiles on each chip, and its route through the vendor's GEMM."""

import dataclasses
import itertools
import re

import pytest
import torch

import calls
import mxfp4_gemm
import oracle
from backend_fixtures import CUDA, plan_of

pytest.importorskip("triton")

import triton

import hopper_sass
import offline
from mxfp4_gemm import backends
from mxfp4_gemm.backends import tuning
from mxfp4_gemm.backends.portable import Config, default_config, vendor_gemm, why_illegal
from mxfp4_gemm.backends.portable.chips import chip_of
from mxfp4_gemm.spec.plan import Matmul

CHIPS = "gfx90a", "gfx942", "gfx1100", "gfx1201", "sm_80", "sm_86", "sm_89", "sm_100", "sm_120"
LIBRARY = Config(block_m=16, block_n=64, block_k=128, splits=1, warps=4, stages=2, library=True)
A100 = offline.target_named("sm_80")


def spills(compiled):
    if "amdgcn" in compiled.asm:
        return sum(map(int, re.findall(r"\.[sv]gpr_spill_count: +(\d+)", compiled.asm["amdgcn"])))
    return sum(line.startswith(("STL", "LDL")) for line in hopper_sass.disassemble(compiled))


def compiled_for(arch, m, n, k, dtype=torch.bfloat16):
    x, (_, data, scales) = torch.empty(m, k, dtype=dtype), calls.ones(1, n, k)
    target = offline.target_named(arch)
    launches = offline.compile_call(target, lambda: mxfp4_gemm.matmul(x, mxfp4_gemm.prepare_weight(data, scales)))
    return [kernel for _, kernel in launches]


@pytest.mark.sweep
@pytest.mark.skipif(not triton.__version__.startswith("3.9."), reason="registers are counted with make's TRITON=3.9")
@pytest.mark.parametrize("dtype", calls.HALVES, ids=str)
@pytest.mark.parametrize("arch", CHIPS)
def test_real_layers_compile_without_spills(arch, dtype):
    """gpt-oss's K ends inside a step, which takes the most registers."""
    for shape in (1, 4096, 14336), (32, 2880, 2880), (300, 2880, 2880), (4096, 2880, 2880):
        for kernel in compiled_for(arch, *shape, dtype):
            assert not spills(kernel), shape
            assert kernel.metadata.shared <= chip_of(offline.target_named(arch)).shared_bytes


@pytest.mark.sweep
@pytest.mark.parametrize("arch, config", [("gfx1100", (64, 256, 128, 1, 4, 2)), ("sm_86", (128, 256, 128, 1, 2, 2))])
def test_a_spill_would_be_seen(monkeypatch, arch, config):
    monkeypatch.setattr(backends.portable, "default_config", lambda *_: Config(*config))
    assert spills(compiled_for(arch, 128, 256, 128)[0])


def test_a_chip_without_tensor_cores_compiles():
    assert all(kernel.metadata.shared <= 64 << 10 for kernel in compiled_for("sm_75", 300, 2880, 2880))


@pytest.mark.parametrize("arch", [*CHIPS, "sm_75"])
def test_every_config_of_a_version_1_table_is_still_legal(arch):
    problem, sides = tuning.example("w4a4", "plain", 16, 4096, 4096), (16, 32, 64, 128)
    for m, n, k, stages in itertools.product(sides, sides, (64, 128, 256), (1, 2, 3, 4)):
        if stages * k * (2 * m + n // 2) + 2 * k * n <= 64 << 10:
            assert why_illegal(Config(m, n, k, 1, 4, stages), problem, offline.target_named(arch)) is None


@pytest.mark.parametrize(
    "arch, m, taken", [("sm_80", 384, False), ("sm_80", 385, True), ("sm_89", 2048, False), ("gfx942", 4096, False)]
)
def test_the_heuristic_takes_the_vendor_gemm_for_many_rows(arch, m, taken):
    problem = tuning.example("weight_only", "plain", m, 4096, 4096)
    assert default_config(problem, offline.target_named(arch)).library == taken


@pytest.mark.parametrize(
    "changes, arch, reason",
    [
        ({"batch_invariant": True}, "sm_80", "order of its sums"),
        ({"m": 1 << 17}, "sm_80", "too much memory"),
        ({}, "sm_75", "no fp32 result"),
    ],
)
def test_where_the_vendor_gemm_is_illegal(changes, arch, reason):
    problem = dataclasses.replace(tuning.example("weight_only", "tiled128", 4096, 4096, 4096), **changes)
    assert reason in why_illegal(LIBRARY, problem, offline.target_named(arch))
    assert not default_config(problem, offline.target_named(arch)).library


def test_a_large_weight_is_expanded_a_panel_at_a_time():
    plan = plan_of(tuning.example("weight_only", "tiled128", 4096, 128256, 8192), A100)
    assert sum(isinstance(step, Matmul) for step in plan.launches) == 32
    assert sum(buffer.nbytes for buffer in plan.buffers) <= 128 << 20


@pytest.mark.parametrize(
    "m, dtype", [(7, torch.float16), (13, torch.bfloat16), (29, torch.float16), (131, torch.bfloat16)]
)
def test_every_tile(portable, m, dtype):
    calls.check(portable, "weight_only", "prepared", *calls.ragged("prepared", m, dtype))


@pytest.fixture
def in_panels(portable, force_config, monkeypatch):
    """Forces the vendor's GEMM for some operands, in two panels of which the second overhangs the weights."""

    def force(mode, layout, dtype=torch.bfloat16):
        (m, n, k), listed = (37, 1104, 1344), "plain" if layout == "prepared" else layout
        monkeypatch.setattr(vendor_gemm, "_most_tiles", lambda problem: 5)
        force_config(backends.target_for(CUDA), mode, listed, m, n, k, LIBRARY)
        return calls.operands(m, n, k, dtype)

    return force


@pytest.mark.parametrize("mode, layout", [*calls.FORMS, ("w4a8", "prepared")])
def test_odd_shapes_through_the_vendor_gemm_with_each_product_and_layout(portable, in_panels, launches, mode, layout):
    x, data, scales = in_panels(mode, layout)
    x[7, 45], scales[3, 2] = float("nan"), 255
    calls.check(portable, mode, layout, x, data, scales, place=calls.inset)
    assert [kernel.name for _, kernel in launches][-4:] == ["expand_panel_kernel", "finish_panel_kernel"] * 2


@pytest.mark.parametrize("dtype", calls.HALVES, ids=str)
@pytest.mark.parametrize("place", [calls.misaligned, calls.column_major])
def test_the_vendor_gemm_in_a_graph_with_a_bias_and_an_activation(portable, in_panels, dtype, place):
    x, data, scales = in_panels("weight_only", "prepared", dtype)
    bias = torch.linspace(-100, 100, len(data))
    rows, weight = place(portable.put(torch.zeros_like(x))), mxfp4_gemm.prepare_weight(*portable.put(data, scales))
    options, graph = {"bias": portable.put(bias), "activation": "silu"}, torch.cuda.CUDAGraph()
    mxfp4_gemm.matmul(rows, weight, **options)
    with torch.cuda.graph(graph):
        y = mxfp4_gemm.matmul(rows, weight, **options)
    rows.copy_(x)
    graph.replay()
    oracle.assert_close(y, *oracle.finish(*oracle.product(x, data, scales, False), bias, "silu"))


def test_the_vendor_gemm_under_autocast_and_autograd(portable, in_panels):
    x, data, scales = in_panels("weight_only", "prepared")
    rows, weight = portable.put(x).requires_grad_(), mxfp4_gemm.prepare_weight(*portable.put(data, scales))
    with torch.autocast("cuda", torch.float16):
        y = mxfp4_gemm.matmul(rows, weight, dtype=torch.float32)
    oracle.assert_close(y.detach(), *oracle.product(x, data, scales, False))
    assert y.requires_grad
