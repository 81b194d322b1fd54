"""With no GPU, real plans compile for each architecture. `gfx950/` goes further, and runs its machine code."""

import dataclasses
import importlib
import json
import pkgutil
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import calls
import expert_layers
import mxfp4_gemm
from backend_fixtures import plan_of

pytest.importorskip("triton")

import hopper_sass
import offline
from mxfp4_gemm import backends
from mxfp4_gemm.backends import hopper, tuning
from mxfp4_gemm.backends.hopper.heuristic import TILES
from mxfp4_gemm.ops.backward import input_gradient
from mxfp4_gemm.runtime import launch
from mxfp4_gemm.runtime.compiler_process import settle_cache_key

SMALL_SHAPES = [(4, 2880, 512), (16, 2112, 7168), (32, 4096, 512), (32, 2880, 512), (64, 7168, 2048), (256, 3072, 1536)]
MATRIX_INSTRUCTIONS = {
    "gfx950": "v_mfma_scale",
    "gfx942": "v_mfma",
    "sm_80": "mma.sync",
    "sm_90": "mma",
    "sm_100": "mma",
}
SHARED_BYTES = {"gfx950": 160 << 10, "gfx942": 64 << 10, "sm_80": 99 << 10, "sm_90": 227 << 10, "sm_100": 227 << 10}
H100 = offline.target_named("sm_90")


def assembly(arch, call):
    kernels = [compiled for _, compiled in offline.compile_call(offline.target_named(arch), call)]
    assert all(kernel.metadata.shared <= SHARED_BYTES[arch] for kernel in kernels)
    text = "\n".join(kernel.asm["amdgcn" if arch.startswith("gfx") else "ptx"] for kernel in kernels)
    assert MATRIX_INSTRUCTIONS[arch] in text or "mfma" in text and "v_cvt_scalef32_pk_bf16_fp4" in text
    return text


@pytest.mark.parametrize("shape", SMALL_SHAPES, ids=str)
@pytest.mark.parametrize("arch", MATRIX_INSTRUCTIONS)
def test_the_small_shapes_compile(arch, shape):
    x, data, scales = calls.ones(*shape)
    shuffled = mxfp4_gemm.preshuffle(data, scales)
    for call in (
        lambda: mxfp4_gemm.gemm_a16wfp4(x, data, scales),
        lambda: mxfp4_gemm.gemm_a16wfp4_preshuffle(x, *shuffled),
    ):
        text = assembly(arch, call)
        if arch == "gfx950":
            assert "v_cvt_scalef32_pk_fp4" in text and "v_mfma_scale" in text
            assert set(re.findall(r"\.[sv]gpr_spill_count: +(\d+)", text)) == {"0"}


@pytest.mark.parametrize("arch", ["gfx942", "sm_80", "sm_90", "sm_100"])
def test_stacks_compile(arch):
    x, data, scales = calls.stack(70, 5, 144, 2880, torch.float16)
    offsets, bias = torch.zeros(5, dtype=torch.int32), torch.zeros(5, 144)
    assembly(arch, lambda: mxfp4_gemm.grouped_matmul(x, mxfp4_gemm.prepare_weight(data, scales), offsets, bias=bias))
    assembly(arch, lambda: mxfp4_gemm.batched_gemm_a16wfp4(x.view(5, 14, -1), data, scales, y_scale=torch.ones(1)))


