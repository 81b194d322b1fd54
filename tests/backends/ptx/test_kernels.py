"""One call for each way through NVIDIA's kernels. With MXFP4_TEST_PTX=1 the tests of `hopper/` run here too."""

import re

import pytest
import torch

import calls
import expert_layers
import mxfp4_gemm
from backend_fixtures import Backend

pytest.importorskip("triton")

import offline
from gfx950.errors import Fault
from mxfp4_gemm.backends.hopper.config import Config

from .device import interpreted

H100 = offline.target_named("sm_90")._replace(units=7)  # so that small calls have waves and share tiles
HOPPER = Backend("hopper", torch.device("cpu"))
BF16, FP16 = calls.HALVES


@pytest.mark.parametrize(
    "mode, layout, dtype, config",
    [
        ("weight_only", "prepared", BF16, Config("mma", 16, 512, splits=3)),
        ("weight_only", "prepared", FP16, Config("bf16", 48, 256, splits=3, stages=4)),
        ("weight_only", "prepared", BF16, Config("bf16", 160, 128, groups=2, splits=2, stages=4)),
        ("weight_only", "prepared", BF16, Config("bf16", 112, 256, groups=2, splits=4)),
        ("w4a4", "shuffled", BF16, Config("bf16", 32, 256, groups=2, splits=2)),
        ("w4a4", "prepared", BF16, Config("fp8", 160, 128, groups=2, splits=2, stages=5)),
        ("w4a4", "prepared", BF16, Config("fp8", 192, 128, groups=2, splits=2, stages=5)),
        ("w4a8", "prepared", BF16, Config("fp8_fast", 96, 256, groups=2, splits=2, stages=4)),
    ],
    ids=lambda value: "-".join(map(str, value[:2])) if isinstance(value, Config) else None,
)
def test_hoppers_routes(force_config, mode, layout, dtype, config):
    shape = 2 * config.block_m + 5, 336, 1344
    force_config(H100, mode, "tiled" if layout == "prepared" else layout, *shape, config)
    with interpreted(H100) as runs:
        calls.check(HOPPER, mode, layout, *calls.operands(*shape, dtype))
    assert runs[-1][0].arguments["SPEC"].block_m == config.block_m


def run_layer(arguments, *given):
    return mxfp4_gemm.Experts(**arguments)(*given)


@torch.no_grad()
@pytest.mark.parametrize("tokens, kernel", [(5, "few_tokens_kernel"), (60, "hopper_kernel")])
def test_a_layer_of_experts_on_hopper(tokens, kernel):
    with interpreted(H100) as runs:
        expert_layers.check_layer(run_layer, tokens, 2, BF16, expert_layers.GPT_OSS)
    assert [compiled.name for _, compiled in runs].count(kernel) == 2


def test_an_inputs_gradient_on_hopper():
    with interpreted(H100) as runs:
        calls.check_input_gradient(lambda *tensors: HOPPER.put(*tensors), 40, 203, 352, BF16)
    assert runs[-1][0].arguments["SPEC"].transposed


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_120"])
@pytest.mark.parametrize("mode, rows, dtype", [("weight_only", 5, FP16), ("w4a8", 70, BF16)])
def test_the_portable_kernel_as_other_chips_compile_it(arch, mode, rows, dtype):
    with interpreted(offline.target_named(arch)):
        calls.check(Backend("portable", HOPPER.device), mode, "prepared", *calls.ragged("plain", rows, dtype))


@torch.no_grad()
@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_a_layer_of_experts_as_other_chips_compile_it(arch):
    arguments = expert_layers.layer(experts=3, hidden=192, inner=128)
    with interpreted(offline.target_named(arch)):
        expert_layers.agrees(run_layer, arguments, *expert_layers.routed(arguments, 100, 2))


@pytest.mark.parametrize(
    "pattern, replacement, error, message",
    [
        (r"mbarrier\.try_wait\S+ (\w+),.*?;", r"mov.pred \1, 1;", (AssertionError, Fault), None),
        (r"(wgmma\.wait_group\S+) 0;", r"\1 1;", Fault, "changed under a wgmma"),
        (r"@p mbarrier\.arrive\.shared.*?;", "", Fault, "waits for ever"),
        (r"(cp\.async\.cg.*?, \[ %rd\d+ \+ )0", r"\g<1>65536", Fault, "out of bounds"),
        (r"(\.pred p; (st|ld)\.shared.*?\[%r\d+)", r"\1 + 1024", Fault, "trapped"),
    ],
    ids=["no wait for a stage", "no wait for a product", "no release", "a wrong address", "another allocation"],
)
def test_the_interpreter_sees_a_broken_kernel(force_config, pattern, replacement, error, message):
    def edit(ptx):
        broken, count = re.subn(pattern, replacement, ptx)
        return broken if count else pytest.fail("the kernel has no such instruction")

    shape = 30, 64, 2560
    force_config(H100, "weight_only", "tiled", *shape, Config("bf16", 32, 256))
    with interpreted(H100, edit), pytest.raises(error, match=message):
        calls.check(HOPPER, "weight_only", "prepared", *calls.operands(*shape))