@pytest.mark.parametrize("arch", ["gfx942", "sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize(
    ("quantize_input", "k"), [(False, 8320), (True, 8320), (True, 1408), ("fp8", 8320), ("fp8", 8192)]
)
def test_the_widest_rotation_of_each_product_compiles(arch, quantize_input, k):
    """A pass may take a row whole, or in parts."""
    x, data, scales = calls.ones(300, 144, k, torch.float16)
    options = {"quantize_input": quantize_input, "rotation": torch.eye(128, dtype=torch.float64)}
    assembly(arch, lambda: mxfp4_gemm.matmul(x, mxfp4_gemm.prepare_weight(data, scales), **options))


@pytest.mark.parametrize("arch", ["gfx942", "sm_80"])
def test_a_linear_layers_float64_rotation_fits_shared_memory(arch):
    x, data, scales = calls.ones(300, 144, 8320, torch.float16)
    options = {"quantize_input": True, "rotation": torch.eye(128, dtype=torch.float64)}
    assembly(arch, lambda: mxfp4_gemm.Linear.from_packed(data, scales, **options)(x))


@pytest.mark.parametrize("arch", ["gfx942", "sm_80", "sm_90", "sm_100"])
def test_a_layer_of_experts_and_its_gradient_compile(arch):
    arguments = expert_layers.layer(quantize_input="fp8")
    x, ids, weights = expert_layers.routed(arguments, 300, 2)
    assembly(arch, lambda: mxfp4_gemm.Experts(**arguments)(x.requires_grad_(), ids, weights).sum().backward())


@torch.no_grad()
@pytest.mark.parametrize("arch", ["gfx950", "sm_80", "sm_90"])
@pytest.mark.parametrize("quantize_input", [False, True, "fp8"])
def test_a_layers_scratch_is_as_the_docs_say(monkeypatch, arch, quantize_input):
    hidden, inner, top_k, plans = 2048, 768, 8, []
    monkeypatch.setattr(launch.Program, "run", lambda program, tensors, m: plans.append(program.plan))
    with offline.pretend(offline.target_named(arch), None):
        module = mxfp4_gemm.Experts(**expert_layers.layer(8, hidden, inner, quantize_input=quantize_input))
        for tokens in 1, 100, 2048, 20480:
            picks = torch.empty(tokens, top_k)
            module(torch.empty(tokens, hidden, dtype=torch.bfloat16), picks.long(), picks)
            staged = bool(quantize_input) * 2 * tokens * (hidden + top_k * inner)
            scratch = sum(buffer.nbytes for buffer in plans[-1].buffers)
            assert scratch <= 2.01 * tokens * top_k * (hidden + inner) + staged + 50e6
    assert scratch <= 10 * sum(buffer.nbytes for buffer in plans[-2].buffers)
    # Few tokens need neither routing nor a sum, and many picks are counted first. Quantising adds a pass over x.
    assert arch != "sm_90" or [len(plan.launches) - bool(quantize_input) for plan in plans] == [2, 4, 6, 6]


@torch.no_grad()
def test_a_long_prompts_rows_are_gathered_without_spills():
    arguments = expert_layers.layer(experts=2, hidden=2880, inner=2880)
    inputs = expert_layers.routed(arguments, 2048, 2)
    *_, (step, compiled), _, _ = offline.compile_call(H100, lambda: mxfp4_gemm.Experts(**arguments)(*inputs))
    assert step.arguments["SPEC"].gathers and step.arguments["SPEC"].block_m.value > 128
    assert not [line for line in hopper_sass.disassemble(compiled) if line.startswith("LDL")]


@torch.no_grad()
@pytest.mark.parametrize("tokens, dtype", [(8, torch.float16), (9, torch.bfloat16)])
def test_experts_with_few_rows_compile_without_hazards_or_spills(tokens, dtype):
    arguments = expert_layers.layer(experts=40, hidden=1088, inner=384)
    inputs = expert_layers.routed(arguments, tokens, 6, dtype)
    launches = offline.compile_call(H100, lambda: mxfp4_gemm.Experts(**arguments)(*inputs))
    products = [compiled for step, compiled in launches if "SPEC" in step.arguments]
    assert [compiled.name for compiled in products] == ["few_tokens_kernel" if tokens == 8 else "hopper_kernel"] * 2
    for instructions in map(hopper_sass.disassemble, products):
        assert not hopper_sass.hazards(instructions) and not [line for line in instructions if line.startswith("LDL")]


@pytest.mark.parametrize("rows, experts", [(2048, ()), (40, (4,))])
def test_an_inputs_gradient_runs_on_hoppers_loop(rows, experts):
    def call():
        weight = mxfp4_gemm.prepare_weight(*(part.expand(*experts, -1, -1) for part in calls.ones(1, 1088, 2048)[1:]))
        offsets = torch.zeros(experts, dtype=torch.int32) if experts else None
        product = {"w": weight._data, "w_scales": weight._scales, "offsets": offsets}
        input_gradient(weight._kind, torch.zeros(rows, 1088).bfloat16(), torch.bfloat16, torch.bfloat16, product)

    *_, (_, compiled) = offline.compile_call(H100, call)
    instructions = hopper_sass.disassemble(compiled)
    assert any(line.startswith("LDSM.16.MT") for line in instructions) and hopper_sass.overlaps(instructions)
    assert not hopper_sass.hazards(instructions) and not [line for line in instructions if line.startswith("LDL")]


def test_a_long_w4a8_sum_is_put_aside_without_slowing_the_loop():
    operands = calls.operands(1024, 1024, 16512)
    *_, (step, compiled) = offline.compile_call(H100, lambda: calls.multiply("w4a8", "prepared", *operands))
    spec, instructions = step.arguments["SPEC"], hopper_sass.disassemble(compiled)
    assert spec.fp8 and spec.longest_sum.value < spec.steps.value
    assert hopper_sass.overlaps(instructions) and not hopper_sass.hazards(instructions)


@pytest.mark.parametrize("rows, by_tma", [(32, False), (512, True)])
def test_x_from_cp_async_is_fenced_after_each_wait_for_a_stage(rows, by_tma):
    operands = calls.ones(rows, 1024, 4096)
    ((_, compiled),) = offline.compile_call(H100, lambda: calls.multiply("weight_only", "prepared", *operands))
    events = "".join(
        "F" if "fence.proxy.async" in line else "W" if "mbarrier.try_wait" in line else "M"
        for line in re.findall(r"fence\.proxy\.async|mbarrier\.try_wait|wgmma\.mma_async", compiled.asm["ptx"])
    )
    assert ("cp.async.bulk.tensor" in compiled.asm["ptx"]) == by_tma
    assert events.startswith("F") if by_tma else "WFM" in events and "WM" not in events


@pytest.mark.sweep
@pytest.mark.parametrize("tile", TILES, ids=lambda tile: "-".join(map(str, tile[:4])))
def test_hopper_tiles_overlap_their_matrix_instructions_safely(force_config, tile):
    mode, shape = calls.mode_for(tile.route), (300, 203, 2592)
    config = hopper.Config(*tile[:4], stages=16, resident=len(tile.stages))  # as many as fit
    force_config(H100, mode, "tiled", *shape, config)
    *_, (step, compiled) = offline.compile_call(H100, lambda: calls.multiply(mode, "prepared", *calls.operands(*shape)))
    instructions = hopper_sass.disassemble(compiled)
    assert step.arguments["SPEC"].block_m == tile.block_m
    assert (compiled.metadata.shared + 1024) * len(tile.stages) <= 228 << 10
    if tile.route == "mma":
        assert any(line.startswith("HMMA") for line in instructions)
        return
    assert hopper_sass.overlaps(instructions) and not hopper_sass.hazards(instructions)
    assert hopper_sass.hazards([line for line in instructions if "DEPBAR" not in line] + ["FADD R0, R24, R40"])


@pytest.mark.parametrize("dtype, after", [(torch.bfloat16, ["rescale", "hopper"]), (torch.float16, ["hopper"])])
def test_the_passes_around_cublas_compile(force_config, monkeypatch, dtype, after):
    factors = []
    monkeypatch.setattr(torch, "_scaled_mm", lambda x, w, *given, **options: factors.extend(given))
    force_config(H100, "w4a4", "tiled", 77, 208, 8320, hopper.Config("library"))
    operands = calls.ones(77, 208, 8320)
    launches = offline.compile_call(H100, lambda: calls.multiply("w4a4", "prepared", *operands, dtype=dtype))
    assert [kernel.name.removesuffix("_kernel") for _, kernel in launches] == ["narrow_weights", "narrow_x", *after]
    assert [factor.numel() for factor in factors] == ([77, 208] if dtype == torch.float16 else [1, 1])


def test_cublas_never_gets_row_factors_with_an_fp32_result():
    """Before CUDA 12.9, torch refuses that."""
    problem = tuning.example("w4a4", "tiled", 2048, 4096, 4096)
    epilogue = problem.epilogue._replace(y=problem.epilogue.y._replace(dtype=torch.float32))
    plan = hopper.plan(dataclasses.replace(problem, epilogue=epilogue), H100, hopper.Config("library"))
    assert [buffer.shape for buffer in plan.buffers if buffer.name.endswith("factors")] == [(), ()]


@pytest.mark.parametrize(
    "config, batch_invariant, reason",
    [
        (("mma", 32, 512), False, "mma needs"),
        (("mma", 8, 512), True, "another order"),
        (("fp8", 256, 128, 2), False, "registers"),
    ],
)
def test_a_tile_that_its_route_cannot_run_is_illegal(config, batch_invariant, reason):
    problem = dataclasses.replace(tuning.example("w4a4", "tiled", 4, 256, 4096), batch_invariant=batch_invariant)
    assert reason in hopper.why_illegal(hopper.Config(*config), problem, H100)


@pytest.mark.parametrize("block_m, resident, fitting", [(64, 4, 4), (80, 4, 3), (96, 3, 3), (112, 3, 2), (224, 2, 1)])
def test_a_table_may_ask_for_more_programs_than_a_wgmmas_registers_allow(force_config, block_m, resident, fitting):
    shape = 300, 8192, 256
    config = hopper.Config("fp8_fast", block_m, splits=2, resident=resident)
    force_config(H100, "w4a8", "tiled", *shape, config)
    *_, (step, _) = offline.compile_call(H100, lambda: calls.multiply("w4a8", "prepared", *calls.operands(*shape)))
    assert step.arguments["SPEC"].block_m == block_m and step.grid[0] == fitting * H100.units


def test_a_kernels_key_in_the_disk_cache_is_the_same_in_every_process():
    """Triton 3.6 hashes constants of one name in the order of their modules' addresses, so they must be equal."""
    package = importlib.import_module("mxfp4_gemm.gemm")
    names = (module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."))
    found = (pair for module in map(importlib.import_module, names) for pair in vars(module).items())
    kernels = {name: value for name, value in found if name.endswith("_kernel")}
    assert "hopper_kernel" in kernels
    for kernel in kernels.values():
        settle_cache_key(kernel)
        constants = {(name, str(value)) for (name, _), (value, _) in kernel.used_global_vals.items()}
        assert sorted(constants) == sorted(dict(constants).items())


def test_tritons_compile_hooks_can_describe_a_hopper_launch():
    """They write its constants as JSON, and servers use them to report late compiles."""
    plan = plan_of(tuning.example("weight_only", "tiled", 4, 64, 128), H100)
    assert json.loads(json.dumps(plan.launches[0].arguments["SPEC"]))[:2] == [64, 128]


@given(
    st.sampled_from(list(MATRIX_INSTRUCTIONS)),
    st.sampled_from(["w4a4", "w4a8", "weight_only"]),
    st.integers(1, 100_000),
    st.integers(1, 200_000),
    st.integers(1, 2000),
)
def test_every_shape_gets_a_legal_plan_with_bounded_scratch(arch, mode, m, n, blocks):
    target = offline.target_named(arch)
    problem = tuning.example(mode, "tiled" if arch == "sm_90" else "plain", m, n, 32 * blocks)
    backend = backends.module_of(target)
    assert backend.why_illegal(backend.default_config(problem, target), problem, target) is None
    buffers = plan_of(problem, target).buffers
    scratch = sum(buffer.nbytes for buffer in buffers)
    assert scratch <= 256e6 + 2 * m * (32 * blocks + n)
